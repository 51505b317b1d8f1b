//! The inline detector against forged control packets and encapsulation.

mod common;
mod detector;

use detector::*;
use netslice::wire::header::Tcp;

const DROP: &str = r#"drop ip any any -> any any (content:"an evil signature"; sid:1;)"#;
const EVIL: &str = "an evil signature";

#[test]
fn a_repeated_handshake_does_not_unblock_a_connection() {
    let mut detector = Detector::inline(DROP);
    let connection = Connection::new(0);
    for _ in 0..3 {
        detector.open(&connection);
        assert_eq!(detector.push_all([connection.at(CLIENT, 0, EVIL)]), 0);
    }
    let connection = Connection { next: [1 << 20, 1 << 21], ..connection };
    assert_eq!(detector.open(&connection), 3);
    assert_eq!(detector.push_all([connection.at(CLIENT, 0, "grin")]), 1);
}

#[test]
fn data_that_was_dropped_before_the_syn_ack_does_not_pass_after_it() {
    let mut detector = Detector::inline(DROP);
    let old = Connection::new(0);
    detector.open(&old);
    let reset = old.builder(CLIENT, Tcp::RST, EVIL.len() as isize).build();
    assert_eq!(detector.push_all([old.at(CLIENT, 0, EVIL), reset]), 0);

    let new = Connection { next: [1 << 20, 1 << 21], ..old };
    assert_eq!(detector.push_all([new.open().remove(0), new.at(CLIENT, 0, EVIL)]), 1);
    detector.open(&new);
    assert_eq!(detector.push_all([new.at(CLIENT, 0, EVIL)]), 0);
}

#[test]
fn control_packets_from_the_wrong_port_do_not_end_inspection() {
    let mut detector = Detector::inline(DROP);
    for (port, is_answer_forged) in [(0, false), (1, true)] {
        let mut connection = Connection::new(port);
        if is_answer_forged {
            detector.push_all(connection.open());
        }
        detector.open(&connection);
        detector.push(CLIENT, &connection.say(CLIENT, &EVIL[..7]));
        let far_ack =
            connection.builder(SERVER, Tcp::ACK, 0).sequence(connection.next[SERVER], 1 << 30);
        let forged = [connection.builder(SERVER, Tcp::RST, 0), far_ack];
        detector.push_all(forged.map(|it| it.build()));
        detector.push(SERVER, &connection.builder(CLIENT, Tcp::FIN | Tcp::ACK, 0).build());
        detector.push(CLIENT, &connection.builder(SERVER, Tcp::FIN | Tcp::ACK, 0).build());
        assert_eq!(detector.push_all([connection.say(CLIENT, &EVIL[7..])]), 0);
    }
    assert_eq!(detector.count("rule"), 2);

    let connection = Connection::new(2);
    detector.open(&connection);
    assert_eq!(detector.reassemble.status().value("ids_flows"), Some(3.0));
    detector.push(SERVER, &connection.builder(SERVER, Tcp::RST, 0).build());
    assert_eq!(detector.reassemble.status().value("ids_flows"), Some(2.0));
}

#[test]
fn ports_can_be_reused_when_both_directions_arrive_on_one_port() {
    for is_other_port_active in [false, true] {
        let mut detector = Detector::inline(DROP);
        if is_other_port_active {
            detector.push(SERVER, &datagram(9, "chatter"));
        }
        for next in [[100, 500], [9_000_000, 7000]] {
            let mut connection = Connection { next, ..Connection::new(0) };
            assert_eq!(
                detector.push_all([connection.open(), vec![connection.say(CLIENT, "hi")]].concat()),
                4
            );
        }
        assert_eq!(detector.count("uninspected"), 0);
    }
}

const MPLS: [u8; 6] = [0x88, 0x47, 0, 1, 1, 64];

/// `frame` in each of the encapsulations, by its number.
fn wrapped(kind: u16, frame: &[u8]) -> Vec<u8> {
    let [high, low] = [frame[12], frame[13]];
    let ppp = if high == 8 { 0x21 } else { 0x57 };
    let headers = match kind {
        0 => &[0x91, 0, 0, 5, high, low][..],
        1 => &MPLS,
        2 => &[0x81, 0, 0, 7, 0x88, 0x64, 0x11, 0, 0, 1, 0, 34, 0, ppp],
        3 => &[0, 60, 0xaa, 0xaa, 3, 0, 0, 0, high, low],
        _ => return [&frame[..12], &MPLS, &frame[14..], b"a trailer"].concat(),
    };
    [&frame[..12], headers, &frame[14..]].concat()
}

#[test]
fn encapsulated_ip_is_inspected_as_streams_and_datagrams() {
    for (client, server) in
        [("198.18.0.1:2000", "198.19.0.1:80"), ("[2001:db8::1]:2000", "[2001:db8::2]:80")]
    {
        for kind in 0..5 {
            let mut detector = Detector::inline(DROP);
            let mut connection = Connection::between(client, server);
            let start = wrapped(kind, &connection.say(CLIENT, &EVIL[..7]));
            assert_eq!(detector.push(CLIENT, &start), [start]);
            // The receiver takes both halves for one stream, however each was carried.
            assert_eq!(detector.push_all([connection.say(CLIENT, &EVIL[7..])]), 0, "{kind}");

            let mut passed = |text: &str| {
                let whole = common::udp(client, server).payload(text.as_bytes()).build();
                detector.push_all(fragments(&whole, 16).iter().map(|it| wrapped(kind, it)))
            };
            assert_eq!([passed(EVIL), passed("nothing to see here")], [0, 2], "{kind}");
            assert_eq!(detector.sids(), [1, 1]);
        }
    }
}

#[test]
fn a_pseudowire_whose_mac_looks_like_ip_passes() {
    let mut detector = Detector::inline(DROP);
    for first in [0x45, 0x60] {
        let inner = common::patched(datagram(9, [7; 100]), 0, &[first, 0, 0, 40, 0, 40, 6]);
        let frame = [&inner[..12], &MPLS, &inner].concat();
        assert_eq!(detector.push(CLIENT, &frame), [frame]);
    }
}

#[test]
fn tunnelled_packets_keep_their_own_verdicts_when_two_replicas_interleave_them() {
    /// What the marks of a run from the second replica have more than those from the first.
    const NEXT_REPLICA: u32 = 1 << 21;
    let vxlan = |text| datagram(4789, [&[8, 0, 0, 0, 0, 0, 1, 0], &datagram(9, text)[..]].concat());
    let mut detector = Detector::inline(r#"drop udp any any -> any 9 (content:"evil"; sid:1;)"#);
    let mut decoded = |text| {
        detector.decode.push(CLIENT, &vxlan(text));
        detector.decode.take_marked(0)
    };
    let evil = decoded("evil");
    let good: Vec<_> = decoded("good").into_iter().map(|it| (it.0 + NEXT_REPLICA, it.1)).collect();
    let orphan = &evil[1];
    for (mark, frame) in [&evil[0], &good[0], &evil[1], &good[1], orphan] {
        detector.reassemble.push_with(0, frame, |frame| frame.set_mark(*mark));
    }
    assert_eq!(detector.sids(), [1]);
    assert_eq!(detector.detect.take(1), [vxlan("good")]);
    assert_eq!(detector.count("uninspected"), 1);
}
