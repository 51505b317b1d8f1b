//! Accounting for lent buffers in runs.
//!
//! Most buffers come back in the order in which they were lent, and one entry returns any number of
//! those. A buffer gets a record of its own only when a later one overtakes it.

use super::format::Return;
use crate::frame::{Frame, Pool, PoolSize};
use crate::port::peer::ProtocolError;
use std::collections::VecDeque;

/// The lender's side: the handles of the frames of one pool that the peer has.
pub struct Lent {
    queue: VecDeque<Frame>,
    /// The frames that the peer holds on to, by buffer index.
    kept: Vec<Option<Frame>>,
    kept_count: usize,
}

impl Lent {
    pub fn new(size: PoolSize, window: usize) -> Self {
        Lent {
            queue: VecDeque::with_capacity(window),
            kept: (0..size.frames()).map(|_| None).collect(),
            kept_count: 0,
        }
    }

    #[inline]
    pub fn count(&self) -> usize {
        self.queue.len() + self.kept_count
    }

    #[inline]
    pub fn extend(&mut self, frames: impl Iterator<Item = Frame>) {
        self.queue.extend(frames);
    }

    /// Carries out an entry. Returns how many buffers it freed, and how many of those are large.
    #[inline]
    pub fn redeem(
        &mut self,
        entry: Return,
        pool: &mut Pool,
    ) -> Result<(usize, usize), ProtocolError> {
        match entry {
            Return::Run(count) | Return::Keep(count) if count > self.queue.len() => {
                Err(ProtocolError)
            }
            Return::Run(count) => Ok(pool.free_each(self.queue.drain(..count))),
            Return::Keep(count) => {
                self.keep(count);
                Ok((0, 0))
            }
            Return::Kept(index) => {
                let frame = self.kept.get_mut(index).and_then(Option::take).ok_or(ProtocolError)?;
                self.kept_count -= 1;
                Ok(pool.free_each(std::iter::once(frame)))
            }
        }
    }

    fn keep(&mut self, count: usize) {
        self.kept_count += count;
        for frame in self.queue.drain(..count) {
            let (_, index, _) = frame.address();
            // A buffer has one handle, so the place is empty.
            self.kept[index] = Some(frame);
        }
    }

    /// Frees all buffers but those whose index `is_held`.
    pub fn free_all_but(&mut self, is_held: impl Fn(usize) -> bool, pool: &mut Pool) {
        self.keep(self.queue.len());
        let free = self.kept.iter_mut().enumerate().filter(|(index, _)| !is_held(*index));
        self.kept_count -= pool.free_each(free.filter_map(|(_, place)| place.take())).0;
    }
}

impl Drop for Lent {
    fn drop(&mut self) {
        self.queue.drain(..).chain(self.kept.drain(..).flatten()).for_each(Frame::forfeit);
    }
}

/// The borrower's side, which mirrors the lender's queue.
pub struct Borrowed {
    /// The indices of the buffers in the queue.
    queue: VecDeque<u32>,
    /// By buffer index, whether the lender has been told that we hold on to it.
    is_kept: Vec<bool>,
    /// How many buffers have left the front of the queue without the lender being told yet.
    run: usize,
}

impl Borrowed {
    pub fn new(size: PoolSize, window: usize) -> Self {
        Borrowed {
            queue: VecDeque::with_capacity(window),
            is_kept: vec![false; size.frames()],
            run: 0,
        }
    }

    #[inline]
    pub fn extend(&mut self, frames: &[Frame]) {
        self.queue.extend(frames.iter().map(|frame| frame.address().1 as u32));
    }

    /// Notes that a borrowed buffer is free. It calls `tell` at most twice for each buffer, counting
    /// the call in [`end_run`](Self::end_run).
    #[inline(always)]
    pub fn give_back(&mut self, index: usize, tell: impl FnMut(Return)) {
        if self.queue.front() == Some(&(index as u32)) {
            self.queue.pop_front();
            self.run += 1;
        } else {
            self.give_back_out_of_order(index, tell);
        }
    }

    #[inline(never)]
    fn give_back_out_of_order(&mut self, index: usize, mut tell: impl FnMut(Return)) {
        if std::mem::take(&mut self.is_kept[index]) {
            return tell(Return::Kept(index));
        }
        self.end_run(&mut tell);
        let mut overtaken = 0;
        while let Some(earlier) = self.queue.pop_front().filter(|&it| it as usize != index) {
            self.is_kept[earlier as usize] = true;
            overtaken += 1;
        }
        tell(Return::Keep(overtaken));
        self.run = 1;
    }

    #[inline]
    pub fn end_run(&mut self, mut tell: impl FnMut(Return)) {
        if self.run > 0 {
            tell(Return::Run(std::mem::take(&mut self.run)));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    const SIZE: PoolSize = PoolSize { small: 64, large: 1 };

    fn lend(count: usize, pool: &mut Pool, lent: &mut Lent, borrowed: &mut Borrowed) -> Vec<usize> {
        let frames: Vec<_> = std::iter::from_fn(|| pool.alloc(60)).take(count).collect();
        let indices = frames.iter().map(|frame| frame.address().1).collect();
        borrowed.extend(&frames);
        lent.extend(frames.into_iter());
        indices
    }

    fn parts() -> (Pool, Lent, Borrowed) {
        (Pool::new(SIZE, 0, None).unwrap(), Lent::new(SIZE, 64), Borrowed::new(SIZE, 64))
    }

    #[test]
    fn only_a_buffer_that_is_overtaken_gets_an_entry_of_its_own() {
        let (mut pool, mut lent, mut borrowed) = parts();
        let mut indices = lend(50, &mut pool, &mut lent, &mut borrowed);
        let held = indices.remove(10);
        let mut entries = Vec::new();
        for index in indices.into_iter().chain([held]) {
            borrowed.give_back(index, |entry| entries.push(entry));
        }
        borrowed.end_run(|entry| entries.push(entry));
        assert_eq!(
            entries,
            [Return::Run(10), Return::Keep(1), Return::Kept(held), Return::Run(39)]
        );
    }

    #[test]
    fn returning_what_was_not_lent_is_a_protocol_error() {
        let (mut pool, mut lent, mut borrowed) = parts();
        let indices = lend(2, &mut pool, &mut lent, &mut borrowed);
        for entry in [Return::Run(3), Return::Keep(3), Return::Kept(indices[0]), Return::Kept(99)] {
            assert!(lent.redeem(entry, &mut pool).is_err(), "{entry:?}");
        }
        assert_eq!(lent.count(), 2);
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: proptest::test_runner::RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn in_any_order_the_lender_frees_exactly_what_was_given_back(
            turns in prop::collection::vec((0..20usize, prop::collection::vec(0..6usize, 0..20)), 1..30),
        ) {
            let (mut pool, mut lent, mut borrowed) = parts();
            let mut held = Vec::new();
            for (count, picks) in turns {
                held.extend(lend(count, &mut pool, &mut lent, &mut borrowed));
                let before = held.len();
                let mut entries = Vec::new();
                for pick in picks.iter().take(before) {
                    let index = held.remove(pick.saturating_sub(3) % held.len());
                    borrowed.give_back(index, |entry| entries.push(entry));
                }
                borrowed.end_run(|entry| entries.push(entry));
                prop_assert!(entries.len() <= 2 * (before - held.len()));
                for entry in entries {
                    prop_assert!(lent.redeem(entry, &mut pool).is_ok());
                }
                let out = lent.queue.iter().chain(lent.kept.iter().flatten());
                let mut out: Vec<_> = out.map(|frame| frame.address().1).collect();
                let mut expected = held.clone();
                out.sort_unstable();
                expected.sort_unstable();
                prop_assert_eq!((lent.count(), out), (held.len(), expected));
            }
        }
    }
}
