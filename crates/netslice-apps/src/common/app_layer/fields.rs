//! The buffers of one message.

use super::{Buffer, BufferSet};
use std::ops::Range;

/// What follows the inspected bytes.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum BufferEnd {
    /// More bytes may follow.
    Open,
    /// More bytes follow, but they will not be seen together with these.
    Cut,
    /// The packet or message ends here.
    Final,
}

/// The bytes that a rule is evaluated on.
#[derive(Clone, Copy)]
pub struct InspectedBytes<'a> {
    pub bytes: &'a [u8],
    /// How many bytes of the message precede `bytes`.
    pub before: i64,
    pub end: BufferEnd,
}

impl<'a> InspectedBytes<'a> {
    pub fn whole(bytes: &'a [u8]) -> Self {
        InspectedBytes { bytes, before: 0, end: BufferEnd::Final }
    }
}

#[derive(Clone, Copy)]
struct Span {
    buffer: Buffer,
    start: u32,
    stop: u32,
    before: u32,
    end: BufferEnd,
}

/// A buffer may occur several times, as each certificate of a chain does.
#[derive(Default)]
pub struct Fields {
    pub(super) bytes: Vec<u8>,
    spans: Vec<Span>,
    /// The buffers that anything reads. The others are not filled.
    pub wanted: BufferSet,
    /// How many of the spans the prefilter has seen.
    pub scanned: usize,
    /// The buffers of those spans.
    present: BufferSet,
}

impl Fields {
    /// A message with a body leaves more than this, which is not worth keeping for the next.
    const KEPT_CAPACITY: usize = 8 << 10;

    pub fn clear(&mut self) {
        self.bytes.clear();
        self.bytes.shrink_to(Self::KEPT_CAPACITY);
        self.spans.clear();
        self.scanned = 0;
        self.present = BufferSet::default();
    }

    pub fn memory(&self) -> usize {
        self.bytes.capacity() + self.spans.capacity() * size_of::<Span>()
    }

    pub fn present(&self) -> BufferSet {
        let mut present = self.present;
        self.unscanned().for_each(|(buffer, _)| present.add(buffer));
        present
    }

    fn view(&self, span: &Span) -> InspectedBytes<'_> {
        let bytes = self.bytes.get(span.start as usize..span.stop as usize).unwrap_or_default();
        InspectedBytes { bytes, before: span.before.into(), end: span.end }
    }

    pub fn all(&self, buffer: Buffer) -> impl Iterator<Item = InspectedBytes<'_>> {
        self.spans.iter().filter(move |span| span.buffer == buffer).map(|span| self.view(span))
    }

    pub fn get(&self, buffer: Buffer) -> Option<&[u8]> {
        self.all(buffer).next().map(|text| text.bytes)
    }

    /// The buffers that have been added since [`mark_scanned`](Self::mark_scanned).
    pub fn unscanned(&self) -> impl Iterator<Item = (Buffer, InspectedBytes<'_>)> {
        self.spans.iter().skip(self.scanned).map(|span| (span.buffer, self.view(span)))
    }

    /// Also forgets the views of a body that is still growing.
    pub fn mark_scanned(&mut self) {
        self.spans.extract_if(self.scanned.., |span| span.end == BufferEnd::Open).for_each(drop);
        self.present = self.present();
        self.scanned = self.spans.len();
    }

    /// Adds `buffer` with the bytes that `write` appends.
    pub fn add(&mut self, buffer: Buffer, write: impl FnOnce(&mut Vec<u8>)) {
        if self.wanted.has(buffer) {
            let start = self.bytes.len();
            write(&mut self.bytes);
            self.add_range(buffer, start..self.bytes.len(), 0, BufferEnd::Final);
        }
    }

    pub fn add_bytes(&mut self, buffer: Buffer, bytes: &[u8]) {
        self.add(buffer, |out| out.extend_from_slice(bytes));
    }

    /// Adds `buffer` as a part of the bytes that are there.
    pub(super) fn add_range(
        &mut self,
        buffer: Buffer,
        range: Range<usize>,
        before: usize,
        end: BufferEnd,
    ) {
        if self.wanted.has(buffer) {
            let [start, stop, before] = [range.start, range.end, before].map(|it| it as u32);
            self.spans.push(Span { buffer, start, stop, before, end });
        }
    }
}
