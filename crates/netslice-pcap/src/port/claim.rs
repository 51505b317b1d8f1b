//! Which process has an open port after `fork`.
//!
//! A daemon opens its port, forks, and leaves it to the child. Other programs fork a helper, and go on
//! themselves. The two cannot be told apart in advance, so the port goes to whichever process uses it first.

use std::io::{self, PipeReader, PipeWriter};
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

/// The claim on one port, of which the parent and its descendants each have a copy.
pub struct Claim {
    /// In memory that they all share.
    is_taken: &'static AtomicBool,
    parent: u32,
    /// A pipe for each child, which ends when that child and its own have all exited or run another program.
    children: Vec<PipeReader>,
    /// The other end of such a pipe. The parent has it only during the fork.
    to_parent: Option<PipeWriter>,
}

impl Claim {
    pub fn new() -> io::Result<Self> {
        let access = libc::PROT_READ | libc::PROT_WRITE;
        let flags = libc::MAP_SHARED | libc::MAP_ANONYMOUS;
        // SAFETY: the kernel picks an unused address.
        let page = unsafe { libc::mmap(std::ptr::null_mut(), 1, access, flags, -1, 0) };
        if page == libc::MAP_FAILED {
            return Err(io::Error::last_os_error());
        }
        // SAFETY: the page is zeroed, and stays mapped until the claim is dropped.
        let is_taken = unsafe { AtomicBool::from_ptr(page.cast()) };
        Ok(Claim { is_taken, parent: std::process::id(), children: Vec::new(), to_parent: None })
    }

    /// Whether this is the process that has the port's threads.
    pub fn is_parent(&self) -> bool {
        self.parent == std::process::id()
    }

    pub fn before_fork(&mut self) -> io::Result<()> {
        if self.is_parent() {
            self.children.retain(is_open);
            let (reader, writer) = io::pipe()?;
            self.children.push(reader);
            self.to_parent = Some(writer);
        }
        Ok(())
    }

    pub fn after_fork(&mut self) {
        if self.is_parent() {
            self.to_parent = None;
        }
    }

    /// Whether another process could still want the port.
    pub fn is_contested(&self) -> bool {
        !self.is_parent() || self.children.iter().any(is_open)
    }

    /// Returns whether the port is this process's from now on.
    pub fn take(&self) -> bool {
        !self.is_taken.swap(true, SeqCst)
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        // SAFETY: the page is the claim's own, and no reference to it is left.
        unsafe { libc::munmap(self.is_taken.as_ptr().cast(), 1) };
    }
}

/// Nothing is ever written, so a pipe is readable only once it has ended.
fn is_open(pipe: &PipeReader) -> bool {
    !crate::port::is_readable(pipe.as_raw_fd(), Some(Duration::ZERO))
}
