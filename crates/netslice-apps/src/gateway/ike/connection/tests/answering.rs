//! The responder's side of the first two exchanges, and its bounds.

use super::*;
use crate::gateway::ike::proposal::{Transform, id, kind};

/// A wire whose near end says no more, and the call that it has made.
fn with_a_call(far: impl Into<Vec<Connection>>) -> (Wire, Message) {
    let mut wire = Wire::of([connection(NEAR, Some([1, 9]), |_| {})], far);
    let call = wire.catch_request(IKE_SA_INIT);
    wire.ends[NEAR].clear();
    (wire, call)
}

fn waiting() -> Connection {
    connection(FAR, None, |_| {})
}

/// A call that differs from each before it.
fn next_call(wire: &mut Wire, call: &Message, source: IpAddr) -> Message {
    wire.last_spi += 1;
    call.sent_from(source).with_header(|it| it.spis[0] = wire.last_spi.into())
}

fn with_cookie_of(answer: &Message, call: &Message) -> Option<Message> {
    let cookie = answer.payloads().notify(COOKIE)?.clone();
    Some(call.edited(|it| it.notifies.push(cookie)))
}

fn has_keys(answers: &[Message]) -> bool {
    answers.iter().any(|it| it.payloads().key_exchange.is_some())
}

/// How many of `count` calls from `source` get a key exchange, if the caller returns cookies.
fn get_keys(wire: &mut Wire, call: &Message, source: IpAddr, count: usize) -> usize {
    let mut gets_keys = |_: &usize| {
        let call = next_call(wire, call, source);
        let answers = wire.deliver(&call);
        match answers.first().and_then(|answer| with_cookie_of(answer, &call)) {
            Some(again) => has_keys(&wire.deliver(&again)),
            None => has_keys(&answers),
        }
    };
    (0..count).filter(&mut gets_keys).count()
}

/// Makes so many half-open SAs that cookies are required.
fn keep_busy(wire: &mut Wire, call: &Message) {
    get_keys(wire, call, host(200), 4);
}

fn stranger(number: u16) -> IpAddr {
    let [high, low] = number.to_be_bytes();
    [198, 19, high, low].into()
}

#[test]
fn a_call_that_is_malformed_or_too_long_gets_no_answer() {
    let (mut wire, call) = with_a_call([waiting()]);
    let padded_to = |len: usize| {
        let padding = vec![0; len - Header::LEN - call.chain.1.len() - 8];
        call.edited(|it| it.notifies.push(Notify::new(40_000, &padding)))
    };
    let ignored = [
        call.with_header(|it| it.id = 1),
        call.with_header(|it| it.is_from_initiator = false),
        call.with_header(|it| it.spis[1] = 1),
        call.with_header(|it| it.is_response = true),
        padded_to(4097),
    ];
    assert!(ignored.iter().all(|it| wire.deliver(it).is_empty()));
    assert_eq!(wire.cause(FAR), "");
    let malformed = [
        call.edited(|it| it.nonce = None),
        call.edited(|it| it.key_exchange = None),
        call.edited(|it| it.proposals = None),
    ];
    assert!(malformed.iter().all(|it| wire.deliver(it).is_empty()));
    assert!(wire.cause(FAR).contains("malformed"));
    assert!(has_keys(&wire.deliver(&padded_to(4096))));
}

#[test]
fn an_invalid_public_value_gets_no_answer_and_counts_against_the_bounds() {
    let (mut wire, call) = with_a_call([waiting()]);
    let invalid = call.edited(|it| it.key_exchange.as_mut().unwrap().public.fill(1));
    for _ in 0..4 {
        let invalid = next_call(&mut wire, &invalid, host(1));
        assert!(wire.deliver(&invalid).is_empty());
        assert!(wire.deliver(&invalid).is_empty());
    }
    assert!(wire.answer_to(&call).payloads().notify(COOKIE).is_some());
}

#[test]
fn a_call_with_another_group_is_told_the_right_one() {
    let only_ecp384 = Proposals::for_ike("aes256-sha384-ecp384").unwrap();
    let (mut wire, call) = with_a_call([connection(FAR, None, |it| it.proposals = only_ecp384)]);
    let answer = wire.answer_to(&call).payloads();
    assert_eq!(answer.notify(INVALID_KE_PAYLOAD).unwrap().data, id::ECP_384.to_be_bytes());
    assert_eq!(wire.cause(FAR), "");
}

#[test]
fn a_repeated_call_gets_the_same_answer_until_its_sender_has_authenticated() {
    let mut wire = Wire::new(|_, _| {});
    let call = wire.catch_request(IKE_SA_INIT);
    let answer = wire.answer_to(&call);
    assert_eq!(wire.answer_to(&call).bytes, answer.bytes);
    assert_ne!(wire.answer_to(&call.sent_from(host(2))).bytes, answer.bytes);
    wire.pass(&answer);
    assert!(wire.join().deliver(&call).is_empty());
}

#[test]
fn a_cookie_is_good_for_one_call_from_one_address_for_two_minutes_at_most() {
    let (mut wire, call) = with_a_call([waiting()]);
    keep_busy(&mut wire, &call);
    let proven = with_cookie_of(&wire.answer_to(&call), &call).unwrap();
    for other in [
        proven.sent_from(host(2)),
        proven.with_header(|it| it.spis[0] ^= 1),
        proven.edited(|it| it.nonce.as_mut().unwrap()[0] ^= 1),
        proven.edited(|it| it.notifies[0].data[31] ^= 1),
        proven.edited(|it| it.notifies[0].data.clear()),
    ] {
        assert!(wire.answer_to(&other).payloads().notify(COOKIE).is_some());
    }
    for is_good in [true, false] {
        wire.run(60);
        keep_busy(&mut wire, &call);
        assert_eq!(has_keys(&wire.deliver(&proven)), is_good);
    }
}

#[test]
fn half_open_sas_end_after_fifteen_seconds() {
    let (mut wire, call) = with_a_call([waiting()]);
    assert_eq!(get_keys(&mut wire, &call, host(1), 20), 4 + 8);
    wire.run(14);
    assert_eq!(get_keys(&mut wire, &call, host(1), 1), 0);
    wire.run(1);
    assert!(has_keys(&wire.deliver(&call)));
}

#[test]
fn strangers_in_one_ipv6_site_share_a_quota_but_not_with_a_configured_peer() {
    let address = |text: &str| text.parse::<IpAddr>().unwrap();
    let peer = address("2001:db8:1::1");
    let mut named = connection(FAR, None, |_| {});
    let path = Path { local: address("2001:db8::1"), remote: (peer, DEFAULT_PORT).into() };
    named.set_configured(Some(path), Time::default());
    let (mut wire, call) = with_a_call([waiting(), without_calls(named)]);
    keep_busy(&mut wire, &call);
    for (source, expected) in [("2001:db8:1::2", 8), ("2001:db8:1:7::2", 0), ("2001:db8:2::2", 8)] {
        assert_eq!(get_keys(&mut wire, &call, address(source), 10), expected, "{source}");
    }
    assert_eq!(get_keys(&mut wire, &call, peer, 10), 8);
}

#[test]
fn strangers_that_fill_the_table_lock_nobody_out_and_evict_no_configured_peer() {
    let named = without_calls(connection(FAR, Some([9, 1]), |_| {}));
    let (mut wire, call) = with_a_call([waiting(), named]);
    let first_answer = wire.answer_to(&call);
    assert_eq!(get_keys(&mut wire, &call, host(1), 7), 7);
    let filled: usize = (0..32).map(|it| get_keys(&mut wire, &call, stranger(it), 8)).sum();
    assert_eq!(filled, 256);
    // It takes places only from sources that would still have no fewer.
    assert_eq!(get_keys(&mut wire, &call, stranger(32), 8), 7);
    assert_eq!(wire.answer_to(&call).bytes, first_answer.bytes);
    assert_eq!(wire.responders[FAR].half_open_count(), 8 + 256);
}

#[test]
fn a_table_full_of_single_strangers_takes_a_configured_peer_at_once_and_others_in_turn() {
    let named = without_calls(connection(FAR, Some([9, 1]), |_| {}));
    let (mut wire, call) = with_a_call([waiting(), named]);
    let filled: usize = (0..300).map(|it| get_keys(&mut wire, &call, stranger(it), 1)).sum();
    assert_eq!(filled, 256);
    assert_eq!(get_keys(&mut wire, &call, host(1), 10), 8);
    wire.run(2);
    assert_eq!(get_keys(&mut wire, &call, stranger(300), 3), 1);
}

#[test]
fn a_flood_of_calls_that_are_refused_brings_cookies() {
    let (mut wire, call) = with_a_call([waiting()]);
    let weak = call.edited(|it| it.proposals.as_mut().unwrap().clear());
    let kinds: Vec<_> =
        (0..300).map(|_| wire.answer_to(&weak).payloads().notifies[0].kind).collect();
    assert_eq!(kinds, [&[NO_PROPOSAL_CHOSEN; 100][..], &[COOKIE; 200]].concat());
    // A caller that returns its cookie still gets no error beyond the rate, and changes no tunnel's trouble.
    wire.end(FAR).failure = None;
    let proven = with_cookie_of(&wire.answer_to(&weak), &weak).unwrap();
    assert!(wire.deliver(&proven).is_empty());
    wire.deliver(&call.with_header(|it| it.version = 0x10));
    assert_eq!(wire.cause(FAR), "");
    assert_eq!(get_keys(&mut wire, &call, host(1), 1), 1);
    wire.run(1);
    assert_eq!(error_in(&wire.answer_to(&weak).payloads()), Some(NO_PROPOSAL_CHOSEN));
}

#[test]
fn cookies_do_not_use_up_the_rate_of_errors() {
    let (mut wire, call) = with_a_call([waiting()]);
    keep_busy(&mut wire, &call);
    assert_eq!((0..200).flat_map(|_| wire.deliver(&call)).count(), 200);
    assert_eq!(wire.deliver(&call.with_header(|it| it.version = 0x30)).len(), 1);
}

#[test]
fn a_callers_failure_shows_on_the_tunnel_that_it_may_be_about_unless_that_is_up() {
    let named = [1, 2].map(|peer| without_calls(connection(FAR, Some([9, peer]), |_| {})));
    let (mut wire, call) = with_a_call(named);
    assert!(wire.deliver(&call.sent_from(host(3))).is_empty());
    wire.ends[FAR].push(waiting());
    let of_version_1 = call.with_header(|it| it.version = 0x10);
    for (source, expected) in [(2, [false, true, false]), (3, [false, false, true])] {
        wire.deliver(&of_version_1.sent_from(host(source)));
        assert_eq!([0, 1, 2].map(|it| wire.ends[FAR][it].failure.take().is_some()), expected);
    }
    let mut wire = Wire::joined(|_, _| {});
    wire.deliver(&of_version_1);
    assert_eq!(wire.cause(FAR), "");
}

#[test]
fn a_half_open_sa_has_one_try_and_takes_no_other_exchange() {
    let mut wire = Wire::new(|_, _| {});
    let proof = wire.catch_request(IKE_AUTH);
    assert!(wire.deliver(&proof.with_header(|it| it.exchange = CREATE_CHILD_SA)).is_empty());
    let guess = proof.edited(|it| it.auth.as_mut().unwrap().data[0] ^= 1);
    let refusal = wire.answer_to(&guess);
    assert_eq!(error_in(&refusal.payloads()), Some(AUTHENTICATION_FAILED));
    assert!(refusal.payloads().auth.is_none());
    assert_eq!(wire.answer_to(&proof).bytes, refusal.bytes);
    assert!(wire.deliver(&proof.with_header(|it| it.id = 2)).is_empty());
    assert_eq!(wire.ike_sas(), [0, 0]);
}

#[test]
fn a_bad_ike_auth_request_gets_its_error_and_no_sa() {
    type Change = fn(&mut Message);
    let cases: [(Change, u16); 6] = [
        (|it| it.edit(|it| it.auth = None), AUTHENTICATION_FAILED),
        (|it| it.edit(|it| it.identities[0] = Some(host(2).into())), AUTHENTICATION_FAILED),
        (|it| it.edit(|it| it.identities[1] = Some(host(8).into())), AUTHENTICATION_FAILED),
        (|it| it.edit(|it| it.identities[0] = None), INVALID_SYNTAX),
        (|it| it.set_chain((payload::AUTH, vec![0, 0, 0, 9])), INVALID_SYNTAX),
        (|it| it.set_chain((200, vec![0, 0x80, 0, 4])), UNSUPPORTED_CRITICAL_PAYLOAD),
    ];
    for (change, expected) in cases {
        let mut wire = Wire::new(|_, _| {});
        let mut request = wire.catch_request(IKE_AUTH);
        change(&mut request);
        assert_eq!(error_in(&wire.answer_to(&request).payloads()), Some(expected));
        assert!(wire.end(FAR).sas.is_empty());
    }
}

#[test]
fn groups_for_the_first_child_are_ignored_and_none_is_answered() {
    let requires_pfs = Proposals::for_esp("aes128gcm16-ecp256").unwrap();
    for (offered, expected) in [(id::ECP_384, None), (id::NONE, Some(id::NONE))] {
        let mut wire = Wire::new(|_, ike| ike.esp_proposals = requires_pfs.clone());
        let request = wire.catch_request(IKE_AUTH).edited(|it| {
            it.proposals.as_mut().unwrap()[0].transforms.push(Transform::new(kind::GROUP, offered))
        });
        let chosen = wire.answer_to(&request).payloads().proposals.unwrap().remove(0);
        assert_eq!(chosen.of_kind(kind::GROUP).next().map(|it| it.id), expected);
    }
}

#[test]
fn a_call_goes_to_the_tunnel_that_has_the_called_address() {
    let key = |number: u8| move |ike: &mut Ike| ike.psk = vec![number; 16].into();
    let far = [8, 9].map(|own| without_calls(connection(FAR, Some([own, 1]), key(own))));
    let mut wire = Wire::of([connection(NEAR, Some([1, 9]), key(9))], far);
    wire.run(1);
    assert_eq!(wire.ends[FAR][1].path().map(|path| path.local), Some(host(9)));
}

#[test]
fn a_call_goes_to_the_tunnel_that_has_the_called_identity() {
    let named = |name: &str| connection(FAR, None, |ike| ike.local_id = name.parse().ok());
    let near = connection(NEAR, Some([1, 9]), |ike| ike.remote_id = "two".parse().ok());
    let mut wire = Wire::of([near], [named("one"), named("two")]);
    let request = wire.catch_request(IKE_AUTH);
    wire.pass(&request.edited(|it| it.identities[1] = "TWO".parse().ok()));
    assert_eq!([0, 1].map(|it| wire.ends[FAR][it].sending().count()), [0, 1]);
}

/// Two tunnels wait, with these proposals. The caller is the second's peer, and offers all that there is.
fn calling_the_second_of(proposals: [&str; 2]) -> Wire {
    let waiting = |index: usize| {
        connection(FAR, None, |ike| {
            ike.proposals = Proposals::for_ike(proposals[index]).unwrap();
            ike.remote_id = Some(host([2, 1][index]).into());
        })
    };
    Wire::of([connection(NEAR, Some([1, 9]), |_| {})], [waiting(0), waiting(1)])
}

#[test]
fn a_caller_gets_algorithms_that_all_waiting_tunnels_take() {
    let mut wire =
        calling_the_second_of(["aes128-aes256-sha256-sha384-ecp256", "aes256-sha384-ecp256"]);
    wire.run(1);
    assert_eq!(wire.ends[FAR][1].sending().count(), 1);
}

#[test]
fn a_caller_that_got_another_tunnels_algorithms_is_refused_only_once() {
    let mut wire = calling_the_second_of(["aes128-sha256-ecp256", "aes256-sha384-ecp256"]);
    wire.run(1);
    assert!(wire.ends[FAR][1].failure().unwrap().cause.contains("do not agree"));
    assert_eq!(wire.ike_sas(), [0, 0]);
    wire.run(6);
    assert_eq!(wire.ends[FAR][1].sending().count(), 1);
}

#[test]
fn a_configured_peer_gets_its_own_algorithms_and_encapsulation() {
    let proposals = |text: &str| Proposals::for_ike(text).unwrap();
    let own = proposals("aes128-sha256-ecp256");
    let mut far = vec![without_calls(connection(FAR, Some([9, 1]), |ike| ike.proposals = own))];
    for others in ["aes256-sha384-ecp256", "aes256-sha384-ecp256-ecp384"] {
        far.push(connection(FAR, None, |ike| ike.proposals = proposals(others)));
    }
    far[1].forces_udp = true;
    let wire = Wire::of([connection(NEAR, Some([1, 9]), |_| {})], far).join();
    assert!(!wire.child(FAR).in_udp);
}

#[test]
fn two_callers_at_one_address_each_get_their_algorithms_in_turn() {
    let proposals = ["aes128-sha256-ecp256", "aes256-sha384-ecp256"];
    let names = ["one", "two"];
    let waiting = [0, 1].map(|index| {
        connection(FAR, None, |ike| {
            ike.proposals = Proposals::for_ike(proposals[index]).unwrap();
            ike.remote_id = names[index].parse().ok();
        })
    });
    let mut wire = Wire::of([], waiting);
    let mut call = |index: usize, seconds: u32| {
        let made = wire.ends[FAR][index].ike_sas_made;
        let near = connection(NEAR, Some([1, 9]), |ike| ike.local_id = names[index].parse().ok());
        wire.ends[NEAR] = vec![near];
        wire.run(seconds);
        wire.ends[FAR][index].ike_sas_made > made
    };
    // The first two are refused, and do not retry in time.
    assert_eq!([call(1, 1), call(0, 1), call(1, 6), call(0, 1)], [false, false, true, true]);
}

#[test]
fn a_tunnel_that_is_stopped_neither_calls_nor_answers() {
    for side in [NEAR, FAR] {
        let mut wire = Wire::new(|_, _| {});
        let request = wire.catch_request(IKE_AUTH);
        wire.act(side, |connections, _, context| connections[0].stop(context));
        wire.pass(&request);
        wire.run(1);
        wire.log.clear();
        wire.run(60);
        assert_eq!(wire.children(), [0, 0]);
        assert!(wire.log.iter().all(|it| it.sender != side));
    }
}

#[test]
fn a_caller_without_the_key_has_no_say_in_the_next_choice_of_algorithms() {
    let mut wire = calling_the_second_of(["aes128-sha256-ecp256", "aes256-sha384-ecp256"]);
    wire.end(NEAR).settings.psk = vec![1; 16].into();
    wire.run(1);
    assert_eq!(wire.ends[FAR][1].failure().unwrap().cause, "the peer has another pre-shared key");
    assert_eq!(wire.ends[FAR][1].retry_source, None);
}

#[test]
fn initial_contact_ends_the_sas_from_before_its_call_and_no_others() {
    for (is_first_contact, remaining) in [(true, 1), (false, 2)] {
        let mut wire = Wire::joined(|_, _| {});
        wire.ends[NEAR] = vec![connection(NEAR, Some([1, 9]), |_| {})];
        let request = wire.catch_request(IKE_AUTH);
        wire.pass(&request.edited(|it| it.notifies.retain(|_| is_first_contact)));
        assert_eq!(wire.ike_sas()[FAR], remaining);
        assert_eq!(wire.end(FAR).receiving().count(), remaining);
    }
    // Both ends call, and each has its own SA when the other's IKE_AUTH comes.
    let mut wire = Wire::calling_each_other();
    let late = wire.catch(|it| it.sender == NEAR && it.is_request(IKE_AUTH));
    wire.run_with(
        1,
        |it| if it.header.spis == late.header.spis { Fate::Lost } else { Fate::Passed },
    );
    assert!(late.payloads().notify(INITIAL_CONTACT).is_some());
    wire.pass(&late);
    assert_eq!(wire.ike_sas()[FAR], 2);
}

#[test]
fn only_the_last_256_calls_are_remembered() {
    let mut wire = Wire::new(|_, _| {});
    let first = wire.catch_request(IKE_SA_INIT);
    for number in 1..=257 {
        wire.run(1);
        assert!(number != 256 || wire.deliver(&first).is_empty());
        wire.ends[NEAR] = vec![connection(NEAR, Some([1, 9]), |_| {})];
    }
    assert!(has_keys(&wire.deliver(&first)));
}
