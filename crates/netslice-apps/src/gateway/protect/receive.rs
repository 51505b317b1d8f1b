//! Sorting what comes from the WAN, and opening it.

use super::{Work, too_big};
use crate::common::esp::{self, Inbound, Opened};
use crate::common::reassembly::Piece;
use crate::gateway::accelerate::format;
use crate::gateway::handshake::{self, Rejection};
use crate::gateway::outer::{IPV4_IN_IP, IPV6_IN_IP, write_link};
use crate::gateway::shared::{Counts, Event, Lane, Session, Sign, TunnelView, View, lock};
use crate::gateway::{LAN, Path};
use netslice::wire::header::{Ethernet, Udp};
use netslice::wire::{ether_type, protocol};
use netslice::{Batch, Context, Frame};
use std::ops::Range;
use std::sync::MutexGuard;
use std::sync::atomic::Ordering::Relaxed;

const CONGESTED: u8 = 3;

/// An outer packet. Bare ESP has port zero.
struct Arrival {
    path: Path,
    payload: Range<usize>,
    ecn: u8,
}

/// The SA that the last packet was for, kept locked for those that follow.
struct Open<'view> {
    spi: u32,
    mark: u32,
    tunnel: &'view TunnelView,
    session: &'view Session,
    index: usize,
    lane: &'view Lane<Inbound>,
    sa: Option<MutexGuard<'view, Inbound>>,
    counts: Counts,
    /// Whether the control side has been told of it in this batch.
    is_reported: bool,
    /// That of packets which need no more than to be opened.
    signature: Option<Signature>,
}

/// The addresses, the ports and the SPI of an outer packet, and where its ESP starts.
#[derive(Clone, Copy, PartialEq)]
struct Signature(u64, u64, usize);

impl Signature {
    /// For admitted IPv4 without options, fragments or a congestion mark.
    #[inline(always)]
    fn of(frame: &[u8]) -> Option<Self> {
        let head = frame.first_chunk::<46>()?;
        let word = |at: usize| {
            u64::from(u32::from_ne_bytes([head[at], head[at + 1], head[at + 2], head[at + 3]]))
        };
        let udp_len = usize::from(u16::from_be_bytes([head[38], head[39]]));
        let (rest, start) = match head[23] {
            protocol::UDP if 34 + udp_len == frame.len() => (word(34) << 32 | word(42), 42),
            esp::PROTOCOL => (word(34), 34),
            _ => return None,
        };
        let is_plain =
            head[12..15] == [8, 0, 0x45] && head[15] & 1 | head[20] & 0x3f | head[21] == 0;
        is_plain.then_some(Signature(word(26) << 32 | word(30), rest, start))
    }
}

impl<'view> Open<'view> {
    fn find(spi: u32, view: &'view View) -> Option<Self> {
        let (mark, session, index) = view.inbound.get(&spi)?;
        let tunnel = view.tunnels.get(mark)?;
        let lane = session.inbound.get(*index)?;
        Some(Open {
            spi,
            mark: *mark,
            tunnel,
            session,
            index: *index,
            lane,
            sa: None,
            counts: Counts::default(),
            is_reported: false,
            signature: None,
        })
    }

    /// Leaves the inner packet in the frame. Returns whether there is one, and whether it is the newest.
    #[inline(always)]
    fn unpack(
        &mut self,
        frame: &mut Frame,
        payload: Range<usize>,
    ) -> Result<(bool, bool), &'static str> {
        let sa = self.sa.get_or_insert_with(|| lock(&self.lane.sa));
        let opened = match sa.open(&mut frame[payload.clone()]) {
            Ok(opened) => opened,
            Err(reason) => examine_refused(sa, self.tunnel, reason, &mut frame[payload.clone()])?,
        };
        let inner = payload.start + opened.payload.start..payload.start + opened.payload.end;
        self.counts.packets += 1;
        let kind = match opened.next_header {
            IPV4_IN_IP => ether_type::IPV4,
            IPV6_IN_IP => ether_type::IPV6,
            esp::DUMMY => {
                self.heed(&frame[inner]);
                return Ok((false, opened.is_newest));
            }
            format::NEXT_HEADER if self.tunnel.tunnel.features.wraps() => format::ETHER_TYPE,
            format::NEXT_HEADER => {
                self.tunnel.noticed.note_mismatch();
                return Err("mismatch");
            }
            _ => return Err("not_ip"),
        };
        self.counts.asking += 1;
        self.counts.bytes += inner.len() as u64;
        frame.truncate(inner.end);
        frame.trim_front(inner.start - Ethernet::LEN);
        write_link(frame, kind);
        frame.set_mark(self.mark);
        Ok((true, opened.is_newest))
    }

    #[cold]
    fn heed(&mut self, dummy: &[u8]) {
        let Some(sign) = Sign::read(dummy) else { return };
        let noticed = &self.tunnel.noticed;
        if self.tunnel.gate.is_some() {
            self.counts.asking += u64::from(sign.flags & Sign::ASKS);
            noticed.signs.fetch_or(sign.flags, Relaxed);
            noticed.outbound_mtu.fetch_max(sign.mtu.into(), Relaxed);
        } else if dummy.ends_with(Sign::STALE_MAGIC) && sign.flags == Sign::STALE {
            noticed.peer_received.fetch_max(sign.received, Relaxed);
        }
    }
}

impl Drop for Open<'_> {
    fn drop(&mut self) {
        self.sa.iter().for_each(|sa| self.lane.count(sa.received(), self.counts));
    }
}

/// Looks for a lost state file behind a packet that `sa` has refused. If that was ours, the packet may
/// open after all.
#[cold]
fn examine_refused(
    sa: &mut Inbound,
    tunnel: &TunnelView,
    reason: &'static str,
    packet: &mut [u8],
) -> Result<Opened, &'static str> {
    let noticed = &tunnel.noticed;
    if reason == "bad_icv" && !noticed.bad_icv.load(Relaxed) {
        noticed.bad_icv.store(true, Relaxed);
    }
    let is_manual = tunnel.gate.is_none();
    // An old extended number is taken for one from after the low half has wrapped, and fails its ICV.
    if !is_manual || !matches!(reason, "replayed" | "bad_icv") {
        return Err(reason);
    }
    if !noticed.stale_number.load(Relaxed) && sa.is_authentic_from_start(packet) {
        noticed.stale_number.store(true, Relaxed);
    } else if noticed.may_search_number.swap(false, Relaxed)
        && let Some(number) = sa.search_number(packet)
    {
        if number > sa.received() {
            sa.resynchronise(number);
            return sa.open(packet);
        }
        noticed.stale_number.store(true, Relaxed);
    }
    Err(reason)
}

/// Carries the outer ECN field over (RFC 6040 §4.2). Returns false if the packet is to be dropped.
#[cold]
fn carry_ecn(frame: &mut Frame, outer: u8) -> bool {
    let Ok(mut packet) = frame.packet_mut() else { return true };
    let class = packet.traffic_class();
    match (class & 3, outer) {
        (0, CONGESTED) => return false,
        (1.., CONGESTED) | (2, 1) => packet.set_traffic_class(class & !3 | outer),
        _ => {}
    }
    true
}

impl Work {
    /// `Ok(None)` is for a frame that has served its purpose.
    #[inline(always)]
    fn arrival(&self, frame: &Frame, view: &View) -> Result<Option<Arrival>, &'static str> {
        let packet = frame.packet().map_err(|fault| fault.reason())?;
        let (port, start) = match (packet.protocol(), packet.ports()) {
            (protocol::UDP, Some((from @ 1.., to))) if to == self.shared.port => {
                (from, packet.transport_offset() + Udp::LEN)
            }
            (esp::PROTOCOL, _) => (0, packet.transport_offset()),
            (protocol::ICMPV6, _) if too_big::heed(&packet, frame, view).is_some() => {
                return Ok(None);
            }
            _ => return Err("clear"),
        };
        let path = Path { local: packet.destination(), remote: (packet.source(), port).into() };
        let payload = start..packet.payload_offset() + packet.payload().len();
        Ok((frame.get(payload.clone()) != Some(&[0xff])).then(|| Arrival {
            path,
            payload,
            ecn: packet.traffic_class() & 3,
        }))
    }

    #[cold]
    fn pass_handshake(
        &mut self,
        datagram: &[u8],
        path: Path,
        view: &View,
        cx: &mut Context,
    ) -> Result<(), &'static str> {
        let Some(mark) = handshake::hint(datagram).and_then(|hint| view.hints.get(&hint)) else {
            let expected =
                view.peers.get(&path.remote.ip()).and_then(|mark| view.tunnels.get(mark));
            expected.iter().for_each(|tunnel| tunnel.noticed.stranger.store(true, Relaxed));
            return Err("unknown_peer");
        };
        // Anybody can work out the keys of a tunnel without encryption.
        let may_call = |it: &&TunnelView| {
            it.tunnel.is_encrypted()
                || it.path.is_some_and(|known| known.remote.ip() == path.remote.ip())
        };
        let tunnel = view.tunnels.get(mark).filter(may_call).ok_or("unknown_peer")?;
        match tunnel.gate.as_ref().ok_or("unknown_peer")?.admit(datagram) {
            Ok(message) => {
                let is_queued =
                    self.ask_control(tunnel, Event::Handshake(*mark, path, message), cx);
                if is_queued { Ok(()) } else { Err("control_busy") }
            }
            Err(rejection) => {
                if let Rejection::Stale(stamp) = rejection
                    && tunnel.noticed.takes_stale_stamp.swap(false, Relaxed)
                {
                    self.ask_control(tunnel, Event::StaleStamp(*mark, path, stamp), cx);
                }
                Err(rejection.drop_reason())
            }
        }
    }

    pub(super) fn receive(
        &mut self,
        batch: &mut Batch,
        handed: bool,
        view: &View,
        cx: &mut Context,
    ) {
        let mut open: Option<Open<'_>> = None;
        for mut frame in batch.drain() {
            if let (Some(open), Some(signature)) = (&mut open, Signature::of(&frame))
                && open.signature == Some(signature)
            {
                let payload = signature.2..frame.len();
                match open.unpack(&mut frame, payload) {
                    Ok((true, _)) => cx.send(LAN, frame),
                    Ok((false, _)) => cx.consume(frame),
                    Err(reason) => cx.discard(frame, reason),
                }
                continue;
            }
            match Piece::of(&frame) {
                None => self.take(frame, !handed, 0, &mut open, view, cx),
                Some(piece) if ![protocol::UDP, esp::PROTOCOL].contains(&piece.datagram.2) => {
                    cx.discard(frame, "clear")
                }
                Some(piece) => {
                    // One replica has to see all fragments of a datagram.
                    let owner =
                        (piece.datagram.1.wrapping_mul(0x9e37_79b1) >> 16) as usize % cx.replicas();
                    if owner != cx.replica() {
                        cx.hand_to(owner, frame);
                    } else if let Some((whole, longest)) = self.reassembly.add(piece, frame, cx) {
                        self.take(whole, false, longest, &mut open, view, cx);
                    }
                }
            }
        }
    }

    /// `fragments` is the length of the longest that it came in, or zero.
    #[inline(never)]
    fn take<'view>(
        &mut self,
        mut frame: Frame,
        may_steer: bool,
        fragments: usize,
        open: &mut Option<Open<'view>>,
        view: &'view View,
        cx: &mut Context,
    ) {
        let arrival = match self.arrival(&frame, view) {
            Ok(Some(arrival)) => arrival,
            Ok(None) => return cx.consume(frame),
            Err(reason) => return cx.discard(frame, reason),
        };
        let datagram = frame.get(arrival.payload.clone()).unwrap_or_default();
        let is_udp = arrival.path.remote.port() != 0;
        let spi = datagram.first_chunk().copied().map_or(0, u32::from_be_bytes);
        if spi == 0 && is_udp {
            return match self.pass_handshake(datagram, arrival.path, view, cx) {
                Ok(()) => cx.consume(frame),
                Err(reason) => cx.discard(frame, reason),
            };
        } else if open.as_ref().is_none_or(|open| open.spi != spi) {
            *open = Open::find(spi, view);
        }
        let Some(open) = open.as_mut().filter(|open| open.session.in_udp == is_udp) else {
            return cx.discard(frame, "unknown_spi");
        };
        // Where the NIC cannot tell the SAs apart, they are shared out here.
        if may_steer
            && !(self.has_queues && is_udp && open.session.spreads)
            && !open.index.is_multiple_of(cx.replicas())
        {
            return cx.hand_to((cx.replica() + open.index) % cx.replicas(), frame);
        }
        match self.open(&mut frame, arrival, fragments, open) {
            Ok(true) => cx.send(LAN, frame),
            Ok(false) => cx.consume(frame),
            Err(reason) => cx.discard(frame, reason),
        }
    }

    /// Leaves the inner packet in the frame, and returns whether there is one.
    #[inline(always)]
    fn open(
        &self,
        frame: &mut Frame,
        Arrival { mut path, payload, ecn }: Arrival,
        fragments: usize,
        open: &mut Open<'_>,
    ) -> Result<bool, &'static str> {
        let tunnel = open.tunnel;
        let session = open.session;
        let signature = Signature::of(frame);
        let (has_packet, is_newest) = open.unpack(frame, payload)?;
        if !session.in_udp {
            path.remote.set_port(tunnel.path.map_or(self.shared.port, |known| known.remote.port()));
        }
        // Other SAs' source ports say nothing of where the peer listens.
        let may_move =
            tunnel.path != Some(path) && tunnel.roams && (open.index == 0 || !session.spreads);
        let moved = (may_move && is_newest).then_some(path);
        if (moved.is_some() || !session.confirmed.load(Relaxed))
            && !std::mem::replace(&mut open.is_reported, true)
        {
            let event = Event::Heard { tunnel: open.mark, spi: session.spi, path: moved };
            self.shared.tell_control(tunnel, event);
        }
        if fragments > 0 {
            tunnel.noticed.inbound_mtu.store(fragments, Relaxed);
        }
        open.signature = signature.filter(|_| !may_move && fragments == 0);
        if has_packet && ecn & 1 != 0 && !carry_ecn(frame, ecn) {
            Err("congested")
        } else {
            Ok(has_packet)
        }
    }
}
