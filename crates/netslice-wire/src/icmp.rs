//! ICMP errors (RFC 792 and RFC 1812 §4.3.2) and ICMPv6 errors (RFC 4443).

use crate::checksum::{add, pseudo_header, sum};
use crate::header::{Ethernet, Icmp, Ipv4, Ipv6};
use crate::layout::{Fragmentation, Layout};
use crate::{ether_type, protocol};
use std::net::IpAddr;

const TTL: u8 = 64;
/// The longest that an error's IP packet may be.
const MAX_IPV4_LEN: usize = 576;
const MAX_IPV6_LEN: usize = 1280;
const INTERNETWORK_CONTROL: u8 = 0xc0;

/// Why a packet was not delivered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Problem {
    /// There is no route.
    NoRoute,
    /// A route says that the destination cannot be reached.
    Unreachable,
    /// The next hop does not answer.
    NoNeighbour,
    /// A route or a rule forbids it.
    Prohibited,
    /// The source address is not valid beyond its link.
    BeyondScope,
    /// The TTL or hop limit has run out.
    Expired,
    /// The packet is longer than this MTU. The error serves path MTU discovery (PMTUD).
    TooBig(u32),
    /// A firewall rejects it, with this code of "destination unreachable".
    Rejected(u8),
}

impl Problem {
    fn header(self, ipv6: bool) -> Icmp {
        let ([kind, code], rest) = match (self, ipv6) {
            (Problem::NoRoute, false) => ([3, 0], 0),
            (Problem::Unreachable | Problem::NoNeighbour | Problem::BeyondScope, false) => {
                ([3, 1], 0)
            }
            (Problem::Prohibited, false) => ([3, 13], 0),
            (Problem::Expired, false) => ([11, 0], 0),
            (Problem::TooBig(mtu), false) => ([3, 4], mtu.min(0xffff)),
            (Problem::NoRoute | Problem::Unreachable, true) => ([1, 0], 0),
            (Problem::Prohibited, true) => ([1, 1], 0),
            (Problem::BeyondScope, true) => ([1, 2], 0),
            (Problem::NoNeighbour, true) => ([1, 3], 0),
            (Problem::Expired, true) => ([3, 0], 0),
            (Problem::Rejected(code), _) => ([if ipv6 { 1 } else { 3 }, code], 0),
            (Problem::TooBig(mtu), true) => ([2, 0], mtu),
        };
        *Icmp::default().set_kind(kind).set_code(code).set_rest(rest)
    }
}

/// Whether an ICMP message of this type is an error. An unknown type counts as one.
fn is_error(kind: u8, ipv6: bool) -> bool {
    if ipv6 { kind < 128 } else { !matches!(kind, 0 | 8 | 13..=18) }
}

/// Where the ICMPv6 header is in `frame`, if the packet at `network` has one.
fn icmpv6_offset(ip: &Ipv6, frame: &[u8], network: usize) -> Option<usize> {
    if let Ok(layout) = Layout::ipv6(frame, network)
        && layout.protocol == protocol::ICMPV6
        && layout.fragmentation != Fragmentation::LaterFragment
    {
        return Some(layout.transport);
    }
    // A truncated packet has no layout, but its fixed header may still name ICMPv6.
    (ip.next_header() == protocol::ICMPV6).then_some(network + Ipv6::LEN)
}

/// An ICMP error to the sender of a packet, which can be written without allocating.
#[derive(Clone, Copy, Debug)]
pub struct Complaint<'frame> {
    quoted: &'frame [u8],
    ipv6: bool,
    problem: Problem,
}

impl<'frame> Complaint<'frame> {
    /// Prepares an error about `frame`. Returns `None` if the frame has no IP header, is an ICMP
    /// error itself, or is an IPv4 fragment other than the first.
    pub fn about(frame: &'frame [u8], problem: Problem) -> Option<Self> {
        let (kind, network) = Ethernet::skip_tags(frame)?;
        let packet = &frame[network..];
        let ipv6 = kind == ether_type::IPV6;
        let icmp_at = match kind {
            ether_type::IPV4 => {
                let ip = Ipv4::view(packet).filter(|ip| ip.fragment_offset() == 0)?;
                (ip.protocol() == protocol::ICMP).then(|| network + ip.header_len())
            }
            ether_type::IPV6 => icmpv6_offset(Ipv6::view(packet)?, frame, network),
            _ => return None,
        };
        // No error is sent about an error (RFC 1122 §3.2.2, RFC 4443 §2.4).
        if let Some(at) = icmp_at
            && is_error(*frame.get(at)?, ipv6)
        {
            return None;
        }
        let max_quoted =
            if ipv6 { MAX_IPV6_LEN - Ipv6::LEN } else { MAX_IPV4_LEN - Ipv4::LEN } - Icmp::LEN;
        Some(Complaint { quoted: &packet[..packet.len().min(max_quoted)], ipv6, problem })
    }

    /// The address that the error goes to, which is the packet's source.
    pub fn destination(&self) -> IpAddr {
        match Ipv6::view(self.quoted) {
            Some(ip) if self.ipv6 => ip.source().into(),
            _ => Ipv4::view(self.quoted).copied().unwrap_or_default().source().into(),
        }
    }

    /// The length of the error's frame.
    pub fn frame_len(&self) -> usize {
        Ethernet::LEN
            + if self.ipv6 { Ipv6::LEN } else { Ipv4::LEN }
            + Icmp::LEN
            + self.quoted.len()
    }

    /// Writes the frame, with Ethernet addresses of zero. `source` must be of the packet's family.
    ///
    /// # Panics
    /// If `out` is not [`frame_len`](Self::frame_len) bytes long.
    pub fn write(&self, source: IpAddr, id: u16, out: &mut [u8]) {
        let len = Icmp::LEN + self.quoted.len();
        let mut icmp = self.problem.header(self.ipv6);
        let (headers, message) = out.split_at_mut(out.len() - len);
        let (link, network) = headers.split_at_mut(Ethernet::LEN);
        link.copy_from_slice(
            Ethernet::default()
                .set_ether_type(if self.ipv6 { ether_type::IPV6 } else { ether_type::IPV4 })
                .bytes(),
        );
        let mut total = add(sum(icmp.bytes()), sum(self.quoted));
        match (source, self.destination()) {
            (IpAddr::V4(source), IpAddr::V4(destination)) => {
                let mut ip = Ipv4::default();
                ip.set_version_and_len(0x45)
                    .set_traffic_class(INTERNETWORK_CONTROL | self.quoted[1] & 0x1e);
                ip.set_total_len((Ipv4::LEN + len) as u16)
                    .set_id(id)
                    .set_ttl(TTL)
                    .set_protocol(protocol::ICMP);
                ip.set_source(source).set_destination(destination);
                network.copy_from_slice(ip.set_checksum(!sum(ip.bytes())).bytes());
            }
            (IpAddr::V6(source), IpAddr::V6(destination)) => {
                let mut ip = Ipv6::default();
                ip.set_version_class_label(6 << 28)
                    .set_payload_len(len as u16)
                    .set_next_header(protocol::ICMPV6);
                network.copy_from_slice(
                    ip.set_hop_limit(TTL).set_source(source).set_destination(destination).bytes(),
                );
                total = add(
                    total,
                    pseudo_header(&source.octets(), &destination.octets(), protocol::ICMPV6, len),
                );
            }
            _ => network.fill(0),
        }
        message[..Icmp::LEN].copy_from_slice(icmp.set_checksum(!total).bytes());
        message[Icmp::LEN..].copy_from_slice(self.quoted);
    }
}
