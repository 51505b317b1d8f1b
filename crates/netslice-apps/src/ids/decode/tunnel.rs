//! Finds the packet that a tunnel carries.

use crate::common::app_layer::dns::word;
use crate::common::encapsulation::is_tag;
use netslice::wire::header::{Ethernet, Vlan};
use netslice::wire::{Packet, ether_type, protocol};

// EtherTypes, which GRE and Geneve use too.
const ETHERNET: u16 = 0x6558;
const PPP: u16 = 0x880b;
const MPLS: u16 = 0x8847;
const ERSPAN: u16 = 0x88be;
const ERSPAN_III: u16 = 0x22eb;
const NSH: u16 = 0x894f;

// IP protocols.
const IPV4_IN_IP: u8 = 4;
const IPV6_IN_IP: u8 = 41;
const GRE: u8 = 47;
const MPLS_IN_IP: u8 = 137;

// UDP ports.
const TEREDO: u16 = 3544;
const VXLAN: u16 = 4789;
const VXLAN_GPE: u16 = 4790;
const GENEVE: u16 = 6081;
const MPLS_IN_UDP: u16 = 6635;
/// What Linux takes for VXLAN unless it is told a port.
const LINUX_VXLAN: u16 = 8472;

/// What a tunnel carries.
pub struct Inner<'a> {
    /// The EtherType of `bytes`, unless they start with an Ethernet header.
    pub kind: Option<u16>,
    pub bytes: &'a [u8],
}

fn of_type(kind: u16, bytes: &[u8]) -> Inner<'_> {
    Inner { kind: (kind != ETHERNET).then_some(kind), bytes }
}

/// For the numbers by which NSH and VXLAN-GPE name what follows (RFC 8300 §2.2).
fn of_next_protocol(number: u8, bytes: &[u8]) -> Option<Inner<'_>> {
    let kinds = [ether_type::IPV4, ether_type::IPV6, ETHERNET, NSH, MPLS];
    Some(of_type(*kinds.get(usize::from(number).checked_sub(1)?)?, bytes))
}

/// RFC 2784 and 2890, and for PPTP RFC 2637.
fn gre(bytes: &[u8]) -> Option<Inner<'_>> {
    const CHECKSUM: u16 = 0x8000;
    const KEY: u16 = 0x2000;
    const SEQUENCE: u16 = 0x1000;
    const ACKNOWLEDGMENT: u16 = 0x80;
    let (flags, kind) = (word(bytes, 0)?, word(bytes, 2)?);
    let is_pptp = flags & 7 == 1;
    let optional = CHECKSUM | KEY | SEQUENCE | if is_pptp { ACKNOWLEDGMENT } else { 0 };
    let rest = bytes.get(4 + 4 * (flags & optional).count_ones() as usize..)?;
    match kind {
        // Type I has no sequence number, and no header of its own.
        ERSPAN if flags & SEQUENCE == 0 => Some(of_type(ETHERNET, rest)),
        ERSPAN => Some(of_type(ETHERNET, rest.get(8..)?)),
        ERSPAN_III => Some(of_type(ETHERNET, rest.get(12 + 8 * usize::from(rest.get(11)? & 1)..)?)),
        PPP => match rest.strip_prefix(&[0xff, 3]).unwrap_or(rest) {
            [0, 0x21, ip @ ..] | [0x21, ip @ ..] => Some(of_type(ether_type::IPV4, ip)),
            [0, 0x57, ip @ ..] | [0x57, ip @ ..] => Some(of_type(ether_type::IPV6, ip)),
            _ => None,
        },
        _ => Some(of_type(kind, rest)),
    }
}

fn over_udp((source, destination): (u16, u16), bytes: &[u8]) -> Option<Inner<'_>> {
    const HAS_VNI: u8 = 8;
    match (destination, bytes) {
        (VXLAN | LINUX_VXLAN, [flags, ..]) if flags & HAS_VNI != 0 => {
            Some(of_type(ETHERNET, bytes.get(8..)?))
        }
        (VXLAN_GPE, [_, _, _, next, ..]) => of_next_protocol(*next, bytes.get(8..)?),
        // The first byte has version 0, and the length of the options (RFC 8926 §3.4).
        (GENEVE, [words @ 0..64, ..]) => {
            Some(of_type(word(bytes, 2)?, bytes.get(8 + 4 * usize::from(*words)..)?))
        }
        (MPLS_IN_UDP, _) => Some(of_type(MPLS, bytes)),
        // An origin indication may come first (RFC 4380 §5.1.1).
        (_, [0, 0, _, _, _, _, _, _, ip @ ..] | ip)
            if source == TEREDO || destination == TEREDO =>
        {
            (ip.first()? >> 4 == 6).then(|| of_type(ether_type::IPV6, ip))
        }
        _ => None,
    }
}

#[inline]
pub fn in_packet<'a>(packet: &'a Packet<&[u8]>) -> Option<Inner<'a>> {
    match packet.protocol() {
        protocol::UDP => over_udp(packet.ports()?, packet.payload()),
        IPV4_IN_IP => Some(of_type(ether_type::IPV4, packet.payload())),
        IPV6_IN_IP => Some(of_type(ether_type::IPV6, packet.payload())),
        MPLS_IN_IP => Some(of_type(MPLS, packet.payload())),
        GRE => gre(packet.payload()),
        _ => None,
    }
}

/// For a frame that has no IP header of its own: NSH, or an MPLS pseudowire (RFC 4448).
pub fn in_frame(frame: &[u8]) -> Option<Inner<'_>> {
    let mut offset = Ethernet::LEN;
    while is_tag(word(frame, offset - 2)?) {
        offset += Vlan::LEN;
    }
    let bytes = &frame[offset..];
    match word(frame, offset - 2)? {
        NSH => of_next_protocol(*bytes.get(3)?, bytes.get(4 * usize::from(bytes[1] & 63)..)?),
        MPLS => {
            let bottom = bytes.as_chunks::<4>().0.iter().position(|label| label[2] & 1 != 0)?;
            let payload = &bytes[4 * (bottom + 1)..];
            // A control word starts with four zero bits, but so do many MAC addresses (RFC 4385 §3).
            let is_ip_behind =
                |start: usize| payload.get(start..).and_then(crate::ids::network::header).is_some();
            let has_control_word = payload.first()? >> 4 == 0 && is_ip_behind(4);
            Some(of_type(ETHERNET, &payload[4 * usize::from(has_control_word)..]))
        }
        _ => None,
    }
}
