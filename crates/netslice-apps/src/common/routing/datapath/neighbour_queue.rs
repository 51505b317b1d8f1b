//! Packets that wait while the kernel resolves their next hop by ARP or neighbour discovery.

use crate::common::hold_queue::HoldQueue;
use crate::common::routing::table::NeighbourKey;
use netslice::{Frame, Time};
use std::time::Duration;

pub const MAX_FRAMES: usize = 512;
pub const MAX_LARGE: usize = 8;
/// The kernel's neighbour table has about a thousand entries, for all namespaces together.
const MAX_NEIGHBOURS: usize = 128;
/// Enough for the fragments of the longest datagram.
const MAX_PER_NEIGHBOUR: usize = 64;
/// The kernel gives up after the same time.
const RESOLVE_TIMEOUT: Duration = Duration::from_secs(3);
pub const MIN_POLL_INTERVAL: Duration = Duration::from_micros(100);
const MAX_POLL_INTERVAL: Duration = Duration::from_millis(50);

/// How a routed packet is to leave, once its neighbour's MAC address is known.
#[derive(Clone, Copy)]
pub struct Egress {
    pub neighbour: NeighbourKey,
    pub mtu: usize,
    /// The port that it came by, or `None` if it starts here.
    pub input: Option<usize>,
}

/// A neighbour that is being resolved.
struct Unresolved {
    neighbour: NeighbourKey,
    since: Time,
    frames: usize,
}

pub struct NeighbourQueue {
    frames: HoldQueue<Egress>,
    /// Oldest first.
    unresolved: Vec<Unresolved>,
}

impl NeighbourQueue {
    pub fn new() -> Self {
        NeighbourQueue {
            frames: HoldQueue::new(MAX_FRAMES, MAX_LARGE),
            unresolved: Vec::with_capacity(2 * MAX_NEIGHBOURS),
        }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.unresolved.is_empty()
    }

    /// Queues a frame, and returns whether it is the first for its neighbour.
    ///
    /// Gateways have higher limits than hosts, so that a scan of absent hosts cannot crowd them out.
    pub fn hold(
        &mut self,
        frame: Frame,
        egress: Egress,
        is_gateway: bool,
        now: Time,
    ) -> Result<bool, Frame> {
        let neighbour = egress.neighbour;
        if let Some(known) = self.unresolved.iter_mut().find(|it| it.neighbour == neighbour) {
            let max_frames = if is_gateway { MAX_FRAMES } else { MAX_FRAMES / 2 };
            if known.frames >= MAX_PER_NEIGHBOUR || self.frames.len() >= max_frames {
                return Err(frame);
            }
            self.frames.push(egress, frame)?;
            known.frames += 1;
            return Ok(false);
        }
        let max_neighbours = if is_gateway { 2 * MAX_NEIGHBOURS } else { MAX_NEIGHBOURS };
        if self.unresolved.len() >= max_neighbours {
            return Err(frame);
        }
        self.frames.push(egress, frame)?;
        self.unresolved.push(Unresolved { neighbour, since: now, frames: 1 });
        Ok(true)
    }

    /// Moves the frames whose neighbour is resolved or has timed out to `out`. Returns when to call
    /// it again.
    pub fn release(
        &mut self,
        now: Time,
        is_resolved: impl Fn(&NeighbourKey) -> bool,
        out: &mut Vec<(Egress, Frame)>,
    ) -> Option<Time> {
        let before = self.unresolved.len();
        self.unresolved
            .retain(|it| !is_resolved(&it.neighbour) && now.since(it.since) < RESOLVE_TIMEOUT);
        if self.unresolved.len() < before {
            self.frames.offer_each(|egress, frame| {
                if self.unresolved.iter().any(|it| it.neighbour == egress.neighbour) {
                    return Err(frame);
                }
                out.push((*egress, frame));
                Ok(())
            });
        }
        // A reply comes soon or not at all, so polling backs off with the newest request's age.
        let age = now.since(self.unresolved.last()?.since);
        Some(now + (age / 4).clamp(MIN_POLL_INTERVAL, MAX_POLL_INTERVAL))
    }
}
