//! The queues between the slices and the control plane, in a flood.

use super::*;
use crate::gateway::ike::Endpoints;
use crate::gateway::ike_inbox::IkeInbox;
use std::sync::atomic::Ordering::SeqCst;

/// A first message of IKE, for the second side.
fn call() -> Vec<u8> {
    let mut link = Link::new(|_, _| {});
    link.tick();
    link.log.remove(0).1
}

#[test]
fn the_inbox_is_bounded_in_messages_and_bytes_and_keeps_a_quarter_for_known_sas() {
    let end = path(0).remote;
    let from = Endpoints { local: end, remote: end };
    for (len, capacity) in [(28, 4096), (32 << 10, 64)] {
        let mut inbox = IkeInbox::default();
        let message = vec![0; len];
        for (is_known, expected) in [(false, capacity / 4 * 3), (true, capacity / 4)] {
            let taken = (0..5000).filter(|_| inbox.push(from, &message, is_known).is_ok());
            assert_eq!(taken.count(), expected);
        }
        assert_eq!(inbox.push(from, &message, true), Err("control_busy"));
        inbox.clear();
        assert_eq!(inbox.push(from, &message, false), Ok(()));
    }
    assert_eq!(IkeInbox::default().push(from, &[0; (32 << 10) + 1], true), Err("too_long"));
}

#[test]
fn answers_to_strangers_get_only_half_of_the_outbox() {
    let mut link = connected();
    link.pair.sides[0].control.configure(&[]).unwrap();
    link.tick();
    let (_, delete) = link.log.pop().unwrap();
    let call = payload_of(&call());
    let far = &mut link.pair.sides[1];
    for spi in 1..=3000u64 {
        far.open(&from_first_side(500, 500, &[&spi.to_be_bytes(), &call[8..]].concat()));
    }
    far.open(&delete);
    far.control.poll(link.pair.now);
    assert_eq!(lock(&far.gateway.shared.outbox).len(), 2048 + 1);
}

#[test]
fn the_control_plane_polls_without_being_woken_only_during_a_flood() {
    let mut link = connected();
    let call = call();
    for (messages, is_flood) in [(200, false), (201, true), (0, false)] {
        link.run(1);
        let far = &mut link.pair.sides[1];
        (0..messages).for_each(|_| _ = far.open(&call));
        (0..2).for_each(|_| far.control.poll(link.pair.now));
        assert_eq!(far.gateway.shared.is_control_awake.load(SeqCst), is_flood);
    }
}

#[test]
fn what_is_not_ike_on_its_port_and_ike_that_no_tunnel_takes_have_their_names() {
    let mut link = connected();
    let esp = payload_of(&link.pair.sides[0].seal(&datagram(0).build())[0]);
    assert!(link.pair.sides[1].open(&from_first_side(500, 500, &esp)).is_empty());
    assert_eq!(link.pair.sides[1].protect.dropped("bad_handshake"), 1);

    let mut without_ike = Side::new(1, tunnel(1, |_| {}), false);
    without_ike.open(&call());
    assert_eq!(without_ike.protect.dropped("unexpected_ike"), 1);
}

#[test]
fn ike_from_the_peer_of_another_kind_of_tunnel_is_taken_if_a_tunnel_of_ike_may_be_meant() {
    let elsewhere = Path { remote: ([198, 18, 1, 7], DEFAULT_PORT).into(), ..path(1) };
    for (ike_path, dropped) in [(None, 0), (Some(path(1)), 0), (Some(elsewhere), 1)] {
        for is_ike_first in [true, false] {
            let mut far = Side::new(1, tunnel(1, |_| {}), false);
            let other_nets = vec!["198.18.7.0/24".parse().unwrap()];
            let of_ike =
                Tunnel { name: "ike".into(), remote_nets: other_nets, ..ike_tunnel(1, |_| {}) };
            let mut tunnels = [(of_ike, ike_path), (tunnel(1, |_| {}), Some(path(1)))];
            tunnels.rotate_left(usize::from(!is_ike_first));
            let ids = far.control.configure(&tunnels.clone().map(|it| it.0)).unwrap();
            ids.into_iter().zip(tunnels).for_each(|(id, (_, path))| far.control.set_path(id, path));
            far.open(&call());
            assert_eq!(far.protect.dropped("unexpected_ike"), dropped);
        }
    }
}

#[test]
fn the_control_plane_ends_half_open_sas() {
    let mut link = connected();
    let call = call();
    let mut answer = |seconds: u32| {
        link.run(seconds);
        let far = &mut link.pair.sides[1];
        far.open(&call);
        far.control.poll(link.pair.now);
        far.protect.advance(TICK);
        payload_of(&far.protect.take(WAN)[0])
    };
    let first = answer(0);
    assert_eq!(answer(14), first);
    assert_ne!(answer(2), first);
}
