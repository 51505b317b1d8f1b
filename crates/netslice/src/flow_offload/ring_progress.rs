//! Telling the kernel how far we have got with an RX ring, so that a flow never overtakes itself.
//!
//! The kernel counts the frames that it offers to a ring. When a packet of an offloaded flow goes to
//! the stage, the flow's entry gets that count. Its later packets follow it there, until we have
//! published that so many frames are done.

use super::layout::ring;
use super::table::Table;
use crate::Time;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Duration;

/// Asking for a ring's losses takes a system call.
const LOSS_CHECK_PERIOD: Duration = Duration::from_millis(1);

/// Our position among the frames that one ring was offered.
pub struct RingProgress {
    table: Arc<Table>,
    index: usize,
    capacity: u64,
    /// Frames taken from the ring.
    taken: u64,
    /// The ring's losses that were offered before any frame that is still in it.
    lost: u64,
    /// Its losses at the last check, and `taken` at that time.
    checked: (u64, u64),
    next_check: Time,
    /// The position that the next [`publish`](Self::publish) makes known.
    marked: u64,
}

impl RingProgress {
    pub fn new(table: &Arc<Table>, index: u32, capacity: usize) -> Self {
        RingProgress {
            table: Arc::clone(table),
            index: index as usize,
            capacity: capacity as u64,
            taken: 0,
            lost: 0,
            checked: (0, 0),
            next_check: Time::default(),
            marked: 0,
        }
    }

    fn word(&self, word: usize) -> &AtomicU64 {
        &self.table.rings.elements()[self.index][word]
    }

    /// Every write takes the cache line from the CPUs that receive.
    fn set(&self, word: usize, value: u64) {
        if self.word(word).load(Relaxed) != value {
            self.word(word).store(value, Release);
        }
    }

    /// Notes that `count` more frames were taken. `losses` asks the kernel how many it has dropped.
    #[inline]
    pub fn advance(&mut self, count: usize, is_empty: bool, now: Time, losses: impl Fn() -> u64) {
        self.taken += count as u64;
        let (checked_losses, taken_at_check) = self.checked;
        // A lost frame counts only once all that was in the ring before it has been taken.
        let has_turned_over = self.taken - taken_at_check >= self.capacity;
        if !is_empty && !has_turned_over {
            return;
        }
        self.lost = checked_losses;
        if has_turned_over || now >= self.next_check {
            self.next_check = now + LOSS_CHECK_PERIOD;
            if has_turned_over || self.is_awaited() {
                self.checked = (losses(), self.taken);
            }
        }
        self.set(ring::OVERFLOWS, (!is_empty && self.checked.0 > self.lost).into());
    }

    /// Whether a flow waits for a position that has not been published.
    pub fn is_awaited(&self) -> bool {
        self.word(ring::AWAITED).load(Acquire) > self.word(ring::DONE).load(Relaxed)
    }

    /// Remembers the present position.
    #[inline]
    pub fn mark(&mut self) {
        self.marked = self.taken + self.lost;
    }

    /// Says that the frames up to the mark have left the graph.
    #[inline]
    pub fn publish(&self) {
        self.set(ring::DONE, self.marked);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn losses_count_only_after_the_frames_that_were_ahead_of_them() {
        let table = Table::new(1, true).unwrap();
        let mut progress = RingProgress::new(&table, 1, 100);
        let mut done_after = |count, is_empty, losses: u64| {
            progress.advance(count, is_empty, Time::default(), || losses);
            progress.mark();
            progress.publish();
            [ring::DONE, ring::OVERFLOWS].map(|word| progress.word(word).load(Relaxed))
        };
        assert_eq!(done_after(100, false, 30), [100, 1]);
        assert_eq!(done_after(99, false, 50), [199, 1]);
        assert_eq!(done_after(1, false, 50), [230, 1]);
        assert_eq!(done_after(10, true, 50), [260, 0]);
    }
}
