//! The inspection window of one direction of a stream: the block being filled, and the block
//! before.
//!
//! Blocks lie at fixed stream positions, so what the rules see together does not depend on
//! segmentation.

pub const BLOCK: u64 = 2048;
const RING: usize = 2 * BLOCK as usize;
/// The size of the first allocation, which is all that many streams need.
const SHORT: usize = 512;

#[derive(Default)]
pub struct Window {
    ring: Vec<u8>,
    /// The stream position after the last byte.
    pub end: u64,
    /// The stream position of the first byte after the latest gap.
    pub start: u64,
}

impl Window {
    pub fn starting_at(start: u64) -> Self {
        Window { ring: Vec::new(), end: start, start }
    }

    pub fn memory(&self) -> usize {
        self.ring.capacity()
    }

    /// The first position of the window when the stream reaches `end`.
    #[inline]
    pub fn base(&self, end: u64) -> u64 {
        (end.div_ceil(BLOCK).saturating_sub(2) * BLOCK).max(self.start)
    }

    /// The bytes from position `from` on, as the two parts of the ring. `from` must not precede the
    /// base.
    #[inline]
    pub fn since(&self, from: u64) -> [&[u8]; 2] {
        let at = from as usize % RING;
        let len = self.end.saturating_sub(from) as usize;
        let first = self.ring.get(at..(at + len).min(RING)).unwrap_or_default();
        [first, self.ring.get(..len - first.len()).unwrap_or_default()]
    }

    /// Appends the bytes from position `from` on to `out`.
    #[inline]
    pub fn copy_since(&self, from: u64, out: &mut Vec<u8>) {
        for part in self.since(from) {
            out.extend_from_slice(part);
        }
    }

    /// Prefetches the bytes from position `from` on, and the place for the next `len` bytes.
    #[inline]
    pub fn prefetch(&self, from: u64, len: usize) {
        let lines = (from..self.end + len as u64).step_by(64);
        lines
            .filter_map(|at| self.ring.get(at as usize % RING))
            .for_each(netslice::cache::prefetch);
    }

    /// Appends `piece`, which must not cross the end of a block.
    #[inline]
    pub fn push(&mut self, piece: &[u8]) {
        let at = self.end as usize % RING;
        self.end += piece.len() as u64;
        if let Some(place) = self.ring.get_mut(at..at + piece.len()) {
            place.copy_from_slice(piece);
        } else {
            let room = if at + piece.len() <= SHORT { SHORT } else { RING };
            self.ring.reserve_exact(room.saturating_sub(self.ring.len()));
            self.ring.resize(at, 0);
            self.ring.extend_from_slice(piece);
        }
    }

    /// Whether retransmitted `bytes`, which start `behind` bytes before the end, differ from the
    /// window.
    #[cold]
    pub fn contradicts(&self, bytes: &[u8], behind: u64) -> bool {
        let known = behind.min(self.end - self.base(self.end));
        let ours = self.since(self.end - known);
        let theirs = bytes.get((behind - known) as usize..).unwrap_or_default();
        ours.into_iter().flatten().zip(theirs).any(|(ours, theirs)| ours != theirs)
    }
}
