//! An anti-replay window (RFC 4303 §3.4.3) that several cores use at once, without a lock.
//!
//! Each word has the bits of 32 consecutive sequence numbers, and says which numbers those are. A word only ever
//! moves on to higher ones, so no number is accepted twice.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

const WORDS: u32 = 512;
/// Consecutive numbers go to words that are this far apart, so that two cores rarely write to one cache line.
const STRIDE: u32 = 17;

pub struct SharedWindow([AtomicU64; WORDS as usize]);

/// What `word` becomes by accepting `number`, unless that is a replay.
#[inline]
fn with(word: u64, number: u32) -> Option<u64> {
    let group = u64::from(number / 32);
    let bit = 1 << (number % 32);
    if group > word >> 32 {
        Some(group << 32 | bit)
    } else {
        (group == word >> 32 && word & bit == 0).then_some(word | bit)
    }
}

impl Default for SharedWindow {
    fn default() -> Self {
        let window = SharedWindow(std::array::from_fn(|_| 0.into()));
        // No packet has the number zero.
        window.record(0);
        window
    }
}

impl SharedWindow {
    #[inline]
    fn word(&self, number: u32) -> &AtomicU64 {
        &self.0[(number / 32 * STRIDE % WORDS) as usize]
    }

    #[inline]
    pub fn is_new(&self, number: u32) -> bool {
        with(self.word(number).load(Relaxed), number).is_some()
    }

    /// Records the number of an authentic packet, and returns whether it is new.
    #[inline]
    pub fn record(&self, number: u32) -> bool {
        self.word(number).fetch_update(Relaxed, Relaxed, |word| with(word, number)).is_ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn two_threads_accept_each_number_exactly_once() {
        const LAST: u32 = 200_000;
        let window = SharedWindow::default();
        let accept = || (0..=LAST).filter(|&number| window.record(number)).count();
        let counts = std::thread::scope(|scope| {
            [scope.spawn(accept), scope.spawn(accept)].map(|it| it.join())
        });
        assert_eq!(counts.into_iter().flatten().sum::<usize>(), LAST as usize);
        assert!(window.record(u32::MAX) && !window.record(u32::MAX));
    }

    #[test]
    fn a_late_number_is_accepted_within_the_window() {
        let window = SharedWindow::default();
        assert!((2..32 * WORDS).all(|number| window.record(number)));
        assert!(window.is_new(1));
        assert!(window.record(32 * WORDS) && !window.is_new(1));
    }
}
