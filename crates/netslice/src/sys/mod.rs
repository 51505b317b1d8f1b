//! System calls, each behind a safe function. The layers above decide when to make them.
#![allow(unsafe_code)]

pub mod abstract_name;
pub mod bpf;
pub mod btf;
pub mod cache;
pub mod cpuset;
pub mod ethtool;
pub mod guest;
pub mod ipsec_mb;
pub mod libpcap;
pub mod local;
pub mod memory;
pub mod namespace;
pub mod netlink;
pub mod packet;
pub mod ring;
pub mod run_signals;
mod socket;
pub mod tap;
pub mod udp;
pub mod users;
pub mod waker;
pub mod wakeup;
pub mod xsk;
pub mod xtables;

use std::io;

/// Turns the C convention of -1 and `errno` into a result.
fn check<T: PartialOrd + Default>(result: T) -> io::Result<T> {
    if result < T::default() { Err(io::Error::last_os_error()) } else { Ok(result) }
}

/// The `errno` of a failed system call, or zero.
pub fn errno(error: &io::Error) -> i32 {
    error.raw_os_error().unwrap_or(0)
}

/// The bytes that were written to a TCP socket, and that its peer has not acknowledged.
pub fn unacknowledged(socket: std::os::fd::BorrowedFd<'_>) -> usize {
    let mut bytes: libc::c_int = 0;
    // SAFETY: the request writes one `int`.
    unsafe { libc::ioctl(std::os::fd::AsRawFd::as_raw_fd(&socket), libc::TIOCOUTQ, &mut bytes) };
    bytes.try_into().unwrap_or(0)
}

/// The running kernel's major and minor version, for kernel bugs that cannot be probed safely.
pub fn kernel_version() -> (u32, u32) {
    let (major, minor, _) = kernel_release();
    (major, minor)
}

/// The same with the number of the stable release.
pub fn kernel_release() -> (u32, u32, u32) {
    let name = rustix::system::uname();
    let release = name.release().to_string_lossy();
    let mut numbers = release.split(|c: char| !c.is_ascii_digit()).map(|n| n.parse().unwrap_or(0));
    let mut next = || numbers.next().unwrap_or(0);
    (next(), next(), next())
}

/// A `struct ifreq` for the device `name`, which is truncated to fit.
fn interface_request(name: &str) -> libc::ifreq {
    // SAFETY: all zeros is a valid request.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    for (to, from) in request.ifr_name[..libc::IFNAMSIZ - 1].iter_mut().zip(name.bytes()) {
        *to = from as libc::c_char;
    }
    request
}

/// Whether the process ignores `signal`, as it does SIGHUP under `nohup`.
pub fn ignores_signal(signal: i32) -> bool {
    // SAFETY: all zeros are a valid `sigaction`, and with no new action the call only fills it in.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut action) == 0
            && action.sa_sigaction == libc::SIG_IGN
    }
}

/// Whether the kernel is built with `PREEMPT_RT`.
pub fn is_fully_preemptible() -> bool {
    rustix::system::uname().version().to_string_lossy().contains("PREEMPT_RT")
}
