//! Makes an IKE SA and its first child (§1.2): all of the initiator's side, and the end of the responder's.

use super::children::ChildOffer;
use super::{Connection, Entry, NO_IKE_PROPOSAL, Task};
use crate::common::esp::Secret;
use crate::gateway::ike::failure::Failure;
use crate::gateway::ike::half_open::HalfOpen;
use crate::gateway::ike::key_exchange::KeyPair;
use crate::gateway::ike::keys::{self, SaKeys, Transcript};
use crate::gateway::ike::message::{Header, Notify, Payloads, Reader, exchange, notify};
use crate::gateway::ike::nat::{self, Nat};
use crate::gateway::ike::proposal::Choice;
use crate::gateway::ike::sa::{IkeSa, Received, Retransmission, Transport};
use crate::gateway::ike::spelling::show;
use crate::gateway::ike::{Endpoints, INITIATOR, Identity, PORT, Proposals, RESPONDER};
use crate::gateway::messages::PollContext;
use crate::gateway::{DEFAULT_PORT, Path};
use netslice::Time;
use std::net::SocketAddr;
use std::ops::RangeInclusive;
use std::time::Duration;

/// An attempt that has no usable answer by then makes way for a new one.
const ATTEMPT_TIMEOUT: Duration = Duration::from_secs(10);
const LONGEST_INTERVAL: Duration = Duration::from_secs(4);
/// The least time from the keys of one attempt to the next attempt. Failed authentications double it.
const RETRY_PAUSE: Duration = Duration::from_secs(5);
/// A peer is called silent after this long, unless it has given a reason within `REASON_LIFETIME`.
const SILENCE: Duration = Duration::from_secs(3);
const REASON_LIFETIME: Duration = Duration::from_secs(30);
/// How often one attempt starts again for a cookie or another group, which anybody on the path can ask for.
const MAX_RESTARTS: u8 = 5;
const COOKIE_LENGTHS: RangeInclusive<usize> = 1..=64;

/// Our `IKE_SA_INIT` request, until it is answered.
pub struct Initiation {
    spi: u64,
    nonce: Vec<u8>,
    pair: KeyPair,
    cookie: Option<Notify>,
    ends: Endpoints,
    request: Retransmission,
    started: Time,
    restarts: u8,
}

impl Initiation {
    pub fn is_answered_by(&self, header: Header) -> bool {
        header.exchange == exchange::IKE_SA_INIT
            && header.spis[INITIATOR] == self.spi
            && header.id == 0
            && !header.is_from_initiator
    }

    /// Takes the cookie or the group that the responder asks for. Returns whether the request has changed.
    fn comply(&mut self, cookie: Option<&Notify>, group: Option<u16>) -> bool {
        let old_cookie = self.cookie.as_ref().map(|it| &it.data);
        if self.restarts == MAX_RESTARTS {
            return false;
        } else if let Some(cookie) = cookie.filter(|it| Some(&it.data) != old_cookie) {
            self.cookie = Some(Notify::new(notify::COOKIE, &cookie.data));
        } else if let Some(pair) =
            group.filter(|&it| it != self.pair.public.group).and_then(KeyPair::generate)
        {
            self.pair = pair;
        } else {
            return false;
        }
        self.restarts += 1;
        true
    }
}

/// An answer that takes one of our proposals.
struct InitResponse<'a> {
    spis: [u64; 2],
    message: &'a [u8],
    payloads: &'a Payloads,
    choice: Choice,
}

/// A peer on another port than the usual one is called there from the start, as if behind a NAT.
fn first_endpoints(Path { local, remote }: Path) -> Endpoints {
    if [PORT, DEFAULT_PORT].contains(&remote.port()) {
        Endpoints {
            local: SocketAddr::new(local, PORT),
            remote: SocketAddr::new(remote.ip(), PORT),
        }
    } else {
        Endpoints { local: SocketAddr::new(local, DEFAULT_PORT), remote }
    }
}

/// The group that an `INVALID_KE_PAYLOAD` asks for, if `proposals` allow it.
pub fn group_asked_by(response: &Payloads, proposals: &Proposals) -> Option<u16> {
    let group = Reader(&response.notify(notify::INVALID_KE_PAYLOAD)?.data).u16().ok()?;
    proposals.groups().find(|&own| own == group)
}

impl Connection {
    pub(super) fn initiate_if_due(&mut self, context: &mut PollContext<'_>) {
        let now = context.now;
        let has_sa = self.sas.iter().any(|entry| entry.lifetime.is_active() || entry.is_rekeying());
        if has_sa || self.is_stopped {
            self.initiation = None;
            return;
        }
        self.initiation.take_if(|it| now.since(it.started) >= ATTEMPT_TIMEOUT);
        if let Some(initiation) = &mut self.initiation {
            initiation.request.send_if_due(initiation.ends, context);
            let has_reason =
                self.failure.as_ref().is_some_and(|(_, at)| now.since(*at) < REASON_LIFETIME);
            if now.since(initiation.request.since) >= SILENCE && !has_reason {
                let detail = format!("called {}", initiation.ends.remote);
                self.fail(Failure { cause: "the peer does not answer", detail }, now);
            }
        } else if now >= self.next_initiation
            && self.call_backoff.is_over(now)
            && let Some(initiation) = self.new_initiation(now)
        {
            self.send_init(initiation, context);
        }
    }

    fn new_initiation(&self, now: Time) -> Option<Initiation> {
        Some(Initiation {
            ends: first_endpoints(self.configured?),
            spi: keys::random_number()?,
            nonce: keys::random_nonce()?,
            pair: KeyPair::generate(self.ike_group.or(self.settings.proposals.groups().next())?)?,
            cookie: None,
            request: Retransmission::new(Vec::new(), LONGEST_INTERVAL, now),
            started: now,
            restarts: 0,
        })
    }

    /// All else stays the same when the cookie or the group changes (§2.6, §2.6.1).
    fn send_init(&mut self, mut initiation: Initiation, context: &mut PollContext<'_>) {
        let spis = [initiation.spi, 0];
        let mut payloads = Payloads {
            proposals: Some(self.settings.proposals.offer(&[])),
            key_exchange: Some(initiation.pair.public.clone()),
            nonce: Some(initiation.nonce.clone()),
            ..Payloads::default()
        };
        payloads.notifies.extend(initiation.cookie.clone());
        payloads.notifies.extend(nat::notifies(spis, initiation.ends, self.forces_udp));
        payloads.notifies.push(Notify::new(notify::FRAGMENTATION_SUPPORTED, &[]));
        let message = Header::request(spis, exchange::IKE_SA_INIT, true, 0).in_clear(&payloads);
        initiation.request = Retransmission::new(vec![message], LONGEST_INTERVAL, context.now);
        initiation.request.send_if_due(initiation.ends, context);
        self.initiation = Some(initiation);
    }

    /// Nothing proves that the response is the peer's, so an error does not end the attempt (§2.21.1).
    ///
    /// `in_use` has the identities of all tunnels' IKE SAs.
    pub(in crate::gateway::ike) fn on_init_response(
        &mut self,
        header: Header,
        message: &[u8],
        in_use: &[[Identity; 2]],
        context: &mut PollContext<'_>,
    ) {
        let now = context.now;
        let Ok(response) = header.clear_payloads(message) else { return };
        let Some(mut initiation) = self.initiation.take_if(|it| it.is_answered_by(header)) else {
            return;
        };
        let ours = &self.settings.proposals;
        let cookie =
            response.notify(notify::COOKIE).filter(|it| COOKIE_LENGTHS.contains(&it.data.len()));
        let group = group_asked_by(&response, ours);
        if initiation.comply(cookie, group) {
            return self.send_init(initiation, context);
        }
        let answer = response.proposals.as_deref().unwrap_or_default();
        match (response.error(), Choice::confirmed(&ours.0, answer)) {
            // This is a late answer to an earlier request.
            _ if cookie.is_some() || group.is_some() => {}
            (Some(error), _) => self.fail(Failure::reported(error, show(&ours.0)), now),
            (None, None) => self.fail(Failure::proposals(NO_IKE_PROPOSAL, &ours.0, answer), now),
            (None, Some(choice)) => {
                self.next_initiation = now + RETRY_PAUSE;
                let identities = [self.local_id(initiation.ends), self.remote_id(initiation.ends)];
                let is_first_contact = !in_use
                    .iter()
                    .any(|pair| pair.iter().zip(&identities).all(|(a, b)| a.matches(b)));
                let answer =
                    InitResponse { spis: header.spis, message, payloads: &response, choice };
                if self.authenticate(initiation, answer, is_first_contact, context).is_none() {
                    self.fail(Failure::malformed(), now);
                }
                return;
            }
        }
        self.initiation = Some(initiation);
    }

    /// Derives the keys, and sends `IKE_AUTH`. Returns `None` if the response cannot be used.
    fn authenticate(
        &mut self,
        initiation: Initiation,
        InitResponse { spis, message, payloads: response, choice }: InitResponse<'_>,
        is_first_contact: bool,
        context: &mut PollContext<'_>,
    ) -> Option<()> {
        let Initiation { nonce, pair, mut ends, mut request, .. } = initiation;
        if spis[RESPONDER] == 0 || choice.suite.group != Some(pair.public.group) {
            return None;
        }
        let shared = pair.agree(response.key_exchange.as_ref()?)?;
        let transcript = Transcript {
            messages: [request.messages.pop()?, message.into()],
            nonces: [nonce, response.nonce.clone()?],
        };
        let keys = SaKeys::derive(choice.suite, spis, transcript.key_source(&shared), None);
        let nat = Nat::detect(response, spis, ends, self.forces_udp);
        if nat.in_udp && ends.local.port() == PORT {
            ends.local.set_port(DEFAULT_PORT);
            ends.remote.set_port(DEFAULT_PORT);
        }
        let has_fragments = response.notify(notify::FRAGMENTATION_SUPPORTED).is_some();
        let transport = Transport { ends, nat, has_fragments };

        let offer = ChildOffer::new(
            self.settings.esp_proposals.without_groups(),
            self.selectors.clone(),
            context,
        );
        let mut payloads = offer.payloads();
        let own_id = self.local_id(ends);
        payloads.auth = Some(keys.prove(&self.settings.psk, INITIATOR, &own_id, &transcript));
        payloads.identities[INITIATOR] = Some(own_id);
        // This ends all other SAs between the two identities, also those of another tunnel (§2.4).
        if is_first_contact {
            payloads.notifies.push(Notify::new(notify::INITIAL_CONTACT, &[]));
        }
        let sa = IkeSa::new(spis, INITIATOR, keys, transport, context.now).after_init();
        let index = self.add_sa(sa, spis[INITIATOR], None, context);
        self.request(index, Task::Authenticate(transcript, offer), &payloads, context);
        Some(())
    }

    pub(in crate::gateway::ike) fn unexpected_peer(
        &self,
        theirs: &Identity,
        ends: Endpoints,
    ) -> Failure {
        Failure::identity("the peer's identity is not remote_id", &self.remote_id(ends), theirs)
    }

    /// Checks the peer's identity, and its proof of the key (§2.15).
    pub(in crate::gateway::ike) fn verify(
        &self,
        sa: &IkeSa,
        theirs: &Payloads,
        transcript: &Transcript,
    ) -> Result<(), Failure> {
        let side = 1 - sa.side;
        let identity = theirs.identities[side].as_ref().ok_or_else(Failure::malformed)?;
        if !self.remote_id(sa.transport.ends).matches(identity) {
            return Err(self.unexpected_peer(identity, sa.transport.ends));
        }
        let Some(auth) = theirs.auth.as_ref().filter(|auth| auth.is_by_shared_key()) else {
            return Err(Failure::new(
                "the peer uses a certificate or EAP, and not a pre-shared key",
            ));
        };
        if !auth.equals(&sa.keys.prove(&self.settings.psk, side, identity, transcript)) {
            return Err(Failure::new("the peer has another pre-shared key"));
        }
        if self.settings.requires_udp && !sa.transport.nat.in_udp {
            return Err(Failure::new(
                "the peer has no NAT traversal, which a WAN that is a socket needs",
            ));
        }
        Ok(())
    }

    /// Ends the SAs from before `time` if the peer says that it has no others (§2.4).
    ///
    /// Later ones stay. When both ends call at once, each would otherwise end the SA that the other keeps.
    fn obey_initial_contact(&mut self, theirs: &Payloads, time: Time, now: Time) {
        if theirs.notify(notify::INITIAL_CONTACT).is_some() {
            let is_older = |entry: &&mut Entry| entry.authenticated.is_some_and(|at| at < time);
            self.sas.iter_mut().filter(is_older).for_each(|entry| entry.close(now));
        }
    }

    pub(super) fn on_auth_response(
        &mut self,
        index: usize,
        transcript: &Transcript,
        offer: ChildOffer,
        response: &Payloads,
        context: &mut PollContext<'_>,
    ) {
        let now = context.now;
        let ends = self.sas[index].sa.transport.ends;
        // A peer may lock out a caller that keeps failing. Success ends the pause.
        self.call_backoff.pause(RETRY_PAUSE, now);
        if let (None, Some(error)) = (&response.auth, response.error()) {
            let offered = format!("{}, calling {}", self.local_id(ends), self.remote_id(ends));
            self.fail(Failure::reported(error, offered), now);
            return self.sas[index].close(now);
        }
        if let Err(failure) = self.verify(&self.sas[index].sa, response, transcript) {
            self.fail(failure, now);
            return self.sas[index].lifetime.give_up();
        }
        self.sas[index].authenticated = Some(now);
        self.ike_sas_made += 1;
        self.call_backoff.reset();
        self.failure = None;
        self.missing.restart(now);
        self.take_first_child(
            index,
            offer,
            transcript.key_source(&Secret::default()),
            response,
            context,
        );
    }

    /// Takes an SA whose initiator has proved to be our peer, and answers its `IKE_AUTH`.
    pub(in crate::gateway::ike) fn accept(
        &mut self,
        HalfOpen { sa, transcript, created, .. }: HalfOpen,
        request: &Received,
        context: &mut PollContext<'_>,
    ) {
        let now = context.now;
        let Ok(theirs) = &request.payloads else { return };
        self.retry_source = None;
        self.call_backoff.reset();
        self.obey_initial_contact(theirs, created, now);
        self.tidy(context);
        let own_id = self.local_id(request.from);
        let auth = sa.keys.prove(&self.settings.psk, RESPONDER, &own_id, &transcript);
        let family = sa.spis[RESPONDER];
        let index = self.add_sa(sa, family, Some(now), context);
        self.failure = None;
        // The initiator gets the first turn to ask for more child SAs.
        self.missing.restart(now + RETRY_PAUSE);
        // The IKE SA stands even if its first child is refused (§2.21.2).
        let granted = self.grant_first_child(index, theirs, &transcript, context);
        let mut response = granted.unwrap_or_else(|refusal| self.refuse(index, refusal, now));
        response.identities[RESPONDER] = Some(own_id);
        response.auth = Some(auth);
        self.sas[index].sa.respond(request, &response, context);
        self.advance(context);
    }
}
