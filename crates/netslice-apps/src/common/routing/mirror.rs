//! Applying the kernel's routes, neighbours and addresses to a table.

use super::ranked::Origin;
use super::routes::{Position, Routes};
use super::target::{Neighbour, Target, Way};
use netslice::Result;
use netslice::kernel::{Change, Device, NextHop, Reachability, Route, RouteKind};

impl Routes {
    fn port_of(&self, device: u32) -> Option<usize> {
        self.interfaces().iter().position(|interface| interface.device == Some(device))
    }

    fn translate(&self, route: &Route) -> ((Origin, u32), Target) {
        let way = |hop: &NextHop| {
            Some(Way {
                port: self.port_of(hop.device)?,
                gateway: hop.gateway,
                weight: hop.weight,
                mtu: route.mtu,
            })
        };
        let target = match &route.kind {
            RouteKind::Unicast(hops) => match hops.iter().filter_map(way).collect::<Vec<_>>() {
                ways if ways.is_empty() && !hops.is_empty() => Target::Elsewhere,
                mut ways => {
                    // The kernel lists those of an IPv6 route in no fixed order.
                    ways.sort_by_key(|way| (way.port, way.gateway));
                    Target::Via(ways)
                }
            },
            RouteKind::Local => Target::Host,
            RouteKind::Blackhole => Target::Blackhole,
            RouteKind::Unreachable => Target::Unreachable,
            RouteKind::Prohibit => Target::Prohibit,
            _ => Target::Elsewhere,
        };
        (
            (if target == Target::Host { Origin::Local } else { Origin::Kernel }, route.metric),
            target,
        )
    }

    /// Returns false if the table can only be put right by reading everything again.
    pub(super) fn follow(&mut self, change: Change) -> Result<bool> {
        let (route, position) = match change {
            Change::Appended(route)
            | Change::Prepended(route)
            | Change::Replaced(route)
            | Change::Deleted(route)
                if Some(route.protocol) == self.ignored =>
            {
                return Ok(true);
            }
            Change::Replaced(route) | Change::Deleted(route)
                if self.is_ambiguous(route.prefix, self.translate(&route).0) =>
            {
                return Ok(false);
            }
            Change::Appended(route) => (route, Position::Last),
            Change::Prepended(route) => (route, Position::First),
            Change::Replaced(route) => (route, Position::InPlaceOfFirst),
            Change::Deleted(route) => {
                let (rank, target) = self.translate(&route);
                // If it matches none of those that are there, it is one way of an IPv6 route.
                return Ok(!matches!(
                    self.take_if(route.prefix, rank, |known| *known == target),
                    (0, 1..)
                ));
            }
            Change::Neighbour(device, address, reachability) => {
                let Some(key) = self.port_of(device).map(|port| (port, address)) else {
                    return Ok(true);
                };
                let new = match reachability {
                    Reachability::Known(mac) => Some(Neighbour { mac, stale: false, fixed: false }),
                    Reachability::Stale(mac) => Some(Neighbour { mac, stale: true, fixed: false }),
                    _ => None,
                };
                match (self.snapshot().neighbours.get(&key).copied(), new) {
                    (old, new) if old == new || old.is_some_and(|old| old.fixed) => {}
                    (_, Some(new)) => _ = self.edit().neighbours.insert(key, new),
                    (_, None) => _ = self.edit().neighbours.remove(&key),
                }
                return Ok(true);
            }
            Change::Selective(route) => {
                self.selective = Some(route);
                return Ok(true);
            }
            _ => return Ok(false),
        };
        let (rank, target) = self.translate(&route);
        // IPv6 joins routes with gateways into one, and then tells of the whole.
        if let (Target::Via(ways), true) = (&target, route.prefix.network().is_ipv6()) {
            let is_part = |known: &Target| matches!(known, Target::Via(old) if old != ways && !old.is_empty() && old.iter().all(|way| ways.contains(way)));
            self.take_if(route.prefix, rank, is_part);
        }
        self.put(route.prefix, rank, target, position)
            .and_then(|()| self.commit_now_and_then())
            .map(|()| true)
    }

    pub(super) fn follow_devices(&mut self, devices: &[Device]) {
        let own = self.added_addresses.clone();
        let others = devices.iter().filter(|device| self.port_of(device.index).is_none());
        let others = others
            .flat_map(|device| &device.addresses)
            .map(|(address, _)| *address)
            .filter(|address| !address.is_loopback());
        let others = others.collect();
        self.edit().other_addresses = others;
        for (port, interface) in self.edit().interfaces.iter_mut().enumerate() {
            let Some(device) = devices.iter().find(|device| Some(device.index) == interface.device)
            else {
                continue;
            };
            interface.mac = Some(device.mac);
            interface.mtu = device.mtu;
            interface.addresses = device
                .addresses
                .iter()
                .chain(own.get(port).into_iter().flatten())
                .copied()
                .collect();
        }
    }
}
