//! The routing table of a WAN that is a UDP socket.
//!
//! A peer's address may lie in a remote network, as it always does under a full tunnel. Our own
//! routes would then swallow the tunnel's packets. So a policy rule sends the socket's source ports
//! to a table that has the routes which the WAN would have without the gateway.

use super::ROUTE_PROTOCOL;
use super::routes::{SiteRoutes, hops, usual_hop};
use crate::gateway::service::crc32;
use crate::gateway::settings::Site;
use crate::gateway::{SOURCE_PORTS, ike};
use netslice::Result;
use netslice::kernel::{Editor, NextHop};
use netslice::wire::Prefix;
use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

/// The most routes of the WAN that are copied. Those with the shortest prefixes come first.
const MAX_COPIED: usize = 1024;
const METRIC: u32 = 1;

/// One site's table, and the rule that leads to it.
pub struct SocketRoutes {
    /// Its bytes are [`ROUTE_PROTOCOL`], a hash of the WAN's name, and the listening port.
    number: u32,
    editor: Editor,
    has_ike: bool,
}

fn table_number(site: &Site) -> u32 {
    let hash = crc32(site.wan.device().unwrap_or_default().as_bytes()) as u8;
    let [high, low] = site.listen_port.to_be_bytes();
    u32::from_be_bytes([ROUTE_PROTOCOL, hash, high, low])
}

fn is_link_local(address: &IpAddr) -> bool {
    matches!(address, IpAddr::V6(address) if address.is_unicast_link_local())
}

/// The routes of the main table that lead out of `wan` to the networks which `ours` cover.
fn wanted_routes(
    main: &mut Editor,
    wan: u32,
    ours: &SiteRoutes,
) -> Result<BTreeMap<Prefix, NextHop>> {
    let mut routes = main.routes(|route| {
        route.protocol != ROUTE_PROTOCOL
            && hops(route).first().is_some_and(|hop| hop.device == wan)
            && ours.depend_on(route.prefix)
    })?;
    routes.sort_by_key(|route| route.prefix.bits());
    routes.truncate(MAX_COPIED);
    let within = routes.iter().map(|route| route.prefix).filter(|&net| ours.cover(net));
    let nets = ours.covered_prefixes().iter().copied().chain(within);
    let mut wanted: BTreeMap<_, _> =
        nets.filter_map(|net| Some((net, usual_hop(&routes, net)?))).collect();
    // With `onlink`, no route of the main table shows that a gateway is on the link.
    let gateways: BTreeSet<_> = wanted.values().filter_map(|hop| hop.gateway).collect();
    for gateway in gateways.into_iter().filter(|gateway| !is_link_local(gateway)) {
        wanted.insert(gateway.into(), NextHop::new(wan, None));
    }
    Ok(wanted)
}

impl SocketRoutes {
    pub fn of(site: &Site) -> Result<Self> {
        Ok(SocketRoutes { has_ike: site.has_ike(), ..Self::open(table_number(site))? })
    }

    fn open(number: u32) -> Result<Self> {
        Ok(SocketRoutes {
            number,
            editor: Editor::open(ROUTE_PROTOCOL)?.in_table(number),
            has_ike: false,
        })
    }

    fn set_rules(&mut self, are_wanted: bool) -> Result<()> {
        let port = self.number as u16;
        self.editor.set_udp_rules(ike::PORT..=ike::PORT, are_wanted && self.has_ike)?;
        self.editor.set_udp_rules(port..=port.saturating_add(SOURCE_PORTS - 1), are_wanted)
    }

    /// Brings the table up to date with the `main` one, and adds the rule if it is missing.
    pub fn restore(&mut self, main: &mut Editor, wan: u32, ours: &SiteRoutes) -> Result<()> {
        let mut wanted = wanted_routes(main, wan, ours)?;
        for route in self.editor.routes(|route| route.protocol == ROUTE_PROTOCOL)? {
            match wanted.get(&route.prefix) {
                Some(hop) if hops(&route) == [*hop] => _ = wanted.remove(&route.prefix),
                Some(_) => {}
                None => self.editor.remove_route(route.prefix, route.metric)?,
            }
        }
        // The kernel checks a gateway against the table's own on-link routes, so those come first.
        let mut missing: Vec<_> = wanted.into_iter().collect();
        missing.sort_by_key(|(_, hop)| hop.gateway.is_some());
        for (net, hop) in missing {
            self.editor.put_route(net, METRIC, Some(hop))?;
        }
        self.set_rules(true)
    }

    /// Removes the rule and the routes. Returns how many routes there were.
    pub fn remove(mut self) -> Result<usize> {
        self.set_rules(false)?;
        let routes = self.editor.routes(|route| route.protocol == ROUTE_PROTOCOL)?;
        routes.iter().try_for_each(|route| self.editor.remove_route(route.prefix, route.metric))?;
        Ok(routes.len())
    }

    /// Removes what killed gateways have left: that of `site`, or all. Returns the number of routes.
    pub fn remove_left(site: Option<&Site>) -> Result<usize> {
        let mut numbers = Editor::open(ROUTE_PROTOCOL)?.udp_rule_tables();
        numbers.retain(|&number| match site {
            Some(site) => number == table_number(site),
            None => number.to_be_bytes()[0] == ROUTE_PROTOCOL,
        });
        numbers.into_iter().map(|number| Self::open(number)?.remove()).sum()
    }
}
