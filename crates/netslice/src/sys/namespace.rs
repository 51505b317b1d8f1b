//! Making a network namespace.

use rustix::thread::{UnshareFlags, unshare_unsafe};
use std::io;
use std::os::fd::OwnedFd;

/// Moves the calling thread into a new network namespace, and returns its descriptor.
pub fn enter_new() -> io::Result<OwnedFd> {
    // SAFETY: the table of descriptors stays shared.
    unsafe { unshare_unsafe(UnshareFlags::NEWNET) }?;
    Ok(std::fs::File::open("/proc/thread-self/ns/net")?.into())
}
