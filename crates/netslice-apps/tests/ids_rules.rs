//! The language of the rules.

mod detector;

use base64::prelude::*;
use detector::*;
use flate2::Compression;
use flate2::write::GzEncoder;
use netslice::wire::Builder;
use netslice::wire::header::Tcp;
use netslice_apps::ids::{Format, Ids, Rules, Settings};
use std::io::Write;
use std::time::Duration;

/// Each has options, messages that match them, and messages that do not.
type Case<'a> = (&'a str, &'a [&'a str], &'a [&'a str]);

#[track_caller]
fn check(cases: &[Case], forms: impl Fn(u16, &str) -> Vec<Vec<Vec<u8>>>) {
    check_on("ip", cases, forms);
}

#[track_caller]
fn check_on(protocol: &str, cases: &[Case], forms: impl Fn(u16, &str) -> Vec<Vec<Vec<u8>>>) {
    let mut detector = Detector::new("alert ip any any -> any any (sid:1;)");
    for &(options, matching, others) in cases {
        detector
            .ids
            .set_rules(&rules(&format!("alert {protocol} any any -> any any ({options} sid:1;)")))
            .unwrap();
        for (text, port) in matching.iter().chain(others).zip(0..) {
            for (form, frames) in forms(port, text).into_iter().enumerate() {
                assert_eq!(
                    detector.sids_of(frames).len(),
                    usize::from(matching.contains(text)),
                    "{options} on {text:?}, form {form}"
                );
            }
        }
    }
    assert_eq!(detector.count("rules_given_up"), 0);
}

fn in_segments(port: u16, message: impl AsRef<[u8]>) -> Vec<Vec<Vec<u8>>> {
    [1400, 3, 1].map(|each| Connection::new(port).all(&[&message], each)).into()
}

#[test]
fn payload_keywords_hold_in_a_datagram_and_in_a_stream() {
    let cases: &[Case] = &[
        (r#"content:"abcd";"#, &["abcd", "xxabcdxx abcd"], &["abc", "ABCD"]),
        (r#"content:"aB"; nocase;"#, &["xAb"], &["a b"]),
        (r#"content:"ab"; offset:2;"#, &["..ab", "ab.ab"], &[".ab."]),
        (r#"content:"ab"; depth:3;"#, &["ab", ".ab."], &["..ab"]),
        (r#"content:"ab"; offset:2; depth:3;"#, &["..ab", "...ab"], &[".ab", "....ab"]),
        (r#"content:"a"; content:"b"; distance:2;"#, &["a..b", "ab.b"], &["a.b", "b..a"]),
        (r#"content:"a"; content:"bc"; within:3;"#, &["a.bc", "a....abc"], &["a..bc"]),
        (r#"content:"a"; content:"b"; distance:1; within:2;"#, &["a.b", "a..b"], &["ab", "a...b"]),
        (r#"content:"cd"; content:"ab"; distance:-4; within:2;"#, &[".abcd"], &["ab.cd"]),
        (r#"content:"aaaa"; content:"ab"; nocase; distance:0;"#, &["aaaaaaB"], &[&"a".repeat(300)]),
        (r#"content:"ab"; startswith;"#, &["ab."], &[".ab"]),
        (r#"content:"ab"; endswith;"#, &["ab.ab"], &["ab."]),
        (r#"content:"long one"; content:"b"; fast_pattern;"#, &["b long one"], &["long one"]),
        (
            r#"content:"0123456789abcdefghijklmnopqrstuvwxyz";"#,
            &["0123456789abcdefghijklmnopqrstuvwxyz"],
            &["_123456789abcdefghijklmnopqrstuvwxyz"],
        ),
        (r#"content:"a"; content:!"b";"#, &["a.."], &["a.b", "b.a"]),
        (r#"content:"a"; content:!"b"; within:2;"#, &["a..b", "a"], &["a.b"]),
        (r#"pcre:"/^a\d+[^x]$/i";"#, &["A12y", "a1y\n"], &[".a1y", "a1x", "a1yy"]),
        (r#"content:"k="; pcre:"/^[0-9]{3}/R";"#, &["k=x k=123"], &["k=x123"]),
        (r#"pcre:"/a.b/s";"#, &["a\nb"], &["ab"]),
        (r#"pcre:"/^b/m";"#, &["a\nb"], &["ab"]),
        (r#"content:"a"; pcre:!"/b+c/";"#, &["abb"], &["abbc"]),
        (r#"pcre:"/(a+)+b/";"#, &["aab"], &[&"a".repeat(200)]),
        ("byte_test:2,=,0x4142,1;", &[".AB"], &[".BA", ".A"]),
        ("byte_test:2,=,0x4142,0,little;", &["BA"], &["AB"]),
        (r#"content:"n"; byte_test:3,>,100,0,relative,string,dec;"#, &["n101"], &["n100", "nxyz"]),
        ("byte_test:1,!&,0x20,0;", &["A"], &["a"]),
        ("byte_test:1,=,4,0,bitmask 0xf0;", &["A"], &["a"]),
        (r#"byte_jump:1,0; content:"x"; within:1;"#, &["\x02..x"], &["\x02.x.", "\x09x"]),
        (
            r#"byte_jump:1,0,multiplier 2,align,from_beginning; content:"x"; within:1;"#,
            &["\x01...x"],
            &["\x01.x.."],
        ),
        (r#"byte_extract:1,0,n; content:"x"; distance:n; within:1;"#, &["\x01.x"], &["\x02.x."]),
        ("byte_extract:1,0,n; byte_test:1,=,n,1;", &["aa"], &["ab"]),
        ("isdataat:3;", &["abcd"], &["abc"]),
        (r#"content:"a"; isdataat:!1,relative;"#, &["..a"], &["a."]),
        (r#"pcre:"/(a.)\1/";"#, &["abab"], &["abac"]),
        (r#"pcre:"/(?<!x)ab/";"#, &["yab"], &["xab"]),
        (
            r#"content:"k="; base64_decode:relative; base64_data; content:"evil";"#,
            &["k=ZXZpbA=="],
            &["k=Z29vZA==", "k=evil"],
        ),
    ];
    check_on("tcp-stream", cases, |port, text| in_segments(port, text));
    check_on("udp", cases, |_, text| vec![vec![datagram(9, text)]]);
}

#[test]
fn a_placed_content_is_also_tried_on_each_packet() {
    let mut detector = Detector::new(
        r#"alert tcp any any -> any any (content:"ab"; startswith; sid:1;)
           alert tcp-stream any any -> any any (content:"ab"; startswith; sid:2;)"#,
    );
    assert_eq!(detector.sids_of(Connection::new(0).all(&["...ab."], 3)), [1]);
    assert!(detector.sids_of(Connection::new(1).all(&["...ab."], 4)).is_empty());
}

#[test]
fn a_body_is_decoded_and_inspected_up_to_its_limit() {
    const LIMIT: usize = 100 << 10;
    let mut detector =
        Detector::new(r#"alert http any any -> any any (file.data; content:"evil"; sid:1;)"#);
    for (port, before, expected) in
        [(0, 0, 1), (1, LIMIT - 4, 1), (2, LIMIT - 3, 0), (3, 20 << 20, 0)]
    {
        let mut packer = GzEncoder::new(Vec::new(), Compression::fast());
        packer.write_all(&[&vec![0; before][..], b"evil"].concat()).unwrap();
        let mut response =
            b"HTTP/1.1 200 OK\r\nContent-Encoding: gzip\r\nTransfer-Encoding: chunked\r\n\r\n"
                .to_vec();
        for chunk in packer.finish().unwrap().chunks(7).chain([&[][..]]) {
            response.extend([format!("{:x}\r\n", chunk.len()).as_bytes(), chunk, b"\r\n"].concat());
        }
        let messages = [&b"GET / HTTP/1.1\r\n\r\n"[..], &response];
        let sids = detector.sids_of(Connection::new(port).all(&messages, 1400));
        assert_eq!(sids.len(), expected, "after {before} bytes");
    }
    assert!(detector.count("bodies_cut") >= 2);
}

#[test]
fn tunnels_are_opened_up_to_their_limit() {
    let rule = r#"drop udp any any -> any 9 (content:"evil"; sid:1;)"#;
    let nested = |depth: usize, text: &str| {
        let vxlan =
            |inner: Vec<u8>, _| datagram(4789, [&[8, 0, 0, 0, 0, 0, 1, 0], &inner[..]].concat());
        (0..depth).fold(datagram(9, text), vxlan)
    };
    let mut passive = Detector::new(rule);
    let mut inline = Detector::inline(rule);
    for depth in 0..=8 {
        assert_eq!(passive.sids_of([nested(depth, "evil")]), [1], "{depth}");
        assert_eq!(inline.push(CLIENT, &nested(depth, "good")), [nested(depth, "good")], "{depth}");
        assert!(inline.push(CLIENT, &nested(depth, "evil")).is_empty(), "{depth}");
    }
    assert!(passive.sids_of([nested(9, "evil")]).is_empty());
    assert_eq!(passive.count("tunnels_too_deep"), 1);
    assert!(inline.push(CLIENT, &nested(9, "evil")).is_empty());
}

#[test]
fn http_has_its_buffers_in_both_spellings() {
    let request = |line: &str, headers: &str| format!("{line} HTTP/1.1\r\n{headers}\r\n");
    let usual = &*request(
        "GET /a/./b/../%63?q=%41",
        "HOST: Web.Example:8080\r\nUser-Agent: curl/8\r\nCookie: id=1\r\n",
    );
    let other = &*request("POST /GET", "X-Note: /a/c web.example curl/ id=1\r\n");
    let after_body = &*(request("PUT /", "Content-Length: 5\r\n") + "GET /" + usual);
    let after_chunks =
        &*(request("PUT /", "Transfer-Encoding: chunked\r\n") + "3\r\nabc\r\n0\r\n\r\n" + usual);
    let in_body = &*(request("PUT /", &format!("Content-Length: {}\r\n", usual.len())) + usual);
    let cases: &[Case] = &[
        (r#"http.method; content:"GET";"#, &[usual, after_body, after_chunks], &[other, in_body]),
        (r#"content:"GET"; http_method;"#, &[usual], &[other]),
        (r#"http.uri; content:"/a/c?q=A"; startswith; endswith;"#, &[usual], &[other]),
        (r#"uricontent:"/a/c";"#, &[usual], &[other]),
        (r#"pcre:"/^\/a\/c/U";"#, &[usual], &[other]),
        (r#"content:"../%63"; http_raw_uri;"#, &[usual], &[other]),
        ("urilen:8;", &[usual], &[other]),
        (
            r#"http.host; content:"web.example"; bsize:11;"#,
            &[usual, "GET http://web.example/ HTTP/1.0\n\n"],
            &[other],
        ),
        (r#"http.user_agent; content:"curl/"; depth:5;"#, &[usual], &[other]),
        (r#"http.header; content:"X-Note: "; content:"curl"; distance:0;"#, &[other], &[usual]),
        (r#"http.header; content:!"User-Agent";"#, &[other], &[usual, "not HTTP\r\n\r\n"]),
        (r#"http.header_names; content:"|0d 0a|X-Note|0d 0a 0d 0a|";"#, &[other], &[usual]),
        (r#"http.host; dotprefix; content:".web.example"; startswith;"#, &[usual], &[other]),
        (r#"http.request_line; content:"POST /GET HTTP/1.1";"#, &[other], &[usual]),
        (r#"http.request_body; content:"abc"; bsize:3;"#, &[after_chunks], &[after_body]),
        (r#"content:"id=1"; http_cookie;"#, &[usual], &[other]),
        (r#"http.method; content:"PUT"; pkt_data; content:"abc";"#, &[after_chunks], &[after_body]),
    ];
    check(cases, |port, text| in_segments(port, text));
}

fn counted(width: usize, bytes: &[u8]) -> Vec<u8> {
    [&bytes.len().to_be_bytes()[8 - width..], bytes].concat()
}

#[test]
fn dns_queries_and_tls_server_names_are_read() {
    let cases = [
        r#"dns.query; content:".example"; endswith;"#,
        r#"tls.sni; content:".example"; endswith;"#,
    ];
    check(&[(cases[0], &["bad.example"], &["bad.example.org"])], |port, name| {
        let labels: Vec<_> =
            name.split('.').flat_map(|label| counted(1, label.as_bytes())).collect();
        let query = [&[0, 1, 1, 0, 0, 1, 0, 0, 0, 0, 0, 0], &labels[..], &[0, 0, 1, 0, 1]].concat();
        let connection =
            Connection::between(&format!("198.18.0.1:{}", 2000 + port), "198.19.0.1:53");
        vec![vec![datagram(53, &query)], connection.all(&[counted(2, &query)], 1)]
    });
    check(&[(cases[1], &["bad.example"], &["bad.example.org", "late.example"])], |port, name| {
        let list = counted(2, &[&[0], &counted(2, name.as_bytes())[..]].concat());
        let extensions = counted(2, &[&[0, 10, 0, 1, 0, 0, 0], &counted(2, &list)[..]].concat());
        let hello = [&[3; 34][..], &[0, 0, 2, 0x13, 1, 1, 0], &extensions].concat();
        let mut hello = [&[1], &counted(3, &hello)[..]].concat();
        // A name after the greeting's end is none.
        hello[3] -= if name.starts_with("late") { 20 } else { 0 };
        let records = |each| {
            hello
                .chunks(each)
                .flat_map(|it| [&[22, 3, 1], &counted(2, it)[..]].concat())
                .collect::<Vec<_>>()
        };
        [in_segments(port, records(1000)), in_segments(port, records(7))].concat()
    });
}

#[test]
fn single_packets_are_tested() {
    let mut detector = Detector::new(
        "alert udp any any -> any any (dsize:2<>5; sid:1;)
         alert ip any any -> any any (ttl:<3; sid:2;)
         alert icmp any any -> any any (itype:8; icode:>0; sid:3;)
         alert tcp any any -> any any (flags:SF,CE; sid:4;)
         alert tcp any any -> any any (flags:U+; sid:5;)",
    );
    let icmp = |code| Builder::icmp([198, 18, 0, 1].into(), [198, 19, 0, 1].into(), 8, code, 0);
    let tcp = |flags| Connection::new(0).builder(CLIENT, flags, 0).build();
    assert_eq!(detector.sids_of([2, 3, 4, 5].map(|len| datagram(9, vec![0; len]))), [1, 1]);
    assert_eq!(
        detector.sids_of([icmp(0).ttl(3), icmp(0).ttl(2), icmp(1)].map(|it| it.build())),
        [2, 3]
    );
    assert_eq!(detector.sids_of([0x03, 0xc3, 0x13, 0x02, 0x30].map(tcp)), [4, 4, 5]);
}

#[test]
fn flow_flowbits_and_pass_follow_the_conversation() {
    let mut detector = Detector::new(
        r#"alert tcp any any -> any any (flow:to_server,established; content:"word"; sid:1;)
           alert tcp any any -> any any (flow:from_server; content:"word"; sid:2;)
           alert tcp any any -> any any (content:"USER"; flowbits:set,in; flowbits:noalert; sid:3;)
           alert tcp any any -> any any (content:"QUIT"; flowbits:unset,in; noalert; sid:4;)
           alert tcp any any -> any any (content:"230"; depth:3; flowbits:isset,in; sid:5;)
           alert tcp any any -> any any (content:"230"; depth:3; flowbits:isnotset,in; sid:6;)
           pass tcp any any -> any any (content:"friend"; sid:7;)
           alert tcp any any -> any any (content:"DELE"; flowbits:isset,in; sid:8;)
           alert http any any -> any any (content:"GET"; dsize:>9; sid:9;)"#,
    );
    let cases: [(&[&str], &[u32]); 7] = [
        (&["DELE", "USER", "-"], &[]),
        (&["-", "USER", "DELE"], &[8]),
        (&["word"], &[1]),
        (&["-", "word", "-", "word"], &[2]),
        (&["USER", "230", "QUIT", "230"], &[5, 6]),
        (&["-", "230"], &[6]),
        (&["friend", "word"], &[]),
    ];
    for (messages, expected) in cases {
        assert_eq!(detector.sids_of(Connection::new(0).all(messages, 2)), expected, "{messages:?}");
    }
    assert_eq!(detector.sids_of(Connection::new(0).all(&["GET / HTTP/1.0\r\n\r\n"], 99)), [9]);
    let connection = Connection::new(1);
    assert_eq!(
        detector
            .sids_of([
                connection.builder(CLIENT, Tcp::SYN, -1).build(),
                connection.at(CLIENT, 0, "word")
            ])
            .len(),
        0
    );
}

#[test]
fn thresholds_count_in_their_period() {
    let kinds = [
        "threshold:type limit,",
        "threshold:type threshold,",
        "threshold:type both,",
        "detection_filter:",
    ];
    for (kind, expected) in kinds.into_iter().zip([3, 2, 1, 5]) {
        let mut detector = Detector::new(&format!(
            r#"alert udp any any -> any any (content:"x"; {kind} track by_src, count 3, seconds 10; sid:1;)"#
        ));
        let stranger = Builder::udp(([198, 18, 0, 2], 1).into(), ([198, 19, 0, 1], 9).into())
            .payload(b"x")
            .build();
        for frame in [datagram(9, "x"), stranger] {
            assert_eq!(detector.sids_of(vec![frame; 8]).len(), expected, "{kind}");
        }
        detector.advance(Duration::from_secs(11));
        assert_eq!(detector.sids_of(vec![datagram(9, "x"); 8]).len(), expected, "{kind}");
    }
}

#[test]
fn continued_lines_escapes_and_nested_variables() {
    let mut rules = Rules::with_variables([
        ("HOME_NET", "[198.18.0.0/16,![198.18.1.0/24,$LAB]]"),
        ("LAB", "198.18.2.2"),
    ])
    .unwrap();
    let file = r#"ipvar HOME_NET 10.0.0.0/8
        portvar WEB [80,8000:8100,!8080]
        alert udp $HOME_NET any -> $EXTERNAL_NET $WEB ( \
            msg:"a\; \"b\" (c)"; \
            content:"\;\"\\|3B 7c|"; content:!"no"; pcre:!"/x\;y/"; sid:1;)
        alert udp 2001:db8::/32 7 <> any !:1023 (sid:2;)"#;
    rules.add_rules("test.rules", file);
    assert_eq!(rules.to_string(), "2 loaded, 0 skipped");
    let mut detector = Detector::with(&rules, |_| {});
    let mut lines = |from: &str, to: &str, more: &str| {
        let payload = format!(r#";"\;|{more}"#);
        detector.push(
            0,
            &Builder::udp(from.parse().unwrap(), to.parse().unwrap())
                .payload(payload.as_bytes())
                .build(),
        );
        detector.lines()
    };
    assert!(
        lines("198.18.0.1:1", "198.19.0.1:80", "")[0]
            .contains(r#"[1:1:0] a; \"b\" (c) [Priority: 3] {UDP}"#)
    );
    for (from, to, more, expected) in [
        ("198.18.2.1:1", "198.18.1.1:8100", "", 1),
        ("198.18.2.2:1", "198.19.0.1:80", "", 0),
        ("198.18.1.9:1", "198.19.0.1:80", "", 0),
        ("198.18.0.1:1", "198.18.0.2:80", "", 0),
        ("198.18.0.1:1", "198.19.0.1:8080", "", 0),
        ("198.18.0.1:1", "198.19.0.1:80", "no", 0),
        ("198.18.0.1:1", "198.19.0.1:80", "x;y", 0),
        ("[2001:db8::1]:1024", "[2001:db8::2]:7", "", 1),
        ("[2001:db8::1]:7", "[2001:db8::2]:1023", "", 0),
    ] {
        assert_eq!(lines(from, to, more).len(), expected, "{from} {to} {more}");
    }
    assert!(Rules::with_variables([("A", "$B"), ("B", "$A")]).is_err());
}

#[test]
fn a_rule_is_used_whole_or_reported() {
    let unsupported = [
        "filestore;",
        "filestore;",
        "filestore;",
        "lua:x;",
        "lua:y;",
        r#"pcre:"/(a)\g1/";"#,
        "flow:sideways;",
    ];
    let rule = |sid: usize| {
        format!(
            "alert udp any any -> any any (content:\"x\"; {} sid:{sid};)\n",
            unsupported.get(sid - 1).unwrap_or(&"")
        )
    };
    let rules = read(&(1..=100).map(rule).collect::<String>());
    let report = rules.to_string();
    let starts = [
        "93 loaded, 7 skipped",
        "3  filestore, as in test.rules:1:",
        "2  lua",
        "1  flow",
        "1  pcre",
    ];
    assert!(
        report
            .lines()
            .map(str::trim)
            .zip(starts)
            .filter(|(line, start)| line.starts_with(start))
            .count()
            == 5,
        "{report}"
    );
    assert_eq!(Detector::with(&rules, |_| {}).sids_of([datagram(9, "x")]), Vec::from_iter(8..=100));
    assert!(Ids::new(&read(&rule(1)), Settings::default()).is_err());

    for options in [
        r#"content:"a" content:"b";"#,
        r#"content:"|4|";"#,
        r#"content:"abc"; depth:2;"#,
        r#"content:"a"; depth:2; within:3;"#,
        "nocase;",
        r#"pcre:"/a(?=b/";"#,
        r#"pcre:"/a/j";"#,
        "byte_test:1,=,1,0,dce;",
        "http.uri;",
        r#"dsize:5; http.uri; content:"a";"#,
        "threshold:type limit, count 1;",
    ] {
        assert_eq!(
            read(&format!("alert tcp any any -> any any ({options} sid:1;)")).to_string()[..19],
            *"0 loaded, 1 skipped",
            "{options}"
        );
    }
    let linked = "alert tcp any any -> any any (flowbits:isnotset,a; sid:1;)\nalert tcp any any -> any any (lua:x; flowbits:set,a; sid:2;)";
    assert_eq!(read(linked).loaded(), 0);
}

#[test]
fn rules_and_patterns_read_the_same_however_they_were_saved() {
    let file = "\u{feff}# note\r\n\r\n\tALERT\tUDP any ANY -> any 9 \\ \r\n (Content: \"a b\" ; NoCase; SID: 1;)  # why (not)\r\nnonsense";
    let mut rules = read(file);
    rules.add_patterns("list", "\u{feff}# note\rx|00 ff|\"\\  \r\n\r\n|23|last");
    assert_eq!(rules.skipped().iter().map(|it| &it.place).collect::<Vec<_>>(), ["test.rules:5"]);
    assert_eq!(
        Detector::with(&rules, |_| {}).sids_of([datagram(9, b"A B x\0\xff\"\\ #last")]),
        [1, 2, 4]
    );
}

#[test]
fn alerts_are_printable_whatever_the_packet_and_the_message() {
    let rules = rules(
        "alert http any any -> any any (msg:\"\x1b[2J é😀\"; http.user_agent; content:\"x\"; classtype:misc-attack; metadata:k v; sid:1;)",
    );
    let request = b"GET /\"\\ HTTP/1.1\r\nUser-Agent: x\x1b\x9b\x7f\0\r\n\r\n";
    let line = |format| {
        let mut detector = Detector::with(&rules, |settings| {
            settings.format = Some(format);
            settings.payload = true;
        });
        detector.push_all(Connection::new(0).all(&[request], 1400));
        let [line] = detector.lines().try_into().unwrap();
        assert!(line.bytes().all(|byte| (b' '..=b'~').contains(&byte)), "{line}");
        line
    };
    assert!(line(Format::Text).contains(
        r#"198.18.0.1:1024 -> 198.19.0.1:80 url="/\"\\" http_user_agent="x\x1b\x9b\x7f\x00""#
    ));
    let mut event: serde_json::Value = serde_json::from_str(&line(Format::Eve)).unwrap();
    assert!(event["flow_id"].take().is_u64());
    let payload = BASE64_STANDARD.decode(event["payload"].take().as_str().unwrap());
    assert_eq!(payload.unwrap(), request);
    assert_eq!(event["flow"].take()["pkts_toserver"], 3);
    let expected = serde_json::json!({
        "payload": null, "flow": null, "pcap_cnt": 4, "tx_id": 0, "community_id": "1:IHOCPfa6pdhOeeRdPVHvJfoUJM8=",
        "timestamp": "2001-09-09T01:46:40.000000+0000", "flow_id": null, "event_type": "alert", "proto": "TCP",
        "src_ip": "198.18.0.1", "src_port": 1024, "dest_ip": "198.19.0.1", "dest_port": 80, "direction": "to_server", "app_proto": "http",
        "alert": {
            "action": "allowed", "gid": 1, "signature_id": 1, "rev": 0, "signature": "\x1b[2J é😀", "category": "Misc Attack", "severity": 2,
            "metadata": { "k": ["v"] },
        },
        "http": { "url": "/\"\\", "http_user_agent": "x\x1b\u{9b}\x7f\0", "http_method": "GET", "protocol": "HTTP/1.1" },
        "payload_printable": String::from_iter(request.map(char::from)),
    });
    assert_eq!(event, expected);
}

#[test]
fn no_rule_is_lost_to_a_joined_file_a_stray_backslash_or_a_late_variable() {
    let rule = |sid| format!(r#"alert udp any any -> $HOME_NET any (content:"x"; sid:{sid};)"#);
    let first = rule(1);
    let second = rule(2);
    let home = "ipvar HOME_NET 198.19.0.0/16";
    for file in [
        format!("\u{feff}{home}\n{first}\n\u{feff}{second}"),
        format!("{home}\n{first} # see C:\\rules\\\n{second}"),
        format!("{home} # see C:\\rules\\\n{first} \\\n{second}"),
        format!("{first}\n{home}\n{second}\nipvar HOME_NET 198.18.0.0/16"),
    ] {
        assert_eq!(Detector::new(&file).sids_of([datagram(9, "x")]), [1, 2], "{file}");
    }
    assert!(read(&format!("{first} and more")).skipped()[0].cause.contains("does not end with"));

    let mut patterns = read("");
    patterns.add_patterns("joined", "\u{feff}x\n\u{feff}y");
    assert_eq!(Detector::with(&patterns, |_| {}).sids_of([datagram(9, "xy")]), [1, 2]);
}
