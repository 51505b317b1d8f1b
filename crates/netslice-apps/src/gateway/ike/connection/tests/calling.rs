//! The initiator's side of the first two exchanges.

use super::*;
use crate::gateway::ike::proposal::{Transform, id, kind};

fn with_cookie(cookie: &[u8]) -> Payloads {
    Notify::new(COOKIE, cookie).into()
}

#[test]
fn an_unanswered_call_is_repeated_unchanged_at_doubling_intervals() {
    let mut wire = Wire::new(|_, _| {});
    wire.run_with(2, |_| Fate::Lost);
    assert_eq!(wire.cause(NEAR), "");
    wire.run_with(9, |_| Fate::Lost);
    assert_eq!(wire.cause(NEAR), "the peer does not answer");
    let (first_attempt, second) = wire.log.split_at(5);
    assert!(first_attempt.iter().all(|it| it.bytes == wire.log[0].bytes));
    assert_ne!(second[0].header.spis, wire.log[0].header.spis);
    let expected = [500, 1000, 2000, 4000].map(Duration::from_millis);
    assert_eq!(gaps(&wire.request_times(NEAR, IKE_SA_INIT))[..4], expected);
}

#[test]
fn a_cookie_and_another_group_change_nothing_else() {
    let mut wire = Wire::new(|_, _| {});
    let first = wire.catch_request(IKE_SA_INIT);
    let second = wire.answer_to(&first.response(&with_cookie(b"crumbs")));
    assert_eq!(second.chain.0, payload::NOTIFY);
    assert_eq!(second.payloads().notifies[0].data, b"crumbs");
    assert!(second.chain.1.ends_with(&first.chain.1));
    let third = wire.answer_to(&second.response(&asking_for_group(id::ECP_384)));
    let [before, after] = [&first, &third].map(Message::payloads);
    assert_eq!(after.notifies[0].data, b"crumbs");
    assert_eq!(after.key_exchange.unwrap().group, id::ECP_384);
    assert_eq!((after.nonce, after.proposals), (before.nonce, before.proposals));
    assert_eq!(third.header.spis, first.header.spis);
    // Late copies of those answers are no failure, and no reason to start again.
    for late in [with_cookie(b"crumbs"), asking_for_group(id::ECP_384)] {
        assert!(wire.deliver(&first.response(&late)).is_empty());
        assert_eq!(wire.cause(NEAR), "");
    }
    wire.join();
}

#[test]
fn a_call_starts_again_only_five_times_and_only_for_what_it_can_do() {
    let mut wire = Wire::new(|_, _| {});
    let call = wire.catch_request(IKE_SA_INIT);
    let mut restarts = |answer: Payloads| wire.deliver(&call.response(&answer)).len();
    for unusable in [with_cookie(&[]), with_cookie(&[1; 65]), asking_for_group(2)] {
        assert_eq!(restarts(unusable), 0);
    }
    assert_eq!((0..20).map(|number| restarts(with_cookie(&[number]))).sum::<usize>(), 5);
}

#[test]
fn a_forged_error_does_not_end_a_call() {
    let mut wire = Wire::new(|_, _| {});
    let call = wire.catch_request(IKE_SA_INIT);
    assert!(wire.deliver(&call.response(&error(NO_PROPOSAL_CHOSEN))).is_empty());
    wire.run_with(5, |_| Fate::Lost);
    assert_eq!(wire.cause(NEAR), "the peer accepts none of our proposals");
    let answer = wire.answer_to(&call);
    wire.pass(&answer);
    assert_eq!(wire.join().cause(NEAR), "");
}

#[test]
fn an_answer_that_was_not_offered_or_not_asked_for_gets_no_ike_auth() {
    fn transforms(payloads: &mut Payloads) -> &mut Vec<Transform> {
        &mut payloads.proposals.as_mut().unwrap()[0].transforms
    }
    type Change = fn(&Message) -> Message;
    let cases: [(Change, &str); 12] = [
        (|it| it.edited(|it| transforms(it)[0] = Transform::cipher(3, 0)), "do not agree"),
        (|it| it.edited(|it| transforms(it).push(Transform::new(kind::PRF, 6))), "do not agree"),
        (|it| it.edited(|it| it.proposals.as_mut().unwrap().extend_from_within(..)), "not agree"),
        (|it| it.edited(|it| transforms(it)[2].id = id::ECP_384), "malformed"),
        (|it| it.edited(|it| it.key_exchange.as_mut().unwrap().public[0] ^= 1), "malformed"),
        (|it| it.edited(|it| it.key_exchange = None), "malformed"),
        (|it| it.edited(|it| it.nonce = None), "malformed"),
        (|it| it.with_header(|it| it.spis[1] = 0), "malformed"),
        (|it| it.with_header(|it| it.spis[0] ^= 1), ""),
        (|it| it.with_header(|it| it.id = 1), ""),
        (|it| it.with_header(|it| it.is_from_initiator = true), ""),
        (|it| it.with_header(|it| it.version = 0x30), ""),
    ];
    for (index, (change, cause)) in cases.into_iter().enumerate() {
        let mut wire = Wire::new(|_, _| {});
        let answer = wire.catch_response(IKE_SA_INIT);
        assert!(wire.deliver(&change(&answer)).is_empty(), "{index}");
        assert!(wire.cause(NEAR).contains(cause), "{index}: {}", wire.cause(NEAR));
        assert_eq!(wire.cause(NEAR).is_empty(), cause.is_empty(), "{index}");
    }
}

#[test]
fn a_responder_that_does_not_prove_the_key_gets_no_child_and_is_told() {
    type Change = fn(&mut Payloads);
    let cases: [(Change, &str); 6] = [
        (|it| it.auth.as_mut().unwrap().data[31] ^= 1, "another pre-shared key"),
        (|it| it.auth.as_mut().unwrap().data.clear(), "another pre-shared key"),
        (|it| it.auth.as_mut().unwrap().method = 1, "a certificate or EAP"),
        (|it| it.auth = None, "a certificate or EAP"),
        (|it| it.identities[1] = Some(host(8).into()), "not remote_id"),
        (|it| it.identities[1] = None, "malformed"),
    ];
    for (change, cause) in cases {
        let mut wire = Wire::new(|_, _| {});
        let answer = wire.catch_response(IKE_AUTH);
        let farewell = wire.answer_to(&answer.edited(change));
        assert!(wire.cause(NEAR).contains(cause), "{}", wire.cause(NEAR));
        assert!(farewell.payloads().deletes_ike_sa);
        assert_eq!(error_in(&farewell.payloads()), Some(AUTHENTICATION_FAILED));
        wire.pass(&farewell);
        assert_eq!(wire.children(), [0, 0]);
        assert_eq!(wire.end(NEAR).receiving().count(), 0);
    }
}

#[test]
fn a_changed_first_message_fails_the_authentication() {
    for is_response in [false, true] {
        let mut wire = Wire::new(|_, _| {});
        let message = wire.catch(|it| it.header.is_response == is_response);
        wire.pass(&message.edited(|it| drop(it.notifies.pop())));
        wire.run(1);
        assert_eq!(wire.children(), [0, 0]);
        assert_eq!(wire.cause(usize::from(!is_response)), "the peer has another pre-shared key");
    }
}

#[test]
fn a_responder_gets_no_answer_before_it_has_authenticated() {
    let mut wire = Wire::new(|_, _| {});
    let proof = wire.catch_response(IKE_AUTH);
    let request = wire.request(FAR, INFORMATIONAL, &Payloads::default());
    assert!(wire.deliver(&request).is_empty());
    wire.pass(&proof);
    assert_eq!(wire.deliver(&request).len(), 1);
}

#[test]
fn a_path_that_drops_ike_auth_is_named() {
    let mut wire = Wire::new(|_, _| {});
    wire.run_with(31, |it| if it.is_request(IKE_AUTH) { Fate::Lost } else { Fate::Passed });
    assert_eq!(wire.cause(NEAR), "the peer answers IKE_SA_INIT but not IKE_AUTH");
}

#[test]
fn calls_with_a_wrong_key_back_off_to_a_minute_and_success_ends_that() {
    let mut wire = Wire::new(|side, ike| ike.psk = vec![side as u8; 16].into());
    wire.run(300);
    let pauses = gaps(&wire.request_times(NEAR, IKE_AUTH));
    assert!(pauses[0] <= seconds(6), "{pauses:?}");
    assert!(pauses[4..].iter().all(|it| (seconds(30)..seconds(61)).contains(it)), "{pauses:?}");
    // The responder's refusal has ended the SA at both ends.
    assert_eq!(wire.requests(NEAR, INFORMATIONAL).count(), 0);

    wire.end(FAR).settings.psk = wire.end(NEAR).settings.psk.clone();
    let answer = wire.catch_response(IKE_AUTH);
    wire.pass(&answer);
    wire.ends[FAR][0].sas[0].lifetime.give_up();
    wire.run(6);
    assert_eq!(wire.children(), [1, 1]);
    assert_eq!(wire.end(NEAR).ike_sas_made, 2);
}

#[test]
fn a_new_address_of_the_peer_is_called_at_once() {
    let mut wire = Wire::new(|side, ike| ike.psk = vec![side as u8; 16].into());
    wire.run(1);
    for remote in [8, 7] {
        let now = wire.now;
        wire.end(NEAR).set_configured(Some(path([1, remote])), now);
        assert_eq!(wire.catch_request(IKE_SA_INIT).ends.remote.ip(), host(remote));
        assert_eq!(wire.now.since(now), Control::TICK);
    }
}

#[test]
fn a_second_tunnel_between_two_identities_does_not_end_the_first() {
    let name = |side: usize, ike: &mut Ike| {
        ike.local_id = ["near", "far"][side].parse().ok();
        ike.remote_id = ["far", "near"][side].parse().ok();
    };
    let mut wire = Wire::joined(name);
    wire.ends[NEAR].push(connection(NEAR, Some([2, 9]), |ike| name(NEAR, ike)));
    wire.run(100);
    assert!(wire.ends[NEAR].iter().all(|it| it.ike_sas_made == 1 && it.path().is_some()));
}

#[test]
fn a_tunnel_to_another_identity_does_not_hold_back_initial_contact() {
    let mut wire = Wire::joined(|_, _| {});
    wire.ends[NEAR].push(connection(NEAR, Some([1, 8]), |_| {}));
    assert!(wire.catch_request(IKE_AUTH).payloads().notify(INITIAL_CONTACT).is_some());
}

#[test]
fn forged_answers_do_not_lengthen_the_pause_between_calls() {
    let mut wire = Wire::new(|_, _| {});
    wire.run_with(60, |message| {
        if message.header.is_response {
            message.edit(|it| it.nonce = None);
        }
        Fate::Passed
    });
    let mut calls = wire.request_times(NEAR, IKE_SA_INIT);
    calls.dedup();
    assert_eq!(gaps(&calls), [seconds(5); 11]);
}

#[test]
fn a_call_from_the_peer_ends_the_pause_after_our_failed_calls() {
    let mut wire = Wire::calling_each_other();
    let key = std::mem::replace(&mut wire.end(FAR).settings.psk, vec![1; 16].into());
    wire.end(FAR).next_initiation = Time::from_nanos(u64::MAX);
    wire.run(200);
    let refusal = wire.catch_response(IKE_AUTH);
    wire.pass(&refusal);
    wire.end(FAR).settings.psk = key;
    wire.end(FAR).next_initiation = Time::default();
    let mut wire = wire.join();
    wire.end(FAR).next_initiation = Time::from_nanos(u64::MAX);
    wire.end(FAR).sas[0].lifetime.give_up();
    wire.run(5);
    assert_eq!(wire.children(), [1, 1]);
}

#[test]
fn both_ends_agree_on_fragments() {
    let wire = Wire::joined(|_, _| {});
    assert!(wire.ends.iter().all(|end| end[0].sas[0].sa.transport.has_fragments));
}

#[test]
fn a_call_ends_when_the_peers_own_call_has_made_an_sa() {
    let mut wire = Wire::calling_each_other();
    let late = wire.catch(|it| it.sender == FAR && it.is_response(IKE_SA_INIT));
    wire.run_with(
        1,
        |it| if it.header.spis == late.header.spis { Fate::Lost } else { Fate::Passed },
    );
    assert!(wire.deliver(&late).is_empty());
}

#[test]
fn an_old_reason_gives_way_to_silence() {
    let mut wire = Wire::new(|side, ike| ike.psk = vec![side as u8; 16].into());
    wire.run(1);
    wire.run_with(25, |_| Fate::Lost);
    assert!(wire.cause(NEAR).contains("pre-shared key"));
    wire.run_with(10, |_| Fate::Lost);
    assert_eq!(wire.cause(NEAR), "the peer does not answer");
    // A tunnel that is down keeps its reason.
    wire.run_with(200, |_| Fate::Lost);
    assert!(wire.cause(FAR).contains("pre-shared key"));
}
