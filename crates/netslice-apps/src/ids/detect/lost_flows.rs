//! Bloom filters of the TCP connections whose state was evicted or timed out while they were open.
//!
//! Inline, such a connection must not be picked up midstream, since a signature may have begun in
//! the lost bytes. A false positive only means that a connection passes just if its handshake is
//! seen.

use hashbrown::DefaultHashBuilder;
use netslice::Time;
use netslice::wire::FlowKey;
use std::hash::BuildHasher;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

/// The size of one generation: 2 MiB, in which a million connections give one false positive in
/// 300.
const WORDS: usize = 1 << 18;
const BITS_PER_KEY: u32 = 4;
/// A connection is remembered for one to two periods.
const PERIOD: Duration = Duration::from_secs(24 * 3600);
/// A generation of unanswered flows ends early at this count, which keeps false positives below one
/// in 1,000.
const MAX_UNANSWERED: u64 = 250_000;

pub struct LostFlows {
    answered: BloomFilter,
    /// Unanswered flows can be forged in any number, so they must not fill the filter of real
    /// connections.
    unanswered: BloomFilter,
    unanswered_count: AtomicU64,
    period: AtomicU64,
}

impl LostFlows {
    pub fn new() -> Self {
        LostFlows {
            answered: BloomFilter::new(),
            unanswered: BloomFilter::new(),
            unanswered_count: 0.into(),
            period: 0.into(),
        }
    }

    pub fn insert(&self, key: &FlowKey, is_answered: bool) {
        if is_answered {
            return self.answered.insert(key);
        }
        self.unanswered.insert(key);
        if (self.unanswered_count.fetch_add(1, Relaxed) + 1).is_multiple_of(MAX_UNANSWERED) {
            self.unanswered.begin_generation();
        }
    }

    pub fn contains(&self, key: &FlowKey) -> bool {
        self.answered.contains(key) || self.unanswered.contains(key)
    }

    /// Clears the older generations when a new period begins.
    pub fn age(&self, now: Time) {
        let period = now.as_nanos() / PERIOD.as_nanos() as u64;
        if self.period.load(Relaxed) < period && self.period.fetch_max(period, Relaxed) < period {
            self.answered.begin_generation();
            self.unanswered.begin_generation();
            self.unanswered_count.store(0, Relaxed);
        }
    }
}

/// A blocked Bloom filter that forgets by generations.
struct BloomFilter {
    /// Each pair holds the current generation and the previous one, which swap roles.
    words: Box<[[AtomicU64; 2]]>,
    generation: AtomicUsize,
    hasher: DefaultHashBuilder,
}

impl BloomFilter {
    fn new() -> Self {
        BloomFilter {
            words: (0..WORDS).map(|_| Default::default()).collect(),
            generation: 0.into(),
            hasher: DefaultHashBuilder::default(),
        }
    }

    /// The word and the bits of a key. All bits are in one word, so that a lookup costs one cache
    /// miss.
    fn place(&self, key: &FlowKey) -> (&[AtomicU64; 2], u64) {
        let hash = crate::common::mix::mix(self.hasher.hash_one(key));
        let bits = (0..BITS_PER_KEY).fold(0, |bits, index| bits | 1 << (hash >> (6 * index) & 63));
        (&self.words[(hash >> 32) as usize % WORDS], bits)
    }

    fn insert(&self, key: &FlowKey) {
        let (words, bits) = self.place(key);
        words[self.generation.load(Relaxed) % 2].fetch_or(bits, Relaxed);
    }

    fn contains(&self, key: &FlowKey) -> bool {
        let (words, bits) = self.place(key);
        words.iter().any(|word| word.load(Relaxed) & bits == bits)
    }

    /// Clears the older generation and then switches to it. In the other order, keys that other
    /// replicas insert would be lost.
    fn begin_generation(&self) {
        let next = self.generation.load(Relaxed) + 1;
        for words in &self.words {
            words[next % 2].store(0, Relaxed);
        }
        self.generation.store(next, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::net::Ipv4Addr;

    fn key(number: u32) -> FlowKey {
        let client = (Ipv4Addr::from(0xc612_0000 + number % 65_536), (number / 65_536) as u16);
        FlowKey::new(6, client.into(), ([198, 19, 0, 1], 80).into())
    }

    #[test]
    fn a_flood_of_unanswered_flows_neither_saturates_the_filter_nor_displaces_a_connection() {
        // Both generations are as full as they get.
        const FLOOD: u32 = 10_000_000;
        let lost_flows = LostFlows::new();
        lost_flows.insert(&key(0), true);
        (1..FLOOD).for_each(|number| lost_flows.insert(&key(number), false));
        assert!(lost_flows.contains(&key(0)));
        assert!((FLOOD - 250_000..FLOOD).all(|number| lost_flows.contains(&key(number))));
        let mistaken = (FLOOD..FLOOD + 100_000).filter(|&it| lost_flows.contains(&key(it))).count();
        assert!(mistaken < 100, "{mistaken}");
    }
}
