//! Reading and rewriting the ends of an IPv4 packet, which may be one that an ICMP error quotes.

use super::lifetime::Sighting;
use super::settings::Protocol;
use netslice::wire::checksum::{fold, nonzero};
use netslice::wire::header::{Ethernet, Ipv4};
use netslice::wire::protocol;
use std::net::{Ipv4Addr, SocketAddrV4};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum End {
    Source,
    Destination,
}

impl End {
    #[inline(always)]
    pub fn other(self) -> End {
        if self == End::Source { End::Destination } else { End::Source }
    }
}

/// A packet with ports, or an ICMP query or its reply. It has at least 8 bytes of that header.
#[derive(Clone, Copy)]
pub struct Ends {
    pub protocol: Protocol,
    transport: u8,
    /// TCP's flags, or ICMP's type.
    pub flags: u8,
    addresses: [Ipv4Addr; 2],
    ports: [u16; 2],
}

#[inline(always)]
fn word(bytes: &[u8], at: usize) -> u16 {
    u16::from_be_bytes([bytes[at], bytes[at + 1]])
}

#[inline(always)]
fn put(bytes: &mut [u8], at: usize, value: u16) {
    bytes[at..at + 2].copy_from_slice(&value.to_be_bytes());
}

/// What to add to a sum when `old` becomes `new`.
#[inline(always)]
fn difference(old: u32, new: u32) -> u64 {
    u64::from(!old) + u64::from(new)
}

#[inline(always)]
fn adjusted(checksum: u16, difference: u64) -> u16 {
    !fold(u64::from(!checksum) + difference)
}

/// Whether a frame is TCP or UDP in IPv4, without options and not a fragment.
#[inline(always)]
pub fn is_plain(frame: &[u8]) -> bool {
    frame.first_chunk::<24>().is_some_and(|head| {
        head[12..15] == [8, 0, 0x45]
            && word(head, 20) & 0x3fff == 0
            && matches!(head[23], protocol::TCP | protocol::UDP)
    })
}

impl Ends {
    /// Like [`read`](Self::read), from a frame that is [plain](is_plain), with all offsets constant.
    #[inline(always)]
    pub fn of_plain(frame: &[u8]) -> Option<Self> {
        let ip = frame.get(Ethernet::LEN..)?;
        let header = Ipv4::view(ip)?;
        let body = ip.get(Ipv4::LEN..Ipv4::LEN + 8)?;
        let (protocol, flags) = match header.protocol() {
            protocol::TCP => (Protocol::Tcp, *ip.get(Ipv4::LEN + 13)?),
            _ => (Protocol::Udp, 0),
        };
        Some(Ends {
            protocol,
            transport: Ipv4::LEN as u8,
            flags,
            addresses: [header.source(), header.destination()],
            ports: [word(body, 0), word(body, 2)],
        })
    }

    /// `None` for a later fragment, and for anything else that has no ports.
    #[inline(always)]
    pub fn read(ip: &[u8]) -> Option<Self> {
        let header = Ipv4::view(ip)
            .filter(|header| header.fragment_offset() == 0 && header.header_len() >= Ipv4::LEN)?;
        let body = ip.get(header.header_len()..).filter(|body| body.len() >= 8)?;
        let (protocol, flags, ports) = match (header.protocol(), body[0]) {
            (protocol::UDP, _) => (Protocol::Udp, 0, [word(body, 0), word(body, 2)]),
            (protocol::TCP, _) => {
                (Protocol::Tcp, body.get(13).copied().unwrap_or(0), [word(body, 0), word(body, 2)])
            }
            (protocol::ICMP, kind @ (0 | 8 | 13 | 14)) => {
                (Protocol::Icmp, kind, [word(body, 4); 2])
            }
            _ => return None,
        };
        Some(Ends {
            protocol,
            transport: header.header_len() as u8,
            flags,
            addresses: [header.source(), header.destination()],
            ports,
        })
    }

    #[inline(always)]
    pub fn get(&self, end: End) -> SocketAddrV4 {
        SocketAddrV4::new(self.addresses[end as usize], self.ports[end as usize])
    }

    /// Whether `end` is the one that a session may be for: of ICMP, the one that asks.
    #[inline(always)]
    pub fn has_port_at(&self, end: End) -> bool {
        self.protocol != Protocol::Icmp || matches!(self.flags, 8 | 13) == (end == End::Source)
    }

    /// Whether its checksum is there to be rewritten. TCP's could hide in a second fragment (RFC 1858).
    #[inline(always)]
    pub fn is_whole(&self, ip: &[u8]) -> bool {
        self.protocol != Protocol::Tcp || ip.len() >= usize::from(self.transport) + 20
    }

    /// `end` is the session's.
    #[inline(always)]
    pub fn sighting(&self, end: End) -> Sighting {
        let peer_end = self.get(end.other());
        let host = peer_end.ip().to_bits().wrapping_mul(0x9e37_79b1) >> 8;
        let peer = host ^ u32::from(peer_end.port());
        let outbound = end == End::Source;
        Sighting { protocol: self.protocol, outbound, flags: self.flags, peer, peer_end }
    }

    /// `unfinished` is where in `ip` an unfinished checksum starts.
    #[inline(always)]
    pub fn set(&mut self, end: End, new: SocketAddrV4, ip: &mut [u8], unfinished: Option<usize>) {
        let old = self.get(end);
        let transport = usize::from(self.transport);
        let address = set_address(end, *new.ip(), ip);
        let port = difference(old.port().into(), new.port().into());
        let (port_at, checksum_at) = match self.protocol {
            Protocol::Tcp => (2 * end as usize, 16),
            Protocol::Udp => (2 * end as usize, 6),
            Protocol::Icmp => (4, 2),
        };
        put(ip, transport + port_at, new.port());
        self.addresses[end as usize] = *new.ip();
        self.ports[end as usize] = new.port();
        // A quote may end before TCP's checksum.
        let Some(field) =
            ip.get_mut(transport + checksum_at..).and_then(|rest| rest.first_chunk_mut())
        else {
            return;
        };
        *field = match (self.protocol, u16::from_be_bytes(*field)) {
            (Protocol::Icmp, checksum) => adjusted(checksum, port),
            // It holds the pseudo-header's sum, which has no port.
            (_, sum) if unfinished == Some(transport) => fold(u64::from(sum) + address),
            (Protocol::Udp, 0) => 0,
            (Protocol::Udp, checksum) => nonzero(adjusted(checksum, address + port)),
            (Protocol::Tcp, checksum) => adjusted(checksum, address + port),
        }
        .to_be_bytes();
    }
}

/// Writes an address into a whole IP header. Returns what that adds to a sum.
#[inline(always)]
pub fn set_address(end: End, new: Ipv4Addr, ip: &mut [u8]) -> u64 {
    let Some(header) = Ipv4::view_mut(ip) else { return 0 };
    let old = if end == End::Source { header.source() } else { header.destination() };
    let difference = difference(old.to_bits(), new.to_bits());
    if end == End::Source {
        header.set_source(new)
    } else {
        header.set_destination(new)
    };
    header.set_checksum(adjusted(header.checksum(), difference));
    difference
}

#[inline(always)]
pub fn set_id(id: u16, ip: &mut [u8]) {
    if let Some(header) = Ipv4::view_mut(ip) {
        header
            .set_checksum(adjusted(header.checksum(), difference(header.id().into(), id.into())))
            .set_id(id);
    }
}

/// Gives a later fragment the addresses and the ID that its translated `first` has. IPv6 has none.
pub fn follow_first(first: &Option<Ipv4>, frame: &mut netslice::Frame) {
    if let Some((first, ip)) = first.zip(frame.get_mut(Ethernet::LEN..)) {
        set_address(End::Source, first.source(), ip);
        set_address(End::Destination, first.destination(), ip);
        set_id(first.id(), ip);
    }
}
