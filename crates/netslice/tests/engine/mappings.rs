//! Where a stage runs does not change what a graph computes.

use crate::support::*;
use netslice::PortSpec;
use std::collections::BTreeSet;

#[derive(Clone, Copy, PartialEq)]
pub enum Order {
    Total,
    ByFlow,
    None,
}

impl Order {
    /// Sorts away the differences that this order allows, among frames of 64 flows.
    pub fn normalise(self, mut numbers: Vec<u32>) -> Vec<u32> {
        match self {
            Order::Total => {}
            Order::ByFlow => numbers.sort_by_key(|number| number % 64),
            Order::None => numbers.sort(),
        }
        numbers
    }
}

/// Each mapping with its slices, and the order that it promises for frames that one slice receives.
pub fn mappings() -> Vec<(Mapping, usize, Order)> {
    let five = || Mapping::new().replicas(5);
    let cpus = netslice::slice::CpuSet::allowed().unwrap();
    vec![
        (Mapping::new(), 1, Order::Total),
        (Mapping::new().replicas(1), 1, Order::Total),
        (five().spread(Spread::Ordered), 1, Order::Total),
        (Mapping::new().spread(Spread::Ordered), 3, Order::Total),
        (five().cpus(cpus).spread(Spread::Ordered), 1, Order::Total),
        (five(), 2, Order::ByFlow),
        (five().spread(Spread::Unordered), 1, Order::None),
    ]
}

pub fn sieve_graph(input: PortSpec, mapping: &Mapping) -> Graph {
    Graph::new()
        .port("in", input)
        .stage("sieve", |_| Sieve)
        .stage("most", |_| Recorder::default())
        .stage("sevens", |_| Recorder::default())
        .link("in -> sieve -> most")
        .link("sieve -> sevens")
        .map("sieve", mapping.clone())
        .map("sevens", Mapping::new().replicas(1))
}

#[test]
fn every_mapping_gives_the_same_frames_in_the_order_that_it_promises() -> Test {
    const COUNT: u32 = 20_000;
    for (mapping, slices, mut order) in mappings() {
        // RSS spreads the flows over the slices, and they keep no order among each other.
        if slices > 1 && order == Order::Total {
            order = Order::ByFlow;
        }
        let mut harness = start_lossless(sieve_graph("eth0".parse()?, &mapping), slices)?;
        harness.push_batch(IN, &traffic(0..COUNT, 64));
        let summary = harness.summary();
        let account = &summary.account;
        assert!(account.balanced() && account.held == 0, "{mapping}: {account}");
        assert!(account.dropped.keys().eq(["third"]), "{mapping}: {account}");
        assert!(summary.stages[0].replicas.iter().all(|replica| replica.received > 0), "{mapping}");
        for (output, name) in ["most", "sevens"].into_iter().enumerate() {
            let seen = harness.replicas::<Recorder>(name)[0].0.clone();
            let expected = Sieve::expected(COUNT, output);
            assert!(order.normalise(seen) == order.normalise(expected), "{mapping}: {name}");
        }
    }
    Ok(())
}

/// Keeps the pairs of hosts that it sees.
#[derive(Default)]
struct Conversations(BTreeSet<[std::net::IpAddr; 2]>);

impl Stage for Conversations {
    fn needs(&self) -> Needs {
        Needs::new().replication(Replication::ByFlow(Frame::flow_hash))
    }

    fn process(&mut self, batch: &mut Batch, cx: &mut Context) {
        for frame in batch.drain() {
            let packet = frame.packet().unwrap();
            let mut hosts = [packet.source(), packet.destination()];
            hosts.sort();
            self.0.insert(hosts);
            assert_eq!(frame.port(), cx.input());
            cx.send(cx.opposite(), frame);
        }
    }
}

#[test]
fn both_directions_of_a_flow_reach_one_replica() -> Test {
    let graph = Graph::new()
        .port("left", "eth0".parse()?)
        .port("right", "eth1".parse()?)
        .stage("pairs", |_| Conversations::default())
        .link("left <-> pairs <-> right");
    let mut harness = Harness::for_graph(graph, &options(3), &[])?;
    for host in 0..100 {
        let client = ([198, 18, 0, host], 1000 + u16::from(host)).into();
        let server = ([198, 19, 0, 1], 80).into();
        harness.push(harness.port("left"), &netslice::wire::Builder::udp(client, server).build());
        harness.push(harness.port("right"), &netslice::wire::Builder::udp(server, client).build());
    }
    let pairs: Vec<_> =
        harness.replicas::<Conversations>("pairs").iter().map(|one| one.0.len()).collect();
    assert!(pairs.len() == 3 && pairs.iter().all(|&count| count > 15), "{pairs:?}");
    assert_eq!(pairs.iter().sum::<usize>(), 100);
    assert_eq!(harness.account().sent, 200);
    Ok(())
}

/// Hands frame *n* to replica *n* modulo the number of replicas, which keeps its number.
#[derive(Default)]
struct Sharded(Vec<u32>);

impl Stage for Sharded {
    fn needs(&self) -> Needs {
        Needs::new().handoff()
    }

    fn process(&mut self, batch: &mut Batch, cx: &mut Context) {
        for frame in batch.drain() {
            cx.hand_to(number(&frame) as usize % cx.replicas(), frame);
        }
    }

    fn handed(&mut self, batch: &mut Batch, cx: &mut Context) {
        self.0.extend(batch.iter().map(|frame| number(frame)));
        cx.send_all(0, batch);
    }
}

#[test]
fn a_frame_that_is_handed_off_reaches_the_replica_that_was_named() -> Test {
    let mut harness = start_lossless(line("shards", |_| Sharded::default()), 3)?;
    harness.push_batch(IN, &traffic(0..900, 64));
    for (index, replica) in harness.replicas::<Sharded>("shards").into_iter().enumerate() {
        replica.0.sort();
        assert!(replica.0.iter().copied().eq((index as u32..900).step_by(3)));
    }
    assert_eq!(harness.take(OUT).len(), 900);
    assert_has(harness.remap("shards", Mapping::new().replicas(2)).unwrap_err(), "a fixed number");
    Ok(())
}

#[test]
fn a_stage_that_cannot_be_replicated_refuses_more_slices() -> Test {
    let refusal = netslice::start(&["null:".parse()?], &options(2), |_| Recorder::default());
    assert_has(refusal.err().unwrap(), "cannot be replicated");
    Ok(())
}
