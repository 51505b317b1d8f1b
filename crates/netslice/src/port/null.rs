//! `null:`, which receives a list of frames over and over and discards what is sent.

use super::{
    Arrival, Backend, Capabilities, Driver, Host, Intake, LARGE_BURST, Opened, PortSpec, Queue,
    QueueStats, RxSource, RxState, SliceResources,
};
use crate::base::account::PortCounts;
use crate::frame::{CountedPool, Frame, Offloads, SMALL_FRAME};
use crate::{Error, Result};
use netslice_wire::Builder;
use std::net::SocketAddr;

const FCS: usize = 4;
/// Enough for the headers of a generated frame, and one cache line.
const HEADER: usize = 64;
const HALF: usize = HEADER / 2;

/// One frame of a list.
#[derive(Clone, Copy)]
struct Entry {
    /// How many of the frame's bytes the list has.
    written: u32,
    len: u32,
}

/// The next frame of a list: the index of its entry, and the offset of its bytes.
struct Cursor {
    index: usize,
    offset: usize,
}

/// The frames to receive, back to back.
#[derive(Clone, Default)]
struct FrameList {
    bytes: Vec<u8>,
    entries: Vec<Entry>,
    longest: usize,
    /// The length of every frame, if they all have the same and are written whole.
    uniform: Option<usize>,
    /// Whether to clear the rest of a frame, which otherwise shows what the buffer held before.
    clears_payload: bool,
}

impl FrameList {
    fn push(&mut self, written: &[u8], len: usize) {
        self.bytes.extend(written);
        self.longest = self.longest.max(len);
        let alike = written.len() == len && (self.entries.is_empty() || self.uniform == Some(len));
        self.uniform = alike.then_some(len);
        self.entries.push(Entry { written: written.len() as u32, len: len as u32 });
    }

    /// Writes the next frame into `frames[0]`. Returns 1, the number of frames written, and its
    /// length.
    fn write(
        &self,
        Cursor { index, offset }: &mut Cursor,
        frames: &mut [Frame],
        arrival: Arrival,
    ) -> (usize, u64) {
        let Entry { written, len } = self.entries[*index];
        let frame = &mut frames[0];
        frame.renew_from(len as usize, arrival.port, arrival.time);
        frame[..written as usize].copy_from_slice(&self.bytes[*offset..][..written as usize]);
        if *index + 1 == self.entries.len() {
            *index = 0;
            *offset = 0;
        } else {
            *index += 1;
            *offset += written as usize;
        }
        (1, len.into())
    }

    /// Like [`write`](Self::write), but fills all `frames` from a list of short frames of one
    /// length. That takes the checks out of the loop, and two overlapping moves replace `memcpy`.
    fn write_short(
        &self,
        len: usize,
        Cursor { offset, .. }: &mut Cursor,
        frames: &mut [Frame],
        arrival: Arrival,
    ) -> (usize, u64) {
        let len = len.clamp(HALF, HEADER);
        let all = &self.bytes[..];
        let mut rest = &all[*offset..];
        for frame in &mut *frames {
            let Some((from, after)) =
                rest.split_at_checked(len).or_else(|| all.split_at_checked(len))
            else {
                break;
            };
            // A long list comes from memory, and the CPU's own prefetcher stops at each page.
            crate::sys::memory::prefetch(from.as_ptr().wrapping_add(2048));
            frame.renew_from(len, arrival.port, arrival.time);
            let to = &mut frame[..len];
            to[..HALF].copy_from_slice(&from[..HALF]);
            to[len - HALF..].copy_from_slice(&from[len - HALF..]);
            rest = after;
        }
        *offset = all.len() - rest.len();
        (frames.len(), (frames.len() * len) as u64)
    }
}

/// The driver of `null:`.
pub struct Null(FrameList);

impl Null {
    pub fn new(spec: &PortSpec, intake: &Intake, among_devices: bool) -> Result<Self> {
        let mut list = FrameList {
            clears_payload: among_devices && spec.frames.is_none(),
            ..FrameList::default()
        };
        if !intake.receives() {
            return Ok(Null(list));
        }
        if let Some(frames) = &spec.frames {
            for frame in frames.iter() {
                if frame.len() > Frame::MAX_LEN {
                    return Err(Error::new(spec, "a frame of the list is too long")
                        .fix(format!("keep each within {} bytes", Frame::MAX_LEN)));
                }
                list.push(frame, frame.len());
            }
        } else {
            for flow in 0..spec.flows as u32 {
                let frame = udp(flow, spec.size - FCS);
                list.push(&frame[..frame.len().min(HEADER)], frame.len());
            }
        }
        Ok(Null(list))
    }
}

/// A datagram whose addresses and source port depend on `flow`.
fn udp(flow: u32, len: usize) -> Vec<u8> {
    let [_, high, middle, low] = flow.to_be_bytes();
    let source = SocketAddr::from(([198, 18, middle, low], 1024 + u16::from(low)));
    let destination = SocketAddr::from(([198, 19, high, 1], 9));
    let mut frame = Builder::udp(source, destination).min_len(len).build();
    // The UDP checksum is zero, since the payload is not always written.
    frame[40..42].fill(0);
    frame
}

impl Driver for Null {
    fn open(self: Box<Self>, resources: &mut [SliceResources], _: &Host) -> Result<Opened> {
        // Each slice starts at its own place in the list, as RSS gives each queue different
        // packets.
        let start = |slice: usize| {
            let before = &self.0.entries[..self.0.entries.len() * slice / resources.len()];
            let offset = before.iter().map(|entry| entry.written as usize).sum();
            Cursor { index: before.len(), offset }
        };
        let queue = |slice| NullQueue {
            list: self.0.clone(),
            next: start(slice),
            counts: PortCounts::default(),
        };
        Ok(Opened::new(Backend::Null, "memory", "batch")
            .with_one_queue_each((0..resources.len()).map(queue).collect()))
    }
}

#[repr(align(128))]
struct NullQueue {
    /// Each queue has its own copy, since cache lines that another core has just read load more
    /// slowly than those in memory.
    list: FrameList,
    next: Cursor,
    counts: PortCounts,
}

impl Queue for NullQueue {
    fn receive(
        &mut self,
        limit: usize,
        arrival: Arrival,
        out: &mut Vec<Frame>,
        pool: &mut CountedPool,
    ) {
        let list = &self.list;
        let first = out.len();
        if list.entries.is_empty() {
            return;
        }
        match list.longest {
            ..=SMALL_FRAME => pool.buffers.take_many(limit, out),
            len => out.extend((0..limit.min(LARGE_BURST)).map_while(|_| pool.buffers.alloc(len))),
        }
        let mut frames = &mut out[first..];
        self.counts.received += frames.len() as u64;
        while !frames.is_empty() {
            let (written, bytes) = match list.uniform {
                Some(len @ HALF..=HEADER) => list.write_short(len, &mut self.next, frames, arrival),
                _ => list.write(&mut self.next, frames, arrival),
            };
            self.counts.received_bytes += bytes;
            frames = &mut frames[written..];
        }
        if list.clears_payload {
            for frame in &mut out[first..] {
                if let Some(payload) = frame.get_mut(HEADER..) {
                    payload.fill(0);
                }
            }
        }
    }

    fn transmit(&mut self, frames: &mut Vec<Frame>, pool: &mut CountedPool) -> usize {
        self.counts.sent += frames.len() as u64;
        self.counts.sent_bytes += pool.buffers.free_all(frames);
        0
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities { rx_is_plain: true, ..Capabilities::new(Offloads::SuperFrames) }
    }

    fn rx_state(&self) -> RxState<'_> {
        if self.list.entries.is_empty() {
            return RxSource::TxOnly.into();
        }
        RxSource::OnDemand { ready: true }.into()
    }

    fn stats(&mut self) -> QueueStats {
        self.counts.into()
    }
}
