//! Puts the segments of one direction of a TCP connection in order.

use std::ops::Range;

/// The most bytes and segments that wait for a gap to be filled. With more, the gap is given up.
const MAX_EARLY_BYTES: usize = 8 << 20;
const MAX_EARLY_SEGMENTS: usize = 4096;
/// A sequence number that is further than this from the expected one is not part of the stream.
const WINDOW: u32 = 1 << 26;

/// What comes next in a stream.
pub enum Piece<'data> {
    Bytes(&'data [u8]),
    Gap,
}

/// A segment that has come before its turn.
struct Early {
    sequence: u32,
    /// Where its data is in `early_bytes`.
    data: Range<usize>,
    is_last: bool,
}

#[derive(Default)]
pub struct Sequencer {
    /// The next sequence number that the stream expects.
    next: Option<u32>,
    /// In the order of their sequence numbers.
    early: Vec<Early>,
    early_bytes: Vec<u8>,
    pub has_ended: bool,
}

impl Sequencer {
    pub fn memory(&self) -> usize {
        self.early_bytes.capacity() + self.early.capacity() * size_of::<Early>()
    }

    /// How far `sequence` lies beyond the next expected byte. That is negative for a retransmission.
    pub fn ahead(&self, sequence: u32) -> i32 {
        self.next.map_or(0, |next| sequence.wrapping_sub(next) as i32)
    }

    pub fn is_in_window(&self, sequence: u32) -> bool {
        self.ahead(sequence).unsigned_abs() <= WINDOW
    }

    /// Takes a segment whose data begins at `sequence`. Bytes that have been delivered are never replaced.
    pub fn add(
        &mut self,
        sequence: u32,
        data: &[u8],
        is_last: bool,
        deliver: &mut impl FnMut(Piece<'_>),
    ) {
        self.next.get_or_insert(sequence);
        let ahead = self.ahead(sequence);
        if self.has_ended || !self.is_in_window(sequence) {
            return;
        }
        if ahead <= 0 {
            self.append(sequence, data, is_last, deliver);
            return self.release(None, deliver);
        }
        if data.is_empty() && !is_last {
            return;
        }
        let start = self.early_bytes.len();
        self.early_bytes.extend_from_slice(data);
        let place = self.early.partition_point(|other| self.ahead(other.sequence) <= ahead);
        self.early.insert(place, Early { sequence, data: start..self.early_bytes.len(), is_last });
        if self.early_bytes.len() > MAX_EARLY_BYTES || self.early.len() > MAX_EARLY_SEGMENTS {
            self.flush(deliver);
        }
    }

    /// Frees the bytes of the segments that have been delivered, once they are the greater part.
    fn compact(&mut self) {
        let waiting: usize = self.early.iter().map(|segment| segment.data.len()).sum();
        if 2 * waiting > self.early_bytes.len() {
            return;
        }
        let mut kept = Vec::with_capacity(waiting);
        for Early { data, .. } in &mut self.early {
            kept.extend_from_slice(&self.early_bytes[data.clone()]);
            *data = kept.len() - data.len()..kept.len();
        }
        self.early_bytes = kept;
        self.early.shrink_to(2 * self.early.len());
    }

    /// Skips the gaps that the receiver has acknowledged, since those bytes will not be sent again.
    pub fn acknowledge(&mut self, sequence: u32, deliver: &mut impl FnMut(Piece<'_>)) {
        if !self.is_in_window(sequence) && !self.has_ended {
            // More than a window has been missed.
            self.flush(deliver);
            deliver(Piece::Gap);
            self.next = Some(sequence);
        } else if !self.early.is_empty() && self.ahead(sequence) > 0 {
            self.release(Some(sequence), deliver);
        }
    }

    /// Delivers all that waits, across its gaps, and frees its memory.
    pub fn flush(&mut self, deliver: &mut impl FnMut(Piece<'_>)) {
        self.release(self.early.last().map(|last| last.sequence), deliver);
        self.early = Vec::new();
        self.early_bytes = Vec::new();
    }

    /// Delivers the segments that are now in order, and those that begin no later than `skipped_to`.
    fn release(&mut self, skipped_to: Option<u32>, deliver: &mut impl FnMut(Piece<'_>)) {
        if self.early.is_empty() {
            return;
        }
        let bytes = std::mem::take(&mut self.early_bytes);
        let mut released = 0;
        while let Some(&Early { sequence, ref data, is_last }) = self.early.get(released)
            && self.ahead(sequence) <= skipped_to.map_or(0, |end| self.ahead(end).max(0))
        {
            let data = &bytes[data.clone()];
            self.append(sequence, data, is_last, deliver);
            released += 1;
        }
        self.early.drain(..released);
        self.early_bytes = bytes;
        if released > 0 {
            self.compact();
        }
    }

    fn append(
        &mut self,
        sequence: u32,
        data: &[u8],
        is_last: bool,
        deliver: &mut impl FnMut(Piece<'_>),
    ) {
        let ahead = self.ahead(sequence);
        let Some(new) = data.get(ahead.min(0).unsigned_abs() as usize..) else { return };
        if self.has_ended {
            return;
        }
        if ahead > 0 {
            deliver(Piece::Gap);
        }
        if !new.is_empty() {
            deliver(Piece::Bytes(new));
        }
        self.next = Some(sequence.wrapping_add(data.len() as u32));
        self.has_ended = is_last;
    }
}
