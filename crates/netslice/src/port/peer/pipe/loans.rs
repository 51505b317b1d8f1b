//! Tracks lent buffers, so that they come back even if a process in a chain of pipes dies.
//!
//! A sent frame's handle waits with the sender until the peer gives its buffer back. If the link
//! breaks, those buffers cannot simply be used again: the peer may have passed them on to a process
//! that is still at work on them.
//!
//! So each pool is announced with a *lease*: a socket whose other end the lender keeps. A borrower
//! that lends the pool on passes its leases along, and the kernel tells the lender when the last
//! copy is closed. A survivor that still has frames first writes their indices on the lease, with a
//! new lease for just those. A buffer comes back when no open lease covers it.

use super::format::{self, Entry, Return};
use super::runs::{Borrowed, Lent};
use crate::Time;
use crate::frame::{BorrowedPool, Collected, Frame, Pool, PoolMemory};
use crate::port::peer::{EpollHandle, ProtocolError};
use crate::sys::local::{self, MAX_DESCRIPTORS, Received, Socket};
use rustix::event::PollFlags;
use rustix::event::epoll::EventFlags;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

/// How long a survivor lets its frames drain before it reports which it holds, and how often it
/// reports again.
pub const REPORT_PERIOD: Duration = Duration::from_millis(100);
const MAX_LEASES: usize = 256;

struct Lease {
    /// This is `None` if the socket was lost, as when descriptors run out. The lease then never
    /// ends.
    socket: Option<Socket>,
    /// The indices of the buffers that the lease covers, or `None` for all.
    covers: Option<Vec<u32>>,
}

/// A pool whose frames we lend to the peer.
pub struct Export {
    pub memory: PoolMemory,
    pub lent: Lent,
    leases: Vec<Lease>,
    /// Whether the peer has been told that no more will come.
    pub retired: bool,
}

impl Export {
    /// Sends the pool to the peer. Fails if it may not be lent on, or the socket is full.
    pub fn announce(
        memory: PoolMemory,
        window: usize,
        socket: &Socket,
        epoll: &EpollHandle,
    ) -> Option<Self> {
        let ours = {
            let upstream = memory.leases();
            let upstream =
                upstream.as_ref().filter(|leases| leases.len() + 2 <= MAX_DESCRIPTORS)?;
            let (ours, theirs) = Socket::pair().ok()?;
            let all: Vec<_> = [memory.file(), theirs.as_fd()]
                .into_iter()
                .chain(upstream.iter().map(AsFd::as_fd))
                .collect();
            epoll.add(&ours, EventFlags::IN).ok()?;
            socket.send(&format::announcement(memory.geometry()), &all).ok()?;
            ours
        };
        let lent = Lent::new(memory.geometry().size, window);
        Some(Export {
            memory,
            lent,
            leases: vec![Lease { socket: Some(ours), covers: None }],
            retired: false,
        })
    }

    /// Reads the survivors' reports, and removes the leases that were closed.
    pub fn read_leases(&mut self, epoll: &EpollHandle) {
        let mut message = Vec::new();
        let mut next = 0;
        for _ in 0..2 * MAX_LEASES {
            let Some(lease) = self.leases.get_mut(next) else { break };
            let Some(socket) =
                lease.socket.as_ref().filter(|socket| local::is_ready(socket, PollFlags::IN))
            else {
                next += 1;
                continue;
            };
            message.resize(4 * super::PeerSpec::MAX_RING, 0);
            match socket.receive(&mut message) {
                Received::Nothing => next += 1,
                Received::Closed => drop(self.leases.remove(next)),
                Received::Damaged => lease.socket = None,
                Received::Message(len, mut sockets) => {
                    let (indices, _) = message[..len].as_chunks();
                    let covers = Some(indices.iter().copied().map(u32::from_le_bytes).collect());
                    let socket = sockets
                        .pop()
                        .filter(|new| epoll.add(new, EventFlags::IN).is_ok())
                        .map(Socket::from);
                    if self.leases.len() < MAX_LEASES {
                        self.leases.push(Lease { socket, covers })
                    } else {
                        self.leases[next].socket = None
                    }
                }
            }
        }
    }

    /// Frees the buffers that no lease covers. The link must be down.
    pub fn recover(&mut self, pool: &mut Pool) {
        let mut held = vec![false; self.memory.geometry().size.frames()];
        for lease in &self.leases {
            let Some(covers) = &lease.covers else { return };
            for &index in covers {
                if let Some(held) = held.get_mut(index as usize) {
                    *held = true;
                }
            }
        }
        self.lent.free_all_but(|index| held[index], pool);
    }
}

/// A pool whose frames we borrow from the peer.
pub struct Import {
    pub pool: BorrowedPool,
    borrowed: Borrowed,
    /// This is set once no more frames of the pool will come.
    ending: Option<Ending>,
}

struct Ending {
    /// When the next report of held buffers is due.
    due: Time,
    /// The leases for the last report, and how many frames it listed.
    reported: Option<(Vec<OwnedFd>, usize)>,
}

impl Import {
    pub fn new(
        announcement: &[u8; format::ANNOUNCEMENT],
        mut descriptors: Vec<OwnedFd>,
        window: usize,
    ) -> Result<Self, ProtocolError> {
        // The pool's memfd is followed by at least one lease.
        if descriptors.len() < 2 {
            return Err(ProtocolError);
        }
        let file = descriptors.remove(0);
        let leases = descriptors;
        let geometry = format::read_announcement(announcement);
        let pool = BorrowedPool::adopt(file, geometry, leases).map_err(|_| ProtocolError)?;
        Ok(Import { pool, borrowed: Borrowed::new(geometry.size, window), ending: None })
    }

    /// Makes frames of `words`, up to the first that is no valid descriptor in this pool. Returns
    /// their total length, and how many are large.
    #[inline(never)]
    pub fn claim_run(
        &mut self,
        number: usize,
        words: &[AtomicU64],
        out: &mut Vec<Frame>,
    ) -> (u64, usize) {
        let descriptors =
            words.iter().map_while(|word| Entry::frame_of(number, word.load(Relaxed)));
        let first = out.len();
        let claimed = self.pool.claim(descriptors, out);
        self.borrowed.extend(&out[first..]);
        claimed
    }

    /// Calls `tell` with the entries that return the buffers of the frames that have been freed.
    #[inline]
    pub fn collect(&mut self, mut tell: impl FnMut(Return)) -> Collected {
        let collected = self.pool.collect(|index| self.borrowed.give_back(index, &mut tell));
        self.borrowed.end_run(tell);
        collected
    }

    #[inline]
    pub fn is_open(&self) -> bool {
        self.ending.is_none()
    }

    pub fn close(&mut self, due: Time) {
        self.ending.get_or_insert(Ending { due, reported: None });
    }

    /// Tells the lenders of a closed pool which buffers are still held, if a report is due. Returns
    /// whether the pool was retired just now, which the links that lend it on have to notice.
    pub fn report_held(&mut self, now: Time) -> bool {
        let out = self.pool.out();
        let Some(Ending { due, reported }) = &mut self.ending else {
            return false;
        };
        if out > 0 && now < *due {
            return false;
        }
        *due = now + REPORT_PERIOD;
        let retires = reported.is_none();
        let (leases, count) = reported.get_or_insert_with(|| (self.pool.retire(), usize::MAX));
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
        let ending = self.ending.take();
        if self.pool.out() == 0 {
            drop(ending);
            self.pool.retire();
        } else if let Some(Ending { reported: Some((leases, _)), .. }) = ending {
            self.pool.keep_with_frames(leases);
        }
    }
}
