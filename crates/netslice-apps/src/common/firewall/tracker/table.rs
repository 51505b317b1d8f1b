//! The tracker's hash table, which all slices read without a lock.
//!
//! A bucket has a byte of the hash for each of its entries, so that a lookup reads one bucket and
//! then, nearly always, one entry. A key whose bucket is full goes to another, and the buckets that it
//! has passed count it, so that a lookup knows when to stop. Entries never move.
//!
//! Buckets form groups, each with a lock that is taken only to add or to remove an entry.

use super::tcp::TcpState;
use netslice::kernel::conntrack::status::ASSURED;
use netslice::{Result, cache};
use std::hash::BuildHasher;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64, AtomicUsize};
use std::sync::{Mutex, MutexGuard, PoisonError};

const NAME: &str = "the firewall's table of connections";
/// The entries of a bucket. Its last byte counts the keys that have passed it.
const WAYS: usize = 15;
const GROUP_BUCKETS: usize = 1024;
const GROUP_ENTRIES: usize = GROUP_BUCKETS * WAYS;
/// A group's share of the table's nominal size, and how many it takes before it evicts. The gap lets
/// the hash spread the keys unevenly.
const NOMINAL_LOAD: usize = GROUP_ENTRIES * 90 / 100;
const MAX_LOAD: usize = GROUP_ENTRIES * 95 / 100;
const MAX_PROBES: usize = 64;
/// How many buckets are searched for an entry to evict.
const EVICTION_PROBES: usize = 4;
const FREE: u8 = 0;
/// How many of the words of a [`TcpState`] share the cache line of the key.
const NEAR_WORDS: usize = 3;

/// Both ends of a connection, the lower first: four words of addresses, and one for the rest. That
/// last word is never zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Key(pub [u64; 5]);

/// What is known of a connection.
#[derive(Clone, Copy, Default)]
pub struct Record {
    /// In seconds.
    pub expires: u32,
    pub mark: u32,
    pub flags: u32,
    pub tcp: TcpState,
}

#[derive(Default)]
#[repr(align(64))]
pub struct Entry {
    key: [AtomicU64; 5],
    pub expires: AtomicU32,
    pub mark: AtomicU32,
    pub flags: AtomicU32,
    /// The start of a [`TcpState`]. Other protocols use only the first word, which is its `started`.
    pub near: [AtomicU32; NEAR_WORDS],
}

type FarWords = [AtomicU32; TcpState::WORDS - NEAR_WORDS];

#[derive(Default)]
#[repr(align(16))]
struct Bucket([AtomicU64; 2]);

impl Bucket {
    fn byte(&self, way: usize) -> u8 {
        (self.0[way / 8].load(Relaxed) >> (way % 8 * 8)) as u8
    }

    /// The caller must hold the group's lock.
    fn set_byte(&self, way: usize, value: u8) {
        let mut bytes = self.0[way / 8].load(Relaxed).to_le_bytes();
        bytes[way % 8] = value;
        self.0[way / 8].store(u64::from_le_bytes(bytes), Release);
    }

    /// A count that has reached its maximum stays there, since it may have missed some keys.
    fn count_passing(&self, change: i8) {
        if self.byte(WAYS) != u8::MAX {
            self.set_byte(WAYS, self.byte(WAYS).saturating_add_signed(change));
        }
    }

    /// The ways whose byte is `tag`, and perhaps some of those that follow one.
    #[inline(always)]
    fn ways_with(&self, tag: u8) -> impl Iterator<Item = usize> + use<> {
        const ONES: u128 = u128::MAX / 255;
        let bytes = u128::from(self.0[1].load(Acquire)) << 64 | u128::from(self.0[0].load(Acquire));
        let differences = bytes ^ (ONES * u128::from(tag));
        let mut zeros =
            differences.wrapping_sub(ONES) & !differences & (ONES << 7) & (u128::MAX >> 8);
        std::iter::from_fn(move || {
            let way = (zeros != 0).then(|| zeros.trailing_zeros() as usize / 8)?;
            zeros &= zeros - 1;
            Some(way)
        })
    }
}

/// Where a key belongs.
#[derive(Clone, Copy, Debug)]
pub struct Place {
    bucket: u32,
    tag: u8,
}

impl Place {
    /// The buckets to try, all in one group. An odd step visits each at most once.
    #[inline(always)]
    fn probes(self) -> impl Iterator<Item = usize> {
        let home = self.bucket as usize;
        let step = 2 * usize::from(self.tag) + 1;
        let group = home - home % GROUP_BUCKETS;
        (0..MAX_PROBES).map(move |probe| group + (home + probe * step) % GROUP_BUCKETS)
    }

    /// The buckets that have nearly all keys which did not fit in their first.
    #[inline(always)]
    fn next_probes(self) -> impl Iterator<Item = usize> {
        self.probes().skip(1).take(3)
    }
}

pub struct ConnectionTable {
    buckets: Box<[Bucket]>,
    entries: Box<[Entry]>,
    /// The rest of each entry's [`TcpState`].
    far: Box<[FarWords]>,
    /// How many entries each group has in use.
    groups: Box<[Mutex<usize>]>,
    len: AtomicUsize,
    /// Random, so that a sender cannot aim at one bucket.
    seeds: [u64; 5],
}

#[inline(always)]
fn fold(left: u64, right: u64) -> u64 {
    let product = u128::from(left) * u128::from(right);
    (product >> 64) as u64 ^ product as u64
}

impl ConnectionTable {
    pub fn new(connections: usize) -> Result<Self> {
        let groups = connections.div_ceil(NOMINAL_LOAD).max(1);
        let random = std::hash::RandomState::new();
        Ok(ConnectionTable {
            buckets: cache::try_table(NAME, groups * GROUP_BUCKETS, Bucket::default)?,
            entries: cache::try_table(NAME, groups * GROUP_ENTRIES, Entry::default)?,
            far: cache::try_table(NAME, groups * GROUP_ENTRIES, FarWords::default)?,
            groups: (0..groups).map(|_| Mutex::new(0)).collect(),
            len: AtomicUsize::new(0),
            seeds: [0, 1, 2, 3, 4].map(|index| random.hash_one(index)),
        })
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.len.load(Relaxed)
    }

    #[inline(always)]
    pub fn place(&self, Key(words): &Key) -> Place {
        let seeded: [u64; 5] = std::array::from_fn(|index| words[index] ^ self.seeds[index]);
        let hash = fold(fold(seeded[1], seeded[3]) ^ seeded[0], fold(seeded[2], seeded[4]));
        let bucket = ((hash >> 32) * self.buckets.len() as u64) >> 32;
        Place { bucket: bucket as u32, tag: (hash as u8).max(FREE + 1) }
    }

    #[inline]
    pub fn prefetch_bucket(&self, place: Place) {
        cache::prefetch(&self.buckets[place.bucket as usize]);
    }

    /// Prefetches the entries of a key's first bucket that could be its own. If there is none, it
    /// prefetches the next buckets instead, and returns false.
    #[inline(always)]
    pub fn prefetch_entry(&self, place: Place, is_tcp: bool) -> bool {
        let is_found = self.prefetch_ways(place.bucket as usize, place.tag, is_tcp);
        if !is_found {
            place.next_probes().for_each(|bucket| cache::prefetch(&self.buckets[bucket]));
        }
        is_found
    }

    /// Prefetches the entry of a key that is not in its first bucket.
    pub fn prefetch_displaced(&self, place: Place, is_tcp: bool) {
        place.next_probes().any(|bucket| self.prefetch_ways(bucket, place.tag, is_tcp));
    }

    /// Returns whether any way of the bucket has the tag.
    #[inline(always)]
    fn prefetch_ways(&self, bucket: usize, tag: u8, is_tcp: bool) -> bool {
        let mut is_found = false;
        for way in self.buckets[bucket].ways_with(tag) {
            is_found = true;
            cache::prefetch(&self.entries[bucket * WAYS + way]);
            if is_tcp {
                let far = &self.far[bucket * WAYS + way];
                cache::prefetch(&far[0]);
                cache::prefetch(&far[far.len() - 1]);
            }
        }
        is_found
    }

    /// The number of a key's entry, even if that has timed out.
    #[inline(always)]
    pub fn find(&self, key: &Key, place: Place) -> Option<usize> {
        for bucket in place.probes() {
            for way in self.buckets[bucket].ways_with(place.tag) {
                // `==` would call `memcmp`.
                let words = self.key(bucket * WAYS + way).0.into_iter().zip(key.0);
                if words.fold(0, |differences, (one, other)| differences | (one ^ other)) == 0 {
                    return Some(bucket * WAYS + way);
                }
            }
            if self.buckets[bucket].byte(WAYS) == 0 {
                break;
            }
        }
        None
    }

    #[inline(always)]
    pub fn entry(&self, number: usize) -> &Entry {
        &self.entries[number]
    }

    /// The last word is written last, so whoever sees it also sees the rest of the entry.
    #[inline(always)]
    pub fn key(&self, number: usize) -> Key {
        let [first, second, third, fourth, last] = &self.entries[number].key;
        let last = last.load(Acquire);
        Key([
            first.load(Relaxed),
            second.load(Relaxed),
            third.load(Relaxed),
            fourth.load(Relaxed),
            last,
        ])
    }

    #[inline(always)]
    fn tcp_word(&self, number: usize, index: usize) -> &AtomicU32 {
        self.entries[number]
            .near
            .get(index)
            .unwrap_or_else(|| &self.far[number][index - NEAR_WORDS])
    }

    #[inline(always)]
    pub fn tcp(&self, number: usize) -> TcpState {
        TcpState::from_words(std::array::from_fn(|index| {
            self.tcp_word(number, index).load(Relaxed)
        }))
    }

    /// Writes only the words that have changed. The two directions of a connection may be on two
    /// slices, and each mostly changes words of its own.
    #[inline(always)]
    pub fn update_tcp(&self, number: usize, old: TcpState, new: TcpState) {
        for (index, (old, new)) in old.to_words().into_iter().zip(new.to_words()).enumerate() {
            if old != new {
                self.tcp_word(number, index).store(new, Relaxed);
            }
        }
    }

    pub fn record(&self, number: usize) -> Record {
        let Entry { expires, mark, flags, .. } = &self.entries[number];
        let [expires, mark, flags] = [expires, mark, flags].map(|word| word.load(Relaxed));
        Record { expires, mark, flags, tcp: self.tcp(number) }
    }

    fn lock(&self, bucket: usize) -> MutexGuard<'_, usize> {
        self.groups[bucket / GROUP_BUCKETS].lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Adds an entry. One with that key stays as it is, unless it has timed out or `replaces`. Returns
    /// the entry's number, or `None` if the table is full of connections that are in use.
    pub fn insert(&self, key: &Key, record: &Record, replaces: bool, now: u32) -> Option<usize> {
        let place = self.place(key);
        let mut load = self.lock(place.bucket as usize);
        if let Some(old) = self.find(key, place) {
            if !replaces && self.entries[old].expires.load(Relaxed) > now {
                return Some(old);
            }
            self.remove(old, &mut load);
        }
        if *load >= MAX_LOAD {
            self.remove(self.victim(place, now)?, &mut load);
        }
        let free_way = |bucket: usize| Some((bucket, self.buckets[bucket].ways_with(FREE).next()?));
        let (bucket, way) = place.probes().find_map(free_way)?;
        for passed in place.probes().take_while(|&passed| passed != bucket) {
            self.buckets[passed].count_passing(1);
        }
        let number = bucket * WAYS + way;
        let entry = &self.entries[number];
        entry.expires.store(record.expires, Relaxed);
        entry.mark.store(record.mark, Relaxed);
        entry.flags.store(record.flags, Relaxed);
        for (index, word) in record.tcp.to_words().into_iter().enumerate() {
            self.tcp_word(number, index).store(word, Relaxed);
        }
        for (word, value) in entry.key.iter().zip(key.0) {
            word.store(value, Release);
        }
        self.buckets[bucket].set_byte(way, place.tag);
        *load += 1;
        self.len.fetch_add(1, Relaxed);
        Some(number)
    }

    /// An entry near `place` that has timed out, or else the oldest that is not assured, as in Linux.
    fn victim(&self, place: Place, now: u32) -> Option<usize> {
        let near = place.probes().take(EVICTION_PROBES).flat_map(|bucket| self.numbers_in(bucket));
        let expires = |number: &usize| self.entries[*number].expires.load(Relaxed);
        let is_assured = |number: &usize| self.entries[*number].flags.load(Relaxed) & ASSURED != 0;
        near.filter(|number| expires(number) <= now || !is_assured(number)).min_by_key(expires)
    }

    fn numbers_in(&self, bucket: usize) -> impl Iterator<Item = usize> {
        let used = (0..WAYS).filter(move |&way| self.buckets[bucket].byte(way) != FREE);
        used.map(move |way| bucket * WAYS + way)
    }

    /// `load` is what the group's lock protects.
    fn remove(&self, number: usize, load: &mut usize) {
        let bucket = number / WAYS;
        for passed in self.place(&self.key(number)).probes().take_while(|&passed| passed != bucket)
        {
            self.buckets[passed].count_passing(-1);
        }
        self.entries[number].key[4].store(0, Release);
        self.buckets[bucket].set_byte(number % WAYS, FREE);
        *load -= 1;
        self.len.fetch_sub(1, Relaxed);
    }

    /// The numbers of all entries that are in use.
    pub fn numbers(&self) -> impl Iterator<Item = usize> {
        let buckets = if self.len() == 0 { 0 } else { self.buckets.len() };
        (0..buckets).flat_map(|bucket| self.numbers_in(bucket))
    }

    /// Removes the entries that have timed out.
    pub fn sweep(&self, now: u32) {
        let is_over = |number: &usize| self.entries[*number].expires.load(Relaxed) <= now;
        for number in self.numbers().filter(is_over) {
            let mut load = self.lock(number / WAYS);
            if self.buckets[number / WAYS].byte(number % WAYS) != FREE && is_over(&number) {
                self.remove(number, &mut load);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn key(number: usize) -> Key {
        Key([0, number as u64 % 1000, 0, number as u64 / 1000, 1])
    }

    #[test]
    fn the_nominal_size_fits_and_a_flood_evicts_only_what_is_not_assured() {
        let size = 4 * NOMINAL_LOAD;
        let table = ConnectionTable::new(size).unwrap();
        let assured = Record { expires: 10, flags: ASSURED, ..Record::default() };
        for number in 0..size {
            assert!(table.insert(&key(number), &assured, false, 0).is_some());
        }
        let unanswered = Record { expires: 20, ..Record::default() };
        let added = (size..3 * size).filter_map(|it| table.insert(&key(it), &unanswered, false, 0));
        assert!(added.count() > size);
        assert_eq!(table.len(), 4 * MAX_LOAD);
        assert!(
            (0..size).all(|number| table.find(&key(number), table.place(&key(number))).is_some())
        );

        table.sweep(10);
        assert_eq!(table.len(), 4 * MAX_LOAD - size);
        table.sweep(20);
        let is_clear = |bucket: &Bucket| (0..=WAYS).all(|way| bucket.byte(way) == 0);
        assert!(table.len() == 0 && table.buckets.iter().all(is_clear));
    }

    #[test]
    fn an_entry_stays_findable_while_threads_add_and_remove_others() {
        let table = ConnectionTable::new(1).unwrap();
        let lasting = Record { expires: u32::MAX, flags: ASSURED, ..Record::default() };
        std::thread::scope(|scope| {
            for thread in 1..=2 {
                let table = &table;
                scope.spawn(move || {
                    for number in 0..60_000 {
                        let brief =
                            Record { expires: number as u32 / 20_000 + 1, ..Record::default() };
                        table.insert(
                            &key(1000 + number * thread),
                            &brief,
                            false,
                            brief.expires - 1,
                        );
                    }
                    table.sweep(9);
                });
            }
            for number in 0..200_000 {
                let key = key(number % 1000);
                if number < 1000 {
                    table.insert(&key, &lasting, false, 0);
                }
                assert!(table.find(&key, table.place(&key)).is_some());
            }
        });
        assert_eq!(table.len(), 1000);
    }
}
