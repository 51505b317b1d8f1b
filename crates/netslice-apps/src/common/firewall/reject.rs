//! The `reject` statement: the ICMP error or the TCP reset that answers a packet.

use super::packet::Packet;
use super::tracker::has_valid_checksum;
use netslice::kernel::nftables::Rejection;
use netslice::wire::header::{Ethernet, Ipv4, Ipv6, Tcp};
use netslice::wire::icmp::{Complaint, Problem};
use netslice::wire::{self, ether_type, protocol};
use netslice::{Context, Frame};
use std::net::IpAddr;

const TTL: u8 = 64;
pub const MAX_RESET_LEN: usize = Ethernet::LEN + Ipv6::LEN + Tcp::LEN;

/// The answer to `frame`, if the standards allow one. An ICMP error comes from `own_address`. The
/// Ethernet addresses are those of `frame`, exchanged.
pub fn answer(
    frame: &Frame,
    rejection: Rejection,
    own_address: IpAddr,
    cx: &mut Context,
) -> Option<Frame> {
    let packet = Packet::read(frame, 0)?;
    let is_whole = packet.fragment_header.is_none();
    if is_whole && frame.offload().checksum().is_none() && !has_valid_checksum(&packet) {
        return None;
    }
    let mut answer = match rejection {
        Rejection::Reset => {
            let mut buffer = [0; MAX_RESET_LEN];
            let bytes = write_reset(&packet, &mut buffer)?;
            let mut reset = cx.alloc_like(frame, bytes.len())?;
            reset.copy_from_slice(bytes);
            reset
        }
        Rejection::Unreachable(codes) => {
            let problem = Problem::Rejected(codes[usize::from(packet.is_ipv6)]);
            let complaint = Complaint::about(frame, problem)?;
            let mut error = cx.alloc_like(frame, complaint.frame_len())?;
            complaint.write(own_address, 0, &mut error);
            error
        }
    };
    answer[..6].copy_from_slice(&frame[6..12]);
    answer[6..12].copy_from_slice(&frame[..6]);
    Some(answer)
}

/// Writes the frame of a reset, as RFC 9293 §3.10.7.1 has it for a closed port.
pub fn write_reset<'out>(
    packet: &Packet<'_>,
    out: &'out mut [u8; MAX_RESET_LEN],
) -> Option<&'out [u8]> {
    if packet.protocol() != protocol::TCP {
        return None;
    }
    let segment = Tcp::view(packet.transport)?;
    if segment.flags() & Tcp::RST != 0 {
        return None;
    }
    let mut tcp = Tcp::default();
    tcp.set_source_port(segment.destination_port()).set_destination_port(segment.source_port());
    tcp.set_data_offset(5 << 4);
    if segment.flags() & Tcp::ACK != 0 {
        tcp.set_sequence(segment.acknowledgment()).set_flags(Tcp::RST);
    } else {
        let data = packet.transport.len().checked_sub(segment.header_len())? as u32;
        let len = data + (segment.flags() & (Tcp::SYN | Tcp::FIN)).count_ones();
        tcp.set_acknowledgment(segment.sequence().wrapping_add(len)).set_flags(Tcp::RST | Tcp::ACK);
    }

    let mut ipv4 = Ipv4::default();
    let mut ipv6 = Ipv6::default();
    let (kind, ip) = match (packet.destination(), packet.source()) {
        (IpAddr::V4(from), IpAddr::V4(to)) => {
            ipv4.set_version_and_len(0x45).set_total_len((Ipv4::LEN + Tcp::LEN) as u16);
            ipv4.set_fragment(Ipv4::DONT_FRAGMENT).set_ttl(TTL).set_protocol(protocol::TCP);
            (ether_type::IPV4, ipv4.set_source(from).set_destination(to).bytes())
        }
        (IpAddr::V6(from), IpAddr::V6(to)) => {
            ipv6.set_version_class_label(6 << 28).set_payload_len(Tcp::LEN as u16);
            ipv6.set_next_header(protocol::TCP).set_hop_limit(TTL);
            (ether_type::IPV6, ipv6.set_source(from).set_destination(to).bytes())
        }
        _ => return None,
    };
    let reset = &mut out[..Ethernet::LEN + ip.len() + Tcp::LEN];
    let (link, rest) = reset.split_at_mut(Ethernet::LEN);
    link.copy_from_slice(Ethernet::default().set_ether_type(kind).bytes());
    rest[..ip.len()].copy_from_slice(ip);
    rest[ip.len()..].copy_from_slice(tcp.bytes());
    wire::Packet::parse(&mut *reset).ok()?.recompute_checksums();
    Some(reset)
}
