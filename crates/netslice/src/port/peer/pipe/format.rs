//! The layout of a pipe's shared memory and socket messages. `docs/pipes.md` describes it.

use super::ring;
use crate::frame::{Geometry, PoolSize};
use crate::sys::memory::Region;
use netslice_wire::Offload;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

pub const VERSION: u32 = 2;
const MAGIC: u64 = (u32::from_be_bytes(*b"nspi") as u64) << 32 | VERSION as u64;
/// Words for the header and for each side's flag: two cache lines, against false sharing.
const PADDED_WORDS: usize = 16;

/// Pools that one link can have open in each direction.
pub const POOLS: usize = 63;

/// The memory of one link: a header, and for each side a sleep flag, a ring of frames and a ring of
/// returned buffers.
pub struct LinkMemory {
    region: Region,
    /// The most frames that a side may have lent.
    pub window: usize,
}

/// What one side writes.
pub struct Side<'shared> {
    pub asleep: &'shared AtomicU64,
    pub frames: &'shared [AtomicU64],
    pub returns: &'shared [AtomicU64],
}

impl LinkMemory {
    /// A frame can take two entries, and each pool one more. Its return can take two as well.
    fn side_words(window: usize) -> usize {
        PADDED_WORDS + ring::words(4 * window) + ring::words(2 * window)
    }

    fn bytes(window: usize) -> usize {
        8 * (PADDED_WORDS + 2 * Self::side_words(window))
    }

    pub fn create(window: usize) -> io::Result<Self> {
        let shared = LinkMemory { region: Region::small(Self::bytes(window))?, window };
        shared.words()[0].store(MAGIC, Relaxed);
        Ok(shared)
    }

    pub fn adopt(file: OwnedFd, window: usize) -> io::Result<Self> {
        if !window.is_power_of_two() || !(64..=super::PeerSpec::MAX_RING).contains(&window) {
            return Err(io::Error::other("no ring is of that size"));
        }
        let shared =
            LinkMemory { region: Region::adopt(file, Self::bytes(window), false)?, window };
        if shared.words()[0].load(Relaxed) != MAGIC {
            return Err(io::Error::other("it has another layout"));
        }
        Ok(shared)
    }

    pub fn region(&self) -> &Region {
        &self.region
    }

    #[inline]
    fn words(&self) -> &[AtomicU64] {
        self.region.words(0, Self::bytes(self.window) / 8).unwrap_or_default()
    }

    /// The part that one side writes. The listener is `false`, and the side that connected is
    /// `true`.
    #[inline]
    pub fn side(&self, side: bool) -> Side<'_> {
        let len = Self::side_words(self.window);
        let words = &self.words()[PADDED_WORDS + usize::from(side) * len..][..len];
        let (frames, returns) = words[PADDED_WORDS..].split_at(ring::words(4 * self.window));
        Side { asleep: &words[0], frames, returns }
    }
}

/// One word of the ring of frames.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Entry {
    Frame {
        pool: usize,
        index: usize,
        start: usize,
        len: usize,
    },
    /// The offload state of the next frame.
    Offload(Offload),
    /// The next announcement on the socket is of this pool.
    Open(usize),
    /// No more frames of this pool will come.
    Retire(usize),
}

impl Entry {
    pub const MAX_START: usize = 0xffff;

    /// The index, start and length in `word`, if it is a frame of `pool`.
    #[inline]
    pub fn frame_of(pool: usize, word: u64) -> Option<[usize; 3]> {
        let bits = |from: u32, count: u32| (word >> from) as usize & ((1 << count) - 1);
        (bits(58, 6) == pool).then(|| [bits(0, 23), bits(23, 16), bits(39, 19)])
    }

    #[inline]
    pub fn encode(self) -> u64 {
        let special = |kind: u64, value: usize| (POOLS as u64) << 58 | kind << 48 | value as u64;
        match self {
            Entry::Frame { pool, index, start, len } => {
                (pool << 58 | len << 39 | start << 23 | index) as u64
            }
            Entry::Offload(offload) => {
                let (start, offset) = offload.checksum().unwrap_or_default();
                special(0, offload.segment_size().unwrap_or(0) << 32 | offset << 16 | start)
            }
            Entry::Open(pool) => special(1, pool),
            Entry::Retire(pool) => special(2, pool),
        }
    }

    #[inline]
    pub fn decode(word: u64) -> Option<Self> {
        let bits = |from: u32, count: u32| (word >> from) as usize & ((1 << count) - 1);
        if let pool @ ..POOLS = bits(58, 6) {
            let [index, start, len] = Self::frame_of(pool, word)?;
            return Some(Entry::Frame { pool, index, start, len });
        }
        match (bits(48, 10), bits(0, 48)) {
            (0, _) => {
                let [start, offset, size] = [0, 16, 32].map(|from| bits(from, 16) as u16);
                Some(Entry::Offload(Offload::unfinished(start, offset).with_segment_size(size)))
            }
            (1, pool @ ..POOLS) => Some(Entry::Open(pool)),
            (2, pool @ ..POOLS) => Some(Entry::Retire(pool)),
            _ => None,
        }
    }
}

/// One word of the ring of returns, without the number of its pool. Both ends keep the frames of a
/// pool in a queue, in the order in which they were lent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Return {
    /// This many buffers from the front of the queue are free again.
    Run(usize),
    /// This many leave the queue, but the borrower holds on to them.
    Keep(usize),
    /// The buffer of this index, which was kept, is free again.
    Kept(usize),
}

impl Return {
    #[inline]
    pub fn encode(self, pool: usize) -> u64 {
        let (kind, value) = match self {
            Return::Run(count) => (0, count),
            Return::Keep(count) => (1, count),
            Return::Kept(index) => (2, index),
        };
        (pool << 58 | kind << 48 | value) as u64
    }

    /// Returns the number of the pool too.
    #[inline]
    pub fn decode(word: u64) -> Option<(usize, Self)> {
        let bits = |from: u32, count: u32| (word >> from) as usize & ((1 << count) - 1);
        let value = bits(0, 48);
        let entry = match bits(48, 10) {
            0 => Return::Run(value),
            1 => Return::Keep(value),
            2 => Return::Kept(value),
            _ => return None,
        };
        Some((bits(58, 6), entry))
    }
}

/// The length of a message on a link's socket that announces a pool, and comes with its memfd and
/// its leases. A message of one byte is only a wake-up.
pub const ANNOUNCEMENT: usize = 12;

pub fn announcement(Geometry { size, large_buffer }: Geometry) -> Vec<u8> {
    [size.small, size.large, large_buffer]
        .iter()
        .flat_map(|&field| (field as u32).to_le_bytes())
        .collect()
}

pub fn read_announcement(message: &[u8; ANNOUNCEMENT]) -> Geometry {
    let field = |n: usize| u32::from_le_bytes(message.as_chunks().0[n]) as usize;
    Geometry { size: PoolSize { small: field(0), large: field(1) }, large_buffer: field(2) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn entries_keep_the_bits_of_version_2() {
        let offload = Offload::unfinished(34, 16).with_segment_size(1448);
        for (entry, word) in [
            (Entry::Frame { pool: 2, index: 5, start: 256, len: 60 }, 0x0800_1e00_8000_0005),
            (
                Entry::Frame { pool: 62, index: (1 << 23) - 1, start: 0xffff, len: (1 << 19) - 1 },
                0xfbff_ffff_ffff_ffff,
            ),
            (Entry::Offload(offload), 0xfc00_05a8_0010_0022),
            (Entry::Open(3), 0xfc01_0000_0000_0003),
            (Entry::Retire(62), 0xfc02_0000_0000_003e),
        ] {
            assert_eq!((entry.encode(), Entry::decode(word)), (word, Some(entry)));
        }
        assert_eq!(Entry::decode(0xfc01_0000_0000_003f), None);
        for (entry, word) in [
            (Return::Run(300), 0x0800_0000_0000_012c),
            (Return::Keep(1), 0x0801_0000_0000_0001),
            (Return::Kept(5), 0x0802_0000_0000_0005),
        ] {
            assert_eq!((entry.encode(2), Return::decode(word)), (word, Some((2, entry))));
        }
        assert_eq!(Return::decode(0x0803_0000_0000_0000), None);
    }
}
