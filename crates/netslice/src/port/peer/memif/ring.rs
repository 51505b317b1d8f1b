//! memif's rings (DPDK's `memif.h`). The client owns the memory, and all buffers are its own.
//!
//! The client writes `head` and the server `tail`. Towards the server, `head` counts packets and
//! `tail` those that were read. Towards the client, `head` counts empty buffers and `tail` packets.
//! Every field is copied before it is checked.

use crate::base::account::{PortCounts, reason};
use crate::frame::{CountedPool, Frame, SMALL_FRAME};
use crate::port::LARGE_BURST;
use crate::port::peer::ProtocolError;
use crate::sys::memory::Region;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU16, AtomicU64, fence};

const COOKIE: u32 = 0x3e3_1f20;
/// The offsets of the header's fields, in units of 16 bits.
const FLAGS: usize = 2;
const HEAD: usize = 3;
const TAIL: usize = 32;
const HEADER: usize = 128;
const DESCRIPTOR: usize = 16;
const MASK_INTERRUPT: u16 = 1;
const CONTINUES: u16 = 1;

const BUFFER: usize = 2048;
/// Buffers are a cache line further apart than they are long. Otherwise the headers of a batch
/// would compete for two sets of the L1 cache.
const STRIDE: usize = BUFFER + 64;

#[derive(Clone, Copy)]
struct Descriptor {
    continues: bool,
    region: usize,
    offset: usize,
    len: usize,
}

/// Where a ring is, and how far we have got in it.
#[derive(Clone, Copy, Debug)]
pub struct Ring {
    pub region: usize,
    pub offset: usize,
    pub size: usize,
    /// Where the ring's buffers start in region 0, if we are the client.
    buffers: Option<usize>,
    next: u16,
}

/// A ring's memory, after its bounds have been checked.
struct View<'memory> {
    header: &'memory [AtomicU16],
    descriptors: &'memory [[AtomicU64; 2]],
}

impl View<'_> {
    #[inline]
    fn at(&self, position: u16) -> &[AtomicU64; 2] {
        &self.descriptors[usize::from(position) & (self.descriptors.len() - 1)]
    }

    #[inline]
    fn write(&self, position: u16, Descriptor { continues, region, offset, len }: Descriptor) {
        let [first, second] = self.at(position);
        first.store(u64::from(continues) | (region << 16 | len << 32) as u64, Relaxed);
        second.store(offset as u64, Relaxed);
    }
}

impl Ring {
    /// The bytes of a client's ring with its buffers.
    pub fn bytes(size: usize) -> usize {
        HEADER + size * (DESCRIPTOR + STRIDE)
    }

    /// The ring that a client has described, if it lies inside its region and has the cookie.
    pub fn of_client(
        regions: &[Region],
        region: usize,
        offset: usize,
        size: usize,
    ) -> Option<Self> {
        let ring = Ring { region, offset, size, buffers: None, next: 0 };
        let header = ring.view(regions).ok()?.header;
        let cookie = u32::from(header[0].load(Relaxed)) | u32::from(header[1].load(Relaxed)) << 16;
        (cookie == COOKIE).then_some(ring)
    }

    /// Sets up a ring of our own in region 0.
    pub fn create(regions: &[Region], offset: usize, size: usize) -> Result<Self, ProtocolError> {
        let ring = Ring {
            region: 0,
            offset,
            size,
            buffers: Some(offset + HEADER + size * DESCRIPTOR),
            next: 0,
        };
        let view = ring.view(regions)?;
        view.header[0].store(COOKIE as u16, Relaxed);
        view.header[1].store((COOKIE >> 16) as u16, Relaxed);
        for position in 0..size as u16 {
            view.write(position, ring.buffer(&view, position));
        }
        Ok(ring)
    }

    #[inline]
    fn view<'memory>(&self, regions: &'memory [Region]) -> Result<View<'memory>, ProtocolError> {
        let region = regions.get(self.region).ok_or(ProtocolError)?;
        let header = region.words(self.offset, HEADER / 2).ok_or(ProtocolError)?;
        let descriptors = region.words(self.offset + HEADER, 2 * self.size).ok_or(ProtocolError)?;
        Ok(View { header, descriptors: descriptors.as_chunks().0 })
    }

    /// Reads a descriptor. For a buffer of our own, the peer's region and offset are ignored.
    #[inline]
    fn read(&self, view: &View<'_>, position: u16) -> Descriptor {
        let [first, second] = view.at(position);
        let first = first.load(Relaxed);
        let (region, offset) = match self.buffers {
            Some(start) => (0, start + (usize::from(position) & (self.size - 1)) * STRIDE),
            None => (usize::from((first >> 16) as u16), second.load(Relaxed) as u32 as usize),
        };
        Descriptor {
            continues: first as u16 & CONTINUES != 0,
            region,
            offset,
            len: (first >> 32) as usize,
        }
    }

    /// The empty buffer at `position`, with its capacity.
    #[inline]
    fn buffer(&self, view: &View<'_>, position: u16) -> Descriptor {
        match self.buffers {
            Some(start) => {
                let offset = start + (usize::from(position) & (self.size - 1)) * STRIDE;
                Descriptor { continues: false, region: 0, offset, len: BUFFER }
            }
            None => self.read(view, position),
        }
    }

    /// Our index and the peer's.
    #[inline]
    fn indices<'view>(&self, view: &View<'view>) -> (&'view AtomicU16, &'view AtomicU16) {
        let (ours, theirs) = if self.buffers.is_some() { (HEAD, TAIL) } else { (TAIL, HEAD) };
        (&view.header[ours], &view.header[theirs])
    }

    /// How far the peer's index, plus `lead`, is ahead of us.
    #[inline]
    fn ahead(&self, view: &View<'_>, lead: usize) -> Result<usize, ProtocolError> {
        let (_, theirs) = self.indices(view);
        let ahead = theirs.load(Acquire).wrapping_add(lead as u16).wrapping_sub(self.next);
        let ahead = usize::from(ahead);
        if ahead <= self.size { Ok(ahead) } else { Err(ProtocolError) }
    }

    /// Tells the peer which slots of an RX ring it may fill.
    pub fn release(&self, regions: &[Region]) -> Result<(), ProtocolError> {
        let lead = if self.buffers.is_some() { self.size as u16 } else { 0 };
        let view = self.view(regions)?;
        let (ours, _) = self.indices(&view);
        ours.store(self.next.wrapping_add(lead), Release);
        Ok(())
    }

    /// Unmasks or masks the interrupt, and returns whether packets are waiting.
    pub fn set_interrupt(&self, regions: &[Region], wanted: bool) -> Result<bool, ProtocolError> {
        let view = self.view(regions)?;
        view.header[FLAGS].store(if wanted { 0 } else { MASK_INTERRUPT }, Relaxed);
        fence(SeqCst);
        Ok(self.ahead(&view, 0)? > 0)
    }

    /// Appends up to `limit` frames. Returns false if some had to wait for buffers.
    #[inline]
    pub fn receive(
        &mut self,
        regions: &[Region],
        limit: usize,
        out: &mut Vec<Frame>,
        pool: &mut CountedPool,
        counts: &mut PortCounts,
    ) -> Result<bool, ProtocolError> {
        let view = self.view(regions)?;
        let waiting = self.ahead(&view, 0)?;
        let first = self.next;
        let mut large = 0;
        for position in (0..waiting.min(limit) as u16).map(|n| first.wrapping_add(n)) {
            let Descriptor { region, offset, .. } = self.read(&view, position);
            if let Some(region) = regions.get(region) {
                region.prefetch(offset, false);
            }
        }
        let mut had_buffers = true;
        for _ in 0..limit {
            let left = waiting - usize::from(self.next.wrapping_sub(first));
            if left == 0 || large == LARGE_BURST {
                break;
            }
            let whole = self.read(&view, self.next);
            if whole.continues || whole.len > SMALL_FRAME {
                large += 1;
                had_buffers = self.gather(regions, left, out, pool, counts)?;
            } else if let Some(mut frame) = pool.buffers.alloc(whole.len) {
                if !regions
                    .get(whole.region)
                    .is_some_and(|region| region.read(whole.offset, &mut frame))
                {
                    pool.buffers.free(frame);
                    return Err(ProtocolError);
                }
                counts.count_received(whole.len);
                out.push(frame);
                self.next = self.next.wrapping_add(1);
            } else {
                had_buffers = false;
            }
            if !had_buffers {
                break;
            }
        }
        if self.next != first {
            if self.buffers.is_some() {
                // The client offers the buffers again, with their full capacity.
                for n in 0..self.next.wrapping_sub(first) {
                    let position = first.wrapping_add(n);
                    view.write(position, self.buffer(&view, position));
                }
            }
            self.release(regions)?;
        }
        Ok(had_buffers)
    }

    /// Receives a long or chained packet, whose descriptors must be among the next `left`. Returns
    /// false if there is no buffer for it.
    #[cold]
    fn gather(
        &mut self,
        regions: &[Region],
        left: usize,
        out: &mut Vec<Frame>,
        pool: &mut CountedPool,
        counts: &mut PortCounts,
    ) -> Result<bool, ProtocolError> {
        let view = self.view(regions)?;
        let ring = *self;
        let chain = (0..left as u16).map(|n| ring.read(&view, ring.next.wrapping_add(n)));
        let pieces = 1 + chain.clone().position(|piece| !piece.continues).ok_or(ProtocolError)?;
        let len = chain.clone().take(pieces).map(|piece| piece.len).sum();
        if len > pool.buffers.longest() {
            pool.counters.dropped.add(reason::TOO_LONG, 1);
        } else {
            let Some(mut frame) = pool.buffers.alloc(len) else { return Ok(false) };
            // The peer may have changed the lengths since, and must not get stale bytes for that.
            let copied = chain.take(pieces).try_fold(0, |at, piece| {
                if self.buffers.is_some() && piece.len > BUFFER {
                    return None;
                }
                let to = frame.get_mut(at..at + piece.len)?;
                regions.get(piece.region)?.read(piece.offset, to).then_some(at + piece.len)
            });
            if copied != Some(len) {
                pool.buffers.free(frame);
                return Err(ProtocolError);
            }
            out.push(frame);
        }
        counts.count_received(len.min(1 << 20));
        // DPDK 22.11 leaves the flag of a packet's first descriptor as it finds it.
        for position in (0..pieces as u16).map(|n| self.next.wrapping_add(n)) {
            view.at(position)[0].fetch_and(!u64::from(CONTINUES), Relaxed);
        }
        self.next = self.next.wrapping_add(pieces as u16);
        Ok(true)
    }

    /// Copies as many frames from the front as fit. Returns whether the peer has to be woken.
    #[inline]
    pub fn send(
        &mut self,
        regions: &[Region],
        frames: &mut Vec<Frame>,
        pool: &mut CountedPool,
        counts: &mut PortCounts,
    ) -> Result<bool, ProtocolError> {
        let view = self.view(regions)?;
        let mut room = self.ahead(&view, if self.buffers.is_some() { self.size } else { 0 })?;
        let first = self.next;
        for position in (0..room.min(frames.len()) as u16).map(|n| first.wrapping_add(n)) {
            let Descriptor { region, offset, .. } = self.buffer(&view, position);
            if let Some(region) = regions.get(region) {
                region.prefetch(offset, true);
            }
        }
        let mut taken = 0;
        let mut too_long = false;
        'frames: for frame in &*frames {
            let mut rest = &frame[..];
            let mut pieces = 0;
            while !rest.is_empty() {
                too_long = pieces > 0 && 2 * pieces >= self.size;
                if pieces == room || too_long {
                    break 'frames;
                }
                let position = self.next.wrapping_add(pieces as u16);
                let buffer = self.buffer(&view, position);
                let piece;
                (piece, rest) = rest.split_at(rest.len().min(buffer.len));
                if piece.is_empty()
                    || !regions
                        .get(buffer.region)
                        .is_some_and(|region| region.write(buffer.offset, piece))
                {
                    return Err(ProtocolError);
                }
                view.write(
                    position,
                    Descriptor { continues: !rest.is_empty(), len: piece.len(), ..buffer },
                );
                pieces += 1;
            }
            self.next = self.next.wrapping_add(pieces as u16);
            room -= pieces;
            taken += 1;
        }
        if taken > 0 {
            let (ours, _) = self.indices(&view);
            ours.store(self.next, Release);
        }
        counts.sent += taken as u64;
        counts.sent_bytes += if taken == frames.len() {
            pool.buffers.free_all(frames)
        } else {
            let mut bytes = 0;
            for frame in frames.drain(..taken) {
                bytes += frame.len() as u64;
                pool.buffers.free(frame);
            }
            bytes
        };
        if too_long {
            pool.discard(frames.remove(0), reason::TOO_LONG);
        }
        fence(SeqCst);
        Ok(taken > 0 && view.header[FLAGS].load(Relaxed) & MASK_INTERRUPT == 0)
    }
}
