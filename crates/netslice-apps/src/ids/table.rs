//! A table of flows, like [`netslice::FlowTable`], that can name an entry to [evict](super::eviction).

use super::eviction::{self, Dice, Sample, Worth};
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

pub trait Entry {
    /// How many entries are looked at for one eviction.
    const DRAWS: usize = eviction::MAX_DRAWS;

    fn worth(&self, idle: Duration) -> Worth;

    /// The host that it is charged to.
    fn owner(&self, key: &FlowKey) -> IpAddr;

    /// What it has of a cap that all replicas share. The table must be [told](FairTable::reweigh) of
    /// each change.
    fn weight(&self) -> usize {
        0
    }
}

/// What an eviction is to make room for.
#[derive(Clone, Copy, PartialEq)]
pub enum Shortage {
    Entries,
    Weight,
}

pub type Victim = Sample<(Bucket, FlowKey)>;

/// The entries of one bucket. They lie in a vector, so one can be drawn at random.
struct Shard<V> {
    /// With each value, when it was last used.
    entries: IndexMap<FlowKey, (Time, V), DefaultHashBuilder>,
    weight: usize,
}

pub struct FairTable<V> {
    shards: Box<[Shard<V>]>,
    /// How many entries each group of buckets has.
    group_lens: [usize; GROUPS],
    len: usize,
    weight: usize,
    limit: usize,
    /// The entries that each bucket has room for from the start.
    reserved: usize,
    idle: Duration,
    next_group: usize,
    next_sweep: Time,
    dice: Dice,
}

impl<V: Entry> FairTable<V> {
    /// It keeps an entry for one to two times `idle` after its last use.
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
            dice: Dice::default(),
        }
    }

    pub fn len(&self) -> usize {
        self.len
    }

    /// That of all its entries.
    pub fn weight(&self) -> usize {
        self.weight
    }

    /// Whether another entry has to go before this one is inserted.
    #[inline]
    pub fn lacks_room_for(&self, bucket: Bucket, key: &FlowKey) -> bool {
        self.len >= self.limit && self.peek(bucket, key).is_none()
    }

    /// Like [`get`](Self::get), but it does not count as a use.
    #[inline]
    pub fn peek(&self, bucket: Bucket, key: &FlowKey) -> Option<&V> {
        self.shards[bucket.index()].entries.get(key).map(|(_, value)| value)
    }

    /// Like [`peek`](Self::peek), to change it.
    pub fn peek_mut(&mut self, bucket: Bucket, key: &FlowKey) -> Option<&mut V> {
        self.shards[bucket.index()].entries.get_mut(key).map(|(_, value)| value)
    }

    #[inline]
    pub fn get(&mut self, bucket: Bucket, key: &FlowKey, now: Time) -> Option<&mut V> {
        let (used, value) = self.shards[bucket.index()].entries.get_mut(key)?;
        *used = now;
        Some(value)
    }

    /// A new entry must have no weight yet.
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

    /// The bucket of entry number `index` of the whole table, and its index there.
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
        let number = self.dice.below(self.len);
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

    /// The entry to evict. It stays until it is [removed](Self::remove).
    #[cold]
    pub fn victim(&mut self, shortage: Shortage, now: Time) -> Option<Victim> {
        eviction::choose((0..V::DRAWS).filter_map(|_| self.draw(shortage, now)))
    }

    /// Does a little of the work of removing idle entries, if that is due. `stays` is told how long
    /// one has been idle, and may keep it.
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
        let goes = |used, value: &V| now.since(used) > idle && !stays(value, now.since(used));
        self.sweep(self.next_group, goes, &mut expired);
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
        goes: impl Fn(Time, &V) -> bool,
        removed: &mut impl FnMut(Bucket, FlowKey, V),
    ) {
        for bucket in (group * GROUP..(group + 1) * GROUP).map(|index| Bucket::of(index as u32)) {
            // Backwards, because a removal moves the last entry.
            for index in (0..self.shards[bucket.index()].entries.len()).rev() {
                let (used, value) = &self.shards[bucket.index()].entries[index];
                if goes(*used, value)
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
    fn its_counts_agree_with_a_plain_map_while_buckets_move() {
        let mut tables = [(); 2].map(|()| FairTable::<usize>::new(100, Duration::MAX));
        let mut plain = BTreeMap::new();
        let mut holders = [0; Bucket::COUNT];
        let mut dice = Dice::default();
        let now = Time::default();
        for _ in 0..20_000 {
            let port = dice.below(3000) as u16;
            let end = ([198, 18, 0, 1], port).into();
            let key = FlowKey::new(17, end, end);
            let bucket = Bucket::of(port.into());
            let holder = &mut holders[bucket.index()];
            let [table, other] = tables.get_disjoint_mut([*holder, *holder ^ 1]).unwrap();
            match dice.below(4) {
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
