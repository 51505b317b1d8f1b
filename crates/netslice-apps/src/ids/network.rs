//! Finds the IP packet in a frame, also behind MPLS labels, PPPoE, SNAP and pre-standard VLAN tags.
//!
//! All stages use these functions, so that they agree on what a frame carries.

use super::origin::Origin;
use crate::common::encapsulation;
use netslice::Frame;
use netslice::wire::header::{Ethernet, Ipv4, Ipv6};
use netslice::wire::{FlowKey, Malformed, Offload, Packet, ether_type};

/// The EtherType of the IP version that `frame` carries, and the offset of its header.
#[inline]
pub fn header(frame: &[u8]) -> Option<(u16, usize)> {
    match Ethernet::skip_tags(frame)? {
        plain @ (ether_type::IPV4 | ether_type::IPV6, _) => Some(plain),
        _ => encapsulated_header(frame),
    }
}

#[inline(always)]
pub fn packet(frame: &Frame) -> Result<Packet<&[u8]>, Malformed> {
    match frame.packet() {
        Err(Malformed::NotIp) => encapsulated_packet(frame),
        parsed => parsed,
    }
}

#[inline(never)]
fn encapsulated_packet(frame: &Frame) -> Result<Packet<&[u8]>, Malformed> {
    let (_, offset) = encapsulated_header(frame).ok_or(Malformed::NotIp)?;
    Packet::parse_at(&frame[..], offset, frame.offload())
}

#[inline(never)]
fn encapsulated_header(frame: &[u8]) -> Option<(u16, usize)> {
    let (frame, _) = Origin::split(frame);
    let found = encapsulation::find_ip(frame)?;
    if found.is_doubtful {
        // What a receiver would accept as IP is inspected as IP.
        let packet = Packet::parse_at(frame, found.offset, Offload::NONE).ok()?;
        if has_bad_checksum(&packet) {
            return None;
        }
    }
    match frame.get(found.offset)? >> 4 {
        4 => Some((ether_type::IPV4, found.offset)),
        6 => Some((ether_type::IPV6, found.offset)),
        _ => None,
    }
}

/// Whether a receiver would discard the packet for its checksums. A missing UDP checksum over IPv6
/// is accepted, since tunnels may leave it out (RFC 6935).
#[inline]
pub fn has_bad_checksum(packet: &Packet<&[u8]>) -> bool {
    let is_absent =
        || packet.ipv6().is_some() && packet.udp().is_some_and(|udp| udp.checksum() == 0);
    !packet.checksums_are_valid() && !is_absent()
}

/// The parts of a packet that rules can test. Those that it lacks are empty.
#[derive(Clone, Copy)]
pub struct Layers<'a> {
    pub key: FlowKey,
    /// The IP header, with its options or extension headers.
    pub ip: &'a [u8],
    /// The header of TCP, UDP or ICMP.
    pub transport: &'a [u8],
    pub payload: &'a [u8],
    pub frame: &'a [u8],
    pub origin: Option<&'a Origin>,
}

impl<'a> Layers<'a> {
    #[inline]
    pub fn of(packet: &Packet<&[u8]>, frame: &'a [u8]) -> Self {
        let (frame, origin) = Origin::split(frame);
        let part = |from: usize, to: usize| frame.get(from..to).unwrap_or_default();
        let (transport, payload) = (packet.transport_offset(), packet.payload_offset());
        Layers {
            key: packet.flow(),
            ip: part(packet.network_offset(), transport),
            transport: part(transport, payload),
            payload: part(payload, payload + packet.payload().len()),
            frame,
            origin,
        }
    }

    /// Only the IP header of a fragment, or of a packet that is damaged behind that header.
    pub fn of_ip_header(frame: &'a [u8]) -> Option<Self> {
        let (kind, offset) = header(frame)?;
        let (frame, origin) = Origin::split(frame);
        let bytes = frame.get(offset..)?;
        let (protocol, source, destination, len) = if kind == ether_type::IPV4 {
            let ip = Ipv4::view(bytes).filter(|ip| ip.header_len() >= Ipv4::LEN)?;
            (ip.protocol(), ip.source().into(), ip.destination().into(), ip.header_len())
        } else {
            let ip = Ipv6::view(bytes)?;
            match bytes.get(Ipv6::LEN..Ipv6::LEN + FRAGMENT_HEADER) {
                Some(fragment) if ip.next_header() == netslice::wire::protocol::IPV6_FRAGMENT => (
                    fragment[0],
                    ip.source().into(),
                    ip.destination().into(),
                    Ipv6::LEN + FRAGMENT_HEADER,
                ),
                _ => (ip.next_header(), ip.source().into(), ip.destination().into(), Ipv6::LEN),
            }
        };
        let end = |address| std::net::SocketAddr::new(address, 0);
        let key = FlowKey::new(protocol, end(source), end(destination));
        Some(Layers { key, ip: bytes.get(..len)?, transport: &[], payload: &[], frame, origin })
    }
}

const FRAGMENT_HEADER: usize = 8;

/// Whether the IP header leaves its length to the frame's, as segmentation offload may.
#[inline]
pub fn lacks_length(packet: &Packet<&[u8]>) -> bool {
    packet.ipv4().map_or_else(
        || packet.ipv6().is_some_and(|ip| ip.payload_len() == 0),
        |ip| ip.total_len() == 0,
    )
}
