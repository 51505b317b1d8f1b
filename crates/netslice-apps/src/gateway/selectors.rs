//! The LAN's side of a gateway: which tunnel a packet belongs to, and whether it fits.

use super::coalesce::coalesce;
use super::policy::{Choice, Ends};
use super::shared::{View, refresh};
use super::{Gateway, LAN, WAN};
use crate::common::routing::{Forwarder, Routing};
use netslice::wire::header::{Ethernet, Ipv4, Ipv6, Tcp};
use netslice::wire::icmp::{Complaint, Problem};
use netslice::wire::{Packet, protocol};
use netslice::{Batch, Context, Frame, Needs, Offloads, Result, Stage, Status, TableReader, Time};
use std::net::IpAddr;
use std::time::Duration;

const ERROR_GAP: Duration = Duration::from_millis(1);
const ERROR_BURST: u32 = 50;
/// RFC 8200 §5. Below it, the outer packet is fragmented.
pub const LEAST_IPV6_MTU: usize = 1280;

/// Side 0 is the LAN. What leaves by side 1 fits its tunnel, and what comes from there is let into
/// the LAN only if that tunnel may carry it. Nothing passes in the clear.
pub struct Selectors {
    view: TableReader<View>,
    routing: Routing,
    lan: Option<Lan>,
    passed: Batch,
}

struct Lan {
    forwarder: Forwarder,
    /// Whether it is a TAP. The host is then the only station, and it does the routing.
    is_host: bool,
    coalesces: bool,
    /// Errors for the LAN, and for the tunnels.
    errors: [Batch; 2],
    next_error: Time,
    pieces: Batch,
}

/// A router on the way need not be in the tunnel's networks itself (RFC 4301 §6.2).
#[cold]
fn quoted_destination(packet: &Packet<&[u8]>, frame: &[u8]) -> Option<IpAddr> {
    quoted(packet, frame).map(|(destination, _)| destination)
}

/// The destination and the protocol of the packet that an ICMP error quotes.
pub fn quoted(packet: &Packet<&[u8]>, frame: &[u8]) -> Option<(IpAddr, u8)> {
    let ipv6 = match (packet.protocol(), frame.get(packet.transport_offset())?) {
        _ if packet.is_fragment() => return None,
        (protocol::ICMP, 3 | 11 | 12) => false,
        (protocol::ICMPV6, 1..=4) => true,
        _ => return None,
    };
    let (source, destination, protocol): (IpAddr, _, _) = if ipv6 {
        Ipv6::view(packet.payload())
            .map(|ip| (ip.source().into(), ip.destination().into(), ip.next_header()))?
    } else {
        Ipv4::view(packet.payload())
            .map(|ip| (ip.source().into(), ip.destination().into(), ip.protocol()))?
    };
    (source == packet.destination()).then_some((destination, protocol))
}

/// The source and the destination of an admitted frame, unless it needs a closer look: a SYN, one
/// with options, or one on its last hop if that `counts`.
#[inline(always)]
fn usual_ends(frame: &[u8], counts: bool) -> Option<Ends> {
    let head = frame.first_chunk::<34>()?;
    let ipv4 = |at: usize| Some(u128::from(u32::from_be_bytes(*head[at..].first_chunk()?)) << 96);
    let ipv6 = |at: usize| Some(u128::from_be_bytes(*frame.get(at..)?.first_chunk()?));
    let (ends, hops, protocol, flags) = match head[12..15] {
        [0x08, 0x00, 0x45] => {
            (Ends { ipv6: false, bits: [ipv4(26)?, ipv4(30)?] }, head[22], head[23], 47)
        }
        [0x86, 0xdd, _] if [protocol::TCP, protocol::UDP].contains(&head[20]) => {
            (Ends { ipv6: true, bits: [ipv6(22)?, ipv6(38)?] }, head[21], head[20], 67)
        }
        _ => return None,
    };
    let is_syn = protocol == protocol::TCP && frame.get(flags)? & Tcp::SYN != 0;
    (!is_syn && hops > u8::from(counts)).then_some(ends)
}

/// Lowers the MSS of a SYN, so that TCP needs no ICMP to find the tunnel's MTU.
#[cold]
pub fn clamp_mss(frame: &mut Frame, mtu: usize) -> Option<()> {
    let packet = frame.packet().ok()?;
    let transport = packet.transport_offset();
    let end = packet.payload_offset();
    let most =
        mtu.checked_sub(Tcp::LEN + if packet.ipv6().is_some() { Ipv6::LEN } else { Ipv4::LEN })?;
    let mut at = transport + Tcp::LEN;
    let old = loop {
        at += match *frame.get(at..end)? {
            [1, ..] => 1,
            [2, 4, high, low, ..] => break u16::from_be_bytes([high, low]),
            [1..=255, len @ 2..=255, ..] => len.into(),
            _ => return None,
        };
    };
    let new = u16::try_from(most).ok().filter(|&most| most < old)?;
    frame[at + 2..at + 4].copy_from_slice(&new.to_be_bytes());
    if frame.offload().checksum().is_none() {
        let swapped =
            |word: u16| if (at - transport).is_multiple_of(2) { word } else { word.swap_bytes() };
        let tcp = Tcp::view_mut(&mut frame[transport..])?;
        tcp.set_checksum(netslice::wire::checksum::update(
            tcp.checksum(),
            swapped(old),
            swapped(new),
        ));
    }
    Some(())
}

#[inline]
fn is_syn(packet: &Packet<&[u8]>) -> bool {
    packet.protocol() == protocol::TCP
        && packet.tcp().is_some_and(|tcp| tcp.flags() & Tcp::SYN != 0)
}

impl Lan {
    /// `side` is where the error is to go.
    #[cold]
    fn complain(&mut self, frame: &Frame, problem: Problem, side: usize, cx: &mut Context) {
        if self.next_error.since(cx.now()) >= ERROR_GAP * ERROR_BURST {
            cx.count("errors_withheld", 1);
        } else if let (Some(complaint), Ok(packet)) =
            (Complaint::about(frame, problem), frame.packet())
        {
            self.next_error = self.next_error.max(cx.now()) + ERROR_GAP;
            // A host takes no packet from one of its own addresses.
            let own = (!self.is_host).then(|| self.forwarder.source_for(packet.source())).flatten();
            if let Some(mut error) = cx.alloc_like(frame, complaint.frame_len()) {
                complaint.write(own.unwrap_or(packet.destination()), 0, &mut error);
                self.errors[side].push(error);
            }
        }
    }

    /// Appends a frame to `out`, or its fragments, or else tells its sender on `side`. Up to `most`
    /// it passes even then, since a sender that gets no ICMP goes on with the size that it began with.
    #[inline(never)]
    fn fit(
        &mut self,
        frame: Frame,
        [mtu, most]: [usize; 2],
        side: usize,
        out: &mut Batch,
        cx: &mut Context,
    ) {
        let may_fragment = |packet: Packet<&[u8]>| {
            packet.ipv4().is_some_and(|ip| ip.fragment() & Ipv4::DONT_FRAGMENT == 0)
        };
        match frame.offload().longest_packet(&frame) {
            len if len <= mtu => out.push(frame),
            _ if frame.packet().is_ok_and(may_fragment) => {
                cx.finish_offloads(frame, &mut self.pieces);
                self.pieces.drain().for_each(|whole| cx.fragment(whole, mtu, out));
            }
            len => {
                self.complain(&frame, Problem::TooBig(mtu as u32), side, cx);
                if len <= most { out.push(frame) } else { cx.discard(frame, "too_big") }
            }
        }
    }

    fn deliver(&mut self, batch: &mut Batch, is_own: bool, cx: &mut Context) {
        // Should a route lead to the other side, the next stage finds no tunnel for these.
        batch.iter_mut().for_each(|frame| frame.set_mark(0));
        if self.is_host {
            let mac = self.forwarder.interfaces()[LAN].mac.unwrap_or_default().0;
            batch.iter_mut().for_each(|frame| {
                frame[..12].copy_from_slice([mac, [2, 0, 0, 0, 0, 1]].as_flattened())
            });
            cx.send_all(LAN, batch);
        } else if is_own {
            self.forwarder.send(batch, cx);
        } else {
            self.forwarder.forward(batch, cx);
        }
    }
}

impl Selectors {
    /// One replica.
    pub fn new(gateway: &Gateway) -> Self {
        Selectors {
            view: gateway.shared.view.reader(),
            routing: gateway.routing.clone(),
            lan: None,
            passed: Batch::with_capacity(8192),
        }
    }

    fn leave(&mut self, batch: &mut Batch, is_own: bool, cx: &mut Context) {
        let (Some(lan), view) = (&mut self.lan, self.view.current()) else { return };
        let counts_hop = !is_own && !lan.is_host;
        let wan_mtu = cx.mtu(WAN);
        let select = |ends: Ends| {
            let choice = view.policy.choose(ends)?;
            let tunnel = view.tunnels.get(&choice.mark)?;
            let least = if ends.ipv6 { LEAST_IPV6_MTU } else { 68 };
            let mtus = [tunnel.inner_mtu(wan_mtu), tunnel.widest_mtu(wan_mtu)];
            Some((choice, mtus.map(|mtu| mtu.max(least))))
        };
        let mut last: Option<(Choice, _)> = None;
        let mut is_usual = |frame: &mut Frame| {
            let ends = usual_ends(frame, counts_hop)?;
            if last.as_ref().is_none_or(|(choice, _)| !choice.holds_for(ends)) {
                last = select(ends);
            }
            let (choice, [mtu, _]) = last.as_ref()?;
            frame.set_mark(choice.mark);
            (frame.len() <= Ethernet::LEN + mtu).then_some(())
        };
        if !batch.iter_mut().all(|frame| is_usual(frame).is_some()) {
            for mut frame in batch.drain() {
                let Ok(packet) = frame.packet() else {
                    cx.discard(frame, "bad_header");
                    continue;
                };
                let to = packet.destination();
                let hops = packet.ttl();
                let is_syn = is_syn(&packet);
                match select(Ends::new(packet.source(), to))
                    .or_else(|| select(Ends::new(quoted_destination(&packet, &frame)?, to)))
                {
                    None => cx.discard(frame, "no_tunnel"),
                    Some(_) if counts_hop && hops <= 1 => {
                        lan.complain(&frame, Problem::Expired, LAN, cx);
                        cx.discard(frame, "ttl_expired");
                    }
                    Some((Choice { mark, .. }, mtus)) => {
                        if is_syn {
                            clamp_mss(&mut frame, mtus[0]);
                        }
                        frame.set_mark(mark);
                        lan.fit(frame, mtus, LAN, &mut self.passed, cx);
                    }
                }
            }
            batch.append(&mut self.passed);
        }
        if counts_hop {
            batch.iter_mut().for_each(|frame| crate::common::routing::count_hop(frame));
        }
        cx.send_all(WAN, batch);
    }

    fn enter(&mut self, batch: &mut Batch, cx: &mut Context) {
        let (Some(lan), view) = (&mut self.lan, self.view.current()) else { return };
        // Not only may the tunnel carry it: it is the one that the answer would take.
        let owns = |mark, ends| view.policy.choose(ends).filter(|choice| choice.mark == mark);
        // The router sees to that itself.
        let mtu = if lan.is_host { cx.mtu(LAN) } else { 1 << 16 };
        let mut last = None::<Choice>;
        let mut is_usual = |frame: &Frame| {
            let mut ends =
                usual_ends(frame, false).filter(|_| frame.len() <= Ethernet::LEN + mtu)?;
            ends.bits.reverse();
            if last
                .as_ref()
                .is_none_or(|choice| choice.mark != frame.mark() || !choice.holds_for(ends))
            {
                last = Some(owns(frame.mark(), ends)?);
            }
            Some(())
        };
        if !batch.iter().all(|frame| is_usual(frame).is_some()) {
            for mut frame in batch.drain() {
                let (mark, Ok(packet)) = (frame.mark(), frame.packet()) else {
                    cx.discard(frame, "bad_header");
                    continue;
                };
                let is_from =
                    |remote| owns(mark, Ends::new(packet.destination(), remote)).is_some();
                if !is_from(packet.source())
                    && !quoted_destination(&packet, &frame).is_some_and(is_from)
                {
                    cx.discard(frame, "outside_selectors");
                    continue;
                } else if let Some(tunnel) =
                    is_syn(&packet).then(|| view.tunnels.get(&mark)).flatten()
                {
                    clamp_mss(&mut frame, tunnel.inner_mtu(cx.mtu(WAN)));
                }
                lan.fit(frame, [mtu; 2], WAN, &mut self.passed, cx);
            }
            batch.append(&mut self.passed);
        }
        if lan.coalesces {
            coalesce(batch, &mut self.passed, cx);
        }
        lan.deliver(batch, false, cx);
    }

    /// Sends the errors that have been made, each to the side that its packet came from.
    #[inline]
    fn conclude(&mut self, cx: &mut Context) {
        let Some(lan) = &mut self.lan else { return };
        if lan.errors.iter().all(|errors| errors.is_empty()) && lan.forwarder.errors().is_empty() {
            return;
        }
        let [mut near, mut far] = std::mem::take(&mut lan.errors);
        far.append(lan.forwarder.errors());
        for error in far.iter_mut().filter(|_| !lan.is_host) {
            // The router has no way to these, so it could not know which of its addresses fits.
            let quoted = error.packet().ok().and_then(|packet| quoted_destination(&packet, error));
            if let (Some(own), Ok(mut packet)) =
                (quoted.and_then(|to| lan.forwarder.source_for(to)), error.packet_mut())
            {
                let _ = packet.set_source(own);
            }
        }
        lan.deliver(&mut near, true, cx);
        self.leave(&mut far, true, cx);
        if let Some(lan) = &mut self.lan {
            lan.errors = [near, far];
        }
    }
}

impl Stage for Selectors {
    fn needs(&self) -> Needs {
        let intake = netslice::port::Intake::transit().without_chatter().as_router();
        Forwarder::with_commands(
            Forwarder::needs().holds_large(24).intake(intake).inputs(2..=2).outputs(2..=2),
        )
    }

    fn start(&mut self, cx: &mut Context) {
        let is_host = cx.port(LAN).is_some_and(|port| port.backend == netslice::port::Backend::Tap);
        let coalesces = cx.port(LAN).is_some_and(|port| port.offloads == Offloads::SuperFrames);
        let lan = |forwarder| {
            let [near, far, pieces] = [(); 3].map(|()| Batch::with_capacity(1024));
            Lan {
                forwarder,
                is_host,
                coalesces,
                errors: [near, far],
                next_error: Time::default(),
                pieces,
            }
        };
        self.lan =
            Forwarder::start(&self.routing, cx).map(lan).map_err(|error| cx.fail(error)).ok();
        refresh(&mut self.view, cx);
    }

    fn process(&mut self, batch: &mut Batch, cx: &mut Context) {
        let Some(lan) = &mut self.lan else { return };
        if cx.input() == LAN {
            lan.forwarder.admit(batch, cx);
            self.leave(batch, false, cx);
        } else {
            lan.forwarder.admit_from_anyone(batch, cx);
            self.enter(batch, cx);
        }
        self.conclude(cx);
    }

    fn timer(&mut self, cx: &mut Context) {
        self.lan.iter_mut().for_each(|lan| lan.forwarder.timer(cx));
        refresh(&mut self.view, cx);
        self.conclude(cx);
    }

    fn command(&mut self, words: &[&str], cx: &mut Context) -> Result<String> {
        self.lan.as_mut().map_or(Ok(String::new()), |lan| lan.forwarder.command(words, cx))
    }

    fn status(&mut self, status: &mut Status, _: &mut Context) {
        self.lan.iter_mut().for_each(|lan| lan.forwarder.status(status));
    }

    fn finish(&mut self, cx: &mut Context) {
        self.lan.iter_mut().for_each(|lan| lan.forwarder.finish(cx));
    }
}
