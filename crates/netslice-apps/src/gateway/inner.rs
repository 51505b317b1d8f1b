//! Looking into the inner packets, for the packet that an ICMP error quotes.

use netslice::wire::header::{Ipv4, Ipv6};
use netslice::wire::{Packet, protocol};
use std::net::IpAddr;

/// RFC 8200 §5. If a tunnel's MTU is lower than this, the outer packet is fragmented.
pub const LEAST_IPV6_MTU: usize = 1280;
const SCTP: u8 = 132;

/// The packet that an ICMP error is about.
pub struct Quote {
    pub destination: IpAddr,
    pub protocol: u8,
    /// As [`selector_ports`] gives them.
    pub ports: Option<[u16; 2]>,
}

/// The source port and the destination port in a transport header. The type and the code of ICMP stand in for both
/// (RFC 7296 §3.13.1).
pub fn selector_ports(protocol: u8, header: &[u8]) -> Option<[u16; 2]> {
    let field = |at: usize| Some(u16::from_be_bytes(*header.get(at..)?.first_chunk()?));
    match protocol {
        protocol::ICMP | protocol::ICMPV6 => Some([field(0)?; 2]),
        protocol::TCP | protocol::UDP | SCTP => Some([field(0)?, field(2)?]),
        _ => None,
    }
}

/// The packet that an ICMP error quotes, if the error is addressed to that packet's source.
pub fn quoted(packet: &Packet<&[u8]>, frame: &[u8]) -> Option<Quote> {
    if packet.is_fragment() {
        return None;
    }
    let icmp_type = frame.get(packet.transport_offset())?;
    let source: IpAddr;
    let quote = match (packet.protocol(), icmp_type) {
        // These are Destination Unreachable, Time Exceeded and Parameter Problem.
        (protocol::ICMP, 3 | 11 | 12) => {
            let ip = Ipv4::view(packet.payload())?;
            source = ip.source().into();
            let is_first = ip.fragment() & !(Ipv4::DONT_FRAGMENT | Ipv4::MORE_FRAGMENTS) == 0;
            let header = packet.payload().get(ip.header_len()..).filter(|_| is_first);
            let ports = header.and_then(|header| selector_ports(ip.protocol(), header));
            Quote { destination: ip.destination().into(), protocol: ip.protocol(), ports }
        }
        (protocol::ICMPV6, 1..=4) => {
            let ip = Ipv6::view(packet.payload())?;
            source = ip.source().into();
            let ports = selector_ports(ip.next_header(), packet.payload().get(Ipv6::LEN..)?);
            Quote { destination: ip.destination().into(), protocol: ip.next_header(), ports }
        }
        _ => return None,
    };
    (source == packet.destination()).then_some(quote)
}

/// An ICMP error is matched against the selectors by this address too, since the router that sent
/// it need not be in the tunnel's networks (RFC 4301 §6.2).
#[cold]
pub fn quoted_destination(packet: &Packet<&[u8]>, frame: &[u8]) -> Option<IpAddr> {
    quoted(packet, frame).map(|quote| quote.destination)
}
