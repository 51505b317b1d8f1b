//! The state machine of one tunnel.
//!
//! `setup` makes an IKE SA, `missing` finds the child SAs that are missing, and `children` makes and rekeys them.
//! `rekey` replaces an IKE SA, and `informational` deletes SAs and checks that the peer is alive. `report` tells the
//! gateway what has come of it.
//!
//! The IKE SAs that descend from one authentication form a *family*. Child SAs belong to the family, so they need
//! not move when an IKE SA is rekeyed, and they end with its last SA.

mod backoff;
mod children;
mod informational;
mod lifetime;
mod missing;
mod rekey;
mod report;
mod setup;
#[cfg(test)]
mod tests;

use super::failure::{Failure, Refusal};
use super::keys::Transcript;
use super::message::{Header, Malformed, Payloads, exchange, notify};
use super::sa::{IkeSa, Received};
use super::{Endpoints, Identity, Ike, SelectorPair};
use crate::gateway::messages::PollContext;
use crate::gateway::sa::SaCounters;
use crate::gateway::{Path, Tunnel};
use backoff::Backoff;
use children::{Child, ChildOffer, ChildRequest};
use lifetime::{Lifetime, State};
use missing::MissingChildren;
use netslice::Time;
use rekey::RekeyRequest;
use setup::Initiation;
use std::net::IpAddr;
use std::time::Duration;

pub const NO_IKE_PROPOSAL: &str = "the proposals for IKE do not agree";
/// The most IKE SAs of a tunnel, counting those that have just been replaced. Beyond it the oldest is forgotten.
const MAX_IKE_SAS: usize = 16;
/// The longest pause between two calls whose authentication fails.
const LONGEST_CALL_PAUSE: Duration = Duration::from_secs(60);
/// While the tunnel carries traffic, a failure that does not recur is shown for this long.
const FAILURE_LIFETIME: Duration = Duration::from_secs(120);

/// Our open request, with what is needed to take its response.
enum Task {
    Authenticate(Transcript, ChildOffer),
    CreateChild(ChildRequest),
    RekeyIkeSa(RekeyRequest),
    /// By the SPIs with which we receive.
    DeleteChildren(Vec<u32>),
    DeleteIkeSa,
    CheckLiveness,
}

/// An IKE SA with its place in the connection.
struct Entry {
    sa: IkeSa,
    family: u64,
    /// When the family's peer was authenticated.
    authenticated: Option<Time>,
    lifetime: Lifetime,
    task: Option<Task>,
}

impl Entry {
    /// Whether it may begin exchanges, and take any.
    fn is_established(&self) -> bool {
        self.authenticated.is_some() && self.lifetime.is_active()
    }

    fn is_rekeying(&self) -> bool {
        matches!(self.task, Some(Task::RekeyIkeSa(_)))
    }

    fn close(&mut self, now: Time) {
        self.lifetime.close(now);
        self.task = None;
        self.sa.abandon_request();
    }
}

pub struct Connection {
    pub(super) settings: Ike,
    /// Whether ESP goes in UDP even without a NAT.
    pub(super) forces_udp: bool,
    keepalive: Option<Duration>,
    next_keepalive: Time,
    selectors: SelectorPair,
    /// Where to call. Without it, we wait for the peer.
    configured: Option<Path>,
    /// The address from which the peer has proved its key in an IKE SA that had another tunnel's algorithms.
    /// The next call from there gets this tunnel's.
    pub(super) retry_source: Option<IpAddr>,
    is_stopped: bool,
    initiation: Option<Initiation>,
    next_initiation: Time,
    call_backoff: Backoff,
    /// The oldest comes first, here and in `children`. Only `tidy` removes any, so indices hold during an exchange.
    sas: Vec<Entry>,
    children: Vec<Child>,
    missing: MissingChildren,
    /// The groups that the peer is known to take.
    ike_group: Option<u16>,
    child_group: Option<u16>,
    failure: Option<(Failure, Time)>,
    /// What all child SAs so far have carried.
    pub sent: SaCounters,
    pub received: SaCounters,
    /// How many child SAs have been made, and how many IKE SAs.
    pub children_made: u64,
    pub ike_sas_made: u64,
}

impl Connection {
    pub fn new(tunnel: &Tunnel, settings: &Ike) -> Self {
        Connection {
            settings: settings.clone(),
            forces_udp: tunnel.in_udp,
            keepalive: tunnel.keepalive,
            next_keepalive: Time::default(),
            selectors: SelectorPair::of(&tunnel.local_nets, &tunnel.remote_nets),
            configured: None,
            retry_source: None,
            is_stopped: false,
            initiation: None,
            next_initiation: Time::default(),
            call_backoff: Backoff::up_to(LONGEST_CALL_PAUSE),
            sas: Vec::new(),
            children: Vec::new(),
            missing: MissingChildren::new(),
            ike_group: None,
            child_group: None,
            failure: None,
            sent: SaCounters::default(),
            received: SaCounters::default(),
            children_made: 0,
            ike_sas_made: 0,
        }
    }

    pub(super) fn configured_peer(&self) -> Option<IpAddr> {
        self.configured.map(|path| path.remote.ip())
    }

    pub(super) fn takes_calls_from(&self, source: IpAddr) -> bool {
        !self.is_stopped && self.configured_peer().is_none_or(|peer| peer == source)
    }

    pub(super) fn configured_local(&self) -> Option<IpAddr> {
        self.configured.map(|path| path.local)
    }

    pub(super) fn local_id(&self, ends: Endpoints) -> Identity {
        self.settings.local_id.clone().unwrap_or_else(|| ends.local.ip().into())
    }

    pub(super) fn remote_id(&self, ends: Endpoints) -> Identity {
        let address = self.configured_peer().unwrap_or(ends.remote.ip());
        self.settings.remote_id.clone().unwrap_or_else(|| address.into())
    }

    fn fail(&mut self, failure: Failure, now: Time) {
        self.failure = Some((failure, now));
    }

    /// Anybody can cause such a failure, so it counts only while the tunnel has no IKE SA.
    pub(super) fn note_callers_failure(&mut self, failure: &Failure, now: Time) {
        if !self.sas.iter().any(Entry::is_established) {
            self.fail(failure.clone(), now);
        }
    }

    /// Sets where to call.
    pub fn set_configured(&mut self, path: Option<Path>, now: Time) {
        if path == self.configured {
            return;
        }
        if let Some(path) = path {
            self.end_sas_with_old_addresses(path, now);
        }
        self.configured = path;
        self.initiation = None;
        self.next_initiation = now;
        self.call_backoff.reset();
    }

    /// An SA cannot move to the addresses of the `new` path. If our own has changed, no Delete can be sent.
    fn end_sas_with_old_addresses(&mut self, new: Path, now: Time) {
        let lost_address = self.configured_local().filter(|&old| old != new.local);
        let has_new_peer = self.configured_peer() != Some(new.remote.ip());
        for entry in &mut self.sas {
            let Endpoints { local, remote } = entry.sa.transport.ends;
            if lost_address == Some(local.ip()) {
                entry.close(now);
            } else if has_new_peer && remote.ip() != new.remote.ip() {
                entry.lifetime.give_up();
            }
        }
    }

    fn add_sa(
        &mut self,
        sa: IkeSa,
        family: u64,
        authenticated: Option<Time>,
        context: &mut PollContext<'_>,
    ) -> usize {
        let lifetime = Lifetime::new(self.settings.ike_rekey_time, context.now);
        self.sas.push(Entry { sa, family, authenticated, lifetime, task: None });
        // In a flood, the slices keep room for the messages of the SAs that they know.
        context.changed = true;
        self.ike_sas_made += u64::from(authenticated.is_some());
        self.sas.len() - 1
    }

    fn request(
        &mut self,
        index: usize,
        task: Task,
        payloads: &Payloads,
        context: &mut PollContext<'_>,
    ) {
        let exchange = match task {
            Task::Authenticate(..) => exchange::IKE_AUTH,
            Task::CreateChild(_) | Task::RekeyIkeSa(_) => exchange::CREATE_CHILD_SA,
            Task::DeleteChildren(_) | Task::DeleteIkeSa | Task::CheckLiveness => {
                exchange::INFORMATIONAL
            }
        };
        let entry = &mut self.sas[index];
        entry.sa.request(exchange, payloads, self.settings.liveness_timeout / 6, context);
        entry.task = Some(task);
    }

    pub(super) fn has_sa_of(&self, header: Header) -> bool {
        self.initiation.as_ref().is_some_and(|it| it.is_answered_by(header))
            || self.sas.iter().any(|entry| entry.sa.is_addressed_by(header))
    }

    pub(super) fn receive(
        &mut self,
        header: Header,
        message: &[u8],
        from: Endpoints,
        context: &mut PollContext<'_>,
    ) {
        let Some(index) = self.sas.iter().position(|entry| entry.sa.is_addressed_by(header)) else {
            return;
        };
        let entry = &mut self.sas[index];
        // The peer sends its request again, by when we will have its proof.
        if entry.authenticated.is_none() && !header.is_response {
            return;
        }
        let Some(received) = entry.sa.receive(header, message, from, context) else { return };
        if header.is_response {
            self.on_response(index, received, context);
        } else {
            self.on_request(index, &received, context);
        }
        self.advance(context);
    }

    fn on_request(&mut self, index: usize, request: &Received, context: &mut PollContext<'_>) {
        let outcome = match (&request.payloads, request.header.exchange) {
            (Err(malformed), _) => Err(Refusal::from(*malformed)),
            (Ok(payloads), exchange::INFORMATIONAL) => {
                Ok(self.on_informational(index, payloads, context))
            }
            (Ok(payloads), exchange::CREATE_CHILD_SA) if rekey::is_asked_by(payloads) => {
                self.on_rekey_request(index, payloads, context)
            }
            (Ok(payloads), exchange::CREATE_CHILD_SA) => {
                self.on_child_request(index, payloads, context)
            }
            (Ok(_), _) => Err(Malformed::Syntax.into()),
        };
        let response = outcome.unwrap_or_else(|refusal| self.refuse(index, refusal, context.now));
        self.sas[index].sa.respond(request, &response, context);
    }

    /// Returns the response for `refusal`.
    fn refuse(&mut self, index: usize, Refusal { error, failure }: Refusal, now: Time) -> Payloads {
        if let Some(failure) = failure {
            self.fail(failure, now);
        }
        // This error ends the IKE SA at both ends, without a further exchange (§2.21.3).
        if error.kind == notify::INVALID_SYNTAX {
            self.sas[index].close(now);
        }
        error.into()
    }

    fn on_response(&mut self, index: usize, response: Received, context: &mut PollContext<'_>) {
        let now = context.now;
        let Some(task) = self.sas[index].task.take() else { return };
        if matches!(task, Task::DeleteIkeSa) {
            return self.sas[index].close(now);
        }
        let Ok(payloads) = response.payloads else {
            self.fail(Failure::malformed(), now);
            return self.sas[index].lifetime.give_up();
        };
        if let Some(error) = payloads.notify(notify::INVALID_SYNTAX) {
            self.fail(Failure::reported(error, "a request that the peer cannot read".into()), now);
            return self.sas[index].close(now);
        }
        match task {
            Task::Authenticate(transcript, offer) => {
                self.on_auth_response(index, &transcript, offer, &payloads, context)
            }
            Task::CreateChild(request) => {
                self.on_child_response(index, request, &payloads, context)
            }
            Task::RekeyIkeSa(request) => self.on_rekey_response(index, request, &payloads, context),
            Task::DeleteChildren(spis) => self.close_children(&spis, context),
            Task::DeleteIkeSa | Task::CheckLiveness => {}
        }
    }

    /// Runs the timers.
    pub fn tick(&mut self, context: &mut PollContext<'_>) {
        self.read_counters(context);
        self.close_dead_sas(context.now);
        for entry in &mut self.sas {
            entry.lifetime.expire(context.now);
            entry.sa.poll(context);
        }
        for child in &mut self.children {
            context.changed |= child.lifetime.expire(context.now);
        }
        self.delete_childless_sas(context.now);
        self.advance(context);
        self.initiate_if_due(context);
        self.send_nat_keepalive(context);
        if self.sending().next().is_some() {
            self.failure.take_if(|(_, at)| context.now.since(*at) >= FAILURE_LIFETIME);
        }
    }

    /// Begins the next exchange on each IKE SA that has none open.
    fn advance(&mut self, context: &mut PollContext<'_>) {
        self.tidy(context);
        self.list_missing_if_due(context.now);
        for index in 0..self.sas.len() {
            let entry = &self.sas[index];
            if entry.task.is_some() {
                continue;
            }
            // While two rekeys collide, it is not known which SA will stay.
            let is_rekeying =
                self.sas.iter().any(|it| it.family == entry.family && it.is_rekeying());
            if entry.lifetime.state == State::Unwanted {
                self.delete_ike_sa(index, context);
            } else if entry.is_established() && !is_rekeying {
                let by_urgency = [
                    Self::delete_children,
                    Self::rekey_ike_sa,
                    Self::rekey_child,
                    Self::create_child,
                    Self::check_liveness,
                ];
                for begin in by_urgency {
                    if self.sas[index].task.is_none() {
                        begin(self, index, context);
                    }
                }
            }
        }
    }

    /// Forgets closed SAs, and ends the children of a family that has no IKE SA left (§1.4.1).
    fn tidy(&mut self, context: &mut PollContext<'_>) {
        let now = context.now;
        self.sas.retain(|entry| !entry.lifetime.can_be_forgotten(now));
        if self.sas.len() > MAX_IKE_SAS {
            let oldest_spare = self.sas.iter().position(|entry| !entry.is_established());
            self.sas.remove(oldest_spare.unwrap_or(0));
        }
        let lives = |family: u64| {
            self.sas
                .iter()
                .any(|it| it.family == family && (it.is_established() || it.is_rekeying()))
        };
        let before = self.children.len();
        let was_open = self.open_children().count();
        self.children.retain(|child| lives(child.family) && !child.lifetime.can_be_forgotten(now));
        self.forget_excess_children();
        context.changed |= self.children.len() < before;
        if self.open_children().count() < was_open {
            self.missing.check_by(now);
        }
    }
}
