//! A limit on the passes over a log's bitmap that a peer can cause.
//!
//! A new epoch, a jump in position and a long run in a report each take a few bytes to send, and a
//! pass over as much as the whole bitmap to follow. An honest peer causes a few after a restart.

use netslice::Time;
use std::time::Duration;

/// A peer may have the bits for this many bytes of the log visited in a microsecond. That is ten
/// words, or 320 Gbit/s of traffic.
const BYTES_PER_MICROSECOND: u64 = 40 << 10;
/// So many whole passes may come at once.
const BURST: u32 = 4;
/// What a small log or none counts as, since a new epoch also resets the decoders.
const LEAST_SIZE: u64 = 64 << 20;

pub struct Budget {
    size: u64,
    /// When all that has been spent will have been earned again.
    full_at: Time,
}

fn cost(bytes: u64) -> Duration {
    Duration::from_nanos(bytes * 1000 / BYTES_PER_MICROSECOND)
}

impl Budget {
    pub fn new(log_size: u64) -> Self {
        Budget { size: log_size.max(LEAST_SIZE), full_at: Time::default() }
    }

    /// Pays for a pass over `bytes` of the log, or returns false.
    pub fn spend(&mut self, bytes: u64, now: Time) -> bool {
        let full_at = self.full_at.max(now) + cost(bytes.min(self.size));
        let is_allowed = full_at.since(now) <= cost(self.size) * BURST;
        if is_allowed {
            self.full_at = full_at;
        }
        is_allowed
    }

    /// The same for the whole log.
    pub fn spend_pass(&mut self, now: Time) -> bool {
        self.spend(self.size, now)
    }
}
