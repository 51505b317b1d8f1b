//! Waking a reader that may be asleep, without a system call while it is not.
//!
//! The reader raises a flag and then looks at its rings; the writer publishes and then looks at
//! the flag. With a full fence between the two steps on both sides, at least one sees the other.

use std::sync::atomic::{AtomicU64, Ordering};

/// An atomic word. This is a trait so that the tests can use the atomics of loom, the model checker.
pub trait Word {
    fn load(&self, order: Ordering) -> u64;
    fn store(&self, value: u64, order: Ordering);
    fn swap(&self, value: u64, order: Ordering) -> u64;
    fn fence();
}

macro_rules! word {
    ($atomic:ty, $fence:path) => {
        impl Word for $atomic {
            #[inline]
            fn load(&self, order: Ordering) -> u64 {
                self.load(order)
            }

            #[inline]
            fn store(&self, value: u64, order: Ordering) {
                self.store(value, order);
            }

            #[inline]
            fn swap(&self, value: u64, order: Ordering) -> u64 {
                self.swap(value, order)
            }

            #[inline]
            fn fence() {
                $fence(Ordering::SeqCst);
            }
        }
    };
}

word!(AtomicU64, std::sync::atomic::fence);
#[cfg(test)]
word!(loom::sync::atomic::AtomicU64, loom::sync::atomic::fence);

/// Raises the flag, as the reader's first step. The reader may sleep if its rings are still empty
/// after this.
#[inline]
pub fn arm<W: Word>(asleep: &W) {
    asleep.swap(1, Ordering::Relaxed);
    W::fence();
}

/// Lowers the flag once the reader is awake.
#[inline]
pub fn disarm(asleep: &impl Word) {
    take(asleep);
}

#[inline]
fn take(asleep: &impl Word) -> bool {
    asleep.load(Ordering::Relaxed) != 0 && asleep.swap(0, Ordering::Relaxed) != 0
}

/// Checks the flag, as the writer's second step. Returns whether the reader has to be woken.
#[inline]
pub fn needs_wakeup<W: Word>(asleep: &W) -> bool {
    W::fence();
    take(asleep)
}

/// The writer's side, for a writer that polls in a loop.
///
/// A fence waits until the other core has given up every cache line that was just written. So the
/// fence is put off until the first turn of the loop that writes nothing.
#[derive(Default)]
pub struct Notifier {
    wrote: bool,
    owes_fence: bool,
}

impl Notifier {
    /// Call after publishing. Returns whether the reader has to be woken.
    #[inline]
    pub fn published(&mut self, asleep: &impl Word) -> bool {
        self.wrote = true;
        self.owes_fence = true;
        take(asleep)
    }

    /// Whether anything was published in this turn.
    #[inline]
    pub fn wrote(&self) -> bool {
        self.wrote
    }

    /// Call at the end of each turn. Returns whether the reader has to be woken.
    #[inline]
    pub fn turn_ended(&mut self, asleep: &impl Word) -> bool {
        if std::mem::take(&mut self.wrote) {
            return false;
        }
        std::mem::take(&mut self.owes_fence) && needs_wakeup(asleep)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use loom::sync::{Arc, atomic::AtomicU64};

    /// Whether in some interleaving the reader sleeps through a write and nobody wakes it.
    fn can_lose_wakeup(turns_after_writing: usize) -> bool {
        let lost = std::sync::Arc::new(std::sync::atomic::AtomicBool::new(false));
        let seen = lost.clone();
        loom::model(move || {
            let shared = Arc::new([AtomicU64::new(0), AtomicU64::new(0)]);
            let theirs = shared.clone();
            let reader = loom::thread::spawn(move || {
                arm(&theirs[0]);
                theirs[1].load(Ordering::Acquire) == 0
            });
            let mut notifier = Notifier::default();
            shared[1].store(1, Ordering::Release);
            let mut woken = notifier.published(&shared[0]);
            for _ in 0..turns_after_writing {
                woken |= notifier.turn_ended(&shared[0]);
            }
            seen.fetch_or(reader.join().unwrap() && !woken, Ordering::Relaxed);
        });
        lost.load(Ordering::Relaxed)
    }

    #[test]
    fn a_reader_is_woken_by_the_writers_first_idle_turn() {
        assert_eq!([1, 2].map(can_lose_wakeup), [true, false]);
    }
}
