//! The inbound path: classifies what arrives from the WAN, reassembles it and decrypts it.

use super::inbound_sa::{CurrentSa, Decrypted, OuterKey};
use super::{EspReplica, WanKind, super_frame, too_big};
use crate::common::esp;
use crate::common::reassembly::Reassembly;
use crate::gateway::handshake::{self, Rejection};
use crate::gateway::ike::{self, Endpoints};
use crate::gateway::messages::{Event, NAT_KEEPALIVE};
use crate::gateway::shared::{GatewayView, TunnelView, lock};
use crate::gateway::{Path, WAN};
use netslice::wire::header::{Ethernet, Udp};
use netslice::wire::{Packet, protocol};
use netslice::{Batch, Context, Frame};
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

/// The ECN codepoint Congestion Experienced (CE).
const CONGESTED: u8 = 3;

/// A parsed outer packet. For bare ESP the path's port is zero.
pub struct OuterPacket {
    path: Path,
    /// Whether it is for the port on which IKE begins.
    is_for_ike_port: bool,
    pub payload: Range<usize>,
    ecn: u8,
    /// The length of the packet's longest fragment, or zero if it arrived whole.
    fragment_len: usize,
}

/// Carries the outer ECN field over (RFC 6040 §4.2). Returns false if the packet is to be dropped.
#[cold]
fn carry_ecn(frame: &mut [u8], outer: u8) -> bool {
    let Ok(mut packet) = Packet::parse(frame) else { return true };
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
        fragment_len: usize,
        view: &GatewayView,
    ) -> Result<Option<OuterPacket>, &'static str> {
        let packet = frame.packet().map_err(|fault| fault.reason())?;
        let is_for_ike_port = packet.udp().is_some_and(|udp| udp.destination_port() == ike::PORT)
            && self.shared.has_ike_port();
        let (port, start) = match (packet.protocol(), packet.ports()) {
            (protocol::UDP, Some((from @ 1.., to)))
                if to == self.shared.port || is_for_ike_port =>
            {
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
        let is_nat_keepalive = frame.get(payload.clone()) == Some(&[NAT_KEEPALIVE]);
        if is_nat_keepalive {
            return Ok(None);
        }
        Ok(Some(OuterPacket {
            path,
            is_for_ike_port,
            payload,
            ecn: packet.traffic_class() & 3,
            fragment_len,
        }))
    }

    /// Queues a datagram that is not ESP for the control plane.
    #[cold]
    fn pass_to_control(
        &mut self,
        datagram: &[u8],
        &OuterPacket { path, is_for_ike_port, .. }: &OuterPacket,
        view: &GatewayView,
        cx: &mut Context,
    ) -> Result<(), &'static str> {
        let port = if is_for_ike_port { ike::PORT } else { self.shared.port };
        let message = match ike::message_in(datagram, port) {
            Some(message) => message,
            None if is_for_ike_port => return Err("bad_handshake"),
            None => return self.pass_handshake(datagram, path, view, cx),
        };
        let expected = view.peers.get(&path.remote.ip()).and_then(|mark| view.tunnels.get(mark));
        if !view.takes_any_caller
            && let Some(other) = expected.filter(|it| it.tunnel.ike().is_none())
        {
            other.observed.unexpected_ike.store(true, Relaxed);
            return Err("unexpected_ike");
        } else if !view.has_ike {
            return Err("unexpected_ike");
        }
        let from = Endpoints { local: (path.local, port).into(), remote: path.remote };
        let is_known = view.ike_spis.contains(&ike::initiator_spi(message));
        lock(&self.shared.ike_inbox).push(from, message, is_known)?;
        self.shared.wake_control();
        self.poll_fast(cx);
        Ok(())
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

    /// Decrypts a batch from the WAN into `opened`. `handed` says that another replica has steered it here.
    pub(super) fn receive(
        &mut self,
        batch: &mut Batch,
        handed: bool,
        view: &GatewayView,
        cx: &mut Context,
    ) {
        let mut current: Option<CurrentSa<'_>> = None;
        let longest_single = Ethernet::LEN + cx.mtu(WAN);
        for mut frame in batch.drain() {
            // A `udp:` port has the length of a datagram's longest fragment in the mark.
            let fragment_len = if self.wan == WanKind::Socket { frame.mark() as usize } else { 0 };
            if let Some(current) = &mut current
                && let Some(outer_key) = OuterKey::of(&frame)
                && current.outer_key == Some(outer_key)
                && frame.offload().segment_size().is_none()
                && frame.len() <= longest_single
                && fragment_len == 0
            {
                let payload = outer_key.start..frame.len();
                let outcome = current.decrypt(&mut frame, payload).map(|it| it.inner);
                current.deliver(frame, outcome, &mut self.opened, cx);
                continue;
            }
            match Reassembly::parse(&frame) {
                None => self.receive_slow(frame, !handed, fragment_len, &mut current, view, cx),
                Some(fragment) if ![protocol::UDP, esp::PROTOCOL].contains(&fragment.protocol) => {
                    cx.discard(frame, "clear")
                }
                Some(fragment) => {
                    // One replica has to see all fragments of a datagram.
                    let owner = (fragment.id.wrapping_mul(0x9e37_79b1) >> 16) as usize
                        % self.shared.fragment_owners.count();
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

    /// The path for a packet that differs from the one before it, and for a super-frame.
    /// `fragment_len` is the length of its longest fragment, or zero if it arrived whole.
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
        let outer = match self.parse_outer(&frame, fragment_len, view) {
            Ok(Some(outer)) => outer,
            Ok(None) => return cx.consume(frame),
            Err(reason) => return cx.discard(frame, reason),
        };
        let datagram = frame.get(outer.payload.clone()).unwrap_or_default();
        let is_udp = outer.path.remote.port() != 0;
        let spi = datagram.first_chunk().copied().map_or(0, u32::from_be_bytes);
        let mut segment_size = frame.offload().segment_size();
        if let Some(size) = segment_size
            && !(is_udp && !outer.is_for_ike_port && super_frame::is_of_one_sa(datagram, size))
        {
            return self.receive_each_segment(frame, may_steer, current, view, cx);
        }
        if (spi == 0 && is_udp) || outer.is_for_ike_port {
            return match self.pass_to_control(datagram, &outer, view, cx) {
                Ok(()) => cx.consume(frame),
                Err(reason) => cx.discard(frame, reason),
            };
        }
        if current.as_ref().is_none_or(|current| current.spi != spi) {
            *current = CurrentSa::find(spi, cx.replica(), view);
        }
        // An IKE peer may send ESP in either form at any time (RFC 7296 §2.23).
        let takes_form =
            |it: &&mut CurrentSa<'_>| it.session.in_udp == is_udp || it.session.is_shared();
        let Some(current) = current.as_mut().filter(takes_form) else {
            return cx.discard(frame, "unknown_spi");
        };
        // Where RSS cannot tell the SAs apart, software steering spreads them over the replicas.
        let has_rss = self.has_queues && is_udp && current.session.spreads_ports;
        if may_steer && !has_rss && !current.index.is_multiple_of(cx.replicas()) {
            return cx.hand_to((cx.replica() + current.index) % cx.replicas(), frame);
        }
        if is_udp && fragment_len == 0 && frame.len() > Ethernet::LEN + cx.mtu(WAN) {
            segment_size = segment_size.or_else(|| super_frame::find_segment_size(datagram));
        }
        if let Some(size) = segment_size {
            return self.receive_super_frame(frame, &outer, size, current, cx);
        }
        let outcome = self.decrypt_and_track(&mut frame, &outer, outer.payload.clone(), current);
        current.deliver(frame, outcome, &mut self.opened, cx);
    }

    /// For a super-frame in which GRO has joined other datagrams to those of one SA.
    #[cold]
    fn receive_each_segment<'view>(
        &mut self,
        frame: Frame,
        may_steer: bool,
        current: &mut Option<CurrentSa<'view>>,
        view: &'view GatewayView,
        cx: &mut Context,
    ) {
        let mut segments = std::mem::take(&mut self.spare);
        cx.finish_offloads(frame, &mut segments);
        for segment in segments.drain() {
            self.receive_slow(segment, may_steer, 0, current, view, cx);
        }
        self.spare = segments;
    }

    /// Decrypts the packet at `payload`, and tells the control plane if it confirms a session or
    /// moves the peer. Returns where the inner packet is, if there is one.
    #[inline(always)]
    pub(super) fn decrypt_and_track(
        &self,
        frame: &mut [u8],
        &OuterPacket { mut path, ecn, fragment_len, .. }: &OuterPacket,
        payload: Range<usize>,
        current: &mut CurrentSa<'_>,
    ) -> Result<Option<Range<usize>>, &'static str> {
        let tunnel = current.tunnel;
        let session = current.session;
        let outer_key = OuterKey::of(frame);
        let is_first = outer_key.is_some_and(|key| key.start == payload.start);
        let Decrypted { inner, is_newest } = current.decrypt(frame, payload)?;
        if !session.in_udp || path.remote.port() == 0 {
            path.remote.set_port(tunnel.path.map_or(self.shared.port, |known| known.remote.port()));
        }
        let is_off_path = tunnel.path != Some(path);
        if session.is_shared() && session.is_off_path.load(Relaxed) != is_off_path {
            session.is_off_path.store(is_off_path, Relaxed);
        }
        // Only the first SA's source port is the port on which the peer listens.
        let may_move =
            is_off_path && tunnel.roams && (current.index == 0 || !session.spreads_ports);
        let moved = (may_move && is_newest && current.is_ahead_of_copies()).then_some(path);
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
        let allows_fast_path = is_first && !may_move && fragment_len == 0;
        current.outer_key = if allows_fast_path { outer_key } else { None };
        match inner {
            Some(inner) if ecn & 1 != 0 && !carry_ecn(&mut frame[inner.clone()], ecn) => {
                Err("congested")
            }
            inner => Ok(inner),
        }
    }
}
