//! A token-bucket policer.

use super::settings::RateLimitSettings;
use crate::common::FCS;
use netslice::units::Rate;
use netslice::{Batch, Context, Needs, Replication, Stage, Table, TableReader, Time};
use std::time::Duration;

/// Drops what goes beyond a rate, in each direction. It goes by the frames' timestamps, so a capture
/// is limited as it was recorded, however fast it is read.
#[derive(Clone, Debug)]
pub struct RateLimit {
    settings: TableReader<RateLimitSettings>,
    /// One for each input.
    buckets: [TokenBucket; 2],
}

#[derive(Clone, Copy, Debug)]
struct TokenBucket {
    /// In seconds at the rate.
    credit: f64,
    /// When credit was last added.
    last: Time,
}

impl RateLimit {
    /// Lets `rate` through, and after a pause `burst` worth of it at once.
    pub fn new(rate: Rate, burst: Duration) -> Self {
        Self::following(Table::new(RateLimitSettings { rate, burst }).reader())
    }

    pub(super) fn following(mut settings: TableReader<RateLimitSettings>) -> Self {
        let credit = settings.current().burst.as_secs_f64();
        RateLimit { settings, buckets: [TokenBucket { credit, last: Time::default() }; 2] }
    }
}

impl Stage for RateLimit {
    fn needs(&self) -> Needs {
        Needs::new().replication(Replication::Never).inputs(1..=2).outputs(1..=2)
    }

    fn process(&mut self, batch: &mut Batch, cx: &mut Context) {
        let RateLimitSettings { rate, burst } = *self.settings.current();
        let burst = burst.as_secs_f64();
        let TokenBucket { credit, last } = &mut self.buckets[cx.input() % 2];
        for frame in batch.drain() {
            let earned = frame.timestamp().since(*last).as_secs_f64();
            // Frames from several slices are a little out of step, but a looped file starts afresh.
            if earned > 0.0 || last.since(frame.timestamp()) > Duration::from_secs(1) {
                *credit = (*credit + earned).min(burst);
                *last = frame.timestamp();
            }
            // Credit may go below zero, or a frame that costs more than the burst would never pass.
            if *credit < 0.0 {
                cx.discard(frame, "over_rate");
                continue;
            }
            *credit -= match rate {
                Rate::Packets(rate) => 1.0 / rate,
                Rate::Bits(rate) => (8 * (frame.len() + FCS)) as f64 / rate,
            };
            cx.send(cx.opposite(), frame);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_direction_gets_the_rate_and_one_burst() {
        let limit = RateLimit::new("8Mbit".parse().unwrap(), Duration::from_millis(100));
        let mut harness = netslice::Harness::new(limit, 2);
        for _ in 0..10_000 {
            harness.push(0, &[0; 996]);
            harness.push(1, &[0; 996]);
            harness.advance(Duration::from_micros(100));
        }
        for passed in [0, 1].map(|side| harness.take(side).len()) {
            assert!(passed.abs_diff(1100) <= 1, "{passed}");
        }
    }
}
