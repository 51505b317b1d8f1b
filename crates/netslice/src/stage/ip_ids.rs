//! The identification of the IP packets that one thread originates.

use std::hash::{BuildHasher, RandomState};

/// Each thread starts from a random place, so that others can neither guess its IDs nor often meet them.
pub struct IpIds {
    hasher: RandomState,
    count: u64,
}

impl IpIds {
    pub fn new() -> Self {
        let hasher = RandomState::new();
        IpIds { count: hasher.hash_one(0) >> 1, hasher }
    }

    /// The first of `count` consecutive IDs for IPv4.
    #[inline]
    pub fn take(&mut self, count: usize) -> u16 {
        let first = self.count as u16;
        self.count += count as u64;
        first
    }

    /// An ID for an IPv6 Fragment header (RFC 7739 §5.2).
    pub fn take_random(&mut self) -> u32 {
        self.count += 1;
        self.hasher.hash_one(self.count) as u32
    }
}
