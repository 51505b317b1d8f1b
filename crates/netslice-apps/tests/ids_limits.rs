//! The inline detector at its limits: nothing uninspected passes, and no host starves the others.

mod common;
mod detector;

use detector::*;
use netslice::Health;
use netslice::wire::Builder;
use netslice_apps::ids::{Mode, Settings};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

const DROP: &str = r#"drop tcp any any -> any any (content:"an evil signature"; sid:1;)"#;
const START: &str = "an evil ";
const END: &str = "signature";
const SERVER_END: &str = "198.19.0.1:80";

fn inline(text: &str, change: impl FnOnce(&mut Settings)) -> Detector {
    Detector::with(&rules(text), |settings| {
        settings.mode = Mode::Inline;
        change(settings);
    })
}

/// Makes the handshake, with each packet from its own side.
#[track_caller]
fn connect(detector: &mut Detector, mut connection: Connection, greeting: &str) -> Connection {
    for (frame, side) in connection.open().iter().zip([CLIENT, SERVER, CLIENT]) {
        assert_eq!(detector.push(side, frame).len(), 1);
    }
    assert!(passes(detector, &mut connection, greeting));
    connection
}

fn passes(detector: &mut Detector, connection: &mut Connection, text: &str) -> bool {
    let segments = text.as_bytes().chunks(1400);
    segments
        .map(|bytes| connection.say(CLIENT, bytes))
        .all(|it| detector.push(CLIENT, &it).len() == 1)
}

fn from(client: SocketAddr) -> Connection {
    let server = if client.is_ipv6() { "[2001:db8:1::1]:80" } else { SERVER_END };
    Connection::between(&client.to_string(), server)
}

/// A different host for each of 65,536 numbers, and then further ports.
fn stranger(number: u32) -> SocketAddr {
    (Ipv4Addr::from(0xc612_0000 + number % 65_536), 20_000 + (number / 65_536) as u16).into()
}

fn reasons(detector: &mut Detector) -> String {
    format!("{:?}", detector.detect.status().degradations)
}

#[test]
fn half_a_million_one_packet_flows_hide_no_signature_and_cut_no_connection() {
    let mut detector = inline(DROP, |settings| settings.max_flows = Settings::default().max_flows);
    let mut old: Vec<_> =
        (0..200).map(|port| connect(&mut detector, Connection::new(port), START)).collect();
    let flood = (0..500_000).map(|number| match number % 3 {
        0 => Builder::udp(stranger(number), SERVER_END.parse().unwrap()).build(),
        1 => from(stranger(number)).open().remove(0),
        _ => from(stranger(number)).say(CLIENT, "x"),
    });
    assert_eq!(detector.push_all(flood), 500_000);
    assert_eq!(detector.reassemble.status().value("ids_flows"), Some(400_000.0));
    assert!(reasons(&mut detector).contains("flow table is full"));

    old.extend((200..400).map(|port| connect(&mut detector, Connection::new(port), START)));
    for pair in old.chunks_mut(2) {
        assert!(!passes(&mut detector, &mut pair[0], END));
        assert!(passes(&mut detector, &mut pair[1], "grin"));
    }
    assert_eq!([detector.count("rule"), detector.count("uninspected")], [200, 0]);
    detector.advance(Duration::from_secs(31));
    assert_eq!(detector.detect.status().health(), Health::Healthy);
}

#[test]
fn a_host_that_fills_a_table_evicts_only_its_own_connections() {
    let ipv4 = |n: u16| SocketAddr::from(([198, 18, 9, 9], 2000 + n));
    let ipv6 = |n: u16| SocketAddr::from((Ipv6Addr::new(0x2001, 0xdb8, 9, 0, 0, 0, 0, n), 2000));
    let long_start = ".".repeat(1000) + START;
    for (hog, stream_memory, limit) in [
        (&ipv4 as &dyn Fn(u16) -> SocketAddr, 1 << 30, "flows_full"),
        (&ipv6, 1 << 30, "flows_full"),
        (&ipv4, 2 << 20, "stream_memory_full"),
    ] {
        let mut detector = inline(DROP, |settings| settings.stream_memory = stream_memory);
        let mut others: Vec<_> =
            (0..50).map(|n| connect(&mut detector, from(stranger(n)), START)).collect();
        detector.advance(Duration::from_secs(1));
        let mut own: Vec<_> =
            (0..6000).map(|n| connect(&mut detector, from(hog(n)), &long_start)).collect();
        assert!(detector.count(limit) > 0);
        assert!(own.iter_mut().all(|connection| !passes(&mut detector, connection, END)));
        assert!(detector.count("uninspected") >= 4000);
        assert!(others.iter_mut().all(|connection| passes(&mut detector, connection, "grin")));
        detector.finish();
        assert_eq!(detector.detect.status().value("ids_stream_bytes"), Some(0.0));
    }
}

#[test]
fn an_evicted_connection_goes_on_only_if_the_detector_fails_open() {
    for fail_open in [false, true] {
        let mut detector = inline(DROP, |settings| {
            settings.max_flows = 10;
            settings.fail_open = fail_open;
        });
        let mut connection = connect(&mut detector, Connection::new(0), START);
        detector.advance(Duration::from_secs(1));
        for port in 1..2000 {
            connect(&mut detector, Connection::new(port), "x");
        }
        // The server would ignore this SYN, and the SYN-ACK does not come from its side.
        detector.push_all(connection.open());
        assert_eq!(passes(&mut detector, &mut connection, END), fail_open);
        connect(
            &mut detector,
            Connection { next: [1 << 20, 1 << 21], ..connection },
            "a new connection",
        );
    }
}

#[test]
fn waiting_in_the_middle_of_a_signature_does_not_hide_it() {
    let mut detector = inline(DROP, |_| {});
    let [mut evil, mut benign, mut blocked] =
        [0, 1, 2].map(|port| connect(&mut detector, Connection::new(port), START));
    let last = blocked.say(CLIENT, END);
    assert!(detector.push(CLIENT, &last).is_empty());
    detector.advance(Duration::from_secs(3 * 3600));
    assert!(!passes(&mut detector, &mut evil, END));
    assert!(passes(&mut detector, &mut benign, "grin"));
    assert!(detector.push(CLIENT, &last).is_empty());
}

#[test]
fn a_stream_that_gets_no_memory_is_dropped() {
    for fail_open in [false, true] {
        let mut detector = inline(DROP, |settings| {
            settings.stream_memory = 100;
            settings.fail_open = fail_open;
        });
        let mut connection = connect(&mut detector, Connection::new(0), "");
        let passed = [START, END].map(|text| passes(&mut detector, &mut connection, text));
        assert_eq!(passed, [fail_open; 2]);
    }
}

#[test]
fn a_head_that_is_too_long_is_dropped_where_a_drop_rule_could_have_matched() {
    let by_flowbit = r#"alert http any any -> any 80 (http.user_agent; content:"evil"; flowbits:set,b; sid:1;)
        drop tcp any any -> any any (content:"|0d 0a 0d 0a|"; flowbits:isset,b; sid:2;)"#;
    let direct = r#"drop http any any -> any 80 (http.user_agent; content:"evil"; sid:1;)"#;
    let long = "c".repeat(33_000);
    let cookie = format!("GET / HTTP/1.1\r\nCookie: {long}\r\nUser-Agent: evil\r\n\r\n");
    let target = format!("GET /{long} HTTP/1.1\r\nUser-Agent: evil\r\n\r\n");
    for (rule, text, is_passed) in [
        (direct, &cookie, false),
        (direct, &target, false),
        (by_flowbit, &cookie, false),
        (direct, &long, true),
        (&direct.replace("80", "8080"), &cookie, true),
        (&direct.replace("drop", "alert"), &cookie, true),
    ] {
        let mut detector = inline(rule, |_| {});
        let mut connection = connect(&mut detector, Connection::new(0), "");
        assert_eq!(
            passes(&mut detector, &mut connection, text),
            is_passed,
            "{rule} {}",
            &text[..20]
        );
        assert_eq!(detector.count("uninspected"), u64::from(!is_passed));
        assert_eq!(reasons(&mut detector).contains("too long"), *text != long);
    }
}

#[test]
fn a_name_behind_other_dns_questions_does_not_pass() {
    let mut detector =
        inline(r#"drop dns any any -> any any (dns.query; content:"evil"; sid:1;)"#, |_| {});
    let query = |harmless: usize, last: &[u8; 4]| {
        let header = [0, 1, 1, 0, 0, harmless as u8 + 1, 0, 0, 0, 0, 0, 0];
        [&header[..], &b"\x01a\0\0\x01\0\x01".repeat(harmless), b"\x04", last, b"\0\0\x01\0\x01"]
            .concat()
    };
    let passed =
        [query(31, b"good"), query(32, b"evil")].map(|it| detector.push_all([datagram(53, it)]));
    assert_eq!(passed, [1, 0]);
    for (port, message, passed) in [(2000, query(0, b"good"), 1), (2001, query(1, b"evil"), 0)] {
        let mut connection = Connection::between(&format!("198.18.0.1:{port}"), "198.19.0.1:53");
        let framed = [&(message.len() as u16).to_be_bytes(), &message[..]].concat();
        assert_eq!(detector.push_all([connection.say(CLIENT, framed)]), passed);
    }
}

#[test]
fn a_drop_rule_that_runs_out_of_steps_drops() {
    let steps = r#"content:"a"; byte_extract:1,0,v,relative; content:"a"; distance:0; byte_test:1,=,0,0,relative;"#;
    for (action, passed) in [("drop", 0), ("alert", 1)] {
        let mut detector =
            inline(&format!("{action} udp any any -> any any ({steps} sid:77;)"), |_| {});
        assert_eq!(detector.push_all([datagram(9, "abac".repeat(350))]), passed);
        assert_eq!(detector.count("rules_given_up"), 1);
        assert!(reasons(&mut detector).contains("sid 77"));
    }
}

#[test]
fn a_download_of_zeros_exhausts_no_rule_and_hides_no_match() {
    for after in [
        "byte_test:4,>,1000,0,relative;",
        r#"content:"|01|"; distance:2; within:1;"#,
        r#"content:"|00|"; within:500; content:"|00|"; distance:0; content:"|01|"; within:1;"#,
        r#"byte_jump:1,0,relative; content:"|01|"; distance:0;"#,
        r#"content:!"|02|"; within:2; byte_test:1,=,1,0,relative;"#,
        r#"pcre:"/^\x01/R";"#,
    ] {
        let rule =
            format!(r#"drop ip any any -> any any (content:"|00 00 00 00|"; {after} sid:1;)"#);
        let mut detector = inline(&rule, |_| {});
        let mut connection = connect(&mut detector, Connection::new(0), "");
        assert!(passes(&mut detector, &mut connection, &"\0".repeat(20_000)), "{after}");
        assert_eq!(detector.push_all([datagram(9, [0; 1400])]), 1, "{after}");
        assert!(!passes(&mut detector, &mut connection, "\x01\x01\x01\x01"), "{after}");
        assert_eq!([detector.count("rule"), detector.count("rules_given_up")], [1, 0], "{after}");
    }
}

#[test]
fn a_flood_that_answers_itself_from_one_port_evicts_no_connection() {
    let mut detector = inline(DROP, |_| {});
    let mut real: Vec<_> =
        (0..50).map(|n| connect(&mut detector, Connection::new(n), "hi")).collect();
    detector.advance(Duration::from_secs(1));
    for number in 2..10_000 {
        let mut connection = from(stranger(number));
        detector.push_all([connection.say(CLIENT, "x"), connection.at(SERVER, 0, "")]);
    }
    assert!(detector.count("flows_full") > 0);
    assert!(real.iter_mut().all(|connection| passes(&mut detector, connection, "more")));
}

#[test]
fn health_is_degraded_while_a_connection_with_lost_state_is_dropped() {
    let mut detector = inline(DROP, |settings| settings.max_flows = 10);
    let mut connection = connect(&mut detector, Connection::new(0), START);
    detector.advance(Duration::from_secs(1));
    for port in 1..2000 {
        let mut other = connect(&mut detector, Connection::new(port), "x");
        if port > 1900 {
            for (frame, side) in other.close().iter().zip([CLIENT, SERVER]) {
                detector.push(side, frame);
            }
        }
    }
    detector.advance(Duration::from_secs(31));
    assert_eq!(detector.detect.status().health(), Health::Healthy);
    assert!(!passes(&mut detector, &mut connection, "grin"));
    assert!(reasons(&mut detector).contains("could not be inspected"));
}

#[test]
fn a_full_table_of_thresholds_still_counts_a_new_host() {
    let rule =
        "drop udp any any -> any any (detection_filter:track by_src, count 3, seconds 60; sid:1;)";
    let mut detector = inline(rule, |_| {});
    let attempt = |host: Ipv6Addr| {
        Builder::udp((host, 1).into(), "[2001:db8:1::1]:9".parse().unwrap()).build()
    };
    let host = |n: u32| Ipv6Addr::new(0x2001, 0xdb8, (n >> 16) as u16, n as u16, 0, 0, 0, 1);
    detector.push_all((0..90_000).map(|n| attempt(host(n))));
    assert!(detector.count("threshold_table_full") > 0);
    assert_eq!(detector.push_all(vec![attempt(host(1 << 20)); 10]), 3);
}

#[test]
fn a_full_table_of_scans_still_shows_a_new_one() {
    let mut detector = Detector::new(DROP);
    detector.push_all((0..60_000).map(|n| from(stranger(n)).open().remove(0)));
    assert!(detector.count("scan_table_full") > 0);
    let probe = |port| {
        Connection::between("198.19.9.9:2000", &format!("198.19.0.1:{port}")).open().remove(0)
    };
    assert_eq!(detector.sids_of((1..100).map(probe)), [1]);
}

fn stray_fragment(source: SocketAddr, id: u16) -> Vec<u8> {
    let whole = Builder::udp(source, SERVER_END.parse().unwrap()).payload(&[0; 32]).build();
    common::patched(fragments(&whole, 8).remove(1), 18, &id.to_be_bytes())
}

#[test]
fn stray_fragments_block_nobody_else() {
    let pieces = fragments(&datagram(9, "nothing to see here"), 8);
    let hog = |id| stray_fragment(stranger(999), id);
    let mut detector = inline(DROP, |_| {});
    detector.push(CLIENT, &pieces[0]);
    detector.advance(Duration::from_secs(1));
    assert_eq!(detector.push_all((0..5000).map(hog)), 0);
    assert_eq!(detector.push_all(pieces[1..].to_vec()), pieces.len());
    assert_eq!(detector.push_all(pieces.clone()), pieces.len());
    assert!(reasons(&mut detector).contains("fragments"));

    detector.advance(Duration::from_secs(1));
    detector.push_all((2..10_000).map(|n| stray_fragment(stranger(n), 1)));
    detector.advance(Duration::from_secs(1));
    assert_eq!(detector.push_all(pieces.clone()), pieces.len());
    detector.finish();

    let mut open = inline(DROP, |settings| settings.fail_open = true);
    let passed = open.push_all((0..5000).map(hog));
    assert!(passed > 0 && passed as u64 == open.count("fragments_full"));
}

#[test]
fn a_host_with_many_gaps_leaves_room_for_the_early_segments_of_others() {
    let mut detector = inline(DROP, |_| {});
    let mut hogs: Vec<_> =
        (0..8).map(|port| connect(&mut detector, Connection::new(port), "")).collect();
    for connection in &hogs {
        detector.push_all((1..=2000).map(|ahead| connection.at(CLIENT, ahead, "x")));
    }
    assert!(detector.count("segments_full") > 8000);
    let sends_out_of_order = |detector: &mut Detector, host| {
        let connection = connect(detector, from(stranger(host)), "");
        detector.push_all((0..100).rev().map(|ahead| connection.at(CLIENT, ahead, "x"))) == 100
    };
    assert!(sends_out_of_order(&mut detector, 2));
    // A gap that is filled in time costs the heavy host nothing but repeats.
    assert!(passes(&mut detector, &mut hogs[0], "x"));

    // Gaps that are never filled give way, from however many hosts they are.
    for host in 10..30 {
        let connection = connect(&mut detector, from(stranger(host)), "");
        detector.push_all((1..=1000).map(|ahead| connection.at(CLIENT, ahead, "x")));
        hogs.push(connection);
    }
    detector.advance(Duration::from_secs(6));
    assert!(sends_out_of_order(&mut detector, 3));
    assert!(hogs[1..].iter_mut().any(|connection| !passes(&mut detector, connection, "x")));
    detector.finish();
}

#[test]
fn a_tunnel_over_ipv6_without_udp_checksums_passes() {
    let mut frame = common::udp("[2001:db8::1]:1", "[2001:db8::2]:4789").payload(&[8; 30]).build();
    frame[60..62].fill(0);
    assert_eq!(inline(DROP, |_| {}).push_all([frame]), 1);
}

#[test]
fn a_reload_may_remove_a_drop_rule_but_not_lose_one_to_an_error() {
    let setter = r#"alert tcp any any -> any any (content:"key"; flowbits:set,key; sid:2;)"#;
    let tester = r#"drop tcp any any -> any any (content:"lock"; flowbits:isset,key; sid:3;)"#;
    let unsupported = r#"drop tcp any any -> any any (lua:old.lua; sid:4;)"#;
    let file = [unsupported, setter, tester, DROP].join("\n");
    let new_drop = DROP.replace("sid:1", "sid:5");
    let start = || Detector::with(&read(&file), |settings| settings.mode = Mode::Inline);
    let blocks = |detector: &mut Detector| {
        let mut connection = connect(detector, Connection::new(0), START);
        !passes(detector, &mut connection, END)
    };
    assert!(reasons(&mut start()).contains("1 drop rules are skipped"));

    for broken in [
        file.replace("content:\"an", "contnet:\"an"),
        file.replace(DROP, &DROP.replace("drop", "dorp")),
        file.replace("sid:1;", "sid:l;"),
        file.replace("sid:3;)\n", "sid:3;) "),
        file.replace("sid:2;)\n", "sid:2;) "),
        file.replace("content:\"key", "contnet:\"key"),
        file.replace(DROP, &DROP.replace("any any ->", "$NOWHERE any ->")),
        file[..unsupported.len() + 20].to_owned() + "\n" + DROP,
        format!("{}\n{file}", DROP.replace("drop", "alert")),
        format!("{file}\n{}", new_drop.replace(";)", ";")),
        format!("{file}\n{}", new_drop.replace("\";", "\"")),
        format!("{file}\n{}", new_drop.replace("content:", "content ")),
        format!("{file}\n{}", new_drop.replace("-> any any", "-> any")),
        format!("{file}\n{} {new_drop}", setter.replace("sid:2", "sid:6")),
        format!("ipvar HOME_NET\n{file}"),
    ] {
        let mut detector = start();
        let error = detector.ids.set_rules(&read(&broken)).expect_err(&broken).to_string();
        assert!(error.contains("test.rules:"), "{error}");
        assert!(blocks(&mut detector) && reasons(&mut detector).contains("not reloaded"));
        let answer = detector.detect.command_json(&["rules"]).unwrap();
        assert_eq!(answer["drop_loaded"], 2);
        assert_eq!(answer["reload_error"], error);
    }
    for (changed, still_blocks) in [
        (format!("\n\n{file}\nalert tcp any any -> any any (lua:new.lua; sid:9;)"), true),
        (format!("{file}\n{DROP}"), true),
        (file.replace(DROP, &format!("# {DROP}")), false),
        (file.replace(DROP, &DROP.replace("drop", "alert")), false),
        (format!("{file}\n{}", DROP.replace("drop", "alert").replace("sid", "rev:2; sid")), false),
    ] {
        let mut detector = start();
        detector.ids.set_rules(&read(&changed)).expect(&changed);
        assert_eq!(blocks(&mut detector), still_blocks, "{changed}");
    }
}

#[test]
fn a_reload_skips_a_new_drop_rule_that_is_only_unsupported() {
    let feed = [
        DROP,
        r#"drop http any any -> any any (filestore; content:"q"; sid:2;)"#,
        r#"drop tcp any any -> any any (pcre:"/(a)\g1"b/"; sid:3;)"#,
        r#"drop dcerpc any any -> any any (content:"q"; sid:4;)"#,
        r#"reject tcp any any -> any any (content:"q"; sid:5;)"#,
        r#"alert udp any any -> any any (content:"news"; sid:6;)"#,
    ];
    for mode in [Mode::Inline, Mode::Watch] {
        let mut detector = Detector::with(&rules(DROP), |settings| settings.mode = mode);
        detector.ids.set_rules(&read(&feed.join("\n"))).unwrap();
        assert_eq!(detector.sids_of([datagram(9, "news")]), [6]);
        let is_degraded = reasons(&mut detector).contains("4 drop rules are skipped");
        assert_eq!(is_degraded, mode == Mode::Inline);
    }
}
