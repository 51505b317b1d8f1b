//! What a router checks before it looks at the routes (RFC 1812 §5.2.2 and §5.3.7, RFC 4291 §2.5).

use netslice::Frame;
use netslice::wire::header::{Ethernet, Ipv4, Ipv6};
use netslice::wire::{Mac, checksum, ether_type};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

/// The IPv4 options for loose and strict source routing.
const SOURCE_ROUTES: [u8; 2] = [131, 137];

/// Matches the destination MAC, when that is read as the low bytes of a little-endian word.
#[derive(Clone, Copy)]
pub struct MacFilter {
    mask: u64,
    value: u64,
}

impl MacFilter {
    /// Without an address, the filter passes all unicast.
    pub fn new(mac: Option<Mac>) -> Self {
        const GROUP_BIT: u8 = 1;
        let Some(Mac([a, b, c, d, e, f])) = mac else {
            return MacFilter { mask: GROUP_BIT.into(), value: 0 };
        };
        let value = u64::from_le_bytes([a & !GROUP_BIT, b, c, d, e, f, 0, 0]);
        MacFilter { mask: u64::MAX >> 16, value }
    }
}

/// The fast check. Returns the destination of a faultless IPv4 frame without options or padding.
/// Any other frame needs [`admit`].
#[inline(always)]
pub fn plain_ipv4_destination(frame: &[u8], filter: MacFilter) -> Option<Ipv4Addr> {
    // The EtherType 0x0800 and the version and header length 0x45, read as little-endian.
    const IPV4_WITHOUT_OPTIONS: u64 = 0x45_0008;
    let head = frame.first_chunk::<{ Ethernet::LEN + Ipv4::LEN }>()?;
    let bytes = |at: usize| [head[at], head[at + 1], head[at + 2], head[at + 3]];
    let word = |at| u64::from(u32::from_le_bytes(bytes(at)));
    let is_unicast = |first_byte: u8| (1..224).contains(&first_byte) && first_byte != 127;
    let is_plain = u64::from_le_bytes(*head.first_chunk()?) & filter.mask == filter.value
        && word(12) & 0xff_ffff == IPV4_WITHOUT_OPTIONS
        // A header with a valid checksum sums to a multiple of 0xffff in either byte order (RFC 1071).
        && (word(14) + word(18) + word(22) + word(26) + word(30)).is_multiple_of(0xffff)
        && usize::from(u16::from_be_bytes([head[16], head[17]])) + Ethernet::LEN == frame.len()
        && is_unicast(head[26])
        && is_unicast(head[30]);
    is_plain.then(|| bytes(30).into())
}

/// The full check of a frame that arrived at a port with `mac`. It also strips the frame's padding.
/// The error is the drop reason.
#[inline(never)]
pub fn admit(frame: &mut Frame, mac: Option<Mac>) -> Result<(), &'static str> {
    let ethernet = Ethernet::view(frame).ok_or("too_short")?;
    if ethernet.destination().is_group() {
        return Err("not_unicast");
    }
    if mac.is_some_and(|mac| ethernet.destination() != mac) {
        return Err("other_station");
    }
    let packet = &frame[Ethernet::LEN..];
    let is_super_frame = frame.offload().segment_size().is_some();
    let len = match ethernet.ether_type() {
        ether_type::IPV4 => check_ipv4(packet, is_super_frame)?,
        ether_type::IPV6 => check_ipv6(packet, is_super_frame)?,
        _ => return Err("not_ip"),
    };
    frame.truncate(Ethernet::LEN + len);
    Ok(())
}

/// Returns the packet's length. A GSO super-frame may have zero in its length field.
#[inline]
fn check_ipv4(packet: &[u8], is_super_frame: bool) -> Result<usize, &'static str> {
    let ip = Ipv4::view(packet).ok_or("truncated")?;
    let len =
        if ip.total_len() == 0 && is_super_frame { packet.len() } else { ip.total_len().into() };
    if ip.version_and_len() >> 4 != 4 || ip.header_len() < Ipv4::LEN || len < ip.header_len() {
        return Err("bad_header");
    }
    if len > packet.len() {
        return Err("truncated");
    }
    let header = &packet[..ip.header_len()];
    if checksum::sum(header) != 0xffff {
        return Err("bad_checksum");
    }
    if ip.destination().is_multicast() || ip.destination().is_broadcast() {
        return Err("not_unicast");
    }
    let is_martian = |address: Ipv4Addr| {
        address.is_unspecified() || address.is_loopback() || address.is_broadcast()
    };
    if is_martian(ip.source()) || ip.source().is_multicast() || is_martian(ip.destination()) {
        return Err("martian");
    }
    check_options(&header[Ipv4::LEN..])?;
    Ok(len)
}

/// Like [`check_ipv4`].
#[inline]
fn check_ipv6(packet: &[u8], is_super_frame: bool) -> Result<usize, &'static str> {
    let ip = Ipv6::view(packet).ok_or("truncated")?;
    let len = if ip.payload_len() == 0 && is_super_frame {
        packet.len()
    } else {
        Ipv6::LEN + usize::from(ip.payload_len())
    };
    if ip.version_class_label() >> 28 != 6 {
        return Err("bad_header");
    }
    if len > packet.len() {
        return Err("truncated");
    }
    if ip.destination().is_multicast() {
        return Err("not_unicast");
    }
    let is_martian = |address: Ipv6Addr| address.is_unspecified() || address.is_loopback();
    if ip.source().is_multicast()
        || ip.destination().is_unicast_link_local()
        || is_martian(ip.source())
        || is_martian(ip.destination())
    {
        return Err("martian");
    }
    Ok(len)
}

fn check_options(mut options: &[u8]) -> Result<(), &'static str> {
    const END_OF_LIST: u8 = 0;
    const NO_OPERATION: u8 = 1;
    loop {
        options = match *options {
            [] | [END_OF_LIST, ..] => return Ok(()),
            [NO_OPERATION, ..] => &options[1..],
            [kind, ..] if SOURCE_ROUTES.contains(&kind) => return Err("source_route"),
            [_, len @ 2..=255, ..] => options.get(len.into()..).ok_or("bad_header")?,
            _ => return Err("bad_header"),
        };
    }
}

/// The fields of an IP header that forwarding depends on.
#[derive(Clone, Copy)]
pub struct IpFields {
    pub source: IpAddr,
    pub destination: IpAddr,
    pub ttl: u8,
    pub may_fragment: bool,
}

impl IpFields {
    #[inline]
    pub fn of(frame: &[u8]) -> Option<Self> {
        let packet = frame.get(Ethernet::LEN..)?;
        Some(match Ethernet::view(frame)?.ether_type() {
            ether_type::IPV4 => {
                let ip = Ipv4::view(packet)?;
                let may_fragment = ip.fragment() & Ipv4::DONT_FRAGMENT == 0;
                IpFields {
                    source: ip.source().into(),
                    destination: ip.destination().into(),
                    ttl: ip.ttl(),
                    may_fragment,
                }
            }
            ether_type::IPV6 => {
                let ip = Ipv6::view(packet)?;
                IpFields {
                    source: ip.source().into(),
                    destination: ip.destination().into(),
                    ttl: ip.hop_limit(),
                    may_fragment: false,
                }
            }
            _ => return None,
        })
    }
}

/// Decrements the TTL or hop limit of an IP frame, and updates the IPv4 checksum (RFC 1624).
#[inline]
pub fn count_hop(frame: &mut [u8]) {
    match frame.first_chunk_mut::<{ Ethernet::LEN + Ipv4::LEN }>() {
        Some(head) if head[12] == 0x08 => {
            // This is Linux's `ip_decrease_ttl`, which never makes a checksum of 0xffff.
            let sum = u32::from(u16::from_be_bytes([head[24], head[25]])) + 0x0100;
            head[22] = head[22].wrapping_sub(1);
            head[24..26].copy_from_slice(&((sum + u32::from(sum >= 0xffff)) as u16).to_be_bytes());
        }
        Some(head) => head[21] = head[21].wrapping_sub(1),
        None => {}
    }
}
