//! The routing information base: every route, also those that a better one hides.

use hashbrown::HashMap;
use netslice::wire::Prefix;
use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr};

/// Where a route came from, in order of preference, like an administrative distance.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Origin {
    /// The kernel's routes to the host's own addresses.
    Local,
    /// A route file, or the program.
    Static,
    /// The kernel's routes for some sources, or for one TOS. They hide the others of their prefix, so
    /// that the kernel gets all of its packets and chooses.
    Selective,
    Kernel,
}

/// Among the routes of one prefix, the lowest rank wins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rank {
    pub origin: Origin,
    pub metric: u32,
}

impl Rank {
    pub const BEST: Rank = Rank { origin: Origin::Local, metric: 0 };
    pub const WORST: Rank = Rank { origin: Origin::Kernel, metric: u32::MAX };
}

/// Identifies a route. Keys sort by prefix, and then from the best route to the worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct RouteKey {
    pub prefix: Prefix,
    pub rank: Rank,
    /// The route's position among those of the same rank.
    pub order: i16,
}

/// The best route of a prefix. Its fields are not nested, so that it takes 12 bytes.
#[derive(Clone, Copy)]
struct BestRoute {
    origin: Origin,
    metric: u32,
    order: i16,
    number: u32,
}

impl BestRoute {
    fn entry(self, prefix: Prefix) -> (RouteKey, u32) {
        let rank = Rank { origin: self.origin, metric: self.metric };
        (RouteKey { prefix, rank, order: self.order }, self.number)
    }
}

/// An ordered map from each route to the number of its target.
///
/// The best route of each prefix is kept in a hash table, since each level of a large tree would
/// cost a cache miss.
pub struct Rib {
    /// A map for each first byte, so that keys are short and growing never holds two large tables.
    ipv4: Box<[HashMap<u32, BestRoute>]>,
    ipv6: HashMap<Prefix, BestRoute>,
    /// The routes that are not the best of their prefix.
    backups: BTreeMap<RouteKey, u32>,
}

impl Default for Rib {
    fn default() -> Self {
        Rib {
            ipv4: vec![HashMap::new(); 256].into(),
            ipv6: HashMap::new(),
            backups: BTreeMap::new(),
        }
    }
}

/// Which map holds an IPv4 prefix, and the prefix's key there. `None` for IPv6.
fn split(prefix: Prefix) -> Option<(usize, u32)> {
    let IpAddr::V4(network) = prefix.network() else { return None };
    Some((network.octets()[0].into(), network.to_bits() << 8 | u32::from(prefix.bits())))
}

/// The inverse of [`split`].
fn join(map: usize, key: u32) -> Option<Prefix> {
    Prefix::new(Ipv4Addr::from_bits((map as u32) << 24 | key >> 8).into(), key as u8)
}

impl Rib {
    /// Makes room for a route, and returns whether there was memory for that.
    pub fn reserve(&mut self, prefix: Prefix) -> bool {
        match split(prefix) {
            Some((map, _)) => self.ipv4[map].try_reserve(1).is_ok(),
            None => self.ipv6.try_reserve(1).is_ok(),
        }
    }

    pub fn len(&self) -> usize {
        self.ipv4.iter().map(HashMap::len).sum::<usize>() + self.ipv6.len() + self.backups.len()
    }

    #[inline]
    pub fn best(&self, prefix: Prefix) -> Option<(RouteKey, u32)> {
        let best = match split(prefix) {
            Some((map, key)) => self.ipv4[map].get(&key),
            None => self.ipv6.get(&prefix),
        };
        best.map(|route| route.entry(prefix))
    }

    fn set_best(&mut self, RouteKey { prefix, rank, order }: RouteKey, number: u32) {
        let route = BestRoute { origin: rank.origin, metric: rank.metric, order, number };
        match split(prefix) {
            Some((map, key)) => self.ipv4[map].insert(key, route),
            None => self.ipv6.insert(prefix, route),
        };
    }

    fn clear_best(&mut self, prefix: Prefix) {
        match split(prefix) {
            Some((map, key)) => self.ipv4[map].remove(&key),
            None => self.ipv6.remove(&prefix),
        };
    }

    pub fn insert(&mut self, key: RouteKey, number: u32) {
        match self.best(key.prefix) {
            Some((best, _)) if best < key => {
                self.backups.insert(key, number);
            }
            Some((displaced, its_number)) if displaced != key => {
                self.backups.insert(displaced, its_number);
                self.set_best(key, number);
            }
            _ => self.set_best(key, number),
        }
    }

    pub fn remove(&mut self, key: RouteKey) -> Option<u32> {
        let number = match self.best(key.prefix) {
            Some((best, number)) if best == key => number,
            _ => return self.backups.remove(&key),
        };
        match self.backups.range(key..).next() {
            Some((&next, &its_number)) if next.prefix == key.prefix => {
                self.backups.remove(&next);
                self.set_best(next, its_number);
            }
            _ => self.clear_best(key.prefix),
        }
        Some(number)
    }

    /// The routes of a prefix whose rank is from `first` to `last`, best first.
    pub fn between(
        &self,
        prefix: Prefix,
        first: Rank,
        last: Rank,
    ) -> impl Iterator<Item = (RouteKey, u32)> {
        let start = RouteKey { prefix, rank: first, order: i16::MIN };
        let end = RouteKey { prefix, rank: last, order: i16::MAX };
        let best = self.best(prefix).filter(|(key, _)| (start..=end).contains(key));
        best.into_iter().chain(self.backups.range(start..=end).map(|(&key, &number)| (key, number)))
    }

    /// All routes, in no order.
    pub fn iter(&self) -> impl Iterator<Item = (RouteKey, u32)> {
        let ipv4 = self.ipv4.iter().enumerate().flat_map(|(map, routes)| {
            routes.iter().filter_map(move |(&key, route)| Some(route.entry(join(map, key)?)))
        });
        let ipv6 = self.ipv6.iter().map(|(&prefix, route)| route.entry(prefix));
        ipv4.chain(ipv6).chain(self.backups.iter().map(|(&key, &number)| (key, number)))
    }

    /// The origin and the target number of every route, in no order.
    pub fn numbers_mut(&mut self) -> impl Iterator<Item = (Origin, &mut u32)> {
        let best = self.ipv4.iter_mut().flat_map(HashMap::values_mut).chain(self.ipv6.values_mut());
        let backups = self.backups.iter_mut().map(|(key, number)| (key.rank.origin, number));
        best.map(|route| (route.origin, &mut route.number)).chain(backups)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    const PREFIXES: [&str; 6] =
        ["0.0.0.0/0", "198.18.0.0/15", "198.18.0.0/16", "255.0.0.1/32", "::/0", "2001:db8::/32"];

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

        #[test]
        fn the_rib_holds_what_one_ordered_map_would(
            steps in prop::collection::vec((0..6_usize, 0..3_usize, 0..2_u32, -1..1_i16, any::<bool>()), 0..200),
        ) {
            let mut rib = Rib::default();
            let mut model = BTreeMap::new();
            for (number, (prefix, origin, metric, order, adds)) in (0..).zip(steps) {
                let prefix: Prefix = PREFIXES[prefix].parse().unwrap();
                let origin = [Origin::Local, Origin::Static, Origin::Kernel][origin];
                let key = RouteKey { prefix, rank: Rank { origin, metric }, order };
                if adds {
                    rib.insert(key, number);
                    model.insert(key, number);
                } else {
                    prop_assert_eq!(rib.remove(key), model.remove(&key));
                }
                let last = Rank { origin, metric: 1 };
                for first in [Rank::BEST, key.rank] {
                    let expected = model.clone().into_iter().filter(|(key, _)| {
                        key.prefix == prefix && (first..=last).contains(&key.rank)
                    });
                    prop_assert!(rib.between(prefix, first, last).eq(expected));
                }
            }
            for (origin, number) in rib.numbers_mut() {
                *number += origin as u32;
            }
            for (key, number) in &mut model {
                *number += key.rank.origin as u32;
            }
            prop_assert_eq!(rib.len(), model.len());
            prop_assert_eq!(rib.iter().collect::<BTreeMap<_, _>>(), model);
        }
    }
}
