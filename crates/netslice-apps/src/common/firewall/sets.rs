//! Sets and verdict maps, compiled for lookups.

use super::index::{Bound, Index};
use super::intervals::IntervalMap;
use indexmap::IndexSet;
use netslice::kernel::nftables::{Operand, Set, Verdict};
use std::ops::RangeInclusive;

/// The most operands in a concatenation, since the kernel has as many registers.
pub const MAX_OPERANDS: usize = 16;
/// The result of a lookup without a match.
const MISSING: u32 = 0;

enum Elements {
    Single(IntervalMap<u128>),
    /// Each element has as many of `ranges` as the key has operands.
    Concatenated {
        index: Box<Index>,
        /// For each operand, how many low bits the index leaves out to fit it in 64.
        shifts: Vec<u32>,
        ranges: Vec<(u128, u128)>,
        results: Vec<u32>,
    },
}

/// A set or a map, for one kind of key.
pub struct Lookup {
    elements: Elements,
    /// The result for a key that no element has.
    catch_all: u32,
    /// The different verdicts. `None` lets the rule go on.
    pub verdicts: IndexSet<Option<Verdict>>,
}

impl Lookup {
    pub fn new(set: &Set, key: &[Operand]) -> Self {
        let mut known = IndexSet::new();
        let mut result_of = |verdict| known.insert_full(verdict).0 as u32 + 1;
        let catch_all = set.catch_all().map_or(MISSING, &mut result_of);
        let elements = if key.len() == 1 {
            let mut all = Vec::with_capacity(set.len());
            set.for_each(key, |ranges, verdict| {
                all.push((*ranges[0].start(), *ranges[0].end(), result_of(verdict)));
            });
            Elements::Single(IntervalMap::of_ranges(all))
        } else {
            let mut ranges = Vec::new();
            let mut results = Vec::new();
            set.for_each(key, |element, verdict| {
                ranges.extend(element.iter().cloned().map(RangeInclusive::into_inner));
                results.push(result_of(verdict));
            });
            let shifts: Vec<u32> =
                key.iter().map(|it| 8 * it.len.saturating_sub(8) as u32).collect();
            Elements::Concatenated {
                index: index_of(&ranges, &shifts).into(),
                shifts,
                ranges,
                results,
            }
        };
        Lookup {
            elements,
            catch_all,
            verdicts: known.into_iter().map(Option::<&_>::cloned).collect(),
        }
    }

    /// The position in [`verdicts`](Self::verdicts) of the element that `key` matches.
    #[inline]
    pub fn find(&self, key: &[u128]) -> Option<usize> {
        let result = match &self.elements {
            Elements::Single(map) => map.get(key[0]),
            Elements::Concatenated { index, shifts, ranges, results } => {
                let mut fields = [0; 2 * MAX_OPERANDS];
                for ((halves, value), shift) in fields.chunks_mut(2).zip(key).zip(shifts) {
                    halves.copy_from_slice(&[(value >> shift) as u64, *value as u64]);
                }
                let matches = |element: &usize| {
                    let mut pairs = ranges[element * key.len()..].iter().zip(key);
                    pairs.all(|((first, last), value)| (first..=last).contains(&value))
                };
                let after = |last: &usize| index.next(&fields, last + 1);
                let mut candidates = std::iter::successors(index.next(&fields, 0), after);
                candidates.find(matches).map_or(MISSING, |element| results[element])
            }
        };
        let result = if result == MISSING { self.catch_all } else { result };
        (result as usize).checked_sub(1)
    }
}

/// Each operand gives the index two fields: its highest 64 bits and its lowest.
fn index_of(ranges: &[(u128, u128)], shifts: &[u32]) -> Index {
    let bounds_of = |element: &[(u128, u128)]| {
        let mut bounds = Vec::with_capacity(element.len());
        for (operand, (&(first, last), &shift)) in element.iter().zip(shifts).enumerate() {
            let field = 2 * operand;
            // The kernel allows no such element, and one cannot match.
            let last = last.max(first);
            bounds.push(Bound {
                field,
                first: (first >> shift) as u64,
                last: (last >> shift) as u64,
            });
            if shift > 0 && first >> 64 == last >> 64 {
                bounds.push(Bound { field: field + 1, first: first as u64, last: last as u64 });
            }
        }
        bounds
    };
    Index::new(&ranges.chunks(shifts.len()).map(bounds_of).collect::<Vec<_>>())
}
