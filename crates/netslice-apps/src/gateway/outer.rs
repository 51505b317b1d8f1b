//! The headers around ESP: Ethernet, IP and perhaps UDP (RFC 4301 §5.1.2, RFC 3948).

use super::Path;
use super::accelerate::format;
use crate::common::esp;
use crate::common::reassembly::FRAGMENT_HEADER;
use netslice::wire::header::{Ethernet, Ipv4, Ipv6, Udp};
use netslice::wire::{checksum, ether_type, protocol};
use netslice::{Batch, Context, Frame};
use std::net::IpAddr;

pub const IPV4_IN_IP: u8 = 4;
pub const IPV6_IN_IP: u8 = 41;
const HOPS: u8 = 64;

/// The bytes of IP and UDP.
#[inline]
pub fn len(ipv6: bool, in_udp: bool) -> usize {
    (if ipv6 { Ipv6::LEN } else { Ipv4::LEN }) + if in_udp { Udp::LEN } else { 0 }
}

/// The protocol and the traffic class of what a frame carries.
#[inline(always)]
pub fn carried(frame: &[u8]) -> (u8, u8) {
    match frame.first_chunk::<16>() {
        Some([.., 0x08, _, _, class]) => (IPV4_IN_IP, *class),
        Some([.., 0x86, _, high, low]) => (IPV6_IN_IP, high << 4 | low >> 4),
        Some([class, .., 0x88, _, _, _]) => (format::NEXT_HEADER, *class),
        _ => (esp::DUMMY, 0),
    }
}

/// Writes the Ethernet header of a packet that has come out of a tunnel.
#[inline(always)]
pub fn write_link(frame: &mut [u8], kind: u16) {
    let [high, low] = kind.to_be_bytes();
    frame[..Ethernet::LEN].copy_from_slice(&[2, 0, 0, 0, 0, 2, 2, 0, 0, 0, 0, 1, high, low]);
}

/// The headers of one SA's packets.
pub struct Outer {
    ip: Header,
    ports: Option<[u16; 2]>,
}

enum Header {
    /// With the sum of the fields that are set.
    V4(Ipv4, u64),
    V6(Ipv6),
}

impl Outer {
    /// In UDP if there is a `port` to come from.
    #[inline]
    pub fn new(Path { local, remote }: Path, port: Option<u16>) -> Option<Self> {
        let protocol = if port.is_some() { protocol::UDP } else { esp::PROTOCOL };
        let ip = match (local, remote.ip()) {
            // Without DF: where ICMP is blocked that would be a black hole, and the peer reassembles.
            (IpAddr::V4(from), IpAddr::V4(to)) => {
                let mut ip = Ipv4::default();
                ip.set_version_and_len(0x45)
                    .set_ttl(HOPS)
                    .set_protocol(protocol)
                    .set_source(from)
                    .set_destination(to);
                Header::V4(ip, checksum::sum(ip.bytes()).into())
            }
            (IpAddr::V6(from), IpAddr::V6(to)) => Header::V6(
                *Ipv6::default()
                    .set_next_header(protocol)
                    .set_hop_limit(HOPS)
                    .set_source(from)
                    .set_destination(to),
            ),
            _ => return None,
        };
        Some(Outer { ip, ports: port.map(|port| [port, remote.port()]) })
    }

    /// Where ESP starts in a frame.
    #[inline]
    pub fn len(&self) -> usize {
        Ethernet::LEN + len(matches!(self.ip, Header::V6(_)), self.ports.is_some())
    }

    /// Writes the headers of a frame that has room for them, but for the checksum of UDP in IPv6. The
    /// Ethernet addresses are left to the router.
    #[inline(always)]
    pub fn write(&self, frame: &mut [u8], class: u8, id: u16) {
        let (link, packet) = frame.split_at_mut(Ethernet::LEN);
        let len = packet.len() as u16;
        let body = match self.ip {
            Header::V4(ref ip, sum) => {
                let (header, body) = packet.split_at_mut(Ipv4::LEN);
                header.copy_from_slice(ip.bytes());
                link[12..].copy_from_slice(&ether_type::IPV4.to_be_bytes());
                let checksum =
                    !checksum::fold(sum + u64::from(class) + u64::from(len) + u64::from(id));
                Ipv4::view_mut(header).map(|ip| {
                    ip.set_traffic_class(class).set_total_len(len).set_id(id).set_checksum(checksum)
                });
                body
            }
            Header::V6(mut ip) => {
                let (header, body) = packet.split_at_mut(Ipv6::LEN);
                ip.set_version_class_label(6 << 28 | u32::from(class) << 20)
                    .set_payload_len(body.len() as u16);
                header.copy_from_slice(ip.bytes());
                link[12..].copy_from_slice(&ether_type::IPV6.to_be_bytes());
                body
            }
        };
        let Some([from, to]) = self.ports else { return };
        let header = u64::from(from) << 48 | u64::from(to) << 32 | (body.len() as u64) << 16;
        body[..Udp::LEN].copy_from_slice(&header.to_be_bytes());
    }

    /// For frames whose payload is final.
    #[inline]
    pub fn finish(&self, frames: &mut [Frame]) {
        let (Header::V6(ip), Some(_)) = (&self.ip, self.ports) else { return };
        let ends = [ip.source().octets(), ip.destination().octets()];
        for body in frames.iter_mut().map(|frame| &mut frame[Ethernet::LEN + Ipv6::LEN..]) {
            let pseudo = checksum::pseudo_header(&ends[0], &ends[1], protocol::UDP, body.len());
            let checksum = checksum::nonzero(!checksum::add(pseudo, checksum::sum(body)));
            body[Udp::CHECKSUM_AT..Udp::LEN].copy_from_slice(&checksum.to_be_bytes());
        }
    }
}

/// Appends the fragments of one of our own IPv6 packets to `out` (RFC 8200 §4.5).
#[cold]
pub fn fragment_ipv6(frame: Frame, mtu: usize, id: u32, out: &mut Batch, cx: &mut Context) {
    const HEADERS: usize = Ethernet::LEN + Ipv6::LEN;
    let (headers, body) = frame.split_at(HEADERS);
    let size = (mtu.max(576) - Ipv6::LEN - FRAGMENT_HEADER) & !7;
    for (index, piece) in body.chunks(size).enumerate() {
        let Some(mut fragment) = cx.alloc_like(&frame, HEADERS + FRAGMENT_HEADER + piece.len())
        else {
            cx.count_lost_copy();
            continue;
        };
        let place = (index * size) as u64 | u64::from((index + 1) * size < body.len());
        let extension = u64::from(headers[20]) << 56 | place << 32 | u64::from(id);
        fragment[..HEADERS].copy_from_slice(headers);
        fragment[18..20].copy_from_slice(&((FRAGMENT_HEADER + piece.len()) as u16).to_be_bytes());
        fragment[20] = protocol::IPV6_FRAGMENT;
        fragment[HEADERS..][..FRAGMENT_HEADER].copy_from_slice(&extension.to_be_bytes());
        fragment[HEADERS + FRAGMENT_HEADER..].copy_from_slice(piece);
        out.push(fragment);
    }
    cx.consume(frame);
}
