//! Detours are other programs' routes that send part of a remote network around the tunnel. Where
//! the LAN is a TAP, the gateway overrides them with routes into the TAP.

use super::ROUTE_PROTOCOL;
use super::address_set::{halves, is_within};
use super::plan::{Devices, ProtectionPlan, as_routes};
use super::routes::{TAP_METRIC, hops};
use netslice::kernel::{Editor, Route};
use netslice::wire::Prefix;
use netslice::{Error, Result};
use std::collections::{BTreeMap, BTreeSet};

/// A routing daemon may install a million detours. The firewall drops the packets of those beyond
/// this limit.
const MAX_OVERRIDDEN: usize = 1024;

/// The prefix of a route that bypasses the tunnel.
pub struct Detour {
    pub prefix: Prefix,
    /// Whether our routes make the host's packets take the tunnel anyway.
    pub is_overridden: bool,
}

/// A default route is no detour, since our two /1 routes win over it. Nor is a route in a family
/// that is held back, since that family has no tunnel to bypass.
pub fn is_detour(route: &Route, plan: &ProtectionPlan, devices: &Devices) -> bool {
    let tap = devices.tap.as_ref().map(|tap| tap.index);
    let is_tunnel = |device| Some(device) == tap || devices.tunnels.contains(&device);
    route.protocol != ROUTE_PROTOCOL
        && route.prefix.bits() > 0
        && hops(route).iter().any(|hop| !is_tunnel(hop.device))
        && plan.tunnelled(route.prefix).is_some()
}

/// The error for a detour, with `outcome` appended to the cause. It never advises deleting a
/// connected route, which would cut the host off from its link.
pub fn explain(prefix: Prefix, plan: &ProtectionPlan, outcome: &str) -> Error {
    if plan.colliding.contains(&prefix) {
        let cause = format!("this subnet of the host collides with a remote network{outcome}");
        Error::new(prefix, cause).fix("renumber one of them, or name the subnet in bypass_nets")
    } else {
        Error::new(prefix, format!("a route leads around the tunnel{outcome}"))
            .fix(format!("run `ip route delete {prefix} dev DEVICE`, or name it in bypass_nets"))
    }
}

/// The lowest metric that the kernel accepts. For IPv6, zero would select the default metric.
fn best_metric(net: Prefix) -> u32 {
    net.network().is_ipv6().into()
}

/// The prefixes that override a detour. They are longer than the detour's where possible, so that
/// they win whatever its metric is, and `ip route delete` still finds the detour.
fn overriding(detour: Prefix, blocked: &[Prefix]) -> Vec<Prefix> {
    let mut found = Vec::new();
    for part in halves(detour).map_or(vec![detour], Vec::from) {
        if blocked.iter().any(|&net| is_within(part, net)) {
            found.push(part);
        } else {
            found.extend(blocked.iter().filter(|&&net| is_within(net, part)));
        }
    }
    found
}

/// Overrides the detours among `routes` if there is a TAP, and removes overrides whose detour is
/// gone. `remote` has the prefixes that are routed into the TAP in any case.
pub fn override_all(
    editor: &mut Editor,
    routes: &[Route],
    remote: &BTreeSet<Prefix>,
    plan: &ProtectionPlan,
    devices: &Devices,
) -> Result<Vec<Detour>> {
    let found = routes.iter().filter(|route| is_detour(route, plan, devices));
    let found: BTreeSet<_> = found.map(|route| route.prefix).collect();
    let mut detours: Vec<_> =
        found.iter().map(|&prefix| Detour { prefix, is_overridden: false }).collect();
    let Some(tap) = devices.tap_if_up() else { return Ok(detours) };
    let is_into_tap = |route: &Route| hops(route).iter().any(|hop| hop.device == tap.index);

    // The kernel lists the routes of one prefix in the order in which it tries them.
    let mut winners = BTreeMap::new();
    for route in routes {
        winners.entry(route.prefix).or_insert(route);
    }
    let blocked = if detours.is_empty() { Vec::new() } else { plan.blocked.prefixes() };
    let mut wanted = BTreeSet::new();
    for detour in detours.iter_mut().take(MAX_OVERRIDDEN) {
        // A route into the TAP has no next hop, so it cannot lead into a route-based tunnel.
        let tunnelled = plan.tunnelled(detour.prefix).map(as_routes).unwrap_or_default();
        if !tunnelled.iter().any(|net| remote.contains(net)) {
            continue;
        }
        detour.is_overridden = true;
        for net in overriding(detour.prefix, &blocked) {
            let winner = winners.get(&net);
            let is_single = halves(net).is_none();
            // A route that leads elsewhere is another tunnel's, or a detour that gets overrides of
            // its own. Only a host route has no longer prefix to override it with.
            let is_taken = winner.is_some_and(|route| !is_into_tap(route));
            let is_host_detour = is_single && found.contains(&net);
            if is_taken && !is_host_detour {
                continue;
            }
            let is_new = wanted.insert(net);
            if !is_new || winner.is_some_and(|route| is_into_tap(route)) {
                continue;
            }
            let can_win = net.network().is_ipv4() || winner.is_none_or(|route| route.metric > 1);
            if !can_win || editor.prepend_route(net, best_metric(net), tap.index).is_err() {
                detour.is_overridden = false;
            }
        }
    }
    for route in
        routes.iter().filter(|route| route.protocol == ROUTE_PROTOCOL && is_into_tap(route))
    {
        let is_tunnel_route = remote.contains(&route.prefix) && route.metric == TAP_METRIC;
        if route.metric <= TAP_METRIC && !is_tunnel_route && !wanted.contains(&route.prefix) {
            editor.remove_route(route.prefix, route.metric)?;
        }
    }
    Ok(detours)
}
