//! Builds whole frames, for tests and templates.

use crate::header::{Ethernet, Icmp, Ipv4, Ipv6, Tcp, Udp};
use crate::layout::{Layout, put};
use crate::{Mac, Offload, ether_type, protocol};
use std::net::{IpAddr, Ipv6Addr, SocketAddr};

/// Builds an Ethernet frame with right lengths and checksums.
///
/// If one address is IPv4 and the other IPv6, the packet is IPv6 with the first one mapped.
///
/// ```
/// use netslice_wire::{Builder, Packet};
///
/// let frame = Builder::udp("[2001:db8::1]:5000".parse()?, "[2001:db8::2]:53".parse()?).ttl(9).build();
/// assert_eq!(Packet::parse(&frame[..])?.ttl(), 9);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Builder {
    source_mac: Mac,
    destination_mac: Mac,
    tags: Vec<u16>,
    source: IpAddr,
    destination: IpAddr,
    ttl: u8,
    transport: Transport,
    payload: Vec<u8>,
    min_len: usize,
}

#[derive(Clone, Debug)]
enum Transport {
    Udp(Udp),
    Tcp(Tcp),
    Icmp(Icmp),
    Other(u8),
}

impl Builder {
    fn new(source: IpAddr, destination: IpAddr, transport: Transport) -> Self {
        Builder {
            source_mac: Mac([2, 0, 0, 0, 0, 1]),
            destination_mac: Mac([2, 0, 0, 0, 0, 2]),
            tags: Vec::new(),
            source,
            destination,
            ttl: 64,
            transport,
            payload: Vec::new(),
            min_len: 0,
        }
    }

    /// A UDP datagram.
    pub fn udp(source: SocketAddr, destination: SocketAddr) -> Self {
        let mut udp = Udp::default();
        udp.set_source_port(source.port()).set_destination_port(destination.port());
        Self::new(source.ip(), destination.ip(), Transport::Udp(udp))
    }

    /// A TCP segment with the given flags, such as [`Tcp::SYN`].
    pub fn tcp(source: SocketAddr, destination: SocketAddr, flags: u8) -> Self {
        let mut tcp = Tcp::default();
        tcp.set_source_port(source.port()).set_destination_port(destination.port());
        tcp.set_data_offset(5 << 4).set_flags(flags).set_window(u16::MAX);
        Self::new(source.ip(), destination.ip(), Transport::Tcp(tcp))
    }

    /// An ICMP or ICMPv6 message; `rest` is the second word of its header.
    pub fn icmp(source: IpAddr, destination: IpAddr, kind: u8, code: u8, rest: u32) -> Self {
        let icmp = *Icmp::default().set_kind(kind).set_code(code).set_rest(rest);
        Self::new(source, destination, Transport::Icmp(icmp))
    }

    /// An IP packet of any protocol, whose header goes in the payload.
    pub fn ip(source: IpAddr, destination: IpAddr, protocol: u8) -> Self {
        Self::new(source, destination, Transport::Other(protocol))
    }

    /// Sets the Ethernet addresses, which default to `02:00:00:00:00:01` and `…:02`.
    pub fn macs(self, source: Mac, destination: Mac) -> Self {
        Builder { source_mac: source, destination_mac: destination, ..self }
    }

    /// Adds a VLAN tag inside those added before. With several, the outermost is 802.1ad.
    pub fn vlan(mut self, id: u16, priority: u8) -> Self {
        self.tags.push(u16::from(priority) << 13 | id & 0x0fff);
        self
    }

    /// Sets the TTL or hop limit, which defaults to 64.
    pub fn ttl(self, ttl: u8) -> Self {
        Builder { ttl, ..self }
    }

    /// Sets the sequence and acknowledgment numbers of a TCP segment.
    pub fn sequence(mut self, sequence: u32, acknowledgment: u32) -> Self {
        if let Transport::Tcp(tcp) = &mut self.transport {
            tcp.set_sequence(sequence).set_acknowledgment(acknowledgment);
        }
        self
    }

    /// Sets the payload.
    pub fn payload(self, payload: &[u8]) -> Self {
        Builder { payload: payload.to_vec(), ..self }
    }

    /// Extends the payload with zeros until the frame, without FCS, has `len` bytes.
    pub fn min_len(self, len: usize) -> Self {
        Builder { min_len: len, ..self }
    }

    /// Builds the frame. A length that its field cannot hold is written as zero, as with TSO.
    pub fn build(&self) -> Vec<u8> {
        let mut frame = self.assemble();
        if let Ok(layout) = Layout::parse(&frame) {
            layout.write_ip_checksum(&mut frame);
            if !matches!(self.transport, Transport::Other(_)) {
                layout.write_transport_checksum(&mut frame);
            }
        }
        frame
    }

    /// Builds the frame as a host hands it to a NIC, with its TCP or UDP checksum left to checksum
    /// offload.
    pub fn build_unfinished(&self) -> (Vec<u8>, Offload) {
        let mut frame = self.build();
        let Ok(layout) = Layout::parse(&frame) else { return (frame, Offload::NONE) };
        let at = match layout.checksum_at() {
            Some(at) if layout.has_ports() => at,
            _ => return (frame, Offload::NONE),
        };
        let pseudo_header = layout.pseudo_header(&frame);
        put(&mut frame, at, pseudo_header);
        (frame, Offload::unfinished(layout.transport as u16, (at - layout.transport) as u16))
    }

    fn assemble(&self) -> Vec<u8> {
        let ipv4 = self.source.is_ipv4() && self.destination.is_ipv4();
        let (kind, ip_len, icmp) = if ipv4 {
            (ether_type::IPV4, Ipv4::LEN, protocol::ICMP)
        } else {
            (ether_type::IPV6, Ipv6::LEN, protocol::ICMPV6)
        };
        let mut frame = link_header(self.source_mac, self.destination_mac, &self.tags, kind);
        let (protocol, header) = match &self.transport {
            Transport::Udp(header) => (protocol::UDP, header.bytes()),
            Transport::Tcp(header) => (protocol::TCP, header.bytes()),
            Transport::Icmp(header) => (icmp, header.bytes()),
            Transport::Other(protocol) => (*protocol, &[][..]),
        };
        let mut body = [header, &self.payload].concat();
        body.resize(body.len().max(self.min_len.saturating_sub(frame.len() + ip_len)), 0);
        let field = |len: usize| u16::try_from(len).unwrap_or(0);
        let body_len = field(body.len());
        if matches!(self.transport, Transport::Udp(_)) {
            put(&mut body, 4, body_len);
        }
        if let (IpAddr::V4(source), IpAddr::V4(destination)) = (self.source, self.destination) {
            let mut ip = Ipv4::default();
            ip.set_version_and_len(0x45).set_total_len(field(ip_len + body.len()));
            ip.set_fragment(Ipv4::DONT_FRAGMENT).set_ttl(self.ttl).set_protocol(protocol);
            frame.extend(ip.set_source(source).set_destination(destination).bytes());
        } else {
            let mut ip = Ipv6::default();
            ip.set_version_class_label(6 << 28).set_payload_len(body_len);
            ip.set_next_header(protocol).set_hop_limit(self.ttl);
            ip.set_source(as_ipv6(self.source)).set_destination(as_ipv6(self.destination));
            frame.extend(ip.bytes());
        }
        frame.extend(body);
        frame
    }
}

/// An Ethernet header, with a VLAN tag for each control word.
fn link_header(source: Mac, destination: Mac, tags: &[u16], kind: u16) -> Vec<u8> {
    let mut header = Vec::with_capacity(Ethernet::LEN);
    header.extend(destination.0.into_iter().chain(source.0));
    for (depth, control) in tags.iter().enumerate() {
        let service = depth == 0 && tags.len() > 1;
        let tag = if service { ether_type::SERVICE_VLAN } else { ether_type::VLAN };
        header.extend(tag.to_be_bytes().into_iter().chain(control.to_be_bytes()));
    }
    header.extend(kind.to_be_bytes());
    header
}

pub(crate) fn as_ipv6(address: IpAddr) -> Ipv6Addr {
    match address {
        IpAddr::V4(address) => address.to_ipv6_mapped(),
        IpAddr::V6(address) => address,
    }
}
