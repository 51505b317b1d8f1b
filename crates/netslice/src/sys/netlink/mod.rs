//! Netlink sockets: the request and response loop, and the requests that are built on it.
//!
//! Replies are parsed attribute by attribute, so that an attribute which a newer kernel has added
//! or lengthened cannot spoil the rest.

mod edit;
mod link;
mod local;
mod message;
mod netdev;
pub mod nftables;
mod routing;

pub use edit::RouteEntry;
pub use link::{Address, Link, Statistics};
pub use local::{Changes, LocalRoute};
pub use message::{attribute, attributes, encode_attribute, messages};
pub use netdev::{XdpFeatures, xdp_features};
pub use nftables::{Expression, Nftables, TableChanges, Transaction};
pub use routing::{Backlog, Subscription};

use super::errno;
use message::encode_request;
use netlink_packet_core::{
    NLM_F_ACK, NLM_F_DUMP, NLM_F_DUMP_INTR, NLM_F_REQUEST, NLMSG_DONE, NLMSG_ERROR, NetlinkMessage,
    parse_string,
};
use netlink_packet_route::RouteNetlinkMessage as Message;
use netlink_sys::{Socket, protocols::NETLINK_ROUTE};
use std::io;

const LARGEST_DUMP_DATAGRAM: usize = 32 << 10;

/// The length of the errno and the request's header, which precede an error's attributes.
const ERROR_HEADER: usize = 20;
const NLMSGERR_ATTR_MSG: u16 = 1;

/// A failed request.
struct RequestError {
    error: io::Error,
    /// The kernel's explanation, if it gave one.
    extended_ack: Option<String>,
}

impl From<io::Error> for RequestError {
    fn from(error: io::Error) -> Self {
        RequestError { error, extended_ack: None }
    }
}

impl From<RequestError> for io::Error {
    fn from(failure: RequestError) -> Self {
        failure.error
    }
}

/// A socket for requests to the network namespace that it was opened in.
#[derive(Debug)]
pub struct Netlink {
    socket: Socket,
    /// Whether a response ends when the socket is empty, rather than at its first `NLMSG_DONE` or
    /// `NLMSG_ERROR`. A batch gets no reply if it succeeds, and may get several errors if it fails.
    reads_until_empty: bool,
}

impl Netlink {
    /// Opens an rtnetlink socket.
    pub fn open() -> io::Result<Self> {
        Self::open_protocol(NETLINK_ROUTE)
    }

    /// Opens a socket of any netlink protocol. Outside rtnetlink, only
    /// [`request_raw`](Self::request_raw) and [`dump_once`](Self::dump_once) apply.
    pub fn open_protocol(protocol: isize) -> io::Result<Self> {
        let mut socket = Socket::new(protocol)?;
        socket.bind_auto()?;
        socket.set_ext_ack(true)?;
        socket.set_cap_ack(true)?;
        Ok(Netlink { socket, reads_until_empty: false })
    }

    /// Opens a socket that can send batches. The kernel replies within the calls that send and
    /// receive, so an empty socket means that the response is complete.
    fn open_for_batches(protocol: isize) -> io::Result<Self> {
        let socket = Self::open_protocol(protocol)?.socket;
        socket.set_non_blocking(true)?;
        Ok(Netlink { socket, reads_until_empty: true })
    }

    /// Sends a message of the type `kind`, and returns the payloads of the replies. `flags` has
    /// either `NLM_F_DUMP` or `NLM_F_ACK`.
    pub fn request_raw(
        &mut self,
        kind: u16,
        flags: u16,
        payload: &[u8],
    ) -> io::Result<Vec<Vec<u8>>> {
        let request = encode_request(kind, flags, payload);
        retry_interrupted(|| {
            let mut replies = Vec::new();
            self.exchange(&request, |_, reply| replies.push(reply.to_vec()))?;
            Ok(replies)
        })
    }

    /// Requests a dump, and keeps it even if a change interrupts it. The caller has to be
    /// subscribed to such changes.
    pub fn dump_once(&mut self, kind: u16, payload: &[u8]) -> io::Result<Vec<Vec<u8>>> {
        let mut replies = Vec::new();
        self.dump_each(kind, payload, |reply| replies.push(reply.to_vec()))?;
        Ok(replies)
    }

    /// Like [`dump_once`](Self::dump_once), and calls `each` with the payload of each reply.
    pub fn dump_each(
        &mut self,
        kind: u16,
        payload: &[u8],
        mut each: impl FnMut(&[u8]),
    ) -> io::Result<()> {
        let request = encode_request(kind, NLM_F_DUMP, payload);
        match self.exchange(&request, |_, reply| each(reply)) {
            Err(failure) if failure.error.kind() != io::ErrorKind::Interrupted => {
                Err(failure.error)
            }
            _ => Ok(()),
        }
    }

    /// Requests a consistent dump, and returns the payloads of the replies.
    fn dump(&mut self, query: &Message) -> io::Result<Vec<Vec<u8>>> {
        retry_interrupted(|| self.request(query.clone(), NLM_F_DUMP))
    }

    /// Requests a change, and waits for the acknowledgement.
    fn execute(&mut self, message: Message, flags: u16) -> io::Result<()> {
        self.request(message, NLM_F_ACK | flags)?;
        Ok(())
    }

    /// Sends `message`, and returns the payloads of the replies.
    fn request(&mut self, message: Message, flags: u16) -> Result<Vec<Vec<u8>>, RequestError> {
        let mut replies = Vec::new();
        self.request_each(message, flags, |_, reply| replies.push(reply.to_vec()))?;
        Ok(replies)
    }

    /// Sends `message`, and calls `each` with the type and payload of each reply.
    fn request_each(
        &mut self,
        message: Message,
        flags: u16,
        each: impl FnMut(u16, &[u8]),
    ) -> Result<(), RequestError> {
        let mut message = NetlinkMessage::from(message);
        message.header.flags = NLM_F_REQUEST | flags;
        message.finalize();
        let mut bytes = vec![0; message.buffer_len()];
        message.serialize(&mut bytes);
        self.exchange(&bytes, each)
    }

    /// Sends `request`, and calls `each` with the type and payload of each reply. Returns the first
    /// error in the response, which is `Interrupted` for a dump that a change has interrupted.
    fn exchange(
        &mut self,
        request: &[u8],
        mut each: impl FnMut(u16, &[u8]),
    ) -> Result<(), RequestError> {
        self.socket.send(request, 0)?;
        if !self.reads_until_empty {
            // The kernel makes the datagrams of a dump as large as the largest read so far, and walks a
            // set from its start for each. So one read that takes nothing asks for the largest.
            self.socket.recv(&mut Vec::with_capacity(LARGEST_DUMP_DATAGRAM), libc::MSG_PEEK)?;
        }
        let mut interrupted = false;
        let mut first_error: Option<RequestError> = None;
        'response: loop {
            let datagram = match self.socket.recv_from_full() {
                Ok((datagram, _)) => datagram,
                Err(error) if !self.reads_until_empty => return Err(error.into()),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                // The errors of a batch have overrun the socket. Those that fitted are still drained.
                Err(error) if errno(&error) == libc::ENOBUFS => {
                    first_error.get_or_insert(error.into());
                    continue;
                }
                Err(error) => return Err(error.into()),
            };
            for reply in messages(&datagram) {
                interrupted |= reply.flags() & NLM_F_DUMP_INTR != 0;
                let error = match reply.message_type() {
                    NLMSG_DONE if interrupted => {
                        Some(io::Error::from(io::ErrorKind::Interrupted).into())
                    }
                    // A dump that fails half-way also ends with `NLMSG_DONE`, but with an errno.
                    NLMSG_DONE => read_errno(reply.payload()).map(RequestError::from),
                    NLMSG_ERROR => read_error(reply.payload()),
                    kind => {
                        each(kind, reply.payload());
                        continue;
                    }
                };
                first_error = first_error.or(error);
                if !self.reads_until_empty {
                    break 'response;
                }
            }
        }
        first_error.map_or(Ok(()), Err)
    }
}

/// The error for a reply that cannot be parsed. Skipping such a reply could hide a firewall rule.
pub fn malformed() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "the kernel's answer is not understood")
}

/// Repeats a request for as long as it is interrupted, since such a dump may lack entries.
fn retry_interrupted<T>(mut request: impl FnMut() -> Result<T, RequestError>) -> io::Result<T> {
    loop {
        match request() {
            Err(failure) if failure.error.kind() == io::ErrorKind::Interrupted => {}
            result => return Ok(result?),
        }
    }
}

/// The negated errno at the start of an `NLMSG_DONE` or `NLMSG_ERROR`. Zero means success.
fn read_errno(payload: &[u8]) -> Option<io::Error> {
    let code = i32::from_ne_bytes(*payload.first_chunk()?);
    (code < 0).then(|| io::Error::from_raw_os_error(code.saturating_neg()))
}

/// The error in an `NLMSG_ERROR`, or `None` if the message is an acknowledgement.
fn read_error(payload: &[u8]) -> Option<RequestError> {
    let error = read_errno(payload)?;
    let text = payload.get(ERROR_HEADER..).and_then(|rest| attribute(rest, NLMSGERR_ATTR_MSG));
    Some(RequestError { error, extended_ack: text.and_then(|text| parse_string(text).ok()) })
}

/// Empties a non-blocking socket of notifications. Returns whether `is_relevant` holds for the type
/// and payload of any, or whether the socket overran and so may have lost a relevant one.
fn drain_notifications(socket: &Socket, is_relevant: impl Fn(u16, &[u8]) -> bool) -> bool {
    let mut found = false;
    loop {
        match socket.recv_from_full() {
            Ok((datagram, _)) => {
                for message in messages(&datagram) {
                    found |= is_relevant(message.message_type(), message.payload());
                }
            }
            Err(error) if errno(&error) == libc::ENOBUFS => found = true,
            Err(_) => return found,
        }
    }
}
