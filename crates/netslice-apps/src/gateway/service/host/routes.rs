//! The gateway's routes in the main table. There are three kinds, which their metrics tell apart.
//!
//! A *detour* is another program's route that leads around a tunnel, and an *override* is our more
//! specific route that beats it. See `detours.rs`.

use super::ROUTE_PROTOCOL;
use super::address_set::{AddressSet, is_within};
use super::detours::{self, Detour};
use super::plan::{Devices, ProtectionPlan, as_routes, link_scope};
use crate::gateway::Selectors;
use crate::gateway::inner::LEAST_IPV6_MTU;
use crate::gateway::settings::{Endpoint, Site};
use netslice::kernel::{Device, Editor, NextHop, Route, RouteKind};
use netslice::wire::{Mac, Prefix};
use netslice::{Error, Result};
use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

/// Sends a remote network into the TAP.
pub const TAP_METRIC: u32 = 1;
/// Sends an exempt network where the host would send it without the gateway.
const BYPASS_METRIC: u32 = 2;
/// Drops a remote network's packets when there is no TAP route, as after the gateway has stopped.
const BLACKHOLE_METRIC: u32 = 0xffff_ff00;

/// The next hops of a unicast route, and none for any other kind.
pub fn hops(route: &Route) -> &[NextHop] {
    if let RouteKind::Unicast(hops) = &route.kind { hops } else { &[] }
}

/// Where the host would send `net` without our routes.
pub fn usual_hop(routes: &[Route], net: Prefix) -> Option<NextHop> {
    let fitting = routes
        .iter()
        .filter(|route| route.protocol != ROUTE_PROTOCOL && is_within(net, route.prefix));
    let hop =
        hops(fitting.max_by_key(|route| (route.prefix.bits(), Reverse(route.metric)))?).first()?;
    Some(NextHop::new(hop.device, hop.gateway))
}

fn is_routable(address: IpAddr) -> bool {
    !address.is_loopback() && !link_scope().any(|net| net.contains(address))
}

/// The prefixes that a site has routes for.
pub struct SiteRoutes {
    /// The remote networks, which get a blackhole.
    remote: BTreeSet<Prefix>,
    /// Those of them that get a TAP route too. The others are left to a routing daemon.
    into_tap: BTreeSet<Prefix>,
    /// The IP version that a full tunnel does not carry. It gets only blackholes.
    blocked_family: Vec<Prefix>,
    /// That IP version, if `bypass_nets` lets it pass. Its old blackholes must be removed.
    bypassed_family: Vec<Prefix>,
    /// The exempt networks that lie within `covered`.
    bypass: Vec<Prefix>,
    /// The union of `remote` and `blocked_family`.
    covered: AddressSet,
    /// The prefixes of `covered` in order, if the WAN is a socket and so needs routes to them.
    covered_prefixes: Vec<Prefix>,
}

/// What [`SiteRoutes::restore`] has done and found.
#[derive(Default)]
pub struct Restored {
    pub added: usize,
    pub detours: Vec<Detour>,
    /// Why an exempt network could not be routed. This causes no leak.
    pub unreachable: Option<Error>,
}

impl SiteRoutes {
    pub fn of(site: &Site) -> Self {
        let remote: BTreeSet<_> = site.remote_nets().flat_map(as_routes).collect();
        let other_family = site.other_family().map(as_routes).unwrap_or_default();
        let (blocked_family, bypassed_family) = match site.blocked_family() {
            Some(_) => (other_family, Vec::new()),
            None => (Vec::new(), other_family),
        };
        let covered = AddressSet::of(remote.iter().chain(&blocked_family).copied());
        let bypass = site.exempt_nets().filter(|&net| covered.covering(net).is_some()).collect();
        let covered_prefixes = if site.uses_socket { covered.prefixes() } else { Vec::new() };
        let into_tap = site.selected_nets().flat_map(as_routes).collect();
        SiteRoutes {
            remote,
            into_tap,
            blocked_family,
            bypassed_family,
            bypass,
            covered,
            covered_prefixes,
        }
    }

    /// Whether our routes cover all of `net`.
    pub fn cover(&self, net: Prefix) -> bool {
        self.covered.covering(net).is_some()
    }

    pub fn covered_prefixes(&self) -> &[Prefix] {
        &self.covered_prefixes
    }

    /// Whether a change to a route for `prefix` could matter.
    pub fn depend_on(&self, prefix: Prefix) -> bool {
        // A prefix sorts directly before those within it.
        let next = self.covered_prefixes.partition_point(|&net| net < prefix);
        let mut dependent = self.bypass.iter().chain(self.covered_prefixes.get(next));
        self.cover(prefix) || dependent.any(|&net| is_within(net, prefix))
    }

    /// Adds the routes that are missing.
    pub fn restore(
        &self,
        editor: &mut Editor,
        plan: &ProtectionPlan,
        devices: &Devices,
    ) -> Result<Restored> {
        let routes = editor.routes(|route| self.depend_on(route.prefix))?;
        let ours = routes.iter().filter(|route| route.protocol == ROUTE_PROTOCOL);
        let ours: BTreeMap<_, _> =
            ours.map(|route| ((route.prefix, route.metric), hops(route))).collect();
        let is_missing = |net, metric| !ours.contains_key(&(net, metric));
        let mut restored = Restored::default();

        for &net in &self.bypass {
            let wanted = usual_hop(&routes, net);
            let present = ours.get(&(net, BYPASS_METRIC)).and_then(|hops| hops.first()).copied();
            if wanted == present {
                continue;
            }
            let outcome = match wanted {
                Some(_) => editor.put_route(net, BYPASS_METRIC, wanted),
                None => editor.remove_route(net, BYPASS_METRIC),
            };
            restored.unreachable = restored.unreachable.or(outcome.err());
        }
        for &net in self.blocked_family.iter().filter(|&&net| is_missing(net, BLACKHOLE_METRIC)) {
            // A kernel without IPv6 refuses it, and has nothing to hold back.
            if editor.put_route(net, BLACKHOLE_METRIC, None).is_ok() {
                restored.added += 1;
            }
        }
        for &net in self.remote.iter().filter(|&&net| is_missing(net, BLACKHOLE_METRIC)) {
            editor.put_route(net, BLACKHOLE_METRIC, None)?;
            restored.added += 1;
        }
        if let Some(tap) = devices.tap_if_up() {
            for &net in self.into_tap.iter().filter(|&&net| is_missing(net, TAP_METRIC)) {
                editor.put_route(net, TAP_METRIC, Some(NextHop::new(tap.index, None)))?;
                restored.added += 1;
            }
        }
        restored.detours = detours::override_all(editor, &routes, &self.into_tap, plan, devices)?;
        Ok(restored)
    }

    /// Routes each remote network into the host's own TAP, if the host has an address that a tunnel
    /// to it carries. That address is the route's source, since the kernel would pick any.
    pub fn restore_host_routes(
        &self,
        editor: &mut Editor,
        site: &Site,
        devices: &Devices,
    ) -> Result<()> {
        let Some(tap) = devices.host_tap.as_ref().filter(|tap| tap.is_up) else { return Ok(()) };
        let mut wanted = BTreeMap::new();
        for tunnel in site.tunnels.iter().map(|settings| &settings.tunnel) {
            let is_carried = |own: &IpAddr| {
                is_routable(*own) && tunnel.local_nets.iter().any(|net| net.contains(*own))
            };
            let sources: Vec<_> = devices.addresses().filter(is_carried).collect();
            for net in tunnel.remote_nets.iter().copied().flat_map(as_routes) {
                let source = sources.iter().find(|own| own.is_ipv4() == net.network().is_ipv4());
                if let Some(&source) = source.filter(|_| !self.bypass.contains(&net)) {
                    wanted.entry(net).or_insert(source);
                }
            }
        }
        let is_into_tap = |route: &Route| hops(route).iter().any(|hop| hop.device == tap.index);
        for route in editor.routes(|it| it.protocol == ROUTE_PROTOCOL && is_into_tap(it))? {
            match wanted.get(&route.prefix) {
                Some(&source) if route.source == Some(source) => _ = wanted.remove(&route.prefix),
                Some(_) => {}
                None => editor.remove_route(route.prefix, route.metric)?,
            }
        }
        for (net, source) in wanted {
            let outcome = editor.put_device_route(net, TAP_METRIC, tap.index, Some(source));
            // An IPv6 address is refused until duplicate address detection ends, which causes
            // another pass.
            if source.is_ipv4() {
                outcome?;
            }
        }
        Ok(())
    }

    /// Removes routes of an earlier version of the file that contradict this one. The blackholes of
    /// networks that are no longer remote stay.
    pub fn remove_outdated(&self, editor: &mut Editor, devices: &Devices) -> Result<()> {
        let tap = devices.tap.as_ref().map(|tap| tap.index);
        let is_outdated = |route: &Route| match route.metric {
            BYPASS_METRIC => {
                self.covered.covering(route.prefix).is_some()
                    && !self.bypass.contains(&route.prefix)
            }
            // TAP routes within our networks are overrides, which `restore` maintains.
            ..=TAP_METRIC => {
                hops(route).iter().any(|hop| Some(hop.device) == tap)
                    && self.covered.covering(route.prefix).is_none()
            }
            _ => {
                self.bypassed_family.contains(&route.prefix) && !self.remote.contains(&route.prefix)
            }
        };
        let routes =
            editor.routes(|route| route.protocol == ROUTE_PROTOCOL && is_outdated(route))?;
        routes.iter().try_for_each(|route| editor.remove_route(route.prefix, route.metric))
    }
}

/// Removes the routes that outlast a gateway: those of one site, or all. Returns how many.
pub fn remove(editor: &mut Editor, site: Option<&Site>) -> Result<usize> {
    let wanted = site.map(SiteRoutes::of);
    let belongs_to = |route: &Route, wanted: &SiteRoutes| match route.metric {
        BYPASS_METRIC => wanted.covered.covering(route.prefix).is_some(),
        _ => wanted.remote.contains(&route.prefix) || wanted.blocked_family.contains(&route.prefix),
    };
    let routes = editor.routes(|route| {
        route.protocol == ROUTE_PROTOCOL
            && route.metric > TAP_METRIC
            && wanted.as_ref().is_none_or(|wanted| belongs_to(route, wanted))
    })?;
    routes.iter().try_for_each(|route| editor.remove_route(route.prefix, route.metric))?;
    Ok(routes.len())
}

/// Sets the TAP's MTU, and puts it in the device group that the firewall lets packets into.
pub fn set_up_tap(editor: &mut Editor, site: &Site, lan_mac: Mac, wan_mtu: usize) -> Result<()> {
    let Some(name) = site.tap() else { return Ok(()) };
    let mac = if site.host_tap.is_some() { Selectors::HOST_MAC } else { lan_mac };
    let mtus = site.tunnels.iter().map(|settings| {
        let outer = settings.local.or(settings.remote.as_ref().and_then(Endpoint::address));
        // While the outer family is unknown, leave room for the longer IPv6 header.
        settings.tunnel.inner_mtu(wan_mtu, outer.is_none_or(|address| address.is_ipv6()))
    });
    let least = site.remote_nets().any(|net| net.network().is_ipv6()).then_some(LEAST_IPV6_MTU);
    let mtu = mtus.min().max(least).unwrap_or(wan_mtu);
    let device = editor.device(name)?;
    editor.make_point_to_point(device, mac, mtu.min(65_000))?;
    editor.set_group(device, ROUTE_PROTOCOL.into())
}

/// For each of `peers` that our routes cover, the source address that the host would use without
/// those routes.
pub fn sources_towards(site: &Site, peers: &[IpAddr]) -> Result<BTreeMap<IpAddr, IpAddr>> {
    if peers.is_empty() {
        return Ok(BTreeMap::new());
    }
    let mut editor = Editor::open(ROUTE_PROTOCOL)?;
    let tap = site.tap().and_then(|name| editor.device(name).ok());
    let mut hidden = peers.to_vec();
    hidden.retain(|&peer| editor.device_towards(peer).is_none_or(|device| Some(device) == tap));
    if hidden.is_empty() {
        return Ok(BTreeMap::new());
    }
    let routes = editor.routes(|route| hidden.iter().any(|&peer| route.prefix.contains(peer)))?;
    let devices = netslice::kernel::devices()?;
    let mut sources = BTreeMap::new();
    for peer in hidden {
        if let Some(source) = usual_source(peer, &routes, &devices) {
            sources.insert(peer, source);
        }
    }
    Ok(sources)
}

/// An address of the device that leads to `peer`, preferably one in the next hop's subnet.
fn usual_source(peer: IpAddr, routes: &[Route], devices: &[Device]) -> Option<IpAddr> {
    let hop = usual_hop(routes, peer.into())?;
    let device = devices.iter().find(|device| device.index == hop.device)?;
    let is_usable = |own: IpAddr| match own {
        IpAddr::V4(_) => peer.is_ipv4(),
        IpAddr::V6(own) => peer.is_ipv6() && !own.is_unicast_link_local(),
    };
    let usable = device.addresses.iter().filter(|(own, _)| is_usable(*own));
    let neighbour = hop.gateway.unwrap_or(peer);
    let (own, _) = usable.min_by_key(|(_, subnet)| !subnet.contains(neighbour))?;
    Some(*own)
}
