//! Applying the kernel's routes, neighbours and addresses to a table.

use super::rib::{Origin, Rank};
use super::routes::{Position, Routes};
use super::target::{Neighbour, Target, Way};
use netslice::Result;
use netslice::kernel::{self, Change, Device, Reachability, Route, RouteKind};
use std::net::IpAddr;

/// Whether this is one of the link-local and multicast routes that IPv6 gives every device. Nothing
/// is forwarded by them (RFC 4291 §2.5.6), and they come and go with each container.
fn stays_on_link(route: &Route) -> bool {
    let IpAddr::V6(network) = route.prefix.network() else { return false };
    let is_link_local = network.is_unicast_link_local() && route.prefix.bits() >= 10;
    route.kind != RouteKind::Local && (is_link_local || network.is_multicast())
}

impl Routes {
    fn port_of(&self, device: u32) -> Option<usize> {
        self.interfaces().iter().position(|interface| interface.device == Some(device))
    }

    /// The target of a unicast route, without the next hops that leave by other devices.
    fn unicast_target(&self, hops: &[kernel::NextHop], mtu: Option<usize>) -> Target {
        let mut ours = Vec::new();
        for hop in hops {
            if let Some(port) = self.port_of(hop.device) {
                ours.push(Way { port, gateway: hop.gateway, weight: hop.weight, mtu });
            }
        }
        if ours.is_empty() && !hops.is_empty() {
            return Target::Elsewhere;
        }
        // The kernel lists the next hops of an IPv6 route in no fixed order.
        ours.sort_by_key(|hop| (hop.port, hop.gateway));
        Target::Via(ours)
    }

    fn translate(&self, route: &Route) -> (Rank, Target) {
        let target = match &route.kind {
            RouteKind::Unicast(hops) => self.unicast_target(hops, route.mtu),
            RouteKind::Local => Target::Host,
            RouteKind::Blackhole => Target::Blackhole,
            RouteKind::Unreachable => Target::Unreachable,
            RouteKind::Prohibit => Target::Prohibit,
            RouteKind::Throw => Target::Throw,
            _ => Target::Elsewhere,
        };
        let origin = match route.kind {
            RouteKind::Local => Origin::Local,
            RouteKind::Selective => Origin::Selective,
            _ => Origin::Kernel,
        };
        (Rank { origin, metric: route.metric }, target)
    }

    /// Applies one netlink notification. Returns false if that leaves the table out of step, so
    /// that everything has to be dumped again.
    pub(crate) fn apply_change(&mut self, change: Change) -> Result<bool> {
        let (route, position) = match change {
            Change::Appended(route) => (route, Some(Position::Last)),
            Change::Prepended(route) => (route, Some(Position::First)),
            Change::Replaced(route) => (route, Some(Position::InPlaceOfFirst)),
            Change::Deleted(route) => (route, None),
            Change::Neighbour(device, address, reachability) => {
                self.update_neighbour(device, address, reachability);
                return Ok(true);
            }
            _ => return Ok(false),
        };
        let is_ignored = Some(route.protocol) == self.ignored_protocol
            || (route.kind == RouteKind::Selective && !self.obeys_policy);
        if is_ignored || stays_on_link(&route) {
            return Ok(true);
        }
        let Some(table) = self.position_of(route.table)? else { return Ok(true) };
        match position {
            Some(Position::InPlaceOfFirst) | None
                if self.is_merged(table, route.prefix, self.translate(&route).0) =>
            {
                Ok(false)
            }
            Some(position) => self.add_kernel_route(table, &route, position).map(|()| true),
            None => Ok(self.delete_kernel_route(table, &route)),
        }
    }

    fn add_kernel_route(&mut self, table: usize, route: &Route, position: Position) -> Result<()> {
        let (rank, target) = self.translate(route);
        // IPv6 merges routes with gateways into one multipath route, and then reports the whole.
        if route.prefix.network().is_ipv6()
            && let Target::Via(hops) = &target
        {
            self.remove_if(table, route.prefix, rank, |known| {
                let Target::Via(old) = known else { return false };
                old != hops && !old.is_empty() && old.iter().all(|hop| hops.contains(hop))
            });
        }
        self.insert(table, route.prefix, rank, target, position)?;
        self.commit_if_due(table)
    }

    /// Returns false if the route matches none of those with its prefix and rank. It is then one
    /// next hop of an IPv6 multipath route.
    fn delete_kernel_route(&mut self, table: usize, route: &Route) -> bool {
        let (rank, target) = self.translate(route);
        let removal = self.remove_if(table, route.prefix, rank, |known| *known == target);
        removal.removed > 0 || removal.remaining == 0
    }

    fn update_neighbour(&mut self, device: u32, address: IpAddr, reachability: Reachability) {
        let Some(port) = self.port_of(device) else { return };
        let key = (port, address);
        let is_avoided = self.avoids_unresolved && reachability == Reachability::Unresolved;
        if is_avoided != self.draft().unresolved.contains(&key) {
            let unresolved = &mut self.edit().unresolved;
            _ = if is_avoided { unresolved.insert(key) } else { unresolved.remove(&key) };
        }
        let new = match reachability {
            Reachability::Known(mac) => Some(Neighbour { mac, stale: false, permanent: false }),
            Reachability::Stale(mac) => Some(Neighbour { mac, stale: true, permanent: false }),
            _ => None,
        };
        let old = self.draft().neighbours.get(&key).copied();
        if old == new || old.is_some_and(|old| old.permanent) {
            return;
        }
        match new {
            Some(new) => self.edit().neighbours.insert(key, new),
            None => self.edit().neighbours.remove(&key),
        };
    }

    pub(crate) fn forget_kernel_neighbours(&mut self) {
        self.edit().neighbours.retain(|_, neighbour| neighbour.permanent);
        self.edit().unresolved.clear();
    }

    /// Says whether IPv4 multipath routes are to avoid the next hops that do not answer.
    pub(crate) fn set_avoids_unresolved(&mut self, avoids: bool) {
        self.avoids_unresolved = avoids;
        if !avoids && !self.draft().unresolved.is_empty() {
            self.edit().unresolved.clear();
        }
    }

    /// Takes each port's MAC addresses, MTU, IP addresses and VRF from its device.
    pub(crate) fn apply_devices(&mut self, devices: &[Device]) {
        let mut other_addresses = Vec::new();
        for device in devices.iter().filter(|device| self.port_of(device.index).is_none()) {
            let addresses = device.addresses.iter().map(|(address, _)| *address);
            other_addresses.extend(addresses.filter(|address| !address.is_loopback()));
        }
        self.edit().other_addresses = other_addresses;

        let added = self.added_addresses.clone();
        let obeys_policy = self.obeys_policy;
        for (interface, added) in self.edit().interfaces.iter_mut().zip(added) {
            if let Some(device) = devices.iter().find(|it| Some(it.index) == interface.device) {
                interface.mac = Some(device.mac);
                interface.mtu = device.mtu;
                let macvlans = devices.iter().filter(|it| it.is_macvlan_on(device.index));
                interface.aliases = macvlans.map(|macvlan| macvlan.mac).collect();
                let master = devices.iter().find(|it| Some(it.index) == device.master);
                interface.vrf_table = master.and_then(|vrf| vrf.vrf_table).filter(|_| obeys_policy);
                interface.addresses = device.addresses.iter().copied().chain(added).collect();
            }
        }
    }
}
