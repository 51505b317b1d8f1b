//! The TCP windows that a connection tracker shares with the kernel's programs, so that both judge a
//! segment by the same numbers, whichever of them has seen the earlier ones.

use super::OffloadedFlows;
use super::layout::window;
use super::table::Table;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

/// The highest sequence numbers of one end of a connection.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Window {
    /// The number after the last that it has sent.
    pub end: u32,
    /// The highest that it has allowed the other end to send.
    pub limit: u32,
    /// The highest that it has acknowledged.
    pub acknowledged: u32,
    /// The largest window that it has offered.
    pub largest: u32,
}

/// Pairs of [`Window`]s. Each pair has a number, and is free again when its last user has left.
#[derive(Clone, Debug)]
pub struct SharedWindows(Arc<Table>);

impl OffloadedFlows {
    #[doc(hidden)]
    pub fn windows(&self) -> SharedWindows {
        SharedWindows(Arc::clone(&self.0))
    }
}

/// Compares sequence numbers, which wrap around.
pub(super) fn is_after(one: u32, other: u32) -> bool {
    (other.wrapping_sub(one) as i32) < 0
}

impl Window {
    fn words(self) -> [(usize, u32); 4] {
        [
            (window::END, self.end),
            (window::LIMIT, self.limit),
            (window::ACKNOWLEDGED, self.acknowledged),
            (window::LARGEST, self.largest),
        ]
    }

    pub(super) fn read(words: &[AtomicU64; window::WORDS]) -> Self {
        let read = |word: usize| words[word].load(Relaxed) as u32;
        Window {
            end: read(window::END),
            limit: read(window::LIMIT),
            acknowledged: read(window::ACKNOWLEDGED),
            largest: read(window::LARGEST),
        }
    }

    /// Writes the numbers that are higher than those in `words`.
    pub(super) fn raise(self, words: &[AtomicU64; window::WORDS]) {
        for (word, new) in self.words() {
            let higher = |old| is_after(new, old as u32).then_some(new.into());
            let _ = words[word].fetch_update(Relaxed, Relaxed, higher);
        }
    }
}

impl SharedWindows {
    fn pair(&self, number: u32) -> &[[AtomicU64; window::WORDS]] {
        let first = 2 * number as usize;
        self.0.windows.elements().get(first..first + 2).unwrap_or_default()
    }

    /// Fills a free pair, and returns its number. It has no user yet.
    pub fn add(&self, windows: [Window; 2]) -> Option<u32> {
        let number = self.0.state().free_windows.pop_front()?;
        for (words, window) in self.pair(number).iter().zip(windows) {
            for (word, value) in window.words() {
                words[word].store(value.into(), Relaxed);
            }
            words[window::LAST].store(0, Relaxed);
            words[window::IS_CLOSED].store(0, Relaxed);
        }
        Some(number)
    }

    /// Counts one more user of a pair.
    pub fn join(&self, number: u32) {
        self.pair(number)[0][window::USERS].fetch_add(1, Relaxed);
    }

    /// Returns whether that was the last user.
    pub fn leave(&self, number: u32) -> bool {
        let was_last = self.pair(number)[0][window::USERS].fetch_sub(1, Relaxed) == 1;
        if was_last {
            self.0.state().free_windows.push_back(number);
        }
        was_last
    }

    /// Returns `None` for a number that no pair has.
    pub fn get(&self, number: u32) -> Option<[Window; 2]> {
        Some(self.pair(number).first_chunk()?.each_ref().map(Window::read))
    }

    /// The side and the end of the last segment that the kernel has passed since the previous call.
    pub fn take_last(&self, number: u32) -> Option<(usize, u32)> {
        let lasts = self.pair(number).iter().map(|words| words[window::LAST].swap(0, Relaxed));
        let (side, last) = lasts.enumerate().max_by_key(|&(_, last)| last)?;
        (last >= window::IS_LAST).then_some((side, last as u32))
    }

    /// Sends all further segments of a pair's flows to the stage.
    pub fn close(&self, number: u32) {
        self.pair(number).iter().for_each(|words| words[window::IS_CLOSED].store(1, Relaxed));
    }

    /// Changes a pair from `old` to `new`. Where the kernel has moved on meanwhile, the higher number stays.
    pub fn update(&self, number: u32, old: [Window; 2], new: [Window; 2]) {
        for (side, words) in self.pair(number).iter().enumerate() {
            // A number can go down, or jump when it is first learned.
            for ((word, before), (_, after)) in old[side].words().into_iter().zip(new[side].words())
            {
                let replaced = |now: u64| (now as u32 == before).then_some(after.into());
                let _ = words[word].fetch_update(Relaxed, Relaxed, replaced);
            }
            new[side].raise(words);
        }
    }
}
