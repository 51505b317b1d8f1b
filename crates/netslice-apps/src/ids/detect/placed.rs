//! Finds patterns of under four bytes that can only be at a few positions of a message.
//!
//! One byte is read at each such position, and a bitmap says whether any pattern begins with it there.

use crate::ids::rules::Content;
use std::ops::Range;

struct Pattern {
    /// The bytes, of which only `len` count.
    bytes: [u8; 3],
    len: usize,
    nocase: bool,
    rule: u32,
}

/// The patterns that may begin at one position.
struct Position {
    at: i64,
    first_bytes: [u64; 4],
    patterns: Vec<Pattern>,
}

#[derive(Default)]
pub struct PlacedPatterns {
    /// In ascending order.
    positions: Vec<Position>,
}

impl PlacedPatterns {
    /// Adds a content of one to three bytes that must lie within `place`.
    pub fn add(&mut self, content: &Content, place: Range<i64>, rule: u32) {
        let needle = content.finder.needle();
        let bytes = std::array::from_fn(|at| needle.get(at).copied().unwrap_or(0));
        let cases = [bytes[0].to_ascii_lowercase(), bytes[0].to_ascii_uppercase()];
        for at in place.start..=place.end - needle.len() as i64 {
            let index = self.positions.partition_point(|it| it.at < at);
            if self.positions.get(index).is_none_or(|it| it.at != at) {
                let position = Position { at, first_bytes: [0; 4], patterns: Vec::new() };
                self.positions.insert(index, position);
            }
            let position = &mut self.positions[index];
            for first in cases {
                position.first_bytes[usize::from(first / 64)] |= 1 << (first % 64);
            }
            let pattern = Pattern { bytes, len: needle.len(), nocase: content.nocase, rule };
            position.patterns.push(pattern);
        }
    }

    /// Calls `found` for each occurrence. `start` is the position of `text` in its message.
    #[inline]
    pub fn scan(&self, text: &[u8], start: i64, mut found: impl FnMut(u32, Range<usize>)) {
        let first = self.positions.partition_point(|it| it.at < start);
        for position in &self.positions[first..] {
            let at = (position.at - start) as usize;
            let Some(&byte) = text.get(at) else { return };
            if position.first_bytes[usize::from(byte / 64)] >> (byte % 64) & 1 == 0 {
                continue;
            }
            for pattern in &position.patterns {
                let Some(there) = text.get(at..at + pattern.len) else { continue };
                let is_equal = |(ours, theirs): (&u8, &u8)| {
                    ours == theirs || (pattern.nocase && ours.eq_ignore_ascii_case(theirs))
                };
                if pattern.bytes.iter().zip(there).all(is_equal) {
                    found(pattern.rule, at..at + pattern.len);
                }
            }
        }
    }
}
