//! What a router checks before it looks at the routes (RFC 1812 §5.2.2 and §5.3.7, RFC 4291 §2.5).

use netslice::Frame;
use netslice::wire::header::{Ethernet, Ipv4, Ipv6};
use netslice::wire::{Mac, checksum, ether_type};
use std::net::{IpAddr, Ipv4Addr};

const SOURCE_ROUTES: [u8; 2] = [131, 137];

/// The bits of a destination address that matter, and what they must be.
#[derive(Clone, Copy)]
pub struct Station(u64, u64);

impl Station {
    /// Without an address, it is any that is not a group's.
    pub fn new(mac: Option<Mac>) -> Self {
        mac.map_or(Station(1, 0), |Mac([a, b, c, d, e, f])| {
            Station(u64::MAX >> 16, u64::from_le_bytes([a & !1, b, c, d, e, f, 0, 0]))
        })
    }
}

/// The destination of a frame that is plain IPv4, to `station` and without any fault or padding.
#[inline(always)]
pub fn usual(frame: &[u8], station: Station) -> Option<Ipv4Addr> {
    let head = frame.first_chunk::<{ Ethernet::LEN + Ipv4::LEN }>()?;
    let bytes = |at: usize| [head[at], head[at + 1], head[at + 2], head[at + 3]];
    let word = |at| u64::from(u32::from_le_bytes(bytes(at)));
    let is_ordinary = |first_byte: u8| (1..224).contains(&first_byte) && first_byte != 127;
    (u64::from_le_bytes(*head.first_chunk()?) & station.0 == station.1
        && word(12) & 0xff_ffff == 0x45_0008
        // One's complement sums are remainders of this, in either byte order (RFC 1071).
        && (word(14) + word(18) + word(22) + word(26) + word(30)).is_multiple_of(0xffff)
        && usize::from(u16::from_be_bytes([head[16], head[17]])) + Ethernet::LEN == frame.len()
        && is_ordinary(head[26])
        && is_ordinary(head[30]))
    .then(|| bytes(30).into())
}

/// Checks a frame that has come to `mac`, and takes off its padding. The error is the reason to drop it.
#[inline(never)]
pub fn admit(frame: &mut Frame, mac: Option<Mac>) -> Result<(), &'static str> {
    let link = Ethernet::view(frame).ok_or("too_short")?;
    if link.destination().is_group() {
        return Err("not_unicast");
    } else if mac.is_some_and(|mac| link.destination() != mac) {
        return Err("other_station");
    }
    let packet = &frame[Ethernet::LEN..];
    let is_super_frame = frame.offload().segment_size().is_some();
    let len = match link.ether_type() {
        ether_type::IPV4 => {
            let ip = Ipv4::view(packet).ok_or("truncated")?;
            let len = if ip.total_len() == 0 && is_super_frame {
                packet.len()
            } else {
                ip.total_len().into()
            };
            if ip.version_and_len() >> 4 != 4
                || ip.header_len() < Ipv4::LEN
                || len < ip.header_len()
            {
                return Err("bad_header");
            }
            let header =
                packet.get(..len).ok_or("truncated").map(|whole| &whole[..ip.header_len()])?;
            let is_martian = |address: Ipv4Addr| {
                address.is_unspecified() || address.is_loopback() || address.is_broadcast()
            };
            match () {
                () if checksum::sum(header) != 0xffff => return Err("bad_checksum"),
                () if ip.destination().is_multicast() || ip.destination().is_broadcast() => {
                    return Err("not_unicast");
                }
                () if is_martian(ip.source())
                    || ip.source().is_multicast()
                    || is_martian(ip.destination()) =>
                {
                    return Err("martian");
                }
                () => check_options(&header[Ipv4::LEN..]).map(|()| len)?,
            }
        }
        ether_type::IPV6 => {
            let ip = Ipv6::view(packet).ok_or("truncated")?;
            let len = if ip.payload_len() == 0 && is_super_frame {
                packet.len()
            } else {
                Ipv6::LEN + usize::from(ip.payload_len())
            };
            let ends = [ip.source(), ip.destination()];
            match () {
                () if ip.version_class_label() >> 28 != 6 => return Err("bad_header"),
                () if len > packet.len() => return Err("truncated"),
                () if ends[1].is_multicast() => return Err("not_unicast"),
                () if ends[0].is_multicast() || ends[1].is_unicast_link_local() => {
                    return Err("martian");
                }
                () if ends.iter().any(|end| end.is_unspecified() || end.is_loopback()) => {
                    return Err("martian");
                }
                () => len,
            }
        }
        _ => return Err("not_ip"),
    };
    frame.truncate(Ethernet::LEN + len);
    Ok(())
}

fn check_options(mut options: &[u8]) -> Result<(), &'static str> {
    loop {
        options = match *options {
            [] | [0, ..] => return Ok(()),
            [1, ..] => &options[1..],
            [kind, ..] if SOURCE_ROUTES.contains(&kind) => return Err("source_route"),
            [_, len @ 2..=255, ..] => options.get(len.into()..).ok_or("bad_header")?,
            _ => return Err("bad_header"),
        };
    }
}

/// The fields of an IP header that routing goes by.
#[derive(Clone, Copy)]
pub struct Summary {
    pub source: IpAddr,
    pub destination: IpAddr,
    pub hops: u8,
    pub may_fragment: bool,
}

impl Summary {
    #[inline]
    pub fn of(frame: &[u8]) -> Option<Self> {
        let packet = frame.get(Ethernet::LEN..)?;
        Some(match Ethernet::view(frame)?.ether_type() {
            ether_type::IPV4 => {
                let ip = Ipv4::view(packet)?;
                let may_fragment = ip.fragment() & Ipv4::DONT_FRAGMENT == 0;
                Summary {
                    source: ip.source().into(),
                    destination: ip.destination().into(),
                    hops: ip.ttl(),
                    may_fragment,
                }
            }
            ether_type::IPV6 => {
                let ip = Ipv6::view(packet)?;
                Summary {
                    source: ip.source().into(),
                    destination: ip.destination().into(),
                    hops: ip.hop_limit(),
                    may_fragment: false,
                }
            }
            _ => return None,
        })
    }
}

/// Takes one from the TTL or hop limit of a frame that has a [`Summary`].
#[inline]
pub fn count_hop(frame: &mut [u8]) {
    match frame.first_chunk_mut::<{ Ethernet::LEN + Ipv4::LEN }>() {
        Some(head) if head[12] == 0x08 => {
            // As Linux does it, so that a checksum of 0xffff is never made.
            let sum = u32::from(u16::from_be_bytes([head[24], head[25]])) + 0x0100;
            head[22] = head[22].wrapping_sub(1);
            head[24..26].copy_from_slice(&((sum + u32::from(sum >= 0xffff)) as u16).to_be_bytes());
        }
        Some(head) => head[21] = head[21].wrapping_sub(1),
        None => {}
    }
}
