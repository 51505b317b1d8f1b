//! The links of one port in one slice.

use super::service::PendingLinks;
use super::{EpollHandle, PeerLink, Peers};
use crate::Time;
use crate::base::account::{PortCounts, reason};
use crate::frame::{CountedPool, Frame, Offloads};
use crate::port::{Arrival, Capabilities, Queue, QueueStats, RxSource, RxState, SharedMemoryQueue};
use rustix::event::{Timespec, epoll};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

/// A busy slice never waits in epoll, so it checks for a hang-up when a link is idle this long.
const IDLE_CHECK_PERIOD: Duration = Duration::from_millis(10);

/// A link that the slice is using. Only the hub of channels keeps `data` with it.
pub struct Attached<LinkData> {
    pub link: Box<dyn PeerLink>,
    pub data: LinkData,
    serial: u64,
    /// The link's counts at the last idle check.
    last_counts: PortCounts,
}

/// The queue of a port in shared memory. It receives on all links, and sends on the first live one.
#[repr(align(128))]
pub struct PeerQueue<LinkData = ()> {
    pub links: Vec<Attached<LinkData>>,
    /// A counter that goes up whenever a link is added or removed.
    pub changes: u64,
    pending: Arc<PendingLinks<LinkData>>,
    epoll: Arc<OwnedFd>,
    /// The index of the link that was received from last.
    next: usize,
    next_check: Time,
    /// The sum of the counts of the links that have been removed.
    removed: Totals,
    config: QueueConfig,
    /// Scratch space for the frames that arrive at a TX-only port.
    discarded: Vec<Frame>,
}

/// The counts of several links together.
#[derive(Clone, Copy, Default)]
struct Totals {
    counts: PortCounts,
    peers: Peers,
}

impl Totals {
    fn add(&mut self, link: &dyn PeerLink) {
        let (counts, peers) = link.counts();
        self.counts += counts;
        self.peers.add(peers);
    }
}

/// What differs between the kinds of port.
#[derive(Clone, Copy)]
pub struct QueueConfig {
    pub offloads: Offloads,
    pub receives: bool,
    /// Whether the peer can be back-pressured, so that frames need not be dropped.
    pub lossless: bool,
    pub ring: usize,
}

impl<LinkData> PeerQueue<LinkData> {
    pub fn new(pending: Arc<PendingLinks<LinkData>>, config: QueueConfig) -> std::io::Result<Self> {
        Ok(PeerQueue {
            links: Vec::new(),
            changes: 0,
            pending,
            epoll: Arc::new(epoll::create(epoll::CreateFlags::CLOEXEC)?),
            next: 0,
            next_check: Time::default(),
            removed: Default::default(),
            config,
            discarded: Vec::with_capacity(64),
        })
    }

    #[inline]
    pub fn take_new_links(&mut self) {
        if self.pending.is_filled() {
            self.attach();
        }
    }

    #[cold]
    fn attach(&mut self) {
        for (mut link, data) in self.pending.take() {
            self.changes += 1;
            link.register(EpollHandle { epoll: Arc::clone(&self.epoll), serial: self.changes });
            self.links.push(Attached {
                link,
                data,
                serial: self.changes,
                last_counts: PortCounts::default(),
            });
        }
    }

    fn handle_events(&mut self, pool: &mut CountedPool) {
        let mut events = [MaybeUninit::uninit(); 32];
        let Ok((events, _)) = epoll::wait(&self.epoll, &mut events, Some(&Timespec::default()))
        else {
            return;
        };
        for event in events {
            let serial = event.data.u64();
            for attached in &mut self.links {
                if attached.serial == serial {
                    attached.link.handle_events(pool);
                }
            }
        }
    }

    /// Receives from the links round-robin, and calls `each` with a link's data and its frames.
    #[inline]
    pub fn receive_with(
        &mut self,
        limit: usize,
        out: &mut Vec<Frame>,
        pool: &mut CountedPool,
        mut each: impl FnMut(&LinkData, &mut [Frame]),
    ) {
        self.take_new_links();
        let end = out.len() + limit;
        for _ in 0..self.links.len() {
            self.next = if self.next + 1 < self.links.len() { self.next + 1 } else { 0 };
            let first = out.len();
            let Attached { link, data, .. } = &mut self.links[self.next];
            link.receive(end - first, out, pool);
            each(data, &mut out[first..]);
            if out.len() == end {
                break;
            }
        }
    }

    /// Does the work of each turn, and calls `leaving` for each link that is finished.
    #[inline]
    pub fn poll_links(
        &mut self,
        now: Time,
        pool: &mut CountedPool,
        mut leaving: impl FnMut(&mut LinkData, &mut CountedPool),
    ) {
        self.take_new_links();
        if !self.config.receives {
            let mut discarded = std::mem::take(&mut self.discarded);
            self.receive_with(discarded.capacity(), &mut discarded, pool, |_, _| {});
            if !discarded.is_empty() {
                pool.discard_all(discarded.drain(..), reason::SEND_ONLY);
            }
            self.discarded = discarded;
        }
        if now >= self.next_check {
            self.next_check = now + IDLE_CHECK_PERIOD;
            let mut any_is_idle = false;
            for attached in &mut self.links {
                let (counts, _) = attached.link.counts();
                any_is_idle |= attached.last_counts == counts;
                attached.last_counts = counts;
            }
            if any_is_idle {
                self.handle_events(pool);
            }
        }
        let finished = self.links.extract_if(.., |attached| {
            attached.link.poll(now, pool);
            let is_finished = attached.link.is_finished();
            if is_finished {
                leaving(&mut attached.data, pool);
            }
            is_finished
        });
        for attached in finished {
            self.removed.add(&*attached.link);
            self.changes += 1;
        }
    }

    fn totals(&self) -> Totals {
        let mut totals = self.removed;
        for attached in &self.links {
            totals.add(&*attached.link);
        }
        totals
    }
}

impl<LinkData: Send> Queue for PeerQueue<LinkData> {
    fn receive(
        &mut self,
        limit: usize,
        arrival: Arrival,
        out: &mut Vec<Frame>,
        pool: &mut CountedPool,
    ) {
        if self.config.receives {
            self.receive_with(limit, out, pool, |_, frames| {
                for frame in frames {
                    frame.set_origin(arrival.port, arrival.time);
                }
            });
        }
    }

    fn transmit(&mut self, frames: &mut Vec<Frame>, pool: &mut CountedPool) -> usize {
        self.take_new_links();
        if let Some(first) = self.links.iter_mut().find(|attached| attached.link.is_up()) {
            first.link.send(frames, pool);
        }
        0
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities::new(self.config.offloads)
    }

    fn arm_wakeup(&mut self, wants_frames: bool) -> Option<Duration> {
        self.take_new_links();
        // A port that only sends still has to drop what arrives, so that the peer gets its buffers
        // back.
        let wants_frames = wants_frames || !self.config.receives;
        self.links.iter_mut().filter_map(|attached| attached.link.arm_wakeup(wants_frames)).min()
    }

    fn rx_state(&self) -> RxState<'_> {
        let capacity =
            if self.config.receives { self.config.ring * self.links.len().max(1) } else { 0 };
        RxState {
            source: RxSource::Peer {
                readable: self.epoll.as_fd(),
                capacity,
                lossless: self.config.lossless,
            },
            starved: self.links.iter().any(|attached| attached.link.starved()),
        }
    }

    fn stats(&mut self) -> QueueStats {
        let Totals { counts, peers } = self.totals();
        QueueStats { counts, idle_buffers: peers.lent as isize - peers.borrowed as isize }
    }
}

impl<LinkData: Send> SharedMemoryQueue for PeerQueue<LinkData> {
    fn poll(&mut self, now: Time, pool: &mut CountedPool) {
        self.poll_links(now, pool, |_, _| {});
    }

    fn flush(&mut self, pool: &mut CountedPool) {
        for attached in &mut self.links {
            attached.link.flush(pool);
        }
    }

    fn disarm_wakeup(&mut self, pool: &mut CountedPool) {
        for attached in &mut self.links {
            attached.link.disarm_wakeup();
        }
        self.handle_events(pool);
    }

    fn peers(&self) -> Peers {
        self.totals().peers
    }

    fn hang_up(&mut self, _: &mut CountedPool) {
        self.pending.close();
        for attached in &mut self.links {
            attached.link.close();
        }
    }
}
