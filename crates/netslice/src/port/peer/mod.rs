//! Ports in memory that is shared with other processes: `pipe:`, `memif:`, `channel:` and `share=`.
//!
//! Each port has a service thread, which finds the peer, sets up *links* (pairs of RX and TX rings)
//! and hands them to the slices. The data path then runs in the slices alone. A link either lends
//! frames without a copy (`pipe/link/`) or copies them (`memif/link.rs`).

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
use crate::frame::{CountedPool, Frame, Offloads};
use crate::sys::local::Socket;
use crate::{Error, ErrorKind, Time};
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
    /// Buffers of a peer that we have not returned yet.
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

/// The peer has written an index, descriptor or message that the protocol does not allow.
#[derive(Debug, PartialEq, Eq)]
struct ProtocolError;

/// A link's handle on its queue's epoll set. Events carry the link's serial number.
#[derive(Clone)]
struct EpollHandle {
    epoll: Arc<OwnedFd>,
    serial: u64,
}

impl EpollHandle {
    fn add(&self, descriptor: impl AsFd, events: epoll::EventFlags) -> std::io::Result<()> {
        Ok(epoll::add(&self.epoll, descriptor, epoll::EventData::new_u64(self.serial), events)?)
    }

    fn remove(&self, descriptor: impl AsFd) {
        let _ = epoll::delete(&self.epoll, descriptor);
    }
}

/// A pair of rings to one peer, used by one slice. Nothing that the peer does makes it block.
trait PeerLink: Send {
    /// Adds the link's descriptors to the epoll set. This is called once, before any other method.
    fn register(&mut self, epoll: EpollHandle);

    /// Appends up to `limit` frames, and counts them.
    fn receive(&mut self, limit: usize, out: &mut Vec<Frame>, pool: &mut CountedPool);

    /// Takes as many frames from the front as it can, and counts them.
    fn send(&mut self, frames: &mut Vec<Frame>, pool: &mut CountedPool);

    /// The offload state that the link can transmit as it is.
    fn offloads(&self) -> Offloads;

    /// Does the work of each turn. It makes no system call while the link is up.
    fn poll(&mut self, _now: Time, _pool: &mut CountedPool) {}

    /// Does at once what [`poll`](Self::poll) would leave to later turns.
    fn flush(&mut self, _pool: &mut CountedPool) {}

    /// Handles an epoll event on one of the link's descriptors.
    fn handle_events(&mut self, pool: &mut CountedPool);

    /// Asks the peer to wake the slice for new frames, if the slice `wants_frames`. Returns when to
    /// poll again even without a wake-up.
    fn arm_wakeup(&mut self, wants_frames: bool) -> Option<Duration>;

    fn disarm_wakeup(&mut self);

    /// Whether the link has to be polled on a timer, because the peer may be waiting for buffers.
    fn starved(&self) -> bool;

    /// Whether frames can be sent.
    fn is_up(&self) -> bool;

    /// Whether the link is down, with nothing left to receive and no buffer still lent or borrowed.
    fn is_finished(&self) -> bool;

    fn counts(&self) -> (PortCounts, Peers);

    /// Disconnects for good.
    fn close(&mut self);
}

/// Connects to a listener and checks its credentials. Only an absent or busy one is worth a retry.
fn connect<LinkData>(
    connector: &service::Connector<LinkData>,
    path: &Path,
) -> Result<Socket, service::HandshakeError> {
    let socket = Socket::connect(path).map_err(|error| match crate::sys::errno(&error) {
        libc::ENOENT | libc::ECONNREFUSED | libc::EAGAIN => service::HandshakeError::Gone,
        libc::EACCES => service::HandshakeError::Refused(
            Error::io(&connector.spec, "connect", &error)
                .fix("ask its owner for write access to the socket"),
        ),
        _ => service::HandshakeError::Refused(Error::io(&connector.spec, "connect", &error)),
    })?;
    match access::Access::private(path, connector.user, &connector.spec.peer.users).admit(&socket) {
        Ok(_) => Ok(socket),
        Err(refusal) => connector.refuse(
            ErrorKind::PermissionDenied,
            format!("the socket is another user's, and {refusal}"),
            "if you trust that user, add user=NAME",
        ),
    }
}
