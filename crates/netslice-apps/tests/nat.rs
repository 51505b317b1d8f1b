//! The NAT against RFC 4787, 5382 and 5508, in virtual time.

mod common;

use common::*;
use netslice::wire::header::Tcp;
use netslice::wire::{Builder, Fragments};
use netslice::{Harness, Health, TestPort};
use netslice_apps::nat::{Filtering, Nat, Settings};
use std::net::SocketAddr;
use std::time::Duration;

const HOST: &str = "198.18.1.1:1000";
const PEER: &str = "198.19.1.1:53";
const STRANGER: &str = "198.19.2.2:9";

struct Rig(Harness<Nat>);

impl Rig {
    fn new(set: impl FnOnce(&mut Settings)) -> Self {
        let mut settings = Settings::default();
        settings.addresses = vec!["198.19.0.100".parse().unwrap()];
        set(&mut settings);
        Rig(Harness::new(Nat::new(&settings, &routing("")).unwrap(), 2))
    }

    fn cross(&mut self, from: usize, to: usize, frame: &[u8]) -> Option<Vec<u8>> {
        self.0.push(from, frame);
        self.0.take(to).pop()
    }

    /// The source that a packet has outside.
    fn out(&mut self, packet: Builder) -> Option<String> {
        self.cross(0, 1, &packet.build()).map(|frame| sound(&frame).flow().source().to_string())
    }

    /// The destination that a packet has inside.
    fn back(&mut self, packet: Builder) -> Option<String> {
        self.cross(1, 0, &packet.build())
            .map(|frame| sound(&frame).flow().destination().to_string())
    }

    /// Makes a whole TCP handshake, and returns its outside end.
    fn connect(&mut self, host: &str) -> Option<String> {
        let outside = self.out(tcp(host, PEER, Tcp::SYN))?;
        self.back(tcp(PEER, &outside, Tcp::SYN | Tcp::ACK))?;
        self.out(tcp(host, PEER, Tcp::ACK))
    }

    fn after(&mut self, seconds: u64) -> usize {
        self.0.advance(Duration::from_secs(seconds));
        self.0.stage().sessions()
    }
}

fn tcp(from: &str, to: &str, flags: u8) -> Builder {
    Builder::tcp(from.parse().unwrap(), to.parse().unwrap(), flags)
}

fn icmp(from: &str, to: &str, kind: u8, rest: u32) -> Builder {
    let ip = |end: &str| end.parse::<SocketAddr>().unwrap().ip();
    Builder::icmp(ip(from), ip(to), kind, 0, rest)
}

#[test]
fn a_mapping_serves_every_peer_and_a_host_keeps_one_address() {
    let mut nat = Rig::new(|settings| {
        settings.filtering = Filtering::EndpointIndependent;
        settings.addresses =
            ["198.19.0.120", "198.19.0.100-101"].map(|text| text.parse().unwrap()).into()
    });
    let mut all = std::collections::HashSet::new();
    for host in 1..=6 {
        let mapped = (1000..1050).map(|port| {
            let inside = format!("198.18.1.{host}:{port}");
            let outside = nat.out(udp(&inside, PEER)).unwrap();
            assert_eq!(nat.out(udp(&inside, STRANGER)).as_ref(), Some(&outside));
            assert_eq!(nat.back(udp("198.19.3.3:3", &outside)), Some(inside));
            assert_eq!(nat.back(tcp(PEER, &outside, Tcp::SYN)), None);
            outside.parse::<SocketAddr>().unwrap()
        });
        let mapped: Vec<_> = mapped.collect();
        assert!(
            mapped
                .iter()
                .zip(0..)
                .all(|(end, n)| end.ip() == mapped[0].ip() && end.port() % 2 == n % 2)
        );
        all.extend(mapped);
    }
    assert_eq!(all.len(), 300);
    assert_eq!(all.iter().map(SocketAddr::ip).collect::<std::collections::HashSet<_>>().len(), 3);
    assert_eq!(nat.back(udp(PEER, HOST)), None);
    assert_eq!(nat.0.command(&["sessions", "198.18.1.2"]).unwrap().lines().count(), 51);
}

#[test]
fn only_the_addresses_that_a_port_has_sent_to_may_answer() {
    let mut nat = Rig::new(|_| {});
    let outside = nat.out(udp(HOST, PEER)).unwrap();
    let error_about =
        |to| icmp("198.19.3.3:0", &outside, 3, 0).payload(&udp(&outside, to).build()[14..]);
    assert!(nat.back(udp("198.19.1.1:99", &outside)).is_some());
    assert!(nat.back(udp(STRANGER, &outside)).is_none());
    assert!(nat.back(error_about(STRANGER)).is_none());
    nat.out(udp("198.18.1.1:1001", STRANGER)).unwrap();
    assert!(nat.back(udp(STRANGER, &outside)).is_none(), "another port has sent to it");

    assert_eq!(nat.out(udp(HOST, STRANGER)).as_ref(), Some(&outside));
    for from in [PEER, STRANGER, "198.19.2.2:99"] {
        assert!(nat.back(udp(from, &outside)).is_some(), "{from}");
    }
    assert!(nat.back(error_about(STRANGER)).is_some());

    let outside = nat.out(tcp(HOST, PEER, Tcp::SYN)).unwrap();
    assert!(nat.back(tcp(STRANGER, &outside, Tcp::SYN)).is_none());
    assert_eq!(nat.0.dropped("unsolicited"), 4);
}

#[test]
fn finished_lookups_give_their_ports_up_and_calls_keep_theirs() {
    let mut nat = Rig::new(|settings| settings.ports = Some(61_000..=65_535));
    let call = nat.out(udp(HOST, STRANGER)).unwrap();
    for _ in 0..10 {
        nat.back(udp(STRANGER, &call)).unwrap();
    }
    let waiting = nat.out(udp("198.18.1.1:1001", PEER)).unwrap();
    for (host, lookups) in [(1, 2268), (2, 2268), (3, 100), (1, 6000)] {
        for port in 0..lookups {
            let inside = format!("198.18.1.{host}:{}", lookups + 2000 + port);
            let outside = nat.out(udp(&inside, PEER)).expect(&inside);
            assert_eq!(nat.back(udp(PEER, &outside)), Some(inside));
        }
        assert_eq!(nat.0.status().health(), Health::Healthy);
    }
    assert_eq!(nat.back(udp(STRANGER, &call)).unwrap(), HOST);
    assert_eq!(nat.back(udp(PEER, &waiting)).unwrap(), "198.18.1.1:1001");
}

#[test]
fn no_host_starves_the_others_of_ports_or_sessions() {
    for limit in [
        |settings: &mut Settings| settings.ports = Some(2000..=2299),
        |settings: &mut Settings| settings.max_sessions = 300,
    ] {
        let mut nat = Rig::new(limit);
        let mut connect = |host: u8, count: usize| {
            (1..=count)
                .filter(|port| nat.connect(&format!("198.18.1.{host}:{port}")).is_some())
                .count()
        };
        assert_eq!([connect(1, 400), connect(2, 400), connect(3, 20)], [300, 100, 20]);
        assert_eq!(nat.0.status().value("sessions"), Some(300.0));
    }
}

#[test]
fn a_flood_from_forged_addresses_ends_no_connection_and_keeps_no_host_out() {
    let mut nat = Rig::new(|settings| {
        settings.addresses = vec!["198.19.0.100-103".parse().unwrap()];
        settings.ports = Some(2000..=2399);
    });
    let hosts: Vec<_> = (1..=20).map(|port| format!("198.18.1.1:{port}")).collect();
    let mapped: Vec<_> = hosts.iter().map(|host| nat.connect(host).unwrap()).collect();
    for forged in 0..5000 {
        let source = format!("198.18.{}.{}:1", 2 + forged / 250, 1 + forged % 250);
        let outside = nat.out(tcp(&source, PEER, Tcp::SYN)).expect(&source);
        nat.back(tcp(PEER, &outside, Tcp::SYN | Tcp::ACK));
    }
    assert!(nat.connect("198.18.1.2:1").is_some());
    for (host, outside) in hosts.into_iter().zip(mapped) {
        assert_eq!(nat.back(tcp(PEER, &outside, Tcp::ACK)), Some(host));
    }
    assert_eq!(nat.after(0), 1600);
}

const HOST_6: &str = "[2001:db8::2]:1000";
const PEER_6: &str = "[2001:db8:1::2]:53";

#[test]
fn ipv6_comes_in_only_where_inside_has_begun() {
    let mut nat = Rig::new(|_| {});
    let too_big =
        || icmp("[2001:db8:1::9]:0", HOST_6, 2, 1280).payload(&udp(HOST_6, PEER_6).build()[14..]);
    let esp = |from: &str, to: &str| Builder::ip(from.parse().unwrap(), to.parse().unwrap(), 50);
    let answers = || [udp(PEER_6, HOST_6), too_big(), esp("2001:db8:1::2", "2001:db8::2")];
    assert!(answers().into_iter().all(|packet| nat.back(packet).is_none()));
    nat.out(udp(HOST_6, PEER_6)).unwrap();
    nat.out(esp("2001:db8::2", "2001:db8:1::2")).unwrap();
    assert!(answers().into_iter().all(|packet| nat.back(packet).is_some()));
    for packet in [
        udp("[2001:db8:1::2]:54", HOST_6),
        udp("[2001:db8:1::3]:53", HOST_6),
        udp(PEER_6, "[2001:db8::2]:1001"),
        tcp(PEER_6, HOST_6, Tcp::SYN),
        icmp(PEER_6, HOST_6, 128, 0),
        // With a forged source.
        udp(HOST_6, PEER_6),
    ] {
        assert_eq!(nat.back(packet), None);
    }
    assert_eq!(nat.0.dropped("unsolicited"), 9);
    assert_eq!(nat.0.command_json(&["connections"]).unwrap()["connections"][0]["peer"], PEER_6);
    nat.after(700);
    assert_eq!(nat.0.status().value("connections"), Some(0.0));
}

#[test]
fn allow_inbound_lets_in_what_it_names_and_tracks_none_of_it() {
    let rules = ["tcp:80-81=2001:db8::2", "ICMP", "2001:db8::8/125"];
    let mut nat = Rig::new(|settings| {
        settings.allow_inbound = rules.map(|rule| rule.parse().unwrap()).into()
    });
    assert!(nat.back(tcp(PEER_6, "[2001:db8::2]:81", Tcp::SYN)).is_some());
    assert!(nat.out(tcp("[2001:db8::2]:81", PEER_6, Tcp::SYN | Tcp::ACK)).is_some());
    assert!(nat.back(icmp(PEER_6, HOST_6, 128, 0)).is_some());
    nat.back(udp(PEER_6, "[2001:db8::9]:1"));
    assert_eq!(nat.0.dropped("unsolicited"), 0);
    assert!(nat.back(tcp(PEER_6, "[2001:db8::2]:82", Tcp::SYN)).is_none());
    assert!(nat.back(udp(PEER_6, "[2001:db8::2]:80")).is_none());
    assert_eq!(nat.0.status().value("connections"), Some(0.0));
    for (rule, complaint) in [("tcp:80=198.18.0.2", "port forward"), ("tcp:http", "write it like")]
    {
        let error = rule.parse::<netslice_apps::nat::InboundRule>().unwrap_err();
        assert!(error.to_string().contains(complaint), "{error}");
    }
}

#[test]
fn ipv6_fragments_follow_their_first_in_any_order() {
    let mut nat = Rig::new(|_| {});
    nat.out(udp(HOST_6, PEER_6)).unwrap();
    for (id, to, expected) in [(1, HOST_6, 3), (2, "[2001:db8::2]:22", 0)] {
        let whole = udp(PEER_6, to).payload(&[7; 40]).build();
        for index in [2, 0, 1] {
            let header = [17, 0, 0, index * 16 + u8::from(index < 2), 0, 0, 0, id];
            let part = &whole[54 + 16 * usize::from(index)..][..16];
            let ends = ["2001:db8:1::2", "2001:db8::2"].map(|end| end.parse().unwrap());
            nat.0.push(
                1,
                &Builder::ip(ends[0], ends[1], 44).payload(&[&header, part].concat()).build(),
            );
        }
        assert_eq!(nat.0.take(0).len(), expected);
    }
    nat.after(3);
    assert_eq!([nat.0.dropped("unsolicited"), nat.0.dropped("no_first_fragment")], [1, 2]);
}

#[test]
fn udp_lasts_five_minutes_from_the_last_packet_out() {
    let mut nat = Rig::new(|_| {});
    let outside = nat.out(udp(HOST, PEER)).unwrap();
    nat.after(299);
    assert_eq!(nat.out(udp(HOST, PEER)).as_ref(), Some(&outside));
    nat.after(299);
    assert!(nat.back(udp(PEER, &outside)).is_some());
    assert_eq!((nat.after(15), nat.back(udp(PEER, &outside))), (0, None));
}

#[test]
fn tcp_lasts_as_its_state_asks_and_no_stranger_ends_it() {
    let mut nat = Rig::new(|_| {});
    assert_eq!(nat.out(tcp(HOST, PEER, Tcp::ACK)), None);
    nat.out(tcp(HOST, PEER, Tcp::SYN)).unwrap();
    assert_eq!([nat.after(239), nat.after(15)], [1, 0]);

    // Both open at once (RFC 5382 REQ-2).
    let outside = nat.out(tcp(HOST, PEER, Tcp::SYN)).unwrap();
    nat.back(tcp(PEER, &outside, Tcp::SYN)).unwrap();
    nat.out(tcp(HOST, PEER, Tcp::SYN | Tcp::ACK)).unwrap();
    nat.back(tcp(STRANGER, &outside, Tcp::RST));
    assert_eq!(nat.after(7439), 1);
    nat.out(tcp(HOST, PEER, Tcp::FIN | Tcp::ACK)).unwrap();
    assert_eq!(nat.after(239), 1);
    nat.back(tcp(PEER, &outside, Tcp::FIN | Tcp::ACK)).unwrap();
    assert_eq!([nat.after(9), nat.after(15)], [1, 0]);
}

#[test]
fn a_port_with_several_connections_lasts_until_the_last_has_ended() {
    let mut nat = Rig::new(|_| {});
    let peers = [PEER, STRANGER];
    for peer in peers.iter() {
        nat.out(tcp(HOST, peer, Tcp::SYN)).unwrap();
    }
    assert_eq!([nat.after(239), nat.after(15)], [1, 0], "nobody answered");
    for peer in peers {
        let outside = nat.out(tcp(HOST, peer, Tcp::SYN)).unwrap();
        nat.back(tcp(peer, &outside, Tcp::SYN | Tcp::ACK)).unwrap();
    }
    for _ in 0..3 {
        nat.out(tcp(HOST, PEER, Tcp::FIN | Tcp::ACK)).unwrap();
    }
    assert_eq!(nat.after(7000), 1);
    nat.out(tcp(HOST, STRANGER, Tcp::FIN | Tcp::ACK)).unwrap();
    assert_eq!([nat.after(239), nat.after(15)], [1, 0]);
}

#[test]
fn only_the_hosts_own_finished_connections_make_room_for_it() {
    let mut nat = Rig::new(|settings| settings.max_per_host = 1);
    let other = "198.18.1.2:1";
    let [outside, _] = [HOST, other].map(|host| {
        let outside = nat.out(tcp(host, PEER, Tcp::SYN)).unwrap();
        nat.back(tcp(PEER, &outside, Tcp::FIN | Tcp::ACK)).unwrap();
        nat.out(tcp(host, PEER, Tcp::FIN | Tcp::ACK)).unwrap();
        outside
    });
    nat.out(tcp(other, PEER, Tcp::ACK)).unwrap();
    assert_eq!((nat.out(tcp("198.18.1.1:2", PEER, Tcp::SYN)), nat.after(0)), (None, 2));
    nat.back(tcp(PEER, &outside, Tcp::ACK)).unwrap();
    assert!(nat.out(tcp("198.18.1.1:2", PEER, Tcp::SYN)).is_some() && nat.after(0) == 2);
}

#[test]
fn what_is_for_an_inside_host_never_leaves_by_the_outside_port() {
    let forward = "udp:53=198.19.7.7:53".parse().unwrap();
    let mut nat = Rig::new(|settings| settings.forwards = vec![forward]);
    for (port, from) in [(0, HOST), (1, PEER)] {
        assert_eq!(nat.cross(port, 1, &udp(from, "198.19.0.100:53").build()), None);
    }
    assert_eq!(nat.0.dropped("wrong_side"), 2);
}

#[test]
fn pings_are_mapped_by_their_identifier() {
    let mut nat = Rig::new(|_| {});
    let request = nat.cross(0, 1, &icmp(HOST, PEER, 8, 77 << 16 | 5).build()).unwrap();
    let rest = u32::from_be_bytes(request[38..42].try_into().unwrap());
    assert_eq!((sound(&request).source().to_string(), rest as u16), ("198.19.0.100".into(), 5));
    assert_eq!(nat.cross(1, 0, &icmp(PEER, "198.19.0.100:0", 8, rest).build()), None);
    nat.after(59);
    let reply = nat.cross(1, 0, &icmp(PEER, "198.19.0.100:0", 0, rest).build()).unwrap();
    assert_eq!(reply[12..], icmp(PEER, HOST, 0, 77 << 16 | 5).ttl(63).build()[12..]);
}

#[test]
fn errors_are_translated_with_what_they_quote_and_end_no_session() {
    let mut nat = Rig::new(|_| {});
    for packet in [udp(HOST, PEER), tcp(HOST, PEER, Tcp::SYN), icmp(HOST, PEER, 8, 7 << 16)] {
        let packet = packet.payload(b"abc");
        let sent = nat.cross(0, 1, &packet.build()).unwrap();
        let seen = packet.ttl(63).build();
        for quoted in [28, sent.len() - 14] {
            let error =
                icmp(STRANGER, "198.19.0.100:0", 11, 0).payload(&sent[14..][..quoted]).build();
            let expected =
                icmp(STRANGER, HOST, 11, 0).ttl(63).payload(&seen[14..][..quoted]).build();
            assert_eq!(nat.cross(1, 0, &error).unwrap()[12..], expected[12..]);
            let mut damaged = error;
            damaged[43] ^= 4;
            assert_eq!(nat.cross(1, 0, &damaged), None);
        }
    }
    // From inside, and from the NAT itself: neither may show the inside address.
    let outside = nat.out(udp(HOST, PEER)).unwrap();
    let arrived = nat.cross(1, 0, &udp(PEER, &outside).build()).unwrap();
    let errors = [
        nat.cross(0, 1, &icmp(HOST, PEER, 3, 0).payload(&arrived[14..]).build()).unwrap(),
        nat.cross(1, 1, &udp(PEER, &outside).ttl(1).build()).unwrap(),
    ];
    for (error, ttl) in errors.iter().zip([63, 1]) {
        assert_eq!(sound(error).source().to_string(), "198.19.0.100");
        assert_eq!(sound(error).payload(), &udp(PEER, &outside).ttl(ttl).build()[14..]);
    }
    assert_eq!(nat.after(1), 3);
}

#[test]
fn limits_hold_for_a_host_for_the_table_and_for_the_ports() {
    let mut nat = Rig::new(|settings| {
        settings.max_per_host = 10;
        settings.max_sessions = 25;
        settings.ports = Some(2000..=2020);
        settings.forwards = vec!["udp:2005=198.18.1.9:53".parse().unwrap()];
    });
    for (host, port) in (1..=3).flat_map(|host| (1..=12).map(move |port| (host, port))) {
        let outside = nat.out(udp(&format!("198.18.1.{host}:{port}"), PEER));
        assert!(outside.is_none_or(|outside| !outside.ends_with(":2005")));
    }
    // The third host has got its share of the 20 ports from the other two, which ones by chance.
    let third = nat.0.command(&["sessions", "198.18.1.3"]).unwrap().lines().count() as u64 - 1;
    assert!((6..=9).contains(&third), "{third}");
    assert_eq!(["host_limit", "no_free_port"].map(|reason| nat.0.dropped(reason)), [4, 12 - third]);
    assert_eq!(nat.0.status().health(), Health::Degraded);
    for port in 1..=8 {
        _ = nat.out(tcp(&format!("198.18.1.4:{port}"), PEER, Tcp::SYN));
    }
    assert!((1..=3).contains(&nat.0.dropped("table_full")));
    assert_eq!(nat.after(0), 25);
    assert_eq!(nat.back(udp(PEER, "198.19.0.100:2005")).unwrap(), "198.18.1.9:53");
    assert_eq!(nat.out(udp("198.18.1.9:53", PEER)).unwrap(), "198.19.0.100:2005");
    assert_eq!(nat.after(320), 0);
    assert_eq!(nat.0.status().health(), Health::Healthy);
    assert!(nat.out(udp("198.18.1.1:99", PEER)).is_some());
}

#[test]
fn fragments_without_a_first_one_are_bounded_and_given_up() {
    let mut nat = Rig::new(|_| {});
    for id in 0..1000u16 {
        let whole =
            patched(udp(HOST, PEER).min_len(200).build(), 18, &[(id >> 8) as u8, id as u8, 0, 0]);
        let fragments = Fragments::new(&whole, 100).unwrap();
        let mut second = vec![0; fragments.len_of(1)];
        fragments.write(1, &mut second);
        nat.0.push(0, &second);
    }
    assert_eq!(nat.0.account().held, 256);
    nat.after(3);
    assert_eq!((nat.0.account().held, nat.0.dropped("no_first_fragment")), (0, 1000));
}

#[test]
fn no_damaged_frame_shows_an_inside_address_or_escapes_the_account() {
    let mut nat = Rig::new(|settings| settings.ports = Some(2000..=2009));
    let mut random = Random(1);
    let quote = |packet: Builder| packet.build().split_off(14);
    let outside = nat.out(udp(HOST, PEER)).unwrap();
    let frames = [
        (0, udp(HOST, PEER)),
        (0, tcp(HOST, PEER, Tcp::SYN)),
        (0, udp(HOST, &outside)),
        (0, icmp(HOST, PEER, 3, 0).payload(&quote(udp(PEER, HOST)))),
        (1, udp(PEER, &outside)),
        (1, icmp(PEER, &outside, 3, 0).payload(&quote(udp(&outside, PEER)))),
        (0, udp(HOST_6, PEER_6)),
        (1, icmp(PEER_6, HOST_6, 1, 0).payload(&quote(udp(HOST_6, PEER_6)))),
    ];
    for _ in 0..100_000 {
        let (port, frame) = &frames[random.below(frames.len())];
        let mut frame = random.damage(frame.build());
        // Without this, nearly every damaged error would be dropped for its checksum.
        if let Ok(mut packet) = netslice::wire::Packet::parse(&mut frame[..]) {
            packet.recompute_checksums();
        }
        nat.0.push(*port, &frame);
        nat.0.advance(Duration::from_millis(1));
        nat.0.take(0);
        assert!(
            nat.0.take(1).iter().all(|frame| frame[12] != 8 || frame[26..30] == [198, 19, 0, 100])
        );
    }
    nat.0.finish();
    let account = nat.0.account();
    assert!(
        account.balanced()
            && account.held == 0
            && account.sent > 20_000
            && nat.0.dropped("unhandled") == 0,
        "{account}"
    );
}

#[test]
fn a_range_of_ports_is_forwarded_port_by_port_and_kept_from_sessions() {
    let mut nat = Rig::new(|settings| {
        let rules = ["udp:5000-5009=198.18.1.2", "UDP: 5010 - 5011 = 198.18.1.3:65534-65535"];
        settings.forwards = rules.map(|rule| rule.parse().unwrap()).into();
        settings.ports = Some(5000..=5012);
    });
    for (port, inside) in [
        (5000, "198.18.1.2:5000"),
        (5009, "198.18.1.2:5009"),
        (5010, "198.18.1.3:65534"),
        (5011, "198.18.1.3:65535"),
    ] {
        let outside = format!("198.19.0.100:{port}");
        assert_eq!(nat.back(udp(STRANGER, &outside)).as_deref(), Some(inside));
        assert_eq!(nat.back(tcp(STRANGER, &outside, Tcp::SYN)), None);
        assert_eq!(nat.out(udp(inside, STRANGER)), Some(outside));
    }
    assert_eq!(nat.back(udp(STRANGER, "198.19.0.100:4999")), None);
    assert_eq!(nat.out(udp("198.18.1.2:5010", PEER)).as_deref(), Some("198.19.0.100:5012"));
}

#[test]
fn forwards_that_are_ambiguous_or_overlap_are_refused() {
    let refusal = |rules: &[&str]| {
        let mut settings = Settings::default();
        settings.addresses = vec!["198.19.0.100".parse().unwrap()];
        let forwards = rules.iter().map(|rule| rule.parse()).collect::<Result<_, _>>();
        let started = forwards.and_then(|forwards| {
            settings.forwards = forwards;
            Nat::new(&settings, &routing(""))
        });
        started.err().map(|error| error.to_string()).unwrap_or_default()
    };
    for (rules, expected) in [
        (&["tcp:80-89=198.18.1.2:8080"][..], "number of ports"),
        (&["tcp:89-80=198.18.1.2"], "no port forward"),
        (&["tcp:0-9=198.18.1.2"], "no port forward"),
        (&["tcp:80-89=198.18.1.2", "tcp:89-99=198.18.1.3"], "another forward"),
        (&["tcp:80-89=198.18.1.2", "tcp:99=198.18.1.2:85"], "another forward"),
    ] {
        assert!(refusal(rules).contains(expected), "{rules:?}: {}", refusal(rules));
    }
    assert_eq!(refusal(&["tcp:80-89=198.18.1.2", "udp:80-89=198.18.1.2"]), "");
}

#[test]
fn syns_that_cross_the_outside_port_get_an_mss_that_fits_it() {
    const NEAR: &str = "[2001:db8::2]:1000";
    const FAR: &str = "[2001:db8:1::2]:80";
    let mut settings = Settings::default();
    settings.addresses = vec!["198.19.0.100".parse().unwrap()];
    let ports = [TestPort::new(), TestPort::new().mtu(1492)];
    let mut nat = Rig(Harness::with_ports(Nat::new(&settings, &routing("")).unwrap(), ports));
    // It returns the packet's source and MSS at the other port.
    let mut cross = |port: usize, packet: Builder, mss: u16| {
        let mut syn = packet.payload(&[[2, 4], mss.to_be_bytes()].concat()).build();
        let data_offset = syn.len() - 24 + 12;
        syn[data_offset] = 6 << 4;
        netslice::wire::Packet::parse(&mut syn[..]).unwrap().recompute_checksums();
        let frame = nat.cross(port, 1 - port, &syn).unwrap();
        let source = sound(&frame).flow().source().to_string();
        (source, u16::from_be_bytes(*frame.last_chunk().unwrap()))
    };
    let (outside, mss) = cross(0, tcp(HOST, PEER, Tcp::SYN), 1460);
    assert_eq!(mss, 1452);
    assert_eq!(cross(0, tcp(HOST, PEER, Tcp::SYN), 1460).1, 1452, "a retransmission");
    assert_eq!(cross(1, tcp(PEER, &outside, Tcp::SYN | Tcp::ACK), 1460).1, 1452);
    assert_eq!(cross(1, tcp(PEER, &outside, Tcp::SYN | Tcp::ACK), 1200).1, 1200);
    assert_eq!(cross(0, tcp(NEAR, FAR, Tcp::SYN), 1440).1, 1432);
    assert_eq!(cross(1, tcp(FAR, NEAR, Tcp::SYN | Tcp::ACK), 1440).1, 1432);
}
