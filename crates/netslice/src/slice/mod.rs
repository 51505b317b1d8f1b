//! Slices: shares of the machine that have nothing in common that is written per packet.

mod cpuset;
mod lane;
mod own_loop;
mod plan;
mod poller;
mod ports;
mod topology;
mod tune;

pub use cpuset::CpuSet;
pub use own_loop::Alarm;
pub use plan::{Placement, Plan, SlicePlan};
pub use ports::Ports;
pub(crate) use ports::{Shared, Signals, usable_cpus};
pub(crate) use tune::queue_interrupts;

use crate::account::reason;
use crate::engine::{Congestion, Pacer};
use crate::error::OrExplain;
use crate::frame::Pool;
use crate::port::{Losses, PASSED_ON, Peers, Queue, Source};
use crate::stage::Stock;
use crate::sys::waker::Waker;
use crate::{Account, Batch, Context, Offloads, PortCounts, Result, Time};
use lane::Lane;
use poller::Poller;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

/// Nothing announces that a full port has room or that buffers are back, so we look again after
/// as long as nothing has moved, within these bounds.
const RETRY: (Duration, Duration) = (Duration::from_micros(20), Duration::from_millis(5));
/// A slice that never sleeps still lets its files catch up this often.
const REST_PERIOD: Duration = Duration::from_millis(100);
/// How long closing waits for a port that has stopped taking frames.
const LINGER: Duration = Duration::from_secs(1);

/// Queue *i* of every port, with a pool and the CPUs to run on. See [`Ports`].
///
/// Dropping it sends what is waiting, as [`close`](Self::close) does.
pub struct Slice {
    index: usize,
    /// Empty in a thread that only runs stages.
    lanes: Vec<Lane>,
    pub(crate) cx: Context,
    pub(crate) batch: usize,
    offloads: Offloads,
    pub(crate) waker: Arc<Waker>,
    /// What the threads of the run have waiting, if they hand each other frames.
    pub(crate) congestion: Congestion,
    pub(crate) last_moved: Time,
    next_rest: Time,
    /// Whether the channels of a shared port are read before the port, which alternates.
    hubs_first: bool,
    scratch: Batch,
    /// Always empty, and kept for its allocation.
    poll_list: Vec<PollFd<'static>>,
    /// These three are for loops of the user's own.
    poller: Option<Poller>,
    pacer: Pacer,
    next_port: usize,
    shared: Arc<Shared>,
}

impl Slice {
    fn new(
        index: usize,
        lanes: Vec<Lane>,
        stock: Stock,
        (batch, offloads): (usize, Offloads),
        waker: Arc<Waker>,
        shared: &Arc<Shared>,
    ) -> Self {
        let mut slice = Slice {
            scratch: Batch::with_capacity(batch),
            cx: Context::new(stock, shared.ports.len()),
            poll_list: Vec::with_capacity(lanes.iter().flat_map(Lane::queues).count() + 1),
            congestion: Congestion::default(),
            last_moved: Time::default(),
            next_rest: Time::default(),
            hubs_first: false,
            poller: None,
            pacer: Pacer::default(),
            next_port: 0,
            shared: Arc::clone(shared),
            index,
            lanes,
            batch,
            offloads,
            waker,
        };
        slice.cx.infos = shared.ports.iter().map(|port| port.info.clone()).collect();
        slice.cx.desk.outputs.truncate(shared.named);
        (slice.cx.desk.replica, slice.cx.desk.replicas) = (index, slice.slices());
        for (view, port) in slice.cx.ports.iter_mut().zip(&*shared.ports) {
            view.mac = port.info.mac;
        }
        slice.cx.ports[shared.ports.len()].mtu =
            shared.ports.iter().map(|port| port.state.mtu()).min().unwrap_or(0);
        slice.tick();
        slice.flush();
        slice
    }

    /// A pool and a place to sleep, for a thread that only runs stages.
    pub(crate) fn without_queues(shared: &Arc<Shared>, batch: usize) -> Result<Self> {
        let (size, longest) = shared.spare_pool;
        let pool = Pool::new(size, longest, None).or_explain("a worker", "allocate a pool")?;
        let waker = Arc::new(Waker::new().or_explain("a worker", "create an eventfd")?);
        shared.signals.add_worker(&waker);
        Ok(Slice::new(
            0,
            Vec::new(),
            Stock::new(pool),
            (batch, Offloads::SuperFrames),
            waker,
            shared,
        ))
    }

    /// Leaves offloads to the edges of a graph, which also knows which ports a wire can reach.
    pub(crate) fn serve_graph(&mut self, patient: &[bool], frames: usize) {
        self.offloads = Offloads::SuperFrames;
        self.lanes
            .iter_mut()
            .zip(patient)
            .for_each(|(lane, &patient)| lane.patient = patient && lane.hub.is_none());
        self.cx
            .desk
            .outputs
            .iter_mut()
            .for_each(|output| output.frames = Batch::with_capacity(frames));
    }

    #[inline]
    pub(crate) fn slices(&self) -> usize {
        self.shared.plan.slices.len()
    }

    /// The slice's k-peer and u-peer CPUs, and its NUMA node.
    pub fn plan(&self) -> &SlicePlan {
        &self.shared.plan.slices[self.index]
    }

    /// Whether the pool is on huge pages.
    pub(crate) fn has_huge_pages(&self) -> bool {
        self.cx.stock.pool.region().huge_pages
    }

    /// The slice's buffers and counters: to create, discard and consume frames.
    pub fn context(&mut self) -> &mut Context {
        &mut self.cx
    }

    /// The account so far.
    pub fn account(&mut self) -> Account {
        self.counts().0.0
    }

    /// Sends what is waiting, closes the queues, and returns the final account.
    pub fn close(self) -> Account {
        self.close_checked().0
    }

    /// Like [`close`](Self::close), with a last [`check`](Self::check).
    pub fn close_checked(mut self) -> (Account, Result<()>) {
        self.linger();
        self.shut();
        (self.account(), self.check())
    }

    pub(crate) fn counts(&mut self) -> ((Account, i64), Vec<PortCounts>) {
        self.settle();
        let (ports, empty): (Vec<_>, Vec<isize>) = self.lanes.iter_mut().map(Lane::counts).unzip();
        (self.cx.stock.account(&ports, empty.iter().sum()), ports)
    }

    pub(crate) fn peers(&self) -> impl Iterator<Item = Option<Peers>> {
        self.lanes.iter().map(Lane::peers)
    }

    /// Brings [`Context::has_carrier`] up to date.
    pub(crate) fn refresh_carrier(&mut self) {
        for (view, port) in self.cx.ports.iter_mut().zip(&*self.shared.ports) {
            view.is_down = !port.state.running();
        }
    }

    #[inline]
    pub(crate) fn has_failed(&self) -> bool {
        self.shared.signals.failure.get().is_some()
    }

    pub(crate) fn is_wire(&self, port: usize) -> bool {
        self.shared.is_lossy(port)
    }

    pub(crate) fn is_sending(&self) -> bool {
        self.lanes.iter().take(self.shared.named).any(Lane::is_pending)
    }

    pub(crate) fn has_patient_backlog(&self) -> bool {
        self.lanes.iter().any(|lane| lane.patient && lane.has_backlog())
    }

    #[inline]
    pub(crate) fn set_congestion(&mut self, congestion: Congestion) {
        if std::mem::replace(&mut self.congestion, congestion) != congestion {
            self.update_views();
        }
    }

    /// Fails once a port has, such as a device that is gone or a file that cannot be written.
    #[inline]
    pub fn check(&self) -> Result<()> {
        self.shared.signals.failure.get().map_or(Ok(()), |error| Err(error.clone()))
    }

    /// Reads the clock.
    #[inline]
    pub(crate) fn tick(&mut self) -> Time {
        self.cx.now = Time::now();
        self.cx.now
    }

    /// How many frames may be waiting in the rings of `port`.
    pub(crate) fn capacity(&self, port: usize) -> usize {
        self.lanes[port].capacity()
            + self.lanes[port].hub.map_or(0, |hub| self.lanes[hub].capacity())
    }

    /// Receives up to `limit` frames and readies them for the stage. Returns how many came.
    #[inline]
    pub(crate) fn pull(&mut self, port: usize, limit: usize, batch: &mut Batch) -> usize {
        if port >= self.shared.named {
            return 0;
        }
        let first = batch.len();
        let received = match self.lanes[port].hub {
            None => self.pull_port(port, limit, batch),
            Some(hub) => self.pull_shared(port, hub, limit, batch),
        };
        let stock = &mut self.cx.stock;
        if self.offloads < Offloads::SuperFrames
            && !(self.lanes[port].is_plain && self.lanes[port].hub.is_none())
            && !batch[first..].iter().all(|frame| frame.offload().is_none())
        {
            self.scratch.0.extend(batch.0.drain(first..));
            self.scratch.drain().for_each(|frame| stock.adapt(frame, self.offloads, &mut batch.0));
        }
        received
    }

    #[inline]
    fn pull_port(&mut self, port: usize, limit: usize, batch: &mut Batch) -> usize {
        if self.holds_back(port) {
            return 0;
        }
        let first = batch.len();
        let stock = &mut self.cx.stock;
        self.lanes[port].receive(port, limit, self.cx.now, &mut batch.0, stock);
        let received = batch.len() - first;
        if let Some(screen) = self.lanes[port].screen.as_ref().filter(|_| received > 0) {
            screen.apply(&mut batch.0, first, &mut self.cx.desk.outputs[port].frames, stock);
        }
        received
    }

    /// Programs get their pick of what the port receives. What they send goes out of it, and what
    /// they pass on comes as if it had just arrived.
    fn pull_shared(&mut self, port: usize, hub: usize, limit: usize, batch: &mut Batch) -> usize {
        let mut frames = std::mem::take(&mut self.scratch);
        let mut received = 0;
        self.hubs_first ^= Some(port) == self.lanes.iter().position(|lane| lane.hub.is_some());
        for from_hub in [self.hubs_first, !self.hubs_first] {
            if from_hub {
                self.lanes[hub].receive(
                    port,
                    limit - received,
                    self.cx.now,
                    &mut frames.0,
                    &mut self.cx.stock,
                );
                received += frames.len();
                self.cx.desk.outputs[port]
                    .frames
                    .0
                    .extend(frames.extract(|frame| frame.mark() != PASSED_ON));
                frames.iter_mut().for_each(|frame| frame.set_mark(0));
            } else {
                received += self.pull_port(port, limit - received, &mut frames);
                self.lanes[hub].divert(&mut frames.0, &mut self.cx.stock);
            }
            batch.0.append(&mut frames.0);
        }
        self.scratch = frames;
        received
    }

    /// Whether `port` is not to be read for now.
    #[inline]
    pub(crate) fn holds_back(&self, port: usize) -> bool {
        let lane = &self.lanes[port];
        let Congestion { edges, ports } = self.congestion;
        let blocks = |(other, lane): (usize, &Lane)| {
            lane.has_backlog() || other != port && lane.is_blocked()
        };
        let programs_lag = || lane.hub.is_some_and(|hub| self.lanes[hub].is_pending());
        // A peer's window bounds what waits here. Two that waited for each other's room would never move.
        let runs_dry = || self.cx.stock.pool.is_low() && self.has_patient_backlog();
        self.cx.ports[port].paused
            || lane.waits
                && (edges || ports || self.lanes.iter().enumerate().any(blocks) || programs_lag())
            || lane.has_peers
                && self.shared.ports[port].is_peer
                && !self.is_wire(port)
                && (edges || runs_dry())
    }

    fn sources(&self) -> impl Iterator<Item = Source<'_>> {
        self.lanes.iter().flat_map(Lane::queues).map(Queue::source)
    }

    /// Whether there are files among the ports, and all have been received to their end.
    #[inline]
    pub fn has_ended(&self) -> bool {
        let mut files = self
            .lanes
            .iter()
            .zip(&*self.shared.ports)
            .filter(|(_, port)| port.file.is_some())
            .peekable();
        files.peek().is_some()
            && files
                .all(|(lane, _)| lane.queues().any(|queue| matches!(queue.source(), Source::Ended)))
    }

    /// Whether stopping now would lose frames that could have waited.
    pub(crate) fn owes_frames(&self) -> bool {
        let can_wait = || {
            self.sources().any(|source| {
                matches!(
                    source,
                    Source::OnDemand { .. } | Source::Ended | Source::Peer { waits: true, .. }
                )
            })
        };
        let programs_lag = self.lanes.iter().skip(self.shared.named).any(Lane::is_pending);
        self.cx.ports.iter().any(|port| port.paused)
            || (self.lanes.iter().any(Lane::has_backlog) || programs_lag || self.congestion.edges)
                && can_wait()
    }

    /// How long to wait so that every frame that has arrived can be received.
    pub(crate) fn delay(&self) -> Duration {
        self.lanes.iter().flat_map(Lane::queues).map(Queue::delay).max().unwrap_or_default()
    }

    /// Lets the ports that write files pass on what they have.
    fn rest(&mut self) {
        self.next_rest = self.cx.now + REST_PERIOD;
        if self.lanes.iter().any(|lane| lane.records) {
            let missed = self.lanes.iter_mut().map(|lane| lane.counts().0.missed).sum();
            let losses =
                Losses { missed, dropped: self.cx.stock.books.dropped.total_but(reason::FILTERED) };
            self.lanes.iter_mut().for_each(|lane| lane.rest(losses, &mut self.cx.stock));
        }
    }

    /// Hands the outputs to their ports, and returns whether any frame moved.
    #[inline]
    pub(crate) fn flush(&mut self) -> bool {
        let mut moved = false;
        let mut outputs = self.cx.desk.outputs.iter_mut().map(|output| &mut output.frames);
        for lane in &mut self.lanes {
            moved |= lane.send(outputs.next().unwrap_or(&mut self.scratch), &mut self.cx.stock);
            lane.tend(self.cx.now, &mut self.cx.stock);
        }
        self.update_views();
        if moved {
            self.last_moved = self.cx.now;
            if self.cx.now >= self.next_rest {
                self.rest();
            }
        }
        moved
    }

    #[inline]
    fn update_views(&mut self) {
        let Some((nowhere, views)) = self.cx.ports.split_last_mut() else { return };
        let congested = self.congestion != Congestion::default();
        nowhere.room = if congested { 0 } else { self.batch.min(lane::BACKLOG.small) };
        let room = nowhere.room;
        for (port, (view, shared)) in views.iter_mut().zip(&*self.shared.ports).enumerate() {
            let backlog = self.lanes.get(port).is_some_and(Lane::has_backlog);
            view.room = if backlog || !shared.state.running() { 0 } else { room };
            view.mtu = shared.state.mtu();
            nowhere.room = if backlog { 0 } else { nowhere.room };
        }
    }

    fn open_lanes(&self) -> impl Iterator<Item = &Lane> {
        (0..self.lanes.len()).filter(|&port| !self.holds_back(port)).map(|port| &self.lanes[port])
    }

    /// When to look again although no descriptor says so.
    fn next_look(&self) -> Option<Duration> {
        let starved = self.lanes.iter().flat_map(Lane::queues).any(|queue| queue.starved());
        let ready = |queue: &dyn Queue| matches!(queue.source(), Source::OnDemand { ready: true });
        let ready = self.open_lanes().flat_map(Lane::queues).any(ready);
        if ready && self.cx.stock.pool.has_buffers() {
            Some(Duration::ZERO)
        } else if ready
            || starved
            || self.congestion != Congestion::default()
            || self.lanes.iter().any(Lane::is_pending)
        {
            Some(self.cx.now.since(self.last_moved).clamp(RETRY.0, RETRY.1))
        } else {
            None
        }
    }

    /// For when no next turn is sure to come soon.
    #[inline]
    fn settle(&mut self) {
        // Twice, because what one peer gives back may have been borrowed from another.
        for _ in 0..2 {
            self.lanes
                .iter_mut()
                .filter(|lane| lane.has_peers)
                .for_each(|lane| lane.settle(&mut self.cx.stock));
        }
    }

    /// Asks the peers to wake us, and returns when to look again without that.
    fn doze(&mut self) -> Option<Duration> {
        let each = (0..self.lanes.len()).map(|port| {
            let listening = !self.holds_back(port);
            self.lanes[port].doze(listening)
        });
        let peers = each.flatten().min();
        let wake = self.cx.desk.wake;
        let timer = (wake < Time::NEVER).then(|| wake.since(self.cx.now));
        [peers, timer, self.next_look()].into_iter().flatten().min()
    }

    /// Sleeps until a frame arrives, the waker is woken, a retry is due, or `until`. Returns whether a
    /// signal came first.
    pub(crate) fn sleep(&mut self, until: Time) -> bool {
        self.settle();
        self.cx.stock.reclaim();
        self.rest();
        let until = self.doze().map_or(until, |delay| until.min(self.cx.now + delay));
        let timeout =
            Timespec::try_from(until.since(self.cx.now)).ok().filter(|_| until < Time::NEVER);
        let mut list = recycle(std::mem::take(&mut self.poll_list));
        let waker = &self.waker;
        let peers = self.lanes.iter().filter(|lane| lane.has_peers);
        let open = self.open_lanes().filter(|lane| !lane.has_peers).chain(peers);
        let descriptors = [waker.as_fd()].into_iter().chain(wires(open, false));
        list.extend(descriptors.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)));
        let outcome = poll(&mut list, timeout.as_ref());
        if outcome.is_ok() {
            if !list[0].revents().is_empty() {
                waker.reset();
            }
            // A link that goes down leaves an error on its sockets until someone reads it.
            for socket in list.iter().filter(|entry| entry.revents().contains(PollFlags::ERR)) {
                let _ = rustix::net::sockopt::socket_error(socket);
            }
        }
        self.poll_list = recycle(list);
        self.lanes.iter_mut().for_each(|lane| lane.woke(&mut self.cx.stock));
        outcome == Err(rustix::io::Errno::INTR)
    }

    /// Sends what is waiting for as long as it moves.
    pub(crate) fn linger(&mut self) {
        self.linger_while(|_| false);
    }

    /// Like [`linger`](Self::linger), but what no wire has sent waits for as long as `insists` says.
    pub(crate) fn linger_while(&mut self, insists: impl Fn(Time) -> bool) {
        self.last_moved = self.tick();
        self.flush();
        // A file is waited for however long it takes, since closing it waits too.
        let worth_waiting = |lane: &Lane, still: Duration| {
            lane.is_pending() && (lane.records || still < LINGER)
                || lane.patient && lane.has_backlog() && insists(Time::now())
        };
        while self.lanes.iter().any(|lane| worth_waiting(lane, Time::now().since(self.last_moved)))
        {
            self.tick();
            std::thread::sleep(self.cx.now.since(self.last_moved).clamp(RETRY.0, RETRY.1));
            self.flush();
        }
        self.settle();
    }

    /// Closes the queues, and drops what is still waiting.
    pub(crate) fn shut(&mut self) {
        if self.lanes.iter().flat_map(Lane::queues).next().is_some() {
            self.shared.signals.open.fetch_sub(1, Ordering::SeqCst);
        }
        // Files last, so that they can record all that the others lost.
        for records in [false, true] {
            self.rest();
            let lanes = self.lanes.iter_mut().filter(|lane| lane.records == records);
            lanes.for_each(|lane| lane.close(&mut self.cx.stock));
        }
    }
}

impl Drop for Slice {
    fn drop(&mut self) {
        // One that never ran must not make its files appear.
        if self.next_rest != Time::default()
            && self.lanes.iter().flat_map(Lane::queues).next().is_some()
        {
            self.linger();
            self.shut();
        }
    }
}

/// The descriptors that announce frames. That of a starved queue would do so without pause.
fn wires<'a>(
    lanes: impl Iterator<Item = &'a Lane>,
    starved_too: bool,
) -> impl Iterator<Item = BorrowedFd<'a>> {
    lanes.flat_map(Lane::queues).filter_map(move |queue| match queue.source() {
        Source::Wire { readable, .. } if starved_too || !queue.starved() => Some(readable),
        Source::Peer { readable, .. } => Some(readable),
        _ => None,
    })
}

/// Empties a list and keeps its allocation for entries of another lifetime.
fn recycle<'new>(list: Vec<PollFd<'_>>) -> Vec<PollFd<'new>> {
    list.into_iter().map_while(|_| None).collect()
}
