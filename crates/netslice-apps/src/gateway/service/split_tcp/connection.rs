//! The two legs of a split connection, and relaying bytes between them.
//!
//! Bytes are removed from one socket only after the other has accepted them. So the proxy needs no
//! buffers of its own, and a slow reader closes the sender's window.

use rustix::event::epoll::EventFlags;
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, sockopt};
use std::io;
use std::net::{Shutdown, SocketAddr, TcpStream};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

/// The TCP keepalive interval. A gateway that has restarted answers a probe with a reset, and one
/// that is unreachable gets ten minutes.
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(15);
const KEEPALIVE_PROBES: u32 = 40;
/// How long a client may take over its handshake, and a failed connection over its last bytes.
pub const STALL_TIMEOUT: Duration = Duration::from_secs(15);
/// How often connections with a time limit are checked.
pub const POLL_INTERVAL: Duration = Duration::from_millis(20);

/// A socket that is bound to another host's address. Closing it sends a reset, unless it was shut
/// down first.
pub fn transparent_socket(address: SocketAddr) -> io::Result<OwnedFd> {
    let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let socket = net::socket_with(
        family,
        SocketType::STREAM,
        SocketFlags::NONBLOCK | SocketFlags::CLOEXEC,
        None,
    )?;
    sockopt::set_ip_freebind(&socket, true)?;
    sockopt::set_socket_reuseaddr(&socket, true)?;
    sockopt::set_socket_reuseport(&socket, true)?;
    sockopt::set_socket_linger(&socket, Some(Duration::ZERO))?;
    sockopt::set_socket_oobinline(&socket, true)?;
    sockopt::set_tcp_nodelay(&socket, true)?;
    sockopt::set_socket_keepalive(&socket, true)?;
    sockopt::set_tcp_keepidle(&socket, KEEPALIVE_INTERVAL)?;
    sockopt::set_tcp_keepintvl(&socket, KEEPALIVE_INTERVAL)?;
    sockopt::set_tcp_keepcnt(&socket, KEEPALIVE_PROBES)?;
    net::bind(&socket, &address)?;
    Ok(socket)
}

/// One of the proxy's two sockets for a connection, with its edge-triggered readiness.
pub struct Leg {
    /// Only the leg keeps it open. The accepting thread has a weak reference.
    pub socket: Arc<TcpStream>,
    may_read: bool,
    may_write: bool,
    /// Whether there is nothing more to read.
    has_ended: bool,
    /// Whether the socket has failed, as after a reset.
    is_broken: bool,
}

impl Leg {
    /// The WAN leg gets BBR, and both keep the client's DSCP. Failures are ignored, since a kernel
    /// may lack these options.
    pub fn new(socket: OwnedFd, crosses_wan: bool, class: u8) -> Self {
        let _ = sockopt::set_tcp_congestion(&socket, if crosses_wan { "bbr" } else { "cubic" });
        let _ = sockopt::set_ip_tos(&socket, class & !3);
        let _ = sockopt::set_ipv6_tclass(&socket, (class & !3).into());
        Leg {
            socket: Arc::new(socket.into()),
            may_read: false,
            may_write: false,
            has_ended: false,
            is_broken: false,
        }
    }

    pub fn set_readiness(&mut self, events: EventFlags) {
        let is_over = events.intersects(EventFlags::ERR | EventFlags::HUP);
        self.may_read |= is_over || events.contains(EventFlags::IN);
        self.may_write |= is_over || events.contains(EventFlags::OUT);
        self.is_broken |= events.contains(EventFlags::ERR);
    }

    /// Moves one chunk to `to`. Returns whether more may be ready at once.
    fn relay_to(&mut self, to: &mut Leg, buffer: &mut [u8]) -> bool {
        if self.has_ended || !self.may_read || !to.may_write || to.is_broken {
            return false;
        }
        match net::recv(&self.socket, &mut *buffer, RecvFlags::PEEK) {
            // After an error a socket also reads as end of file, which must not be passed on as a
            // FIN.
            Ok((0, _)) => {
                self.has_ended = true;
                to.is_broken = !self.is_broken && to.socket.shutdown(Shutdown::Write).is_err();
            }
            Ok((len, _)) => match net::send(&to.socket, &buffer[..len], SendFlags::NOSIGNAL) {
                Ok(sent) => {
                    let skipped = net::recv(&self.socket, &mut buffer[..sent], RecvFlags::TRUNC);
                    if !skipped.is_ok_and(|(_, skipped)| skipped == sent) {
                        self.has_ended = true;
                        self.is_broken = true;
                    }
                    return true;
                }
                Err(Errno::AGAIN) => to.may_write = false,
                Err(_) => to.is_broken = true,
            },
            Err(Errno::AGAIN) => self.may_read = false,
            Err(_) => {
                self.has_ended = true;
                self.is_broken = true;
            }
        }
        false
    }

    /// Whether the connection has fully closed, with our FIN acknowledged.
    fn is_closed(&self) -> bool {
        self.has_ended && self.socket.peer_addr().is_err()
    }

    /// For a leg that has failed. The bytes that it received before the reset must still reach the
    /// other leg's peer, as they would without the proxy.
    fn drain_into(&self, other: &Leg) -> Progress {
        let in_flight = netslice::inspect::unacknowledged(other.socket.as_fd());
        let is_drained = self.has_ended && in_flight == 0;
        if other.is_broken || is_drained { Progress::Closed } else { Progress::Draining(in_flight) }
    }
}

/// The state of a connection after one round of relaying.
#[derive(PartialEq)]
pub enum Progress {
    /// Nothing can move until the next epoll event.
    Idle,
    /// More may be ready at once.
    Busy,
    /// One leg has failed, and this many bytes are still unacknowledged on the other. No event
    /// announces their delivery, so the proxy has to poll.
    Draining(usize),
    /// The connection can be removed.
    Closed,
}

/// Relays one chunk in each direction.
pub fn relay(client: &mut Leg, server: &mut Leg, buffer: &mut [u8]) -> Progress {
    let has_more_upstream = client.relay_to(server, buffer);
    let has_more_downstream = server.relay_to(client, buffer);
    if has_more_upstream || has_more_downstream {
        Progress::Busy
    } else if client.is_broken {
        client.drain_into(server)
    } else if server.is_broken {
        server.drain_into(client)
    } else if client.has_ended && server.has_ended && client.is_closed() && server.is_closed() {
        Progress::Closed
    } else {
        Progress::Idle
    }
}
