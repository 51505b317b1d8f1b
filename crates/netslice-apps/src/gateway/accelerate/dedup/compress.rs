//! The sender's side of deduplication: finds bytes that were sent before.
//!
//! A Gear rolling hash picks anchors by content. An index maps each anchor to its place in the log,
//! and a match is then extended byte by byte in both directions.

use super::cache::SenderCache;
use super::log::{ChunkWriter, Place};
use super::{HAS_REFERENCES, HEADER, HEADERS_SHIFT, IS_LOGGED, MARK, MAX_HEADERS, Reference};
use crate::common::mix::mix;
use netslice::wire::header::Ethernet;
use netslice::{Frame, Time, cache};
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

const LEAST_PAYLOAD: usize = 64;
/// The window of the rolling hash, and the shortest match that is used.
const WINDOW: usize = 32;
/// A window whose hash is below this is an anchor, which is one in 128.
const ANCHOR: u64 = 1 << 57;
const MAX_REFERENCES: usize = 255;
/// How many bytes of the log are read and compared at a time.
const PIECE: usize = 512;
/// A slice that has got no chunk tries again after this long.
const CHUNK_RETRY: Duration = Duration::from_millis(1);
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

/// The sender's state for one sequence space.
pub struct Compressor {
    space: u8,
    /// Where the next payload goes, if the space has a chunk with room.
    next_position: Option<u64>,
    next_chunk_try: Time,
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
    pub fn new(space: u8) -> Self {
        Compressor {
            space,
            next_position: None,
            next_chunk_try: Time::default(),
            expected: None,
            anchors: Vec::with_capacity(Frame::MAX_LEN / WINDOW + 1),
            references: Vec::with_capacity(MAX_REFERENCES),
            body: Vec::with_capacity(Frame::MAX_LEN),
        }
    }

    /// Starts on a run of packets. With `overtaken_until`, other slices' packets may overtake these
    /// until then.
    pub fn start<'a>(
        &'a mut self,
        cache: &'a SenderCache,
        now: Time,
        overtaken_until: Option<Time>,
    ) -> Compression<'a> {
        // A slice that has been idle leaves its old chunk, which would not last long.
        let position = self.next_position.filter(|&position| cache.is_young(position));
        let chunk = position.and_then(|position| cache.log.lock(cache.place(position)));
        self.next_position = position.filter(|_| chunk.is_some());
        Compression {
            state: self,
            cache,
            chunk,
            now,
            overtaken_until,
            position: 0,
            is_logged: false,
        }
    }

    /// The end of the last reference in the payload.
    fn matched_end(&self) -> usize {
        self.references.last().map_or(0, |(start, reference)| start + reference.len)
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

/// Compresses one run of packets.
pub struct Compression<'a> {
    state: &'a mut Compressor,
    cache: &'a SenderCache,
    chunk: Option<ChunkWriter<'a>>,
    now: Time,
    overtaken_until: Option<Time>,
    /// The position of the current payload, and whether it goes in the log there.
    position: u64,
    is_logged: bool,
}

impl Compression<'_> {
    /// Finds the position for a payload of `len` bytes, in a new chunk if need be.
    fn make_room(&mut self, len: usize) {
        let chunk_len = self.cache.log.chunk_len();
        let state = &mut *self.state;
        // The last byte of a chunk stays free, so that the next position is still within it.
        let fits = |position: u64| position as usize % chunk_len + len < chunk_len;
        if !state.next_position.is_some_and(fits) && fits(0) && self.now >= state.next_chunk_try {
            self.chunk = None;
            (self.chunk, state.next_position) =
                self.cache.take_chunk(state.space, self.now).unzip();
            if self.chunk.is_none() {
                state.next_chunk_try = self.now + CHUNK_RETRY;
            }
        }
        let position = state.next_position.filter(|&position| fits(position));
        self.is_logged = position.is_some();
        self.position = position.unwrap_or_else(|| self.cache.top());
    }

    /// How many bytes at the start of `bytes` the log has at `place`.
    fn matching_after(&self, mut place: Place, bytes: &[u8]) -> usize {
        let mut logged = [0; PIECE];
        let mut len = 0;
        for piece in bytes.chunks(PIECE) {
            let logged = &mut logged[..self.cache.log.present_after(place, piece.len())];
            let is_valid = self.cache.log.read(place, logged);
            let same = if is_valid { common_prefix(logged, piece) } else { 0 };
            len += same;
            place.offset += same;
            if same < PIECE {
                break;
            }
        }
        len
    }

    /// How many bytes at the end of `bytes` the log has before `place`.
    fn matching_before(&self, mut place: Place, bytes: &[u8]) -> usize {
        let mut logged = [0; PIECE];
        let mut len = 0;
        for piece in bytes.rchunks(PIECE) {
            let logged = &mut logged[..self.cache.log.present_before(place, piece.len())];
            place.offset -= logged.len();
            let is_valid = self.cache.log.read(place, logged);
            let same = if is_valid { common_suffix(logged, piece) } else { 0 };
            len += same;
            if same < PIECE {
                break;
            }
        }
        len
    }

    /// Adds a reference if the bytes around `at` in the payload match those around `position` in
    /// the log.
    fn try_match(&mut self, payload: &[u8], at: usize, position: u64) {
        let matched_end = self.state.matched_end();
        if at < matched_end || self.state.references.len() == MAX_REFERENCES {
            return;
        }
        let place = self.cache.place(position);
        if self.cache.is_about_to_go(place) {
            return;
        }
        let back = self.matching_before(place, &payload[matched_end..at]);
        let len = back + self.matching_after(place, &payload[at..]);
        let distance = self.position as i64 - (position - back as u64) as i64;
        if len < WINDOW || distance.abs() > Reference::MAX_DISTANCE {
            return;
        }
        if let Some(time) = self.overtaken_until {
            self.cache.protect(place, time);
        }
        let reference = Reference { skip: at - back - matched_end, len, distance };
        self.state.references.push((at - back, reference));
    }

    fn pick_anchors(&mut self, payload: &[u8]) {
        let index = &self.cache.index;
        let anchors = &mut self.state.anchors;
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
        self.state.anchors.clear();
        self.pick_anchors(payload);
        let cache = self.cache;
        let top = cache.top();
        for at in 0..self.state.anchors.len() {
            let Anchor { end, slot, tag } = self.state.anchors[at];
            let entry = cache.index[slot].load(Relaxed);
            let known = top.checked_sub(top.wrapping_sub(entry) & ENTRY_POSITION);
            if entry & !ENTRY_POSITION == tag
                && let Some(position) = known
            {
                self.try_match(payload, end, position);
                // An entry that the receiver has, or may acknowledge soon, is more useful than a
                // new one.
                if cache.is_young(position) && cache.is_or_will_be_acknowledged(position) {
                    continue;
                }
            }
            if self.is_logged {
                let position = self.position + end as u64;
                cache.index[slot].store(tag | (position & ENTRY_POSITION), Relaxed);
            }
        }
    }

    fn find_references(&mut self, payload: &[u8]) {
        self.state.references.clear();
        if let Some(position) = self.state.expected {
            self.try_match(payload, 0, position);
        }
        let is_whole = self.state.matched_end() == payload.len();
        let is_young = self.state.expected.is_some_and(|position| self.cache.is_young(position));
        if !is_whole || !is_young {
            self.search(payload);
        }
        self.state.expected = match self.state.references.last() {
            Some((_, last)) if self.state.matched_end() == payload.len() => {
                self.position.checked_add_signed(last.len as i64 - last.distance)
            }
            _ => None,
        };
    }

    /// Logs an IP packet's payload, and replaces repeats with references. Returns the bytes saved.
    pub fn compress(&mut self, frame: &mut Frame) -> usize {
        let start = frame.packet().map_or(0, |packet| packet.payload_offset());
        let headers = start.saturating_sub(Ethernet::LEN).min(MAX_HEADERS) & !3;
        if frame.len() < Ethernet::LEN + headers + LEAST_PAYLOAD || frame.prepend(HEADER).is_err() {
            return 0;
        }
        let packet = &frame[Ethernet::LEN + HEADER..];
        let payload = &packet[headers..];
        self.make_room(payload.len());
        self.find_references(payload);

        let mut word = MARK | (headers as u64 / 4) << HEADERS_SHIFT | self.position;
        if let Some(chunk) = self.chunk.as_mut().filter(|_| self.is_logged) {
            chunk.write(self.position as usize % self.cache.log.chunk_len(), payload);
            self.state.next_position = Some(self.position + payload.len() as u64);
            word |= IS_LOGGED;
        }
        let mut saved = 0;
        if let Some((_, first)) = self.state.references.first_mut() {
            first.skip += headers;
            self.state.write_body(packet);
            word |= HAS_REFERENCES;
            let body = &self.state.body;
            saved = packet.len() - body.len();
            frame.truncate(Ethernet::LEN + HEADER + body.len());
            frame[Ethernet::LEN + HEADER..].copy_from_slice(body);
        }
        frame[Ethernet::LEN..][..HEADER].copy_from_slice(&word.to_be_bytes());
        saved
    }
}
