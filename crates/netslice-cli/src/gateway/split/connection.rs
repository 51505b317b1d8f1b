//! The two legs of one connection, and moving bytes between them.
//!
//! Bytes are taken from one leg only when the other has accepted them, so the proxy has no buffers of
//! its own, and a slow reader closes the sender's window.

use rustix::event::epoll::EventFlags;
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, sockopt};
use std::io;
use std::net::{Shutdown, SocketAddr, TcpStream};
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

/// A gateway that has restarted answers a probe with a reset. One that is cut off gets ten minutes.
const PROBE_GAP: Duration = Duration::from_secs(15);
const PROBES: u32 = 40;

/// A socket with somebody else's address, whose connections are reset unless they were shut down first.
pub fn socket_as(address: SocketAddr) -> io::Result<OwnedFd> {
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
    sockopt::set_tcp_keepidle(&socket, PROBE_GAP)?;
    sockopt::set_tcp_keepintvl(&socket, PROBE_GAP)?;
    sockopt::set_tcp_keepcnt(&socket, PROBES)?;
    net::bind(&socket, &address)?;
    Ok(socket)
}

pub struct Leg {
    pub socket: TcpStream,
    may_read: bool,
    may_write: bool,
    /// There is no more to read.
    has_ended: bool,
    is_broken: bool,
}

impl Leg {
    /// Both settings are wishes, which a kernel may lack.
    pub fn new(socket: OwnedFd, is_long: bool, class: u8) -> Self {
        let _ = sockopt::set_tcp_congestion(&socket, if is_long { "bbr" } else { "cubic" });
        let _ = sockopt::set_ip_tos(&socket, class & !3);
        let _ = sockopt::set_ipv6_tclass(&socket, (class & !3).into());
        Leg {
            socket: socket.into(),
            may_read: false,
            may_write: false,
            has_ended: false,
            is_broken: false,
        }
    }

    pub fn note(&mut self, events: EventFlags) {
        let is_over = events.intersects(EventFlags::ERR | EventFlags::HUP);
        self.may_read |= is_over || events.contains(EventFlags::IN);
        self.may_write |= is_over || events.contains(EventFlags::OUT);
        self.is_broken |= events.contains(EventFlags::ERR);
    }

    /// Returns whether there may be more to move at once.
    fn pour_into(&mut self, to: &mut Leg, buffer: &mut [u8]) -> bool {
        if self.has_ended || !self.may_read || !to.may_write || to.is_broken {
            return false;
        }
        match net::recv(&self.socket, &mut *buffer, RecvFlags::PEEK) {
            // After an error, a socket reads as if it had ended well. That must not be passed on.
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

    /// Its FIN has been acknowledged too.
    fn is_closed(&self) -> bool {
        self.has_ended && self.socket.peer_addr().is_err()
    }

    pub fn is_alive(&self) -> bool {
        !self.is_broken && self.socket.peer_addr().is_ok()
    }

    /// What came before its reset is to reach the other leg's peer, as it would have without us.
    fn break_off(&self, other: &Leg) -> Progress {
        match netslice::inspect::unacknowledged(other.socket.as_fd()) {
            bytes if other.is_broken || self.has_ended && bytes == 0 => Progress::Over,
            bytes => Progress::Breaking(bytes),
        }
    }
}

#[derive(PartialEq)]
pub enum Progress {
    /// Until the next event.
    Idle,
    Busy,
    /// One leg has failed, and this many bytes are on their way. No event tells of their arrival.
    Breaking(usize),
    Over,
}

pub fn pump([near, far]: [&mut Leg; 2], buffer: &mut [u8]) -> Progress {
    if near.pour_into(far, buffer) | far.pour_into(near, buffer) {
        Progress::Busy
    } else if near.is_broken || far.is_broken {
        if near.is_broken { near.break_off(far) } else { far.break_off(near) }
    } else if near.has_ended && far.has_ended && near.is_closed() && far.is_closed() {
        Progress::Over
    } else {
        Progress::Idle
    }
}
