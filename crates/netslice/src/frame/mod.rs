//! Frames, and the pools that they come from. These are DPDK's mbufs and mempools.
//!
//! A pool has one [`Slot`] of private metadata for each buffer, and a [`Frame`] is the only pointer
//! to its slot. That uniqueness is what every `unsafe` block in this module relies on.
#![allow(unsafe_code)]

mod batch;
mod borrowed;
mod bucket;
mod capture_info;
mod counted;
mod edit;
mod free_lists;
mod offloads;
mod pool;
pub(crate) mod probe;
mod shared;

pub use batch::Batch;
pub(crate) use borrowed::{BorrowedPool, Collected, PoolMemory};
pub use bucket::Bucket;
pub(crate) use bucket::{FlowKeyFn, FlowKeySlot};
pub(crate) use capture_info::ANNOTATIONS;
pub(crate) use counted::CountedPool;
pub use edit::EditError;
pub(crate) use edit::{HOP_LIMIT, set_lengths};
pub(crate) use free_lists::Partition;
pub use offloads::Offloads;
pub(crate) use pool::{Geometry, Pool, PoolId, PoolSize, SmallBuffers};

use crate::Time;
use capture_info::CaptureInfo;
use netslice_wire::capture::{Direction, LinkType, Record};
use netslice_wire::{Malformed, Offload, Packet, WireSize};
use std::ops::{Deref, DerefMut};
use std::{fmt, ptr::NonNull};

/// The size of an ordinary buffer, and the unit in which all buffers are measured.
pub(crate) const SMALL_BUFFER: usize = 2048;
/// Room for the longest IP packet, its link header and encapsulation.
const LARGE_BUFFER: usize = 33 * SMALL_BUFFER;
/// What the kernel leaves in front of an AF_XDP frame, and we in front of any other.
const HEADROOM: usize = 256;
/// The longest frame that gets a small buffer in every pool.
pub(crate) const SMALL_FRAME: usize = SMALL_BUFFER - HEADROOM;

/// Cache colouring: frames up to this long start at one of several offsets. At one offset in buffers 2 KiB
/// apart, the headers of a batch would compete for two sets of the L1 cache.
const COLOURED_FRAME: usize = 512;
const COLOURS: usize = 16;

/// One cache line: everything about a buffer but its bytes. `start + len <= capacity`.
#[repr(C, align(64))]
struct Slot {
    buffer: NonNull<u8>,
    shared: NonNull<shared::PoolShared>,
    index: u32,
    start: u32,
    len: u32,
    /// The capacity, in small buffers.
    chunks: u8,
    disposition: Disposition,
    capture_info: CaptureInfo,
    metadata: Metadata,
}

const _: () = assert!(size_of::<Slot>() == 64);

impl Slot {
    #[inline]
    fn capacity(&self) -> usize {
        usize::from(self.chunks) * SMALL_BUFFER
    }
}

/// How a frame ended, if it was freed away from its pool.
#[derive(Clone, Copy, Default, PartialEq)]
enum Disposition {
    /// It was sent, consumed or discarded, and is in the account already.
    #[default]
    Counted,
    /// Dropped by going out of scope, so still to be counted.
    Abandoned,
    /// Another process may still be using the buffer, so it is never used again.
    Forfeited,
}

/// What a copy or a segment inherits from its original.
#[derive(Clone, Copy, Default)]
struct Metadata {
    offload: Offload,
    timestamp: Time,
    /// Zero until it is asked for.
    flow_hash: u32,
    mark: u32,
    /// The bytes that the snap length has cut off. It is negative if zeros stand in for them, since
    /// the slot has no room for a second field.
    cut_off: i32,
    port: u16,
    link_type: LinkType,
    /// Its number in `ctl trace`, or zero.
    trace: u16,
}

/// One packet: an owning, pointer-sized handle to a buffer from a pool.
///
/// It dereferences to the bytes, from the Ethernet header on and without the FCS. Sending moves
/// the handle, so a frame that was sent cannot be touched again:
///
/// ```compile_fail,E0382
/// # fn stage(mut frame: netslice::Frame, cx: &mut netslice::Context) {
/// cx.send(0, frame);
/// frame[0] = 1;
/// # }
/// ```
///
/// A frame may be kept or moved to another thread. One that goes out of scope returns to its pool
/// and counts as dropped for the reason `unhandled`; [`Context::discard`](crate::Context::discard)
/// is faster and says why.
#[repr(transparent)]
pub struct Frame(NonNull<Slot>);

// SAFETY: a frame is the only way to its slot and buffer, and its `PoolShared` is thread-safe.
unsafe impl Send for Frame {}
// SAFETY: nothing is written through a shared reference.
unsafe impl Sync for Frame {}

/// A frame's buffer is too small for the bytes asked for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct NoRoom;

impl fmt::Display for NoRoom {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("the frame's buffer is too small")
    }
}

impl std::error::Error for NoRoom {}

impl Frame {
    /// The longest frame that every pool can hold. Those for captures hold 256 KiB.
    pub const MAX_LEN: usize = LARGE_BUFFER - HEADROOM;

    #[inline]
    fn slot(&self) -> &Slot {
        // SAFETY: the slot is ours, and lives until all frames of its pool have been freed.
        unsafe { self.0.as_ref() }
    }

    #[inline]
    fn slot_mut(&mut self) -> &mut Slot {
        // SAFETY: as above.
        unsafe { self.0.as_mut() }
    }

    /// The whole buffer, with headroom and tailroom.
    #[inline]
    fn buffer(&mut self) -> &mut [u8] {
        let slot = self.slot();
        // SAFETY: the buffer is ours, mapped and initialised.
        unsafe { std::slice::from_raw_parts_mut(slot.buffer.as_ptr(), slot.capacity()) }
    }

    /// The index of the port that this arrived on; zero if a stage created it.
    #[inline]
    pub fn port(&self) -> usize {
        self.slot().metadata.port.into()
    }

    /// When this arrived or was created.
    #[inline]
    pub fn timestamp(&self) -> Time {
        self.slot().metadata.timestamp
    }

    /// Replaces the [`timestamp`](Self::timestamp).
    #[inline]
    pub fn set_timestamp(&mut self, time: Time) {
        self.slot_mut().metadata.timestamp = time;
    }

    /// A word for stages to pass on to each other, which is never sent. It starts as zero, or from
    /// a looping `pcap:` port as the number of the round.
    #[inline]
    pub fn mark(&self) -> u32 {
        self.slot().metadata.mark
    }

    /// Replaces the [`mark`](Self::mark).
    #[inline]
    pub fn set_mark(&mut self, mark: u32) {
        self.slot_mut().metadata.mark = mark;
    }

    /// The checksum and segmentation (GSO) work that is still to be done before a wire can carry this.
    #[inline]
    pub fn offload(&self) -> Offload {
        self.slot().metadata.offload
    }

    /// Replaces the [`offload`](Self::offload) state.
    #[inline]
    pub fn set_offload(&mut self, offload: Offload) {
        self.slot_mut().metadata.offload = offload;
    }

    /// How many packets and bytes this is on a wire. A super-frame counts with the headers of all its
    /// segments, and a packet that a capture has cut short with its whole length.
    #[inline]
    pub fn on_wire(&self) -> WireSize {
        let size = self.offload().wire_size(self);
        WireSize { bytes: size.bytes + self.record().missing as usize, ..size }
    }

    /// What a capture file would say about this frame. Only with [`Intake::copies`](crate::port::Intake::copies)
    /// can bytes be missing, the link type be other than Ethernet, or a file's FCS still be there.
    #[inline]
    pub fn record(&self) -> Record {
        let metadata = &self.slot().metadata;
        let mut record = Record::default();
        record.unix_nanos = metadata.timestamp.as_nanos();
        record.missing = metadata.cut_off.max(0).unsigned_abs();
        record.link_type = metadata.link_type;
        record.direction = self.slot().capture_info.direction();
        record
    }

    #[inline]
    pub(crate) fn set_captured(&mut self, missing: usize, direction: Option<Direction>) {
        let slot = self.slot_mut();
        slot.metadata.cut_off = missing.try_into().unwrap_or(i32::MAX);
        slot.capture_info = CaptureInfo::new(direction, 0);
    }

    /// How many zeros a `pcap:` port has put at its end, in the place of what the snap length cut off.
    #[inline]
    pub fn zero_padding(&self) -> usize {
        self.slot().metadata.cut_off.min(0).unsigned_abs() as usize
    }

    pub(crate) fn set_zero_padding(&mut self, len: usize) {
        self.slot_mut().metadata.cut_off = -len.try_into().unwrap_or(i32::MAX);
    }

    /// The number under which a `pcap:` port has filed its interface and comments, or zero.
    #[inline]
    pub(crate) fn annotation(&self) -> u16 {
        self.slot().capture_info.annotation()
    }

    #[inline]
    pub(crate) fn set_annotation(&mut self, annotation: u16) {
        let slot = self.slot_mut();
        slot.capture_info = CaptureInfo::new(slot.capture_info.direction(), annotation);
    }

    #[inline]
    pub(crate) fn trace(&self) -> u16 {
        self.slot().metadata.trace
    }

    pub(crate) fn set_trace(&mut self, trace: u16) {
        self.slot_mut().metadata.trace = trace;
    }

    #[inline]
    pub(crate) fn set_link_type(&mut self, link_type: LinkType) {
        self.slot_mut().metadata.link_type = link_type;
    }

    /// The `N` bytes before the frame, where an XDP program leaves its metadata.
    #[inline]
    pub(crate) fn before<const N: usize>(&mut self) -> Option<&mut [u8; N]> {
        let start = self.slot().start as usize;
        self.buffer()[..start].last_chunk_mut()
    }

    /// A hash of the two hosts, equal for both directions and for fragments.
    ///
    /// It is computed on first use and then kept, also when addresses are rewritten.
    #[inline]
    pub fn flow_hash(&mut self) -> u32 {
        if self.slot().metadata.flow_hash == 0 {
            let hash = self.packet().map_or(0, |packet| {
                let from = (packet.source(), 0).into();
                let to = (packet.destination(), 0).into();
                netslice_wire::FlowKey::new(0, from, to).symmetric_hash()
            });
            self.slot_mut().metadata.flow_hash = hash.max(1);
        }
        self.slot().metadata.flow_hash
    }

    /// Has [`flow_hash`](Self::flow_hash) computed anew, for a frame that now holds another packet.
    pub(crate) fn forget_flow_hash(&mut self) {
        self.slot_mut().metadata.flow_hash = 0;
    }

    /// The IP packet in this frame.
    #[inline(always)]
    pub fn packet(&self) -> Result<Packet<&[u8]>, Malformed> {
        Packet::parse_offloaded(&**self, self.offload())
    }

    /// The IP packet in this frame, with setters that keep checksums right in any offload state.
    #[inline(always)]
    pub fn packet_mut(&mut self) -> Result<Packet<&mut [u8]>, Malformed> {
        let offload = self.offload();
        Packet::parse_offloaded(&mut **self, offload)
    }

    /// Grows the frame by `len` bytes at its front, and returns them to be filled in.
    #[inline]
    pub fn prepend(&mut self, len: usize) -> Result<&mut [u8], NoRoom> {
        if len > self.slot().start as usize {
            self.slide_to(len)?;
        }
        let slot = self.slot_mut();
        slot.start -= len as u32;
        slot.len += len as u32;
        slot.metadata.offload = slot.metadata.offload.shifted(len as isize);
        Ok(&mut self[..len])
    }

    /// Grows the frame by `len` bytes at its end, and returns them to be filled in.
    #[inline]
    pub fn append(&mut self, len: usize) -> Result<&mut [u8], NoRoom> {
        let old = self.len();
        let last_start = (self.slot().capacity() - old).checked_sub(len).ok_or(NoRoom)?;
        if self.slot().start as usize > last_start {
            self.slide_to(last_start)?;
        }
        self.slot_mut().len += len as u32;
        Ok(&mut self[old..])
    }

    /// Removes up to `len` bytes from the front.
    #[inline]
    pub fn trim_front(&mut self, len: usize) {
        let len = len.min(self.len());
        let slot = self.slot_mut();
        slot.start += len as u32;
        slot.len -= len as u32;
        slot.metadata.offload = slot.metadata.offload.shifted(-(len as isize));
    }

    /// Keeps at most the first `len` bytes.
    #[inline]
    pub fn truncate(&mut self, len: usize) {
        self.slot_mut().len = len.min(self.len()) as u32;
    }

    /// Starts to load the headers into the cache.
    #[inline]
    pub fn prefetch(&self) {
        crate::sys::memory::prefetch(self.as_ptr());
    }

    /// Starts to take the headers' cache line from whichever core has it, to write there.
    #[inline]
    pub fn prefetch_to_write(&self) {
        crate::sys::memory::prefetch_to_write(self.as_ptr());
    }

    /// Prefetches the metadata and headers of frames that another core wrote last, so that the
    /// cache misses overlap.
    #[inline]
    pub(crate) fn prefetch_from_other_core(frames: &[Frame]) {
        for group in frames.chunks(16) {
            for frame in group {
                crate::sys::memory::prefetch_to_write(frame.0.as_ptr().cast());
            }
            group.iter().for_each(Frame::prefetch_to_write);
            // A CPU drops the prefetches that it has no room for, so a read waits for this group.
            let first_bytes = group.iter().fold(0, |all, frame| all | frame.first().unwrap_or(&0));
            std::hint::black_box(first_bytes);
        }
    }

    #[cold]
    fn slide_to(&mut self, start: usize) -> Result<(), NoRoom> {
        let from = self.slot().start as usize;
        let len = self.len();
        if start > self.slot().capacity() - len {
            return Err(NoRoom);
        }
        self.buffer().copy_within(from..from + len, start);
        self.slot_mut().start = start as u32;
        Ok(())
    }

    /// Makes this a fresh frame of the buffer's bytes from `start`, cut to what the buffer has.
    #[inline]
    pub(crate) fn reset(&mut self, start: usize, len: usize) {
        let slot = self.slot_mut();
        let start = start.min(slot.capacity());
        slot.len = len.min(slot.capacity() - start) as u32;
        slot.start = start as u32;
        slot.metadata = Metadata::default();
        slot.capture_info = CaptureInfo::default();
    }

    /// Makes this a fresh frame of `len` bytes, with the usual headroom.
    #[inline]
    pub(crate) fn renew(&mut self, len: usize) {
        self.renew_from(len, 0, Time::default());
    }

    /// Like [`renew`](Self::renew) and [`set_origin`](Self::set_origin), with each field written once.
    #[inline]
    pub(crate) fn renew_from(&mut self, len: usize, port: u16, timestamp: Time) {
        if len > COLOURED_FRAME {
            self.reset(HEADROOM, len);
            return self.set_origin(port, timestamp);
        }
        // Every buffer has room for these, so nothing needs cutting.
        const { assert!(HEADROOM + COLOURS * 64 + COLOURED_FRAME <= SMALL_BUFFER) };
        let slot = self.slot_mut();
        let metadata = Metadata { port, timestamp, ..Metadata::default() };
        slot.start = (HEADROOM + slot.index as usize / 2 % COLOURS * 64) as u32;
        slot.len = len as u32;
        slot.metadata = metadata;
        slot.capture_info = CaptureInfo::default();
    }

    #[inline]
    pub(crate) fn set_origin(&mut self, port: u16, time: Time) {
        let metadata = &mut self.slot_mut().metadata;
        metadata.port = port;
        metadata.timestamp = time;
    }

    #[inline]
    pub(crate) fn inherit(&mut self, original: &Frame) {
        let slot = self.slot_mut();
        slot.metadata = original.slot().metadata;
        slot.capture_info = original.slot().capture_info;
    }

    /// Returns the new bytes. The buffer must be of the size that the original's length needs.
    #[inline(always)]
    pub(crate) fn become_copy_of(&mut self, original: &Frame) -> &mut [u8] {
        let from = &**original;
        let Slot { metadata, capture_info, .. } = *original.slot();
        self.renew(from.len());
        self.slot_mut().metadata = metadata;
        self.slot_mut().capture_info = capture_info;
        let to = &mut **self;
        crate::sys::memory::copy_bytes(from, to);
        to
    }

    #[inline]
    pub(crate) fn is_large(&self) -> bool {
        self.slot().chunks > SmallBuffers::Wide as u8
    }

    /// Whether the buffer has exactly [`SMALL_BUFFER`] bytes.
    #[inline]
    pub(crate) fn has_ordinary_buffer(&self) -> bool {
        self.slot().chunks == 1
    }

    /// Whether the frame reaches into the second half of a [wide](SmallBuffers::Wide) buffer. The
    /// pool's [`Geometry`] does not show that half as part of the buffer.
    #[inline]
    pub(crate) fn exceeds_geometry(&self) -> bool {
        let Slot { start, len, .. } = *self.slot();
        !self.is_large() && (start + len) as usize > SMALL_BUFFER
    }

    #[inline]
    fn pool(&self) -> &shared::PoolShared {
        // SAFETY: the shared part of a pool lives until all of its frames have been freed.
        unsafe { self.slot().shared.as_ref() }
    }

    /// The pool, the index of the buffer in it, and the offset of the data in the buffer.
    #[inline]
    pub(crate) fn address(&self) -> (PoolId, usize, usize) {
        let slot = self.slot();
        (PoolId::of(slot.shared), slot.index as usize, slot.start as usize)
    }

    /// The index of the buffer, if it is in the UMEM of `pool`. That includes a frame which went out
    /// through one pipe and came back through another.
    #[inline]
    pub(crate) fn index_in(&self, pool: PoolId) -> Option<usize> {
        let (own, index, _) = self.address();
        let is_in_pool = own == pool || self.pool().original == Some(pool);
        (is_in_pool && !self.is_large()).then_some(index)
    }

    /// Gives up a frame that was counted, and whose buffer another process may still be using.
    pub(crate) fn forfeit(mut self) {
        self.slot_mut().disposition = Disposition::Forfeited;
        // SAFETY: the handle is never used or dropped again.
        unsafe { shared::free_remotely(std::mem::ManuallyDrop::new(self).0) };
    }
}

impl Deref for Frame {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        let Slot { buffer, start, len, .. } = *self.slot();
        // SAFETY: the buffer is ours, and `start + len` is inside it.
        unsafe { std::slice::from_raw_parts(buffer.as_ptr().add(start as usize), len as usize) }
    }
}

impl DerefMut for Frame {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        let Slot { buffer, start, len, .. } = *self.slot();
        // SAFETY: the buffer is ours, and `start + len` is inside it.
        unsafe { std::slice::from_raw_parts_mut(buffer.as_ptr().add(start as usize), len as usize) }
    }
}

impl Drop for Frame {
    fn drop(&mut self) {
        self.slot_mut().disposition = Disposition::Abandoned;
        // SAFETY: this handle ends here.
        unsafe { shared::free_remotely(self.0) };
    }
}

impl fmt::Debug for Frame {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("Frame")
            .field("len", &self.len())
            .field("port", &self.port())
            .field("offload", &self.offload())
            .finish_non_exhaustive()
    }
}
