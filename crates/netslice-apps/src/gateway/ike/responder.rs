//! The responder's side of the first two exchanges (§1.2), until the caller has authenticated.
//!
//! Anybody can send these messages from any address. Beyond a few half-open SAs, or in a flood of requests that are
//! refused, a caller therefore has to return a cookie (§2.6) before it costs any state or a key exchange.

use super::connection::{Connection, NO_IKE_PROPOSAL};
use super::failure::{Failure, Refusal};
use super::half_open::{Caller, HalfOpen, HalfOpenSas};
use super::key_exchange::KeyPair;
use super::keys::{self, SaKeys, Transcript};
use super::message::{Header, KeyExchange, Malformed, Notify, Payloads, exchange, notify};
use super::nat::{self, Nat};
use super::proposal::{Choice, Proposal};
use super::sa::{IkeSa, Received, Transport};
use super::{Endpoints, INITIATOR, PORT, Proposals, RESPONDER};
use crate::common::esp::Secret;
use crate::gateway::messages::PollContext;
use netslice::Time;
use ring::hmac::HMAC_SHA256;
use std::net::IpAddr;
use std::time::Duration;
use subtle::ConstantTimeEq;

/// With this many half-open SAs, cookies are required.
const COOKIE_THRESHOLD: usize = 4;
/// A cookie is valid for one or two of these periods.
const COOKIE_PERIOD: Duration = Duration::from_secs(60);
/// The longest `IKE_SA_INIT` that is kept. §2 asks for 3,000 bytes.
const LONGEST_INIT: usize = 4096;
/// Refusals are limited to one in this interval, with bursts of `ERROR_BURST`.
const ERROR_INTERVAL: Duration = Duration::from_millis(10);
const ERROR_BURST: u32 = 100;
/// How many different lists of proposals have a say in the choice for one caller.
const MAX_COMPARED_LISTS: usize = 8;

/// An `IKE_SA_INIT` request that has all its payloads.
struct InitRequest<'a> {
    header: Header,
    message: &'a [u8],
    from: Endpoints,
    payloads: Payloads,
    proposals: Vec<Proposal>,
    key_exchange: KeyExchange,
    nonce: Vec<u8>,
}

#[derive(Default)]
pub struct Responder {
    half_open: HalfOpenSas,
    cookie_key: Option<Secret>,
    next_error: Time,
}

/// The indices of the connections that a caller may be. Those that name both addresses come first, then those that
/// name the caller's, and last those that wait for anybody.
fn candidates(connections: &[&mut Connection], source: IpAddr, called: IpAddr) -> Vec<usize> {
    let may_be = |&index: &usize| connections[index].takes_calls_from(source);
    let mut indices: Vec<_> = (0..connections.len()).filter(may_be).collect();
    indices.sort_by_key(|&index| match connections[index].configured_local() {
        Some(local) if local == called => 0,
        Some(_) => 1,
        None => 2,
    });
    indices
}

/// Shows a stranger's failure on the connections that name its address, or else on those that wait for anybody.
fn blame(connections: &mut [&mut Connection], source: IpAddr, failure: Failure, now: Time) {
    let is_named = |it: &Connection| it.takes_calls_from(source) && it.configured_peer().is_some();
    let peer = connections.iter().any(|it| is_named(it)).then_some(source);
    for connection in connections.iter_mut().filter(|it| it.configured_peer() == peer) {
        connection.note_callers_failure(&failure, now);
    }
}

/// Sends an error that nothing protects.
fn send_error(error: Notify, request: Header, to: Endpoints, context: &mut PollContext<'_>) {
    to.send(&request.response().in_clear(&error.into()), context);
}

impl<'a> InitRequest<'a> {
    fn parse(header: Header, message: &'a [u8], from: Endpoints) -> Result<Self, Malformed> {
        let mut payloads = header.clear_payloads(message)?;
        let proposals = payloads.proposals.take().ok_or(Malformed::Syntax)?;
        let key_exchange = payloads.key_exchange.take().ok_or(Malformed::Syntax)?;
        let nonce = payloads.nonce.take().ok_or(Malformed::Syntax)?;
        Ok(InitRequest { header, message, from, payloads, proposals, key_exchange, nonce })
    }

    /// Which tunnel the caller wants shows only in `IKE_AUTH`. So the choice suits the first of `candidates` that
    /// takes any proposal, and as many of the others as it can.
    fn choose(&self, candidates: &[&Connection]) -> Option<Choice> {
        let mut lists = Vec::<&Proposals>::new();
        let mut choices = Vec::new();
        for ours in candidates.iter().map(|it| &it.settings.proposals) {
            if lists.len() == MAX_COMPARED_LISTS {
                break;
            }
            if !lists.contains(&ours)
                && let Some(choice) =
                    Choice::among(&ours.0, &self.proposals, Some(self.key_exchange.group))
            {
                lists.push(ours);
                choices.push(choice);
            }
        }
        choices.retain(|choice| lists[0].allow(&choice.proposal));
        let refusers = |it: &Choice| lists.iter().filter(|ours| !ours.allow(&it.proposal)).count();
        choices.into_iter().min_by_key(refusers)
    }

    /// Does the key exchange, and makes the response.
    fn accept(
        self,
        choice: Choice,
        forces_udp: bool,
        caller: Caller,
        now: Time,
    ) -> Option<HalfOpen> {
        let transport = Transport {
            ends: self.from,
            nat: Nat::detect(&self.payloads, self.header.spis, self.from, forces_udp),
            has_fragments: self.payloads.notify(notify::FRAGMENTATION_SUPPORTED).is_some(),
        };
        let pair = KeyPair::generate(self.key_exchange.group)?;
        let spis = [self.header.spis[INITIATOR], keys::random_number()?];
        let nonce = keys::random_nonce()?;
        let mut response = Payloads {
            proposals: Some(choice.answer(&[])),
            key_exchange: Some(pair.public.clone()),
            nonce: Some(nonce.clone()),
            ..Payloads::default()
        };
        if transport.nat.is_supported {
            response.notifies.extend(nat::notifies(spis, self.from, forces_udp));
        }
        if transport.has_fragments {
            response.notifies.push(Notify::new(notify::FRAGMENTATION_SUPPORTED, &[]));
        }
        let response = Header { spis, ..self.header.response() }.in_clear(&response);
        let transcript =
            Transcript { messages: [self.message.into(), response], nonces: [self.nonce, nonce] };
        let shared = pair.agree(&self.key_exchange);
        let is_valid = shared.is_some();
        // An SA that is not valid gets keys that nobody has.
        let shared = shared.or_else(|| Secret::random(32).ok())?;
        let keys = SaKeys::derive(choice.suite, spis, transcript.key_source(&shared), None);
        Some(HalfOpen {
            sa: IkeSa::new(spis, RESPONDER, keys, transport, now).after_init(),
            transcript,
            created: now,
            proposal: choice.proposal,
            caller,
            is_valid,
        })
    }
}

impl Responder {
    pub fn expire(&mut self, now: Time) {
        self.half_open.expire(now);
    }

    #[cfg(test)]
    pub(super) fn half_open_count(&self) -> usize {
        self.half_open.len()
    }

    fn has_refused_too_many(&self, now: Time) -> bool {
        self.next_error.since(now) >= ERROR_INTERVAL * ERROR_BURST
    }

    /// Counts the refusal of a message that nothing protects, and returns whether we may act on it (§2.4, §2.21.4).
    fn count_refusal(&mut self, now: Time) -> bool {
        if self.has_refused_too_many(now) {
            return false;
        }
        self.next_error = self.next_error.max(now) + ERROR_INTERVAL;
        true
    }

    /// Answers a request of a later version (§2.5), and says so if the peer speaks IKEv1.
    pub(super) fn refuse_version(
        &mut self,
        header: Header,
        from: Endpoints,
        connections: &mut [&mut Connection],
        context: &mut PollContext<'_>,
    ) {
        if !self.count_refusal(context.now) {
            return;
        }
        if header.is_older_version() {
            let failure = Failure::new("the peer speaks IKEv1, so set it to IKEv2");
            blame(connections, from.remote.ip(), failure, context.now);
        } else if !header.is_response {
            let error = Notify::new(notify::INVALID_MAJOR_VERSION, &[]);
            send_error(error, header, from, context);
        }
    }

    /// The cookie for a request in the period that is `age` periods ago.
    fn cookie(&mut self, request: &InitRequest<'_>, age: u64, now: Time) -> Option<Secret> {
        if self.cookie_key.is_none() {
            self.cookie_key = Secret::random(32).ok();
        }
        let period = (now.as_nanos() / COOKIE_PERIOD.as_nanos() as u64).wrapping_sub(age);
        let source = match request.from.remote.ip() {
            IpAddr::V4(address) => address.to_ipv6_mapped().octets(),
            IpAddr::V6(address) => address.octets(),
        };
        let spi = request.header.spis[INITIATOR].to_be_bytes();
        let parts = [&period.to_be_bytes(), &spi, &source[..], &request.nonce];
        Some(keys::prf(HMAC_SHA256, self.cookie_key.as_ref()?.expose(), &parts))
    }

    fn has_valid_cookie(&mut self, request: &InitRequest<'_>, now: Time) -> bool {
        let Some(returned) = request.payloads.notify(notify::COOKIE) else { return false };
        let mut valid = (0..2).filter_map(|age| self.cookie(request, age, now));
        valid.any(|cookie| cookie.expose().ct_eq(&returned.data).into())
    }

    pub(super) fn on_init(
        &mut self,
        header: Header,
        message: &[u8],
        from: Endpoints,
        connections: &mut [&mut Connection],
        context: &mut PollContext<'_>,
    ) {
        let is_first = header.is_from_initiator && header.id == 0 && header.spis[RESPONDER] == 0;
        if !is_first || message.len() > LONGEST_INIT {
            return;
        }
        if let Some(known) = self.half_open.made_by(message, from.remote.ip()) {
            return known.answer(from, context);
        }
        let request = InitRequest::parse(header, message, from).map_err(Refusal::from);
        match request.and_then(|request| self.open(request, connections, context.now)) {
            Ok(Some(half_open)) => {
                half_open.answer(from, context);
                self.half_open.push(half_open);
            }
            Ok(None) => {}
            Err(refusal) => self.refuse(refusal, header, from, connections, context),
        }
    }

    fn refuse(
        &mut self,
        Refusal { error, failure }: Refusal,
        request: Header,
        from: Endpoints,
        connections: &mut [&mut Connection],
        context: &mut PollContext<'_>,
    ) {
        let is_within_rate = error.kind != notify::COOKIE && self.count_refusal(context.now);
        if is_within_rate && let Some(failure) = failure {
            blame(connections, from.remote.ip(), failure, context.now);
        }
        let is_answered = match error.kind {
            // A real peer needs these two to go on, also in a flood.
            notify::COOKIE | notify::INVALID_KE_PAYLOAD => true,
            // This error may only be sent encrypted (§3.10.1).
            notify::INVALID_SYNTAX => false,
            _ => is_within_rate,
        };
        if is_answered {
            send_error(error, request, from, context);
        }
    }

    /// Returns `Ok(None)` for a request that gets no answer.
    fn open(
        &mut self,
        request: InitRequest<'_>,
        connections: &[&mut Connection],
        now: Time,
    ) -> Result<Option<HalfOpen>, Refusal> {
        let address = request.from.remote.ip();
        let indices = candidates(connections, address, request.from.local.ip());
        let mut candidates: Vec<_> = indices.into_iter().map(|it| &*connections[it]).collect();
        let Some(&first) = candidates.first() else { return Ok(None) };
        if self.half_open.has_completed(&request.nonce) {
            return Ok(None);
        }
        let is_proven = self.has_valid_cookie(&request, now);
        let is_busy = self.half_open.len() >= COOKIE_THRESHOLD || self.has_refused_too_many(now);
        if is_busy && !is_proven {
            let Some(cookie) = self.cookie(&request, 0, now) else { return Ok(None) };
            return Err(Refusal {
                error: Notify::new(notify::COOKIE, cookie.expose()),
                failure: None,
            });
        }
        candidates.sort_by_key(|it| it.retry_source != Some(address));
        let Some(choice) = request.choose(&candidates) else {
            let ours = &first.settings.proposals.0;
            let failure = Failure::proposals(NO_IKE_PROPOSAL, ours, &request.proposals);
            return Err(Refusal::new(notify::NO_PROPOSAL_CHOSEN, failure));
        };
        let sent_group = request.key_exchange.group;
        if let Some(group) = choice.suite.group.filter(|&group| group != sent_group) {
            return Err(Refusal::wants_group(group));
        }
        let caller = Caller { address, is_stranger: first.configured_peer().is_none(), is_proven };
        if !self.half_open.make_room(caller, now) {
            return Ok(None);
        }
        Ok(request.accept(choice, first.forces_udp, caller, now))
    }

    /// Takes a message that is for no established SA.
    pub(super) fn on_auth(
        &mut self,
        header: Header,
        message: &[u8],
        from: Endpoints,
        connections: &mut [&mut Connection],
        context: &mut PollContext<'_>,
    ) {
        // Each SA has one try.
        if header.exchange != exchange::IKE_AUTH || header.id != 1 {
            return;
        }
        let Some(half_open) = self.half_open.addressed_by(header) else { return };
        // The caller has to change ports (§2.23). Anybody could also bring a copy of its request here first.
        if half_open.sa.transport.nat.in_udp && from.local.port() == PORT {
            let failure = Failure::new("the peer announces NAT traversal, but stays on port 500");
            return blame(connections, half_open.caller.address, failure, context.now);
        }
        let Some(request) = half_open.sa.receive(header, message, from, context) else { return };
        match half_open.authenticate(&request, connections, context.now) {
            Ok(chosen) => {
                if let Some(half_open) = self.half_open.complete(header) {
                    connections[chosen].accept(half_open, &request, context);
                }
            }
            // The SA stays until it times out, to answer retransmissions and to count against its source.
            Err(error) => half_open.sa.respond(&request, &error.into(), context),
        }
    }
}

impl HalfOpen {
    fn answer(&self, to: Endpoints, context: &mut PollContext<'_>) {
        if self.is_valid {
            to.send(&self.transcript.messages[RESPONDER], context);
        }
    }

    /// The index of the connection whose peer the caller has proved to be.
    fn authenticate(
        &self,
        request: &Received,
        connections: &mut [&mut Connection],
        now: Time,
    ) -> Result<usize, Notify> {
        let failed = || Notify::new(notify::AUTHENTICATION_FAILED, &[]);
        let payloads = request.payloads.as_ref().map_err(|&malformed| Notify::from(malformed))?;
        let [Some(caller), called] = &payloads.identities else {
            return Err(Malformed::Syntax.into());
        };
        let ends = request.from;
        let candidates = candidates(connections, self.caller.address, ends.local.ip());
        let is_caller = |&index: &usize| connections[index].remote_id(ends).matches(caller);
        let is_called = |index: usize| {
            called.as_ref().is_none_or(|it| connections[index].local_id(ends).matches(it))
        };
        let Some(index) =
            candidates.iter().copied().filter(is_caller).min_by_key(|&it| !is_called(it))
        else {
            let first = candidates.first().ok_or_else(failed)?;
            let failure = connections[*first].unexpected_peer(caller, ends);
            blame(connections, self.caller.address, failure, now);
            return Err(failed());
        };
        let connection = &*connections[index];
        let own_id = connection.local_id(ends);
        let mut outcome = match called.as_ref().filter(|it| !own_id.matches(it)) {
            Some(it) => Err(Failure::identity("the peer expects another local_id", &own_id, it)),
            None => connection.verify(&self.sa, payloads, &self.transcript),
        };
        let ours = &connection.settings.proposals;
        if outcome.is_ok() && !ours.allow(&self.proposal) {
            let chosen = std::slice::from_ref(&self.proposal);
            outcome = Err(Failure::proposals(NO_IKE_PROPOSAL, &ours.0, chosen));
            expect_retry(connections, index, self.caller.address);
        }
        outcome.map(|()| index).map_err(|failure| {
            connections[index].note_callers_failure(&failure, now);
            failed()
        })
    }
}

/// Has the next call from `source` get the algorithms of the connection at `index`.
fn expect_retry(connections: &mut [&mut Connection], index: usize, source: IpAddr) {
    for connection in connections.iter_mut() {
        connection.retry_source.take_if(|it| *it == source);
    }
    connections[index].retry_source = Some(source);
}
