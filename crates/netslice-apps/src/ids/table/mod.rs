//! A flow table like [`netslice::FlowTable`] that can also choose an entry to [evict](eviction),
//! and the other bounded state of the detector.

pub mod eviction;
pub mod host_counts;
pub mod memcap;
pub mod prefetch;

use eviction::{Rng, Sample, Worth};
use hashbrown::DefaultHashBuilder;
use indexmap::IndexMap;
use netslice::wire::FlowKey;
use netslice::{Bucket, Buckets, Time};
use std::any::Any;
use std::net::IpAddr;
use std::time::Duration;

/// Buckets are counted and swept in groups of this many.
const GROUP: usize = 16;
const GROUPS: usize = Bucket::COUNT / GROUP;

/// What the table needs to know of a value, to choose a victim.
pub trait Entry {
    /// How many entries are sampled for one eviction.
    const DRAWS: usize = eviction::MAX_DRAWS;

    fn worth(&self, idle: Duration) -> Worth;

    /// The host that the entry is charged to.
    fn owner(&self, key: &FlowKey) -> IpAddr;

    /// How much the entry uses of a cap that all replicas share. Each change must be
    /// [reported](FairTable::reweigh) to the table.
    fn weight(&self) -> usize {
        0
    }
}

/// The resource that an eviction is to free.
#[derive(Clone, Copy, PartialEq)]
pub enum Shortage {
    Entries,
    Weight,
}

pub type Victim = Sample<(Bucket, FlowKey)>;

/// The entries of one bucket. They lie in a vector, so that one can be drawn at random.
struct Shard<V> {
    /// Each value has the time of its last use.
    entries: IndexMap<FlowKey, (Time, V), DefaultHashBuilder>,
    weight: usize,
}

/// A flow table whose evictions fall on the hosts that use more than their share.
pub struct FairTable<V> {
    shards: Box<[Shard<V>]>,
    /// How many entries each group of buckets has.
    group_lens: [usize; GROUPS],
    len: usize,
    weight: usize,
    limit: usize,
    /// The capacity that each bucket has from the start.
    reserved: usize,
    idle: Duration,
    next_group: usize,
    next_sweep: Time,
    rng: Rng,
}

impl<V: Entry> FairTable<V> {
    /// Creates a table that keeps an entry for one to two times `idle` after its last use.
    pub fn new(limit: usize, idle: Duration) -> Self {
        let reserved = limit.div_ceil(Bucket::COUNT).min(1 << 16);
        let shard = |_| Shard {
            entries: IndexMap::with_capacity_and_hasher(reserved, DefaultHashBuilder::default()),
            weight: 0,
        };
        FairTable {
            shards: (0..Bucket::COUNT).map(shard).collect(),
            group_lens: [0; GROUPS],
            len: 0,
            weight: 0,
            limit,
            reserved,
            idle,
            next_group: 0,
            next_sweep: Time::default(),
            rng: Rng::default(),
        }
    }

    pub fn len(&self) -> usize {
        self.len
    }

    /// The total weight of all entries.
    pub fn weight(&self) -> usize {
        self.weight
    }

    /// Whether an entry must be evicted before `key` can be inserted.
    #[inline]
    pub fn lacks_room_for(&self, bucket: Bucket, key: &FlowKey) -> bool {
        self.len >= self.limit && self.peek(bucket, key).is_none()
    }

    /// Like [`get`](Self::get), but does not refresh the entry's idle time.
    #[inline]
    pub fn peek(&self, bucket: Bucket, key: &FlowKey) -> Option<&V> {
        self.shards[bucket.index()].entries.get(key).map(|(_, value)| value)
    }

    /// Like [`peek`](Self::peek), for changing the value.
    pub fn peek_mut(&mut self, bucket: Bucket, key: &FlowKey) -> Option<&mut V> {
        self.shards[bucket.index()].entries.get_mut(key).map(|(_, value)| value)
    }

    #[inline]
    pub fn get(&mut self, bucket: Bucket, key: &FlowKey, now: Time) -> Option<&mut V> {
        let (used, value) = self.shards[bucket.index()].entries.get_mut(key)?;
        *used = now;
        Some(value)
    }

    /// Returns the value of `key`, which `first` makes if it is new. A new value must have no
    /// weight.
    #[inline]
    pub fn get_or_insert(
        &mut self,
        bucket: Bucket,
        key: FlowKey,
        now: Time,
        first: impl FnOnce() -> V,
    ) -> &mut V {
        let (used, value) = self.shards[bucket.index()].entries.entry(key).or_insert_with(|| {
            self.len += 1;
            self.group_lens[bucket.index() / GROUP] += 1;
            (now, first())
        });
        *used = now;
        value
    }

    /// Notes that an entry's weight has changed.
    #[inline]
    pub fn reweigh(&mut self, bucket: Bucket, before: usize, after: usize) {
        let shard = &mut self.shards[bucket.index()];
        shard.weight = shard.weight + after - before;
        self.weight = self.weight + after - before;
    }

    pub fn remove(&mut self, bucket: Bucket, key: &FlowKey) -> Option<V> {
        let index = self.shards[bucket.index()].entries.get_index_of(key)?;
        self.remove_at(bucket, index).map(|(_, value)| value)
    }

    fn remove_at(&mut self, bucket: Bucket, index: usize) -> Option<(FlowKey, V)> {
        let entries = &mut self.shards[bucket.index()].entries;
        let (key, (_, value)) = entries.swap_remove_index(index)?;
        // A flood between two hosts fills a single bucket, and floods could fill each in turn.
        let needed = entries.len().max(self.reserved);
        if entries.capacity() > 8 * needed {
            entries.shrink_to(2 * needed);
        }
        self.len -= 1;
        self.group_lens[bucket.index() / GROUP] -= 1;
        self.reweigh(bucket, value.weight(), 0);
        Some((key, value))
    }

    /// Maps an index into the whole table to a bucket and an index within that bucket.
    fn locate(&self, mut index: usize) -> Option<(Bucket, usize)> {
        let mut contains = |len: usize| {
            let is_within = index < len;
            if !is_within {
                index -= len;
            }
            is_within
        };
        let first = GROUP * self.group_lens.iter().position(|&len| contains(len))?;
        let offset = self.shards[first..].iter().position(|shard| contains(shard.entries.len()))?;
        Some((Bucket::of((first + offset) as u32), index))
    }

    fn draw(&mut self, shortage: Shortage, now: Time) -> Option<Victim> {
        let number = self.rng.below(self.len);
        let (bucket, index) = self.locate(number)?;
        let (key, (used, value)) = self.shards[bucket.index()].entries.get_index(index)?;
        let weight = if shortage == Shortage::Weight { value.weight() } else { 1 };
        (weight > 0).then(|| Sample {
            place: (bucket, *key),
            worth: value.worth(now.since(*used)),
            owner: value.owner(key),
            weight,
            used: *used,
        })
    }

    /// Chooses an entry to evict. The entry stays until it is [removed](Self::remove).
    #[cold]
    pub fn victim(&mut self, shortage: Shortage, now: Time) -> Option<Victim> {
        eviction::choose((0..V::DRAWS).filter_map(|_| self.draw(shortage, now)))
    }

    /// Removes the idle entries of one group of buckets, if a sweep is due. `stays` gets an entry's
    /// idle time, and can keep the entry.
    #[inline]
    pub fn expire(
        &mut self,
        now: Time,
        stays: impl Fn(&V, Duration) -> bool,
        mut expired: impl FnMut(Bucket, FlowKey, V),
    ) {
        if now < self.next_sweep {
            return;
        }
        let idle = self.idle;
        let should_remove =
            |used, value: &V| now.since(used) > idle && !stays(value, now.since(used));
        self.sweep(self.next_group, should_remove, &mut expired);
        self.next_group = (self.next_group + 1) % GROUPS;
        self.next_sweep = now + idle / GROUPS as u32;
    }

    /// Removes all entries.
    pub fn drain(&mut self, mut removed: impl FnMut(Bucket, FlowKey, V)) {
        for group in 0..GROUPS {
            self.sweep(group, |_, _| true, &mut removed);
        }
    }

    fn sweep(
        &mut self,
        group: usize,
        should_remove: impl Fn(Time, &V) -> bool,
        removed: &mut impl FnMut(Bucket, FlowKey, V),
    ) {
        for bucket in (group * GROUP..(group + 1) * GROUP).map(|index| Bucket::of(index as u32)) {
            // Backwards, because a removal moves the last entry.
            for index in (0..self.shards[bucket.index()].entries.len()).rev() {
                let (used, value) = &self.shards[bucket.index()].entries[index];
                if should_remove(*used, value)
                    && let Some((key, value)) = self.remove_at(bucket, index)
                {
                    removed(bucket, key, value);
                }
            }
        }
    }

    fn replace_shard(&mut self, bucket: Bucket, shard: &mut Shard<V>) {
        std::mem::swap(&mut self.shards[bucket.index()], shard);
        let new = &self.shards[bucket.index()];
        let group_len = &mut self.group_lens[bucket.index() / GROUP];
        *group_len = *group_len + new.entries.len() - shard.entries.len();
        self.len = self.len + new.entries.len() - shard.entries.len();
        self.weight = self.weight + new.weight - shard.weight;
    }
}

impl<V: Entry + 'static> Buckets for FairTable<V> {
    fn move_bucket(&mut self, bucket: Bucket, to: &mut dyn Any) {
        let Some(to) = to.downcast_mut::<Self>() else { return };
        let mut spare = Shard { entries: IndexMap::default(), weight: 0 };
        self.replace_shard(bucket, &mut spare);
        to.replace_shard(bucket, &mut spare);
        self.replace_shard(bucket, &mut spare);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::collections::BTreeMap;

    impl Entry for usize {
        fn worth(&self, _: Duration) -> Worth {
            Worth::Confirmed
        }

        fn owner(&self, key: &FlowKey) -> IpAddr {
            key.source().ip()
        }

        fn weight(&self) -> usize {
            *self
        }
    }

    #[test]
    fn counts_agree_with_a_plain_map_while_buckets_move() {
        let mut tables = [(); 2].map(|()| FairTable::<usize>::new(100, Duration::MAX));
        let mut plain = BTreeMap::new();
        let mut holders = [0; Bucket::COUNT];
        let mut rng = Rng::default();
        let now = Time::default();
        for _ in 0..20_000 {
            let port = rng.below(3000) as u16;
            let end = ([198, 18, 0, 1], port).into();
            let key = FlowKey::new(17, end, end);
            let bucket = Bucket::of(port.into());
            let holder = &mut holders[bucket.index()];
            let [table, other] = tables.get_disjoint_mut([*holder, *holder ^ 1]).unwrap();
            match rng.below(4) {
                0 => assert_eq!(table.remove(bucket, &key), plain.remove(&(bucket, key))),
                1 => {
                    table.move_bucket(bucket, other);
                    *holder ^= 1;
                }
                _ => {
                    *table.get_or_insert(bucket, key, now, || 0) += 3;
                    table.reweigh(bucket, 0, 3);
                    *plain.entry((bucket, key)).or_insert(0) += 3;
                }
            }
        }
        assert_eq!(tables[0].weight() + tables[1].weight(), plain.values().sum::<usize>());
        for table in &mut tables {
            while let Some(Sample { place, .. }) = table.victim(Shortage::Entries, now) {
                assert_eq!(table.remove(place.0, &place.1), plain.remove(&place));
            }
            assert_eq!([table.len(), table.weight()], [0, 0]);
        }
        assert!(plain.is_empty());
    }
}
