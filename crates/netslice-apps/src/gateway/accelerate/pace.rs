//! When each packet of a tunnel may leave. All replicas share one timetable, without a lock.

use netslice::Time;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

/// After a pause, this much of the rate may leave at once.
const BURST: u64 = 500_000;

/// In nanoseconds.
#[derive(Default)]
pub struct Pace {
    /// For 1,024 bytes. Zero is no limit.
    cost: AtomicU64,
    queue: AtomicU64,
    free_at: AtomicU64,
}

impl Pace {
    pub fn set(&self, bytes_per_second: Option<f64>, queue: Duration) {
        self.cost.store(bytes_per_second.map_or(0, |rate| (1024e9 / rate) as u64), Relaxed);
        self.queue.store(queue.as_nanos() as u64, Relaxed);
    }

    #[inline]
    pub fn book(&self, now: Time) -> Booking<'_> {
        let now = now.as_nanos();
        let cost = self.cost.load(Relaxed);
        let start = self.free_at.load(Relaxed).max(now.saturating_sub(BURST));
        Booking { pace: self, now, start, spent: 0, cost, latest: now + self.queue.load(Relaxed) }
    }
}

/// The times of one run of packets. They are taken from the timetable when it is dropped.
pub struct Booking<'pace> {
    pace: &'pace Pace,
    now: u64,
    start: u64,
    /// Times 1,024.
    spent: u64,
    cost: u64,
    latest: u64,
}

impl Booking<'_> {
    /// When the next packet would leave.
    #[inline]
    pub fn time(&self) -> Time {
        Time::from_nanos(self.now.max(self.start + self.spent / 1024))
    }

    #[inline]
    pub fn is_full(&self) -> bool {
        self.time().as_nanos() > self.latest
    }

    pub fn duration(&self, bytes: usize) -> Duration {
        Duration::from_nanos(bytes as u64 * self.cost / 1024)
    }

    #[inline]
    pub fn spend(&mut self, bytes: usize) {
        self.spent += bytes as u64 * self.cost;
    }
}

impl Drop for Booking<'_> {
    #[inline]
    fn drop(&mut self) {
        if self.spent > 0 {
            self.pace.free_at.fetch_max(self.start, Relaxed);
            self.pace.free_at.fetch_add(self.spent.div_ceil(1024), Relaxed);
        }
    }
}
