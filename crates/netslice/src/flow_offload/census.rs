//! Telling without a lock that no offloaded flow has some endpoint or MAC address.
//!
//! Packets cause such questions, as when a session is evicted or a station moves. This is a counting
//! Bloom filter with one hash, so only a "no" is sure.

use super::Action;
use super::sweep::Record;
use hashbrown::DefaultHashBuilder;
use std::hash::{BuildHasher, Hash};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;

const COUNTERS: usize = 1 << 19;

pub struct Census {
    counters: Box<[AtomicU32]>,
    hasher: DefaultHashBuilder,
}

impl Census {
    pub fn new() -> Self {
        let counters = (0..COUNTERS).map(|_| AtomicU32::new(0)).collect();
        Census { counters, hasher: DefaultHashBuilder::default() }
    }

    fn counter(&self, key: impl Hash) -> &AtomicU32 {
        &self.counters[self.hasher.hash_one(key) as usize % COUNTERS]
    }

    fn counters_of(&self, Record { flow, action, .. }: &Record) -> [&AtomicU32; 4] {
        let sent = if let Action::Forward(forward) = action { forward.apply(flow) } else { *flow };
        [
            self.counter(flow.key().source()),
            self.counter(sent.key().destination()),
            self.counter(flow.source_mac()),
            self.counter(flow.destination_mac()),
        ]
    }

    pub fn add(&self, record: &Record) {
        self.counters_of(record).into_iter().for_each(|count| _ = count.fetch_add(1, SeqCst));
    }

    pub fn remove(&self, record: &Record) {
        self.counters_of(record).into_iter().for_each(|count| _ = count.fetch_sub(1, SeqCst));
    }

    pub fn may_have(&self, key: impl Hash) -> bool {
        // The caller's change must be visible to a thread whose flow this does not see.
        std::sync::atomic::fence(SeqCst);
        self.counter(key).load(SeqCst) > 0
    }
}
