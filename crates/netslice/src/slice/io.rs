//! The packet I/O of one thread: its state, its counts, and closing it.

use super::channels::ChannelMux;
use super::port_queues::PortQueues;
use super::{Congestion, PortSet};
use crate::base::account::reason;
use crate::base::error::OrExplain;
use crate::flow_offload::OffloadedFlows;
use crate::frame::CountedPool;
use crate::port::{Losses, Peers, Queues};
use crate::stage::StageIo;
use crate::sys::waker::Waker;
use crate::{Account, Batch, Context, PortCounts, Result, Time};
use rustix::event::PollFd;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

/// A slice that never sleeps still hands its captures to the writing thread this often.
const CAPTURE_FLUSH_PERIOD: Duration = Duration::from_millis(100);

/// One thread's queues of all ports, with its pool.
///
/// Frames to transmit wait in the outputs of `cx`, where output *n* is port *n*. A worker thread,
/// which only runs stages, has one of these without queues.
pub struct SliceIo {
    /// The named ports, and then the hubs of those that are shared.
    pub(super) ports: Vec<PortQueues>,
    pub cx: Context,
    /// The most frames to receive at once.
    pub batch_size: usize,
    pub waker: Arc<Waker>,
    /// The backlogs of all threads, if they pass frames to each other.
    pub congestion: Congestion,
    /// When a frame last moved. Retries become rarer as this recedes.
    pub last_moved: Time,
    /// `None` until the slice has transmitted or slept for the first time.
    pub(super) next_capture_flush: Option<Time>,
    pub(super) channels: ChannelMux,
    /// Always empty. It stands in for the output of a hub, which stages cannot send to.
    pub(super) no_frames: Batch,
    /// Always empty, and kept for its allocation.
    pub(super) poll_list: Vec<PollFd<'static>>,
    is_open: bool,
    /// This is the last field, so that the ports outlive their queues.
    pub port_set: Arc<PortSet>,
}

/// One thread's part of the counters.
pub struct IoCounts {
    pub account: Account,
    /// `account.held` with its sign, for summing over the threads.
    pub held: i64,
    pub ports: Vec<(PortCounts, Option<Peers>)>,
}

impl SliceIo {
    pub(super) fn new(
        port_set: &Arc<PortSet>,
        ports: Vec<PortQueues>,
        pool: CountedPool,
        waker: Arc<Waker>,
    ) -> Self {
        let outputs = StageIo::new(0..port_set.named, port_set.batch_capacity);
        let infos = port_set.ports.iter().map(|port| port.info.clone()).collect();
        let mut cx = Context::new(pool, outputs, infos);
        cx.hand_backs = port_set.ports.iter().map(|port| port.hand_back.clone()).collect();
        cx.flows = port_set.flows.clone().map(OffloadedFlows);
        if let Some(any_port) = cx.ports.last_mut() {
            any_port.mtu = port_set.ports.iter().map(|port| port.state.mtu()).min().unwrap_or(0);
        }
        let descriptors = 1 + ports.iter().map(|port| port.queues.len()).sum::<usize>();
        let mut io = SliceIo {
            channels: ChannelMux::new(&ports, port_set.batch_size),
            is_open: !ports.is_empty(),
            ports,
            cx,
            batch_size: port_set.batch_size,
            waker,
            congestion: Congestion::default(),
            last_moved: Time::default(),
            next_capture_flush: None,
            no_frames: Batch::default(),
            poll_list: Vec::with_capacity(descriptors),
            port_set: Arc::clone(port_set),
        };
        io.read_clock();
        io.transmit();
        io
    }

    /// The I/O of a worker thread: a pool and a way to sleep, but no queues.
    pub fn without_queues(port_set: &Arc<PortSet>) -> Result<Self> {
        let pool = port_set.pools.worker_pool()?;
        let waker = Arc::new(Waker::new().or_explain("a worker", "create an eventfd")?);
        port_set.signals.add_worker(&waker);
        Ok(SliceIo::new(port_set, Vec::new(), pool, waker))
    }

    /// Updates the time that stages see, and returns it.
    #[inline]
    pub fn read_clock(&mut self) -> Time {
        self.cx.now = self.port_set.clock.now();
        self.cx.now
    }

    /// Brings [`Context::has_carrier`] up to date.
    pub fn refresh_carrier(&mut self) {
        for (view, port) in self.cx.ports.iter_mut().zip(&*self.port_set.ports) {
            view.is_down = !port.state.running();
        }
    }

    pub fn counts(&mut self) -> IoCounts {
        self.flush_peers();
        let stats: Vec<_> = self.ports.iter_mut().map(PortQueues::stats).collect();
        let counts: Vec<_> = stats.iter().map(|stats| stats.counts).collect();
        let idle_buffers = stats.iter().map(|stats| stats.idle_buffers).sum();
        let (account, held) = self.cx.pool.account(&counts, idle_buffers);
        let peers = self.ports.iter_mut().map(|port| Some(port.shared_memory()?.peers()));
        IoCounts { account, held, ports: counts.into_iter().zip(peers).collect() }
    }

    /// Returns the peers' buffers and wakes the peers now. Call this when the next turn may be far off.
    #[inline]
    pub(super) fn flush_peers(&mut self) {
        // Twice, because what one peer gives back may have been borrowed from another.
        for _ in 0..2 {
            for queue in self.ports.iter_mut().filter_map(PortQueues::shared_memory) {
                queue.flush(&mut self.cx.pool);
            }
        }
    }

    /// Has the capture files write out what they have, with the losses so far.
    pub(super) fn flush_captures(&mut self) {
        self.next_capture_flush = Some(self.cx.now + CAPTURE_FLUSH_PERIOD);
        if !self.ports.iter().any(PortQueues::is_capture) {
            return;
        }
        let losses = Losses {
            missed: self.ports.iter_mut().map(|port| port.stats().counts.missed).sum(),
            dropped: self.cx.pool.counters.dropped.total_except(reason::FILTERED),
        };
        for port in &mut self.ports {
            if let Queues::Capture(queue) = &mut port.queues {
                queue.flush(losses, &mut self.cx.pool);
            }
        }
    }

    /// Closes the queues, and drops what is still waiting.
    pub fn close(&mut self) {
        if !std::mem::take(&mut self.is_open) {
            return;
        }
        self.port_set.signals.open_slices.fetch_sub(1, Ordering::SeqCst);
        // Capture files close last, so that they can record all that the other ports lost.
        self.flush_captures();
        for port in self.ports.iter_mut().filter(|port| !port.is_capture()) {
            port.close(&mut self.cx.pool);
        }
        self.flush_captures();
        for port in self.ports.iter_mut().filter(|port| port.is_capture()) {
            port.close(&mut self.cx.pool);
        }
    }
}

impl Drop for SliceIo {
    fn drop(&mut self) {
        // A slice that never ran must not make its capture files appear.
        let has_run = self.next_capture_flush.is_some();
        if self.is_open && has_run && !self.port_set.clock.is_virtual() {
            self.linger();
            self.close();
        }
    }
}
