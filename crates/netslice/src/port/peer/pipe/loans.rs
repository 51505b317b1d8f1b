//! Who has which buffer, when a process on the way may die.
//!
//! A sent frame's handle waits with the sender until the peer gives its index back. If the link
//! breaks, those buffers cannot simply be used again: the peer may have passed them on to a process
//! that is still at work on them.
//!
//! So each pool is announced with a *lease*: a socket whose other end the lender keeps. A borrower
//! that lends the pool on passes its leases along, and the kernel tells the lender when the last
//! copy is closed. A survivor that still has frames first writes their indices on the lease, with a
//! new lease for just those. A buffer comes back when no open lease covers it.

use super::super::{Nonsense, Watcher};
use super::format;
use crate::Time;
use crate::frame::{Borrowed, Frame, Memory, Pool};
use crate::sys::local::{MAX_DESCRIPTORS, Received, Socket};
use rustix::event::epoll::EventFlags;
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

/// How long a survivor lets its frames run their course before it says which it holds, and how
/// often it says so again.
pub const GRACE: Duration = Duration::from_millis(100);
const MAX_LEASES: usize = 256;

struct Lease {
    socket: Socket,
    /// `None` for all buffers.
    covers: Option<Vec<u32>>,
}

/// A pool that the peer has been given.
pub struct Export {
    pub memory: Memory,
    /// By buffer index.
    lent: Vec<Option<Frame>>,
    pub count: usize,
    leases: Vec<Lease>,
    /// Whether the peer has been told that no more will come.
    pub retired: bool,
}

impl Export {
    /// Sends the pool to the peer. Fails if it may not be lent on, or the socket is full.
    pub fn announce(memory: Memory, socket: &Socket, watcher: &Watcher) -> Option<Self> {
        let (ours, theirs) = Socket::pair().ok()?;
        {
            let upstream = memory.leases();
            let upstream =
                upstream.as_ref().filter(|leases| leases.len() + 2 <= MAX_DESCRIPTORS)?;
            let all: Vec<_> = [memory.file(), theirs.as_fd()]
                .into_iter()
                .chain(upstream.iter().map(AsFd::as_fd))
                .collect();
            watcher.add(&ours, EventFlags::IN).ok()?;
            socket.send(&format::announcement(memory.geometry()), &all).ok()?;
        }
        let lent = (0..memory.geometry().size.frames()).map(|_| None).collect();
        Some(Export {
            memory,
            lent,
            count: 0,
            leases: vec![Lease { socket: ours, covers: None }],
            retired: false,
        })
    }

    #[inline]
    pub fn lend(&mut self, index: usize, frame: Frame) {
        self.memory.set_on_loan(index, true);
        self.lent[index] = Some(frame);
        self.count += 1;
    }

    #[inline]
    pub fn redeem(&mut self, index: usize) -> Result<Frame, Nonsense> {
        let frame = self.lent.get_mut(index).and_then(Option::take).ok_or(Nonsense)?;
        self.memory.set_on_loan(index, false);
        self.count -= 1;
        Ok(frame)
    }

    /// Takes note of what the survivors have said, and of the leases that were closed.
    pub fn read_leases(&mut self, watcher: &Watcher) {
        let (mut message, mut next) = (Vec::new(), 0);
        for _ in 0..2 * MAX_LEASES {
            let Some(lease) = self.leases.get(next) else { break };
            if crate::sys::local::wait(
                &[(lease.socket.as_fd(), rustix::event::PollFlags::IN)],
                Some(Duration::ZERO),
            )
            .is_none()
            {
                next += 1;
                continue;
            }
            message.resize(4 * super::PeerSpec::MAX_RING, 0);
            match lease.socket.receive(&mut message) {
                Received::Nothing => next += 1,
                Received::Closed => drop(self.leases.remove(next)),
                Received::Message(len, mut sockets) => {
                    let covers = Some(
                        message[..len]
                            .as_chunks()
                            .0
                            .iter()
                            .copied()
                            .map(u32::from_le_bytes)
                            .collect(),
                    );
                    let new = sockets.pop().filter(|new| {
                        self.leases.len() < MAX_LEASES && watcher.add(new, EventFlags::IN).is_ok()
                    });
                    self.leases.extend(new.map(|socket| Lease { socket: socket.into(), covers }));
                }
            }
        }
    }

    /// For a link that is down: frees the buffers that nobody holds.
    pub fn recover(&mut self, pool: &mut Pool) {
        let mut held = vec![false; self.lent.len()];
        for lease in &self.leases {
            let Some(covers) = &lease.covers else { return };
            covers.iter().for_each(|&index| {
                held.get_mut(index as usize).into_iter().for_each(|held| *held = true)
            });
        }
        for index in (0..held.len()).filter(|&index| !held[index]) {
            self.redeem(index).into_iter().for_each(|frame| pool.free(frame));
        }
    }
}

impl Drop for Export {
    fn drop(&mut self) {
        self.lent.drain(..).flatten().for_each(Frame::forfeit);
    }
}

/// A pool of the peer's.
pub struct Import {
    pub pool: Borrowed,
    /// Once no more of its frames will come.
    ending: Option<Ending>,
}

struct Ending {
    /// When to say what is held.
    due: Time,
    /// The leases for what was said last, and how many frames that was.
    said: Option<(Vec<OwnedFd>, usize)>,
}

impl Import {
    pub fn new(
        announcement: &[u8; format::ANNOUNCEMENT],
        mut descriptors: Vec<OwnedFd>,
    ) -> Result<Self, Nonsense> {
        let leases = descriptors.split_off(descriptors.len().min(1));
        let file = descriptors.pop().filter(|_| !leases.is_empty()).ok_or(Nonsense)?;
        let pool = Borrowed::adopt(file, format::read_announcement(announcement), leases);
        Ok(Import { pool: pool.map_err(|_| Nonsense)?, ending: None })
    }

    #[inline]
    pub fn is_open(&self) -> bool {
        self.ending.is_none()
    }

    pub fn close(&mut self, due: Time) {
        self.ending.get_or_insert(Ending { due, said: None });
    }

    /// For one that is closed: tells the lenders what is still held, if that is due. Returns whether
    /// the pool was retired just now, which the links that lend it on have to notice.
    pub fn say_what_is_held(&mut self, now: Time) -> bool {
        let (out, Some(Ending { due, said })) = (self.pool.out(), &mut self.ending) else {
            return false;
        };
        if out > 0 && now < *due {
            return false;
        }
        *due = now + GRACE;
        let retires = said.is_none();
        let (leases, count) = said.get_or_insert_with(|| (self.pool.retire(), usize::MAX));
        if out > 0 && out < *count {
            let held: Vec<_> =
                self.pool.holdings().flat_map(|index| (index as u32).to_le_bytes()).collect();
            *count = out;
            for old in std::mem::take(leases).into_iter().map(Socket::from) {
                let renewal = Socket::pair()
                    .and_then(|(ours, theirs)| old.send(&held, &[theirs.as_fd()]).map(|()| ours));
                // Keeping the old one is always safe.
                leases.push(renewal.unwrap_or(old).into());
            }
        }
        retires
    }
}

impl Drop for Import {
    fn drop(&mut self) {
        if let Some(Ending { said: Some((leases, _)), .. }) =
            self.ending.take().filter(|_| self.pool.out() > 0)
        {
            self.pool.keep_with_frames(leases);
        } else if self.pool.out() == 0 {
            self.pool.retire();
        }
    }
}
