//! Packet classification: which of many rules could match a packet.
//!
//! The index is a decision tree. A node cuts one field into intervals, and each rule that names few
//! of them goes to their children. The rules that name many, or that ignore the field, go to one
//! further child that every packet visits. So wildcards are not copied, as in EffiCuts (Vamanan and
//! others, 2010), and the tree stays in proportion to the rules. A lookup gives a few short lists.

use super::intervals::IntervalMap;
use hashbrown::HashMap;
use std::collections::BTreeMap;

/// A list of at most this many rules is not divided further.
const LEAF_RULES: usize = 3;
/// The most lists that one lookup gives.
const MAX_LISTS: usize = 8;
/// A node copies its rules at most this many times on average.
const NODE_COPIES: usize = 4;
/// The whole tree is made of at most this many copies of each rule on average.
const TREE_COPIES: usize = 64;
const MAX_DEPTH: usize = 16;
/// The node without rules.
const EMPTY: u32 = 0;

/// A rule matches only if a field is within this range, or within another bound on the same field.
#[derive(Clone, Copy, Debug)]
pub struct Bound {
    /// The field's position in what is looked up.
    pub field: usize,
    pub first: u64,
    pub last: u64,
}

enum Node {
    /// A part of [`Index::rules`].
    Leaf {
        start: u32,
        end: u32,
    },
    Cut {
        field: usize,
        children: Box<IntervalMap<u64>>,
        rest: u32,
    },
}

pub struct Index {
    nodes: Vec<Node>,
    /// The lists of the leaves, each in order.
    rules: Vec<u32>,
    root: u32,
}

/// The numbers of the rules that could match, in order.
pub struct Candidates<'index> {
    rules: &'index [u32],
    /// The unread part of each list, none of which is empty.
    lists: [(u32, u32); MAX_LISTS],
    count: usize,
}

impl Iterator for Candidates<'_> {
    type Item = usize;

    #[inline(always)]
    fn next(&mut self) -> Option<usize> {
        let lists = self.lists.get_mut(..self.count)?;
        let head = |list: &(u32, u32)| self.rules[list.0 as usize];
        let lowest = (0..lists.len()).min_by_key(|&list| head(&lists[list]))?;
        let rule = head(&lists[lowest]);
        lists[lowest].0 += 1;
        if lists[lowest].0 == lists[lowest].1 {
            self.count -= 1;
            lists[lowest] = lists[self.count];
        }
        Some(rule as usize)
    }
}

impl Index {
    /// Takes the bounds of each rule.
    pub fn new(bounds: &[Vec<Bound>]) -> Self {
        let nodes = vec![Node::Leaf { start: 0, end: 0 }];
        let mut builder = Builder {
            index: Index { nodes, rules: Vec::new(), root: EMPTY },
            bounds,
            copies_left: TREE_COPIES * bounds.len(),
        };
        let all: Vec<u32> = (0..bounds.len() as u32).collect();
        builder.index.root = builder.build(&all, MAX_LISTS, 0).node;
        builder.index
    }

    /// Every rule whose bounds `fields` are within, and perhaps a few more.
    #[inline(always)]
    pub fn candidates(&self, fields: &[u64]) -> Candidates<'_> {
        let mut found = Candidates { rules: &self.rules, lists: [(0, 0); MAX_LISTS], count: 0 };
        // Each waiting node leads to lists of its own, so there are no more of them than lists.
        let mut waiting = [EMPTY; MAX_LISTS];
        let mut waiting_count = 0;
        let mut node = self.root;
        loop {
            match &self.nodes[node as usize] {
                Node::Cut { field, children, rest } => {
                    if *rest != EMPTY {
                        waiting[waiting_count] = *rest;
                        waiting_count += 1;
                    }
                    node = children.get(fields[*field]);
                    continue;
                }
                &Node::Leaf { start, end } if start < end => {
                    found.lists[found.count] = (start, end);
                    found.count += 1;
                }
                Node::Leaf { .. } => {}
            }
            let Some(last) = waiting_count.checked_sub(1) else { return found };
            waiting_count = last;
            node = waiting[last];
        }
    }
}

struct Builder<'bounds> {
    index: Index,
    bounds: &'bounds [Vec<Bound>],
    copies_left: usize,
}

#[derive(Clone, Copy)]
struct Subtree {
    node: u32,
    /// The most lists that a lookup in it gives.
    lists: usize,
}

/// A way to cut one field.
struct Cut {
    field: usize,
    /// The first value of each interval.
    starts: Vec<u64>,
    /// The rules that go to the children, in order.
    narrow: Vec<u32>,
    copies: usize,
    /// The fewest rules that any packet is spared.
    gain: usize,
}

impl Builder<'_> {
    fn bounds_on(&self, rule: u32, field: usize) -> impl Iterator<Item = &Bound> {
        self.bounds[rule as usize].iter().filter(move |bound| bound.field == field)
    }

    /// The intervals that a bound covers.
    fn covered(starts: &[u64], bound: &Bound) -> std::ops::Range<usize> {
        let position = |value| starts.partition_point(|&start| start <= value);
        position(bound.first) - 1..position(bound.last)
    }

    fn plan(&self, field: usize, bounded: &[u32]) -> Cut {
        let mut starts = Vec::new();
        for bound in bounded.iter().flat_map(|&rule| self.bounds_on(rule, field)) {
            starts.push(bound.first);
            starts.extend(bound.last.checked_add(1));
        }
        let allowed_copies = NODE_COPIES * starts.len().div_ceil(2);
        starts.sort_unstable();
        starts.dedup();

        let copies_of = |rule| -> usize {
            self.bounds_on(rule, field).map(|bound| Self::covered(&starts, bound).len()).sum()
        };
        let mut by_copies: Vec<_> = bounded.iter().map(|&rule| (copies_of(rule), rule)).collect();
        by_copies.sort_unstable();
        let mut cut = Cut { field, starts: Vec::new(), narrow: Vec::new(), copies: 0, gain: 0 };
        let mut sizes = vec![0; starts.len()];
        for (copies, rule) in by_copies {
            if cut.copies + copies > allowed_copies {
                break;
            }
            cut.copies += copies;
            cut.narrow.push(rule);
            for bound in self.bounds_on(rule, field) {
                sizes[Self::covered(&starts, bound)].iter_mut().for_each(|size| *size += 1);
            }
        }
        cut.narrow.sort_unstable();
        cut.gain = cut.narrow.len().saturating_sub(sizes.into_iter().max().unwrap_or(0));
        Cut { starts, ..cut }
    }

    /// The cut that spares the most rules, among those that leave no rest unless `may_leave_rest`.
    fn best_cut(&self, rules: &[u32], may_leave_rest: bool) -> Option<Cut> {
        let mut bounded = BTreeMap::<usize, Vec<u32>>::new();
        for &rule in rules {
            for bound in &self.bounds[rule as usize] {
                let on_field = bounded.entry(bound.field).or_default();
                if on_field.last() != Some(&rule) {
                    on_field.push(rule);
                }
            }
        }
        let cuts = bounded.into_iter().map(|(field, bounded)| self.plan(field, &bounded));
        let is_useful = |cut: &Cut| {
            cut.gain >= LEAF_RULES
                && cut.copies <= self.copies_left
                && (may_leave_rest || cut.narrow.len() == rules.len())
        };
        cuts.filter(is_useful).max_by_key(|cut| cut.gain)
    }

    fn add(&mut self, node: Node, lists: usize) -> Subtree {
        self.index.nodes.push(node);
        Subtree { node: self.index.nodes.len() as u32 - 1, lists }
    }

    /// Builds a subtree in which a lookup gives at most `max_lists`.
    fn build(&mut self, rules: &[u32], max_lists: usize, depth: usize) -> Subtree {
        if rules.is_empty() {
            return Subtree { node: EMPTY, lists: 1 };
        }
        let is_divisible = rules.len() > LEAF_RULES && depth < MAX_DEPTH;
        let cut = if is_divisible { self.best_cut(rules, max_lists > 1) } else { None };
        let Some(Cut { field, starts, narrow, copies, .. }) = cut else {
            let start = self.index.rules.len() as u32;
            self.index.rules.extend(rules);
            return self.add(Node::Leaf { start, end: self.index.rules.len() as u32 }, 1);
        };
        self.copies_left -= copies;
        let rest: Vec<u32> =
            rules.iter().copied().filter(|rule| narrow.binary_search(rule).is_err()).collect();

        let mut members = vec![Vec::new(); starts.len()];
        for &rule in &narrow {
            for bound in self.bounds_on(rule, field) {
                for list in &mut members[Self::covered(&starts, bound)] {
                    if list.last() != Some(&rule) {
                        list.push(rule);
                    }
                }
            }
        }
        let child_lists = if rest.is_empty() { max_lists } else { max_lists / 2 };
        let mut built = HashMap::<&[u32], Subtree>::new();
        let mut children = Vec::new();
        let mut lists = 1;
        for (&start, list) in starts.iter().zip(&members) {
            let child =
                *built.entry(list).or_insert_with(|| self.build(list, child_lists, depth + 1));
            children.push((start, child.node));
            lists = lists.max(child.lists);
        }
        let rest_tree = self.build(&rest, max_lists - lists, depth + 1);
        if !rest.is_empty() {
            lists += rest_tree.lists;
        }
        let children = Box::new(IntervalMap::new(children));
        self.add(Node::Cut { field, children, rest: rest_tree.node }, lists)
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
                let found: Vec<_> = index.candidates(&fields).filter(matches).collect();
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
        let most = (0..30_000).map(|n| index.candidates(&[n % 50, n, n]).count()).max();
        assert!(most <= Some(3 * LEAF_RULES), "{most:?}");
    }
}
