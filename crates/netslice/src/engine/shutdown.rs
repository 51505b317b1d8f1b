//! Deciding that a run is over, and stopping it without losing a frame that has arrived.
//!
//! Each thread goes through the [`ShutdownState`]s in order. Whenever frames could still be on their
//! way between threads, all wait at a round of the [`QuiescenceBarrier`].

use super::barrier::{Drain, QuiescenceBarrier};
use super::summary::Clocks;
use super::worker::{Phase, Step, Worker};
use crate::base::account::reason;
use crate::slice::Congestion;
use std::sync::Arc;
use std::time::Duration;

/// How many frames the stages are still given, in case they keep some going round a cycle.
pub const LAST_FRAMES: u64 = 20_000_000;

/// How long an idle thread pauses while its stages hand over.
const HAND_OVER_PAUSE: Duration = Duration::from_micros(200);

pub struct Shutdown {
    barrier: Arc<QuiescenceBarrier>,
    state: ShutdownState,
}

#[derive(Clone, Copy)]
enum ShutdownState {
    /// Forwarding as before, until every stage has answered `Stage::stopping` with true.
    HandOver,
    /// Waiting for frames that the kernel has, and has not put on the RX rings yet.
    AwaitRx,
    /// Taking at most `left` more frames from `port`. The bound ends this under steady traffic.
    EmptyRx { port: usize, left: usize },
    /// The same, while `port` waits for an output that is full.
    AwaitTx { port: usize, left: usize },
    /// Draining the graph after `finished` stages, in topological order, have had `Stage::finish`.
    Drain { finished: usize },
    /// Transmitting what still waits for the ports.
    Linger,
    /// Waiting for the other slices. One that closes its link to a peer ends the whole connection.
    AwaitOthers,
}

impl Worker {
    #[inline]
    pub fn should_stop(&self) -> bool {
        let input_has_ended = self.budget_is_spent() || self.io.files_have_ended();
        let has_run_its_course = input_has_ended && self.is_slice() && !self.io.has_lossless_work();
        has_run_its_course || self.must_hurry() || self.io.cx.failure.is_some()
    }

    #[inline]
    fn must_hurry(&self) -> bool {
        self.io.cx.now >= self.deadline || self.io.port_set.signals.has_failed()
    }

    #[inline]
    fn budget_is_spent(&self) -> bool {
        self.budget.as_ref().is_some_and(|budget| budget.is_spent())
    }

    /// Asks all threads to shut down, this one too.
    #[cold]
    pub fn request_stop(&mut self) {
        self.report_failure();
        if self.must_hurry() {
            self.coordinator.stop();
        } else {
            self.coordinator.end_of_input();
        }
    }

    fn report_failure(&mut self) {
        if let Some(error) = self.io.cx.failure.take() {
            self.io.port_set.signals.fail(error);
        }
    }

    /// Tells the run about stages that are done, and about a `--count` that was reached here.
    #[inline]
    pub fn report_finished_sources(&mut self) {
        // Only a slice ends the run for `--count`, and the slices may all be asleep.
        if let Some(budget) = &self.budget
            && !self.is_slice()
            && budget.is_spent()
            && budget.claim_announcement()
        {
            self.io.port_set.signals.wake_all();
        }
        for replica in &mut self.dispatcher.replicas {
            if replica.io.done && !replica.done_reported {
                replica.done_reported = true;
                self.coordinator.replica_done(&self.graph, replica.node, replica.io.replicas);
            }
        }
    }

    pub fn begin_shutdown(&mut self, barrier: Arc<QuiescenceBarrier>) {
        if let Some(flows) = &self.io.port_set.flows {
            flows.close();
        }
        self.dispatcher.shutdown_budget = LAST_FRAMES;
        self.io.last_moved = self.io.cx.now;
        self.phase = Phase::ShuttingDown(Shutdown { barrier, state: ShutdownState::HandOver });
    }

    pub fn step_shutdown(&mut self, Shutdown { barrier, state }: Shutdown) -> Step {
        let (state, step) = match state {
            ShutdownState::HandOver => self.hand_over(),
            ShutdownState::AwaitRx => self.await_rx(),
            ShutdownState::EmptyRx { port, left } => self.empty_rx(port, left),
            ShutdownState::AwaitTx { port, left } => match self.io.try_linger(false) {
                Some(pause) => (state, Step::Blocked(pause)),
                None => (self.take_last_frames(port, left), Step::Busy),
            },
            ShutdownState::Drain { finished } => match self.drain(&barrier, finished, false) {
                Drain::Open(step) => (state, step),
                Drain::Complete | Drain::Cancelled => {
                    (self.finish_next_stage(finished), Step::Busy)
                }
            },
            ShutdownState::Linger => {
                // What a file or a generator has sent is waited for, however long its output takes.
                let keep_lossless = !self.must_hurry() && !self.coordinator.is_hurried();
                match self.io.try_linger(keep_lossless) {
                    Some(pause) => (state, Step::Blocked(pause)),
                    None => (ShutdownState::AwaitOthers, Step::Busy),
                }
            }
            ShutdownState::AwaitOthers => {
                match self.drain(&barrier, self.graph.order.len() + 1, false) {
                    Drain::Open(step) => (state, step),
                    Drain::Complete | Drain::Cancelled => return self.close(),
                }
            }
        };
        self.phase = Phase::ShuttingDown(Shutdown { barrier, state });
        step
    }

    fn hand_over(&mut self) -> (ShutdownState, Step) {
        let mut is_ready = true;
        for replica in 0..self.dispatcher.replicas.len() {
            is_ready &= self.call_stage(replica, |stage, cx| stage.stopping(cx)).unwrap_or(true);
        }
        if is_ready || self.coordinator.worker_died() || self.io.port_set.clock.is_virtual() {
            return (ShutdownState::AwaitRx, Step::Busy);
        }
        self.dispatcher.shutdown_budget = LAST_FRAMES;
        let received: usize = (0..self.rx_backlogs.len()).map(|port| self.serve_port(port)).sum();
        self.dispatcher.fire_timers(self.budget.as_deref(), &mut self.io.cx);
        let moved = self.forward_pending() || received > 0;
        self.io.last_moved = self.io.cx.now;
        (ShutdownState::HandOver, if moved { Step::Busy } else { Step::Blocked(HAND_OVER_PAUSE) })
    }

    fn await_rx(&mut self) -> (ShutdownState, Step) {
        let delay = self.io.rx_delay();
        if delay.is_zero() || self.budget_is_spent() {
            return (self.begin_port(0), Step::Busy);
        }
        (self.begin_port(0), Step::Blocked(delay))
    }

    /// The state for emptying the RX rings of `port`, or for what follows the last port.
    fn begin_port(&self, port: usize) -> ShutdownState {
        match self.rx_backlogs.get(port) {
            Some(backlog) => {
                ShutdownState::EmptyRx { port, left: self.io.rx_capacity(port) + backlog.len() }
            }
            None => ShutdownState::Drain { finished: 0 },
        }
    }

    fn empty_rx(&mut self, port: usize, left: usize) -> (ShutdownState, Step) {
        if left == 0 || self.coordinator.worker_died() {
            self.io.cx.pool.discard_all(self.rx_backlogs[port].drain(..), reason::STOPPING);
            return (self.begin_port(port + 1), Step::Busy);
        }
        self.forward_pending();
        if self.own_congestion.rings {
            return (ShutdownState::EmptyRx { port, left }, Step::Blocked(Duration::ZERO));
        }
        // The backlogs of other threads must not keep frames in this thread's RX rings.
        self.io.set_congestion(Congestion::default());
        if self.io.is_rx_suspended(port) {
            self.io.last_moved = self.io.cx.now;
            return (ShutdownState::AwaitTx { port, left }, Step::Busy);
        }
        (self.take_last_frames(port, left), Step::Busy)
    }

    fn take_last_frames(&mut self, port: usize, left: usize) -> ShutdownState {
        match self.serve_port(port) {
            0 => ShutdownState::EmptyRx { port, left: 0 },
            received => ShutdownState::EmptyRx { port, left: left.saturating_sub(received) },
        }
    }

    /// Calls `Stage::finish` of the next stage. All before it are drained, so it gets no more frames.
    fn finish_next_stage(&mut self, finished: usize) -> ShutdownState {
        let Some(&node) = self.graph.order.get(finished) else {
            self.io.last_moved = self.io.cx.now;
            return ShutdownState::Linger;
        };
        for replica in 0..self.dispatcher.replicas.len() {
            if self.dispatcher.replicas[replica].node == node {
                self.sweep_all_flows(replica, true);
                self.call_stage(replica, |stage, cx| stage.finish(cx));
            }
        }
        ShutdownState::Drain { finished: finished + 1 }
    }

    fn close(&mut self) -> Step {
        self.report_failure();
        self.phase = Phase::Stopped(Clocks::read(&self.io.port_set.clock));
        self.io.close();
        Step::Stopped
    }
}
