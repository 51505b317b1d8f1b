//! The router and the relay, in virtual time. The live tests compare the router with the kernel's.

mod common;

use common::*;
use netslice::wire::{Builder, Prefix};
use netslice::{Batch, Context, Harness, Needs, Stage};
use netslice_apps::relay::Relay;
use netslice_apps::router::{Forwarder, Router, Routing, Target, Way};
use std::collections::{HashMap, HashSet};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::time::Duration;

fn router(more: &str) -> Harness<Router> {
    Harness::new(Router::new(&routing(more)), 2)
}

#[test]
fn lookups_agree_with_a_naive_search_under_random_inserts_and_deletes() {
    let mut routes = empty_table();
    let mut random = Random(1);
    let mut fib = routes.fib();
    let mut naive = Vec::<(Prefix, u32, Target)>::new();
    for ipv6 in [false, true] {
        // Few different bytes, so that prefixes nest and collide.
        let address = |random: &mut Random| {
            let bytes: [u8; 16] = std::array::from_fn(|_| [0, 1, 0x80, 0xff][random.below(4)]);
            if ipv6 {
                IpAddr::from(Ipv6Addr::from(bytes))
            } else {
                Ipv4Addr::new(bytes[0], bytes[1], bytes[2], bytes[3]).into()
            }
        };
        for step in 0..3000 {
            // It grows, and then shrinks to nothing.
            if !naive.is_empty() && (step >= 2000 || random.below(3) == 0) {
                let (prefix, metric, _) = naive.swap_remove(random.below(naive.len()));
                assert!(routes.remove(prefix, metric) && !routes.remove(prefix, metric));
            } else if step < 2000 {
                let least = if random.below(50) == 0 { 0 } else { 8 };
                let len = least + random.below(if ipv6 { 129 } else { 33 } - least);
                let prefix = Prefix::new(address(&mut random), len as u8).unwrap();
                let metric = random.below(2) as u32;
                let target = Target::Via(vec![Way::new(step, None)]);
                naive.retain(|old| (old.0, old.1) != (prefix, metric));
                naive.push((prefix, metric, target.clone()));
                routes.add(prefix, metric, target).unwrap();
            }
            if random.below(3) == 0 {
                continue;
            }
            routes.commit().unwrap();
            let starts = naive.iter().rev().take(5).map(|route| route.0.network());
            for to in (0..15).map(|_| address(&mut random)).chain(starts) {
                let covering = naive.iter().filter(|route| route.0.contains(to));
                let best = covering.max_by_key(|route| (route.0.bits(), !route.1));
                let number = fib.lookup(to);
                let mut batched = [0];
                assert_eq!(fib.target(number), best.map(|route| &route.2), "{to} at step {step}");
                if let IpAddr::V4(to) = to {
                    fib.lookup_ipv4(&[to], &mut batched);
                    assert_eq!(batched, [number]);
                }
            }
        }
        assert!(routes.is_empty() && routes.table_bytes() == empty_table().table_bytes());
    }
}

#[test]
fn what_must_not_be_forwarded_is_dropped_by_name_and_gets_no_error() {
    let mut harness = router("");
    let good = udp("198.18.1.1:1", "198.19.1.1:2").min_len(80).build();
    let with_options = |options| patched(patched(good.clone(), 34, options), 14, &[0x46]);
    for (reason, frame) in [
        ("martian", udp("0.0.0.0:1", "198.19.1.1:2").build()),
        ("martian", udp("127.0.0.1:1", "198.19.1.1:2").build()),
        ("martian", udp("224.0.0.1:1", "198.19.1.1:2").build()),
        ("martian", udp("255.255.255.255:1", "198.19.1.1:2").build()),
        ("martian", udp("198.18.1.1:1", "127.0.0.1:2").build()),
        ("martian", udp("[::]:1", "[2001:db8:1::2]:2").build()),
        ("martian", udp("[ff02::1]:1", "[2001:db8:1::2]:2").build()),
        ("martian", udp("[2001:db8::2]:1", "[fe80::1]:2").build()),
        ("not_unicast", udp("198.18.1.1:1", "224.0.1.1:2").build()),
        ("not_unicast", patched(good.clone(), 0, &[0xff; 6])),
        ("other_station", patched(good.clone(), 5, &[9])),
        ("for_host", udp("198.18.1.1:1", "198.19.0.1:2").build()),
        ("not_ip", udp("198.18.1.1:1", "198.19.1.1:2").vlan(5, 0).build()),
        ("source_route", with_options(&[131, 3, 4, 0])),
        ("bad_header", with_options(&[7, 9, 4, 0])),
        (
            "ttl_expired",
            Builder::icmp([198, 18, 1, 1].into(), [198, 19, 1, 1].into(), 3, 0, 0).ttl(1).build(),
        ),
        ("ttl_expired", patched(good.clone(), 20, &[0, 9, 1])),
    ] {
        let before = harness.dropped(reason);
        harness.push(0, &frame);
        assert_eq!(harness.dropped(reason), before + 1, "{reason}: {frame:02x?}");
    }
    assert_eq!(harness.account().sent, 0);
}

#[test]
fn errors_are_rate_limited_and_a_flood_of_others_does_not_hide_too_big() {
    let mut harness = router("198.19.9.0/24 via 198.19.0.2 mtu 1000");
    for _ in 0..10_000 {
        harness.push(0, &udp("198.18.1.1:1", "198.19.1.1:2").ttl(1).build());
        harness.advance(Duration::from_micros(100));
    }
    assert!((1040..=1051).contains(&harness.take(0).len()));
    harness.push(0, &udp("198.18.1.1:1", "198.19.9.1:2").min_len(1015).build());
    assert_eq!(
        harness.take(0)[0][34..42]
            .iter()
            .enumerate()
            .filter(|(at, _)| !(2..4).contains(at))
            .map(|(_, byte)| *byte)
            .collect::<Vec<_>>(),
        [3, 4, 0, 0, 3, 232]
    );
}

#[test]
fn flows_keep_their_next_hop_and_share_by_weight() {
    let mut harness =
        router("198.19.9.0/24 nexthop via 198.18.0.2 nexthop via 198.19.0.2 weight 3");
    let flow = |port| udp(&format!("198.18.1.1:{port}"), "198.19.9.1:2").build();
    for n in 0..8000 {
        harness.push(0, &flow(1 + n % 4000));
    }
    let [left, right] = [0, 1].map(|port| harness.take(port).into_iter().collect::<HashSet<_>>());
    assert!(
        left.len() + right.len() == 4000 && (850..1150).contains(&left.len()),
        "{}",
        left.len()
    );
}

#[test]
fn a_mixed_batch_keeps_its_order_on_each_port() {
    let mut harness = router("");
    let mut random = Random(2);
    let targets = ["198.19.1.1:1", "198.19.0.2:1", "198.18.1.1:1", "198.18.0.2:1"];
    let frames: Vec<_> = (0..200)
        .map(|n| udp("198.18.2.2:1", targets[random.below(4)]).payload(&[n]).build())
        .collect();
    harness.push_batch(0, &frames);
    for port in [0, 1] {
        let expected = frames.iter().filter(|frame| frame[31] == 18 + port).map(|frame| frame[42]);
        assert!(
            harness.take(port.into()).iter().map(|frame| sound(frame).payload()[0]).eq(expected)
        );
    }
}

#[test]
fn updates_from_another_thread_never_leave_a_gap() {
    let routing = routing("");
    let mut harness = Harness::new(Router::new(&routing), 2);
    let host: Prefix = "198.19.1.1/32".parse().unwrap();
    std::thread::scope(|scope| {
        let updates = scope.spawn(|| {
            for weight in 1..=5000 {
                let mut hop = Way::new(1, Some([198, 19, 0, 2].into()));
                hop.weight = weight;
                routing.update(|routes| routes.add(host, 0, Target::Via(vec![hop]))).unwrap();
                routing.update(|routes| Ok(weight % 2 == 0 && routes.remove(host, 0))).unwrap();
            }
        });
        while !updates.is_finished() {
            harness.push(0, &udp("198.18.1.1:1", "198.19.1.1:2").build());
            assert_eq!(harness.take(1).len(), 1, "{}", harness.account());
        }
    });
}

/// Sends everything by the left gateway, whatever the routes say.
struct Policy(Routing, Option<Forwarder>);

impl Stage for Policy {
    fn needs(&self) -> Needs {
        Forwarder::needs()
    }

    fn start(&mut self, cx: &mut Context) {
        self.1 = Forwarder::start(&self.0, cx).ok();
    }

    fn process(&mut self, batch: &mut Batch, cx: &mut Context) {
        let forwarder = self.1.as_mut().unwrap();
        let hop = Way::new(0, Some([198, 18, 0, 2].into()));
        for frame in batch.drain() {
            forwarder.send_via(frame, hop, cx);
        }
    }
}

#[test]
fn a_stage_of_ones_own_can_choose_the_port() {
    let mut harness = Harness::new(Policy(routing(""), None), 2);
    harness.push(1, &udp("198.18.1.1:1", "198.19.1.1:2").build());
    let frames = harness.take(0);
    assert_eq!((frames[0][5], sound(&frames[0]).ttl()), (0x0a, 64));
}

#[test]
fn route_files_read_the_same_however_they_were_saved() {
    let plain = "ip route add 198.19.9.0/24 via 198.18.0.2 dev left\nblackhole 198.19.9.128/25\n-6 route add default via 2001:db8::2 dev 0\n";
    let answers = |text: &str| {
        let mut routes = empty_table();
        routes.load("routes", text).unwrap();
        let mut fib = routes.fib();
        ["198.19.9.1", "198.19.9.200", "2001:db8:5::1"].map(|address| {
            let number = fib.lookup(address.parse().unwrap());
            fib.target(number).cloned().unwrap()
        })
    };
    for variant in [
        plain.replace('\n', "\r\n"),
        plain.replace('\n', "\r"),
        format!("\u{feff}{plain}"),
        plain.replace('\n', " # caf\u{fffd}\n"),
        plain.replace(' ', "\t"),
        plain.replace('\n', "  \n\n"),
        plain.replace('\n', " # why\n# more\n"),
        plain.to_uppercase().replace("LEFT", "left"),
        plain.trim_end().into(),
    ] {
        assert_eq!(answers(&variant), answers(plain), "{variant:?}");
    }
    for (line, expected) in [
        ("198.19.9.1/24 dev 0", "write 198.19.9.0/24"),
        ("198.19.9.0/33 dev 0", "198.19.9.0/33"),
        ("198.19.9.0/24 dev middle", "choose from 0 (left), 1 (right)"),
        ("198.19.9.0/24 via", "it ends where an address should follow"),
        ("198.19.9.0/24 via 198.18.7.7", "it has no port"),
        ("198.19.9.0/24 dev 0 table 5", "`table`"),
        ("198.19.9.0/24 dev l\u{fffd}ft", "not UTF-8"),
        ("neighbour 198.18.0.9 dev 0", "it has no lladdr"),
    ] {
        let error = empty_table().load("routes", &format!("\n{line}")).unwrap_err().to_string();
        assert!(["routes:2", line, expected].iter().all(|part| error.contains(part)), "{error}");
    }
}

fn relay(listen: &str, source: &str, to: &[&str]) -> Harness<Relay> {
    let to: Vec<_> = to.iter().map(|one| one.parse().unwrap()).collect();
    Harness::new(
        Relay::new(listen.parse().unwrap(), source.parse().ok(), &to, &routing("")).unwrap(),
        2,
    )
}

#[test]
fn the_relay_gives_each_receiver_a_valid_copy_in_every_checksum_state() {
    for (from, listen, source, to) in [
        (
            "198.18.0.2:1",
            "198.18.0.1:5000",
            "198.18.0.1:5000",
            ["198.19.1.1:7", "198.19.0.2:8", "198.19.255.9:65535"],
        ),
        (
            "198.18.0.2:1",
            "233.252.0.1:5000",
            "198.19.0.1:6",
            ["198.19.1.1:7", "198.19.1.1:8", "198.19.1.2:7"],
        ),
        (
            "[2001:db8::2]:1",
            "[2001:db8::1]:5000",
            "[2001:db8:1::1]:6",
            ["[2001:db8:1::2]:7", "[2001:db8:1:2::ffff]:8", "[2001:db8:1:3::]:9"],
        ),
    ] {
        let mut harness = relay(listen, source, &to);
        let mut random = Random(3);
        for len in (0..1400).step_by(7) {
            let payload: Vec<_> = (0..len).map(|_| random.below(256) as u8).collect();
            let datagram = udp(from, listen).payload(&payload);
            let (unfinished, offload) = datagram.build_unfinished();
            harness.push(0, &datagram.build());
            harness.push_offloaded(0, &unfinished, offload);
            let expected = to
                .repeat(2)
                .into_iter()
                .map(|to| udp(source, to).ttl(63).payload(&payload).build());
            assert!(
                harness
                    .take(1)
                    .iter()
                    .map(|frame| frame[12..].to_vec())
                    .eq(expected.map(|frame| frame[12..].to_vec()))
            );
        }
    }
}

#[test]
fn the_relays_receivers_change_by_command() {
    let mut harness = relay("198.18.0.1:5000", "", &[]);
    let mut datagram = udp("198.18.0.2:1", "198.18.0.1:5000").build();
    datagram[40..42].fill(0);
    harness.push(0, &datagram);
    assert_eq!(harness.dropped("no_receiver"), 1);
    harness.command(&["receivers", "add", "198.19.1.1:1", "198.19.1.2:2", "198.19.1.1:1"]).unwrap();
    harness.command(&["receivers", "remove", "198.19.1.1:1"]).unwrap();
    for wrong in ["198.18.0.1:5000", "[2001:db8::2]:1", "198.19.1.3"] {
        assert!(harness.command(&["receivers", "add", "198.19.1.9:9", wrong]).is_err());
    }
    assert_eq!(harness.command(&["receivers"]).unwrap(), "198.19.1.2:2\n");
    harness.push(0, &datagram);
    let copies = harness.take(1);
    assert_eq!((copies.len(), &copies[0][36..42]), (1, &[0, 2, 0, 8, 0, 0][..]));
}

#[test]
fn damaged_frames_are_all_accounted_for() {
    let mut router = router("198.19.9.0/24 via 198.19.0.2 mtu 68");
    let mut relay = relay("198.19.9.1:2", "", &["198.19.1.1:1"; 1]);
    let mut random = Random(4);
    let frames = [udp("198.18.1.1:1", "198.19.9.1:2"), udp("[2001:db8::2]:1", "[2001:db8:1::2]:2")];
    let mut seen = HashMap::new();
    for n in 0..60_000 {
        let frame = frames[n % 2].clone().min_len(random.below(300)).build();
        let frame = random.damage(frame);
        router.push(n / 2 % 2, &frame);
        relay.push(0, &frame);
        router.advance(Duration::from_millis(1));
        for port in [0, 1] {
            *seen.entry(port).or_insert(0) +=
                router.take(port).len().min(1) + relay.take(port).len();
        }
    }
    assert!(
        router.account().balanced()
            && relay.account().balanced()
            && seen.values().all(|&count| count > 100)
    );
    assert_eq!(router.dropped("unhandled") + relay.dropped("unhandled") + router.account().held, 0);
}

#[test]
fn a_production_graph_routes_with_the_macs_and_mtus_of_its_ports() -> netslice::Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let routes = "address 198.18.0.1/24 dev eth0\nneighbour 198.18.0.2 lladdr 02:00:00:00:00:0a\n\
                  address 198.19.0.1/24 dev eth1\nneighbour 198.19.0.2 lladdr 02:00:00:00:00:0b\n";
    std::fs::write(folder.path().join("routes"), routes).unwrap();
    let text = "links = ['lan <-> router <-> wan']\nports = { lan = 'eth0', wan = 'xdp:eth1' }\n\
                stages.router = { type = 'router', routes = 'routes', replicas = 2 }";
    let graph = netslice_apps::registry().parse(&folder.path().join("graph.toml"), text)?;
    let narrow = [("wan", netslice::TestPort::new().mtu(1400))];
    let mut harness = Harness::for_graph(graph, &netslice::Options::default(), &narrow)?;
    let mac = |last| netslice::wire::Mac([2, 0, 0, 0, 0, last]);
    let udp = Builder::udp(([198, 18, 0, 2], 1).into(), ([198, 19, 0, 2], 2).into());

    harness.push(0, &udp.clone().macs(mac(0x0a), mac(1)).build());
    assert_eq!(harness.take(1)[0][..12], [mac(0x0b).0, mac(2).0].concat());
    harness.push(0, &udp.clone().macs(mac(0x0a), mac(9)).build());
    assert_eq!(harness.dropped("other_station"), 1);
    harness.push(0, &udp.macs(mac(0x0a), mac(1)).min_len(1500).build());
    assert!(harness.take(1).iter().all(|frame| frame.len() <= 1414));
    assert_eq!(harness.dropped("too_long"), 0);
    assert_eq!(harness.dropped("too_big"), 1);
    Ok(())
}
