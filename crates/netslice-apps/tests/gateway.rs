//! The gateway's handshake, rekeying and selectors, in virtual time.

mod common;
mod pair;

use common::{Random, patched, sound};
use netslice::Time;
use netslice::wire::Builder;
use netslice::wire::header::Tcp;
use netslice_apps::esp::{Cipher, Outbound, Plaintext};
use netslice_apps::gateway::*;
use pair::*;
use std::collections::HashSet;
use std::time::Duration;

const SECOND: Duration = Duration::from_secs(1);

#[test]
fn every_cipher_carries_every_size_unchanged() {
    for &cipher in Cipher::ALL {
        let mut pair = Pair::joined(|keys| keys.cipher = cipher);
        for (len, from) in (42..1400).step_by(7).zip([0, 1].into_iter().cycle()) {
            let packet = datagram(from).min_len(len);
            let arrived = pair.cross(from, &packet.build());
            assert_eq!(arrived[0][12..], packet.ttl(62).build()[12..], "{cipher}");
        }
    }
}

#[test]
fn rekeying_by_time_and_by_volume_loses_nothing_even_if_handshakes_are_lost() {
    let limits = [(5 * SECOND, u64::MAX), (3600 * SECOND, 100_000)];
    for limits in limits {
        let mut pair = Pair::joined(|keys| (keys.rekey_time, keys.rekey_bytes) = limits);
        let mut random = Random(1);
        let mut spis = HashSet::new();
        let mut under_way = [const { Vec::<Vec<u8>>::new() }; 2];
        for _ in 0..6000 {
            for (from, under_way) in under_way.iter_mut().enumerate() {
                let sealed = pair.sides[from].seal(&datagram(from).min_len(500).build());
                spis.insert(sealed[0][42..46].to_vec());
                let late = std::mem::replace(under_way, sealed);
                late.iter().for_each(|it| assert_eq!(pair.sides[1 - from].open(it).len(), 1));
            }
            pair.tick(|_| random.below(4) > 0);
        }
        assert!(spis.len() > 40, "{}", spis.len());
    }
}

#[test]
fn keys_that_cannot_be_renewed_are_given_up() {
    let mut pair = Pair::joined(|keys| keys.rekey_time = 10 * SECOND);
    (0..650).for_each(|_| pair.tick(|frame| !is_handshake(frame)));
    assert_eq!(pair.carries(), [true; 2]);
    (0..100).for_each(|_| pair.tick(|frame| !is_handshake(frame)));
    assert_eq!(pair.carries(), [false; 2]);
    pair.run(6 * SECOND);
    assert_eq!(pair.carries(), [true; 2]);
}

#[test]
fn a_replayed_or_changed_handshake_never_reaches_the_control_plane() {
    let mut pair = Pair::joined(|_| {});
    for side in 0..2 {
        let first = pair.log[side].iter().find(|frame| is_handshake(frame)).unwrap().clone();
        pair.sides[1 - side].open(&first);
        for at in 46..first.len() {
            let mut changed = first.clone();
            changed[at] ^= 0x10;
            pair.sides[1 - side].open(&changed);
        }
        let dropped = ["replayed", "unknown_peer", "bad_handshake"]
            .map(|reason| pair.sides[1 - side].protect.dropped(reason));
        assert_eq!(dropped, [1, 8, first.len() as u64 - 54]);
    }
}

#[test]
fn a_replay_after_a_restart_takes_over_nothing() {
    let mut pair = Pair::joined(|_| {});
    let old = pair.log[0].clone();
    let data = pair.sides[0].seal(&datagram(0).build());
    pair.sides[1] = Side::new(1, tunnel(1, |_| {}), false);
    for frame in old.iter().chain(&data) {
        assert!(pair.sides[1].open(frame).is_empty());
        pair.tick(|_| false);
    }
    assert!(pair.sides[1].status().contains("waiting"));
    pair.run(5 * SECOND);
    assert_eq!(pair.carries(), [true; 2]);
}

#[test]
fn ends_that_disagree_say_why_and_carry_nothing() {
    let mut narrower = tunnel(0, |_| {});
    narrower.remote_nets = vec!["198.19.0.0/25".parse().unwrap()];
    for (near, reason) in [
        (narrower, "mirror image"),
        (tunnel(0, |keys| keys.cipher = Cipher::Aes256Gcm), "another cipher"),
        (tunnel(0, |keys| keys.private_key = key(2)), "waiting"),
    ] {
        let mut pair = Pair::of([near, tunnel(1, |_| {})]);
        pair.run(3 * SECOND);
        assert_eq!(pair.carries(), [false; 2]);
        assert!(pair.sides[1].status().contains(reason), "{}", pair.sides[1].status());
    }
}

#[test]
fn only_a_fresh_authentic_packet_moves_the_peer() {
    let mut pair = Pair::joined(|_| {});
    let [older, newer, newest] =
        [(); 3].map(|()| pair.sides[0].seal(&datagram(0).build()).remove(0));
    let moved = |frame: &[u8]| patched(frame.to_vec(), 26, &[198, 18, 9, 9]);
    let mut forged = moved(&newest);
    forged[70] ^= 1;
    let cases = [
        (newer.clone(), 1),
        (moved(&newer), 1),
        (moved(&older), 1),
        (forged, 1),
        (moved(&newest), 9),
    ];
    for (frame, subnet) in cases {
        pair.sides[1].open(&frame);
        pair.tick(|_| false);
        assert_eq!(pair.sides[1].seal(&datagram(1).build())[0][32], subnet);
    }
}

#[test]
fn selectors_hold_both_ways_and_nothing_passes_in_the_clear() {
    let mut pair = Pair::joined(|_| {});
    for (from, to) in [("198.18.5.2:1", HOSTS[1]), (HOSTS[0], "198.19.5.2:1")] {
        let stray = common::udp(from, to).build();
        assert!(pair.sides[0].seal(&stray).is_empty());
        // A peer that does not check.
        let Side { protect, id, .. } = &mut pair.sides[0];
        protect.push_with(LAN, &stray, |frame| frame.set_mark(id.mark()));
        let sealed = protect.take(WAN).remove(0);
        assert!(pair.sides[1].open(&sealed).is_empty());
    }
    assert!(pair.sides[1].open(&datagram(0).build()).is_empty());
    let [near, far] = &mut pair.sides;
    let dropped = [near.selectors.dropped("no_tunnel"), far.selectors.dropped("outside_selectors")];
    assert_eq!((dropped, far.protect.dropped("clear")), ([2, 2], 1));
}

#[test]
fn dscp_and_ecn_carry_over_as_rfc_6040_says() {
    let mut pair = Pair::joined(|_| {});
    for (inner, outer, expected) in [
        (2, 2, Some(2)),
        (2, 3, Some(3)),
        (1, 3, Some(3)),
        (2, 1, Some(1)),
        (0, 2, Some(0)),
        (0, 3, None),
    ] {
        let sealed =
            pair.sides[0].seal(&patched(datagram(0).build(), 15, &[0xb8 | inner])).remove(0);
        assert_eq!(sound(&sealed).traffic_class(), 0xb8 | inner);
        let arrived = pair.sides[1].open(&patched(sealed, 15, &[outer])).pop();
        assert_eq!(arrived.map(|it| sound(&it).traffic_class()), expected.map(|ecn| 0xb8 | ecn));
    }
}

#[test]
fn a_syn_gets_an_mss_that_fits_wherever_its_option_stands() {
    let mut pair = Pair::joined(|_| {});
    for at in 0..4 {
        let from = HOSTS[0].parse().unwrap();
        let to = HOSTS[1].parse().unwrap();
        let mut options = [1; 8];
        options[at..at + 4].copy_from_slice(&[2, 4, 0x05, 0xb4]);
        let mut syn = Builder::tcp(from, to, Tcp::SYN).payload(&options).build();
        syn[46] = 7 << 4;
        netslice::wire::Packet::parse(&mut syn[..]).unwrap().recompute_checksums();
        let arrived = pair.cross(0, &syn).remove(0);
        sound(&arrived);
        assert_eq!(arrived[56 + at..][..2], (1438u16 - 40).to_be_bytes());
    }
}

#[test]
fn a_reload_disturbs_only_the_tunnels_that_it_changes() {
    let mut pair = Pair::joined(|_| {});
    let mut other = tunnel(0, |keys| keys.peer_key = key(2).public());
    let Side { control, id, .. } = &mut pair.sides[0];
    assert!(control.configure(&[tunnel(0, |_| {}), other.clone()]).is_err());
    other.name = "other".into();
    other.remote_nets = vec!["198.19.9.0/24".parse().unwrap()];
    assert_eq!(control.configure(&[other, tunnel(0, |_| {})]).unwrap()[1], *id);
    assert_eq!(pair.carries(), [true; 2]);
}

#[test]
fn no_damaged_frame_gets_through_or_escapes_the_account() {
    let mut pair = Pair::joined(|_| {});
    let mut random = Random(1);
    for round in 0..30_000 {
        let frame = datagram(0).payload(b"the secret").min_len(60 + random.below(1500)).build();
        let frame = if round % 2 == 0 { random.damage(frame) } else { frame };
        for sealed in pair.sides[0].seal(&frame) {
            assert!(!sealed.windows(10).any(|bytes| bytes == b"the secret"));
            let arrived = pair.sides[1].open(&random.damage(sealed));
            assert!(arrived.iter().all(|frame| frame[30..34] == [198, 19, 0, 2]));
        }
        pair.sides[0].selectors.take(LAN);
    }
    for Side { selectors, protect, .. } in &mut pair.sides {
        selectors.finish();
        protect.finish();
        for account in [selectors.account(), protect.account()] {
            assert!(account.balanced() && account.held == 0 && account.sent > 3000, "{account}");
        }
    }
}

#[test]
fn probes_find_a_path_that_drops_long_packets_in_silence_and_that_it_has_healed() {
    let mut pair = Pair::of([0, 1].map(|side| tunnel(side, |_| {})));
    (0..40).for_each(|_| pair.tick(|frame| frame.len() <= 1400));
    assert!(pair.sides.iter_mut().all(|side| side.status().ends_with("mtu 1214\n")));
    // A sender that is told and does not listen still gets through.
    let sealed = pair.sides[0].seal(&datagram(0).min_len(1400).build());
    assert!(sealed.len() == 2 && sealed.iter().all(|frame| frame.len() <= 1294));
    assert_eq!(pair.sides[0].selectors.take(LAN)[0][34..42][6..], 1214u16.to_be_bytes());
    assert_eq!(sealed.iter().rev().flat_map(|frame| pair.sides[1].open(frame)).count(), 1);
    pair.run(610 * SECOND);
    assert!(pair.sides.iter_mut().all(|side| side.status().ends_with("mtu 1438\n")));
}

#[test]
fn a_packet_that_was_held_back_over_a_rekeying_moves_nothing() {
    let mut pair = Pair::joined(|keys| keys.rekey_time = 5 * SECOND);
    pair.run(3 * SECOND);
    let held = pair.sides[0].seal(&datagram(0).build()).remove(0);
    pair.run(3 * SECOND);
    assert_eq!(pair.sides[1].open(&patched(held, 26, &[198, 18, 9, 9])).len(), 1);
    pair.tick(|_| false);
    assert_eq!(pair.sides[1].seal(&datagram(1).build())[0][30..34], [198, 18, 1, 1]);
}

#[test]
fn an_error_from_a_router_beyond_the_peer_passes_and_a_redirect_does_not() {
    let mut pair = Pair::joined(|_| {});
    let quote = datagram(1).build().split_off(14);
    for (kind, count) in [(11, 1), (5, 0)] {
        let error = Builder::icmp([198, 18, 7, 7].into(), [198, 19, 0, 2].into(), kind, 0, 0);
        assert_eq!(pair.cross(0, &error.payload(&quote).build()).len(), count);
    }
}

#[test]
fn a_peer_that_was_written_from_the_manual_is_understood() {
    let mut second = Side::new(1, tunnel(1, |_| {}), false);
    let now = Time::from_nanos(1 << 60);
    let mut reference = reference::ReferencePeer::new(1);
    let noise = reference.noise(&reference::ReferencePeer::offer());
    let response = reference.call(&noise, &mut second, now).remove(0);
    let keys = reference.finish(&response).remove(0);
    let inner = datagram(0).build().split_off(14);
    let mut packet =
        [&[0; 16], &inner[..], &vec![0; keys.cipher.trailer_len(inner.len())]].concat();
    let plain = Plaintext { bytes: &mut packet, len: inner.len(), next_header: 4 };
    Outbound::new(&keys, 0).unwrap().seal([plain].into_iter());
    assert_eq!(second.open(&reference::to_second(&packet)).len(), 1);
}
