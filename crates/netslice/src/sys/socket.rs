//! Socket calls that take a C structure.

use super::check;
use std::io;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use zerocopy::FromBytes;

/// A non-blocking raw socket that receives nothing until it is bound.
pub fn open(family: i32) -> io::Result<OwnedFd> {
    let kind = libc::SOCK_RAW | libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK;
    // SAFETY: no pointer is passed, and the new descriptor has no other owner.
    unsafe { Ok(OwnedFd::from_raw_fd(check(libc::socket(family, kind, 0))?)) }
}

pub fn set_option<T>(socket: impl AsFd, level: i32, name: i32, value: &T) -> io::Result<()> {
    let (fd, len) = (socket.as_fd().as_raw_fd(), size_of::<T>() as u32);
    // SAFETY: the kernel reads `len` bytes of `value`.
    check(unsafe { libc::setsockopt(fd, level, name, (&raw const *value).cast(), len) }).map(drop)
}

pub fn option<T: FromBytes>(socket: impl AsFd, level: i32, name: i32) -> io::Result<T> {
    let (fd, mut len) = (socket.as_fd().as_raw_fd(), size_of::<T>() as u32);
    let mut value = T::new_zeroed();
    // SAFETY: the kernel writes at most `len` bytes, and any bytes are a valid `T`.
    check(unsafe { libc::getsockopt(fd, level, name, (&raw mut value).cast(), &mut len) })?;
    Ok(value)
}

pub fn bind<Address>(socket: impl AsFd, address: &Address) -> io::Result<()> {
    let (fd, len) = (socket.as_fd().as_raw_fd(), size_of::<Address>() as u32);
    // SAFETY: the kernel reads `len` bytes of `address`.
    check(unsafe { libc::bind(fd, (&raw const *address).cast(), len) }).map(drop)
}
