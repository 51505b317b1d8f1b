//! Keeps sessions away from the ports of forwards.

use super::{InsideKey, Outside, RESERVED, Sessions};
use crate::nat::Forward;
use std::sync::atomic::Ordering::Relaxed;

impl Sessions {
    fn slots_of(&self, forward: &Forward) -> impl Iterator<Item = usize> {
        let slot = |port| self.slot_of(forward.protocol, Outside { address: 0, port });
        forward.outside_ports().filter_map(slot)
    }

    /// Gives a forward its ports. The sessions that had one of them, inside or outside, end.
    pub fn reserve(&self, forward: &Forward) {
        for slot in self.slots_of(forward) {
            let inside = &self.slots[slot].inside;
            // Another slice may take the slot as soon as it is free.
            while inside.load(Relaxed) != RESERVED {
                self.end_if(slot, None, |_| true);
                if inside.compare_exchange(0, RESERVED, Relaxed, Relaxed).is_ok() {
                    self.used[slot / self.row_len].fetch_add(1, Relaxed);
                }
            }
        }
        for port in forward.outside_ports() {
            if let Some(target) = forward.inside_of(forward.protocol, port) {
                self.end(InsideKey::new(forward.protocol, target));
            }
        }
    }

    /// Lets sessions have the ports of a forward again.
    pub fn release(&self, forward: &Forward) {
        for slot in self.slots_of(forward) {
            if self.slots[slot].inside.compare_exchange(RESERVED, 0, Relaxed, Relaxed).is_ok() {
                self.used[slot / self.row_len].fetch_sub(1, Relaxed);
            }
        }
    }

    /// Ends the session of `inside`, if it has one.
    pub fn end(&self, inside: InsideKey) {
        if let Some(slot) = self.find_locked(inside, self.hash(inside)) {
            self.end_if(slot, None, |_| self.inside_of(slot) == Some(inside));
        }
    }
}
