//! The deduplication cache: a ring with the latest bytes of the stream of payloads.

use netslice::cache;
use std::ops::Range;

/// The bytes that one bit of the bitmap stands for.
pub const BLOCK: u64 = 64;
const WORD: u64 = u64::BITS as u64;

/// Positions count the bytes from the start of the stream, and never wrap.
pub struct ByteLog {
    bytes: Box<[u8]>,
    /// One bit for each block, which is set if the receiver has the whole block.
    present: Box<[u64]>,
    /// The position after the last byte.
    top: u64,
}

impl ByteLog {
    pub fn new(size: u64) -> Self {
        let words = (size / (BLOCK * WORD)).max(1);
        let bytes = cache::table((words * WORD * BLOCK) as usize, || 0);
        ByteLog { bytes, present: cache::table(words as usize, || 0), top: 0 }
    }

    #[inline]
    pub fn size(&self) -> u64 {
        self.bytes.len() as u64
    }

    #[inline]
    pub fn top(&self) -> u64 {
        self.top
    }

    /// The first position whose block has not been overwritten.
    #[inline]
    pub fn oldest(&self) -> u64 {
        self.top.next_multiple_of(BLOCK).saturating_sub(self.size())
    }

    /// Marks every block as absent.
    pub fn forget(&mut self) {
        self.present.fill(0);
    }

    pub fn restart(&mut self) {
        self.forget();
        self.top = 0;
    }

    #[inline]
    fn set_blocks(&mut self, blocks: Range<u64>, is_present: bool) {
        let mut block = blocks.start;
        let mut index = (blocks.start / WORD) as usize % self.present.len();
        while block < blocks.end {
            let count = (WORD - block % WORD).min(blocks.end - block);
            let mask = u64::MAX >> (WORD - count) << (block % WORD);
            self.present[index] =
                if is_present { self.present[index] | mask } else { self.present[index] & !mask };
            block += count;
            index = if index + 1 == self.present.len() { 0 } else { index + 1 };
        }
    }

    /// Marks the whole blocks within `range` as present.
    #[inline]
    pub fn confirm(&mut self, range: Range<u64>) {
        let start = range.start.max(self.oldest());
        let end = range.end.min(self.top);
        self.set_blocks(start.div_ceil(BLOCK)..end / BLOCK, true);
    }

    /// Stores `bytes` at position `at`, unless that is older than the ring.
    #[inline]
    pub fn write(&mut self, at: u64, bytes: &[u8]) {
        let end = at + bytes.len() as u64;
        if end > self.top {
            let first = self.top.max(end.saturating_sub(self.size()));
            self.set_blocks(first.div_ceil(BLOCK)..end.div_ceil(BLOCK), false);
            self.top = end;
        }
        if at >= self.oldest() {
            let start = (at % self.size()) as usize;
            let (head, tail) = bytes.split_at(bytes.len().min(self.bytes.len() - start));
            self.bytes[start..][..head.len()].copy_from_slice(head);
            self.bytes[..tail.len()].copy_from_slice(tail);
        }
    }

    #[inline]
    fn has(&self, block: usize) -> bool {
        self.present
            .get(block / WORD as usize)
            .is_some_and(|word| word >> (block as u64 % WORD) & 1 != 0)
    }

    /// Up to `max_len` bytes from `at` on, as far as they are present and contiguous in memory.
    #[inline]
    pub fn after(&self, at: u64, max_len: usize) -> &[u8] {
        if !(self.oldest()..self.top).contains(&at) {
            return &[];
        }
        let start = (at % self.size()) as usize;
        let block = BLOCK as usize;
        let limit = start + max_len.min((self.top - at) as usize);
        let gap = (start / block..limit.div_ceil(block)).find(|&it| !self.has(it));
        &self.bytes[start..gap.map_or(limit, |gap| start.max(gap * block))]
    }

    /// Like [`after`](Self::after), for the bytes that end at `at`.
    #[inline]
    pub fn before(&self, at: u64, max_len: usize) -> &[u8] {
        if !(self.oldest()..=self.top).contains(&at) {
            return &[];
        }
        let end = (at % self.size()) as usize;
        let block = BLOCK as usize;
        let limit = end.saturating_sub(max_len.min((at - self.oldest()) as usize));
        let gap = (limit / block..end.div_ceil(block)).rfind(|&it| !self.has(it));
        &self.bytes[gap.map_or(limit, |gap| end.min((gap + 1) * block))..end]
    }

    /// The runs of present blocks from position `from` on, in block numbers.
    pub fn runs(&self, from: u64) -> impl Iterator<Item = Range<u64>> {
        let mut block = from.max(self.oldest()) / BLOCK;
        let end = self.top / BLOCK;
        // This advances over the blocks that are in the given state, a word at a time.
        let mut skip = move |present: bool| {
            while block < end {
                let word = self.present[(block / WORD) as usize % self.present.len()];
                let others = (if present { !word } else { word }) >> (block % WORD);
                block += u64::from(others.trailing_zeros()).min(WORD - block % WORD);
                if others != 0 {
                    break;
                }
            }
            block.min(end)
        };
        std::iter::from_fn(move || Some(skip(false)..skip(true)).filter(|run| !run.is_empty()))
    }
}
