//! The data path of one AF_XDP socket.
//!
//! While the kernel has a buffer of the UMEM, its handle waits in a table. A descriptor only ever
//! picks a handle from there, so no descriptor can make two owners of one buffer.

use super::stamps::NicClock;
use crate::base::account::{PortCounts, reason};
use crate::flow_offload::RingProgress;
use crate::frame::{CountedPool, Frame, Offloads, Partition, PoolId, SMALL_BUFFER};
use crate::port::classifier::STAMP_LEN;
use crate::port::{Arrival, Capabilities, LARGE_BURST, Queue, QueueStats, RxSource, RxState};
use crate::sys::errno;
use crate::sys::xsk::{self, BindFlags, CONTINUES, Descriptor, Rings, Socket};
use crate::sys::xsk::{HAS_METADATA, TX_METADATA_LEN};
use netslice_wire::{Malformed, Offload};
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

/// The most descriptors that the kernel joins into one frame: `MAX_SKB_FRAGS + 1`.
const MAX_CHAIN: usize = 18;
/// In zero-copy mlx5 drops a shorter frame, and Intel's NICs pad only from 17 bytes on.
const SHORTEST_FOR_HARDWARE: usize = 18;

/// The system calls of the data path, which a model can stand in for.
pub trait Kernel: Send {
    fn kick_transmit(&mut self) -> io::Result<()>;
    fn kick_receive(&mut self);
    fn missed(&self) -> u64;
    fn descriptor(&self) -> BorrowedFd<'_>;
}

impl Kernel for Arc<Socket> {
    fn kick_transmit(&mut self) -> io::Result<()> {
        Socket::kick_transmit(self)
    }

    fn kick_receive(&mut self) {
        Socket::kick_receive(self);
    }

    fn missed(&self) -> u64 {
        Socket::missed(self)
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.as_fd()
    }
}

/// What is fixed when a socket is opened.
#[derive(Clone)]
pub struct Setup {
    /// The buffers that are the UMEM, if that is not the whole pool. Such a queue only receives.
    pub partition: Option<Partition>,
    /// Buffers to keep with the kernel for receiving.
    pub receive_ring: usize,
    pub transmit_ring: usize,
    pub receives: bool,
    pub bind_flags: BindFlags,
    /// Whether frames may come with their sender's offloads undone, which XDP does not tell.
    pub recognises_offloads: bool,
    /// Whether the program writes the time in front of each frame.
    pub stamped: bool,
}

impl Setup {
    /// The indices of the buffers that are the UMEM.
    pub fn indices(&self, pool: &CountedPool) -> Range<usize> {
        self.partition.as_ref().map_or(pool.buffers.small_indices(), |it| it.indices.clone())
    }
}

#[repr(align(128))]
pub struct XdpQueue<K> {
    kernel: K,
    rings: Rings,
    setup: Setup,
    pool: PoolId,
    /// The index of the UMEM's first buffer.
    first_index: usize,
    /// The bits of an address that are the offset in its chunk.
    offset_mask: u64,
    /// The bytes that a frame to be sent must have in front of it.
    min_headroom: usize,
    /// The handles of the buffers that the kernel has, by index from the first.
    lent: Vec<Option<Frame>>,
    /// Buffers in the fill and receive rings.
    receiving: usize,
    /// Buffers in the transmit and completion rings.
    sending: usize,
    /// `sent` here counts every frame put on the ring.
    counts: PortCounts,
    /// Frames that left the ring and were then dropped by the device.
    refused: u64,
    wants_large_buffer: bool,
    busy_polls: bool,
    clock: NicClock,
    progress: Option<RingProgress>,
}

impl<K: Kernel> XdpQueue<K> {
    /// Populates the fill ring, and only then calls `bind`. A zero-copy driver takes its buffers
    /// during that call, and virtio-net may wait half a second before it looks at an empty ring
    /// again.
    pub fn open(
        kernel: K,
        rings: Rings,
        setup: Setup,
        pool: &mut CountedPool,
        bind: impl FnOnce() -> io::Result<()>,
    ) -> io::Result<Box<Self>> {
        let indices = setup.indices(pool);
        let mut queue = Box::new(XdpQueue {
            kernel,
            rings,
            pool: pool.buffers.id(),
            first_index: indices.start,
            offset_mask: pool.buffers.small_buffers().bytes() as u64 - 1,
            min_headroom: if setup.bind_flags.tx_metadata { TX_METADATA_LEN } else { 0 },
            lent: indices.map(|_| None).collect(),
            setup,
            receiving: 0,
            sending: 0,
            counts: PortCounts::default(),
            refused: 0,
            wants_large_buffer: false,
            busy_polls: false,
            clock: NicClock::default(),
            progress: None,
        });
        queue.refill(pool);
        if let Err(error) = bind() {
            queue.close("", pool);
            return Err(error);
        }
        queue.wake_driver();
        Ok(queue)
    }

    /// From now on, makes the system calls that run the driver's NAPI poll in every turn.
    pub fn poll_busily(&mut self) {
        self.busy_polls = true;
    }

    pub fn follow_ring(&mut self, progress: RingProgress) {
        self.progress = Some(progress);
    }

    /// Stores the handle of a frame of our UMEM, and returns the address of its chunk. Any other
    /// frame is returned as the error.
    #[inline]
    fn lend(&mut self, frame: Frame) -> Result<u64, Frame> {
        let Some(index) = frame.index_in(self.pool) else { return Err(frame) };
        let index = index.wrapping_sub(self.first_index);
        // The slot is taken only if a faulty peer has returned a buffer that the kernel has.
        let Some(place @ None) = self.lent.get_mut(index) else { return Err(frame) };
        *place = Some(frame);
        Ok((index * SMALL_BUFFER) as u64)
    }

    /// Takes back the handle of the buffer at `address`.
    #[inline]
    fn redeem(&mut self, address: u64) -> Option<Frame> {
        self.lent.get_mut((address & !self.offset_mask) as usize / SMALL_BUFFER)?.take()
    }

    fn refill(&mut self, pool: &mut CountedPool) {
        let lacking = self.setup.receive_ring - self.receiving;
        if lacking > 0 {
            for _ in 0..lacking.min(self.rings.fill.room() as usize) {
                let buffer = match &self.setup.partition {
                    None => pool.buffers.take_small(),
                    Some(partition) => pool.buffers.take_from(partition),
                };
                let Some(buffer) = buffer else { break };
                let Ok(chunk) = self.lend(buffer) else { break };
                self.rings.fill.push(chunk);
                self.receiving += 1;
            }
            self.rings.fill.publish();
        }
    }

    /// Keeps a queue receiving while stages hold the buffers of its partition. The new `frames` move
    /// to common buffers, and theirs go straight back to the kernel.
    #[cold]
    fn vacate_partition(&mut self, frames: &mut [Frame], pool: &mut CountedPool) {
        for frame in frames.iter_mut().filter(|frame| !frame.is_large()) {
            let Some(mut copy) = pool.buffers.alloc(frame.len()) else { break };
            copy.become_copy_of(frame);
            pool.counters.copied += 1;
            pool.buffers.free(std::mem::replace(frame, copy));
        }
        self.refill(pool);
        self.wake_driver();
    }

    #[inline]
    fn wake_driver(&mut self) {
        if self.busy_polls || self.rings.fill.needs_wakeup() {
            self.kernel.kick_receive();
        }
    }

    /// The buffer of the next descriptor, as a frame.
    #[inline]
    fn pop(&mut self) -> Option<Frame> {
        let Descriptor { address, len, .. } = self.rings.receive.pop()?;
        let mut frame = self.redeem(address)?;
        self.receiving -= 1;
        frame.reset((address & self.offset_mask) as usize, len as usize);
        Some(frame)
    }

    /// Joins a chain of descriptors into one frame. Returns false if that has to wait.
    #[cold]
    fn gather(&mut self, out: &mut Vec<Frame>, pool: &mut CountedPool) -> bool {
        let mut pieces = 0;
        let mut len = 0;
        loop {
            let Some(piece) = self.rings.receive.peek(pieces) else { return false };
            pieces += 1;
            len += piece.len as usize;
            if piece.options & CONTINUES == 0 {
                break;
            }
        }
        let mut whole = pool.buffers.alloc(len);
        self.wants_large_buffer = whole.is_none() && len <= pool.buffers.longest();
        if self.wants_large_buffer {
            return false;
        }
        let mut at = 0;
        for _ in 0..pieces {
            let Some(mut piece) = self.pop() else { continue };
            if let Some(whole) = &mut whole {
                whole[at..at + piece.len()].copy_from_slice(&piece);
                // The timestamp is in front of the first piece.
                if at == 0
                    && let Some(to) = whole.before::<STAMP_LEN>()
                    && let Some(from) = piece.before()
                {
                    std::mem::swap(to, from);
                }
            }
            at += piece.len();
            pool.buffers.free(piece);
        }
        match whole {
            Some(whole) => out.push(whole),
            None => {
                self.counts.count_received(len);
                pool.counters.dropped.add(reason::TOO_LONG, 1);
            }
        }
        true
    }

    /// Frees the buffers that the kernel has finished sending, and returns how many.
    fn reap(&mut self, pool: &mut CountedPool) -> u32 {
        let completed = self.rings.completion.available();
        if completed > 0 {
            while let Some(address) = self.rings.completion.pop() {
                if let Some(frame) = self.redeem(address) {
                    self.sending -= 1;
                    pool.buffers.free(frame);
                }
            }
            self.rings.completion.release();
        }
        completed
    }

    /// Puts a frame of our UMEM on the ring.
    #[inline]
    fn enqueue(&mut self, frame: Frame, options: u32) -> Result<(), Frame> {
        let len = frame.len() as u32;
        let (_, _, headroom) = frame.address();
        if headroom < self.min_headroom {
            return Err(frame);
        }
        let address = self.lend(frame)? + headroom as u64;
        self.rings.transmit.push(Descriptor { address, len, options });
        self.sending += 1;
        Ok(())
    }

    /// Sends a frame that cannot be sent in place, such as a large one, from copies.
    #[cold]
    fn enqueue_copy(&mut self, mut frame: Frame, pool: &mut CountedPool) {
        if let Err(fault) = frame.offload().finish(&mut frame) {
            return pool.discard(frame, fault.reason());
        }
        let piece_len = pool.buffers.small_buffers().longest_frame();
        let pieces = frame.len().div_ceil(piece_len);
        let max_pieces = if self.setup.bind_flags.multi_buffer { MAX_CHAIN } else { 1 };
        if pieces > max_pieces {
            return pool.discard(frame, reason::TOO_LONG);
        }
        let mut copies = [const { None }; MAX_CHAIN];
        for (copy, bytes) in copies.iter_mut().zip(frame.chunks(piece_len)) {
            *copy = pool.buffers.alloc(bytes.len());
            if let Some(copy) = copy {
                copy.copy_from_slice(bytes);
            }
        }
        if copies[..pieces].iter().any(Option::is_none) {
            for copy in copies.into_iter().flatten() {
                pool.buffers.free(copy);
            }
            return pool.discard(frame, reason::NO_BUFFER);
        }
        for (index, copy) in copies.into_iter().flatten().enumerate() {
            let _ = self.enqueue(copy, if index + 1 < pieces { CONTINUES } else { 0 });
        }
        self.counts.count_sent(frame.len());
        pool.counters.copied += 1;
        pool.buffers.free(frame);
    }

    /// Frames on the transmit ring that the kernel has not taken.
    fn unsent(&self) -> usize {
        self.rings.transmit.waiting_entries().filter(|entry| entry.options & CONTINUES == 0).count()
    }
}

/// Sees to a frame's unfinished checksum, and returns the options for its descriptor.
///
/// The device is asked to finish that of plain TCP or UDP. A NIC may look for the header by itself,
/// and would then take the outer one of a tunnel.
fn request_checksum(frame: &mut Frame) -> Result<u32, Malformed> {
    let offload = frame.offload();
    if let Some((start, offset)) = offload.checksum()
        && frame.packet().is_ok_and(|packet| packet.transport_offset() == start)
        && start + offset + 2 <= frame.len()
        && let Some(metadata) = frame.before()
    {
        *metadata = xsk::checksum_request(start as u16, offset as u16);
        return Ok(HAS_METADATA);
    }
    let remaining = offload.finish(frame)?;
    frame.set_offload(remaining);
    Ok(0)
}

impl<K: Kernel> XdpQueue<K> {
    /// Puts as many frames on the TX ring as fit.
    pub(super) fn fill_tx_ring(&mut self, frames: &mut Vec<Frame>, pool: &mut CountedPool) {
        self.reap(pool);
        let room = self.setup.transmit_ring - self.sending;
        let mut room = room.min(self.rings.transmit.room() as usize);
        let piece_len = pool.buffers.small_buffers().longest_frame();
        let fits = |frame: &&Frame| {
            let entries = if frame.len() > piece_len { frame.len().div_ceil(piece_len) } else { 1 };
            let Some(left) = room.checked_sub(entries) else { return false };
            room = left;
            true
        };
        let count = frames.iter().take_while(fits).count();
        for mut frame in frames.drain(..count) {
            let len = frame.len();
            if len < SHORTEST_FOR_HARDWARE
                && self.setup.bind_flags.zero_copy
                && let Ok(padding) = frame.append(SHORTEST_FOR_HARDWARE - len)
            {
                padding.fill(0);
            }
            let mut options = 0;
            if !frame.offload().is_none() {
                match request_checksum(&mut frame) {
                    Ok(requested) => options = requested,
                    Err(fault) => {
                        pool.discard(frame, fault.reason());
                        continue;
                    }
                }
            }
            match self.enqueue(frame, options) {
                Ok(()) => self.counts.count_sent(len),
                Err(frame) => self.enqueue_copy(frame, pool),
            }
        }
        self.rings.transmit.publish();
    }

    /// Kicks the kernel, and returns how many entries are still in flight.
    fn flush_tx(&mut self, pool: &mut CountedPool) -> usize {
        if self.sending == 0 {
            return 0;
        }
        if self.setup.bind_flags.zero_copy {
            // Without need-wakeup, a driver does not say when it has stopped polling.
            let may_be_idle =
                !self.setup.bind_flags.need_wakeup || self.rings.transmit.needs_wakeup();
            if self.busy_polls || may_be_idle {
                let _ = self.kernel.kick_transmit();
            }
            self.reap(pool);
            // The NIC reads a buffer until it is completed.
            return self.sending;
        }
        // In copy mode one kick sends a bounded batch, and stops at a frame that the device drops.
        loop {
            let waiting = self.rings.transmit.waiting();
            let kicked = if waiting > 0 { self.kernel.kick_transmit() } else { Ok(()) };
            let refused = kicked.is_err_and(|error| errno(&error) == libc::EBUSY);
            if refused {
                self.refused += 1;
                pool.counters.dropped.add(reason::TX_REFUSED, 1);
            }
            let completed = self.reap(pool);
            let left = self.rings.transmit.waiting();
            if left == 0 || (left == waiting && completed == 0 && !refused) {
                return left as usize;
            }
        }
    }
}

impl<K: Kernel> Queue for XdpQueue<K> {
    fn receive(
        &mut self,
        limit: usize,
        arrival: Arrival,
        out: &mut Vec<Frame>,
        pool: &mut CountedPool,
    ) {
        let first = out.len();
        let received_before = self.counts.received;
        let available = self.rings.receive.available() as usize;
        if available > 0 {
            let mut large = 0;
            while out.len() - first < limit && large < LARGE_BURST {
                match self.rings.receive.peek(0) {
                    Some(next) if next.options & CONTINUES == 0 => {
                        out.extend(self.pop().inspect(Frame::prefetch));
                    }
                    Some(_) if self.gather(out, pool) => large += 1,
                    _ => break,
                }
            }
            self.rings.receive.release();
        }
        self.refill(pool);
        self.wake_driver();
        for frame in &mut out[first..] {
            self.counts.count_received(frame.len());
            let stamp =
                if self.setup.stamped { self.clock.take_stamp(frame) } else { Some(arrival.time) };
            if stamp.is_none() {
                pool.counters.custom.add("stamped_by_batch", 1);
            }
            frame.set_origin(arrival.port, stamp.unwrap_or(arrival.time));
            if self.setup.recognises_offloads {
                frame.set_offload(Offload::recognise(frame, arrival.mtu));
            }
        }
        if self.receiving < self.setup.receive_ring && self.setup.partition.is_some() {
            self.vacate_partition(&mut out[first..], pool);
        }
        if let Some(progress) = &mut self.progress {
            let taken = (self.counts.received - received_before) as usize;
            let is_empty = available == 0;
            progress.advance(taken, is_empty, arrival.time, || self.kernel.missed());
        }
    }

    fn progress(&mut self) -> Option<&mut RingProgress> {
        self.progress.as_mut()
    }

    fn transmit(&mut self, frames: &mut Vec<Frame>, pool: &mut CountedPool) -> usize {
        if !frames.is_empty() {
            self.fill_tx_ring(frames, pool);
        }
        self.flush_tx(pool)
    }

    fn capabilities(&self) -> Capabilities {
        let rx_is_plain = !self.setup.recognises_offloads;
        let tx_offloads =
            if self.setup.bind_flags.tx_metadata { Offloads::Checksums } else { Offloads::None };
        Capabilities { rx_is_plain, ..Capabilities::new(tx_offloads) }
    }

    fn rx_state(&self) -> RxState<'_> {
        let source = if self.setup.receives {
            RxSource::Wire { readable: self.kernel.descriptor(), capacity: self.setup.receive_ring }
        } else {
            RxSource::TxOnly
        };
        // In copy mode `poll` also sends, and would hide the frames that the device drops.
        let has_unsent = !self.setup.bind_flags.zero_copy && self.rings.transmit.waiting() > 0;
        let lacks_buffers = self.wants_large_buffer || self.receiving < self.setup.receive_ring / 2;
        RxState { source, starved: has_unsent || lacks_buffers }
    }

    fn stats(&mut self) -> QueueStats {
        let sent = self.counts.sent.saturating_sub(self.refused + self.unsent() as u64);
        QueueStats {
            counts: PortCounts { sent, missed: self.kernel.missed(), ..self.counts },
            idle_buffers: (self.receiving + self.sending).saturating_sub(self.unsent()) as isize,
        }
    }

    fn close(mut self: Box<Self>, reason: &'static str, pool: &mut CountedPool) -> PortCounts {
        let counts = self.stats().counts;
        pool.counters
            .dropped
            .add(reason, self.counts.sent.saturating_sub(counts.sent + self.refused));
        let XdpQueue { kernel, rings, lent, .. } = *self;
        drop((kernel, rings));
        for frame in lent.into_iter().flatten() {
            pool.buffers.free(frame);
        }
        counts
    }
}
