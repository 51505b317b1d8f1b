//! What the gateway needs to know of a connection: its SAs, its path, its counters and its trouble.

use super::children::Child;
use super::{Connection, Entry, Task};
use crate::gateway::ike::failure::Failure;
use crate::gateway::ike::sa::Transport;
use crate::gateway::ike::{Endpoints, INITIATOR, Identity};
use crate::gateway::messages::PollContext;
use crate::gateway::sa::{SaCounters, Session};
use crate::gateway::{DEFAULT_PORT, Path};
use netslice::Time;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

impl Connection {
    /// A child that the peer has made waits until the peer is known to have it (§2.8).
    fn is_standing_by(&self, child: &Child) -> bool {
        let Some(predecessor) = child.predecessor else { return false };
        child.received.packets == 0
            && self.open_children().any(|old| old.session.spi == predecessor.spi)
    }

    fn sending_children(&self) -> impl Iterator<Item = &Child> {
        self.open_children().rev().filter(|child| !self.is_standing_by(child))
    }

    /// Whether the children of `family` can be used, since the slices know only one path for a tunnel.
    pub(super) fn is_on_path(&self, family: u64) -> bool {
        let Some(in_use) = self.in_use() else { return true };
        let path = in_use.sa.transport.ends.path();
        self.sas.iter().filter(|entry| entry.family == family).any(|entry| {
            let Transport { ends, nat, .. } = entry.sa.transport;
            // Bare ESP has no ports.
            let has_port = !nat.in_udp || ends.remote.port() == path.remote.port();
            ends.local.ip() == path.local && ends.remote.ip() == path.remote.ip() && has_port
        })
    }

    /// The SAs to send with. A packet takes the first whose selectors allow it.
    pub fn sending(&self) -> impl Iterator<Item = &Arc<Session>> {
        let children = self.sending_children().filter(|child| self.is_on_path(child.family));
        children.map(|child| &child.session)
    }

    pub fn receiving(&self) -> impl Iterator<Item = &Arc<Session>> {
        self.children.iter().map(|child| &child.session)
    }

    /// The inbound SPIs that we have offered, and do not use yet.
    pub fn offered_spis(&self) -> impl Iterator<Item = u32> {
        self.sas.iter().filter_map(|entry| match &entry.task {
            Some(Task::Authenticate(_, offer)) => Some(offer.spi),
            Some(Task::CreateChild(request)) => Some(request.offer.spi),
            _ => None,
        })
    }

    /// The initiator's SPI of each IKE SA.
    pub fn ike_spis(&self) -> impl Iterator<Item = u64> {
        self.sas.iter().map(|entry| entry.sa.spis[INITIATOR])
    }

    /// Our identity and the peer's, in each IKE SA that is not on its way out.
    pub(in crate::gateway::ike) fn identities(&self) -> impl Iterator<Item = [Identity; 2]> {
        let active = self.sas.iter().filter(|entry| entry.lifetime.is_active());
        active
            .map(|entry| entry.sa.transport.ends)
            .map(|it| [self.local_id(it), self.remote_id(it)])
    }

    /// The IKE SA of the newest child.
    fn in_use(&self) -> Option<&Entry> {
        let family = self.sending_children().next()?.family;
        let of_family = self.sas.iter().rev().filter(|entry| entry.family == family);
        of_family.min_by_key(|entry| !entry.is_established())
    }

    pub fn path(&self) -> Option<Path> {
        self.in_use().map(|entry| entry.sa.transport.ends.path())
    }

    /// Whether the peer may move, because it is behind a NAT and we are not.
    pub fn follows_peer(&self) -> bool {
        self.in_use().is_some_and(|entry| entry.sa.transport.nat.follows_peer)
    }

    /// Takes the path by which the newest packet of the child `spi` has come.
    pub fn follow(
        &mut self,
        spi: u32,
        Path { local, remote }: Path,
        context: &mut PollContext<'_>,
    ) {
        // The last packet of an older child stays its newest, however long an attacker delays it.
        let is_current = |child: &&Child| child.session.spi == spi && child.lifetime.is_active();
        let Some(family) = self.children.iter().find(is_current).map(|child| child.family) else {
            return;
        };
        let from = Endpoints { local: SocketAddr::new(local, DEFAULT_PORT), remote };
        for entry in
            self.sas.iter_mut().filter(|it| it.family == family && it.sa.transport.nat.follows_peer)
        {
            entry.sa.follow(from, context);
        }
    }

    /// Whether the peer has left a liveness check unanswered for a while, but is not given up yet.
    pub fn is_silent(&self, now: Time) -> bool {
        self.in_use()
            .is_some_and(|entry| entry.is_unheard_for(2, self.settings.liveness_timeout, now))
    }

    pub fn last_heard(&self) -> Option<Time> {
        self.in_use().map(|entry| entry.sa.last_heard)
    }

    /// The last failure, unless the tunnel has got over it.
    pub fn failure(&self) -> Option<&Failure> {
        self.failure.as_ref().map(|(failure, _)| failure)
    }

    /// The selectors of the child SAs in use, if they are narrower than the tunnel's.
    pub fn narrowed(&self) -> Vec<String> {
        self.sending().filter_map(|session| Some(session.selectors.as_ref()?.to_string())).collect()
    }

    /// Adds up the traffic since the last tick, and gives up the children that can send no more (§2.8).
    pub(super) fn read_counters(&mut self, context: &mut PollContext<'_>) {
        for child in &mut self.children {
            let sent = SaCounters::sum(&child.session.outbound);
            let received = SaCounters::sum(&child.session.inbound);
            self.sent.add_growth(child.sent, sent);
            self.received.add_growth(child.received, received);
            let has_received = received.packets > child.received.packets;
            // The first packet ends the wait of a child that stands by.
            context.changed |= has_received && child.received.packets == 0;
            // An authentic packet shows that the peer is alive (§2.4), but only at the address that it came from.
            if has_received && !child.session.is_off_path.load(Relaxed) {
                for entry in self.sas.iter_mut().filter(|entry| entry.family == child.family) {
                    entry.sa.last_heard = context.now;
                }
            }
            if child.lifetime.is_usable() && child.session.is_used_up() {
                child.lifetime.give_up();
                context.changed = true;
            }
            context.changed |= child
                .predecessor
                .take_if(|it| it.until.is_some_and(|at| context.now >= at))
                .is_some();
            child.sent = sent;
            child.received = received;
        }
    }
}
