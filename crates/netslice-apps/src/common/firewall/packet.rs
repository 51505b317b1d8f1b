//! A packet as the rules see it.

use crate::common::reassembly::Fragment;
use netslice::kernel::nftables::ct_state;
use netslice::wire::header::{Ethernet, Ipv4, Ipv6, Tcp, Udp};
use netslice::wire::protocol;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddrV4};
use std::ops::{Index, IndexMut};

/// The value of a field that the packet lacks. It is above every range that a rule can name.
pub const ABSENT: u64 = 1 << 63;
/// The number of the device that a packet has no more, or not yet.
pub const NO_DEVICE: u64 = 0;

const HOP_BY_HOP: u8 = 0;
const ROUTING: u8 = 43;
const DESTINATION_OPTIONS: u8 = 60;
const MAX_EXTENSIONS: usize = 16;

/// The fields that are read in advance.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Slot {
    /// An IPv4 address has only the low half.
    SourceHigh,
    SourceLow,
    DestinationHigh,
    DestinationLow,
    Protocol,
    /// The first two bytes of any transport header, which in ICMP are the type and the code.
    SourcePort,
    DestinationPort,
    /// A number in the list of devices that the rules were compiled for.
    Input,
    Output,
    TcpFlags,
    Length,
    State,
    Status,
    Direction,
    ConnectionMark,
    Mark,
}

/// An IP packet in an Ethernet frame, with what the rules have found out about it so far.
#[derive(Clone)]
pub struct Packet<'frame> {
    pub frame: &'frame [u8],
    /// Indexed by [`Slot`].
    pub fields: [u64; 16],
    pub is_ipv6: bool,
    /// The transport header with all that follows it. Empty in a fragment other than the first.
    pub transport: &'frame [u8],
    /// For a fragment, where the header starts that says so.
    pub fragment_header: Option<usize>,
    /// Whether the packet begins a connection, so that the chains of the type `nat` see it.
    pub is_first: bool,
    /// The lowest MSS that a rule has asked for.
    pub mss: Option<u16>,
}

impl Index<Slot> for Packet<'_> {
    type Output = u64;

    #[inline(always)]
    fn index(&self, slot: Slot) -> &u64 {
        &self.fields[slot as usize]
    }
}

impl IndexMut<Slot> for Packet<'_> {
    #[inline(always)]
    fn index_mut(&mut self, slot: Slot) -> &mut u64 {
        &mut self.fields[slot as usize]
    }
}

/// What the IP headers say.
pub struct Network<'packet> {
    /// The halves of the source, and then those of the destination.
    pub addresses: [u64; 4],
    pub protocol: u8,
    pub transport: &'packet [u8],
    /// Where the header starts that makes this a fragment, from the start of the IP header.
    fragment_header: Option<usize>,
    pub is_later_fragment: bool,
}

/// The type and the bytes of each IPv6 extension header, and last those of what follows them.
/// It ends early at a header that is cut off.
fn ipv6_headers(packet: &[u8]) -> impl Iterator<Item = (u8, &[u8])> {
    let first = packet.get(6).copied().zip(packet.get(Ipv6::LEN..));
    std::iter::successors(first, |&(kind, header): &(u8, &[u8])| {
        let len = match kind {
            protocol::IPV6_FRAGMENT => 8,
            _ if is_extension(kind) => 8 + 8 * usize::from(*header.get(1)?),
            _ => return None,
        };
        Some((*header.first()?, header.get(len..)?))
    })
}

fn is_extension(kind: u8) -> bool {
    matches!(kind, HOP_BY_HOP | ROUTING | DESTINATION_OPTIONS | protocol::IPV6_FRAGMENT)
}

impl<'packet> Network<'packet> {
    /// Reads a packet, or the start of one that an ICMP error quotes.
    #[inline(always)]
    pub fn read(packet: &'packet [u8], is_ipv6: bool) -> Option<Self> {
        if is_ipv6 {
            return Self::read_ipv6(packet);
        }
        let ip = Ipv4::view(packet).filter(|ip| ip.header_len() >= Ipv4::LEN)?;
        let is_later_fragment = ip.fragment_offset() > 0;
        let is_fragment = is_later_fragment || ip.fragment() & Ipv4::MORE_FRAGMENTS != 0;
        Some(Network {
            addresses: [0, ip.source().to_bits().into(), 0, ip.destination().to_bits().into()],
            protocol: ip.protocol(),
            transport: if is_later_fragment { &[] } else { packet.get(ip.header_len()..)? },
            fragment_header: is_fragment.then_some(0),
            is_later_fragment,
        })
    }

    fn read_ipv6(packet: &'packet [u8]) -> Option<Self> {
        let ip = Ipv6::view(packet)?;
        let [from, to] = [ip.source().to_bits(), ip.destination().to_bits()];
        let mut network = Network {
            addresses: [(from >> 64) as u64, from as u64, (to >> 64) as u64, to as u64],
            protocol: 0,
            transport: &[],
            fragment_header: None,
            is_later_fragment: false,
        };
        for (kind, header) in ipv6_headers(packet).take(MAX_EXTENSIONS) {
            network.protocol = kind;
            if network.is_later_fragment {
                return Some(network);
            }
            if !is_extension(kind) {
                network.transport = header;
                return Some(network);
            }
            if kind == protocol::IPV6_FRAGMENT {
                // A second such header could give the receiver other ports than the rules have seen.
                if network.fragment_header.replace(packet.len() - header.len()).is_some() {
                    return None;
                }
                let &[_, _, high, low] = header.first_chunk()?;
                network.is_later_fragment = u16::from_be_bytes([high, low]) & !7 != 0;
            }
        }
        None
    }
}

impl<'frame> Packet<'frame> {
    /// Reads a frame that a router has admitted, and that came by the device with the number `input`.
    /// Returns `None` if its headers are cut off or too many.
    #[inline(always)]
    pub fn read(frame: &'frame [u8], input: u64) -> Option<Self> {
        let (link, packet) = frame.split_first_chunk::<{ Ethernet::LEN }>()?;
        let is_ipv6 = link[12] != 0x08;
        Self::of_network(frame, Network::read(packet, is_ipv6)?, is_ipv6, input)
    }

    /// Like [`read`](Self::read), but only for whole TCP and UDP in IPv4 without options.
    #[inline(always)]
    pub fn read_plain(frame: &'frame [u8], input: u64) -> Option<Self> {
        let (link, packet) = frame.split_first_chunk::<{ Ethernet::LEN }>()?;
        let ip = Ipv4::view(packet)?;
        let transport = packet.get(Ipv4::LEN..)?;
        let is_plain = link[12] == 0x08
            && ip.header_len() == Ipv4::LEN
            && ip.fragment() & !Ipv4::DONT_FRAGMENT == 0
            && matches!(ip.protocol(), protocol::TCP | protocol::UDP)
            && transport.len() >= Udp::LEN;
        let network = is_plain.then_some(Network {
            addresses: [0, ip.source().to_bits().into(), 0, ip.destination().to_bits().into()],
            protocol: ip.protocol(),
            transport,
            fragment_header: None,
            is_later_fragment: false,
        });
        Self::of_network(frame, network?, false, input)
    }

    #[inline(always)]
    fn of_network(
        frame: &'frame [u8],
        network: Network<'frame>,
        is_ipv6: bool,
        input: u64,
    ) -> Option<Self> {
        let Network { addresses, protocol, transport, fragment_header, .. } = network;
        let least = match protocol {
            protocol::TCP => Tcp::LEN,
            protocol::UDP => Udp::LEN,
            _ => 0,
        };
        // Reassembly completes the header of a first fragment, and without it the rules cannot match.
        if transport.len() < least && fragment_header.is_none() {
            return None;
        }
        let word = |at: usize| match transport.get(at..at + 2) {
            Some(&[high, low]) => u16::from_be_bytes([high, low]).into(),
            _ => ABSENT,
        };
        let fields = [
            addresses[0],
            addresses[1],
            addresses[2],
            addresses[3],
            protocol.into(),
            word(0),
            word(2),
            input,
            NO_DEVICE,
            transport.get(13).map_or(ABSENT, |&flags| flags.into()),
            (frame.len() - Ethernet::LEN) as u64,
            ct_state::INVALID.into(),
            ABSENT,
            ABSENT,
            ABSENT,
            0,
        ];
        let fragment_header = fragment_header.map(|offset| Ethernet::LEN + offset);
        Some(Packet {
            frame,
            fields,
            is_ipv6,
            transport,
            fragment_header,
            is_first: false,
            mss: None,
        })
    }

    #[inline]
    pub fn protocol(&self) -> u8 {
        self[Slot::Protocol] as u8
    }

    #[inline]
    fn address(&self, high: Slot, low: Slot) -> IpAddr {
        if self.is_ipv6 {
            return Ipv6Addr::from_bits(u128::from(self[high]) << 64 | u128::from(self[low]))
                .into();
        }
        Ipv4Addr::from_bits(self[low] as u32).into()
    }

    #[inline]
    pub fn source(&self) -> IpAddr {
        self.address(Slot::SourceHigh, Slot::SourceLow)
    }

    #[inline]
    pub fn destination(&self) -> IpAddr {
        self.address(Slot::DestinationHigh, Slot::DestinationLow)
    }

    /// The source port and the destination port, for a protocol that has them.
    pub fn ports(&self) -> Option<[u16; 2]> {
        let ports = [Slot::SourcePort, Slot::DestinationPort].map(|slot| self[slot] as u16);
        (has_ports(self.protocol()) && self[Slot::DestinationPort] != ABSENT).then_some(ports)
    }

    /// The IP header with all that follows it.
    #[inline]
    pub fn network(&self) -> &'frame [u8] {
        &self.frame[Ethernet::LEN..]
    }

    /// A byte of [`network`](Self::network) as the rules see it. The kernel has counted the hop by the
    /// time that it runs the forward chains.
    pub fn network_byte(&self, offset: usize) -> Option<u8> {
        let has_hopped = offset == self.ttl_offset() && self[Slot::Output] != NO_DEVICE;
        Some(self.network().get(offset)?.saturating_sub(has_hopped.into()))
    }

    fn ttl_offset(&self) -> usize {
        if self.is_ipv6 { 7 } else { 8 }
    }

    pub fn ttl(&self) -> u8 {
        self.network_byte(self.ttl_offset()).unwrap_or(0)
    }

    pub fn traffic_class(&self) -> u8 {
        let first_word = u16::from_be_bytes([self.network()[0], self.network()[1]]);
        (first_word >> if self.is_ipv6 { 4 } else { 0 }) as u8
    }

    /// From now on the rules see the destination that a NAT will give the packet.
    pub fn translate_destination(&mut self, inside: SocketAddrV4) {
        self[Slot::DestinationLow] = inside.ip().to_bits().into();
        if self.ports().is_some() {
            self[Slot::DestinationPort] = inside.port().into();
        }
    }

    /// Whether this is a fragment that has only a part of its TCP, UDP or ICMP header.
    #[inline(always)]
    pub fn splits_transport_header(&self) -> bool {
        let Some(fragment) = self.fragment_header.and_then(|_| self.fragment()) else {
            return false;
        };
        let header_len = match self.protocol() {
            protocol::TCP => Tcp::view(self.transport).map_or(Tcp::LEN, Tcp::header_len),
            protocol::UDP | protocol::ICMP | protocol::ICMPV6 => Udp::LEN,
            _ => 0,
        };
        fragment.offset < header_len && self.transport.len() < header_len
    }

    pub fn fragment(&self) -> Option<Fragment> {
        match self.fragment_header? {
            header if self.is_ipv6 => Fragment::of_ipv6(self.frame, Ethernet::LEN, header),
            header => Fragment::of_ipv4(self.frame, header),
        }
    }

    /// The bytes from the start of the first IPv6 extension header of this type.
    pub fn extension_header(&self, wanted: u8) -> Option<&'frame [u8]> {
        if !self.is_ipv6 {
            return None;
        }
        let headers = ipv6_headers(self.network()).take(MAX_EXTENSIONS);
        // What follows the Fragment header of a later fragment is data.
        let is_later_fragment = self.fragment().is_some_and(|fragment| fragment.offset > 0);
        for (kind, header) in headers {
            if kind == wanted {
                return Some(header);
            }
            if kind == protocol::IPV6_FRAGMENT && is_later_fragment {
                break;
            }
        }
        None
    }

    /// The first TCP option of this kind, with its kind and its length.
    pub fn tcp_option(&self, wanted: u8) -> Option<&'frame [u8]> {
        let header = if self.protocol() == protocol::TCP { self.transport } else { &[] };
        tcp_options(header).find(|option| option[0] == wanted)
    }
}

/// Whether the header of a protocol starts with two ports: TCP, UDP, DCCP, SCTP and UDP-Lite.
#[inline]
pub fn has_ports(protocol: u8) -> bool {
    matches!(protocol, protocol::TCP | protocol::UDP | 33 | 132 | 136)
}

/// The options of a TCP header up to the first malformed one, each with its kind and its length.
pub fn tcp_options(segment: &[u8]) -> impl Iterator<Item = &[u8]> {
    const END_OF_LIST: u8 = 0;
    const NO_OPERATION: u8 = 1;
    let end = Tcp::view(segment).map_or(0, Tcp::header_len);
    let mut rest = segment.get(Tcp::LEN..end).unwrap_or_default();
    std::iter::from_fn(move || {
        let len = match *rest {
            [END_OF_LIST, ..] => return None,
            [NO_OPERATION, ..] => 1,
            [_, len @ 2..=255, ..] => len.into(),
            _ => return None,
        };
        rest.split_off(..len)
    })
}
