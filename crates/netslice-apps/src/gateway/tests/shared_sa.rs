//! What a child SA sends and takes.

use super::*;
use crate::common::esp::{self, Plaintext};
use crate::gateway::sa::LAST_SHARED_NUMBER;
use netslice::TestPort;
use netslice::wire::Offload;
use std::time::Duration;

/// A packet with any content, on the first side's child.
fn forge(link: &Link, next_header: u8, content: &[u8]) -> Vec<u8> {
    let child = child(&link.pair.sides[0].gateway);
    let mut sa = lock(&child.outbound[0].sa);
    let len = content.len();
    let mut bytes = vec![0; child.cipher.packet_len(len)];
    bytes[child.cipher.header_len()..][..len].copy_from_slice(content);
    sa.seal([Plaintext { bytes: &mut bytes, len, next_header }].into_iter());
    from_first_side(DEFAULT_PORT, DEFAULT_PORT, &bytes)
}

#[test]
fn a_narrowed_child_brings_only_what_its_selectors_allow() {
    let mut tunnels = [0, 1].map(|side| ike_tunnel(side, |_| {}));
    tunnels[0].local_nets = vec!["198.18.0.0/25".parse().unwrap()];
    let mut link = Link::of(tunnels);
    link.connect();
    for (source, delivered) in [("198.18.0.100:1", 1), ("198.18.0.200:1", 0)] {
        let inner = Builder::udp(source.parse().unwrap(), HOSTS[1].parse().unwrap()).build();
        let packet = forge(&link, 4, &inner[14..]);
        assert_eq!(link.pair.sides[1].open(&packet).len(), delivered);
    }
    assert_eq!(link.pair.sides[1].protect.dropped("outside_selectors"), 1);
}

#[test]
fn padding_for_confidentiality_is_cut_off_and_dummy_packets_mean_nothing() {
    let mut link = connected();
    let inner = datagram(0).build();
    let padded = forge(&link, 4, &[&inner[14..], &[0; 100]].concat());
    assert_eq!(link.pair.sides[1].open(&padded)[0].len(), inner.len());
    // From our own kind of peer, this would report an MTU of 1,280.
    let dummy = forge(&link, esp::DUMMY, &[0, 5, 0]);
    assert!(link.pair.sides[1].open(&dummy).is_empty());
    link.run(1);
    assert!(link.pair.sides[1].status().contains("mtu 1438"));
    assert_eq!(link.pair.sides[1].protect.account().total_dropped(), 0);
}

#[test]
fn bare_esp_is_taken_on_a_child_in_udp_and_leaves_the_peers_port_alone() {
    let mut link = connected();
    let sealed = link.pair.sides[0].seal(&datagram(0).build()).remove(0);
    let bare =
        Builder::ip(path(0).local, path(1).local, esp::PROTOCOL).payload(&payload_of(&sealed));
    assert_eq!(link.pair.sides[1].open(&bare.build()).len(), 1);
    link.run(1);
    assert_eq!(link.pair.sides[1].control.paths().next().unwrap().1, path(1));
}

#[test]
fn esp_from_elsewhere_neither_moves_a_peer_without_a_nat_nor_shows_that_it_is_reachable() {
    let mut link =
        Link::of([0, 1].map(|side| Tunnel { in_udp: false, ..ike_tunnel(side, |_| {}) }));
    link.connect();
    link.fault = Box::new(|_, _| vec![]);
    for (source, state) in [([198, 18, 1, 1], "up"), ([198, 18, 1, 66], "silent")] {
        for _ in 0..22 {
            let sealed = link.pair.sides[0].seal(&datagram(0).build()).remove(0);
            let moved = Builder::ip(source.into(), path(1).local, esp::PROTOCOL);
            assert_eq!(link.pair.sides[1].open(&moved.payload(&sealed[34..]).build()).len(), 1);
            assert_eq!(link.pair.cross(1, &datagram(1).build()).len(), 1);
            link.run(1);
        }
        assert_eq!(link.status(1).state, state);
        assert_eq!(link.pair.sides[1].control.paths().next().unwrap().1.remote.ip(), path(0).local);
    }
}

#[test]
fn a_child_stops_at_its_last_number_and_at_its_hard_limit_of_bytes() {
    type Wear = fn(&Session);
    let cases: [(Wear, &str); 2] = [
        (
            |it| it.shared_number.as_ref().unwrap().store(LAST_SHARED_NUMBER - 3, Relaxed),
            "no_sequence_number",
        ),
        (|it| it.outbound[0].bytes.store(it.hard_byte_limit() - 3 * 28, Relaxed), "sa_expired"),
    ];
    for (wear, reason) in cases {
        let mut link = connected();
        wear(&child(&link.pair.sides[0].gateway));
        let delivered = (0..10).flat_map(|_| link.pair.cross(0, &datagram(0).build())).count();
        assert_eq!(delivered, 3);
        assert_eq!(link.pair.sides[0].protect.dropped(reason), 7);
        link.run(3);
        assert_eq!(link.pair.carries(), [true; 2]);
    }
}

#[test]
fn super_frames_take_their_numbers_from_the_shared_counter() {
    let tunnels = [0, 1].map(|side| ike_tunnel(side, |_| {}));
    let mut pair = Pair::on(TestPort::new().super_frames(), tunnels);
    pair.run(Duration::from_secs(1));
    let near = &mut pair.sides[0];
    // Another slice has taken these.
    let child = child(&near.gateway);
    let counter = child.shared_number.as_ref().unwrap();
    counter.store(100, Relaxed);
    let mark = near.id.mark();
    near.protect.push_with(LAN, &datagram(0).payload(&[0; 3000]).build(), |frame| {
        frame.set_mark(mark);
        frame.set_offload(Offload::unfinished(34, 6).with_segment_size(1000));
    });
    let (offload, frame) = near.protect.take_offloaded(WAN).remove(0);
    let packets = frame[42..].chunks(offload.segment_size().unwrap());
    let numbers_and_ivs: Vec<_> = packets.map(|it| [it[7], it[15]]).collect();
    assert_eq!(numbers_and_ivs, [[101; 2], [102; 2], [103; 2]]);
    assert_eq!(counter.load(Relaxed), 103);
}

#[test]
fn a_child_knows_the_packets_that_it_has_sent() {
    let link = connected();
    let child = child(&link.pair.sides[0].gateway);
    child.shared_number.as_ref().unwrap().store(100, Relaxed);
    assert_eq!(
        [0, 1, 100, 101].map(|it| child.has_sent(child.peer_spi, it)),
        [false, true, true, false]
    );
    assert!(!child.has_sent(child.spi, 1));
}

#[test]
fn the_status_has_the_childs_cipher_and_the_bytes_of_all_children_so_far() {
    let mut link = Link::new(|_, ike| ike.rekey_time = Duration::from_secs(1));
    link.connect();
    for _ in 0..10 {
        link.pair.carries();
        link.pair.cross(0, &datagram(0).build());
        link.run(1);
    }
    let status = link.status(0);
    assert_eq!([status.sent_bytes, status.received_bytes], [20 * 28, 10 * 28]);
    assert_eq!((&*status.cipher, status.encapsulation), ("aes128-gcm", Some("udp")));
    assert!(status.heard_seconds_ago.is_some_and(|it| it <= 1));
}

#[test]
fn a_packet_too_big_about_a_childs_packet_lowers_the_mtu() {
    let mut link = Link::new(|_, _| {});
    let remote = "[2001:db8::2]:4500".parse().unwrap();
    let path = Path { local: "2001:db8::1".parse().unwrap(), remote };
    let near = &mut link.pair.sides[0];
    near.control.set_path(near.id, Some(path));
    link.connect();
    let quote = link.pair.sides[0].seal(&datagram(0).build()).remove(0).split_off(14);
    let error = Builder::icmp("2001:db8::fe".parse().unwrap(), path.local, 2, 0, 1400);
    link.pair.sides[0].open(&error.payload(&quote).build());
    link.tick();
    assert!(link.pair.sides[0].status().contains("mtu 1310"));
}
