//! Routes and neighbours over rtnetlink, a message at a time, since there may be millions.

use super::{Netlink, messages};
use netlink_packet_core::{NLM_F_ACK, NLM_F_CREATE, NLM_F_DUMP};
use netlink_packet_route::RouteNetlinkMessage as Message;
use netlink_packet_route::neighbour::{NeighbourAttribute, NeighbourFlags, NeighbourMessage};
use netlink_packet_route::route::RouteMessage;
use netlink_sys::{Socket, SocketAddr, protocols::NETLINK_ROUTE};
use rustix::net::sockopt;
use std::io;
use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd};

const RTNLGRP_NEXTHOP: u32 = 32;
/// Room for about 20,000 changes.
const BUFFER: usize = 8 << 20;
const DATAGRAMS_AT_ONCE: usize = 4096;

impl Netlink {
    /// Calls `each` with the type and payload of every neighbour and route. What changes meanwhile
    /// may be shown as it was, as it is, or twice.
    pub fn dump_routing(&mut self, mut each: impl FnMut(u16, &[u8])) -> io::Result<()> {
        for query in [
            Message::GetNeighbour(NeighbourMessage::default()),
            Message::GetRoute(RouteMessage::default()),
        ] {
            loop {
                match self.request_each(query.clone(), NLM_F_DUMP, &mut each) {
                    Err(refusal) if refusal.error.kind() == io::ErrorKind::Interrupted => {}
                    result => break result.map_err(|refusal| refusal.error)?,
                }
            }
        }
        Ok(())
    }

    pub fn use_neighbour(&mut self, device: u32, address: IpAddr) -> io::Result<()> {
        let mut neighbour = NeighbourMessage::default();
        neighbour.header.family = super::edit::family(address);
        neighbour.header.ifindex = device;
        neighbour.header.flags = NeighbourFlags::Use;
        neighbour.attributes.push(NeighbourAttribute::Destination(match address {
            IpAddr::V4(address) => address.into(),
            IpAddr::V6(address) => address.into(),
        }));
        self.request(Message::NewNeighbour(neighbour), NLM_F_ACK | NLM_F_CREATE)
            .map(drop)
            .map_err(|no| no.error)
    }
}

/// The kernel's news of devices, addresses, routes and neighbours.
#[derive(Debug)]
pub struct Subscription(Socket, Vec<u8>);

impl Subscription {
    pub fn to_routing() -> io::Result<Self> {
        let addresses = libc::RTMGRP_LINK | libc::RTMGRP_IPV4_IFADDR | libc::RTMGRP_IPV6_IFADDR;
        let routing = libc::RTMGRP_NEIGH | libc::RTMGRP_IPV4_ROUTE | libc::RTMGRP_IPV6_ROUTE;
        let mut socket = Socket::new(NETLINK_ROUTE)?;
        socket.bind(&SocketAddr::new(0, (addresses | routing) as u32))?;
        socket.add_membership(RTNLGRP_NEXTHOP)?;
        socket.set_non_blocking(true)?;
        sockopt::set_socket_recv_buffer_size_force(&socket, BUFFER)
            .or_else(|_| sockopt::set_socket_recv_buffer_size(&socket, BUFFER))?;
        Ok(Subscription(socket, vec![0; 1 << 16]))
    }

    /// Calls `each` with the type, flags and payload of the messages that are waiting, up to a
    /// limit. Returns whether that was all of them, or `None` if the kernel has dropped some.
    pub fn read(&mut self, mut each: impl FnMut(u16, u16, &[u8])) -> Option<bool> {
        for _ in 0..DATAGRAMS_AT_ONCE {
            let datagram = match rustix::io::read(&self.0, &mut self.1[..]) {
                Ok(len) => &self.1[..len],
                Err(rustix::io::Errno::NOBUFS) => return None,
                Err(_) => return Some(true),
            };
            for message in messages(datagram) {
                each(message.message_type(), message.flags(), message.payload());
            }
        }
        Some(false)
    }
}

impl AsFd for Subscription {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
