//! The state of FEC, deduplication and pacing that all replicas share for one tunnel.

use super::congestion::{CongestionController, WIDEST};
use super::dedup::{Compressor, Decompressor, SweepBudget};
use super::format::{self, ReceiverReport, SEQUENCE_SPACES};
use super::pacer::Pacer;
use super::repair::{Code, Decoder, Encoder};
use crate::common::esp::Secret;
use crate::gateway::shared::lock;
use crate::gateway::{Features, Fec};
use netslice::{Result, Time};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU16, Ordering::Relaxed};
use std::time::Duration;

const REPORT_INTERVAL: Duration = Duration::from_millis(20);
/// The interval while at most [`FEW_PACKETS`] are unreported.
const SLOW_REPORT_INTERVAL: Duration = Duration::from_millis(200);
const FEW_PACKETS: u64 = 8;
/// For this long after the peer's restart, packets of its previous epoch are dropped as late.
const STALE_EPOCH_TIMEOUT: Duration = Duration::from_secs(2);

/// The encoder or decoder of one sequence space, which is allocated on first use. Each has its own
/// cache lines, since different slices use them.
#[derive(Default)]
#[repr(align(128))]
pub struct CodecSlot<T>(pub Mutex<Option<T>>);

/// The sender's state that the peer's reports update.
struct Feedback {
    generation: Option<u32>,
    new_generations: SweepBudget,
    controller: CongestionController,
}

/// The shared state of one tunnel that has `fec`, `dedup` or `rate`.
pub struct Accelerator {
    pub features: Features,
    /// A random number that tells our sequence numbers and log positions from those before a
    /// restart.
    pub epoch: u32,
    pub pacer: Pacer,
    /// The FEC [`Code`] in use, packed so that it can be read without a lock.
    code: AtomicU16,
    pub encoders: [CodecSlot<Encoder>; SEQUENCE_SPACES],
    /// Each decoder is stored with the receiver's generation that it belongs to.
    pub decoders: [CodecSlot<(u32, Decoder)>; SEQUENCE_SPACES],
    pub compressor: Option<Mutex<Compressor>>,
    feedback: Mutex<Feedback>,
    pub receiver_state: Mutex<ReceiverState>,
}

impl Accelerator {
    pub fn new(features: Features) -> Result<Self> {
        let random = Secret::random(8)?;
        let [epoch, generation] =
            [0, 1].map(|at| u32::from_ne_bytes(random.expose().as_chunks().0[at]));
        let budget = || SweepBudget::new(features.dedup.unwrap_or(0));
        let feedback = Feedback {
            generation: None,
            new_generations: budget(),
            controller: CongestionController::default(),
        };
        let receiver_state = ReceiverState {
            new_epochs: budget(),
            epoch: None,
            stale: None,
            report: ReceiverReport {
                generation,
                cache: features.dedup.unwrap_or(0),
                ..ReceiverReport::default()
            },
            unreported: 0,
            reported_at: Time::default(),
            decompressor: features.dedup.map(Decompressor::new),
        };
        let accelerator = Accelerator {
            features,
            epoch,
            pacer: Pacer::default(),
            code: 0.into(),
            encoders: std::array::from_fn(|_| CodecSlot(None.into())),
            decoders: std::array::from_fn(|_| CodecSlot(None.into())),
            compressor: features.dedup.map(Compressor::new).map(Mutex::new),
            feedback: feedback.into(),
            receiver_state: receiver_state.into(),
        };
        accelerator.apply(&CongestionController::default(), Time::default());
        Ok(accelerator)
    }

    /// Applies the congestion controller's rate and code, within the tunnel's settings.
    fn apply(&self, controller: &CongestionController, now: Time) {
        let limits = [self.features.rate.map(|bits| bits as f64 / 8.0), controller.limit(now)];
        self.pacer.set(limits.into_iter().flatten().reduce(f64::min), controller.queue());
        let Code { packets, layers } = self.fixed_code().unwrap_or_else(|| controller.code());
        self.code.store(u16::from_ne_bytes([packets, layers]), Relaxed);
    }

    /// The code that the settings fix, or `None` for `auto`.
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

    /// Handles a report from the peer. The error is the reason to drop it.
    pub fn on_report(&self, body: &[u8], now: Time) -> Result<(), &'static str> {
        let (report, runs) = ReceiverReport::read(body).ok_or("malformed")?;
        if report.cache != self.features.dedup.unwrap_or(0) {
            return Err("mismatch");
        }
        if report.about != self.epoch {
            return Err("stale");
        }
        let Feedback { generation, new_generations, controller } = &mut *lock(&self.feedback);
        let has_restarted = generation.is_some_and(|old| old != report.generation);
        if has_restarted && !new_generations.spend_pass(now) {
            return Err("stale");
        }
        *generation = Some(report.generation);
        if let Some(mut compressor) = self.compressor.as_ref().map(lock) {
            if has_restarted {
                compressor.forget();
            }
            compressor.confirm(runs, now);
        }
        if self.features.fec.is_some() {
            controller.on_report(report, now);
            self.apply(controller, now);
        }
        Ok(())
    }

    /// The FEC code as `ctl tunnels` shows it.
    pub fn code_name(&self) -> Option<String> {
        self.features.fec.map(|_| match self.code() {
            Code::NONE => "idle".into(),
            Code { packets, layers } => format!("{packets},{layers}"),
        })
    }

    /// The rate in bits per second that congestion control has imposed, if any.
    pub fn backed_off(&self, now: Time) -> Option<f64> {
        let bytes = lock(&self.feedback).controller.limit(now)?;
        (bytes < 1e11).then_some(8.0 * bytes)
    }
}

/// The totals of one run of received packets.
#[derive(Default)]
pub struct Arrivals {
    pub packets: u64,
    pub bytes: u64,
    pub least_delay: Option<u32>,
}

/// The lower of two delays, which are modulo 2³².
#[inline]
pub fn min_delay(a: u32, b: u32) -> u32 {
    if (a.wrapping_sub(b) as i32) < 0 { a } else { b }
}

/// The receiver's state: the peer's epoch, the next report and the deduplication cache.
pub struct ReceiverState {
    epoch: Option<u32>,
    new_epochs: SweepBudget,
    /// The peer's previous epoch, and until when its packets are dropped.
    stale: Option<(u32, Time)>,
    pub report: ReceiverReport,
    /// How many packets have arrived since the last report.
    unreported: u64,
    reported_at: Time,
    pub decompressor: Option<Decompressor>,
}

impl ReceiverState {
    /// Accepts packets of `epoch`, and starts a new generation if the epoch is new. Returns the
    /// generation, or `None` if the epoch is over or the peer restarts too often.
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
            let ReceiverReport { generation, cache, .. } = self.report;
            self.report = ReceiverReport {
                generation: generation.wrapping_add(1),
                cache,
                ..ReceiverReport::default()
            };
            self.stale = Some((old, now + STALE_EPOCH_TIMEOUT));
            self.unreported = 0;
            if let Some(decompressor) = &mut self.decompressor {
                decompressor.reset();
            }
        }
        self.epoch = Some(epoch);
        Some(self.report.generation)
    }

    pub fn record(&mut self, Arrivals { packets, bytes, least_delay }: Arrivals) {
        if let Some(delay) = least_delay {
            let earlier = if self.unreported > 0 { self.report.least_delay } else { delay };
            self.report.least_delay = min_delay(earlier, delay);
        }
        self.unreported += packets;
        self.report.bytes += bytes;
    }

    /// When the next report is due, if there is anything to report.
    pub fn report_at(&self) -> Option<Time> {
        let has_unreported = self.unreported > 0
            || self.decompressor.as_ref().is_some_and(Decompressor::has_unreported);
        if !has_unreported {
            return None;
        }
        let interval =
            if self.unreported <= FEW_PACKETS { SLOW_REPORT_INTERVAL } else { REPORT_INTERVAL };
        Some(self.reported_at + interval)
    }

    /// Delays the next report until at least `gap` after the last.
    pub fn postpone(&mut self, gap: Duration) {
        self.reported_at += gap.saturating_sub(REPORT_INTERVAL);
    }

    pub fn write_report(&mut self, now: Time, out: &mut Vec<u8>) {
        ReceiverReport { about: self.epoch.unwrap_or(0), clock: format::clock(now), ..self.report }
            .write(out);
        if let Some(decompressor) = &mut self.decompressor {
            decompressor.report(out);
        }
        self.unreported = 0;
        self.reported_at = now;
    }
}
