//! A table of the connections that hold early (out-of-order) segments.
//!
//! Such connections are few among all flows, so a random sample of the flow table would miss them.

use crate::ids::table::eviction::Worth;
use crate::ids::table::{Entry, FairTable};
use netslice::wire::FlowKey;
use netslice::{Bucket, Time};
use std::net::IpAddr;
use std::time::Duration;

/// TCP has retransmitted several times when a gap is this old.
const STALLED: Duration = Duration::from_secs(5);

/// A connection that holds early segments.
pub struct EarlyHolder {
    /// The host that sent the latest early segment.
    pub sender: IpAddr,
    pub is_confirmed: bool,
    pub weight: usize,
}

impl Entry for EarlyHolder {
    const DRAWS: usize = 16;

    /// An entry counts as used only when its gap shrinks, so `idle` is the time since then.
    fn worth(&self, idle: Duration) -> Worth {
        if self.is_confirmed && idle < STALLED { Worth::Confirmed } else { Worth::Unconfirmed }
    }

    fn owner(&self, _: &FlowKey) -> IpAddr {
        self.sender
    }

    fn weight(&self) -> usize {
        self.weight
    }
}

/// Records what a connection holds now.
#[cold]
pub fn update(
    holders: &mut FairTable<EarlyHolder>,
    bucket: Bucket,
    key: FlowKey,
    new: EarlyHolder,
    now: Time,
) {
    let weight = new.weight;
    let before = holders.peek(bucket, &key).map_or(0, |holder| holder.weight);
    if weight == 0 {
        holders.remove(bucket, &key);
        return;
    }
    if before == 0 || weight < before {
        holders.get_or_insert(bucket, key, now, || EarlyHolder { weight: 0, ..new }).weight =
            weight;
    } else if let Some(holder) = holders.peek_mut(bucket, &key) {
        *holder = new;
    }
    holders.reweigh(bucket, before, weight);
}
