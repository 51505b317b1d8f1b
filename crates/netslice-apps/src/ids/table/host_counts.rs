//! Counts by host, for thresholds and port scans.
//!
//! All replicas share them behind sharded locks, which only rule matches and connection attempts
//! take.

use super::eviction::{self, MAX_DRAWS, Rng, Sample, Worth};
use crate::common::mix::mix;
use hashbrown::DefaultHashBuilder;
use indexmap::IndexMap;
use netslice::Time;
use std::hash::BuildHasher;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

const SHARDS: usize = 64;
const PER_SHARD: usize = 1024;

/// An ID for what is counted, and the source and destination that it is counted for.
pub type Key = (u64, [Option<IpAddr>; 2]);

pub trait Count: Default + PartialEq {
    /// Whether the count shows more than one packet, which a randomly spoofed source rarely sends.
    fn is_repeated(&self) -> bool;
}

impl Count for u64 {
    fn is_repeated(&self) -> bool {
        *self > 1
    }
}

#[repr(align(128))]
#[derive(Default)]
struct Shard<V> {
    /// Each value has the time at which its period ends.
    entries: IndexMap<Key, (Time, V), DefaultHashBuilder>,
    rng: Rng,
}

impl<V: Count> Shard<V> {
    fn draw(&mut self, now: Time) -> Option<Sample<usize>> {
        let place = self.rng.below(self.entries.len());
        let ((_, [source, destination]), (end, value)) = self.entries.get_index(place)?;
        let worth = if *end <= now {
            Worth::Stale
        } else if value.is_repeated() {
            Worth::Confirmed
        } else {
            Worth::Unconfirmed
        };
        let owner = source.or(*destination).unwrap_or(Ipv4Addr::UNSPECIFIED.into());
        Some(Sample { place, worth, owner, weight: 1, used: *end })
    }

    /// Returns whether the period of the evicted count was still running.
    fn evict(&mut self, now: Time) -> bool {
        let draws = (0..MAX_DRAWS).filter_map(|_| self.draw(now));
        let Some(victim) = eviction::choose(draws) else { return false };
        self.entries.swap_remove_index(victim.place);
        victim.worth > Worth::Stale
    }
}

pub struct HostCounts<V> {
    shards: Box<[Mutex<Shard<V>>]>,
    hasher: DefaultHashBuilder,
}

pub struct Updated<R> {
    pub result: R,
    /// Whether another count was lost to make room.
    pub has_evicted: bool,
}

impl<V: Count> HostCounts<V> {
    pub fn new() -> Self {
        HostCounts {
            shards: (0..SHARDS).map(|_| Mutex::default()).collect(),
            hasher: Default::default(),
        }
    }

    /// Applies `change` to the value of `key`. A value starts as the default, and is reset after
    /// `period`.
    pub fn update<R>(
        &self,
        key: Key,
        now: Time,
        period: Duration,
        change: impl FnOnce(&mut V) -> R,
    ) -> Updated<R> {
        let shard = &self.shards[mix(self.hasher.hash_one(key)) as usize % SHARDS];
        let mut shard = shard.lock().unwrap_or_else(PoisonError::into_inner);
        let known = shard.entries.swap_remove(&key).filter(|(end, _)| now < *end);
        let (end, mut value) = known.unwrap_or_else(|| (now + period, V::default()));
        let result = change(&mut value);
        if value == V::default() {
            return Updated { result, has_evicted: false };
        }
        let has_evicted = shard.entries.len() >= PER_SHARD && shard.evict(now);
        shard.entries.insert(key, (end, value));
        Updated { result, has_evicted }
    }
}
