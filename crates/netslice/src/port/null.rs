//! `null:`, which receives a list of frames over and over and discards what is sent.

use super::{Arrival, Backend, Host, Intake, LARGE_BURST, Opened, PortSpec, Queue, Seat, Source};
use crate::account::PortCounts;
use crate::frame::{Frame, SMALL_FRAME};
use crate::stage::{Offloads, Stock};
use crate::{Error, Result};
use netslice_wire::Builder;
use std::net::SocketAddr;
use std::sync::Arc;

const FCS: usize = 4;
/// Enough for the headers of a generated frame, and one cache line.
const HEADER: usize = 64;

/// The frames to receive, back to back.
#[derive(Default)]
struct List {
    bytes: Vec<u8>,
    /// For each frame: how many of `bytes` to write, and its length.
    entries: Vec<(u32, u32)>,
    /// Whether to clear the rest of a frame, which otherwise shows what the buffer held before.
    clears_payload: bool,
}

impl List {
    fn push(&mut self, written: &[u8], len: usize) {
        self.bytes.extend(written);
        self.entries.push((written.len() as u32, len as u32));
    }
}

pub struct Null(Arc<List>);

impl Null {
    pub fn new(spec: &PortSpec, intake: &Intake, among_devices: bool) -> Result<Self> {
        let mut list = List { clears_payload: among_devices, ..List::default() };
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
        Ok(Null(Arc::new(list)))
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

impl Backend for Null {
    fn open(self: Box<Self>, seats: &mut [Seat<'_>], _: &Host) -> Result<Opened> {
        let queue = |_| {
            let (list, counts) = (Arc::clone(&self.0), PortCounts::default());
            vec![Box::new(NullQueue { list, next: (0, 0), counts }) as Box<dyn Queue>]
        };
        Ok(Opened {
            backend: "null",
            mode: "memory",
            notes: Vec::new(),
            queue_count: seats.len(),
            queues: (0..seats.len()).map(queue).collect(),
            classifier: None,
        })
    }
}

struct NullQueue {
    list: Arc<List>,
    /// The index of the next entry, and the offset of its bytes.
    next: (usize, usize),
    counts: PortCounts,
}

impl Queue for NullQueue {
    fn receive(&mut self, limit: usize, arrival: Arrival, out: &mut Vec<Frame>, stock: &mut Stock) {
        let List { bytes, entries, clears_payload } = &*self.list;
        let ((mut index, mut offset), mut counts, mut large) = (self.next, self.counts, 0);
        for _ in 0..limit {
            let Some(&(written, len)) = entries.get(index) else { break };
            let (written, len) = (written as usize, len as usize);
            large += usize::from(len > SMALL_FRAME);
            let frame = if large <= LARGE_BURST { stock.pool.alloc(len) } else { None };
            let Some(mut frame) = frame else { break };
            let (header, payload) = frame.split_at_mut(written);
            copy(header, &bytes[offset..offset + written]);
            if *clears_payload {
                payload.fill(0);
            }
            frame.set_origin(arrival.port, arrival.time);
            counts.count_received(len);
            out.push(frame);
            (index, offset) =
                if index + 1 == entries.len() { (0, 0) } else { (index + 1, offset + written) };
        }
        (self.next, self.counts) = ((index, offset), counts);
    }

    fn send(&mut self, frames: &mut Vec<Frame>, stock: &mut Stock) {
        let mut counts = self.counts;
        for frame in frames.drain(..) {
            counts.count_sent(frame.len());
            stock.pool.free(frame);
        }
        self.counts = counts;
    }

    fn offloads(&self) -> Offloads {
        Offloads::SuperFrames
    }

    fn source(&self) -> Source<'_> {
        if self.list.entries.is_empty() { Source::Silent } else { Source::OnDemand }
    }

    fn counts(&mut self) -> PortCounts {
        self.counts
    }
}

/// Copies a header with two overlapping moves, where a call to `memcpy` would cost more.
#[inline]
fn copy(to: &mut [u8], from: &[u8]) {
    const HALF: usize = HEADER / 2;
    match from.len() {
        len @ HALF..=HEADER if len == to.len() => {
            to[..HALF].copy_from_slice(&from[..HALF]);
            to[len - HALF..].copy_from_slice(&from[len - HALF..]);
        }
        _ => to.copy_from_slice(from),
    }
}
