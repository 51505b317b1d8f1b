//! Edits that change a packet's length, and turning a packet into its reply. All are made in place.
#![deny(unsafe_code)]

use super::{Frame, NoRoom};
use netslice_wire::header::{Ethernet, Ipv4, Ipv6, Tcp, Udp};
use netslice_wire::{Malformed, Offload, Packet, TcpOption, protocol};
use std::fmt;
use std::net::IpAddr;
use std::ops::Range;

/// The TTL or hop limit of the packets that we originate.
pub const HOP_LIMIT: u8 = 64;
/// The types of an echo request and its reply, in ICMP and in ICMPv6.
const ECHO: [(u8, u8); 2] = [(8, 0), (128, 129)];

/// Why a packet could not be edited as asked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum EditError {
    /// The frame is not well-formed IP.
    Malformed(Malformed),
    /// The packet is only a part of its datagram.
    Fragment,
    /// The frame stands for several packets, each of which would need its own edit.
    SuperFrame,
    /// The edit does not apply to the packet's protocol.
    WrongProtocol,
    /// A reply would come from a group's address, or go to one.
    NotUnicast,
    /// The result would not fit the frame's buffer, or a length field.
    NoRoom,
}

impl EditError {
    /// A name to count drops under.
    pub fn reason(self) -> &'static str {
        match self {
            EditError::Malformed(fault) => fault.reason(),
            EditError::Fragment => "fragment",
            EditError::SuperFrame => "super_frame",
            EditError::WrongProtocol => "wrong_protocol",
            EditError::NotUnicast => "not_unicast",
            EditError::NoRoom => "no_room",
        }
    }
}

impl From<Malformed> for EditError {
    fn from(fault: Malformed) -> Self {
        EditError::Malformed(fault)
    }
}

impl From<NoRoom> for EditError {
    fn from(_: NoRoom) -> Self {
        EditError::NoRoom
    }
}

impl fmt::Display for EditError {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(match self {
            EditError::Malformed(fault) => return fault.fmt(out),
            EditError::Fragment => "the packet is a fragment",
            EditError::SuperFrame => "the frame is a super-frame",
            EditError::WrongProtocol => "the packet is of another protocol",
            EditError::NotUnicast => "the packet is from or to a group address",
            EditError::NoRoom => "the packet would be too long",
        })
    }
}

impl std::error::Error for EditError {}

/// Where the parts of a packet lie in its frame.
#[derive(Clone, Copy)]
struct Offsets {
    network: usize,
    transport: usize,
    payload: usize,
    end: usize,
    protocol: u8,
}

/// Makes the IP header at `network` say that its packet ends with `frame`, and likewise a UDP header at
/// `udp`. A length that its field cannot hold is written as zero, as with TSO.
pub fn set_lengths(frame: &mut [u8], network: usize, udp: Option<usize>) {
    let field = |len: usize| u16::try_from(len).unwrap_or(0);
    let packet = &mut frame[network..];
    let len = packet.len();
    if packet[0] >> 4 == 6 {
        Ipv6::view_mut(packet).map(|ip| ip.set_payload_len(field(len - Ipv6::LEN)));
    } else {
        Ipv4::view_mut(packet).map(|ip| ip.set_total_len(field(len)));
    }
    if let Some(at) = udp {
        let len = frame.len() - at;
        Udp::view_mut(&mut frame[at..]).map(|udp| udp.set_total_len(field(len)));
    }
}

fn is_unicast(address: IpAddr) -> bool {
    !address.is_multicast() && !address.is_unspecified() && address != IpAddr::from([255; 4])
}

impl Frame {
    /// Turns a UDP datagram, a TCP segment or an echo request into its reply, which has `len` bytes of
    /// payload.
    ///
    /// Addresses and ports are exchanged, VLAN tags stay, and options go. A TCP reply acknowledges the
    /// segment, and has only the ACK flag until [`Packet::edit_tcp`] sets others. `write` gets the
    /// new payload, which begins with the request's and is zero beyond that. The checksums are right
    /// afterwards. After an error the frame is as it was.
    ///
    /// ```
    /// use netslice::{Context, Frame};
    ///
    /// fn answer(mut frame: Frame, cx: &mut Context) {
    ///     match frame.reply(4, |payload| payload.copy_from_slice(b"pong")) {
    ///         Ok(()) => cx.send(cx.input(), frame),
    ///         Err(error) => cx.discard(frame, error.reason()),
    ///     }
    /// }
    /// ```
    pub fn reply(&mut self, len: usize, write: impl FnOnce(&mut [u8])) -> Result<(), EditError> {
        let at = self.offsets()?;
        let packet = self.packet()?;
        let flow = packet.flow();
        let (request, answer) = ECHO[usize::from(flow.source().is_ipv6())];
        let icmp = if flow.source().is_ipv6() { protocol::ICMPV6 } else { protocol::ICMP };
        let is_echo = at.protocol == icmp && self[at.transport] == request;
        if !is_echo && packet.ports().is_none() {
            return Err(EditError::WrongProtocol);
        }
        if self.offload().segment_size().is_some() && at.protocol != protocol::TCP {
            return Err(EditError::SuperFrame);
        }
        let is_to_group = self[0] & 1 != 0;
        if is_to_group || ![packet.source(), packet.destination()].into_iter().all(is_unicast) {
            return Err(EditError::NotUnicast);
        }

        self.finish_inner_checksum(at);
        self.resize_payload(at, len)?;
        write(&mut self[at.payload..]);
        let mut header = &mut self[at.transport..at.payload];
        if is_echo {
            header[0] = answer;
        } else {
            header[..4].rotate_left(2);
        }
        if at.protocol == protocol::TCP {
            header = &mut header[..Tcp::LEN];
            acknowledge(header, at.end - at.payload);
        }
        let header_len = header.len();
        self.splice(at.transport + header_len..at.payload, 0)?;
        let ip_len = self.reverse_ip_header(at);
        self.splice(at.network + ip_len..at.transport, 0)?;
        Ethernet::view_mut(self).map(Ethernet::swap_addresses);
        self.set_offload(Offload::NONE);
        self.finish_edit(Offsets { transport: at.network + ip_len, ..at })
    }

    /// Replaces the payload of a packet with `len` bytes. `write` gets them as for [`reply`](Self::reply).
    pub fn set_payload(
        &mut self,
        len: usize,
        write: impl FnOnce(&mut [u8]),
    ) -> Result<(), EditError> {
        let at = self.offsets()?;
        if self.offload().segment_size().is_some() {
            return Err(EditError::SuperFrame);
        }
        self.finish_inner_checksum(at);
        self.resize_payload(at, len)?;
        write(&mut self[at.payload..]);
        self.set_offload(Offload::NONE);
        self.finish_edit(at)
    }

    /// Replaces all options of a TCP header. [`Packet::tcp_options`] reads them.
    pub fn set_tcp_options(&mut self, options: &[TcpOption<'_>]) -> Result<(), EditError> {
        let at = self.offsets()?;
        if at.protocol != protocol::TCP {
            return Err(EditError::WrongProtocol);
        }
        let mut room = [0; TcpOption::MAX_LEN];
        let bytes = TcpOption::write_all(options, &mut room).ok_or(EditError::NoRoom)?;
        let start = at.transport + Tcp::LEN;
        check_ip_len(start - at.network + bytes.len() + at.end - at.payload)?;
        self.splice(start..at.payload, bytes.len())?;
        self.truncate(start + bytes.len() + at.end - at.payload);
        self[start..][..bytes.len()].copy_from_slice(bytes);
        let words = ((Tcp::LEN + bytes.len()) / 4) as u8;
        if let Some(tcp) = Tcp::view_mut(&mut self[at.transport..]) {
            tcp.set_data_offset(words << 4 | tcp.data_offset() & 0x0f);
        }
        self.finish_edit(at)
    }

    fn offsets(&self) -> Result<Offsets, EditError> {
        let packet: Packet<&[u8]> = self.packet()?;
        if packet.is_fragment() {
            return Err(EditError::Fragment);
        }
        Ok(Offsets {
            network: packet.network_offset(),
            transport: packet.transport_offset(),
            payload: packet.payload_offset(),
            end: packet.payload_offset() + packet.payload().len(),
            protocol: packet.protocol(),
        })
    }

    /// A payload that is kept may be a tunnel's, with a checksum that nobody would finish after the edit.
    fn finish_inner_checksum(&mut self, at: Offsets) {
        let offload = self.offload();
        if offload.segment_size().is_none()
            && offload.checksum().is_some_and(|(start, _)| start != at.transport)
        {
            let finished = offload.finish(self).unwrap_or_default();
            self.set_offload(finished);
        }
    }

    /// Ends the frame after `len` bytes of payload. Those that are new are zero.
    fn resize_payload(&mut self, at: Offsets, len: usize) -> Result<(), EditError> {
        check_ip_len(len.saturating_add(at.payload - at.network))?;
        let end = at.payload + len;
        self.append(end.saturating_sub(self.len()))?;
        self.truncate(end);
        self[at.end.min(end)..].fill(0);
        Ok(())
    }

    /// Makes `range` of the headers `len` bytes long, by moving what is before it. The offload state
    /// stays as it is.
    fn splice(&mut self, range: Range<usize>, len: usize) -> Result<(), NoRoom> {
        let offload = self.offload();
        if let Some(more) = len.checked_sub(range.len()) {
            self.prepend(more)?;
            self.copy_within(more..more + range.start, 0);
        } else {
            let fewer = range.len() - len;
            self.copy_within(..range.start, fewer);
            self.trim_front(fewer);
        }
        self.set_offload(offload);
        Ok(())
    }

    /// Rewrites the fixed IP header for a reply without options, and returns its length.
    fn reverse_ip_header(&mut self, at: Offsets) -> usize {
        let header = &mut self[at.network..at.transport];
        if header[0] >> 4 == 6
            && let Some(ip) = Ipv6::view_mut(header)
        {
            let request = *ip;
            ip.set_version_class_label(6 << 28).set_next_header(at.protocol);
            ip.set_hop_limit(HOP_LIMIT);
            ip.set_source(request.destination()).set_destination(request.source());
            return Ipv6::LEN;
        }
        if let Some(ip) = Ipv4::view_mut(header) {
            let request = *ip;
            ip.set_version_and_len(0x45).set_traffic_class(0).set_ttl(HOP_LIMIT);
            ip.set_source(request.destination()).set_destination(request.source());
        }
        Ipv4::LEN
    }

    /// Brings the lengths and the checksums up to date.
    fn finish_edit(&mut self, at: Offsets) -> Result<(), EditError> {
        set_lengths(self, at.network, (at.protocol == protocol::UDP).then_some(at.transport));
        self.packet_mut()?.recompute_checksums();
        Ok(())
    }
}

fn check_ip_len(len: usize) -> Result<(), EditError> {
    if len <= usize::from(u16::MAX) { Ok(()) } else { Err(EditError::NoRoom) }
}

/// Makes a TCP header, which came with `len` bytes of data, the acknowledgment of itself.
fn acknowledge(header: &mut [u8], len: usize) {
    let Some(tcp) = Tcp::view_mut(header) else { return };
    // SYN and FIN each take a sequence number (RFC 9293 §3.4).
    let consumed = len as u32 + (tcp.flags() & (Tcp::SYN | Tcp::FIN)).count_ones();
    let next = tcp.sequence().wrapping_add(consumed);
    let sequence = if tcp.flags() & Tcp::ACK != 0 { tcp.acknowledgment() } else { 0 };
    tcp.set_sequence(sequence).set_acknowledgment(next);
    tcp.set_data_offset(5 << 4).set_flags(Tcp::ACK).set_window(u16::MAX).set_urgent(0);
}
