//! NAT traversal, and when an SA moves to another address or port.

use super::*;
use std::net::SocketAddr;

/// A NAT in front of each end that has the number of a public host here. It adds `shift` to the near end's ports.
#[derive(Clone, Copy)]
struct Nats {
    public: [Option<u8>; 2],
    shift: u16,
}

impl Nats {
    const NEAR_ONLY: Nats = Nats { public: [Some(101), None], shift: 1000 };
    const BOTH: Nats = Nats { public: [Some(101), Some(109)], shift: 1000 };

    fn translate(self, message: &mut Message) -> Fate {
        let Endpoints { local, remote } = &mut message.ends;
        if let Some(public) = self.public[message.sender] {
            local.set_ip(host(public));
        }
        if message.sender == NEAR {
            local.set_port(local.port() + self.shift);
            remote.set_ip(host(9));
        } else if [PORT, DEFAULT_PORT].contains(&(remote.port().wrapping_sub(self.shift))) {
            *remote = SocketAddr::new(host(1), remote.port() - self.shift);
        } else {
            return Fate::Lost;
        }
        Fate::Passed
    }

    fn join(self) -> Wire {
        let mut wire = Wire::new(|side, ike| {
            ike.local_id = ["near", "far"][side].parse().ok();
            ike.remote_id = ["far", "near"][side].parse().ok();
        });
        let called = self.public[FAR].unwrap_or(9);
        wire.end(NEAR).set_configured(Some(path([1, called])), Time::default());
        wire.run_with(1, |it| self.translate(it));
        assert_eq!(wire.children(), [1, 1]);
        wire
    }
}

fn peer_port(wire: &Wire, side: usize) -> Option<u16> {
    wire.ends[side][0].path().map(|path| path.remote.port())
}

#[test]
fn without_a_nat_esp_is_bare_and_there_are_no_keepalives_unless_an_end_wants_udp() {
    for wants_udp in [None, Some(NEAR), Some(FAR)] {
        let mut wire = Wire::new(|_, _| {});
        if let Some(side) = wants_udp {
            wire.end(side).forces_udp = true;
        }
        wire.run(80);
        for side in [NEAR, FAR] {
            assert_eq!(wire.child(side).in_udp, wants_udp.is_some());
            let expected = if wants_udp.is_some() { 2 } else { 0 };
            assert_eq!(gaps(&wire.keepalives[side]), vec![seconds(25); expected]);
        }
        let port = if wants_udp.is_some() { DEFAULT_PORT } else { PORT };
        assert_eq!(wire.requests(NEAR, IKE_AUTH).next().unwrap().ends.remote.port(), port);
    }
}

#[test]
fn a_peer_on_another_port_is_called_there_from_the_start() {
    let mut wire = Wire::new(|_, _| {});
    let remote = (host(9), 14_500).into();
    wire.end(NEAR).forces_udp = true;
    wire.end(NEAR).set_configured(Some(Path { local: host(1), remote }), Time::default());
    wire.run(1);
    let expected = Endpoints { local: (host(1), DEFAULT_PORT).into(), remote };
    assert!(wire.log.iter().all(|it| it.sender == FAR || it.ends == expected));
    assert_eq!(wire.children(), [1, 1]);
}

#[test]
fn ike_auth_on_the_first_port_is_named_and_ignored_if_esp_goes_in_udp() {
    let mut wire = Wire::new(|_, _| {});
    wire.end(FAR).forces_udp = true;
    let request = wire.catch_request(IKE_AUTH);
    let mut copy = request.clone();
    copy.ends.remote.set_port(PORT);
    assert!(wire.deliver(&copy).is_empty());
    assert!(wire.cause(FAR).contains("stays on port 500"));
    wire.pass(&request);
    assert!(wire.join().child(FAR).in_udp);
}

#[test]
fn a_wan_that_is_a_socket_refuses_an_sa_without_udp() {
    for in_udp in [false, true] {
        let mut wire = Wire::new(|_, ike| ike.requires_udp = true);
        wire.end(NEAR).forces_udp = in_udp;
        wire.run(1);
        assert_eq!(wire.children(), [usize::from(in_udp); 2]);
        assert_eq!(wire.cause(FAR).contains("no NAT traversal"), !in_udp);
    }
}

#[test]
fn what_a_caller_does_not_announce_is_not_announced_to_it() {
    let mut wire = Wire::new(|_, _| {});
    wire.end(FAR).forces_udp = true;
    let call = wire.catch_request(IKE_SA_INIT).edited(|it| it.notifies.clear());
    assert!(wire.answer_to(&call).payloads().notifies.is_empty());
}

#[test]
fn a_copy_of_a_message_from_elsewhere_does_not_move_an_sa_without_a_nat() {
    for (source, moves) in [(66, false), (1, true)] {
        let mut wire = Wire::joined(|_, _| {});
        let mut copy = wire.catch(|it| it.sender == NEAR);
        let before = copy.ends.local;
        copy.ends.local = (host(source), DEFAULT_PORT).into();
        copy.ends.remote.set_port(DEFAULT_PORT);
        assert_eq!(wire.answer_to(&copy).ends.remote, copy.ends.local);
        let expected = if moves { copy.ends.local } else { before };
        assert_eq!(wire.end(FAR).path().unwrap().remote, expected);
    }
}

#[test]
fn a_new_message_moves_a_peer_behind_a_nat_but_a_repeat_or_the_first_port_does_not() {
    let mut wire = Nats::NEAR_ONLY.join();
    assert_eq!([NEAR, FAR].map(|side| wire.end(side).follows_peer()), [false, true]);
    let mut request = wire.request(NEAR, INFORMATIONAL, &Payloads::default());
    for port in [6000, 7000] {
        request.ends.local.set_port(port);
        assert_eq!(wire.answer_to(&request).ends.remote.port(), port);
        assert_eq!(peer_port(&wire, FAR), Some(6000));
    }
    let mut next = request.with_header(|it| it.id += 1);
    next.ends.remote.set_port(PORT);
    wire.answer_to(&next);
    assert_eq!(peer_port(&wire, FAR), Some(6000));
}

#[test]
fn esp_moves_only_a_peer_behind_a_nat_and_only_on_a_child_in_use() {
    let follow = |wire: &mut Wire, spi: u32| {
        let path = Path { local: host(9), remote: (host(1), DEFAULT_PORT).into() };
        let before = wire.end(FAR).path();
        wire.act(FAR, |connections, _, context| connections[0].follow(spi, path, context));
        wire.end(FAR).path() != before
    };
    for mut wire in [Wire::joined(|_, _| {}), Nats::BOTH.join()] {
        let spi = wire.child(FAR).spi;
        assert!(!follow(&mut wire, spi));
    }
    let mut wire = Nats::NEAR_ONLY.join();
    let old = wire.child(FAR).spi;
    wire.wear_child(NEAR);
    wire.run_with(1, |it| Nats::NEAR_ONLY.translate(it));
    let new = wire.child(FAR).spi;
    assert!(!follow(&mut wire, old));
    assert!(follow(&mut wire, new));
}

#[test]
fn a_tunnel_between_two_nats_heals_after_a_mapping_has_changed() {
    let mut wire = Nats::BOTH.join();
    // The near end asks so often that the far end would never have a reason to.
    wire.end(NEAR).settings.liveness_timeout = seconds(6);
    let child = wire.child(FAR);
    child.is_off_path.store(true, Relaxed);
    let changed = Nats { shift: 2000, ..Nats::BOTH };
    for _ in 0..45 {
        child.inbound[0].packets.fetch_add(1, Relaxed);
        wire.run_with(1, |it| changed.translate(it));
    }
    assert_eq!(peer_port(&wire, FAR), Some(DEFAULT_PORT + 2000));
}

#[test]
fn an_sa_ends_when_the_tunnel_is_given_other_addresses() {
    // Nothing can be sent from an address that we have lost, so only another peer brings a Delete.
    for (side, hosts, children, deletes) in [
        (NEAR, Some([2, 9]), 0, 0),
        (NEAR, Some([1, 8]), 0, 1),
        (NEAR, None, 1, 0),
        (FAR, Some([9, 2]), 0, 1),
        (FAR, Some([9, 1]), 1, 0),
    ] {
        let mut wire = Wire::joined(|_, _| {});
        let now = wire.now;
        wire.end(side).set_configured(hosts.map(path), now);
        wire.run_with(1, |it| if it.is_request(IKE_SA_INIT) { Fate::Lost } else { Fate::Passed });
        assert_eq!(wire.children()[side], children, "{hosts:?}");
        assert_eq!(wire.requests(side, INFORMATIONAL).count(), deletes, "{hosts:?}");
    }
}

#[test]
fn a_peer_that_has_moved_behind_its_nat_stays_when_our_other_address_changes() {
    let mut wire = Nats::NEAR_ONLY.join();
    let now = wire.now;
    wire.end(FAR).configured = Some(path([7, 2]));
    wire.end(FAR).set_configured(Some(path([8, 2])), now);
    wire.tick();
    assert_eq!(wire.children(), [1, 1]);
}

#[test]
fn networks_that_only_another_path_serves_get_a_child_on_the_path_in_use() {
    let mut wire = Wire::joined(|_, _| {});
    // The peer calls from another address too, and asks for only one pair of networks there.
    let mut second = connection(NEAR, Some([2, 9]), |ike| ike.local_id = Some(host(1).into()));
    second.selectors = selectors(NEAR, 1);
    wire.ends[NEAR].push(second);
    wire.end(FAR).settings.remote_id = Some(host(1).into());
    wire.run(3);
    wire.ends[NEAR][1].selectors = selectors(NEAR, 2);
    assert_eq!(wire.end(FAR).path().unwrap().remote.ip(), host(2));
    assert_eq!(wire.children()[FAR], 1);
    wire.run(40);
    assert_eq!(wire.children()[FAR], 4);
    assert!(wire.requests(FAR, CREATE_CHILD_SA).all(|it| it.ends.remote.ip() == host(2)));
}

#[test]
fn an_ike_rekey_under_way_does_not_keep_the_old_peer() {
    let mut wire = Wire::joined(|side, ike| ike.ike_rekey_time = seconds([5, 5000][side]));
    let answer = wire.catch_response(CREATE_CHILD_SA);
    let now = wire.now;
    wire.end(NEAR).set_configured(Some(path([1, 8])), now);
    wire.pass(&answer);
    assert_eq!(wire.children()[NEAR], 0);
    assert_eq!(wire.catch_request(IKE_SA_INIT).ends.remote.ip(), host(8));
}

#[test]
fn only_the_children_on_the_newest_path_are_sent_with() {
    // The peer calls again, to another of our addresses or from another port of its NAT.
    for (called, shift, children) in [(8, 0, 1), (9, 1000, 1), (9, 0, 2)] {
        let mut wire = Wire::new(|_, _| {});
        wire.end(FAR).forces_udp = true;
        wire.end(FAR).settings.local_id = Some(host(9).into());
        let mut wire = wire.join();
        let again = connection(NEAR, Some([1, called]), |it| it.remote_id = Some(host(9).into()));
        wire.ends[NEAR].push(again);
        wire.run_with(2, |message| {
            if message.sender == NEAR {
                message.ends.local.set_port(message.ends.local.port() + shift);
            }
            Fate::Passed
        });
        assert_eq!(wire.ike_sas()[FAR], 2);
        assert_eq!(wire.children()[FAR], children, "{called} {shift}");
    }
}

#[test]
fn an_end_behind_a_nat_does_not_follow_a_message_from_elsewhere() {
    let mut wire = Nats::BOTH.join();
    let before = peer_port(&wire, FAR);
    let request = wire.request(NEAR, INFORMATIONAL, &Payloads::default());
    wire.answer_to(&request.sent_from(host(66)));
    assert_eq!(peer_port(&wire, FAR), before);
}
