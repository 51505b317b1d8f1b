//! Dividing the table of connections among the tunnels.
//!
//! Half of it is set aside, in equal parts for each tunnel. The other half goes to whichever asks first.

use std::collections::HashMap;

pub struct Shares {
    pub capacity: usize,
    /// The connections of each tunnel that has any, by its mark.
    held: HashMap<u32, usize>,
}

impl Shares {
    pub fn new(capacity: usize) -> Self {
        Shares { capacity, held: HashMap::new() }
    }

    /// Whether `tunnel`, which is one of `tunnels` that split, may have another connection.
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

    pub fn give_back(&mut self, tunnel: u32) {
        if let Some(held @ 2..) = self.held.remove(&tunnel) {
            self.held.insert(tunnel, held - 1);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fill(shares: &mut Shares, tunnel: u32, tunnels: usize) -> usize {
        let mut count = 0;
        while shares.has_room(tunnel, tunnels) {
            shares.take(tunnel);
            count += 1;
        }
        count
    }

    #[test]
    fn a_lone_tunnel_has_it_all_and_each_of_several_keeps_its_part() {
        assert_eq!(fill(&mut Shares::new(80), 1, 1), 80);
        let mut shares = Shares::new(80);
        assert_eq!([1, 2, 3, 4].map(|tunnel| fill(&mut shares, tunnel, 4)), [50, 10, 10, 10]);
        (0..45).for_each(|_| shares.give_back(1));
        assert_eq!([2, 1].map(|tunnel| fill(&mut shares, tunnel, 4)), [40, 5]);
    }
}
