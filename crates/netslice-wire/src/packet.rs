//! An IP packet in an Ethernet frame, with setters that keep its checksums right.

use crate::header::{Ipv4, Ipv6, Tcp, Udp};
use crate::layout::{Fragmentation, Layout, Malformed, put, word};
use crate::{FlowKey, Offload, TcpOption, TcpOptions, checksum, protocol};
use std::net::IpAddr;
use std::{fmt, ops::Range};

/// An IPv4 or IPv6 packet behind an Ethernet header and any VLAN tags.
///
/// `Bytes` is `&[u8]` to read or `&mut [u8]` to edit. Setters update checksums incrementally, so a
/// checksum that was wrong stays wrong, and a UDP datagram without one stays without. The
/// [crate's page](crate) has an example.
#[derive(Clone, Debug)]
pub struct Packet<Bytes> {
    pub(crate) bytes: Bytes,
    pub(crate) layout: Layout,
    offload: Offload,
}

/// An IPv4 address was given for an IPv6 packet, or the reverse.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct WrongFamily;

impl fmt::Display for WrongFamily {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("the address and the packet are of different IP versions")
    }
}

impl std::error::Error for WrongFamily {}

impl<Bytes: AsRef<[u8]>> Packet<Bytes> {
    /// Finds the headers of a frame whose checksums are finished. Does not verify them.
    #[inline]
    pub fn parse(frame: Bytes) -> Result<Self, Malformed> {
        Self::parse_offloaded(frame, Offload::NONE)
    }

    /// Finds the headers of a frame in the given offload state.
    #[inline(always)]
    pub fn parse_offloaded(frame: Bytes, offload: Offload) -> Result<Self, Malformed> {
        Ok(Packet { layout: Layout::parse(frame.as_ref())?, bytes: frame, offload })
    }

    /// Like [`parse_offloaded`](Self::parse_offloaded), for an IP header at offset `network`, such
    /// as one behind MPLS labels.
    pub fn parse_at(frame: Bytes, network: usize, offload: Offload) -> Result<Self, Malformed> {
        let layout = match frame.as_ref().get(network).ok_or(Malformed::Truncated)? >> 4 {
            4 => Layout::ipv4(frame.as_ref(), network)?,
            6 => Layout::ipv6(frame.as_ref(), network)?,
            _ => return Err(Malformed::NotIp),
        };
        Ok(Packet { layout, bytes: frame, offload })
    }

    #[inline]
    fn address(&self, range: Range<usize>) -> IpAddr {
        let octets = &self.bytes.as_ref()[range];
        match octets.first_chunk::<16>() {
            Some(&octets) => octets.into(),
            None => [octets[0], octets[1], octets[2], octets[3]].into(),
        }
    }

    /// The sender's address.
    #[inline]
    pub fn source(&self) -> IpAddr {
        self.address(self.layout.source())
    }

    /// The receiver's address.
    #[inline]
    pub fn destination(&self) -> IpAddr {
        self.address(self.layout.destination())
    }

    /// The transport protocol, behind any IPv6 extension headers.
    #[inline]
    pub fn protocol(&self) -> u8 {
        self.layout.protocol
    }

    /// The source and destination ports of TCP or UDP. Only a first fragment has them.
    #[inline]
    pub fn ports(&self) -> Option<(u16, u16)> {
        let frame = self.bytes.as_ref();
        let at = self.layout.transport;
        self.layout.has_ports().then(|| (word(frame, at), word(frame, at + 2)))
    }

    /// The TTL or hop limit.
    #[inline]
    pub fn ttl(&self) -> u8 {
        self.bytes.as_ref()[self.ttl_at()]
    }

    fn ttl_at(&self) -> usize {
        self.layout.network + if self.layout.ipv6 { 7 } else { 8 }
    }

    /// DSCP and ECN.
    pub fn traffic_class(&self) -> u8 {
        (word(self.bytes.as_ref(), self.layout.network) >> self.traffic_class_shift()) as u8
    }

    fn traffic_class_shift(&self) -> u32 {
        if self.layout.ipv6 { 4 } else { 0 }
    }

    /// Whether this is only a part of its datagram.
    #[inline]
    pub fn is_fragment(&self) -> bool {
        self.layout.fragmentation != Fragmentation::Whole
    }

    /// The addresses, protocol and ports. All fragments get zero ports, so that they share a key.
    #[inline(always)]
    pub fn flow(&self) -> FlowKey {
        let (from, to) = match self.ports() {
            Some(ports) if !self.is_fragment() => ports,
            _ => (0, 0),
        };
        FlowKey::new(self.protocol(), (self.source(), from).into(), (self.destination(), to).into())
    }

    /// The IPv4 header, if this is IPv4.
    pub fn ipv4(&self) -> Option<&Ipv4> {
        if self.layout.ipv6 {
            return None;
        }
        Ipv4::view(&self.bytes.as_ref()[self.layout.network..])
    }

    /// The IPv6 header, if this is IPv6.
    pub fn ipv6(&self) -> Option<&Ipv6> {
        if !self.layout.ipv6 {
            return None;
        }
        Ipv6::view(&self.bytes.as_ref()[self.layout.network..])
    }

    /// The TCP header, if there is one.
    #[inline]
    pub fn tcp(&self) -> Option<&Tcp> {
        Tcp::view(self.transport_header(protocol::TCP)?)
    }

    /// The options of the TCP header. Any other packet has none.
    pub fn tcp_options(&self) -> TcpOptions<'_> {
        let options = self.transport_header(protocol::TCP).and_then(|tcp| tcp.get(Tcp::LEN..));
        TcpOptions::new(options.unwrap_or_default())
    }

    /// The UDP header, if there is one.
    #[inline]
    pub fn udp(&self) -> Option<&Udp> {
        Udp::view(self.transport_header(protocol::UDP)?)
    }

    #[inline]
    fn transport_header(&self, protocol: u8) -> Option<&[u8]> {
        let header = &self.bytes.as_ref()[self.layout.transport..self.layout.payload];
        (self.protocol() == protocol).then_some(header)
    }

    /// What follows the TCP, UDP or ICMP header, or else the IP header. Padding is left out.
    #[inline]
    pub fn payload(&self) -> &[u8] {
        &self.bytes.as_ref()[self.layout.payload..self.layout.end]
    }

    /// The offset of the IP header in the frame.
    pub fn network_offset(&self) -> usize {
        self.layout.network
    }

    /// The offset of the transport header in the frame.
    pub fn transport_offset(&self) -> usize {
        self.layout.transport
    }

    /// The offset of the [`payload`](Self::payload) in the frame.
    pub fn payload_offset(&self) -> usize {
        self.layout.payload
    }

    /// Whether this packet's own transport checksum is unfinished, not one inside a tunnel.
    #[inline]
    pub(crate) fn unfinished(&self) -> bool {
        self.offload.checksum().is_some_and(|(start, _)| start == self.layout.transport)
    }

    /// The offset of the unfinished checksum of a packet inside this one, as in VXLAN.
    #[inline]
    fn inner_checksum_at(&self) -> Option<usize> {
        let (start, offset) = self.offload.checksum()?;
        let at = start + offset;
        (!self.unfinished() && start >= self.layout.payload && at + 2 <= self.layout.end)
            .then_some(at)
    }

    /// The offset of the transport checksum, unless this is UDP without one.
    #[inline]
    fn transport_checksum_at(&self) -> Option<usize> {
        let at = self.layout.checksum_at()?;
        let absent = self.protocol() == protocol::UDP && word(self.bytes.as_ref(), at) == 0;
        (!absent).then_some(at)
    }

    /// Whether the IPv4 header and transport checksums hold. A transport checksum that is
    /// unfinished, absent or spread over fragments cannot be checked and counts as valid. Only
    /// over IPv4 may UDP's be absent (RFC 8200 §8.1).
    pub fn checksums_are_valid(&self) -> bool {
        let frame = self.bytes.as_ref();
        let layout = &self.layout;
        if !layout.ipv6 && checksum::sum(&frame[layout.network..layout.transport]) != 0xffff {
            return false;
        }
        let gets_fresh_checksums =
            self.offload.segment_size().is_some() && self.offload.checksum().is_none();
        if self.unfinished() || gets_fresh_checksums || layout.checksum_at().is_none() {
            return true;
        }
        if self.transport_checksum_at().is_none() {
            return !layout.ipv6;
        }
        if self.is_fragment() || !self.offload.is_none() {
            return true;
        }
        let body = checksum::sum(&frame[layout.transport..layout.end]);
        checksum::add(body, layout.pseudo_header(frame)) == 0xffff
    }
}

impl<Bytes: AsRef<[u8]> + AsMut<[u8]>> Packet<Bytes> {
    /// Replaces the sender's address.
    #[inline]
    pub fn set_source(&mut self, address: IpAddr) -> Result<(), WrongFamily> {
        self.set_address(self.layout.source(), address, true)
    }

    /// Replaces the receiver's address.
    #[inline]
    pub fn set_destination(&mut self, address: IpAddr) -> Result<(), WrongFamily> {
        let field = self.layout.destination();
        let in_pseudo_header = field.start == self.layout.final_destination;
        self.set_address(field, address, in_pseudo_header)
    }

    #[inline]
    fn set_address(
        &mut self,
        field: Range<usize>,
        address: IpAddr,
        in_pseudo_header: bool,
    ) -> Result<(), WrongFamily> {
        let (old, new) = match (address, self.layout.ipv6) {
            (IpAddr::V4(address), false) => self.replace(field.start, &address.octets()),
            (IpAddr::V6(address), true) => self.replace(field.start, &address.octets()),
            _ => return Err(WrongFamily),
        };
        self.network_changed(old, new);
        if in_pseudo_header && self.protocol() != protocol::ICMP {
            match self.layout.checksum_at() {
                // The field holds the pseudo-header's sum, not its complement.
                Some(at) if self.unfinished() => {
                    let frame = self.bytes.as_mut();
                    put(frame, at, !checksum::update(!word(frame, at), old, new));
                }
                _ => self.transport_changed(old, new),
            }
        }
        Ok(())
    }

    /// Replaces the sender's port. Does nothing to a packet without [`ports`](Self::ports).
    #[inline]
    pub fn set_source_port(&mut self, port: u16) {
        self.set_port(self.layout.transport, port);
    }

    /// Replaces the receiver's port. Does nothing to a packet without [`ports`](Self::ports).
    #[inline]
    pub fn set_destination_port(&mut self, port: u16) {
        self.set_port(self.layout.transport + 2, port);
    }

    #[inline]
    fn set_port(&mut self, at: usize, port: u16) {
        if self.layout.has_ports() {
            let (old, new) = self.replace(at, &port.to_be_bytes());
            self.transport_changed(old, new);
        }
    }

    /// Edits the fixed part of the TCP header, such as its flags and sequence numbers. Changes to its
    /// length and its checksum are undone. Does nothing to any other packet.
    pub fn edit_tcp(&mut self, edit: impl FnOnce(&mut Tcp)) {
        let Some(&before) = self.tcp() else { return };
        let mut header = before;
        edit(&mut header);
        header.set_data_offset(before.data_offset()).set_checksum(before.checksum());
        let (old, new) = self.replace(self.layout.transport, header.bytes());
        self.transport_changed(old, new);
    }

    /// Lowers the MSS option of a TCP header to `most`. Returns whether that has changed it.
    pub fn clamp_mss(&mut self, most: u16) -> bool {
        let mut options = self.tcp_options();
        let first = options.find(|option| matches!(option, TcpOption::Mss(_)));
        if !matches!(first, Some(TcpOption::Mss(size)) if size > most) {
            return false;
        }
        let at = self.layout.payload - options.remaining_len() - size_of::<u16>();
        let (old, new) = self.replace(at, &most.to_be_bytes());
        // A word at an odd offset enters the checksum with its bytes swapped.
        if (at - self.layout.transport).is_multiple_of(2) {
            self.transport_changed(old, new);
        } else {
            self.transport_changed(old.swap_bytes(), new.swap_bytes());
        }
        true
    }

    /// Replaces the TTL or hop limit.
    #[inline]
    pub fn set_ttl(&mut self, ttl: u8) {
        let (old, new) = self.replace(self.ttl_at(), &[ttl]);
        self.network_changed(old, new);
    }

    /// Replaces DSCP and ECN.
    pub fn set_traffic_class(&mut self, class: u8) {
        let at = self.layout.network;
        let shift = self.traffic_class_shift();
        let first = word(self.bytes.as_ref(), at) & !(0xff << shift) | u16::from(class) << shift;
        let (old, new) = self.replace(at, &first.to_be_bytes());
        self.network_changed(old, new);
    }

    /// Overwrites a part of the payload. Fails, and writes nothing, if `data` would not fit.
    #[inline]
    pub fn write_payload(&mut self, offset: usize, data: &[u8]) -> Result<(), Malformed> {
        if offset.saturating_add(data.len()) > self.payload().len() {
            return Err(Malformed::Truncated);
        }
        let (old, new) = self.replace(self.layout.payload + offset, data);
        if self.inner_checksum_at().is_some() {
            // Finishing the inner checksum cancels some of the change, so an incremental update is wrong.
            if self.transport_checksum_at().is_some() {
                self.write_transport_checksum();
            }
        } else if offset.is_multiple_of(2) {
            self.transport_changed(old, new);
        } else {
            self.transport_changed(old.swap_bytes(), new.swap_bytes());
        }
        Ok(())
    }

    /// Recomputes the checksums, after edits that bypassed the setters. An unfinished checksum
    /// stays unfinished. The checksum of a tunnel around it becomes right once the inner one is
    /// finished.
    pub fn recompute_checksums(&mut self) {
        let unfinished_at = if self.unfinished() { self.layout.checksum_at() } else { None };
        let frame = self.bytes.as_mut();
        self.layout.write_ip_checksum(frame);
        match unfinished_at {
            Some(at) => put(frame, at, self.layout.pseudo_header(frame)),
            None => self.write_transport_checksum(),
        }
    }

    /// Computes the transport checksum over the bytes as they will be on the wire.
    fn write_transport_checksum(&mut self) {
        let inner_at = self.inner_checksum_at();
        let frame = self.bytes.as_mut();
        let Some(inner_at) = inner_at else { return self.layout.write_transport_checksum(frame) };
        let unfinished = word(frame, inner_at);
        // This cannot fail, since the field is inside the frame.
        let _ = self.offload.finish(frame);
        self.layout.write_transport_checksum(frame);
        put(frame, inner_at, unfinished);
    }

    /// Writes `data`, and returns the sums of the old and the new bytes.
    #[inline]
    fn replace(&mut self, at: usize, data: &[u8]) -> (u16, u16) {
        let field = &mut self.bytes.as_mut()[at..at + data.len()];
        let old = checksum::sum(field);
        field.copy_from_slice(data);
        (old, checksum::sum(data))
    }

    /// Updates the IPv4 header checksum for bytes whose sum went from `old` to `new`.
    #[inline]
    fn network_changed(&mut self, old: u16, new: u16) {
        if !self.layout.ipv6 {
            let frame = self.bytes.as_mut();
            let at = self.layout.network + 10;
            put(frame, at, checksum::update(word(frame, at), old, new));
        }
    }

    /// Updates the transport checksum likewise, unless it is absent or unfinished.
    #[inline]
    fn transport_changed(&mut self, old: u16, new: u16) {
        if let Some(at) = self.transport_checksum_at()
            && !self.unfinished()
        {
            let udp = self.protocol() == protocol::UDP;
            let frame = self.bytes.as_mut();
            let updated = checksum::update(word(frame, at), old, new);
            put(frame, at, if udp { checksum::nonzero(updated) } else { updated });
        }
    }
}
