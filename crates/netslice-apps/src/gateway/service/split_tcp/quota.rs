//! Divides the proxy's connection table among the tunnels.
//!
//! Half of the table is reserved, in equal parts for each tunnel. The other half is first come,
//! first served.

use std::collections::HashMap;

/// How many connections each tunnel has, out of `capacity`.
pub struct Quota {
    pub capacity: usize,
    /// The number of connections of each tunnel that has any, by the tunnel's mark.
    held: HashMap<u32, usize>,
}

impl Quota {
    pub fn new(capacity: usize) -> Self {
        Quota { capacity, held: HashMap::new() }
    }

    /// Whether `tunnel` may have another connection. `tunnels` is how many tunnels split TCP.
    pub fn has_room(&self, tunnel: u32, tunnels: usize) -> bool {
        let reserved = self.capacity / 2 / tunnels.max(1);
        let total: usize = self.held.values().sum();
        let borrowed: usize = self.held.values().map(|held| held.saturating_sub(reserved)).sum();
        let is_within_reserve = self.held.get(&tunnel).copied().unwrap_or(0) < reserved;
        total < self.capacity
            && (is_within_reserve || borrowed < self.capacity - reserved * tunnels)
    }

    pub fn take(&mut self, tunnel: u32) {
        *self.held.entry(tunnel).or_default() += 1;
    }

    pub fn release(&mut self, tunnel: u32) {
        if let Some(held @ 2..) = self.held.remove(&tunnel) {
            self.held.insert(tunnel, held - 1);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fill(quota: &mut Quota, tunnel: u32, tunnels: usize) -> usize {
        let mut count = 0;
        while quota.has_room(tunnel, tunnels) {
            quota.take(tunnel);
            count += 1;
        }
        count
    }

    #[test]
    fn a_lone_tunnel_has_it_all_and_each_of_several_keeps_its_part() {
        assert_eq!(fill(&mut Quota::new(80), 1, 1), 80);
        let mut quota = Quota::new(80);
        assert_eq!([1, 2, 3, 4].map(|tunnel| fill(&mut quota, tunnel, 4)), [50, 10, 10, 10]);
        for _ in 0..45 {
            quota.release(1);
        }
        assert_eq!([2, 1].map(|tunnel| fill(&mut quota, tunnel, 4)), [40, 5]);
    }
}
