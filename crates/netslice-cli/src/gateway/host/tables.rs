//! The gateway's tables of nftables, which hold whatever becomes of routes and policy rules.
//!
//! There are two with the same rules. One belongs to the process, so nothing can remove it, and it
//! shows that the gateway runs. The other outlasts the process.

use super::PROTOCOL;
use super::coverage::Coverage;
use super::plan::Plan;
use crate::gateway::config::Site;
use netslice::kernel::{DropRule, Editor, Firewall, GATEWAY_TABLES, Lifetime, Traffic};
use netslice::{Error, Result};

const RUNNING: &str = "-running";

/// No two gateways can have the same WAN and port.
fn name(site: &Site) -> String {
    let wan = site.wan.device().map_or_else(|| site.wan.to_string(), String::from);
    let plain = |letter: char| if letter.is_ascii_alphanumeric() { letter } else { '_' };
    let wan: String = wan.chars().map(plain).take(128).collect();
    format!("{GATEWAY_TABLES}{wan}-{}", site.port)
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
    match site {
        Some(site) => all().contains(&(name(site) + RUNNING)),
        None => all().iter().any(|name| name.ends_with(RUNNING)),
    }
}

/// Fails if these could not be put in force.
pub fn check(site: &Site, rules: &[DropRule]) -> Result<()> {
    Firewall::open()?.check(&name(site), rules)
}

/// Removes the table that the gateway of `site` has left, or those of all. Returns their number.
pub fn remove(site: Option<&Site>) -> Result<usize> {
    let mut names = all();
    names.retain(|found| site.is_none_or(|site| *found == name(site)));
    names.iter().try_for_each(|name| Firewall::open()?.remove(name))?;
    Ok(names.len())
}

pub struct Tables {
    firewall: Firewall,
    persistent: String,
    owned: String,
    rules: Vec<DropRule>,
    /// What the owned table's counters said at the last look.
    counted: u64,
}

impl Tables {
    /// They are empty until [`set`](Self::set).
    pub fn open(site: &Site) -> Result<Self> {
        if is_running(Some(site)) {
            return Err(Error::new(&site.wan, "another gateway has this WAN and listen_port"));
        }
        Ok(Tables {
            firewall: Firewall::open()?,
            persistent: name(site),
            owned: name(site) + RUNNING,
            rules: Vec::new(),
            counted: 0,
        })
    }

    pub fn set(&mut self, rules: Vec<DropRule>) -> Result<()> {
        if rules != self.rules {
            self.firewall.put(&self.persistent, Lifetime::Persistent, &rules)?;
            self.firewall.put(&self.owned, Lifetime::Owned, &rules)?;
            self.rules = rules;
            self.counted = 0;
        }
        Ok(())
    }

    /// Puts the persistent table back if it has lost a rule, and returns whether it had.
    pub fn restore(&mut self) -> Result<bool> {
        let is_lost = self.firewall.dropped(&self.persistent, &self.rules)?.is_none();
        if is_lost {
            self.firewall.put(&self.persistent, Lifetime::Persistent, &self.rules)?;
        }
        Ok(is_lost)
    }

    /// The packets that have been dropped since the last call.
    pub fn newly_dropped(&mut self) -> Result<u64> {
        let count = self.firewall.dropped(&self.owned, &self.rules)?.unwrap_or(0);
        Ok(count.saturating_sub(std::mem::replace(&mut self.counted, count)))
    }
}
