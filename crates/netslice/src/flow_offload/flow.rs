//! What the packets of an offloaded flow have in common.

use super::layout::Key;
use crate::Frame;
use netslice_wire::header::{Ethernet, Ipv4, Ipv6};
use netslice_wire::{FlowKey, Mac, Packet, protocol};
use std::net::IpAddr;

/// One direction of a TCP or UDP connection, as it arrives on one port.
///
/// The port and the 5-tuple name it. The kernel also compares each packet's MAC addresses and DSCP,
/// and gives a packet with others to the stage.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Flow {
    pub(super) port: u16,
    pub(super) key: FlowKey,
    /// The destination and the source.
    pub(super) macs: [u8; 12],
    pub(super) dscp: u8,
    note: u64,
}

impl Flow {
    /// The flow of a frame that is still as it arrived. There is none for other protocols, for a
    /// fragment, and for a frame with a VLAN tag, IPv4 options or IPv6 extension headers.
    #[inline]
    pub fn of(frame: &Frame) -> Option<Flow> {
        Flow::read(frame.port(), frame, &frame.packet().ok()?)
    }

    #[inline]
    pub(super) fn read(port: usize, frame: &[u8], packet: &Packet<&[u8]>) -> Option<Flow> {
        let ip_header = if packet.ipv4().is_some() { Ipv4::LEN } else { Ipv6::LEN };
        let is_plain = packet.transport_offset() == Ethernet::LEN + ip_header
            && matches!(packet.protocol(), protocol::TCP | protocol::UDP)
            && !packet.is_fragment();
        let macs = *frame.first_chunk()?;
        let dscp = packet.traffic_class() >> 2;
        is_plain.then(|| Flow { port: port as u16, key: packet.flow(), macs, dscp, note: 0 })
    }

    /// The port that it arrives on, as [`Frame::port`] gives it.
    pub fn port(&self) -> usize {
        self.port.into()
    }

    /// Its 5-tuple.
    pub fn key(&self) -> FlowKey {
        self.key
    }

    /// The MAC address of its sender.
    pub fn source_mac(&self) -> Mac {
        Mac(std::array::from_fn(|at| self.macs[6 + at]))
    }

    /// The MAC address that it is sent to.
    pub fn destination_mac(&self) -> Mac {
        Mac(std::array::from_fn(|at| self.macs[at]))
    }

    /// Attaches a number of the stage's own, which comes back in each [`Report`](super::Report).
    #[must_use]
    pub fn with_note(self, note: u64) -> Flow {
        Flow { note, ..self }
    }

    /// The number from [`with_note`](Self::with_note), or zero.
    pub fn note(&self) -> u64 {
        self.note
    }

    /// Its key in the kernel's map.
    pub(super) fn map_key(&self) -> Key {
        map_key(self.port(), self.key)
    }
}

pub(super) fn map_key(port: usize, key: FlowKey) -> Key {
    Key {
        port: port as u16,
        protocol: key.protocol(),
        is_ipv6: key.source().is_ipv6().into(),
        ports: port_bytes(key),
        addresses: address_bytes(key),
    }
}

/// The two ports as a transport header has them.
pub(super) fn port_bytes(key: FlowKey) -> [u8; 4] {
    (u32::from(key.source().port()) << 16 | u32::from(key.destination().port())).to_be_bytes()
}

/// The two addresses as an IP header has them, followed by zeros.
pub(super) fn address_bytes(key: FlowKey) -> [u8; 32] {
    let mut bytes = [0; 32];
    for (index, end) in [key.source(), key.destination()].into_iter().enumerate() {
        match end.ip() {
            IpAddr::V4(address) => bytes[4 * index..][..4].copy_from_slice(&address.octets()),
            IpAddr::V6(address) => bytes[16 * index..][..16].copy_from_slice(&address.octets()),
        }
    }
    bytes
}
