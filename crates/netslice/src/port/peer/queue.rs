//! The links of one port in one slice.

use super::service::Inbox;
use super::{Link, Peers, Watcher};
use crate::Time;
use crate::base::account::{PortCounts, reason};
use crate::frame::Frame;
use crate::frame::{CountedPool, Offloads};
use crate::port::{Arrival, Queue, RxSource, RxState};
use crate::port::{Capabilities, QueueStats, SharedMemoryQueue};
use rustix::event::{Timespec, epoll};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

/// A slice that is too busy to sleep asks after a link that has been silent for this long.
const SILENCE: Duration = Duration::from_millis(10);

pub struct Attached<Role> {
    pub link: Box<dyn Link>,
    pub role: Role,
    serial: u64,
    /// Its counts when it was last asked after.
    seen: PortCounts,
}

#[repr(align(128))]
pub struct PeerQueue<Role = ()> {
    pub links: Vec<Attached<Role>>,
    /// Goes up when a link comes or goes.
    pub changes: u64,
    inbox: Arc<Inbox<Role>>,
    epoll: Arc<OwnedFd>,
    next: usize,
    next_check: Time,
    /// What the links that are gone have counted.
    past: (PortCounts, Peers),
    traits: Traits,
    unwanted: Vec<Frame>,
}

/// What differs between the kinds of port.
#[derive(Clone, Copy)]
pub struct Traits {
    pub offloads: Offloads,
    pub receives: bool,
    /// Whether the peer waits for us, so that frames need not be dropped.
    pub waits: bool,
    pub ring: usize,
}

impl<Role> PeerQueue<Role> {
    pub fn new(inbox: Arc<Inbox<Role>>, traits: Traits) -> std::io::Result<Self> {
        Ok(PeerQueue {
            links: Vec::new(),
            changes: 0,
            inbox,
            epoll: Arc::new(epoll::create(epoll::CreateFlags::CLOEXEC)?),
            next: 0,
            next_check: Time::default(),
            past: Default::default(),
            traits,
            unwanted: Vec::with_capacity(64),
        })
    }

    #[inline]
    pub fn take_new_links(&mut self) {
        if self.inbox.is_filled() {
            self.attach();
        }
    }

    #[cold]
    fn attach(&mut self) {
        for (mut link, role) in self.inbox.take() {
            self.changes += 1;
            link.watch_with(Watcher { epoll: Arc::clone(&self.epoll), link: self.changes });
            self.links.push(Attached {
                link,
                role,
                serial: self.changes,
                seen: PortCounts::default(),
            });
        }
    }

    fn attend(&mut self, pool: &mut CountedPool) {
        let mut events = [MaybeUninit::uninit(); 32];
        let Ok((events, _)) = epoll::wait(&self.epoll, &mut events, Some(&Timespec::default()))
        else {
            return;
        };
        for event in events {
            let serial = event.data.u64();
            self.links
                .iter_mut()
                .filter(|one| one.serial == serial)
                .for_each(|one| one.link.attend(pool));
        }
    }

    /// Receives from each link in turn, and calls `each` with its role and its frames.
    #[inline]
    pub fn receive_with(
        &mut self,
        limit: usize,
        out: &mut Vec<Frame>,
        pool: &mut CountedPool,
        mut each: impl FnMut(&Role, &mut [Frame]),
    ) {
        self.take_new_links();
        let end = out.len() + limit;
        for _ in 0..self.links.len() {
            self.next = if self.next + 1 < self.links.len() { self.next + 1 } else { 0 };
            let first = out.len();
            let Attached { link, role, .. } = &mut self.links[self.next];
            link.receive(end - first, out, pool);
            each(role, &mut out[first..]);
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
        mut leaving: impl FnMut(&mut Role, &mut CountedPool),
    ) {
        self.take_new_links();
        if !self.traits.receives {
            let mut unwanted = std::mem::take(&mut self.unwanted);
            self.receive_with(unwanted.capacity(), &mut unwanted, pool, |_, _| {});
            if !unwanted.is_empty() {
                pool.discard_all(unwanted.drain(..), reason::SEND_ONLY);
            }
            self.unwanted = unwanted;
        }
        if now >= self.next_check {
            self.next_check = now + SILENCE;
            let is_silent = |one: &mut Attached<Role>| {
                let counts = one.link.counts().0;
                std::mem::replace(&mut one.seen, counts) == counts
            };
            if self.links.iter_mut().map(is_silent).filter(|&silent| silent).count() > 0 {
                self.attend(pool);
            }
        }
        let ended = self.links.extract_if(.., |one| {
            one.link.poll(now, pool);
            one.link.is_finished().then(|| leaving(&mut one.role, pool)).is_some()
        });
        for (counts, peers) in ended.map(|one| one.link.counts()) {
            self.past.0 += counts;
            self.past.1.add(peers);
            self.changes += 1;
        }
    }

    fn totals(&self) -> (PortCounts, Peers) {
        self.links.iter().map(|one| one.link.counts()).fold(
            self.past,
            |mut sum, (counts, peers)| {
                sum.0 += counts;
                sum.1.add(peers);
                sum
            },
        )
    }
}

impl<Role: Send> Queue for PeerQueue<Role> {
    fn receive(
        &mut self,
        limit: usize,
        arrival: Arrival,
        out: &mut Vec<Frame>,
        pool: &mut CountedPool,
    ) {
        if self.traits.receives {
            self.receive_with(limit, out, pool, |_, frames| {
                frames.iter_mut().for_each(|frame| frame.set_origin(arrival.port, arrival.time));
            });
        }
    }

    fn transmit(&mut self, frames: &mut Vec<Frame>, pool: &mut CountedPool) -> usize {
        self.take_new_links();
        if let Some(first) = self.links.iter_mut().find(|one| one.link.is_up()) {
            first.link.send(frames, pool);
        }
        0
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities::new(self.traits.offloads)
    }

    fn arm_wakeup(&mut self, wants_frames: bool) -> Option<Duration> {
        self.take_new_links();
        // A port that only sends still has to drop what arrives, so that the peer gets its buffers back.
        let wants_frames = wants_frames || !self.traits.receives;
        self.links.iter_mut().filter_map(|one| one.link.arm_wakeup(wants_frames)).min()
    }

    fn rx_state(&self) -> RxState<'_> {
        let capacity =
            if self.traits.receives { self.traits.ring * self.links.len().max(1) } else { 0 };
        RxState {
            source: RxSource::Peer {
                readable: self.epoll.as_fd(),
                capacity,
                lossless: self.traits.waits,
            },
            starved: self.links.iter().any(|one| one.link.starved()),
        }
    }

    fn stats(&mut self) -> QueueStats {
        let (counts, peers) = self.totals();
        QueueStats { counts, idle_buffers: peers.lent as isize - peers.borrowed as isize }
    }
}

impl<Role: Send> SharedMemoryQueue for PeerQueue<Role> {
    fn poll(&mut self, now: Time, pool: &mut CountedPool) {
        self.poll_links(now, pool, |_, _| {});
    }

    fn flush(&mut self, pool: &mut CountedPool) {
        for one in &mut self.links {
            one.link.flush(pool);
        }
    }

    fn disarm_wakeup(&mut self, pool: &mut CountedPool) {
        for one in &mut self.links {
            one.link.disarm_wakeup();
        }
        self.attend(pool);
    }

    fn peers(&self) -> Peers {
        self.totals().1
    }

    fn hang_up(&mut self, _: &mut CountedPool) {
        self.inbox.close();
        for one in &mut self.links {
            one.link.shut();
        }
    }
}
