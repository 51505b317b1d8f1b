//! The packets and bytes that each rule has matched.
//!
//! Each replica has counters of its own, so that counting takes no atomic addition. A rule keeps its
//! number, and so its counts, while other rules change.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

/// Counters are allocated for this many rules at a time, when one of them first matches.
const CHUNK: usize = 1024;
/// Enough for the largest rule set, its chains, and those of the two before it.
const CHUNKS: usize = 2048;

/// Packets and bytes.
type Counter = [AtomicU64; 2];

/// The counters that one replica writes.
pub struct ReplicaCounters(Box<[OnceLock<Box<[Counter]>>]>);

impl ReplicaCounters {
    #[inline(always)]
    pub fn count(&self, rule: u32, bytes: u64) {
        self.add(rule, 1, bytes);
    }

    #[inline(always)]
    pub fn add(&self, rule: u32, packets: u64, bytes: u64) {
        let Some(chunk) = self.0.get(rule as usize / CHUNK) else { return };
        let chunk = chunk.get_or_init(|| (0..CHUNK).map(|_| Counter::default()).collect());
        for (counter, more) in chunk[rule as usize % CHUNK].iter().zip([packets, bytes]) {
            counter.store(counter.load(Relaxed) + more, Relaxed);
        }
    }
}

/// The counters of all replicas that there have been.
#[derive(Clone, Default)]
pub struct Counters(Arc<Mutex<Vec<Arc<ReplicaCounters>>>>);

impl Counters {
    /// Counters for a new replica, which are those of one that has ended if there is any.
    pub fn for_replica(&self) -> Arc<ReplicaCounters> {
        let mut all = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(unused) = all.iter().find(|counters| Arc::strong_count(counters) == 1) {
            return Arc::clone(unused);
        }
        let new = Arc::new(ReplicaCounters((0..CHUNKS).map(|_| OnceLock::new()).collect()));
        all.push(Arc::clone(&new));
        new
    }

    /// The packets and the bytes that have been counted under a rule's number.
    pub fn total(&self, rule: u32) -> [u64; 2] {
        let all = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let chunks = all.iter().filter_map(|counters| counters.0.get(rule as usize / CHUNK)?.get());
        let counters = chunks.map(|chunk| &chunk[rule as usize % CHUNK]);
        counters.fold([0; 2], |[packets, bytes], counter| {
            [packets + counter[0].load(Relaxed), bytes + counter[1].load(Relaxed)]
        })
    }
}
