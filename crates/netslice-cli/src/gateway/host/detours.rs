//! Other programs' routes that lead a part of a remote network around the tunnel, and our routes into
//! the TAP that override them.

use super::PROTOCOL;
use super::coverage::{halves, is_within};
use super::plan::{Devices, Plan};
use super::routes::{INTO_TAP, hops};
use netslice::kernel::{Editor, Route};
use netslice::wire::Prefix;
use netslice::{Error, Result};
use std::collections::{BTreeMap, BTreeSet};

/// A routing daemon may have a million detours. The firewall drops the packets of the rest.
const MAX_OVERRIDDEN: usize = 1024;

pub struct Detour {
    pub prefix: Prefix,
    /// Whether the host's packets take the tunnel all the same.
    pub is_overridden: bool,
}

/// A default route loses to our halves, and a family that is held back has no tunnel to go around.
pub fn is_detour(route: &Route, plan: &Plan, devices: &Devices) -> bool {
    let tap = devices.tap.as_ref().map(|tap| tap.index);
    let is_tunnel = |device| Some(device) == tap || devices.tunnels.contains(&device);
    route.protocol != PROTOCOL
        && route.prefix.bits() > 0
        && hops(route).iter().any(|hop| !is_tunnel(hop.device))
        && plan.tunnelled(route.prefix).is_some()
}

/// Deleting the route of a subnet would cut the host off from its link, so that is never the advice.
pub fn explain(prefix: Prefix, plan: &Plan, outcome: &str) -> Error {
    if plan.colliding.contains(&prefix) {
        let cause = format!("this subnet of the host collides with a remote network{outcome}");
        Error::new(prefix, cause).fix("renumber one of them, or name the subnet in bypass_nets")
    } else {
        Error::new(prefix, format!("a route leads around the tunnel{outcome}"))
            .fix(format!("run `ip route delete {prefix} dev DEVICE`, or name it in bypass_nets"))
    }
}

/// The lowest that the kernel has. For IPv6, zero stands for its default.
fn best_metric(net: Prefix) -> u32 {
    net.network().is_ipv6().into()
}

/// The prefixes that override a detour. They are longer than its own where they can be, so that they
/// win whatever its metric, and `ip route delete` still finds the detour.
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

/// Overrides the detours among `routes` if there is a TAP, and removes overrides that have no detour
/// left. `remote` are the prefixes that have routes into the TAP anyway.
pub fn override_all(
    editor: &mut Editor,
    routes: &[Route],
    remote: &BTreeSet<Prefix>,
    plan: &Plan,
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
        detour.is_overridden = true;
        for net in overriding(detour.prefix, &blocked) {
            let winner = winners.get(&net);
            let is_single = halves(net).is_none();
            // Such a route is another tunnel's, or a detour with overrides of its own.
            let is_taken = winner.is_some_and(|it| !is_into_tap(it));
            if is_taken && !(is_single && found.contains(&net)) {
                continue;
            }
            if !wanted.insert(net) || winner.is_some_and(|it| is_into_tap(it)) {
                continue;
            }
            let can_win = net.network().is_ipv4() || winner.is_none_or(|it| it.metric > 1);
            detour.is_overridden &=
                can_win && editor.prepend_route(net, best_metric(net), tap.index).is_ok();
        }
    }
    for route in routes.iter().filter(|it| it.protocol == PROTOCOL && is_into_tap(it)) {
        let is_usual = remote.contains(&route.prefix) && route.metric == INTO_TAP;
        if route.metric <= INTO_TAP && !is_usual && !wanted.contains(&route.prefix) {
            editor.remove_route(route.prefix, route.metric)?;
        }
    }
    Ok(detours)
}
