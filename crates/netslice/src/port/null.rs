//! `null:`, which receives a list of frames over and over and discards what is sent.

use super::{
    Arrival, Driver, Host, Intake, LARGE_BURST, Opened, PortSpec, Queue, RxSource, RxState,
    SliceResources,
};
use super::{Backend, Capabilities, QueueStats};
use crate::base::account::PortCounts;
use crate::frame::{CountedPool, Offloads};
use crate::frame::{Frame, SMALL_FRAME};
use crate::{Error, Result};
use netslice_wire::Builder;
use std::net::SocketAddr;

const FCS: usize = 4;
/// Enough for the headers of a generated frame, and one cache line.
const HEADER: usize = 64;
const HALF: usize = HEADER / 2;

/// The frames to receive, back to back.
#[derive(Clone, Default)]
struct List {
    bytes: Vec<u8>,
    /// For each frame: how many of `bytes` to write, and its length.
    entries: Vec<(u32, u32)>,
    longest: usize,
    /// The length of all frames, if they have one and are written whole.
    uniform: Option<usize>,
    /// Whether to clear the rest of a frame, which otherwise shows what the buffer held before.
    clears_payload: bool,
}

impl List {
    fn push(&mut self, written: &[u8], len: usize) {
        self.bytes.extend(written);
        self.longest = self.longest.max(len);
        let alike = written.len() == len && (self.entries.is_empty() || self.uniform == Some(len));
        self.uniform = alike.then_some(len);
        self.entries.push((written.len() as u32, len as u32));
    }

    /// Writes the next frame. Returns how many frames that was, and their bytes.
    fn write(
        &self,
        (index, offset): &mut (usize, usize),
        frames: &mut [Frame],
        arrival: Arrival,
    ) -> (usize, u64) {
        let (written, len) = self.entries[*index];
        let frame = &mut frames[0];
        frame.renew_from(len as usize, arrival.port, arrival.time);
        frame[..written as usize].copy_from_slice(&self.bytes[*offset..][..written as usize]);
        (*index, *offset) = if *index + 1 == self.entries.len() {
            (0, 0)
        } else {
            (*index + 1, *offset + written as usize)
        };
        (1, len.into())
    }

    /// Like [`write`](Self::write), for all `frames` of a list of short ones. With one length the
    /// checks leave the loop, and two overlapping moves take the place of `memcpy`.
    fn write_short(
        &self,
        len: usize,
        (_, offset): &mut (usize, usize),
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

pub struct Null(List);

impl Null {
    pub fn new(spec: &PortSpec, intake: &Intake, among_devices: bool) -> Result<Self> {
        let mut list =
            List { clears_payload: among_devices && spec.frames.is_none(), ..List::default() };
        match &spec.frames {
            _ if !intake.receives() => {}
            Some(frames) if frames.iter().any(|frame| frame.len() > Frame::MAX_LEN) => {
                return Err(Error::new(spec, "a frame of the list is too long")
                    .fix(format!("keep each within {} bytes", Frame::MAX_LEN)));
            }
            Some(frames) => frames.iter().for_each(|frame| list.push(frame, frame.len())),
            None => {
                (0..spec.flows as u32).map(|flow| udp(flow, spec.size - FCS)).for_each(|frame| {
                    list.push(&frame[..frame.len().min(HEADER)], frame.len());
                })
            }
        }
        Ok(Null(list))
    }
}

/// A datagram whose hosts and ports both depend on `flow`.
fn udp(flow: u32, len: usize) -> Vec<u8> {
    let [_, high, middle, low] = flow.to_be_bytes();
    let source = SocketAddr::from(([198, 18, middle, low], 1024 + u16::from(low)));
    let destination = SocketAddr::from(([198, 19, high, 1], 9));
    let mut frame = Builder::udp(source, destination).min_len(len).build();
    // No checksum, since the payload is not always written.
    frame[40..42].fill(0);
    frame
}

impl Driver for Null {
    fn open(self: Box<Self>, resources: &mut [SliceResources], _: &Host) -> Result<Opened> {
        // Each slice starts at its own place, as the queues of a NIC get different packets.
        let start = |slice: usize| {
            let before = &self.0.entries[..self.0.entries.len() * slice / resources.len()];
            (before.len(), before.iter().map(|&(written, _)| written as usize).sum())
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
    /// A copy, since lines that another core has read lately come more slowly than from memory.
    list: List,
    /// The index of the next entry, and the offset of its bytes.
    next: (usize, usize),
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
        match list.longest {
            _ if list.entries.is_empty() => return,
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
            out[first..]
                .iter_mut()
                .for_each(|frame| frame.iter_mut().skip(HEADER).for_each(|byte| *byte = 0));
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
