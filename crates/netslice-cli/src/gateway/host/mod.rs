//! What a gateway asks of the kernel, so that nothing goes around it, also when it is not running.

mod coverage;
mod detours;
mod plan;
mod privileges;
mod protections;
mod routes;
mod subnets;
mod tables;

pub use protections::{OpenPorts, Protections};
pub use routes::sources_towards;

use super::config::Site;
use netslice::kernel::{Device, Editor, Mirror, forwards};
use netslice::port::{Claim, Networks};
use netslice::{Error, Result};
use plan::{Devices, Plan};
use subnets::KnownSubnets;

/// Marks our routes, as in `ip route show proto 110`. It is also the device group of our TAPs.
pub const PROTOCOL: u8 = 110;
/// How many routes and rules are named in warnings and in the reasons of health.
const MAX_NAMED: usize = 8;

fn all_devices() -> Result<Vec<Device>> {
    Mirror::open()?.0.devices()
}

impl Devices {
    fn read(site: &Site, editor: &mut Editor) -> Result<Self> {
        let mut others = all_devices()?;
        let mut take = |name: Option<&str>| {
            let index = editor.device(name?).ok()?;
            let place = others.iter().position(|device| device.index == index)?;
            Some(others.swap_remove(place))
        };
        let wan = take(site.wan.device());
        let lan = take(site.lan.device());
        let tap = take(site.lan.tap());
        // Read second, so that no new lease among the devices' addresses passes for a static one.
        let leased = editor.leased_addresses()?;
        let tunnels = editor.devices_in_group(PROTOCOL.into())?;
        Ok(Devices { lan, tap, wan, others, tunnels, leased })
    }

    /// The kernel takes no route into a device that is down.
    fn tap_if_up(&self) -> Option<&Device> {
        self.tap.as_ref().filter(|Device { state: (is_up, _), .. }| *is_up)
    }
}

/// The clear packets from the WAN that the host would believe to have come through a tunnel.
#[derive(Clone, Default)]
pub struct Guards {
    sources: Networks,
    addresses: Networks,
}

impl Guards {
    pub fn claims(&self) -> Vec<Claim> {
        vec![Claim::from_networks(&[]).to_set(&self.addresses), Claim::from_set(&self.sources)]
    }

    fn follow(&self, plan: &Plan) -> Result<()> {
        let sets =
            [(&self.sources, &plan.guarded_sources), (&self.addresses, &plan.guarded_addresses)];
        for (set, wanted) in sets {
            if *set.prefixes() != wanted[..] {
                set.replace(wanted)?;
            }
        }
        Ok(())
    }
}

/// A field of `/proc/meminfo`, in bytes.
fn memory(field: &str) -> Option<u64> {
    let info = std::fs::read_to_string("/proc/meminfo").ok()?;
    let line = info.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':'))?;
    Some(line.split_whitespace().next()?.parse::<u64>().ok()? << 10)
}

/// Refuses caches that would bring the out-of-memory killer.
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
    /// Whether the kernel could send the LAN's packets at all.
    fn involves_kernel(&self) -> bool {
        self.lan.tap().is_some() || self.lan.device().is_some()
    }

    /// False if its gateway is known not to run.
    pub fn may_be_running(&self) -> bool {
        !self.involves_kernel() || tables::is_running(Some(self))
    }

    fn check_forwarding(&self) -> Result<()> {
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
    /// It changes nothing but `guards`. It returns the detours under a full tunnel, which most hosts
    /// with DHCP have, and which are no reason to refuse.
    pub fn check_host(&self, guards: &Guards) -> Result<Vec<Error>> {
        let mut editor = Editor::open(PROTOCOL)?;
        let devices = Devices::read(self, &mut editor)?;
        let plan = Plan::new(self, &devices, &KnownSubnets::learn(&devices));
        guards.follow(&plan)?;
        let mut tolerated = Vec::new();
        if !self.involves_kernel() {
            return Ok(tolerated);
        }
        self.check_forwarding()?;
        for route in editor.routes(|route| detours::is_detour(route, &plan, &devices))? {
            let detour = detours::explain(route.prefix, &plan, "");
            if plan.tunnelled(route.prefix).is_some_and(|remote| remote.bits() > 0) {
                return Err(detour);
            } else if tolerated.len() < MAX_NAMED {
                tolerated.push(detour);
            }
        }
        tables::check(self, &tables::rules(self, &plan, &mut editor)?)?;
        Ok(tolerated)
    }

    fn cache_bytes(&self, before: Option<&Site>) -> u64 {
        let running = before.map(Site::tunnels).unwrap_or_default();
        let new = self.tunnels().into_iter().filter(|tunnel| !running.contains(tunnel));
        new.map(|tunnel| tunnel.features.memory()).sum()
    }

    /// The caches of tunnels that go on from `before` are there already.
    pub fn check_memory(&self, before: Option<&Site>) -> Result<()> {
        check_caches(self.cache_bytes(before), memory("MemAvailable"))
    }

    /// For when another process may hold these same caches.
    pub fn check_total_memory(&self) -> Result<()> {
        check_caches(self.cache_bytes(None), memory("MemTotal"))
    }
}

/// Removes what the gateway of `site` has left, or what all have. Returns how many routes and tables.
pub fn take_down(site: Option<&Site>) -> Result<(usize, usize)> {
    if tables::is_running(site) {
        let fix = if site.is_some() { "stop it first" } else { "stop it, or name another's file" };
        return Err(Error::new("the gateway", "it is running, and needs its protections").fix(fix));
    }
    let routes = routes::remove(&mut Editor::open(PROTOCOL)?, site)?;
    Ok((routes, tables::remove(site)?))
}
