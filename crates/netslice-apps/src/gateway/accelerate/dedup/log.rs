//! The deduplication cache: a ring of chunks with the latest payloads, which all slices share.
//!
//! A chunk has one writer at a time, which locks it for a run of packets. Readers take no lock.
//! Like those of a seqlock, they check afterwards that the chunk has not been reused meanwhile.

use crate::gateway::shared::lock;
use netslice::cache;
use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, fence};
use std::sync::{Mutex, MutexGuard};

/// The bytes that one bit of the bitmap stands for.
const BLOCK: usize = 64;
const BITS: usize = u64::BITS as usize;
const WORD: usize = size_of::<u64>();
/// A log has about this many chunks, of a length within these limits.
const CHUNKS: u64 = 256;
const CHUNK_LENS: [u64; 2] = [64 << 10, 4 << 20];
/// A chunk's number has fewer bits than this, and its era is above them in its tag.
const NUMBER_BITS: u32 = 40;
/// The tag of a chunk that has nothing.
const EMPTY: u64 = 0;

#[repr(align(64))]
#[derive(Default)]
struct Chunk {
    /// Says which era and positions the chunk has. A later chunk has a higher tag.
    tag: AtomicU64,
    /// The writer's lock, and the end of what has been written.
    filled: Mutex<usize>,
}

/// A position in the log, worked out once.
#[derive(Clone, Copy)]
pub struct Place {
    /// The index of the chunk in the ring.
    pub slot: usize,
    pub offset: usize,
    tag: u64,
}

/// Positions count the bytes from the start of an *era*, and never wrap. A new era makes all that
/// is in the log invalid, without a sweep.
pub struct ByteLog {
    words: Box<[AtomicU64]>,
    /// One bit for each block, which is set if the receiver has the whole block.
    present: Box<[AtomicU64]>,
    chunks: Box<[Chunk]>,
    chunk_len: usize,
}

impl ByteLog {
    pub fn new(size: u64) -> Self {
        let chunk_len = (size / CHUNKS).next_power_of_two().clamp(CHUNK_LENS[0], CHUNK_LENS[1]);
        let count = (size / chunk_len).max(1);
        let bytes = (count * chunk_len) as usize;
        ByteLog {
            words: cache::table(bytes / WORD, AtomicU64::default),
            present: cache::table(bytes / BLOCK / BITS, AtomicU64::default),
            chunks: (0..count).map(|_| Chunk::default()).collect(),
            chunk_len: chunk_len as usize,
        }
    }

    #[inline]
    pub fn chunk_count(&self) -> usize {
        self.chunks.len()
    }

    #[inline]
    pub fn chunk_len(&self) -> usize {
        self.chunk_len
    }

    #[inline]
    pub fn place(&self, era: u32, position: u64) -> Place {
        let number = (position >> self.chunk_len.trailing_zeros()) % (1 << (NUMBER_BITS - 1));
        Place {
            slot: (number % self.chunks.len() as u64) as usize,
            offset: position as usize & (self.chunk_len - 1),
            tag: u64::from(era) << NUMBER_BITS | (number + 1),
        }
    }

    #[inline]
    fn words_of(&self, slot: usize) -> &[AtomicU64] {
        &self.words[slot * self.chunk_len / WORD..][..self.chunk_len / WORD]
    }

    #[inline]
    fn bitmap_of(&self, slot: usize) -> &[AtomicU64] {
        let len = self.chunk_len / BLOCK / BITS;
        &self.present[slot * len..][..len]
    }

    /// Whether the log has the chunk of `place`.
    #[inline]
    pub fn has_chunk(&self, place: Place) -> bool {
        self.chunks[place.slot].tag.load(Acquire) == place.tag
    }

    /// Locks the chunk of `place`, if the log has it.
    pub fn lock(&self, place: Place) -> Option<ChunkWriter<'_>> {
        let filled = lock(&self.chunks[place.slot].filled);
        self.has_chunk(place).then_some(ChunkWriter { log: self, place, filled })
    }

    /// Like [`lock`](Self::lock), but first reuses an older chunk that is in the way.
    pub fn claim(&self, place: Place) -> Option<ChunkWriter<'_>> {
        let chunk = &self.chunks[place.slot];
        let mut filled = lock(&chunk.filled);
        if chunk.tag.load(Relaxed) < place.tag {
            // A reader that sees any of the following writes must also see that the tag has changed.
            chunk.tag.store(EMPTY, Relaxed);
            fence(Release);
            self.bitmap_of(place.slot).iter().for_each(|bits| bits.store(0, Relaxed));
            *filled = 0;
            chunk.tag.store(place.tag, Release);
        }
        self.has_chunk(place).then_some(ChunkWriter { log: self, place, filled })
    }

    /// Marks every block as absent. No writer may confirm any meanwhile.
    pub fn forget(&self) {
        self.present.iter().for_each(|bits| bits.store(0, Relaxed));
    }

    #[inline]
    fn has_block(&self, slot: usize, block: usize) -> bool {
        self.bitmap_of(slot)[block / BITS].load(Acquire) >> (block % BITS) & 1 != 0
    }

    /// How many bytes from `place` on are present, up to `most` and within its chunk.
    #[inline]
    pub fn present_after(&self, place: Place, most: usize) -> usize {
        let Place { slot, offset, .. } = place;
        if !self.has_chunk(place) {
            return 0;
        }
        let end = self.chunk_len.min(offset + most);
        let gap = (offset / BLOCK..end.div_ceil(BLOCK)).find(|&it| !self.has_block(slot, it));
        gap.map_or(end, |gap| gap * BLOCK).saturating_sub(offset)
    }

    /// Like [`present_after`](Self::present_after), for the bytes that end at `place`.
    #[inline]
    pub fn present_before(&self, place: Place, most: usize) -> usize {
        let Place { slot, offset, .. } = place;
        if !self.has_chunk(place) {
            return 0;
        }
        let start = offset.saturating_sub(most);
        let gap = (start / BLOCK..offset.div_ceil(BLOCK)).rfind(|&it| !self.has_block(slot, it));
        offset.saturating_sub(gap.map_or(start, |gap| (gap + 1) * BLOCK))
    }

    /// Copies bytes that have been found present. Returns false if their chunk has been reused
    /// since, and `out` then has nonsense.
    #[inline]
    pub fn read(&self, place: Place, out: &mut [u8]) -> bool {
        let bytes_of = |word: &AtomicU64| word.load(Relaxed).to_ne_bytes();
        let words = self.words_of(place.slot);
        let skipped = place.offset % WORD;
        let (head, rest) = out.split_at_mut(out.len().min(place.offset.wrapping_neg() % WORD));
        if !head.is_empty() {
            head.copy_from_slice(&bytes_of(&words[place.offset / WORD])[skipped..][..head.len()]);
        }
        let words = &words[place.offset.div_ceil(WORD)..];
        let (whole, tail) = rest.as_chunks_mut();
        whole.iter_mut().zip(words).for_each(|(bytes, word)| *bytes = bytes_of(word));
        if !tail.is_empty() {
            tail.copy_from_slice(&bytes_of(&words[whole.len()])[..tail.len()]);
        }
        fence(Acquire);
        self.chunks[place.slot].tag.load(Relaxed) == place.tag
    }
}

/// A locked chunk. A thread must drop one before it locks another.
pub struct ChunkWriter<'log> {
    log: &'log ByteLog,
    place: Place,
    filled: MutexGuard<'log, usize>,
}

impl ChunkWriter<'_> {
    /// Whether `place` is in this chunk.
    #[inline]
    pub fn contains(&self, place: Place) -> bool {
        place.tag == self.place.tag
    }

    /// Stores `bytes` at `offset`. They must end within the chunk.
    #[inline]
    pub fn write(&mut self, offset: usize, bytes: &[u8]) {
        let patch = |word: &AtomicU64, at: usize, part: &[u8]| {
            let mut bytes = word.load(Relaxed).to_ne_bytes();
            bytes[at..][..part.len()].copy_from_slice(part);
            word.store(u64::from_ne_bytes(bytes), Relaxed);
        };
        let words = self.log.words_of(self.place.slot);
        let (head, rest) = bytes.split_at(bytes.len().min(offset.wrapping_neg() % WORD));
        if !head.is_empty() {
            patch(&words[offset / WORD], offset % WORD, head);
        }
        let words = &words[offset.div_ceil(WORD)..];
        let (whole, tail) = rest.as_chunks();
        for (bytes, word) in whole.iter().zip(words) {
            word.store(u64::from_ne_bytes(*bytes), Relaxed);
        }
        if !tail.is_empty() {
            patch(&words[whole.len()], 0, tail);
        }
        *self.filled = (*self.filled).max(offset + bytes.len());
    }

    /// Marks the whole blocks within `range` as present, as far as they have been written.
    #[inline]
    pub fn confirm(&mut self, range: Range<usize>) {
        let bitmap = self.log.bitmap_of(self.place.slot);
        let mut block = range.start.div_ceil(BLOCK);
        let end = range.end.min(*self.filled) / BLOCK;
        while block < end {
            let count = (BITS - block % BITS).min(end - block);
            let mask = u64::MAX >> (BITS - count) << (block % BITS);
            let bits = &bitmap[block / BITS];
            bits.store(bits.load(Relaxed) | mask, Release);
            block += count;
        }
    }

    /// Like [`confirm`](Self::confirm), for a range of which only the part from `new` on is new.
    #[inline]
    pub fn confirm_from(&mut self, range: Range<usize>, new: usize) {
        self.confirm(range.start.max(new / BLOCK * BLOCK)..range.end);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn byte_at(position: u64) -> u8 {
        (position.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 56) as u8
    }

    #[test]
    fn a_reader_gets_the_right_bytes_or_none_while_two_writers_reuse_the_chunks() {
        const CHUNK: u64 = CHUNK_LENS[0];
        const CHUNKS_WRITTEN: u64 = 400;
        let log = ByteLog::new(2 * CHUNK);
        let next_chunk = AtomicU64::new(0);
        let write_and_read = || {
            let mut right = 0;
            while let number @ ..CHUNKS_WRITTEN = next_chunk.fetch_add(1, Relaxed) {
                let bytes: Vec<_> = (number * CHUNK..(number + 1) * CHUNK).map(byte_at).collect();
                if let Some(mut writer) = log.claim(log.place(0, number * CHUNK)) {
                    let piece = 1 + number as usize * 7;
                    for (index, bytes) in bytes.chunks(piece).enumerate() {
                        writer.write(index * piece, bytes);
                    }
                    writer.confirm(0..bytes.len());
                }
                for step in 0..200 {
                    let position = (number * CHUNK + step * 331).saturating_sub(step % 2 * CHUNK);
                    let place = log.place(0, position);
                    let mut read = vec![0; log.present_after(place, 1 + step as usize * 9)];
                    if !read.is_empty() && log.read(place, &mut read) {
                        assert!(read.iter().zip(position..).all(|(&it, at)| it == byte_at(at)));
                        right += 1;
                    }
                }
            }
            right
        };
        let right = std::thread::scope(|scope| {
            let other = scope.spawn(write_and_read);
            write_and_read() + other.join().unwrap()
        });
        assert!(right > 10_000, "{right}");
        assert_eq!(log.present_after(log.place(1, (CHUNKS_WRITTEN - 1) * CHUNK), 64), 0);
    }
}
