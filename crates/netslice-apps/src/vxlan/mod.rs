//! A VXLAN tunnel endpoint (RFC 7348), which joins a LAN to one far end.

mod settings;

pub use settings::Settings;

use crate::common::mss::{clamp_mss, is_syn};
use crate::common::reassembly::Reassembler;
use crate::common::tool::Tool;
use netslice::port::{Claim, Intake};
use netslice::wire::header::{Ipv4, Ipv6, Udp};
use netslice::wire::{Packet, protocol};
use netslice::{
    Batch, Context, Error, Frame, Needs, Neighbour, Offloads, PortSpec, Result, Stage, Status,
};
use std::net::SocketAddr;

const LAN: usize = 0;
const WAN: usize = 1;
const HEADER_LEN: usize = 8;
/// The flag that says that the VNI is valid.
const HAS_VNI: u8 = 0x08;
/// Source ports come from the dynamic range (RFC 7348 §5).
const FIRST_SOURCE_PORT: u16 = 49_152;

/// Carries the frames of side 0 through a tunnel on side 1. Clone it for each replica.
pub struct Vxlan {
    settings: Settings,
    /// Whether the WAN's port answers ARP or neighbour discovery for the local address.
    answers: bool,
    next_hop: Neighbour,
    reassembler: Reassembler,
    /// Scratch space, which is empty between calls.
    wrapped: Batch,
    ready: Batch,
}

impl Clone for Vxlan {
    fn clone(&self) -> Self {
        Vxlan::assemble(self.settings.clone(), self.answers, self.next_hop.clone())
    }
}

impl Vxlan {
    /// `host_has_local` says whether the local address is one of the host's own.
    pub fn new(settings: Settings, host_has_local: bool) -> Result<Self> {
        settings.check()?;
        let next_hop = Neighbour::new(WAN, settings.local, settings.via.unwrap_or(settings.remote));
        Ok(Self::assemble(settings, !host_has_local, next_hop))
    }

    fn assemble(settings: Settings, answers: bool, next_hop: Neighbour) -> Self {
        let [wrapped, ready] = [(); 2].map(|()| Batch::with_capacity(8192));
        Vxlan { settings, answers, next_hop, reassembler: Reassembler::default(), wrapped, ready }
    }

    /// Lowers the MSS of a SYN, so that its connection needs no fragments on the WAN.
    #[inline]
    fn fit_connection(&self, frame: &mut Frame, cx: &Context) {
        let Some(link_len) = frame.packet().ok().filter(is_syn).map(|it| it.network_offset())
        else {
            return;
        };
        let ip_len = if self.settings.local.is_ipv6() { Ipv6::LEN } else { Ipv4::LEN };
        clamp_mss(frame, cx.mtu(WAN).saturating_sub(ip_len + Udp::LEN + HEADER_LEN + link_len));
    }

    fn encapsulate(&mut self, batch: &mut Batch, cx: &mut Context) {
        let Settings { vni, local, remote, dst_port, .. } = self.settings;
        let header = (u64::from(HAS_VNI) << 56 | u64::from(vni) << 8).to_be_bytes();
        for mut frame in batch.drain() {
            self.fit_connection(&mut frame, cx);
            // Each inner flow has its own source port, by which RSS and ECMP spread the tunnel.
            let hash = frame.packet().map_or(0, |packet| packet.flow().symmetric_hash());
            let source = SocketAddr::new(local, FIRST_SOURCE_PORT | hash as u16);
            cx.push_udp(frame, (source, (remote, dst_port).into()), &header, &mut self.wrapped);
        }
        let mtu = cx.mtu(WAN);
        for frame in self.wrapped.drain() {
            cx.fit_to_mtu(frame, mtu, &mut self.ready);
        }
        self.next_hop.send(&mut self.ready, cx);
    }

    fn decapsulate(&mut self, batch: &mut Batch, cx: &mut Context) {
        self.next_hop.learn(batch, cx);
        self.reassembler.reassemble(batch, cx);
        for mut frame in batch.drain() {
            if self.answers && self.turn_ping_around(&mut frame) {
                cx.fit_to_mtu(frame, cx.mtu(WAN), &mut self.wrapped);
            } else {
                cx.pop_udp(frame, &mut self.ready, |packet| read_header(&self.settings, packet));
            }
        }
        self.wrapped.drain().for_each(|reply| cx.send(WAN, reply));
        let mut opened = std::mem::take(&mut self.ready);
        for mut frame in opened.drain() {
            self.fit_connection(&mut frame, cx);
            cx.send(LAN, frame);
        }
        self.ready = opened;
    }

    /// Makes the reply to a ping of our address, which the host cannot answer.
    #[inline]
    fn turn_ping_around(&self, frame: &mut Frame) -> bool {
        let Ok(packet) = frame.packet() else { return false };
        let len = packet.payload().len();
        matches!(packet.protocol(), protocol::ICMP | protocol::ICMPV6)
            && packet.destination() == self.settings.local
            && packet.checksums_are_valid()
            && frame.reply(len, |_| {}).is_ok()
    }
}

/// The length of the VXLAN header of a datagram that belongs to the tunnel, or the reason to drop it.
#[inline]
fn read_header(settings: &Settings, packet: &Packet<&[u8]>) -> Result<usize, &'static str> {
    let flow = packet.flow();
    if flow.destination() != (settings.local, settings.dst_port).into() {
        return Err("not_vxlan");
    }
    let header = packet.payload().first_chunk::<HEADER_LEN>();
    let Some(&[flags, _, _, _, high, middle, low, _]) = header else {
        return Err("not_vxlan");
    };
    if flags & HAS_VNI == 0 {
        Err("not_vxlan")
    } else if flow.source().ip() != settings.remote {
        Err("other_peer")
    } else if u32::from_be_bytes([0, high, middle, low]) != settings.vni {
        Err("other_vni")
    } else {
        Ok(HEADER_LEN)
    }
}

impl Stage for Vxlan {
    fn needs(&self) -> Needs {
        let Settings { local, dst_port, .. } = self.settings;
        let claim = Claim::udp(dst_port..=dst_port).to(&[local.into()]);
        let mut wan = Intake::only_claims().claim(claim).untagged().and_nothing_else();
        if self.answers {
            let icmp = if local.is_ipv6() { protocol::ICMPV6 } else { protocol::ICMP };
            wan = wan.answer_for(local).claim(Claim::protocol(icmp).to(&[local.into()]));
        }
        Needs::new()
            .offloads(Offloads::SuperFrames)
            .segments_super_frames()
            // A port gives all fragments of a datagram to one slice.
            .stays_in_slices()
            .holds(Neighbour::MAX_WAITING + Reassembler::MAX_WAITING)
            .holds_large(Neighbour::MAX_LARGE + Reassembler::MAX_LARGE)
            .intake_on(WAN, wan.with_neighbour_messages().sending_tunnels())
            .inputs(2..=2)
            .outputs(2..=2)
    }

    fn check(&self, outputs: &[Option<&PortSpec>]) -> Result<()> {
        outputs.get(WAN).copied().flatten().map(drop).ok_or_else(no_wan_port)
    }

    fn start(&mut self, cx: &mut Context) {
        if cx.port(WAN).is_none() {
            cx.fail(no_wan_port());
        }
    }

    fn process(&mut self, batch: &mut Batch, cx: &mut Context) {
        if cx.input() == LAN { self.encapsulate(batch, cx) } else { self.decapsulate(batch, cx) }
    }

    fn timer(&mut self, cx: &mut Context) {
        self.next_hop.timer(cx);
        self.reassembler.expire(cx);
    }

    fn status(&mut self, status: &mut Status, cx: &mut Context) {
        if self.next_hop.has_failed() && cx.replica() == 0 {
            let hint = self
                .settings
                .via
                .map_or("; if it is behind a router, name that with `via`", |_| "");
            status.failed(format!("{} does not answer on the WAN{hint}", self.next_hop.address()));
        }
    }

    fn finish(&mut self, cx: &mut Context) {
        self.next_hop.finish(cx);
        self.reassembler.clear(cx);
    }
}

fn no_wan_port() -> Error {
    Error::new("vxlan", "its side 1 leads to no port, whose MAC and MTU it needs")
        .fix("link it to one")
}

impl Tool for Vxlan {
    const NAME: &str = "vxlan";
    const ABOUT: &str = "Join a LAN to another through a VXLAN tunnel";
    type Ports = settings::VxlanPorts;
    type Settings = Settings;

    fn from_settings(settings: Settings) -> Result<Self> {
        let devices = netslice::kernel::devices()?;
        let mut addresses = devices.iter().flat_map(|device| &device.addresses);
        let host_has_local = addresses.any(|(address, _)| *address == settings.local);
        Vxlan::new(settings, host_has_local)
    }
}
