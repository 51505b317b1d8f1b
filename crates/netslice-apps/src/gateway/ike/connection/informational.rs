//! Deletes SAs (§1.4.1), checks that the peer is alive (§2.4), and keeps a NAT's mapping (RFC 3948 §4).

use super::lifetime::State;
use super::{Connection, Entry, Task};
use crate::gateway::ike::failure::Failure;
use crate::gateway::ike::message::{Notify, Payloads, notify};
use crate::gateway::messages::{NAT_KEEPALIVE, Outgoing, PollContext};
use netslice::Time;
use std::time::Duration;

/// These errors end an IKE SA without a Delete payload (§2.21.2).
const FATAL_ERRORS: [u16; 3] =
    [notify::AUTHENTICATION_FAILED, notify::INVALID_SYNTAX, notify::UNSUPPORTED_CRITICAL_PAYLOAD];

impl Entry {
    /// Whether the peer has been unheard for `thirds` of the liveness timeout, and has left a request unanswered.
    ///
    /// A check begins after one third. So at least `thirds` less one have to pass after the request too.
    pub(super) fn is_unheard_for(&self, thirds: u32, timeout: Duration, now: Time) -> bool {
        let third = timeout / 3;
        self.sa.waiting_since().is_some_and(|since| {
            now.since(self.sa.last_heard) >= third * thirds
                && now.since(since) >= third * (thirds - 1)
        })
    }
}

impl Connection {
    pub(super) fn check_liveness(&mut self, index: usize, context: &mut PollContext<'_>) {
        if context.now.since(self.sas[index].sa.last_heard) >= self.settings.liveness_timeout / 3 {
            self.request(index, Task::CheckLiveness, &Payloads::default(), context);
        }
    }

    pub(super) fn close_dead_sas(&mut self, now: Time) {
        let timeout = self.settings.liveness_timeout;
        let has_spare = self.sas.iter().filter(|entry| entry.lifetime.is_active()).count() > 1;
        for entry in &mut self.sas {
            // ESP shows that the peer is alive, but an SA whose request is never answered is of no use.
            let is_stuck =
                entry.sa.waiting_since().is_some_and(|since| now.since(since) / 2 >= timeout);
            if !is_stuck && !entry.is_unheard_for(3, timeout, now) {
                continue;
            }
            if entry.lifetime.is_active() && !has_spare {
                let cause = match entry.authenticated {
                    Some(_) => "the peer has stopped answering",
                    None => "the peer answers IKE_SA_INIT but not IKE_AUTH",
                };
                let detail = format!("called {}", entry.sa.transport.ends.remote);
                self.failure = Some((Failure { cause, detail }, now));
            }
            entry.close(now);
        }
    }

    pub(super) fn send_nat_keepalive(&mut self, context: &mut PollContext<'_>) {
        let Some(interval) = self.keepalive else { return };
        if context.now < self.next_keepalive {
            return;
        }
        self.next_keepalive = context.now + interval;
        for Entry { sa, .. } in self.sas.iter().filter(|entry| entry.is_established()) {
            if sa.transport.nat.in_udp {
                context
                    .outgoing
                    .push(Outgoing::Datagram(sa.transport.ends.path(), vec![NAT_KEEPALIVE]));
            }
        }
    }

    pub(super) fn delete_ike_sa(&mut self, index: usize, context: &mut PollContext<'_>) {
        let mut payloads = Payloads { deletes_ike_sa: true, ..Payloads::default() };
        // This tells a responder that we do not accept its proof (§2.21.2).
        if self.sas[index].authenticated.is_none() {
            payloads.notifies.push(Notify::new(notify::AUTHENTICATION_FAILED, &[]));
        }
        self.sas[index].lifetime.state = State::Deleting;
        self.request(index, Task::DeleteIkeSa, &payloads, context);
    }

    pub(super) fn delete_children(&mut self, index: usize, context: &mut PollContext<'_>) {
        let family = self.sas[index].family;
        let mut spis = Vec::new();
        for child in &mut self.children {
            if child.family == family && child.lifetime.state == State::Unwanted {
                child.lifetime.state = State::Deleting;
                spis.push(child.session.spi);
            }
        }
        if !spis.is_empty() {
            self.request_deletion(index, spis, context);
        }
    }

    pub(super) fn request_deletion(
        &mut self,
        index: usize,
        spis: Vec<u32>,
        context: &mut PollContext<'_>,
    ) {
        let payloads = Payloads { deleted_children: spis.clone(), ..Payloads::default() };
        self.request(index, Task::DeleteChildren(spis), &payloads, context);
    }

    pub(super) fn close_children(&mut self, spis: &[u32], context: &mut PollContext<'_>) {
        // A peer that deletes a child often makes its successor at once, so it gets the first turn.
        const CHECK_DELAY: Duration = Duration::from_secs(1);
        let mut was_in_use = false;
        for child in self.children.iter_mut().filter(|child| spis.contains(&child.session.spi)) {
            was_in_use |= child.lifetime.is_active();
            child.lifetime.close(context.now);
            context.changed = true;
            self.missing.check_by(context.now + CHECK_DELAY);
        }
        // A peer that keeps only one child would otherwise have its children displace each other every second.
        if was_in_use {
            self.missing.pause(context.now);
        }
    }

    pub(super) fn on_informational(
        &mut self,
        index: usize,
        request: &Payloads,
        context: &mut PollContext<'_>,
    ) -> Payloads {
        let refusal = FATAL_ERRORS.into_iter().find_map(|kind| request.notify(kind));
        if let Some(error) = refusal {
            let own_id = self.local_id(self.sas[index].sa.transport.ends);
            self.fail(Failure::reported(error, own_id.to_string()), context.now);
        }
        if request.deletes_ike_sa || refusal.is_some() {
            self.sas[index].close(context.now);
            return Payloads::default();
        }
        let mut response = Payloads::default();
        let mut spis = Vec::new();
        for child in self.children.iter().filter(|child| child.family == self.sas[index].family) {
            if request.deleted_children.contains(&child.session.peer_spi) {
                spis.push(child.session.spi);
                // If our own request to delete it has crossed this one, the response must not name it.
                if ![State::Deleting, State::Closed].contains(&child.lifetime.state) {
                    response.deleted_children.push(child.session.spi);
                }
            }
        }
        self.close_children(&spis, context);
        response
    }

    /// Whether any IKE SA is not closed yet.
    pub fn has_open_sa(&self) -> bool {
        self.sas.iter().any(|entry| entry.lifetime.state != State::Closed)
    }

    /// Tells the peer that the tunnel ends, and makes no more SAs.
    pub fn stop(&mut self, context: &mut PollContext<'_>) {
        self.is_stopped = true;
        self.initiation = None;
        for entry in &mut self.sas {
            entry.lifetime.give_up();
        }
        self.advance(context);
    }
}
