//! Gives the TAP the inside addresses of the route-based tunnels that are up.
//!
//! Each inside peer is a neighbour whose MAC address names its tunnel, so a route's next hop chooses the tunnel.
//! A tunnel that is not up loses its addresses. A routing daemon then ends its session at once.

use super::{HostAddresses, ROUTE_PROTOCOL};
use crate::gateway::TunnelStatus;
use crate::gateway::settings::{Inside, Site};
use netslice::Result;
use netslice::kernel::Editor;
use netslice::wire::Mac;
use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

/// The kernel forgets a device's neighbours when that goes down, so they are put back this often.
const REFRESH_INTERVAL: Duration = Duration::from_secs(1);

pub struct InsideAddresses {
    /// What the TAP may have from us.
    added: BTreeMap<Inside, Mac>,
    /// Those of them that the host has lost since.
    lost: BTreeSet<Inside>,
    refreshed: Option<Instant>,
}

impl InsideAddresses {
    /// A TAP that outlives the gateway may still have the addresses from a run that was killed.
    pub fn new(site: &Site) -> Self {
        InsideAddresses {
            added: site.inside().map(|&inside| (inside, Mac::default())).collect(),
            lost: site.inside().copied().collect(),
            refreshed: None,
        }
    }

    pub fn on_change(&mut self, host: &HostAddresses) {
        self.lost =
            self.added.keys().copied().filter(|it| !host.all.contains(&it.address)).collect();
    }

    /// `statuses` are by the tunnels' names.
    pub fn update(&mut self, site: &Site, statuses: &BTreeMap<String, TunnelStatus>) -> Result<()> {
        let mut wanted = BTreeMap::new();
        for settings in &site.tunnels {
            if let Some((route_based, mac)) =
                settings.route_based.as_ref().zip(settings.tunnel.next_hop_mac())
                && statuses.get(&settings.tunnel.name).is_some_and(TunnelStatus::is_up)
            {
                wanted.extend(route_based.inside.iter().map(|&inside| (inside, mac)));
            }
        }
        let is_fresh =
            wanted.is_empty() || self.refreshed.is_some_and(|at| at.elapsed() < REFRESH_INTERVAL);
        if wanted == self.added && self.lost.is_empty() && is_fresh {
            return Ok(());
        }
        let mut editor = Editor::open(ROUTE_PROTOCOL)?;
        let tap = editor.device(site.lan.tap().unwrap_or_default())?;
        // Each change is noted as it is made, since the next may fail.
        while let Some(&old) = self.added.keys().find(|old| !wanted.contains_key(old)) {
            editor.remove_address(tap, old.address, old.subnet)?;
            self.added.remove(&old);
            self.lost.remove(&old);
        }
        for (inside, mac) in wanted {
            editor.put_neighbour(tap, inside.peer, mac)?;
            if !self.added.contains_key(&inside) || self.lost.contains(&inside) {
                editor.put_address(tap, inside.address, inside.subnet)?;
            }
            self.added.insert(inside, mac);
            self.lost.remove(&inside);
        }
        self.refreshed = Some(Instant::now());
        Ok(())
    }
}
