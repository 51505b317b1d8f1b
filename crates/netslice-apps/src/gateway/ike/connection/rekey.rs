//! Replaces an IKE SA (§1.3.2, §2.18), also when both ends do that at once (§2.8.2, §2.25.2).

use super::lifetime::{LONG_PAUSE, LowestNonce, SHORT_PAUSE, State};
use super::setup::group_asked_by;
use super::{Connection, NO_IKE_PROPOSAL, Task};
use crate::gateway::ike::failure::{Failure, Refusal};
use crate::gateway::ike::key_exchange::KeyPair;
use crate::gateway::ike::keys::{self, KeySource, SaKeys};
use crate::gateway::ike::message::{Malformed, Payloads, notify, protocol};
use crate::gateway::ike::proposal::Choice;
use crate::gateway::ike::sa::IkeSa;
use crate::gateway::ike::spelling::show;
use crate::gateway::ike::{INITIATOR, RESPONDER};
use crate::gateway::messages::PollContext;

/// Our side of an exchange that makes a new IKE SA.
pub struct RekeyRequest {
    spi: u64,
    nonce: Vec<u8>,
    pair: KeyPair,
    /// Set if the peer has meanwhile rekeyed the same SA, with the SPIs of what that made.
    collision: Option<(LowestNonce, [u64; 2])>,
}

/// The IKE SA that an exchange has made.
struct Successor {
    index: usize,
    lowest: LowestNonce,
}

impl RekeyRequest {
    fn new(group: u16) -> Option<Self> {
        let pair = KeyPair::generate(group)?;
        Some(RekeyRequest {
            spi: keys::random_number()?,
            nonce: keys::random_nonce()?,
            pair,
            collision: None,
        })
    }

    fn payloads(&self) -> Payloads {
        let key_exchange = Some(self.pair.public.clone());
        Payloads { nonce: Some(self.nonce.clone()), key_exchange, ..Payloads::default() }
    }
}

/// Whether a `CREATE_CHILD_SA` request is for an IKE SA.
pub fn is_asked_by(request: &Payloads) -> bool {
    request.proposals.iter().flatten().any(|proposal| proposal.protocol == protocol::IKE)
}

impl Connection {
    pub(super) fn rekey_ike_sa(&mut self, index: usize, context: &mut PollContext<'_>) {
        let entry = &self.sas[index];
        if entry.lifetime.is_rekey_due(entry.sa.is_short_of_ids(), context.now)
            && let Some(request) =
                self.ike_group.or(entry.sa.keys.suite.group).and_then(RekeyRequest::new)
        {
            let proposals = Some(self.settings.proposals.offer(&request.spi.to_be_bytes()));
            let payloads = Payloads { proposals, ..request.payloads() };
            self.request(index, Task::RekeyIkeSa(request), &payloads, context);
        }
    }

    /// Adds the successor of the SA at `index`. `side` is our role in the exchange, and so in the new SA.
    fn add_successor(
        &mut self,
        index: usize,
        side: usize,
        ours: RekeyRequest,
        choice: &Choice,
        theirs: &Payloads,
        context: &mut PollContext<'_>,
    ) -> Option<Successor> {
        let peer_spi = u64::from_be_bytes(choice.proposal.spi.as_slice().try_into().ok()?);
        if peer_spi == 0 || choice.suite.group != Some(ours.pair.public.group) {
            return None;
        }
        let shared = ours.pair.agree(theirs.key_exchange.as_ref()?)?;
        let mut spis = [ours.spi, peer_spi];
        let mut nonces = [&ours.nonce, theirs.nonce.as_deref()?];
        spis.rotate_left(side);
        nonces.rotate_left(side);
        let old = &self.sas[index];
        let keys = SaKeys::derive(
            choice.suite,
            spis,
            KeySource { nonces, shared: &shared },
            Some(&old.sa.keys),
        );
        let sa = IkeSa::new(spis, side, keys, old.sa.transport, context.now);
        let index = self.add_sa(sa, old.family, old.authenticated, context);
        Some(Successor { index, lowest: LowestNonce::of(nonces) })
    }

    pub(super) fn on_rekey_request(
        &mut self,
        index: usize,
        request: &Payloads,
        context: &mut PollContext<'_>,
    ) -> Result<Payloads, Refusal> {
        let entry = &self.sas[index];
        let is_changing_children =
            matches!(entry.task, Some(Task::CreateChild(_) | Task::DeleteChildren(_)));
        if !entry.is_established() || is_changing_children {
            return Err(Refusal::for_now());
        }
        let ours = &self.settings.proposals.0;
        let theirs = request.proposals.as_deref().unwrap_or_default();
        let sent_group = request.key_exchange.as_ref().map(|it| it.group);
        let Some(choice) = Choice::among(ours, theirs, sent_group) else {
            let failure = Failure::proposals(NO_IKE_PROPOSAL, ours, theirs);
            return Err(Refusal::new(notify::NO_PROPOSAL_CHOSEN, failure));
        };
        let group = choice.suite.group.ok_or(Malformed::Syntax)?;
        if Some(group) != sent_group {
            return Err(Refusal::wants_group(group));
        }
        let answer = RekeyRequest::new(group).ok_or_else(Refusal::for_now)?;
        let proposals = Some(choice.answer(&answer.spi.to_be_bytes()));
        let response = Payloads { proposals, ..answer.payloads() };
        let successor = self.add_successor(index, RESPONDER, answer, &choice, request, context);
        let Successor { index: new, lowest } = successor.ok_or(Malformed::Syntax)?;
        let spis = self.sas[new].sa.spis;
        let old = &mut self.sas[index];
        old.lifetime.replace(context.now);
        if let Some(Task::RekeyIkeSa(ours)) = &mut old.task {
            ours.collision = Some((lowest, spis));
        }
        Ok(response)
    }

    pub(super) fn on_rekey_response(
        &mut self,
        index: usize,
        mut request: RekeyRequest,
        response: &Payloads,
        context: &mut PollContext<'_>,
    ) {
        let now = context.now;
        let ours = &self.settings.proposals;
        if let Some(error) = response.error() {
            let group =
                group_asked_by(response, ours).filter(|&it| it != request.pair.public.group);
            self.ike_group = group.or(self.ike_group);
            let is_temporary = error.kind == notify::TEMPORARY_FAILURE || group.is_some();
            if !is_temporary {
                self.fail(Failure::reported(error, show(&ours.0)), now);
            }
            return self.sas[index]
                .lifetime
                .pause(if is_temporary { SHORT_PAUSE } else { LONG_PAUSE }, now);
        }
        let collision = request.collision.take();
        let choice = Choice::confirmed(&ours.0, response.proposals.as_deref().unwrap_or_default());
        let successor = choice
            .and_then(|it| self.add_successor(index, INITIATOR, request, &it, response, context));
        let Some(Successor { index: new, lowest }) = successor else {
            // The peer has moved the children to an SA that we cannot use, so all has to start again.
            self.fail(Failure::malformed(), now);
            return self.sas[index].lifetime.give_up();
        };
        // An SA that was given up during the exchange must not live on in its successor.
        if self.sas[index].lifetime.state == State::Unwanted {
            self.sas[new].lifetime.give_up();
        }
        // The loser of a collision deletes what it has made, and the winner deletes the old SA.
        if collision.as_ref().is_some_and(|(theirs, _)| lowest < *theirs) {
            return self.sas[new].lifetime.give_up();
        }
        self.sas[index].lifetime.give_up();
        let redundant = collision.map(|(_, spis)| spis);
        if let Some(entry) = self.sas.iter_mut().find(|entry| Some(entry.sa.spis) == redundant) {
            entry.lifetime.replace(now);
        }
    }
}
