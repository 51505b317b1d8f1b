//! Mail, certificates, state across flows, tunnels, packed rule files, and the events of the log.

mod detector;

use base64::prelude::*;
use detector::*;
use flate2::Compression;
use flate2::write::GzEncoder;
use netslice::wire::header::Ipv4;
use netslice_apps::ids::{Event, Format, Settings, load_rules};
use serde_json::{Value, json};
use std::io::Write;

/// Which of `options`, counted from 1, alert on `frames`.
fn matching(options: &[&str], frames: Vec<Vec<u8>>) -> Vec<u32> {
    let rule = |(options, sid)| format!("alert ip any any -> any any ({options} sid:{sid};)\n");
    Detector::new(&options.iter().zip(1..).map(rule).collect::<String>()).sids_of(frames)
}

fn counted(width: usize, bytes: &[u8]) -> Vec<u8> {
    [&bytes.len().to_be_bytes()[8 - width..], bytes].concat()
}

fn handshake(kind: u8, body: &[u8]) -> Vec<u8> {
    [&[22, 3, 3], &counted(2, &[&[kind], &counted(3, body)[..]].concat())[..]].concat()
}

/// A certificate for `web.example` with the serial number 1A2B, in DER.
fn certificate() -> Vec<u8> {
    let der = |tag: u8, parts: &[&[u8]]| {
        let body = parts.concat();
        let long_form: &[u8] = if body.len() > 127 { &[0x81] } else { &[] };
        [&[tag], long_form, &counted(1, &body)].concat()
    };
    let common_name = der(0x30, &[&[6, 3, 0x55, 4, 3], &der(0x0c, &[b"web.example"])]);
    let name = der(0x30, &[&der(0x31, &[&common_name])]);
    let ed25519 = der(0x30, &[&[6, 3, 0x2b, 0x65, 0x70]]);
    let time = der(0x17, &[b"260101000000Z"]);
    let key = der(0x30, &[&ed25519, &der(3, &[&[0; 33]])]);
    let validity = der(0x30, &[&time, &time]);
    let signed = der(0x30, &[&[2, 2, 0x1a, 0x2b], &ed25519, &name, &validity, &name, &key]);
    der(0x30, &[&signed, &ed25519, &der(3, &[&[0; 9]])])
}

fn tls() -> Vec<Vec<u8>> {
    let client_hello = handshake(1, &[&[3; 34][..], &[0, 0, 4, 0x0a, 0x0a, 0, 47, 1, 0]].concat());
    let server_hello = handshake(2, &[&[3; 34][..], &[0, 0, 47, 0]].concat());
    let chain = handshake(11, &counted(3, &counted(3, &certificate())));
    Connection::new(0).all(&[client_hello, [server_hello, chain].concat()], 50)
}

#[test]
fn certificates_and_fingerprints_of_hellos_are_read() {
    let options = [
        r#"tls.cert_subject; content:"CN=web.example"; bsize:14;"#,
        r#"tls.cert_serial; content:"1A:2B";"#,
        r#"tls.cert_serial; content:"1a:2b";"#,
        r#"ja3.string; content:"771,47,,,"; bsize:9;"#,
        r#"ja3s.string; content:"771,47,"; bsize:7;"#,
        r#"tls.cert_issuer; content:"CN=other";"#,
    ];
    assert_eq!(matching(&options, tls()), [1, 2, 3, 4, 5]);
}

#[test]
fn the_start_of_a_request_has_its_headers_joined() {
    let options = [
        r#"http.start; content:"GET / HTTP/1.1|0d 0a|A: 1, 2|0d 0a|B: 3|0d 0a 0d 0a|";"#,
        r#"http.start; content:"a:  2";"#,
    ];
    let request = "GET / HTTP/1.1\r\nA: 1\r\nB: 3\r\na:  2\r\n\r\n";
    assert_eq!(matching(&options, Connection::new(0).all(&[request], 9)), [1]);
}

#[test]
fn an_attachment_is_found_up_to_the_limit_of_nesting() {
    for (depth, expected) in [(1, 1), (8, 1), (9, 0)] {
        let file =
            "Content-Type: text/plain; name=a\r\nContent-Transfer-Encoding: base64\r\n\r\nZXZpbA==";
        let mail = (0..depth).fold(file.to_owned(), |part, level| {
            format!("Content-Type: multipart/mixed; boundary=b{level}\r\n\r\n--b{level}\r\n{part}\r\n--b{level}--")
        });
        let messages = ["EHLO a\r\n", "250 b\r\n", "DATA\r\n", "354 c\r\n", &(mail + "\r\n.\r\n")];
        let frames = Connection::new(0).all(&messages, 100);
        assert_eq!(matching(&[r#"file.data; content:"evil";"#], frames).len(), expected, "{depth}");
    }
}

const EVIL_FILE: &str = r#"file.data; content:"evil";"#;

#[test]
fn an_attachment_is_found_however_the_mail_is_framed() {
    let head = "Content-Type: text/plain; name=a\r\n\r\n";
    for mail in [
        format!("DATA\r\n{head}. \r\nevil\r\n.\r\n"),
        format!("DATA{}\r\n{head}evil\r\n.\r\n", " ".repeat(40)),
        format!("BDAT {}\r\n{head}evBDAT 2 LAST\r\nil", head.len() + 2),
        format!("BDAT {}\r\n{head}evilbdat 0 last\r\n", head.len() + 4),
        // This looks like the start of TLS, and is none.
        format!("\x16AAAAAAAAAA\r\nDATA\r\n{head}evil\r\n.\r\n"),
    ] {
        for each in [9, 1400] {
            let mut frames = Connection::new(0).all(&["EHLO a\r\n", "250 b\r\n", &mail], each);
            frames.truncate(frames.len() - Connection::new(0).close().len());
            assert_eq!(matching(&[EVIL_FILE], frames), [1], "{mail:?}");
        }
    }
}

#[test]
fn an_upload_is_found_whatever_its_head_claims() {
    let gzip = |text: &str| {
        let mut packer = GzEncoder::new(Vec::new(), Compression::best());
        packer.write_all(text.as_bytes()).unwrap();
        packer.finish().unwrap()
    };
    let form = |text: &str| {
        format!("--b\r\nContent-Disposition: form-data; filename=a\r\n\r\n{text}\r\n--b--\r\n")
    };
    let cases = [
        ("Content-Encoding: deflate", b"\x03\x00&cmd=evil".to_vec()),
        ("Content-Encoding: gzip", [gzip("ev"), gzip("il")].concat()),
        ("Content-Type: multipart/form-data; xboundary=a; boundary=b", form("evil").into()),
        ("Content-Type: multipart/form-data; boundary=b", form("\r\n--bX\r\n\r\nevil").into()),
        ("Content-Type: multipart/form-data; boundary=b", b"evil".to_vec()),
    ];
    let post = |header: &str, body: &[u8]| {
        let head = format!("POST / HTTP/1.1\r\n{header}\r\nContent-Length: {}\r\n\r\n", body.len());
        Connection::new(0).all(&[[head.as_bytes(), body].concat()], 1400)
    };
    for (header, body) in cases {
        assert_eq!(matching(&[EVIL_FILE], post(header, &body)), [1], "{header}");
    }
    let mut detector =
        Detector::new(&format!("alert http any any -> any any ({EVIL_FILE} sid:1;)"));
    detector.sids_of(post("Content-Encoding: gzip, gzip", &gzip("")));
    assert_eq!(detector.count("unopened_encodings"), 1);
}

#[test]
fn a_request_without_a_version_is_inspected_at_once() {
    let mut connection = Connection::new(0);
    let frames = [connection.open(), vec![connection.say(CLIENT, "GET /evil\r\n")]].concat();
    let mut detector =
        Detector::inline(r#"drop http any any -> any any (http.uri; content:"/evil"; sid:1;)"#);
    assert_eq!(detector.sids_of(frames), [1]);
}

#[test]
fn a_dns_query_whose_length_looks_like_tls_is_read() {
    let mut query = b"\x00\x07\x01\x00\x00\x01\0\0\0\0\0\0\x04evil\0\0\x01\0\x01".to_vec();
    query.resize(0x1603, 0);
    let connection = Connection::between("198.18.0.1:1024", "198.19.0.1:53");
    let frames = connection.all(&[counted(2, &query)], 1400);
    assert_eq!(matching(&[r#"dns.query; content:"evil";"#], frames), [1]);
}

#[test]
fn host_bits_outlast_a_flow_and_integers_count_within_one() {
    let options = [
        r#"content:"mark"; xbits:set,seen,track ip_src; noalert;"#,
        r#"content:"next"; xbits:isset,seen,track ip_src;"#,
        r#"content:"tick"; flowint:ticks,+,1; noalert;"#,
        r#"content:"next"; flowint:ticks,==,2;"#,
    ];
    let alerts = |packets: &[(u16, &str)]| {
        matching(&options, packets.iter().map(|&(port, text)| datagram(port, text)).collect())
    };
    assert_eq!(alerts(&[(1, "next"), (1, "mark"), (2, "next")]), [2]);
    assert_eq!(alerts(&[(1, "tick"), (2, "tick"), (1, "next"), (1, "tick"), (1, "next")]), [4]);
}

/// An IPv4 packet of `protocol`.
fn in_ip(protocol: u8, payload: &[u8]) -> Vec<u8> {
    let mut frame = [&datagram(0, "")[..34], payload].concat();
    let ip = Ipv4::view_mut(&mut frame[14..]).unwrap();
    ip.set_protocol(protocol).set_total_len(20 + payload.len() as u16);
    frame
}

#[test]
fn each_kind_of_tunnel_is_opened() {
    let frame = datagram(9, "evil");
    let ip = &frame[14..];
    let label = [0, 1, 1, 64];
    let tunnels = [
        ("IP in IP", in_ip(4, ip)),
        ("GRE", in_ip(47, &[&[0x20, 0, 8, 0, 0, 0, 0, 7], ip].concat())),
        ("ERSPAN II", in_ip(47, &[&[0x10, 0, 0x88, 0xbe], &[0; 12][..], &frame].concat())),
        ("ERSPAN III", in_ip(47, &[&[0, 0, 0x22, 0xeb], &[0; 12][..], &frame].concat())),
        ("MPLS in IP", in_ip(137, &[&label, ip].concat())),
        ("MPLS in UDP", datagram(6635, [&label, ip].concat())),
        ("Geneve", datagram(6081, [&[1, 0, 0x65, 0x58], &[0; 8][..], &frame].concat())),
        ("VXLAN-GPE", datagram(4790, [&[12, 0, 0, 1, 0, 0, 1, 0], ip].concat())),
        ("NSH", [&frame[..12], &[0x89, 0x4f, 0, 2, 2, 1, 0, 0, 1, 1], ip].concat()),
    ];
    for (name, outer) in tunnels {
        assert_eq!(matching(&[r#"dsize:4; content:"evil";"#], vec![outer]), [1], "{name}");
    }
}

#[test]
fn rules_are_read_from_gzip_and_from_an_archive() {
    let text = b"alert ip any any -> any any (sid:1;)\n";
    let mut archive = tar::Builder::new(Vec::new());
    for name in ["rules/a.rules", "rules/._a.rules", "rules/LICENSE"] {
        let mut header = tar::Header::new_gnu();
        header.set_size(text.len() as u64);
        archive.append_data(&mut header, name, &text[..]).unwrap();
    }
    for plain in [text.to_vec(), archive.into_inner().unwrap()] {
        let file = tempfile::NamedTempFile::new().unwrap();
        GzEncoder::new(file.as_file(), Compression::fast()).write_all(&plain).unwrap();
        let mut settings = Settings::default();
        settings.rules = vec![file.path().into()];
        let rules = load_rules(&settings).unwrap();
        assert_eq!((rules.loaded(), rules.skipped().len()), (1, 0));
    }
}

#[test]
fn events_describe_flows_and_transactions_and_an_alert_has_its_packet() {
    let rule = r#"alert dns any any -> any any (dns.query; content:"web"; sid:1;)"#;
    let mut detector = Detector::with(&rules(rule), |settings| {
        settings.format = Some(Format::Eve);
        settings.events = vec![Event::Flow, Event::Dns, Event::Http, Event::Tls];
        settings.packet = true;
    });
    let query = datagram(53, b"\0\x07\x01\0\0\x01\0\0\0\0\0\0\x03web\0\0\x01\0\x01");
    let exchange = ["GET /a HTTP/1.1\r\nHost: web\r\n\r\n", "HTTP/1.1 204 None\r\n\r\n"];
    detector.push_all([vec![query.clone()], Connection::new(1).all(&exchange, 99), tls()].concat());
    detector.finish();
    let events: Vec<Value> = detector.lines().iter().map(|it| it.parse().unwrap()).collect();
    let values = |kind: &str, pointer: &str| -> Value {
        let of_kind = events.iter().filter(|event| event["event_type"] == kind);
        of_kind.map(|event| event.pointer(pointer).cloned()).collect()
    };
    assert_eq!(values("alert", "/packet"), json!([BASE64_STANDARD.encode(query)]));
    assert_eq!(values("alert", "/dns/query/0/rrname"), json!(["web"]));
    assert_eq!(values("dns", "/dns/rrtype"), json!(["A"]));
    assert_eq!(values("http", "/http/status"), json!([204]));
    assert_eq!(values("http", "/http/url"), json!(["/a"]));
    assert_eq!(values("tls", "/tls/subject"), json!(["CN=web.example"]));
    assert_eq!(values("flow", "/event_type"), json!(["flow", "flow", "flow"]));
}
