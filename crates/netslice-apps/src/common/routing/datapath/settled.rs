//! The short way through the host's policy for the commonest packet: TCP or UDP in plain IPv4, of a
//! connection that is known, and routed by the main table to a gateway that is resolved.
//!
//! The order is that of [`Traversal`](super::traversal::Traversal), which takes every other packet.

use super::forward::may_be_forwarded;
use super::route_queries::RouteQueries;
use crate::common::firewall::tracker::{Arrival, Ours, Place, Tracker, Tracking};
use crate::common::firewall::{Environment, Outcome, Packet, Phase, Slot};
use crate::common::routing::policy::{Devices, HostPolicy};
use crate::common::routing::table::{Adjacency, Fib};
use netslice::kernel::nftables::ct_state;
use netslice::wire::header::Ethernet;
use netslice::{Batch, Frame};

/// With more connections than this, their entries are unlikely to be in the CPU's cache.
const CACHED_CONNECTIONS: usize = 4096;

/// What has been looked up for a plain packet in advance.
#[derive(Clone, Copy)]
pub struct Lookups {
    /// Its target in the main table.
    number: u32,
    /// Where its connection would be, and whether that is TCP.
    place: Option<(Place, bool)>,
}

/// The [`Lookups`] of one batch.
pub struct LookAhead {
    /// One entry for each frame.
    pub lookups: Vec<Option<Lookups>>,
    /// Scratch space for prefetching.
    places: Vec<(Place, bool)>,
}

impl LookAhead {
    pub fn new() -> Self {
        LookAhead { lookups: Vec::with_capacity(8192), places: Vec::with_capacity(8192) }
    }

    /// Looks up the routes of a batch, and prefetches its connections.
    #[inline(never)]
    pub fn fill(&mut self, batch: &Batch, policy: &HostPolicy, fib: &Fib) {
        let tracker = policy.tracker_for(false);
        self.lookups.clear();
        self.lookups.extend(batch.iter().map(|frame| {
            let packet = Packet::read_plain(frame, 0)?;
            let place = tracker.map(|tracker| tracker.locate(&packet));
            Some(Lookups { number: fib.lookup(packet.destination()), place })
        }));
        if let Some(tracker) = tracker.filter(|tracker| tracker.len() > CACHED_CONNECTIONS) {
            self.places.clear();
            self.places.extend(self.lookups.iter().flatten().filter_map(|it| it.place));
            tracker.prefetch(&mut self.places);
        }
    }
}

/// A packet of which only the rules' verdict is still open.
pub struct Settled<'a> {
    pub adjacency: Adjacency,
    connection: Option<(&'a Tracker, Ours)>,
}

impl<'a> Settled<'a> {
    /// Changes nothing, so that the packet can still take the long way.
    #[inline(always)]
    pub fn of(
        packet: &Packet<'_>,
        frame: &Frame,
        lookups: Lookups,
        routes: &RouteQueries<'a>,
        arrival: Arrival<'_>,
    ) -> Option<Self> {
        let adjacency = *routes.snapshot.adjacencies.get(lookups.number as usize)?;
        let output = Devices::of_port(adjacency.port.into());
        let may_leave = frame.len() <= Ethernet::LEN + usize::from(adjacency.mtu)
            && frame.first_chunk().is_some_and(may_be_forwarded)
            && routes.has_reverse_path(packet, output).is_ok_and(|has| has);
        if !may_leave {
            return None;
        }
        let connection = match routes.policy.tracker_for(false).zip(lookups.place) {
            Some((tracker, (place, _))) => {
                Some((tracker, tracker.find_ours(packet, place, arrival)?))
            }
            None => None,
        };
        Some(Settled { adjacency, connection })
    }

    /// Runs the chains. `tracking` is set once the packet has met the tracker.
    #[inline(always)]
    pub fn run(
        &self,
        packet: &mut Packet<'_>,
        policy: &HostPolicy,
        environment: &Environment<'_>,
        arrival: Arrival<'_>,
        tracking: &mut Option<Tracking>,
    ) -> Result<(), Outcome> {
        let program = &policy.firewall.programs[0];
        program.run(Phase::BeforeReassembly, packet, environment)?;
        program.run(Phase::BeforeTracking, packet, environment)?;
        let is_exempt = packet[Slot::State] == u64::from(ct_state::UNTRACKED);
        let connection = self.connection.filter(|_| !is_exempt);
        if let Some((tracker, ours)) = connection {
            *tracking = Some(tracker.track_ours(ours, packet, arrival));
        }
        let outcome = self.run_after_tracking(packet, policy, environment);
        if let Some(((tracker, _), tracking)) = connection.zip(*tracking) {
            tracker.confirm(tracking, packet, outcome.is_ok(), arrival);
        }
        outcome
    }

    #[inline(always)]
    fn run_after_tracking(
        &self,
        packet: &mut Packet<'_>,
        policy: &HostPolicy,
        environment: &Environment<'_>,
    ) -> Result<(), Outcome> {
        let program = &policy.firewall.programs[0];
        program.run(Phase::BeforeTranslation, packet, environment)?;
        program.run(Phase::BeforeRouting, packet, environment)?;
        packet[Slot::Output] = Devices::of_port(self.adjacency.port.into());
        program.run(Phase::AfterRouting, packet, environment)
    }
}
