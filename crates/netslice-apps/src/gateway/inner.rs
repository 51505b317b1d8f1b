//! Looking into the inner packets: ICMP quotes and TCP MSS clamping.

use netslice::Frame;
use netslice::wire::header::{Ipv4, Ipv6, Tcp};
use netslice::wire::{Packet, checksum, protocol};
use std::net::IpAddr;

/// RFC 8200 §5. If a tunnel's MTU is lower than this, the outer packet is fragmented.
pub const LEAST_IPV6_MTU: usize = 1280;

/// The packet that an ICMP error is about.
pub struct Quote {
    pub destination: IpAddr,
    pub protocol: u8,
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
            Quote { destination: ip.destination().into(), protocol: ip.protocol() }
        }
        (protocol::ICMPV6, 1..=4) => {
            let ip = Ipv6::view(packet.payload())?;
            source = ip.source().into();
            Quote { destination: ip.destination().into(), protocol: ip.next_header() }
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

/// Lowers the MSS option of a SYN to fit `mtu`, so that TCP does not depend on ICMP for PMTUD.
/// Returns `None` if nothing was changed.
#[cold]
pub fn clamp_mss(frame: &mut Frame, mtu: usize) -> Option<()> {
    let packet = frame.packet().ok()?;
    let transport = packet.transport_offset();
    let end = packet.payload_offset();
    let max_mss =
        mtu.checked_sub(Tcp::LEN + if packet.ipv6().is_some() { Ipv6::LEN } else { Ipv4::LEN })?;
    let mut at = transport + Tcp::LEN;
    // Option 1 is a NOP, and option 2 is the MSS.
    let old = loop {
        at += match *frame.get(at..end)? {
            [1, ..] => 1,
            [2, 4, high, low, ..] => break u16::from_be_bytes([high, low]),
            [1..=255, len @ 2..=255, ..] => len.into(),
            _ => return None,
        };
    };
    let new = u16::try_from(max_mss).ok().filter(|&max_mss| max_mss < old)?;
    frame[at + 2..at + 4].copy_from_slice(&new.to_be_bytes());
    if frame.offload().checksum().is_none() {
        // A word at an odd offset enters the checksum with its bytes swapped.
        let swapped =
            |word: u16| if (at - transport).is_multiple_of(2) { word } else { word.swap_bytes() };
        let tcp = Tcp::view_mut(&mut frame[transport..])?;
        tcp.set_checksum(checksum::update(tcp.checksum(), swapped(old), swapped(new)));
    }
    Some(())
}

#[inline]
pub fn is_syn(packet: &Packet<&[u8]>) -> bool {
    packet.protocol() == protocol::TCP
        && packet.tcp().is_some_and(|tcp| tcp.flags() & Tcp::SYN != 0)
}
