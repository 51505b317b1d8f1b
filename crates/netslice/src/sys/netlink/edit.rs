//! The rtnetlink requests that change routes, rules, addresses and links, and that query them.

use super::link::{ADDRESS_HEADER, LINK_HEADER};
use super::{Netlink, attribute};
use netlink_packet_core::{
    NLM_F_ACK, NLM_F_CREATE, NLM_F_EXCL, NLM_F_REPLACE, parse_ip, parse_u32,
};
use netlink_packet_route::address::{AddressAttribute, AddressHeaderFlags, AddressMessage};
use netlink_packet_route::link::{LinkAttribute, LinkFlags, LinkMessage};
use netlink_packet_route::neighbour::{
    NeighbourAddress, NeighbourAttribute, NeighbourMessage, NeighbourState,
};
use netlink_packet_route::route::{
    RouteAttribute, RouteHeader, RouteMessage, RouteScope, RouteType,
};
use netlink_packet_route::rule::{RuleAction, RuleAttribute, RuleMessage, RulePortRange};
use netlink_packet_route::{AddressFamily, RouteNetlinkMessage as Message};
use netslice_wire::{Mac, Prefix};
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::ops::RangeInclusive;

/// `struct rtmsg` and `struct fib_rule_hdr` have this length.
const HEADER: usize = 12;
const FRA_DST: u16 = 1;
const FRA_PRIORITY: u16 = 6;
const FRA_TABLE: u16 = 15;
const FR_ACT_TO_TBL: u8 = 1;
const MAIN_RULE_PRIORITY: u32 = 32766;
/// The rule comes just before the main table's, so that all of the host's own rules go first.
const UDP_RULE_PRIORITY: u32 = MAIN_RULE_PRIORITY - 1;

/// The key of a route.
#[derive(Clone, Copy)]
pub struct RouteEntry {
    pub prefix: Prefix,
    pub metric: u32,
    pub protocol: u8,
    pub table: u32,
}

pub fn family(address: IpAddr) -> AddressFamily {
    if address.is_ipv4() { AddressFamily::Inet } else { AddressFamily::Inet6 }
}

impl RouteEntry {
    fn message(self) -> RouteMessage {
        let mut route = RouteMessage::default();
        let network = self.prefix.network();
        route.header.address_family = family(network);
        route.header.destination_prefix_length = self.prefix.bits();
        route.header.protocol = self.protocol.into();
        route.attributes = vec![
            RouteAttribute::Destination(network.into()),
            RouteAttribute::Priority(self.metric),
            RouteAttribute::Table(self.table),
        ];
        route
    }
}

/// The destination of a policy rule that precedes the main table's rule and looks up another table.
fn diverted_destination(rule: &[u8]) -> Option<Prefix> {
    let (&[family, len, _, _, table, _, _, action, ..], rest) =
        rule.split_first_chunk::<HEADER>()?;
    let priority = attribute(rest, FRA_PRIORITY).map_or(Ok(0), parse_u32).ok()?;
    let is_standard = [libc::RT_TABLE_LOCAL, libc::RT_TABLE_MAIN].contains(&table);
    if action != FR_ACT_TO_TBL || is_standard || priority >= MAIN_RULE_PRIORITY {
        return None;
    }
    let unspecified: IpAddr = match i32::from(family) {
        libc::AF_INET => Ipv4Addr::UNSPECIFIED.into(),
        libc::AF_INET6 => Ipv6Addr::UNSPECIFIED.into(),
        _ => return None,
    };
    Prefix::new(attribute(rest, FRA_DST).map_or(Ok(unspecified), parse_ip).ok()?, len)
}

fn address(device: u32, ip: IpAddr, prefix: u8) -> AddressMessage {
    let mut address = AddressMessage::default();
    address.header.family = family(ip);
    address.header.flags = AddressHeaderFlags::Nodad;
    address.header.index = device;
    address.header.prefix_len = prefix;
    address.attributes = vec![AddressAttribute::Local(ip), AddressAttribute::Address(ip)];
    address
}

impl Netlink {
    /// Adds a route out of a device, and replaces none. An IPv4 route goes before others with the
    /// same metric.
    pub fn prepend_route(&mut self, entry: RouteEntry, device: u32) -> io::Result<()> {
        let mut route = entry.message();
        route.header.kind = RouteType::Unicast;
        route.header.scope = RouteScope::Link;
        route.attributes.push(RouteAttribute::Oif(device));
        self.execute(Message::NewRoute(route), NLM_F_CREATE)
    }

    /// Adds or replaces a route out of `device`. Without a device, the route is a blackhole.
    pub fn put_route(
        &mut self,
        entry: RouteEntry,
        device: Option<u32>,
        gateway: Option<IpAddr>,
        source: Option<IpAddr>,
    ) -> io::Result<()> {
        let mut route = entry.message();
        route.attributes.extend(source.map(|source| RouteAttribute::PrefSource(source.into())));
        route.header.kind = RouteType::BlackHole;
        if let Some(device) = device {
            route.header.kind = RouteType::Unicast;
            route.attributes.push(RouteAttribute::Oif(device));
            match gateway {
                Some(gateway) => route.attributes.push(RouteAttribute::Gateway(gateway.into())),
                None => route.header.scope = RouteScope::Link,
            }
        }
        self.execute(Message::NewRoute(route), NLM_F_CREATE | NLM_F_REPLACE)
    }

    pub fn remove_route(&mut self, entry: RouteEntry) -> io::Result<()> {
        let mut route = entry.message();
        route.header.scope = RouteScope::NoWhere;
        self.execute(Message::DelRoute(route), 0)
    }

    /// The output device of a FIB lookup, as in `ip route get`, if the result is a unicast route.
    pub fn device_towards(&mut self, address: IpAddr) -> Option<u32> {
        let mut query = RouteMessage::default();
        query.header.address_family = family(address);
        query.header.destination_prefix_length = Prefix::from(address).bits();
        query.attributes.push(RouteAttribute::Destination(address.into()));
        let replies = self.request(Message::GetRoute(query), NLM_F_ACK).ok()?;
        let (&[_, _, _, _, _, _, _, kind, ..], rest) =
            replies.first()?.split_first_chunk::<HEADER>()?;
        if kind != libc::RTN_UNICAST {
            return None;
        }
        parse_u32(attribute(rest, libc::RTA_OIF)?).ok()
    }

    /// Adds or removes the policy rule that sends the host's UDP from `ports` to `table`.
    pub fn set_udp_rule(
        &mut self,
        ipv6: bool,
        ports: &RangeInclusive<u16>,
        table: u32,
        is_wanted: bool,
    ) -> io::Result<()> {
        let mut rule = RuleMessage::default();
        rule.header.family = if ipv6 { AddressFamily::Inet6 } else { AddressFamily::Inet };
        rule.header.action = RuleAction::ToTable;
        rule.attributes = vec![
            RuleAttribute::Priority(UDP_RULE_PRIORITY),
            RuleAttribute::Table(table),
            RuleAttribute::Iifname("lo".into()),
            RuleAttribute::IpProtocol(libc::IPPROTO_UDP.try_into().unwrap_or(0u8).into()),
            RuleAttribute::SourcePortRange(RulePortRange {
                start: *ports.start(),
                // The kernel refuses a range that has the last port.
                end: (*ports.end()).min(u16::MAX - 1),
            }),
        ];
        if is_wanted {
            self.execute(Message::NewRule(rule), NLM_F_CREATE | NLM_F_EXCL)
        } else {
            self.execute(Message::DelRule(rule), 0)
        }
    }

    /// The tables of the rules that [`set_udp_rule`](Self::set_udp_rule) could have added.
    pub fn udp_rule_tables(&mut self) -> io::Result<Vec<u32>> {
        let table = |rule: &Vec<u8>| {
            let number = |kind| parse_u32(attribute(rule.get(HEADER..)?, kind)?).ok();
            number(FRA_TABLE).filter(|_| number(FRA_PRIORITY) == Some(UDP_RULE_PRIORITY))
        };
        Ok(self.dump(&Message::GetRule(RuleMessage::default()))?.iter().filter_map(table).collect())
    }

    pub fn diverted_destinations(&mut self) -> io::Result<Vec<Prefix>> {
        let rules = self.dump(&Message::GetRule(RuleMessage::default()))?;
        Ok(rules.iter().filter_map(|rule| diverted_destination(rule)).collect())
    }

    /// Makes a whole prefix local (AnyIP) for arriving packets. The local table's rule is moved
    /// behind a new one that sends the host's own packets to the main table.
    pub fn add_any_ip(&mut self, entry: RouteEntry, loopback: u32) -> io::Result<()> {
        let rule = |table, attributes| {
            let mut rule = RuleMessage::default();
            rule.header.family = family(entry.prefix.network());
            rule.attributes = attributes;
            rule.header.table = table;
            rule.header.action = RuleAction::ToTable;
            rule
        };
        // In policy rules, locally generated packets have `lo` as their input device.
        let own = vec![RuleAttribute::Priority(1), RuleAttribute::Iifname("lo".into())];
        self.execute(Message::NewRule(rule(RouteHeader::RT_TABLE_MAIN, own)), NLM_F_CREATE)?;
        let local = |priority| rule(libc::RT_TABLE_LOCAL, vec![RuleAttribute::Priority(priority)]);
        self.execute(Message::NewRule(local(2)), NLM_F_CREATE)?;
        self.execute(Message::DelRule(local(0)), 0)?;
        let mut route = RouteEntry { table: libc::RT_TABLE_LOCAL.into(), ..entry }.message();
        route.header.kind = RouteType::Local;
        route.header.scope = RouteScope::Host;
        route.attributes.push(RouteAttribute::Oif(loopback));
        self.execute(Message::NewRoute(route), NLM_F_CREATE)
    }

    /// Adds or replaces an address, without duplicate address detection.
    pub fn put_address(&mut self, device: u32, ip: IpAddr, prefix: u8) -> io::Result<()> {
        self.execute(Message::NewAddress(address(device, ip, prefix)), NLM_F_CREATE | NLM_F_REPLACE)
    }

    pub fn remove_address(&mut self, device: u32, ip: IpAddr, prefix: u8) -> io::Result<()> {
        self.execute(Message::DelAddress(address(device, ip, prefix)), 0)
    }

    /// Adds or replaces a neighbour that never expires.
    pub fn put_neighbour(&mut self, device: u32, ip: IpAddr, mac: Mac) -> io::Result<()> {
        let mut neighbour = NeighbourMessage::default();
        neighbour.header.family = family(ip);
        neighbour.header.ifindex = device;
        neighbour.header.state = NeighbourState::Permanent;
        let destination = match ip {
            IpAddr::V4(ip) => NeighbourAddress::Inet(ip),
            IpAddr::V6(ip) => NeighbourAddress::Inet6(ip),
        };
        neighbour.attributes = vec![
            NeighbourAttribute::Destination(destination),
            NeighbourAttribute::LinkLayerAddress(mac.0.into()),
        ];
        self.execute(Message::NewNeighbour(neighbour), NLM_F_CREATE | NLM_F_REPLACE)
    }

    /// The addresses that have a finite lifetime.
    pub fn leased_addresses(&mut self) -> io::Result<Vec<IpAddr>> {
        let leased = |message: &Vec<u8>| {
            let (&[_, _, flags, ..], rest) = message.split_first_chunk::<ADDRESS_HEADER>()?;
            if u32::from(flags) & libc::IFA_F_PERMANENT != 0 {
                return None;
            }
            parse_ip(attribute(rest, libc::IFA_LOCAL).or(attribute(rest, libc::IFA_ADDRESS))?).ok()
        };
        let addresses = self.dump(&Message::GetAddress(AddressMessage::default()))?;
        Ok(addresses.iter().filter_map(leased).collect())
    }

    pub fn devices_in_group(&mut self, group: u32) -> io::Result<Vec<u32>> {
        let member = |message: &Vec<u8>| {
            let (header, rest) = message.split_first_chunk::<LINK_HEADER>()?;
            let index = parse_u32(&header[4..8]).ok()?;
            (parse_u32(attribute(rest, libc::IFLA_GROUP)?).ok()? == group).then_some(index)
        };
        let links = self.dump(&Message::GetLink(LinkMessage::default()))?;
        Ok(links.iter().filter_map(member).collect())
    }

    pub fn set_group(&mut self, device: u32, group: u32) -> io::Result<()> {
        let mut link = LinkMessage::default();
        link.header.index = device;
        link.attributes = vec![LinkAttribute::Group(group)];
        self.execute(Message::SetLink(link), 0)
    }

    /// Turns ARP off on a device, and sets its MAC address and MTU.
    pub fn make_point_to_point(&mut self, device: u32, mac: Mac, mtu: u32) -> io::Result<()> {
        let mut link = LinkMessage::default();
        link.header.index = device;
        link.header.flags = LinkFlags::Noarp;
        link.header.change_mask = LinkFlags::Noarp;
        link.attributes = vec![LinkAttribute::Mtu(mtu), LinkAttribute::Address(mac.0.into())];
        self.execute(Message::SetLink(link), 0)
    }
}
