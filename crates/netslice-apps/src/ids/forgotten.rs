//! The TCP connections whose state is gone although they may go on, in a Bloom filter.
//!
//! Inline, such a connection must not be picked up again, since a signature may have begun in the
//! bytes that were forgotten. A false positive only makes a connection need its handshake.

use hashbrown::DefaultHashBuilder;
use netslice::Time;
use netslice::wire::FlowKey;
use std::hash::BuildHasher;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

/// 2 MiB, in which a million connections give one false positive in 300.
const WORDS: usize = 1 << 18;
const BITS_PER_KEY: u32 = 4;
/// A connection is remembered for one to two times this.
const PERIOD: Duration = Duration::from_secs(24 * 3600);

pub struct Forgotten {
    /// Those of the current period and of the one before take turns.
    words: Box<[[AtomicU64; 2]]>,
    period: AtomicU64,
    hasher: DefaultHashBuilder,
}

impl Forgotten {
    pub fn new() -> Self {
        Forgotten {
            words: (0..WORDS).map(|_| Default::default()).collect(),
            period: 0.into(),
            hasher: DefaultHashBuilder::default(),
        }
    }

    /// A key's bits are all in one word, so that a look costs one cache miss.
    fn place(&self, key: &FlowKey) -> (&[AtomicU64; 2], u64) {
        let hash = crate::mix::mix(self.hasher.hash_one(key));
        let bits = (0..BITS_PER_KEY).fold(0, |bits, index| bits | 1 << (hash >> (6 * index) & 63));
        (&self.words[(hash >> 32) as usize % WORDS], bits)
    }

    pub fn insert(&self, key: &FlowKey) {
        let (words, bits) = self.place(key);
        words[self.period.load(Relaxed) as usize % 2].fetch_or(bits, Relaxed);
    }

    pub fn contains(&self, key: &FlowKey) -> bool {
        let (words, bits) = self.place(key);
        words.iter().any(|word| word.load(Relaxed) & bits == bits)
    }

    /// Clears the older half when a new period begins.
    pub fn age(&self, now: Time) {
        let period = now.as_nanos() / PERIOD.as_nanos() as u64;
        if self.period.load(Relaxed) < period && self.period.fetch_max(period, Relaxed) < period {
            self.words.iter().for_each(|words| words[period as usize % 2].store(0, Relaxed));
        }
    }
}
