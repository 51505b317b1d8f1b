//! Memory for the packets that are kept for a repair.
//!
//! Packets are appended to blocks, and a block is reused once all its packets are freed. The block
//! that was freed last goes first, so the store takes only as much memory and cache as it needs.

const BLOCK: usize = 64 << 10;
/// This bounds one store at 32 MiB.
const MAX_BLOCKS: usize = 512;

/// A packet's place in a [`PacketStore`].
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Stored {
    block: u16,
    offset: u16,
    len: u16,
}

struct Block {
    bytes: Box<[u8]>,
    /// How many of its packets have not been freed.
    packets: u32,
}

pub struct PacketStore {
    blocks: Vec<Block>,
    /// The blocks without packets, other than the current one.
    free: Vec<u16>,
    /// The block that is being filled, and how many bytes of it are in use.
    current: u16,
    filled: usize,
}

impl PacketStore {
    pub fn new() -> Self {
        let mut blocks = Vec::with_capacity(MAX_BLOCKS);
        blocks.push(Block { bytes: vec![0; BLOCK].into(), packets: 0 });
        PacketStore { blocks, free: Vec::with_capacity(MAX_BLOCKS), current: 0, filled: 0 }
    }

    /// Whether the next [`put`](Self::put) may fail.
    #[inline]
    pub fn is_full(&self) -> bool {
        self.free.is_empty() && self.blocks.len() == MAX_BLOCKS
    }

    /// Copies a packet in. Returns `None` if there is no room.
    #[inline]
    pub fn put(&mut self, packet: &[u8]) -> Option<Stored> {
        let len = u16::try_from(packet.len()).ok()?;
        if self.filled + packet.len() >= BLOCK {
            self.next_block()?;
        }
        let block = &mut self.blocks[usize::from(self.current)];
        block.bytes[self.filled..][..packet.len()].copy_from_slice(packet);
        block.packets += 1;
        let stored = Stored { block: self.current, offset: self.filled as u16, len };
        self.filled += packet.len();
        Some(stored)
    }

    fn next_block(&mut self) -> Option<()> {
        if self.blocks[usize::from(self.current)].packets > 0 {
            if self.free.is_empty() && self.blocks.len() < MAX_BLOCKS {
                self.free.push(self.blocks.len() as u16);
                self.blocks.push(Block { bytes: vec![0; BLOCK].into(), packets: 0 });
            }
            self.current = self.free.pop()?;
        }
        self.filled = 0;
        Some(())
    }

    #[inline]
    pub fn get(&self, Stored { block, offset, len }: Stored) -> &[u8] {
        &self.blocks[usize::from(block)].bytes[offset.into()..][..len.into()]
    }

    /// Each packet must be freed once.
    #[inline]
    pub fn free(&mut self, stored: Stored) {
        let block = &mut self.blocks[usize::from(stored.block)];
        block.packets -= 1;
        if block.packets == 0 && stored.block != self.current {
            self.free.push(stored.block);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::collections::VecDeque;

    #[test]
    fn it_grows_with_what_it_keeps_and_no_further_than_its_limit() {
        let mut store = PacketStore::new();
        let packet = |number: usize| vec![number as u8; number * 37 % 1500];
        let mut kept = VecDeque::new();
        for number in 0..100_000 {
            kept.push_back((number, store.put(&packet(number)).unwrap()));
            if kept.len() > 1000 {
                let (number, stored) = kept.remove(number % 3).unwrap();
                assert_eq!(store.get(stored), packet(number));
                store.free(stored);
            }
        }
        assert!(store.blocks.len() <= 14, "{}", store.blocks.len());

        let more = std::iter::from_fn(|| store.put(&[0; 1400])).count();
        assert!(store.is_full() && (22_000..(32 << 20) / 1400).contains(&more), "{more}");
    }
}
