//! The route lookups that the host's policy makes for a packet: its own route, that for the reverse
//! path filter, and those of nftables' `fib` and `rt`.

use crate::common::firewall::{NO_DEVICE, Packet, Routes, Slot, Unreadable};
use crate::common::routing::policy::{DeviceSettings, Devices, HostPolicy, Route, RouteRequest};
use crate::common::routing::table::{Fib, Snapshot, Target, Way};
use netslice::kernel::nftables::{RouteQuery, RouteResult, Side};
use std::net::IpAddr;

// `RTN_*`
const UNICAST: u128 = 1;
const LOCAL: u128 = 2;
const BLACKHOLE: u128 = 6;
const UNREACHABLE: u128 = 7;
const PROHIBIT: u128 = 8;
const STRICT: u32 = 1;

#[derive(Clone, Copy)]
pub struct RouteQueries<'a> {
    pub policy: &'a HostPolicy,
    pub fib: &'a Fib,
    pub snapshot: &'a Snapshot,
}

impl<'a> RouteQueries<'a> {
    /// The packet's route, if it went to `destination`.
    #[inline(always)]
    pub fn route(&self, packet: &Packet<'_>, destination: IpAddr) -> Route {
        let rules = &self.policy.routing[usize::from(packet.is_ipv6)];
        if !rules.matter(!self.snapshot.other_tables.is_empty()) {
            return Route::Target(self.fib.lookup(destination));
        }
        let mut request = RouteRequest::of(packet, &self.policy.devices);
        request.destination = destination;
        self.look_up(&request)
    }

    /// Whether every IPv4 packet is routed by the main table, as one from its port's own device.
    pub fn needs_only_main_table(&self) -> bool {
        let is_plain =
            |device: &DeviceSettings| device.macvlan.is_none() && device.master.is_none();
        !self.policy.routing[0].matter(!self.snapshot.other_tables.is_empty())
            && self.policy.devices.settings.iter().all(is_plain)
    }

    fn look_up(&self, request: &RouteRequest) -> Route {
        let rules = &self.policy.routing[usize::from(request.source.is_ipv6())];
        rules.route(request, self.fib, self.snapshot)
    }

    #[inline(always)]
    pub fn target(&self, route: Route) -> Option<&'a Target> {
        let Route::Target(number) = route else { return None };
        self.snapshot.target(number)
    }

    pub fn hops(&self, route: Route) -> &'a [Way] {
        match self.target(route) {
            Some(Target::Via(hops)) => hops,
            _ => &[],
        }
    }

    /// Whether the route leaves by the device with this number, or by a member of that VRF.
    fn leaves_by(&self, route: Route, device: u64) -> Result<bool, Unreadable> {
        let devices = &self.policy.devices;
        let is_port = device <= self.snapshot.interfaces.len() as u64;
        if route == Route::Unknown || (!is_port && self.target(route) == Some(&Target::Elsewhere)) {
            return Err(Unreadable::Unknown);
        }
        let mut used = self.hops(route).iter().map(|hop| Devices::of_port(hop.port));
        Ok(used.any(|port| port == device || devices.routed_from(port) == device))
    }

    fn exists(&self, route: Route) -> Result<bool, Unreadable> {
        match route {
            Route::Unknown => Err(Unreadable::Unknown),
            _ => Ok(!self.hops(route).is_empty() || self.target(route) == Some(&Target::Elsewhere)),
        }
    }

    /// Whether an IPv4 packet that is to leave by `output` passes `rp_filter` (RFC 3704).
    #[inline(always)]
    pub fn has_reverse_path(&self, packet: &Packet<'_>, output: u64) -> Result<bool, Unreadable> {
        let input = self.policy.devices.routed_from(packet[Slot::Input]);
        if packet.is_ipv6 || self.policy.devices.get(input).reverse_path_filter == 0 {
            return Ok(true);
        }
        self.leads_back(packet, input, output)
    }

    fn leads_back(&self, packet: &Packet<'_>, input: u64, output: u64) -> Result<bool, Unreadable> {
        let devices = &self.policy.devices;
        let settings = devices.get(input);
        let back = if self.policy.routing[0].matter(!self.snapshot.other_tables.is_empty()) {
            let mut request = RouteRequest::of(packet, devices).reversed(output);
            if !settings.validates_by_mark {
                request.mark = 0;
            }
            self.look_up(&request)
        } else {
            Route::Target(self.fib.lookup(packet.source()))
        };
        match self.target(back) {
            // Only the kernel knows which device has that address.
            Some(Target::Host) if settings.accepts_local => Err(Unreadable::Unknown),
            _ if settings.reverse_path_filter == STRICT => self.leaves_by(back, input),
            _ => self.exists(back),
        }
    }

    fn address_type(&self, request: &RouteRequest) -> Result<u128, Unreadable> {
        let address = request.destination;
        let in_vrf = request.vrf_table.and_then(|table| self.snapshot.lookup_in(table, address));
        let number = in_vrf.map_or_else(|| self.fib.lookup(address), |(number, _)| number);
        if self.snapshot.target(number) == Some(&Target::Host) {
            return Ok(LOCAL);
        }
        // For IPv4 the kernel reads only the local table.
        if address.is_ipv4() {
            return Ok(UNICAST);
        }
        let route = self.look_up(request);
        Ok(match (route, self.target(route)) {
            (Route::Blackhole, _) | (_, Some(Target::Blackhole)) => BLACKHOLE,
            (Route::Prohibited, _) | (_, Some(Target::Prohibit)) => PROHIBIT,
            _ if self.exists(route)? => UNICAST,
            _ => UNREACHABLE,
        })
    }
}

impl Routes for RouteQueries<'_> {
    fn query(&self, query: RouteQuery, packet: &Packet<'_>) -> Result<u128, Unreadable> {
        let devices = &self.policy.devices;
        let mut request = RouteRequest::of(packet, devices);
        if query.of_source {
            request = request.reversed(NO_DEVICE);
        }
        request.input = NO_DEVICE;
        if !query.uses_mark {
            request.mark = 0;
        }
        let required = query.through.map(|side| match side {
            Side::Input => packet[Slot::Input],
            Side::Output => packet[Slot::Output],
        });
        if query.result == RouteResult::AddressType {
            return match self.address_type(&request)? {
                // Only the kernel knows which device has that address.
                LOCAL if required.is_some() => Err(Unreadable::Unknown),
                kind => Ok(kind),
            };
        }
        let route = self.look_up(&request);
        let device = match (required, self.hops(route).first()) {
            (Some(device), _) if self.leaves_by(route, device)? => device,
            (Some(_), _) => NO_DEVICE,
            (None, Some(hop)) => Devices::of_port(hop.port),
            (None, None) if !self.exists(route)? => NO_DEVICE,
            (None, None) if query.result == RouteResult::Exists => return Ok(1),
            (None, None) => return Err(Unreadable::Unknown),
        };
        match query.result {
            RouteResult::Device(key) => devices
                .infos
                .get(device as usize)
                .and_then(|it| it.value(key))
                .ok_or(Unreadable::Absent),
            _ => Ok((device != NO_DEVICE).into()),
        }
    }

    fn path_mtu(&self, packet: &Packet<'_>) -> usize {
        let request = RouteRequest::of(packet, &self.policy.devices);
        let routes = [self.look_up(&request), self.look_up(&request.reversed(NO_DEVICE))];
        let interfaces = &self.snapshot.interfaces;
        let of_hop =
            |hop: &Way| hop.mtu.or(interfaces.get(hop.port).map(|interface| interface.mtu));
        let of_routes = routes.into_iter().flat_map(|route| self.hops(route)).filter_map(of_hop);
        let output =
            (packet[Slot::Output] as usize).checked_sub(1).and_then(|port| interfaces.get(port));
        of_routes.chain(output.map(|interface| interface.mtu)).min().unwrap_or(usize::MAX)
    }
}
