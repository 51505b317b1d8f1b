//! What a tunnel's receiver keeps between packets, and the reports that it makes of that.

use super::dedup::{Decompressor, SweepBudget};
use super::format::{self, Acknowledgement, ReceiverReport};
use super::repair::Decoder;
use crate::gateway::Features;
use netslice::Time;
use std::time::Duration;

const REPORT_INTERVAL: Duration = Duration::from_millis(20);
/// The interval while at most [`FEW_PACKETS`] are unreported.
const SLOW_REPORT_INTERVAL: Duration = Duration::from_millis(200);
const FEW_PACKETS: u64 = 8;
/// The interval while the sender should hear something at once.
const URGENT_REPORT_INTERVAL: Duration = Duration::from_millis(5);
/// A gap is reported only after this long, since its packet may just have been overtaken.
const REORDERING_WAIT: Duration = Duration::from_millis(1);
/// For this long after the peer's restart, packets of its previous epoch are dropped as late.
const STALE_EPOCH_TIMEOUT: Duration = Duration::from_secs(2);

/// The totals of one run of received packets.
#[derive(Default)]
pub struct Arrivals {
    pub packets: u64,
    pub bytes: u64,
    pub least_delay: Option<u32>,
    pub has_probe: bool,
}

/// The lower of two delays, which are modulo 2³².
#[inline]
pub fn min_delay(a: Option<u32>, b: u32) -> u32 {
    a.filter(|&a| format::micros_between(b, a) < 0).unwrap_or(b)
}

/// The receiver's state for a whole tunnel: the peer's epoch, and the counters of its reports.
pub struct TunnelReception {
    epoch: Option<u32>,
    /// How many times the peer's epoch has changed.
    pub era: u32,
    new_epochs: SweepBudget,
    /// The peer's previous epoch, and until when its packets are dropped.
    stale: Option<(u32, Time)>,
    pub report: ReceiverReport,
    /// The lowest delay since the last report.
    least_delay: Option<u32>,
    /// One bit for each sequence space that the peer uses.
    spaces: u16,
}

impl TunnelReception {
    pub fn new(features: &Features, generation: u32) -> Self {
        let report = ReceiverReport {
            generation,
            cache: features.dedup.unwrap_or(0),
            hold_micros: features.hold.map_or(0, |hold| hold.as_micros() as u32),
            ..ReceiverReport::default()
        };
        TunnelReception {
            epoch: None,
            era: 0,
            new_epochs: SweepBudget::new(0),
            stale: None,
            report,
            least_delay: None,
            spaces: 0,
        }
    }

    /// Accepts packets of `epoch`, and starts a new generation if the epoch is new. Returns the era,
    /// or `None` if the epoch is over or the peer restarts too often.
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
            let generation = self.report.generation.wrapping_add(1);
            self.report =
                ReceiverReport { generation, bytes: 0, expected: 0, arrived: 0, ..self.report };
            self.stale = Some((old, now + STALE_EPOCH_TIMEOUT));
            self.era = self.era.wrapping_add(1);
            self.least_delay = None;
            self.spaces = 0;
        }
        self.epoch = Some(epoch);
        Some(self.era)
    }

    pub fn record(&mut self, space: u8, arrivals: &Arrivals) {
        if let Some(delay) = arrivals.least_delay {
            self.least_delay = Some(min_delay(self.least_delay, delay));
        }
        self.report.bytes += arrivals.bytes;
        self.spaces |= 1 << space;
    }

    /// How many sequence spaces send reports.
    pub fn space_count(&self) -> u32 {
        self.spaces.count_ones()
    }

    fn write_report(&mut self, now: Time, out: &mut Vec<u8>) {
        self.report.least_delay = self.least_delay.take().unwrap_or(self.report.least_delay);
        let about = self.epoch.unwrap_or(0);
        ReceiverReport { about, clock: format::clock(now), ..self.report }.write(out);
    }
}

/// The receiver's state for one sequence space.
pub struct SpaceReception {
    /// The [era](TunnelReception::era) that the rest belongs to.
    pub era: u32,
    pub decoder: Option<Decoder>,
    pub decompressor: Option<Decompressor>,
    /// How many packets have arrived since the last report.
    unreported: u64,
    /// Since when the sender should hear something at once.
    urgent_since: Option<Time>,
    reported_at: Time,
    /// No report goes before this, so that reports leave most of a narrow link to data.
    pub quiet_until: Time,
}

impl SpaceReception {
    pub fn new(features: &Features, era: u32) -> Self {
        SpaceReception {
            era,
            decoder: features.fec.map(|_| Decoder::new()),
            decompressor: features.dedup.map(|_| Decompressor::new()),
            unreported: 0,
            urgent_since: None,
            reported_at: Time::default(),
            quiet_until: Time::default(),
        }
    }

    /// Starts again if the peer has restarted since the last packet.
    pub fn enter(&mut self, era: u32) {
        if std::mem::replace(&mut self.era, era) == era {
            return;
        }
        self.unreported = 0;
        self.urgent_since = None;
        if let Some(decoder) = &mut self.decoder {
            decoder.reset();
        }
        if let Some(decompressor) = &mut self.decompressor {
            decompressor.reset();
        }
    }

    pub fn record(&mut self, arrivals: &Arrivals, now: Time) {
        self.unreported += arrivals.packets;
        if arrivals.has_probe || self.has_news() {
            self.urgent_since.get_or_insert(now);
        }
    }

    fn has_news(&self) -> bool {
        self.decoder.as_ref().is_some_and(|decoder| decoder.has_new_gap)
            || self.decompressor.as_ref().is_some_and(Decompressor::has_many_new)
    }

    /// When the next report is due, if there is anything to report.
    pub fn report_at(&self) -> Option<Time> {
        let has_unacknowledged =
            self.decompressor.as_ref().is_some_and(Decompressor::has_unreported);
        let due = if let Some(since) = self.urgent_since {
            (self.reported_at + URGENT_REPORT_INTERVAL).max(since + REORDERING_WAIT)
        } else if self.unreported > FEW_PACKETS {
            self.reported_at + REPORT_INTERVAL
        } else if self.unreported > 0 || has_unacknowledged {
            self.reported_at + SLOW_REPORT_INTERVAL
        } else {
            return None;
        };
        Some(due.max(self.quiet_until))
    }

    pub fn write_report(&mut self, tunnel: &mut TunnelReception, now: Time, out: &mut Vec<u8>) {
        tunnel.write_report(now, out);
        match &mut self.decoder {
            Some(decoder) => decoder.acknowledge(out),
            None => Acknowledgement::default().write(out),
        }
        if let Some(decompressor) = &mut self.decompressor {
            decompressor.report(out);
        }
        self.unreported = 0;
        self.urgent_since = self.has_news().then_some(now);
        self.reported_at = now;
    }
}
