//! Rewrites the addresses of many copies of one UDP datagram.

use crate::checksum::{fold, nonzero, sum};
use crate::layout::{put, word};
use crate::{Packet, protocol};
use std::net::{IpAddr, SocketAddr};

/// A datagram's partial checksums, with the new source and without a destination, so that each copy
/// costs only a few additions.
#[derive(Clone, Copy, Debug)]
pub struct Readdress {
    source: SocketAddr,
    network: usize,
    transport: usize,
    ip: u64,
    /// `None` for a datagram without a checksum.
    udp: Option<u64>,
    unfinished: bool,
}

#[inline(always)]
fn sum_of(address: IpAddr) -> u64 {
    match address {
        IpAddr::V4(address) => address.to_bits().into(),
        IpAddr::V6(address) => sum(&address.octets()).into(),
    }
}

impl Readdress {
    /// Prepares copies of `packet` that come from `source`. Returns `None` if the packet is not an
    /// unfragmented UDP datagram, is of the other family, or has a routing header.
    #[inline(always)]
    pub fn new(packet: &Packet<&[u8]>, source: SocketAddr) -> Option<Self> {
        let frame = packet.bytes;
        let layout = packet.layout;
        let unfinished = packet.unfinished();
        if layout.protocol != protocol::UDP
            || packet.is_fragment()
            || layout.ipv6 != source.is_ipv6()
            || layout.destination().start != layout.final_destination
        {
            return None;
        }
        let network = layout.network;
        let transport = layout.transport;
        let without = |at| u64::from(!word(frame, at));
        let old = fold(sum_of(packet.source()) + sum_of(packet.destination()));
        let addresses = u64::from(!old) + sum_of(source.ip());
        let ports = without(transport) + without(transport + 2) + u64::from(source.port());
        let udp = match word(frame, transport + 6) {
            // The field then holds the sum of the pseudo-header, which has no port.
            pseudo if unfinished => Some(u64::from(pseudo) + addresses),
            0 => None,
            checksum => Some(u64::from(!checksum) + addresses + ports),
        };
        let ip = without(network + 10) + addresses;
        Some(Readdress { source, network, transport, ip, udp, unfinished })
    }

    /// Rewrites `frame`, a copy of the datagram. A `destination` of the other family changes nothing.
    ///
    /// # Panics
    /// If `frame` is shorter than that datagram's headers.
    #[inline(always)]
    pub fn to(&self, destination: SocketAddr, frame: &mut [u8]) {
        let address = sum_of(destination.ip());
        match (self.source, destination) {
            (SocketAddr::V4(from), SocketAddr::V4(to)) => {
                let header = &mut frame[self.network..][..20];
                put(header, 10, !fold(self.ip + address));
                header[12..16].copy_from_slice(&from.ip().octets());
                header[16..].copy_from_slice(&to.ip().octets());
            }
            (SocketAddr::V6(from), SocketAddr::V6(to)) => {
                let header = &mut frame[self.network..][..40];
                header[8..24].copy_from_slice(&from.ip().octets());
                header[24..].copy_from_slice(&to.ip().octets());
            }
            _ => return,
        }
        let header = &mut frame[self.transport..][..8];
        let port = destination.port();
        put(header, 0, self.source.port());
        put(header, 2, port);
        match self.udp {
            Some(rest) if self.unfinished => put(header, 6, fold(rest + address)),
            Some(rest) => put(header, 6, nonzero(!fold(rest + address + u64::from(port)))),
            None => {}
        }
    }
}
