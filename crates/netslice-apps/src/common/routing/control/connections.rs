//! Copying tracked connections between the kernel's table and ours, so that those which are open when
//! the traffic changes hands stay open.

use crate::common::firewall::tracker::{Tracker, is_past_handshake, seconds};
use netslice::kernel::conntrack::{self, Connection, Conntrack, status};
use netslice::wire::protocol;
use netslice::{Result, Time};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

/// The size of the table where the kernel's has no limit, and the largest.
const DEFAULT_CONNECTIONS: u32 = 1 << 20;
const MAX_CONNECTIONS: u32 = 1 << 25;

#[derive(Default)]
pub struct Connections {
    tracker: OnceLock<Arc<Tracker>>,
    /// One moment on the stages' clock and on the system's.
    clock: OnceLock<(Time, Instant)>,
    /// Whether every port can hand packets back to a kernel that forwards them.
    pub kernel_takes_all: AtomicBool,
    /// Whether the kernel has source NAT of its own, which it applies only to connections that are new to it.
    pub kernel_translates: AtomicBool,
}

fn is_translated(connection: &Connection) -> bool {
    connection.status & (status::SOURCE_NAT | status::DESTINATION_NAT) != 0
}

impl Connections {
    pub fn set_clock(&self, now: Time) {
        self.clock.get_or_init(|| (now, Instant::now()));
    }

    fn now(&self) -> u32 {
        self.clock.get().map_or(0, |&(time, instant)| seconds(time + instant.elapsed()))
    }

    /// The table, which is made at the first call that `is_needed`, as large as the kernel's.
    pub fn tracker(&self, is_needed: bool) -> Result<Option<Arc<Tracker>>> {
        if is_needed && self.tracker.get().is_none() {
            let limit = conntrack::setting("max").filter(|&limit| limit > 0);
            let tracker =
                Tracker::new(limit.unwrap_or(DEFAULT_CONNECTIONS).min(MAX_CONNECTIONS) as usize)?;
            self.tracker.get_or_init(|| Arc::new(tracker));
        }
        Ok(self.tracker.get().cloned())
    }

    fn stays_with_kernel(&self, connection: &Connection) -> bool {
        // The kernel may see the rest of a handshake before the traffic comes to us.
        let is_opening = connection.original.protocol() == protocol::TCP
            && !is_past_handshake(connection.tcp_state);
        is_translated(connection)
            || (self.kernel_takes_all.load(Relaxed) && (is_opening || connection.is_special))
    }

    fn import(&self, tracker: &Tracker, replaces: bool) {
        let now = self.now();
        let each = |connection| {
            tracker.import(&connection, self.stays_with_kernel(&connection), replaces, now)
        };
        if let Err(error) = Conntrack::open().and_then(|mut kernel| kernel.list(each)) {
            log::warn!("connections that are open already may be cut: {error}");
        }
    }

    /// Takes the kernel's connections. Those that it begins from now on stay with it, until
    /// [`finish_import`](Self::finish_import).
    pub fn begin_import(&self) {
        if let Some(tracker) = self.tracker.get() {
            self.import(tracker, true);
            tracker.is_importing.store(true, Relaxed);
        }
    }

    /// Call it once the traffic comes to us.
    pub fn finish_import(&self) {
        if let Some(tracker) = self.tracker.get() {
            self.import(tracker, false);
            tracker.is_importing.store(false, Relaxed);
        }
    }

    /// Gives our connections to the kernel. With `only_new`, what it has already stays as it is.
    pub fn export(&self, only_new: bool) {
        let Some(tracker) = self.tracker.get() else { return };
        let outcome = Conntrack::open().and_then(|mut kernel| {
            let mut outcome = Ok(());
            tracker.export(only_new, self.now(), |connection| {
                if is_translated(connection) && self.kernel_translates.load(Relaxed) {
                    return;
                }
                if let (Err(error), false) = (kernel.add(connection, !only_new), only_new) {
                    outcome = Err(error);
                }
            });
            outcome
        });
        if let Err(error) = outcome {
            log::warn!("connections that are open may be cut: {error}");
        }
    }

    pub fn sweep(&self) {
        if let Some(tracker) = self.tracker.get() {
            tracker.sweep(self.now());
        }
    }
}
