//! Slices: shares of the machine that have nothing in common that is written per packet.

mod cpuset;
mod lane;
mod plan;
mod poller;
mod ports;
mod topology;
mod tune;

pub use cpuset::CpuSet;
pub use plan::{Placement, Plan, SlicePlan};
pub use ports::Ports;
pub(crate) use ports::{Shared, Signals};
pub(crate) use tune::queue_interrupts;

use crate::account::reason;
use crate::error::OrExplain;
use crate::port::{Losses, Queue, Source};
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
    lanes: Vec<Lane>,
    pub(crate) cx: Context,
    pub(crate) batch: usize,
    offloads: Offloads,
    /// No wire feeds any slice, so it can wait for its outputs and never has to drop.
    patient: bool,
    last_moved: Time,
    next_rest: Time,
    scratch: Batch,
    /// Always empty, and kept for its allocation.
    poll_list: Vec<PollFd<'static>>,
    poller: Option<Poller>,
    shared: Arc<Shared>,
}

impl Slice {
    fn new(
        index: usize,
        lanes: Vec<Lane>,
        stock: Stock,
        batch: usize,
        offloads: Offloads,
        shared: Arc<Shared>,
    ) -> Self {
        let mut slice = Slice {
            scratch: Batch::with_capacity(batch),
            cx: Context::new(stock, lanes.len(), index, shared.plan.slices.len()),
            patient: !shared.ports.iter().any(|port| port.receives && port.device.is_some()),
            poll_list: Vec::with_capacity(lanes.iter().flat_map(Lane::queues).count() + 1),
            last_moved: Time::default(),
            next_rest: Time::default(),
            poller: None,
            lanes,
            batch,
            offloads,
            shared,
        };
        for (output, port) in slice.cx.outputs.iter_mut().zip(&*slice.shared.ports) {
            output.mac = port.info.mac;
        }
        slice.tick();
        slice.flush();
        slice
    }

    /// The slice's k-peer and u-peer CPUs, and its NUMA node.
    pub fn plan(&self) -> &SlicePlan {
        &self.shared.plan.slices[self.cx.slice()]
    }

    /// Whether the pool is on huge pages.
    pub fn has_huge_pages(&self) -> bool {
        self.cx.stock.pool.region().huge_pages
    }

    /// The slice's buffers and counters: to create, discard and consume frames.
    pub fn context(&mut self) -> &mut Context {
        &mut self.cx
    }

    /// Appends the frames that are waiting on `port`, and returns how many. It never blocks.
    ///
    /// That is at most [`Options::batch`](crate::Options::batch), unless super-frames were
    /// segmented. It fails once a device is gone.
    pub fn receive(&mut self, port: usize, batch: &mut Batch) -> Result<usize> {
        let before = batch.len();
        self.tick();
        if self.pull(port, self.batch, batch) == 0 {
            self.check()?;
            self.flush();
        }
        self.remind();
        Ok(batch.len() - before)
    }

    /// Sends `batch` on `port`, along with anything sent through the [`context`](Self::context).
    /// It never blocks: a little waits for a full port, and the rest is dropped and counted.
    pub fn send(&mut self, port: usize, batch: &mut Batch) {
        self.cx.send_all(port, batch);
        self.flush();
        self.remind();
    }

    /// Sleeps until it is worth receiving again, or for `timeout`.
    pub fn wait(&mut self, timeout: Option<Duration>) -> Result<()> {
        let now = self.tick();
        self.flush();
        self.sleep(timeout.map_or(Time::NEVER, |timeout| now + timeout));
        self.check()
    }

    /// One descriptor for `poll` or `epoll`. When it is readable, call [`wait`](Self::wait) with a
    /// timeout of zero, and then [`receive`](Self::receive) from every port.
    pub fn descriptor(&mut self) -> Result<BorrowedFd<'_>> {
        let poller = match self.poller.take() {
            Some(poller) => poller,
            None => Poller::new(wires(self.lanes.iter(), true).chain([self.waker().as_fd()]))
                .or_explain("netslice", "create an epoll descriptor")?,
        };
        let delay = self.next_look();
        let poller = self.poller.insert(poller);
        poller.remind(delay);
        Ok(poller.epoll.as_fd())
    }

    /// The account so far.
    pub fn account(&mut self) -> Account {
        self.counts().0
    }

    /// Sends what is waiting, closes the queues, and returns the final account.
    pub fn close(mut self) -> Account {
        self.linger();
        self.shut();
        self.account()
    }

    pub(crate) fn counts(&mut self) -> (Account, Vec<PortCounts>) {
        let (ports, empty): (Vec<_>, Vec<usize>) = self.lanes.iter_mut().map(Lane::counts).unzip();
        (self.cx.stock.account(&ports, empty.iter().sum()), ports)
    }

    pub(crate) fn waker(&self) -> &Waker {
        &self.shared.signals.wakers[self.cx.slice()]
    }

    #[inline]
    pub(crate) fn check(&self) -> Result<()> {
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
    }

    /// Receives up to `limit` frames and readies them for the stage. Returns how many came.
    #[inline]
    pub(crate) fn pull(&mut self, port: usize, limit: usize, batch: &mut Batch) -> usize {
        if port >= self.lanes.len() || self.holds_back(port) {
            return 0;
        }
        let (first, stock) = (batch.len(), &mut self.cx.stock);
        self.lanes[port].receive(port, limit, self.cx.now, &mut batch.0, stock);
        let received = batch.len() - first;
        if let Some(screen) = self.lanes[port].screen.as_ref().filter(|_| received > 0) {
            screen.apply(&mut batch.0, first, &mut self.cx.outputs[port].frames, stock);
        }
        if self.offloads < Offloads::SuperFrames
            && !batch[first..].iter().all(|frame| frame.offload().is_none())
        {
            self.scratch.0.extend(batch.0.drain(first..));
            self.scratch.drain().for_each(|frame| stock.adapt(frame, self.offloads, &mut batch.0));
        }
        received
    }

    /// Whether `port` is not to be read for now.
    #[inline]
    pub(crate) fn holds_back(&self, port: usize) -> bool {
        let blocks = |(other, lane): (usize, &Lane)| {
            lane.has_backlog() || other != port && lane.is_blocked()
        };
        self.cx.outputs[port].paused
            || self.lanes[port].waits && self.lanes.iter().enumerate().any(blocks)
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
            self.sources().any(|source| matches!(source, Source::OnDemand { .. } | Source::Ended))
        };
        self.cx.outputs.iter().any(|port| port.paused)
            || self.lanes.iter().any(Lane::has_backlog) && can_wait()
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
                Losses { missed, dropped: self.cx.stock.dropped.total_but(reason::FILTERED) };
            self.lanes.iter_mut().for_each(|lane| lane.rest(losses, &mut self.cx.stock));
        }
    }

    /// Hands the outputs to their ports, and returns whether any frame moved.
    #[inline]
    pub(crate) fn flush(&mut self) -> bool {
        let mut moved = false;
        for (lane, output) in self.lanes.iter_mut().zip(&mut self.cx.outputs) {
            moved |= lane.send(&mut output.frames, self.patient, &mut self.cx.stock);
            output.room = if lane.is_blocked() { 0 } else { self.batch.min(lane::BACKLOG.small) };
            output.mtu = lane.mtu();
        }
        if moved {
            self.last_moved = self.cx.now;
            if self.cx.now >= self.next_rest {
                self.rest();
            }
        }
        moved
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
        } else if ready || starved || self.lanes.iter().any(Lane::is_pending) {
            Some(self.cx.now.since(self.last_moved).clamp(RETRY.0, RETRY.1))
        } else {
            None
        }
    }

    #[inline]
    fn remind(&mut self) {
        if self.poller.is_some() {
            let delay = self.next_look();
            self.poller.iter_mut().for_each(|poller| poller.remind(delay));
        }
    }

    /// Sleeps until a frame arrives, the waker is woken, a retry is due, or `until`.
    pub(crate) fn sleep(&mut self, until: Time) {
        self.cx.stock.pool.reclaim();
        self.rest();
        let until = self.next_look().map_or(until, |delay| until.min(self.cx.now + delay));
        let timeout =
            Timespec::try_from(until.since(self.cx.now)).ok().filter(|_| until < Time::NEVER);
        let mut list = recycle(std::mem::take(&mut self.poll_list));
        let waker = &self.shared.signals.wakers[self.cx.slice()];
        let descriptors = [waker.as_fd()].into_iter().chain(wires(self.open_lanes(), false));
        list.extend(descriptors.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)));
        if poll(&mut list, timeout.as_ref()).is_ok() {
            if !list[0].revents().is_empty() {
                waker.reset();
            }
            // A link that goes down leaves an error on its sockets until someone reads it.
            for socket in list.iter().filter(|entry| entry.revents().contains(PollFlags::ERR)) {
                let _ = rustix::net::sockopt::socket_error(socket);
            }
        }
        self.poll_list = recycle(list);
    }

    /// Sends what is waiting for as long as it moves.
    pub(crate) fn linger(&mut self) {
        self.last_moved = self.tick();
        self.flush();
        // A file is waited for however long it takes, since closing it waits too.
        let worth_waiting =
            |lane: &Lane, still: Duration| lane.is_pending() && (lane.records || still < LINGER);
        while self.lanes.iter().any(|lane| worth_waiting(lane, Time::now().since(self.last_moved)))
        {
            self.tick();
            std::thread::sleep(self.cx.now.since(self.last_moved).clamp(RETRY.0, RETRY.1));
            self.flush();
        }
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
        if self.next_rest != Time::default() {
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
        _ => None,
    })
}

/// Empties a list and keeps its allocation for entries of another lifetime.
fn recycle<'new>(list: Vec<PollFd<'_>>) -> Vec<PollFd<'new>> {
    list.into_iter().map_while(|_| None).collect()
}
