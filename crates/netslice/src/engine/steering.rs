//! How each thread gets frames to each destination, and the rings that this takes.

use super::ordered::{Distributor, RingPair};
use super::ring::{Doorbell, Occupancy, RingConsumer, RingProducer, ring};
use crate::frame::FlowKeyFn;
use crate::graph::{BucketOwners, CompiledGraph, End, GraphPlacement, Spread, Target};
use crate::slice::MIN_RING;
use crate::{Bucket, Frame, Replication};
use std::collections::BTreeSet;
use std::sync::Arc;

const MAX_RING: usize = 1024;

/// The way to one replica or port.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Via {
    /// It is on this thread.
    Local,
    /// An index into [`SteeringTable::tx_rings`].
    Ring(usize),
}

/// What one thread does with the frames for one destination.
pub enum Steering {
    /// All frames go the same way.
    Direct(Via),
    /// Each frame goes to the owner of its flow's bucket, like RSS in software.
    ByFlow {
        key: fn(&mut Frame) -> u32,
        /// Takes the place of `key`, if it is set.
        custom_key: Option<FlowKeyFn>,
        owners: Arc<BucketOwners>,
        replicas: Vec<Via>,
        /// The frames of each bucket since they were last [taken](SteeringTable::take_bucket_frames).
        frames: Box<[u32; Bucket::COUNT]>,
    },
    /// Each batch goes to the next replica that is not behind.
    RoundRobin { replicas: Vec<Via>, last: usize },
    /// An index into [`SteeringTable::distributors`].
    Ordered(usize),
    /// The stage itself names the replica, with `Context::hand_to`.
    Handoff(Vec<Via>),
}

/// One end of a ring, with the destination of the frames in it.
pub struct Endpoint<Ring> {
    pub destination: usize,
    pub ring: Ring,
}

/// The steering rules and rings of one thread.
#[derive(Default)]
pub struct SteeringTable {
    /// By destination.
    pub rules: Vec<Steering>,
    pub tx_rings: Vec<Endpoint<RingProducer<Frame>>>,
    pub rx_rings: Vec<Endpoint<RingConsumer<Frame>>>,
    pub distributors: Vec<Distributor>,
    /// From the distributors to the replicas of ordered stages on this thread.
    pub ordered_inputs: Vec<Endpoint<RingPair>>,
}

impl SteeringTable {
    /// The table of every thread. `ring_buffers` is how many frames a pool has to spare for rings.
    pub fn for_all_threads(
        graph: &CompiledGraph,
        placement: &GraphPlacement,
        doorbells: &[Arc<Doorbell>],
        ring_buffers: usize,
    ) -> Vec<Self> {
        let threads = doorbells.len();
        let ring_size = (ring_buffers / threads).clamp(MIN_RING, MAX_RING).next_power_of_two();
        let mut all: Vec<_> = (0..threads).map(|_| SteeringTable::default()).collect();
        for destination in 0..graph.destinations.len() {
            let senders = sending_threads(graph, placement, destination, threads);
            for from in 0..threads {
                let mut rule = Steering::Direct(Via::Local);
                if senders.contains(&from) {
                    let mut builder =
                        RingBuilder { all: &mut all, doorbells, ring_size, destination, from };
                    rule = builder.rule(graph, placement);
                }
                all[from].rules.push(rule);
            }
        }
        all
    }

    #[inline]
    pub fn has_rings(&self) -> bool {
        self.tx_rings.len()
            + self.rx_rings.len()
            + self.distributors.len()
            + self.ordered_inputs.len()
            > 0
    }

    fn ring_pairs(&self) -> impl Iterator<Item = &RingPair> {
        let outward = self.distributors.iter().flat_map(|distributor| &distributor.rings);
        outward.chain(self.ordered_inputs.iter().map(|input| &input.ring))
    }

    /// Whether another thread has sent something that can be taken now.
    pub fn has_input(&self) -> bool {
        self.rx_rings.iter().any(|rx| !rx.ring.is_empty())
            || self.ordered_inputs.iter().any(|input| input.ring.has_input())
            || self.distributors.iter().any(Distributor::has_input)
    }

    pub fn has_backlog(&self) -> bool {
        self.tx_rings.iter().any(|tx| !tx.ring.backlog.is_empty())
            || self.ring_pairs().any(|pair| !pair.tx.backlog.is_empty())
            || self.distributors.iter().any(|distributor| distributor.backlog() > 0)
    }

    /// How many entries this thread has put into rings.
    pub fn enqueued(&self) -> u64 {
        let plain = self.tx_rings.iter().map(|tx| tx.ring.enqueued);
        plain.chain(self.ring_pairs().map(|pair| pair.tx.enqueued)).sum()
    }

    /// How many more entries this thread has put into rings than it has taken out.
    pub fn ring_balance(&self) -> i64 {
        let plain = self.rx_rings.iter().map(|rx| rx.ring.dequeued);
        let dequeued: u64 = plain.chain(self.ring_pairs().map(|pair| pair.rx.dequeued)).sum();
        self.enqueued() as i64 - dequeued as i64
    }

    /// For each destination that is spread by flow, its node and the frames of each bucket since the last call.
    pub fn take_bucket_frames(&mut self, graph: &CompiledGraph) -> Vec<(usize, Vec<u32>)> {
        let mut all = Vec::new();
        for (rule, destination) in self.rules.iter_mut().zip(&graph.destinations) {
            if let (Steering::ByFlow { frames, .. }, Target::Stage { node, .. }) =
                (rule, destination.target)
            {
                all.push((node, frames.to_vec()));
                frames.fill(0);
            }
        }
        all
    }

    /// The fullest of the rings that lead to the replica of `node` on this thread.
    pub fn occupancy(&self, graph: &CompiledGraph, node: usize) -> Occupancy {
        let leads_to_node = |destination: usize| matches!(graph.destinations[destination].target, Target::Stage { node: to, .. } if to == node);
        let plain = self.rx_rings.iter().filter(|rx| leads_to_node(rx.destination));
        let ordered = self.ordered_inputs.iter().filter(|input| leads_to_node(input.destination));
        let plain = plain.map(|rx| rx.ring.occupancy());
        plain.chain(ordered.map(|input| input.ring.occupancy())).max().unwrap_or_default()
    }
}

/// The threads that can have frames for `destination`.
fn sending_threads(
    graph: &CompiledGraph,
    placement: &GraphPlacement,
    destination: usize,
    threads: usize,
) -> BTreeSet<usize> {
    let mut senders = BTreeSet::new();
    for sender in graph.senders(destination) {
        match sender {
            End::Port(_) => senders.extend(0..placement.slices),
            // What an ordered stage sends goes on from the thread that gave it the batch.
            End::Stage(node, _) if placement.nodes[node].spread == Some(Spread::Ordered) => {
                senders.extend(0..threads)
            }
            End::Stage(node, _) => senders.extend(&placement.nodes[node].threads),
        }
    }
    senders
}

/// Makes the rule from one thread to one destination, with its rings.
struct RingBuilder<'a> {
    all: &'a mut [SteeringTable],
    doorbells: &'a [Arc<Doorbell>],
    ring_size: usize,
    destination: usize,
    from: usize,
}

impl RingBuilder<'_> {
    fn rule(&mut self, graph: &CompiledGraph, placement: &GraphPlacement) -> Steering {
        // Where there is a choice of slice or replica, a thread always makes the same, so that its
        // frames stay in order.
        let Target::Stage { node, handoff, .. } = graph.destinations[self.destination].target
        else {
            return Steering::Direct(self.hop_to(self.from % placement.slices));
        };
        let placement = &placement.nodes[node];
        let threads = placement.active_threads();
        if handoff {
            return Steering::Handoff(self.hops_to(threads));
        }
        match placement.spread {
            Some(Spread::Flow) if threads.len() > 1 => {
                let needs = &graph.nodes[node].needs;
                Steering::ByFlow {
                    key: match needs.replication {
                        Replication::ByFlow(key) => key,
                        _ => Frame::flow_hash,
                    },
                    custom_key: needs.custom_key.clone(),
                    owners: Arc::clone(&placement.owners),
                    replicas: self.hops_to(threads),
                    frames: Box::new([0; Bucket::COUNT]),
                }
            }
            Some(Spread::Unordered) if threads.len() > 1 => {
                Steering::RoundRobin { replicas: self.hops_to(threads), last: 0 }
            }
            Some(Spread::Ordered) if threads.len() > 1 => {
                Steering::Ordered(self.add_distributor(node, threads))
            }
            _ => Steering::Direct(self.hop_to(threads[self.from % threads.len()])),
        }
    }

    fn add_distributor(&mut self, node: usize, threads: &[usize]) -> usize {
        let mut rings = Vec::new();
        for &to in threads {
            let (ours, theirs) =
                RingPair::new(self.ring_size, &self.doorbells[self.from], &self.doorbells[to]);
            self.all[to]
                .ordered_inputs
                .push(Endpoint { destination: self.destination, ring: theirs });
            rings.push(ours);
        }
        let distributors = &mut self.all[self.from].distributors;
        distributors.push(Distributor::new(node, rings, self.ring_size));
        distributors.len() - 1
    }

    fn hops_to(&mut self, threads: &[usize]) -> Vec<Via> {
        threads.iter().map(|&to| self.hop_to(to)).collect()
    }

    fn hop_to(&mut self, to: usize) -> Via {
        if to == self.from {
            return Via::Local;
        }
        let destination = self.destination;
        let (producer, consumer) = ring(self.ring_size, &self.doorbells[to]);
        self.all[to].rx_rings.push(Endpoint { destination, ring: consumer });
        let tx_rings = &mut self.all[self.from].tx_rings;
        tx_rings.push(Endpoint { destination, ring: producer });
        Via::Ring(tx_rings.len() - 1)
    }
}
