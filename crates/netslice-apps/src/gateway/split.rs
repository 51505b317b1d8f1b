//! Turning TCP aside to a stack of the gateway's own, and what that sends back onto its way.

use super::coalesce::coalesce;
use super::outer::Outer;
use super::policy::Ends;
use super::selectors::{LEAST_IPV6_MTU, clamp_mss, quoted};
use super::shared::{Shared, View, refresh};
use super::status::Connections;
use super::{Gateway, LAN, Path, WAN};
use netslice::wire::header::{Ethernet, Tcp};
use netslice::wire::icmp::{Complaint, Problem};
use netslice::wire::{Mac, checksum, protocol};
use netslice::{Batch, Context, Frame, Needs, Offloads, Result, Stage, Status, TableReader, Time};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

const STACK: usize = 2;
const POKE_GAP: Duration = Duration::from_micros(100);
const POKE_BURST: u32 = 10_000;

/// Sides 0 and 1 face the LAN and the WAN. Side 2 leads to a stack that answers for any address, where
/// a proxy joins the two halves of each connection.
///
/// It keeps no state. A SYN goes to the proxy in a datagram, as a frame whose first byte is the side
/// that it came from, and whose next four are its tunnel's mark. Once the server has answered, the proxy
/// sends that back, and the stage gives it to the stack. Any other frame that the proxy sends that way
/// goes where its addresses say.
pub struct Split {
    view: TableReader<View>,
    shared: Arc<Shared>,
    work: Work,
}

struct Work {
    to_stack: Batch,
    spare: Batch,
    next_poke: Time,
}

impl Split {
    /// The stack's Ethernet address.
    #[doc(hidden)]
    pub const MAC: Mac = Mac([2, 0, 0, 0, 0, 3]);
    /// Where the proxy listens.
    #[doc(hidden)]
    pub const PROXY: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::new(169, 254, 0, 1)), 4500);
    /// Where it answers to.
    #[doc(hidden)]
    pub const STAGE: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::new(169, 254, 0, 2)), 4500);

    /// One replica.
    pub fn new(gateway: &Gateway) -> Self {
        let [to_stack, spare] = [(); 2].map(|()| Batch::with_capacity(8192));
        Split {
            view: gateway.shared.view.reader(),
            shared: Arc::clone(&gateway.shared),
            work: Work { to_stack, spare, next_poke: Time::default() },
        }
    }
}

/// Of a TCP segment: its SYN, ACK and RST.
#[inline]
fn kind(frame: &Frame) -> u8 {
    let packet = frame.packet().ok().filter(|packet| !packet.is_fragment());
    packet.and_then(|packet| Some(packet.tcp()?.flags())).unwrap_or(0)
        & (Tcp::SYN | Tcp::ACK | Tcp::RST)
}

/// The sender and the receiver, if it is TCP. An ICMP error about TCP counts as an answer to that.
#[inline]
fn connection(frame: &Frame) -> Option<[IpAddr; 2]> {
    let packet = frame.packet().ok()?;
    let sender = match packet.protocol() {
        protocol::TCP => packet.source(),
        _ => quoted(&packet, frame).filter(|quoted| quoted.1 == protocol::TCP)?.0,
    };
    Some([sender, packet.destination()])
}

/// The tunnel between a local and a remote address, with the MTU that it has for them.
#[inline]
fn tunnel_of([local, remote]: [IpAddr; 2], view: &View, cx: &Context) -> Option<(u32, usize)> {
    let mark = view.policy.choose(Ends::new(local, remote))?.mark;
    let least = if local.is_ipv6() { LEAST_IPV6_MTU } else { 0 };
    Some((mark, view.tunnels.get(&mark)?.inner_mtu(cx.mtu(WAN)).max(least)))
}

impl Work {
    fn turn_aside(&mut self, mut frame: Frame, view: &View, cx: &mut Context) {
        let mark = frame.mark();
        let side = cx.input();
        let splits = view.tunnels.get(&mark).is_some_and(|it| it.tunnel.features.split_tcp);
        let Some([from, to]) = splits.then(|| connection(&frame)).flatten() else {
            return cx.send(cx.opposite(), frame);
        };
        let kind = kind(&frame);
        if side == WAN {
            match tunnel_of([to, from], view, cx).filter(|it| it.0 == mark) {
                None => return cx.discard(frame, "outside_selectors"),
                Some((_, mtu)) if kind & Tcp::SYN != 0 => _ = clamp_mss(&mut frame, mtu),
                Some(_) => {}
            }
        }
        if kind != Tcp::SYN {
            return self.to_stack.push(frame);
        }
        let path = Path { local: Split::STAGE.ip(), remote: Split::PROXY };
        cx.finish_offloads(frame, &mut self.spare);
        for mut frame in self.spare.drain() {
            frame[0] = side as u8;
            frame[1..5].copy_from_slice(&mark.to_be_bytes());
            match Outer::new(path, Some(Split::STAGE.port())).filter(|outer| {
                frame.len() + outer.len() <= 0xffff && frame.prepend(outer.len()).is_ok()
            }) {
                Some(outer) => {
                    outer.write(&mut frame, 0, 0);
                    self.to_stack.push(frame);
                }
                None => cx.discard(frame, "too_long"),
            }
        }
    }

    fn take_back(&mut self, mut frame: Frame, view: &View, cx: &mut Context) {
        let from_proxy = frame
            .packet()
            .ok()
            .filter(|packet| packet.udp().is_some() && packet.destination() == Split::STAGE.ip());
        let from_proxy = from_proxy.map(|packet| packet.payload_offset());
        if let Some(start) = from_proxy {
            frame.set_offload(netslice::wire::Offload::NONE);
            frame.trim_front(start);
        }
        match kind(&frame) {
            Tcp::SYN if from_proxy.is_some() => {
                return self.to_stack.push(frame);
            }
            Tcp::RST => self.poke(&frame, view, cx),
            _ => {}
        }
        self.route(frame, view, cx);
    }

    fn route(&mut self, mut frame: Frame, view: &View, cx: &mut Context) {
        // The rest is the stack's own chatter.
        let Some([from, to]) = connection(&frame) else { return cx.consume(frame) };
        // Where networks overlap both ways may fit. The narrower remote one then says who is far.
        let way = |(side, ends): (usize, [IpAddr; 2])| {
            let (mark, mtu) = tunnel_of(ends, view, cx)?;
            let tunnel = &view.tunnels.get(&mark)?.tunnel;
            let nets = tunnel.remote_nets.iter().filter(|net| net.contains(ends[1]));
            tunnel.features.split_tcp.then(|| (nets.map(|net| net.bits()).max(), side, mark, mtu))
        };
        let ways = [(LAN, [to, from]), (WAN, [from, to])].into_iter().filter_map(way);
        let Some((_, side, mark, mtu)) = ways.max() else {
            return cx.discard(frame, "no_tunnel");
        };
        frame.set_mark(mark);
        if kind(&frame) & Tcp::SYN != 0 {
            clamp_mss(&mut frame, mtu);
        } else if side == WAN && frame.offload().longest_packet(&frame) > mtu {
            // The path has become narrower since the connection began.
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

    /// A reset without an ACK is the stack's answer for a connection that it does not know, as after a
    /// restart. The other end may only be listening, and would wait for ever. So it gets an empty
    /// segment that is out of its window; it has to answer that (RFC 9293 §3.10.7.4), and is reset too.
    #[cold]
    fn poke(&mut self, reset: &Frame, view: &View, cx: &mut Context) {
        if self.next_poke.since(cx.now()) >= POKE_GAP * POKE_BURST {
            return;
        }
        self.next_poke = self.next_poke.max(cx.now()) + POKE_GAP;
        let mut finished = std::mem::take(&mut self.spare);
        cx.duplicate(reset).into_iter().for_each(|copy| cx.finish_offloads(copy, &mut finished));
        for mut frame in finished.drain() {
            match turn_round(&mut frame) {
                Some(()) => self.route(frame, view, cx),
                None => cx.discard(frame, "bad_header"),
            }
        }
        self.spare = finished;
    }
}

/// Makes a reset into an ACK that goes the other way.
fn turn_round(frame: &mut Frame) -> Option<()> {
    let packet = frame.packet().ok()?;
    let transport = packet.transport_offset();
    let (addresses, len) = if packet.ipv6().is_some() { (8, 16) } else { (12, 4) };
    frame[Ethernet::LEN + addresses..][..2 * len].rotate_left(len);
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
        let work = &mut self.work;
        for frame in batch.drain() {
            match cx.input() {
                STACK => work.take_back(frame, view, cx),
                _ => work.turn_aside(frame, view, cx),
            }
        }
        work.to_stack.iter_mut().for_each(|frame| {
            frame[..12].copy_from_slice([Split::MAC.0, [2, 0, 0, 0, 0, 1]].as_flattened())
        });
        if cx.input() == WAN {
            coalesce(&mut work.to_stack, &mut work.spare, cx);
        }
        cx.send_all(STACK, &mut work.to_stack);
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
