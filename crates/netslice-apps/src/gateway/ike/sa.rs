//! One IKE SA as a reliable channel: message IDs (§2.2), retransmission (§2.1) and fragments (RFC 7383).
//!
//! Each end has at most one request open, which is the window that needs no negotiation (§2.3).

use super::fragments::{Fragments, Place, Plaintext};
use super::keys::SaKeys;
use super::message::{Header, Malformed, Parsed, Payloads, Reader, payload};
use super::nat::Nat;
use super::{Endpoints, INITIATOR, PORT};
use crate::gateway::DEFAULT_PORT;
use crate::gateway::messages::PollContext;
use netslice::Time;
use std::net::SocketAddr;
use std::time::Duration;

const FIRST_RETRANSMISSION: Duration = Duration::from_millis(500);
/// With all headers, a fragment of this many bytes fits in the 1,280 that IPv6 guarantees.
const FRAGMENT_LEN: usize = 1100;

/// A request that is sent again at growing intervals until it is answered.
pub struct Retransmission {
    pub messages: Vec<Vec<u8>>,
    pub since: Time,
    next: Time,
    interval: Duration,
    longest_interval: Duration,
}

impl Retransmission {
    /// The first copy is due at once.
    pub fn new(messages: Vec<Vec<u8>>, longest_interval: Duration, now: Time) -> Self {
        let interval = FIRST_RETRANSMISSION.min(longest_interval / 2);
        Retransmission { messages, since: now, next: now, interval, longest_interval }
    }

    pub fn send_if_due(&mut self, to: Endpoints, context: &mut PollContext<'_>) {
        if context.now >= self.next {
            self.messages.iter().for_each(|message| to.send(message, context));
            self.next = context.now + self.interval;
            self.interval = self.longest_interval.min(self.interval.saturating_mul(2));
        }
    }
}

/// How messages reach the peer. An IKE SA inherits it from the one that it replaces.
#[derive(Clone, Copy)]
pub struct Transport {
    pub ends: Endpoints,
    pub nat: Nat,
    /// Whether both ends can reassemble IKE's own fragments.
    pub has_fragments: bool,
}

/// An authentic message that has not been seen before.
pub struct Received {
    pub header: Header,
    pub from: Endpoints,
    pub payloads: Parsed<Payloads>,
}

pub struct IkeSa {
    pub spis: [u64; 2],
    /// Our role when the SA was made.
    pub side: usize,
    pub keys: SaKeys,
    pub transport: Transport,
    pub last_heard: Time,
    /// The ID of our open request, or else of our next one.
    pub(super) own_id: u32,
    /// The ID of the peer's next request.
    pub(super) peer_id: u32,
    /// The open request, and its exchange.
    request: Option<(u8, Retransmission)>,
    last_response: Vec<Vec<u8>>,
    request_fragments: Fragments,
    response_fragments: Fragments,
}

impl IkeSa {
    pub fn new(spis: [u64; 2], side: usize, keys: SaKeys, transport: Transport, now: Time) -> Self {
        IkeSa {
            spis,
            side,
            keys,
            transport,
            last_heard: now,
            own_id: 0,
            peer_id: 0,
            request: None,
            last_response: Vec::new(),
            request_fragments: Fragments::default(),
            response_fragments: Fragments::default(),
        }
    }

    /// Counts `IKE_SA_INIT`, which had the initiator's first ID.
    pub fn after_init(mut self) -> Self {
        if self.side == INITIATOR {
            self.own_id = 1;
        } else {
            self.peer_id = 1;
        }
        self
    }

    pub fn is_addressed_by(&self, header: Header) -> bool {
        header.spis == self.spis && header.is_from_initiator == (self.side != INITIATOR)
    }

    /// Since when our open request has waited.
    pub fn waiting_since(&self) -> Option<Time> {
        self.request.as_ref().map(|(_, request)| request.since)
    }

    /// An SA must end before a message ID would wrap (§2.2).
    pub fn is_short_of_ids(&self) -> bool {
        self.own_id.max(self.peer_id) >= u32::MAX / 2
    }

    fn encrypt(&mut self, header: Header, payloads: &Payloads) -> Option<Vec<Vec<u8>>> {
        let (first, plaintext) = payloads.write(header.exchange);
        let mut seal = |kind: u8, first: u8, numbers: &[u8], piece: &[u8]| {
            let len = payload::HEADER_LEN + numbers.len() + self.keys.sealed_len(piece.len());
            let mut headers = header.write(kind, len);
            headers.extend([first, 0]);
            headers.extend((len as u16).to_be_bytes());
            headers.extend(numbers);
            self.keys.seal(self.side, headers, piece)
        };
        if plaintext.len() <= FRAGMENT_LEN || !self.transport.has_fragments {
            return Some(vec![seal(payload::ENCRYPTED, first, &[], &plaintext)?]);
        }
        let total = plaintext.len().div_ceil(FRAGMENT_LEN) as u16;
        let fragment = |(piece, number): (&[u8], u16)| {
            let first = if number == 1 { first } else { payload::NONE };
            let numbers = [number, total].map(u16::to_be_bytes).concat();
            seal(payload::ENCRYPTED_FRAGMENT, first, &numbers, piece)
        };
        plaintext.chunks(FRAGMENT_LEN).zip(1..).map(fragment).collect()
    }

    /// The place is `None` for a message that is not fragmented.
    fn decrypt(&self, header: Header, message: &[u8]) -> Option<(Option<Place>, Plaintext)> {
        let mut reader = Reader(message.get(Header::LEN..)?);
        let mut kind = header.first_payload;
        let mut unknown_critical = None;
        // Payloads in the clear may come first, and mean nothing to us.
        while ![payload::ENCRYPTED, payload::ENCRYPTED_FRAGMENT].contains(&kind) {
            let ([next, flags], _) = reader.structure().ok()?;
            if payload::is_unknown_critical(kind, flags) {
                unknown_critical = Some(kind);
            }
            kind = next;
        }
        let ([first_payload, _], mut body) = reader.structure().ok()?;
        let place = match kind {
            payload::ENCRYPTED => None,
            _ => Some(Place { number: body.u16().ok()?, total: body.u16().ok()? }),
        };
        if !reader.is_empty() {
            return None;
        }
        let bytes = self.keys.open(1 - self.side, message, message.len() - body.0.len())?;
        Some((place, Plaintext { first_payload, unknown_critical, bytes }))
    }

    /// Sends a request. No other may be open.
    pub fn request(
        &mut self,
        exchange: u8,
        payloads: &Payloads,
        longest_interval: Duration,
        context: &mut PollContext<'_>,
    ) {
        let header = Header::request(self.spis, exchange, self.side == INITIATOR, self.own_id);
        // Without random numbers nothing is sent, and the request times out.
        let messages = self.encrypt(header, payloads).unwrap_or_default();
        self.request =
            Some((exchange, Retransmission::new(messages, longest_interval, context.now)));
        self.poll(context);
    }

    /// Sends the open request again if that is due, and discards the fragments of a request that stays incomplete.
    pub fn poll(&mut self, context: &mut PollContext<'_>) {
        if let Some((_, request)) = &mut self.request {
            request.send_if_due(self.transport.ends, context);
        }
        self.request_fragments.expire(context.now);
    }

    pub fn abandon_request(&mut self) {
        self.request = None;
    }

    /// Answers a request where it came from (§2.11).
    pub fn respond(
        &mut self,
        request: &Received,
        payloads: &Payloads,
        context: &mut PollContext<'_>,
    ) {
        self.peer_id = self.peer_id.saturating_add(1);
        self.last_response = self.encrypt(request.header.response(), payloads).unwrap_or_default();
        self.last_response.iter().for_each(|message| request.from.send(message, context));
    }

    /// Takes a datagram. A request that it returns counts as new until it has been [answered](Self::respond).
    pub fn receive(
        &mut self,
        header: Header,
        message: &[u8],
        from: Endpoints,
        context: &mut PollContext<'_>,
    ) -> Option<Received> {
        let is_awaited =
            |(exchange, _): &(u8, _)| *exchange == header.exchange && header.id == self.own_id;
        let is_new = match header.is_response {
            true => self.request.as_ref().is_some_and(is_awaited),
            false => header.id == self.peer_id && header.id != u32::MAX,
        };
        let is_repeat = !header.is_response && self.peer_id.checked_sub(1) == Some(header.id);
        if !is_new && !is_repeat {
            return None;
        }
        let (place, part) = self.decrypt(header, message)?;
        if is_repeat {
            // Only the first fragment brings the response again (RFC 7383 §2.6.1).
            if place.is_none_or(|place| place.number == 1) {
                self.last_response.iter().for_each(|message| from.send(message, context));
            }
            return None;
        }
        let fragments = if header.is_response {
            &mut self.response_fragments
        } else {
            &mut self.request_fragments
        };
        let plaintext = fragments.add(place, part, context.now)?;
        if header.is_response {
            self.own_id = self.own_id.saturating_add(1);
            self.request = None;
        }
        self.follow(from, context);
        // A request from elsewhere does not show that what we send still reaches the peer (§2.4).
        if header.is_response || from == self.transport.ends {
            self.last_heard = context.now;
        }
        let payloads = match plaintext.unknown_critical {
            Some(kind) => Err(Malformed::Critical(kind)),
            None => Payloads::parse(plaintext.first_payload, &plaintext.bytes),
        };
        Some(Received { header, from, payloads })
    }

    /// Moves to where a new and authentic packet came from, if §2.23 allows that.
    pub fn follow(&mut self, from: Endpoints, context: &mut PollContext<'_>) {
        let Transport { ends, nat, .. } = &mut self.transport;
        // Without a NAT, a peer may still change to the other port. Anybody else could replay its message.
        let on_other_port = |end: SocketAddr| SocketAddr::new(end.ip(), DEFAULT_PORT);
        let is_same_peer =
            [from.local, from.remote] == [ends.local, ends.remote].map(on_other_port);
        let may_leave_first_port = ends.local.port() == PORT && (nat.in_udp || is_same_peer);
        let may_move = may_leave_first_port || nat.follows_peer;
        if from != *ends && from.local.port() != PORT && may_move {
            *ends = from;
            context.changed = true;
        }
    }
}
