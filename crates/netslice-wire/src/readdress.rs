//! Giving copies of one UDP datagram their own destinations.

use crate::checksum::{fold, nonzero, sum};
use crate::layout::{put, word};
use crate::{Packet, protocol};
use std::net::{IpAddr, SocketAddr};

/// A datagram's sums without its destination, so that each new one costs a few additions.
#[derive(Clone, Copy, Debug)]
pub struct Readdress {
    address_at: usize,
    transport: usize,
    /// Where IPv4's checksum is, and its sum.
    ip: Option<(usize, u64)>,
    /// `None` for a datagram without a checksum.
    udp: Option<u64>,
    unfinished: bool,
}

impl Readdress {
    /// Gives a whole UDP datagram its new `source`. `None` if it is something else, is of the other
    /// family, or has a routing header.
    #[inline]
    pub fn from_source(mut packet: Packet<&mut [u8]>, source: SocketAddr) -> Option<Self> {
        let (layout, unfinished) = (packet.layout, packet.unfinished());
        let field = layout.destination();
        if layout.protocol != protocol::UDP
            || packet.is_fragment()
            || field.start != layout.final_destination
        {
            return None;
        }
        packet.set_source(source.ip()).ok()?;
        packet.set_source_port(source.port());
        let (frame, transport) = (packet.bytes, layout.transport);
        let (address, port) =
            (u64::from(!sum(&frame[field.clone()])), u64::from(!word(frame, transport + 2)));
        let udp = match word(frame, transport + 6) {
            // The field then holds the sum of the pseudo-header, which has no port.
            pseudo if unfinished => Some(u64::from(pseudo) + address),
            0 => None,
            checksum => Some(u64::from(!checksum) + address + port),
        };
        let ip = (!layout.ipv6)
            .then(|| (layout.network + 10, u64::from(!word(frame, layout.network + 10)) + address));
        Some(Readdress { address_at: field.start, transport, ip, udp, unfinished })
    }

    /// Addresses a copy of that datagram's frame. It does nothing for the other family.
    ///
    /// # Panics
    /// If `frame` is shorter than that datagram's headers.
    #[inline]
    pub fn to(&self, destination: SocketAddr, frame: &mut [u8]) {
        let address = match (destination.ip(), self.ip) {
            (IpAddr::V4(address), Some((at, rest))) => {
                frame[self.address_at..][..4].copy_from_slice(&address.octets());
                put(frame, at, !fold(rest + u64::from(address.to_bits())));
                address.to_bits().into()
            }
            (IpAddr::V6(address), None) => {
                frame[self.address_at..][..16].copy_from_slice(&address.octets());
                u64::from(sum(&address.octets()))
            }
            _ => return,
        };
        put(frame, self.transport + 2, destination.port());
        match self.udp {
            Some(rest) if self.unfinished => put(frame, self.transport + 6, fold(rest + address)),
            Some(rest) => put(
                frame,
                self.transport + 6,
                nonzero(!fold(rest + address + u64::from(destination.port()))),
            ),
            None => {}
        }
    }
}
