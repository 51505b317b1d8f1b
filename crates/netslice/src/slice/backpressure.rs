//! The back-pressure policy: what happens to frames that cannot go on.
//!
//! A frame can be held up in two places: before a full TX ring, and before a full ring to another
//! thread. Both have a *backlog*, and follow the same three rules.
//!
//! 1. **A stage always takes its input.** Graphs that work both ways have cycles, so a stage that
//!    waited for a full ring could wait for itself.
//! 2. **Back-pressure goes straight to where frames come from.** While there is a backlog, the ports that can
//!    wait are not read, and generators get no room. See [`SliceIo::is_rx_suspended`].
//! 3. **A wire cannot wait, so a backlog that a wire can reach is tail-dropped.** Any other is
//!    lossless, and rule 2 keeps it short. See [`Overflow`].

use super::SliceIo;
use super::port_queues::PortQueues;
use crate::frame::PoolSize;
use crate::port::Port;

/// The longest backlog of a port under [`Overflow::TailDrop`]; the rest is dropped as `tx_full`.
/// Pools are sized for it, so that a dead output cannot starve any other.
pub const TX_BACKLOG: PoolSize = PoolSize { small: 512, large: 16 };

/// The same for a ring to another thread; the rest is dropped as `edge_full`.
pub const RING_BACKLOG: usize = 512;

/// The same for a stage that would rather stop its ports than lose what it hands to another replica.
pub const KEPT_HANDOFF_BACKLOG: usize = 16 << 10;

/// What becomes of the frames that exceed a backlog's limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Overflow {
    /// They wait too.
    Lossless,
    /// They are dropped, and counted.
    TailDrop,
}

impl Overflow {
    /// The policy for the frames that `port` receives. With `never_waits`, a stage such as the
    /// switch has asked that peers be treated as wires.
    pub fn of_port(port: &Port, never_waits: bool) -> Self {
        if port.is_wire || (port.is_peer && never_waits) { Self::TailDrop } else { Self::Lossless }
    }

    /// The policy for a backlog in which frames from several ports can meet.
    pub fn of_all(mut origins: impl Iterator<Item = Overflow>) -> Self {
        if origins.any(|origin| origin == Self::TailDrop) { Self::TailDrop } else { Self::Lossless }
    }
}

/// Which backlogs there are, on one thread or on any thread of a run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Congestion {
    /// Before a ring to another thread.
    pub rings: bool,
    /// Before a lossless port.
    pub ports: bool,
}

impl Congestion {
    #[inline]
    pub fn any(self) -> bool {
        self.rings || self.ports
    }
}

impl SliceIo {
    /// Whether `port` is not to be read for now.
    #[inline]
    pub fn is_rx_suspended(&self, port: usize) -> bool {
        let view = &self.cx.ports[port];
        if view.paused || self.cx.now < view.held_until || self.cx.has_handoff_backlog {
            return true;
        }
        let queues = &self.ports[port];
        if queues.rx_waits_for_tx && (self.congestion.any() || self.is_tx_blocked_for(port)) {
            return true;
        }
        // A peer's window already bounds what waits here, so a full port is no reason to stop
        // reading it. Two peers that each waited for room at the other would never move.
        queues.is_lossless_peer && (self.congestion.rings || self.is_running_out_of_buffers())
    }

    /// Whether a frame from `port` might find an output of this slice that cannot take it.
    #[inline]
    fn is_tx_blocked_for(&self, port: usize) -> bool {
        let is_blocked = |(other, queues): (usize, &PortQueues)| {
            queues.has_backlog() || (other != port && !queues.is_up())
        };
        self.ports.iter().enumerate().any(is_blocked) || self.channels_are_behind(port)
    }

    fn is_running_out_of_buffers(&self) -> bool {
        self.cx.pool.buffers.is_low() && self.has_lossless_backlog()
    }

    pub fn has_lossless_backlog(&self) -> bool {
        self.ports.iter().any(PortQueues::has_lossless_backlog)
    }

    /// Tells this thread about the backlogs of all threads.
    #[inline]
    pub fn set_congestion(&mut self, congestion: Congestion) {
        if self.congestion != congestion {
            self.congestion = congestion;
            self.update_port_views();
        }
    }

    /// Updates the room and the MTU that stages see. Room is how back-pressure reaches a generator.
    #[inline]
    pub(super) fn update_port_views(&mut self) {
        let Some((any_port, views)) = self.cx.ports.split_last_mut() else { return };
        let room = if self.congestion.any() { 0 } else { self.batch_size.min(TX_BACKLOG.small) };
        any_port.room = room;
        for (index, (view, port)) in views.iter_mut().zip(&*self.port_set.ports).enumerate() {
            let has_backlog = self.ports.get(index).is_some_and(PortQueues::has_backlog);
            view.room = if has_backlog || !port.state.running() { 0 } else { room };
            view.mtu = port.state.mtu();
            if has_backlog {
                any_port.room = 0;
            }
        }
    }
}
