//! Paces a tunnel by giving each packet an earliest departure time. All replicas share one
//! schedule, without a lock.

use netslice::Time;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

/// After a pause, this many nanoseconds' worth of packets may leave at once.
const BURST: u64 = 500_000;

/// A tunnel's schedule. All values are in nanoseconds.
#[derive(Default)]
pub struct Pacer {
    /// The time that 1,024 bytes take, or zero for no limit.
    cost: AtomicU64,
    /// The longest that a packet may wait.
    queue: AtomicU64,
    /// When the packets that are scheduled so far will have left.
    free_at: AtomicU64,
}

impl Pacer {
    pub fn set(&self, bytes_per_second: Option<f64>, queue: Duration) {
        self.cost.store(bytes_per_second.map_or(0, |rate| (1024e9 / rate) as u64), Relaxed);
        self.queue.store(queue.as_nanos() as u64, Relaxed);
    }

    /// How long a packet would have to wait now.
    pub fn backlog(&self, now: Time) -> Duration {
        Duration::from_nanos(self.free_at.load(Relaxed).saturating_sub(now.as_nanos()))
    }

    /// Starts scheduling a run of packets.
    #[inline]
    pub fn schedule(&self, now: Time) -> Schedule<'_> {
        let now = now.as_nanos();
        let cost = self.cost.load(Relaxed);
        let start = self.free_at.load(Relaxed).max(now.saturating_sub(BURST));
        Schedule { pacer: self, now, start, spent: 0, cost, latest: now + self.queue.load(Relaxed) }
    }
}

/// The departure times of one run of packets. Dropping it adds the run to the shared schedule.
pub struct Schedule<'pacer> {
    pacer: &'pacer Pacer,
    now: u64,
    start: u64,
    /// The time that the run takes so far, in 1/1024 ns.
    spent: u64,
    cost: u64,
    /// The latest departure time that the queue allows.
    latest: u64,
}

impl Schedule<'_> {
    /// When the next packet would leave.
    #[inline]
    pub fn time(&self) -> Time {
        Time::from_nanos(self.now.max(self.start + self.spent / 1024))
    }

    /// Whether the next packet would wait longer than the queue allows.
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

impl Drop for Schedule<'_> {
    #[inline]
    fn drop(&mut self) {
        if self.spent > 0 {
            self.pacer.free_at.fetch_max(self.start, Relaxed);
            self.pacer.free_at.fetch_add(self.spent.div_ceil(1024), Relaxed);
        }
    }
}
