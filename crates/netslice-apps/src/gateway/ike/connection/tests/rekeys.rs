//! Rekeys of child SAs and IKE SAs: their limits, refusals and collisions.

use super::children::child_request;
use super::*;
use crate::gateway::ike::proposal::{id, kind};
use crate::gateway::ike::{INITIATOR, RESPONDER};
use crate::gateway::sa::{LAST_SHARED_NUMBER, REKEY_PACKETS};
use crate::gateway::tunnel::MAX_REKEY_BYTES;

fn group_of(message: &Message) -> Option<u16> {
    message.payloads().key_exchange.map(|it| it.group)
}

/// Only the near end rekeys its IKE SA, within five seconds.
fn hasty(side: usize, ike: &mut Ike) {
    ike.ike_rekey_time = seconds([5, 5000][side]);
}

/// Both ends have one child, and each sends with the SPI that the other receives with.
#[track_caller]
fn assert_one_child(wire: &Wire) {
    assert_eq!(wire.children(), [1, 1]);
    assert_eq!(wire.child(NEAR).spi, wire.child(FAR).peer_spi);
}

#[test]
fn a_child_is_rekeyed_at_its_bytes_and_at_half_of_its_numbers_in_either_direction() {
    type Wear = fn(&Session);
    let cases: [Wear; 3] = [
        |it| it.outbound[3].bytes.store(it.soft_byte_limit, Relaxed),
        |it| it.outbound[1].packets.store(REKEY_PACKETS, Relaxed),
        |it| it.inbound[2].packets.store(REKEY_PACKETS, Relaxed),
    ];
    for wear in cases {
        // Even at the highest limit, one slice that sends everything does not reach its hard limit first.
        let mut wire = Wire::joined(|_, ike| ike.rekey_bytes = MAX_REKEY_BYTES);
        let old = wire.child(NEAR);
        wear(&old);
        let rekey = wire.catch_request(CREATE_CHILD_SA);
        assert_eq!(rekey.payloads().notify(REKEY_SA).unwrap().spi, Some(old.spi));
        assert_eq!(wire.children(), [1, 1]);
        wire.pass(&rekey);
        wire.run(1);
        assert_one_child(&wire);
        assert_ne!(wire.child(NEAR).spi, old.spi);
    }
}

#[test]
fn a_child_that_can_send_no_more_is_replaced_even_if_the_peer_refuses_rekeys() {
    type Wear = fn(&Session);
    let cases: [Wear; 2] = [
        |it| it.outbound[3].bytes.store(it.hard_byte_limit() - 70_000, Relaxed),
        |it| it.shared_number.as_ref().unwrap().store(LAST_SHARED_NUMBER - 1000, Relaxed),
    ];
    for wear in cases {
        let mut wire = Wire::joined(|_, _| {});
        wire.run(10);
        let old = wire.child(NEAR);
        wear(&old);
        wire.run_with(2, refusing(NO_PROPOSAL_CHOSEN));
        assert_one_child(&wire);
        assert_ne!(wire.child(NEAR).spi, old.spi);
    }
}

#[test]
fn the_responder_sends_on_the_old_child_until_the_new_one_has_brought_a_packet() {
    let mut wire = Wire::joined(|_, _| {});
    let old = wire.child(FAR).spi;
    wire.wear_child(NEAR);
    wire.catch_response(CREATE_CHILD_SA);
    wire.run_with(3, |_| Fate::Lost);
    assert_eq!(wire.child(FAR).spi, old);
    let new = Arc::clone(wire.end(FAR).receiving().last().unwrap());
    new.inbound[0].packets.store(1, Relaxed);
    wire.tick();
    assert_eq!(wire.child(FAR).spi, new.spi);
}

#[test]
fn a_child_that_is_no_rekey_waits_a_second_for_one_that_covers_it() {
    let mut wire = Wire::joined(|_, _| {});
    wire.ask(NEAR, CREATE_CHILD_SA, &child_request(999));
    assert_eq!(wire.children()[FAR], 1);
    wire.run(1);
    assert_eq!(wire.child(FAR).peer_spi, 999);
}

#[test]
fn a_replaced_child_that_the_peer_does_not_delete_is_deleted_after_thirty_seconds() {
    let mut wire = Wire::joined(|_, _| {});
    let old = wire.child(FAR);
    let mut request = child_request(999);
    request.selectors = selectors(NEAR, 2).to_payloads(INITIATOR);
    request.notifies.push(Notify { spi: Some(old.peer_spi), ..Notify::new(REKEY_SA, &[]) });
    let rekeyed = wire.now;
    for expected in [None, Some(TEMPORARY_FAILURE)] {
        assert_eq!(error_in(&wire.ask(NEAR, CREATE_CHILD_SA, &request)), expected);
    }
    let delete = wire.catch(|it| it.payloads().deleted_children == [old.spi]);
    assert_eq!(delete.time.since(rekeyed), seconds(30));
    wire.pass(&delete);
    wire.run(1);
    let answer = wire.ask(NEAR, CREATE_CHILD_SA, &request);
    assert_eq!(answer.notify(CHILD_SA_NOT_FOUND).unwrap().spi, Some(old.peer_spi));
}

#[test]
fn a_rekey_that_would_narrow_the_selectors_is_refused() {
    let mut wire = Wire::joined(|_, _| {});
    wire.wear_child(NEAR);
    let narrower = selectors(NEAR, 1).to_payloads(INITIATOR);
    let request = wire.catch_request(CREATE_CHILD_SA).edited(|it| it.selectors = narrower);
    assert_eq!(error_in(&wire.answer_to(&request).payloads()), Some(TS_UNACCEPTABLE));
    assert_eq!(wire.cause(FAR), "the peer narrows the traffic selectors in a rekey");
    assert_one_child(&wire);
}

#[test]
fn a_rekey_that_the_peer_narrows_gives_way_to_a_new_child_for_all_networks() {
    let mut wire = Wire::joined(|_, _| {});
    wire.wear_child(NEAR);
    let narrower = selectors(FAR, 1).to_payloads(RESPONDER);
    let answer = wire.catch_response(CREATE_CHILD_SA).edited(|it| it.selectors = narrower);
    wire.pass(&answer);
    assert_eq!(wire.cause(NEAR), "the peer narrows the traffic selectors in a rekey");
    wire.run(3);
    assert!(wire.children()[NEAR] > 0);
    assert!(wire.end(NEAR).sending().all(|it| it.selectors.is_none()));
    assert_eq!(wire.cause(NEAR), "");
}

#[test]
fn a_child_that_the_peer_does_not_know_is_dropped_without_a_delete_and_made_anew() {
    let mut wire = Wire::joined(|_, _| {});
    wire.wear_child(NEAR);
    wire.run_with(1, refusing(CHILD_SA_NOT_FOUND));
    assert_eq!(wire.children()[NEAR], 0);
    wire.run(1);
    assert_eq!(wire.children()[NEAR], 1);
    assert_eq!(wire.requests(NEAR, INFORMATIONAL).count(), 0);
}

#[test]
fn a_rekey_finds_the_key_exchange_of_a_peer_that_does_not_say_which_it_wants() {
    for wanted in [Some(id::MODP_2048), None] {
        let mut wire = Wire::joined(|_, _| {});
        wire.wear_child(NEAR);
        wire.run_with(1, |it| match it.is_request(CREATE_CHILD_SA) && group_of(it) != wanted {
            true => answered(error(NO_PROPOSAL_CHOSEN)),
            false => Fate::Passed,
        });
        assert_eq!(wire.end(NEAR).children_made, 2);
        assert_eq!(wire.cause(NEAR), "");
        // A request without a key exchange offers no group.
        let last = wire.requests(NEAR, CREATE_CHILD_SA).last().unwrap().payloads();
        let has_group = last.proposals.unwrap()[0].of_kind(kind::GROUP).next().is_some();
        assert_eq!(has_group, wanted.is_some());
        // A group is remembered, but going without PFS is not.
        wire.wear_child(NEAR);
        assert_eq!(group_of(&wire.catch_request(CREATE_CHILD_SA)), wanted.or(Some(id::ECP_256)));
    }
}

#[test]
fn a_rekey_tries_each_group_once_and_keeps_the_pfs_that_is_required() {
    let required = Proposals::for_esp("aes128gcm16-ecp384-ecp256,aes256gcm16-ecp384").unwrap();
    type Answer = fn(&Message) -> Payloads;
    let answers: [Answer; 2] = [
        |_| error(NO_PROPOSAL_CHOSEN),
        |it| asking_for_group(id::ECP_256 + id::ECP_384 - group_of(it).unwrap()),
    ];
    for answer in answers {
        let mut wire = Wire::joined(|_, ike| ike.esp_proposals = required.clone());
        wire.wear_child(NEAR);
        wire.run_with(
            4,
            |it| if it.header.is_response { Fate::Passed } else { answered(answer(it)) },
        );
        let groups: Vec<_> = wire.requests(NEAR, CREATE_CHILD_SA).map(group_of).collect();
        assert_eq!(groups, [Some(id::ECP_256), Some(id::ECP_384)]);
        assert_eq!(wire.cause(NEAR), "the peer accepts none of our proposals");
    }
}

#[test]
fn a_rekey_goes_straight_to_the_group_that_the_peer_asks_for() {
    let mut wire = Wire::joined(|_, _| {});
    wire.wear_child(NEAR);
    let request = wire.catch_request(CREATE_CHILD_SA);
    let answer = wire.respond(&request, &asking_for_group(id::MODP_2048)).remove(0);
    assert_eq!(group_of(&wire.answer_to(&answer)), Some(id::MODP_2048));
}

#[test]
fn a_refused_rekey_is_not_repeated_once_its_child_is_gone() {
    let mut wire = Wire::joined(|_, _| {});
    wire.wear_child(NEAR);
    let request = wire.catch_request(CREATE_CHILD_SA);
    wire.end(FAR).children[0].lifetime.give_up();
    let delete = wire.catch_request(INFORMATIONAL);
    wire.deliver(&delete);
    let answer = wire.respond(&request, &error(NO_PROPOSAL_CHOSEN)).remove(0);
    assert!(wire.deliver(&answer).is_empty());
}

#[test]
fn refused_rekeys_back_off_until_their_sas_end() {
    type Adjust = fn(&mut Ike);
    let cases: [Adjust; 2] =
        [|it| it.rekey_time = seconds(10), |it| it.ike_rekey_time = seconds(10)];
    for adjust in cases {
        for (kind, first_pause) in [(TEMPORARY_FAILURE, 1), (NO_ADDITIONAL_SAS, 10)] {
            let mut wire = Wire::new(|_, _| {});
            adjust(&mut wire.end(NEAR).settings);
            wire.run_with(70, refusing(kind));
            let pauses = gaps(&wire.request_times(NEAR, CREATE_CHILD_SA));
            let first = seconds(first_pause);
            assert!((first / 2..=first).contains(&pauses[0]), "{pauses:?}");
            let later = first.max(seconds(2));
            assert!(pauses[1..].iter().all(|it| (later / 2..=later).contains(it)), "{pauses:?}");
            assert_eq!(wire.cause(NEAR).is_empty(), kind == TEMPORARY_FAILURE);
            // An SA ends a minute after 110% of its time.
            let old = wire.child(NEAR).spi;
            wire.run_with(2, refusing(kind));
            assert!(wire.end(NEAR).sending().all(|it| it.spi != old));
        }
    }
}

/// Two rekeys whose requests have crossed.
struct Collision {
    /// By the end that has asked, like `next`.
    answers: [Message; 2],
    /// The request with which each end goes on.
    next: [Message; 2],
    /// The end whose exchange has the lowest nonce.
    loser: usize,
}

fn collide(wire: &mut Wire) -> Collision {
    wire.tick();
    let requests = [NEAR, FAR].map(|side| wire.catch(|it| it.sender == side));
    let answers = requests.each_ref().map(|request| wire.answer_to(request));
    let lowest = |side: usize| requests[side].payloads().nonce.min(answers[side].payloads().nonce);
    let loser = usize::from(lowest(FAR) < lowest(NEAR));
    let next = answers.each_ref().map(|answer| wire.answer_to(answer));
    Collision { answers, next, loser }
}

#[test]
fn of_two_child_rekeys_that_collide_the_one_with_the_lowest_nonce_is_deleted_by_its_initiator() {
    for _ in 0..8 {
        let mut wire = Wire::joined(|_, _| {});
        let old = [NEAR, FAR].map(|side| wire.child(side).spi);
        [NEAR, FAR].into_iter().for_each(|side| wire.wear_child(side));
        let Collision { answers, next, loser } = collide(&mut wire);
        let winner = 1 - loser;
        assert_eq!(next[winner].payloads().deleted_children, [old[winner]]);
        let redundant = answers[loser].payloads().proposals.unwrap().remove(0).spi;
        // Even if the loser's delete never comes, the winner takes the redundant child out of use.
        assert_eq!(
            wire.end(winner).children.iter().filter(|it| it.lifetime.is_active()).count(),
            1
        );
        wire.in_flight.extend(next);
        wire.run(1);
        assert_one_child(&wire);
        assert_ne!(wire.child(winner).spi.to_be_bytes()[..], redundant);
    }
}

#[test]
fn of_two_ike_rekeys_that_collide_the_one_with_the_lowest_nonce_is_deleted_by_its_initiator() {
    for _ in 0..8 {
        let mut wire = Wire::joined(|_, ike| ike.ike_rekey_time = seconds(100));
        let old = wire.end(NEAR).sas[0].sa.spis;
        let child = wire.child(NEAR).spi;
        wire.now += seconds(100);
        let Collision { next, loser, .. } = collide(&mut wire);
        assert!(next.iter().all(|it| it.payloads().deletes_ike_sa));
        assert_eq!(next[1 - loser].header.spis, old);
        assert_ne!(next[loser].header.spis, old);
        assert_eq!(wire.ike_sas(), [1, 1]);
        wire.in_flight.extend(next);
        wire.run(40);
        assert_eq!(wire.ike_sas(), [1, 1]);
        assert_eq!(wire.child(NEAR).spi, child);
    }
}

#[test]
fn a_rekey_of_the_ike_sa_and_one_of_a_child_refuse_each_other_for_now() {
    let mut wire = Wire::joined(hasty);
    let of_ike_sa = wire.catch_request(CREATE_CHILD_SA);
    wire.wear_child(FAR);
    let of_child = wire.catch(|it| it.sender == FAR);
    let answers = [of_ike_sa, of_child].map(|request| wire.answer_to(&request));
    assert!(answers.iter().all(|it| error_in(&it.payloads()) == Some(TEMPORARY_FAILURE)));
    wire.in_flight.extend(answers);
    wire.run(30);
    assert!(wire.end(NEAR).ike_sas_made > 1);
    assert_eq!(wire.end(NEAR).children_made, 2);
}

#[test]
fn an_ike_sa_that_has_been_replaced_makes_no_more_sas() {
    let mut wire = Wire::joined(hasty);
    let rekey = wire.catch_request(CREATE_CHILD_SA);
    wire.deliver(&rekey);
    for (offset, request) in [(1, rekey.payloads()), (2, child_request(999))] {
        let request = rekey.with_header(|it| it.id += offset).edited(|it| *it = request);
        assert_eq!(error_in(&wire.answer_to(&request).payloads()), Some(TEMPORARY_FAILURE));
    }
}

#[test]
fn a_bad_request_to_rekey_the_ike_sa_gets_its_error() {
    type Change = fn(&mut Payloads);
    let cases: [(Change, u16); 6] = [
        (|it| it.proposals.as_mut().unwrap()[0].transforms.clear(), NO_PROPOSAL_CHOSEN),
        (|it| it.key_exchange.as_mut().unwrap().group = 2, INVALID_KE_PAYLOAD),
        (|it| it.key_exchange = None, INVALID_KE_PAYLOAD),
        (|it| it.key_exchange.as_mut().unwrap().public.fill(1), INVALID_SYNTAX),
        (|it| it.proposals.as_mut().unwrap()[0].spi.fill(0), INVALID_SYNTAX),
        (|it| it.nonce = None, INVALID_SYNTAX),
    ];
    for (change, expected) in cases {
        let mut wire = Wire::joined(hasty);
        let mut request = wire.catch_request(CREATE_CHILD_SA);
        request.edit(|it| it.proposals.as_mut().unwrap().truncate(1));
        assert_eq!(error_in(&wire.answer_to(&request.edited(change)).payloads()), Some(expected));
        assert_eq!(wire.end(FAR).ike_sas_made, 1);
    }
}

#[test]
fn a_new_ike_sa_that_we_cannot_use_ends_the_old_one_too() {
    type Change = fn(&mut Payloads);
    let cases: [Change; 2] = [
        |it| it.key_exchange = None,
        |it| it.proposals.as_mut().unwrap()[0].transforms[2].id = id::ECP_384,
    ];
    for change in cases {
        let mut wire = Wire::joined(hasty);
        let answer = wire.catch_response(CREATE_CHILD_SA);
        assert!(wire.answer_to(&answer.edited(change)).payloads().deletes_ike_sa);
        assert_eq!(wire.children()[NEAR], 0);
        assert!(wire.cause(NEAR).contains("malformed"));
    }
}

#[test]
fn an_ike_rekey_may_change_the_group_and_the_prf() {
    let mut wire = Wire::joined(hasty);
    wire.end(FAR).settings.proposals = Proposals::for_ike("aes256-sha512-x25519").unwrap();
    wire.run(6);
    let groups: Vec<_> = wire.requests(NEAR, CREATE_CHILD_SA).map(group_of).collect();
    assert_eq!(groups, [Some(id::ECP_256), Some(id::CURVE_25519)]);
    assert_eq!(wire.cause(NEAR), "");
    wire.wear_child(FAR);
    wire.run(1);
    assert_eq!([wire.end(NEAR).ike_sas_made, wire.end(NEAR).children_made], [2, 2]);
}

#[test]
fn a_peer_that_rekeys_without_end_leaves_at_most_sixteen_ike_sas() {
    let mut wire =
        Wire::joined(|side, ike| ike.ike_rekey_time = [Control::TICK, seconds(5000)][side]);
    wire.run(4);
    assert!(wire.end(FAR).ike_sas_made > 30);
    assert_eq!(wire.end(FAR).sas.len(), 16);
    assert_eq!(wire.end(FAR).children_made, 1);
}

#[test]
fn an_ike_sa_has_no_say_over_the_children_of_another() {
    let mut wire = Wire::calling_each_other();
    wire.run(2);
    let own_family = wire.end(NEAR).sas[0].family;
    let other = wire.end(NEAR).children.iter().find(|it| it.family != own_family);
    let other = Arc::clone(&other.unwrap().session);
    let delete = Payloads { deleted_children: vec![other.spi], ..Payloads::default() };
    assert!(wire.ask(NEAR, INFORMATIONAL, &delete).deleted_children.is_empty());
    let mut rekey = child_request(999);
    rekey.notifies.push(Notify { spi: Some(other.spi), ..Notify::new(REKEY_SA, &[]) });
    assert_eq!(error_in(&wire.ask(NEAR, CREATE_CHILD_SA, &rekey)), Some(CHILD_SA_NOT_FOUND));
    // Our own rekey and delete go by the right SA too.
    other.outbound[0].bytes.store(other.soft_byte_limit, Relaxed);
    wire.run(1);
    assert_eq!(wire.end(FAR).children_made, 3);
    assert_eq!(wire.end(FAR).open_children().count(), 2);
    assert_eq!(wire.children(), [2, 2]);
    // The children of an SA end with it, and no others.
    wire.end(NEAR).sas[0].lifetime.give_up();
    wire.run(1);
    assert_eq!(wire.children(), [1, 1]);
}

#[test]
fn an_ike_sa_is_rekeyed_at_half_of_its_message_ids_and_never_takes_the_last() {
    let at_id = |id: u32| {
        let mut wire = Wire::joined(|_, _| {});
        wire.end(NEAR).sas[0].sa.own_id = id;
        wire.end(FAR).sas[0].sa.peer_id = id;
        wire
    };
    let mut wire = at_id(u32::MAX / 2);
    wire.tick();
    assert!([NEAR, FAR].iter().all(|&side| wire.requests(side, CREATE_CHILD_SA).count() == 1));
    let mut wire = at_id(u32::MAX);
    let last = wire.request(NEAR, INFORMATIONAL, &Payloads::default());
    assert!(wire.deliver(&last).is_empty());
}

#[test]
fn rekeys_of_different_children_that_cross_are_no_collision() {
    for _ in 0..8 {
        let mut wire = Wire::joined(|_, _| {});
        let request = wire.act(NEAR, |connections, _, context| {
            connections[0].ask_for_child(0, selectors(NEAR, 1), None, context)
        });
        wire.in_flight.extend(request);
        wire.run(2);
        for side in [NEAR, FAR] {
            let child = &wire.end(side).children[side].session;
            child.outbound[0].bytes.store(child.soft_byte_limit, Relaxed);
        }
        let Collision { next, .. } = collide(&mut wire);
        wire.in_flight.extend(next);
        wire.run(1);
        assert_eq!(wire.children(), [2, 2]);
        assert_eq!(wire.end(NEAR).children_made, 4);
    }
}

#[test]
fn no_exchange_begins_on_the_peers_new_ike_sa_while_our_own_rekey_is_open() {
    let mut wire = Wire::joined(|_, ike| ike.ike_rekey_time = seconds(100));
    wire.now += seconds(100);
    wire.tick();
    wire.catch(|it| it.sender == NEAR);
    let theirs = wire.catch(|it| it.sender == FAR);
    wire.deliver(&theirs);
    wire.wear_child(NEAR);
    wire.log.clear();
    wire.run_with(2, |_| Fate::Lost);
    assert!(wire.log.iter().all(|it| it.header.spis == theirs.header.spis));
}
