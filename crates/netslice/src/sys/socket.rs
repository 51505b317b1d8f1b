//! Socket calls that take a C structure.

use super::check;
use std::io;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use zerocopy::FromBytes;

/// Opens a non-blocking raw socket, which receives nothing until it is bound.
pub fn open(family: i32) -> io::Result<OwnedFd> {
    let kind = libc::SOCK_RAW | libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK;
    // SAFETY: no pointer is passed, and the new descriptor has no other owner.
    unsafe { Ok(OwnedFd::from_raw_fd(check(libc::socket(family, kind, 0))?)) }
}

pub fn set_option<T>(socket: impl AsFd, level: i32, name: i32, value: &T) -> io::Result<()> {
    let fd = socket.as_fd().as_raw_fd();
    let len = size_of::<T>() as u32;
    // SAFETY: the kernel reads `len` bytes of `value`.
    check(unsafe { libc::setsockopt(fd, level, name, (&raw const *value).cast(), len) }).map(drop)
}

pub fn option<T: FromBytes>(socket: impl AsFd, level: i32, name: i32) -> io::Result<T> {
    let fd = socket.as_fd().as_raw_fd();
    let mut len = size_of::<T>() as u32;
    let mut value = T::new_zeroed();
    // SAFETY: the kernel writes at most `len` bytes, and any bytes are a valid `T`.
    check(unsafe { libc::getsockopt(fd, level, name, (&raw mut value).cast(), &mut len) })?;
    Ok(value)
}

/// Calls `getsockopt` with `bytes` as both the request and the reply. The option's structure must
/// not contain pointers.
pub fn exchange_option(
    socket: impl AsFd,
    level: i32,
    name: i32,
    bytes: &mut [u8],
) -> io::Result<()> {
    let mut len = u32::try_from(bytes.len()).map_err(|_| io::ErrorKind::InvalidInput)?;
    let fd = socket.as_fd().as_raw_fd();
    // SAFETY: the kernel reads and writes at most `len` bytes.
    check(unsafe { libc::getsockopt(fd, level, name, bytes.as_mut_ptr().cast(), &mut len) })
        .map(drop)
}

pub fn bind<Address>(socket: impl AsFd, address: &Address) -> io::Result<()> {
    let fd = socket.as_fd().as_raw_fd();
    let len = size_of::<Address>() as u32;
    // SAFETY: the kernel reads `len` bytes of `address`.
    check(unsafe { libc::bind(fd, (&raw const *address).cast(), len) }).map(drop)
}

/// Replaces the socket's classic BPF filter, atomically.
pub fn set_filter(socket: impl AsFd, program: &[super::packet::Instruction]) -> io::Result<()> {
    let len = program.len().try_into().map_err(|_| io::ErrorKind::InvalidInput)?;
    let program = libc::sock_fprog { len, filter: program.as_ptr().cast_mut().cast() };
    set_option(socket, libc::SOL_SOCKET, libc::SO_ATTACH_FILTER, &program)
}

/// Sizes both socket buffers. With `CAP_NET_ADMIN` they may exceed the system's limit.
pub fn set_buffers(socket: impl AsFd, bytes: i32) {
    let names = [(libc::SO_RCVBUFFORCE, libc::SO_RCVBUF), (libc::SO_SNDBUFFORCE, libc::SO_SNDBUF)];
    for (forced, capped) in names {
        let _ = set_option(&socket, libc::SOL_SOCKET, forced, &bytes)
            .or_else(|_| set_option(&socket, libc::SOL_SOCKET, capped, &bytes));
    }
}
