//! IKE's own fragments (RFC 7383).

use super::*;
use crate::gateway::ike::fragments::{Fragments, Place, Plaintext};
use crate::gateway::ike::message::{Header, Notify, exchange, payload};
use crate::gateway::ike::nat::Nat;
use crate::gateway::ike::sa::{IkeSa, Received, Transport};
use crate::gateway::ike::{Endpoints, INITIATOR, PORT, RESPONDER};
use crate::gateway::messages::{Outgoing, PollContext};
use netslice::Time;
use std::time::Duration;

/// Adds fragment `number` of `total`, which has `len` bytes of its number.
fn add(fragments: &mut Fragments, number: u16, total: u16, len: usize) -> Option<Vec<u8>> {
    let bytes = vec![number as u8; len];
    let part = Plaintext { first_payload: 0, unknown_critical: None, bytes };
    Some(fragments.add(Some(Place { number, total }), part, Time::default())?.bytes)
}

#[test]
fn fragments_come_in_any_order_and_only_a_higher_total_starts_again() {
    let mut fragments = Fragments::default();
    for (number, total) in
        [(1, 2), (3, 3), (2, 2), (1, 1), (0, 3), (4, 3), (1, 0), (1, 129), (1, 3)]
    {
        assert_eq!(add(&mut fragments, number, total, total.into()), None);
    }
    assert_eq!(add(&mut fragments, 1, 3, 9), None);
    assert_eq!(add(&mut fragments, 2, 3, 1), Some(vec![1, 1, 1, 2, 3, 3, 3]));
}

#[test]
fn a_message_has_at_most_32_kib() {
    let mut fragments = Fragments::default();
    assert_eq!(add(&mut fragments, 1, 2, 32_000), None);
    assert_eq!(add(&mut fragments, 2, 2, 769), None);
    assert_eq!(add(&mut fragments, 2, 2, 768).unwrap().len(), 32 << 10);
}

/// The two ends of one IKE SA.
struct Channel {
    sas: [IkeSa; 2],
    now: Time,
}

impl Channel {
    fn new(has_fragments: bool) -> Self {
        let end = ([198, 18, 1, 1], PORT).into();
        let ends = Endpoints { local: end, remote: end };
        let transport = Transport { ends, nat: Nat::default(), has_fragments };
        let now = Time::default() + Duration::from_secs(600);
        let sa = |side| IkeSa::new([1, 2], side, keys("aes256-sha512-ecp256"), transport, now);
        Channel { sas: [INITIATOR, RESPONDER].map(sa), now }
    }

    /// Returns the result of `action`, and what it sends.
    fn act<T>(
        &mut self,
        side: usize,
        action: impl FnOnce(&mut IkeSa, &mut PollContext<'_>) -> T,
    ) -> (T, Vec<Vec<u8>>) {
        let mut context = PollContext {
            now: self.now,
            port: PORT,
            slices: 1,
            new_spi: &mut || 256,
            outgoing: Vec::new(),
            changed: false,
        };
        let result = action(&mut self.sas[side], &mut context);
        let datagram = |it| if let Outgoing::Ike(_, datagram) = it { Some(datagram) } else { None };
        (result, context.outgoing.into_iter().filter_map(datagram).collect())
    }

    fn request(&mut self, side: usize, len: usize) -> Vec<Vec<u8>> {
        let payloads = Notify::new(40_000, &vec![0; len]).into();
        let interval = Duration::from_secs(1);
        self.act(side, |sa, it| sa.request(exchange::INFORMATIONAL, &payloads, interval, it)).1
    }

    fn receive(&mut self, side: usize, message: &[u8]) -> (Option<Received>, Vec<Vec<u8>>) {
        let header = Header::parse(message).unwrap();
        self.act(side, |sa, context| sa.receive(header, message, sa.transport.ends, context))
    }
}

#[test]
fn a_long_message_is_fragmented_to_fit_1280_bytes_if_both_ends_can() {
    assert_eq!(Channel::new(false).request(INITIATOR, 3000).len(), 1);
    assert_eq!(Channel::new(true).request(INITIATOR, 1000)[0][16], payload::ENCRYPTED);
    let fragments = Channel::new(true).request(INITIATOR, 3000);
    assert!(fragments.iter().all(|it| 40 + 8 + 4 + it.len() <= 1280));
    let first_payloads: Vec<_> = fragments.iter().map(|it| it[Header::LEN]).collect();
    assert_eq!(first_payloads, [payload::NOTIFY, payload::NONE, payload::NONE]);
}

#[test]
fn only_the_first_fragment_of_a_repeated_request_brings_the_response_again() {
    let mut channel = Channel::new(true);
    let fragments = channel.request(INITIATOR, 2000);
    assert!(channel.receive(RESPONDER, &fragments[1]).0.is_none());
    let request = channel.receive(RESPONDER, &fragments[0]).0.unwrap();
    let ((), response) =
        channel.act(RESPONDER, |sa, it| sa.respond(&request, &Payloads::default(), it));
    assert_eq!(channel.receive(RESPONDER, &fragments[0]).1, response);
    assert!(channel.receive(RESPONDER, &fragments[1]).1.is_empty());
}

#[test]
fn the_fragments_of_a_request_and_of_a_response_do_not_mix() {
    let mut channel = Channel::new(true);
    let question = channel.request(INITIATOR, 0).remove(0);
    let question = channel.receive(RESPONDER, &question).0.unwrap();
    let long = Notify::new(40_000, &[1; 2000]).into();
    let ((), response) = channel.act(RESPONDER, |sa, it| sa.respond(&question, &long, it));
    let request = channel.request(RESPONDER, 2000);
    let order = [&response[0], &request[1], &response[1], &request[0]];
    let is_whole = order.map(|fragment| channel.receive(INITIATOR, fragment).0.is_some());
    assert_eq!(is_whole, [false, false, true, true]);
}

#[test]
fn fragments_are_discarded_after_a_minute_or_when_their_message_comes_whole() {
    for (seconds, is_kept) in [(59, true), (60, false)] {
        let mut channel = Channel::new(true);
        let fragments = channel.request(INITIATOR, 2000);
        channel.receive(RESPONDER, &fragments[0]);
        channel.now += Duration::from_secs(seconds);
        channel.act(RESPONDER, |sa, context| sa.poll(context));
        assert_eq!(channel.receive(RESPONDER, &fragments[1]).0.is_some(), is_kept);
    }
    let mut fragments = Fragments::default();
    add(&mut fragments, 1, 2, 1);
    let whole = Plaintext { first_payload: 0, unknown_critical: None, bytes: Vec::new() };
    assert!(fragments.add(None, whole, Time::default()).is_some());
    assert_eq!(add(&mut fragments, 2, 2, 1), None);
}
