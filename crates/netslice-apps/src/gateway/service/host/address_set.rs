//! Sets of IP addresses, described by nested prefixes that are included or excluded.

use netslice::wire::Prefix;
use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::ops::RangeInclusive;

/// Whether `outer` has every address of `inner`.
pub fn is_within(inner: Prefix, outer: Prefix) -> bool {
    inner.bits() >= outer.bits() && outer.contains(inner.network())
}

/// The prefix of length zero of each family.
pub fn families() -> impl Iterator<Item = Prefix> {
    let all: [IpAddr; 2] = [Ipv4Addr::UNSPECIFIED.into(), Ipv6Addr::UNSPECIFIED.into()];
    all.into_iter().filter_map(|any| Prefix::new(any, 0))
}

fn last_address(net: Prefix) -> IpAddr {
    let bits = net.bits().into();
    match net.network() {
        IpAddr::V4(first) => (first | Ipv4Addr::from(u32::MAX.unbounded_shr(bits))).into(),
        IpAddr::V6(first) => (first | Ipv6Addr::from(u128::MAX.unbounded_shr(bits))).into(),
    }
}

/// Whether `address` comes directly after `before`.
fn is_successor(before: IpAddr, address: IpAddr) -> bool {
    match (before, address) {
        (IpAddr::V4(a), IpAddr::V4(b)) => a.to_bits().checked_add(1) == Some(b.to_bits()),
        (IpAddr::V6(a), IpAddr::V6(b)) => a.to_bits().checked_add(1) == Some(b.to_bits()),
        _ => false,
    }
}

/// The two prefixes that are one bit longer than `net`, or `None` for a single address.
pub fn halves(net: Prefix) -> Option<[Prefix; 2]> {
    let bits = net.bits() + 1;
    Some([Prefix::new(net.network(), bits)?, Prefix::new(last_address(net), bits)?])
}

/// A set of addresses. As in a routing table, the longest matching prefix decides whether an
/// address is in the set. If a prefix is given twice, the later one counts.
#[derive(Default)]
pub struct AddressSet {
    /// Whether each prefix is included. A prefix sorts directly before the prefixes within it.
    marks: BTreeMap<Prefix, bool>,
    /// The prefix lengths that occur in `marks`.
    lengths: BTreeSet<u8>,
}

impl AddressSet {
    pub fn of(nets: impl IntoIterator<Item = Prefix>) -> Self {
        let mut set = AddressSet::default();
        set.include(nets);
        set
    }

    pub fn include(&mut self, nets: impl IntoIterator<Item = Prefix>) {
        for net in nets {
            self.mark(net, true);
        }
    }

    pub fn exclude(&mut self, nets: impl IntoIterator<Item = Prefix>) {
        for net in nets {
            self.mark(net, false);
        }
    }

    fn mark(&mut self, net: Prefix, is_included: bool) {
        self.marks.insert(net, is_included);
        self.lengths.insert(net.bits());
    }

    /// The longest prefix that contains all of `net`, if that prefix is an included one.
    pub fn covering(&self, net: Prefix) -> Option<Prefix> {
        let lengths = self.lengths.range(..=net.bits()).rev();
        let mut enclosing = lengths.filter_map(|&bits| Prefix::new(net.network(), bits));
        let (&longest, &is_included) =
            enclosing.find_map(|outer| self.marks.get_key_value(&outer))?;
        is_included.then_some(longest)
    }

    /// The fewest prefixes that make up the set, in order.
    pub fn prefixes(&self) -> Vec<Prefix> {
        let mut found = Vec::new();
        for family in families() {
            let marks = self.marks.iter().filter(|(net, _)| is_within(**net, family));
            let marks: Vec<_> = marks.map(|(&net, &is_included)| (net, is_included)).collect();
            flatten(family, false, &marks, &mut found);
        }
        found
    }

    /// The fewest ranges that make up the set, in order.
    pub fn ranges(&self) -> Vec<RangeInclusive<IpAddr>> {
        let mut ranges: Vec<RangeInclusive<IpAddr>> = Vec::new();
        for net in self.prefixes() {
            let adjoining = ranges.pop_if(|last| is_successor(*last.end(), net.network()));
            let first = adjoining.map_or(net.network(), |range| *range.start());
            ranges.push(first..=last_address(net));
        }
        ranges
    }
}

/// Appends the parts of `net` that are in the set to `found`. `marks` are the marks within `net`,
/// and `inherited` says whether the enclosing prefix is included.
fn flatten(net: Prefix, inherited: bool, marks: &[(Prefix, bool)], found: &mut Vec<Prefix>) {
    let (is_included, inner) = match marks {
        [(first, is_included), inner @ ..] if *first == net => (*is_included, inner),
        _ => (inherited, marks),
    };
    if !inner.is_empty()
        && let Some([lower, upper]) = halves(net)
    {
        let middle = inner.partition_point(|(mark, _)| is_within(*mark, lower));
        flatten(lower, is_included, &inner[..middle], found);
        flatten(upper, is_included, &inner[middle..], found);
        if found.ends_with(&[lower, upper]) {
            found.truncate(found.len() - 2);
            found.push(net);
        }
    } else if is_included {
        found.push(net);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_form_agrees_with_a_search_for_the_longest_prefix() {
        let mut state = 1u64;
        let mut below = |limit: u64| {
            state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            ((state >> 33) % limit) as u8
        };
        let address = |host: u8| IpAddr::from([198, 18, 0, host]);
        for _ in 0..300 {
            let mut mark = |_| {
                let bits = [0, 24, 25, 26, 27, 28, 31, 32][usize::from(below(8))];
                (Prefix::new(address(below(256)), bits).unwrap(), below(2) == 0)
            };
            let marks: Vec<_> = (0..8).map(&mut mark).collect();
            let mut set = AddressSet::default();
            marks.iter().for_each(|&(net, is_included)| set.mark(net, is_included));
            let prefixes = set.prefixes();
            let ranges = set.ranges();
            for address in (0..=255).map(address) {
                let fitting = marks.iter().filter(|(net, _)| net.contains(address));
                let is_in = fitting.max_by_key(|(net, _)| net.bits()).is_some_and(|mark| mark.1);
                assert_eq!(set.covering(address.into()).is_some(), is_in);
                assert_eq!(
                    prefixes.iter().filter(|it| it.contains(address)).count(),
                    usize::from(is_in)
                );
                assert_eq!(
                    ranges.iter().filter(|it| it.contains(&address)).count(),
                    usize::from(is_in)
                );
            }
        }
    }
}
