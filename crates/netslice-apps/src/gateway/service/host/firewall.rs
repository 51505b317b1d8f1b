//! The gateway's nftables tables, which stop leaks whatever happens to routes and policy rules.
//!
//! The persistent table outlasts the process, and is put back as soon as anybody changes it. While
//! nothing else stops a leak, even that moment is too long. The table then gets a locked copy,
//! which the kernel lets no other process change. The copy exists only at such times, because a
//! saved rule set that contains it cannot be loaded.

use super::ROUTE_PROTOCOL;
use super::address_set::AddressSet;
use super::plan::{Devices, ProtectionPlan};
use crate::gateway::service::{crc32_hex, spawn};
use crate::gateway::settings::Site;
use crate::gateway::shared::lock;
use netslice::kernel::{
    DropRule, Dropped, Editor, Firewall, GATEWAY_TABLES, Lifetime, TableMonitor, TableMonitorGuard,
    Traffic, monitored_tables,
};
use netslice::wire::Prefix;
use netslice::{Error, Result};
use std::os::unix::ffi::OsStrExt;
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;

/// The suffix of the locked copy's name.
const LOCKED_SUFFIX: &str = "-locked";

/// The start of a table's name, from the WAN and the port. No two running gateways share both.
fn name_prefix(site: &Site) -> String {
    let wan = site.wan.device().map_or_else(|| site.wan.to_string(), String::from);
    let plain = |letter: char| if letter.is_ascii_alphanumeric() { letter } else { '_' };
    let short: String = wan.chars().map(plain).take(15).collect();
    // A checksum keeps two WANs apart whose shortened names are the same.
    let rest = if short == wan { String::new() } else { format!("_{}", crc32_hex(wan.as_bytes())) };
    format!("{GATEWAY_TABLES}{short}{rest}-{}-", site.listen_port)
}

/// The end of a table's name, from the site file's path.
fn name_suffix(site: &Site) -> String {
    crc32_hex(site.path.as_os_str().as_bytes())
}

fn name(site: &Site) -> String {
    name_prefix(site) + &name_suffix(site)
}

/// A table still belongs to a site after the file has moved, or after its WAN or port has changed.
fn belongs_to(table: &str, site: &Site) -> bool {
    table.starts_with(&name_prefix(site)) || table.ends_with(&name_suffix(site))
}

/// Drops what would leave for a blocked address other than through a TAP of ours, and what the
/// kernel would forward from the WAN to the LAN or into a tunnel. A WAN that is a socket has no classifier, so the
/// rules then also drop the clear-text packets that one would take.
pub fn rules(
    site: &Site,
    plan: &ProtectionPlan,
    devices: &Devices,
    editor: &mut Editor,
) -> Result<Vec<DropRule>> {
    let rule =
        |traffic, addresses: &AddressSet| DropRule { traffic, addresses: addresses.ranges() };
    let leaving = Traffic::LeavingExceptByGroup(ROUTE_PROTOCOL.into(), site.own_datagrams());
    let mut rules = vec![rule(leaving, &plan.blocked)];
    let Some(wan) = site.wan.device() else { return Ok(rules) };
    let wan = editor.device_name(wan)?;

    // Asking about NAT turns connection tracking on, so that is done only where it can matter.
    let forwarded = match site.lan.tap().is_some() && site.wan_forwards() {
        true => Traffic::UntranslatedFrom(wan.clone()),
        false => Traffic::ForwardedFrom(wan.clone()),
    };
    let protected = site.routed_local_nets().chain(plan.blocked.prefixes());
    rules.push(rule(forwarded, &AddressSet::of(protected)));
    if site.uses_socket {
        let guarded = AddressSet::of(plan.guarded_addresses.iter().copied());
        let own = devices.addresses().map(Prefix::from);
        let own = AddressSet::of(own.filter(|&own| guarded.covering(own).is_some()));
        let ports: Vec<_> = site.ike_port().into_iter().chain([site.listen_port]).collect();
        rules.push(rule(Traffic::Arriving(wan.clone(), ports.clone()), &own));
        let sources = AddressSet::of(plan.guarded_sources.iter().copied());
        rules.push(rule(Traffic::ArrivingBySource(wan, ports), &sources));
    }
    Ok(rules)
}

/// The names of the gateways' tables. A kernel without nftables has none.
fn gateway_tables() -> Vec<String> {
    let mut names = Firewall::open().and_then(|mut firewall| firewall.tables()).unwrap_or_default();
    names.retain(|name| name.starts_with(GATEWAY_TABLES));
    names
}

/// Whether the gateway of `site` is running, or any gateway if there is no `site`.
pub fn is_running(site: Option<&Site>) -> bool {
    monitored_tables().iter().any(|table| site.is_none_or(|site| belongs_to(table, site)))
}

/// Fails if the kernel would refuse `rules`. It installs nothing.
pub fn check(site: &Site, rules: &[DropRule]) -> Result<()> {
    let mut firewall = Firewall::open()?;
    firewall.check(&name(site), Lifetime::Persistent, rules)?;
    // A running gateway may own the copy's name.
    firewall.check(&(name(site) + "-check"), Lifetime::Owned, rules)
}

/// Removes the tables that stopped gateways have left: those of `site`, or all. Returns how many.
pub fn remove(site: Option<&Site>) -> Result<usize> {
    let mut names = gateway_tables();
    let kept = monitored_tables();
    names.retain(|table| !kept.iter().any(|running| table.starts_with(running)));
    names.retain(|table| site.is_none_or(|site| belongs_to(table, site)));
    for name in &names {
        Firewall::open()?.remove(name)?;
    }
    Ok(names.len())
}

/// The table as it should be in the kernel.
struct InstalledTable {
    firewall: Firewall,
    name: String,
    rules: Vec<DropRule>,
    /// Whether somebody has changed the table, and it has not been put back yet.
    is_damaged: bool,
    has_copy: bool,
    /// The table's drop counters when they were last read.
    counted: Dropped,
}

impl InstalledTable {
    fn copy_name(&self) -> String {
        self.name.clone() + LOCKED_SUFFIX
    }

    fn repair(&mut self) -> Result<()> {
        if self.is_damaged {
            self.firewall.put(&self.name, Lifetime::Persistent, &self.rules)?;
            self.is_damaged = false;
            self.counted = Dropped::default();
            log::warn!("the gateway's table of nftables was changed, and has been put back");
        }
        Ok(())
    }
}

/// Repairs the table after each change. This has its own thread, because the protections' thread
/// can spend seconds on a large routing table.
fn repair_on_change(mut monitor: TableMonitor, state: &Mutex<InstalledTable>) {
    while monitor.wait() {
        let mut state = lock(state);
        state.is_damaged = true;
        // `Tables::repair` tries again, and its caller reports the error.
        let _ = state.repair();
    }
}

/// The persistent table, its locked copy, and the thread that repairs them.
pub struct Tables {
    state: Arc<Mutex<InstalledTable>>,
    monitor_guard: TableMonitorGuard,
    thread: JoinHandle<()>,
}

impl Tables {
    /// Starts watching. No table is installed until [`set`](Self::set).
    pub fn open(site: &Site) -> Result<Self> {
        if monitored_tables().iter().any(|table| table.starts_with(&name_prefix(site))) {
            return Err(Error::new(&site.wan, "another gateway has this WAN and listen_port"));
        }
        let firewall = Firewall::open()?;
        let (monitor, monitor_guard) = TableMonitor::open(&firewall, &name(site))?;
        let state = Arc::new(Mutex::new(InstalledTable {
            firewall,
            name: name(site),
            rules: Vec::new(),
            is_damaged: false,
            has_copy: false,
            counted: Dropped::default(),
        }));
        let shared = Arc::clone(&state);
        let thread = spawn("firewall", move || repair_on_change(monitor, &shared))?;
        Ok(Tables { state, monitor_guard, thread })
    }

    /// Installs `rules`, unless they are installed already.
    pub fn set(&self, rules: Vec<DropRule>) -> Result<()> {
        let state = &mut *lock(&self.state);
        if rules != state.rules {
            state.firewall.put(&state.name, Lifetime::Persistent, &rules)?;
            state.counted = Dropped::default();
            if state.has_copy {
                state.firewall.put(&state.copy_name(), Lifetime::Owned, &rules)?;
            }
            state.rules = rules;
        }
        Ok(())
    }

    /// Adds or removes the copy that nobody else can change.
    pub fn set_locked(&self, is_locked: bool) -> Result<()> {
        let state = &mut *lock(&self.state);
        if is_locked && !state.has_copy {
            state.firewall.put(&state.copy_name(), Lifetime::Owned, &state.rules)?;
        } else if !is_locked && state.has_copy {
            state.firewall.remove(&state.copy_name())?;
        }
        state.has_copy = is_locked;
        Ok(())
    }

    /// Fails if the table was changed and cannot be put back.
    pub fn repair(&self) -> Result<()> {
        lock(&self.state).repair()
    }

    /// The packets that have been dropped since the last call.
    pub fn newly_dropped(&self) -> Result<Dropped> {
        let state = &mut *lock(&self.state);
        let now = state.firewall.dropped(&state.name)?;
        let before = std::mem::replace(&mut state.counted, now);
        Ok(Dropped {
            leaving: now.leaving.saturating_sub(before.leaving),
            arriving: now.arriving.saturating_sub(before.arriving),
        })
    }

    /// Ends the thread. The persistent table stays, and is put back if it was changed a moment ago.
    pub fn close(self) -> Result<()> {
        drop(self.monitor_guard);
        let _ = self.thread.join();
        lock(&self.state).repair()
    }
}
