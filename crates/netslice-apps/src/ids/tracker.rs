//! Counts by host, which all replicas share. Only rare packets come here.

use crate::mix::mix;
use hashbrown::HashMap;
use netslice::Time;
use std::hash::BuildHasher;
use std::net::IpAddr;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

const SHARDS: usize = 64;
const PER_SHARD: usize = 1024;
/// How often a full shard is searched for entries that have run out.
const SWEEP_GAP: Duration = Duration::from_secs(1);

/// What is counted, and for which source and destination.
pub type Key = (u64, [Option<IpAddr>; 2]);

#[repr(align(128))]
struct Shard<V> {
    /// With the end of each one's period.
    entries: HashMap<Key, (Time, V)>,
    next_sweep: Time,
}

pub struct Tracker<V> {
    shards: Box<[Mutex<Shard<V>>]>,
    hasher: hashbrown::DefaultHashBuilder,
}

impl<V: Default + PartialEq> Tracker<V> {
    pub fn new() -> Self {
        let shard = |_| Shard { entries: HashMap::new(), next_sweep: Time::default() }.into();
        Tracker { shards: (0..SHARDS).map(shard).collect(), hasher: Default::default() }
    }

    /// A value starts as the default, and again after `period`. `None` if there is no room for it.
    pub fn update<R>(
        &self,
        key: Key,
        now: Time,
        period: Duration,
        change: impl FnOnce(&mut V) -> R,
    ) -> Option<R> {
        let shard = &self.shards[mix(self.hasher.hash_one(key)) as usize % SHARDS];
        let Shard { entries, next_sweep } =
            &mut *shard.lock().unwrap_or_else(PoisonError::into_inner);
        let known = entries.remove(&key).filter(|(end, _)| now < *end);
        let (end, mut value) = known.unwrap_or_else(|| (now + period, V::default()));
        let result = change(&mut value);
        if value == V::default() {
            return Some(result);
        } else if entries.len() >= PER_SHARD && now >= *next_sweep {
            entries.retain(|_, (end, _)| now < *end);
            *next_sweep = now + SWEEP_GAP;
        }
        (entries.len() < PER_SHARD).then(|| {
            entries.insert(key, (end, value));
            result
        })
    }
}
