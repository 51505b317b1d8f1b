//! The inbound path: classifies what arrives from the WAN, reassembles it and decrypts it.

use super::{EspReplica, too_big};
use crate::common::esp::{self, Inbound, Opened};
use crate::common::reassembly::Reassembly;
use crate::gateway::accelerate::format;
use crate::gateway::handshake::{self, Rejection};
use crate::gateway::messages::{Event, Notification};
use crate::gateway::outer::{IPV4_IN_IP, IPV6_IN_IP, write_ethernet};
use crate::gateway::sa::{SaCounters, SaSlot, Session};
use crate::gateway::shared::{GatewayView, InboundSa, TunnelView, lock};
use crate::gateway::{LAN, Path};
use netslice::wire::header::{Ethernet, Udp};
use netslice::wire::{ether_type, protocol};
use netslice::{Batch, Context, Frame};
use std::ops::Range;
use std::sync::MutexGuard;
use std::sync::atomic::Ordering::Relaxed;

/// The ECN codepoint Congestion Experienced (CE).
const CONGESTED: u8 = 3;

/// A parsed outer packet. For bare ESP the path's port is zero.
struct OuterPacket {
    path: Path,
    payload: Range<usize>,
    ecn: u8,
}

/// The SA of the previous packet, which stays locked for the packets that follow.
struct CurrentSa<'view> {
    spi: u32,
    mark: u32,
    tunnel: &'view TunnelView,
    session: &'view Session,
    /// The SA's index in its session.
    index: usize,
    slot: &'view SaSlot<Inbound>,
    /// The lock, which is taken only once a packet is to be decrypted on this replica.
    sa: Option<MutexGuard<'view, Inbound>>,
    counters: SaCounters,
    /// Whether the control plane has been told about this SA in this batch.
    is_reported: bool,
    /// The key of the packets that may take the fast path.
    outer_key: Option<OuterKey>,
}

/// The outer addresses, ports and SPI of a packet. A packet with the same key as the one before it
/// can skip all parsing and lookups.
#[derive(Clone, Copy, PartialEq)]
struct OuterKey {
    addresses: u64,
    ports_and_spi: u64,
    /// The offset of the ESP header.
    start: usize,
}

/// What [`CurrentSa::decrypt`] found in an authentic packet.
struct Decrypted {
    /// False for a dummy packet.
    has_packet: bool,
    /// Whether the packet has the SA's highest sequence number so far.
    is_newest: bool,
}

impl OuterKey {
    /// The key of an admitted IPv4 packet without options, fragmentation or an ECN mark to carry
    /// over.
    #[inline(always)]
    fn of(frame: &[u8]) -> Option<Self> {
        let head = frame.first_chunk::<46>()?;
        let word = |at: usize| {
            u64::from(u32::from_ne_bytes([head[at], head[at + 1], head[at + 2], head[at + 3]]))
        };
        let udp_len = usize::from(u16::from_be_bytes([head[38], head[39]]));
        let (ports_and_spi, start) = match head[23] {
            protocol::UDP if 34 + udp_len == frame.len() => (word(34) << 32 | word(42), 42),
            esp::PROTOCOL => (word(34), 34),
            _ => return None,
        };
        // These are the low ECN bit, the MF flag and the fragment offset.
        let unusual_bits = (head[15] & 1) | (head[20] & 0x3f) | head[21];
        let is_plain = head[12..15] == [8, 0, 0x45] && unusual_bits == 0;
        is_plain.then_some(OuterKey { addresses: word(26) << 32 | word(30), ports_and_spi, start })
    }
}

impl<'view> CurrentSa<'view> {
    fn find(spi: u32, view: &'view GatewayView) -> Option<Self> {
        let InboundSa { mark, session, index } = view.inbound.get(&spi)?;
        let tunnel = view.tunnels.get(mark)?;
        let slot = session.inbound.get(*index)?;
        Some(CurrentSa {
            spi,
            mark: *mark,
            tunnel,
            session,
            index: *index,
            slot,
            sa: None,
            counters: SaCounters::default(),
            is_reported: false,
            outer_key: None,
        })
    }

    /// Decrypts in place, and leaves the inner packet in the frame behind an Ethernet header.
    #[inline(always)]
    fn decrypt(
        &mut self,
        frame: &mut Frame,
        payload: Range<usize>,
    ) -> Result<Decrypted, &'static str> {
        let sa = self.sa.get_or_insert_with(|| lock(&self.slot.sa));
        let opened = match sa.open(&mut frame[payload.clone()]) {
            Ok(opened) => opened,
            Err(reason) => examine_refused(sa, self.tunnel, reason, &mut frame[payload.clone()])?,
        };
        let inner = payload.start + opened.payload.start..payload.start + opened.payload.end;
        self.counters.packets += 1;
        let kind = match opened.next_header {
            IPV4_IN_IP => ether_type::IPV4,
            IPV6_IN_IP => ether_type::IPV6,
            esp::DUMMY => {
                self.on_dummy(&frame[inner]);
                return Ok(Decrypted { has_packet: false, is_newest: opened.is_newest });
            }
            format::NEXT_HEADER if self.tunnel.tunnel.features.has_header() => format::ETHER_TYPE,
            format::NEXT_HEADER => {
                self.tunnel.observed.note_mismatch();
                return Err("mismatch");
            }
            _ => return Err("not_ip"),
        };
        self.counters.needing_reply += 1;
        self.counters.bytes += inner.len() as u64;
        frame.truncate(inner.end);
        frame.trim_front(inner.start - Ethernet::LEN);
        write_ethernet(frame, kind);
        frame.set_mark(self.mark);
        Ok(Decrypted { has_packet: true, is_newest: opened.is_newest })
    }

    /// Passes the notification in a dummy packet to the control plane.
    #[cold]
    fn on_dummy(&mut self, dummy: &[u8]) {
        let Some(notification) = Notification::read(dummy) else { return };
        let observed = &self.tunnel.observed;
        if self.tunnel.authenticator.is_some() {
            self.counters.needing_reply +=
                u64::from(notification.flags & Notification::ACK_REQUEST);
            observed.notification_flags.fetch_or(notification.flags, Relaxed);
            observed.outbound_mtu.fetch_max(notification.mtu.into(), Relaxed);
        } else if dummy.ends_with(Notification::STALE_MAGIC)
            && notification.flags == Notification::STALE_SEQUENCE
        {
            observed.peer_received.fetch_max(notification.received, Relaxed);
        }
    }
}

impl Drop for CurrentSa<'_> {
    fn drop(&mut self) {
        if let Some(sa) = &self.sa {
            self.slot.count(sa.received(), self.counters);
        }
    }
}

/// Checks whether a packet that `sa` has refused points to a lost state file. If the lost file was
/// ours, the SA is resynchronised and the packet is decrypted after all.
#[cold]
fn examine_refused(
    sa: &mut Inbound,
    tunnel: &TunnelView,
    reason: &'static str,
    packet: &mut [u8],
) -> Result<Opened, &'static str> {
    let observed = &tunnel.observed;
    if reason == "bad_icv" && !observed.bad_icv.load(Relaxed) {
        observed.bad_icv.store(true, Relaxed);
    }
    let is_manual = tunnel.authenticator.is_none();
    // An old extended sequence number is assumed to be from after the next wrap, so it fails as
    // `bad_icv`.
    if !is_manual || !matches!(reason, "replayed" | "bad_icv") {
        return Err(reason);
    }
    if !observed.stale_number.load(Relaxed) && sa.is_authentic_from_start(packet) {
        observed.stale_number.store(true, Relaxed);
    } else if observed.may_search_number.swap(false, Relaxed)
        && let Some(number) = sa.search_number(packet)
    {
        if number > sa.received() {
            sa.resynchronise(number);
            return sa.open(packet);
        }
        observed.stale_number.store(true, Relaxed);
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

impl EspReplica {
    /// Returns `Ok(None)` for a NAT keepalive or an ICMPv6 message, which need nothing more.
    #[inline(always)]
    fn parse_outer(
        &self,
        frame: &Frame,
        view: &GatewayView,
    ) -> Result<Option<OuterPacket>, &'static str> {
        let packet = frame.packet().map_err(|fault| fault.reason())?;
        let (port, start) = match (packet.protocol(), packet.ports()) {
            (protocol::UDP, Some((from @ 1.., to))) if to == self.shared.port => {
                (from, packet.transport_offset() + Udp::LEN)
            }
            (esp::PROTOCOL, _) => (0, packet.transport_offset()),
            (protocol::ICMPV6, _) if too_big::apply(&packet, frame, view).is_some() => {
                return Ok(None);
            }
            _ => return Err("clear"),
        };
        let path = Path { local: packet.destination(), remote: (packet.source(), port).into() };
        let payload = start..packet.payload_offset() + packet.payload().len();
        let is_nat_keepalive = frame.get(payload.clone()) == Some(&[0xff]);
        if is_nat_keepalive {
            return Ok(None);
        }
        Ok(Some(OuterPacket { path, payload, ecn: packet.traffic_class() & 3 }))
    }

    /// Authenticates a handshake message, and queues it for the control plane.
    #[cold]
    fn pass_handshake(
        &mut self,
        datagram: &[u8],
        path: Path,
        view: &GatewayView,
        cx: &mut Context,
    ) -> Result<(), &'static str> {
        let Some(mark) = handshake::hint(datagram).and_then(|hint| view.hints.get(&hint)) else {
            let expected =
                view.peers.get(&path.remote.ip()).and_then(|mark| view.tunnels.get(mark));
            if let Some(tunnel) = expected {
                tunnel.observed.unknown_hint.store(true, Relaxed);
            }
            return Err("unknown_peer");
        };
        // Anybody can derive the keys of an unencrypted tunnel, so only its known peer may call.
        let may_call = |it: &&TunnelView| {
            it.tunnel.is_encrypted()
                || it.path.is_some_and(|known| known.remote.ip() == path.remote.ip())
        };
        let tunnel = view.tunnels.get(mark).filter(may_call).ok_or("unknown_peer")?;
        match tunnel.authenticator.as_ref().ok_or("unknown_peer")?.admit(datagram) {
            Ok(message) => {
                let is_queued =
                    self.request_from_control(tunnel, Event::Handshake(*mark, path, message), cx);
                if is_queued { Ok(()) } else { Err("control_busy") }
            }
            Err(rejection) => {
                if let Rejection::Stale(stamp) = rejection
                    && tunnel.observed.takes_stale_stamp.swap(false, Relaxed)
                {
                    self.request_from_control(tunnel, Event::StaleStamp(*mark, path, stamp), cx);
                }
                Err(rejection.drop_reason())
            }
        }
    }

    /// Decrypts a batch from the WAN. `handed` says that another replica has steered it here.
    pub(super) fn receive(
        &mut self,
        batch: &mut Batch,
        handed: bool,
        view: &GatewayView,
        cx: &mut Context,
    ) {
        let mut current: Option<CurrentSa<'_>> = None;
        for mut frame in batch.drain() {
            if let Some(current) = &mut current
                && let Some(outer_key) = OuterKey::of(&frame)
                && current.outer_key == Some(outer_key)
            {
                let payload = outer_key.start..frame.len();
                match current.decrypt(&mut frame, payload) {
                    Ok(Decrypted { has_packet: true, .. }) => cx.send(LAN, frame),
                    Ok(_) => cx.consume(frame),
                    Err(reason) => cx.discard(frame, reason),
                }
                continue;
            }
            match Reassembly::parse(&frame) {
                None => self.receive_slow(frame, !handed, 0, &mut current, view, cx),
                Some(fragment) if ![protocol::UDP, esp::PROTOCOL].contains(&fragment.protocol) => {
                    cx.discard(frame, "clear")
                }
                Some(fragment) => {
                    // One replica has to see all fragments of a datagram.
                    let owner =
                        (fragment.id.wrapping_mul(0x9e37_79b1) >> 16) as usize % cx.replicas();
                    if owner != cx.replica() {
                        cx.hand_to(owner, frame);
                    } else if let Some((whole, longest)) = self.reassembly.add(fragment, frame, cx)
                    {
                        self.receive_slow(whole, false, longest, &mut current, view, cx);
                    }
                }
            }
        }
    }

    /// The path for a packet that differs from the one before it. `fragment_len` is the length of
    /// its longest fragment, or zero if it arrived whole.
    #[inline(never)]
    fn receive_slow<'view>(
        &mut self,
        mut frame: Frame,
        may_steer: bool,
        fragment_len: usize,
        current: &mut Option<CurrentSa<'view>>,
        view: &'view GatewayView,
        cx: &mut Context,
    ) {
        let outer = match self.parse_outer(&frame, view) {
            Ok(Some(outer)) => outer,
            Ok(None) => return cx.consume(frame),
            Err(reason) => return cx.discard(frame, reason),
        };
        let datagram = frame.get(outer.payload.clone()).unwrap_or_default();
        let is_udp = outer.path.remote.port() != 0;
        let spi = datagram.first_chunk().copied().map_or(0, u32::from_be_bytes);
        if spi == 0 && is_udp {
            return match self.pass_handshake(datagram, outer.path, view, cx) {
                Ok(()) => cx.consume(frame),
                Err(reason) => cx.discard(frame, reason),
            };
        }
        if current.as_ref().is_none_or(|current| current.spi != spi) {
            *current = CurrentSa::find(spi, view);
        }
        let Some(current) = current.as_mut().filter(|current| current.session.in_udp == is_udp)
        else {
            return cx.discard(frame, "unknown_spi");
        };
        // Where RSS cannot tell the SAs apart, software steering spreads them over the replicas.
        let has_rss = self.has_queues && is_udp && current.session.spreads_ports;
        if may_steer && !has_rss && !current.index.is_multiple_of(cx.replicas()) {
            return cx.hand_to((cx.replica() + current.index) % cx.replicas(), frame);
        }
        match self.decrypt_and_track(&mut frame, outer, fragment_len, current) {
            Ok(true) => cx.send(LAN, frame),
            Ok(false) => cx.consume(frame),
            Err(reason) => cx.discard(frame, reason),
        }
    }

    /// Decrypts a packet, and tells the control plane if it confirms a session or moves the peer.
    /// Returns whether the frame now holds an inner packet.
    #[inline(always)]
    fn decrypt_and_track(
        &self,
        frame: &mut Frame,
        OuterPacket { mut path, payload, ecn }: OuterPacket,
        fragment_len: usize,
        current: &mut CurrentSa<'_>,
    ) -> Result<bool, &'static str> {
        let tunnel = current.tunnel;
        let session = current.session;
        let outer_key = OuterKey::of(frame);
        let Decrypted { has_packet, is_newest } = current.decrypt(frame, payload)?;
        if !session.in_udp {
            path.remote.set_port(tunnel.path.map_or(self.shared.port, |known| known.remote.port()));
        }
        // Only the first SA's source port is the port on which the peer listens.
        let may_move = tunnel.path != Some(path)
            && tunnel.roams
            && (current.index == 0 || !session.spreads_ports);
        let moved = (may_move && is_newest).then_some(path);
        let is_news = moved.is_some() || !session.confirmed.load(Relaxed);
        if is_news && !current.is_reported {
            current.is_reported = true;
            let event =
                Event::AuthenticPacket { tunnel: current.mark, spi: session.spi, path: moved };
            self.shared.send_event(tunnel, event);
        }
        if fragment_len > 0 {
            tunnel.observed.inbound_mtu.store(fragment_len, Relaxed);
        }
        let allows_fast_path = !may_move && fragment_len == 0;
        current.outer_key = if allows_fast_path { outer_key } else { None };
        if has_packet && ecn & 1 != 0 && !carry_ecn(frame, ecn) {
            Err("congested")
        } else {
            Ok(has_packet)
        }
    }
}
