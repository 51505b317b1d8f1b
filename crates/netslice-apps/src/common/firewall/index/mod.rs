//! Packet classification: which of many rules could match a packet.
//!
//! Each rule is filed under the one field in which it is narrowest, so that wildcards are not copied.
//! A lookup finds the packet's interval in each such field, and with it a short list of rules. A long
//! list is divided again in the same way. Each listed rule is then checked against its [`Hull`].

mod build;

use super::intervals::IntervalMap;
use std::hint::select_unpredictable;

/// How many fields a [`Hull`] has.
const LANES: usize = 4;
const LANE_BITS: u32 = 31;
const LANE_MAX: u64 = (1 << LANE_BITS) - 1;
/// The most fields that one node cuts.
const MAX_CUTS: usize = 8;
/// Marks a reference as one to [`Index::nodes`], and not to [`Index::blocks`].
const IS_NODE: u32 = 1 << 31;
/// The rules of a list are checked this many at a time, with no branch that depends on the packet.
const BLOCK_RULES: usize = 4;
/// Marks the first rule of a block that is not the last of its list.
const HAS_MORE: u32 = 1 << 31;
/// Stands for no rule. It is above every rule's number.
const END: u32 = u32::MAX;

/// A rule matches only if a field is within this range, or within another bound on the same field.
#[derive(Clone, Copy, Debug)]
pub struct Bound {
    /// The field's position in what is looked up.
    pub field: usize,
    pub first: u64,
    pub last: u64,
}

/// Shortens a field to [`LANE_BITS`], and keeps the order of its values.
#[derive(Clone, Copy, Default)]
struct Lane {
    field: usize,
    base: u64,
    shift: u32,
}

impl Lane {
    #[inline(always)]
    fn shorten(self, value: u64) -> u64 {
        (value.saturating_sub(self.base) >> self.shift).min(LANE_MAX)
    }
}

/// A value for each lane, two in a word. Each has a spare bit above it.
#[derive(Clone, Copy)]
struct Key([u64; 2]);

impl Key {
    const SPARE_BITS: u64 = 1 << LANE_BITS | 1 << (32 + LANE_BITS);

    #[inline(always)]
    fn of(lanes: [u64; LANES]) -> Self {
        Key([lanes[0] | lanes[1] << 32, lanes[2] | lanes[3] << 32])
    }

    /// The spare bits of those lanes that are at most `other`'s, in both words. Subtracting borrows the others.
    #[inline(always)]
    fn at_most(self, other: Key) -> u64 {
        let word = |at: usize| other.0[at].wrapping_add(Self::SPARE_BITS).wrapping_sub(self.0[at]);
        word(0) & word(1) & Self::SPARE_BITS
    }
}

/// For each lane, one range that holds all of a rule's bounds.
#[repr(align(32))]
struct Hull {
    first: Key,
    last: Key,
}

impl Hull {
    #[inline(always)]
    fn contains(&self, key: Key) -> bool {
        self.first.at_most(key) & key.at_most(self.last) == Key::SPARE_BITS
    }
}

/// Some rules, divided by the fields in which they are narrow.
#[derive(Default)]
struct Node {
    /// Each field, with a reference for each of its intervals.
    cuts: Vec<(usize, IntervalMap<u64>)>,
    /// The rules that are narrow in no field, in order.
    wide: Vec<u32>,
}

pub struct Index {
    root: Node,
    nodes: Vec<Node>,
    /// Lists of rules, each in order. Checking a rule in vain does no harm, so a list's last rule is
    /// repeated to fill its block, and the first block stands for the empty list.
    blocks: Vec<[u32; BLOCK_RULES]>,
    lanes: [Lane; LANES],
    /// By the rule's number.
    hulls: Vec<Hull>,
}

/// One lookup.
struct Search<'a> {
    index: &'a Index,
    fields: &'a [u64],
    key: Key,
    from: u32,
}

impl Index {
    /// The first rule, of those numbered `from` and above, that `fields` could match.
    #[inline(always)]
    pub fn next(&self, fields: &[u64], from: usize) -> Option<usize> {
        let key = Key::of(self.lanes.map(|lane| lane.shorten(fields[lane.field])));
        // A run of rules without bounds takes no lookup for each.
        if from > 0 && self.hulls.get(from)?.contains(key) {
            return Some(from);
        }
        let found = Search { index: self, fields, key, from: from as u32 }.in_node(&self.root, END);
        (found != END).then_some(found as usize)
    }
}

impl Search<'_> {
    /// The first rule of a node that could match, if that is before `best`, and otherwise `best`.
    #[inline(always)]
    fn in_node(&self, node: &Node, mut best: u32) -> u32 {
        let mut references = [0; MAX_CUTS];
        for (reference, (field, intervals)) in references.iter_mut().zip(&node.cuts) {
            *reference = intervals.get(self.fields[*field]);
        }
        for reference in references.into_iter().take(node.cuts.len()) {
            best = match reference {
                0 => best,
                list @ ..IS_NODE => self.in_blocks(list as usize, best),
                child => self.in_child(child - IS_NODE, best),
            };
        }
        if self.from == 0 {
            return self.in_list(&node.wide, best);
        }
        self.in_list(&node.wide[node.wide.partition_point(|&rule| rule < self.from)..], best)
    }

    #[inline(never)]
    fn in_child(&self, child: u32, best: u32) -> u32 {
        self.in_node(&self.index.nodes[child as usize], best)
    }

    #[inline(always)]
    fn could_match(&self, rule: u32) -> bool {
        (rule >= self.from) & self.index.hulls[rule as usize].contains(self.key)
    }

    #[inline(always)]
    fn in_blocks(&self, first: usize, mut best: u32) -> u32 {
        for block in &self.index.blocks[first..] {
            for rule in block.map(|rule| rule & !HAS_MORE) {
                best = best.min(select_unpredictable(self.could_match(rule), rule, END));
            }
            if block[0] & HAS_MORE == 0 {
                break;
            }
        }
        best
    }

    #[inline(always)]
    fn in_list(&self, rules: &[u32], best: u32) -> u32 {
        let mut earlier = rules.iter().copied().take_while(|&rule| rule < best);
        earlier.find(|&rule| self.could_match(rule)).unwrap_or(best)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    fn holds(bounds: &[Bound], fields: &[u64]) -> bool {
        let covers = |bound: &Bound| (bound.first..=bound.last).contains(&fields[bound.field]);
        bounds.iter().all(|one| bounds.iter().any(|it| it.field == one.field && covers(it)))
    }

    fn candidates(index: &Index, fields: &[u64]) -> impl Iterator<Item = usize> {
        std::iter::successors(index.next(fields, 0), |last| index.next(fields, last + 1))
    }

    fn value() -> impl Strategy<Value = u64> {
        prop_oneof![8 => 0..60_u64, 1 => u64::MAX - 2..=u64::MAX]
    }

    fn bound() -> impl Strategy<Value = Bound> {
        let width = prop_oneof![4 => Just(0), 2 => 0..8_u64, 1 => Just(u64::MAX)];
        (0..4_usize, value(), width).prop_map(|(field, first, width)| Bound {
            field,
            first,
            last: first.saturating_add(width),
        })
    }

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

        #[test]
        fn the_candidates_include_every_match_in_order(
            rules in prop::collection::vec(prop::collection::vec(bound(), 0..5), 0..300),
            packets in prop::collection::vec(prop::array::uniform4(value()), 50),
        ) {
            let index = Index::new(&rules);
            for fields in packets {
                let matches = |rule: &usize| holds(&rules[*rule], &fields);
                let found: Vec<_> = candidates(&index, &fields).filter(matches).collect();
                prop_assert_eq!(found, (0..rules.len()).filter(matches).collect::<Vec<_>>());
            }
        }
    }

    #[test]
    fn many_rules_leave_few_candidates() {
        let exactly = |field, value| Bound { field, first: value, last: value };
        let rule = |n: u64| match n % 3 {
            0 => vec![exactly(0, n)],
            1 => vec![exactly(1, n)],
            _ => vec![exactly(0, n % 50), exactly(2, n)],
        };
        let index = Index::new(&(0..30_000).map(rule).collect::<Vec<_>>());
        let most = (0..30_000).map(|n| candidates(&index, &[n % 50, n, n]).count()).max();
        assert!(most <= Some(3), "{most:?}");
    }
}
