//! Works out which addresses to protect, from a site file and the host's devices.

use super::address_set::{AddressSet, families, halves, is_within};
use super::subnets::{KnownSubnets, subnets_of};
use crate::gateway::settings::{Endpoint, RouteBased, Site};
use netslice::kernel::Device;
use netslice::wire::Prefix;
use std::net::IpAddr;

/// Multicast, broadcast and link-local addresses, without which DHCP and IPv6 would not work.
pub fn link_scope() -> impl Iterator<Item = Prefix> {
    let nets = ["169.254.0.0/16", "224.0.0.0/4", "255.255.255.255", "fe80::/10", "ff00::/8"];
    nets.into_iter().filter_map(|net| net.parse().ok())
}

/// The routes for `net`. A default route becomes two /1 routes, which win over the host's default
/// route without replacing it.
pub fn as_routes(net: Prefix) -> Vec<Prefix> {
    match halves(net) {
        Some(halves) if net.bits() == 0 => halves.into(),
        _ => vec![net],
    }
}

impl Site {
    /// The TAP that the host's own packets for the tunnels go into.
    pub(super) fn tap(&self) -> Option<&str> {
        self.lan.tap().or(self.host_tap.as_deref())
    }

    /// The networks that are routed into the TAP, for the selectors to choose a tunnel.
    pub(super) fn selected_nets(&self) -> impl Iterator<Item = Prefix> {
        let by_selectors = self.tunnels.iter().filter(|settings| settings.route_based.is_none());
        by_selectors.flat_map(|settings| &settings.tunnel.remote_nets).copied()
    }

    /// The networks that may be reached only through a tunnel.
    pub(super) fn remote_nets(&self) -> impl Iterator<Item = Prefix> {
        let route_based = self.tunnels.iter().flat_map(|settings| &settings.route_based);
        self.selected_nets().chain(route_based.flat_map(RouteBased::nets))
    }

    fn local_nets(&self) -> impl Iterator<Item = Prefix> {
        self.tunnels.iter().flat_map(|settings| &settings.tunnel.local_nets).copied()
    }

    /// The local networks that the kernel would have to forward to.
    pub(super) fn routed_local_nets(&self) -> impl Iterator<Item = Prefix> {
        let is_on_tap = |net| self.addresses.iter().any(|(_, subnet)| is_within(net, *subnet));
        self.local_nets().filter(move |&net| !is_on_tap(net))
    }

    /// The peers that the file gives by address. Peers given by name are left out, since a DNS
    /// server must not choose what goes in the clear.
    fn peers(&self) -> impl Iterator<Item = Prefix> {
        let remotes = self.tunnels.iter().filter_map(|settings| settings.remote.as_ref());
        remotes.filter_map(Endpoint::address).map(Prefix::from)
    }

    /// The networks that the host reaches outside the tunnels, even within a remote network.
    pub(super) fn exempt_nets(&self) -> impl Iterator<Item = Prefix> {
        // If the peer's own address is a remote network, the host's packets to it are meant to take
        // the tunnel.
        let is_tunnelled =
            |peer| self.lan.tap().is_some() && self.remote_nets().any(|net| net == peer);
        self.peers()
            .filter(move |&peer| !is_tunnelled(peer))
            .chain(self.bypass_nets.iter().copied())
    }

    /// The other address family, if the tunnels cover all of exactly one family.
    pub(super) fn other_family(&self) -> Option<Prefix> {
        let remote = AddressSet::of(self.remote_nets()).prefixes();
        let partial: Vec<_> = families().filter(|family| !remote.contains(family)).collect();
        if let [family] = partial[..] { Some(family) } else { None }
    }

    /// The family that a full tunnel blocks, unless `bypass_nets` lets all of it pass.
    pub(super) fn blocked_family(&self) -> Option<Prefix> {
        self.other_family().filter(|family| !self.bypass_nets.contains(family))
    }

    /// Whether `address` is acceptable as the DNS answer for a peer.
    pub fn may_have_peer_at(&self, address: IpAddr) -> bool {
        !self.remote_nets().any(|net| net.bits() > 0 && net.contains(address))
    }
}

/// The host's devices, by their role in a site.
#[derive(Default)]
pub struct Devices {
    pub lan: Option<Device>,
    /// The LAN, if that is a TAP.
    pub tap: Option<Device>,
    /// The TAP that the host has beside a LAN device.
    pub host_tap: Option<Device>,
    pub wan: Option<Device>,
    pub others: Vec<Device>,
    /// The indices of the devices in our device group, which remote networks may be routed into.
    pub tunnels: Vec<u32>,
    /// The addresses that have a lifetime, as those from DHCP and SLAAC do.
    pub leased: Vec<IpAddr>,
}

impl Devices {
    /// Every device except the WAN and the TAP.
    pub fn inside(&self) -> impl Iterator<Item = &Device> {
        self.lan.iter().chain(&self.others)
    }

    /// The host's addresses. Those of the LAN come first.
    pub fn addresses(&self) -> impl Iterator<Item = IpAddr> {
        let all = self.inside().chain(&self.tap).chain(&self.wan);
        all.flat_map(|device| &device.addresses).map(|(address, _)| *address)
    }
}

fn addresses(device: &Option<Device>) -> impl Iterator<Item = (IpAddr, Prefix)> {
    device.iter().flat_map(|device| &device.addresses).copied()
}

/// The addresses that the firewall and the WAN's classifier protect.
#[derive(Default)]
pub struct ProtectionPlan {
    /// The destinations that the kernel may send to only through a gateway's TAP.
    pub blocked: AddressSet,
    /// The host gets no clear-text packet from the WAN with a source in these prefixes.
    pub guarded_sources: Vec<Prefix>,
    /// The host gets no clear-text packet from the WAN for an address of its own in these prefixes.
    pub guarded_addresses: Vec<Prefix>,
    /// The host's subnets that lie in a remote network and are blocked with it.
    pub colliding: Vec<Prefix>,
    /// All tunnels' remote networks.
    remote: AddressSet,
}

impl ProtectionPlan {
    pub fn new(site: &Site, devices: &Devices, known: &KnownSubnets) -> Self {
        let wan_subnets = known.on_wan(devices);
        let mut plan = ProtectionPlan {
            blocked: blocked(site, &known.inside(site, devices), &wan_subnets),
            guarded_sources: guarded_sources(site, &wan_subnets).prefixes(),
            guarded_addresses: guarded_addresses(site, devices, &wan_subnets).prefixes(),
            colliding: Vec::new(),
            remote: AddressSet::of(site.remote_nets()),
        };
        let all = devices.inside().chain(&devices.wan);
        let links = all.filter(|device| !devices.tunnels.contains(&device.index));
        // A /32 or /128 has no neighbours, so it diverts nothing.
        let subnets = subnets_of(links).filter(|&subnet| halves(subnet).is_some());
        plan.colliding = subnets.filter(|&subnet| plan.tunnelled(subnet).is_some()).collect();
        plan
    }

    /// The remote network that contains `net`, if `net` is blocked.
    pub fn tunnelled(&self, net: Prefix) -> Option<Prefix> {
        self.blocked.covering(net)?;
        self.remote.covering(net)
    }
}

fn blocked(site: &Site, inside_subnets: &[Prefix], wan_subnets: &[Prefix]) -> AddressSet {
    let mut blocked = AddressSet::default();
    blocked.exclude(link_scope());
    blocked.exclude(site.local_nets());
    blocked.exclude(inside_subnets.iter().copied());
    blocked.exclude(wan_subnets.iter().copied());
    blocked.include(site.blocked_family());
    blocked.include(site.remote_nets());
    blocked.exclude(site.exempt_nets());
    blocked
}

/// A remote default route is left out, since the host needs ICMP from any router. As in
/// [`blocked`], a remote network wins over an identical subnet.
fn guarded_sources(site: &Site, wan_subnets: &[Prefix]) -> AddressSet {
    let mut guarded = AddressSet::default();
    guarded.exclude(link_scope());
    guarded.exclude(wan_subnets.iter().copied());
    guarded.include(site.remote_nets().filter(|net| net.bits() > 0));
    guarded.exclude(site.peers());
    guarded.exclude(site.bypass_nets.iter().copied());
    guarded
}

/// The set has whole networks, so that a new address is guarded from the start, on any device.
fn guarded_addresses(site: &Site, devices: &Devices, wan_subnets: &[Prefix]) -> AddressSet {
    let local = AddressSet::of(site.local_nets());
    let is_local = |net: &Prefix| local.covering(*net).is_some();
    let mut guarded = AddressSet::of(site.local_nets());
    guarded.include(subnets_of(&devices.lan).filter(is_local));
    guarded.exclude(link_scope());
    guarded.exclude(wan_subnets.iter().copied());
    // The host's inside addresses are added singly, since they may lie within the WAN's subnet.
    let inside = devices.inside().flat_map(|device| &device.addresses);
    let inside = inside.map(|(address, _)| Prefix::from(*address));
    let is_routable = |own: &Prefix| !link_scope().any(|net| is_within(*own, net));
    guarded.include(inside.filter(is_local).filter(is_routable));
    guarded.include(site.addresses.iter().map(|(address, _)| Prefix::from(*address)));
    guarded.include(site.inside().map(|inside| Prefix::from(inside.address)));
    guarded.exclude(addresses(&devices.wan).map(|(address, _)| Prefix::from(address)));
    guarded.exclude(site.bypass_nets.iter().copied().filter(|&net| halves(net).is_none()));
    guarded
}
