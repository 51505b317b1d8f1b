//! What a loop of the user's own calls, where the engine would otherwise run the slice.

use super::poller::Poller;
use super::{RETRY, Slice, wires};
use crate::error::OrExplain;
use crate::sys::waker::Waker;
use crate::{Batch, Result, Time};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

/// Ends a slice's [`wait`](Slice::wait), and makes its [descriptor](Slice::descriptor) readable.
#[derive(Clone, Debug)]
pub struct Alarm(Arc<Waker>);

impl Alarm {
    /// It may be called from any thread, and from a signal handler.
    pub fn ring(&self) {
        self.0.wake();
    }
}

impl Slice {
    /// Appends the frames that are waiting on `port`, and returns how many. It never blocks.
    ///
    /// That is at most [`Options::batch`](crate::Options::batch), unless super-frames were
    /// segmented. It fails once a device is gone.
    pub fn receive(&mut self, port: usize, batch: &mut Batch) -> Result<usize> {
        self.receive_first(port..=port, batch)
    }

    /// Like [`receive`](Self::receive), from the next port in turn that has frames.
    #[inline]
    pub fn receive_any(&mut self, batch: &mut Batch) -> Result<usize> {
        let next = self.next_port;
        let all = self.shared.named;
        self.receive_first((next..all).chain(0..next), batch)
    }

    #[inline]
    fn receive_first(
        &mut self,
        mut ports: impl Iterator<Item = usize>,
        batch: &mut Batch,
    ) -> Result<usize> {
        let before = batch.len();
        let now = self.tick();
        if let Some(port) = ports.find(|&port| self.pull(port, self.batch, batch) > 0) {
            self.next_port = port + 1;
            self.pacer.worked(now);
        } else {
            self.check()?;
            self.flush();
        }
        self.remind();
        Ok(batch.len() - before)
    }

    /// Sends `batch` on `port`, along with anything sent through the [`context`](Self::context).
    /// It never blocks: a little waits for a full port, and the rest is dropped and counted.
    pub fn send(&mut self, port: usize, batch: &mut Batch) {
        self.tick();
        self.cx.send_all(port, batch);
        self.flush();
        self.remind();
    }

    /// Sends what was given to the [`context`](Self::context), and what waits for a full port. If some
    /// still waits, it returns how long to pause before the next try. A sender that pauses until
    /// this is `None`, after each batch, loses nothing for being fast.
    #[inline]
    pub fn push(&mut self) -> Option<Duration> {
        let now = self.tick();
        self.flush();
        self.remind();
        let waits =
            self.lanes.iter().any(|lane| lane.has_backlog() && (lane.patient || lane.is_pending()));
        waits.then(|| now.since(self.last_moved).clamp(RETRY.0, RETRY.1))
    }

    /// Sleeps until it is worth receiving again, or for `timeout`. While traffic is dense it returns
    /// at once, for some tens of microseconds. Returns whether a signal has cut it short.
    pub fn wait(&mut self, timeout: Option<Duration>) -> Result<bool> {
        let now = self.tick();
        self.flush();
        let spins = timeout != Some(Duration::ZERO) && self.pacer.idled(now, Time::NEVER).is_none();
        let was_signalled =
            !spins && self.sleep(timeout.map_or(Time::NEVER, |timeout| now + timeout));
        self.remind();
        self.check().map(|()| was_signalled)
    }

    /// One descriptor for `poll` or `epoll`. When it is readable, call [`wait`](Self::wait) with a
    /// timeout of zero, and then [`receive`](Self::receive) from every port.
    pub fn descriptor(&mut self) -> Result<BorrowedFd<'_>> {
        let poller = match self.poller.take() {
            Some(poller) => poller,
            None => Poller::new(wires(self.lanes.iter(), true).chain([self.waker.as_fd()]))
                .or_explain("netslice", "create an epoll descriptor")?,
        };
        let delay = self.next_reminder();
        let poller = self.poller.insert(poller);
        poller.remind(delay);
        Ok(poller.epoll.as_fd())
    }

    /// A way to wake this slice from elsewhere.
    pub fn alarm(&self) -> Alarm {
        Alarm(Arc::clone(&self.waker))
    }

    /// Whether the time given to [`Context::wake_at`](crate::Context::wake_at) has come. It says so
    /// once, and until then no [`wait`](Self::wait) goes past that time.
    #[inline]
    pub fn take_timer(&mut self) -> bool {
        let is_due = self.cx.desk.wake <= self.cx.now;
        if is_due {
            self.cx.desk.wake = Time::NEVER;
        }
        is_due
    }

    fn next_reminder(&mut self) -> Option<Duration> {
        if self.has_ended() || self.has_failed() { Some(Duration::ZERO) } else { self.doze() }
    }

    #[inline]
    fn remind(&mut self) {
        self.settle();
        if self.poller.is_some() {
            let delay = self.next_reminder();
            self.poller.iter_mut().for_each(|poller| poller.remind(delay));
        }
    }
}
