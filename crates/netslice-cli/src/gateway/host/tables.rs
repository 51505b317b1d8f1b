//! The gateway's tables of nftables, which hold whatever becomes of routes and policy rules.
//!
//! One table outlasts the process, and is put back as soon as anybody changes it. While it is all that
//! stops a leak, even that moment is too long, so it has a copy that the kernel lets nobody else
//! change. The copy is not there otherwise, since a saved rule set that has it cannot be loaded.

use super::PROTOCOL;
use super::coverage::Coverage;
use super::plan::Plan;
use crate::gateway::config::Site;
use netslice::kernel::{
    DropRule, Editor, Firewall, GATEWAY_TABLES, Lifetime, TableKeeper, TableKeeperGuard, Traffic,
    kept_tables,
};
use netslice::{Error, Result};
use std::os::unix::ffi::OsStrExt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;

/// How the name of the copy ends.
const LOCKED: &str = "-locked";

/// How a table's name begins. No two gateways can run with the same WAN and port.
fn place(site: &Site) -> String {
    let wan = site.wan.device().map_or_else(|| site.wan.to_string(), String::from);
    let plain = |letter: char| if letter.is_ascii_alphanumeric() { letter } else { '_' };
    let short: String = wan.chars().map(plain).take(15).collect();
    // Names that differ must not become the same.
    let rest = if short == wan { String::new() } else { format!("_{}", digest(wan.as_bytes())) };
    format!("{GATEWAY_TABLES}{short}{rest}-{}-", site.port)
}

fn digest(bytes: &[u8]) -> String {
    let mut crc = flate2::Crc::new();
    crc.update(bytes);
    format!("{:08x}", crc.sum())
}

/// How it ends.
fn file_digest(site: &Site) -> String {
    digest(site.path.as_os_str().as_bytes())
}

fn name(site: &Site) -> String {
    place(site) + &file_digest(site)
}

/// A table stays the site's when its file is moved, and when its WAN or port is changed.
fn belongs_to(table: &str, site: &Site) -> bool {
    table.starts_with(&place(site)) || table.ends_with(&file_digest(site))
}

pub fn rules(site: &Site, plan: &Plan, editor: &mut Editor) -> Result<Vec<DropRule>> {
    let traffic = Traffic::LeavingExceptByGroup(PROTOCOL.into());
    let mut rules = vec![DropRule { traffic, destinations: plan.blocked.ranges() }];
    if let Some(wan) = site.wan.device() {
        let traffic = Traffic::ForwardedFrom(editor.device_name(wan)?);
        let destinations = Coverage::of(site.routed_local_nets()).ranges();
        rules.push(DropRule { traffic, destinations });
    }
    Ok(rules)
}

/// The names of the gateways' tables. A kernel without nftables has none.
fn all() -> Vec<String> {
    let mut names = Firewall::open().and_then(|mut firewall| firewall.tables()).unwrap_or_default();
    names.retain(|name| name.starts_with(GATEWAY_TABLES));
    names
}

/// Whether the gateway of `site` runs, or without one, any gateway.
pub fn is_running(site: Option<&Site>) -> bool {
    kept_tables().iter().any(|table| site.is_none_or(|site| belongs_to(table, site)))
}

/// Fails if these could not be put in force.
pub fn check(site: &Site, rules: &[DropRule]) -> Result<()> {
    let mut firewall = Firewall::open()?;
    firewall.check(&name(site), Lifetime::Persistent, rules)?;
    // A running gateway may own the copy's name.
    firewall.check(&(name(site) + "-check"), Lifetime::Owned, rules)
}

/// Removes the tables that stopped gateways have left: those of `site`, or all. Returns their number.
pub fn remove(site: Option<&Site>) -> Result<usize> {
    let mut names = all();
    let kept = kept_tables();
    names.retain(|table| !kept.iter().any(|running| table.starts_with(running)));
    names.retain(|table| site.is_none_or(|site| belongs_to(table, site)));
    names.iter().try_for_each(|name| Firewall::open()?.remove(name))?;
    Ok(names.len())
}

struct State {
    firewall: Firewall,
    name: String,
    rules: Vec<DropRule>,
    /// Whether somebody has changed the table, and it has not been put back yet.
    is_damaged: bool,
    has_copy: bool,
    /// What the table's counters said at the last look.
    counted: u64,
}

impl State {
    fn copy_name(&self) -> String {
        self.name.clone() + LOCKED
    }

    fn repair(&mut self) -> Result<()> {
        if self.is_damaged {
            self.firewall.put(&self.name, Lifetime::Persistent, &self.rules)?;
            self.is_damaged = false;
            self.counted = 0;
            log::warn!("the gateway's table of nftables was changed, and has been put back");
        }
        Ok(())
    }
}

fn lock(state: &Mutex<State>) -> MutexGuard<'_, State> {
    state.lock().unwrap_or_else(PoisonError::into_inner)
}

/// It has a thread of its own, since a pass over a large routing table takes seconds.
fn keep(mut keeper: TableKeeper, state: &Mutex<State>) {
    while keeper.wait() {
        let mut state = lock(state);
        state.is_damaged = true;
        // `Tables::repair` tries again, and its caller reports the error.
        let _ = state.repair();
    }
}

pub struct Tables {
    state: Arc<Mutex<State>>,
    keeping: TableKeeperGuard,
    thread: JoinHandle<()>,
}

impl Tables {
    /// They are empty until [`set`](Self::set).
    pub fn open(site: &Site) -> Result<Self> {
        if kept_tables().iter().any(|table| table.starts_with(&place(site))) {
            return Err(Error::new(&site.wan, "another gateway has this WAN and listen_port"));
        }
        let firewall = Firewall::open()?;
        let (keeper, keeping) = TableKeeper::open(&firewall, &name(site))?;
        let state = Arc::new(Mutex::new(State {
            firewall,
            name: name(site),
            rules: Vec::new(),
            is_damaged: false,
            has_copy: false,
            counted: 0,
        }));
        let shared = Arc::clone(&state);
        let thread = std::thread::Builder::new().name("firewall".into());
        let thread = thread.spawn(move || keep(keeper, &shared));
        let thread = thread.map_err(|error| Error::io("the gateway", "start a thread", &error))?;
        Ok(Tables { state, keeping, thread })
    }

    pub fn set(&self, rules: Vec<DropRule>) -> Result<()> {
        let state = &mut *lock(&self.state);
        if rules != state.rules {
            state.firewall.put(&state.name, Lifetime::Persistent, &rules)?;
            state.counted = 0;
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
    pub fn newly_dropped(&self) -> Result<u64> {
        let state = &mut *lock(&self.state);
        let count = state.firewall.dropped(&state.name)?;
        Ok(count.saturating_sub(std::mem::replace(&mut state.counted, count)))
    }

    /// Leaves the persistent table, even if it was changed a moment ago.
    pub fn close(self) -> Result<()> {
        drop(self.keeping);
        let _ = self.thread.join();
        lock(&self.state).repair()
    }
}
