//! Fragments, segments, verdicts and caps.

mod common;
mod detector;

use common::Random;
use detector::*;
use netslice::wire::Builder;
use netslice::wire::header::Tcp;
use netslice_apps::ids::Mode;
use std::time::Duration;

const ALERT: &str = r#"alert ip any any -> any any (content:"an evil signature"; sid:1;)"#;
const DROP: &str = r#"drop ip any any -> any any (content:"an evil signature"; sid:1;)"#;
const EVIL: &str = "an evil signature";

const VARIED: &str = r#"
    alert tcp any any -> any any (content:"attack"; sid:1;)
    alert tcp any any -> any any (content:"ATTACK at"; nocase; flow:to_client,established; sid:2;)
    alert tcp-stream any any -> any any (content:"at"; depth:12; sid:3;)
    alert tcp any any -> any any (content:"dawn"; content:"at"; distance:1; within:9; sid:4;)
    alert tcp any any -> any any (content:"dawn"; content:!"attack"; within:40; sid:5;)
    alert tcp any any -> any any (content:"dawn "; endswith; sid:6;)
    alert tcp any any -> any any (pcre:"/n=\d+ (at|dawn)\b/"; sid:7;)
    alert tcp any any -> any any (content:"n="; byte_test:2,>,40,0,relative,string; sid:8;)
    alert tcp any any -> any any (content:"n="; byte_jump:2,0,relative,string; content:"a"; within:1; sid:9;)
    alert http any any -> any any (http.uri; content:"/dawn"; http.host; content:"h"; sid:10;)
    alert tcp any any -> any any (content:"key"; flowbits:set,key; noalert; sid:11;)
    alert tcp any any -> any any (content:"dawn"; flowbits:isset,key; sid:12;)
    alert tcp any any -> any any (content:"key"; content:!"dawn"; sid:13;)
    alert tcp any any -> any any (content:"key"; content:"attack"; sid:14;)
    alert tcp any any -> any any (content:"key"; isdataat:!30,relative; sid:15;)
    alert tcp-stream any any -> any any (content:"attack"; offset:2040; depth:300; sid:16;)
    alert tcp any any -> any any (content:"GET /dawn HTTP/1.1|0d 0a|Host: h|0d 0a 0d 0a|at"; sid:17;)"#;

fn message(random: &mut Random) -> Vec<u8> {
    let words = [
        "attack ",
        "at ",
        "dawn ",
        "n=12 ",
        "n=77 ",
        "key ",
        "GET /dawn HTTP/1.1\r\nHost: h\r\n\r\n",
    ];
    let word = |random: &mut Random| match random.below(9) {
        7 => ".".repeat(random.below(40) + 1),
        8 => ".".repeat(random.below(2500) + 1),
        index => words[index].into(),
    };
    (0..=random.below(30)).flat_map(|_| word(random).into_bytes()).collect()
}

/// Segments of any size, which may overlap, come twice or late, and be fragmented.
fn cut(mut connection: Connection, messages: &[Vec<u8>], random: &mut Random) -> Vec<Vec<u8>> {
    let mut frames = connection.open();
    for (turn, message) in messages.iter().enumerate() {
        let mut segments = Vec::new();
        let mut at = 0;
        let longest = [8, 100, 3000][random.below(3)];
        while at < message.len() {
            let from = at - [0, 0, random.below(at.min(50) + 1)][random.below(3)];
            at = message.len().min(at + 1 + random.below(longest));
            segments.push(connection.at(turn % 2, from as isize, &message[from..at]));
            segments.extend(
                (random.below(10) == 0).then(|| segments[random.below(segments.len())].clone()),
            );
        }
        for _ in 0..random.below(6) {
            let [one, other] = [(); 2].map(|()| random.below(segments.len()));
            segments.swap(one, other);
        }
        for segment in segments {
            match random.below(8) {
                0 => frames.extend(fragments(&segment, 8 << random.below(6)).into_iter().rev()),
                _ => frames.push(segment),
            }
        }
        connection.skip(turn % 2, message.len());
    }
    [frames, connection.close()].concat()
}

#[test]
fn alerts_do_not_depend_on_how_a_stream_is_cut() {
    let mut detector = Detector::new(VARIED);
    let mut seen = std::collections::BTreeSet::new();
    for seed in 0..400 {
        let random = &mut Random(seed);
        let messages: Vec<_> = (0..=random.below(4)).map(|_| message(random)).collect();
        let expected = detector.sids_of(Connection::new(0).all(&messages, 60_000));
        assert_eq!(
            expected.contains(&1),
            messages.iter().any(|it| it.windows(6).any(|it| it == b"attack"))
        );
        for connection in
            [Connection::new(1), Connection::between("[2001:db8::1]:2000", "[2001:db8::2]:80")]
        {
            assert_eq!(
                detector.sids_of(cut(connection, &messages, random)),
                expected,
                "seed {seed}"
            );
        }
        seen.extend(expected);
    }
    assert_eq!(seen.len(), 16, "{seen:?}");
    assert_eq!(detector.count("overlap_conflicts") + detector.count("stream_gaps"), 0);
    detector.finish();
}

#[test]
fn inline_the_packet_that_completes_a_signature_is_dropped_and_so_is_its_flow() {
    let mut detector = Detector::inline(DROP);
    for at in 1..EVIL.len() {
        for order in [[0, 1], [1, 0]] {
            let mut connection = Connection::new((2 * at + order[0]) as u16);
            assert_eq!(detector.push_all(connection.open()), 3);
            let reply = connection.at(SERVER, 0, "hello");
            assert_eq!(detector.push(1, &reply), [reply]);
            connection.skip(SERVER, 5);
            let halves = [
                connection.at(CLIENT, 0, &EVIL[..at]),
                connection.at(CLIENT, at as isize, &EVIL[at..]),
            ];
            let [first, last] = order.map(|index| halves[index].clone());
            assert_eq!(detector.push(0, &first), [first]);
            assert_eq!(
                detector.push_all([last.clone(), last, connection.at(SERVER, 0, "more")]),
                0
            );
            assert!(matches!(&detector.lines()[..], [line] if line.contains("[drop]")));
        }
    }
    assert_eq!([detector.count("rule"), detector.count("flow_blocked")], [32, 64]);
}

#[test]
fn inline_fragments_pass_unchanged_together_or_not_at_all() {
    let mut detector = Detector::inline(DROP);
    let ipv6 = |text: &str| {
        common::udp("[2001:db8::1]:1", "[2001:db8::2]:2").payload(text.as_bytes()).build()
    };
    for (evil, good) in [
        (datagram(9, EVIL), datagram(9, "nothing to see here")),
        (ipv6(EVIL), ipv6("nothing to see here")),
    ] {
        assert_eq!(detector.push_all(fragments(&evil, 8).into_iter().rev()), 0);
        let pieces = fragments(&good, 8);
        assert_eq!(
            pieces.iter().flat_map(|piece| detector.push(1, piece)).collect::<Vec<_>>(),
            pieces
        );
        assert_eq!(detector.sids(), [1]);
    }
    let [evil, good] = [EVIL, "an even signature"].map(|text| fragments(&datagram(9, text), 8));
    assert_eq!(detector.push_all([good[1].clone()].into_iter().chain(evil)), 0);
    assert_eq!(detector.count("overlap_conflict"), 5);
    detector.push(0, &good[0]);
    detector.advance(Duration::from_secs(40));
    assert_eq!(detector.count("incomplete"), 1);
}

#[test]
fn a_decoy_does_not_hide_a_signature() {
    let mut detector = Detector::new(ALERT);
    let connection = Connection::new(0);
    let frames = [
        connection.open(),
        vec![connection.at(CLIENT, 0, "x".repeat(17)), connection.at(CLIENT, 0, EVIL)],
    ]
    .concat();
    assert_eq!(
        (detector.sids_of(frames.clone()), detector.count("overlap_conflicts")),
        (vec![1], 1)
    );
    assert_eq!(Detector::inline(DROP).push_all(frames), 4);

    let mut inline = Detector::inline(DROP);
    for (port, flags, ahead) in
        [(1, Tcp::RST, 999), (2, Tcp::SYN, 999), (3, Tcp::ACK, 1 << 30), (4, Tcp::ACK, 7)]
    {
        let connection = Connection::new(port);
        let mut decoy = connection.builder(CLIENT, flags, ahead).payload(b"decoy").build();
        *decoy.last_mut().unwrap() ^= u8::from(port == 4);
        inline.push_all(
            [connection.open(), vec![connection.at(CLIENT, 0, &EVIL[..7]), decoy]].concat(),
        );
        assert_eq!(inline.push_all([connection.at(CLIENT, 7, &EVIL[7..])]), 0, "{port}");
    }
    assert_eq!(inline.count("bad_checksum"), 1);
}

#[test]
fn inline_a_client_cannot_evade_a_rule_by_forging_tcp_state() {
    let rule = DROP.replace("sid", "flow:to_server,established; sid");
    let mut detector = Detector::inline(&rule);
    let packet = |connection: &Connection, flags, ahead| connection.builder(CLIENT, flags, ahead);

    // The client answers its own SYN, to be taken for the server.
    let connection = Connection::new(0);
    let own_answer =
        packet(&connection, Tcp::SYN | Tcp::ACK, -1).sequence(connection.next[CLIENT] - 1, 501);
    detector.open(&connection);
    detector
        .push_all([packet(&connection, Tcp::SYN, 0).sequence(500, 0).build(), own_answer.build()]);
    assert_eq!(detector.push_all([connection.at(CLIENT, 0, EVIL)]), 0);

    // The client pretends to start again. Only the server can confirm that.
    detector.push_all([packet(&connection, Tcp::RST, 17).build()]);
    assert_eq!(
        detector.push_all([connection.open(), vec![connection.at(CLIENT, 0, "x")]].concat()),
        1
    );
    let mut connection = Connection { next: [1 << 20, 1 << 21], ..connection };
    let frames = [connection.open(), vec![connection.say(CLIENT, "x")]].concat();
    assert!(
        frames.iter().zip([0, 1, 0, 0]).all(|(frame, side)| detector.push(side, frame).len() == 1)
    );

    // The client sends bytes that the server will ignore, and then others in their place.
    let connection = Connection::new(1);
    detector.push_all(
        [connection.open(), vec![packet(&connection, Tcp::PSH, 0).payload(&[0; 7000]).build()]]
            .concat(),
    );
    assert_eq!(detector.push_all([connection.at(CLIENT, 0, EVIL)]), 0);
    for (port, is_acknowledged) in [(2, false), (3, true)] {
        let mut connection = Connection::new(port);
        detector.push_all([connection.open(), vec![connection.say(CLIENT, "x")]].concat());
        detector.push_all(is_acknowledged.then(|| connection.at(SERVER, 0, "")));
        assert_eq!(
            detector.push_all([connection.at(CLIENT, -1, "y")]),
            usize::from(is_acknowledged)
        );
    }

    // The client waits until its flow times out, or fills the table.
    let mut small = Detector::with(&rules(&rule), |settings| {
        settings.mode = Mode::Inline;
        settings.max_flows = 1;
    });
    assert_eq!(small.push_all([4, 5].map(|port| Connection::new(port).at(CLIENT, 0, EVIL))), 0);
}

#[test]
fn a_stream_is_picked_up_in_its_middle_and_after_a_gap() {
    let mut detector = Detector::new(ALERT);
    let mut connection = Connection::new(0);
    assert_eq!(
        detector.sids_of([
            connection.say(SERVER, &EVIL[..5]),
            connection.say(SERVER, &EVIL[5..]),
            connection.say(CLIENT, &EVIL[..5])
        ]),
        [1]
    );
    connection.skip(CLIENT, 1000);
    let after = [
        connection.say(CLIENT, &EVIL[5..]),
        connection.say(CLIENT, EVIL),
        connection.at(SERVER, 0, ""),
    ];
    assert_eq!((detector.sids_of(after), detector.count("stream_gaps")), (vec![1], 1));
    connection.skip(CLIENT, 1000);
    detector.push(0, &connection.say(CLIENT, EVIL));
    detector.finish();
    assert_eq!(detector.sids(), [1]);
}

#[test]
fn unfinished_checksums_change_no_alert() {
    let (frame, offload) =
        Connection::new(0).builder(CLIENT, Tcp::ACK, 0).payload(EVIL.as_bytes()).build_unfinished();
    assert_eq!(Detector::new(ALERT).sids_of([frame.clone()]), [1]);
    let mut strict = Detector::with(&rules(ALERT), |settings| settings.verify_checksums = true);
    assert_eq!((strict.sids_of([frame.clone()]), strict.count("bad_checksum")), (vec![], 1));
    strict.decode.push_offloaded(0, &frame, offload);
    assert_eq!(strict.sids(), [1]);
}

#[test]
fn new_rules_take_over_in_the_middle_of_a_signature() {
    let mut detector = Detector::new(
        r#"alert tcp any any -> any any (content:"an"; fast_pattern; content:"end"; sid:5;)"#,
    );
    let mut connection = Connection::new(0);
    detector.push_all([connection.open(), vec![connection.say(CLIENT, &EVIL[..9])]].concat());
    assert!(detector.ids.set_rules(&read("nonsense")).is_err());
    detector.ids.set_rules(&rules(&format!("{ALERT}\nalert tcp any any -> any any (content:\"an\"; fast_pattern; content:\"end\"; sid:5;)"))).unwrap();
    assert_eq!(
        detector.sids_of([connection.say(CLIENT, &EVIL[9..]), connection.say(CLIENT, "end")]),
        [1, 5]
    );
}

#[test]
fn scans_are_reported_once_and_busy_clients_are_not() {
    let mut detector = Detector::new(ALERT);
    let connection = |from: u16, host: u16, port: u16| {
        Connection::between(&format!("198.18.0.{from}:2000"), &format!("198.19.0.{host}:{port}"))
    };
    assert_eq!(
        detector.sids_of(
            (1..200)
                .flat_map(|n| [connection(1, 1, n).open(), connection(1, n, 443).open()].concat())
        ),
        [0; 0]
    );
    assert_eq!(detector.sids_of((1..200).map(|n| connection(2, 1, n).open().remove(0))), [1]);
    assert_eq!(detector.sids_of((1..200).map(|n| connection(3, n, 22).open().remove(0))), [3]);
    let refusal = |port| {
        Builder::icmp([198, 19, 0, 1].into(), [198, 18, 0, 1].into(), 3, 3, 0)
            .payload(&datagram(port, "")[14..])
            .build()
    };
    assert_eq!(detector.sids_of((1..200).map(refusal)), [17]);
    let flood = |n: u32| {
        Builder::tcp(
            (std::net::Ipv4Addr::from(0xc612_0000 + n), 9).into(),
            ([198, 19, 0, 1], 80).into(),
            Tcp::SYN,
        )
        .build()
    };
    detector.push_all((0..40_000).map(flood));
    assert!(detector.count("scan_table_full") > 0);
}

#[test]
fn what_passes_a_cap_is_counted_and_single_packets_are_still_inspected() {
    let mut detector = Detector::with(&rules(ALERT), |settings| {
        settings.max_flows = 100;
        settings.stream_memory = 200_000;
    });
    let connection = |n: u16| {
        Connection::between(&format!("198.18.{}.{}:2000", n / 200, n % 200), "198.19.0.1:80")
    };
    let text = ".".repeat(1000) + EVIL;
    assert_eq!(detector.sids_of((0..1000).map(|n| connection(n).at(CLIENT, 0, &text))).len(), 1000);
    assert!(detector.count("flows_full") >= 800 && detector.count("stream_memory_full") > 0);
    detector.advance(Duration::from_secs(700));
    let full = detector.count("stream_memory_full");
    assert_eq!(
        detector.sids_of((0..500).flat_map(|n| connection(n).all(&[&text], 1005))).len(),
        500
    );
    assert_eq!(detector.count("stream_memory_full"), full);

    let mut inline = Detector::inline(DROP);
    let connection = Connection::new(0);
    inline.push_all(connection.open());
    assert_eq!(inline.push_all((1..=3000).map(|n| connection.at(CLIENT, n, "x"))), 2048);
    let piece =
        |n: u16| common::patched(fragments(&datagram(9, EVIL), 8).remove(1), 18, &n.to_be_bytes());
    inline.push_all((0..5000).map(piece));
    assert!(inline.count("segments_full") > 0 && inline.count("fragments_full") >= 5000 - 4096);
    inline.finish();
}

#[test]
fn a_log_that_is_not_read_loses_counted_alerts_and_no_traffic() {
    let rule = |sid| {
        format!(
            "alert udp any any -> any any (msg:\"{}\"; content:\"x\"; sid:{sid};)\n",
            "m".repeat(400)
        )
    };
    let mut detector =
        Detector::with(&rules(&(1..=50).map(rule).collect::<String>()), |settings| {
            settings.mode = Mode::Inline
        });
    assert_eq!(detector.push_all(vec![datagram(9, "x"); 1000]), 1000);
    let lost = detector.count("log_full");
    assert!(lost > 0 && lost == detector.ids.alerts_lost());
    assert_eq!(detector.lines().len() as u64 + lost, 50_000);
}

#[test]
fn damaged_packets_leave_the_account_closed() {
    let mut detector = Detector::inline(VARIED);
    let random = &mut Random(1);
    let mut passive = Detector::new(VARIED);
    for port in 0..300 {
        for frame in cut(Connection::new(port % 4), &[message(random), message(random)], random)
            .into_iter()
            .take(200)
        {
            let frame = if random.below(4) == 0 { random.damage(frame) } else { frame };
            detector.push(0, &frame);
            passive.push(0, &frame);
        }
        passive.lines();
    }
    for mut detector in [detector, passive] {
        detector.finish();
        assert!(detector.count("alerts") > 0);
        assert_eq!(detector.count("unhandled"), 0);
    }
}
