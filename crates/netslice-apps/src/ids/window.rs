//! The latest bytes of one direction of a stream: the block that is being filled, and the one before.
//!
//! The blocks lie at fixed positions, so what is seen together does not depend on the segments.

pub const BLOCK: u64 = 2048;
const RING: usize = 2 * BLOCK as usize;
/// Many streams never need more.
const SHORT: usize = 512;

#[derive(Default)]
pub struct Window {
    ring: Vec<u8>,
    /// The position after the last byte, and the first since a gap.
    pub end: u64,
    pub start: u64,
}

impl Window {
    pub fn starting_at(start: u64) -> Self {
        Window { ring: Vec::new(), end: start, start }
    }

    pub fn memory(&self) -> usize {
        self.ring.capacity()
    }

    /// The first position that is seen together with those up to `end`.
    #[inline]
    pub fn base(&self, end: u64) -> u64 {
        (end.div_ceil(BLOCK).saturating_sub(2) * BLOCK).max(self.start)
    }

    /// The bytes from `from` on, which is not before the base.
    #[inline]
    pub fn since(&self, from: u64) -> [&[u8]; 2] {
        let at = from as usize % RING;
        let len = self.end.saturating_sub(from) as usize;
        let first = self.ring.get(at..(at + len).min(RING)).unwrap_or_default();
        [first, self.ring.get(..len - first.len()).unwrap_or_default()]
    }

    /// Starts to load the bytes from `from` on, and the place of the next `len`.
    #[inline]
    pub fn prefetch(&self, from: u64, len: usize) {
        let lines = (from..self.end + len as u64).step_by(64);
        lines
            .filter_map(|at| self.ring.get(at as usize % RING))
            .for_each(netslice::cache::prefetch);
    }

    /// The piece ends with its block or before.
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

    /// Whether bytes that start `behind` the end differ from those that we have.
    #[cold]
    pub fn contradicts(&self, bytes: &[u8], behind: u64) -> bool {
        let known = behind.min(self.end - self.base(self.end));
        let ours = self.since(self.end - known);
        let theirs = bytes.get((behind - known) as usize..).unwrap_or_default();
        ours.into_iter().flatten().zip(theirs).any(|(ours, theirs)| ours != theirs)
    }
}
