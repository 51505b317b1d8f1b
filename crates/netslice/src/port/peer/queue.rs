//! The links of one port in one slice.

use super::service::Inbox;
use super::{Link, Peers, Watcher};
use crate::Time;
use crate::account::{PortCounts, reason};
use crate::frame::Frame;
use crate::port::{Arrival, Queue, Source};
use crate::stage::{Offloads, Stock};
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

    fn attend(&mut self, stock: &mut Stock) {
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
                .for_each(|one| one.link.attend(stock));
        }
    }

    /// Receives from each link in turn, and calls `each` with its role and its frames.
    #[inline]
    pub fn receive_with(
        &mut self,
        limit: usize,
        out: &mut Vec<Frame>,
        stock: &mut Stock,
        mut each: impl FnMut(&Role, &mut [Frame]),
    ) {
        self.take_new_links();
        let end = out.len() + limit;
        for _ in 0..self.links.len() {
            self.next = if self.next + 1 < self.links.len() { self.next + 1 } else { 0 };
            let first = out.len();
            let Attached { link, role, .. } = &mut self.links[self.next];
            link.receive(end - first, out, stock);
            each(role, &mut out[first..]);
            if out.len() == end {
                break;
            }
        }
    }

    /// Does the work of each turn, and calls `leaving` for each link that is finished.
    #[inline]
    pub fn tend_links(
        &mut self,
        now: Time,
        stock: &mut Stock,
        mut leaving: impl FnMut(&mut Role, &mut Stock),
    ) {
        self.take_new_links();
        if !self.traits.receives {
            let mut unwanted = std::mem::take(&mut self.unwanted);
            self.receive_with(unwanted.capacity(), &mut unwanted, stock, |_, _| {});
            if !unwanted.is_empty() {
                stock.discard_all(unwanted.drain(..), reason::SEND_ONLY);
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
                self.attend(stock);
            }
        }
        let ended = self.links.extract_if(.., |one| {
            one.link.tend(now, stock);
            one.link.is_finished().then(|| leaving(&mut one.role, stock)).is_some()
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
    fn receive(&mut self, limit: usize, arrival: Arrival, out: &mut Vec<Frame>, stock: &mut Stock) {
        if self.traits.receives {
            self.receive_with(limit, out, stock, |_, frames| {
                frames.iter_mut().for_each(|frame| frame.set_origin(arrival.port, arrival.time));
            });
        }
    }

    fn send(&mut self, frames: &mut Vec<Frame>, stock: &mut Stock) {
        self.take_new_links();
        if let Some(first) = self.links.iter_mut().find(|one| one.link.is_up()) {
            first.link.send(frames, stock);
        }
    }

    fn offloads(&self) -> Offloads {
        self.traits.offloads
    }

    fn tend(&mut self, now: Time, stock: &mut Stock) {
        self.tend_links(now, stock, |_, _| {});
    }

    fn settle(&mut self, stock: &mut Stock) {
        self.links.iter_mut().for_each(|one| one.link.settle(stock));
    }

    fn doze(&mut self, listening: bool) -> Option<Duration> {
        self.take_new_links();
        let listening = listening || !self.traits.receives;
        self.links.iter_mut().filter_map(|one| one.link.doze(listening)).min()
    }

    fn woke(&mut self, stock: &mut Stock) {
        self.links.iter_mut().for_each(|one| one.link.woke());
        self.attend(stock);
    }

    fn source(&self) -> Source<'_> {
        let capacity =
            self.traits.ring * self.links.len().max(1) * usize::from(self.traits.receives);
        Source::Peer { readable: self.epoll.as_fd(), capacity, waits: self.traits.waits }
    }

    fn starved(&self) -> bool {
        self.links.iter().any(|one| one.link.starved())
    }

    fn counts(&mut self) -> PortCounts {
        self.totals().0
    }

    fn peers(&self) -> Option<Peers> {
        Some(self.totals().1)
    }

    fn empty_buffers(&self) -> isize {
        let peers = self.totals().1;
        peers.lent as isize - peers.borrowed as isize
    }

    fn hang_up(&mut self, _: &mut Stock) {
        self.inbox.close();
        self.links.iter_mut().for_each(|one| one.link.shut());
    }
}
