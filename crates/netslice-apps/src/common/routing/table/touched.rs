//! Which offloaded flows a commit of the routes touches.

use super::target::Snapshot;
use crate::common::offload::as_sent;
use netslice::flow_offload::{Action, Flow};
use netslice::wire::{Mac, Prefix};
use std::net::IpAddr;

pub struct Touched {
    everything: bool,
    /// The MAC addresses of the neighbours that have gone or changed, sorted.
    macs: Vec<[u8; 6]>,
    /// The prefixes whose routes have changed, sorted, without those that another covers.
    prefixes: Vec<Prefix>,
}

impl Touched {
    pub fn new(old: &Snapshot, new: &Snapshot, changed: impl Iterator<Item = Prefix>) -> Self {
        let mut prefixes: Vec<_> = changed.collect();
        prefixes.sort_unstable_by_key(|prefix| (prefix.network(), prefix.bits()));
        prefixes.dedup_by(|later, earlier| earlier.contains(later.network()));
        let has_changed =
            |(key, mac): &(_, Mac)| new.neighbours.get(key).is_none_or(|it| it.mac != *mac);
        let neighbours = old.neighbours.iter().map(|(key, neighbour)| (*key, neighbour.mac));
        let mut macs: Vec<_> = neighbours.filter(has_changed).map(|(_, mac)| mac.0).collect();
        macs.sort_unstable();
        let everything = old.interfaces != new.interfaces
            || old.unresolved != new.unresolved
            || old.other_tables.len() != new.other_tables.len()
            || old.lacks_tables != new.lacks_tables;
        Touched { everything, macs, prefixes }
    }

    pub fn is_empty(&self) -> bool {
        !self.everything && self.macs.is_empty() && self.prefixes.is_empty()
    }

    fn covers(&self, address: IpAddr) -> bool {
        let after = self.prefixes.partition_point(|prefix| prefix.network() <= address);
        self.prefixes[..after].last().is_some_and(|prefix| prefix.contains(address))
    }

    /// The source counts too, since the reverse path may be checked.
    pub fn includes(&self, flow: &Flow, action: &Action) -> bool {
        let sent = as_sent(flow, action);
        self.everything
            || self.macs.binary_search(&sent.destination_mac().0).is_ok()
            || [flow.key().source(), flow.key().destination(), sent.key().destination()]
                .iter()
                .any(|end| self.covers(end.ip()))
    }
}
