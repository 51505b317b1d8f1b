//! Which port each station is behind. All slices share the table, and none takes a lock.
//!
//! An entry is written only when its station is new, has moved, or was last noted a while ago. So
//! the table's lines stay in every core's cache.

use netslice::cache;
use netslice::wire::Mac;
use std::hash::BuildHasher;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

/// A station is in its own set or the next.
const SETS_TRIED: usize = 2;

/// The address above the VLAN, and a bit that tells it from an empty entry.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Key(u64);

impl Key {
    #[inline]
    pub fn new(mac: [u8; 6], vlan: u16) -> Self {
        let [a, b, c, d, e, f] = mac;
        Key(u64::from_le_bytes([a, b, c, d, e, f, 0, 0]) << 16 | 1 << 15 | u64::from(vlan))
    }
}

/// The two words are written one after the other, so the second repeats bits of the first's hash.
#[derive(Default)]
struct Entry {
    key: AtomicU64,
    /// Those bits, the port, and when the station was last seen.
    seen: AtomicU64,
}

#[derive(Default)]
#[repr(align(64))]
struct Set([Entry; 4]);

/// Where a key belongs.
#[derive(Clone, Copy)]
pub struct Hashed {
    key: Key,
    hash: u64,
}

impl Hashed {
    #[inline]
    fn tag(self, port: usize) -> u32 {
        (self.hash >> 48 << 16) as u32 | port as u32
    }
}

/// Times are in seconds.
pub struct Stations {
    sets: Box<[Set]>,
    secret: [u64; 2],
    ageing: u32,
}

impl Stations {
    /// It has at least twice as many places as `stations`, so that nearly all of those fit.
    pub fn new(stations: usize, ageing: u32) -> Self {
        let (sets, random) = (
            stations.div_ceil(2).next_power_of_two().max(SETS_TRIED),
            std::hash::RandomState::new(),
        );
        Stations {
            sets: cache::table(sets, Set::default),
            secret: [0, 1].map(|n| random.hash_one(n) | 1),
            ageing,
        }
    }

    /// Also starts to load its set into the cache.
    #[inline]
    pub fn locate(&self, key: Key) -> Hashed {
        let product = u128::from(key.0 ^ self.secret[0]) * u128::from(self.secret[1]);
        let hash = (product as u64 ^ (product >> 64) as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        cache::prefetch(self.set(hash, 0));
        Hashed { key, hash }
    }

    #[inline]
    fn set(&self, hash: u64, step: usize) -> &Set {
        &self.sets[((hash >> 24) as usize + step) & (self.sets.len() - 1)]
    }

    fn entries(&self, hash: u64) -> impl Iterator<Item = &Entry> {
        (0..SETS_TRIED).flat_map(move |step| &self.set(hash, step).0)
    }

    #[inline]
    fn entry(&self, Hashed { key, hash }: Hashed) -> Option<&Entry> {
        // Without a branch on the place in the set, which no predictor could guess.
        let set = &self.set(hash, 0).0;
        let found = (0..4)
            .map(|place| u32::from(set[place].key.load(Relaxed) == key.0) << place)
            .sum::<u32>();
        set.get(found.trailing_zeros() as usize)
            .or_else(|| self.set(hash, 1).0.iter().find(|entry| entry.key.load(Relaxed) == key.0))
    }

    #[inline]
    fn is_fresh(&self, seen: u64, now: u32) -> bool {
        (seen as u32).saturating_add(self.ageing) >= now
    }

    #[inline]
    pub fn find(&self, station: Hashed, now: u32) -> Option<usize> {
        let seen = self.entry(station)?.seen.load(Relaxed);
        let port = usize::from((seen >> 32) as u16);
        ((seen >> 32) as u32 == station.tag(port) && self.is_fresh(seen, now)).then_some(port)
    }

    /// Returns false if there is no place for it.
    #[inline]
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
        self.entries(station.hash)
            .find(takes)
            .map(|entry| entry.seen.store(seen, Relaxed))
            .is_some()
    }

    /// Each station with its VLAN, port and age.
    pub fn list(&self, now: u32) -> impl Iterator<Item = (Mac, u16, usize, u32)> {
        self.sets.iter().flat_map(|set| &set.0).filter_map(move |entry| {
            let (key, seen) = (entry.key.load(Relaxed), entry.seen.load(Relaxed));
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
        self.sets.iter().flat_map(|set| &set.0).for_each(|entry| entry.key.store(0, Relaxed));
    }
}
