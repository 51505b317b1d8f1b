//! The outer headers around ESP: Ethernet, IP and optionally UDP (RFC 4301 §5.1.2, RFC 3948).

use super::Path;
use super::accelerate::format;
use crate::common::esp;
use netslice::Frame;
use netslice::wire::header::{Ethernet, Ipv4, Ipv6, Udp};
use netslice::wire::{Offload, checksum, ether_type, protocol};
use std::net::IpAddr;

pub const IPV4_IN_IP: u8 = 4;
pub const IPV6_IN_IP: u8 = 41;
const HOP_LIMIT: u8 = 64;

/// The length of the outer IP and UDP headers.
#[inline]
pub fn len(ipv6: bool, in_udp: bool) -> usize {
    (if ipv6 { Ipv6::LEN } else { Ipv4::LEN }) + if in_udp { Udp::LEN } else { 0 }
}

/// The ESP next header and the traffic class for a frame's content, chosen by its EtherType.
#[inline(always)]
pub fn inner_protocol(frame: &[u8]) -> (u8, u8) {
    match frame.first_chunk::<16>() {
        Some([.., 0x08, _, _, class]) => (IPV4_IN_IP, *class),
        Some([.., 0x86, _, high, low]) => (IPV6_IN_IP, high << 4 | low >> 4),
        Some([class, .., 0x88, _, _, _]) => (format::NEXT_HEADER, *class),
        _ => (esp::DUMMY, 0),
    }
}

/// Writes a placeholder Ethernet header on a packet that has come out of a tunnel.
#[inline(always)]
pub fn write_ethernet(frame: &mut [u8], ether_type: u16) {
    let [high, low] = ether_type.to_be_bytes();
    frame[..Ethernet::LEN].copy_from_slice(&[2, 0, 0, 0, 0, 2, 2, 0, 0, 0, 0, 1, high, low]);
}

/// A template for the outer headers of one SA's packets.
pub struct OuterHeaders {
    ip: IpTemplate,
    /// The UDP source and destination ports, or `None` for bare ESP.
    ports: Option<[u16; 2]>,
}

enum IpTemplate {
    /// The header, and the checksum of its constant fields.
    V4(Ipv4, u64),
    V6(Ipv6),
}

impl OuterHeaders {
    /// The headers for a path, with UDP if there is a source `port`. Returns `None` if the two
    /// addresses are of different families.
    #[inline]
    pub fn new(Path { local, remote }: Path, port: Option<u16>) -> Option<Self> {
        let protocol = if port.is_some() { protocol::UDP } else { esp::PROTOCOL };
        let ip = match (local, remote.ip()) {
            // DF stays clear, because it would make a black hole wherever ICMP is blocked. The peer
            // reassembles.
            (IpAddr::V4(from), IpAddr::V4(to)) => {
                let mut ip = Ipv4::default();
                ip.set_version_and_len(0x45)
                    .set_ttl(HOP_LIMIT)
                    .set_protocol(protocol)
                    .set_source(from)
                    .set_destination(to);
                IpTemplate::V4(ip, checksum::sum(ip.bytes()).into())
            }
            (IpAddr::V6(from), IpAddr::V6(to)) => IpTemplate::V6(
                *Ipv6::default()
                    .set_next_header(protocol)
                    .set_hop_limit(HOP_LIMIT)
                    .set_source(from)
                    .set_destination(to),
            ),
            _ => return None,
        };
        Some(OuterHeaders { ip, ports: port.map(|port| [port, remote.port()]) })
    }

    /// Where ESP starts in a frame.
    #[inline]
    pub fn len(&self) -> usize {
        Ethernet::LEN + len(matches!(self.ip, IpTemplate::V6(_)), self.ports.is_some())
    }

    /// Writes the headers into the room at the start of `frame`. The MAC addresses are left to the
    /// router, and the UDP checksum over IPv6 to [`finish`](Self::finish).
    #[inline(always)]
    pub fn write(&self, frame: &mut [u8], class: u8, id: u16) {
        let (ethernet, packet) = frame.split_at_mut(Ethernet::LEN);
        let len = packet.len() as u16;
        let body = match self.ip {
            IpTemplate::V4(ref ip, sum) => {
                let (header, body) = packet.split_at_mut(Ipv4::LEN);
                header.copy_from_slice(ip.bytes());
                ethernet[12..].copy_from_slice(&ether_type::IPV4.to_be_bytes());
                let checksum =
                    !checksum::fold(sum + u64::from(class) + u64::from(len) + u64::from(id));
                if let Some(ip) = Ipv4::view_mut(header) {
                    ip.set_traffic_class(class)
                        .set_total_len(len)
                        .set_id(id)
                        .set_checksum(checksum);
                }
                body
            }
            IpTemplate::V6(mut ip) => {
                let (header, body) = packet.split_at_mut(Ipv6::LEN);
                ip.set_version_class_label(6 << 28 | u32::from(class) << 20)
                    .set_payload_len(body.len() as u16);
                header.copy_from_slice(ip.bytes());
                ethernet[12..].copy_from_slice(&ether_type::IPV6.to_be_bytes());
                body
            }
        };
        let Some([from, to]) = self.ports else { return };
        let header = u64::from(from) << 48 | u64::from(to) << 32 | (body.len() as u64) << 16;
        body[..Udp::LEN].copy_from_slice(&header.to_be_bytes());
    }

    /// The sum of the pseudo-header, for a UDP datagram of `len` bytes.
    #[inline]
    fn pseudo_header(&self, len: usize) -> u16 {
        let sum = |from: &[u8], to: &[u8]| checksum::pseudo_header(from, to, protocol::UDP, len);
        match &self.ip {
            IpTemplate::V4(ip, _) => sum(&ip.source().octets(), &ip.destination().octets()),
            IpTemplate::V6(ip) => sum(&ip.source().octets(), &ip.destination().octets()),
        }
    }

    /// Computes the UDP checksum, which IPv6 requires. Call it after encryption.
    #[inline]
    pub fn finish(&self, frames: &mut [Frame]) {
        if self.ports.is_none() || matches!(self.ip, IpTemplate::V4(..)) {
            return;
        }
        for body in frames.iter_mut().map(|frame| &mut frame[Ethernet::LEN + Ipv6::LEN..]) {
            let sum = checksum::add(self.pseudo_header(body.len()), checksum::sum(body));
            body[Udp::CHECKSUM_AT..Udp::LEN]
                .copy_from_slice(&checksum::nonzero(!sum).to_be_bytes());
        }
    }

    /// Makes a UDP super-frame of a frame that has ESP packets of `segment_size` bytes. Linux
    /// requires a checksum for GSO and GRO, also over IPv4.
    #[inline]
    pub fn leave_to_gso(&self, frame: &mut Frame, segment_size: usize) {
        let transport = self.len() - Udp::LEN;
        let sum = self.pseudo_header(frame.len() - transport);
        frame[transport + Udp::CHECKSUM_AT..self.len()].copy_from_slice(&sum.to_be_bytes());
        let offload = Offload::unfinished(transport as u16, Udp::CHECKSUM_AT as u16);
        frame.set_offload(offload.with_segment_size(segment_size as u16));
    }
}
