//! Parses IP fragments, and joins them into a datagram.

use netslice::wire::header::{Ethernet, Ipv4, Ipv6};
use netslice::wire::{checksum, ether_type, protocol};
use netslice::{Context, Frame};
use std::net::IpAddr;
use std::ops::Range;

/// The length of IPv6's Fragment header.
pub const FRAGMENT_HEADER: usize = 8;

/// The fields of one fragment's IP headers.
#[derive(Clone)]
pub struct Fragment {
    pub source: IpAddr,
    pub destination: IpAddr,
    pub id: u32,
    /// The protocol of the datagram's payload.
    pub protocol: u8,
    /// The position of this fragment's data in the datagram's payload, in bytes.
    pub offset: usize,
    pub is_last: bool,
    /// Where the IP header starts in the frame.
    network: usize,
    /// Where the headers say that the data lies in the frame. The range is not yet validated.
    pub data: Range<usize>,
}

impl Fragment {
    /// Parses an Ethernet frame with any VLAN tags. Returns `None` if it is no fragment.
    #[inline]
    pub fn of_frame(frame: &[u8]) -> Option<Self> {
        const HOP_BY_HOP: u8 = 0;
        const ROUTING: u8 = 43;
        const DESTINATION_OPTIONS: u8 = 60;
        let network = match Ethernet::skip_tags(frame)? {
            (ether_type::IPV4, network) => return Self::of_ipv4(frame, network),
            (ether_type::IPV6, network) => network,
            _ => return None,
        };
        let mut kind = Ipv6::view(&frame[network..])?.next_header();
        let mut at = network + Ipv6::LEN;
        while matches!(kind, HOP_BY_HOP | ROUTING | DESTINATION_OPTIONS) {
            let &[next, words] = frame.get(at..)?.first_chunk()?;
            kind = next;
            at += 8 + 8 * usize::from(words);
        }
        if kind == protocol::IPV6_FRAGMENT { Self::of_ipv6(frame, network, at) } else { None }
    }

    /// Whether the headers' lengths are possible, and agree with a frame of `len` bytes.
    pub fn fits(&self, len: usize) -> bool {
        self.network + Ipv4::LEN <= self.data.start && self.data.end <= len
    }

    /// Parses the IPv4 header at `network`. Returns `None` if the packet is not fragmented.
    #[inline]
    pub fn of_ipv4(frame: &[u8], network: usize) -> Option<Self> {
        let ip = Ipv4::view(frame.get(network..)?)?;
        let offset = ip.fragment_offset();
        let is_last = ip.fragment() & Ipv4::MORE_FRAGMENTS == 0;
        if offset == 0 && is_last {
            return None;
        }
        Some(Fragment {
            source: ip.source().into(),
            destination: ip.destination().into(),
            id: ip.id().into(),
            protocol: ip.protocol(),
            offset,
            is_last,
            network,
            data: network + ip.header_len()..network + usize::from(ip.total_len()),
        })
    }

    /// Parses the IPv6 header at `network` and its Fragment header at `extension`.
    #[inline]
    pub fn of_ipv6(frame: &[u8], network: usize, extension: usize) -> Option<Self> {
        let ip = Ipv6::view(frame.get(network..)?)?;
        let &[protocol, _, high, low, id @ ..] =
            frame.get(extension..)?.first_chunk::<FRAGMENT_HEADER>()?;
        Some(Fragment {
            source: ip.source().into(),
            destination: ip.destination().into(),
            id: u32::from_be_bytes(id),
            protocol,
            offset: u16::from_be_bytes([high, low & !7]).into(),
            is_last: low & 1 == 0,
            network,
            data: extension + FRAGMENT_HEADER..network + Ipv6::LEN + usize::from(ip.payload_len()),
        })
    }

    /// Whether this is a whole IPv6 packet that has a Fragment header anyway (RFC 6946).
    pub fn is_atomic(&self) -> bool {
        self.offset == 0 && self.is_last
    }

    /// The bytes of the datagram's payload that this fragment covers.
    pub fn span(&self) -> Range<usize> {
        self.offset..self.offset + self.data.len()
    }
}

/// A fragment that waits for reassembly. Its `data` range must lie within its frame.
pub struct HeldFragment {
    pub header: Fragment,
    pub frame: Frame,
}

impl HeldFragment {
    pub fn data(&self) -> &[u8] {
        &self.frame[self.header.data.clone()]
    }
}

/// Builds the datagram whose payload has `len` bytes, in a new frame with the metadata of `like`.
///
/// The headers come from `first`, the fragment at offset 0, less its IPv4 options or IPv6 extension
/// headers. Where `fragments` overlap, the later one in the iterator wins. Data beyond `len` is cut
/// off.
///
/// Returns `None` if the datagram is too long for IP, or if the pool is empty.
pub fn join<'held>(
    first: &HeldFragment,
    fragments: impl Iterator<Item = &'held HeldFragment>,
    len: usize,
    like: &Frame,
    cx: &mut Context,
) -> Option<Frame> {
    let fixed_len = if first.header.source.is_ipv6() { Ipv6::LEN } else { Ipv4::LEN };
    join_behind(first, fixed_len, fragments, len, like, cx)
}

/// Like [`join`], but the IPv4 options and the extension headers before the Fragment header stay.
pub fn join_with_options<'held>(
    first: &HeldFragment,
    fragments: impl Iterator<Item = &'held HeldFragment>,
    len: usize,
    cx: &mut Context,
) -> Option<Frame> {
    let removed = if first.header.source.is_ipv6() { FRAGMENT_HEADER } else { 0 };
    let ip_len = first.header.data.start - removed - first.header.network;
    join_behind(first, ip_len, fragments, len, &first.frame, cx)
}

/// The offset of the Next Header field of the last one of these IPv6 headers.
fn last_next_header(headers: &[u8]) -> usize {
    let mut field = 6;
    let mut next = Ipv6::LEN;
    while let Some(&len) = headers.get(next + 1) {
        field = next;
        next += 8 + 8 * usize::from(len);
    }
    field
}

/// Joins the fragments behind `ip_len` bytes of the first one's IP headers.
fn join_behind<'held>(
    first: &HeldFragment,
    ip_len: usize,
    fragments: impl Iterator<Item = &'held HeldFragment>,
    len: usize,
    like: &Frame,
    cx: &mut Context,
) -> Option<Frame> {
    let HeldFragment { header: first, frame: first_frame } = first;
    let uncounted = if first.source.is_ipv6() { Ipv6::LEN } else { 0 };
    let headers_len = first.network + ip_len;
    let length_field = u16::try_from(ip_len - uncounted + len).ok()?;
    let mut whole = cx.alloc_like(like, headers_len + len)?;
    let (headers, payload) = whole.split_at_mut(headers_len);

    // A hole must not show what the buffer held before.
    payload.fill(0);
    for fragment in fragments {
        let room = payload.get_mut(fragment.header.offset..).unwrap_or_default();
        let data = fragment.data();
        let copied = data.len().min(room.len());
        room[..copied].copy_from_slice(&data[..copied]);
    }

    headers.copy_from_slice(&first_frame[..headers_len]);
    let ip_header = &mut headers[first.network..];
    if first.source.is_ipv6() {
        ip_header[last_next_header(ip_header)] = first.protocol;
        Ipv6::view_mut(ip_header)?.set_payload_len(length_field);
    } else {
        let ip = Ipv4::view_mut(ip_header)?;
        ip.set_version_and_len(0x40 | (ip_len / 4) as u8);
        ip.set_total_len(length_field).set_fragment(0).set_checksum(0);
        let sum = checksum::sum(ip_header);
        Ipv4::view_mut(ip_header)?.set_checksum(!sum);
    }
    Some(whole)
}
