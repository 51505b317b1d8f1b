//! Moves tunnels to the WAN's new address when the host loses the one that they use, as it does
//! with a new DHCP lease.
//!
//! The resolver would find the new address too, but it may be waiting for DNS.

use super::host::{self, HostAddresses};
use super::resolver::source_for;
use crate::gateway::settings::Site;
use crate::gateway::{Control, Path, TunnelId};
use std::collections::BTreeSet;
use std::net::IpAddr;
use std::time::{Duration, Instant};

/// The route to a peer usually comes a moment after the address, so the search is repeated.
const RETRY_INTERVAL: Duration = Duration::from_millis(200);

/// The host's addresses, and those that it has lost.
#[derive(Default)]
pub struct Readdresser {
    current: HostAddresses,
    lost: BTreeSet<IpAddr>,
    /// The addresses that have come back since the last [`poll`](Self::poll).
    regained: BTreeSet<IpAddr>,
    last_search: Option<Instant>,
}

/// Whether the site file gives the tunnel a `local`.
fn has_fixed_address(id: TunnelId, site: &Site, control: &Control) -> bool {
    let mut tunnels = control.tunnels().zip(&site.tunnels);
    tunnels.any(|((it, _), settings)| it == id && settings.local.is_some())
}

impl Readdresser {
    /// Returns whether the WAN's addresses have changed.
    pub fn on_change(&mut self, addresses: HostAddresses, control: &Control) -> bool {
        let has_wan_changed = !self.current.all.is_empty() && addresses.wan != self.current.wan;
        self.regained.extend(self.lost.intersection(&addresses.all));
        self.lost.retain(|&lost| control.paths().any(|(_, path)| path.local == lost));
        self.lost.extend(&self.current.all);
        self.lost.retain(|lost| !addresses.all.contains(lost));
        self.current = addresses;
        self.last_search = None;
        has_wan_changed
    }

    /// Corrects a path that the resolver has found. A tunnel whose address is or was the WAN's does
    /// not move to another device's, which the kernel offers while the WAN has none.
    pub fn correct(&self, id: TunnelId, mut found: Path, site: &Site, control: &Control) -> Path {
        let Some((_, Path { local, .. })) = control.paths().find(|(it, _)| *it == id) else {
            return found;
        };
        let is_of_wan = self.lost.contains(&local) || self.current.wan.contains(&local);
        if is_of_wan
            && !self.current.wan.contains(&found.local)
            && local.is_ipv4() == found.local.is_ipv4()
            && !has_fixed_address(id, site, control)
        {
            found.local = local;
        }
        found
    }

    /// Looks for another address for each tunnel that has lost its own.
    pub fn poll(&mut self, site: &Site, control: &mut Control) {
        let is_due = self.last_search.is_none_or(|last| last.elapsed() >= RETRY_INTERVAL);
        if !is_due || (self.lost.is_empty() && self.regained.is_empty()) {
            return;
        }
        self.last_search = Some(Instant::now());
        let regained = std::mem::take(&mut self.regained);
        let restored = control.paths().filter(|(_, path)| regained.contains(&path.local));
        let mut changes: Vec<_> = restored.map(|(id, path)| (id, Some(path.local))).collect();

        let stranded = control.paths().filter(|(_, path)| self.lost.contains(&path.local));
        let stranded: Vec<_> = stranded.collect();
        let peers: Vec<_> = stranded.iter().map(|(_, path)| path.remote.ip()).collect();
        let sources = host::sources_towards(site, &peers).unwrap_or_default();
        for (id, path) in stranded {
            let is_fixed = has_fixed_address(id, site, control);
            // While the WAN has no address, the kernel offers one of another device.
            let source = source_for(path.remote, &sources).ok();
            changes.push((id, source.filter(|new| !is_fixed && self.current.wan.contains(new))));
        }
        control.set_local_addresses(&changes);
    }
}
