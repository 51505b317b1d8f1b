//! Locates the headers of an IP packet in a frame. Every bound is checked here, once.

use crate::header::{Ethernet, Icmp, Ipv4, Ipv6, Tcp, Udp};
use crate::{checksum, ether_type, protocol};
use std::{fmt, ops::Range};

pub(crate) const HOP_BY_HOP: u8 = 0;
pub(crate) const ROUTING: u8 = 43;
pub(crate) const DESTINATION_OPTIONS: u8 = 60;
const SEGMENT_ROUTING: u8 = 4;

/// Why a frame could not be read as asked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Malformed {
    /// The frame carries neither IPv4 nor IPv6.
    NotIp,
    /// The frame ends before its headers say that it does.
    Truncated,
    /// A version or length field is impossible.
    BadHeader,
    /// The offload state does not fit the packet.
    BadOffload,
}

impl Malformed {
    /// A name to count drops under.
    pub fn reason(self) -> &'static str {
        match self {
            Malformed::NotIp => "not_ip",
            Malformed::Truncated => "truncated",
            Malformed::BadHeader => "bad_header",
            Malformed::BadOffload => "bad_offload",
        }
    }
}

impl fmt::Display for Malformed {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(match self {
            Malformed::NotIp => "the frame carries neither IPv4 nor IPv6",
            Malformed::Truncated => "the frame is shorter than its headers say",
            Malformed::BadHeader => "a version or length field is impossible",
            Malformed::BadOffload => "the offload state does not fit the packet",
        })
    }
}

impl std::error::Error for Malformed {}

/// Whether a packet is a fragment. Only a first fragment has a transport header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fragmentation {
    Whole,
    FirstFragment,
    LaterFragment,
}

impl Fragmentation {
    #[inline]
    fn of(offset: usize, more: bool) -> Self {
        match (offset, more) {
            (0, false) => Fragmentation::Whole,
            (0, true) => Fragmentation::FirstFragment,
            _ => Fragmentation::LaterFragment,
        }
    }
}

/// Offsets into the frame: `network < transport <= payload <= end <= frame.len()`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Layout {
    pub network: usize,
    pub transport: usize,
    pub payload: usize,
    pub end: usize,
    /// The destination in the pseudo-header, which a routing header overrides (RFC 8200 §8.1).
    pub final_destination: usize,
    pub protocol: u8,
    pub ipv6: bool,
    pub fragmentation: Fragmentation,
}

impl Layout {
    #[inline(always)]
    pub fn parse(frame: &[u8]) -> Result<Self, Malformed> {
        Self::parse_from(frame, 0)
    }

    /// Parses the Ethernet frame that starts at `link`, such as the one inside a tunnel.
    #[inline(always)]
    pub fn parse_from(frame: &[u8], link: usize) -> Result<Self, Malformed> {
        match frame.get(link..).and_then(Ethernet::skip_tags).ok_or(Malformed::Truncated)? {
            (ether_type::IPV4, offset) => Self::ipv4(frame, link + offset),
            (ether_type::IPV6, offset) => Self::ipv6(frame, link + offset),
            _ => Err(Malformed::NotIp),
        }
    }

    #[inline(always)]
    pub fn ipv4(frame: &[u8], network: usize) -> Result<Self, Malformed> {
        let ip = frame.get(network..).and_then(Ipv4::view).ok_or(Malformed::Truncated)?;
        let transport = network + ip.header_len();
        let end = match ip.total_len() {
            // Segmentation offload may leave the length for the NIC to fill in.
            0 if matches!(ip.protocol(), protocol::TCP | protocol::UDP) => frame.len(),
            len => network + usize::from(len),
        };
        if ip.version_and_len() >> 4 != 4 || ip.header_len() < Ipv4::LEN || end < transport {
            return Err(Malformed::BadHeader);
        }
        Layout {
            network,
            transport,
            payload: transport,
            end,
            final_destination: network + 16,
            protocol: ip.protocol(),
            ipv6: false,
            fragmentation: Fragmentation::of(
                ip.fragment_offset(),
                ip.fragment() & Ipv4::MORE_FRAGMENTS != 0,
            ),
        }
        .with_transport(frame)
    }

    #[inline(always)]
    pub fn ipv6(frame: &[u8], network: usize) -> Result<Self, Malformed> {
        let ip = frame.get(network..).and_then(Ipv6::view).ok_or(Malformed::Truncated)?;
        if ip.version_class_label() >> 28 != 6 {
            return Err(Malformed::BadHeader);
        }
        let mut at = network + Ipv6::LEN;
        let end = match ip.payload_len() {
            // For BIG TCP, which exceeds 64 KiB, Linux puts a jumbo option before the TCP header.
            0 if matches!(ip.next_header(), protocol::TCP | protocol::UDP | HOP_BY_HOP) => {
                frame.len()
            }
            len => at + usize::from(len),
        };
        let packet = frame.get(..end).ok_or(Malformed::Truncated)?;
        let mut next = ip.next_header();
        let mut fragmentation = Fragmentation::Whole;
        let mut final_destination = network + 24;
        while fragmentation != Fragmentation::LaterFragment
            && matches!(next, HOP_BY_HOP | ROUTING | protocol::IPV6_FRAGMENT | DESTINATION_OPTIONS)
        {
            let Some(&[after, words, third, fourth, ..]) = packet.get(at..at + 8) else {
                return Err(Malformed::Truncated);
            };
            let mut len = (usize::from(words) + 1) * 8;
            if next == protocol::IPV6_FRAGMENT {
                let field = u16::from_be_bytes([third, fourth]);
                fragmentation = Fragmentation::of(usize::from(field & !7), field & 1 != 0);
                len = 8;
            } else if next == ROUTING && fourth != 0 && len >= 24 {
                // Segment routing lists its hops backwards (RFC 8754 §2).
                final_destination = if third == SEGMENT_ROUTING { at + 8 } else { at + len - 16 };
            }
            next = after;
            at += len;
        }
        let transport = at;
        let payload = at;
        let protocol = next;
        Layout {
            network,
            transport,
            payload,
            end,
            final_destination,
            protocol,
            ipv6: true,
            fragmentation,
        }
        .with_transport(frame)
    }

    #[inline(always)]
    fn with_transport(mut self, frame: &[u8]) -> Result<Self, Malformed> {
        let body = frame.get(self.transport..self.end).ok_or(Malformed::Truncated)?;
        if self.fragmentation == Fragmentation::LaterFragment {
            return Ok(self);
        }
        let header_len = match self.protocol {
            protocol::TCP => match Tcp::view(body).ok_or(Malformed::Truncated)?.header_len() {
                len if len < Tcp::LEN => return Err(Malformed::BadHeader),
                len => len,
            },
            protocol::UDP => Udp::LEN,
            protocol::ICMP | protocol::ICMPV6 => Icmp::LEN,
            _ => 0,
        };
        if header_len > body.len() {
            return Err(Malformed::Truncated);
        }
        self.payload += header_len;
        Ok(self)
    }

    #[inline]
    fn address_len(&self) -> usize {
        if self.ipv6 { 16 } else { 4 }
    }

    #[inline]
    pub fn source(&self) -> Range<usize> {
        let start = self.network + if self.ipv6 { 8 } else { 12 };
        start..start + self.address_len()
    }

    #[inline]
    pub fn destination(&self) -> Range<usize> {
        let start = self.source().end;
        start..start + self.address_len()
    }

    #[inline]
    pub fn has_ports(&self) -> bool {
        self.fragmentation != Fragmentation::LaterFragment
            && matches!(self.protocol, protocol::TCP | protocol::UDP)
    }

    /// The offset of the transport checksum, if this packet has one that we know.
    #[inline]
    pub fn checksum_at(&self) -> Option<usize> {
        if self.fragmentation == Fragmentation::LaterFragment {
            return None;
        }
        match self.protocol {
            protocol::TCP => Some(self.transport + Tcp::CHECKSUM_AT),
            protocol::UDP => Some(self.transport + Udp::CHECKSUM_AT),
            protocol::ICMP | protocol::ICMPV6 => Some(self.transport + Icmp::CHECKSUM_AT),
            _ => None,
        }
    }

    /// The sum of the pseudo-header; ICMP for IPv4 has none.
    #[inline]
    pub fn pseudo_header(&self, frame: &[u8]) -> u16 {
        if self.protocol == protocol::ICMP {
            return 0;
        }
        let destination = &frame[self.final_destination..][..self.address_len()];
        let len = self.end - self.transport;
        checksum::pseudo_header(&frame[self.source()], destination, self.protocol, len)
    }

    /// Computes the IPv4 header checksum afresh.
    pub fn write_ip_checksum(&self, frame: &mut [u8]) {
        if !self.ipv6 {
            put(frame, self.network + 10, 0);
            put(frame, self.network + 10, !checksum::sum(&frame[self.network..self.transport]));
        }
    }

    /// Computes the transport checksum afresh.
    pub fn write_transport_checksum(&self, frame: &mut [u8]) {
        if let (Some(at), Fragmentation::Whole) = (self.checksum_at(), self.fragmentation) {
            put(frame, at, self.pseudo_header(frame));
            let checksum = !checksum::sum(&frame[self.transport..self.end]);
            let udp = self.protocol == protocol::UDP;
            put(frame, at, if udp { checksum::nonzero(checksum) } else { checksum });
        }
    }
}

/// Reads the big-endian word at `at`. A [`Layout`] must have shown that it lies within the frame.
#[inline]
pub(crate) fn word(frame: &[u8], at: usize) -> u16 {
    u16::from_be_bytes([frame[at], frame[at + 1]])
}

#[inline]
pub(crate) fn put(frame: &mut [u8], at: usize, word: u16) {
    frame[at..at + 2].copy_from_slice(&word.to_be_bytes());
}
