//! One flow as the second stage sees it: who is the client, and the order of TCP's segments.
//!
//! A segment that is early goes on at once, and a copy waits. When the gap is filled, the copies
//! follow as shadows, and the segment that filled it shares their fate.

use super::eviction::Worth;
use super::health::Limit;
use super::ingress::{ActivePorts, Ingress, Port};
use super::mark;
use super::memory::Held;
use super::table::Entry;
use super::{STALE, Shared};
use netslice::wire::header::Tcp;
use netslice::wire::{FlowKey, Packet};
use netslice::{Context, Frame};
use std::collections::VecDeque;
use std::net::IpAddr;
use std::time::Duration;

pub const MAX_HELD: usize = 8192;
const MAX_EARLY: usize = 2048;
/// A sequence number that is further off is not of this stream.
const WINDOW: i32 = 1 << 26;
const LOWEST_CLIENT_PORT: u16 = 1024;

#[derive(Clone, Copy)]
pub struct Segment {
    /// That of its first byte of data.
    sequence: u32,
    pub len: u32,
    acknowledged: Option<u32>,
    pub flags: u8,
}

impl Segment {
    #[inline]
    pub fn of(packet: &Packet<&[u8]>) -> Option<Self> {
        let tcp = packet.tcp()?;
        let len = packet.payload().len() as u32;
        let sequence = tcp.sequence().wrapping_add((tcp.flags() & Tcp::SYN != 0).into());
        Some(Segment {
            sequence,
            len,
            acknowledged: (tcp.flags() & Tcp::ACK != 0).then(|| tcp.acknowledgment()),
            flags: tcp.flags(),
        })
    }

    pub fn has(self, flag: u8) -> bool {
        self.flags & flag != 0
    }

    /// The same data, but it ends nothing and acknowledges nothing.
    fn without_control(self) -> Self {
        // The data of a reset is no part of the stream, and neither is data without flags.
        let flags = if self.has(Tcp::RST) { 0 } else { self.flags & !Tcp::FIN };
        Segment { flags, acknowledged: None, ..self }
    }
}

fn distance(from: u32, to: u32) -> i32 {
    to.wrapping_sub(from) as i32
}

/// One direction.
#[derive(Default)]
struct Half {
    next: Option<u32>,
    /// How many bytes before `next` have been seen, up to [`WINDOW`].
    seen: u32,
    acknowledged: Option<u32>,
    has_spoken: bool,
    has_ended: bool,
    has_gap: bool,
    /// In the order of their numbers.
    early: VecDeque<(Segment, Frame)>,
    early_weight: usize,
}

impl Half {
    #[inline]
    fn ahead(&self, sequence: u32) -> i32 {
        self.next.map_or(0, |next| distance(next, sequence))
    }

    /// Whether the receiver has all before `sequence`, so that what we lack of it will not come again.
    fn is_past(&self, sequence: u32) -> bool {
        self.acknowledged.is_some_and(|it| distance(sequence, it) >= 0)
    }

    /// Takes a segment into the stream, over any gap, and returns its mark.
    #[inline]
    fn advance(&mut self, segment: Segment) -> u32 {
        let ahead = self.ahead(segment.sequence);
        let behind = ahead.min(0).unsigned_abs();
        let has_gap = std::mem::take(&mut self.has_gap) || ahead > 0;
        self.seen = if has_gap { 0 } else { self.seen };
        let is_lone = behind > self.seen;
        let new = segment.len.saturating_sub(behind);
        if segment.len >= behind {
            self.next = Some(segment.sequence.wrapping_add(segment.len));
            self.seen = (self.seen + new).min(WINDOW as u32);
        }
        let ends = segment.has(Tcp::FIN) && segment.len >= behind;
        self.has_ended |= ends;
        let flags = [
            (true, mark::IN_STREAM),
            (has_gap, mark::GAP),
            (is_lone, mark::LONE),
            (ends, mark::ENDS_DIRECTION),
        ];
        flags.iter().fold(behind.min(mark::BEHIND), |all, &(holds, flag)| {
            all | if holds { flag } else { 0 }
        })
    }

    #[inline]
    fn is_ready(&self, is_due: impl Fn(&Self, u32) -> bool) -> bool {
        self.early.front().is_some_and(|(first, _)| {
            self.ahead(first.sequence) <= 0 || is_due(self, first.sequence)
        })
    }

    /// Sends the copies that are in order now, and those that are due in spite of a gap.
    #[inline]
    fn release(
        &mut self,
        is_due: impl Fn(&Self, u32) -> bool,
        state: u32,
        held: &Held,
        cx: &mut Context,
    ) {
        while let Some((segment, mut frame)) =
            self.is_ready(&is_due).then(|| self.early.pop_front()).flatten()
        {
            held.give_back(&frame);
            self.early_weight -= Held::weight(&frame);
            let kept =
                frame.mark() & (mark::TO_CLIENT | mark::FROM_RIGHT) | state & mark::ESTABLISHED;
            frame.set_mark(
                kept | mark::TRACKED | mark::SHADOW | mark::STREAM_ONLY | self.advance(segment),
            );
            cx.send(0, frame);
        }
    }

    /// Sends a segment that lets copies go, so that the verdict on those is its own.
    #[cold]
    fn fill_gap(&mut self, mut frame: Frame, held: &Held, cx: &mut Context) {
        let state = frame.mark();
        let mut real = None;
        if state & mark::SHADOW == 0 {
            real = cx.duplicate(&frame);
            frame.set_mark(
                state | if real.is_some() { mark::SHADOW | mark::OPENS } else { mark::NO_ROOM },
            );
        }
        cx.send(0, frame);
        self.release(|_, _| false, state, held, cx);
        if let Some(mut real) = real {
            real.set_mark(state & mark::FROM_RIGHT | mark::SETTLED);
            cx.send(0, real);
        }
    }

    /// Returns whether there was room.
    #[cold]
    fn keep(&mut self, segment: Segment, frame: &Frame, held: &Held, cx: &mut Context) -> bool {
        if self.early.len() == MAX_EARLY || !held.take(frame) {
            return false;
        }
        let Some(copy) = cx.duplicate(frame) else {
            held.give_back(frame);
            return false;
        };
        let place = self
            .early
            .partition_point(|(other, _)| distance(other.sequence, segment.sequence) >= 0);
        self.early_weight += Held::weight(&copy);
        self.early.insert(place, (segment, copy));
        true
    }
}

#[derive(Default)]
pub struct Connection {
    /// That from the lesser end first.
    halves: [Half; 2],
    ingress: Ingress,
    client: usize,
    is_established: bool,
    is_tcp: bool,
    has_data: bool,
    /// The half and the number of a SYN in the middle, which begins a new connection only if it is accepted.
    proposed: Option<(usize, u32)>,
}

impl Entry for Box<Connection> {
    fn worth(&self, idle: Duration) -> Worth {
        match self.is_confirmed() {
            _ if idle > STALE => Worth::Stale,
            true if self.is_tcp => Worth::Confirmed,
            true => Worth::Unconfirmed,
            false if self.has_data => Worth::Unconfirmed,
            false => Worth::Replaceable,
        }
    }

    fn owner(&self, key: &FlowKey) -> IpAddr {
        if self.client == 0 { key.source().ip() } else { key.destination().ip() }
    }
}

impl Connection {
    pub fn new(from: usize, packet: &Packet<&[u8]>, segment: Option<Segment>) -> Self {
        let (source, destination) = packet.ports().unwrap_or_default();
        let is_client = match segment {
            Some(segment) if segment.has(Tcp::SYN) => !segment.has(Tcp::ACK),
            Some(_) => source >= destination,
            None => source >= destination.min(LOWEST_CLIENT_PORT),
        };
        let client = from ^ usize::from(!is_client);
        Connection { client, is_tcp: segment.is_some(), ..Connection::default() }
    }

    /// For one that is picked up in its middle, without waiting for the other side to confirm it.
    pub fn establish(&mut self) {
        self.is_established = true;
    }

    /// Starts again with the SYN-ACK that accepts a new connection on the same ports.
    pub fn restart(&mut self, from: usize, packet: &Packet<&[u8]>, segment: Segment) {
        *self =
            Connection { ingress: self.ingress, ..Connection::new(from, packet, Some(segment)) };
        self.halves[from ^ 1].has_spoken = true;
    }

    pub fn is_client(&self, half: usize) -> bool {
        self.client == half
    }

    pub fn is_confirmed(&self) -> bool {
        let is_answered = self.halves.iter().all(|half| half.has_spoken);
        self.is_established && is_answered && !self.ingress.may_be_forged()
    }

    /// Notes the port that a packet came from, and returns what may be believed of its segment.
    #[inline]
    pub fn check_port(
        &mut self,
        from: usize,
        port: Port,
        segment: Option<Segment>,
        active: &ActivePorts,
    ) -> Option<Segment> {
        self.ingress.note(from, port, segment.map(|it| it.flags), active);
        if self.ingress.is_wrong_port(from, port) {
            return segment.map(Segment::without_control);
        }
        segment
    }

    /// Whether it is a TCP connection that has got under way, and may still send data.
    pub fn is_open(&self) -> bool {
        let may_go_on = self.halves.iter().any(|half| half.has_spoken && !half.has_ended);
        self.is_tcp && (self.is_established || self.has_data) && may_go_on
    }

    /// That of the copies which wait for a gap to be filled.
    #[inline]
    pub fn early_weight(&self) -> usize {
        self.halves[0].early_weight + self.halves[1].early_weight
    }

    pub fn is_early(&self, from: usize, segment: Segment) -> bool {
        segment.len > 0 && self.halves[from].ahead(segment.sequence) > 0
    }

    pub fn flush(&mut self, held: &Held, cx: &mut Context) {
        let state = if self.is_established { mark::ESTABLISHED } else { 0 };
        for half in [self.client, self.client ^ 1] {
            self.halves[half].release(|_, _| true, state, held, cx);
        }
    }

    /// Whether these ports are being used again.
    pub fn is_replaced(&mut self, from: usize, segment: Segment) -> bool {
        if !segment.has(Tcp::SYN) {
            return false;
        } else if segment.has(Tcp::ACK) {
            return segment.acknowledged.is_some_and(|it| self.proposed == Some((from ^ 1, it)));
        }
        let half = &self.halves[from];
        if half.next.is_some_and(|next| next.wrapping_sub(half.seen) != segment.sequence) {
            self.proposed = Some((from, segment.sequence));
        }
        false
    }

    /// Returns the mark of a packet from half `from`.
    #[inline]
    pub fn note(&mut self, from: usize, segment: Option<Segment>) -> u32 {
        let is_first = !self.halves[from].has_spoken;
        self.has_data |= segment.is_some_and(|it| it.len > 0);
        self.halves[from].has_spoken |= segment.is_none_or(|it| !it.has(Tcp::RST));
        let confirms =
            segment.is_none_or(|it| it.flags & (Tcp::SYN | Tcp::ACK | Tcp::RST) == Tcp::ACK);
        self.is_established |= confirms && self.halves.iter().all(|half| half.has_spoken);
        let flags = [
            (is_first, mark::BEGINS_DIRECTION),
            (from != self.client, mark::TO_CLIENT),
            (self.is_established, mark::ESTABLISHED),
        ];
        flags.iter().fold(mark::TRACKED, |all, &(holds, flag)| all | if holds { flag } else { 0 })
    }

    #[inline]
    fn acknowledge(
        &mut self,
        half: usize,
        sequence: u32,
        state: u32,
        held: &Held,
        cx: &mut Context,
    ) {
        let half = &mut self.halves[half];
        half.acknowledged = Some(sequence);
        if half.ahead(sequence).unsigned_abs() > WINDOW as u32 {
            // We were wrong about where the stream is.
            half.release(|_, _| true, state, held, cx);
            half.next = None;
            half.has_gap = true;
        }
        half.next.get_or_insert(sequence);
        half.release(Half::is_past, state, held, cx);
    }

    /// Sends the frame on, after any copies that have to come first. Returns whether the flow is over.
    /// Without `may_wait`, no copy of an early segment is kept.
    #[inline]
    pub fn take(
        &mut self,
        from: usize,
        segment: Segment,
        mut frame: Frame,
        may_wait: bool,
        shared: &Shared,
        cx: &mut Context,
    ) -> bool {
        let held = &shared.segments;
        let mut state = frame.mark();
        let ahead = self.halves[from].ahead(segment.sequence);
        // Only a reset with just the right number counts (RFC 5961 §3.2).
        let is_reset =
            segment.has(Tcp::RST) && (0..=i32::from(self.halves[from].has_ended)).contains(&ahead);
        if is_reset {
            self.flush(held, cx);
        } else if let Some(sequence) = segment.acknowledged
            && !segment.has(Tcp::RST)
            && ahead.unsigned_abs() <= WINDOW as u32
        {
            self.acknowledge(from ^ 1, sequence, state, held, cx);
        }
        let half = &mut self.halves[from];
        let is_refused = segment.has(Tcp::RST)
            || ahead.unsigned_abs() > WINDOW as u32
            || if segment.has(Tcp::SYN) { ahead != 0 } else { !segment.has(Tcp::ACK) };
        // A keep-alive probe may have any one byte (RFC 9293 §3.8.4).
        let is_probe =
            (ahead, segment.len) == (-1, 1) && half.is_past(segment.sequence.wrapping_add(1));
        if is_refused {
            state |= if segment.len > 0 { mark::LONE } else { 0 };
        } else if (segment.len == 0 || is_probe) && !segment.has(Tcp::FIN) {
            half.next.get_or_insert(segment.sequence);
        } else if ahead <= 0 {
            state |= half.advance(segment);
        } else if half.is_past(segment.sequence)
            || !may_wait
            || !half.keep(segment, &frame, held, cx)
        {
            let is_full = !half.is_past(segment.sequence);
            if is_full {
                shared.count(Limit::Segments, cx);
            }
            if is_full && shared.settings.fails_closed() {
                state |= mark::NO_ROOM;
            } else {
                half.release(
                    |_, sequence| distance(sequence, segment.sequence) >= 0,
                    state,
                    held,
                    cx,
                );
                state |= half.advance(segment);
            }
        }
        frame.set_mark(state);
        if half.is_ready(|_, _| false) {
            half.fill_gap(frame, held, cx);
            return false;
        }
        let is_over = is_reset || self.halves.iter().all(|half| half.has_ended);
        if is_over {
            self.flush(held, cx);
            frame.set_mark(state | mark::ENDS_FLOW);
        }
        cx.send(0, frame);
        is_over
    }
}
