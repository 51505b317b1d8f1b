//! The connections that hold segments which came early. They are few among all flows, so a sample
//! of the flow table would miss them.

use super::eviction::Worth;
use super::table::{Entry, FairTable};
use netslice::wire::FlowKey;
use netslice::{Bucket, Time};
use std::net::IpAddr;
use std::time::Duration;

/// TCP has tried several times to fill a gap that is this old.
const STALLED: Duration = Duration::from_secs(5);

pub struct Holder {
    /// Who sent the latest of the segments.
    pub sender: IpAddr,
    pub is_confirmed: bool,
    pub weight: usize,
}

impl Entry for Holder {
    const DRAWS: usize = 16;

    /// It is only used when its gap shrinks, so `idle` is how long that has not happened.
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

/// Notes what a connection holds now.
#[cold]
pub fn update(
    holders: &mut FairTable<Holder>,
    bucket: Bucket,
    key: FlowKey,
    new: Holder,
    now: Time,
) {
    let weight = new.weight;
    let before = holders.peek(bucket, &key).map_or(0, |holder| holder.weight);
    if weight == 0 {
        holders.remove(bucket, &key);
        return;
    }
    if before == 0 || weight < before {
        holders.get_or_insert(bucket, key, now, || Holder { weight: 0, ..new }).weight = weight;
    } else if let Some(holder) = holders.peek_mut(bucket, &key) {
        *holder = new;
    }
    holders.reweigh(bucket, before, weight);
}
