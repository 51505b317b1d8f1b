//! An anti-replay window (RFC 4303 §3.4.3) that several cores use at once, without a lock.
//!
//! Each word has the bits of 32 consecutive sequence numbers, and says which numbers those are. A word only ever
//! moves on to higher ones, so no number is accepted twice.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};

const WORDS: u32 = 512;
/// Consecutive numbers go to words that are this far apart, so that two cores rarely write to one cache line.
const STRIDE: u32 = 17;

pub struct SharedWindow {
    words: [AtomicU64; WORDS as usize],
    /// The highest group of 32 numbers that has had a packet. Without it, a word that a run of lost packets has
    /// skipped would take numbers from behind the window.
    top_group: AtomicU32,
}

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
        let window = SharedWindow { words: std::array::from_fn(|_| 0.into()), top_group: 0.into() };
        // No packet has the number zero.
        window.record(0);
        window
    }
}

impl SharedWindow {
    #[inline]
    fn word(&self, number: u32) -> &AtomicU64 {
        &self.words[(number / 32 * STRIDE % WORDS) as usize]
    }

    #[inline]
    pub fn is_new(&self, number: u32) -> bool {
        let is_behind = number / 32 + WORDS <= self.top_group.load(Relaxed);
        !is_behind && with(self.word(number).load(Relaxed), number).is_some()
    }

    /// Records the number of an authentic packet, and returns whether it [is still new](Self::is_new).
    #[inline]
    pub fn record(&self, number: u32) -> bool {
        if number / 32 > self.top_group.load(Relaxed) {
            self.top_group.fetch_max(number / 32, Relaxed);
        }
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

    #[test]
    fn the_window_moves_over_numbers_that_were_lost() {
        let window = SharedWindow::default();
        let top = 1 << 20;
        assert!(window.record(top));
        let lowest = top - 32 * (WORDS - 1);
        assert!(window.is_new(lowest));
        assert!((1..lowest).all(|number| !window.is_new(number)));
    }
}
