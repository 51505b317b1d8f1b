//! Receiving a batch from a port.

use super::SliceIo;
use super::port_queues::PortQueues;
use crate::flow_offload::RingProgress;
use crate::frame::{CountedPool, Frame};
use crate::port::{Arrival, Queue, RxSource, RxState};
use crate::{Batch, Time};
use std::time::Duration;

impl SliceIo {
    /// Appends up to `limit` frames from `port` to `batch`, in whatever offload state they come.
    /// Returns how many the port gave, including those that its software filter then took out.
    #[inline]
    pub fn receive(&mut self, port: usize, limit: usize, batch: &mut Batch) -> usize {
        if port >= self.port_set.named {
            return 0;
        }
        match self.ports[port].hub {
            None => self.receive_from_queues(port, limit, batch),
            Some(hub) => self.receive_shared(port, hub, limit, batch),
        }
    }

    #[inline]
    pub(super) fn receive_from_queues(
        &mut self,
        port: usize,
        limit: usize,
        batch: &mut Batch,
    ) -> usize {
        if self.is_rx_suspended(port) {
            return 0;
        }
        let queues = &mut self.ports[port];
        let first = batch.len();
        queues.receive(port, limit, self.cx.now, &mut batch.0, &mut self.cx.pool);
        let received = batch.len() - first;
        if received > 0
            && let Some(filter) = &queues.software_filter
        {
            let replies = &mut self.cx.io.outputs[port].frames;
            filter.apply(&mut batch.0, first, replies, &mut self.cx.pool);
        }
        received
    }

    /// Whether no frame from `port` ever has an offload state.
    #[inline]
    pub(super) fn rx_is_plain(&self, port: usize) -> bool {
        self.ports[port].rx_is_plain && self.ports[port].hub.is_none()
    }

    /// Calls `visit` for each RX ring that offloaded flows may wait for.
    #[inline]
    pub fn visit_progress(&mut self, mut visit: impl FnMut(&mut RingProgress)) {
        for PortQueues { queues, .. } in &mut self.ports {
            for index in 0..queues.len() {
                queues.get_mut(index).progress().into_iter().for_each(&mut visit);
            }
        }
    }

    /// How many frames may be waiting in the RX rings of `port`.
    pub fn rx_capacity(&self, port: usize) -> usize {
        let queues = &self.ports[port];
        queues.rx_capacity() + queues.hub.map_or(0, |hub| self.ports[hub].rx_capacity())
    }

    /// How long to wait until every frame that has arrived can be received.
    pub fn rx_delay(&self) -> Duration {
        let queues = self.ports.iter().flat_map(|port| port.queues.iter());
        queues.map(|queue: &dyn Queue| queue.capabilities().rx_delay).max().unwrap_or_default()
    }

    /// Whether there are files among the ports, and all have been received to their end.
    #[inline]
    pub fn files_have_ended(&self) -> bool {
        let mut has_files = false;
        for (queues, port) in self.ports.iter().zip(&*self.port_set.ports) {
            if port.file.is_none() {
                continue;
            }
            if !queues.rx_states().any(|state| matches!(state.source, RxSource::Ended)) {
                return false;
            }
            has_files = true;
        }
        has_files
    }

    /// Whether stopping now would lose frames whose source could have waited.
    pub fn has_lossless_work(&self) -> bool {
        if self.cx.ports.iter().any(|port| port.paused) {
            return true;
        }
        let mut hubs = self.ports.iter().skip(self.port_set.named);
        let frames_wait = self.congestion.rings
            || self.ports.iter().any(PortQueues::has_backlog)
            || hubs.any(PortQueues::needs_tx_retry);
        let can_wait = |state: RxState<'_>| match state.source {
            RxSource::OnDemand { .. } | RxSource::Ended => true,
            RxSource::Peer { lossless, .. } => lossless,
            RxSource::TxOnly | RxSource::Wire { .. } => false,
        };
        frames_wait && self.ports.iter().flat_map(PortQueues::rx_states).any(can_wait)
    }
}

impl PortQueues {
    /// Reads the RX queues round-robin until `limit` frames have come. They are stamped as from `port`.
    #[inline]
    pub fn receive(
        &mut self,
        port: usize,
        limit: usize,
        now: Time,
        out: &mut Vec<Frame>,
        pool: &mut CountedPool,
    ) {
        let arrival = Arrival { port: port as u16, time: now, mtu: self.link.mtu() };
        let full = out.len() + limit;
        let queues = self.queues.len();
        for _ in 0..queues {
            self.last_rx_queue += 1;
            if self.last_rx_queue >= queues {
                self.last_rx_queue = 0;
            }
            self.queues.get_mut(self.last_rx_queue).receive(full - out.len(), arrival, out, pool);
            if out.len() == full {
                break;
            }
        }
    }
}
