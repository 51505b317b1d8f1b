//! One port as one slice has it: its queues, and the backlog of frames that wait for them.

use super::Overflow;
use crate::PortCounts;
use crate::base::account::reason;
use crate::frame::{CountedPool, Frame, Offloads};
use crate::port::{LinkState, Port, Queues, SoftwareFilter};
use crate::port::{Queue, QueueStats, RxSource, RxState, SharedMemoryQueue};
use std::sync::Arc;
use std::time::Duration;

#[repr(align(128))]
pub struct PortQueues {
    /// The index of the port.
    pub port: usize,
    pub queues: Queues,
    pub link: Arc<LinkState>,
    /// The hub through which other programs share this port, as an index among the ports.
    pub hub: Option<usize>,

    /// The RX queue that was read last. They take turns, so that none is starved.
    pub last_rx_queue: usize,
    /// Whether receiving stops while an output is full, as it does for a file.
    pub rx_waits_for_tx: bool,
    /// Whether the port receives from a process that is back-pressured and not dropped.
    pub is_lossless_peer: bool,
    /// Whether no received frame ever has an offload state.
    pub rx_is_plain: bool,
    pub software_filter: Option<SoftwareFilter>,

    pub tx_offloads: Offloads,
    /// Whether super-frames inside UDP tunnels are among those.
    pub sends_tunnels: bool,
    /// Frames that are fit for the port, and that its TX queue has not taken yet.
    pub backlog: Vec<Frame>,
    pub overflow: Overflow,
    /// How many entries are on the TX ring, and have not left yet.
    pub in_flight: usize,

    /// The final counts of the queues that have been closed.
    closed_counts: PortCounts,
    is_closed: bool,
}

impl PortQueues {
    /// The backlog gets the `capacity` of a whole pool, so that it never has to grow.
    pub fn new(
        index: usize,
        port: &Port,
        queues: Queues,
        overflow: Overflow,
        capacity: usize,
    ) -> Self {
        let is_on_demand =
            |queue: &dyn Queue| matches!(queue.rx_state().source, RxSource::OnDemand { .. });
        let rx_waits_for_tx = queues.iter().any(is_on_demand);
        let rx_is_plain = queues.iter().all(|queue| queue.capabilities().rx_is_plain);
        let tx_queue = queues.iter().next().map(Queue::capabilities);
        PortQueues {
            port: index,
            queues,
            link: Arc::clone(&port.state),
            hub: None,
            last_rx_queue: 0,
            rx_waits_for_tx,
            is_lossless_peer: false,
            rx_is_plain,
            software_filter: port.software_filter.clone(),
            tx_offloads: tx_queue.unwrap_or_default().tx_offloads,
            sends_tunnels: tx_queue.unwrap_or_default().sends_tunnels,
            backlog: Vec::with_capacity(capacity),
            overflow,
            in_flight: 0,
            closed_counts: PortCounts::default(),
            is_closed: false,
        }
    }

    #[inline]
    pub fn is_up(&self) -> bool {
        self.link.running()
    }

    #[inline]
    pub fn is_capture(&self) -> bool {
        matches!(self.queues, Queues::Capture(_))
    }

    #[inline]
    pub fn is_shared_memory(&self) -> bool {
        matches!(self.queues, Queues::SharedMemory(_))
    }

    #[inline]
    pub fn shared_memory(&mut self) -> Option<&mut dyn SharedMemoryQueue> {
        match &mut self.queues {
            Queues::SharedMemory(queue) => Some(&mut **queue),
            _ => None,
        }
    }

    #[inline]
    pub fn has_backlog(&self) -> bool {
        !self.backlog.is_empty()
    }

    pub fn has_lossless_backlog(&self) -> bool {
        self.overflow == Overflow::Lossless && self.has_backlog()
    }

    /// Whether frames are waiting that only another try at transmitting will move.
    #[inline]
    pub fn needs_tx_retry(&self) -> bool {
        (self.has_backlog() || self.in_flight > 0) && self.is_up()
    }

    /// The state of each RX queue that is still open.
    pub fn rx_states(&self) -> impl Iterator<Item = RxState<'_>> {
        let open = if self.is_closed { 0 } else { self.queues.len() };
        self.queues.iter().take(open).map(Queue::rx_state)
    }

    /// How many frames can be waiting in the RX rings.
    pub fn rx_capacity(&self) -> usize {
        let capacity = |state: RxState<'_>| match state.source {
            RxSource::Wire { capacity, .. } | RxSource::Peer { capacity, .. } => capacity,
            _ => 0,
        };
        self.rx_states().map(capacity).sum()
    }

    /// Asks the senders to wake the slice, and returns when to poll again without that.
    pub fn arm_wakeup(&mut self, wants_frames: bool) -> Option<Duration> {
        let indices = 0..self.queues.len();
        indices.filter_map(|index| self.queues.get_mut(index).arm_wakeup(wants_frames)).min()
    }

    /// The sum over all queues, also the closed ones.
    pub fn stats(&mut self) -> QueueStats {
        let mut total = QueueStats::from(self.closed_counts);
        for index in 0..self.queues.len() {
            let stats = self.queues.get_mut(index).stats();
            total.counts += stats.counts;
            total.idle_buffers += stats.idle_buffers;
        }
        total
    }

    /// Drops the backlog, and closes the queues.
    pub fn close(&mut self, pool: &mut CountedPool) {
        let reason = if self.is_up() { reason::TX_FULL } else { reason::LINK_DOWN };
        pool.discard_all(self.backlog.drain(..), reason);
        match std::mem::replace(&mut self.queues, Queues::Plain(Vec::new())) {
            Queues::Plain(queues) => {
                for queue in queues {
                    self.closed_counts += queue.close(reason, pool);
                }
            }
            Queues::Capture(queue) => self.closed_counts += queue.close(reason, pool),
            Queues::SharedMemory(mut queue) => {
                queue.hang_up(pool);
                self.queues = Queues::SharedMemory(queue);
            }
        }
        self.in_flight = 0;
        self.is_closed = true;
    }
}
