//! Finding thousands of patterns in one pass.
//!
//! An automaton has to wait for each lookup before the next. Here every position's four bytes are
//! hashed into a table of flags, independently, and the flags of up to three positions are combined,
//! eight positions at a time. The few that remain are looked up by up to twelve bytes, and compared.

use aho_corasick::AhoCorasick;
use hashbrown::HashMap;
use netslice::{Error, Result};
use std::ops::Range;

/// Of a longer pattern, only a part should be given.
pub const LONGEST: usize = 32;
const GRAM: usize = 4;
/// The positions that are filtered together, which make 64 words of flags.
const PIECE: usize = 512;
/// The offset of the last gram of a key.
const OVERLAP: usize = 8;
/// For each class of patterns: the bytes of its key, and the flag of each gram with its offset.
const CLASSES: [(usize, &[(u8, usize)]); 4] = [
    (4, &[(0, 0)]),
    (6, &[(1, 0), (4, 2)]),
    (8, &[(2, 0), (5, 4)]),
    (12, &[(3, 0), (6, 4), (7, 8)]),
];
const EACH_BYTE: u64 = 0x0101_0101_0101_0101;
/// Letters are hashed in lower case, and so are some other bytes, which does no harm.
const FOLD: u128 = u128::from_ne_bytes([0x20; 16]);

pub struct Pattern<'a> {
    pub bytes: &'a [u8],
    pub nocase: bool,
    pub id: u32,
}

#[derive(Clone, Copy)]
struct Entry {
    bytes: [u8; LONGEST],
    len: u8,
    /// Where its key starts.
    offset: u8,
    nocase: bool,
    id: u32,
    /// The next with the same key.
    next: Option<u32>,
}

impl Entry {
    #[inline]
    fn place(&self, text: &[u8], key_at: usize) -> Option<Range<usize>> {
        let start = key_at.checked_sub(self.offset.into())?;
        let bytes = &self.bytes[..self.len.into()];
        let there = text.get(start..start + bytes.len())?;
        (there == bytes || self.nocase && there.eq_ignore_ascii_case(bytes))
            .then_some(start..start + bytes.len())
    }
}

pub struct Matcher {
    flags: Box<[u8; 1 << 16]>,
    first: HashMap<u64, u32>,
    entries: Vec<Entry>,
    /// For the patterns that are shorter than a gram, with their entries.
    short: Option<(AhoCorasick, Vec<Entry>)>,
}

#[inline(always)]
fn slot(folded: &[u8]) -> usize {
    (folded.first_chunk().map_or(0, |&gram| u32::from_le_bytes(gram)).wrapping_mul(0x9e37_79b1)
        >> 16) as usize
}

/// The numbers of those that are set.
#[inline(always)]
fn bits(mut word: u64) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lowest = (word != 0).then(|| word.trailing_zeros() as usize);
        word &= word.wrapping_sub(1);
        lowest
    })
}

/// Leaves a bit for each class at each position that has all its flags. Returns which words have any.
#[inline]
fn combine(flags: &[u8; PIECE + OVERLAP], words: &mut [u64]) -> u64 {
    let from = |at: usize| flags[at..].as_chunks::<8>().0.iter().map(|&it| u64::from_le_bytes(it));
    for (word, ((first, second), (third, fourth))) in
        words.iter_mut().zip(from(0).zip(from(2)).zip(from(4).zip(from(8))))
    {
        let later =
            EACH_BYTE | ((second >> 3) & (EACH_BYTE * 2)) | ((third >> 3) & (EACH_BYTE * 12));
        *word = first & later & ((EACH_BYTE * 7) | (fourth >> 4));
    }
    words.iter().rev().fold(0, |any, &word| 2 * any + u64::from(word != 0))
}

#[inline(always)]
fn key(text: &[u8], len: usize) -> u64 {
    let bytes = text
        .first_chunk()
        .copied()
        .unwrap_or_else(|| std::array::from_fn(|at| text.get(at).copied().unwrap_or(0)));
    let bits = (u128::from_le_bytes(bytes) | FOLD) & ((1 << (8 * len)) - 1);
    bits as u64 ^ ((bits >> 64) as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

impl Matcher {
    /// `None` without patterns.
    pub fn new(patterns: &[Pattern<'_>]) -> Result<Option<Self>> {
        let mut matcher = Matcher {
            flags: Box::new([0; 1 << 16]),
            first: HashMap::new(),
            entries: Vec::new(),
            short: None,
        };
        let mut short = Vec::new();
        for &Pattern { bytes, nocase, id } in patterns {
            let mut entry = Entry {
                bytes: [0; LONGEST],
                len: bytes.len() as u8,
                offset: 0,
                nocase,
                id,
                next: None,
            };
            entry.bytes[..bytes.len()].copy_from_slice(bytes);
            let Some(&(len, grams)) = CLASSES.iter().rfind(|class| class.0 <= bytes.len()) else {
                short.push(entry);
                continue;
            };
            // Many patterns start alike, so each takes a key that is still free, if it has one.
            let offset = (0..=bytes.len() - len)
                .find(|&at| !matcher.first.contains_key(&key(&bytes[at..], len)))
                .unwrap_or(0);
            for &(flag, at) in grams {
                matcher.flags[slot(&std::array::from_fn::<_, GRAM, _>(|byte| {
                    bytes[offset + at + byte] | FOLD as u8
                }))] |= 1 << flag;
            }
            let next =
                matcher.first.insert(key(&bytes[offset..], len), matcher.entries.len() as u32);
            matcher.entries.push(Entry { offset: offset as u8, next, ..entry });
        }
        if !short.is_empty() {
            let automaton = AhoCorasick::builder()
                .ascii_case_insensitive(true)
                .build(short.iter().map(|it| &it.bytes[..it.len.into()]));
            matcher.short =
                Some((automaton.map_err(|error| Error::new("the rules", error))?, short));
        }
        Ok((!patterns.is_empty()).then_some(matcher))
    }

    /// Calls `found` with the ID and the place of every occurrence, in no order.
    pub fn scan(&self, text: &[u8], mut found: impl FnMut(u32, Range<usize>)) {
        if let Some((automaton, entries)) = &self.short {
            for candidate in automaton.find_overlapping_iter(text) {
                let entry = &entries[candidate.pattern().as_usize()];
                entry
                    .place(text, candidate.start())
                    .into_iter()
                    .for_each(|place| found(entry.id, place));
            }
        }
        let mut folded = [0; PIECE + OVERLAP + GRAM];
        let mut flags = [0; PIECE + OVERLAP];
        for start in (0..text.len().saturating_sub(GRAM - 1)).step_by(PIECE) {
            let rest = &text[start..];
            // What is left after the text can only cause a comparison.
            folded.iter_mut().zip(rest).for_each(|(folded, byte)| *folded = byte | FOLD as u8);
            let len = rest.len().min(PIECE).next_multiple_of(16);
            self.look_up_grams(&folded, &mut flags[..len + OVERLAP]);
            let mut words = [0; PIECE / 8];
            let any = combine(&flags, &mut words[..len / 8]);
            for word in bits(any) {
                for bit in bits(words[word]) {
                    self.confirm(text, start + 8 * word + bit / 8, CLASSES[bit % 4].0, &mut found);
                }
            }
        }
    }

    #[inline]
    fn look_up_grams(&self, folded: &[u8; PIECE + OVERLAP + GRAM], flags: &mut [u8]) {
        for (flags, text) in
            flags.as_chunks_mut::<8>().0.iter_mut().zip(folded.windows(8 + GRAM).step_by(8))
        {
            for (at, flag) in flags.iter_mut().enumerate() {
                *flag = self.flags[slot(&text[at..])];
            }
        }
    }

    #[inline]
    fn confirm(
        &self,
        text: &[u8],
        at: usize,
        len: usize,
        found: &mut impl FnMut(u32, Range<usize>),
    ) {
        let mut next = self.first.get(&key(text.get(at..).unwrap_or_default(), len)).copied();
        while let Some(entry) = next.and_then(|index| self.entries.get(index as usize)) {
            entry.place(text, at).into_iter().for_each(|place| found(entry.id, place));
            next = entry.next;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    fn letters(len: Range<usize>) -> impl Strategy<Value = Vec<u8>> {
        prop::collection::vec(prop::sample::select(&b"aaaaaaAb\0 "[..]), len)
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: proptest::test_runner::RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn it_finds_what_a_naive_search_finds(
            text in letters(0..1200),
            pieces in prop::collection::vec((0..1200usize, 1..=LONGEST, any::<bool>()), 1..40),
            others in prop::collection::vec(letters(1..16), 1..20),
        ) {
            let pieces = pieces.iter().filter_map(|&(at, len, nocase)| Some((text.get(at..at + len)?, nocase)));
            let all = pieces.chain(others.iter().map(|bytes| (&bytes[..], bytes.len() % 2 == 0)));
            let patterns: Vec<_> = all.zip(0..).map(|((bytes, nocase), id)| Pattern { bytes, nocase, id }).collect();
            let (mut fast, mut naive) = (Vec::new(), Vec::new());
            Matcher::new(&patterns).unwrap().unwrap().scan(&text, |id, place| fast.push((id, place.start)));
            for Pattern { bytes, nocase, id } in patterns {
                let is_there = |there: &[u8]| there == bytes || nocase && there.eq_ignore_ascii_case(bytes);
                naive.extend(text.windows(bytes.len()).enumerate().filter(|it| is_there(it.1)).map(|it| (id, it.0)));
            }
            fast.sort();
            prop_assert_eq!(fast, naive);
        }
    }
}
