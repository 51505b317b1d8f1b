//! A link that copies frames in and out of memif rings, so that the peer sees nothing else of ours.

use super::super::{Link, Peers, ProtocolError, Watcher};
use super::ring::Ring;
use crate::base::account::PortCounts;
use crate::frame::Frame;
use crate::frame::{CountedPool, Offloads};
use crate::sys::local::{self, Received, Socket};
use crate::sys::memory::Region;
use rustix::event::PollFlags;
use rustix::event::epoll::EventFlags;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

/// DPDK reads the interrupt mask without a fence, so it can miss that we have just cleared it.
const SECOND_LOOK: Duration = Duration::from_millis(1);

/// A ring with its eventfd. Without one, a message on the socket is the interrupt.
pub type Wired = (Ring, Option<OwnedFd>);

pub struct Copier {
    regions: Arc<[Region]>,
    receiving: Vec<Wired>,
    /// Slices share one where the peer has fewer rings than we have slices.
    sending: Option<Arc<Mutex<Wired>>>,
    socket: Arc<Socket>,
    /// Whether the socket is this link's alone to read.
    reads_socket: bool,
    watcher: Option<Watcher>,
    next: usize,
    up: bool,
    wants_buffers: bool,
    /// How many frames had been received at the last arm_wakeup.
    dozed_at: u64,
    counts: PortCounts,
    broken: bool,
}

impl Copier {
    pub fn new(
        regions: Arc<[Region]>,
        receiving: Vec<Wired>,
        sending: Option<Arc<Mutex<Wired>>>,
        socket: Arc<Socket>,
    ) -> Self {
        Copier {
            reads_socket: receiving.iter().any(|(_, event)| event.is_none()),
            regions,
            receiving,
            sending,
            socket,
            watcher: None,
            next: 0,
            up: true,
            wants_buffers: false,
            dozed_at: 0,
            counts: PortCounts::default(),
            broken: false,
        }
    }

    fn hang_up(&mut self) {
        self.up = false;
        self.socket.hang_up();
        if let Some(watcher) = self.watcher.take() {
            watcher.remove(&self.socket);
            self.receiving
                .iter()
                .filter_map(|(_, event)| event.as_ref())
                .for_each(|event| watcher.remove(event));
        }
    }

    #[inline]
    fn unless_nonsense<T>(&mut self, outcome: Result<T, ProtocolError>) -> Option<T> {
        if outcome.is_err() {
            self.broken = true;
            self.shut();
        }
        outcome.ok()
    }

    /// Returns whether packets are waiting.
    fn set_interrupts(&mut self, wanted: bool) -> bool {
        let mut each =
            self.receiving.iter().map(|(ring, _)| ring.set_interrupt(&self.regions, wanted));
        let outcome = each.try_fold(false, |any, waiting| Ok(any | waiting?));
        self.unless_nonsense(outcome).unwrap_or(true)
    }
}

impl Link for Copier {
    fn watch_with(&mut self, watcher: Watcher) {
        // Edge-triggered, so an eventfd never has to be read, which its other holder could make block.
        let mut events = self.receiving.iter().filter_map(|(_, event)| event.as_ref());
        let watched = watcher
            .add(&self.socket, if self.reads_socket { EventFlags::IN } else { EventFlags::RDHUP })
            .and_then(|()| {
                events.try_for_each(|event| watcher.add(event, EventFlags::IN | EventFlags::ET))
            });
        self.watcher = Some(watcher);
        if watched.is_err() {
            self.shut();
        }
        self.set_interrupts(false);
    }

    fn receive(&mut self, limit: usize, out: &mut Vec<Frame>, pool: &mut CountedPool) {
        let end = out.len() + limit;
        let before = self.counts.received;
        self.wants_buffers = false;
        for _ in 0..self.receiving.len() {
            self.next = if self.next + 1 < self.receiving.len() { self.next + 1 } else { 0 };
            let outcome = self.receiving[self.next].0.receive(
                &self.regions,
                end - out.len(),
                out,
                (pool, &mut self.counts),
            );
            let Some(fed) = self.unless_nonsense(outcome) else { return };
            self.wants_buffers |= !fed;
            if out.len() == end {
                return;
            }
        }
        if !self.up && !self.wants_buffers && self.counts.received == before {
            self.receiving.clear();
        }
    }

    fn send(&mut self, frames: &mut Vec<Frame>, pool: &mut CountedPool) {
        let Some(sending) = &self.sending else { return };
        let mut sending = sending.lock().unwrap_or_else(PoisonError::into_inner);
        let outcome = sending.0.send(&self.regions, frames, (pool, &mut self.counts));
        match (&outcome, &sending.1) {
            (Ok(true), None) => _ = self.socket.send(&[0], &[]),
            (Ok(true), Some(event)) if local::is_ready(event, PollFlags::OUT) => {
                let _ = rustix::io::write(event, &1u64.to_ne_bytes());
            }
            _ => {}
        }
        drop(sending);
        self.unless_nonsense(outcome);
    }

    fn offloads(&self) -> Offloads {
        Offloads::None
    }

    fn attend(&mut self, _: &mut CountedPool) {
        let closed = if self.reads_socket {
            let messages = (0..64).map(|_| self.socket.receive(&mut [0]));
            matches!(
                { messages }.find(|got| !matches!(got, Received::Message(..))),
                Some(Received::Closed | Received::Damaged)
            )
        } else {
            self.socket.is_hung_up()
        };
        if closed {
            self.hang_up();
        }
    }

    fn arm_wakeup(&mut self, listening: bool) -> Option<Duration> {
        if !listening || self.wants_buffers || self.receiving.is_empty() {
            return None;
        }
        if self.set_interrupts(true) || !self.up {
            return Some(Duration::ZERO);
        }
        let was_busy =
            std::mem::replace(&mut self.dozed_at, self.counts.received) != self.counts.received;
        (was_busy && !self.reads_socket).then_some(SECOND_LOOK)
    }

    fn disarm_wakeup(&mut self) {
        self.set_interrupts(false);
    }

    fn starved(&self) -> bool {
        self.wants_buffers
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

    fn shut(&mut self) {
        self.hang_up();
        self.receiving.clear();
    }
}
