//! The harness's ports behave as wires do, and it hides nothing from a test.

use crate::support::*;
use netslice::graph::{Registry, Service};
use netslice::wire::{Builder, Mac, Offload};

fn udp(len: usize) -> Vec<u8> {
    Builder::udp(([198, 18, 0, 1], 1).into(), ([198, 19, 0, 1], 2).into()).min_len(len).build()
}

#[test]
fn a_frame_that_exceeds_the_mtu_is_dropped() {
    let mut harness = Harness::with_ports(Wire, [TestPort::new().mtu(9000), TestPort::new()]);
    for port in [0, 1] {
        harness.push_batch(port, &[udp(1514), udp(1682)]);
    }
    assert_eq!(harness.take(0), [udp(1514), udp(1682)]);
    assert_eq!(harness.take(1), [udp(1514)]);
    assert_eq!(harness.dropped("too_long"), 1);
}

/// Keeps the lengths that it sees, and accepts the given offloads.
struct Lengths(netslice::Offloads, Vec<usize>);

impl Stage for Lengths {
    fn needs(&self) -> Needs {
        Needs::new().offloads(self.0)
    }

    fn process(&mut self, batch: &mut Batch, cx: &mut Context) {
        self.1.extend(batch.iter().map(|frame| frame.len()));
        cx.send_all(0, batch);
    }
}

#[test]
fn a_super_frame_is_segmented_before_the_first_stage_that_cannot_take_it() -> Test {
    let graph = Graph::new()
        .port("in", "eth0".parse()?)
        .port("out", "eth1".parse()?)
        .stage("whole", |_| Lengths(netslice::Offloads::SuperFrames, Vec::new()))
        .stage("cut", |_| Lengths(netslice::Offloads::None, Vec::new()))
        .link("in -> whole -> cut -> out");
    let mut harness = start_lossless(graph, 1)?;
    harness.push_offloaded(IN, &udp(42 + 2500), Offload::unfinished(34, 6).with_segment_size(1000));
    assert_eq!(harness.replicas::<Lengths>("whole")[0].1, [2542]);
    assert_eq!(harness.replicas::<Lengths>("cut")[0].1, [1042, 1042, 542]);
    assert!(harness.account().balanced());
    Ok(())
}

/// Keeps what it is told about the port behind its output.
#[derive(Default)]
struct Looks(String);

impl Stage for Looks {
    fn start(&mut self, cx: &mut Context) {
        let port = cx.port(0).unwrap();
        self.0 = format!("{} {} {} {:?}", port.port, cx.mac(0).unwrap(), cx.mtu(0), port.addresses);
    }

    fn process(&mut self, batch: &mut Batch, cx: &mut Context) {
        cx.send_all(0, batch);
    }
}

const PRODUCTION: &str = r#"
    links = ["lan -> looks -> wan"]
    ports = { lan = "xdp:eth0,mode=zero-copy,addr=198.18.0.9", wan = "eth1" }
    stages.looks = { type = "looks", cpus = "60-61" }
"#;

fn production() -> netslice::Result<Graph> {
    Registry::new()
        .stage("looks", |_| Ok(|_| Looks::default()))
        .parse("site.toml".as_ref(), PRODUCTION)
}

#[test]
fn a_production_file_runs_with_its_ports_replaced() -> Test {
    let wan = TestPort::new().mtu(1400).mac(Mac([2; 6])).address("198.19.0.1".parse()?);
    let mut harness = Harness::for_graph(production()?, &options(1), &[("wan", wan)])?;
    let seen: Vec<_> = harness.replicas::<Looks>("looks").iter().map(|one| one.0.clone()).collect();
    assert_eq!(seen, ["eth1 02:02:02:02:02:02 1400 [198.19.0.1]"; 2]);

    let mut harness = Harness::for_graph(production()?, &options(1), &[])?;
    assert_eq!(harness.replicas::<Looks>("looks")[0].0, "eth1 02:00:00:00:00:02 1500 []");
    let arp = [[0xff; 6], [2; 6]].concat();
    let arp = [
        &arp[..],
        &[8, 6, 0, 1, 8, 0, 6, 4, 0, 1],
        &[2; 6],
        &[198, 18, 0, 1],
        &[0; 6],
        &[198, 18, 0, 9],
    ];
    harness.push(harness.port("lan"), &arp.concat());
    assert_eq!(harness.take(harness.port("lan"))[0][22..32], [2, 0, 0, 0, 0, 1, 198, 18, 0, 9]);
    Ok(())
}

#[test]
fn settings_for_a_port_that_the_graph_lacks_are_refused() -> Test {
    let refusal = Harness::for_graph(production()?, &options(1), &[("dmz", TestPort::new())]);
    assert_has(refusal.err().unwrap(), "choose from lan, wan");
    Ok(())
}

struct AddsRoutes;

impl Service for AddsRoutes {
    fn configures_host(&self) -> bool {
        true
    }

    fn start(&mut self, _: &Options) -> netslice::Result<()> {
        panic!("it was started");
    }
}

#[test]
fn a_service_that_would_change_the_host_is_not_started() {
    let graph = line("wire", |_| Wire).service("routes", AddsRoutes);
    assert_eq!(start_lossless(graph, 1).err().unwrap().kind(), ErrorKind::Unsupported);
}

#[test]
#[should_panic(expected = "out of order")]
fn a_panic_in_a_stage_fails_the_test() {
    Harness::new(Meter::new(1), 1).push(0, &numbered(5, 0));
}

/// Fails on its first frame, and then panics as it finishes.
struct FailsTwice;

impl Stage for FailsTwice {
    fn process(&mut self, _: &mut Batch, cx: &mut Context) {
        cx.fail(netslice::Error::new("the table", "it is full"));
    }

    fn finish(&mut self, _: &mut Context) {
        panic!("in finish");
    }
}

#[test]
#[should_panic(expected = "in finish")]
fn a_panic_is_not_hidden_by_an_earlier_failure() {
    Harness::new(FailsTwice, 1).push(0, &udp(60));
}

#[test]
#[should_panic(expected = "the run has ended")]
fn pushing_into_a_run_that_has_ended_fails_the_test() {
    let mut harness = Harness::new(Wire, 2);
    harness.finish();
    harness.push(0, &udp(60));
}
