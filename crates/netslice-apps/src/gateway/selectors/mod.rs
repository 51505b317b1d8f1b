//! The selectors stage, on the LAN side of a gateway. It matches packets against the tunnels'
//! traffic selectors in both directions, and fits them to the MTU.

use super::gro::coalesce;
use super::inner::{LEAST_IPV6_MTU, quoted_destination};
use super::policy::{AddressPair, PolicyMatch};
use super::shared::{GatewayView, refresh};
use super::{Gateway, LAN, WAN};
use crate::common::mss::{clamp_mss, is_syn};
use crate::common::routing::{Crossing, Forwarder, IpFields, Routing};
use netslice::wire::header::{Ethernet, Ipv4, Tcp};
use netslice::wire::icmp::{Complaint, Problem};
use netslice::wire::{Mac, Packet, protocol};
use netslice::{Batch, Context, Frame, Needs, Offloads, Result, Stage, Status, TableReader, Time};
use std::time::Duration;

/// ICMP errors are limited to one in this interval, with bursts of `ERROR_BURST`.
const ERROR_INTERVAL: Duration = Duration::from_millis(1);
const ERROR_BURST: u32 = 50;
/// RFC 791.
const LEAST_IPV4_MTU: usize = 68;

/// Side 0 faces the LAN. A frame that leaves by side 1 is marked with its tunnel, and fits that
/// tunnel's MTU. A frame from side 1 reaches the LAN only if its tunnel may carry it. Nothing
/// passes in the clear.
///
/// Beside a LAN device, side 2 is a TAP for the host's own packets.
pub struct Selectors {
    view: TableReader<GatewayView>,
    routing: Routing,
    lan: Option<LanSide>,
    /// Scratch space for the frames that the slow path lets through.
    passed: Batch,
    /// Scratch space for the frames that go from one tunnel into another.
    relayed: Batch,
}

/// The state of a replica that has started.
struct LanSide {
    forwarder: Forwarder,
    /// Whether the LAN is a TAP. The host is then the only neighbour, and does the routing itself.
    is_host: bool,
    /// Whether the LAN's port takes super-frames, so that GRO is worthwhile.
    coalesces: bool,
    /// The ICMP errors to send, indexed by side.
    errors: [Batch; 3],
    next_error: Time,
    /// Scratch space for the segments of a super-frame.
    segments: Batch,
}

/// The source and destination of an admitted frame that can take the fast path. Returns `None` for
/// a SYN, for IP options or extension headers, and for a TTL that is about to expire.
#[inline(always)]
fn fast_path_addresses(frame: &[u8], counts_hop: bool) -> Option<AddressPair> {
    let head = frame.first_chunk::<34>()?;
    let ipv4 = |at: usize| Some(u128::from(u32::from_be_bytes(*head[at..].first_chunk()?)) << 96);
    let ipv6 = |at: usize| Some(u128::from_be_bytes(*frame.get(at..)?.first_chunk()?));
    let (ends, hops, protocol, flags_at) = match head[12..15] {
        [0x08, 0x00, 0x45] => {
            (AddressPair { ipv6: false, bits: [ipv4(26)?, ipv4(30)?] }, head[22], head[23], 47)
        }
        [0x86, 0xdd, _] if [protocol::TCP, protocol::UDP].contains(&head[20]) => {
            (AddressPair { ipv6: true, bits: [ipv6(22)?, ipv6(38)?] }, head[21], head[20], 67)
        }
        _ => return None,
    };
    let is_syn = protocol == protocol::TCP && frame.get(flags_at)? & Tcp::SYN != 0;
    (!is_syn && hops > u8::from(counts_hop)).then_some(ends)
}

fn is_multicast(frame: &[u8]) -> bool {
    IpFields::of(frame).is_some_and(|ip| ip.destination.is_multicast())
}

/// The MAC addresses of a frame for the TAP that has this one.
fn header_to(Mac([a, b, c, d, e, f]): Mac) -> [u8; 12] {
    [a, b, c, d, e, f, 2, 0, 0, 0, 0, 1]
}

/// The limits on the length of an inner packet.
#[derive(Clone, Copy)]
struct Mtus {
    /// A longer packet is fragmented, or its sender gets an ICMP error.
    path: usize,
    /// A packet with DF still passes up to this length, since its sender may never see the error.
    port: usize,
}

impl LanSide {
    /// The longest packet that we deliver. On a LAN device, the router enforces the MTU itself.
    fn mtu(&self, cx: &Context) -> usize {
        if self.is_host { cx.mtu(LAN) } else { 1 << 16 }
    }

    /// Queues an ICMP error about `frame` for `side`, subject to the rate limit.
    #[cold]
    fn queue_icmp_error(&mut self, frame: &Frame, problem: Problem, side: usize, cx: &mut Context) {
        if self.next_error.since(cx.now()) >= ERROR_INTERVAL * ERROR_BURST {
            return cx.count("errors_withheld", 1);
        }
        let Some(complaint) = Complaint::about(frame, problem) else { return };
        let Ok(packet) = frame.packet() else { return };
        self.next_error = self.next_error.max(cx.now()) + ERROR_INTERVAL;
        // A host drops packets that come from one of its own addresses.
        let is_for_host = self.is_host || side == Selectors::HOST;
        let own = if is_for_host { None } else { self.forwarder.source_for(packet.source()) };
        if let Some(mut error) = cx.alloc_like(frame, complaint.frame_len()) {
            complaint.write(own.unwrap_or(packet.destination()), 0, &mut error);
            self.errors[side].push(error);
        }
    }

    /// Appends `frame` or its fragments to `out`. If it is too long and has DF, its sender on
    /// `side` gets an ICMP error.
    #[inline(never)]
    fn fit_to_mtu(
        &mut self,
        frame: Frame,
        mtus: Mtus,
        side: usize,
        out: &mut Batch,
        cx: &mut Context,
    ) {
        let may_fragment = |packet: Packet<&[u8]>| {
            packet.ipv4().is_some_and(|ip| ip.fragment() & Ipv4::DONT_FRAGMENT == 0)
        };
        let len = frame.offload().longest_packet(&frame);
        if len <= mtus.path {
            out.push(frame);
        } else if frame.packet().is_ok_and(may_fragment) {
            cx.finish_offloads(frame, &mut self.segments);
            for segment in self.segments.drain() {
                cx.fragment(segment, mtus.path, out);
            }
        } else {
            self.queue_icmp_error(&frame, Problem::TooBig(mtus.path as u32), side, cx);
            if len <= mtus.port { out.push(frame) } else { cx.discard(frame, "too_big") }
        }
    }

    /// Gives an ICMP error that goes into a tunnel a source address on the LAN. The router has no
    /// route to the error's destination, so it could not choose one itself.
    #[inline]
    fn fix_error_source(&mut self, error: &mut Frame) {
        let quoted = error.packet().ok().and_then(|packet| quoted_destination(&packet, error));
        if let Some(own) = quoted.and_then(|to| self.forwarder.source_for(to))
            && let Ok(mut packet) = error.packet_mut()
        {
            let _ = packet.set_source(own);
        }
    }

    /// Moves the frames that another tunnel should carry from `batch` to `relayed`, as a hub does.
    /// What the routes send to the LAN or to the host goes there, whatever the selectors allow.
    fn extract_relayed(&mut self, batch: &mut Batch, relayed: &mut Batch, view: &GatewayView) {
        let mut last_local = None;
        let is_relayed = |frame: &mut Frame| {
            let Some(IpFields { source, destination, .. }) = IpFields::of(frame) else {
                return false;
            };
            if last_local == Some(destination)
                || self.forwarder.may_leave_by(destination, LAN)
                || self.forwarder.is_host(destination)
            {
                last_local = Some(destination);
                return false;
            }
            let tunnel_from = |from| view.policy.lookup(AddressPair::new(from, destination));
            // An ICMP error must be about a packet that went into the tunnel that it came from.
            let onward = tunnel_from(source).or_else(|| {
                let quoted = quoted_destination(&frame.packet().ok()?, frame)?;
                let taken = view.policy.lookup(AddressPair::new(destination, quoted))?;
                tunnel_from(quoted).filter(|_| taken.mark == frame.mark())
            });
            onward.is_some_and(|matched| matched.mark != frame.mark())
        };
        batch.extract(is_relayed).for_each(|frame| relayed.push(frame));
    }

    /// Applies the host's firewall to frames that go from the side `input` to the side `output`.
    #[inline]
    fn filter(&mut self, batch: &mut Batch, input: usize, output: usize, cx: &mut Context) {
        self.forwarder.filter(batch, Crossing::between(input, output), cx);
        self.errors[input].append(self.forwarder.answers());
    }

    /// Sends `batch` to the LAN. `is_own` says that the gateway made these packets, so they lose no
    /// TTL.
    fn deliver(&mut self, batch: &mut Batch, is_own: bool, cx: &mut Context) {
        // If a route sends a frame back to the WAN side, the next stage must find no tunnel for it.
        batch.iter_mut().for_each(|frame| frame.set_mark(0));
        if self.is_host {
            let header = header_to(self.forwarder.interfaces()[LAN].mac.unwrap_or_default());
            batch.iter_mut().for_each(|frame| frame[..12].copy_from_slice(&header));
            cx.send_all(LAN, batch);
        } else if is_own {
            self.forwarder.send(batch, cx);
        } else {
            self.forwarder.forward(batch, cx);
        }
    }
}

impl Selectors {
    /// The side that leads to the host's own TAP.
    pub(super) const HOST: usize = 2;
    /// The Ethernet address of that TAP.
    pub(super) const HOST_MAC: Mac = Mac([2, 0, 0, 0, 0, 4]);

    /// Makes one replica.
    pub fn new(gateway: &Gateway) -> Self {
        Selectors {
            view: gateway.shared.view.reader(),
            routing: gateway.routing.clone(),
            lan: None,
            passed: Batch::with_capacity(8192),
            relayed: Batch::with_capacity(8192),
        }
    }

    /// Marks each frame with its tunnel, and sends it towards the WAN. The frames came from `side`,
    /// or else the gateway has made them.
    fn outbound(&mut self, batch: &mut Batch, side: Option<usize>, cx: &mut Context) {
        let view = self.view.current();
        let Some(lan) = &mut self.lan else { return };
        let counts_hop = matches!(side, Some(LAN | WAN)) && !lan.is_host;
        let is_own = side.is_none();
        let side = side.unwrap_or(LAN);
        let wan_mtu = cx.mtu(WAN);
        let mtus_of = |mark: u32, ends: AddressPair| {
            let tunnel = view.tunnels.get(&mark)?;
            let least = if ends.ipv6 { LEAST_IPV6_MTU } else { LEAST_IPV4_MTU };
            Some(Mtus {
                path: tunnel.inner_mtu(wan_mtu).max(least),
                port: tunnel.widest_mtu(wan_mtu).max(least),
            })
        };
        let has_routes = lan.is_host && !view.next_hops.is_empty();
        let routed = |frame: &Frame| {
            if !has_routes {
                None
            } else if is_own {
                // An ICMP error of ours has the mark of the packet that it is about, and goes back the same way.
                view.tunnels.get(&frame.mark())?.tunnel.is_route_based.then_some(frame.mark())
            } else {
                view.next_hops.get(frame.first_chunk::<6>()?).copied()
            }
        };
        let select = |ends: AddressPair, routed: Option<u32>| {
            let matched = match routed {
                Some(mark) => PolicyMatch::within(mark, &view.tunnels.get(&mark)?.tunnel, ends)?,
                None => view.policy.lookup(ends)?,
            };
            Some((matched, mtus_of(matched.mark, ends)?))
        };
        // The fast path marks the frames in place. One unusual frame sends the whole batch down the
        // slow path, which keeps the order.
        let mut last: Option<(PolicyMatch, _)> = None;
        let mut last_route = None;
        let mut fast_path = |frame: &mut Frame| {
            let ends = fast_path_addresses(frame, counts_hop)?;
            let route = routed(frame);
            if route != last_route || last.as_ref().is_none_or(|(matched, _)| !matched.covers(ends))
            {
                last = select(ends, route);
                last_route = route;
            }
            let (matched, mtus) = last.as_ref()?;
            frame.set_mark(matched.mark);
            (frame.len() <= Ethernet::LEN + mtus.path).then_some(())
        };
        if !batch.iter_mut().all(|frame| fast_path(frame).is_some()) {
            for mut frame in batch.drain() {
                let Ok(packet) = frame.packet() else {
                    cx.discard(frame, "bad_header");
                    continue;
                };
                let to = packet.destination();
                let hops = packet.ttl();
                let is_syn = is_syn(&packet);
                let route = routed(&frame);
                let select_from = |source| select(AddressPair::new(source, to), route);
                let selected = select_from(packet.source())
                    .or_else(|| select_from(quoted_destination(&packet, &frame)?));
                let Some((matched, mtus)) = selected else {
                    cx.discard(frame, "no_tunnel");
                    continue;
                };
                if counts_hop && hops <= 1 {
                    lan.queue_icmp_error(&frame, Problem::Expired, side, cx);
                    cx.discard(frame, "ttl_expired");
                    continue;
                }
                if is_syn {
                    // A TAP may take less than this tunnel brings, since it has one MTU for all tunnels and ciphers.
                    clamp_mss(&mut frame, mtus.path.min(lan.mtu(cx)));
                }
                frame.set_mark(matched.mark);
                lan.fit_to_mtu(frame, mtus, side, &mut self.passed, cx);
            }
            batch.append(&mut self.passed);
        }
        if counts_hop {
            batch.iter_mut().for_each(|frame| crate::common::routing::count_hop(frame));
        }
        cx.send_all(WAN, batch);
    }

    /// Checks each decrypted frame against its tunnel's selectors, and sends it to the LAN.
    fn inbound(&mut self, batch: &mut Batch, cx: &mut Context) {
        let view = self.view.current();
        let Some(lan) = &mut self.lan else { return };
        // A packet must come by the tunnel that its reply would take, like a strict reverse path
        // check.
        let owns = |mark, ends| {
            if let Some(matched) = view.policy.lookup(ends) {
                return (matched.mark == mark).then_some(matched);
            }
            // A route-based tunnel may bring what its selectors allow, and no other tunnel's claim.
            let tunnel = view.tunnels.get(&mark).filter(|it| it.tunnel.is_route_based)?;
            let matched = PolicyMatch::within(mark, &tunnel.tunnel, ends)?;
            Some(if view.policy.is_empty() { matched } else { PolicyMatch::of_pair(mark, ends) })
        };
        let mtu = lan.mtu(cx);
        let mut last = None::<PolicyMatch>;
        let mut fast_path = |frame: &Frame| {
            let mut ends = fast_path_addresses(frame, false)?;
            if frame.len() > Ethernet::LEN + mtu {
                return None;
            }
            ends.bits.reverse();
            if last
                .as_ref()
                .is_none_or(|matched| matched.mark != frame.mark() || !matched.covers(ends))
            {
                last = Some(owns(frame.mark(), ends)?);
            }
            Some(())
        };
        if !batch.iter().all(|frame| fast_path(frame).is_some()) {
            for mut frame in batch.drain() {
                let mark = frame.mark();
                let Ok(packet) = frame.packet() else {
                    cx.discard(frame, "bad_header");
                    continue;
                };
                let is_from =
                    |remote| owns(mark, AddressPair::new(packet.destination(), remote)).is_some();
                if !is_from(packet.source())
                    && !quoted_destination(&packet, &frame).is_some_and(is_from)
                {
                    cx.discard(frame, "outside_selectors");
                    continue;
                }
                if is_syn(&packet)
                    && let Some(tunnel) = view.tunnels.get(&mark)
                {
                    clamp_mss(&mut frame, tunnel.inner_mtu(cx.mtu(WAN)).min(mtu));
                }
                lan.fit_to_mtu(frame, Mtus { path: mtu, port: mtu }, WAN, &mut self.passed, cx);
            }
            batch.append(&mut self.passed);
        }
        // Behind a TAP, the host forwards between tunnels by its own rules.
        if view.tunnels.len() > 1 && !lan.is_host {
            lan.extract_relayed(batch, &mut self.relayed, view);
        }
        lan.filter(batch, WAN, LAN, cx);
        if lan.coalesces {
            coalesce(batch, &mut self.passed, cx);
        }
        lan.deliver(batch, false, cx);
        if !self.relayed.is_empty() {
            batch.append(&mut self.relayed);
            lan.filter(batch, WAN, WAN, cx);
            self.outbound(batch, Some(WAN), cx);
        }
    }

    /// Sends the queued ICMP errors, each to the side that the offending packet came from.
    #[inline]
    fn flush_errors(&mut self, cx: &mut Context) {
        let Some(lan) = &mut self.lan else { return };
        if lan.errors.iter().all(|errors| errors.is_empty()) && lan.forwarder.errors().is_empty() {
            return;
        }
        let [mut to_lan, mut to_wan, mut to_host] = std::mem::take(&mut lan.errors);
        to_wan.append(lan.forwarder.errors());
        if !lan.is_host {
            for error in to_wan.iter_mut() {
                lan.fix_error_source(error);
            }
        }
        lan.deliver(&mut to_lan, true, cx);
        for mut error in to_host.drain() {
            error[..12].copy_from_slice(&header_to(Self::HOST_MAC));
            cx.send(Self::HOST, error);
        }
        self.outbound(&mut to_wan, None, cx);
        if let Some(lan) = &mut self.lan {
            lan.errors = [to_lan, to_wan, to_host];
        }
    }
}

impl Stage for Selectors {
    fn needs(&self) -> Needs {
        let intake =
            netslice::port::Intake::transit().untagged().without_link_control().as_router();
        let needs = Forwarder::needs()
            .holds_large(Forwarder::MAX_LARGE + 16)
            .intake(intake)
            .bump_in_the_wire();
        Forwarder::with_commands(needs.inputs(2..=3).outputs(2..=3))
    }

    fn start(&mut self, cx: &mut Context) {
        let is_host = cx.port(LAN).is_some_and(|port| port.backend == netslice::port::Backend::Tap);
        let coalesces = cx.port(LAN).is_some_and(|port| port.offloads == Offloads::SuperFrames);
        match Forwarder::start(&self.routing, cx) {
            Ok(mut forwarder) => {
                if cx.outputs() > Self::HOST {
                    forwarder.reach_host_by(Self::HOST, header_to(Self::HOST_MAC));
                }
                self.lan = Some(LanSide {
                    forwarder,
                    is_host,
                    coalesces,
                    errors: [(); 3].map(|()| Batch::with_capacity(1024)),
                    next_error: Time::default(),
                    segments: Batch::with_capacity(1024),
                });
            }
            Err(error) => cx.fail(error),
        }
        refresh(&mut self.view, cx);
    }

    fn process(&mut self, batch: &mut Batch, cx: &mut Context) {
        let Some(lan) = &mut self.lan else { return };
        match cx.input() {
            LAN => {
                // The kernel sends to the MAC address of a route-based tunnel, and not to the TAP's.
                if lan.is_host && !self.view.current().next_hops.is_empty() {
                    lan.forwarder.admit_from_anyone(batch, cx);
                } else {
                    lan.forwarder.admit(batch, cx);
                }
                lan.filter(batch, LAN, WAN, cx);
            }
            WAN => lan.forwarder.admit_from_anyone(batch, cx),
            _ => {
                // IPv6 sends router solicitations and MLD reports on every device.
                batch.extract(|frame| is_multicast(frame)).for_each(|frame| cx.consume(frame));
                lan.forwarder.admit_from_anyone(batch, cx);
            }
        }
        match cx.input() {
            WAN => self.inbound(batch, cx),
            side => self.outbound(batch, Some(side), cx),
        }
        self.flush_errors(cx);
    }

    fn timer(&mut self, cx: &mut Context) {
        if let Some(lan) = &mut self.lan {
            lan.forwarder.timer(cx);
        }
        refresh(&mut self.view, cx);
        self.flush_errors(cx);
    }

    fn command(&mut self, words: &[&str], cx: &mut Context) -> Result<String> {
        self.lan.as_mut().map_or(Ok(String::new()), |lan| lan.forwarder.command(words, cx))
    }

    fn status(&mut self, status: &mut Status, _: &mut Context) {
        if let Some(lan) = &mut self.lan {
            lan.forwarder.status(status);
        }
    }

    fn stopping(&mut self, _: &mut Context) -> bool {
        self.lan.as_mut().is_none_or(|lan| lan.forwarder.stopping())
    }

    fn finish(&mut self, cx: &mut Context) {
        if let Some(lan) = &mut self.lan {
            lan.forwarder.finish(cx);
        }
    }
}

#[cfg(test)]
mod tests;
