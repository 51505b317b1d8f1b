//! The local routing table, and news of what the host takes as its own.

use super::{Netlink, attribute, messages};
use crate::sys::packet::Instruction;
use crate::sys::{errno, socket};
use netlink_packet_core::{parse_ip, parse_u32};
use netlink_packet_route::route::RouteMessage;
use netlink_packet_route::{AddressFamily, RouteNetlinkMessage as Message};
use netlink_sys::{Socket, SocketAddr, protocols::NETLINK_ROUTE};
use netslice_wire::Prefix;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::os::fd::{AsFd, BorrowedFd};

/// Destinations that the host takes as its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LocalRoute {
    pub prefix: Prefix,
    pub device: u32,
    pub is_broadcast: bool,
}

impl Netlink {
    /// Those of the calling thread's network namespace.
    pub fn local_routes() -> io::Result<Vec<LocalRoute>> {
        // Only a strict socket heeds the table, and the main one may hold a million routes.
        let mut netlink = Netlink::open()?;
        netlink.0.set_netlink_get_strict_chk(true)?;
        let mut routes = Vec::new();
        for family in [AddressFamily::Inet, AddressFamily::Inet6] {
            let mut query = RouteMessage::default();
            query.header.address_family = family;
            query.header.table = libc::RT_TABLE_LOCAL;
            match netlink.dump(&Message::GetRoute(query)) {
                Ok(replies) => routes.extend(replies.iter().filter_map(|reply| read_route(reply))),
                // A namespace has no such table before its first address.
                Err(error) if errno(&error) == libc::ENOENT => {}
                Err(error) => return Err(error),
            }
        }
        Ok(routes)
    }
}

fn read_route(payload: &[u8]) -> Option<LocalRoute> {
    let (&[family, len, _, _, table, _, _, kind, ..], rest) = payload.split_first_chunk::<12>()?;
    let anywhere: IpAddr = match i32::from(family) {
        libc::AF_INET => Ipv4Addr::UNSPECIFIED.into(),
        libc::AF_INET6 => Ipv6Addr::UNSPECIFIED.into(),
        _ => return None,
    };
    let is_own = matches!(kind, libc::RTN_LOCAL | libc::RTN_ANYCAST | libc::RTN_BROADCAST);
    if table != libc::RT_TABLE_LOCAL || !is_own {
        return None;
    }
    let network = match attribute(rest, libc::RTA_DST) {
        Some(address) => parse_ip(address).ok()?,
        None => anywhere,
    };
    Some(LocalRoute {
        prefix: Prefix::new(network, len)?,
        device: parse_u32(attribute(rest, libc::RTA_OIF)?).ok()?,
        is_broadcast: kind == libc::RTN_BROADCAST,
    })
}

/// Becomes readable when something changes in the kernel.
#[derive(Debug)]
pub struct Changes(Socket);

impl Changes {
    /// For these multicast groups of a netlink protocol.
    pub fn of_groups(protocol: isize, groups: &[u32]) -> io::Result<Self> {
        let mut socket = Socket::new(protocol)?;
        socket.bind_auto()?;
        groups.iter().try_for_each(|&group| socket.add_membership(group))?;
        socket.set_non_blocking(true)?;
        Ok(Changes(socket))
    }

    /// For links, addresses, local routes and IPv4 forwarding.
    pub fn subscribe() -> io::Result<Self> {
        let addresses = libc::RTMGRP_LINK | libc::RTMGRP_IPV4_IFADDR | libc::RTMGRP_IPV6_IFADDR;
        let routes = libc::RTMGRP_IPV4_ROUTE | libc::RTMGRP_IPV6_ROUTE;
        let mut socket = Socket::new(NETLINK_ROUTE)?;
        socket::set_filter(&socket, &without_other_tables())?;
        socket.bind(&SocketAddr::new(0, (addresses | routes) as u32))?;
        socket.add_membership(libc::RTNLGRP_IPV4_NETCONF)?;
        socket.set_non_blocking(true)?;
        Ok(Changes(socket))
    }

    /// Forgets the news. The caller reads the state afresh, so an overrun loses nothing.
    pub fn clear(&self) {
        self.take_any(|_| true);
    }

    /// Like [`clear`](Self::clear). Returns whether a message was of a type that `counts`, or was lost.
    pub fn take_any(&self, counts: impl Fn(u16) -> bool) -> bool {
        let mut has_any = false;
        loop {
            let datagram = match self.0.recv_from_full() {
                Ok((datagram, _)) => datagram,
                Err(error) if errno(&error) == libc::ENOBUFS => {
                    has_any = true;
                    continue;
                }
                Err(_) => return has_any,
            };
            for message in messages(&datagram) {
                has_any |= counts(message.message_type());
            }
        }
    }
}

/// A socket filter, so that the changes of a routing daemon wake nobody.
fn without_other_tables() -> [Instruction; 7] {
    const MESSAGE_TYPE: u32 = 4;
    const ROUTE_TABLE: u32 = 20;
    let plain = |code: u32, k| Instruction { code: code as u16, if_true: 0, if_false: 0, k };
    let equals = |k: u16, if_true, if_false| Instruction {
        if_true,
        if_false,
        ..plain(libc::BPF_JMP | libc::BPF_JEQ, k.into())
    };
    [
        // The filter reads in network order what netlink has in the host's.
        plain(libc::BPF_LD | libc::BPF_H | libc::BPF_ABS, MESSAGE_TYPE),
        equals(libc::RTM_NEWROUTE.to_be(), 1, 0),
        equals(libc::RTM_DELROUTE.to_be(), 0, 2),
        plain(libc::BPF_LD | libc::BPF_B | libc::BPF_ABS, ROUTE_TABLE),
        equals(libc::RT_TABLE_LOCAL.into(), 0, 1),
        plain(libc::BPF_RET, u32::MAX),
        plain(libc::BPF_RET, 0),
    ]
}

impl AsFd for Changes {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
