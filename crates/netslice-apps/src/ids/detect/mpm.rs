//! The multi-pattern matcher (MPM), which finds thousands of literals in one pass.
//!
//! Aho-Corasick must finish each table lookup before it can start the next. Here the four bytes (a
//! *gram*) at every position are hashed into a table of flags, and these lookups are independent.
//! The flags of up to three grams are then combined, eight positions at a time. The few positions
//! that remain are looked up in a hash table by a *key* of up to twelve bytes, and compared.

use aho_corasick::AhoCorasick;
use hashbrown::HashMap;
use netslice::{Error, Result};
use std::ops::Range;

/// The longest pattern. The caller passes only a part of a longer one.
pub const LONGEST: usize = 32;
pub const GRAM: usize = 4;
/// How many positions are filtered together. Their flags fill 64 words.
const PIECE: usize = 512;
/// The offset of the last gram of a key.
const OVERLAP: usize = 8;
/// The classes of patterns by length. Each has the length of its key, and for each gram of the key
/// its flag bit and its offset.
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
    /// Where the key starts in the pattern.
    offset: u8,
    nocase: bool,
    id: u32,
    /// The index of the next entry with the same key.
    next: Option<u32>,
}

impl Entry {
    /// Returns the pattern's range in `text`, if it occurs with its key at `key_at`.
    #[inline]
    fn place(&self, text: &[u8], key_at: usize) -> Option<Range<usize>> {
        let start = key_at.checked_sub(self.offset.into())?;
        let bytes = &self.bytes[..self.len.into()];
        let there = text.get(start..start + bytes.len())?;
        let is_match = there == bytes || (self.nocase && there.eq_ignore_ascii_case(bytes));
        is_match.then_some(start..start + bytes.len())
    }
}

pub struct Mpm {
    /// The flag bits for each hash of a gram.
    flags: Box<[u8; 1 << 16]>,
    /// The index of the first entry for each key.
    first: HashMap<u64, u32>,
    entries: Vec<Entry>,
    /// An automaton for the patterns that are shorter than a gram, with their entries.
    short: Option<(AhoCorasick, Vec<Entry>)>,
}

/// Hashes the gram at the start of `folded` to an index into the flags.
#[inline(always)]
fn slot(folded: &[u8]) -> usize {
    (folded.first_chunk().map_or(0, |&gram| u32::from_le_bytes(gram)).wrapping_mul(0x9e37_79b1)
        >> 16) as usize
}

/// The positions of the set bits, from the lowest.
#[inline(always)]
fn bits(mut word: u64) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lowest = (word != 0).then(|| word.trailing_zeros() as usize);
        word &= word.wrapping_sub(1);
        lowest
    })
}

/// Sets a bit in `words` for each class and position whose grams all have their flags. Returns a
/// bitmap of the words that are not zero.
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

/// The hash table key for the first `len` bytes of `text`, in folded case.
#[inline(always)]
fn key(text: &[u8], len: usize) -> u64 {
    let bytes = text
        .first_chunk()
        .copied()
        .unwrap_or_else(|| std::array::from_fn(|at| text.get(at).copied().unwrap_or(0)));
    let bits = (u128::from_le_bytes(bytes) | FOLD) & ((1 << (8 * len)) - 1);
    bits as u64 ^ ((bits >> 64) as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

/// If all that a pattern could cover around `at` is one byte, returns the first position where that may end.
#[inline]
fn end_of_run(text: &[u8], at: usize) -> usize {
    let Some(rest @ [first, ..]) = text.get(at.saturating_sub(LONGEST + 1)..) else { return 0 };
    let same = [*first; 8];
    let len = 8 * rest.as_chunks().0.iter().take_while(|&&chunk| chunk == same).count();
    (text.len() - rest.len() + len).saturating_sub(LONGEST + 1)
}

impl Mpm {
    /// Returns `None` if there are no patterns.
    pub fn new(patterns: &[Pattern<'_>]) -> Result<Option<Self>> {
        let mut mpm = Mpm {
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
            // Many patterns start alike, and padding is everywhere. So each takes a key that is varied and still free.
            let drawback = |&at: &usize| {
                let key_bytes = &bytes[at..at + len];
                let repeats = key_bytes.windows(2).filter(|pair| pair[0] == pair[1]).count();
                (repeats * 2 >= len, mpm.first.contains_key(&key(key_bytes, len)), repeats)
            };
            let offset = (0..=bytes.len() - len).min_by_key(drawback).unwrap_or(0);
            for &(flag, at) in grams {
                let gram: [u8; GRAM] = std::array::from_fn(|i| bytes[offset + at + i] | FOLD as u8);
                mpm.flags[slot(&gram)] |= 1 << flag;
            }
            let next = mpm.first.insert(key(&bytes[offset..], len), mpm.entries.len() as u32);
            mpm.entries.push(Entry { offset: offset as u8, next, ..entry });
        }
        if !short.is_empty() {
            let automaton = AhoCorasick::builder()
                .ascii_case_insensitive(true)
                .build(short.iter().map(|it| &it.bytes[..it.len.into()]));
            mpm.short = Some((automaton.map_err(|error| Error::new("the rules", error))?, short));
        }
        Ok((!patterns.is_empty()).then_some(mpm))
    }

    /// Calls `found` with the ID and the range of every occurrence, in no particular order. In a long run of one
    /// byte, it leaves out those in the middle, and those at the start of the text.
    pub fn scan(&self, text: &[u8], mut found: impl FnMut(u32, Range<usize>)) {
        if let Some((automaton, entries)) = &self.short {
            for candidate in automaton.find_overlapping_iter(text) {
                let entry = &entries[candidate.pattern().as_usize()];
                if let Some(place) = entry.place(text, candidate.start()) {
                    found(entry.id, place);
                }
            }
        }
        let mut folded = [0; PIECE + OVERLAP + GRAM];
        let mut flags = [0; PIECE + OVERLAP];
        // The positions before this need no look, since they are in the middle of a run.
        let mut resume = 0;
        for start in (0..text.len().saturating_sub(GRAM - 1)).step_by(PIECE) {
            if start + PIECE <= resume {
                continue;
            }
            let rest = &text[start..];
            // Stale bytes after the end of the text can only cause a needless comparison.
            folded.iter_mut().zip(rest).for_each(|(folded, byte)| *folded = byte | FOLD as u8);
            let len = rest.len().min(PIECE).next_multiple_of(16);
            self.look_up_grams(&folded, &mut flags[..len + OVERLAP]);
            let mut words = [0; PIECE / 8];
            let any = combine(&flags, &mut words[..len / 8]);
            for word in bits(any) {
                let at = start + 8 * word;
                let has_equal_flags = words[word] == (words[word] & 0xff) * EACH_BYTE;
                if at >= resume && has_equal_flags {
                    resume = end_of_run(text, at);
                }
                if at + 8 <= resume {
                    continue;
                }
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

    /// Compares the patterns whose key of `len` bytes occurs at `at`.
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
            if let Some(place) = entry.place(text, at) {
                found(entry.id, place);
            }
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

    #[test]
    fn a_run_hides_no_pattern_and_is_not_reported_at_every_byte() {
        let patterns = [&[0; 4][..], &[0; 32], b"x\0\0\0\0\0", b"\0\0\0\0\0\0y"];
        let patterns: Vec<_> = patterns
            .iter()
            .zip(0..)
            .map(|(bytes, id)| Pattern { bytes, nocase: false, id })
            .collect();
        let mpm = Mpm::new(&patterns).unwrap().unwrap();
        for len in 32..1200 {
            let mut counts = [0; 4];
            mpm.scan(&[&b"x"[..], &vec![0; len], b"y"].concat(), |id, _| counts[id as usize] += 1);
            assert!(counts.iter().all(|count| (1..100).contains(count)), "{len}: {counts:?}");
        }
    }

    #[test]
    fn a_run_is_skipped_even_if_only_a_long_pattern_matches_it() {
        let pattern = Pattern { bytes: &[b'A'; 20], nocase: false, id: 0 };
        let mut count = 0;
        Mpm::new(&[pattern]).unwrap().unwrap().scan(&[b'A'; 1448], |_, _| count += 1);
        assert!((1..100).contains(&count), "{count}");
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: proptest::test_runner::RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn finds_what_a_naive_search_finds(
            text in letters(0..1200),
            pieces in prop::collection::vec((0..1200usize, 1..=LONGEST, any::<bool>()), 1..40),
            others in prop::collection::vec(letters(1..16), 1..20),
        ) {
            let pieces = pieces.iter().filter_map(|&(at, len, nocase)| Some((text.get(at..at + len)?, nocase)));
            let all = pieces.chain(others.iter().map(|bytes| (&bytes[..], bytes.len() % 2 == 0)));
            let patterns: Vec<_> = all.zip(0..).map(|((bytes, nocase), id)| Pattern { bytes, nocase, id }).collect();
            let mut fast = Vec::new();
            let mut naive = Vec::new();
            Mpm::new(&patterns).unwrap().unwrap().scan(&text, |id, place| fast.push((id, place.start)));
            for Pattern { bytes, nocase, id } in patterns {
                let is_there = |there: &[u8]| there == bytes || (nocase && there.eq_ignore_ascii_case(bytes));
                naive.extend(text.windows(bytes.len()).enumerate().filter(|it| is_there(it.1)).map(|it| (id, it.0)));
            }
            fast.sort();
            prop_assert_eq!(fast, naive);
        }
    }
}
