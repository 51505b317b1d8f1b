//! The multiplexer of a port that is shared with other programs (`share=`).
//!
//! The programs are behind a *hub*, which is a hidden port of its own. Frames go three ways:
//!
//! - What the port receives is offered to the hub first, which takes what a program's filter matches.
//! - What a program sends goes out of the port.
//! - What a program passes on reaches the stages as if the port had just received it.

use super::SliceIo;
use super::port_queues::PortQueues;
use crate::Batch;
use crate::port::PASSED_ON;

pub struct ChannelMux {
    /// Whether hubs are read before their ports. It alternates, so that neither starves the other.
    hubs_first: bool,
    /// The order changes when this port is read, and so once in each turn.
    first_shared_port: Option<usize>,
    scratch: Batch,
}

impl ChannelMux {
    pub fn new(ports: &[PortQueues], batch_size: usize) -> Self {
        ChannelMux {
            hubs_first: false,
            first_shared_port: ports.iter().position(|port| port.hub.is_some()),
            scratch: Batch::with_capacity(batch_size),
        }
    }
}

impl SliceIo {
    /// Like [`receive`](Self::receive), for a port and its hub together.
    pub(super) fn receive_shared(
        &mut self,
        port: usize,
        hub: usize,
        limit: usize,
        batch: &mut Batch,
    ) -> usize {
        if self.channels.first_shared_port == Some(port) {
            self.channels.hubs_first = !self.channels.hubs_first;
        }
        let mut frames = std::mem::take(&mut self.channels.scratch);
        let mut received = 0;
        for from_hub in [self.channels.hubs_first, !self.channels.hubs_first] {
            if from_hub {
                received += self.receive_from_programs(port, hub, limit - received, &mut frames);
            } else {
                received += self.receive_from_queues(port, limit - received, &mut frames);
                self.offer_to_programs(hub, &mut frames);
            }
            batch.0.append(&mut frames.0);
        }
        self.channels.scratch = frames;
        received
    }

    /// Sends on what the programs have sent, and leaves in `frames` what they have passed on.
    fn receive_from_programs(
        &mut self,
        port: usize,
        hub: usize,
        limit: usize,
        frames: &mut Batch,
    ) -> usize {
        self.ports[hub].receive(port, limit, self.cx.now, &mut frames.0, &mut self.cx.pool);
        let received = frames.len();
        let to_transmit = frames.extract(|frame| frame.mark() != PASSED_ON);
        self.cx.io.outputs[port].frames.0.extend(to_transmit);
        for frame in frames.iter_mut() {
            frame.set_mark(0);
        }
        received
    }

    /// Takes out of `frames` those that programs have asked for.
    fn offer_to_programs(&mut self, hub: usize, frames: &mut Batch) {
        let hub = &mut self.ports[hub];
        if let Some(queue) = hub.shared_memory() {
            hub.in_flight = queue.transmit(&mut frames.0, &mut self.cx.pool);
        }
    }

    /// Whether frames from `port` are waiting for a program that is slow.
    #[inline]
    pub(super) fn channels_are_behind(&self, port: usize) -> bool {
        self.ports[port].hub.is_some_and(|hub| self.ports[hub].needs_tx_retry())
    }
}
