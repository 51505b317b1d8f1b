//! New child SAs: what we grant, what we take, and how the networks get theirs from a difficult peer.

use super::*;
use crate::gateway::ike::proposal::{Transform, id};
use crate::gateway::ike::{INITIATOR, RESPONDER};

/// A request for a child without PFS, between the first networks of the two ends.
pub fn child_request(spi: u32) -> Payloads {
    Payloads {
        proposals: Some(Proposals::for_esp("aes128gcm16").unwrap().offer(&spi.to_be_bytes())),
        nonce: Some(vec![7; 32]),
        selectors: selectors(NEAR, 1).to_payloads(INITIATOR),
        ..Payloads::default()
    }
}

fn with_networks(count: usize) -> Wire {
    let mut wire = Wire::new(|_, _| {});
    for side in [NEAR, FAR] {
        wire.end(side).selectors = selectors(side, count);
    }
    wire
}

/// The far end asks for no child, and grants only the first pair of networks of each request.
fn one_pair_each(message: &mut Message) -> Fate {
    if message.sender == FAR && message.is_request(CREATE_CHILD_SA) {
        return answered(error(NO_ADDITIONAL_SAS));
    }
    if message.is_request(IKE_AUTH) || message.is_request(CREATE_CHILD_SA) {
        message.edit(|it| it.selectors.iter_mut().flatten().for_each(|all| all.truncate(1)));
    }
    Fate::Passed
}

fn delete_first_child(wire: &mut Wire, side: usize) {
    wire.end(side).children[0].lifetime.give_up();
}

#[test]
fn a_bad_request_for_a_child_gets_its_error() {
    fn with_pfs(request: &mut Payloads, sent_group: u16, public: Vec<u8>) {
        request.proposals = Some(Proposals::for_esp("aes128gcm16-ecp256").unwrap().offer(&[1; 4]));
        request.key_exchange = Some(ike::message::KeyExchange { group: sent_group, public });
    }
    type Change = fn(&mut Payloads);
    let cases: [(Change, u16); 9] = [
        (|it| *it = child_request(255), INVALID_SYNTAX),
        (|it| it.proposals.as_mut().unwrap()[0].spi.push(0), INVALID_SYNTAX),
        (|it| it.nonce = None, INVALID_SYNTAX),
        (|it| it.selectors[1] = None, INVALID_SYNTAX),
        (|it| it.selectors.reverse(), TS_UNACCEPTABLE),
        (|it| it.proposals.as_mut().unwrap()[0].transforms[0].id = 3, NO_PROPOSAL_CHOSEN),
        (|it| with_pfs(it, id::ECP_384, vec![1; 96]), INVALID_KE_PAYLOAD),
        (|it| with_pfs(it, id::ECP_256, vec![1; 64]), INVALID_SYNTAX),
        (
            |it| it.notifies.push(Notify { spi: Some(999), ..Notify::new(REKEY_SA, &[]) }),
            CHILD_SA_NOT_FOUND,
        ),
    ];
    for (index, (change, expected)) in cases.into_iter().enumerate() {
        let mut wire = Wire::joined(|_, _| {});
        let mut request = child_request(256);
        change(&mut request);
        assert_eq!(error_in(&wire.ask(NEAR, CREATE_CHILD_SA, &request)), Some(expected), "{index}");
        assert_eq!(wire.end(FAR).children_made, 1);
    }
}

#[test]
fn transport_mode_and_a_key_exchange_without_a_group_are_not_taken_up() {
    const USE_TRANSPORT_MODE: u16 = 16391;
    let mut wire = Wire::joined(|_, _| {});
    let mut request = child_request(256);
    request.notifies.push(Notify::new(USE_TRANSPORT_MODE, &[]));
    request.key_exchange = Some(ike::message::KeyExchange { group: 2, public: vec![1; 128] });
    let answer = wire.ask(NEAR, CREATE_CHILD_SA, &request);
    assert!(answer.proposals.is_some());
    assert!(answer.notifies.is_empty());
    assert!(answer.key_exchange.is_none());
}

#[test]
fn a_peer_gets_64_children_and_may_still_rekey_them() {
    let mut wire = Wire::joined(|_, _| {});
    let errors: Vec<_> = (1000..1070)
        .map(|spi| error_in(&wire.ask(NEAR, CREATE_CHILD_SA, &child_request(spi))))
        .collect();
    assert_eq!(errors, [&[None; 63][..], &[Some(NO_ADDITIONAL_SAS); 7]].concat());
    // What the peer has replaced and not deleted is bounded too.
    let mut old = 1000;
    for spi in 2000..2300 {
        let mut request = child_request(spi);
        request.notifies.push(Notify { spi: Some(old), ..Notify::new(REKEY_SA, &[]) });
        assert_eq!(error_in(&wire.ask(NEAR, CREATE_CHILD_SA, &request)), None);
        old = spi;
    }
    assert_eq!(wire.end(FAR).receiving().count(), 3 * 64);
    assert_eq!(wire.end(FAR).children.iter().filter(|it| it.lifetime.is_active()).count(), 64);
}

#[test]
fn a_granted_child_that_we_cannot_use_is_deleted() {
    fn cipher(payloads: &mut Payloads) -> &mut Transform {
        &mut payloads.proposals.as_mut().unwrap()[0].transforms[0]
    }
    type Change = fn(&mut Payloads);
    let cases: [(Change, &str); 7] = [
        (|it| cipher(it).key_bits = 192, "do not agree"),
        (|it| it.selectors.reverse(), "do not overlap"),
        (|it| it.selectors[0] = None, "malformed"),
        (|it| it.proposals.as_mut().unwrap()[0].spi = vec![0, 0, 0, 255], "malformed"),
        (|it| it.nonce = None, "malformed"),
        (|it| it.key_exchange = None, "malformed"),
        (|it| it.proposals.as_mut().unwrap()[0].transforms[1].id = id::ECP_384, "malformed"),
    ];
    for (index, (change, cause)) in cases.into_iter().enumerate() {
        // The first child has no nonce and no key exchange of its own.
        let exchanges =
            if index < 4 { &[IKE_AUTH, CREATE_CHILD_SA][..] } else { &[CREATE_CHILD_SA] };
        for &exchange in exchanges {
            let mut wire = Wire::new(|_, ike| ike.rekey_time = seconds(5));
            wire.end(FAR).settings.rekey_time = seconds(500);
            let answer = wire.catch_response(exchange);
            let granted = wire.end(FAR).children.last().unwrap().session.peer_spi;
            assert_eq!(
                wire.answer_to(&answer.edited(change)).payloads().deleted_children,
                [granted]
            );
            assert!(wire.cause(NEAR).contains(cause), "{index}: {}", wire.cause(NEAR));
            assert!(wire.end(NEAR).receiving().all(|it| it.spi != granted));
        }
    }
}

#[test]
fn a_child_carries_no_more_than_we_have_asked_for() {
    let mut wire = Wire::new(|_, _| {});
    let wider = selectors(FAR, 5).to_payloads(RESPONDER);
    let answer = wire.catch_response(IKE_AUTH).edited(|it| it.selectors = wider);
    wire.pass(&answer);
    assert_eq!(wire.end(NEAR).children[0].selectors, selectors(NEAR, 2));
}

#[test]
fn a_temporary_refusal_is_followed_by_a_pause_and_the_same_request() {
    let mut wire = with_networks(10).join();
    delete_first_child(&mut wire, NEAR);
    wire.run_with(50, refusing(TEMPORARY_FAILURE));
    let pauses = gaps(&wire.request_times(NEAR, CREATE_CHILD_SA));
    assert!(pauses[0] >= seconds(1) / 2 && pauses.last() >= Some(&seconds(8)), "{pauses:?}");
    let all = selectors(NEAR, 10).to_payloads(INITIATOR);
    assert!(wire.requests(NEAR, CREATE_CHILD_SA).all(|it| it.payloads().selectors == all));
    assert_eq!(wire.cause(NEAR), "");
}

#[test]
fn a_first_child_that_is_refused_for_now_is_asked_for_again_after_a_pause() {
    let mut wire = Wire::new(|_, _| {});
    let answer = wire.catch_response(IKE_AUTH).edited(|it| {
        it.proposals = None;
        it.notifies.push(Notify::new(TEMPORARY_FAILURE, &[]));
    });
    assert!(wire.deliver(&answer).is_empty());
    wire.run(2);
    assert_eq!(wire.children()[NEAR], 1);
}

#[test]
fn a_peer_that_wants_another_group_still_gets_one_child_for_all_networks() {
    let mut wire = with_networks(10);
    wire.end(FAR).settings.esp_proposals = Proposals::for_esp("aes128gcm16-modp2048").unwrap();
    let mut wire = wire.join();
    delete_first_child(&mut wire, FAR);
    wire.run_with(3, |it| match it.sender == FAR && it.is_request(CREATE_CHILD_SA) {
        true => answered(error(TEMPORARY_FAILURE)),
        false => Fate::Passed,
    });
    assert_eq!(wire.children(), [1, 1]);
    assert!(wire.child(NEAR).selectors.is_none());
}

#[test]
fn pairs_that_the_peer_refuses_do_not_keep_later_ones_from_their_children() {
    let mut wire = with_networks(10);
    let last_net = SelectorPair::of(&nets(NEAR, 10)[9..], &[]).to_payloads(INITIATOR)[0].clone();
    wire.run_with(70, |message| {
        let is_refused =
            message.is_request(CREATE_CHILD_SA) && message.payloads().selectors[0] != last_net;
        if is_refused { answered(error(TS_UNACCEPTABLE)) } else { one_pair_each(message) }
    });
    assert_eq!(wire.children(), [1 + 10; 2]);
    assert_eq!(wire.cause(NEAR), "the peer refuses our traffic selectors");
}

#[test]
fn networks_that_need_more_than_64_children_say_so() {
    for (count, children, cause) in
        [(8, 64, ""), (9, 64, "the networks need more than 64 child SAs")]
    {
        let mut wire = with_networks(count);
        wire.run_with(40, one_pair_each);
        assert_eq!(wire.children()[NEAR], children);
        assert_eq!(wire.cause(NEAR), cause);
    }
}

#[test]
fn a_peer_that_deletes_each_new_child_is_asked_less_and_less_often() {
    let mut wire = Wire::new(|_, _| {});
    wire.run_with(1, one_pair_each);
    for _ in 0..200 {
        // It keeps only its newest child.
        for child in wire.end(FAR).children.iter_mut().rev().skip(1) {
            child.lifetime.give_up();
        }
        wire.run_with(1, one_pair_each);
    }
    let mut rounds = wire.request_times(NEAR, CREATE_CHILD_SA);
    rounds.dedup();
    assert!(gaps(&rounds).last() >= Some(&seconds(15)), "{:?}", gaps(&rounds));
}

#[test]
fn a_peer_that_grants_only_first_children_gets_a_new_ike_sa_at_once() {
    let mut wire = Wire::joined(|_, _| {});
    wire.run(10);
    delete_first_child(&mut wire, FAR);
    wire.run_with(2, refusing(NO_ADDITIONAL_SAS));
    assert_eq!(wire.children(), [1, 1]);
    assert_eq!(wire.end(NEAR).ike_sas_made, 2);
}

#[test]
fn two_ike_sas_that_have_lost_their_children_both_make_way() {
    let mut wire = Wire::calling_each_other();
    wire.run(10);
    assert_eq!(wire.ike_sas(), [2, 2]);
    wire.end(FAR).children.iter_mut().for_each(|child| child.lifetime.give_up());
    wire.run_with(3, refusing(NO_ADDITIONAL_SAS));
    assert!(wire.children().iter().all(|&count| count > 0));
}

#[test]
fn an_ike_sa_that_never_had_a_child_makes_way_after_a_minute() {
    let mut wire = Wire::new(|_, _| {});
    wire.end(FAR).selectors = selectors(NEAR, 2);
    wire.run_with(5, refusing(NO_ADDITIONAL_SAS));
    wire.end(FAR).selectors = selectors(FAR, 2);
    wire.run_with(54, refusing(NO_ADDITIONAL_SAS));
    assert_eq!(wire.end(NEAR).ike_sas_made, 1);
    wire.run_with(2, refusing(NO_ADDITIONAL_SAS));
    assert_eq!(wire.children(), [1, 1]);
}

#[test]
fn a_burst_of_deletes_makes_one_short_pause() {
    let mut wire = with_networks(3);
    wire.run_with(2, one_pair_each);
    assert_eq!(wire.children(), [9, 9]);
    let spis: Vec<_> = wire.end(FAR).receiving().skip(1).map(|it| it.spi).collect();
    for spi in spis {
        wire.end(FAR).children.retain(|it| it.session.spi != spi);
        wire.ask(
            FAR,
            INFORMATIONAL,
            &Payloads { deleted_children: vec![spi], ..Payloads::default() },
        );
    }
    wire.run_with(3, one_pair_each);
    assert_eq!(wire.children(), [9, 9]);
}

#[test]
fn a_pair_that_is_always_refused_for_now_holds_up_neither_the_others_nor_a_new_ike_sa() {
    let refused = SelectorPair::of(&nets(NEAR, 1), &nets(FAR, 2)[1..]).to_payloads(INITIATOR);
    let fate = |message: &mut Message| {
        let is_refused =
            message.is_request(CREATE_CHILD_SA) && message.payloads().selectors == refused;
        if is_refused { answered(error(TEMPORARY_FAILURE)) } else { one_pair_each(message) }
    };
    let mut wire = Wire::new(|_, _| {});
    wire.run_with(100, fate);
    assert_eq!(wire.children(), [3, 3]);
    // The longest pause has just begun when the IKE SA ends.
    let asked = wire.requests(NEAR, CREATE_CHILD_SA).count();
    while wire.requests(NEAR, CREATE_CHILD_SA).count() == asked {
        wire.run_with(1, fate);
    }
    wire.end(NEAR).sas[0].lifetime.give_up();
    wire.run_with(3, fate);
    assert_eq!(wire.children(), [3, 3]);
}

#[test]
fn a_first_child_may_be_narrowed_and_a_refusal_shows_what_was_offered() {
    let mut wire = Wire::new(|_, _| {});
    wire.end(FAR).selectors = selectors(FAR, 1);
    wire.run(2);
    assert_eq!(wire.children(), [1, 1]);
    assert!(
        wire.end(NEAR).failure().unwrap().detail.ends_with("198.18.11.0/24 <-> 198.19.11.0/24")
    );
    // So may a later one. The pairs that are still refused keep the failure on show.
    wire.end(FAR).selectors = SelectorPair::of(&nets(FAR, 1), &["198.18.11.0/25".parse().unwrap()]);
    wire.catch(|it| it.is_response(CREATE_CHILD_SA) && it.payloads().proposals.is_some());
    wire.run(1);
    assert!(wire.children()[NEAR] >= 2);
    assert_eq!(wire.cause(NEAR), "the peer refuses our traffic selectors");
}

#[test]
fn a_pair_that_is_refused_for_now_is_asked_for_again_within_a_second() {
    let mut wire = Wire::new(|_, _| {});
    let request = wire.catch_request(IKE_AUTH).edited(|it| {
        it.selectors = selectors(NEAR, 1).to_payloads(INITIATOR);
    });
    wire.pass(&request);
    let request = wire.catch_request(CREATE_CHILD_SA);
    let refusal = wire.respond(&request, &error(TEMPORARY_FAILURE));
    wire.in_flight.extend(refusal);
    wire.run(2);
    assert_eq!(wire.children(), [4, 4]);
}

#[test]
fn a_peer_that_refuses_the_child_for_all_networks_is_asked_for_the_pairs_on_the_same_ike_sa() {
    let mut wire = Wire::joined(|_, _| {});
    delete_first_child(&mut wire, NEAR);
    wire.run_with(3, |message| {
        let is_for_all = message.is_request(CREATE_CHILD_SA)
            && message.payloads().selectors[0].as_ref().unwrap().len() > 1;
        if is_for_all { answered(error(SINGLE_PAIR_REQUIRED)) } else { one_pair_each(message) }
    });
    assert_eq!(wire.children(), [4, 4]);
    assert_eq!(wire.end(NEAR).ike_sas_made, 1);
}

#[test]
fn an_ike_sa_outlives_short_times_without_a_child() {
    let mut wire = Wire::joined(|_, _| {});
    for _ in 0..2 {
        wire.end(FAR).children.iter_mut().for_each(|child| child.lifetime.give_up());
        wire.run(70);
    }
    assert_eq!(wire.end(NEAR).ike_sas_made, 1);
}

#[test]
fn pairs_that_are_left_over_from_a_list_do_not_split_the_child_for_all_networks() {
    let mut wire = with_networks(10).join();
    delete_first_child(&mut wire, NEAR);
    // The peer deletes the new child before we have seen that the single pairs are needless.
    let answer = wire.catch(|it| it.sender == FAR && it.is_response(CREATE_CHILD_SA));
    let now = wire.now;
    wire.end(NEAR).missing.pause(now);
    wire.pass(&answer);
    wire.end(FAR).children.iter_mut().for_each(|child| child.lifetime.give_up());
    wire.run(5);
    assert!(wire.children()[NEAR] > 0);
    assert!(wire.end(NEAR).sending().all(|it| it.selectors.is_none()));
}

#[test]
fn a_peer_whose_new_children_are_all_unusable_is_not_asked_without_end() {
    let mut wire = Wire::joined(|_, _| {});
    wire.run(10);
    delete_first_child(&mut wire, NEAR);
    wire.run_with(3, |message| {
        if message.is_response(CREATE_CHILD_SA) {
            message.edit(|it| it.nonce = None);
        }
        Fate::Passed
    });
    assert!(wire.requests(NEAR, CREATE_CHILD_SA).count() <= 1 + 4);
}

#[test]
fn no_error_has_us_ask_for_a_new_child_without_end() {
    for kind in 1..=50 {
        let mut wire = Wire::joined(|_, _| {});
        delete_first_child(&mut wire, NEAR);
        wire.run_with(2, refusing(kind));
        // That is for all networks and for each pair, with each group and with none.
        assert!(wire.requests(NEAR, CREATE_CHILD_SA).count() <= (1 + 4) * (4 + 1), "{kind}");
    }
}

#[test]
fn two_ike_sas_without_a_child_do_not_split_the_networks_between_them() {
    let mut wire = Wire::calling_each_other();
    wire.run(10);
    wire.end(FAR).children.iter_mut().for_each(|child| child.lifetime.give_up());
    wire.run(3);
    assert!(wire.children()[NEAR] > 0);
    assert!(wire.end(NEAR).open_children().all(|it| it.session.selectors.is_none()));
}
