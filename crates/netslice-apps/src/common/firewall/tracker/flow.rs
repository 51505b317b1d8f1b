//! Which connection a packet belongs to.

use super::table::Key;
use crate::common::firewall::packet::{Network, Packet, Slot, has_ports};
use netslice::wire::header::{Ipv4, Ipv6, Udp};
use netslice::wire::{FlowKey, checksum, protocol};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV4};

const ICMP_HEADER: usize = 8;
const NO_NEXT_HEADER: u8 = 59;
/// These bits of a key's last word make it non-zero, and tell the IP versions apart.
const IPV4: u64 = 1 << 40;
const IPV6: u64 = 1 << 41;

/// The halves of an address, and a port.
type End = (u64, u64, u16);

/// One direction of a connection. An ICMP query has its identifier as the asker's port, and its type
/// and code as the other's.
#[derive(Clone, Copy)]
pub struct Flow {
    source: End,
    destination: End,
    pub protocol: u8,
    is_ipv6: bool,
}

/// The part that a packet can play.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Part {
    /// It goes either way, and may begin a connection.
    Any,
    Query,
    Answer,
    /// It is an ICMP error, and the flow is the reverse of the one that it quotes.
    Error,
}

/// Why a packet has no flow.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum NoFlow {
    Invalid,
    /// Neighbour discovery and multicast management are never tracked.
    Untracked,
}

fn is_icmp(protocol: u8, is_ipv6: bool) -> bool {
    protocol == if is_ipv6 { protocol::ICMPV6 } else { protocol::ICMP }
}

impl Flow {
    /// The flow of a packet that is TCP or UDP.
    #[inline(always)]
    pub fn by_ports(packet: &Packet<'_>) -> Flow {
        Flow {
            source: (
                packet[Slot::SourceHigh],
                packet[Slot::SourceLow],
                packet[Slot::SourcePort] as u16,
            ),
            destination: (
                packet[Slot::DestinationHigh],
                packet[Slot::DestinationLow],
                packet[Slot::DestinationPort] as u16,
            ),
            protocol: packet.protocol(),
            is_ipv6: packet.is_ipv6,
        }
    }

    #[inline(always)]
    pub fn of(packet: &Packet<'_>) -> Result<(Flow, Part), NoFlow> {
        let flow = Self::by_ports(packet);
        match flow.protocol {
            protocol::TCP | protocol::UDP => Ok((flow, Part::Any)),
            _ => flow.of_other_protocol(packet.transport),
        }
    }

    #[inline(never)]
    fn of_other_protocol(self, transport: &[u8]) -> Result<(Flow, Part), NoFlow> {
        let is_error = match (is_icmp(self.protocol, self.is_ipv6), self.is_ipv6, transport.first())
        {
            (true, true, Some(130..=136 | 143 | 151..=153)) => return Err(NoFlow::Untracked),
            (true, true, Some(..128)) | (true, false, Some(3..=5 | 11 | 12)) => true,
            _ => false,
        };
        let found =
            if is_error { self.quoted_in(transport) } else { self.with_ports_of(transport) };
        found.ok_or(NoFlow::Invalid)
    }

    fn with_ports_of(mut self, transport: &[u8]) -> Option<(Flow, Part)> {
        let word = |at: usize| Some(u16::from_be_bytes(*transport.get(at..)?.first_chunk()?));
        let (ports, part) = if has_ports(self.protocol) {
            ((word(0)?, word(2)?), Part::Any)
        } else if is_icmp(self.protocol, self.is_ipv6) {
            let &[kind, code, ..] = transport.first_chunk::<ICMP_HEADER>()?;
            let answer_to =
                |query| Some(((u16::from_be_bytes([query, code]), word(4)?), Part::Answer));
            match (self.is_ipv6, kind) {
                (false, 8 | 13 | 15 | 17) | (true, 128 | 139) => {
                    ((word(4)?, word(0)?), Part::Query)
                }
                (false, 0) => answer_to(8)?,
                (false, 14 | 16 | 18) | (true, 129 | 140) => answer_to(kind - 1)?,
                _ => return None,
            }
        } else if self.is_ipv6 && self.protocol == NO_NEXT_HEADER {
            return None;
        } else {
            ((0, 0), Part::Any)
        };
        (self.source.2, self.destination.2) = ports;
        Some((self, part))
    }

    /// The reverse of the flow that an ICMP error is about, if the error goes to that flow's source.
    fn quoted_in(self, error: &[u8]) -> Option<(Flow, Part)> {
        let Network { addresses, protocol, transport, is_later_fragment, .. } =
            Network::read(error.get(ICMP_HEADER..)?, self.is_ipv6)?;
        let [from_high, from_low, to_high, to_low] = addresses;
        if is_later_fragment || (from_high, from_low) != (self.destination.0, self.destination.1) {
            return None;
        }
        let quoted = Flow {
            source: (from_high, from_low, 0),
            destination: (to_high, to_low, 0),
            protocol,
            ..self
        };
        let (Flow { source, destination, .. }, _) = quoted.with_ports_of(transport)?;
        Some((Flow { source: destination, destination: source, ..quoted }, Part::Error))
    }

    #[inline(always)]
    pub fn translate_destination(&mut self, inside: SocketAddrV4) {
        self.destination = (0, inside.ip().to_bits().into(), inside.port());
    }

    /// The key of both directions, and whether this direction is from the higher end.
    #[inline(always)]
    pub fn key(&self) -> (Key, bool) {
        let is_from_higher = self.source > self.destination;
        let (low, high) = if is_from_higher {
            (self.destination, self.source)
        } else {
            (self.source, self.destination)
        };
        let version = if self.is_ipv6 { IPV6 } else { IPV4 };
        let rest =
            version | u64::from(self.protocol) << 32 | u64::from(low.2) << 16 | u64::from(high.2);
        (Key([low.0, low.1, high.0, high.1, rest]), is_from_higher)
    }

    /// The inverse of [`key`](Self::key).
    pub fn of_key(
        Key([low_high, low_low, high_high, high_low, rest]): Key,
        is_from_higher: bool,
    ) -> FlowKey {
        let end = |high: u64, low: u64, port: u64| match rest & IPV6 {
            0 => SocketAddr::from((Ipv4Addr::from_bits(low as u32), port as u16)),
            _ => {
                (Ipv6Addr::from_bits(u128::from(high) << 64 | u128::from(low)), port as u16).into()
            }
        };
        let flow = FlowKey::new(
            (rest >> 32) as u8,
            end(low_high, low_low, rest >> 16),
            end(high_high, high_low, rest),
        );
        if is_from_higher { flow.reversed() } else { flow }
    }
}

impl From<&FlowKey> for Flow {
    fn from(flow: &FlowKey) -> Self {
        let end = |end: SocketAddr| match end.ip() {
            IpAddr::V4(address) => (0, address.to_bits().into(), end.port()),
            IpAddr::V6(address) => {
                ((address.to_bits() >> 64) as u64, address.to_bits() as u64, end.port())
            }
        };
        Flow {
            source: end(flow.source()),
            destination: end(flow.destination()),
            protocol: flow.protocol(),
            is_ipv6: flow.source().is_ipv6(),
        }
    }
}

/// Whether a datagram has the length that its UDP header says, or more.
#[inline(always)]
pub fn has_valid_udp_length(datagram: &[u8]) -> bool {
    Udp::view(datagram)
        .is_some_and(|udp| (Udp::LEN..=datagram.len()).contains(&udp.total_len().into()))
}

/// Whether the checksum of TCP, UDP or ICMP is right. UDP may have none, and other protocols pass.
#[inline(always)]
pub fn has_valid_checksum(packet: &Packet<'_>) -> bool {
    let protocol = packet.protocol();
    match protocol {
        protocol::UDP if Udp::view(packet.transport).is_some_and(|udp| udp.checksum() == 0) => {
            return true;
        }
        protocol::TCP | protocol::UDP => {}
        protocol::ICMPV6 if packet.is_ipv6 => {}
        protocol::ICMP if !packet.is_ipv6 => return checksum::sum(packet.transport) == 0xffff,
        _ => return true,
    }
    let addresses = match packet.is_ipv6 {
        true => checksum::sum(&packet.network()[8..Ipv6::LEN]),
        false => checksum::sum(&packet.network()[12..Ipv4::LEN]),
    };
    let rest = u64::from(protocol) + packet.transport.len() as u64;
    checksum::fold(u64::from(addresses) + rest + u64::from(checksum::sum(packet.transport)))
        == 0xffff
}
