//! Message IDs, malformed messages, deletes and liveness on an IKE SA that stands.

use super::*;

fn deleting(spi: u32) -> Payloads {
    Payloads { deleted_children: vec![spi], ..Payloads::default() }
}

#[test]
fn only_the_next_request_is_taken_and_only_the_last_is_answered_again() {
    let mut wire = Wire::joined(|_, _| {});
    let first = wire.request(NEAR, INFORMATIONAL, &Payloads::default());
    let mut damaged = first.clone();
    *damaged.bytes.as_mut().unwrap().last_mut().unwrap() ^= 1;
    assert!(wire.deliver(&damaged).is_empty());
    assert!(wire.deliver(&first.with_header(|it| it.id += 1)).is_empty());
    let answer = wire.answer_to(&first);
    assert_eq!(wire.answer_to(&first).bytes, answer.bytes);
    assert!(wire.deliver(&damaged).is_empty());
    assert!(wire.deliver(&first.with_header(|it| it.is_response = true)).is_empty());
    wire.pass(&answer);
    wire.ask(NEAR, INFORMATIONAL, &Payloads::default());
    assert!(wire.deliver(&first).is_empty());
}

#[test]
fn a_message_that_is_reflected_to_its_sender_is_ignored() {
    let mut wire = Wire::joined(|_, _| {});
    let farewell = Payloads { deletes_ike_sa: true, ..Payloads::default() };
    let mut reflected = wire.request(FAR, INFORMATIONAL, &farewell).with_header(|it| it.id = 2);
    reflected.sender = NEAR;
    assert!(wire.deliver(&reflected).is_empty());
    assert_eq!(wire.ike_sas(), [1, 1]);
}

#[test]
fn a_response_needs_the_id_and_the_exchange_of_the_open_request() {
    let mut wire = Wire::joined(|_, _| {});
    let answer = wire.catch(|it| it.sender == FAR && it.is_response(INFORMATIONAL));
    for (message, is_taken) in [
        (answer.with_header(|it| it.id += 1), false),
        (answer.with_header(|it| it.id -= 1), false),
        (answer.with_header(|it| it.exchange = CREATE_CHILD_SA), false),
        (answer, true),
    ] {
        wire.deliver(&message);
        assert_eq!(wire.end(NEAR).sas[0].sa.waiting_since().is_none(), is_taken);
    }
}

#[test]
fn a_malformed_request_gets_invalid_syntax_and_ends_the_sa() {
    for (exchange, chain) in [
        (INFORMATIONAL, (payload::NOTIFY, vec![0, 0, 0, 5, 0])),
        (CREATE_CHILD_SA, (payload::NONE, vec![])),
        (IKE_AUTH, (payload::NONE, vec![])),
    ] {
        let mut wire = Wire::joined(|_, _| {});
        let mut request = wire.request(NEAR, exchange, &Payloads::default());
        request.set_chain(chain);
        assert_eq!(error_in(&wire.answer_to(&request).payloads()), Some(INVALID_SYNTAX));
        assert_eq!(wire.children()[FAR], 0);
        assert!(wire.cause(FAR).contains("malformed"));
    }
}

#[test]
fn an_unknown_critical_payload_fails_its_request_also_in_the_clear() {
    const REFUSED: Option<u16> = Some(UNSUPPORTED_CRITICAL_PAYLOAD);
    for (flags, expected) in [(payload::CRITICAL, REFUSED), (0, None)] {
        for is_in_clear in [false, true] {
            let mut wire = Wire::joined(|_, _| {});
            let mut request = wire.request(NEAR, INFORMATIONAL, &Payloads::default());
            if is_in_clear {
                request.bytes = Some(wire.encrypt(&request, Some([200, flags])));
            } else {
                request.set_chain((200, vec![0, flags, 0, 4]));
            }
            assert_eq!(error_in(&wire.answer_to(&request).payloads()), expected);
            assert_eq!(wire.children(), [1, 1]);
        }
    }
}

#[test]
fn a_malformed_response_or_invalid_syntax_ends_the_sa() {
    let unreadable = (payload::NOTIFY, vec![0, 0, 0, 5, 0]);
    // Only a peer that has not sent the error needs to be told.
    for (chain, deletes) in [(unreadable, 1), (error(INVALID_SYNTAX).write(INFORMATIONAL), 0)] {
        let mut wire = Wire::joined(|_, _| {});
        let mut answer = wire.catch(|it| it.sender == FAR && it.is_response(INFORMATIONAL));
        answer.set_chain(chain);
        let sent = wire.deliver(&answer);
        assert_eq!(sent.iter().filter(|it| it.payloads().deletes_ike_sa).count(), deletes);
        assert_eq!(wire.children()[NEAR], 0);
        assert_ne!(wire.cause(NEAR), "");
    }
}

#[test]
fn three_errors_in_a_request_end_the_sa_without_a_delete() {
    for (kind, remaining) in [
        (AUTHENTICATION_FAILED, 0),
        (INVALID_SYNTAX, 0),
        (UNSUPPORTED_CRITICAL_PAYLOAD, 0),
        (NO_PROPOSAL_CHOSEN, 1),
    ] {
        let mut wire = Wire::joined(|_, _| {});
        wire.ask(NEAR, INFORMATIONAL, &error(kind));
        assert_eq!(wire.children()[FAR], remaining, "{kind}");
    }
}

#[test]
fn a_delete_is_answered_with_the_other_half_and_the_child_receives_a_little_longer() {
    let mut wire = Wire::joined(|_, _| {});
    let child = wire.child(NEAR);
    assert!(wire.ask(NEAR, INFORMATIONAL, &deleting(child.peer_spi)).deleted_children.is_empty());
    let request = deleting(child.spi);
    assert_eq!(wire.ask(NEAR, INFORMATIONAL, &request).deleted_children, [child.peer_spi]);
    assert_eq!(wire.children()[FAR], 0);
    assert!(wire.ask(NEAR, INFORMATIONAL, &request).deleted_children.is_empty());
    for (seconds, receives) in [(4, true), (1, false)] {
        wire.run(seconds);
        assert_eq!(wire.end(FAR).receiving().any(|it| it.spi == child.peer_spi), receives);
    }
}

#[test]
fn deletes_that_cross_are_answered_with_nothing() {
    let mut wire = Wire::joined(|_, _| {});
    for side in [NEAR, FAR] {
        wire.end(side).children[0].lifetime.give_up();
    }
    for request in [(); 2].map(|()| wire.catch_request(INFORMATIONAL)) {
        assert_eq!(request.payloads().deleted_children.len(), 1);
        assert!(wire.answer_to(&request).payloads().deleted_children.is_empty());
    }
}

#[test]
fn a_tunnel_that_stops_during_an_exchange_sends_its_delete_after_it() {
    let mut wire = Wire::joined(|_, _| {});
    let check = wire.catch(|it| it.sender == NEAR);
    assert!(wire.act(NEAR, |connections, _, context| connections[0].stop(context)).is_empty());
    wire.pass(&check);
    assert!(wire.end(NEAR).has_open_sa());
    wire.run(1);
    assert!(!wire.end(NEAR).has_open_sa());
    assert_eq!(wire.children(), [0, 0]);
    wire.run(5);
    assert!(wire.ends.iter().all(|end| end[0].sas.is_empty()));
}

/// Runs with an authentic ESP packet for the near end in each second.
fn run_with_traffic(wire: &mut Wire, seconds: u32, mut fate: impl FnMut(&mut Message) -> Fate) {
    let child = wire.child(NEAR);
    for _ in 0..seconds {
        child.inbound[2].packets.fetch_add(1, Relaxed);
        wire.run_with(1, &mut fate);
    }
}

#[test]
fn a_peer_is_asked_whether_it_lives_only_when_it_is_quiet() {
    let mut wire = Wire::joined(|side, ike| ike.liveness_timeout = seconds([30, 3000][side]));
    run_with_traffic(&mut wire, 60, |_| Fate::Passed);
    assert!(wire.log.is_empty());
    wire.run(35);
    assert_eq!(gaps(&wire.request_times(NEAR, INFORMATIONAL)), [seconds(10); 2]);
}

#[test]
fn a_request_that_is_never_answered_ends_the_sa_in_spite_of_traffic() {
    let mut wire = Wire::joined(|_, _| {});
    wire.wear_child(NEAR);
    run_with_traffic(&mut wire, 59, |_| Fate::Lost);
    assert_eq!(wire.children()[NEAR], 1);
    assert!(!wire.ends[NEAR][0].is_silent(wire.now));
    let pauses = gaps(&wire.request_times(NEAR, CREATE_CHILD_SA));
    assert_eq!(pauses.iter().max(), Some(&seconds(5)));
    run_with_traffic(&mut wire, 2, |_| Fate::Lost);
    assert_eq!(wire.children()[NEAR], 0);
    assert_eq!(wire.cause(NEAR), "the peer has stopped answering");
}

#[test]
fn a_step_of_the_clock_does_not_end_an_sa_before_its_peer_could_answer() {
    let mut wire = Wire::joined(|_, _| {});
    wire.now += seconds(100);
    wire.run_with(9, |_| Fate::Lost);
    assert!(!wire.ends[NEAR][0].is_silent(wire.now));
    wire.run(10);
    assert_eq!(wire.end(NEAR).ike_sas_made, 1);
    assert_eq!(wire.children(), [1, 1]);
}

#[test]
fn a_failure_that_does_not_recur_is_forgotten_once_the_tunnel_carries_traffic() {
    let mut wire = Wire::joined(|_, _| {});
    wire.wear_child(NEAR);
    wire.run_with(1, refusing(TS_UNACCEPTABLE));
    assert_eq!(wire.cause(NEAR), "the peer refuses our traffic selectors");
    wire.run(11);
    assert_eq!(wire.cause(NEAR), "");

    let mut unacceptable = wire.requests(NEAR, CREATE_CHILD_SA).last().unwrap().payloads();
    unacceptable.notifies.clear();
    unacceptable.proposals = Some(Vec::new());
    wire.ask(NEAR, CREATE_CHILD_SA, &unacceptable);
    wire.run(119);
    assert_eq!(wire.cause(FAR), "the proposals for ESP do not agree");
    wire.run(2);
    assert_eq!(wire.cause(FAR), "");
}

#[test]
fn the_peers_own_checks_show_that_it_lives_and_so_does_a_response_from_any_port() {
    let mut wire = Wire::joined(|side, ike| ike.liveness_timeout = seconds([30, 15][side]));
    wire.run(60);
    assert_eq!(wire.requests(NEAR, INFORMATIONAL).count(), 0);
    wire.log.clear();
    wire.run_with(20, |message| {
        if message.header.is_response {
            message.ends.local.set_port(7);
        }
        Fate::Passed
    });
    assert_eq!(gaps(&wire.request_times(FAR, INFORMATIONAL)), [seconds(5); 3]);
}

#[test]
fn a_spare_sa_that_dies_is_no_failure_and_is_not_kept_alive_by_the_others_traffic() {
    let mut wire = Wire::calling_each_other();
    wire.run(2);
    let family = wire.end(NEAR).children.last().unwrap().family;
    let spare = wire.end(NEAR).sas.iter().find(|it| it.family != family).unwrap().sa.spis;
    run_with_traffic(&mut wire, 32, |it| {
        if it.header.spis == spare { Fate::Lost } else { Fate::Passed }
    });
    assert_eq!(wire.ike_sas(), [1, 1]);
    assert_eq!(wire.cause(NEAR), "");
    // Nothing more is sent on it.
    wire.log.clear();
    wire.run(10);
    assert!(wire.log.iter().all(|it| it.header.spis != spare));
}

#[test]
fn an_ordinary_delete_is_no_failure_at_the_peer() {
    let mut wire = Wire::joined(|_, _| {});
    let delete = wire.act(NEAR, |connections, _, context| connections[0].stop(context)).remove(0);
    wire.pass(&delete);
    assert_eq!((wire.children()[FAR], wire.cause(FAR)), (0, ""));
}

#[test]
fn a_pause_doubles_only_while_failures_follow_each_other() {
    let mut backoff = super::super::backoff::Backoff::up_to(seconds(8));
    let mut now = Time::default();
    for (delay, longest) in [(100, 1), (1, 2), (2, 4), (4, 8), (8, 8), (16, 1)] {
        now += seconds(delay);
        backoff.pause(seconds(1), now);
        assert!(backoff.is_over(now + seconds(longest)));
        assert!(!backoff.is_over(now + seconds(longest) / 2));
    }
}

#[test]
fn a_request_is_not_repeated_once_the_peer_has_deleted_its_sa() {
    let mut wire = Wire::joined(|_, _| {});
    wire.wear_child(FAR);
    wire.catch_request(CREATE_CHILD_SA);
    let delete = wire.act(NEAR, |connections, _, context| connections[0].stop(context)).remove(0);
    wire.deliver(&delete);
    assert_eq!(wire.children()[FAR], 0);
    wire.run_with(4, |_| Fate::Lost);
    assert_eq!(wire.requests(FAR, CREATE_CHILD_SA).count(), 1);
}

#[test]
fn authentic_messages_with_any_byte_changed_cause_no_panic_no_loop_and_no_lasting_harm() {
    for seed in 1..=20u64 {
        let mut state = seed;
        let mut below = |limit: usize| {
            state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            (state >> 33) as usize % limit
        };
        let mut wire = Wire::new(|_, ike| {
            ike.rekey_time = seconds(2);
            ike.ike_rekey_time = seconds(3);
        });
        wire.run_with(100, |message| {
            let (first, mut chain) = message.chain.clone();
            if below(4) == 0 && !chain.is_empty() {
                let at = below(chain.len());
                chain[at] ^= 1 << below(8);
                message.set_chain((first, chain));
            }
            Fate::Passed
        });
        wire.run(200);
        assert!(wire.children().iter().all(|&count| count > 0), "{seed}");
    }
}
