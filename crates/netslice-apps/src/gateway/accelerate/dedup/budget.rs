//! A rate limit on the sweeps over a log's bitmap that a peer can cause.
//!
//! A restart or a long range in a report costs the peer a few bytes, but can
//! cost us a sweep over the whole bitmap. An honest peer causes only a few, after a restart.

use netslice::Time;
use std::time::Duration;

/// The sustained rate, in bytes of the log whose bits are visited. It equals ten bitmap words a
/// microsecond, or 320 Gbit/s of traffic.
const BYTES_PER_MICROSECOND: u64 = 40 << 10;
/// How many whole sweeps may come at once.
const BURST: u32 = 4;
/// A smaller log counts as this large, since a new epoch also resets the FEC decoders.
const LEAST_SIZE: u64 = 64 << 20;

/// A token bucket.
pub struct SweepBudget {
    size: u64,
    /// When the bucket will be full again.
    full_at: Time,
}

fn cost(bytes: u64) -> Duration {
    Duration::from_nanos(bytes * 1000 / BYTES_PER_MICROSECOND)
}

impl SweepBudget {
    pub fn new(log_size: u64) -> Self {
        SweepBudget { size: log_size.max(LEAST_SIZE), full_at: Time::default() }
    }

    /// Pays for a sweep over `bytes` of the log, or returns false.
    pub fn spend(&mut self, bytes: u64, now: Time) -> bool {
        let full_at = self.full_at.max(now) + cost(bytes.min(self.size));
        let is_allowed = full_at.since(now) <= cost(self.size) * BURST;
        if is_allowed {
            self.full_at = full_at;
        }
        is_allowed
    }

    /// Pays for a sweep over the whole log, or returns false.
    pub fn spend_pass(&mut self, now: Time) -> bool {
        self.spend(self.size, now)
    }
}
