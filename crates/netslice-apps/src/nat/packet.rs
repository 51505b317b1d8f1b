//! Reading and rewriting the addresses and ports of an IPv4 packet, also of one that an ICMP error
//! quotes. Checksums are updated incrementally (RFC 1624).

use super::lifetime::PacketInfo;
use super::settings::Protocol;
use netslice::wire::checksum::{fold, nonzero};
use netslice::wire::header::{Ethernet, Ipv4};
use netslice::wire::protocol;
use std::net::{Ipv4Addr, SocketAddrV4};

const ECHO_REPLY: u8 = 0;
const ECHO_REQUEST: u8 = 8;
const TIMESTAMP_REQUEST: u8 = 13;
const TIMESTAMP_REPLY: u8 = 14;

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

/// The 5-tuple of a packet that has at least 8 bytes of its transport header. For an ICMP query or
/// its reply, both ports are the identifier.
#[derive(Clone, Copy)]
pub struct FiveTuple {
    pub protocol: Protocol,
    /// The offset of the transport header in the IP packet.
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

impl FiveTuple {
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
        Some(FiveTuple {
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
            (
                protocol::ICMP,
                kind @ (ECHO_REPLY | ECHO_REQUEST | TIMESTAMP_REQUEST | TIMESTAMP_REPLY),
            ) => (Protocol::Icmp, kind, [word(body, 4); 2]),
            _ => return None,
        };
        Some(FiveTuple {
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

    /// Whether `end` can have a session. For ICMP only the requester can.
    #[inline(always)]
    pub fn has_port_at(&self, end: End) -> bool {
        let is_request = matches!(self.flags, ECHO_REQUEST | TIMESTAMP_REQUEST);
        self.protocol != Protocol::Icmp || is_request == (end == End::Source)
    }

    /// Whether the checksum is in this packet. TCP's could hide in a second fragment (RFC 1858).
    #[inline(always)]
    pub fn is_whole(&self, ip: &[u8]) -> bool {
        self.protocol != Protocol::Tcp || ip.len() >= usize::from(self.transport) + 20
    }

    /// Describes the packet to the session that `end` belongs to.
    #[inline(always)]
    pub fn info(&self, end: End) -> PacketInfo {
        let peer_address = self.get(end.other());
        let host = peer_address.ip().to_bits().wrapping_mul(0x9e37_79b1) >> 8;
        let peer = host ^ u32::from(peer_address.port());
        let outbound = end == End::Source;
        PacketInfo { protocol: self.protocol, outbound, flags: self.flags, peer, peer_address }
    }

    /// Rewrites one end in `ip`. `csum_start` is where an offloaded checksum starts, as an offset
    /// into `ip`.
    #[inline(always)]
    pub fn set(&mut self, end: End, new: SocketAddrV4, ip: &mut [u8], csum_start: Option<usize>) {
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
            // An offloaded checksum holds only the pseudo-header's sum, which has no port.
            (_, sum) if csum_start == Some(transport) => fold(u64::from(sum) + address),
            (Protocol::Udp, 0) => 0,
            (Protocol::Udp, checksum) => nonzero(adjusted(checksum, address + port)),
            (Protocol::Tcp, checksum) => adjusted(checksum, address + port),
        }
        .to_be_bytes();
    }
}

/// Writes an address into an IP header, and updates its checksum. Returns the [`difference`].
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

/// Gives a later fragment the addresses and the ID that its translated `first` has.
/// For IPv6, which is not translated, `first` is `None`.
pub fn follow_first(first: &Option<Ipv4>, frame: &mut netslice::Frame) {
    if let Some((first, ip)) = first.zip(frame.get_mut(Ethernet::LEN..)) {
        set_address(End::Source, first.source(), ip);
        set_address(End::Destination, first.destination(), ip);
        set_id(first.id(), ip);
    }
}
