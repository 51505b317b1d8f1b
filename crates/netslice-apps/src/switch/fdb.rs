//! The forwarding database: which port each MAC address is behind, in each VLAN. All slices share
//! it, and none takes a lock.
//!
//! An entry is written only when its station is new, has moved, or was last noted a while ago. So
//! the table's lines stay in every core's cache.

use netslice::cache;
use netslice::wire::Mac;
use std::hash::BuildHasher;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

/// Linear probing looks at this many entries.
const WINDOW: usize = 16;

/// A MAC address in the top 48 bits, and a VLAN in the low 12. Bit 15 tells it from an empty entry.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Key(u64);

impl Key {
    pub fn of(Mac([a, b, c, d, e, f]): Mac, vlan: u16) -> Self {
        Key::new(u64::from_le_bytes([a, b, c, d, e, f, 0, 0]), vlan)
    }

    fn mac(self) -> Mac {
        let [_, _, mac @ ..] = self.0.to_le_bytes();
        Mac(mac)
    }

    /// The address is in the low 48 bits of `mac`, first byte lowest.
    #[inline(always)]
    pub fn new(mac: u64, vlan: u16) -> Self {
        Key(mac << 16 | 1 << 15 | u64::from(vlan))
    }
}

/// The two words cannot be written atomically together. So `seen` repeats 16 bits of the key's hash,
/// by which a reader notices that it belongs to another key.
#[derive(Default)]
#[repr(align(16))]
struct Entry {
    key: AtomicU64,
    /// From the top: 16 bits of hash, 16 of port, and 32 for when the station was last seen.
    seen: AtomicU64,
}

/// A key with its hash.
#[derive(Clone, Copy, Default)]
pub struct Hashed {
    key: Key,
    hash: u64,
}

impl Hashed {
    pub fn mac(self) -> Mac {
        self.key.mac()
    }

    /// The upper half of [`Entry::seen`].
    #[inline]
    fn tag(self, port: usize) -> u32 {
        self.hash as u32 & !0xffff | port as u32
    }
}

/// What has come of [`Fdb::learn`].
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Learning {
    Done,
    /// The station was behind another port.
    HasMoved,
    NoRoom,
}

/// An entry, for a listing.
pub struct Learned {
    pub mac: Mac,
    pub vlan: u16,
    pub port: usize,
    pub age: u32,
}

/// All times are in seconds.
pub struct Fdb {
    entries: Box<[Entry]>,
    /// Shifting a hash right by this gives its index.
    shift: u32,
    secret: [u64; 2],
    ageing: u32,
}

impl Fdb {
    /// The table has at least twice as many entries as `stations`, so that nearly all of those fit.
    pub fn new(stations: usize, ageing: u32) -> netslice::Result<Self> {
        let places = (2 * stations).next_power_of_two();
        let random = std::hash::RandomState::new();
        Ok(Fdb {
            entries: cache::try_table("the table of stations", places + WINDOW, Entry::default)?,
            shift: 64 - places.ilog2(),
            secret: [0, 1].map(|n| random.hash_one(n) | 1),
            ageing,
        })
    }

    /// Hashes a key, and prefetches its entry.
    #[inline(always)]
    pub fn locate(&self, key: Key) -> Hashed {
        let product = u128::from(key.0 ^ self.secret[0]) * u128::from(self.secret[1]);
        let hash = (product as u64 ^ (product >> 64) as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        cache::prefetch(&self.entries[(hash >> self.shift) as usize]);
        Hashed { key, hash }
    }

    fn window(&self, hash: u64) -> &[Entry] {
        &self.entries[(hash >> self.shift) as usize..][..WINDOW]
    }

    #[inline(always)]
    fn entry(&self, station: Hashed) -> Option<&Entry> {
        match &self.entries[(station.hash >> self.shift) as usize] {
            first if first.key.load(Relaxed) == station.key.0 => Some(first),
            _ => self.search(station),
        }
    }

    #[inline(never)]
    fn search(&self, Hashed { key, hash }: Hashed) -> Option<&Entry> {
        self.window(hash).iter().find(|entry| entry.key.load(Relaxed) == key.0)
    }

    #[inline]
    fn is_fresh(&self, seen: u64, now: u32) -> bool {
        seen as u32 >= now.saturating_sub(self.ageing)
    }

    #[inline(always)]
    pub fn find(&self, station: Hashed, now: u32) -> Option<usize> {
        let seen = self.entry(station)?.seen.load(Relaxed);
        let port = usize::from((seen >> 32) as u16);
        ((seen >> 32) as u32 == station.tag(port) && self.is_fresh(seen, now)).then_some(port)
    }

    /// Records that a station is behind `port`.
    #[inline(always)]
    pub fn learn(&self, station: Hashed, port: usize, now: u32) -> Learning {
        let seen = u64::from(station.tag(port)) << 32 | u64::from(now);
        match self.entry(station) {
            Some(entry) if entry.seen.load(Relaxed) == seen => Learning::Done,
            Some(entry) if entry.seen.swap(seen, Relaxed) >> 32 == seen >> 32 => Learning::Done,
            Some(_) => Learning::HasMoved,
            None if self.add(station, seen, now) => Learning::Done,
            None => Learning::NoRoom,
        }
    }

    #[cold]
    fn add(&self, station: Hashed, seen: u64, now: u32) -> bool {
        for entry in self.window(station.hash) {
            let key = entry.key.load(Relaxed);
            let is_free = key == 0 || !self.is_fresh(entry.seen.load(Relaxed), now);
            let is_claimed =
                is_free && entry.key.compare_exchange(key, station.key.0, Relaxed, Relaxed).is_ok();
            // Another slice may be adding the same station just now.
            if is_claimed || entry.key.load(Relaxed) == station.key.0 {
                entry.seen.store(seen, Relaxed);
                return true;
            }
        }
        false
    }

    /// The entries that have not aged out.
    pub fn list(&self, now: u32) -> impl Iterator<Item = Learned> {
        self.entries.iter().filter_map(move |entry| {
            let key = entry.key.load(Relaxed);
            let seen = entry.seen.load(Relaxed);
            if key == 0 || !self.is_fresh(seen, now) {
                return None;
            }
            Some(Learned {
                mac: Key(key).mac(),
                vlan: key as u16 & 0xfff,
                port: usize::from((seen >> 32) as u16),
                age: now.saturating_sub(seen as u32),
            })
        })
    }

    pub fn clear(&self) {
        for entry in &self.entries {
            entry.key.store(0, Relaxed);
        }
    }
}
