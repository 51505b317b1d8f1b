//! Ports in memory that is shared with other processes: `pipe:`, `memif:`, `channel:` and `share=`.
//!
//! A thread for each port finds the peer and sets up *links*, which it hands to the slices. From
//! then on the slices do everything themselves. A link either lends frames (`pipe/link.rs`) or
//! copies them (`memif/link.rs`).

mod access;
mod channel;
mod memif;
mod options;
mod pipe;
mod queue;
mod service;

pub(crate) use channel::PASSED_ON;
pub(super) use channel::{Channel, Hub};
pub(super) use memif::Memif;
pub(super) use options::PeerSpec;
pub(super) use pipe::Pipe;
pub(super) use service::Service;

use crate::base::account::PortCounts;
use crate::frame::Frame;
use crate::frame::{CountedPool, Offloads};
use crate::sys::local::Socket;
use crate::{Error, Time};
use rustix::event::epoll;
use serde::{Deserialize, Serialize};
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

/// The other end of a port in shared memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Peers {
    /// Pairs of rings that are connected.
    pub links: u64,
    /// Buffers that were sent and have not come back yet.
    pub lent: u64,
    /// Buffers of a peer that we have not given back yet.
    pub borrowed: u64,
    /// Links that were cut because the peer broke the protocol.
    pub broken: u64,
}

impl Peers {
    pub(crate) fn add(&mut self, other: Peers) {
        self.links += other.links;
        self.lent += other.lent;
        self.borrowed += other.borrowed;
        self.broken += other.broken;
    }
}

/// The peer has written something that cannot be true.
#[derive(Debug, PartialEq, Eq)]
struct ProtocolError;

/// How a link has its descriptors watched. They are all in one epoll set for each queue.
#[derive(Clone)]
struct Watcher {
    epoll: Arc<OwnedFd>,
    link: u64,
}

impl Watcher {
    fn add(&self, descriptor: impl AsFd, events: epoll::EventFlags) -> std::io::Result<()> {
        Ok(epoll::add(&self.epoll, descriptor, epoll::EventData::new_u64(self.link), events)?)
    }

    fn remove(&self, descriptor: impl AsFd) {
        let _ = epoll::delete(&self.epoll, descriptor);
    }
}

/// A pair of rings to one peer, used by one slice. Nothing that the peer does makes it block.
trait Link: Send {
    /// Called once, before all else.
    fn watch_with(&mut self, watcher: Watcher);

    /// Appends up to `limit` frames, and counts them.
    fn receive(&mut self, limit: usize, out: &mut Vec<Frame>, pool: &mut CountedPool);

    /// Takes as many frames from the front as it can, and counts them.
    fn send(&mut self, frames: &mut Vec<Frame>, pool: &mut CountedPool);

    fn offloads(&self) -> Offloads;

    /// Called in each turn. It makes no system call while the link is up.
    fn poll(&mut self, _now: Time, _stock: &mut CountedPool) {}

    /// Does at once what [`poll`](Self::poll) would leave to later turns.
    fn flush(&mut self, _stock: &mut CountedPool) {}

    /// One of its descriptors is readable.
    fn attend(&mut self, pool: &mut CountedPool);

    /// The slice is about to sleep, and wants to be woken for frames if it is `listening`. Returns
    /// when to look again without that.
    fn arm_wakeup(&mut self, listening: bool) -> Option<Duration>;

    fn disarm_wakeup(&mut self);

    /// Whether the peer may be waiting for something that no descriptor will announce to us.
    fn starved(&self) -> bool;

    /// Whether frames can be sent.
    fn is_up(&self) -> bool;

    /// Whether it is down, with nothing left to receive and no buffer still out.
    fn is_finished(&self) -> bool;

    fn counts(&self) -> (PortCounts, Peers);

    /// Hangs up for good.
    fn shut(&mut self);
}

/// Calls a listener. That nobody is there is no reason to give up, but anything else is.
fn connect<Role>(agent: &service::Agent<Role>, path: &Path) -> Result<Socket, service::Failure> {
    let socket = Socket::connect(path).map_err(|error| match crate::sys::errno(&error) {
        libc::ENOENT | libc::ECONNREFUSED | libc::EAGAIN => service::Failure::Gone,
        libc::EACCES => service::Failure::Refused(
            Error::io(&agent.spec, "connect", &error)
                .fix("ask its owner for write access to the socket"),
        ),
        _ => service::Failure::Refused(Error::io(&agent.spec, "connect", &error)),
    })?;
    match access::Access::private(path, agent.user, &agent.spec.peer.users).admit(&socket) {
        Ok(_) => Ok(socket),
        Err(refusal) => agent.refuse(
            format!("the socket is another user's, and {refusal}"),
            "if you trust that user, add user=NAME",
        ),
    }
}
