//! Per-flow state that follows its flows from one replica to another.

use crate::sys::{cache, memory};
use crate::{Bucket, Time};
use hashbrown::hash_map::Entry;
use hashbrown::{Equivalent, HashMap};
use std::any::Any;
use std::hash::Hash;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

/// State that is kept by bucket. [`FlowTable`] is one kind; implement this for others.
pub trait Buckets: Any {
    /// Hands the state of `bucket` to `to`, which is of the same type and has none for it.
    ///
    /// Traffic waits meanwhile, so swap pointers. Afterwards the receiving stage's timer fires no
    /// later than the giving one's would have.
    fn move_bucket(&mut self, bucket: Bucket, to: &mut dyn Any);
}

/// For a stage that has two kinds of state.
impl<First: Buckets, Second: Buckets> Buckets for (First, Second) {
    fn move_bucket(&mut self, bucket: Bucket, to: &mut dyn Any) {
        let Some((first, second)) = to.downcast_mut::<Self>() else { return };
        self.0.move_bucket(bucket, first);
        self.1.move_bucket(bucket, second);
    }
}

/// A limit on the flows of several tables together, such as those of a stage's replicas. Clones share it.
#[derive(Clone, Debug)]
pub struct FlowLimit {
    most: usize,
    used: Arc<AtomicUsize>,
}

impl FlowLimit {
    /// A limit of `most` flows.
    pub fn new(most: usize) -> Self {
        FlowLimit { most, used: Arc::default() }
    }

    /// How many flows the tables have together.
    pub fn used(&self) -> usize {
        self.used.load(Relaxed)
    }

    /// Makes room for one more flow, and returns whether there was any.
    #[inline]
    fn take(&self) -> bool {
        let one_more = |used: usize| (used < self.most).then(|| used + 1);
        self.used.fetch_update(Relaxed, Relaxed, one_more).is_ok()
    }

    fn give_back(&self, flows: usize) {
        if flows > 0 {
            self.used.fetch_sub(flows, Relaxed);
        }
    }
}

/// A bounded map from flows to their state, which forgets those that fall idle.
///
/// The hash is keyed. Room for the limit is reserved at the start, in equal shares, so it allocates
/// only when a bucket outgrows its share.
///
/// ```
/// use netslice::{Batch, Buckets, Context, FlowTable, Frame, Needs, Replication, Stage};
/// use netslice::wire::FlowKey;
///
/// struct Meter(FlowTable<FlowKey, u64>);
///
/// impl Stage for Meter {
///     fn needs(&self) -> Needs {
///         Needs::new().replication(Replication::ByFlow(Frame::flow_hash))
///     }
///
///     fn flows(&mut self) -> Option<&mut dyn Buckets> {
///         Some(&mut self.0)
///     }
///
///     fn process(&mut self, batch: &mut Batch, cx: &mut Context) {
///         for frame in batch.iter_mut() {
///             let Ok(flow) = frame.packet().map(|packet| packet.flow()) else { continue };
///             if let Some(bytes) = self.0.get_or_insert(frame.bucket(), flow, cx.now(), || 0) {
///                 *bytes += frame.on_wire().bytes as u64;
///             }
///         }
///         cx.send_all(cx.opposite(), batch);
///         self.timer(cx);
///     }
///
///     fn timer(&mut self, cx: &mut Context) {
///         let next = self.0.expire(cx.now(), |_flow, _bytes| {});
///         cx.wake_at(next);
///     }
/// }
/// ```
#[derive(Debug)]
pub struct FlowTable<K, V> {
    buckets: Box<[BucketFlows<K, V>]>,
    len: usize,
    limit: FlowLimit,
    idle: Duration,
    /// No flow has a shorter timeout. All buckets are swept once in this time.
    shortest_timeout: Duration,
    /// The next bucket to search for idle flows.
    sweep_bucket: usize,
    sweep_due: Time,
}

#[derive(Debug)]
struct BucketFlows<K, V> {
    flows: HashMap<K, Timed<V>>,
    /// None of the flows times out before then, so a sweep can pass them by.
    earliest_expiry: Time,
}

#[derive(Debug)]
struct Timed<V> {
    used: Time,
    /// In nanoseconds, which take half the room of a `Duration`.
    timeout: u64,
    value: V,
}

impl<V> Timed<V> {
    #[inline]
    fn expiry(&self) -> Time {
        Time::from_nanos(self.used.as_nanos().saturating_add(self.timeout))
    }
}

/// Finds the first entry that the hash of a key leads to, without reading that entry.
#[derive(Hash)]
struct FirstCandidate<'key, K>(&'key K);

impl<K> Equivalent<K> for FirstCandidate<'_, K> {
    #[inline]
    fn equivalent(&self, _: &K) -> bool {
        true
    }
}

fn nanos(duration: Duration) -> u64 {
    duration.as_nanos().try_into().unwrap_or(u64::MAX)
}

impl<K: Hash + Eq, V> FlowTable<K, V> {
    /// Each step of [`expire`](Self::expire) looks through this many buckets.
    const SWEPT: usize = 16;
    const STEPS: u32 = (Bucket::COUNT / Self::SWEPT) as u32;
    /// A timeout of zero must not keep a slice awake.
    const SHORTEST_STEP: Duration = Duration::from_micros(100);

    /// A table that takes new flows while it has fewer than `limit`, and keeps each for one to two
    /// times `idle` after its last use.
    pub fn new(limit: usize, idle: Duration) -> Self {
        Self::with_limit(&FlowLimit::new(limit), idle)
    }

    /// Like [`new`](Self::new), but all tables that are given this `limit` share it.
    pub fn with_limit(limit: &FlowLimit, idle: Duration) -> Self {
        let share = limit.most.div_ceil(Bucket::COUNT).min(1 << 16);
        let bucket =
            |_| BucketFlows { flows: HashMap::with_capacity(share), earliest_expiry: Time::NEVER };
        FlowTable {
            buckets: (0..Bucket::COUNT).map(bucket).collect(),
            len: 0,
            limit: limit.clone(),
            idle,
            shortest_timeout: idle,
            sweep_bucket: 0,
            sweep_due: Time::default(),
        }
    }

    /// The state of a flow, which counts as used at `now`.
    #[inline]
    pub fn get(&mut self, bucket: Bucket, key: &K, now: Time) -> Option<&mut V> {
        let flow = self.buckets[bucket.index()].flows.get_mut(key)?;
        flow.used = flow.used.max(now);
        Some(&mut flow.value)
    }

    /// Like [`get`](Self::get), but it does not count as a use.
    #[inline]
    pub fn peek(&self, bucket: Bucket, key: &K) -> Option<&V> {
        self.buckets[bucket.index()].flows.get(key).map(|flow| &flow.value)
    }

    /// Starts to bring a flow's entry into the cache, and does not wait for it. With a large table, do that for all of
    /// a batch before the first lookup, so that their cache misses overlap.
    #[inline]
    pub fn prefetch(&self, bucket: Bucket, key: &K) {
        if let Some((key, flow)) =
            self.buckets[bucket.index()].flows.get_key_value(&FirstCandidate(key))
        {
            cache::prefetch(key);
            cache::prefetch(flow);
            memory::prefetch(
                std::ptr::from_ref(flow).cast::<u8>().wrapping_add(size_of_val(flow) - 1),
            );
        }
    }

    /// Like [`get`](Self::get), but a new flow gets its state from `first`. `None` if it is full.
    #[inline]
    pub fn get_or_insert(
        &mut self,
        bucket: Bucket,
        key: K,
        now: Time,
        first: impl FnOnce() -> V,
    ) -> Option<&mut V> {
        let BucketFlows { flows, earliest_expiry } = &mut self.buckets[bucket.index()];
        let flow = match flows.entry(key) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(_) if !self.limit.take() => return None,
            Entry::Vacant(new) => {
                self.len += 1;
                *earliest_expiry = (now + self.idle).min(*earliest_expiry);
                new.insert(Timed { used: now, timeout: nanos(self.idle), value: first() })
            }
        };
        flow.used = flow.used.max(now);
        Some(&mut flow.value)
    }

    /// Gives one flow a `timeout` of its own, in place of the table's. It counts from the flow's last use.
    /// Returns whether the flow is there.
    pub fn set_timeout(&mut self, bucket: Bucket, key: &K, timeout: Duration) -> bool {
        let BucketFlows { flows, earliest_expiry } = &mut self.buckets[bucket.index()];
        let Some(flow) = flows.get_mut(key) else { return false };
        flow.timeout = nanos(timeout);
        *earliest_expiry = flow.expiry().min(*earliest_expiry);
        if timeout < self.shortest_timeout {
            self.shortest_timeout = timeout;
            self.sweep_due = self.sweep_due.min(flow.used);
        }
        true
    }

    /// Forgets a flow.
    pub fn remove(&mut self, bucket: Bucket, key: &K) -> Option<V> {
        let flow = self.buckets[bucket.index()].flows.remove(key)?;
        self.count_removed(1);
        Some(flow.value)
    }

    fn count_removed(&mut self, flows: usize) {
        self.len -= flows;
        self.limit.give_back(flows);
    }

    /// Does a little of the work of forgetting idle flows, if that is due, and gives each to
    /// `expired`. Returns when to call again, for [`Context::wake_at`](crate::Context::wake_at).
    #[inline]
    pub fn expire(&mut self, now: Time, expired: impl FnMut(K, V)) -> Time {
        // The second holds only if the clock has gone back.
        if now >= self.sweep_due || self.sweep_due.since(now) > self.idle.max(Self::SHORTEST_STEP) {
            self.sweep(now, expired);
        }
        if self.len == 0 { Time::NEVER } else { self.sweep_due }
    }

    /// Does the steps that are due. There are several if the clock has jumped, as that of a file does.
    fn sweep(&mut self, now: Time, mut expired: impl FnMut(K, V)) {
        let step = (self.shortest_timeout / Self::STEPS).max(Self::SHORTEST_STEP);
        let missed = now.since(self.sweep_due).as_nanos() / step.as_nanos();
        let steps = (missed + 1).min(Self::STEPS.into()) as usize;
        for _ in 0..steps * Self::SWEPT {
            let BucketFlows { flows, earliest_expiry } = &mut self.buckets[self.sweep_bucket];
            self.sweep_bucket = (self.sweep_bucket + 1) % Bucket::COUNT;
            if now <= *earliest_expiry {
                continue;
            }
            *earliest_expiry = Time::NEVER;
            let has_expired = |_: &K, flow: &mut Timed<V>| {
                if now <= flow.expiry() {
                    *earliest_expiry = flow.expiry().min(*earliest_expiry);
                }
                now > flow.expiry()
            };
            let gone = flows.extract_if(has_expired);
            let count = gone.map(|(key, flow)| expired(key, flow.value)).count();
            self.count_removed(count);
        }
        if self.len == 0 {
            self.shortest_timeout = self.idle;
        }
        self.sweep_due = now + step;
    }

    /// All flows, in no order.
    pub fn iter(&self) -> impl Iterator<Item = (&K, &V)> {
        self.buckets.iter().flat_map(|bucket| &bucket.flows).map(|(key, flow)| (key, &flow.value))
    }

    /// All flows, to change them. That does not count as a use.
    pub fn iter_mut(&mut self) -> impl Iterator<Item = (&K, &mut V)> {
        let flows = self.buckets.iter_mut().flat_map(|bucket| &mut bucket.flows);
        flows.map(|(key, flow)| (key, &mut flow.value))
    }

    /// Forgets the flows for which `keep` returns false.
    pub fn retain(&mut self, mut keep: impl FnMut(&K, &mut V) -> bool) {
        let mut kept = 0;
        for BucketFlows { flows, .. } in &mut self.buckets {
            flows.retain(|key, flow| keep(key, &mut flow.value));
            kept += flows.len();
        }
        self.count_removed(self.len - kept);
    }

    /// Takes flows out as the iterator is run. Those that it has not reached stay in the table.
    pub fn drain(&mut self) -> impl Iterator<Item = (K, V)> {
        let FlowTable { buckets, len, limit, .. } = self;
        let flows = buckets.iter_mut().flat_map(|bucket| bucket.flows.extract_if(|_, _| true));
        flows.map(move |(key, flow)| {
            *len -= 1;
            limit.give_back(1);
            (key, flow.value)
        })
    }

    /// How many flows it has.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has none.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }
}

impl<K, V> Drop for FlowTable<K, V> {
    fn drop(&mut self) {
        self.limit.give_back(self.len);
    }
}

impl<K: Hash + Eq + 'static, V: 'static> Buckets for FlowTable<K, V> {
    fn move_bucket(&mut self, bucket: Bucket, to: &mut dyn Any) {
        let Some(to) = to.downcast_mut::<Self>() else { return };
        let ours = &mut self.buckets[bucket.index()];
        let theirs = &mut to.buckets[bucket.index()];
        let moved = ours.flows.len();
        std::mem::swap(ours, theirs);
        // The receiver had flows here only if its stage filed some under a bucket that was not its own.
        theirs.earliest_expiry = theirs.earliest_expiry.min(ours.earliest_expiry);
        let clashes = ours.flows.drain().filter_map(|(key, flow)| theirs.flows.insert(key, flow));
        let added = moved - clashes.count();
        // A bucket moves even into a full table.
        to.limit.used.fetch_add(added, Relaxed);
        to.len += added;
        to.shortest_timeout = to.shortest_timeout.min(self.shortest_timeout);
        to.sweep_due = to.sweep_due.min(self.sweep_due);
        self.count_removed(moved);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn second(n: u64) -> Time {
        Time::from_nanos(n * 1_000_000_000)
    }

    #[test]
    fn it_is_bounded_and_forgets_only_idle_flows() {
        let mut table = FlowTable::new(3000, Duration::from_secs(64));
        let mut add = |key| table.get_or_insert(Bucket::of(key), key, second(0), || key).is_some();
        assert_eq!((0..4000).filter(|&key| add(key)).count(), 3000);
        let mut now = second(0);
        let mut gone = Vec::new();
        while now <= second(129) {
            assert_eq!(table.get(Bucket::of(7), &7, now), Some(&mut 7));
            assert!(now > second(64) || gone.is_empty());
            now = table.expire(now, |key, _| gone.push(key));
        }
        assert_eq!((table.len(), gone.len()), (1, 2999));
        assert_eq!(table.remove(Bucket::of(7), &7), Some(7));
        assert_eq!(table.expire(now, |_, _| {}), Time::NEVER);
    }

    fn add(table: &mut FlowTable<u32, u32>, key: u32) -> bool {
        table.get_or_insert(Bucket::of(key), key, second(0), || key).is_some()
    }

    #[test]
    fn a_flow_with_a_timeout_of_its_own_goes_within_twice_that() {
        let mut table = FlowTable::new(100, Duration::from_secs(100));
        assert!((0..3).all(|key| add(&mut table, key)));
        let mut now = table.expire(second(0), |_, _| {}).min(second(0));
        for (key, seconds) in [(1, 2), (2, 1000)] {
            assert!(table.set_timeout(Bucket::of(key), &key, Duration::from_secs(seconds)));
        }
        let mut gone = Vec::new();
        while now != Time::NEVER {
            now = table.expire(now, |key, _| gone.push((key, now.as_nanos() / 1_000_000_000)));
        }
        assert!(matches!(gone[..], [(1, 2..=4), (0, 100..=200), (2, 1000..=2000)]), "{gone:?}");
    }

    #[test]
    fn replicas_share_one_limit_however_their_flows_end() {
        let limit = FlowLimit::new(10);
        let [mut one, mut other] = [(); 2].map(|()| FlowTable::with_limit(&limit, Duration::MAX));
        assert_eq!((0..7).filter(|&key| add(&mut one, key)).count(), 7);
        assert_eq!((7..20).filter(|&key| add(&mut other, key)).count(), 3);
        one.move_bucket(Bucket::of(0), &mut other);
        assert_eq!((one.len(), other.len(), limit.used()), (6, 4, 10));

        one.iter_mut().for_each(|(_, value)| *value += 1);
        one.retain(|_, value| *value % 2 == 0);
        assert_eq!((one.len(), limit.used()), (3, 7));
        assert_eq!(one.drain().take(2).collect::<Vec<_>>(), [(1, 2), (3, 4)]);
        assert_eq!((one.len(), one.iter().count(), limit.used()), (1, 1, 5));
        drop(other);
        assert_eq!(limit.used(), 1);
    }

    #[test]
    fn a_bucket_moves_whole_even_into_a_full_table() {
        let [mut from, mut to] = [100, 0].map(|limit| FlowTable::new(limit, Duration::MAX));
        for key in [5, 6, 1029] {
            from.get_or_insert(Bucket::of(key), key, second(0), || ());
        }
        from.move_bucket(Bucket::of(5), &mut to);
        assert_eq!((from.len(), to.len(), to.iter().count()), (1, 2, 2));
        assert!(to.get(Bucket::of(1029), &1029, second(1)).is_some());
    }
}
