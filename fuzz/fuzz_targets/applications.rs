//! Any bytes as HTTP bodies, mails, certificates and tunnels, for the intrusion detector.
#![no_main]

#[path = "../../crates/netslice-apps/tests/detector/mod.rs"]
mod detector;

use detector::{Connection, Detector, datagram};
use netslice_apps::ids::Event;
use std::cell::RefCell;

const RULES: &str = r#"
    alert tcp any any -> any any (file.data; strip_whitespace; content:"ab"; sid:1;)
    alert http any any -> any any (http.request_body; url_decode; pcre:"/(.)\1/"; sid:2;)
    alert http any any -> any any (http.header_names; content:"a"; http.start; content:"b"; sid:3;)
    alert tls any any -> any any (tls.cert_subject; content:"="; sid:4;)
    alert tls any any -> any any (ja3.string; content:","; sid:5;)
    alert tls any any -> any any (ja3s.hash; content:"a"; sid:6;)
    alert ssh any any -> any any (ssh.software; content:"a"; sid:7;)
    alert ip any any -> any any (base64_decode:offset 1; base64_data; content:"a"; sid:8;)
    alert tcp any any -> any any (tcp.mss:>0; ipopts:any; sid:9;)"#;

const GET: &[u8] = b"GET / HTTP/1.1\r\n\r\n";
const FORM: &[u8] = b"POST / HTTP/1.1\r\nContent-Type: multipart/form-data; boundary=b\r\n\
    Content-Length: 900\r\n\r\n--b\r\n";
const RESPONSES: [&[u8]; 2] = [
    b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n",
    b"HTTP/1.1 200 OK\r\nContent-Encoding: deflate\r\n\r\n",
];
const MAIL: [&[u8]; 4] = [b"EHLO a\r\n", b"250 b\r\n", b"DATA\r\n", b"354 c\r\n"];
/// Those of Teredo, VXLAN, VXLAN-GPE, Geneve and MPLS, and that of DNS.
const PORTS: [u16; 6] = [3544, 4789, 4790, 6081, 6635, 53];

fn detector() -> Detector {
    Detector::with(&detector::rules(RULES), |settings| {
        settings.events = vec![Event::Flow, Event::Dns, Event::Http, Event::Tls];
        settings.packet = true;
    })
}

/// A TLS record with one handshake message.
fn handshake(kind: u8, body: &[u8]) -> Vec<u8> {
    let len = |more: u16| (body.len() as u16 + more).to_be_bytes();
    [&[22, 3, 3][..], &len(4), &[kind, 0], &len(0), body].concat()
}

thread_local!(static DETECTOR: RefCell<Detector> = detector().into());

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    DETECTOR.with_borrow_mut(|detector| {
        let mut talk = |messages: &[&[u8]]| {
            detector.push_all(Connection::new(0).all(messages, 1 + bytes.len() / 3));
        };
        talk(&[bytes, bytes]);
        talk(&[&[FORM, bytes].concat()]);
        for head in RESPONSES {
            talk(&[GET, &[head, bytes].concat()]);
        }
        talk(&[&MAIL[..], &[bytes]].concat());
        talk(&[&handshake(1, bytes), &[handshake(2, bytes), handshake(11, bytes)].concat()]);
        detector.push_all(PORTS.map(|port| datagram(port, bytes)));
        detector.push(0, bytes);
        assert!(detector.lines().iter().all(|line| line.is_ascii()));
        assert_eq!(detector.count("unhandled"), 0);
    });
});
