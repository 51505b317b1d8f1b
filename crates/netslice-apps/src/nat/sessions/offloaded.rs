//! Taking back the offloaded flows of a session that ends, before its port can serve another host.

use super::{InsideKey, Sessions};
use crate::common::offload::{MIN_TIMEOUT, as_sent};
use std::net::SocketAddr;
use std::sync::atomic::Ordering::SeqCst;

impl Sessions {
    /// Notes that the kernel may have a flow of the session. That lasts longer than an idle flow does.
    pub fn mark_offloaded(&self, slot: usize, now: u32) {
        self.slots[slot].offloaded_until.store(now + MIN_TIMEOUT.as_secs() as u32, SeqCst);
    }

    /// Call it when the session of `inside` has left the index. Without the time, the mark always counts.
    pub(super) fn take_flows_back(&self, slot: usize, inside: InsideKey, now: Option<u32>) {
        let until = self.slots[slot].offloaded_until.swap(0, SeqCst);
        let Some(flows) = self.offloaded.get().filter(|_| until > now.unwrap_or(0)) else { return };
        let end = SocketAddr::V4(inside.end());
        // A FIN has usually taken them back already, which spares going through all flows.
        if !flows.may_have_end(end) {
            return;
        }
        flows.take_back_if(|flow, action| {
            flow.key().source() == end || as_sent(flow, action).key().destination() == end
        });
    }

    /// Takes all flows back, and then runs `change`.
    pub fn change_rules(&self, change: impl FnOnce()) {
        match self.offloaded.get() {
            Some(flows) => flows.change(|_, _| true, change),
            None => change(),
        }
    }
}
