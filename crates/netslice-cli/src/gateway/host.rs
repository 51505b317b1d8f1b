//! What a gateway asks of the kernel, so that nothing goes around it, also when it is not running.

use super::config::Site;
use netslice::kernel::{Editor, Mirror, NextHop, Route, RouteKind, forwards};
use netslice::port::Claim;
use netslice::wire::{Mac, Prefix};
use netslice::{Error, Result};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

/// Marks our routes, as in `ip route show proto 110`.
pub const PROTOCOL: u8 = 110;
/// The metrics of routes into the TAP, of those around it, and of the blackholes.
const INTO_TAP: u32 = 1;
const AROUND: u32 = 2;
const LAST_RESORT: u32 = 0xffff_ff00;
const GUARDED_NETS: usize = 32;
/// RFC 8200 §5.
const LEAST_IPV6_MTU: usize = 1280;

fn is_within(inner: Prefix, outer: Prefix) -> bool {
    inner.bits() >= outer.bits() && outer.contains(inner.network())
}

/// A default route becomes two halves, which win over the host's own without replacing it.
fn as_routes(net: Prefix) -> Vec<Prefix> {
    let upper: IpAddr = match net.network() {
        IpAddr::V4(_) => Ipv4Addr::from(1 << 31).into(),
        IpAddr::V6(_) => Ipv6Addr::from(1 << 127).into(),
    };
    match net.bits() {
        0 => [net.network(), upper].into_iter().filter_map(|half| Prefix::new(half, 1)).collect(),
        _ => vec![net],
    }
}

fn hops(route: &Route) -> &[NextHop] {
    if let RouteKind::Unicast(hops) = &route.kind { hops } else { &[] }
}

impl Site {
    fn remote_nets(&self) -> impl Iterator<Item = Prefix> {
        self.links.iter().flat_map(|link| &link.tunnel.remote_nets).copied()
    }

    fn local_nets(&self) -> impl Iterator<Item = Prefix> {
        self.links.iter().flat_map(|link| &link.tunnel.local_nets).copied()
    }

    fn protected(&self) -> Vec<Prefix> {
        self.remote_nets().flat_map(as_routes).collect()
    }

    /// Whether the kernel could send the LAN's packets at all.
    fn involves_kernel(&self) -> bool {
        self.lan.tap().is_some() || self.lan.device().is_some()
    }

    /// Refuses a host that would pass protected traffic in the clear.
    pub fn check_host(&self) -> Result<()> {
        if !self.involves_kernel() {
            return Ok(());
        }
        let is_on_tap = |net| self.addresses.iter().any(|(_, subnet)| is_within(net, *subnet));
        for net in self.local_nets().filter(|&net| !is_on_tap(net)) {
            let (ipv6, devices) = (net.network().is_ipv6(), [self.wan.device(), self.lan.device()]);
            if let Some(device) = devices.into_iter().flatten().find(|it| forwards(it, ipv6)) {
                let setting = if ipv6 { "ipv6.conf.all" } else { &format!("ipv4.conf.{device}") };
                let cause = "the kernel forwards what arrives there, and would do so in the clear";
                return Err(Error::new(device, cause)
                    .fix(format!("run `sysctl net.{setting}.forwarding=0`")));
            }
        }
        let mut editor = Editor::open(PROTOCOL)?;
        let tap = self.lan.tap().and_then(|name| editor.device(name).ok());
        let leaks = |route: &Route| {
            let is_local = |remote: Prefix| {
                self.local_nets()
                    .any(|net| net.bits() > remote.bits() && is_within(route.prefix, net))
            };
            let leaves = |net: Prefix, hop: &NextHop| {
                Some(hop.device) != tap && (hop.gateway.is_some() || route.prefix == net)
            };
            let undercuts = |net: Prefix| {
                is_within(route.prefix, net) && hops(route).iter().any(|hop| leaves(net, hop))
            };
            route.protocol != PROTOCOL
                && self.remote_nets().any(|net| net.bits() > 0 && undercuts(net) && !is_local(net))
        };
        editor.routes(leaks)?.first().map_or(Ok(()), |route| {
            Err(Error::new(
                route.prefix,
                "it is a remote network, and has a route around the tunnel",
            )
            .fix(format!("run `ip route delete {}`", route.prefix)))
        })
    }

    /// Refuses caches that would bring the out-of-memory killer. Those of tunnels that go on are there.
    pub fn check_memory(&self, before: Option<&Site>) -> Result<()> {
        let (running, tunnels) = (before.map(Site::tunnels).unwrap_or_default(), self.tunnels());
        let wanted: u64 =
            tunnels.iter().filter(|it| !running.contains(it)).map(|it| it.features.memory()).sum();
        let info = std::fs::read_to_string("/proc/meminfo").unwrap_or_default();
        let line = info.lines().find_map(|line| line.strip_prefix("MemAvailable:"));
        match line.and_then(|line| line.split_whitespace().next()?.parse::<u64>().ok()) {
            Some(kibibytes) if wanted > kibibytes << 10 => {
                let cause = format!(
                    "the caches of both directions take {} MiB, and {} MiB are free",
                    wanted >> 20,
                    kibibytes >> 10
                );
                Err(Error::new("dedup", cause).fix("make them smaller, at both ends"))
            }
            _ => Ok(()),
        }
    }

    /// Whether a name server may send a peer's traffic there, and so around the tunnels.
    pub fn may_have_peer_at(&self, address: IpAddr) -> bool {
        !self.remote_nets().any(|net| net.bits() > 0 && net.contains(address))
    }

    /// What the host must not get from the WAN: anything to its addresses on the LAN that a tunnel
    /// protects, and anything from a remote network that has no part on the WAN's side.
    pub fn guards(&self) -> Result<Vec<Claim>> {
        let Some(wan) = self.wan.device() else { return Ok(Vec::new()) };
        let (mut editor, devices) = (Editor::open(PROTOCOL)?, Mirror::open()?.0.devices()?);
        let mut addresses = |name: &str| {
            let index = editor.device(name).ok();
            devices.iter().filter(move |it| Some(it.index) == index).flat_map(|it| &it.addresses)
        };
        let on_lan = self.lan.device().map(&mut addresses).into_iter().flatten().map(|it| it.0);
        let on_lan = on_lan.filter(|&own| self.local_nets().any(|net| net.contains(own)));
        let own: Vec<_> =
            on_lan.chain(self.addresses.iter().map(|it| it.0)).map(Prefix::from).collect();
        let peers =
            self.links.iter().filter_map(|link| link.remote.as_ref()?.0.parse::<IpAddr>().ok());
        let outside: Vec<_> =
            addresses(wan).map(|it| it.1).chain(peers.map(Prefix::from)).collect();
        let is_apart =
            |&net: &Prefix| outside.iter().all(|&it| !is_within(it, net) && !is_within(net, it));
        let remote = self.remote_nets().filter(|net| net.bits() > 0 && is_apart(net));
        let remote: Vec<_> = remote.take(GUARDED_NETS).collect();
        let to_own = (!own.is_empty()).then(|| Claim::from_networks(&[]).to(&own));
        Ok(to_own
            .into_iter()
            .chain((!remote.is_empty()).then(|| Claim::from_networks(&remote)))
            .collect())
    }

    /// Adds the routes that outlast the process.
    pub fn block(&self) -> Result<()> {
        let mut editor = Editor::open(PROTOCOL)?;
        let mut nets = self.protected().into_iter().filter(|_| self.involves_kernel());
        nets.try_for_each(|net| editor.put_route(net, LAST_RESORT, None))
    }

    /// Keeps the host's own traffic to the peers out of the tunnels, as it was before them.
    pub fn exempt(&self, peers: &[IpAddr]) -> Result<()> {
        let protected = self.protected();
        let is_protected = |peer: IpAddr| protected.iter().any(|net| net.contains(peer));
        let peers: Vec<_> = peers.iter().copied().filter(|&peer| is_protected(peer)).collect();
        if !self.involves_kernel() {
            return Ok(());
        }
        let mut editor = Editor::open(PROTOCOL)?;
        let routes = editor.routes(|route| match route.protocol {
            PROTOCOL => route.metric == AROUND && is_protected(route.prefix.network()),
            _ => peers.iter().any(|&peer| route.prefix.contains(peer)),
        })?;
        let (ours, others): (Vec<_>, Vec<_>) =
            routes.iter().partition(|it| it.protocol == PROTOCOL);
        for old in ours.iter().filter(|old| !peers.contains(&old.prefix.network())) {
            editor.remove_route(old.prefix, AROUND)?;
        }
        for peer in peers {
            let fitting = others.iter().filter(|route| route.prefix.contains(peer));
            let best = fitting.max_by_key(|route| (route.prefix.bits(), !route.metric));
            if let Some(&hop) = best.and_then(|route| hops(route).first()) {
                editor.put_route(peer.into(), AROUND, Some(hop))?;
            }
        }
        Ok(())
    }

    /// Gives the TAP its MTU, addresses and routes, and takes away those that only `before` had.
    pub fn set_up_tap(&self, mac: Mac, wan_mtu: usize, before: Option<&Site>) -> Result<()> {
        let Some(name) = self.lan.tap() else { return Ok(()) };
        let mut editor = Editor::open(PROTOCOL)?;
        let mtus = self.links.iter().map(|link| {
            let remote = link.remote.as_ref().and_then(|(host, _)| host.parse().ok());
            link.tunnel.inner_mtu(wan_mtu, link.local.or(remote).is_none_or(|end| end.is_ipv6()))
        });
        let least = self.remote_nets().any(|net| net.network().is_ipv6()).then_some(LEAST_IPV6_MTU);
        let (device, mtu) = (editor.device(name)?, mtus.min().max(least).unwrap_or(wan_mtu));
        editor.make_point_to_point(device, mac, mtu.min(65_000))?;
        for &(address, subnet) in &self.addresses {
            editor.put_address(device, address, subnet)?;
        }
        let (nets, way) = (self.protected(), NextHop::new(device, None));
        nets.iter().try_for_each(|&net| editor.put_route(net, INTO_TAP, Some(way)))?;
        let gone = before.into_iter().flat_map(Site::protected).filter(|net| !nets.contains(net));
        gone.into_iter().try_for_each(|net| editor.remove_route(net, INTO_TAP))
    }
}

/// Returns how many routes there were. Those into the TAP of a gateway that still runs stay.
pub fn take_down(site: Option<&Site>) -> Result<usize> {
    let (mut editor, nets) = (Editor::open(PROTOCOL)?, site.map(Site::protected));
    let is_its = |route: &Route, nets: &[Prefix]| match route.metric {
        AROUND => nets.iter().any(|&net| is_within(route.prefix, net)),
        _ => nets.contains(&route.prefix),
    };
    let routes = editor.routes(|route| {
        route.protocol == PROTOCOL
            && route.metric != INTO_TAP
            && nets.as_ref().is_none_or(|nets| is_its(route, nets))
    })?;
    routes.iter().try_for_each(|route| editor.remove_route(route.prefix, route.metric))?;
    Ok(routes.len())
}
