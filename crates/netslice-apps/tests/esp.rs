//! ESP against published packets.

use netslice_apps::esp::{Cipher, Inbound, Keys, Outbound, Plaintext, Secret};

fn hex(text: &str) -> Vec<u8> {
    let digits: Vec<_> = text.chars().filter_map(|digit| digit.to_digit(16)).collect();
    digits.chunks(2).map(|pair| (pair[0] << 4 | pair[1]) as u8).collect()
}

/// Returns the payload and the next header.
fn open(cipher: Cipher, key: &str, received: u64, packet: &str) -> (Vec<u8>, u8) {
    let mut packet = hex(packet);
    let spi = u32::from_be_bytes(packet[..4].try_into().unwrap());
    let mut keys = Keys::new(spi, cipher, hex(key).into(), Secret::default());
    keys.extended = received > 0;
    let opened = Inbound::new(&keys, received).unwrap().open(&mut packet).unwrap();
    (packet[opened.payload].to_vec(), opened.next_header)
}

#[test]
fn appendix_a_of_rfc_7634() {
    let key = "808182838485868788898a8b8c8d8e8f 909192939495969798999a9b9c9d9e9f a0a1a2a3";
    let packet = "01020304 00000005 1011121314151617
        24039428b97f417e3c13753a4f05087b 67c352e6a7fab1b982d466ef407ae5c6
        14ee8099d52844eb61aa95dfab4c02f7 2aa71e7c4c4f64c9befe2facc638e8f3
        cbec163fac469b502773f6fb94e664da 9165b82829f641e0 76aaa8266b7fb0f7b11b369907e1ad43";
    let mut ping =
        hex("45000054a6f200004001e778c6336405 c000020508005b7a3a080000553bec10 00073627");
    ping.extend(0x08..=0x37);
    assert_eq!(open(Cipher::ChaCha20Poly1305, key, 0, packet), (ping, 4));
}

#[test]
fn the_first_two_cases_of_draft_mcgrew_gcm_test() {
    let with_extended_number = "00004321 00000000 4956ed7e3b244cfe
        fecf537e729d5b07dc30df528dd22b76 8d1b98736696a6fd348509fa13ceac34
        cfa2436f14a3f3cf65925bf1f4a13c5d 15b21e1884f5ff6247aeabb786b93bce
        61bc17d768fd9732 459018148f6cbe722fd04796562dfdb4";
    let plain = "0000a5f8 0000000a facedbaddecaf888
        deb22cd9b07c72c16e3a65beeb8df304 a5a5897d33ae530f1ba76d5d114d2a5c
        3de81827c10e9a4f51330d0eec416642 cfbb85a5b47e48a4ec3b9ba95d918bd1
        83b70d3aa8bc6ee4c309e9d85a41ad4a";
    for (key, received, packet, name) in [
        (
            "4c80cdefbb5d10da906ac73c3613a634 2e443b68",
            0x8765_4320_ffff_fff0,
            with_extended_number,
            "cybercity",
        ),
        ("feffe9928665731c6d6a8f9467308308 cafebabe", 0, plain, "cybercity"),
    ] {
        let (query, _) = open(Cipher::Aes128Gcm, key, received, packet);
        assert!(query.starts_with(&[0x45, 0]) && String::from_utf8_lossy(&query).contains(name));
    }
}

#[test]
fn any_changed_bit_is_refused_and_moves_no_window() {
    for &cipher in Cipher::ALL {
        let (key, auth_key) = cipher.key_lens();
        let keys = Keys::new(0x1001, cipher, vec![1; key].into(), vec![2; auth_key].into());
        let mut outbound = Outbound::new(&keys, 0).unwrap();
        let mut inbound = Inbound::new(&keys, 0).unwrap();
        let mut packet = vec![7; cipher.header_len() + 21 + cipher.trailer_len(21)];
        outbound.seal([Plaintext { bytes: &mut packet, len: 21, next_header: 4 }].into_iter());
        for bit in 0..8 * packet.len() {
            let mut changed = packet.clone();
            changed[bit / 8] ^= 1 << (bit % 8);
            assert!(inbound.open(&mut changed).is_err(), "{cipher} {bit}");
            assert!(inbound.open(&mut packet.clone()[..bit / 8]).is_err());
        }
        assert_eq!(inbound.received(), 0);
        assert_eq!(inbound.open(&mut packet.clone()).unwrap().payload.len(), 21);
        assert_eq!(inbound.open(&mut packet), Err("replayed"));
    }
}

#[test]
fn a_number_of_32_bits_never_wraps() {
    let keys = Keys::new(0x1001, Cipher::Aes128Gcm, vec![1; 20].into(), Secret::default());
    let mut outbound = Outbound::new(&keys, 0xffff_fffe).unwrap();
    let mut packets = [[7; 48]; 2];
    outbound.seal(packets.iter_mut().map(|bytes| Plaintext { bytes, len: 2, next_header: 4 }));
    assert_eq!((&packets[0][4..8], packets[1]), (&[0xff; 4][..], [0; 48]));
}
