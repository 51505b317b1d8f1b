//! Building an [`Index`].

use super::{
    BLOCK_RULES, Bound, HAS_MORE, Hull, IS_NODE, Index, IntervalMap, Key, LANE_BITS, LANE_MAX,
    LANES, Lane, MAX_CUTS, Node,
};
use hashbrown::{HashMap, HashSet};
use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::Range;

/// A list of at most this many rules is not divided further.
const LIST_RULES: usize = 16;
/// Checking fewer rules than this costs less than looking a field up for them.
const CUT_RULES: usize = 3;
/// A cut copies its rules at most this many times on average. Beyond that its intervals are widened.
const CUT_COPIES: usize = 24;
/// Lists are not divided further once each rule has been copied this many times on average.
const INDEX_COPIES: usize = 64;
const MAX_DEPTH: usize = 4;

impl Index {
    /// Takes the bounds of each rule.
    pub fn new(bounds: &[Vec<Bound>]) -> Self {
        let mut builder = Builder {
            bounds,
            nodes: Vec::new(),
            blocks: vec![[0; BLOCK_RULES]],
            copies_left: INDEX_COPIES * bounds.len(),
        };
        let all: Vec<u32> = (0..bounds.len() as u32).collect();
        let root = builder.node(&all, 1);
        let lanes = choose_lanes(bounds);
        let hulls = bounds.iter().map(|bounds| hull_of(bounds, lanes)).collect();
        Index { root, nodes: builder.nodes, blocks: builder.blocks, lanes, hulls }
    }
}

/// The lanes for the fields that have the most different bounds.
fn choose_lanes(bounds: &[Vec<Bound>]) -> [Lane; LANES] {
    let mut firsts = BTreeMap::<usize, HashSet<u64>>::new();
    for bound in bounds.iter().flatten() {
        firsts.entry(bound.field).or_default().insert(bound.first);
    }
    let mut fields: Vec<_> = firsts.into_iter().collect();
    fields.sort_by_key(|(_, firsts)| Reverse(firsts.len()));
    let mut lanes = [Lane::default(); LANES];
    for (lane, (field, firsts)) in lanes.iter_mut().zip(fields) {
        // A value below every bound has to stay below them.
        let base = firsts.iter().min().map_or(0, |lowest| lowest.saturating_sub(1));
        let span = firsts.iter().max().map_or(0, |highest| highest - base);
        *lane = Lane {
            field,
            base,
            shift: (u64::BITS - span.leading_zeros()).saturating_sub(LANE_BITS),
        };
    }
    lanes
}

fn hull_of(bounds: &[Bound], lanes: [Lane; LANES]) -> Hull {
    let on = |lane: Lane| bounds.iter().filter(move |bound| bound.field == lane.field);
    let first = |lane: Lane| on(lane).map(|it| lane.shorten(it.first)).min().unwrap_or(0);
    let last = |lane: Lane| on(lane).map(|it| lane.shorten(it.last)).max().unwrap_or(LANE_MAX);
    Hull { first: Key::of(lanes.map(first)), last: Key::of(lanes.map(last)) }
}

/// Which of the intervals that begin at `starts` a bound touches.
fn covered(starts: &[u64], bound: &Bound) -> Range<usize> {
    let position = |value| starts.partition_point(|&start| start <= value);
    position(bound.first) - 1..position(bound.last)
}

struct Builder<'bounds> {
    bounds: &'bounds [Vec<Bound>],
    nodes: Vec<Node>,
    blocks: Vec<[u32; BLOCK_RULES]>,
    copies_left: usize,
}

impl Builder<'_> {
    fn bounds_on(&self, rule: u32, field: usize) -> impl Iterator<Item = &Bound> {
        self.bounds[rule as usize].iter().filter(move |bound| bound.field == field)
    }

    /// The first values of the intervals into which the bounds of `rules` divide a field.
    fn starts(&self, rules: &[u32], field: usize) -> Vec<u64> {
        let mut starts = Vec::new();
        for bound in rules.iter().flat_map(|&rule| self.bounds_on(rule, field)) {
            starts.push(bound.first);
            starts.extend(bound.last.checked_add(1));
        }
        starts.sort_unstable();
        starts.dedup();
        starts
    }

    fn copies(&self, rule: u32, field: usize, starts: &[u64]) -> usize {
        self.bounds_on(rule, field).map(|bound| covered(starts, bound).len()).sum()
    }

    /// Files each rule under the field of whose intervals it covers the least part, or under `None` if
    /// it covers half of each.
    fn file(&self, rules: &[u32]) -> BTreeMap<Option<usize>, Vec<u32>> {
        let mut intervals = BTreeMap::new();
        for bound in rules.iter().flat_map(|&rule| &self.bounds[rule as usize]) {
            intervals.entry(bound.field).or_insert_with(|| self.starts(rules, bound.field));
        }
        let mut filed = BTreeMap::<_, Vec<u32>>::new();
        for &rule in rules {
            let parts = intervals.iter().map(|(&field, starts)| {
                (self.copies(rule, field, starts) as f64 / starts.len() as f64, field)
            });
            let narrow = parts.filter(|&(part, _)| part > 0.0 && part < 0.5);
            let narrowest = narrow.min_by(|one, other| one.0.total_cmp(&other.0));
            filed.entry(narrowest.map(|(_, field)| field)).or_default().push(rule);
        }
        filed
    }

    fn node(&mut self, rules: &[u32], depth: usize) -> Node {
        let mut node = Node::default();
        let mut filed: Vec<_> = self.file(rules).into_iter().collect();
        filed.sort_by_key(|(_, rules)| Reverse(rules.len()));
        for (field, rules) in filed {
            let is_worth_a_cut = rules.len() >= CUT_RULES && node.cuts.len() < MAX_CUTS;
            match field {
                Some(field) if is_worth_a_cut => {
                    node.cuts.push((field, self.cut(&rules, field, depth)))
                }
                _ => node.wide.extend(rules),
            }
        }
        node.wide.sort_unstable();
        node
    }

    fn cut(&mut self, rules: &[u32], field: usize, depth: usize) -> IntervalMap<u64> {
        let mut starts = self.starts(rules, field);
        let allowed = CUT_COPIES * rules.iter().flat_map(|&it| self.bounds_on(it, field)).count();
        while rules.iter().map(|&rule| self.copies(rule, field, &starts)).sum::<usize>() > allowed {
            starts = starts.into_iter().step_by(2).collect();
        }
        let mut members = vec![Vec::new(); starts.len()];
        for &rule in rules {
            for bound in self.bounds_on(rule, field) {
                for list in &mut members[covered(&starts, bound)] {
                    if list.last() != Some(&rule) {
                        list.push(rule);
                    }
                }
            }
        }
        self.copies_left = self.copies_left.saturating_sub(members.iter().map(Vec::len).sum());
        let mut known = HashMap::<&[u32], u32>::from([(&[][..], 0)]);
        let references = members
            .iter()
            .map(|list| *known.entry(list).or_insert_with(|| self.reference(list, depth)));
        IntervalMap::new(starts.into_iter().zip(references))
    }

    /// Stores `rules` as a node if they are many, and otherwise as a list.
    fn reference(&mut self, rules: &[u32], depth: usize) -> u32 {
        if rules.len() > LIST_RULES && depth < MAX_DEPTH && self.copies_left > 0 {
            let node = self.node(rules, depth + 1);
            self.nodes.push(node);
            return IS_NODE | (self.nodes.len() as u32 - 1);
        }
        let start = self.blocks.len() as u32;
        for first in (0..rules.len()).step_by(BLOCK_RULES) {
            let mut block = std::array::from_fn(|at| rules[(first + at).min(rules.len() - 1)]);
            if first + BLOCK_RULES < rules.len() {
                block[0] |= HAS_MORE;
            }
            self.blocks.push(block);
        }
        start
    }
}
