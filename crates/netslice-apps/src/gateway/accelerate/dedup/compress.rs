//! The sender's side of deduplication: finds bytes that were sent before.
//!
//! A Gear rolling hash picks anchors by content. An index maps each anchor to its place in the log,
//! and a match is then extended byte by byte in both directions.

use super::log::{BLOCK, ByteLog};
use super::{HAS_REFERENCES, HEADER, MARK, MAX_HEADERS, POSITION_BITS, Reference, SweepBudget};
use crate::common::mix::mix;
use netslice::wire::header::Ethernet;
use netslice::{Frame, Time, cache};

const LEAST_PAYLOAD: usize = 64;
/// The window of the rolling hash, and the shortest match that is used.
const WINDOW: usize = 32;
/// A window whose hash is below this is an anchor, which is one in 128.
const ANCHOR: u64 = 1 << 57;
const MAX_REFERENCES: usize = 255;
/// An index entry has this many low bits of a position. Its other bits are a tag from the hash.
const ENTRY_BITS: u32 = 40;
const ENTRY_POSITION: u64 = (1 << ENTRY_BITS) - 1;

/// A pseudo-random word for each byte value.
static GEAR: [u64; 256] = {
    let mut gear = [0; 256];
    let mut byte = 0;
    while byte < gear.len() {
        gear[byte] = mix(byte as u64);
        byte += 1;
    }
    gear
};

/// A window that the hash has picked: its end in the payload, and its slot and tag in the index.
#[derive(Clone, Copy)]
struct Anchor {
    end: usize,
    slot: usize,
    tag: u64,
}

/// The sender's log and index for one tunnel.
pub struct Compressor {
    log: ByteLog,
    /// Limits how much of the log a peer's acknowledgements can make us walk over.
    ack_budget: SweepBudget,
    index: Box<[u64]>,
    /// The end of the last run that the receiver has acknowledged.
    reported: u64,
    /// The position of the next payload's match, if it continues the previous packet's.
    expected: Option<u64>,
    anchors: Vec<Anchor>,
    /// The current packet's references, each with its start in the payload.
    references: Vec<(usize, Reference)>,
    body: Vec<u8>,
}

/// The length of the common prefix, compared 32 bytes at a time where possible.
fn common_prefix(a: &[u8], b: &[u8]) -> usize {
    let words = a.as_chunks::<32>().0.iter().zip(b.as_chunks::<32>().0);
    let whole = 32 * words.take_while(|(a, b)| a == b).count();
    whole + a[whole..].iter().zip(&b[whole..]).take_while(|(a, b)| a == b).count()
}

fn common_suffix(a: &[u8], b: &[u8]) -> usize {
    a.iter().rev().zip(b.iter().rev()).take_while(|(a, b)| a == b).count()
}

impl Compressor {
    pub fn new(size: u64) -> Self {
        Compressor {
            log: ByteLog::new(size),
            ack_budget: SweepBudget::new(size),
            index: cache::table((size / BLOCK).max(1) as usize, || 0),
            reported: 0,
            expected: None,
            anchors: Vec::with_capacity(Frame::MAX_LEN / WINDOW + 1),
            references: Vec::with_capacity(MAX_REFERENCES),
            body: Vec::with_capacity(Frame::MAX_LEN),
        }
    }

    /// Stops referring to anything, because the receiver has lost its cache.
    pub fn forget(&mut self) {
        self.log.forget();
        self.reported = self.log.top();
    }

    /// Marks the ranges of the log that a report acknowledges. `runs` is a 64-bit start position, and
    /// then a 32-bit gap and a 32-bit length for each range, both in blocks.
    pub fn confirm(&mut self, runs: &[u8], now: Time) {
        let Some((first, runs)) = runs.split_first_chunk() else { return };
        let mut end = u64::from_be_bytes(*first).min(self.log.top());
        for &run in runs.as_chunks().0 {
            let run = u64::from_be_bytes(run);
            let start = end + (run >> 32) * BLOCK;
            end = start + u64::from(run as u32) * BLOCK;
            let in_log = end.min(self.log.top()).saturating_sub(start.max(self.log.oldest()));
            if !self.ack_budget.spend(in_log, now) {
                return;
            }
            self.log.confirm(start..end);
            self.reported = self.reported.max(end.min(self.log.top()));
        }
    }

    /// Whether the receiver has acknowledged the byte that ends at `position`.
    #[inline]
    fn is_acknowledged(&self, position: u64) -> bool {
        !self.log.before(position, 1).is_empty()
    }

    /// The oldest position to refer to. It leaves a margin, since the receiver's log may have moved
    /// on by the time that a late packet arrives.
    fn oldest(&self) -> u64 {
        (self.log.top() + self.log.size() / 16).saturating_sub(self.log.size())
    }

    /// Whether `position` is in the newer half of the log. Older bytes are indexed again where they
    /// recur, so that they outlive their first copy.
    fn is_young(&self, position: u64) -> bool {
        self.log.top().saturating_sub(position) < self.log.size() / 2
    }

    /// The end of the last reference in the payload.
    fn matched_end(&self) -> usize {
        self.references.last().map_or(0, |(start, reference)| start + reference.len)
    }

    /// Adds a reference if the bytes around `at` in the payload match those around `position` in
    /// the log.
    fn try_match(&mut self, payload: &[u8], at: usize, position: u64) {
        let matched_end = self.matched_end();
        let Some(room) = position.checked_sub(self.oldest()) else { return };
        if at < matched_end || self.references.len() == MAX_REFERENCES {
            return;
        }
        let before = self.log.before(position, (at - matched_end).min(room as usize));
        let back = common_suffix(before, &payload[..at]);
        let len =
            back + common_prefix(self.log.after(position, payload.len() - at), &payload[at..]);
        if len >= WINDOW {
            let distance = self.log.top() - (position - back as u64);
            self.references
                .push((at - back, Reference { skip: at - back - matched_end, len, distance }));
        }
    }

    fn pick_anchors(&mut self, payload: &[u8]) {
        let index = &self.index;
        let anchors = &mut self.anchors;
        let mut pick = |end: usize, hash: u64| {
            let hash = mix(hash);
            let slot = ((u128::from(hash) * index.len() as u128) >> 64) as usize;
            cache::prefetch(&index[slot]);
            anchors.push(Anchor { end, slot, tag: hash << ENTRY_BITS });
        };
        let mut hash = 0u64;
        let mut last = 0;
        for (at, &byte) in payload.iter().enumerate() {
            hash = (hash << 2).wrapping_add(GEAR[usize::from(byte)]);
            if hash < ANCHOR && at + 1 >= last + WINDOW {
                last = at + 1;
                pick(last, hash);
            }
        }
        // A payload of one repeated byte has a single hash, which is unlikely to be an anchor.
        if last == 0 {
            pick(payload.len(), hash);
        }
    }

    /// Tries a match at each anchor, and updates the index.
    fn search(&mut self, payload: &[u8]) {
        self.anchors.clear();
        self.pick_anchors(payload);
        let top = self.log.top();
        for at in 0..self.anchors.len() {
            let Anchor { end, slot, tag } = self.anchors[at];
            let entry = self.index[slot];
            let known = top.checked_sub(top.wrapping_sub(entry) & ENTRY_POSITION);
            if entry & !ENTRY_POSITION == tag
                && let Some(position) = known
            {
                self.try_match(payload, end, position);
                // An entry that the receiver has, or may acknowledge soon, is more useful than a
                // new one.
                if self.is_young(position)
                    && (position > self.reported || self.is_acknowledged(position))
                {
                    continue;
                }
            }
            self.index[slot] = tag | ((top + end as u64) & ENTRY_POSITION);
        }
    }

    /// Logs an IP packet's payload, and replaces repeats with references. Returns the bytes saved.
    pub fn compress(&mut self, frame: &mut Frame) -> usize {
        let start = frame.packet().map_or(0, |packet| packet.payload_offset());
        let headers = start.saturating_sub(Ethernet::LEN).min(MAX_HEADERS) & !3;
        if frame.len() < Ethernet::LEN + headers + LEAST_PAYLOAD || frame.prepend(HEADER).is_err() {
            return 0;
        }
        let top = self.log.top();
        let packet = &frame[Ethernet::LEN + HEADER..];
        let payload = &packet[headers..];
        self.references.clear();
        if let Some(position) = self.expected {
            self.try_match(payload, 0, position);
        }
        let is_whole = self.matched_end() == payload.len();
        let is_young = self.expected.is_some_and(|position| self.is_young(position));
        if !is_whole || !is_young {
            self.search(payload);
        }
        self.expected = match self.references.last() {
            Some((_, last)) if self.matched_end() == payload.len() => {
                Some(top - last.distance + last.len as u64)
            }
            _ => None,
        };
        self.log.write(top, payload);

        let mut word = MARK | (headers as u64 / 4) << POSITION_BITS | top;
        let mut saved = 0;
        if let Some((_, first)) = self.references.first_mut() {
            first.skip += headers;
            self.write_body(packet);
            word |= HAS_REFERENCES;
            saved = packet.len() - self.body.len();
            frame.truncate(Ethernet::LEN + HEADER + self.body.len());
            frame[Ethernet::LEN + HEADER..].copy_from_slice(&self.body);
        }
        frame[Ethernet::LEN..][..HEADER].copy_from_slice(&word.to_be_bytes());
        saved
    }

    fn write_body(&mut self, mut packet: &[u8]) {
        self.body.clear();
        self.body.push(self.references.len() as u8);
        self.body.extend(self.references.iter().flat_map(|(_, reference)| reference.to_bytes()));
        for (_, Reference { skip, len, .. }) in &self.references {
            self.body.extend_from_slice(&packet[..*skip]);
            packet = &packet[skip + len..];
        }
        self.body.extend_from_slice(packet);
    }
}
