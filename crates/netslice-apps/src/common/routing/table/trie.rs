//! Longest-prefix match in a table that one thread changes while others read it, without a lock.
//!
//! The first bits of an address index a flat array, and each further byte a group of 256 entries.
//! With 24 bits for IPv4 that is DIR-24-8 (Gupta, Lin and McKeown, 1998): one read for nearly every
//! packet. Each entry knows the length of the prefix that it came from, so a change touches only
//! the entries that it covers.

use netslice::cache;
use std::collections::VecDeque;
use std::net::IpAddr;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, OnceLock};

/// Set in an entry that points to a group, whose other bits are the group's generation and index.
/// Any other entry is a leaf, and holds a prefix length above a value.
const GROUP: u32 = 1 << 31;
const VALUE_BITS: u32 = 23;
const INDEX_BITS: u32 = 20;
pub const MAX_VALUE: u32 = (1 << VALUE_BITS) - 1;
/// Groups are allocated 1 MiB at a time.
const CHUNK: usize = 1024;

type Group = [AtomicU32; 256];

/// An address in the top bits of a `u128`, which is how a trie takes it.
#[inline]
pub fn aligned(address: IpAddr) -> u128 {
    match address {
        IpAddr::V4(address) => u128::from(address.to_bits()) << 96,
        IpAddr::V6(address) => address.to_bits(),
    }
}

/// Maps [`aligned`] addresses to values. An address that no prefix covers gives zero.
pub struct Trie {
    root: Box<[AtomicU32]>,
    root_bits: u32,
    chunks: Box<[OnceLock<Box<[Group]>>]>,
}

impl Trie {
    #[inline]
    fn group(&self, entry: u32) -> &[AtomicU32] {
        let index = entry as usize % (1 << INDEX_BITS);
        self.chunks[index / CHUNK].get().map_or(&[], |chunk| &chunk[index % CHUNK])
    }

    /// The entry where the lookup of an address begins. `first_bits` are the address's first 32.
    #[inline]
    pub fn root_entry(&self, first_bits: u32) -> &AtomicU32 {
        &self.root[(first_bits >> (32 - self.root_bits)) as usize]
    }

    #[inline]
    pub fn lookup(&self, address: u128) -> u32 {
        let start = self.root_entry((address >> 96) as u32);
        match start.load(Acquire) {
            leaf if leaf & GROUP == 0 => leaf & MAX_VALUE,
            _ => self.descend(start, address) & MAX_VALUE,
        }
    }

    /// The value, and the length of the prefix that it belongs to.
    pub fn lookup_with_len(&self, address: u128) -> (u32, u32) {
        let leaf = self.descend(self.root_entry((address >> 96) as u32), address);
        (leaf & MAX_VALUE, leaf >> VALUE_BITS)
    }

    /// Returns the leaf.
    #[inline(never)]
    fn descend(&self, start: &AtomicU32, address: u128) -> u32 {
        let mut place = start;
        let mut entry = start.load(Acquire);
        let mut rest = address << self.root_bits;
        while entry & GROUP != 0 {
            let Some(below) = self.group(entry).get((rest >> 120) as usize) else { return 0 };
            let found = below.load(Acquire);
            if place.load(Relaxed) == entry {
                place = below;
                entry = found;
                rest <<= 8;
            } else {
                // The group was freed meanwhile and may now serve other addresses, so start again.
                place = start;
                entry = start.load(Acquire);
                rest = address << self.root_bits;
            }
        }
        entry
    }
}

/// No group is left for a prefix, or no memory for one.
#[derive(Debug, PartialEq, Eq)]
pub struct Full;

/// A leaf to write over all addresses of a prefix.
#[derive(Clone, Copy)]
struct Update {
    network: u128,
    len: u32,
    leaf: u32,
}

/// The one writer of a [`Trie`].
pub struct TrieWriter {
    pub trie: Arc<Trie>,
    /// How many groups have ever been allocated.
    used: u32,
    /// The entries of freed groups, oldest first.
    spare: VecDeque<u32>,
}

fn leaf(len: u8, value: u32) -> u32 {
    u32::from(len) << VALUE_BITS | value
}

impl TrieWriter {
    pub fn new(root_bits: u32) -> netslice::Result<Self> {
        let root = cache::try_table("the routing table", 1 << root_bits, AtomicU32::default)?;
        let chunks = (0..(1 << INDEX_BITS) / CHUNK).map(|_| OnceLock::new()).collect();
        let trie = Arc::new(Trie { root, root_bits, chunks });
        Ok(TrieWriter { trie, used: 0, spare: VecDeque::new() })
    }

    /// A writer for IPv4 and one for IPv6.
    pub fn for_both_families() -> netslice::Result<[Self; 2]> {
        Ok([Self::new(24)?, Self::new(16)?])
    }

    /// Adds a prefix, or changes its value.
    pub fn insert(&mut self, network: u128, len: u8, value: u32) -> Result<(), Full> {
        self.change(network, len, leaf(len, value))
    }

    /// Removes a prefix. `parent` is the length and value of the longest prefix that covers it.
    pub fn remove(
        &mut self,
        network: u128,
        len: u8,
        parent: Option<(u8, u32)>,
    ) -> Result<(), Full> {
        self.change(network, len, parent.map_or(0, |(len, value)| leaf(len, value)))
    }

    fn change(&mut self, network: u128, len: u8, leaf: u32) -> Result<(), Full> {
        let trie = Arc::clone(&self.trie);
        self.walk(&trie, &trie.root, 0, Update { network, len: len.into(), leaf })
    }

    /// Descends to the level in which the prefix ends. `level` is indexed by the address bits that
    /// start at bit `from`.
    fn walk(
        &mut self,
        trie: &Trie,
        level: &[AtomicU32],
        from: u32,
        update: Update,
    ) -> Result<(), Full> {
        let bits = level.len().ilog2();
        let index = (update.network << from >> (128 - bits)) as usize;
        if let Some(free_bits) = (from + bits).checked_sub(update.len) {
            self.cover(trie, &level[index..][..1 << free_bits], from + bits, update);
            return Ok(());
        }
        let mut entry = level[index].load(Relaxed);
        if entry & GROUP == 0 {
            entry = self.new_group(entry)?;
            level[index].store(entry, Release);
        }
        let outcome = self.walk(trie, trie.group(entry), from + bits, update);
        self.collapse(trie, &level[index], from + bits);
        outcome
    }

    /// Writes the leaf to each place that no longer prefix owns. A place stands for `depth` bits.
    fn cover(&mut self, trie: &Trie, places: &[AtomicU32], depth: u32, update: Update) {
        for place in places {
            match place.load(Relaxed) {
                group if group & GROUP != 0 => {
                    self.cover(trie, trie.group(group), depth + 8, update);
                    self.collapse(trie, place, depth);
                }
                old if old >> VALUE_BITS <= update.len => place.store(update.leaf, Release),
                _ => {}
            }
        }
    }

    /// Frees the group at `place` if it has no prefix of more than `depth` bits.
    fn collapse(&mut self, trie: &Trie, place: &AtomicU32, depth: u32) {
        let entry = place.load(Relaxed);
        let group = trie.group(place.load(Relaxed));
        let first = group[0].load(Relaxed);
        if first >> VALUE_BITS <= depth && group.iter().all(|other| other.load(Relaxed) == first) {
            place.store(first, Release);
            self.spare.push_back(entry);
        }
    }

    fn new_group(&mut self, leaf: u32) -> Result<u32, Full> {
        let entry = match self.spare.pop_front() {
            Some(old) => old.wrapping_add(1 << INDEX_BITS) | GROUP,
            None => {
                let chunk = self.trie.chunks.get(self.used as usize / CHUNK).ok_or(Full)?;
                if chunk.get().is_none() {
                    let empty = || std::array::from_fn(|_| AtomicU32::default());
                    let groups =
                        cache::try_table("the routing table", CHUNK, empty).map_err(|_| Full)?;
                    chunk.get_or_init(|| groups);
                }
                self.used += 1;
                GROUP | (self.used - 1)
            }
        };
        for place in self.trie.group(entry) {
            place.store(leaf, Release);
        }
        Ok(entry)
    }

    /// How many groups of 1 KiB are in use.
    pub fn groups(&self) -> usize {
        self.used as usize - self.spare.len()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::sync::atomic::AtomicBool;

    /// One group serves two addresses in turn, and a reader must never get the other's value.
    #[test]
    fn a_reader_is_not_misled_by_a_group_that_is_used_again() {
        let mut writer = TrieWriter::new(8).unwrap();
        let done = AtomicBool::new(false);
        let trie = Arc::clone(&writer.trie);
        let [ours, theirs] = [0x0101 << 112, 0x0201 << 112];
        std::thread::scope(|scope| {
            scope.spawn(|| {
                while !done.load(Relaxed) {
                    assert_ne!(trie.lookup(ours), 2);
                }
            });
            for (network, value) in [(ours, 1), (theirs, 2)].into_iter().cycle().take(200_000) {
                writer.insert(network, 16, value).unwrap();
                writer.remove(network, 16, None).unwrap();
            }
            done.store(true, Relaxed);
        });
        assert_eq!((writer.used, writer.groups()), (1, 0));
    }
}
