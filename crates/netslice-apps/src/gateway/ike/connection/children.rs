//! Makes child SAs (§1.3.1) and rekeys them (§1.3.3), also when both ends do that at once (§2.8.1, §2.25.1).
//!
//! No packet is lost in a rekey. The responder receives on the new SA at once, but sends on the old one until the
//! initiator uses the new one or deletes the old. A deleted SA still receives for a moment.

use super::lifetime::{LONG_PAUSE, Lifetime, LowestNonce, SHORT_PAUSE, State};
use super::setup::group_asked_by;
use super::{Connection, Entry, Task};
use crate::common::esp::Secret;
use crate::gateway::ike::failure::{Failure, Refusal};
use crate::gateway::ike::key_exchange::KeyPair;
use crate::gateway::ike::keys::{self, KeySource, Transcript};
use crate::gateway::ike::message::{Malformed, Notify, Payloads, notify};
use crate::gateway::ike::proposal::Choice;
use crate::gateway::ike::spelling::show;
use crate::gateway::ike::{INITIATOR, Proposals, RESPONDER, SelectorPair};
use crate::gateway::messages::PollContext;
use crate::gateway::sa::{REKEY_PACKETS, SaCounters, Session};
use netslice::Time;
use std::sync::Arc;
use std::time::Duration;

const NO_ESP_PROPOSAL: &str = "the proposals for ESP do not agree";
/// The most child SAs in use. Twice as many again may be on their way out.
pub const MAX_CHILDREN: usize = 64;
/// How long a child that is no rekey stands by for an older one. The peer may have restarted, and lost that.
const STANDBY_TIME: Duration = Duration::from_secs(1);

pub struct Child {
    pub family: u64,
    pub session: Arc<Session>,
    pub selectors: SelectorPair,
    pub lifetime: Lifetime,
    /// If the peer has made it, the child that we send on until the peer is known to have this one.
    pub predecessor: Option<Predecessor>,
    /// Its counters at the last tick.
    pub sent: SaCounters,
    pub received: SaCounters,
}

#[derive(Clone, Copy)]
pub struct Predecessor {
    pub spi: u32,
    /// After this time it no longer counts.
    pub until: Option<Time>,
}

/// What we ask for as the initiator.
pub struct ChildOffer {
    pub spi: u32,
    proposals: Proposals,
    selectors: SelectorPair,
}

/// Our open `CREATE_CHILD_SA` for a child.
pub struct ChildRequest {
    pub offer: ChildOffer,
    nonce: Vec<u8>,
    pair: Option<KeyPair>,
    /// The groups to try if the peer refuses that of `pair`. `None` stands for no key exchange.
    other_groups: Vec<Option<u16>>,
    /// The SPI of the child that it rekeys.
    old: Option<u32>,
    /// Set if the peer has meanwhile rekeyed the same child, with our SPI of what that made.
    collision: Option<(LowestNonce, u32)>,
}

/// What both ends have agreed on for a child.
struct Terms {
    choice: Choice,
    selectors: SelectorPair,
    spi: u32,
    peer_spi: u32,
}

impl ChildOffer {
    pub fn new(
        proposals: Proposals,
        selectors: SelectorPair,
        context: &mut PollContext<'_>,
    ) -> Self {
        ChildOffer { spi: (context.new_spi)(), proposals, selectors }
    }

    pub fn payloads(&self) -> Payloads {
        Payloads {
            proposals: Some(self.proposals.offer(&self.spi.to_be_bytes())),
            selectors: self.selectors.to_payloads(INITIATOR),
            ..Payloads::default()
        }
    }

    /// Words the peer's refusal, with what we have offered. `ours` are the proposals of all attempts.
    fn explain(&self, error: &Notify, ours: &Proposals) -> Failure {
        let is_about_proposals =
            [notify::NO_PROPOSAL_CHOSEN, notify::INVALID_KE_PAYLOAD].contains(&error.kind);
        let offered = if is_about_proposals { show(&ours.0) } else { self.selectors.to_string() };
        Failure::reported(error, offered)
    }

    /// Checks that the response grants a part of the offer, and no more.
    fn terms(&self, response: &Payloads) -> Result<Terms, Failure> {
        let answer = response.proposals.as_deref().ok_or_else(Failure::malformed)?;
        let choice = Choice::confirmed(&self.proposals.0, answer)
            .ok_or_else(|| Failure::proposals(NO_ESP_PROPOSAL, &self.proposals.0, answer))?;
        let theirs = SelectorPair::from_payloads(&response.selectors, INITIATOR)
            .ok_or_else(Failure::malformed)?;
        let selectors = theirs
            .narrowed(&self.selectors)
            .ok_or_else(|| Failure::selectors(&self.selectors, &theirs))?;
        let peer_spi = esp_spi(&choice).ok_or_else(Failure::malformed)?;
        Ok(Terms { choice, selectors, spi: self.spi, peer_spi })
    }
}

impl ChildRequest {
    /// The groups that are worth another request after `error`.
    fn groups_after(&self, error: &Notify, response: &Payloads) -> &[Option<u16>] {
        match error.kind {
            notify::INVALID_KE_PAYLOAD => {
                let asked = group_asked_by(response, &self.offer.proposals);
                let untried = self.other_groups.iter().find(|&&it| it.is_some() && it == asked);
                untried.map_or(&[], std::slice::from_ref)
            }
            // A peer may answer this to a key exchange that it does not want, and not say which it wants.
            notify::NO_PROPOSAL_CHOSEN => &self.other_groups,
            _ => &[],
        }
    }
}

impl Terms {
    /// A rekey must not narrow the selectors (§2.9.2).
    fn check_rekey_of(&self, old: &SelectorPair) -> Result<(), Failure> {
        if self.selectors.covers(old) {
            return Ok(());
        }
        let failure = Failure::selectors(old, &self.selectors);
        Err(Failure { cause: "the peer narrows the traffic selectors in a rekey", ..failure })
    }

    fn response(&self) -> Payloads {
        Payloads {
            proposals: Some(self.choice.answer(&self.spi.to_be_bytes())),
            selectors: self.selectors.to_payloads(RESPONDER),
            ..Payloads::default()
        }
    }
}

/// The lowest SPIs are reserved (RFC 4303 §2.1).
fn esp_spi(choice: &Choice) -> Option<u32> {
    let spi = u32::from_be_bytes(choice.proposal.spi.as_slice().try_into().ok()?);
    (spi > u32::from(u8::MAX)).then_some(spi)
}

impl Connection {
    pub(super) fn open_children(&self) -> impl DoubleEndedIterator<Item = &Child> {
        self.children.iter().filter(|child| child.lifetime.is_usable())
    }

    fn child(&mut self, spi: u32) -> Option<&mut Child> {
        self.children.iter_mut().find(|child| child.session.spi == spi)
    }

    pub(super) fn forget_excess_children(&mut self) {
        while self.children.len() > 3 * MAX_CHILDREN {
            let closed =
                self.children.iter().position(|child| child.lifetime.state == State::Closed);
            let spare =
                closed.or(self.children.iter().position(|child| !child.lifetime.is_active()));
            self.children.remove(spare.unwrap_or(0));
        }
    }

    /// Makes the SAs of a child. `side` is our role in its exchange.
    fn install(
        &mut self,
        index: usize,
        side: usize,
        terms: &Terms,
        source: KeySource<'_>,
        context: &mut PollContext<'_>,
    ) -> Option<&mut Child> {
        let Entry { sa, family, .. } = &self.sas[index];
        // Each end sends with the SPI that the other has chosen.
        let mut spis = [terms.peer_spi, terms.spi];
        spis.rotate_left(side);
        let keys = sa.keys.for_child(terms.choice.suite.cipher, spis, source);
        let mut session = Session::shared(&keys[side], &keys[1 - side], context.slices).ok()?;
        // One slice may send everything, so the rekey begins with half of its hard limit left (RFC 4301 §4.4.2.1).
        session.soft_byte_limit = self.settings.rekey_bytes.min(session.hard_byte_limit() / 2);
        session.in_udp = sa.transport.nat.in_udp;
        session.selectors =
            (!terms.selectors.covers(&self.selectors)).then(|| terms.selectors.clone());
        let is_like_it = |old: &&Child| side == RESPONDER && old.selectors.covers(&terms.selectors);
        let predecessor = self.open_children().rfind(is_like_it);
        let until = Some(context.now + STANDBY_TIME);
        let predecessor = predecessor.map(|old| Predecessor { spi: old.session.spi, until });
        self.missing.on_child_made();
        self.child_group = terms.choice.suite.group.or(self.child_group);
        self.children.push(Child {
            family: *family,
            session: session.into(),
            selectors: terms.selectors.clone(),
            lifetime: Lifetime::new(self.settings.rekey_time, context.now),
            predecessor,
            sent: SaCounters::default(),
            received: SaCounters::default(),
        });
        self.children_made += 1;
        if self.unserved().next().is_none() {
            self.failure = None;
        } else {
            self.missing.check_unless_planned(context.now + SHORT_PAUSE);
        }
        context.changed = true;
        self.children.last_mut()
    }

    pub(super) fn rekey_child(&mut self, index: usize, context: &mut PollContext<'_>) {
        let is_due = |child: &&Child| {
            let is_worn = child.sent.bytes >= child.session.soft_byte_limit
                || child.sent.packets.max(child.received.packets) >= REKEY_PACKETS;
            child.family == self.sas[index].family
                && child.lifetime.is_rekey_due(is_worn, context.now)
        };
        if let Some(child) = self.children.iter().find(is_due) {
            self.ask_for_child(index, child.selectors.clone(), Some(child.session.spi), context);
        }
    }

    pub(super) fn ask_for_child(
        &mut self,
        index: usize,
        selectors: SelectorPair,
        old: Option<u32>,
        context: &mut PollContext<'_>,
    ) {
        // A peer most likely takes the group of the IKE SA for its children too.
        let likely = self.child_group.or(self.sas[index].sa.keys.suite.group);
        let mut groups = self.settings.esp_proposals.key_exchanges();
        groups.sort_by_key(|&group| group != likely);
        self.send_child_request(index, selectors, old, &groups, context);
    }

    /// The request has a key exchange in the first of `groups`.
    fn send_child_request(
        &mut self,
        index: usize,
        selectors: SelectorPair,
        old: Option<u32>,
        groups: &[Option<u16>],
        context: &mut PollContext<'_>,
    ) {
        let Some((&group, other_groups)) = groups.split_first() else { return };
        let ours = &self.settings.esp_proposals;
        let proposals = if group.is_some() { ours.clone() } else { ours.those_without_pfs() };
        let pair = group.and_then(KeyPair::generate);
        let Some(nonce) = keys::random_nonce() else { return };
        let offer = ChildOffer::new(proposals, selectors, context);
        let mut payloads = offer.payloads();
        payloads.nonce = Some(nonce.clone());
        payloads.key_exchange = pair.as_ref().map(|pair| pair.public.clone());
        if old.is_some() {
            payloads.notifies.push(Notify { spi: old, ..Notify::new(notify::REKEY_SA, &[]) });
        }
        let other_groups = other_groups.into();
        let request = ChildRequest { offer, nonce, pair, other_groups, old, collision: None };
        self.request(index, Task::CreateChild(request), &payloads, context);
    }

    /// The peer has made a child that we cannot use, so it has to be told (§2.21).
    fn reject_child(
        &mut self,
        index: usize,
        spi: u32,
        failure: Failure,
        context: &mut PollContext<'_>,
    ) {
        self.fail(failure, context.now);
        self.request_deletion(index, vec![spi], context);
    }

    pub(super) fn take_first_child(
        &mut self,
        index: usize,
        offer: ChildOffer,
        source: KeySource<'_>,
        response: &Payloads,
        context: &mut PollContext<'_>,
    ) {
        if let Some(error) = response.error() {
            if error.kind == notify::TEMPORARY_FAILURE {
                return self.ask_again_later(offer.selectors, context.now);
            }
            return self.fail(offer.explain(error, &offer.proposals), context.now);
        }
        match offer.terms(response) {
            Ok(terms) => _ = self.install(index, INITIATOR, &terms, source, context),
            Err(failure) => self.reject_child(index, offer.spi, failure, context),
        }
    }

    /// Installs the child that `response` grants, and returns the lower nonce of its exchange.
    fn take_child(
        &mut self,
        index: usize,
        ChildRequest { offer, nonce, pair, old, .. }: ChildRequest,
        response: &Payloads,
        context: &mut PollContext<'_>,
    ) -> Result<LowestNonce, Failure> {
        let terms = offer.terms(response)?;
        if old.is_some() {
            terms.check_rekey_of(&offer.selectors)?;
        }
        let shared = match (terms.choice.suite.group, pair, &response.key_exchange) {
            (None, ..) => Some(Secret::default()),
            (Some(group), Some(pair), Some(theirs)) if theirs.group == group => pair.agree(theirs),
            _ => None,
        };
        let shared = shared.ok_or_else(Failure::malformed)?;
        let peer_nonce = response.nonce.as_deref().ok_or_else(Failure::malformed)?;
        let nonces = [&nonce, peer_nonce];
        let source = KeySource { nonces, shared: &shared };
        self.install(index, INITIATOR, &terms, source, context).ok_or_else(Failure::malformed)?;
        Ok(LowestNonce::of(nonces))
    }

    pub(super) fn on_child_response(
        &mut self,
        index: usize,
        mut request: ChildRequest,
        response: &Payloads,
        context: &mut PollContext<'_>,
    ) {
        let now = context.now;
        if let Some(error) = response.error() {
            return self.on_child_error(index, request, error, response, context);
        }
        let old = request.old;
        let spi = request.offer.spi;
        let selectors = request.offer.selectors.clone();
        let collision = request.collision.take();
        let lowest = match self.take_child(index, request, response, context) {
            Ok(lowest) => lowest,
            Err(failure) => {
                // The peer takes the old child for replaced, so a new one has to be made from scratch.
                if let Some(old) = old.and_then(|spi| self.child(spi)) {
                    old.lifetime.give_up();
                    context.changed = true;
                }
                self.reject_child(index, spi, failure, context);
                if old.is_none() {
                    self.on_new_child_refused(&selectors);
                }
                return;
            }
        };
        // The loser of a collision deletes what it has made, and the winner deletes the old child.
        let has_lost = collision.as_ref().is_some_and(|(theirs, _)| lowest < *theirs);
        let unwanted = if has_lost { Some(spi) } else { old };
        if let Some(child) = unwanted.and_then(|spi| self.child(spi)) {
            child.lifetime.give_up();
        }
        if !has_lost && let Some(redundant) = collision.and_then(|(_, spi)| self.child(spi)) {
            redundant.lifetime.replace(now);
        }
    }

    fn on_child_error(
        &mut self,
        index: usize,
        request: ChildRequest,
        error: &Notify,
        response: &Payloads,
        context: &mut PollContext<'_>,
    ) {
        let now = context.now;
        let is_active = |spi| self.child(spi).is_some_and(|child| child.lifetime.is_active());
        let is_still_wanted = request.old.is_none_or(is_active) && self.sas[index].is_established();
        if !is_still_wanted {
            return;
        }
        let groups = request.groups_after(error, response);
        if !groups.is_empty() {
            let selectors = request.offer.selectors.clone();
            return self.send_child_request(index, selectors, request.old, groups, context);
        }
        if let Some(old) = request.old
            && error.kind == notify::CHILD_SA_NOT_FOUND
        {
            return self.close_children(&[old], context);
        }
        let is_temporary = error.kind == notify::TEMPORARY_FAILURE;
        if !is_temporary {
            self.fail(request.offer.explain(error, &self.settings.esp_proposals), now);
        }
        match request.old.and_then(|spi| self.child(spi)) {
            Some(old) if is_temporary => old.lifetime.pause(SHORT_PAUSE, now),
            Some(old) => old.lifetime.pause(LONG_PAUSE, now),
            None if is_temporary => self.ask_again_later(request.offer.selectors, now),
            None => self.on_new_child_refused(&request.offer.selectors),
        }
    }

    /// Chooses among the peer's proposals, and narrows its selectors to ours.
    fn choose_terms(
        &self,
        is_first: bool,
        request: &Payloads,
        context: &mut PollContext<'_>,
    ) -> Result<Terms, Refusal> {
        let mut ours = self.settings.esp_proposals.clone();
        let mut theirs = Proposals(request.proposals.clone().ok_or(Malformed::Syntax)?);
        let wanted =
            SelectorPair::from_payloads(&request.selectors, RESPONDER).ok_or(Malformed::Syntax)?;
        if is_first {
            ours = ours.without_groups();
            theirs = theirs.without_groups();
        }
        let sent_group = request.key_exchange.as_ref().map(|it| it.group);
        let Some(choice) = Choice::among(&ours.0, &theirs.0, sent_group) else {
            let failure = Failure::proposals(NO_ESP_PROPOSAL, &ours.0, &theirs.0);
            return Err(Refusal::new(notify::NO_PROPOSAL_CHOSEN, failure));
        };
        if let Some(group) = choice.suite.group.filter(|&group| Some(group) != sent_group) {
            return Err(Refusal::wants_group(group));
        }
        let Some(selectors) = wanted.narrowed(&self.selectors) else {
            return Err(Refusal::new(
                notify::TS_UNACCEPTABLE,
                Failure::selectors(&self.selectors, &wanted),
            ));
        };
        let peer_spi = esp_spi(&choice).ok_or(Malformed::Syntax)?;
        Ok(Terms { choice, selectors, spi: (context.new_spi)(), peer_spi })
    }

    pub(super) fn grant_first_child(
        &mut self,
        index: usize,
        request: &Payloads,
        transcript: &Transcript,
        context: &mut PollContext<'_>,
    ) -> Result<Payloads, Refusal> {
        let terms = self.choose_terms(true, request, context)?;
        let no_secret = Secret::default();
        let source = transcript.key_source(&no_secret);
        self.install(index, RESPONDER, &terms, source, context).ok_or_else(Refusal::for_now)?;
        Ok(terms.response())
    }

    /// The child that the peer wants to rekey, if it wants to and may (§2.25.1).
    fn rekeyed_child(&self, family: u64, request: &Payloads) -> Result<Option<&Child>, Refusal> {
        let Some(rekey) = request.notify(notify::REKEY_SA) else {
            let active = self.children.iter().filter(|child| child.lifetime.is_active());
            if active.count() < MAX_CHILDREN {
                return Ok(None);
            }
            let failure = Failure::new("the peer asks for more than 64 child SAs");
            return Err(Refusal::new(notify::NO_ADDITIONAL_SAS, failure));
        };
        let is_meant = |child: &&Child| {
            child.family == family
                && Some(child.session.peer_spi) == rekey.spi
                && child.lifetime.state != State::Closed
        };
        match self.children.iter().find(is_meant) {
            Some(child) if child.lifetime.is_active() => Ok(Some(child)),
            Some(_) => Err(Refusal::for_now()),
            None => {
                let error =
                    Notify { spi: rekey.spi, ..Notify::new(notify::CHILD_SA_NOT_FOUND, &[]) };
                Err(Refusal { error, failure: None })
            }
        }
    }

    pub(super) fn on_child_request(
        &mut self,
        index: usize,
        request: &Payloads,
        context: &mut PollContext<'_>,
    ) -> Result<Payloads, Refusal> {
        let entry = &self.sas[index];
        if !entry.is_established() || entry.is_rekeying() {
            return Err(Refusal::for_now());
        }
        let peer_nonce = request.nonce.as_deref().ok_or(Malformed::Syntax)?;
        let old = self.rekeyed_child(entry.family, request)?;
        let terms = self.choose_terms(false, request, context)?;
        if let Some(old) = old {
            let checked = terms.check_rekey_of(&old.selectors);
            checked.map_err(|failure| Refusal::new(notify::TS_UNACCEPTABLE, failure))?;
        }
        let old = old.map(|child| child.session.spi);
        let mut response = terms.response();
        let mut shared = Secret::default();
        if let Some((group, theirs)) = terms.choice.suite.group.zip(request.key_exchange.as_ref()) {
            let pair = KeyPair::generate(group).ok_or_else(Refusal::for_now)?;
            response.key_exchange = Some(pair.public.clone());
            shared = pair.agree(theirs).ok_or(Malformed::Syntax)?;
        }
        let nonce = keys::random_nonce().ok_or_else(Refusal::for_now)?;
        let nonces = [peer_nonce, &nonce];
        let child =
            self.install(index, RESPONDER, &terms, KeySource { nonces, shared: &shared }, context);
        let child = child.ok_or_else(Refusal::for_now)?;
        if let Some(spi) = old {
            child.predecessor = Some(Predecessor { spi, until: None });
        }
        if let Some(child) = old.and_then(|spi| self.child(spi)) {
            child.lifetime.replace(context.now);
        }
        if let Some(Task::CreateChild(ours)) = &mut self.sas[index].task
            && old.is_some()
            && ours.old == old
        {
            ours.collision = Some((LowestNonce::of(nonces), terms.spi));
        }
        response.nonce = Some(nonce);
        Ok(response)
    }
}
