//! The host's side of failing closed. Routes and firewall rules keep protected traffic from
//! bypassing the tunnels, even while the gateway is not running.
//!
//! `plan` works out which addresses to protect. `routes`, `detours`, `socket_routes` and `firewall`
//! install that in the kernel, and `protections` keeps it installed.

mod address_set;
mod detours;
mod firewall;
mod inside;
mod plan;
mod ports;
mod privileges;
mod protections;
mod routes;
mod socket_routes;
mod subnets;

pub use inside::InsideAddresses;
pub use protections::{HostAddresses, PortFacts, Protections};
pub use routes::sources_towards;

use crate::gateway::settings::Site;
use netslice::kernel::{self, Device, Editor, forwards};
use netslice::port::{Claim, Networks};
use netslice::{Error, Result};
use plan::{Devices, ProtectionPlan};
use socket_routes::SocketRoutes;
use subnets::KnownSubnets;

/// The routing protocol number of our routes, as in `ip route show proto 110`. It is also the
/// device group of our TAPs.
pub const ROUTE_PROTOCOL: u8 = 110;
/// The most routes or rules that warnings and health reports name.
const MAX_NAMED: usize = 8;

impl Devices {
    fn read(site: &Site, editor: &mut Editor) -> Result<Self> {
        let mut others = kernel::devices()?;
        let mut take = |name: Option<&str>| {
            let index = editor.device(name?).ok()?;
            let place = others.iter().position(|device| device.index == index)?;
            Some(others.swap_remove(place))
        };
        let wan = take(site.wan.device());
        let lan = take(site.lan.device());
        let tap = take(site.lan.tap());
        let host_tap = take(site.host_tap.as_deref());
        // Leases are read after the addresses, so that a new lease cannot pass for a static
        // address.
        let leased = editor.leased_addresses()?;
        let tunnels = editor.devices_in_group(ROUTE_PROTOCOL.into())?;
        Ok(Devices { lan, tap, host_tap, wan, others, tunnels, leased })
    }

    /// The TAP, unless it is down. The kernel accepts no route into a device that is down.
    fn tap_if_up(&self) -> Option<&Device> {
        self.tap.as_ref().filter(|device| device.is_up)
    }
}

/// The part of the WAN's classifier that takes forged clear-text packets away from the host, which
/// would believe that they came through a tunnel. Clones share the same sets.
#[derive(Clone, Default)]
pub struct ClearTextFilter {
    sources: Networks,
    addresses: Networks,
}

impl ClearTextFilter {
    /// The claims for the WAN's port. The ESP stage drops the packets that they bring.
    pub fn claims(&self) -> Vec<Claim> {
        vec![Claim::from_networks(&[]).to_set(&self.addresses), Claim::from_set(&self.sources)]
    }

    fn update(&self, plan: &ProtectionPlan) -> Result<()> {
        if *self.sources.prefixes() != plan.guarded_sources[..] {
            self.sources.replace(&plan.guarded_sources)?;
        }
        if *self.addresses.prefixes() != plan.guarded_addresses[..] {
            self.addresses.replace(&plan.guarded_addresses)?;
        }
        Ok(())
    }
}

/// A field of `/proc/meminfo`, in bytes.
fn meminfo(field: &str) -> Option<u64> {
    let info = std::fs::read_to_string("/proc/meminfo").ok()?;
    let line = info.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':'))?;
    Some(line.split_whitespace().next()?.parse::<u64>().ok()? << 10)
}

/// Refuses deduplication caches that would invoke the OOM killer.
fn check_caches(wanted: u64, room: Option<u64>) -> Result<()> {
    match room {
        Some(room) if wanted > room => {
            let cause = format!(
                "the caches of both directions take {} MiB, and {} MiB are free",
                wanted >> 20,
                room >> 20
            );
            Err(Error::new("dedup", cause).fix("make them smaller, at both ends"))
        }
        _ => Ok(()),
    }
}

impl Site {
    /// Whether the LAN is a kernel device, whose packets the kernel could route.
    fn involves_kernel(&self) -> bool {
        self.lan.tap().is_some() || self.lan.device().is_some()
    }

    /// Returns false only if this site's gateway is known not to be running.
    pub fn may_be_running(&self) -> bool {
        !self.involves_kernel() || firewall::is_running(Some(self))
    }

    /// Whether the kernel forwards what arrives on the WAN, in either family.
    fn wan_forwards(&self) -> bool {
        self.wan.device().is_some_and(|wan| forwards(wan, false) || forwards(wan, true))
    }

    /// Refuses kernel forwarding on a LAN device or the WAN beside it, in the families that the
    /// gateway routes. Behind a TAP, forwarding is the kernel's job.
    fn check_forwarding(&self) -> Result<()> {
        if self.lan.tap().is_some() {
            return Ok(());
        }
        for ipv6 in [false, true] {
            if !self.routed_local_nets().any(|net| net.network().is_ipv6() == ipv6) {
                continue;
            }
            let mut devices = [self.wan.device(), self.lan.device()].into_iter().flatten();
            if let Some(device) = devices.find(|device| forwards(device, ipv6)) {
                let setting = if ipv6 { "ipv6.conf.all" } else { &format!("ipv4.conf.{device}") };
                let cause = "the kernel forwards what arrives there, and would do so in the clear";
                return Err(Error::new(device, cause)
                    .fix(format!("run `sysctl net.{setting}.forwarding=0`")));
            }
        }
        Ok(())
    }

    /// Refuses a host that would pass protected traffic in the clear, or that cannot be protected.
    /// It changes nothing except `filter`.
    ///
    /// Returns the detours under a full tunnel. Most hosts with DHCP have some, so they are no
    /// reason to refuse.
    pub fn check_host(&self, filter: &ClearTextFilter) -> Result<Vec<Error>> {
        let mut editor = Editor::open(ROUTE_PROTOCOL)?;
        let devices = Devices::read(self, &mut editor)?;
        let plan = ProtectionPlan::new(self, &devices, &KnownSubnets::learn(&devices));
        filter.update(&plan)?;
        let mut tolerated = Vec::new();
        if !self.involves_kernel() {
            return Ok(tolerated);
        }
        self.check_forwarding()?;
        for route in editor.routes(|route| detours::is_detour(route, &plan, &devices))? {
            let detour = detours::explain(route.prefix, &plan, "");
            if plan.tunnelled(route.prefix).is_some_and(|remote| remote.bits() > 0) {
                return Err(detour);
            }
            if tolerated.len() < MAX_NAMED {
                tolerated.push(detour);
            }
        }
        firewall::check(self, &firewall::rules(self, &plan, &devices, &mut editor)?)?;
        Ok(tolerated)
    }

    /// The memory for the caches of the tunnels that `before` does not have.
    fn cache_bytes(&self, before: Option<&Site>) -> u64 {
        let running = before.map(Site::control_tunnels).unwrap_or_default();
        let new = self.control_tunnels().into_iter().filter(|tunnel| !running.contains(tunnel));
        new.map(|tunnel| tunnel.features.memory()).sum()
    }

    /// Checks the caches against the available memory. Tunnels that are unchanged since `before`
    /// have their caches already.
    pub fn check_memory(&self, before: Option<&Site>) -> Result<()> {
        check_caches(self.cache_bytes(before), meminfo("MemAvailable"))
    }

    /// Checks the caches against all memory, for when a running gateway may hold the same caches.
    pub fn check_total_memory(&self) -> Result<()> {
        check_caches(self.cache_bytes(None), meminfo("MemTotal"))
    }
}

/// How much [`take_down`] has removed.
pub struct Removed {
    /// The number of routes.
    pub routes: usize,
    /// The number of nftables tables.
    pub tables: usize,
}

/// Removes the routes and firewall tables that a stopped gateway has left: those of `site`, or
/// those of all sites.
pub fn take_down(site: Option<&Site>) -> Result<Removed> {
    if firewall::is_running(site) {
        let fix = if site.is_some() { "stop it first" } else { "stop it, or name another's file" };
        return Err(Error::new("the gateway", "it is running, and needs its protections").fix(fix));
    }
    let routes = routes::remove(&mut Editor::open(ROUTE_PROTOCOL)?, site)?;
    let routes = routes + SocketRoutes::remove_left(site)?;
    let tables = firewall::remove(site)?;
    Ok(Removed { routes, tables })
}
