//! Finds the rules whose fast pattern occurs in some bytes, each once.
//!
//! A pattern of under four bytes occurs nearly everywhere, and would slow the [`Mpm`] for all. So each of
//! those is searched for by itself: only where its rule allows it, and only if the rule's header matches.

use super::mpm::{GRAM, LONGEST, Mpm, Pattern};
use super::placed::PlacedPatterns;
use crate::ids::rules::{Content, Number};
use netslice::Result;
use std::ops::Range;

/// With more short patterns than this that may be anywhere, one automaton for all is faster.
const MAX_SEARCHED_APART: usize = 256;
/// A short pattern whose place is no longer than this is one of the [`PlacedPatterns`].
const MAX_PLACE_LEN: i64 = 16;

struct ShortPattern {
    content: Content,
    /// Where it may be in its message.
    place: Range<i64>,
    rule: u32,
}

/// The prefilter for one kind of data. It names rules by their index in the rule set.
#[derive(Default)]
pub struct Prefilter {
    mpm: Option<Mpm>,
    placed: PlacedPatterns,
    short: Vec<ShortPattern>,
    /// The rules without a fast pattern, which are always candidates.
    always: Vec<u32>,
}

/// The bytes to search.
#[derive(Clone, Copy)]
pub struct Haystack<'a> {
    pub bytes: &'a [u8],
    /// How many of them have been searched before.
    pub old: usize,
    /// The position of the first in its message.
    pub position: i64,
}

impl<'a> Haystack<'a> {
    pub fn at(position: i64, bytes: &'a [u8]) -> Self {
        Haystack { bytes, old: 0, position }
    }
}

/// The rules that one scan has found, with the last place of each.
#[derive(Default)]
pub struct Hits {
    pub list: Vec<(u32, Range<usize>)>,
    /// For each rule, where it would be in `list`. That is checked, so it never has to be cleared.
    indices: Vec<u32>,
}

impl Hits {
    #[inline]
    fn add(&mut self, rule: u32, place: Range<usize>) {
        if self.indices.len() <= rule as usize {
            self.indices.resize(rule as usize + 1, 0);
        }
        let index = &mut self.indices[rule as usize];
        match self.list.get_mut(*index as usize) {
            Some((known, last)) if *known == rule && place.start > last.start => *last = place,
            Some((known, _)) if *known == rule => {}
            _ => {
                *index = self.list.len() as u32;
                self.list.push((rule, place));
            }
        }
    }

    pub fn rules(&self) -> impl Iterator<Item = u32> {
        self.list.iter().map(|hit| hit.0)
    }
}

fn place_of(content: &Content) -> Range<i64> {
    let start = content.start.unwrap_or(Number::Is(0));
    match (start, content.len) {
        (Number::Is(start), Some(Number::Is(len))) if !content.relative => start..start + len,
        _ => i64::MIN / 2..i64::MAX / 2,
    }
}

impl Prefilter {
    /// Takes each rule with its fast pattern.
    pub fn new(rules: &[(u32, Option<&Content>)]) -> Result<Self> {
        let mut prefilter = Prefilter::default();
        let is_short = |content: &Content| content.finder.needle().len() < GRAM;
        let is_free = |content: &&Content| is_short(content) && place_of(content).start < 0;
        let are_few =
            rules.iter().filter_map(|it| it.1).filter(is_free).count() <= MAX_SEARCHED_APART;
        let mut patterns = Vec::new();
        for &(rule, content) in rules {
            match content {
                None => prefilter.always.push(rule),
                Some(content) if is_short(content) && (are_few || !is_free(&content)) => {
                    let place = place_of(content);
                    if place.end - place.start <= MAX_PLACE_LEN {
                        prefilter.placed.add(content, place, rule);
                    } else {
                        prefilter.short.push(ShortPattern {
                            content: content.clone(),
                            place,
                            rule,
                        });
                    }
                }
                Some(content) => {
                    let needle = content.finder.needle();
                    let bytes = &needle[needle.len().saturating_sub(LONGEST)..];
                    patterns.push(Pattern { bytes, nocase: content.nocase, id: rule });
                }
            }
        }
        // A scan can then stop at the first that lies before its bytes.
        prefilter.short.sort_by_key(|it| std::cmp::Reverse(it.place.end));
        prefilter.mpm = Mpm::new(&patterns)?;
        Ok(prefilter)
    }

    /// Adds the rules that may match. `may_apply` spares the search for a short pattern.
    #[inline]
    pub fn scan(&self, text: Haystack<'_>, may_apply: impl Fn(u32) -> bool, hits: &mut Hits) {
        let Haystack { bytes, old, position } = text;
        for &rule in self.always.iter().filter(|&&rule| may_apply(rule)) {
            hits.add(rule, bytes.len()..bytes.len());
        }
        if bytes.len() == old {
            return;
        }
        let mut add_if_new = |rule, place: Range<usize>| {
            if place.end > old {
                hits.add(rule, place);
            }
        };
        if let Some(mpm) = &self.mpm {
            mpm.scan(bytes, &mut add_if_new);
        }
        self.placed.scan(bytes, position, &mut add_if_new);
        let index = |at: i64| (at - position).clamp(0, bytes.len() as i64) as usize;
        for ShortPattern { content, place, rule } in &self.short {
            let to = index(place.end);
            if to <= old {
                break;
            }
            if !may_apply(*rule) {
                continue;
            }
            let len = content.finder.needle().len();
            let from = index(place.start).max((old + 1).saturating_sub(len));
            if let Some(area) = bytes.get(from..to)
                && let Some(at) = super::evaluate::find(content, area)
            {
                // An occurrence in the old bytes may be one that the rule has matched already.
                let later =
                    (from + at < old).then(|| super::evaluate::find(content, &bytes[old..to]));
                let at = later.flatten().map_or(from + at, |at| old + at);
                hits.add(*rule, at..at + len);
            }
        }
    }
}
