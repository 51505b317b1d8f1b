//! Tests the conditions on the headers and the size of a single packet.

use crate::common::app_layer::Buffer;
use crate::common::firewall::tcp_options;
use crate::ids::network::Layers;
use crate::ids::rules::{Flags, HeaderField, PacketTest};
use netslice::wire::header::{Ipv4, Ipv6};
use netslice::wire::protocol::{ICMP, ICMPV6, TCP, UDP};

const MSS_OPTION: u8 = 2;
const PACKET_TOO_BIG: u8 = 2;

/// The header that `buffer` stands for, if the packet has it.
pub fn header<'a>(buffer: Buffer, packet: &Layers<'a>) -> Option<&'a [u8]> {
    let is_ipv4 = packet.key.source().is_ipv4();
    let (bytes, is_there) = match buffer {
        Buffer::Ipv4Header => (packet.ip, is_ipv4),
        Buffer::Ipv6Header => (packet.ip, !is_ipv4),
        Buffer::TcpHeader => (packet.transport, packet.key.protocol() == TCP),
        Buffer::UdpHeader => (packet.transport, packet.key.protocol() == UDP),
        Buffer::Icmpv4Header => (packet.transport, packet.key.protocol() == ICMP),
        Buffer::Icmpv6Header => (packet.transport, packet.key.protocol() == ICMPV6),
        _ => return None,
    };
    (is_there && !bytes.is_empty()).then_some(bytes)
}

fn number(bytes: &[u8], at: usize, len: usize) -> Option<usize> {
    Some(bytes.get(at..at + len)?.iter().fold(0, |value, &byte| value << 8 | usize::from(byte)))
}

pub fn icmp_header<'a>(packet: &Layers<'a>) -> Option<&'a [u8]> {
    header(Buffer::Icmpv4Header, packet).or(header(Buffer::Icmpv6Header, packet))
}

/// The header of an ICMP request or reply, which has an identifier and a sequence number.
fn icmp_query<'a>(packet: &Layers<'a>) -> Option<&'a [u8]> {
    let is_query = |icmp: &&[u8]| {
        matches!((packet.key.protocol(), icmp[0]), (ICMP, 0 | 8 | 13..=18) | (ICMPV6, 128 | 129))
    };
    icmp_header(packet).filter(is_query)
}

fn value(field: HeaderField, packet: &Layers<'_>) -> Option<usize> {
    let ipv4 = header(Buffer::Ipv4Header, packet);
    let tcp = || header(Buffer::TcpHeader, packet);
    match field {
        HeaderField::PayloadSize => Some(packet.payload.len()),
        HeaderField::Protocol => Some(packet.key.protocol().into()),
        HeaderField::Ttl => number(packet.ip, if ipv4.is_some() { 8 } else { 7 }, 1),
        HeaderField::IpId => number(ipv4?, 4, 2),
        HeaderField::Tos => number(ipv4?, 1, 1),
        HeaderField::FragmentOffset => match ipv4 {
            Some(ip) => Some((number(ip, 6, 2)? & 0x1fff) * 8),
            None if packet.ip[6] == netslice::wire::protocol::IPV6_FRAGMENT => {
                Some(number(packet.ip, Ipv6::LEN + 2, 2)? & !7)
            }
            None => None,
        },
        HeaderField::IcmpType => number(icmp_header(packet)?, 0, 1),
        HeaderField::IcmpCode => number(icmp_header(packet)?, 1, 1),
        HeaderField::IcmpId => number(icmp_query(packet)?, 4, 2),
        HeaderField::IcmpSequence => number(icmp_query(packet)?, 6, 2),
        HeaderField::Icmpv6Mtu => {
            number(header(Buffer::Icmpv6Header, packet).filter(|it| it[0] == PACKET_TOO_BIG)?, 4, 4)
        }
        HeaderField::Sequence => number(tcp()?, 4, 4),
        HeaderField::Acknowledgment => number(tcp()?, 8, 4),
        HeaderField::Window => number(tcp()?, 14, 2),
        HeaderField::Mss => number(tcp_options(tcp()?).find(|it| it[0] == MSS_OPTION)?, 2, 2),
    }
}

/// The types of an IPv4 header's options.
fn option_types(ip: &[u8]) -> impl Iterator<Item = u8> {
    let mut rest = ip.get(Ipv4::LEN..).unwrap_or_default();
    std::iter::from_fn(move || {
        let &kind = rest.first()?;
        rest = match *rest {
            [0, ..] => &[],
            [1, ..] => &rest[1..],
            [_, len @ 2..=0xff, ..] => rest.get(len.into()..)?,
            _ => return None,
        };
        Some(kind)
    })
}

fn flags_hold(how: Flags, wanted: u8, set: u8) -> bool {
    match how {
        Flags::Exactly => set == wanted,
        Flags::All => set & wanted == wanted,
        Flags::Any => set & wanted != 0,
        Flags::None => set & wanted != wanted || (wanted == 0 && set != 0),
    }
}

pub fn packet_holds(test: PacketTest, packet: &Layers<'_>) -> bool {
    let ipv4 = || header(Buffer::Ipv4Header, packet);
    match test {
        PacketTest::Field(field, bounds) => value(field, packet).is_some_and(|it| bounds.hold(it)),
        PacketTest::TcpFlags { how, flags, ignored } => header(Buffer::TcpHeader, packet)
            .is_some_and(|tcp| flags_hold(how, flags & !ignored, tcp[13] & !ignored)),
        PacketTest::IpFlags { how, flags } => {
            ipv4().is_some_and(|ip| flags_hold(how, flags, ip[6] >> 5))
        }
        PacketTest::IpOption(wanted) => {
            ipv4().is_some_and(|ip| option_types(ip).any(|kind| wanted.is_none_or(|it| it == kind)))
        }
        PacketTest::SameIp => packet.key.source().ip() == packet.key.destination().ip(),
        PacketTest::IsReassembled(wanted) => {
            packet.origin.is_some_and(|origin| origin.is_reassembled()) == wanted
        }
    }
}
