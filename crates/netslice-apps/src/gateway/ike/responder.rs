//! The responder's side of the first two exchanges (§1.2), until the caller has authenticated.
//!
//! Anybody can send these messages from any address. Beyond a few half-open SAs, a caller therefore has to return a
//! cookie (§2.6) before it costs any state or a key exchange, and each source has a quota.

use super::connection::{Connection, NO_IKE_PROPOSAL};
use super::failure::{Failure, Refusal};
use super::key_exchange::KeyPair;
use super::keys::{self, SaKeys, Transcript};
use super::message::{Header, KeyExchange, Malformed, Notify, Payloads, exchange, notify};
use super::nat::{self, Nat};
use super::proposal::{Choice, Proposal};
use super::sa::{IkeSa, Received, Transport};
use super::{Endpoints, INITIATOR, RESPONDER};
use crate::common::esp::Secret;
use crate::gateway::messages::PollContext;
use netslice::Time;
use netslice::wire::Prefix;
use ring::hmac::HMAC_SHA256;
use std::collections::HashMap;
use std::net::IpAddr;
use std::time::Duration;
use subtle::ConstantTimeEq;

/// With this many half-open SAs, cookies are required.
const COOKIE_THRESHOLD: usize = 4;
/// The most half-open SAs of one address, or one IPv6 /48, that has returned cookies.
const MAX_PER_SOURCE: usize = 8;
const MAX_HALF_OPEN: usize = 256;
const HALF_OPEN_TIMEOUT: Duration = Duration::from_secs(15);
/// A cookie is valid for one or two of these periods.
const COOKIE_PERIOD: Duration = Duration::from_secs(60);
/// The longest `IKE_SA_INIT` that is kept. §2 asks for 3,000 bytes.
const LONGEST_INIT: usize = 4096;
/// Errors are limited to one in this interval, with bursts of `ERROR_BURST`.
const ERROR_INTERVAL: Duration = Duration::from_millis(10);
const ERROR_BURST: u32 = 100;

/// An IKE SA whose initiator has not authenticated yet.
pub struct HalfOpen {
    pub sa: IkeSa,
    pub transcript: Transcript,
    pub created: Time,
    /// What we have chosen for the first connection that the caller could be.
    proposal: Proposal,
    source: IpAddr,
    /// Whether a cookie has shown that `source` is not forged.
    is_proven: bool,
}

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
    half_open: Vec<HalfOpen>,
    cookie_key: Option<Secret>,
    next_error: Time,
}

/// The indices of the connections that a caller may be. Those that name both addresses come first, then those that
/// name the caller's, and last those that wait for anybody.
fn candidates(connections: &[&mut Connection], source: IpAddr, called: IpAddr) -> Vec<usize> {
    let may_be =
        |&index: &usize| connections[index].configured_peer().is_none_or(|it| it == source);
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
    let is_named = connections.iter().any(|it| it.configured_peer() == Some(source));
    let peer = is_named.then_some(source);
    for connection in connections.iter_mut().filter(|it| it.configured_peer() == peer) {
        connection.note_callers_failure(&failure, now);
    }
}

fn quota_of(source: IpAddr) -> Option<Prefix> {
    Prefix::new(source, if source.is_ipv4() { 32 } else { 48 })
}

impl<'a> InitRequest<'a> {
    fn parse(header: Header, message: &'a [u8], from: Endpoints) -> Result<Self, Malformed> {
        let mut payloads = header.clear_payloads(message)?;
        let proposals = payloads.proposals.take().ok_or(Malformed::Syntax)?;
        let key_exchange = payloads.key_exchange.take().ok_or(Malformed::Syntax)?;
        let nonce = payloads.nonce.take().ok_or(Malformed::Syntax)?;
        Ok(InitRequest { header, message, from, payloads, proposals, key_exchange, nonce })
    }

    /// Does the key exchange, and makes the response.
    fn accept(
        self,
        choice: Choice,
        forces_udp: bool,
        is_proven: bool,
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
        // An invalid public value gets keys that nobody has, so that it still counts against the bounds.
        let shared = pair.agree(&self.key_exchange).or_else(|| Secret::random(32).ok())?;
        let keys = SaKeys::derive(choice.suite, spis, transcript.key_source(&shared), None);
        Some(HalfOpen {
            sa: IkeSa::new(spis, RESPONDER, keys, transport, now).after_init(),
            transcript,
            created: now,
            proposal: choice.proposal,
            source: self.from.remote.ip(),
            is_proven,
        })
    }
}

impl Responder {
    pub fn expire(&mut self, now: Time) {
        self.half_open.retain(|it| now.since(it.created) < HALF_OPEN_TIMEOUT);
    }

    /// Answers a request of a later version (§2.5), and says so if the peer speaks IKEv1.
    pub(super) fn refuse_version(
        &mut self,
        header: Header,
        from: Endpoints,
        connections: &mut [&mut Connection],
        context: &mut PollContext<'_>,
    ) {
        if header.is_older_version() {
            let failure = Failure::new("the peer speaks IKEv1, so set it to IKEv2");
            blame(connections, from.remote.ip(), failure, context.now);
        } else if !header.is_response {
            let error = Notify::new(notify::INVALID_MAJOR_VERSION, &[]);
            self.send_error(error, header, from, context);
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
        // A retransmission is known by all its bytes, since two callers may have one SPI (§2.1).
        let is_repeated_by = |it: &&HalfOpen| {
            it.source == from.remote.ip() && it.transcript.messages[INITIATOR] == message
        };
        if let Some(known) = self.half_open.iter().find(is_repeated_by) {
            return from.send(&known.transcript.messages[RESPONDER], context);
        }
        let request = InitRequest::parse(header, message, from).map_err(Refusal::from);
        match request.and_then(|request| self.open(request, connections, context.now)) {
            Ok(Some(half_open)) => {
                from.send(&half_open.transcript.messages[RESPONDER], context);
                self.half_open.push(half_open);
            }
            Ok(None) => {}
            Err(Refusal { error, failure }) => {
                // This error may only be sent encrypted (§3.10.1).
                if error.kind != notify::INVALID_SYNTAX {
                    self.send_error(error, header, from, context);
                }
                if let Some(failure) = failure {
                    blame(connections, from.remote.ip(), failure, context.now);
                }
            }
        }
    }

    /// Whether a source that has `own` half-open SAs may have another. In a full table, it takes the oldest of a
    /// source that would still have no fewer.
    fn make_room(&mut self, own: usize) -> bool {
        if self.half_open.len() < MAX_HALF_OPEN {
            return true;
        }
        let mut counts = HashMap::<_, usize>::new();
        for half_open in &self.half_open {
            *counts.entry(quota_of(half_open.source)).or_default() += 1;
        }
        let has_more = |it: &HalfOpen| counts[&quota_of(it.source)] > own + 1;
        self.half_open.iter().position(has_more).map(|index| self.half_open.remove(index)).is_some()
    }

    /// Sends an error that nothing protects, within a rate (§2.21.4).
    fn send_error(
        &mut self,
        error: Notify,
        request: Header,
        to: Endpoints,
        context: &mut PollContext<'_>,
    ) {
        // A real peer needs these two to go on, also in a flood.
        if ![notify::COOKIE, notify::INVALID_KE_PAYLOAD].contains(&error.kind) {
            if self.next_error.since(context.now) >= ERROR_INTERVAL * ERROR_BURST {
                return;
            }
            self.next_error = self.next_error.max(context.now) + ERROR_INTERVAL;
        }
        to.send(&request.response().in_clear(&error.into()), context);
    }

    /// Returns `Ok(None)` for a request that gets no answer.
    fn open(
        &mut self,
        request: InitRequest<'_>,
        connections: &[&mut Connection],
        now: Time,
    ) -> Result<Option<HalfOpen>, Refusal> {
        let source = request.from.remote.ip();
        let candidates = candidates(connections, source, request.from.local.ip());
        let Some(&first) = candidates.first() else { return Ok(None) };
        let is_proven = self.has_valid_cookie(&request, now);
        if !is_proven && self.half_open.len() >= COOKIE_THRESHOLD {
            let Some(cookie) = self.cookie(&request, 0, now) else { return Ok(None) };
            return Err(Refusal {
                error: Notify::new(notify::COOKIE, cookie.expose()),
                failure: None,
            });
        }
        let of_source = |it: &&HalfOpen| it.is_proven && quota_of(it.source) == quota_of(source);
        let own = self.half_open.iter().filter(of_source).count();
        // A configured peer has its quota, however many strangers call.
        let is_stranger = connections[first].configured_peer().is_none();
        if own >= MAX_PER_SOURCE || (is_stranger && !self.make_room(own)) {
            return Ok(None);
        }
        let sent_group = request.key_exchange.group;
        let chosen = candidates.iter().find_map(|&index| {
            let connection = &*connections[index];
            let choice = Choice::among(
                &connection.settings.proposals.0,
                &request.proposals,
                Some(sent_group),
            )?;
            Some((choice, connection.forces_udp))
        });
        let Some((choice, forces_udp)) = chosen else {
            let ours = &connections[first].settings.proposals.0;
            let failure = Failure::proposals(NO_IKE_PROPOSAL, ours, &request.proposals);
            return Err(Refusal::new(notify::NO_PROPOSAL_CHOSEN, failure));
        };
        if let Some(group) = choice.suite.group.filter(|&group| group != sent_group) {
            return Err(Refusal::wants_group(group));
        }
        Ok(request.accept(choice, forces_udp, is_proven, now))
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
        let Some(index) = self.half_open.iter().position(|it| it.sa.is_addressed_by(header)) else {
            return;
        };
        let half_open = &mut self.half_open[index];
        let Some(request) = half_open.sa.receive(header, message, from, context) else { return };
        match half_open.authenticate(&request, connections, context.now) {
            Ok(chosen) => {
                connections[chosen].accept(self.half_open.remove(index), &request, context)
            }
            // The SA stays until it times out, to answer retransmissions and to count against its source.
            Err(error) => half_open.sa.respond(&request, &error.into(), context),
        }
    }
}

impl HalfOpen {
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
        let candidates = candidates(connections, self.source, ends.local.ip());
        let is_caller = |&index: &usize| connections[index].remote_id(ends).matches(caller);
        let is_called = |index: usize| {
            called.as_ref().is_none_or(|it| connections[index].local_id(ends).matches(it))
        };
        let Some(index) =
            candidates.iter().copied().filter(is_caller).min_by_key(|&it| !is_called(it))
        else {
            let first = candidates.first().ok_or_else(failed)?;
            let failure = connections[*first].unexpected_peer(caller, ends);
            blame(connections, self.source, failure, now);
            return Err(failed());
        };
        let connection = &mut *connections[index];
        let ours = &connection.settings.proposals.0;
        let chosen = std::slice::from_ref(&self.proposal);
        let own_id = connection.local_id(ends);
        let outcome = if let Some(called) = called.as_ref().filter(|it| !own_id.matches(it)) {
            Err(Failure::identity("the peer expects another local_id", &own_id, called))
        } else if Choice::among(ours, chosen, None).is_none() {
            Err(Failure::proposals(NO_IKE_PROPOSAL, ours, chosen))
        } else {
            connection.verify(&self.sa, payloads, &self.transcript)
        };
        outcome.map(|()| index).map_err(|failure| {
            connection.note_callers_failure(&failure, now);
            failed()
        })
    }
}
