//! Any bytes as frames, as segments in any order, and as HTTP, DNS and TLS, for the intrusion detector.
#![no_main]

#[path = "../../crates/netslice-apps/tests/detector/mod.rs"]
mod detector;

use detector::{Connection, Detector, datagram, fragments};
use std::cell::RefCell;

const RULES: &str = r#"
    alert http any any -> any any (http.uri; content:"/"; sid:1;)
    alert http any any -> any any (http.header; content:":"; pkt_data; content:!"b"; sid:2;)
    alert dns any any -> any any (dns.query; pcre:"/./"; sid:3;)
    alert tls any any -> any any (tls.sni; bsize:>0; sid:4;)
    alert ip any any -> any any (content:"a"; byte_jump:1,0,relative; content:"b"; distance:-9; sid:5;)
    alert ip any any -> any any (byte_extract:8,0,n; isdataat:n; flowbits:toggle,x; sid:6;)"#;

thread_local!(static DETECTOR: RefCell<Detector> = Detector::new(RULES).into());

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    DETECTOR.with_borrow_mut(|detector| {
        let whole = detector.sids_of(Connection::new(0).all(&[bytes], 60_000));
        let cut = detector.sids_of(Connection::new(0).all(&[bytes], 1 + bytes.len() / 7));
        assert_eq!(whole, cut);
        detector.push_all(
            Connection::between("198.18.0.1:2000", "198.19.0.1:53").all(&[bytes, bytes], 50),
        );
        detector.push_all(Connection::new(0).all(&[bytes, bytes], 50));
        detector.push_all(fragments(&datagram(53, bytes), 256));
        for piece in bytes.split(|&byte| byte == 0xfe).take(32) {
            detector.push(0, piece);
            if let &[flags, high, low, ref payload @ ..] = piece {
                let ahead = i16::from_be_bytes([high, low]).into();
                let segment = Connection::new(1).builder((flags >> 7).into(), flags, ahead);
                detector.push(0, &segment.payload(payload).build());
            }
        }
        assert!(detector.lines().iter().all(|line| line.is_ascii()));
        assert_eq!(detector.count("unhandled"), 0);
    });
});
