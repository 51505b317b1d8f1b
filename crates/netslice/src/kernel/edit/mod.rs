//! Changing the kernel's routes and devices, for tools that set up their own.

mod chains;
mod firewall;
mod hooks;
mod quiet_ports;
mod table_monitor;
mod translation_guard;

pub use firewall::{DropRule, Dropped, Firewall, GATEWAY_TABLES, Lifetime, OwnDatagrams, Traffic};
pub use hooks::{Hooks, available_hooks};
pub use quiet_ports::QuietPorts;
pub use table_monitor::{TableMonitor, TableMonitorGuard, monitored_tables};
pub use translation_guard::TranslationGuard;

use super::{NextHop, Route, parse};
use crate::Result;
use crate::base::error::OrExplain;
use crate::sys::errno;
use crate::sys::netlink::{Netlink, RouteEntry};
use netslice_wire::{Mac, Prefix};
use std::net::IpAddr;
use std::ops::RangeInclusive;

/// Edits the main table of the network namespace that it was opened in. It needs `CAP_NET_ADMIN`.
#[derive(Debug)]
pub struct Editor {
    netlink: Netlink,
    protocol: u8,
    table: u32,
}

impl Editor {
    /// Opens a socket. The editor marks its routes with the routing protocol number `protocol`, and
    /// removes no others.
    pub fn open(protocol: u8) -> Result<Self> {
        let netlink = Netlink::open().or_explain("netlink", "open a socket")?;
        Ok(Editor { netlink, protocol, table: libc::RT_TABLE_MAIN.into() })
    }

    /// Edits and lists the routes of another table than the main one.
    pub fn in_table(self, table: u32) -> Self {
        Editor { table, ..self }
    }

    fn entry(&self, prefix: Prefix, metric: u32) -> RouteEntry {
        RouteEntry { prefix, metric, protocol: self.protocol, table: self.table }
    }

    /// The routes that `select` picks. With those of the main table come those of the local one.
    pub fn routes(&mut self, select: impl Fn(&Route) -> bool) -> Result<Vec<Route>> {
        let mut found = Vec::new();
        let each = |kind, payload: &[u8]| {
            if kind == libc::RTM_NEWROUTE
                && let Some(route) = parse::route_in(self.table, payload)
                && select(&route)
            {
                found.push(route);
            }
        };
        self.netlink.dump_routing(each).or_explain("netlink", "list the routes")?;
        Ok(found)
    }

    /// The index of a device.
    pub fn device(&mut self, name: &str) -> Result<u32> {
        self.netlink.link_named(name).map(|link| link.index).or_explain(name, "find that device")
    }

    /// A device's primary name, which nftables uses. `name` may be an alternative name.
    pub fn device_name(&mut self, name: &str) -> Result<String> {
        self.netlink.link_named(name).map(|link| link.name).or_explain(name, "find that device")
    }

    /// The destinations of each policy rule that precedes the main table's rule and looks up
    /// another table.
    pub fn diverted_destinations(&mut self) -> Result<Vec<Prefix>> {
        self.netlink.diverted_destinations().or_explain("netlink", "list the policy rules")
    }

    /// The index of the output device for the host's own packets to `address`, if they have a
    /// unicast route.
    pub fn device_towards(&mut self, address: IpAddr) -> Option<u32> {
        self.netlink.device_towards(address)
    }

    /// Adds a route, or replaces the one with that prefix and metric. Without a next hop, the route
    /// is a blackhole.
    pub fn put_route(
        &mut self,
        prefix: Prefix,
        metric: u32,
        next_hop: Option<NextHop>,
    ) -> Result<()> {
        let device = next_hop.map(|hop| hop.device);
        let gateway = next_hop.and_then(|hop| hop.gateway);
        let outcome = self.netlink.put_route(self.entry(prefix, metric), device, gateway, None);
        outcome.or_explain(prefix, "add a route for it")
    }

    /// Like [`put_route`](Self::put_route), straight out of a device. The host's own packets get
    /// `source` as their address.
    pub fn put_device_route(
        &mut self,
        prefix: Prefix,
        metric: u32,
        device: u32,
        source: Option<IpAddr>,
    ) -> Result<()> {
        let outcome =
            self.netlink.put_route(self.entry(prefix, metric), Some(device), None, source);
        outcome.or_explain(prefix, "add a route for it")
    }

    /// Adds a route out of a device, and replaces none. An IPv4 route goes before others with the
    /// same metric.
    pub fn prepend_route(&mut self, prefix: Prefix, metric: u32, device: u32) -> Result<()> {
        let outcome = self.netlink.prepend_route(self.entry(prefix, metric), device);
        outcome.or_explain(prefix, "add a route for it")
    }

    /// Adds or removes the policy rules that make the host's own UDP from `ports` look in the
    /// editor's table before the main one.
    pub fn set_udp_rules(&mut self, ports: RangeInclusive<u16>, are_wanted: bool) -> Result<()> {
        for ipv6 in [false, true] {
            let outcome = self.netlink.set_udp_rule(ipv6, &ports, self.table, are_wanted);
            match outcome.as_ref().map_err(errno) {
                // The rule is as it should be already.
                Err(libc::EEXIST | libc::ENOENT) => {}
                // The kernel has no IPv6, or no policy rules to remove.
                Err(libc::EAFNOSUPPORT | libc::EOPNOTSUPP) if ipv6 || !are_wanted => {}
                _ => outcome.or_explain("netlink", "change a policy rule")?,
            }
        }
        Ok(())
    }

    /// The tables that rules like those of [`set_udp_rules`](Self::set_udp_rules) lead to.
    pub fn udp_rule_tables(&mut self) -> Vec<u32> {
        self.netlink.udp_rule_tables().unwrap_or_default()
    }

    /// Removes one of the editor's own routes, if it exists.
    pub fn remove_route(&mut self, prefix: Prefix, metric: u32) -> Result<()> {
        match self.netlink.remove_route(self.entry(prefix, metric)) {
            Err(error) if errno(&error) == libc::ESRCH => Ok(()),
            outcome => outcome.or_explain(prefix, "remove its route"),
        }
    }

    /// Assigns an address without duplicate address detection, so that it is usable at once.
    pub fn put_address(&mut self, device: u32, address: IpAddr, subnet: Prefix) -> Result<()> {
        self.netlink.put_address(device, address, subnet.bits()).or_explain(address, "assign it")
    }

    /// Takes an address from a device, if it has that.
    pub fn remove_address(&mut self, device: u32, address: IpAddr, subnet: Prefix) -> Result<()> {
        match self.netlink.remove_address(device, address, subnet.bits()) {
            Err(error) if errno(&error) == libc::EADDRNOTAVAIL => Ok(()),
            outcome => outcome.or_explain(address, "remove it"),
        }
    }

    /// Gives a neighbour a permanent MAC address, which also holds on a device without ARP.
    pub fn put_neighbour(&mut self, device: u32, address: IpAddr, mac: Mac) -> Result<()> {
        self.netlink.put_neighbour(device, address, mac).or_explain(address, "make it a neighbour")
    }

    /// Delivers every arriving packet for `prefix` locally (AnyIP), while packets that the stack
    /// sends there still use the main table. Call this in a [`Namespace`](super::Namespace), once
    /// for each family.
    pub fn add_any_ip(&mut self, prefix: Prefix) -> Result<()> {
        let loopback = self.device("lo")?;
        let entry = self.entry(prefix, 1);
        self.netlink.bring_up(loopback, None, None).or_explain(prefix, "make it local")?;
        self.netlink.add_any_ip(entry, loopback).or_explain(prefix, "make it local")
    }

    /// The host's addresses that have a lifetime, as those from DHCP and SLAAC do.
    pub fn leased_addresses(&mut self) -> Result<Vec<IpAddr>> {
        self.netlink.leased_addresses().or_explain("netlink", "list the addresses")
    }

    /// The indices of the devices in a [group](Self::set_group).
    pub fn devices_in_group(&mut self, group: u32) -> Result<Vec<u32>> {
        self.netlink.devices_in_group(group).or_explain("netlink", "list the devices")
    }

    /// Puts a device in a group, as `ip link set DEVICE group N` does.
    pub fn set_group(&mut self, device: u32, group: u32) -> Result<()> {
        self.netlink
            .set_group(device, group)
            .or_explain(format!("device {device}"), "set its group")
    }

    /// Turns ARP off on a device, so that its frames have `mac` as both source and destination.
    pub fn make_point_to_point(&mut self, device: u32, mac: Mac, mtu: usize) -> Result<()> {
        let outcome = self.netlink.make_point_to_point(device, mac, mtu as u32);
        outcome.or_explain(format!("device {device}"), "set it up")
    }
}

/// Whether the kernel forwards the IPv4 or IPv6 that arrives on a device.
pub fn forwards(device: &str, ipv6: bool) -> bool {
    let is_set = |path: String| {
        std::fs::read_to_string(format!("/proc/sys/net/{path}"))
            .is_ok_and(|value| value.trim() != "0")
    };
    if ipv6 {
        is_set("ipv6/conf/all/forwarding".into())
            || is_set(format!("ipv6/conf/{device}/force_forwarding"))
    } else {
        is_set(format!("ipv4/conf/{device}/forwarding"))
    }
}
