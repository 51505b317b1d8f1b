//! The run-to-completion loop of one thread. A slice has queues; any other thread has none.
//!
//! [`Worker::step`] never blocks. `threads.rs` calls it in a loop, either on a thread of its own or,
//! for the harness, in turn with the other workers.

use super::auto::{BusyTime, LoadSample};
use super::budget::PacketBudget;
use super::coordinator::{Answer, Coordinator, Request};
use super::dispatcher::Dispatcher;
use super::offload::FlowOrder;
use super::remap::Remapping;
use super::replica::Replica;
use super::ring::Doorbell;
use super::shutdown::Shutdown;
use super::summary::{Clocks, Sample};
use crate::graph::CompiledGraph;
use crate::slice::{Congestion, CpuSet, Overflow, SliceIo};
use crate::{Batch, Context, Error, ErrorKind, Frame, Result, Stage, Time};
use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::mpsc::Receiver;
use std::time::Duration;

/// What a call of [`Worker::step`] came to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// Frames moved, or the worker got further. Call again at once.
    Busy,
    /// There was nothing to do. The thread may [sleep](Worker::sleep).
    Idle,
    /// The worker waits for another thread or for a port. Call again after this pause.
    Blocked(Duration),
    Stopped,
}

pub enum Phase {
    Forwarding,
    Remapping(Box<Remapping>),
    ShuttingDown(Shutdown),
    /// With the clocks as they stood when the last frame had left.
    Stopped(Clocks),
}

pub struct Worker {
    /// The index of its thread.
    pub thread: usize,
    pub phase: Phase,
    pub io: SliceIo,
    pub dispatcher: Dispatcher,
    pub graph: Arc<CompiledGraph>,
    pub coordinator: Arc<Coordinator>,
    pub doorbell: Arc<Doorbell>,
    pub mailbox: Receiver<Request>,
    /// The coordinator's count of posts when the mailbox was last emptied.
    pub posts_seen: u64,
    /// What is left of `--count`.
    pub budget: Option<Arc<PacketBudget>>,
    /// The end of `--duration`.
    pub deadline: Time,
    /// For each port, the frames that a wire brought while a remap had paused the graph.
    pub rx_backlogs: Vec<VecDeque<Frame>>,
    /// The batch that is being received.
    pub batch: Batch,
    /// The backlogs of this thread alone. `io.congestion` has those of all threads.
    pub own_congestion: Congestion,
    pub flow_order: FlowOrder,
    pub busy_time: BusyTime,
}

impl Worker {
    /// Starts the stages, and returns the error with which one refused to.
    pub fn start_stages(&mut self) -> Option<Error> {
        self.io.read_clock();
        for replica in 0..self.dispatcher.replicas.len() {
            self.call_stage(replica, |stage, cx| stage.start(cx));
        }
        self.io.cx.failure.clone()
    }

    /// Does one turn of the loop. The harness leaves the timers out while its time stands still.
    #[inline]
    pub fn step(&mut self, with_timers: bool) -> Step {
        let now = self.io.read_clock();
        if !matches!(self.phase, Phase::Forwarding) {
            return self.step_other_phase();
        }
        if self.should_stop() {
            self.request_stop();
        }
        if self.coordinator.posts() != self.posts_seen {
            self.serve_requests();
            if !matches!(self.phase, Phase::Forwarding) {
                return Step::Busy;
            }
        }

        let offload_round = self.begin_offload_turn();
        let mut moved = false;
        for port in 0..self.rx_backlogs.len() {
            moved |= self.serve_port(port) > 0;
        }
        if with_timers {
            self.dispatcher.fire_timers(self.budget.as_deref(), &mut self.io.cx);
        }
        moved |= self.forward_pending();
        if let Some(round) = offload_round {
            moved |= self.end_offload_turn(round, with_timers);
        }
        self.report_finished_sources();
        if !moved {
            return Step::Idle;
        }
        self.io.last_moved = now;
        Step::Busy
    }

    #[cold]
    fn step_other_phase(&mut self) -> Step {
        match std::mem::replace(&mut self.phase, Phase::Forwarding) {
            Phase::Forwarding => Step::Busy,
            Phase::Remapping(remapping) => self.step_remap(remapping),
            Phase::ShuttingDown(shutdown) => self.step_shutdown(shutdown),
            stopped @ Phase::Stopped(_) => {
                self.phase = stopped;
                Step::Stopped
            }
        }
    }

    /// Takes one batch from `port` through the graph and out again, while it is still in the cache.
    /// Returns how many frames the port gave.
    #[inline]
    pub fn serve_port(&mut self, port: usize) -> usize {
        let Some(edge) = self.graph.ports[port].edge else { return 0 };
        let received = if self.rx_backlogs[port].is_empty() {
            self.receive(port)
        } else {
            self.take_rx_backlog(port)
        };
        if !self.batch.is_empty() {
            self.dispatcher.dispatch(edge, &mut self.batch, &mut self.io.cx);
            self.io.transmit();
        }
        received
    }

    #[inline]
    fn receive(&mut self, port: usize) -> usize {
        let Some(budget) = &self.budget else {
            return self.io.receive(port, self.io.batch_size, &mut self.batch);
        };
        let reserved = budget.reserve(self.io.batch_size);
        let received = self.io.receive(port, reserved, &mut self.batch);
        budget.commit(reserved, received);
        received
    }

    /// Moves on the frames that are in the graph already: between stages, in rings, and before ports.
    /// Returns whether any moved.
    #[inline]
    pub fn forward_pending(&mut self) -> bool {
        let mut moved = self.dispatcher.run_pending(&mut self.io.cx);
        let has_rings = self.dispatcher.steering.has_rings();
        if has_rings {
            moved |= self.dispatcher.poll_rings(&mut self.io.cx);
        }
        self.io.cx.pool.reclaim();
        moved |= self.io.transmit();
        if has_rings || self.io.congestion.any() {
            self.publish_congestion(Congestion {
                rings: self.dispatcher.steering.has_backlog(),
                ports: has_rings && self.io.has_lossless_backlog(),
            });
        }
        moved
    }

    /// Tells the other threads about this one's backlogs, and learns about theirs.
    #[inline]
    pub fn publish_congestion(&mut self, own: Congestion) {
        let before = std::mem::replace(&mut self.own_congestion, own);
        self.io.set_congestion(self.coordinator.update_congestion(before, own));
    }

    /// Drains the RX ring of `port` into its backlog, if it is a wire, which cannot be back-pressured.
    pub fn fill_rx_backlog(&mut self, port: usize) {
        let is_wire = self.io.port_set.overflow([port]) == Overflow::TailDrop;
        if is_wire && !self.io.cx.pool.buffers.is_low() {
            self.receive(port);
            self.rx_backlogs[port].extend(self.batch.drain());
        }
    }

    /// Fills the batch from the backlog. New frames go behind those, so that none overtakes another.
    #[cold]
    fn take_rx_backlog(&mut self, port: usize) -> usize {
        self.fill_rx_backlog(port);
        if self.io.congestion.rings {
            return 0;
        }
        let backlog = &mut self.rx_backlogs[port];
        let count = backlog.len().min(self.io.batch_size);
        self.batch.0.extend(backlog.drain(..count));
        count
    }

    /// When the worker has to take its next step, even if no frame comes.
    pub fn next_timer(&self) -> Time {
        self.dispatcher.next_timer(&self.io.cx).min(self.deadline).min(self.next_flow_sweep())
    }

    /// Sleeps until there is work, or `until`.
    pub fn sleep(&mut self, until: Time) {
        let has_rings = self.dispatcher.steering.has_rings();
        if has_rings {
            self.doorbell.arm();
        }
        // The rings are checked after the doorbell is armed, so that no frame is slept through.
        if !self.dispatcher.steering.has_input() && !self.should_stop() {
            self.io.sleep(until);
        }
        if has_rings {
            self.doorbell.disarm();
        }
    }

    #[inline]
    pub fn is_slice(&self) -> bool {
        self.thread < self.io.port_set.slices()
    }

    /// Calls a stage outside the data path, and sends on whatever frames it produces.
    pub fn call_stage<T>(
        &mut self,
        replica: usize,
        work: impl FnOnce(&mut dyn Stage, &mut Context) -> T,
    ) -> Option<T> {
        let outcome = self.dispatcher.replicas[replica].call(&mut self.io.cx, work);
        self.dispatcher.collect_outputs(replica, &mut self.io.cx);
        outcome
    }

    /// Empties the mailbox, unless a request begins another phase.
    fn serve_requests(&mut self) {
        let posts = self.coordinator.posts();
        // A requester that has given up waiting has dropped its channel, so replies may fail.
        while let Ok(request) = self.mailbox.try_recv() {
            match request {
                Request::Sample(reply) => _ = reply.send(Sample::take(self)),
                Request::Load(reply) => _ = reply.send(LoadSample::take(self)),
                Request::Status(reply) => _ = reply.send(self.status()),
                Request::Command { node, every_replica, words, reply } => {
                    let _ = reply.send(self.command(node, every_replica, &words));
                }
                Request::SetProbe(probe) => self.io.cx.pool.set_probe(probe),
                Request::PrepareRemap { cpus, replica, reply } => {
                    let _ = reply.send(self.prepare_remap(&cpus, replica));
                }
                Request::Remap(remapping) => return self.begin_remap(remapping),
                Request::Stop(barrier) => return self.begin_shutdown(barrier),
            }
        }
        self.posts_seen = posts;
    }

    /// Moves a worker thread to its new CPUs, and starts a new replica there.
    fn prepare_remap(
        &mut self,
        cpus: &CpuSet,
        mut replica: Option<Box<Replica>>,
    ) -> Option<Box<Replica>> {
        if !self.is_slice() && !self.io.port_set.clock.is_virtual() {
            let _ = cpus.pin();
        }
        if let Some(replica) = &mut replica {
            replica.call(&mut self.io.cx, |stage, cx| stage.start(cx));
        }
        replica
    }

    /// The answers of the replicas of `node` on this thread, each with its number.
    fn command(
        &mut self,
        node: usize,
        every_replica: bool,
        words: &[String],
    ) -> Vec<(usize, Result<Answer>)> {
        let words: Vec<_> = words.iter().map(String::as_str).collect();
        let mut answers = Vec::new();
        for index in 0..self.dispatcher.replicas.len() {
            let replica = &self.dispatcher.replicas[index];
            let number = replica.io.replica;
            if replica.node != node {
                continue;
            }
            // The answer should include what the kernel has counted so far.
            self.sweep_all_flows(index, false);
            if !(every_replica || number == 0) {
                continue;
            }
            let text = self
                .call_stage(index, |stage, cx| stage.command(&words, cx))
                .unwrap_or_else(|| {
                    Err(Error::new(&self.graph.nodes[node].name, "it has panicked")
                        .with_kind(ErrorKind::Panicked))
                });
            let fields = self.io.cx.answer.take();
            answers.push((number, text.map(|text| Answer { text, fields })));
        }
        answers
    }
}
