//! What the appliances give to the kernel and take back, in virtual time.

mod common;
mod detector;

use common::*;
use detector::{CLIENT, Connection, SERVER};
use netslice::wire::Mac;
use netslice::wire::header::Tcp;
use netslice::{Harness, Options};
use netslice_apps::ids::{self, Ids, Mode};
use netslice_apps::nat::{self, Nat};
use netslice_apps::router::{OffloadMode, Router};
use netslice_apps::switch::{self, Switch};
use std::time::Duration;

const SECOND: Duration = Duration::from_secs(1);
const HOST: &str = "198.18.1.1:1000";
const PEER: &str = "198.19.1.1:80";

fn offloaded<S>(harness: &mut Harness<S>) -> netslice::Offloaded {
    harness.account().offloaded
}

/// Sends packets both ways until the kernel has both directions.
fn settle<S>(harness: &mut Harness<S>, there: &[u8], back: &[u8]) {
    for _ in 0..30 {
        harness.push(0, there);
        harness.push(1, back);
    }
    assert_eq!((harness.take(1).len(), harness.take(0).len()), (30, 30));
    assert_eq!(offloaded(harness).flows, 2);
}

#[test]
fn the_router_offloads_a_flow_only_once_it_is_answered() {
    let routing = routing("").offload(OffloadMode::On);
    let mut harness = Harness::new(Router::new(&routing), 2);
    (0..5).for_each(|_| harness.push(0, &udp(HOST, PEER).build()));
    assert_eq!((harness.take(1).len(), offloaded(&mut harness).flows), (5, 0));
    settle(&mut harness, &udp(HOST, PEER).build(), &udp(PEER, HOST).build());

    let add = |text| routing.update(|routes| routes.load("more", text)).unwrap();
    add("blackhole 198.19.2.0/24");
    assert_eq!(offloaded(&mut harness).flows, 2);
    add("blackhole 198.19.1.0/24");
    harness.push(0, &udp(HOST, PEER).build());
    assert_eq!((harness.take(1).len(), harness.dropped("blackhole")), (0, 1));
}

/// A NAT with one settled flow, and the packet that answers it.
fn nat_with_flow(set: impl FnOnce(&mut nat::Settings)) -> (Harness<Nat>, Vec<u8>) {
    let mut settings = nat::Settings::default();
    settings.addresses = vec!["198.19.0.100".parse().unwrap()];
    set(&mut settings);
    let nat = Nat::new(&settings, &routing("").offload(OffloadMode::On)).unwrap();
    let mut harness = Harness::new(nat, 2);
    harness.push(0, &udp(HOST, PEER).build());
    let outside = sound(&harness.take(1)[0]).flow().source().to_string();
    let answer = udp(PEER, &outside).build();
    settle(&mut harness, &udp(HOST, PEER).build(), &answer);
    (harness, answer)
}

#[test]
fn offloaded_packets_keep_a_session_alive_but_only_the_outbound_ones() {
    let (mut harness, answer) = nat_with_flow(|settings| settings.udp_timeout = 20 * SECOND);
    let before = offloaded(&mut harness).forwarded;
    for _ in 0..100 {
        harness.push(0, &udp(HOST, PEER).build());
        harness.push(1, &answer);
        harness.advance(SECOND);
    }
    assert_eq!(offloaded(&mut harness).forwarded - before, 200);
    assert_eq!(harness.take(0).len(), 100);
    for _ in 0..100 {
        harness.push(1, &answer);
        harness.advance(SECOND);
    }
    assert!((20..35).contains(&harness.take(0).len()));
    assert_eq!(harness.stage().sessions(), 0);
}

#[test]
fn a_port_that_gets_another_owner_leads_to_the_old_one_no_more() {
    let (mut harness, answer) = nat_with_flow(|_| {});
    let port = sound(&answer).flow().destination().port();
    harness.command(&["forward", "add", &format!("udp:{port}=198.18.2.2:9")]).unwrap();
    harness.push(1, &answer);
    assert_eq!(sound(&harness.take(0)[0]).flow().destination().to_string(), "198.18.2.2:9");
}

#[test]
fn a_session_that_ends_takes_its_flows_along() {
    let (mut harness, answer) = nat_with_flow(|settings| settings.udp_timeout = 10 * SECOND);
    // The answers keep their flow in the kernel, while the session runs out.
    while harness.stage().sessions() > 0 {
        harness.push(1, &answer);
        harness.advance(SECOND / 100);
    }
    assert_eq!(offloaded(&mut harness).flows, 0);
}

#[test]
fn the_switch_follows_a_station_that_moves_and_keeps_one_that_talks() {
    let mut settings = switch::Settings::default();
    settings.offload = OffloadMode::On;
    settings.ageing = 20 * SECOND;
    let mut harness = Harness::new(Switch::new(settings).unwrap(), 3);
    let [one, other] = [2, 4].map(|byte| Mac([byte; 6]));
    let there = udp(HOST, PEER).macs(one, other).build();
    let back = udp(PEER, HOST).macs(other, one).build();
    settle(&mut harness, &there, &back);
    harness.take(2);
    for _ in 0..60 {
        harness.push(0, &there);
        harness.push(1, &back);
        harness.advance(SECOND);
    }
    assert_eq!([0, 1, 2].map(|port| harness.take(port).len()), [60, 60, 0]);
    assert_eq!(harness.command(&["stations"]).unwrap().lines().count(), 2);
    harness.push(2, &back);
    harness.push(0, &there);
    assert_eq!([0, 1, 2].map(|port| harness.take(port).len()), [1, 0, 1]);
}

fn inline(rules: &str, bypass: bool) -> (Harness, ids::Alerts) {
    let mut settings = ids::Settings::default();
    settings.mode = Mode::Inline;
    settings.max_flows = 2000;
    settings.bypass = bypass;
    let (ids, alerts) = Ids::new(&detector::rules(rules), settings).unwrap();
    let graph = ids.graph(&["null:".parse().unwrap(), "null:".parse().unwrap()]).unwrap();
    (Harness::for_graph(graph, &Options::default(), &[]).unwrap(), alerts)
}

fn open(harness: &mut Harness, connection: &Connection) {
    for (frame, side) in connection.open().iter().zip([CLIENT, SERVER, CLIENT]) {
        harness.push(side, frame);
    }
    assert_eq!((harness.take(SERVER).len(), harness.take(CLIENT).len()), (2, 1));
}

const DROP_EVIL: &str = r#"drop tcp any any -> any any (content:"evil"; sid:1;)"#;

#[test]
fn the_kernel_drops_a_blocked_flow_until_its_ports_begin_another() {
    let (mut harness, _alerts) = inline(DROP_EVIL, false);
    let mut connection = Connection::new(1);
    open(&mut harness, &connection);
    harness.push(CLIENT, &connection.say(CLIENT, "evil"));
    for _ in 0..400 {
        harness.push(CLIENT, &connection.say(CLIENT, "more"));
        harness.advance(SECOND);
    }
    assert_eq!((offloaded(&mut harness).dropped, harness.dropped("flow_blocked")), (400, 400));
    // It is still blocked when the kernel has forgotten it.
    harness.advance(10 * SECOND);
    harness.push(CLIENT, &connection.say(CLIENT, "more"));
    assert_eq!((harness.take(SERVER).len(), offloaded(&mut harness).flows), (0, 1));

    connection.next = [500_000, 900_000];
    open(&mut harness, &connection);
    harness.push(CLIENT, &connection.say(CLIENT, "good"));
    assert_eq!(harness.take(SERVER).len(), 1);
}

#[test]
fn passed_and_encrypted_flows_are_bypassed_only_on_request() {
    let rules = format!("{DROP_EVIL}\npass tcp any any -> any any (content:\"friend\"; sid:2;)");
    let hello = [&[22, 3, 1, 0, 45, 1, 0, 0, 41][..], &[0; 41]].concat();
    let openings: [&[&[u8]]; 3] =
        [&[b"friend"], &[&hello, b"\x16\x03", b"\x17\x03\x03"], &[b"other"]];
    for (bypass, index) in [false, true].into_iter().flat_map(|it| [(it, 0), (it, 1), (it, 2)]) {
        let (mut harness, _alerts) = inline(&rules, bypass);
        let mut connection = Connection::new(1);
        open(&mut harness, &connection);
        for (turn, message) in openings[index].iter().enumerate() {
            harness.push(turn % 2, &connection.say(turn % 2, message));
        }
        for turn in 0..20 {
            harness.push(turn % 2, &connection.say(turn % 2, "data"));
        }
        harness.push(CLIENT, &connection.builder(CLIENT, Tcp::FIN | Tcp::ACK, 0).build());
        assert_eq!(harness.account().total_dropped(), 0);
        assert_eq!(offloaded(&mut harness).forwarded > 15, bypass && index < 2, "{bypass} {index}");
    }
}
