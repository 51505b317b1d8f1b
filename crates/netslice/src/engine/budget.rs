//! `--count`, shared among the threads.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

/// The packets that a run may still take in. A thread reserves before it receives, so that the
/// threads together never take one too many.
pub struct PacketBudget {
    unreserved: AtomicU64,
    unspent: AtomicU64,
    end_announced: AtomicBool,
}

impl PacketBudget {
    pub fn new(count: u64) -> Self {
        PacketBudget {
            unreserved: AtomicU64::new(count),
            unspent: AtomicU64::new(count),
            end_announced: AtomicBool::new(false),
        }
    }

    /// Reserves up to `wanted` packets, and returns how many.
    pub fn reserve(&self, wanted: usize) -> usize {
        let wanted = wanted as u64;
        let before = self
            .unreserved
            .fetch_update(Relaxed, Relaxed, |left| Some(left.saturating_sub(wanted)));
        before.unwrap_or(0).min(wanted) as usize
    }

    /// Spends `used` packets of a reservation, and gives back the rest.
    pub fn commit(&self, reserved: usize, used: usize) {
        self.unreserved.fetch_add((reserved - used) as u64, Relaxed);
        self.unspent.fetch_sub(used as u64, Relaxed);
    }

    pub fn is_spent(&self) -> bool {
        self.unspent.load(Relaxed) == 0
    }

    /// Returns true to the first caller only, who is to wake the slices.
    pub fn claim_announcement(&self) -> bool {
        !self.end_announced.swap(true, Relaxed)
    }
}
