//! The SYNs that the [`Split`](crate::gateway::Split) stage sends to the proxy.
//!
//! Each is a whole frame. The stage has replaced the start of its Ethernet header with the side
//! that it came from (one byte) and its tunnel's mark (four bytes).

use crate::gateway::WAN;
use netslice::wire::header::Tcp;
use netslice::wire::icmp::{Complaint, Problem};
use netslice::wire::{Builder, Packet};
use rustix::io::Errno;
use std::io;
use std::net::SocketAddr;

/// The 4-tuple of a connection.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Endpoints {
    pub client: SocketAddr,
    pub server: SocketAddr,
}

/// The endpoints of a SYN whose checksums are right.
pub fn endpoints(syn: &[u8]) -> Option<Endpoints> {
    let packet = Packet::parse(syn).ok().filter(Packet::checksums_are_valid)?;
    let (from, to) = packet.ports()?;
    Some(Endpoints {
        client: (packet.source(), from).into(),
        server: (packet.destination(), to).into(),
    })
}

pub fn came_from_wan(syn: &[u8]) -> bool {
    syn.first() == Some(&(WAN as u8))
}

pub fn traffic_class(syn: &[u8]) -> u8 {
    Packet::parse(syn).map_or(0, |packet| packet.traffic_class())
}

pub fn tunnel_mark(syn: &[u8]) -> u32 {
    syn.get(1..).and_then(<[u8]>::first_chunk).copied().map_or(0, u32::from_be_bytes)
}

/// The reset or ICMP error that the client would have got, had its own SYN met `error`.
pub fn refusal(
    syn: &[u8],
    Endpoints { client, server }: Endpoints,
    error: &io::Error,
) -> Option<Vec<u8>> {
    let problem = match Errno::from_io_error(error)? {
        Errno::CONNREFUSED | Errno::CONNRESET | Errno::MFILE => {
            let next = Packet::parse(syn).ok()?.tcp()?.sequence().wrapping_add(1);
            let reset = Builder::tcp(server, client, Tcp::RST | Tcp::ACK).sequence(0, next);
            return Some(reset.build());
        }
        Errno::NETUNREACH => Problem::NoRoute,
        Errno::HOSTUNREACH => Problem::NoNeighbour,
        Errno::ACCESS => Problem::Prohibited,
        _ => return None,
    };
    let complaint = Complaint::about(syn, problem)?;
    let mut frame = vec![0; complaint.frame_len()];
    complaint.write(server.ip(), 0, &mut frame);
    Some(frame)
}
