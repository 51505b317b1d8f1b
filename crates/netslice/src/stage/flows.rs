//! Per-flow state that follows its flows from one replica to another.

use crate::{Bucket, Time};
use hashbrown::HashMap;
use hashbrown::hash_map::Entry;
use std::any::Any;
use std::hash::Hash;
use std::time::Duration;

/// State that is kept by bucket. [`FlowTable`] is one kind; implement this for others.
pub trait Buckets: Any {
    /// Hands the state of `bucket` to `to`, which is of the same type and has none for it.
    ///
    /// Traffic waits meanwhile, so swap pointers. Afterwards the receiving stage's timer fires no
    /// later than the giving one's would have.
    fn move_bucket(&mut self, bucket: Bucket, to: &mut dyn Any);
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
///                 *bytes += frame.len() as u64;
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
    /// With each value, when it was last used.
    buckets: Box<[HashMap<K, (Time, V)>]>,
    len: usize,
    limit: usize,
    idle: Duration,
    /// The next bucket to search for idle flows.
    sweep_bucket: usize,
    sweep_due: Time,
}

impl<K: Hash + Eq, V> FlowTable<K, V> {
    /// Each call of [`expire`](Self::expire) looks through this many buckets.
    const SWEPT: usize = 16;

    /// A table that takes new flows while it has fewer than `limit`, and keeps each for one to two
    /// times `idle` after its last use.
    pub fn new(limit: usize, idle: Duration) -> Self {
        let share = limit.div_ceil(Bucket::COUNT).min(1 << 16);
        let buckets = (0..Bucket::COUNT).map(|_| HashMap::with_capacity(share)).collect();
        FlowTable { buckets, len: 0, limit, idle, sweep_bucket: 0, sweep_due: Time::default() }
    }

    /// The state of a flow, which counts as used at `now`.
    #[inline]
    pub fn get(&mut self, bucket: Bucket, key: &K, now: Time) -> Option<&mut V> {
        let (used, value) = self.buckets[bucket.index()].get_mut(key)?;
        *used = now;
        Some(value)
    }

    /// Like [`get`](Self::get), but it does not count as a use. A short loop of these waits for memory
    /// for many flows at once, and so brings those of a batch into the cache.
    #[inline]
    pub fn peek(&self, bucket: Bucket, key: &K) -> Option<&V> {
        self.buckets[bucket.index()].get(key).map(|(_, value)| value)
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
        if self.len >= self.limit {
            return self.get(bucket, &key, now);
        }
        let (used, value) = match self.buckets[bucket.index()].entry(key) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => {
                self.len += 1;
                new.insert((now, first()))
            }
        };
        *used = now;
        Some(value)
    }

    /// Forgets a flow.
    pub fn remove(&mut self, bucket: Bucket, key: &K) -> Option<V> {
        let (_, value) = self.buckets[bucket.index()].remove(key)?;
        self.len -= 1;
        Some(value)
    }

    /// Does a little of the work of forgetting idle flows, if that is due, and gives each to
    /// `expired`. Returns when to call again, for [`Context::wake_at`](crate::Context::wake_at).
    #[inline]
    pub fn expire(&mut self, now: Time, mut expired: impl FnMut(K, V)) -> Time {
        if now >= self.sweep_due {
            let first = self.sweep_bucket;
            for bucket in &mut self.buckets[first..first + Self::SWEPT] {
                for (key, (_, value)) in
                    bucket.extract_if(|_, (used, _)| now.since(*used) > self.idle)
                {
                    self.len -= 1;
                    expired(key, value);
                }
            }
            let step = self.idle / (Bucket::COUNT / Self::SWEPT) as u32;
            self.sweep_bucket = (first + Self::SWEPT) % Bucket::COUNT;
            self.sweep_due = now + step;
        }
        if self.len == 0 { Time::NEVER } else { self.sweep_due }
    }

    /// All flows, in no order.
    pub fn iter(&self) -> impl Iterator<Item = (&K, &V)> {
        self.buckets.iter().flatten().map(|(key, (_, value))| (key, value))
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

impl<K: Hash + Eq + 'static, V: 'static> Buckets for FlowTable<K, V> {
    fn move_bucket(&mut self, bucket: Bucket, to: &mut dyn Any) {
        let Some(to) = to.downcast_mut::<Self>() else { return };
        let ours = &mut self.buckets[bucket.index()];
        let theirs = &mut to.buckets[bucket.index()];
        self.len -= ours.len();
        to.len += ours.len();
        std::mem::swap(ours, theirs);
        // The receiver had flows here only if its stage filed some under a bucket that was not its own.
        for (key, entry) in ours.drain() {
            to.len -= usize::from(theirs.insert(key, entry).is_some());
        }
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
