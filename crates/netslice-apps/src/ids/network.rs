//! Finds the IP packet in a frame, also behind MPLS labels, PPPoE, SNAP and pre-standard VLAN tags.
//!
//! All stages use these functions, so that they agree on what a frame carries.

use crate::common::encapsulation;
use netslice::Frame;
use netslice::wire::header::Ethernet;
use netslice::wire::{Malformed, Offload, Packet, ether_type};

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
