//! Headers, payloads, proposals and identities, from bytes that are written out as in §3.

use super::*;
use crate::gateway::ike::Identity;
use crate::gateway::ike::message::{Header, Malformed, payload};
use crate::gateway::ike::proposal::{Proposal, Transform, id, kind};

#[test]
fn a_header_needs_its_length_and_an_spi_but_not_its_reserved_bits_or_minor_version() {
    let header = |spi: &str, version_to_flags: &str, len: &str| {
        Header::parse(&bytes(&format!(
            "{spi:0>16} {:016} 00 {version_to_flags} 00000007 {len:0>8}",
            0
        )))
    };
    let lenient = header("1", "2f 25 d7", "1c").unwrap();
    assert!(lenient.is_version_2());
    assert!(!lenient.is_from_initiator && !lenient.is_response);
    assert!(header("1", "20 25 00", "1d").is_none());
    assert!(header("1", "20 25 00", "1b").is_none());
    assert!(header("0", "20 25 00", "1c").is_none());
}

#[test]
fn payloads_are_read_in_any_order_and_those_that_mean_nothing_to_us_are_skipped() {
    // An unknown one, a critical vendor ID, a configuration request, a nonce with reserved bits, and an identity.
    let chain = bytes(&format!(
        "2b 00 0005 ff  2f 80 0005 ff  28 00 0008 01000000  23 7f 0014 {:032}  00 00 000c 01ffffff c6120101",
        0
    ));
    let payloads = Payloads::parse(200, &chain).unwrap();
    assert_eq!(payloads.nonce, Some(vec![0; 16]));
    assert!(payloads.identities[0].as_ref().unwrap().matches(&"198.18.1.1".parse().unwrap()));
    for len in 0..chain.len() {
        assert_eq!(Payloads::parse(200, &chain[..len]).err(), Some(Malformed::Syntax));
    }
    assert!(Payloads::parse(200, &[&chain[..], &[0]].concat()).is_err());
}

#[test]
fn a_payload_that_is_too_short_too_long_or_repeated_is_malformed() {
    for (len, is_valid) in [(15, false), (16, true), (256, true), (257, false)] {
        assert_eq!(parse(payload::NONCE, &vec![0; len]).is_some(), is_valid);
    }
    for (kind, body) in [
        (payload::ID_INITIATOR, "010000"),
        (payload::AUTH, "020000"),
        (payload::KEY_EXCHANGE, "001300"),
        (payload::NOTIFY, "03 04 4009 0000"),
        (payload::DELETE, "03 04 0002 00000100"),
        (payload::SA, "0000 0009 01010000 ff"),
        (payload::SA, "0000 0008 01010001"),
        (payload::TS_INITIATOR, "00000000 ff"),
        (payload::TS_INITIATOR, "01000000 0700 000c 0000ffff c6120000"),
    ] {
        assert!(parse(kind, &bytes(body)).is_none(), "{body}");
    }
    let twice = bytes("27 00 0008 02000000  00 00 0008 02000000");
    assert!(Payloads::parse(payload::AUTH, &twice).is_err());
    assert!(Payloads::parse(payload::AUTH, &bytes("00 00 0003")).is_err());
}

#[test]
fn an_spi_of_ah_names_no_child() {
    let spi_of = |body: &str| parse(payload::NOTIFY, &bytes(body)).unwrap().notifies[0].spi;
    assert_eq!(spi_of("03 04 4009 00000100"), Some(256));
    assert_eq!(spi_of("02 04 4009 00000100"), None);
    let deleted = |body: &str| parse(payload::DELETE, &bytes(body)).unwrap().deleted_children;
    assert_eq!(deleted("03 04 0002 00000100 00000200"), [256, 512]);
    assert!(deleted("02 04 0001 00000100").is_empty());
}

#[test]
fn proposals_and_the_first_message_are_written_as_the_rfc_shows_them() {
    let offer = Proposals::for_esp("aes128gcm16,chacha20poly1305").unwrap().offer(&[0, 0, 1, 0]);
    let expected = "0200 0020 01030402 00000100  0300 000c 01000014 800e0080  0000 0008 05000000
                    0000 001c 02030402 00000100  0300 0008 0100001c           0000 0008 05000000";
    assert_eq!(Proposal::write_all(&offer), bytes(expected));

    let mut payloads = parse(payload::KEY_EXCHANGE, &bytes("00130000")).unwrap();
    payloads.nonce = Some(vec![0; 16]);
    assert_eq!([34, 36].map(|it| payloads.write(it).0), [payload::KEY_EXCHANGE, payload::NONCE]);
}

#[test]
fn a_transform_with_an_unknown_attribute_is_passed_over() {
    let ours = Proposals::for_esp("aes128gcm16-chacha20poly1305").unwrap().0;
    let is_chosen = |cipher: &str| {
        let len = 4 + bytes(cipher).len();
        let sa =
            format!("0000 {:04x} 01030002  0300 {len:04x} {cipher}  0000 0008 05000000", 16 + len);
        let theirs = parse(payload::SA, &bytes(&sa)).unwrap().proposals.unwrap();
        Choice::among(&ours, &theirs, None).is_some()
    };
    assert!(is_chosen("01000014 800e0080") && is_chosen("0100001c"));
    for cipher in
        ["01000014", "01000014 800e0080 800f0001", "0100001c 800f0001", "0100001c 800e0000"]
    {
        assert!(!is_chosen(cipher), "{cipher}");
    }
}

#[test]
fn a_choice_has_one_transform_of_each_type_that_both_ends_can_use() {
    let ours = Proposals::for_esp("aes128gcm16").unwrap().0;
    let none = |kind| Transform::new(kind, id::NONE);
    let chosen_with = |more: Transform| {
        let mut theirs = ours.clone();
        theirs[0].transforms.push(more);
        Some(Choice::among(&ours, &theirs, None)?.proposal.transforms.contains(&more))
    };
    assert_eq!(chosen_with(none(kind::INTEGRITY)), Some(true));
    assert_eq!(chosen_with(Transform::new(kind::INTEGRITY, id::SHA256_128)), Some(false));
    assert_eq!(chosen_with(Transform::new(kind::SEQUENCE_NUMBERS, 1)), Some(false));
    assert_eq!(chosen_with(Transform::new(kind::GROUP, id::ECP_256)), None);
    assert_eq!(chosen_with(Transform::new(6, 1)), None);
    let for_ah = Proposal { protocol: 2, ..ours[0].clone() };
    assert!(Choice::among(&ours, &[for_ah], None).is_none());

    let ours = Proposals::default_for_ike().unwrap().0;
    let group = |theirs: &[Proposal], sent| Choice::among(&ours, theirs, sent)?.suite.group;
    assert_eq!(group(&ours, Some(id::MODP_2048)), Some(id::MODP_2048));
    assert_eq!(group(&ours, Some(2)), Some(id::ECP_256));
    // The ID of the group that was sent is also that of SHA-512, which it must not favour.
    let cbc = Choice::among(&ours, &ours[1..], Some(id::SHA512_256)).unwrap().proposal;
    assert_eq!(cbc.of_kind(kind::INTEGRITY).next().unwrap().id, id::SHA256_128);
    let mut with_esn = ours[..1].to_vec();
    with_esn[0].transforms.push(none(kind::SEQUENCE_NUMBERS));
    assert_eq!(group(&with_esn, None), None);
}

#[test]
fn what_does_not_apply_to_a_proposal_is_left_out_and_lists_have_a_limit() {
    let esp = |text: &str| Proposals::for_esp(text).unwrap();
    assert_eq!(esp("aes128gcm16-aes128gcm-prfsha256-noesn"), esp("aes128gcm16"));
    assert_eq!(esp("aes128gcm16-ecp256-none"), esp("aes128gcm16-ecp256,aes128gcm16"));
    assert_eq!(esp("aes128gcm16-ecp256-none").without_groups(), esp("aes128gcm16"));
    let ike = |text: &str| Proposals::for_ike(text).ok();
    assert_eq!(ike("aes128gcm16-prfsha256-ecp256-none-noesn"), ike("aes128gcm16-prfsha256-ecp256"));
    assert_eq!(ike("aes128gcm16-prfsha256-ecp256-sha512"), ike("aes128gcm16-prfsha256-ecp256"));
    assert_eq!(ike("aes128gcm16-ecp256"), None);
    for (count, is_valid) in [(8, true), (9, false)] {
        assert_eq!(Proposals::for_esp(&vec!["aes128gcm16"; count].join(",")).is_ok(), is_valid);
    }
}

#[test]
fn identities_are_read_as_strongswan_reads_them_and_shown_the_same_way() {
    let read = |text: &str| text.parse::<Identity>();
    for (text, kind) in [
        ("198.18.1.1", 1),
        ("@a.example", 2),
        ("a@example.org", 3),
        ("2001:db8::1", 5),
        ("keyid:Ab", 11),
    ] {
        assert_eq!(read(text).unwrap().body()[0], kind);
        assert_eq!(read(text).unwrap().to_string(), text);
    }
    for (one, other, is_same) in [
        ("A.example", "@a.EXAMPLE", true),
        ("keyid:Ab", "keyid:ab", false),
        ("keyid:ab", "@ab", false),
    ] {
        assert_eq!(read(one).unwrap().matches(&read(other).unwrap()), is_same);
    }
    for text in ["", "@", "CN=a", "%any", "a b", &"a".repeat(256)] {
        assert!(read(text).is_err(), "{text}");
    }
}

#[test]
fn a_peers_identity_is_shown_short_and_without_control_characters() {
    for kind in [1, 2, 3, 9, 11] {
        let body = [&[kind, 0, 0, 0][..], b"\x1b[2J\n\x9b", &[b'a'; 5000]].concat();
        let [shown, _] = parse(payload::ID_INITIATOR, &body).unwrap().identities;
        let shown = shown.unwrap().to_string();
        assert!(
            shown.len() < 300 && shown.bytes().all(|it| (b' '..=b'~').contains(&it)),
            "{shown}"
        );
    }
}
