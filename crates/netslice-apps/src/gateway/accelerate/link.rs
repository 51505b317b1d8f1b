//! What the replicas share about one tunnel.

use super::dedup::{Budget, Expander, Shrinker};
use super::format::{self, LANES, Report};
use super::governor::{Governor, WIDEST};
use super::pace::Pace;
use super::repair::{Code, Decoder, Encoder};
use crate::common::esp::Secret;
use crate::gateway::shared::lock;
use crate::gateway::{Features, Fec};
use netslice::{Result, Time};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU16, Ordering::Relaxed};
use std::time::Duration;

/// Between reports, and between those about only a few packets.
const REPORT_GAPS: [Duration; 2] = [Duration::from_millis(20), Duration::from_millis(200)];
const A_FEW: u64 = 8;
/// How long the packets of the peer's last epoch are taken for late ones.
const STALE: Duration = Duration::from_secs(2);

/// Each is made when it is first used.
#[derive(Default)]
#[repr(align(128))]
pub struct Lane<T>(pub Mutex<Option<T>>);

/// What the peer's reports have said.
struct Reports {
    generation: Option<u32>,
    new_generations: Budget,
    governor: Governor,
}

pub struct Link {
    pub features: Features,
    /// Tells our numbers and positions from those before a restart.
    pub epoch: u32,
    pub pace: Pace,
    code: AtomicU16,
    pub encoders: [Lane<Encoder>; LANES],
    /// With the generation that each is of.
    pub decoders: [Lane<(u32, Decoder)>; LANES],
    pub shrinker: Option<Mutex<Shrinker>>,
    reports: Mutex<Reports>,
    pub listener: Mutex<Listener>,
}

impl Link {
    pub fn new(features: Features) -> Result<Self> {
        let random = Secret::random(8)?;
        let [epoch, generation] =
            [0, 1].map(|at| u32::from_ne_bytes(random.expose().as_chunks().0[at]));
        let budget = || Budget::new(features.dedup.unwrap_or(0));
        let reports =
            Reports { generation: None, new_generations: budget(), governor: Governor::default() };
        let listener = Listener {
            new_epochs: budget(),
            epoch: None,
            stale: None,
            report: Report { generation, cache: features.dedup.unwrap_or(0), ..Report::default() },
            unreported: 0,
            reported_at: Time::default(),
            expander: features.dedup.map(Expander::new),
        };
        let link = Link {
            features,
            epoch,
            pace: Pace::default(),
            code: 0.into(),
            encoders: std::array::from_fn(|_| Lane(None.into())),
            decoders: std::array::from_fn(|_| Lane(None.into())),
            shrinker: features.dedup.map(Shrinker::new).map(Mutex::new),
            reports: reports.into(),
            listener: listener.into(),
        };
        link.obey(&Governor::default(), Time::default());
        Ok(link)
    }

    fn obey(&self, governor: &Governor, now: Time) {
        let limits = [self.features.rate.map(|bits| bits as f64 / 8.0), governor.limit(now)];
        self.pace.set(limits.into_iter().flatten().reduce(f64::min), governor.queue());
        let Code { packets, layers } = self.fixed_code().unwrap_or_else(|| governor.code());
        self.code.store(u16::from_ne_bytes([packets, layers]), Relaxed);
    }

    fn fixed_code(&self) -> Option<Code> {
        match self.features.fec {
            Some(Fec::Fixed { packets, layers }) => Some(Code::new(packets, layers)),
            Some(Fec::Auto) => None,
            None => Some(Code::NONE),
        }
    }

    #[inline]
    pub fn code(&self) -> Code {
        let [packets, layers] = self.code.load(Relaxed).to_ne_bytes();
        Code::new(packets, layers)
    }

    pub fn new_encoder(&self) -> Encoder {
        Encoder::new(self.fixed_code().unwrap_or(WIDEST), self.features.hold)
    }

    /// Takes a report from the peer. The error is the reason to drop it.
    pub fn hear(&self, body: &[u8], now: Time) -> Result<(), &'static str> {
        let (report, runs) = Report::read(body).ok_or("malformed")?;
        if report.cache != self.features.dedup.unwrap_or(0) {
            return Err("mismatch");
        } else if report.about != self.epoch {
            return Err("stale");
        }
        let Reports { generation, new_generations, governor } = &mut *lock(&self.reports);
        let has_restarted = generation.is_some_and(|old| old != report.generation);
        if has_restarted && !new_generations.spend_pass(now) {
            return Err("stale");
        }
        *generation = Some(report.generation);
        if let Some(mut shrinker) = self.shrinker.as_ref().map(lock) {
            if has_restarted {
                shrinker.forget();
            }
            shrinker.confirm(runs, now);
        }
        if self.features.fec.is_some() {
            governor.hear(report, now);
            self.obey(governor, now);
        }
        Ok(())
    }

    /// For `ctl tunnels`.
    pub fn code_name(&self) -> Option<String> {
        self.features.fec.map(|_| match self.code() {
            Code::NONE => "idle".into(),
            Code { packets, layers } => format!("{packets},{layers}"),
        })
    }

    /// The bits a second that congestion has limited it to.
    pub fn backed_off(&self, now: Time) -> Option<f64> {
        let bytes = lock(&self.reports).governor.limit(now)?;
        (bytes < 1e11).then_some(8.0 * bytes)
    }
}

/// What has come in one run of packets.
#[derive(Default)]
pub struct Arrivals {
    pub packets: u64,
    pub bytes: u64,
    pub least_delay: Option<u32>,
}

/// Of two clock differences, which wrap.
#[inline]
pub fn lesser(a: u32, b: u32) -> u32 {
    if (a.wrapping_sub(b) as i32) < 0 { a } else { b }
}

/// The receiving end.
pub struct Listener {
    epoch: Option<u32>,
    new_epochs: Budget,
    /// The one before, and until when it counts as that.
    stale: Option<(u32, Time)>,
    pub report: Report,
    unreported: u64,
    reported_at: Time,
    pub expander: Option<Expander>,
}

impl Listener {
    /// Follows the peer to a new epoch. Returns the generation, unless the epoch is over, or the
    /// peer begins new ones too often.
    pub fn admit(&mut self, epoch: u32, now: Time) -> Option<u32> {
        if self.stale.is_some_and(|(stale, until)| stale == epoch && now < until) {
            return None;
        }
        if let Some(old) = self.epoch
            && old != epoch
        {
            if !self.new_epochs.spend_pass(now) {
                return None;
            }
            let Report { generation, cache, .. } = self.report;
            self.report =
                Report { generation: generation.wrapping_add(1), cache, ..Report::default() };
            self.stale = Some((old, now + STALE));
            self.unreported = 0;
            self.expander.iter_mut().for_each(Expander::reset);
        }
        self.epoch = Some(epoch);
        Some(self.report.generation)
    }

    pub fn note(&mut self, Arrivals { packets, bytes, least_delay }: Arrivals) {
        if let Some(delay) = least_delay {
            let earlier = if self.unreported > 0 { self.report.least_delay } else { delay };
            self.report.least_delay = lesser(earlier, delay);
        }
        self.unreported += packets;
        self.report.bytes += bytes;
    }

    pub fn report_at(&self) -> Option<Time> {
        let has_news =
            self.unreported > 0 || self.expander.as_ref().is_some_and(Expander::has_news);
        has_news.then(|| self.reported_at + REPORT_GAPS[usize::from(self.unreported <= A_FEW)])
    }

    /// The next report comes no sooner than this after the last.
    pub fn postpone(&mut self, gap: Duration) {
        self.reported_at += gap.saturating_sub(REPORT_GAPS[0]);
    }

    pub fn write_report(&mut self, now: Time, out: &mut Vec<u8>) {
        Report { about: self.epoch.unwrap_or(0), clock: format::clock(now), ..self.report }
            .write(out);
        self.expander.iter_mut().for_each(|expander| expander.report(out));
        self.unreported = 0;
        self.reported_at = now;
    }
}
