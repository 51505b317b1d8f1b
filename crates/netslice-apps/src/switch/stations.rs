//! Which port each station is behind. All slices share the table, and none takes a lock.
//!
//! An entry is written only when its station is new, has moved, or was last noted a while ago. So
//! the table's lines stay in every core's cache.

use netslice::cache;
use netslice::wire::Mac;
use std::hash::BuildHasher;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

/// A station is in the entry that its hash names, or in one of those that follow.
const WINDOW: usize = 16;

/// The address above the VLAN, and a bit that tells it from an empty entry.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Key(u64);

impl Key {
    /// The address is in the low 48 bits of `mac`, first byte lowest.
    #[inline(always)]
    pub fn new(mac: u64, vlan: u16) -> Self {
        Key(mac << 16 | 1 << 15 | u64::from(vlan))
    }
}

/// The two words are written one after the other, so the second repeats bits of the first's hash.
#[derive(Default)]
#[repr(align(16))]
struct Entry {
    key: AtomicU64,
    /// Those bits, the port, and when the station was last seen.
    seen: AtomicU64,
}

/// Where a key belongs.
#[derive(Clone, Copy, Default)]
pub struct Hashed {
    key: Key,
    hash: u64,
}

impl Hashed {
    #[inline]
    fn tag(self, port: usize) -> u32 {
        self.hash as u32 & !0xffff | port as u32
    }
}

/// Times are in seconds.
pub struct Stations {
    entries: Box<[Entry]>,
    /// It leaves the bits of a hash that are an index.
    shift: u32,
    secret: [u64; 2],
    ageing: u32,
}

impl Stations {
    /// It has at least twice as many places as `stations`, so that nearly all of those fit.
    pub fn new(stations: usize, ageing: u32) -> netslice::Result<Self> {
        let places = (2 * stations).next_power_of_two();
        let random = std::hash::RandomState::new();
        Ok(Stations {
            entries: cache::try_table("the table of stations", places + WINDOW, Entry::default)?,
            shift: 64 - places.ilog2(),
            secret: [0, 1].map(|n| random.hash_one(n) | 1),
            ageing,
        })
    }

    /// Also starts to load its entry into the cache.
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

    /// Returns false if there is no place for it.
    #[inline(always)]
    pub fn learn(&self, station: Hashed, port: usize, now: u32) -> bool {
        let seen = u64::from(station.tag(port)) << 32 | u64::from(now);
        match self.entry(station) {
            Some(entry) if entry.seen.load(Relaxed) == seen => {}
            Some(entry) => entry.seen.store(seen, Relaxed),
            None => return self.add(station, seen, now),
        }
        true
    }

    #[cold]
    fn add(&self, station: Hashed, seen: u64, now: u32) -> bool {
        let takes = |entry: &&Entry| {
            let key = entry.key.load(Relaxed);
            let is_free = key == 0 || !self.is_fresh(entry.seen.load(Relaxed), now);
            // Another slice may be adding the same station just now.
            is_free && entry.key.compare_exchange(key, station.key.0, Relaxed, Relaxed).is_ok()
                || entry.key.load(Relaxed) == station.key.0
        };
        self.window(station.hash)
            .iter()
            .find(takes)
            .map(|entry| entry.seen.store(seen, Relaxed))
            .is_some()
    }

    /// Each station with its VLAN, port and age.
    pub fn list(&self, now: u32) -> impl Iterator<Item = (Mac, u16, usize, u32)> {
        self.entries.iter().filter_map(move |entry| {
            let key = entry.key.load(Relaxed);
            let seen = entry.seen.load(Relaxed);
            let [_, _, mac @ ..] = key.to_le_bytes();
            (key != 0 && self.is_fresh(seen, now)).then(|| {
                (
                    Mac(mac),
                    key as u16 & 0xfff,
                    usize::from((seen >> 32) as u16),
                    now.saturating_sub(seen as u32),
                )
            })
        })
    }

    pub fn clear(&self) {
        self.entries.iter().for_each(|entry| entry.key.store(0, Relaxed));
    }
}
