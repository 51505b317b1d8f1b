//! The sender's log and index, which all slices of a tunnel share.
//!
//! Each slice takes the next chunk of the log when it has filled one. Packets of different slices
//! may overtake each other, so a chunk is not reused while a reference to it may be on its way.

use super::log::{ByteLog, ChunkWriter, Place};
use super::{ACKNOWLEDGED_RANGE, SweepBudget};
use crate::gateway::accelerate::format::SEQUENCE_SPACES;
use netslice::{Time, cache};
use std::sync::atomic::{AtomicU8, AtomicU64, Ordering::Relaxed};

/// The index has one entry for this many bytes of the log.
const BYTES_PER_ENTRY: u64 = 64;
/// A slice tries this many chunks before it leaves a payload out of the log.
const CHUNK_TRIES: usize = 8;
/// The sender's log is never restarted.
const ERA: u32 = 0;

/// What only the sender knows about a chunk.
#[derive(Default)]
#[repr(align(64))]
struct ChunkUse {
    /// The sequence space that has written it.
    space: AtomicU8,
    /// Until when a reference to it may be on its way, in nanoseconds.
    referenced_until: AtomicU64,
}

pub struct SenderCache {
    pub(super) log: ByteLog,
    pub(super) index: Box<[AtomicU64]>,
    uses: Box<[ChunkUse]>,
    /// The position of the next chunk that a slice will take.
    top: AtomicU64,
    /// For each sequence space, the end of the last range that the receiver has acknowledged.
    reported: [AtomicU64; SEQUENCE_SPACES],
}

impl SenderCache {
    pub fn new(size: u64) -> Self {
        let log = ByteLog::new(size);
        SenderCache {
            index: cache::table((size / BYTES_PER_ENTRY).max(1) as usize, AtomicU64::default),
            uses: (0..log.chunk_count()).map(|_| ChunkUse::default()).collect(),
            log,
            top: AtomicU64::default(),
            reported: Default::default(),
        }
    }

    #[inline]
    pub(super) fn top(&self) -> u64 {
        self.top.load(Relaxed)
    }

    #[inline]
    pub(super) fn place(&self, position: u64) -> Place {
        self.log.place(ERA, position)
    }

    /// Stops referring to anything, because the receiver has lost its cache. Only one thread at a
    /// time may call this or [`confirm`](Self::confirm).
    pub fn forget(&self) {
        self.log.forget();
        self.reported.iter().for_each(|reported| reported.store(self.top(), Relaxed));
    }

    /// Marks the ranges of the log that a report about `space` acknowledges. `budget` limits how
    /// much of the log a peer can make us walk over.
    pub fn confirm(&self, space: usize, ranges: &[u8], budget: &mut SweepBudget, now: Time) {
        for &[position @ .., a, b, c, d] in ranges.as_chunks::<ACKNOWLEDGED_RANGE>().0 {
            let position = u64::from_be_bytes(position);
            let place = self.place(position);
            let len = (u32::from_be_bytes([a, b, c, d]) as usize).min(self.log.chunk_len());
            if position >= self.top() || !budget.spend(len as u64, now) {
                return;
            }
            if let Some(mut chunk) = self.log.lock(place) {
                chunk.confirm(place.offset..place.offset + len);
                self.reported[space].fetch_max(position + len as u64, Relaxed);
            }
        }
    }

    /// Takes a new chunk for `space`, and returns it with its position. Returns `None` if those
    /// that are next in the ring are all still referred to.
    pub(super) fn take_chunk(&self, space: u8, now: Time) -> Option<(ChunkWriter<'_>, u64)> {
        (0..CHUNK_TRIES).find_map(|_| {
            let position = self.top.fetch_add(self.log.chunk_len() as u64, Relaxed);
            let place = self.place(position);
            let usage = &self.uses[place.slot];
            if usage.referenced_until.load(Relaxed) > now.as_nanos() {
                return None;
            }
            let chunk = self.log.claim(place)?;
            usage.space.store(space, Relaxed);
            Some((chunk, position))
        })
    }

    /// Keeps the chunk of `place` from being reused before `time`.
    #[inline]
    pub(super) fn protect(&self, place: Place, time: Time) {
        // Rounding up to about 17 ms spares most packets a write to a shared cache line.
        let time = time.as_nanos() | ((1 << 24) - 1);
        let until = &self.uses[place.slot].referenced_until;
        if until.load(Relaxed) < time {
            until.fetch_max(time, Relaxed);
        }
    }

    /// Whether the chunk of `place` is among the next to be reused. The receiver may have done so by
    /// the time that a late packet arrives, so nothing refers to it.
    #[inline]
    pub(super) fn is_about_to_go(&self, place: Place) -> bool {
        let count = self.log.chunk_count();
        let next = self.place(self.top()).slot;
        let ahead = if place.slot >= next { place.slot - next } else { place.slot + count - next };
        ahead < count.div_ceil(16)
    }

    /// Whether `position` is in the newer half of the log. Older bytes are indexed again where they
    /// recur, so that they outlive their first copy.
    #[inline]
    pub(super) fn is_young(&self, position: u64) -> bool {
        let size = self.log.chunk_count() * self.log.chunk_len();
        self.top().saturating_sub(position) < size as u64 / 2
    }

    /// Whether the receiver has acknowledged the byte before `position`, or may soon.
    #[inline]
    pub(super) fn is_or_will_be_acknowledged(&self, position: u64) -> bool {
        let place = self.place(position);
        let space = usize::from(self.uses[place.slot].space.load(Relaxed));
        let is_awaited = position > self.reported[space].load(Relaxed) && self.log.has_chunk(place);
        is_awaited || self.log.present_before(place, 1) > 0
    }
}
