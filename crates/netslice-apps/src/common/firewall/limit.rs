//! The `limit` statement: a token bucket that all slices share.

use netslice::Time;
use netslice::kernel::nftables::Limit;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// A token bucket in one word, as the generic cell rate algorithm (ITU-T I.371) has it.
pub struct TokenBucket {
    pub limit: Limit,
    /// How long the bucket takes to fill, in nanoseconds.
    depth: u64,
    /// When it will be full again.
    full_at: AtomicU64,
}

fn time_for(limit: &Limit, tokens: u64) -> u64 {
    let nanoseconds = u128::from(limit.nanoseconds) * u128::from(tokens) / u128::from(limit.rate);
    nanoseconds.try_into().unwrap_or(u64::MAX)
}

impl TokenBucket {
    /// A full bucket.
    pub fn new(limit: Limit) -> Self {
        TokenBucket { limit, depth: time_for(&limit, limit.capacity), full_at: AtomicU64::new(0) }
    }

    /// Takes the tokens for a packet of `len` bytes if they are there, and says whether the rule goes on.
    pub fn matches(&self, len: u64, now: Time) -> bool {
        let now = now.as_nanos();
        let cost = time_for(&self.limit, if self.limit.counts_bytes { len } else { 1 });
        let take = |full_at: u64| {
            let later = full_at.max(now).saturating_add(cost);
            (later - now <= self.depth).then_some(later)
        };
        self.full_at.fetch_update(Relaxed, Relaxed, take).is_ok() != self.limit.matches_excess
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_burst_passes_and_then_the_rate() {
        let limit = Limit {
            rate: 10,
            nanoseconds: 1_000_000_000,
            capacity: 5,
            counts_bytes: false,
            matches_excess: false,
        };
        let passed = |limit: Limit| {
            let bucket = TokenBucket::new(limit);
            let millisecond = |count: u64| Time::from_nanos((1000 + count) * 1_000_000);
            (0..2000).filter(|&count| bucket.matches(2, millisecond(count))).count()
        };
        assert_eq!(passed(limit), 5 + 19);
        assert_eq!(passed(Limit { matches_excess: true, ..limit }), 2000 - 24);
        assert_eq!(passed(Limit { counts_bytes: true, capacity: 10, ..limit }), 5 + 9);
    }
}
