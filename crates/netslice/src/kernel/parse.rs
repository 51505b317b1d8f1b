//! rtnetlink's messages about routes and neighbours (`linux/rtnetlink.h`, `linux/neighbour.h`).

use super::{Change, LOCAL_TABLE, MAIN_TABLE, NextHop, Reachability, Route, RouteKind};
use crate::sys::netlink::attribute;
use netlink_packet_core::{parse_ip, parse_u32};
use netslice_wire::{Mac, Prefix};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

const RTA_VIA: u16 = 18;
const RTA_ENCAP: u16 = 22;
const RTAX_MTU: u16 = 2;
const RTNH_F_DEAD: u8 = 1;
const RTM_DELNEXTHOP: u16 = 105;

/// Parses an entry of a dump, which lists the routes of one prefix in their order.
pub fn dumped(kind: u16, payload: &[u8], of_all_tables: bool) -> Option<Change> {
    change(kind, libc::NLM_F_APPEND as u16, payload, of_all_tables)
}

/// Parses a notification. Returns `None` for one that does not affect forwarding.
pub fn change(kind: u16, flags: u16, payload: &[u8], of_all_tables: bool) -> Option<Change> {
    let route = || route(payload).filter(|route| of_all_tables || route.table == MAIN_TABLE);
    match kind {
        libc::RTM_NEWROUTE => Some(new_route(flags, route()?)),
        libc::RTM_DELROUTE => route().map(Change::Deleted),
        libc::RTM_NEWNEIGH | libc::RTM_DELNEIGH => neighbour(payload, kind == libc::RTM_DELNEIGH),
        // The kernel removes IPv4 routes without a notification when their device goes down, and
        // when their device, address or next-hop object is deleted.
        libc::RTM_NEWLINK if went_up_or_down(payload) => Some(Change::Lost),
        libc::RTM_DELLINK | libc::RTM_DELADDR | RTM_DELNEXTHOP => Some(Change::Lost),
        libc::RTM_NEWLINK | libc::RTM_NEWADDR => Some(Change::Devices),
        _ => None,
    }
}

/// The index of the device that a message about a link or an address is for.
pub fn device_of(kind: u16, payload: &[u8]) -> Option<u32> {
    match kind {
        libc::RTM_NEWLINK | libc::RTM_DELLINK | libc::RTM_DELADDR => {
            parse_u32(payload.get(4..8)?).ok()
        }
        _ => None,
    }
}

/// Calls `each` with the device of every next hop of a new route, even a dead one. The link-local
/// and multicast routes that IPv6 gives every device do not count.
pub fn devices_of_route(kind: u16, payload: &[u8], mut each: impl FnMut(u32)) {
    let (libc::RTM_NEWROUTE, Some(attributes)) = (kind, payload.get(12..)) else { return };
    if let Some(&[0xfe, 0x80, ..] | &[0xff, ..]) = attribute(attributes, libc::RTA_DST)
        && payload[0] == libc::AF_INET6 as u8
    {
        return;
    }
    if let Some(device) = attribute(attributes, libc::RTA_OIF).and_then(|it| parse_u32(it).ok()) {
        each(device);
    }
    let hops = attribute(attributes, libc::RTA_MULTIPATH).unwrap_or_default();
    listed_hops(hops).for_each(|hop| each(hop.device));
}

fn new_route(flags: u16, route: Route) -> Change {
    let has = |flag: i32| flags & flag as u16 != 0;
    if has(libc::NLM_F_REPLACE) {
        Change::Replaced(route)
    } else if has(libc::NLM_F_APPEND) || route.prefix.network().is_ipv6() {
        Change::Appended(route)
    } else {
        Change::Prepended(route)
    }
}

/// Whether `ifi_change` of a link message includes `IFF_UP`.
fn went_up_or_down(link: &[u8]) -> bool {
    link.get(12..16)
        .and_then(|changed| parse_u32(changed).ok())
        .is_some_and(|changed| changed & libc::IFF_UP as u32 != 0)
}

/// Whether an address family is IPv6, or `None` if it is not IP at all.
fn is_ipv6(family: u8) -> Option<bool> {
    match i32::from(family) {
        libc::AF_INET => Some(false),
        libc::AF_INET6 => Some(true),
        _ => None,
    }
}

/// Parses a route, if it is in `table` and matches on the destination alone.
pub fn route_in(table: u32, payload: &[u8]) -> Option<Route> {
    route(payload).filter(|route| route.table == table && route.kind != RouteKind::Selective)
}

fn route(payload: &[u8]) -> Option<Route> {
    let (&[family, len, source_len, tos, table, protocol, _, kind, flags @ ..], rest) =
        payload.split_first_chunk::<12>()?;
    let number = |name| parse_u32(attribute(rest, name)?).ok();
    let flags = u32::from_ne_bytes(flags);
    let unspecified: IpAddr =
        if is_ipv6(family)? { Ipv6Addr::UNSPECIFIED.into() } else { Ipv4Addr::UNSPECIFIED.into() };
    // The header has room only for the number of a table below 256.
    let table =
        if table == libc::RT_TABLE_COMPAT { number(libc::RTA_TABLE)? } else { table.into() };
    if flags & libc::RTM_F_CLONED != 0 {
        return None;
    }
    let network = attribute(rest, libc::RTA_DST)
        .map_or(Some(unspecified), |address| parse_ip(address).ok())?;
    let mtu = attribute(rest, libc::RTA_METRICS)
        .and_then(|metrics| parse_u32(attribute(metrics, RTAX_MTU)?).ok());
    let kind = match kind {
        _ if source_len != 0 || tos != 0 => RouteKind::Selective,
        libc::RTN_THROW => RouteKind::Throw,
        libc::RTN_UNICAST => next_hops(rest).map_or(RouteKind::Other, RouteKind::Unicast),
        libc::RTN_LOCAL | libc::RTN_BROADCAST | libc::RTN_ANYCAST => RouteKind::Local,
        libc::RTN_BLACKHOLE => RouteKind::Blackhole,
        libc::RTN_UNREACHABLE => RouteKind::Unreachable,
        libc::RTN_PROHIBIT => RouteKind::Prohibit,
        _ => RouteKind::Other,
    };
    let is_dead = flags as u8 & RTNH_F_DEAD != 0 && kind != RouteKind::Selective;
    let kind = if is_dead { RouteKind::Unicast(Vec::new()) } else { kind };
    Some(Route {
        table: if table == LOCAL_TABLE { MAIN_TABLE } else { table },
        prefix: Prefix::new(network, len)?,
        metric: number(libc::RTA_PRIORITY).unwrap_or(0),
        protocol,
        mtu: mtu.map(|mtu| mtu as usize),
        source: attribute(rest, libc::RTA_PREFSRC).and_then(|source| parse_ip(source).ok()),
        kind,
    })
}

/// Parses one next hop. Returns `None` if it has an encapsulation.
fn next_hop(device: u32, weight: u16, attributes: &[u8]) -> Option<NextHop> {
    // `RTA_VIA` holds a gateway of the other family, after two bytes that name the family.
    let gateway = attribute(attributes, libc::RTA_GATEWAY)
        .or_else(|| attribute(attributes, RTA_VIA)?.get(2..));
    attribute(attributes, RTA_ENCAP).is_none().then(|| NextHop {
        device,
        gateway: gateway.and_then(|address| parse_ip(address).ok()),
        weight,
    })
}

/// The live next hops in a unicast route's attributes, or `None` if plain forwarding cannot use them.
fn next_hops(attributes: &[u8]) -> Option<Vec<NextHop>> {
    if let Some(all) = attribute(attributes, libc::RTA_MULTIPATH) {
        return multipath(all);
    }
    let device = parse_u32(attribute(attributes, libc::RTA_OIF)?).ok()?;
    Some(vec![next_hop(device, 1, attributes)?])
}

/// A `struct rtnexthop`, with its attributes unless its length is wrong.
struct ListedHop<'message> {
    device: u32,
    weight: u16,
    is_dead: bool,
    attributes: Option<&'message [u8]>,
}

/// The entries of `RTA_MULTIPATH`.
fn listed_hops(mut all: &[u8]) -> impl Iterator<Item = ListedHop<'_>> {
    std::iter::from_fn(move || {
        let &[low, high, flags, weight, device @ ..] = all.first_chunk::<8>()?;
        let len = usize::from(u16::from_ne_bytes([low, high]));
        let attributes = all.get(8..len);
        all = all.get(len.max(8).next_multiple_of(4)..).unwrap_or_default();
        Some(ListedHop {
            device: u32::from_ne_bytes(device),
            weight: u16::from(weight) + 1,
            is_dead: flags & RTNH_F_DEAD != 0,
            attributes,
        })
    })
}

fn multipath(all: &[u8]) -> Option<Vec<NextHop>> {
    let mut hops = Vec::new();
    for ListedHop { device, weight, is_dead, attributes } in listed_hops(all) {
        let hop = next_hop(device, weight, attributes?)?;
        if !is_dead {
            hops.push(hop);
        }
    }
    Some(hops)
}

fn neighbour(payload: &[u8], deleted: bool) -> Option<Change> {
    let (&[family, _, _, _, a, b, c, d, low, high, ..], rest) =
        payload.split_first_chunk::<12>()?;
    is_ipv6(family)?;
    let mac = attribute(rest, libc::NDA_LLADDR).and_then(|mac| mac.try_into().ok()).map(Mac);
    let state = u16::from_ne_bytes([low, high]);
    let is_unresolved = matches!(state, libc::NUD_NONE | libc::NUD_INCOMPLETE | libc::NUD_FAILED);
    let reachability = match mac {
        _ if deleted => Reachability::Unknown,
        _ if is_unresolved => Reachability::Unresolved,
        None => Reachability::Unknown,
        Some(mac) if state == libc::NUD_STALE => Reachability::Stale(mac),
        Some(mac) => Reachability::Known(mac),
    };
    Some(Change::Neighbour(
        u32::from_ne_bytes([a, b, c, d]),
        parse_ip(attribute(rest, libc::NDA_DST)?).ok()?,
        reachability,
    ))
}
