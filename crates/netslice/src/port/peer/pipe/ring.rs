//! A single-producer, single-consumer ring of words between two processes that distrust each other.
//!
//! Each end keeps its own position in private memory, and only publishes it. The other's position
//! is checked each time that it is read.

use crate::port::peer::ProtocolError;
use crate::sys::memory::{prefetch, prefetch_to_write};
use crate::sys::wakeup::Word;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

/// The two positions come first, each on cache lines of its own.
const HEAD: usize = 0;
const TAIL: usize = 16;
const ENTRIES: usize = 32;

/// The words of a ring of `size` entries, which is a power of two.
pub const fn words(size: usize) -> usize {
    ENTRIES + size
}

#[inline]
fn entry<W>(ring: &[W], position: u64) -> &W {
    let entries = &ring[ENTRIES..];
    &entries[position as usize & (entries.len() - 1)]
}

/// Up to `count` entries from `position` on, as far as the ring's end.
#[inline]
fn contiguous<W>(ring: &[W], position: u64, count: usize) -> &[W] {
    let entries = &ring[ENTRIES..];
    let rest = &entries[position as usize & (entries.len() - 1)..];
    &rest[..count.min(rest.len())]
}

/// The cache lines of `count` entries from `position` on.
#[inline]
fn lines<W>(ring: &[W], position: u64, count: usize) -> impl Iterator<Item = *const u8> {
    let starts = (0..count as u64).step_by(8).map(move |ahead| position.wrapping_add(ahead + 7));
    starts.map(|position| std::ptr::from_ref(entry(ring, position)).cast())
}

/// The producer's private state. `tail` is the last position that it has seen of the consumer.
#[derive(Clone, Copy, Default)]
pub struct Writer {
    head: u64,
    published: u64,
    tail: u64,
}

impl Writer {
    /// How many entries fit. The reader's position is fetched only if the cached one leaves room
    /// for fewer than `wanted`.
    #[inline]
    pub fn room(&mut self, ring: &[impl Word], wanted: usize) -> Result<usize, ProtocolError> {
        let size = ring.len() - ENTRIES;
        if size - (self.head.wrapping_sub(self.tail) as usize) < wanted {
            let tail = ring[TAIL].load(Acquire);
            if tail.wrapping_sub(self.tail) > self.published.wrapping_sub(self.tail) {
                return Err(ProtocolError);
            }
            self.tail = tail;
        }
        Ok(size - self.head.wrapping_sub(self.tail) as usize)
    }

    /// Adds an entry without publishing it. There must be [`room`](Self::room).
    #[inline]
    pub fn push(&mut self, ring: &[impl Word], value: u64) {
        entry(ring, self.head).store(value, Relaxed);
        self.head = self.head.wrapping_add(1);
    }

    /// Prefetches the next `count` entries for writing. Cache lines then leave the reader's core in
    /// parallel, and not one at each store.
    #[inline]
    pub fn prefetch(&self, ring: &[impl Word], count: usize) {
        lines(ring, self.head, count).for_each(prefetch_to_write);
    }

    /// The places of the next `count` entries, as far as the ring's end. There must be room for them.
    #[inline]
    pub fn next_words<'ring, W>(&self, ring: &'ring [W], count: usize) -> &'ring [W] {
        contiguous(ring, self.head, count)
    }

    /// Adds `count` entries that were written to [`next_words`](Self::next_words).
    #[inline]
    pub fn advance(&mut self, count: usize) {
        self.head = self.head.wrapping_add(count as u64);
    }

    /// Makes the pushed entries visible to the reader, and returns whether there were any.
    #[inline]
    pub fn publish(&mut self, ring: &[impl Word]) -> bool {
        let fresh = std::mem::replace(&mut self.published, self.head) != self.head;
        if fresh {
            ring[HEAD].store(self.head, Release);
        }
        fresh
    }
}

/// The consumer's private state. `head` is the last position that it has seen of the producer.
#[derive(Clone, Copy, Default)]
pub struct Reader {
    tail: u64,
    released: u64,
    head: u64,
}

impl Reader {
    /// How many entries can be read. The writer's position is fetched only if the cached one gives
    /// fewer than `wanted`.
    #[inline]
    pub fn available(&mut self, ring: &[impl Word], wanted: usize) -> Result<usize, ProtocolError> {
        if (self.head.wrapping_sub(self.tail) as usize) < wanted {
            let head = ring[HEAD].load(Acquire);
            let most = self.released.wrapping_add((ring.len() - ENTRIES) as u64);
            if head.wrapping_sub(self.head) > most.wrapping_sub(self.head) {
                return Err(ProtocolError);
            }
            self.head = head;
        }
        Ok(self.head.wrapping_sub(self.tail) as usize)
    }

    /// Prefetches up to `count` of the entries that are known to be there.
    #[inline]
    pub fn prefetch(&self, ring: &[impl Word], count: usize) {
        lines(ring, self.tail, count.min(self.head.wrapping_sub(self.tail) as usize))
            .for_each(prefetch);
    }

    /// Up to `count` entries, which must be [`available`](Self::available), as far as the ring's
    /// end. Each is to be loaded once, since the writer can change it.
    #[inline]
    pub fn peek<'ring, W: Word>(&self, ring: &'ring [W], count: usize) -> &'ring [W] {
        contiguous(ring, self.tail, count)
    }

    #[inline]
    pub fn advance(&mut self, count: usize) {
        self.tail = self.tail.wrapping_add(count as u64);
    }

    /// Lets the writer reuse the slots that have been read.
    #[inline]
    pub fn release(&mut self, ring: &[impl Word]) {
        if std::mem::replace(&mut self.released, self.tail) != self.tail {
            ring[TAIL].store(self.tail, Release);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sys::wakeup;
    use loom::cell::UnsafeCell;
    use loom::sync::{Arc, atomic::AtomicU64};

    fn ring<W: From<u64>>(size: usize, position: u64) -> (Vec<W>, Writer, Reader) {
        let words = (0..words(size)).map(|_| W::from(position)).collect();
        let writer = Writer { head: position, published: position, tail: position };
        (words, writer, Reader { tail: position, released: position, head: position })
    }

    /// Three entries through two places, across the wrap of the positions. Each stands for a buffer
    /// that is written before it is sent, so the checker also sees a race on that.
    #[test]
    #[expect(unsafe_code)]
    fn in_every_interleaving_entries_arrive_once_in_order_and_after_their_buffers() {
        loom::model(|| {
            let (words, mut writer, mut reader) = ring::<AtomicU64>(2, u64::MAX - 1);
            let shared = Arc::new((words, [(); 3].map(|()| UnsafeCell::new(0))));
            let theirs = shared.clone();
            let sender = loom::thread::spawn(move || {
                for n in 0..3 {
                    while writer.room(&theirs.0, 1).unwrap() == 0 {
                        loom::thread::yield_now();
                    }
                    // SAFETY: the checker fails the test if this can race.
                    theirs.1[n].with_mut(|buffer| unsafe { *buffer = 100 + n });
                    writer.push(&theirs.0, n as u64);
                    writer.publish(&theirs.0);
                }
            });
            for n in 0..3 {
                while reader.available(&shared.0, 1).unwrap() == 0 {
                    loom::thread::yield_now();
                }
                assert_eq!(reader.peek(&shared.0, 1)[0].load(Relaxed), n as u64);
                reader.advance(1);
                // SAFETY: as above.
                assert_eq!(shared.1[n].with(|buffer| unsafe { *buffer }), 100 + n);
                reader.release(&shared.0);
            }
            sender.join().unwrap();
        });
    }

    #[test]
    fn in_no_interleaving_does_a_reader_sleep_through_an_entry() {
        loom::model(|| {
            let (words, mut writer, mut reader) = ring::<AtomicU64>(2, 0);
            let shared = Arc::new((words, AtomicU64::new(0)));
            let theirs = shared.clone();
            let sender = loom::thread::spawn(move || {
                writer.push(&theirs.0, 7);
                writer.publish(&theirs.0);
                wakeup::needs_wakeup(&theirs.1)
            });
            wakeup::arm(&shared.1);
            let sleeps = reader.available(&shared.0, 1).unwrap() == 0;
            assert!(sender.join().unwrap() || !sleeps);
        });
    }

    #[test]
    fn a_position_that_goes_back_or_too_far_is_a_protocol_error() {
        for (position, fine) in [(9, false), (10, true), (14, true), (15, false)] {
            let (words, _, mut reader) = ring::<std::sync::atomic::AtomicU64>(4, 10);
            words[HEAD].store(position, Relaxed);
            assert_eq!(reader.available(&words, 1).is_ok(), fine, "{position}");
        }
        for (position, fine) in [(9, false), (11, true), (12, false)] {
            let (words, mut writer, _) = ring::<std::sync::atomic::AtomicU64>(4, 10);
            writer.push(&words, 0);
            writer.publish(&words);
            words[TAIL].store(position, Relaxed);
            assert_eq!(writer.room(&words, 4).is_ok(), fine, "{position}");
        }
    }
}
