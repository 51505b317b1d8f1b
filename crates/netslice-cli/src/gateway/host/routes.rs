//! The gateway's routes in the main table: into its TAP, around it, and the blackholes behind both.

use super::PROTOCOL;
use super::coverage::{Coverage, is_within};
use super::detours::{self, Detour};
use super::plan::{Devices, Plan, as_routes};
use crate::gateway::config::Site;
use netslice::kernel::{Editor, NextHop, Route, RouteKind};
use netslice::wire::{Mac, Prefix};
use netslice::{Error, Result};
use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

/// The metric of each kind of route.
pub const INTO_TAP: u32 = 1;
const AROUND: u32 = 2;
const BLACKHOLE: u32 = 0xffff_ff00;
/// RFC 8200 §5.
const LEAST_IPV6_MTU: usize = 1280;

pub fn hops(route: &Route) -> &[NextHop] {
    if let RouteKind::Unicast(hops) = &route.kind { hops } else { &[] }
}

/// Where the host would send `net` if we had no routes.
fn usual_hop(routes: &[Route], net: Prefix) -> Option<NextHop> {
    let fitting = routes.iter().filter(|it| it.protocol != PROTOCOL && is_within(net, it.prefix));
    let hop = hops(fitting.max_by_key(|route| (route.prefix.bits(), !route.metric))?).first()?;
    Some(NextHop::new(hop.device, hop.gateway))
}

/// The prefixes that a site has routes for.
pub struct Routes {
    remote: BTreeSet<Prefix>,
    held_back: Vec<Prefix>,
    /// Those of the other family, if the file lets it pass.
    released: Vec<Prefix>,
    around: Vec<Prefix>,
    covered: Coverage,
}

/// What [`Routes::restore`] has done and found.
#[derive(Default)]
pub struct Restored {
    pub added: usize,
    pub detours: Vec<Detour>,
    /// Why something that is exempt cannot be reached. Nothing leaks for that.
    pub unreachable: Option<Error>,
}

impl Routes {
    pub fn of(site: &Site) -> Self {
        let remote: BTreeSet<_> = site.remote_nets().flat_map(as_routes).collect();
        let other_family = site.other_family().map(as_routes).unwrap_or_default();
        let (held_back, released) = match site.held_back() {
            Some(_) => (other_family, Vec::new()),
            None => (Vec::new(), other_family),
        };
        let covered = Coverage::of(remote.iter().chain(&held_back).copied());
        let around = site.exempt_nets().filter(|&net| covered.covering(net).is_some()).collect();
        Routes { remote, held_back, released, around, covered }
    }

    /// Whether a change to a route for `prefix` could matter.
    pub fn depend_on(&self, prefix: Prefix) -> bool {
        self.covered.covering(prefix).is_some()
            || self.around.iter().any(|&net| is_within(net, prefix))
    }

    /// Adds the routes that are missing.
    pub fn restore(&self, editor: &mut Editor, plan: &Plan, devices: &Devices) -> Result<Restored> {
        let routes = editor.routes(|route| self.depend_on(route.prefix))?;
        let ours = routes.iter().filter(|route| route.protocol == PROTOCOL);
        let ours: BTreeMap<_, _> = ours.map(|it| ((it.prefix, it.metric), hops(it))).collect();
        let is_missing = |net, metric| !ours.contains_key(&(net, metric));
        let mut restored = Restored::default();

        for &net in &self.around {
            let wanted = usual_hop(&routes, net);
            let present = ours.get(&(net, AROUND)).and_then(|hops| hops.first()).copied();
            let outcome = match wanted {
                _ if wanted == present => Ok(()),
                Some(_) => editor.put_route(net, AROUND, wanted),
                None => editor.remove_route(net, AROUND),
            };
            restored.unreachable = restored.unreachable.or(outcome.err());
        }
        for &net in self.held_back.iter().filter(|&&net| is_missing(net, BLACKHOLE)) {
            // A kernel without IPv6 refuses it, and has nothing to hold back.
            restored.added += usize::from(editor.put_route(net, BLACKHOLE, None).is_ok());
        }
        for &net in self.remote.iter().filter(|&&net| is_missing(net, BLACKHOLE)) {
            editor.put_route(net, BLACKHOLE, None)?;
            restored.added += 1;
        }
        if let Some(tap) = devices.tap_if_up() {
            for &net in self.remote.iter().filter(|&&net| is_missing(net, INTO_TAP)) {
                editor.put_route(net, INTO_TAP, Some(NextHop::new(tap.index, None)))?;
                restored.added += 1;
            }
        }
        restored.detours = detours::override_all(editor, &routes, &self.remote, plan, devices)?;
        Ok(restored)
    }

    /// Removes what an earlier file has left, and this one contradicts. The blackholes of networks
    /// that are no longer remote stay.
    pub fn remove_outdated(&self, editor: &mut Editor, devices: &Devices) -> Result<()> {
        let tap = devices.tap.as_ref().map(|tap| tap.index);
        let is_outdated = |route: &Route| match route.metric {
            AROUND => {
                self.covered.covering(route.prefix).is_some()
                    && !self.around.contains(&route.prefix)
            }
            // Those within our networks are overrides, which `restore` looks after.
            ..=INTO_TAP => {
                hops(route).iter().any(|hop| Some(hop.device) == tap)
                    && self.covered.covering(route.prefix).is_none()
            }
            _ => self.released.contains(&route.prefix) && !self.remote.contains(&route.prefix),
        };
        let routes = editor.routes(|route| route.protocol == PROTOCOL && is_outdated(route))?;
        routes.iter().try_for_each(|route| editor.remove_route(route.prefix, route.metric))
    }
}

/// Removes the routes that outlast a gateway: those of one site, or all. Returns their number.
pub fn remove(editor: &mut Editor, site: Option<&Site>) -> Result<usize> {
    let wanted = site.map(Routes::of);
    let is_its = |route: &Route, wanted: &Routes| match route.metric {
        AROUND => wanted.covered.covering(route.prefix).is_some(),
        _ => wanted.remote.contains(&route.prefix) || wanted.held_back.contains(&route.prefix),
    };
    let routes = editor.routes(|route| {
        route.protocol == PROTOCOL
            && route.metric > INTO_TAP
            && wanted.as_ref().is_none_or(|wanted| is_its(route, wanted))
    })?;
    routes.iter().try_for_each(|route| editor.remove_route(route.prefix, route.metric))?;
    Ok(routes.len())
}

/// Gives the TAP its MTU, and the group that the firewall lets packets into.
pub fn set_up_tap(editor: &mut Editor, site: &Site, mac: Mac, wan_mtu: usize) -> Result<()> {
    let Some(name) = site.lan.tap() else { return Ok(()) };
    let mtus = site.links.iter().map(|link| {
        let remote = link.remote.as_ref().and_then(|(host, _)| host.parse().ok());
        link.tunnel.inner_mtu(wan_mtu, link.local.or(remote).is_none_or(|end| end.is_ipv6()))
    });
    let least = site.remote_nets().any(|net| net.network().is_ipv6()).then_some(LEAST_IPV6_MTU);
    let mtu = mtus.min().max(least).unwrap_or(wan_mtu);
    let device = editor.device(name)?;
    editor.make_point_to_point(device, mac, mtu.min(65_000))?;
    editor.set_group(device, PROTOCOL.into())
}

/// For each of `peers` that our routes hide, the address that the host would use without them.
pub fn sources_towards(site: &Site, peers: &[IpAddr]) -> Result<BTreeMap<IpAddr, IpAddr>> {
    let mut editor = Editor::open(PROTOCOL)?;
    let tap = site.lan.tap().and_then(|name| editor.device(name).ok());
    let mut hidden = peers.to_vec();
    hidden.retain(|&peer| editor.device_towards(peer).is_none_or(|device| Some(device) == tap));
    if hidden.is_empty() {
        return Ok(BTreeMap::new());
    }
    let routes = editor.routes(|route| hidden.iter().any(|&peer| route.prefix.contains(peer)))?;
    let devices = super::all_devices()?;
    let source = |peer: IpAddr| {
        let hop = usual_hop(&routes, peer.into())?;
        let device = devices.iter().find(|device| device.index == hop.device)?;
        let is_usable = |own: IpAddr| match own {
            IpAddr::V4(_) => peer.is_ipv4(),
            IpAddr::V6(own) => peer.is_ipv6() && !own.is_unicast_link_local(),
        };
        let usable = device.addresses.iter().filter(|(own, _)| is_usable(*own));
        let neighbour = hop.gateway.unwrap_or(peer);
        let (own, _) = usable.min_by_key(|(_, subnet)| !subnet.contains(neighbour))?;
        Some((peer, *own))
    };
    Ok(hidden.iter().copied().filter_map(source).collect())
}
