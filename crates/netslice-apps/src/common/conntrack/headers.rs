//! What the tracker reads of a packet, and of the one that an ICMP error quotes.

use netslice::wire::header::{Ethernet, Ipv4, Ipv6, Tcp};
use netslice::wire::{FlowKey, ether_type, protocol};
use std::net::IpAddr;

const HOP_BY_HOP: u8 = 0;
const ROUTING: u8 = 43;
const DESTINATION_OPTIONS: u8 = 60;
/// These start with two ports, as TCP and UDP do: DCCP, SCTP and UDP-Lite.
const WITH_PORTS: [u8; 3] = [33, 132, 136];
const MAX_EXTENSIONS: usize = 8;
/// An ICMP error quotes at least this much of the transport header (RFC 792).
const QUOTED_LEN: usize = 8;

/// The part that a packet can play in a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Kind {
    /// TCP, with its flags.
    Tcp(u8),
    /// UDP, an ICMP query, or any other protocol.
    Datagram,
    /// The reply to an ICMP query, or another ICMP message that asks for none.
    Answer,
    /// An ICMP error.
    Error {
        /// The flow of the packet that the error is about.
        quoted: FlowKey,
    },
    /// A fragment without the transport header.
    LaterFragment,
}

impl Kind {
    pub(super) fn may_begin(self) -> bool {
        match self {
            Kind::Tcp(flags) => flags & Tcp::RST == 0,
            other => other == Kind::Datagram,
        }
    }
}

/// The fields of a packet that the tracker needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Headers {
    /// An ICMP query has its identifier as the asker's port. Where there are no ports, they are zero.
    pub flow: FlowKey,
    /// The packet's part in the connection.
    pub kind: Kind,
}

/// An IP header with its extensions.
pub(crate) struct Network<'a> {
    pub source: IpAddr,
    pub destination: IpAddr,
    pub protocol: u8,
    pub fragment: Option<Fragment>,
    pub transport: &'a [u8],
}

#[derive(Clone, Copy)]
pub(crate) struct Fragment {
    pub id: u32,
    pub offset: usize,
    /// How many bytes of the datagram this fragment carries.
    pub len: usize,
    pub is_last: bool,
}

impl<'a> Network<'a> {
    pub fn of_frame(frame: &'a [u8]) -> Option<Self> {
        match Ethernet::skip_tags(frame)? {
            (ether_type::IPV4, start) => Self::ipv4(frame.get(start..)?),
            (ether_type::IPV6, start) => Self::ipv6(frame.get(start..)?),
            _ => None,
        }
    }

    /// Reads a packet of either version, which may be cut short.
    pub fn of_packet(packet: &'a [u8]) -> Option<Self> {
        match packet.first()? >> 4 {
            4 => Self::ipv4(packet),
            6 => Self::ipv6(packet),
            _ => None,
        }
    }

    fn ipv4(packet: &'a [u8]) -> Option<Self> {
        let ip = Ipv4::view(packet).filter(|ip| ip.header_len() >= Ipv4::LEN)?;
        let is_last = ip.fragment() & Ipv4::MORE_FRAGMENTS == 0;
        let fragment = Fragment {
            id: ip.id().into(),
            offset: ip.fragment_offset(),
            len: usize::from(ip.total_len()).saturating_sub(ip.header_len()),
            is_last,
        };
        Some(Network {
            source: ip.source().into(),
            destination: ip.destination().into(),
            protocol: ip.protocol(),
            fragment: (fragment.offset > 0 || !is_last).then_some(fragment),
            transport: packet.get(ip.header_len()..)?,
        })
    }

    fn ipv6(packet: &'a [u8]) -> Option<Self> {
        let ip = Ipv6::view(packet)?;
        let mut network = Network {
            source: ip.source().into(),
            destination: ip.destination().into(),
            protocol: ip.next_header(),
            fragment: None,
            transport: &packet[Ipv6::LEN..],
        };
        for _ in 0..=MAX_EXTENSIONS {
            if network.is_later_fragment() {
                return Some(network);
            }
            let header = network.transport;
            let len = match network.protocol {
                HOP_BY_HOP | ROUTING | DESTINATION_OPTIONS => 8 + 8 * usize::from(*header.get(1)?),
                // A second fragment header could give the receiver other ports than we have seen.
                protocol::IPV6_FRAGMENT if network.fragment.is_some() => return None,
                protocol::IPV6_FRAGMENT => {
                    let &[_, _, high, low, id @ ..] = header.first_chunk::<8>()?;
                    let carried = packet.len() - header.len() + 8;
                    network.fragment = Some(Fragment {
                        id: u32::from_be_bytes(id),
                        offset: (u16::from_be_bytes([high, low]) & !7).into(),
                        len: (Ipv6::LEN + usize::from(ip.payload_len())).saturating_sub(carried),
                        is_last: low & 1 == 0,
                    });
                    8
                }
                _ => return Some(network),
            };
            network.protocol = header[0];
            network.transport = header.get(len..)?;
        }
        None
    }

    pub fn is_later_fragment(&self) -> bool {
        self.fragment.is_some_and(|fragment| fragment.offset > 0)
    }

    fn is_icmp(&self) -> bool {
        self.protocol == if self.source.is_ipv6() { protocol::ICMPV6 } else { protocol::ICMP }
    }

    fn flow(&self, [source_port, destination_port]: [u16; 2]) -> FlowKey {
        let source = (self.source, source_port).into();
        FlowKey::new(self.protocol, source, (self.destination, destination_port).into())
    }

    /// Reads the flow from the first 8 bytes of the transport header, and tells whether the packet
    /// is an ICMP reply.
    fn read_start(&self) -> Option<(FlowKey, bool)> {
        let has_ports = matches!(self.protocol, protocol::TCP | protocol::UDP)
            || WITH_PORTS.contains(&self.protocol);
        if !self.is_icmp() && !has_ports {
            return Some((self.flow([0, 0]), false));
        }
        let start = self.transport.first_chunk::<QUOTED_LEN>()?;
        let word = |at: usize| u16::from_be_bytes([start[at], start[at + 1]]);
        if !self.is_icmp() {
            return Some((self.flow([word(0), word(2)]), false));
        }
        Some(match (self.source.is_ipv6(), start[0]) {
            // Echo and timestamp requests, and then their replies.
            (false, 8 | 13) | (true, 128) => (self.flow([word(4), 0]), false),
            (false, 0 | 14) | (true, 129) => (self.flow([0, word(4)]), true),
            // No query has both ports, so any other message matches no connection.
            _ => (self.flow([u16::MAX; 2]), true),
        })
    }

    fn is_error(&self) -> bool {
        if !self.is_icmp() {
            return false;
        }
        let kind = self.transport.first();
        match self.source {
            // Destination unreachable, time exceeded and parameter problem.
            IpAddr::V4(_) => matches!(kind, Some(3 | 11 | 12)),
            IpAddr::V6(_) => matches!(kind, Some(..128)),
        }
    }

    fn quoted_flow(&self) -> Option<FlowKey> {
        let quote = self.transport.get(QUOTED_LEN..)?;
        let quoted = if self.source.is_ipv6() { Self::ipv6(quote)? } else { Self::ipv4(quote)? };
        if quoted.is_later_fragment() {
            return None;
        }
        quoted.read_start().map(|(flow, _)| flow)
    }
}

/// Whether a frame is ARP, neighbour discovery or MLD, which belong to no connection.
pub(super) fn is_link_control(frame: &[u8]) -> bool {
    const NEVER_FORWARDED: u8 = 255;
    let hop_limit = match Ethernet::skip_tags(frame) {
        Some((ether_type::ARP, _)) => return true,
        Some((ether_type::IPV6, network)) => Ipv6::view(&frame[network..]).map(Ipv6::hop_limit),
        _ => return false,
    };
    let Some(network) = Network::of_frame(frame).filter(|it| it.is_icmp() && it.fragment.is_none())
    else {
        return false;
    };
    let is_link_local = matches!(network.source, IpAddr::V6(it) if it.is_unicast_link_local() || it.is_unspecified());
    // No other can have come from this link (RFC 4861 §6.1, RFC 3810 §5).
    match network.transport.first() {
        Some(133..=137) => hop_limit == Some(NEVER_FORWARDED),
        Some(130..=132 | 143) => hop_limit == Some(1) && is_link_local,
        _ => false,
    }
}

impl Headers {
    /// Reads an Ethernet frame. Returns `None` unless that is IP with the headers that identify its
    /// connection, which a first fragment must have too (RFC 1858, RFC 7112).
    pub fn read(frame: &[u8]) -> Option<Self> {
        let network = Network::of_frame(frame)?;
        if network.is_later_fragment() {
            return Some(Headers { flow: network.flow([0, 0]), kind: Kind::LaterFragment });
        }
        if network.is_error() {
            let kind = Kind::Error { quoted: network.quoted_flow()? };
            return Some(Headers { flow: network.flow([0, 0]), kind });
        }
        let (flow, is_answer) = network.read_start()?;
        let kind = match network.protocol {
            protocol::TCP => Kind::Tcp(network.transport.first_chunk::<{ Tcp::LEN }>()?[13]),
            _ if is_answer => Kind::Answer,
            _ => Kind::Datagram,
        };
        Some(Headers { flow, kind })
    }
}
