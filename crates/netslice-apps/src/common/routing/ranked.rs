//! Every route, with the number of its target, and ranked among those of its prefix.

use hashbrown::HashMap;
use netslice::wire::Prefix;
use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr};

/// Among the routes of one prefix the lowest wins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Origin {
    Local,
    Static,
    Kernel,
}

/// With the metric, and the position among equals.
pub type Key = (Prefix, Origin, u32, i16);

/// The rest of a key, and the number.
#[derive(Clone, Copy)]
struct Route(Origin, u32, i16, u32);

impl Route {
    fn of(self, prefix: Prefix) -> (Key, u32) {
        ((prefix, self.0, self.1, self.2), self.3)
    }
}

/// The best route of each prefix is hashed, since every level of a large tree is a read from memory.
pub struct Ranked {
    /// A map for each first byte, so that keys are short and growing never holds two large tables.
    ipv4: Box<[HashMap<u32, Route>]>,
    ipv6: HashMap<Prefix, Route>,
    spares: BTreeMap<Key, u32>,
}

impl Default for Ranked {
    fn default() -> Self {
        Ranked {
            ipv4: vec![HashMap::new(); 256].into(),
            ipv6: HashMap::new(),
            spares: BTreeMap::new(),
        }
    }
}

/// The map of an IPv4 prefix, and its key there.
fn split(prefix: Prefix) -> Option<(usize, u32)> {
    let IpAddr::V4(network) = prefix.network() else { return None };
    Some((network.octets()[0].into(), network.to_bits() << 8 | u32::from(prefix.bits())))
}

fn join(map: usize, key: u32) -> Option<Prefix> {
    Prefix::new(Ipv4Addr::from_bits((map as u32) << 24 | key >> 8).into(), key as u8)
}

impl Ranked {
    /// Makes room for a route, and returns whether there was memory for that.
    pub fn reserve(&mut self, prefix: Prefix) -> bool {
        match split(prefix) {
            Some((map, _)) => self.ipv4[map].try_reserve(1).is_ok(),
            None => self.ipv6.try_reserve(1).is_ok(),
        }
    }

    pub fn len(&self) -> usize {
        self.ipv4.iter().map(HashMap::len).sum::<usize>() + self.ipv6.len() + self.spares.len()
    }

    #[inline]
    pub fn best(&self, prefix: Prefix) -> Option<(Key, u32)> {
        let best = match split(prefix) {
            Some((map, key)) => self.ipv4[map].get(&key),
            None => self.ipv6.get(&prefix),
        };
        best.map(|route| route.of(prefix))
    }

    fn set_best(&mut self, (prefix, origin, metric, order): Key, number: u32) {
        let route = Route(origin, metric, order, number);
        match split(prefix) {
            Some((map, key)) => self.ipv4[map].insert(key, route),
            None => self.ipv6.insert(prefix, route),
        };
    }

    pub fn insert(&mut self, key: Key, number: u32) {
        match self.best(key.0) {
            Some((best, _)) if best < key => _ = self.spares.insert(key, number),
            best => {
                self.spares.extend(best.filter(|best| best.0 != key));
                self.set_best(key, number);
            }
        }
    }

    pub fn remove(&mut self, key: Key) -> Option<u32> {
        let Some((_, number)) = self.best(key.0).filter(|best| best.0 == key) else {
            return self.spares.remove(&key);
        };
        match (self.spares.range(key..).next().filter(|(next, _)| next.0 == key.0), split(key.0)) {
            (Some((&next, &its_number)), _) => {
                self.spares.remove(&next);
                self.set_best(next, its_number);
            }
            (None, Some((map, short))) => _ = self.ipv4[map].remove(&short),
            (None, None) => _ = self.ipv6.remove(&key.0),
        }
        Some(number)
    }

    /// The routes of a prefix from one origin and metric to another, best first.
    pub fn between(
        &self,
        prefix: Prefix,
        first: (Origin, u32),
        last: (Origin, u32),
    ) -> impl Iterator<Item = (Key, u32)> {
        let keys = (prefix, first.0, first.1, i16::MIN)..=(prefix, last.0, last.1, i16::MAX);
        let best = self.best(prefix).filter(|(key, _)| keys.contains(key));
        best.into_iter().chain(self.spares.range(keys).map(|(&key, &number)| (key, number)))
    }

    /// In no order.
    pub fn iter(&self) -> impl Iterator<Item = (Key, u32)> {
        let ipv4 = self.ipv4.iter().enumerate().flat_map(|(map, routes)| {
            routes.iter().filter_map(move |(&key, route)| Some(route.of(join(map, key)?)))
        });
        let ipv6 = self.ipv6.iter().map(|(&prefix, route)| route.of(prefix));
        ipv4.chain(ipv6).chain(self.spares.iter().map(|(&key, &number)| (key, number)))
    }

    pub fn numbers(&mut self) -> impl Iterator<Item = (Origin, &mut u32)> {
        let best = self.ipv4.iter_mut().flat_map(HashMap::values_mut).chain(self.ipv6.values_mut());
        let spares = self.spares.iter_mut().map(|(key, number)| (key.1, number));
        best.map(|route| (route.0, &mut route.3)).chain(spares)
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
        fn it_holds_what_one_ordered_map_would(
            steps in prop::collection::vec((0..6_usize, 0..3_usize, 0..2_u32, -1..1_i16, any::<bool>()), 0..200),
        ) {
            let (mut ranked, mut model) = (Ranked::default(), BTreeMap::new());
            for (number, (prefix, origin, metric, order, adds)) in (0..).zip(steps) {
                let prefix: Prefix = PREFIXES[prefix].parse().unwrap();
                let origin = [Origin::Local, Origin::Static, Origin::Kernel][origin];
                let key = (prefix, origin, metric, order);
                if adds {
                    ranked.insert(key, number);
                    model.insert(key, number);
                } else {
                    prop_assert_eq!(ranked.remove(key), model.remove(&key));
                }
                for first in [(Origin::Local, 0), (origin, metric)] {
                    let wanted = |key: &Key| {
                        key.0 == prefix && (first..=(origin, 1)).contains(&(key.1, key.2))
                    };
                    let expected = model.clone().into_iter().filter(|(key, _)| wanted(key));
                    prop_assert!(ranked.between(prefix, first, (origin, 1)).eq(expected));
                }
            }
            ranked.numbers().for_each(|(origin, number)| *number += origin as u32);
            model.iter_mut().for_each(|(key, number)| *number += key.1 as u32);
            prop_assert_eq!(ranked.len(), model.len());
            prop_assert_eq!(ranked.iter().collect::<BTreeMap<_, _>>(), model);
        }
    }
}
