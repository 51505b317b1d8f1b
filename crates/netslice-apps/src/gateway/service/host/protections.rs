//! Installs a site's routes, firewall rules and clear-text filter, and keeps them in force while
//! the host changes.

use super::address_set::{halves, is_within};
use super::detours;
use super::firewall::{self, Tables};
use super::plan::{Devices, ProtectionPlan};
use super::routes::{self, Restored, SiteRoutes};
use super::socket_routes::SocketRoutes;
use super::subnets::KnownSubnets;
use super::{ClearTextFilter, MAX_NAMED, ROUTE_PROTOCOL};
use crate::gateway::Gateway;
use crate::gateway::service::spawn;
use crate::gateway::settings::Site;
use crate::gateway::shared::lock;
use netslice::kernel::{Change, Dropped, Editor, NetlinkMonitor, NetlinkMonitorGuard};
use netslice::wire::{Mac, Prefix};
use netslice::{Result, Status};
use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

/// How often to check what netlink does not announce with the routes: forwarding, policy rules and
/// the firewall's drop counters.
const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// The least time between two passes over the routes.
const MIN_RESTORE_INTERVAL: Duration = Duration::from_millis(20);
/// How long the gateway stays degraded after the firewall has dropped a packet.
const DEGRADED_AFTER_DROP: Duration = Duration::from_secs(10);

/// The facts about the ports that are known only once they are open.
#[derive(Clone, Copy)]
pub struct PortFacts {
    pub lan_mac: Mac,
    pub wan_mtu: usize,
}

/// The host's IP addresses.
#[derive(Clone, Default, PartialEq)]
pub struct HostAddresses {
    pub all: BTreeSet<IpAddr>,
    pub wan: BTreeSet<IpAddr>,
}

impl HostAddresses {
    fn of(devices: &Devices) -> Self {
        let wan = devices.wan.iter().flat_map(|device| &device.addresses);
        HostAddresses {
            all: devices.addresses().collect(),
            wan: wan.map(|(address, _)| *address).collect(),
        }
    }
}

/// What should be installed, and what was found at the last pass.
struct Enforcer {
    site: Site,
    ports: PortFacts,
    filter: ClearTextFilter,
    editor: Editor,
    /// `None` if the LAN is not a kernel device.
    tables: Option<Tables>,
    routes: SiteRoutes,
    /// `None` unless the WAN is a socket that `routes` could get in the way of.
    socket_routes: Option<SocketRoutes>,
    /// Takes the host's addresses whenever they have changed.
    address_changes: Sender<HostAddresses>,
    addresses: HostAddresses,
    known_subnets: KnownSubnets,
    devices: Devices,
    plan: ProtectionPlan,
    restored: Restored,
    /// Whether the kernel was forwarding when the firewall's rules were last made.
    was_forwarding: bool,
    dropped: Dropped,
    /// When the firewall last dropped a packet that was leaving.
    dropped_at: Option<Instant>,
}

impl Enforcer {
    fn install(&mut self) -> Result<()> {
        let PortFacts { lan_mac, wan_mtu } = self.ports;
        routes::set_up_tap(&mut self.editor, &self.site, lan_mac, wan_mtu)?;
        self.restore()?;
        if self.tables.is_some() {
            self.routes.remove_outdated(&mut self.editor, &self.devices)?;
        }
        Ok(())
    }

    fn reconfigure(&mut self, site: Site) -> Result<()> {
        self.routes = SiteRoutes::of(&site);
        self.site = site;
        self.install()
    }

    /// Brings the filter, the firewall, the TAP's addresses and the routes up to date.
    fn restore(&mut self) -> Result<()> {
        self.devices = Devices::read(&self.site, &mut self.editor)?;
        self.announce_addresses();
        self.plan = ProtectionPlan::new(&self.site, &self.devices, &self.known_subnets);
        self.filter.update(&self.plan)?;
        if self.tables.is_none() {
            return Ok(());
        }
        self.restore_firewall()?;
        // The routes matter more, so they are restored even if an address is refused.
        let addressed = self.restore_addresses();
        self.restored = self.routes.restore(&mut self.editor, &self.plan, &self.devices)?;
        self.routes.restore_host_routes(&mut self.editor, &self.site, &self.devices)?;
        self.restore_socket_routes().and(addressed)
    }

    fn announce_addresses(&mut self) {
        let addresses = HostAddresses::of(&self.devices);
        if addresses != self.addresses {
            let _ = self.address_changes.send(addresses.clone());
            self.addresses = addresses;
        }
    }

    fn restore_firewall(&mut self) -> Result<()> {
        let Some(tables) = &self.tables else { return Ok(()) };
        let is_forwarding = self.site.wan_forwards();
        tables.set(firewall::rules(&self.site, &self.plan, &self.devices, &mut self.editor)?)?;
        self.was_forwarding = is_forwarding;
        Ok(())
    }

    fn restore_socket_routes(&mut self) -> Result<()> {
        match (&mut self.socket_routes, &self.devices.wan) {
            (Some(table), Some(wan)) => table.restore(&mut self.editor, wan.index, &self.routes),
            _ => Ok(()),
        }
    }

    /// Adds the TAP's missing addresses. A device loses its IPv6 addresses when it goes down.
    fn restore_addresses(&mut self) -> Result<()> {
        let Some(tap) = self.devices.tap_if_up() else { return Ok(()) };
        for &(address, subnet) in &self.site.addresses {
            if !tap.addresses.contains(&(address, subnet)) {
                self.editor.put_address(tap.index, address, subnet)?;
            }
        }
        Ok(())
    }

    fn is_affected_by(&self, change: &Change) -> bool {
        match change {
            Change::Deleted(route) => self.routes.depend_on(route.prefix),
            Change::Appended(route) | Change::Prepended(route) | Change::Replaced(route) => {
                route.protocol != ROUTE_PROTOCOL && self.routes.depend_on(route.prefix)
            }
            Change::Neighbour(..) => false,
            _ => true,
        }
    }

    /// The remote networks, or parts of them, that a policy rule sends out of another device.
    fn diverted(&mut self) -> Result<Vec<Prefix>> {
        let mut diverted = Vec::new();
        for rule in self.editor.diverted_destinations()? {
            let within_rule = self.site.remote_nets().filter(|&net| is_within(net, rule));
            for net in within_rule.chain([rule]).take(MAX_NAMED) {
                // The probe is the middle address, since the first may be unspecified or exempt.
                let address = halves(net).map_or(net, |[_, upper]| upper).network();
                let is_blocked = self.plan.blocked.covering(address.into()).is_some();
                let device = self.editor.device_towards(address);
                if is_blocked && device.is_some_and(|it| !self.devices.tunnels.contains(&it)) {
                    diverted.push(net);
                }
            }
        }
        Ok(diverted)
    }

    /// Adds the host's faults to `status`, and locks the firewall table while nothing else stops a
    /// leak.
    fn inspect(&mut self, status: &mut Status) -> Result<()> {
        let is_forwarding = self.site.wan_forwards();
        if is_forwarding != self.was_forwarding {
            self.restore_firewall()?;
        }
        let Some(tables) = &self.tables else { return Ok(()) };
        tables.repair()?;
        let Dropped { leaving, arriving } = tables.newly_dropped()?;
        self.dropped.leaving += leaving;
        self.dropped.arriving += arriving;
        if leaving > 0 {
            self.dropped_at = Some(Instant::now());
        }
        if self.site.uses_socket {
            let help = "Clear-text packets from the WAN that the firewall has dropped.";
            status.gauge("gateway_clear_packets", help, &[], self.dropped.arriving as f64);
        }
        let help = "Packets that the kernel would have sent around the tunnels, and were dropped.";
        status.gauge("gateway_blocked_packets", help, &[], self.dropped.leaving as f64);
        let is_dropping = self.dropped_at.is_some_and(|at| at.elapsed() < DEGRADED_AFTER_DROP);
        if is_dropping {
            status.degraded("the kernel routes packets around the tunnels, and they are dropped");
        }
        let forwarding = self.site.check_forwarding();
        if let Err(error) = &forwarding {
            status.degraded(error);
        }
        if let Some(error) = &self.restored.unreachable {
            status.degraded(error);
        }
        for detour in self.restored.detours.iter().take(MAX_NAMED) {
            let outcome = if detour.is_overridden {
                ", but the host's packets for it take the tunnel"
            } else {
                ", so the host's packets for it are dropped"
            };
            status.degraded(detours::explain(detour.prefix, &self.plan, outcome));
        }
        let diverted = self.diverted()?;
        for net in diverted.iter().take(MAX_NAMED) {
            let cause = "a policy rule leads around the tunnel";
            status.degraded(format!("{net}: {cause}, so the host's packets for it are dropped"));
        }
        let is_last_barrier = is_dropping
            || forwarding.is_err()
            || (is_forwarding && self.site.uses_socket)
            || !diverted.is_empty()
            || self.restored.detours.iter().any(|detour| !detour.is_overridden);
        self.tables.as_ref().map_or(Ok(()), |tables| tables.set_locked(is_last_barrier))
    }

    /// Restores the protections if the host has changed, and returns their health. A failed status
    /// means that they must be restored again.
    fn enforce(&mut self, has_changed: bool) -> Status {
        let mut status = Status::default();
        let mut outcome = Ok(());
        if has_changed {
            // A device that vanishes during a pass fails only that pass, so try twice.
            outcome = self.restore().or_else(|_| self.restore());
            if outcome.is_ok() && self.restored.added > 0 {
                log::warn!(
                    "{} of the gateway's routes were gone, and have been put back",
                    self.restored.added
                );
            }
        }
        if let Err(error) = outcome.and(self.inspect(&mut status)) {
            status.failed(format!("the gateway cannot restore its protections: {error}"));
        }
        status
    }
}

/// The handle of the thread that keeps the protections in force until [`stop`](Self::stop).
pub struct Protections {
    /// The host's addresses at the start, and after each change.
    pub addresses: Receiver<HostAddresses>,
    enforcer: Arc<Mutex<Enforcer>>,
    monitor_guard: NetlinkMonitorGuard,
    thread: JoinHandle<()>,
}

impl Protections {
    /// Installs the protections. They are in force when this returns.
    pub fn start(
        site: Site,
        filter: ClearTextFilter,
        ports: PortFacts,
        gateway: Gateway,
    ) -> Result<Self> {
        let (monitor, monitor_guard) = NetlinkMonitor::open()?;
        let mut editor = Editor::open(ROUTE_PROTOCOL)?;
        let devices = Devices::read(&site, &mut editor)?;
        let (address_changes, addresses) = mpsc::channel();
        let mut enforcer = Enforcer {
            tables: site.involves_kernel().then(|| Tables::open(&site)).transpose()?,
            routes: SiteRoutes::of(&site),
            socket_routes: site.own_datagrams().map(|_| SocketRoutes::of(&site)).transpose()?,
            address_changes,
            addresses: HostAddresses::default(),
            site,
            ports,
            filter,
            editor,
            known_subnets: KnownSubnets::learn(&devices),
            devices,
            plan: ProtectionPlan::default(),
            restored: Restored::default(),
            was_forwarding: false,
            dropped: Dropped::default(),
            dropped_at: None,
        };
        enforcer.install()?;
        // Tables from an earlier version of the file are removed only now that ours is in force.
        if enforcer.tables.is_some() {
            firewall::remove(Some(&enforcer.site))?;
            if enforcer.socket_routes.is_none() {
                SocketRoutes::remove_left(Some(&enforcer.site))?;
            }
        }
        let enforcer = Arc::new(Mutex::new(enforcer));
        let shared = Arc::clone(&enforcer);
        let thread = spawn("protections", move || watch(monitor, &shared, &gateway))?;
        Ok(Protections { addresses, enforcer, monitor_guard, thread })
    }

    /// Switches to a reloaded site file. After an error, the previous protections are put back.
    pub fn reconfigure(&self, site: &Site) -> Result<()> {
        let mut enforcer = lock(&self.enforcer);
        let old_site = enforcer.site.clone();
        let outcome = enforcer.reconfigure(site.clone());
        if outcome.is_err() {
            let _ = enforcer.reconfigure(old_site);
        }
        outcome
    }

    /// Ends the thread. The blackhole routes and the persistent table stay, and are put back if
    /// they were removed a moment ago.
    pub fn stop(self) -> Result<()> {
        drop(self.monitor_guard);
        let _ = self.thread.join();
        let enforcer = &mut *lock(&self.enforcer);
        let Some(tables) = enforcer.tables.take() else { return Ok(()) };
        tables.close()?;
        enforcer.devices.tap = None;
        enforcer.routes.restore(&mut enforcer.editor, &enforcer.plan, &enforcer.devices)?;
        log::warn!(
            "the remote networks stay blocked on this host, so that nothing leaks; \
            to open them, run `netslice gateway down {}`",
            enforcer.site.path.display()
        );
        enforcer.socket_routes.take().map_or(Ok(0), SocketRoutes::remove).map(drop)
    }
}

/// The thread: runs a pass after each relevant netlink event, and at every poll interval.
fn watch(mut monitor: NetlinkMonitor, enforcer: &Mutex<Enforcer>, gateway: &Gateway) {
    let mut has_changed = false;
    loop {
        let started = Instant::now();
        let status = lock(enforcer).enforce(has_changed);
        let has_failed = !status.failures.is_empty();
        gateway.report_status("protections", status);
        // With a large routing table, the passes take at most half of this thread's time.
        let earliest = Instant::now() + started.elapsed().max(MIN_RESTORE_INTERVAL);
        let next_poll = Instant::now() + POLL_INTERVAL;
        has_changed = false;
        loop {
            let deadline = if has_changed { earliest } else { next_poll };
            let Some(timeout) = deadline.checked_duration_since(Instant::now()) else { break };
            let on_change =
                |change| has_changed = has_changed || lock(enforcer).is_affected_by(&change);
            if !monitor.wait(Some(timeout), on_change) {
                return;
            }
        }
        has_changed |= has_failed;
    }
}
