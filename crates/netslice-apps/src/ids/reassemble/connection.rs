//! One flow's tracking state: which end is the client, and the order of its TCP segments.
//!
//! An early (out-of-order) segment is forwarded at once, and a copy of it waits. When the gap is
//! filled, the copies follow as pseudo packets, and the segment that filled the gap inherits their
//! verdict.

use crate::common::app_layer::is_from_server;
use crate::ids::health::Limit;
use crate::ids::ingress::{ActivePorts, BridgePort, Ingress};
use crate::ids::mark;
use crate::ids::table::Entry;
use crate::ids::table::eviction::Worth;
use crate::ids::table::memcap::FrameCap;
use crate::ids::{IdsShared, STALE_AGE};
use netslice::wire::header::Tcp;
use netslice::wire::{FlowKey, Packet};
use netslice::{Context, Frame};
use std::collections::VecDeque;
use std::net::IpAddr;
use std::time::Duration;

/// The most early segments that all replicas together hold.
pub const MAX_EARLY_SEGMENTS: usize = 8192;
/// The most early segments of one direction of one connection.
const MAX_EARLY_PER_STREAM: usize = 2048;
/// A sequence number that is further than this from the expected one is not part of the stream.
const WINDOW: i32 = 1 << 26;

/// The fields of a TCP segment that tracking needs.
#[derive(Clone, Copy)]
pub struct Segment {
    /// The sequence number of the first byte of data, which is one past that of a SYN.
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

    /// Returns the segment with the same data, but without the effect of its FIN, RST or ACK.
    fn without_control(self) -> Self {
        // The data of a reset is no part of the stream, and neither is data without flags.
        let flags = if self.has(Tcp::RST) { 0 } else { self.flags & !Tcp::FIN };
        Segment { flags, acknowledged: None, ..self }
    }
}

/// The signed distance between two sequence numbers, which wrap.
fn distance(from: u32, to: u32) -> i32 {
    to.wrapping_sub(from) as i32
}

/// One direction of a connection.
#[derive(Default)]
struct Half {
    /// The next sequence number that the stream expects.
    next: Option<u32>,
    /// How many bytes before `next` have been seen, up to [`WINDOW`].
    seen: u32,
    /// The receiver's latest acknowledgment number.
    acknowledged: Option<u32>,
    has_sent: bool,
    has_ended: bool,
    has_gap: bool,
    /// The copies of early segments, sorted by sequence number.
    early: VecDeque<(Segment, Frame)>,
    early_weight: usize,
}

impl Half {
    /// How far `sequence` lies beyond the next expected byte. The result is negative for a
    /// retransmission.
    #[inline]
    fn ahead(&self, sequence: u32) -> i32 {
        self.next.map_or(0, |next| distance(next, sequence))
    }

    /// Whether the receiver has acknowledged all bytes before `sequence`. Any of those that were
    /// missed will not be retransmitted.
    fn is_acked_up_to(&self, sequence: u32) -> bool {
        self.acknowledged.is_some_and(|it| distance(sequence, it) >= 0)
    }

    /// Appends a segment to the stream, across any gap, and returns the bits for its mark.
    #[inline]
    fn advance(&mut self, segment: Segment) -> u32 {
        let ahead = self.ahead(segment.sequence);
        let behind = ahead.min(0).unsigned_abs();
        let has_gap = std::mem::take(&mut self.has_gap) || ahead > 0;
        if has_gap {
            self.seen = 0;
        }
        let is_out_of_stream = behind > self.seen;
        let new = segment.len.saturating_sub(behind);
        if segment.len >= behind {
            self.next = Some(segment.sequence.wrapping_add(segment.len));
            self.seen = (self.seen + new).min(WINDOW as u32);
        }
        let ends = segment.has(Tcp::FIN) && segment.len >= behind;
        self.has_ended |= ends;
        behind.min(mark::OVERLAP_LEN)
            | mark::IN_STREAM
            | mark::flag_if(has_gap, mark::GAP)
            | mark::flag_if(is_out_of_stream, mark::OUT_OF_STREAM)
            | mark::flag_if(ends, mark::ENDS_DIRECTION)
    }

    /// Whether the first copy is now in order, or `is_due` releases it in spite of a gap.
    #[inline]
    fn is_ready(&self, is_due: impl Fn(&Self, u32) -> bool) -> bool {
        self.early.front().is_some_and(|(first, _)| {
            self.ahead(first.sequence) <= 0 || is_due(self, first.sequence)
        })
    }

    /// Sends as pseudo packets the copies that are now in order, and those that `is_due` releases.
    #[inline]
    fn release(
        &mut self,
        is_due: impl Fn(&Self, u32) -> bool,
        marks: u32,
        cap: &FrameCap,
        cx: &mut Context,
    ) {
        while self.is_ready(&is_due)
            && let Some((segment, mut frame)) = self.early.pop_front()
        {
            cap.give_back(&frame);
            self.early_weight -= FrameCap::weight(&frame);
            let kept =
                (frame.mark() & (mark::TO_CLIENT | mark::FROM_RIGHT)) | (marks & mark::ESTABLISHED);
            frame.set_mark(
                kept | mark::TRACKED | mark::PSEUDO | mark::STREAM_ONLY | self.advance(segment),
            );
            cx.send(0, frame);
        }
    }

    /// Sends a segment that fills a gap. It goes first as a pseudo packet, then the copies follow,
    /// and last the real frame, which inherits the verdict on them all.
    #[cold]
    fn fill_gap(&mut self, mut frame: Frame, cap: &FrameCap, cx: &mut Context) {
        let marks = frame.mark();
        let mut real = None;
        if marks & mark::PSEUDO == 0 {
            real = cx.duplicate(&frame);
            frame.set_mark(
                marks
                    | if real.is_some() {
                        mark::PSEUDO | mark::FIRST_PSEUDO
                    } else {
                        mark::NO_ROOM
                    },
            );
        }
        cx.send(0, frame);
        self.release(|_, _| false, marks, cap, cx);
        if let Some(mut real) = real {
            real.set_mark((marks & mark::FROM_RIGHT) | mark::INHERITS_VERDICT);
            cx.send(0, real);
        }
    }

    /// Keeps a copy of an early segment. Returns whether there was room.
    #[cold]
    fn keep(&mut self, segment: Segment, frame: &Frame, cap: &FrameCap, cx: &mut Context) -> bool {
        if self.early.len() == MAX_EARLY_PER_STREAM || !cap.take(frame) {
            return false;
        }
        let Some(copy) = cx.duplicate(frame) else {
            cap.give_back(frame);
            return false;
        };
        let place = self
            .early
            .partition_point(|(other, _)| distance(other.sequence, segment.sequence) >= 0);
        self.early_weight += FrameCap::weight(&copy);
        self.early.insert(place, (segment, copy));
        true
    }
}

#[derive(Default)]
pub struct Connection {
    /// The two directions. Half 0 goes the way of the flow's table key.
    halves: [Half; 2],
    ingress: Ingress,
    /// The index of the half that the client sends.
    client: usize,
    is_established: bool,
    is_tcp: bool,
    has_data: bool,
    /// Whether a SYN has shown which end is the client.
    has_handshake: bool,
    /// A passive detector keeps a closed connection, so that its last packets do not begin another.
    pub is_closed: bool,
    /// The half and the sequence number of a SYN that came midstream. It begins a new connection
    /// only if the other end accepts it.
    proposed: Option<(usize, u32)>,
}

impl Entry for Box<Connection> {
    fn worth(&self, idle: Duration) -> Worth {
        if idle > STALE_AGE || self.is_closed {
            Worth::Stale
        } else if self.is_confirmed() && self.is_tcp {
            Worth::Confirmed
        } else if self.is_confirmed() || self.has_data {
            Worth::Unconfirmed
        } else {
            Worth::Replaceable
        }
    }

    fn owner(&self, key: &FlowKey) -> IpAddr {
        if self.client == 0 { key.source().ip() } else { key.destination().ip() }
    }
}

impl Connection {
    /// Starts to track a flow at a packet of half `from`. Its sender is the client, unless a SYN or the
    /// payload shows otherwise.
    pub fn new(from: usize, packet: &Packet<&[u8]>, segment: Option<Segment>) -> Self {
        let shown = |ports| is_from_server(packet.payload(), ports, segment.is_some());
        let is_client = match segment {
            Some(segment) if segment.has(Tcp::SYN) => !segment.has(Tcp::ACK),
            _ => packet.ports().and_then(shown) != Some(true),
        };
        let client = from ^ usize::from(!is_client);
        let has_handshake = segment.is_some_and(|it| it.has(Tcp::SYN));
        Connection { client, is_tcp: segment.is_some(), has_handshake, ..Connection::default() }
    }

    /// Lets the first payload of a connection that was picked up midstream show which end is the client.
    #[inline]
    pub fn check_direction(&mut self, from: usize, packet: &Packet<&[u8]>) {
        if self.is_tcp
            && !self.has_handshake
            && !self.has_data
            && let Some(is_from_server) =
                packet.ports().and_then(|ports| is_from_server(packet.payload(), ports, true))
        {
            self.client = from ^ usize::from(is_from_server);
        }
    }

    /// Whether a segment begins a connection in the place of this one, which has closed.
    #[inline]
    pub fn is_reopened_by(&self, from: usize, segment: Segment) -> bool {
        let half = &self.halves[from];
        let is_repeated = || {
            let ahead = i64::from(half.ahead(segment.sequence));
            -ahead <= half.seen.into() && ahead + i64::from(segment.len) <= 0
        };
        let has_news = segment.has(Tcp::SYN) || (segment.len > 0 && !is_repeated());
        self.is_closed && has_news && !segment.has(Tcp::RST)
    }

    /// Treats a connection that was picked up midstream as established, without waiting for the
    /// other end.
    pub fn establish(&mut self) {
        self.is_established = true;
    }

    /// Starts again with the SYN-ACK that accepts a new connection on the same ports.
    pub fn restart(&mut self, from: usize, packet: &Packet<&[u8]>, segment: Segment) {
        *self =
            Connection { ingress: self.ingress, ..Connection::new(from, packet, Some(segment)) };
        self.halves[from ^ 1].has_sent = true;
    }

    pub fn is_client(&self, half: usize) -> bool {
        self.client == half
    }

    /// Whether both ends have sent, and one sender cannot have forged both directions.
    pub fn is_confirmed(&self) -> bool {
        let is_answered = self.halves.iter().all(|half| half.has_sent);
        self.is_established && is_answered && !self.ingress.may_be_forged()
    }

    /// Records the port that a packet came from. Returns its segment, stripped of control flags if
    /// the port is the peer's.
    #[inline]
    pub fn check_port(
        &mut self,
        from: usize,
        port: BridgePort,
        segment: Option<Segment>,
        active: &ActivePorts,
    ) -> Option<Segment> {
        self.ingress.note(from, port, segment.map(|it| it.flags), active);
        if self.ingress.is_wrong_port(from, port) {
            return segment.map(Segment::without_control);
        }
        segment
    }

    /// Whether this is a TCP connection that is past its handshake or has data, and may still send
    /// more.
    pub fn is_open(&self) -> bool {
        let may_go_on = self.halves.iter().any(|half| half.has_sent && !half.has_ended);
        self.is_tcp && (self.is_established || self.has_data) && may_go_on
    }

    /// The weight of the copies that wait for a gap to be filled.
    #[inline]
    pub fn early_weight(&self) -> usize {
        self.halves[0].early_weight + self.halves[1].early_weight
    }

    pub fn is_early(&self, from: usize, segment: Segment) -> bool {
        segment.len > 0 && self.halves[from].ahead(segment.sequence) > 0
    }

    /// Sends all waiting copies, across their gaps.
    pub fn flush(&mut self, cap: &FrameCap, cx: &mut Context) {
        let marks = mark::flag_if(self.is_established, mark::ESTABLISHED);
        for half in [self.client, self.client ^ 1] {
            self.halves[half].release(|_, _| true, marks, cap, cx);
        }
    }

    /// Whether `segment` is a SYN-ACK that accepts a new connection on the same ports. A midstream
    /// SYN is recorded for that.
    pub fn is_replaced(&mut self, from: usize, segment: Segment) -> bool {
        if !segment.has(Tcp::SYN) {
            return false;
        }
        if segment.has(Tcp::ACK) {
            return segment.acknowledged.is_some_and(|it| self.proposed == Some((from ^ 1, it)));
        }
        let half = &self.halves[from];
        if half.next.is_some_and(|next| next.wrapping_sub(half.seen) != segment.sequence) {
            self.proposed = Some((from, segment.sequence));
        }
        false
    }

    /// Updates the handshake state with a packet of half `from`, and returns the bits for its mark.
    #[inline]
    pub fn note(&mut self, from: usize, segment: Option<Segment>) -> u32 {
        let is_first = !self.halves[from].has_sent;
        self.has_data |= segment.is_some_and(|it| it.len > 0);
        self.halves[from].has_sent |= segment.is_none_or(|it| !it.has(Tcp::RST));
        let confirms =
            segment.is_none_or(|it| it.flags & (Tcp::SYN | Tcp::ACK | Tcp::RST) == Tcp::ACK);
        self.is_established |= confirms && self.halves.iter().all(|half| half.has_sent);
        mark::TRACKED
            | mark::flag_if(is_first, mark::BEGINS_DIRECTION)
            | mark::flag_if(from != self.client, mark::TO_CLIENT)
            | mark::flag_if(self.is_established, mark::ESTABLISHED)
    }

    /// Handles an acknowledgment of the data in `half`, and skips the gaps that the receiver has
    /// passed.
    #[inline]
    fn acknowledge(
        &mut self,
        half: usize,
        sequence: u32,
        marks: u32,
        cap: &FrameCap,
        cx: &mut Context,
    ) {
        let half = &mut self.halves[half];
        half.acknowledged = Some(sequence);
        if half.ahead(sequence).unsigned_abs() > WINDOW as u32 {
            // The acknowledgment is far from the tracked position, so resynchronise on it.
            half.release(|_, _| true, marks, cap, cx);
            half.next = None;
            half.has_gap = true;
        }
        half.next.get_or_insert(sequence);
        half.release(Half::is_acked_up_to, marks, cap, cx);
    }

    /// Sends the frame on, after any copies that must precede it. Returns whether the flow is over.
    /// Unless `may_wait` is set, no copy of an early segment is kept.
    #[inline]
    pub fn add_segment(
        &mut self,
        from: usize,
        segment: Segment,
        mut frame: Frame,
        may_wait: bool,
        shared: &IdsShared,
        cx: &mut Context,
    ) -> bool {
        let cap = &shared.segments;
        let mut marks = frame.mark();
        let ahead = self.halves[from].ahead(segment.sequence);
        // Only a reset with exactly the expected sequence number counts (RFC 5961 §3.2).
        let is_reset =
            segment.has(Tcp::RST) && (0..=i32::from(self.halves[from].has_ended)).contains(&ahead);
        if is_reset {
            self.flush(cap, cx);
        } else if let Some(sequence) = segment.acknowledged
            && !segment.has(Tcp::RST)
            && ahead.unsigned_abs() <= WINDOW as u32
        {
            self.acknowledge(from ^ 1, sequence, marks, cap, cx);
        }
        let half = &mut self.halves[from];
        let has_usable_flags =
            if segment.has(Tcp::SYN) { ahead == 0 } else { segment.has(Tcp::ACK) };
        let is_refused =
            segment.has(Tcp::RST) || ahead.unsigned_abs() > WINDOW as u32 || !has_usable_flags;
        // A keep-alive probe may have any one byte (RFC 9293 §3.8.4).
        let is_probe = ahead == -1
            && segment.len == 1
            && half.is_acked_up_to(segment.sequence.wrapping_add(1));
        if is_refused {
            marks |= mark::flag_if(segment.len > 0, mark::OUT_OF_STREAM);
        } else if (segment.len == 0 || is_probe) && !segment.has(Tcp::FIN) {
            half.next.get_or_insert(segment.sequence);
        } else if ahead <= 0 {
            marks |= half.advance(segment);
        } else if half.is_acked_up_to(segment.sequence)
            || !may_wait
            || !half.keep(segment, &frame, cap, cx)
        {
            // The segment is early and no copy waits: either the receiver already has the missing
            // bytes, or there is no room.
            let is_full = !half.is_acked_up_to(segment.sequence);
            if is_full {
                shared.count(Limit::Segments, cx);
            }
            if is_full && shared.settings.fails_closed() {
                marks |= mark::NO_ROOM;
            } else {
                half.release(
                    |_, sequence| distance(sequence, segment.sequence) >= 0,
                    marks,
                    cap,
                    cx,
                );
                marks |= half.advance(segment);
            }
        }
        frame.set_mark(marks);
        if half.is_ready(|_, _| false) {
            half.fill_gap(frame, cap, cx);
            return false;
        }
        let is_over = is_reset || self.halves.iter().all(|half| half.has_ended);
        if is_over {
            self.flush(cap, cx);
            frame.set_mark(marks | mark::ENDS_FLOW);
        }
        cx.send(0, frame);
        is_over
    }
}
