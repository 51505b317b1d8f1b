//! What is counted of each packet, and of each flow.

use crate::common::conntrack::Network;
use crate::common::encapsulation::find_ip_through_pseudowire;
use netslice::wire::capture::LinkType;
use netslice::wire::header::{Ethernet, Ipv4, Ipv6};
use netslice::wire::{FlowKey, protocol};
use netslice::{Frame, Time};
use std::net::IpAddr;

/// These begin with two ports: TCP, UDP, DCCP, SCTP and UDP-Lite.
const WITH_PORTS: [u8; 5] = [protocol::TCP, protocol::UDP, 33, 132, 136];
const TCP_FLAGS_AT: usize = 13;

/// The packets of one flow since its last record.
#[derive(Clone, Copy, Debug)]
pub struct Counts {
    pub packets: u64,
    /// From the IP header on.
    pub bytes: u64,
    pub first: Time,
    pub last: Time,
    /// The index of the device that the first came from, or zero.
    pub device: u32,
    /// All flags that any of them had.
    pub tcp_flags: u8,
    /// That of the first.
    pub traffic_class: u8,
}

impl Counts {
    #[inline]
    pub fn add(&mut self, more: &Counts) {
        self.packets += more.packets;
        self.bytes += more.bytes;
        self.first = self.first.min(more.first);
        self.last = self.last.max(more.last);
        self.tcp_flags |= more.tcp_flags;
    }
}

/// The flow of a frame, and the frame as the counts of that flow. Returns `None` unless it has an IP header.
#[inline(always)]
pub fn measure(frame: &Frame, device: u32) -> Option<(FlowKey, Counts)> {
    let time = frame.timestamp();
    let mut counts = Counts {
        packets: 1,
        bytes: 0,
        first: time,
        last: time,
        device,
        tcp_flags: 0,
        traffic_class: 0,
    };
    let is_ethernet = frame.record().link_type == LinkType::ETHERNET;
    if !is_ethernet || frame.record().missing != 0 {
        return measure_unusual(frame, counts);
    }
    let packet = frame.packet().ok();
    let Some(packet) = packet.filter(|it| it.ports().is_some() && !it.is_fragment()) else {
        return measure_unusual(frame, counts);
    };
    let network = packet.network_offset();
    counts.bytes = (packet.payload_offset() + packet.payload().len() - network) as u64;
    count_segments(frame, network, &mut counts);
    counts.tcp_flags = packet.tcp().map_or(0, |tcp| tcp.flags());
    counts.traffic_class = packet.traffic_class();
    Some((packet.flow(), counts))
}

/// Counts a super-frame as its segments, each of which has `link_len` bytes before its IP header.
#[inline]
fn count_segments(frame: &Frame, link_len: usize, counts: &mut Counts) {
    if frame.offload().segment_size().is_some() {
        let size = frame.on_wire();
        counts.packets = size.packets as u64;
        counts.bytes = size.bytes.saturating_sub(size.packets * link_len) as u64;
    }
}

/// For packets without ports, behind other link headers, damaged, or cut short by a capture.
#[inline(never)]
fn measure_unusual(frame: &Frame, mut counts: Counts) -> Option<(FlowKey, Counts)> {
    let packet = frame.get(ip_offset(frame)?..)?;
    let (source, destination, next, stated_len): (IpAddr, IpAddr, _, _) = match packet.first()? >> 4
    {
        4 => {
            let ip = Ipv4::view(packet).filter(|ip| ip.header_len() >= Ipv4::LEN)?;
            counts.traffic_class = ip.traffic_class();
            (
                ip.source().into(),
                ip.destination().into(),
                ip.protocol(),
                usize::from(ip.total_len()),
            )
        }
        6 => {
            let ip = Ipv6::view(packet)?;
            counts.traffic_class = (ip.version_class_label() >> 20) as u8;
            let is_unstated = ip.payload_len() == 0 && packet.len() > usize::from(u16::MAX);
            let len = if is_unstated { 0 } else { Ipv6::LEN + usize::from(ip.payload_len()) };
            (ip.source().into(), ip.destination().into(), ip.next_header(), len)
        }
        _ => return None,
    };
    // Segmentation offload may leave the length to the NIC.
    let len =
        if stated_len == 0 { packet.len() + frame.record().missing as usize } else { stated_len };
    counts.bytes = len as u64;
    count_segments(frame, frame.len() - packet.len(), &mut counts);

    let network = Network::of_packet(packet);
    let protocol = network.as_ref().map_or(next, |network| network.protocol);
    let transport = network.filter(|it| !it.is_later_fragment()).map_or(&[][..], |it| it.transport);
    let (source_port, destination_port) = match *transport {
        [a, b, c, d, ..] if WITH_PORTS.contains(&protocol) => {
            (u16::from_be_bytes([a, b]), u16::from_be_bytes([c, d]))
        }
        // Collectors expect the type and the code here, as NetFlow has them.
        [kind, code, ..] if matches!(protocol, protocol::ICMP | protocol::ICMPV6) => {
            (0, u16::from_be_bytes([kind, code]))
        }
        _ => (0, 0),
    };
    if protocol == protocol::TCP {
        counts.tcp_flags = transport.get(TCP_FLAGS_AT).copied().unwrap_or(0);
    }
    Some((
        FlowKey::new(
            protocol,
            (source, source_port).into(),
            (destination, destination_port).into(),
        ),
        counts,
    ))
}

/// Where the IP header is in a packet of any link type that has one.
fn ip_offset(frame: &Frame) -> Option<usize> {
    /// Room for the Ethernet header, and for the tags and labels behind it.
    const LINK_HEADERS: usize = 128;
    let translation = frame.record().link_type.to_ethernet(frame)?;
    let Some(header) = translation.header else {
        return find_ip_through_pseudowire(frame);
    };
    let mut ethernet = [0; LINK_HEADERS];
    let bytes = header.iter().chain(&frame[translation.skip..]);
    let len = ethernet.iter_mut().zip(bytes).map(|(to, from)| *to = *from).count();
    Some(find_ip_through_pseudowire(&ethernet[..len])? - Ethernet::LEN + translation.skip)
}
