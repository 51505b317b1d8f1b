//! Sleeping in `ppoll` until there is work.

use super::SliceIo;
use super::port_queues::PortQueues;
use crate::Time;
use crate::port::{RxSource, RxState};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

const MIN_RETRY_DELAY: Duration = Duration::from_micros(20);
const MAX_RETRY_DELAY: Duration = Duration::from_millis(5);

impl SliceIo {
    /// Sleeps until a frame arrives, the waker is woken, a retry is due, or `until`. Returns whether a
    /// signal came first.
    pub fn sleep(&mut self, mut until: Time) -> bool {
        self.flush_peers();
        self.cx.pool.reclaim();
        self.flush_captures();
        if let Some(delay) = self.arm_wakeups() {
            until = until.min(self.cx.now + delay);
        }
        let timeout = match until {
            Time::NEVER => None,
            _ => Timespec::try_from(until.since(self.cx.now)).ok(),
        };

        let mut list = recycle(std::mem::take(&mut self.poll_list));
        list.push(PollFd::from_borrowed_fd(self.waker.as_fd(), PollFlags::IN));
        list.extend(
            self.descriptors_to_poll().map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)),
        );
        let outcome = poll(&mut list, timeout.as_ref());
        if outcome.is_ok() {
            if !list[0].revents().is_empty() {
                self.waker.reset();
            }
            // A link that goes down leaves an error on its sockets until someone reads it.
            for socket in list.iter().filter(|entry| entry.revents().contains(PollFlags::ERR)) {
                let _ = rustix::net::sockopt::socket_error(socket);
            }
        }
        self.poll_list = recycle(list);

        for queue in self.ports.iter_mut().filter_map(PortQueues::shared_memory) {
            queue.disarm_wakeup(&mut self.cx.pool);
        }
        outcome == Err(rustix::io::Errno::INTR)
    }

    /// Asks the senders in shared memory to wake us, and returns when to poll again without that.
    pub(super) fn arm_wakeups(&mut self) -> Option<Duration> {
        let ports = 0..self.ports.len();
        let arm = |port| {
            let wants_frames = !self.is_rx_suspended(port);
            self.ports[port].arm_wakeup(wants_frames)
        };
        let peers = ports.filter_map(arm).min();
        // Only a loop of the user's own sets this timer. Stages have theirs in the engine.
        let timer = self.cx.io.timer;
        let timer = (timer < Time::NEVER).then(|| timer.since(self.cx.now));
        [peers, timer, self.next_retry()].into_iter().flatten().min()
    }

    /// Nothing announces that a full port has room, or that buffers are back. So the slice tries
    /// again after as long as nothing has moved, which backs off exponentially.
    pub(super) fn retry_delay(&self) -> Duration {
        self.cx.now.since(self.last_moved).clamp(MIN_RETRY_DELAY, MAX_RETRY_DELAY)
    }

    /// When to poll again although no descriptor says so.
    fn next_retry(&self) -> Option<Duration> {
        let is_ready =
            |state: RxState<'_>| matches!(state.source, RxSource::OnDemand { ready: true });
        let receiving = self.ports.iter().filter(|queues| !self.is_rx_suspended(queues.port));
        let file_is_ready = receiving.flat_map(PortQueues::rx_states).any(is_ready);
        if file_is_ready && self.cx.pool.buffers.has_buffers() {
            return Some(Duration::ZERO);
        }
        let needs_retry = file_is_ready
            || self.congestion.any()
            || self.ports.iter().any(PortQueues::needs_tx_retry)
            || self.ports.iter().flat_map(PortQueues::rx_states).any(|state| state.starved);
        needs_retry.then(|| self.retry_delay())
    }

    /// The descriptors whose frames the slice would take now.
    fn descriptors_to_poll(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        // A peer's descriptor also announces returned buffers and hang-ups, so it is always polled.
        let is_polled =
            |queues: &&PortQueues| queues.is_shared_memory() || !self.is_rx_suspended(queues.port);
        let states = self.ports.iter().filter(is_polled).flat_map(PortQueues::rx_states);
        states.filter_map(|state| match state.source {
            // The descriptor of a starved queue would be readable without pause.
            RxSource::Wire { .. } if state.starved => None,
            source => descriptor(source),
        })
    }

    /// Every descriptor that can announce work.
    pub(super) fn all_descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        let states = self.ports.iter().flat_map(PortQueues::rx_states);
        states.filter_map(|state| descriptor(state.source)).chain([self.waker.as_fd()])
    }
}

fn descriptor(source: RxSource<'_>) -> Option<BorrowedFd<'_>> {
    match source {
        RxSource::Wire { readable, .. } | RxSource::Peer { readable, .. } => Some(readable),
        _ => None,
    }
}

/// Empties a list, and keeps its allocation for entries of another lifetime.
fn recycle<'new>(list: Vec<PollFd<'_>>) -> Vec<PollFd<'new>> {
    list.into_iter().map_while(|_| None).collect()
}
