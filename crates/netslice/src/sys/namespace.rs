//! Making and identifying network namespaces.

use rustix::thread::{UnshareFlags, unshare_unsafe};
use std::io;
use std::os::fd::OwnedFd;

/// Moves the calling thread into a new network namespace, and returns its descriptor.
pub fn enter_new() -> io::Result<OwnedFd> {
    // SAFETY: the table of descriptors stays shared.
    unsafe { unshare_unsafe(UnshareFlags::NEWNET) }?;
    Ok(std::fs::File::open("/proc/thread-self/ns/net")?.into())
}

/// A number for the calling thread's network namespace, which no other gets until the next boot.
/// Before Linux 5.14 it is the namespace's inode, which a later namespace may get too.
pub fn identity() -> io::Result<u64> {
    const SO_NETNS_COOKIE: i32 = 71;
    let socket = std::os::unix::net::UnixDatagram::unbound()?;
    super::socket::option(&socket, libc::SOL_SOCKET, SO_NETNS_COOKIE)
        .or_else(|_| Ok(rustix::fs::stat("/proc/thread-self/ns/net")?.st_ino))
}
