//! The split stage: diverts TCP into the gateway's own TCP stack, and routes what that stack sends.

use super::gro::coalesce;
use super::inner::{LEAST_IPV6_MTU, quoted};
use super::outer::OuterHeaders;
use super::policy::AddressPair;
use super::shared::{GatewayState, GatewayView, refresh};
use super::status::Connections;
use super::{Gateway, LAN, Path, WAN};
use crate::common::mss::clamp_mss;
use netslice::wire::header::{Ethernet, Tcp};
use netslice::wire::icmp::{Complaint, Problem};
use netslice::wire::{Mac, checksum, protocol};
use netslice::{Batch, Context, Frame, Needs, Offloads, Result, Stage, Status, TableReader, Time};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

/// The number of the input and output that lead to the stack.
const STACK: usize = 2;
/// Probes after a reset are limited to one in this interval, with bursts of [`PROBE_BURST`].
const PROBE_INTERVAL: Duration = Duration::from_micros(100);
const PROBE_BURST: u32 = 10_000;

/// Sides 0 and 1 face the LAN and the WAN. Side 2 leads to a TCP stack that answers for any
/// address, where a proxy joins the two halves of each connection.
///
/// The stage keeps no connection state. It sends a SYN to the proxy inside a UDP datagram, with the
/// side that it came from in the frame's first byte and its tunnel's mark in the next four. Once
/// the server has answered, the proxy sends the SYN back, and the stage passes it to the stack. Any
/// other frame that the proxy sends this way is routed by its addresses.
pub struct Split {
    view: TableReader<GatewayView>,
    shared: Arc<GatewayState>,
    replica: SplitReplica,
}

/// A replica's buffers and rate limit.
struct SplitReplica {
    to_stack: Batch,
    spare: Batch,
    next_probe: Time,
}

impl Split {
    /// The stack's Ethernet address.
    pub const MAC: Mac = Mac([2, 0, 0, 0, 0, 3]);
    /// Where the proxy listens.
    pub const PROXY: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::new(169, 254, 0, 1)), 4500);
    /// The source of the stage's datagrams, where the proxy sends its answers.
    pub const STAGE: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::new(169, 254, 0, 2)), 4500);

    /// Makes one replica.
    pub fn new(gateway: &Gateway) -> Self {
        let [to_stack, spare] = [(); 2].map(|()| Batch::with_capacity(8192));
        Split {
            view: gateway.shared.view.reader(),
            shared: Arc::clone(&gateway.shared),
            replica: SplitReplica { to_stack, spare, next_probe: Time::default() },
        }
    }
}

/// The SYN, ACK and RST flags of a TCP segment, or zero for any other frame.
#[inline]
fn control_flags(frame: &Frame) -> u8 {
    let packet = frame.packet().ok().filter(|packet| !packet.is_fragment());
    packet.and_then(|packet| Some(packet.tcp()?.flags())).unwrap_or(0)
        & (Tcp::SYN | Tcp::ACK | Tcp::RST)
}

/// The source and destination of a TCP segment. An ICMP error about TCP counts as coming from the
/// quoted destination.
#[inline]
fn tcp_addresses(frame: &Frame) -> Option<[IpAddr; 2]> {
    let packet = frame.packet().ok()?;
    let sender = match packet.protocol() {
        protocol::TCP => packet.source(),
        _ => quoted(&packet, frame).filter(|quote| quote.protocol == protocol::TCP)?.destination,
    };
    Some([sender, packet.destination()])
}

/// The tunnel that carries a connection.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Carrier {
    mark: u32,
    mtu: usize,
}

#[inline]
fn tunnel_of(local: IpAddr, remote: IpAddr, view: &GatewayView, cx: &Context) -> Option<Carrier> {
    let mark = view.policy.lookup(AddressPair::new(local, remote))?.mark;
    let least = if local.is_ipv6() { LEAST_IPV6_MTU } else { 0 };
    Some(Carrier { mark, mtu: view.tunnels.get(&mark)?.inner_mtu(cx.mtu(WAN)).max(least) })
}

/// A side that a frame from the stack could leave by. The longest remote prefix sorts last.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Exit {
    remote_bits: Option<u8>,
    side: usize,
    carrier: Carrier,
}

/// The exit by `side`, if a tunnel with `split_tcp` joins these addresses.
#[inline]
fn exit(
    side: usize,
    local: IpAddr,
    remote: IpAddr,
    view: &GatewayView,
    cx: &Context,
) -> Option<Exit> {
    let carrier = tunnel_of(local, remote, view, cx)?;
    let tunnel = &view.tunnels.get(&carrier.mark)?.tunnel;
    if !tunnel.features.split_tcp {
        return None;
    }
    let nets = tunnel.remote_nets.iter().filter(|net| net.contains(remote));
    Some(Exit { remote_bits: nets.map(|net| net.bits()).max(), side, carrier })
}

impl SplitReplica {
    /// Sends TCP of a tunnel with `split_tcp` to the stack, and passes everything else through.
    fn divert(&mut self, mut frame: Frame, view: &GatewayView, cx: &mut Context) {
        let mark = frame.mark();
        let side = cx.input();
        let splits = view.tunnels.get(&mark).is_some_and(|it| it.tunnel.features.split_tcp);
        let addresses = if splits { tcp_addresses(&frame) } else { None };
        let Some([from, to]) = addresses else {
            return cx.send(cx.opposite(), frame);
        };
        let control_flags = control_flags(&frame);
        if side == WAN {
            let Some(carrier) = tunnel_of(to, from, view, cx).filter(|found| found.mark == mark)
            else {
                return cx.discard(frame, "outside_selectors");
            };
            if control_flags & Tcp::SYN != 0 {
                clamp_mss(&mut frame, carrier.mtu);
            }
        }
        if control_flags != Tcp::SYN {
            return self.to_stack.push(frame);
        }
        let path = Path { local: Split::STAGE.ip(), remote: Split::PROXY };
        cx.finish_offloads(frame, &mut self.spare);
        for mut frame in self.spare.drain() {
            frame[0] = side as u8;
            frame[1..5].copy_from_slice(&mark.to_be_bytes());
            if let Some(outer) = OuterHeaders::new(path, Some(Split::STAGE.port()))
                && frame.len() + outer.len() <= 0xffff
                && frame.prepend(outer.len()).is_ok()
            {
                outer.write(&mut frame, 0, 0);
                self.to_stack.push(frame);
            } else {
                cx.discard(frame, "too_long");
            }
        }
    }

    /// Handles a frame from the stack, or one that the proxy has wrapped in UDP.
    fn handle_stack_output(&mut self, mut frame: Frame, view: &GatewayView, cx: &mut Context) {
        let from_proxy = frame
            .packet()
            .ok()
            .filter(|packet| packet.udp().is_some() && packet.destination() == Split::STAGE.ip());
        let from_proxy = from_proxy.map(|packet| packet.payload_offset());
        if let Some(start) = from_proxy {
            frame.set_offload(netslice::wire::Offload::NONE);
            frame.trim_front(start);
        }
        match control_flags(&frame) {
            Tcp::SYN if from_proxy.is_some() => {
                return self.to_stack.push(frame);
            }
            Tcp::RST => self.probe_other_end(&frame, view, cx),
            _ => {}
        }
        self.route(frame, view, cx);
    }

    fn route(&mut self, mut frame: Frame, view: &GatewayView, cx: &mut Context) {
        // Anything but TCP is the stack's own traffic, such as router solicitations.
        let Some([from, to]) = tcp_addresses(&frame) else { return cx.consume(frame) };
        // Where networks overlap, both sides may match. The longer remote prefix then decides.
        let to_lan = exit(LAN, to, from, view, cx);
        let to_wan = exit(WAN, from, to, view, cx);
        let Some(Exit { side, carrier: Carrier { mark, mtu }, .. }) = to_lan.max(to_wan) else {
            return cx.discard(frame, "no_tunnel");
        };
        frame.set_mark(mark);
        if control_flags(&frame) & Tcp::SYN != 0 {
            clamp_mss(&mut frame, mtu);
        } else if side == WAN && frame.offload().longest_packet(&frame) > mtu {
            // The PMTU has dropped since the connection began.
            if let Some(complaint) = Complaint::about(&frame, Problem::TooBig(mtu as u32))
                && let Some(mut error) = cx.alloc(complaint.frame_len())
            {
                complaint.write(to, 0, &mut error);
                self.to_stack.push(error);
            }
            return cx.discard(frame, "too_big");
        }
        cx.send(side, frame);
    }

    /// The stack sends a reset without ACK for a connection that it does not know, as after a
    /// restart. The connection's other end may be idle, and would wait for ever. So it is sent an
    /// empty segment outside its window. It must answer that (RFC 9293 §3.10.7.4), and then gets a
    /// reset too.
    #[cold]
    fn probe_other_end(&mut self, reset: &Frame, view: &GatewayView, cx: &mut Context) {
        if self.next_probe.since(cx.now()) >= PROBE_INTERVAL * PROBE_BURST {
            return;
        }
        self.next_probe = self.next_probe.max(cx.now()) + PROBE_INTERVAL;
        let mut finished = std::mem::take(&mut self.spare);
        if let Some(copy) = cx.duplicate(reset) {
            cx.finish_offloads(copy, &mut finished);
        }
        for mut frame in finished.drain() {
            match reverse_into_ack(&mut frame) {
                Some(()) => self.route(frame, view, cx),
                None => cx.discard(frame, "bad_header"),
            }
        }
        self.spare = finished;
    }
}

/// Turns a reset into an ACK in the opposite direction.
fn reverse_into_ack(frame: &mut Frame) -> Option<()> {
    let packet = frame.packet().ok()?;
    let transport = packet.transport_offset();
    let (addresses_at, len) = if packet.ipv6().is_some() { (8, 16) } else { (12, 4) };
    frame[Ethernet::LEN + addresses_at..][..2 * len].rotate_left(len);
    frame[transport..][..4].rotate_left(2);
    let tcp = Tcp::view_mut(&mut frame[transport..])?;
    tcp.set_checksum(checksum::update(tcp.checksum(), tcp.flags().into(), Tcp::ACK.into()))
        .set_flags(Tcp::ACK);
    Some(())
}

impl Stage for Split {
    fn needs(&self) -> Needs {
        let needs = Needs::new().offloads(Offloads::SuperFrames).holds_large(24).bump_in_the_wire();
        needs
            .inputs(3..=3)
            .outputs(3..=3)
            .shared_command("connections", "count the split TCP connections")
    }

    fn process(&mut self, batch: &mut Batch, cx: &mut Context) {
        let view = self.view.current();
        let replica = &mut self.replica;
        for frame in batch.drain() {
            match cx.input() {
                STACK => replica.handle_stack_output(frame, view, cx),
                _ => replica.divert(frame, view, cx),
            }
        }
        replica.to_stack.iter_mut().for_each(|frame| {
            frame[..12].copy_from_slice([Split::MAC.0, [2, 0, 0, 0, 0, 1]].as_flattened())
        });
        if cx.input() == WAN {
            coalesce(&mut replica.to_stack, &mut replica.spare, cx);
        }
        cx.send_all(STACK, &mut replica.to_stack);
    }

    fn start(&mut self, cx: &mut Context) {
        self.timer(cx);
    }

    fn timer(&mut self, cx: &mut Context) {
        refresh(&mut self.view, cx);
    }

    fn command(&mut self, _: &[&str], cx: &mut Context) -> Result<String> {
        cx.answer(&Connections { connections: self.shared.connections.load(Relaxed) })
    }

    fn status(&mut self, status: &mut Status, _: &mut Context) {
        let count = self.shared.connections.load(Relaxed);
        status.gauge("split_connections", "TCP connections that are split.", &[], count as f64);
    }
}
