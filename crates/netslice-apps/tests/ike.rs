//! IKEv2 between two gateways, in virtual time.

mod pair;

use netslice::graph::Mapping;
use netslice::wire::{Builder, Packet, Prefix};
use netslice::{Batch, Context, Graph, Harness, Options, PortSpec, Stage, TestPort, Time};
use netslice_apps::gateway::*;
use pair::ike::*;
use pair::*;
use std::sync::{Arc, Mutex};
use std::time::Duration;

const fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

fn nets(texts: &[&str]) -> Vec<Prefix> {
    texts.iter().map(|text| text.parse().unwrap()).collect()
}

/// Tunnels that rekey often, with so many selectors that their messages need fragments.
fn restless() -> Link {
    let mut link = Link::of([0, 1].map(|side| {
        let mut tunnel = ike_tunnel(side, |ike| {
            ike.rekey_time = seconds(4);
            ike.ike_rekey_time = seconds(6);
        });
        let more = |site: usize| {
            (1..30).map(move |net| {
                format!("198.{}.{}.0/24", 18 + site, 100 + net).parse::<Prefix>().unwrap()
            })
        };
        tunnel.local_nets.extend(more(side));
        tunnel.remote_nets.extend(more(1 - side));
        tunnel
    }));
    link.latency = 2;
    link
}

#[test]
fn every_exchange_survives_the_loss_duplication_and_delay_of_each_message() {
    let run = |victim: usize, delays: &'static [u32]| {
        let mut link = restless();
        link.fault =
            Box::new(move |number, _| if number == victim { delays.into() } else { vec![0] });
        assert!(link.connect() < seconds(3), "message {victim}: {delays:?}");
        link.has_load = true;
        link.run_until("rekeys", |link| {
            (0..2)
                .map(|side| link.status(side))
                .all(|it| it.handshakes >= 3 && it.ike.unwrap().ike_sas >= 2)
        });
        link.run(2);
        assert_eq!(link.lost(), 0, "message {victim}: {delays:?}");
        assert_eq!(
            [0, 1].map(|side| link.status(side).trouble),
            [None; 2],
            "message {victim}: {delays:?}"
        );
        link.log
    };
    let log = run(usize::MAX, &[]);
    let messages: Vec<_> = log.iter().filter_map(|(_, frame)| ike_message(frame)).collect();
    assert!((34..=37).all(|exchange| messages.iter().any(|it| it[18] == exchange)));
    assert!(messages.iter().any(|it| it[16] == 53) && log.iter().all(|it| it.1.len() <= 14 + 1280));
    for victim in 0..log.len() {
        for delays in [&[][..], &[0, 0, 9], &[12]] {
            run(victim, delays);
        }
    }
}

#[test]
fn a_thousand_rekeys_that_collide_lose_no_packet() {
    let mut link = Link::new(|_, ike| {
        ike.rekey_time = seconds(1);
        ike.ike_rekey_time = seconds(7);
    });
    link.connect();
    link.has_load = true;
    link.run_until("1,000 rekeys", |link| link.status(0).handshakes > 1000);
    assert_eq!(link.lost(), 0);
    let requests = |side: usize| {
        let sent = link.log.iter().filter(|it| it.0 == side).filter_map(|it| ike_message(&it.1));
        sent.filter(|message| message[18] == 36 && message[19] & 0x20 == 0).count()
    };
    assert!(requests(0) > 300 && requests(1) > 300);
    for status in [0, 1].map(|side| link.status(side)) {
        assert!(
            status.ike.as_ref().unwrap().ike_sas > 40 && status.outbound_sas <= 3,
            "{status:?}"
        );
        assert_eq!(status.trouble, None);
    }
}

#[test]
fn rekeys_go_on_over_a_link_that_loses_a_fifth_of_the_messages() {
    let mut link = restless();
    link.fault =
        Box::new(|number, _| match (number as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32 {
            random if random % 5 == 0 => vec![],
            random => vec![(random % 7) as u32],
        });
    link.pair.sides[1].control.set_path(link.pair.sides[1].id, Some(path(1)));
    link.run(200);
    link.fault = Box::new(|_, _| vec![0]);
    link.run(40);
    link.has_load = true;
    link.run(20);
    assert_eq!(link.lost(), 0);
    assert!(link.status(0).handshakes > 20);
}

#[test]
fn two_ends_that_call_at_once_keep_their_tunnel() {
    for lag in 0..12 {
        let mut link = Link::new(|_, _| {});
        link.latency = 2;
        (0..lag).for_each(|_| link.tick());
        link.pair.sides[1].control.set_path(link.pair.sides[1].id, Some(path(1)));
        // Data overtakes IKE, so it must not go on a child before the peer has that.
        link.fault = Box::new(|_, _| vec![2]);
        link.connect();
        (0..4).for_each(|_| link.tick());
        link.has_load = true;
        link.run(40);
        assert_eq!(link.lost(), 0, "{lag}");
    }
}

#[test]
fn a_dead_peer_shows_within_the_liveness_timeout_and_a_restart_of_either_end_heals() {
    let mut link = Link::new(|_, _| {});
    link.connect();
    link.run(100);
    assert_eq!([0, 1].map(|side| link.status(side).handshakes), [1, 1]);
    link.fault = Box::new(|_, _| vec![]);
    assert!(link.run_until("silence", |link| link.status(0).state == "silent") <= seconds(21));
    assert!(link.run_until("its end", |link| link.status(0).state == "connecting") <= seconds(11));
    assert_eq!(link.status(0).trouble, Some("the peer has stopped answering"));
    link.fault = Box::new(|_, _| vec![0]);
    link.connect();

    link.restart(0, ike_tunnel(0, |_| {}), true);
    assert!(link.connect() < seconds(1));
    // INITIAL_CONTACT has ended the old SA.
    link.run(2);
    assert_eq!(link.status(1).outbound_sas, 1);
    link.restart(1, ike_tunnel(1, |_| {}), false);
    assert!(link.connect() < seconds(32));
    assert_eq!(link.pair.carries(), [true; 2]);
}

#[test]
fn a_peer_that_refuses_every_rekey_gets_a_new_ike_sa() {
    let mut link = Link::new(|side, ike| {
        let proposal = ["aes128gcm16-ecp256", "aes128gcm16-ecp384"][side];
        ike.esp_proposals = Proposals::for_esp(proposal).unwrap();
        ike.rekey_time = seconds(20);
    });
    link.connect();
    assert!(link.run_until("a child", |link| link.status(0).handshakes == 2) < seconds(90));
    link.connect();
    assert_eq!(link.pair.carries(), [true; 2]);
}

#[test]
fn a_route_based_tunnel_keeps_to_its_selectors() {
    let mut tunnel = tunnel(1, |_| {});
    tunnel.is_route_based = true;
    let Side { mut selectors, id, .. } = Side::new(1, tunnel, false);
    for (source, delivered) in [("198.18.0.7:1", 1), ("198.18.7.7:1", 0)] {
        let packet = Builder::udp(source.parse().unwrap(), HOSTS[1].parse().unwrap());
        selectors.push_with(WAN, &packet.build(), |frame| frame.set_mark(id.mark()));
        assert_eq!(selectors.take(LAN).len(), delivered);
    }
    assert_eq!(selectors.dropped("outside_selectors"), 1);
}

#[test]
fn a_removed_tunnel_is_deleted_at_the_peer() {
    let mut link = Link::new(|_, _| {});
    link.connect();
    link.pair.sides[0].control.configure(&[]).unwrap();
    link.run(1);
    assert_eq!(link.status(1).state, "waiting");
}

#[test]
fn a_removed_tunnel_is_deleted_at_the_peer_after_an_open_request_and_a_lost_delete() {
    let mut link = Link::new(|side, ike| ike.liveness_timeout = seconds([30, 3000][side]));
    link.connect();
    let check = link.log.len();
    // The answer to a liveness check is late, and the first Delete is lost.
    link.fault = Box::new(move |number, _| match number - check {
        1 => vec![2],
        2 => vec![],
        _ => vec![0],
    });
    link.run_until("the check", |link| link.log.len() > check);
    link.pair.sides[0].control.configure(&[]).unwrap();
    link.run(2);
    assert_eq!(link.status(1).state, "waiting");
    assert_eq!(link.log.len(), check + 5);
}

#[test]
fn a_removed_tunnel_whose_peer_is_silent_is_forgotten_after_five_seconds() {
    let mut link = Link::new(|_, _| {});
    link.connect();
    link.fault = Box::new(|_, from| if from == 0 { vec![] } else { vec![0] });
    link.pair.sides[0].control.configure(&[]).unwrap();
    link.run(5);
    link.log.clear();
    link.run(10);
    assert!(link.log.iter().all(|(from, _)| *from == 1));
    assert!(link.pair.sides[0].protect.dropped("unexpected_ike") > 0);
}

#[test]
fn selectors_are_narrowed_and_the_rest_is_not_carried() {
    let mut tunnels = [0, 1].map(|side| ike_tunnel(side, |_| {}));
    tunnels[1].remote_nets = nets(&["198.18.0.0/25"]);
    let mut link = Link::of(tunnels);
    link.connect();
    assert_eq!(link.pair.carries(), [true; 2]);
    assert!(link.pair.sides[0].status().contains("child SA 198.18.0.0/25 <-> 198.19.0.0/24"));
    let outside = Builder::udp("198.18.0.200:1".parse().unwrap(), HOSTS[1].parse().unwrap());
    assert!(link.pair.sides[0].seal(&outside.build()).is_empty());
    assert_eq!(link.pair.sides[0].protect.dropped("no_sa"), 1);
}

#[test]
fn each_disagreement_is_explained_at_both_ends() {
    type Change = fn(&mut Tunnel, &mut Ike);
    let cases: [(Change, &str, &str); 7] = [
        (
            |_, ike| ike.psk = b"another key".to_vec().into(),
            "refuses our pre-shared key",
            "has another pre-shared key",
        ),
        (
            |_, ike| ike.proposals = Proposals::for_ike("aes256-sha384-ecp384").unwrap(),
            "accepts none of our proposals",
            "ours: aes256-sha384-ecp384-prfsha384; the peer's: aes128gcm16-prfsha256-x25519",
        ),
        (
            |_, ike| ike.esp_proposals = Proposals::for_esp("aes256-sha512").unwrap(),
            "ours: chacha20poly1305",
            "ours: aes256-sha512; the peer's: chacha20poly1305",
        ),
        (
            |_, ike| ike.remote_id = Some("a@example.org".parse().unwrap()),
            "ours: 198.18.1.1, calling 198.18.1.2",
            "ours: a@example.org; the peer's: 198.18.1.1",
        ),
        (
            |_, ike| ike.local_id = Some("b.example.org".parse().unwrap()),
            "ours: 198.18.1.2; the peer's: @b.example.org",
            "refuses our pre-shared key or our identity",
        ),
        (
            |tunnel, _| tunnel.local_nets = nets(&["198.19.7.0/24"]),
            "refuses our traffic selectors",
            "ours: 198.19.7.0/24 <-> 198.18.0.0/24; the peer's: 198.19.0.0/24 <-> 198.18.0.0/24",
        ),
        (|tunnel, _| *tunnel = pair::tunnel(1, |_| {}), "the peer does not answer", "speaks IKE"),
    ];
    for (change, near, far) in cases {
        let caller = ike_tunnel(0, |ike| {
            ike.proposals = Proposals::for_ike("aes128gcm16-prfsha256-x25519").unwrap();
            ike.esp_proposals = Proposals::for_esp("chacha20poly1305").unwrap();
        });
        let mut called = ike_tunnel(1, |_| {});
        let Keying::Ike(mut ike) = called.keying.clone() else { unreachable!() };
        change(&mut called, &mut ike);
        let is_ike = matches!(called.keying, Keying::Ike(_));
        if is_ike {
            called.keying = Keying::Ike(ike);
        }
        let mut link = Link::of([caller, called]);
        if !is_ike {
            link.pair.sides[1].control.set_path(link.pair.sides[1].id, Some(path(1)));
        }
        link.run(4);
        for (side, expected) in link.pair.sides.iter_mut().zip([near, far]) {
            let status = side.status();
            assert!(status.contains(expected) && !status.contains(" up "), "{status}");
        }
        assert_eq!(link.pair.sides[1].protect.dropped("unexpected_ike") > 0, !is_ike);
    }
}

/// A real first message, to make others from.
fn initiation() -> Vec<u8> {
    let mut link = Link::new(|_, _| {});
    link.tick();
    ike_message(&link.log[0].1).unwrap()
}

/// What the second side answers to messages from the first one's address.
fn answers(link: &mut Link, messages: impl IntoIterator<Item = Vec<u8>>) -> Vec<Vec<u8>> {
    let side = &mut link.pair.sides[1];
    for message in messages {
        let to_port_500 = Builder::udp((path(0).local, 5000).into(), (path(1).local, 500).into());
        side.open(&to_port_500.payload(&message).build());
    }
    side.control.poll(link.pair.now);
    side.protect.advance(TICK);
    side.protect
        .take(WAN)
        .iter()
        .map(|frame| Packet::parse(&frame[..]).unwrap().payload().to_vec())
        .collect()
}

/// The type of a message's first payload, if that is a notification.
fn notification(message: &[u8]) -> Option<u16> {
    (message[16] == 41).then(|| u16::from_be_bytes([message[34], message[35]]))
}

#[test]
fn a_flood_of_initiations_gets_cookies_and_the_real_peer_connects() {
    const COOKIE: u16 = 16390;
    let template = initiation();
    let mut spi = 0u64;
    let mut link = Link::new(|_, _| {});
    let mut key_exchanges = 0;
    for _ in 0..15 {
        let forged = (0..1000).map(|_| {
            spi += 1;
            [&spi.to_be_bytes(), &template[8..]].concat()
        });
        let answers = answers(&mut link, forged);
        key_exchanges +=
            answers.iter().filter(|it| it.len() > 40 && notification(it) != Some(COOKIE)).count();
        // The first side's message is polled for in the tick, so the flood's answers are not mixed with it.
        link.tick();
    }
    assert_eq!(key_exchanges, 4);
    assert_eq!(link.pair.carries(), [true; 2]);
    assert_eq!(notification(&ike_message(&link.log[1].1).unwrap()), Some(COOKIE));
}

#[test]
fn errors_have_a_rate_and_a_flood_leaves_room_for_known_sas() {
    let mut link = Link::new(|_, _| {});
    link.connect();
    let mut of_version_3 = initiation();
    of_version_3[17] = 0x30;
    assert_eq!(answers(&mut link, vec![of_version_3.clone(); 5000]).len(), 100);
    // The first side's request to delete the SA comes behind a full queue.
    link.pair.sides[0].control.configure(&[]).unwrap();
    link.tick();
    let deletion = ike_message(&link.log.last().unwrap().1).unwrap();
    let answers = answers(&mut link, [vec![of_version_3; 5000], vec![deletion]].concat());
    assert!(answers.iter().any(|answer| answer[18] == 37));
}

#[test]
fn a_source_that_returns_cookies_has_a_quota() {
    let template = initiation();
    let mut link = Link::new(|_, _| {});
    let mut key_exchanges = 0;
    for spi in 1..40u64 {
        let mut request = [&spi.to_be_bytes(), &template[8..]].concat();
        let mut answer = answers(&mut link, [request.clone()]).remove(0);
        if notification(&answer).is_some() {
            answer[28] = request[16];
            request[16] = 41;
            request.splice(28..28, answer[28..].to_vec());
            let len = request.len() as u32;
            request[24..28].copy_from_slice(&len.to_be_bytes());
            key_exchanges += answers(&mut link, [request]).len();
        }
    }
    assert_eq!(key_exchanges, 8);
}

#[test]
fn other_versions_and_unknown_payloads_get_the_answers_of_the_rfc() {
    let template = initiation();
    let mut link = Link::new(|_, _| {});
    let with_version = |version: u8| [&template[..17], &[version], &template[18..]].concat();
    assert_eq!(notification(&answers(&mut link, [with_version(0x30)])[0]), Some(5));
    assert!(answers(&mut link, [with_version(0x10)]).is_empty());
    link.tick();
    assert!(link.pair.sides[1].status().contains("IKEv1"));

    let with_unknown = |flags: u8| {
        let len = (template.len() as u32 + 4).to_be_bytes();
        [
            &template[..16],
            &[200],
            &template[17..24],
            &len,
            &[template[16], flags, 0, 4],
            &template[28..],
        ]
        .concat()
    };
    let refusal = answers(&mut link, [with_unknown(0x80)]).remove(0);
    assert_eq!((notification(&refusal), refusal.last()), (Some(1), Some(&200)));
    let twice = answers(&mut link, [with_unknown(0), with_unknown(0)]);
    assert!(twice[0] == twice[1] && notification(&twice[0]).is_none());
}

#[test]
fn proposals_are_read_in_strongswans_spelling_and_weak_ones_are_refused() {
    assert_eq!(
        Proposals::for_ike("AES256GCM-sha384-curve25519!"),
        Proposals::for_ike("aes256gcm16-x25519-prfsha384")
    );
    for (text, cause) in [
        ("aes128-sha1-modp2048", "`sha1`"),
        ("aes128-sha256-modp1024", "`modp1024`"),
        ("3des-sha256-modp2048", "`3des`"),
        ("aes128-sha256", "a group"),
        ("aes128-modp2048", "integrity"),
        ("aes128-aes128gcm16-sha256-ecp256", "not both"),
    ] {
        let error = Proposals::for_ike(text).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

/// Notes the sequence numbers of the ESP packets that pass from side 0 to side 1.
struct Wiretap(Arc<Mutex<Vec<u32>>>);

impl Stage for Wiretap {
    fn process(&mut self, batch: &mut Batch, cx: &mut Context) {
        if cx.input() == 0 {
            let esp = batch.iter().filter(|frame| frame.len() > 1300);
            let number =
                |frame: &netslice::Frame| u32::from_be_bytes(*frame[46..].first_chunk().unwrap());
            self.0.lock().unwrap().extend(esp.map(number));
        }
        cx.send_all(cx.opposite(), batch);
    }
}

/// Two gateways in one graph, with a tunnel that is up. Port 0 and port 1 are their LANs.
fn gateways_in_a_graph(numbers: &Arc<Mutex<Vec<u32>>>) -> (Harness, [Control; 2]) {
    let noted = Arc::clone(numbers);
    let mut graph = Graph::new().stage("tap", move |_| Wiretap(Arc::clone(&noted)));
    let mut controls = [0, 1].map(|side| {
        let (gateway, mut control) = Gateway::new(DEFAULT_PORT, &ROUTING[side]);
        let id = control.configure(&[ike_tunnel(side, |_| {})]).unwrap()[0];
        control.set_path(id, (side == 0).then(|| path(side)));
        let again = gateway.clone();
        graph = std::mem::take(&mut graph)
            .port(&format!("lan{side}"), PortSpec::null([]))
            .stage(&format!("selectors{side}"), move |_| Selectors::new(&gateway))
            .stage(&format!("esp{side}"), move |_| Protect::new(&again))
            .link(&format!("lan{side} <-> selectors{side}.0"))
            .link(&format!("selectors{side}.1 <-> esp{side}.0"))
            .link(&format!("esp{side}.1 <-> tap.{side}"));
        control
    });
    let ports = [("lan0", TestPort::new().super_frames())];
    let mut harness = Harness::for_graph(graph, &Options::default(), &ports).unwrap();
    for tick in 1..20 {
        controls.iter_mut().for_each(|it| it.poll(Time::from_nanos(1 << 60) + TICK * tick));
        harness.advance(TICK);
    }
    (harness, controls)
}

#[test]
fn replicas_share_one_sa_and_keep_its_numbers_and_each_flow_in_order() {
    const FLOWS: u32 = 16;
    let numbers = Arc::default();
    let (mut harness, _controls) = gateways_in_a_graph(&numbers);
    let mut sent = 0;
    for replicas in [3, 2, 4] {
        for stage in ["esp0", "esp1"] {
            harness.remap(stage, Mapping::new().replicas(replicas)).unwrap();
        }
        let packet = |number: u32| {
            let from = (([198, 18, 0, 2 + (number % FLOWS) as u8]), 1000).into();
            let udp = Builder::udp(from, HOSTS[1].parse().unwrap());
            udp.payload(&[&number.to_be_bytes()[..], &[0; 1300]].concat()).build()
        };
        harness.push_batch(0, &(sent..sent + 1000).map(packet).collect::<Vec<_>>());
        harness.advance(Duration::from_millis(10));
        let mut arrived: Vec<_> = harness
            .take(1)
            .iter()
            .map(|it| u32::from_be_bytes(*it[42..].first_chunk().unwrap()))
            .collect();
        arrived.sort_by_key(|number| number % FLOWS);
        let mut expected: Vec<_> = (sent..sent + 1000).collect();
        expected.sort_by_key(|number| number % FLOWS);
        assert_eq!(arrived, expected, "{}", harness.account());
        sent += 1000;
    }
    assert_eq!(*numbers.lock().unwrap(), (1..=sent).collect::<Vec<_>>());
    assert!(harness.account().counters["batches_shared"] > 0);
}
