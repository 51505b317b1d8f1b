//! Putting a site's protections in force, and keeping them so while the host changes.

use super::coverage::is_within;
use super::detours;
use super::plan::{Devices, Plan};
use super::routes::{self, Restored, Routes};
use super::subnets::KnownSubnets;
use super::tables::{self, Tables};
use super::{Guards, MAX_NAMED, PROTOCOL};
use crate::gateway::config::Site;
use netslice::kernel::{Change, Editor, Mirror, MirrorGuard};
use netslice::wire::{Mac, Prefix};
use netslice::{Error, Result, Status};
use netslice_apps::gateway::Gateway;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

/// Between looks at what is not announced with the routes: forwarding, rules and the firewall's drops.
const POLL_GAP: Duration = Duration::from_secs(1);
/// The least time between two passes over the routes.
const RESTORE_GAP: Duration = Duration::from_millis(20);
/// How long a packet that the firewall has dropped counts against the gateway's health.
const DROP_COUNTS_FOR: Duration = Duration::from_secs(10);

/// What the gateway knows once its ports are open.
#[derive(Clone, Copy)]
pub struct OpenPorts {
    pub lan_mac: Mac,
    pub wan_mtu: usize,
}

struct State {
    site: Site,
    ports: OpenPorts,
    guards: Guards,
    editor: Editor,
    /// `None` if the kernel has no part in the LAN.
    tables: Option<Tables>,
    routes: Routes,
    known_subnets: KnownSubnets,
    devices: Devices,
    plan: Plan,
    restored: Restored,
    dropped: u64,
    dropped_at: Option<Instant>,
}

impl State {
    fn install(&mut self) -> Result<()> {
        let OpenPorts { lan_mac, wan_mtu } = self.ports;
        routes::set_up_tap(&mut self.editor, &self.site, lan_mac, wan_mtu)?;
        self.restore()?;
        if self.tables.is_some() {
            self.routes.remove_outdated(&mut self.editor, &self.devices)?;
        }
        Ok(())
    }

    fn adopt(&mut self, site: Site) -> Result<()> {
        self.routes = Routes::of(&site);
        self.site = site;
        self.install()
    }

    /// Makes the guards, the firewall, the TAP's addresses and the routes what they should be.
    fn restore(&mut self) -> Result<()> {
        self.devices = Devices::read(&self.site, &mut self.editor)?;
        self.plan = Plan::new(&self.site, &self.devices, &self.known_subnets);
        self.guards.follow(&self.plan)?;
        let Some(tables) = &self.tables else { return Ok(()) };
        tables.set(tables::rules(&self.site, &self.plan, &mut self.editor)?)?;
        // The routes matter more, so they are restored even if an address is refused.
        let addressed = self.restore_addresses();
        self.restored = self.routes.restore(&mut self.editor, &self.plan, &self.devices)?;
        addressed
    }

    /// A device loses its IPv6 addresses when it goes down.
    fn restore_addresses(&mut self) -> Result<()> {
        let Some(tap) = self.devices.tap_if_up() else { return Ok(()) };
        let mut lost = self.site.addresses.iter().filter(|own| !tap.addresses.contains(own));
        lost.try_for_each(|&(address, subnet)| self.editor.put_address(tap.index, address, subnet))
    }

    fn is_affected_by(&self, change: &Change) -> bool {
        match change {
            Change::Deleted(route) => self.routes.depend_on(route.prefix),
            Change::Appended(route) | Change::Prepended(route) | Change::Replaced(route) => {
                route.protocol != PROTOCOL && self.routes.depend_on(route.prefix)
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
                // The first address may be the unspecified one, or one that is exempt.
                let address =
                    super::coverage::halves(net).map_or(net, |[_, upper]| upper).network();
                let is_blocked = self.plan.blocked.covering(address.into()).is_some();
                let device = self.editor.device_towards(address);
                if is_blocked && device.is_some_and(|it| !self.devices.tunnels.contains(&it)) {
                    diverted.push(net);
                }
            }
        }
        Ok(diverted)
    }

    /// Adds what is wrong with the host to `status`, and locks the firewall while it alone stops a leak.
    fn inspect(&mut self, status: &mut Status) -> Result<()> {
        let Some(tables) = &self.tables else { return Ok(()) };
        tables.repair()?;
        let newly_dropped = tables.newly_dropped()?;
        if newly_dropped > 0 {
            self.dropped += newly_dropped;
            self.dropped_at = Some(Instant::now());
        }
        let help = "Packets that the kernel would have sent around the tunnels, and were dropped.";
        status.gauge("gateway_blocked_packets", help, &[], self.dropped as f64);
        let is_dropping = self.dropped_at.is_some_and(|at| at.elapsed() < DROP_COUNTS_FOR);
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
            status.degraded(format!("{net}: a policy rule leads around the tunnel, so the host's packets for it are dropped"));
        }
        let is_last_barrier = is_dropping
            || forwarding.is_err()
            || !diverted.is_empty()
            || self.restored.detours.iter().any(|detour| !detour.is_overridden);
        self.tables.iter().try_for_each(|tables| tables.set_locked(is_last_barrier))
    }

    /// Returns the health of the protections. It has failed if they have to be restored again.
    fn keep(&mut self, has_changed: bool) -> Status {
        let mut status = Status::default();
        let mut outcome = Ok(());
        if has_changed {
            // A device that goes away in the middle of a pass fails that one only.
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

fn lock(state: &Mutex<State>) -> MutexGuard<'_, State> {
    state.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Keeps them in force until it is [stopped](Self::stop).
pub struct Protections {
    state: Arc<Mutex<State>>,
    watching: MirrorGuard,
    thread: JoinHandle<()>,
}

impl Protections {
    /// They are in force when this returns.
    pub fn start(site: Site, guards: Guards, ports: OpenPorts, gateway: Gateway) -> Result<Self> {
        let (mirror, watching) = Mirror::open()?;
        let mut editor = Editor::open(PROTOCOL)?;
        let devices = Devices::read(&site, &mut editor)?;
        let mut state = State {
            tables: site.involves_kernel().then(|| Tables::open(&site)).transpose()?,
            routes: Routes::of(&site),
            site,
            ports,
            guards,
            editor,
            known_subnets: KnownSubnets::learn(&devices),
            devices,
            plan: Plan::default(),
            restored: Restored::default(),
            dropped: 0,
            dropped_at: None,
        };
        state.install()?;
        // Those from before a change to the file go only now that ours is in force.
        if state.tables.is_some() {
            tables::remove(Some(&state.site))?;
        }
        let state = Arc::new(Mutex::new(state));
        let shared = Arc::clone(&state);
        let thread = std::thread::Builder::new().name("protections".into());
        let thread = thread.spawn(move || watch(mirror, &shared, &gateway));
        let thread = thread.map_err(|error| Error::io("the gateway", "start a thread", &error))?;
        Ok(Protections { state, watching, thread })
    }

    /// Changes to those of another file. After an error, those of the last one are put back.
    pub fn adopt(&self, site: &Site) -> Result<()> {
        let mut state = lock(&self.state);
        let old_site = state.site.clone();
        let outcome = state.adopt(site.clone());
        if outcome.is_err() {
            let _ = state.adopt(old_site);
        }
        outcome
    }

    /// Leaves the blackholes and the persistent table, even if they were removed a moment ago.
    pub fn stop(self) -> Result<()> {
        drop(self.watching);
        let _ = self.thread.join();
        let state = &mut *lock(&self.state);
        let Some(tables) = state.tables.take() else { return Ok(()) };
        tables.close()?;
        state.devices.tap = None;
        state.routes.restore(&mut state.editor, &state.plan, &state.devices).map(drop)
    }
}

fn watch(mut mirror: Mirror, state: &Mutex<State>, gateway: &Gateway) {
    let mut has_changed = false;
    loop {
        let started = Instant::now();
        let status = lock(state).keep(has_changed);
        let has_failed = !status.failures.is_empty();
        gateway.report("protections", status);
        // With a large routing table, the passes take at most half of this thread's time.
        let earliest = Instant::now() + started.elapsed().max(RESTORE_GAP);
        let next_poll = Instant::now() + POLL_GAP;
        has_changed = false;
        while let Some(timeout) =
            if has_changed { earliest } else { next_poll }.checked_duration_since(Instant::now())
        {
            let note = |change| has_changed = has_changed || lock(state).is_affected_by(&change);
            if !mirror.wait(Some(timeout), note) {
                return;
            }
        }
        has_changed |= has_failed;
    }
}
