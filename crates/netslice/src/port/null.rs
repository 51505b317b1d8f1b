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
    longest: usize,
    /// Whether to clear the rest of a frame, which otherwise shows what the buffer held before.
    clears_payload: bool,
}

impl List {
    fn push(&mut self, written: &[u8], len: usize) {
        self.bytes.extend(written);
        self.longest = self.longest.max(len);
        self.entries.push((written.len() as u32, len as u32));
    }
}

pub struct Null(Arc<List>);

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
        let queue = |_| NullQueue {
            list: Arc::clone(&self.0),
            next: (0, 0),
            counts: PortCounts::default(),
        };
        Ok(Opened::new("null", "memory", "batch")
            .with_one_queue_each(seats.iter().map(queue).collect()))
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
        let (list, first) = (&*self.list, out.len());
        match list.longest {
            _ if list.entries.is_empty() => return,
            ..=SMALL_FRAME => stock.pool.take_many(limit, out),
            len => out.extend((0..limit.min(LARGE_BURST)).map_while(|_| stock.pool.alloc(len))),
        }
        let (bytes, entries) = (&list.bytes[..], &list.entries[..]);
        let ((mut index, mut offset), mut counts) = (self.next, self.counts);
        for frame in &mut out[first..] {
            let (written, len) = (entries[index].0 as usize, entries[index].1 as usize);
            frame.renew(len);
            frame.set_origin(arrival.port, arrival.time);
            copy(frame, &bytes[offset..offset + written]);
            counts.count_received(len);
            (index, offset) =
                if index + 1 == entries.len() { (0, 0) } else { (index + 1, offset + written) };
        }
        (self.next, self.counts) = ((index, offset), counts);
        if list.clears_payload {
            out[first..]
                .iter_mut()
                .for_each(|frame| frame.iter_mut().skip(HEADER).for_each(|byte| *byte = 0));
        }
    }

    fn send(&mut self, frames: &mut Vec<Frame>, stock: &mut Stock) {
        self.counts.sent += frames.len() as u64;
        self.counts.sent_bytes += frames.iter().map(|frame| frame.len() as u64).sum::<u64>();
        stock.pool.free_all(frames);
    }

    fn offloads(&self) -> Offloads {
        Offloads::SuperFrames
    }

    fn source(&self) -> Source<'_> {
        if self.list.entries.is_empty() { Source::Silent } else { Source::OnDemand { ready: true } }
    }

    fn counts(&mut self) -> PortCounts {
        self.counts
    }
}

/// Copies a header with two overlapping moves, where a call to `memcpy` would cost more.
#[inline]
fn copy(to: &mut [u8], from: &[u8]) {
    const HALF: usize = HEADER / 2;
    match (to.get_mut(..from.len()), from.len()) {
        (Some(to), len @ HALF..=HEADER) => {
            to[..HALF].copy_from_slice(&from[..HALF]);
            to[len - HALF..].copy_from_slice(&from[len - HALF..]);
        }
        (to, _) => to.into_iter().for_each(|to| to.copy_from_slice(from)),
    }
}
