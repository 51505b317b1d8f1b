//! A link that copies frames in and out of memif rings, so that the peer sees nothing else of ours.

use super::ring::Ring;
use crate::base::account::PortCounts;
use crate::frame::{CountedPool, Frame, Offloads};
use crate::port::peer::{EpollHandle, PeerLink, Peers, ProtocolError};
use crate::sys::local::{self, Received, Socket};
use crate::sys::memory::Region;
use rustix::event::PollFlags;
use rustix::event::epoll::EventFlags;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

/// DPDK reads the interrupt mask without a fence, so it can miss that we have just cleared it.
const RECHECK_DELAY: Duration = Duration::from_millis(1);

/// A ring with its interrupt line.
pub struct RingWithInterrupt {
    pub ring: Ring,
    /// Without an eventfd, a message on the socket is the interrupt.
    pub event: Option<OwnedFd>,
}

/// A link over memif rings. Channels between different users use it too.
pub struct CopyLink {
    regions: Arc<[Region]>,
    receiving: Vec<RingWithInterrupt>,
    /// Slices share a TX ring where the peer has fewer rings than we have slices.
    sending: Option<Arc<Mutex<RingWithInterrupt>>>,
    socket: Arc<Socket>,
    /// Whether the socket is this link's alone to read.
    reads_socket: bool,
    epoll: Option<EpollHandle>,
    next: usize,
    up: bool,
    lacks_buffers: bool,
    /// How many frames had been received when the wake-up was last armed.
    received_when_armed: u64,
    counts: PortCounts,
    broken: bool,
}

impl CopyLink {
    pub fn new(
        regions: Arc<[Region]>,
        receiving: Vec<RingWithInterrupt>,
        sending: Option<Arc<Mutex<RingWithInterrupt>>>,
        socket: Arc<Socket>,
    ) -> Self {
        CopyLink {
            reads_socket: receiving.iter().any(|rx| rx.event.is_none()),
            regions,
            receiving,
            sending,
            socket,
            epoll: None,
            next: 0,
            up: true,
            lacks_buffers: false,
            received_when_armed: 0,
            counts: PortCounts::default(),
            broken: false,
        }
    }

    fn hang_up(&mut self) {
        self.up = false;
        self.socket.hang_up();
        if let Some(epoll) = self.epoll.take() {
            epoll.remove(&self.socket);
            for event in self.receiving.iter().filter_map(|rx| rx.event.as_ref()) {
                epoll.remove(event);
            }
        }
    }

    #[inline]
    fn close_on_error<T>(&mut self, outcome: Result<T, ProtocolError>) -> Option<T> {
        if outcome.is_err() {
            self.broken = true;
            self.close();
        }
        outcome.ok()
    }

    /// Unmasks or masks the interrupts of all RX rings. Returns whether packets are waiting.
    fn set_interrupts(&mut self, wanted: bool) -> bool {
        let mut each = self.receiving.iter().map(|rx| rx.ring.set_interrupt(&self.regions, wanted));
        let outcome = each.try_fold(false, |any, waiting| Ok(any | waiting?));
        self.close_on_error(outcome).unwrap_or(true)
    }
}

impl PeerLink for CopyLink {
    fn register(&mut self, epoll: EpollHandle) {
        // The eventfds are edge-triggered, so we never read them. The peer could make a read block.
        let mut events = self.receiving.iter().filter_map(|rx| rx.event.as_ref());
        let socket_events = if self.reads_socket { EventFlags::IN } else { EventFlags::RDHUP };
        let is_registered = epoll.add(&self.socket, socket_events).is_ok()
            && events.all(|event| epoll.add(event, EventFlags::IN | EventFlags::ET).is_ok());
        self.epoll = Some(epoll);
        if !is_registered {
            self.close();
        }
        self.set_interrupts(false);
    }

    fn receive(&mut self, limit: usize, out: &mut Vec<Frame>, pool: &mut CountedPool) {
        let end = out.len() + limit;
        let before = self.counts.received;
        self.lacks_buffers = false;
        for _ in 0..self.receiving.len() {
            self.next = if self.next + 1 < self.receiving.len() { self.next + 1 } else { 0 };
            let outcome = self.receiving[self.next].ring.receive(
                &self.regions,
                end - out.len(),
                out,
                pool,
                &mut self.counts,
            );
            let Some(had_buffers) = self.close_on_error(outcome) else { return };
            self.lacks_buffers |= !had_buffers;
            if out.len() == end {
                return;
            }
        }
        if !self.up && !self.lacks_buffers && self.counts.received == before {
            self.receiving.clear();
        }
    }

    fn send(&mut self, frames: &mut Vec<Frame>, pool: &mut CountedPool) {
        let Some(sending) = &self.sending else { return };
        let mut sending = sending.lock().unwrap_or_else(PoisonError::into_inner);
        let outcome = sending.ring.send(&self.regions, frames, pool, &mut self.counts);
        match (&outcome, &sending.event) {
            (Ok(true), None) => _ = self.socket.send(&[0], &[]),
            (Ok(true), Some(event)) if local::is_ready(event, PollFlags::OUT) => {
                let _ = rustix::io::write(event, &1u64.to_ne_bytes());
            }
            _ => {}
        }
        drop(sending);
        self.close_on_error(outcome);
    }

    fn offloads(&self) -> Offloads {
        Offloads::None
    }

    fn handle_events(&mut self, _: &mut CountedPool) {
        let closed = if self.reads_socket {
            let mut messages = (0..64).map(|_| self.socket.receive(&mut [0]));
            let after_interrupts = messages.find(|got| !matches!(got, Received::Message(..)));
            matches!(after_interrupts, Some(Received::Closed | Received::Damaged))
        } else {
            self.socket.is_hung_up()
        };
        if closed {
            self.hang_up();
        }
    }

    fn arm_wakeup(&mut self, wants_frames: bool) -> Option<Duration> {
        if !wants_frames || self.lacks_buffers || self.receiving.is_empty() {
            return None;
        }
        if self.set_interrupts(true) || !self.up {
            return Some(Duration::ZERO);
        }
        let was_busy = std::mem::replace(&mut self.received_when_armed, self.counts.received)
            != self.counts.received;
        (was_busy && !self.reads_socket).then_some(RECHECK_DELAY)
    }

    fn disarm_wakeup(&mut self) {
        self.set_interrupts(false);
    }

    fn starved(&self) -> bool {
        self.lacks_buffers
    }

    fn is_up(&self) -> bool {
        self.up
    }

    fn is_finished(&self) -> bool {
        !self.up && self.receiving.is_empty()
    }

    fn counts(&self) -> (PortCounts, Peers) {
        (
            self.counts,
            Peers { links: self.up.into(), broken: self.broken.into(), ..Peers::default() },
        )
    }

    fn close(&mut self) {
        self.hang_up();
        self.receiving.clear();
    }
}
