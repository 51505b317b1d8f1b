//! Putting Ethernet frames into UDP and taking them out again, as VXLAN and Geneve do.

use super::Context;
use crate::frame::{HOP_LIMIT, set_lengths};
use crate::{Batch, EditError, Frame};
use netslice_wire::header::{Ethernet, Ipv4, Ipv6, Tcp, Udp};
use netslice_wire::{Offload, Packet, Segments, checksum, ether_type, protocol};
use std::net::{IpAddr, SocketAddr};

/// The ECN field of the traffic class, and three of its values (RFC 3168 §5).
const ECN: u8 = 0b11;
const NOT_ECN_CAPABLE: u8 = 0b00;
const ECT_1: u8 = 0b01;
const CONGESTION_EXPERIENCED: u8 = 0b11;

impl Context {
    /// Wraps `frame` in `header` and in a UDP datagram, and appends it to `out`. The outer Ethernet
    /// addresses are zero, and left to a [`Neighbour`](crate::Neighbour).
    ///
    /// It is right in any offload state, and a super-frame stays one. The outer header has a UDP
    /// checksum and the inner packet's ECN field. With ends of two families, the frame is dropped as
    /// `other_family`.
    pub fn push_udp(
        &mut self,
        mut frame: Frame,
        (source, destination): (SocketAddr, SocketAddr),
        header: &[u8],
        out: &mut Batch,
    ) {
        let first = out.len();
        if frame.offload().segment_size().is_none() || prepare_super_frame(&mut frame) {
            out.push(frame);
        } else {
            self.finish_offloads(frame, out);
        }
        let packets: usize = out[first..].iter().map(|frame| frame.on_wire().packets).sum();
        let mut id = self.ip_ids.take(packets);
        self.keep_or_discard(out, first, |frame| {
            encapsulate(frame, source, destination, header, id)?;
            id = id.wrapping_add(1);
            Ok(())
        });
    }

    /// Appends the Ethernet frame that a UDP datagram carries to `out`.
    ///
    /// `read_header` gets the datagram, and returns the length of the tunnel's header at the start of its
    /// payload, or the reason to drop it. Datagrams that GRO has joined are taken one by one, and a
    /// super-frame inside the tunnel stays one. A mark of congestion is passed inwards (RFC 6040).
    pub fn pop_udp(
        &mut self,
        frame: Frame,
        out: &mut Batch,
        mut read_header: impl FnMut(&Packet<&[u8]>) -> Result<usize, &'static str>,
    ) {
        let first = out.len();
        let is_joined = Segments::new(&frame, frame.offload()).is_ok_and(|it| !it.is_tunnelled());
        if is_joined {
            self.finish_offloads(frame, out);
        } else {
            out.push(frame);
        }
        self.keep_or_discard(out, first, |frame| decapsulate(frame, &mut read_header));
    }

    /// Drops those of `frames[first..]` for which `edit` gives a reason.
    fn keep_or_discard(
        &mut self,
        frames: &mut Batch,
        first: usize,
        mut edit: impl FnMut(&mut Frame) -> Result<(), &'static str>,
    ) {
        let mut index = first;
        while let Some(frame) = frames.get_mut(index) {
            match edit(frame) {
                Ok(()) => index += 1,
                Err(reason) => self.discard(frames.0.remove(index), reason),
            }
        }
    }
}

/// Gives a super-frame the unfinished checksum by which its packet is found inside a tunnel. Returns false
/// for one that could not be found there.
fn prepare_super_frame(frame: &mut Frame) -> bool {
    let offload = frame.offload();
    let Ok(packet) = frame.packet() else { return false };
    let transport = packet.transport_offset();
    let fixed_len = if packet.ipv6().is_some() { Ipv6::LEN } else { Ipv4::LEN };
    if packet.ports().is_none() || transport != packet.network_offset() + fixed_len {
        return false;
    }
    if let Some((start, _)) = offload.checksum() {
        return start == transport;
    }
    let field = if packet.tcp().is_some() { Tcp::CHECKSUM_AT } else { Udp::CHECKSUM_AT };
    let size = offload.segment_size().unwrap_or(0) as u16;
    let Ok(start) = u16::try_from(transport) else { return false };
    frame.truncate(packet.payload_offset() + packet.payload().len());
    frame.set_offload(Offload::unfinished(start, field as u16).with_segment_size(size));
    frame.packet_mut().map(|mut packet| packet.recompute_checksums()).is_ok()
}

fn encapsulate(
    frame: &mut Frame,
    source: SocketAddr,
    destination: SocketAddr,
    header: &[u8],
    id: u16,
) -> Result<(), &'static str> {
    let ecn = frame.packet().map_or(0, |packet| packet.traffic_class() & ECN);
    let transport = Ethernet::LEN + if source.is_ipv6() { Ipv6::LEN } else { Ipv4::LEN };
    let udp_len = Udp::LEN + header.len() + frame.len();
    let is_super_frame = frame.offload().segment_size().is_some();
    if !is_super_frame && transport + udp_len > usize::from(u16::MAX) {
        return Err(EditError::NoRoom.reason());
    }
    let headers = frame.prepend(transport + Udp::LEN + header.len());
    let (link, rest) = headers.map_err(|_| EditError::NoRoom.reason())?.split_at_mut(Ethernet::LEN);
    let (network, rest) = rest.split_at_mut(transport - Ethernet::LEN);
    let (kind, pseudo_header) = match (source.ip(), destination.ip()) {
        (IpAddr::V4(from), IpAddr::V4(to)) => {
            let mut ip = Ipv4::default();
            ip.set_version_and_len(0x45).set_traffic_class(ecn).set_id(id).set_ttl(HOP_LIMIT);
            ip.set_total_len((Ipv4::LEN + udp_len).try_into().unwrap_or(0));
            ip.set_protocol(protocol::UDP).set_source(from).set_destination(to);
            network.copy_from_slice(ip.set_checksum(!checksum::sum(ip.bytes())).bytes());
            let sum = checksum::pseudo_header(&from.octets(), &to.octets(), protocol::UDP, udp_len);
            (ether_type::IPV4, sum)
        }
        (IpAddr::V6(from), IpAddr::V6(to)) => {
            let mut ip = Ipv6::default();
            ip.set_version_class_label(6 << 28 | u32::from(ecn) << 20).set_hop_limit(HOP_LIMIT);
            ip.set_next_header(protocol::UDP).set_source(from).set_destination(to);
            network.copy_from_slice(ip.bytes());
            let sum = checksum::pseudo_header(&from.octets(), &to.octets(), protocol::UDP, udp_len);
            (ether_type::IPV6, sum)
        }
        _ => return Err("other_family"),
    };
    link.copy_from_slice(Ethernet::default().set_ether_type(kind).bytes());
    let mut udp = Udp::default();
    udp.set_source_port(source.port()).set_destination_port(destination.port());
    // A super-frame keeps this sum in the field, and each segment gets its own checksum.
    rest[..Udp::LEN].copy_from_slice(udp.set_checksum(checksum::nonzero(pseudo_header)).bytes());
    rest[Udp::LEN..].copy_from_slice(header);
    set_lengths(frame, Ethernet::LEN, Some(transport));
    if !is_super_frame {
        let finished = checksum::nonzero(!sum_on_wire(frame, transport));
        frame[transport + Udp::CHECKSUM_AT..][..2].copy_from_slice(&finished.to_be_bytes());
    }
    frame.forget_flow_hash();
    Ok(())
}

/// The sum of the bytes from `from` on, as they will be once an inner checksum is finished.
///
/// The finished part then sums to the complement of what its field holds now, so it need not be read. Linux
/// calls this local checksum offload.
fn sum_on_wire(frame: &mut Frame, from: usize) -> u16 {
    let offload = frame.offload();
    if let Some((start, offset)) = offload.checksum()
        && (start - from).is_multiple_of(2)
        && let Some(&field) = frame.get(start + offset..).and_then(|rest| rest.first_chunk())
    {
        return checksum::add(checksum::sum(&frame[from..start]), !u16::from_be_bytes(field));
    }
    let finished = offload.finish(frame).unwrap_or_default();
    frame.set_offload(finished);
    checksum::sum(&frame[from..])
}

fn decapsulate(
    frame: &mut Frame,
    read_header: &mut impl FnMut(&Packet<&[u8]>) -> Result<usize, &'static str>,
) -> Result<(), &'static str> {
    let packet = frame.packet().map_err(|fault| fault.reason())?;
    if packet.is_fragment() {
        return Err(EditError::Fragment.reason());
    }
    let udp = packet.udp().ok_or("not_udp")?;
    // A tunnel may leave out the checksum also over IPv6 (RFC 6935).
    let has_none = udp.checksum() == 0 && packet.ipv6().is_some();
    if !has_none && !packet.checksums_are_valid() {
        return Err("bad_checksum");
    }
    let len = packet.payload().len();
    // A super-frame may leave its length to each segment.
    if frame.offload().segment_size().is_none() && usize::from(udp.total_len()) != Udp::LEN + len {
        return Err("bad_header");
    }
    let header_len = read_header(&packet)?;
    if len.saturating_sub(header_len) < Ethernet::LEN {
        return Err("truncated");
    }
    let outer_ecn = packet.traffic_class() & ECN;
    let payload = packet.payload_offset();
    frame.truncate(payload + len);
    frame.trim_front(payload + header_len);
    frame.forget_flow_hash();
    if matches!(outer_ecn, ECT_1 | CONGESTION_EXPERIENCED)
        && let Ok(mut inner) = frame.packet_mut()
    {
        // The table of RFC 6040 §4.2. Only a loss tells a sender without ECN of congestion.
        let class = inner.traffic_class();
        match (class & ECN, outer_ecn) {
            (NOT_ECN_CAPABLE, CONGESTION_EXPERIENCED) => return Err("congestion"),
            (NOT_ECN_CAPABLE | CONGESTION_EXPERIENCED, _) => {}
            _ => inner.set_traffic_class(class & !ECN | outer_ecn),
        }
    }
    Ok(())
}
