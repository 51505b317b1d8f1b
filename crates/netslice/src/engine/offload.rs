//! A worker's part in [offloaded flows](crate::flow_offload): publishing how far its frames have got,
//! and bringing the stages their reports.

use super::worker::Worker;
use crate::Time;
use crate::flow_offload::OffloadedFlows;

/// How a slice finds out that the frames which it has passed to other threads have left the graph.
///
/// All threads go through *rounds*. Each confirms a round when it has no frames and its rings are empty.
/// So in one round every frame gets at least one thread further.
#[derive(Default)]
pub struct FlowOrder {
    /// The last round that this thread has confirmed.
    confirmed_round: u64,
    /// How many frames this thread had put into rings when its progress was last marked.
    marked_enqueued: u64,
    /// The round after which the mark may be published, if it has to wait.
    awaited_round: Option<u64>,
}

impl FlowOrder {
    pub fn new(current_round: u64) -> Self {
        FlowOrder { confirmed_round: current_round, ..FlowOrder::default() }
    }

    /// Call this with a new steering table, whose counts start at zero. No frame is in flight then.
    pub fn reset(&mut self) {
        *self = FlowOrder::new(self.confirmed_round);
    }
}

impl Worker {
    /// The start of a turn. Returns the round that the turn may confirm.
    #[inline]
    pub(super) fn begin_offload_turn(&mut self) -> Option<u64> {
        self.io.cx.flows_version = self.io.cx.flows.as_ref()?.0.version();
        Some(self.coordinator.rounds_begun())
    }

    /// The end of a turn. Returns whether a round has got further.
    pub(super) fn end_offload_turn(&mut self, round: u64, with_timers: bool) -> bool {
        if with_timers && self.next_flow_sweep() <= self.io.cx.now {
            self.sweep_due_flows();
        }
        let has_frames = self.dispatcher.has_work()
            || self.io.is_transmitting()
            || self.rx_backlogs.iter().any(|backlog| !backlog.is_empty());
        if has_frames {
            return false;
        }
        let confirms = std::mem::replace(&mut self.flow_order.confirmed_round, round) != round;
        if confirms {
            self.coordinator.confirm_round();
        }
        self.publish_progress() || confirms
    }

    /// Call it while this thread has no frames. Returns whether it has begun a round.
    fn publish_progress(&mut self) -> bool {
        let order = &mut self.flow_order;
        if let Some(round) = order.awaited_round {
            if self.coordinator.rounds_ended() < round {
                return self.coordinator.begin_round();
            }
            order.awaited_round = None;
            self.io.visit_progress(|progress| progress.publish());
        }
        let enqueued = self.dispatcher.steering.enqueued();
        if enqueued == order.marked_enqueued {
            self.io.visit_progress(|progress| {
                progress.mark();
                progress.publish();
            });
            return false;
        }
        // Rounds keep all threads awake, so there are none unless a flow is waiting.
        let mut is_awaited = false;
        self.io.visit_progress(|progress| is_awaited |= progress.is_awaited());
        if !is_awaited {
            return false;
        }
        self.io.visit_progress(|progress| progress.mark());
        // A frame may change threads twice for each stage, and once more to get to its port.
        let hops = 2 * self.graph.nodes.len() as u64 + 1;
        order.marked_enqueued = enqueued;
        order.awaited_round = Some(self.coordinator.rounds_begun() + hops);
        self.coordinator.begin_round()
    }

    pub(super) fn next_flow_sweep(&self) -> Time {
        let sweeps = self.dispatcher.replicas.iter().map(|replica| replica.io.flows.next_sweep);
        sweeps.min().unwrap_or(Time::NEVER)
    }

    #[cold]
    fn sweep_due_flows(&mut self) {
        for replica in 0..self.dispatcher.replicas.len() {
            if self.dispatcher.replicas[replica].io.flows.next_sweep <= self.io.cx.now {
                self.sweep_step(replica, false);
            }
        }
        self.forward_pending();
    }

    /// Brings a replica the reports of all its flows now. After the `last` ones it has no flows.
    pub(super) fn sweep_all_flows(&mut self, replica: usize, last: bool) {
        self.dispatcher.replicas[replica].io.flows.restart_sweep();
        while !self.sweep_step(replica, last) {}
    }

    /// Returns whether the sweep is complete.
    fn sweep_step(&mut self, replica: usize, last: bool) -> bool {
        let Some(OffloadedFlows(table)) = &self.io.cx.flows else { return true };
        let flows = &mut self.dispatcher.replicas[replica].io.flows;
        let is_complete = flows.sweep_step(table, self.io.cx.now, last);
        let mut reports = std::mem::take(&mut flows.reports);
        if !reports.is_empty() {
            self.call_stage(replica, |stage, cx| {
                reports.iter().for_each(|report| stage.offloaded(report, cx));
            });
        }
        reports.clear();
        self.dispatcher.replicas[replica].io.flows.reports = reports;
        is_complete
    }

    /// Takes back the flows of a stage whose state is about to move, since their reports would not follow it.
    pub(super) fn take_back_flows_with_state(&mut self, node: usize) {
        let Some(OffloadedFlows(table)) = &self.io.cx.flows else { return };
        for replica in self.dispatcher.replicas.iter_mut().filter(|replica| replica.node == node) {
            if replica.stage.flows().is_some() {
                replica.io.flows.take_all_back(table);
            }
        }
    }
}
