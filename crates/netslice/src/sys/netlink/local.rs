//! The local routing table, and notifications of changes to the host's own addresses.

use super::{Netlink, attribute, drain_notifications};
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

/// A route of the local table: destinations that are delivered to the host.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LocalRoute {
    pub prefix: Prefix,
    pub device: u32,
    pub is_broadcast: bool,
}

impl Netlink {
    /// The local routes of the calling thread's network namespace.
    pub fn local_routes() -> io::Result<Vec<LocalRoute>> {
        // The kernel filters a dump by table only with strict checking, and the main table may hold
        // a million routes.
        let mut netlink = Netlink::open()?;
        netlink.socket.set_netlink_get_strict_chk(true)?;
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
    let unspecified: IpAddr = match i32::from(family) {
        libc::AF_INET => Ipv4Addr::UNSPECIFIED.into(),
        libc::AF_INET6 => Ipv6Addr::UNSPECIFIED.into(),
        _ => return None,
    };
    let is_local = matches!(kind, libc::RTN_LOCAL | libc::RTN_ANYCAST | libc::RTN_BROADCAST);
    if table != libc::RT_TABLE_LOCAL || !is_local {
        return None;
    }
    let network = match attribute(rest, libc::RTA_DST) {
        Some(address) => parse_ip(address).ok()?,
        None => unspecified,
    };
    Some(LocalRoute {
        prefix: Prefix::new(network, len)?,
        device: parse_u32(attribute(rest, libc::RTA_OIF)?).ok()?,
        is_broadcast: kind == libc::RTN_BROADCAST,
    })
}

/// A subscription to netlink notifications, which is readable while any are waiting.
#[derive(Debug)]
pub struct Changes(Socket);

impl Changes {
    /// Subscribes to multicast groups of a netlink protocol.
    pub fn of_groups(protocol: isize, groups: &[u32]) -> io::Result<Self> {
        let mut socket = Socket::new(protocol)?;
        socket.bind_auto()?;
        for &group in groups {
            socket.add_membership(group)?;
        }
        socket.set_non_blocking(true)?;
        Ok(Changes(socket))
    }

    /// Subscribes to changes of links, addresses, local routes and IPv4 forwarding.
    pub fn subscribe() -> io::Result<Self> {
        let addresses = libc::RTMGRP_LINK | libc::RTMGRP_IPV4_IFADDR | libc::RTMGRP_IPV6_IFADDR;
        let routes = libc::RTMGRP_IPV4_ROUTE | libc::RTMGRP_IPV6_ROUTE;
        let mut socket = Socket::new(NETLINK_ROUTE)?;
        socket::set_filter(&socket, &local_table_filter())?;
        socket.bind(&SocketAddr::new(0, (addresses | routes) as u32))?;
        socket.add_membership(libc::RTNLGRP_IPV4_NETCONF)?;
        socket.set_non_blocking(true)?;
        Ok(Changes(socket))
    }

    /// Discards the waiting notifications. The caller reads the state afresh, so an overrun loses
    /// nothing.
    pub fn clear(&self) {
        self.take_any(|_| true);
    }

    /// Like [`clear`](Self::clear), and returns whether a notification was lost or had a type that
    /// `is_relevant`.
    pub fn take_any(&self, is_relevant: impl Fn(u16) -> bool) -> bool {
        drain_notifications(&self.0, |kind, _| is_relevant(kind))
    }
}

/// A socket filter that drops route changes outside the local table, so that a routing daemon does
/// not wake the subscriber.
fn local_table_filter() -> [Instruction; 7] {
    const MESSAGE_TYPE: u32 = 4;
    const ROUTE_TABLE: u32 = 20;
    let plain = |code: u32, k| Instruction { code: code as u16, if_true: 0, if_false: 0, k };
    let equals = |k: u16, if_true, if_false| Instruction {
        if_true,
        if_false,
        ..plain(libc::BPF_JMP | libc::BPF_JEQ, k.into())
    };
    [
        // Classic BPF loads in network byte order, but netlink uses the host's.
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
