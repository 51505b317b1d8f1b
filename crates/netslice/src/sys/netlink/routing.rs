//! Routes and neighbours over rtnetlink, a message at a time, since there may be millions.

use super::{Netlink, messages, retry_interrupted};
use netlink_packet_core::{NLM_F_CREATE, NLM_F_DUMP};
use netlink_packet_route::RouteNetlinkMessage as Message;
use netlink_packet_route::neighbour::{NeighbourAttribute, NeighbourFlags, NeighbourMessage};
use netlink_packet_route::route::RouteMessage;
use netlink_sys::protocols::{NETLINK_NETFILTER, NETLINK_ROUTE};
use netlink_sys::{Socket, SocketAddr};
use rustix::net::sockopt;
use std::io;
use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd};

const RTNLGRP_NEXTHOP: u32 = 32;
/// The socket has room for about 20,000 notifications.
const RECEIVE_BUFFER: usize = 8 << 20;
const MAX_DATAGRAMS_PER_READ: usize = 4096;

impl Netlink {
    /// Calls `each` with the type and payload of every neighbour and route. An entry that changes
    /// meanwhile may appear in its old state, in its new state, or twice.
    pub fn dump_routing(&mut self, mut each: impl FnMut(u16, &[u8])) -> io::Result<()> {
        for query in [
            Message::GetNeighbour(NeighbourMessage::default()),
            Message::GetRoute(RouteMessage::default()),
        ] {
            retry_interrupted(|| self.request_each(query.clone(), NLM_F_DUMP, &mut each))?;
        }
        Ok(())
    }

    /// Marks a neighbour as used (`NTF_USE`), which starts ARP or neighbour discovery if necessary.
    pub fn use_neighbour(&mut self, device: u32, address: IpAddr) -> io::Result<()> {
        let mut neighbour = NeighbourMessage::default();
        neighbour.header.family = super::edit::family(address);
        neighbour.header.ifindex = device;
        neighbour.header.flags = NeighbourFlags::Use;
        neighbour.attributes.push(NeighbourAttribute::Destination(match address {
            IpAddr::V4(address) => address.into(),
            IpAddr::V6(address) => address.into(),
        }));
        self.execute(Message::NewNeighbour(neighbour), NLM_F_CREATE)
    }
}

/// What a [`Subscription::read`] has left in the socket.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Backlog {
    Empty,
    /// The read stopped at its limit, so more may be waiting.
    Remaining,
    /// The socket overran, and the kernel dropped notifications.
    Overrun,
}

/// A subscription whose notifications are read one by one.
#[derive(Debug)]
pub struct Subscription {
    socket: Socket,
    buffer: Vec<u8>,
}

impl Subscription {
    /// Subscribes to changes of devices, addresses, routes and neighbours.
    pub fn to_routing() -> io::Result<Self> {
        let addresses = libc::RTMGRP_LINK | libc::RTMGRP_IPV4_IFADDR | libc::RTMGRP_IPV6_IFADDR;
        let routing = libc::RTMGRP_NEIGH | libc::RTMGRP_IPV4_ROUTE | libc::RTMGRP_IPV6_ROUTE;
        let mut socket = Socket::new(NETLINK_ROUTE)?;
        socket.bind(&SocketAddr::new(0, (addresses | routing) as u32))?;
        socket.add_membership(RTNLGRP_NEXTHOP)?;
        Self::of(socket)
    }

    pub fn to_nftables() -> io::Result<Self> {
        let mut socket = Socket::new(NETLINK_NETFILTER)?;
        socket.bind_auto()?;
        socket.add_membership(libc::NFNLGRP_NFTABLES as u32)?;
        Self::of(socket)
    }

    fn of(socket: Socket) -> io::Result<Self> {
        socket.set_non_blocking(true)?;
        sockopt::set_socket_recv_buffer_size_force(&socket, RECEIVE_BUFFER)
            .or_else(|_| sockopt::set_socket_recv_buffer_size(&socket, RECEIVE_BUFFER))?;
        Ok(Subscription { socket, buffer: vec![0; 1 << 16] })
    }

    /// Calls `each` with the type, flags and payload of the waiting notifications, up to a limit.
    pub fn read(&mut self, mut each: impl FnMut(u16, u16, &[u8])) -> Backlog {
        for _ in 0..MAX_DATAGRAMS_PER_READ {
            let datagram = match rustix::io::read(&self.socket, &mut self.buffer[..]) {
                Ok(len) => &self.buffer[..len],
                Err(rustix::io::Errno::NOBUFS) => return Backlog::Overrun,
                Err(_) => return Backlog::Empty,
            };
            for message in messages(datagram) {
                each(message.message_type(), message.flags(), message.payload());
            }
        }
        Backlog::Remaining
    }
}

impl AsFd for Subscription {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
