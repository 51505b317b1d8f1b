//! One port as one slice uses it. The rule for what cannot be sent lives here, and only here.

use crate::account::{PortCounts, reason};
use crate::frame::{Frame, PoolSize};
use crate::port::{Arrival, LinkState, Losses, Peers, Port, Queue, Screen, Source};
use crate::stage::{Offloads, Stock};
use crate::{Batch, Time};
use netslice_wire::Segments;
use netslice_wire::header::Ethernet;
use std::sync::Arc;
use std::time::Duration;

/// What may wait for a port that is full. Pools are sized for it, so that a dead output cannot
/// starve any other.
pub const BACKLOG: PoolSize = PoolSize { small: 512, large: 16 };

const LONGEST_SUPER_FRAME: usize = 65_535 + Ethernet::LEN;

#[repr(align(128))]
pub struct Lane {
    port: usize,
    /// The first one sends.
    queues: Vec<Box<dyn Queue>>,
    /// The queue to read first, which rotates so that none is starved.
    next: usize,
    link: Arc<LinkState>,
    takes: Offloads,
    /// Frames that are fit for the port, and that it has not taken yet.
    backlog: Vec<Frame>,
    /// Entries still on the port's own ring.
    unsent: usize,
    /// The counts of queues that have been closed.
    closed: PortCounts,
    /// Whether it stops receiving while an output is full.
    pub waits: bool,
    /// No wire feeds it, so what it cannot send yet can wait and never has to be dropped.
    pub patient: bool,
    /// Whether its queue is in memory that is shared with another process.
    pub has_peers: bool,
    pub records: bool,
    /// Whether nothing that it receives has to be finished or segmented.
    pub is_plain: bool,
    /// The lane of its channels, if it is shared.
    pub hub: Option<usize>,
    is_closed: bool,
    pub screen: Option<Screen>,
}

impl Lane {
    pub fn new(
        index: usize,
        queues: Vec<Box<dyn Queue>>,
        port: &Port,
        pool: PoolSize,
        unhurried: bool,
    ) -> Self {
        Lane {
            port: index,
            patient: false,
            has_peers: queues.iter().any(|queue| queue.peers().is_some()),
            hub: None,
            is_closed: false,
            takes: queues.first().map_or(Offloads::None, |queue| queue.offloads()),
            waits: unhurried
                || queues.iter().any(|queue| matches!(queue.source(), Source::OnDemand { .. })),
            records: queues.iter().any(|queue| queue.records()),
            is_plain: queues.iter().all(|queue| queue.receives_only_plain()),
            screen: port.screen.clone(),
            backlog: Vec::with_capacity(pool.frames()),
            closed: PortCounts::default(),
            next: 0,
            unsent: 0,
            queues,
            link: Arc::clone(&port.state),
        }
    }

    pub fn queues(&self) -> impl Iterator<Item = &dyn Queue> {
        self.queues.iter().map(Box::as_ref).filter(|_| !self.is_closed)
    }

    /// How many frames can be waiting to be received from a wire.
    pub fn capacity(&self) -> usize {
        let capacity = |queue: &dyn Queue| match queue.source() {
            Source::Wire { capacity, .. } | Source::Peer { capacity, .. } => capacity,
            _ => 0,
        };
        self.queues().map(capacity).sum()
    }

    #[inline]
    pub fn mtu(&self) -> usize {
        self.link.mtu()
    }

    #[inline]
    pub fn receive(
        &mut self,
        port: usize,
        limit: usize,
        now: Time,
        out: &mut Vec<Frame>,
        stock: &mut Stock,
    ) {
        let arrival = Arrival { port: port as u16, time: now, mtu: self.mtu() };
        let end = out.len() + limit;
        for _ in 0..self.queues.len() {
            self.next = if self.next + 1 < self.queues.len() { self.next + 1 } else { 0 };
            self.queues[self.next].receive(end - out.len(), arrival, out, stock);
            if out.len() == end {
                break;
            }
        }
    }

    /// Whether a frame sent now would have to wait or be dropped.
    #[inline]
    pub fn is_blocked(&self) -> bool {
        !self.backlog.is_empty() || !self.link.running()
    }

    /// Whether frames are waiting that only another try will move.
    #[inline]
    pub fn is_pending(&self) -> bool {
        (!self.backlog.is_empty() || self.unsent > 0) && self.link.running()
    }

    /// Sends `frames` after those that are waiting, and returns whether any moved.
    ///
    /// What the port does not take waits, up to [`BACKLOG`], and the rest is dropped. In a lane
    /// that is `patient`, everything waits.
    #[inline]
    pub fn send(&mut self, frames: &mut Batch, stock: &mut Stock) -> bool {
        let fresh = !frames.is_empty();
        let before = (self.backlog.len(), self.unsent);
        if !fresh && before == (0, 0) {
            return false;
        }
        if !self.link.running() && !self.patient {
            stock.discard_all(frames.drain(), reason::LINK_DOWN);
            return fresh;
        }
        let mtu = self.mtu();
        // With no early exit, the loop has no branch for each frame.
        let plain = |all: bool, frame: &Frame| {
            all & frame.offload().is_none() & (frame.len().wrapping_sub(Ethernet::LEN) <= mtu)
        };
        let mut offers = true;
        if self.records || frames.iter().fold(true, plain) {
            self.backlog.append(&mut frames.0);
        } else {
            for frame in frames.drain() {
                self.admit(frame, stock);
                // Segments need buffers, so let some go before cutting more.
                let large = self.backlog.last().is_some_and(Frame::is_large);
                if self.backlog.len() > if large { BACKLOG.large } else { BACKLOG.small } {
                    offers = offers && self.offer(stock);
                    self.trim(stock);
                }
            }
        }
        while offers && self.offer(stock) && !self.backlog.is_empty() {}
        self.trim(stock);
        fresh || before != (self.backlog.len(), self.unsent)
    }

    fn admit(&mut self, frame: Frame, stock: &mut Stock) {
        let offload = frame.offload();
        if frame.len() < Ethernet::LEN {
            return stock.discard(frame, reason::TOO_SHORT);
        }
        if frame.len() > Ethernet::LEN + self.mtu() && offload.longest_packet(&frame) > self.mtu() {
            return stock.discard(frame, reason::TOO_LONG);
        }
        // What a virtio-net header cannot describe.
        let awkward = |cut: Segments<'_>| {
            cut.is_tunnelled() || offload.checksum().is_none() || frame.len() > LONGEST_SUPER_FRAME
        };
        let takes = if Segments::new(&frame, offload).is_ok_and(awkward) {
            self.takes.min(Offloads::Checksums)
        } else {
            self.takes
        };
        stock.adapt(frame, takes, &mut self.backlog);
    }

    /// Returns whether the port took any.
    #[inline]
    fn offer(&mut self, stock: &mut Stock) -> bool {
        let waiting = self.backlog.len();
        if let Some(queue) = self.queues.first_mut().filter(|_| self.link.running()) {
            if waiting > 0 {
                stock.probe.iter_mut().for_each(|probe| probe.offering(&self.backlog));
                queue.send(&mut self.backlog, stock);
                stock
                    .probe
                    .iter_mut()
                    .for_each(|probe| probe.taken(self.port, waiting - self.backlog.len()));
            }
            self.unsent = queue.push_on(stock);
        }
        self.backlog.len() < waiting
    }

    #[inline]
    fn trim(&mut self, stock: &mut Stock) {
        if !self.patient && self.backlog.len() > BACKLOG.large {
            let kept = BACKLOG.fitting(&self.backlog);
            stock.discard_all(self.backlog.drain(kept..), reason::TX_FULL);
        }
    }

    pub fn rest(&mut self, losses: Losses, stock: &mut Stock) {
        self.queues.iter_mut().for_each(|queue| queue.rest(losses, stock));
    }

    pub fn has_backlog(&self) -> bool {
        !self.backlog.is_empty()
    }

    /// For the lane of a port's channels: takes out the frames that programs have asked for.
    pub fn divert(&mut self, frames: &mut Vec<Frame>, stock: &mut Stock) {
        for queue in &mut self.queues {
            queue.send(frames, stock);
            self.unsent = queue.push_on(stock);
        }
    }

    #[inline]
    pub fn tend(&mut self, now: Time, stock: &mut Stock) {
        if self.has_peers {
            self.queues.iter_mut().for_each(|queue| queue.tend(now, stock));
        }
    }

    pub fn settle(&mut self, stock: &mut Stock) {
        self.queues.iter_mut().for_each(|queue| queue.settle(stock));
    }

    pub fn doze(&mut self, listening: bool) -> Option<Duration> {
        self.queues.iter_mut().filter_map(|queue| queue.doze(listening)).min()
    }

    pub fn woke(&mut self, stock: &mut Stock) {
        self.queues.iter_mut().for_each(|queue| queue.woke(stock));
    }

    pub fn peers(&self) -> Option<Peers> {
        self.queues.first()?.peers()
    }

    /// The counts, and the buffers that the queues have other than unsent packets.
    pub fn counts(&mut self) -> (PortCounts, isize) {
        let mut counts = self.closed;
        let mut empty = 0;
        for queue in &mut self.queues {
            counts += queue.counts();
            empty += queue.empty_buffers();
        }
        (counts, empty)
    }

    pub fn close(&mut self, stock: &mut Stock) {
        let reason = if self.link.running() { reason::TX_FULL } else { reason::LINK_DOWN };
        stock.discard_all(self.backlog.drain(..), reason);
        self.queues.iter_mut().for_each(|queue| queue.hang_up(stock));
        for queue in self.queues.extract_if(.., |queue| queue.peers().is_none()) {
            self.closed += queue.close(reason, stock);
        }
        self.unsent = 0;
        self.is_closed = true;
    }
}
