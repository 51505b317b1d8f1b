//! The receiver's side of deduplication: resolves references, and reports what the log has.

use super::log::{ByteLog, ChunkWriter};
use super::{HAS_REFERENCES, HEADER, HEADERS_SHIFT, IS_LOGGED, POSITION, Reference};
use netslice::wire::header::Ethernet;
use netslice::{Context, Frame};
use std::collections::VecDeque;

/// Each range is acknowledged in this many reports, since reports can be lost too.
const REPEATS: u8 = 4;
const MAX_RANGES: usize = 64;

/// Bytes of one chunk that have arrived without a gap.
struct Arrived {
    position: u64,
    len: usize,
    reports_left: u8,
}

/// The receiver's state for one sequence space.
pub struct Decompressor {
    /// The latest ranges, oldest first.
    ranges: VecDeque<Arrived>,
}

impl Decompressor {
    pub fn new() -> Self {
        Decompressor { ranges: VecDeque::with_capacity(MAX_RANGES) }
    }

    pub fn reset(&mut self) {
        self.ranges.clear();
    }

    /// Whether some bytes have not been in all their reports yet.
    pub fn has_unreported(&self) -> bool {
        self.ranges.back().is_some_and(|range| range.reports_left > 0)
    }

    /// Whether so many ranges are new that the oldest would soon be forgotten unreported.
    pub fn has_many_new(&self) -> bool {
        let mut newest = self.ranges.iter().rev();
        newest.nth(MAX_RANGES / usize::from(REPEATS)).is_some_and(|it| it.reports_left == REPEATS)
    }

    /// Appends the position and the length of each range that is to be acknowledged.
    pub fn report(&mut self, out: &mut Vec<u8>) {
        for range in self.ranges.iter_mut().filter(|range| range.reports_left > 0) {
            out.extend(range.position.to_be_bytes());
            out.extend((range.len as u32).to_be_bytes());
            range.reports_left -= 1;
        }
    }

    /// Notes a payload at `offset` in its chunk. Returns the length of the range that it ends.
    fn record(&mut self, position: u64, offset: usize, len: usize) -> usize {
        if let Some(last) = self.ranges.back_mut()
            && last.position + last.len as u64 == position
            && offset > 0
        {
            last.len += len;
            last.reports_left = REPEATS;
            return last.len;
        }
        if self.ranges.len() == MAX_RANGES {
            self.ranges.pop_front();
        }
        self.ranges.push_back(Arrived { position, len, reports_left: REPEATS });
        len
    }

    /// Starts on a run of packets, whose sender's epoch is the log's `era`.
    pub fn start<'a>(&'a mut self, log: &'a ByteLog, era: u32) -> Decompression<'a> {
        Decompression { state: self, log, era, chunk: None }
    }
}

/// Decompresses one run of packets.
pub struct Decompression<'a> {
    state: &'a mut Decompressor,
    log: &'a ByteLog,
    era: u32,
    /// The chunk of the last payload.
    chunk: Option<ChunkWriter<'a>>,
}

impl Decompression<'_> {
    /// Copies the bytes of a reference to `out`, and returns whether the log had them.
    fn resolve(&self, reference: Reference, position: u64, out: &mut [u8]) -> bool {
        let Some(source) = position.checked_add_signed(-reference.distance) else { return false };
        let place = self.log.place(self.era, source);
        self.log.present_after(place, out.len()) == out.len() && self.log.read(place, out)
    }

    /// Copies the literal bytes and the referenced bytes into a new frame.
    fn rebuild(
        &self,
        frame: &Frame,
        position: u64,
        cx: &mut Context,
    ) -> Result<Frame, &'static str> {
        let (&count, rest) = frame[Ethernet::LEN + HEADER..].split_first().ok_or("malformed")?;
        let (table, mut literal) =
            rest.split_at_checked(usize::from(count) * Reference::LEN).ok_or("malformed")?;
        let references = table.as_chunks().0.iter().map(Reference::from_bytes);
        let skipped: usize = references.clone().map(|reference| reference.skip).sum();
        let copied: usize = references.clone().map(|reference| reference.len).sum();
        if skipped > literal.len() || literal.len() + copied > 0xffff {
            return Err("malformed");
        }
        let mut whole =
            cx.alloc_like(frame, Ethernet::LEN + literal.len() + copied).ok_or("no_buffer")?;
        let mut at = Ethernet::LEN;
        for reference in references {
            let before = literal.split_off(..reference.skip).unwrap_or_default();
            whole[at..][..before.len()].copy_from_slice(before);
            at += before.len();
            if !self.resolve(reference, position, &mut whole[at..][..reference.len]) {
                cx.consume(whole);
                return Err("not_cached");
            }
            at += reference.len;
        }
        whole[at..].copy_from_slice(literal);
        Ok(whole)
    }

    /// Restores the packet and logs its payload. The caller still has to write the Ethernet header.
    pub fn decompress(&mut self, frame: &mut Frame, cx: &mut Context) -> Result<(), &'static str> {
        let word = u64::from_be_bytes(*frame[Ethernet::LEN..].first_chunk().ok_or("malformed")?);
        let position = word & POSITION;
        let headers = 4 * (word >> HEADERS_SHIFT & 63) as usize;
        if word & HAS_REFERENCES == 0 {
            frame.trim_front(HEADER);
        } else {
            let whole = self.rebuild(frame, position, cx)?;
            cx.consume(std::mem::replace(frame, whole));
        }
        let payload = frame.get(Ethernet::LEN + headers..).ok_or("malformed")?;
        if word & IS_LOGGED != 0 { self.log_payload(position, payload) } else { Ok(()) }
    }

    fn log_payload(&mut self, position: u64, payload: &[u8]) -> Result<(), &'static str> {
        let place = self.log.place(self.era, position);
        let end = place.offset + payload.len();
        if end > self.log.chunk_len() {
            return Err("malformed");
        }
        if !self.chunk.as_ref().is_some_and(|chunk| chunk.contains(place)) {
            self.chunk = None;
            self.chunk = self.log.claim(place);
        }
        // A packet that comes after its chunk has been reused is delivered all the same.
        let Some(chunk) = &mut self.chunk else { return Ok(()) };
        chunk.write(place.offset, payload);
        let range_len = self.state.record(position, place.offset, payload.len());
        chunk.confirm_from(end - range_len..end, place.offset);
        Ok(())
    }
}
