//! Offloaded flows, in the harness's model of the kernel.

use netslice::flow_offload::{Action, End, Flow, Forward, IDLE_TIMEOUT, MAX_FLOWS, Report};
use netslice::graph::Mapping;
use netslice::wire::header::Tcp;
use netslice::wire::{Builder, Mac, Packet};
use netslice::{Batch, Context, Graph, Harness, Needs, Options, Stage, TestPort};
use std::time::Duration;

const SECOND: Duration = Duration::from_secs(1);

/// Offloads every flow, and passes what it gets as it is, so that the output shows who had a packet.
#[derive(Default)]
struct Eager {
    reports: Vec<Report>,
    accepted: usize,
}

impl Stage for Eager {
    fn needs(&self) -> Needs {
        Needs::new().flow_offload()
    }

    fn process(&mut self, batch: &mut Batch, cx: &mut Context) {
        let forward =
            Forward::by(cx.opposite()).macs(Mac([2; 6]), Mac([4; 6])).lower_ttl().mtu(1000);
        for flow in batch.iter().filter_map(Flow::of) {
            self.accepted += usize::from(cx.offload(flow, Action::Forward(forward)));
        }
        cx.send_all(cx.opposite(), batch);
    }

    fn offloaded(&mut self, report: &Report, _: &mut Context) {
        self.reports.push(*report);
    }
}

struct Pass;

impl Stage for Pass {
    fn process(&mut self, batch: &mut Batch, cx: &mut Context) {
        cx.send_all(cx.opposite(), batch);
    }
}

fn segment(flow: u32, flags: u8) -> Builder {
    let source = (std::net::Ipv4Addr::from_bits(0xc612_0000 + flow), 1).into();
    Builder::tcp(source, ([198, 19, 0, 1], 2).into(), flags)
}

/// Whether the kernel has forwarded each of the frames that have left.
fn by_kernel<S>(harness: &mut Harness<S>) -> Vec<bool> {
    harness.take(1).iter().map(|frame| frame[..6] == [4; 6]).collect()
}

fn settled() -> Harness<Eager> {
    let mut harness = Harness::new(Eager::default(), 2);
    (0..3).for_each(|_| harness.push(0, &segment(0, Tcp::ACK).build()));
    assert_eq!(by_kernel(&mut harness), [false, false, true]);
    harness
}

#[test]
fn special_packets_come_to_the_stage_and_nothing_overtakes_them() {
    let mut harness = settled();
    let plain = segment(0, Tcp::ACK).build();
    let mut fragment = segment(0, Tcp::ACK).payload(&[0; 4]).build();
    fragment[20] = 0x20;
    Packet::parse(&mut fragment[..]).unwrap().recompute_checksums();
    let flagged = [Tcp::SYN, Tcp::FIN | Tcp::ACK, Tcp::RST].map(|flags| segment(0, flags).build());
    let others =
        [segment(0, Tcp::ACK).ttl(1), segment(0, Tcp::ACK).min_len(1015)].map(|it| it.build());
    for special in flagged.iter().chain(&others).chain([&fragment]) {
        harness.push_batch(0, &[&plain, special, &plain]);
        harness.push(0, &plain);
        assert_eq!(by_kernel(&mut harness), [true, false, false, true]);
    }
}

#[test]
fn a_flow_waits_for_its_packets_before_a_full_port() {
    let mut harness = Harness::new(Eager::default(), 2);
    harness.set_stalled(1, true);
    (0..4).for_each(|_| harness.push(0, &segment(0, Tcp::ACK).build()));
    harness.set_stalled(1, false);
    harness.push(0, &segment(0, Tcp::ACK).build());
    assert_eq!(by_kernel(&mut harness), [false, false, false, false, true]);
}

#[test]
fn the_stage_hears_of_counts_and_expiry_and_then_all_is_quiet() {
    let mut harness = settled();
    harness.advance(SECOND);
    let counts = |report: &Report| (report.packets, report.bytes, report.end);
    assert_eq!(harness.stage().reports.iter().map(counts).collect::<Vec<_>>(), [(1, 54, None)]);
    harness.advance(IDLE_TIMEOUT + 2 * SECOND);
    assert_eq!(counts(&harness.stage().reports[1]), (0, 0, Some(End::Idle)));
    let account = harness.account();
    assert!(account.balanced());
    assert_eq!((account.sent, account.offloaded.forwarded, account.offloaded.flows), (3, 1, 0));
}

#[test]
fn a_link_that_goes_down_takes_its_flows_back() {
    let mut harness = settled();
    harness.set_carrier(1, false);
    harness.push(0, &segment(0, Tcp::ACK).build());
    assert_eq!((harness.dropped("link_down"), harness.account().offloaded.flows), (1, 0));
    harness.finish();
    assert_eq!(harness.stage().reports[0].end, Some(End::TakenBack));
}

#[test]
fn beyond_the_limit_flows_stay_with_the_stage_until_others_end() {
    let mut harness = Harness::with_ports(Eager::default(), vec![TestPort::new().lossless(); 2]);
    let frames: Vec<_> =
        (0..MAX_FLOWS as u32 + 10).map(|flow| segment(flow, Tcp::ACK).build()).collect();
    harness.push_batch(0, &frames);
    assert_eq!((harness.take(1).len(), harness.stage().accepted), (frames.len(), MAX_FLOWS));
    harness.advance(IDLE_TIMEOUT + 4 * SECOND);
    harness.push(0, &frames[MAX_FLOWS]);
    assert_eq!(harness.stage().accepted, MAX_FLOWS + 1);
}

fn graph(links: &str) -> Harness {
    let null = || "null:".parse().unwrap();
    let mut graph = Graph::new().port("a", null()).port("b", null());
    if links.contains("pass") {
        graph = graph.stage("pass", |_| Pass);
    }
    let graph = graph.stage("eager", |_| Eager::default()).link(links);
    Harness::for_graph(graph, &Options::default(), &[]).unwrap()
}

#[test]
fn no_flow_goes_around_another_stage() {
    for links in ["a <-> pass <-> eager <-> b", "a <-> eager <-> pass <-> b"] {
        let mut harness = graph(links);
        (0..3).for_each(|_| harness.push(0, &segment(0, Tcp::ACK).build()));
        assert_eq!(by_kernel(&mut harness), [false; 3], "{links}");
    }
}

#[test]
fn a_stage_on_other_threads_offloads_too() {
    let mut harness = graph("a <-> eager <-> b");
    harness.remap("eager", Mapping::new().cpus("4-6".parse().unwrap())).unwrap();
    (0..3).for_each(|_| harness.push(0, &segment(0, Tcp::ACK).build()));
    assert_eq!(by_kernel(&mut harness), [false, false, true]);
}
