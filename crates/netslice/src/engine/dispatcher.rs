//! Moves frames through the part of a graph that is on one thread.
//!
//! What a stage sends is queued at the destination of its edge, and destinations are served in the
//! order in which they got frames. So a cycle needs no recursion, and an edge within a thread only
//! swaps two vectors. This is the same scheme as VPP's pending vectors.

use super::budget::PacketBudget;
use super::ordered::Entry;
use super::replica::{Replica, panic_error};
use super::steering::{Steering, SteeringTable, Via};
use crate::base::account::reason;
use crate::graph::{CompiledGraph, End, Target};
use crate::slice::{KEPT_HANDOFF_BACKLOG, Overflow, PortSet, RING_BACKLOG};
use crate::{Batch, Bucket, Context, Frame, Time};
use std::collections::VecDeque;
use std::mem::swap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

/// Batches taken from one ring in a turn. A port gives only one, so frames that are already in the
/// graph leave faster than new ones enter.
const RING_BATCHES: usize = 4;
/// A bound on each loop here, so that a turn ends even if frames go round a cycle for ever.
const MAX_STEPS: usize = 4096;

/// The frames that are between one stage and the next.
struct Pending {
    graph: Arc<CompiledGraph>,
    /// By destination.
    batches: Vec<Batch>,
    /// The destinations that have frames, oldest first.
    ready: VecDeque<usize>,
}

impl Pending {
    /// The batch of `destination`, to add frames to.
    #[inline]
    fn batch_for(&mut self, destination: usize) -> &mut Batch {
        if self.batches[destination].is_empty() {
            self.ready.push_back(destination);
        }
        &mut self.batches[destination]
    }

    /// Sends `frames` along `edge`, in an offload state that its destination accepts.
    #[inline]
    fn enqueue(&mut self, edge: usize, frames: &mut Batch, cx: &mut Context) {
        let compiled = &self.graph.edges[edge];
        if let Some(probe) = &mut cx.pool.probe {
            probe.on_edge(edge, matches!(compiled.from, End::Port(_)), frames);
        }
        let adapts_to = compiled.adapts_to;
        let out = self.batch_for(compiled.destination);
        match adapts_to {
            None => out.append(frames),
            Some(accepted) => cx.pool.adapt_all(frames, accepted, out),
        }
    }
}

/// A replica on this thread, as an index into [`Dispatcher::replicas`], and one of its inputs.
#[derive(Clone, Copy)]
struct LocalInput {
    replica: usize,
    input: usize,
}

pub struct Dispatcher {
    /// The replicas that run on this thread.
    pub replicas: Vec<Replica>,
    /// For each node, its replica on this thread that gets frames.
    active: Vec<Option<usize>>,
    /// For each replica, where its first output leads, if frames can be passed there as they are.
    fused_next: Vec<Option<LocalInput>>,
    pub steering: SteeringTable,
    pending: Pending,
    /// The back-pressure policy of each destination.
    overflow: Vec<Overflow>,
    /// The batch that is being dispatched.
    batch: Batch,
    /// Always empty between calls.
    scratch: Batch,
    batch_size: usize,
    /// How many more frames the stages are given. It has no bound until the run is stopping, and
    /// then breaks any cycle that would keep it from ending.
    pub shutdown_budget: u64,
}

impl Dispatcher {
    pub fn new(graph: &Arc<CompiledGraph>, port_set: &PortSet, batch_size: usize) -> Self {
        let new_batch = || Batch::with_capacity(port_set.batch_capacity);
        let destinations = &graph.destinations;
        Dispatcher {
            replicas: Vec::new(),
            active: vec![None; graph.nodes.len()],
            fused_next: Vec::new(),
            steering: SteeringTable::default(),
            pending: Pending {
                graph: Arc::clone(graph),
                batches: destinations.iter().map(|_| new_batch()).collect(),
                ready: VecDeque::with_capacity(2 * destinations.len()),
            },
            overflow: destinations
                .iter()
                .map(|to| port_set.overflow(to.origins.iter().copied()))
                .collect(),
            batch: new_batch(),
            scratch: new_batch(),
            batch_size,
            shutdown_budget: u64::MAX,
        }
    }

    /// Call this after `replicas` has changed. The old rings must be empty.
    pub fn set_steering(&mut self, steering: SteeringTable) {
        self.steering = steering;
        self.active.fill(None);
        for (index, replica) in self.replicas.iter().enumerate() {
            if replica.io.is_active() {
                self.active[replica.node] = Some(index);
            }
        }
        self.fused_next =
            self.replicas.iter().map(|replica| self.fused_input_after(replica.node)).collect();
    }

    fn fused_input_after(&self, node: usize) -> Option<LocalInput> {
        let graph = &self.pending.graph;
        let edge = &graph.edges[*graph.nodes[node].edges.first()?];
        let is_local =
            matches!(self.steering.rules.get(edge.destination)?, Steering::Direct(Via::Local));
        if !is_local || edge.adapts_to.is_some() || graph.nodes[node].needs.handoff {
            return None;
        }
        let Target::Stage { node, input, .. } = graph.destinations[edge.destination].target else {
            return None;
        };
        Some(LocalInput { replica: self.active[node]?, input })
    }

    /// Takes `frames` from the start of `edge` as far as they get on this thread.
    #[inline]
    pub fn dispatch(&mut self, edge: usize, frames: &mut Batch, cx: &mut Context) {
        self.pending.enqueue(edge, frames, cx);
        self.run_pending(cx);
    }

    /// Serves the destinations that have frames, and returns whether any had.
    #[inline]
    pub fn run_pending(&mut self, cx: &mut Context) -> bool {
        for step in 0..MAX_STEPS {
            let Some(destination) = self.pending.ready.pop_front() else { return step > 0 };
            swap(&mut self.batch, &mut self.pending.batches[destination]);
            let is_local = matches!(
                self.steering.rules[destination],
                Steering::Direct(Via::Local) | Steering::Handoff(_)
            );
            if !is_local {
                self.steer(destination, cx);
            }
            self.deliver(destination, cx);
        }
        true
    }

    /// Gives the current batch to a port, or to the replica on this thread.
    #[inline(never)]
    fn deliver(&mut self, destination: usize, cx: &mut Context) {
        if self.batch.is_empty() {
            return;
        }
        match self.pending.graph.destinations[destination].target {
            Target::Port(port) => cx.send_all(port, &mut self.batch),
            Target::Stage { node, input, handoff } => match self.active[node] {
                Some(replica) if self.shutdown_budget > 0 => {
                    self.run_chain(LocalInput { replica, input }, handoff, cx)
                }
                _ => cx.discard_all(&mut self.batch, reason::STOPPING),
            },
        }
    }

    /// Runs a replica on the current batch, and then those that are fused behind it.
    #[inline]
    fn run_chain(&mut self, mut at: LocalInput, mut is_handoff: bool, cx: &mut Context) {
        // The batch may skip `pending` only if it overtakes nothing there, and no probe watches the edges.
        let may_skip_pending = self.pending.ready.is_empty() && cx.pool.probe.is_none();
        let mut hops_left = if may_skip_pending { MAX_STEPS } else { 0 };
        loop {
            self.shutdown_budget = self.shutdown_budget.saturating_sub(self.batch.len() as u64);
            let replica = &mut self.replicas[at.replica];
            replica.process(at.input, is_handoff, &mut self.batch, cx);

            let Some(next) = self.fused_next[at.replica] else { break };
            let [output] = &mut replica.io.outputs[..] else { break };
            if output.frames.is_empty() || hops_left == 0 || self.shutdown_budget == 0 {
                break;
            }
            replica.sent += output.frames.len() as u64;
            swap(&mut self.batch, &mut output.frames);
            at = next;
            is_handoff = false;
            hops_left -= 1;
        }
        self.collect_outputs(at.replica, cx);
    }

    /// Moves a replica's output batches to the next stages' inputs. Call this after each call of its stage.
    #[inline]
    pub fn collect_outputs(&mut self, replica: usize, cx: &mut Context) {
        let Replica { node, io, sent, .. } = &mut self.replicas[replica];
        for (number, output) in io.outputs.iter_mut().enumerate() {
            if !output.frames.is_empty() {
                *sent += output.frames.len() as u64;
                let edge = self.pending.graph.nodes[*node].edges[number];
                self.pending.enqueue(edge, &mut output.frames, cx);
            }
        }
        for (receiver, frames) in io.handoffs.iter_mut().enumerate() {
            if frames.is_empty() {
                continue;
            }
            let destination = self.pending.graph.nodes[*node].handoffs.start + io.input;
            let Steering::Handoff(hops) = &self.steering.rules[destination] else { continue };
            match hops[receiver] {
                Via::Ring(ring) => self.steering.tx_rings[ring].ring.backlog.append(&mut frames.0),
                Via::Local => self.pending.batch_for(destination).append(frames),
            }
        }
    }

    /// Calls the timers that are due.
    #[inline]
    pub fn fire_timers(&mut self, budget: Option<&PacketBudget>, cx: &mut Context) {
        for index in 0..self.replicas.len() {
            let replica = &mut self.replicas[index];
            let is_generator = replica.io.input_ports.is_empty();
            let fired = match budget {
                // `--count` also covers what stages without an input make, so their room is capped.
                Some(budget) if is_generator => {
                    let reserved = budget.reserve(self.batch_size);
                    let created_before = replica.counters.created;
                    replica.io.max_room = reserved;
                    let fired = replica.fire_timer(cx);
                    let created = (replica.counters.created - created_before) as usize;
                    budget.commit(reserved, created.min(reserved));
                    fired
                }
                _ => replica.fire_timer(cx),
            };
            if fired {
                self.collect_outputs(index, cx);
            }
        }
    }

    pub fn next_timer(&self, cx: &Context) -> Time {
        let timers = self.replicas.iter().map(|replica| replica.io.next_timer(cx.now, &cx.ports));
        timers.min().unwrap_or(Time::NEVER)
    }

    /// Whether any frame is on its way through this thread.
    pub fn has_work(&self) -> bool {
        !self.pending.ready.is_empty()
            || self.steering.has_input()
            || self.steering.has_backlog()
            || self.steering.distributors.iter().any(|distributor| distributor.has_outstanding())
    }
}

/// Frames that cross to and from other threads.
impl Dispatcher {
    /// Takes the frames that belong on other threads out of the current batch, and sends them there.
    fn steer(&mut self, destination: usize, cx: &mut Context) {
        let SteeringTable { rules, tx_rings, distributors, .. } = &mut self.steering;
        let hop = match &mut rules[destination] {
            Steering::Direct(hop) => *hop,
            Steering::Handoff(_) => return,
            Steering::ByFlow { .. } => return self.steer_by_flow(destination, cx),
            Steering::RoundRobin { replicas, last } => {
                let keeps_up = |&replica: &usize| match replicas[replica] {
                    Via::Local => true,
                    Via::Ring(ring) => tx_rings[ring].ring.backlog.is_empty(),
                };
                let mut in_turn = (1..=replicas.len()).map(|step| (*last + step) % replicas.len());
                *last = in_turn.find(keeps_up).unwrap_or(0);
                replicas[*last]
            }
            Steering::Ordered(distributor) => {
                let distributor = &mut distributors[*distributor];
                if self.overflow[destination] == Overflow::TailDrop
                    && distributor.backlog() > RING_BACKLOG
                {
                    cx.discard_all(&mut self.batch, reason::EDGE_FULL);
                } else if !self.batch.is_empty() {
                    distributor.send(&mut self.batch);
                }
                return;
            }
        };
        if let Via::Ring(ring) = hop {
            let ring = &mut tx_rings[ring].ring;
            ring.backlog.append(&mut self.batch.0);
            ring.enqueue();
        }
    }

    fn steer_by_flow(&mut self, destination: usize, cx: &mut Context) {
        let SteeringTable { rules, tx_rings, .. } = &mut self.steering;
        let Steering::ByFlow { key, custom_key, owners, replicas, frames } =
            &mut rules[destination]
        else {
            return;
        };
        let local = &mut self.scratch;
        // The flow key is the stage's code, so it may panic too.
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            for mut frame in self.batch.drain() {
                let hash = match custom_key {
                    Some(custom_key) => custom_key.0(&mut frame),
                    None => key(&mut frame),
                };
                let bucket = Bucket::of(hash).index();
                frames[bucket] = frames[bucket].wrapping_add(1);
                match replicas[usize::from(owners[bucket])] {
                    Via::Local => local.push(frame),
                    Via::Ring(ring) => tx_rings[ring].ring.backlog.push(frame),
                }
            }
        }));
        let graph = &self.pending.graph;
        if let Err(panic) = outcome
            && let Target::Stage { node, .. } = graph.destinations[destination].target
        {
            cx.failure.get_or_insert(panic_error(&graph.nodes[node].name, &*panic));
        }
        swap(&mut self.batch, local);
        for &hop in &*replicas {
            if let Via::Ring(ring) = hop {
                tx_rings[ring].ring.enqueue();
            }
        }
    }

    /// Processes what other threads have sent, and sends what waits for them. Returns whether any
    /// frame moved.
    pub fn poll_rings(&mut self, cx: &mut Context) -> bool {
        let mut moved = self.receive_from_rings(cx);
        moved |= self.process_ordered_batches(cx);
        moved |= self.receive_ordered_results(cx);
        moved |= self.flush_rings(cx);
        moved
    }

    fn receive_from_rings(&mut self, cx: &mut Context) -> bool {
        let mut moved = false;
        for index in 0..self.steering.rx_rings.len() {
            let destination = self.steering.rx_rings[index].destination;
            for _ in 0..RING_BATCHES {
                if !self.steering.rx_rings[index].ring.dequeue(self.batch_size, &mut self.batch.0) {
                    break;
                }
                Frame::prefetch_from_other_core(&self.batch);
                self.deliver(destination, cx);
                self.run_pending(cx);
                moved = true;
            }
        }
        moved
    }

    /// The replica's half of [`ordered`](super::ordered): its outputs go back to the distributor.
    fn process_ordered_batches(&mut self, cx: &mut Context) -> bool {
        let mut moved = false;
        for index in 0..self.steering.ordered_inputs.len() {
            let endpoint = &mut self.steering.ordered_inputs[index];
            let target = self.pending.graph.destinations[endpoint.destination].target;
            let Target::Stage { node, input, .. } = target else { continue };
            let Some(replica_index) = self.active[node] else { continue };
            if endpoint.ring.receive(&mut self.batch).is_none() {
                continue;
            }
            let replica = &mut self.replicas[replica_index];
            Frame::prefetch_from_other_core(&self.batch);
            self.shutdown_budget = self.shutdown_budget.saturating_sub(self.batch.len() as u64);
            if self.shutdown_budget == 0 {
                cx.discard_all(&mut self.batch, reason::STOPPING);
            } else {
                replica.process(input, false, &mut self.batch, cx);
            }
            for (number, output) in replica.io.outputs.iter_mut().enumerate() {
                if !output.frames.is_empty() {
                    replica.sent += output.frames.len() as u64;
                    endpoint.ring.send(&mut output.frames, Entry::Output(number));
                }
            }
            endpoint.ring.send(&mut self.batch, Entry::End);
            endpoint.ring.tx.enqueue();
            // Only handoffs can be left.
            self.collect_outputs(replica_index, cx);
            moved = true;
        }
        moved
    }

    /// The distributor's half: the results go on as if the stage had run on this thread.
    fn receive_ordered_results(&mut self, cx: &mut Context) -> bool {
        let mut moved = false;
        for index in 0..self.steering.distributors.len() {
            moved |= self.steering.distributors[index].has_input();
            for _ in 0..MAX_STEPS {
                let distributor = &mut self.steering.distributors[index];
                let Some(output) = distributor.receive(&mut self.scratch) else { break };
                let edge = self.pending.graph.nodes[distributor.node].edges[output];
                Frame::prefetch_from_other_core(&self.scratch);
                self.pending.enqueue(edge, &mut self.scratch, cx);
                self.run_pending(cx);
            }
        }
        moved
    }

    /// Moves the backlogs into the rings, and applies the back-pressure policy to what is left.
    fn flush_rings(&mut self, cx: &mut Context) -> bool {
        let SteeringTable { rules, tx_rings, distributors, ordered_inputs, .. } =
            &mut self.steering;
        let mut moved = false;
        cx.has_handoff_backlog = false;
        for tx in tx_rings {
            moved |= tx.ring.end_turn();
            let backlog = &mut tx.ring.backlog;
            let mut limit = RING_BACKLOG.max(self.batch_size);
            if backlog.len() <= limit || self.overflow[tx.destination] == Overflow::Lossless {
                continue;
            }
            if matches!(rules[tx.destination], Steering::Handoff(_))
                && cx.now < cx.keeps_handoffs_until
            {
                cx.has_handoff_backlog = true;
                limit = backlog.len().min(KEPT_HANDOFF_BACKLOG);
            }
            cx.pool.discard_all(backlog.drain(limit..), reason::EDGE_FULL);
        }
        for pair in distributors.iter_mut().flat_map(|distributor| &mut distributor.rings) {
            moved |= pair.tx.end_turn();
        }
        for input in ordered_inputs {
            moved |= input.ring.tx.end_turn();
        }
        moved
    }
}
