//! Interposes sends on an AF_PACKET socket, which is how tcpreplay and others inject without
//! libpcap.
//!
//! Such a program asks for the ifindex of a name, and binds a socket to it. Each port name gets an
//! index that no device has, and what is sent on a socket that is bound to that index goes to the
//! port.

use crate::aliases;
use crate::inject::inject;
use crate::port::{MAX_OPEN, OpenPort, Purpose, lock};
use crate::system::{interpose, set_errno, system};
use libc::{IFNAMSIZ, ifreq, sockaddr, sockaddr_ll, socklen_t};
use std::ffi::{CString, c_int, c_ulong};
use std::sync::Mutex;
use std::sync::atomic::{AtomicI32, AtomicUsize, Ordering::SeqCst};

const FIRST_INDEX: c_int = 0x7fff_0000;

static NAMES: Mutex<Vec<String>> = Mutex::new(Vec::new());
/// For each open port, the socket that sends on it, or -1.
static SOCKETS: [AtomicI32; MAX_OPEN] = [const { AtomicI32::new(-1) }; MAX_OPEN];
/// The high-water mark of the slots in use.
static USED: AtomicUsize = AtomicUsize::new(0);

#[inline]
fn bound(fd: c_int) -> Option<(usize, &'static OpenPort)> {
    let index =
        SOCKETS.iter().take(USED.load(SeqCst)).position(|it| fd >= 0 && it.load(SeqCst) == fd)?;
    Some((index, OpenPort::at(index)?))
}

fn refuse(errno: c_int, cause: impl std::fmt::Display) -> c_int {
    crate::messages::warn(cause);
    set_errno(errno);
    -1
}

/// Returns the name and the argument of an `ioctl` that asks about a netslice port.
///
/// # Safety
/// `argument` is what `request` takes.
unsafe fn port_in_request<'a>(
    request: c_ulong,
    argument: *mut ifreq,
) -> Option<(String, &'a mut ifreq)> {
    if ![libc::SIOCGIFINDEX, libc::SIOCGIFHWADDR].contains(&request) {
        return None;
    }
    // SAFETY: both take an `ifreq`.
    let argument = unsafe { argument.as_mut() }?;
    let name = argument
        .ifr_name
        .iter()
        .take(IFNAMSIZ - 1)
        .take_while(|&&it| it != 0)
        .map(|it| it.to_ne_bytes()[0]);
    let name = String::from_utf8_lossy(&name.collect::<Vec<_>>()).into_owned();
    aliases::is_unknown_to_kernel(&name).then_some((name, argument))
}

/// Completes a name from the command line, since an `ifreq` has room for only 15 bytes of it.
fn full_name(name: String) -> Option<String> {
    if name.len() < IFNAMSIZ - 1 || aliases::find(&name).is_some() {
        return Some(name);
    }
    let mut found = crate::names::on_command_line();
    found.retain(|full_name| full_name.starts_with(&name));
    if found.len() == 1 { found.pop() } else { None }
}

fn answer_ioctl(request: c_ulong, name: String, argument: &mut ifreq) -> c_int {
    if request == libc::SIOCGIFHWADDR {
        argument.ifr_ifru.ifru_hwaddr =
            sockaddr { sa_family: libc::ARPHRD_ETHER, sa_data: [0; 14] };
        return 0;
    }
    let Some(name) = full_name(name.clone()) else {
        return refuse(
            libc::ENODEV,
            format!("{name}…: the name is cut short; use one of up to 14 bytes"),
        );
    };
    let mut names = lock(&NAMES);
    let known = names.iter().position(|known| *known == name);
    argument.ifr_ifru.ifru_ifindex = FIRST_INDEX + known.unwrap_or(names.len()) as c_int;
    if known.is_none() {
        names.push(name);
    }
    0
}

/// The address, if it is the program's own and names a device.
///
/// # Safety
/// `address` is NULL, or has `len` bytes.
#[inline]
unsafe fn link_address(address: *const sockaddr, len: socklen_t) -> Option<sockaddr_ll> {
    if address.is_null() || (len as usize) < size_of::<sockaddr_ll>() {
        return None;
    }
    // SAFETY: the caller upholds the contract above.
    let address = unsafe { address.cast::<sockaddr_ll>().read_unaligned() };
    let names_device =
        c_int::from(address.sll_family) == libc::AF_PACKET && address.sll_ifindex != 0;
    (names_device && !crate::port::is_in_call()).then_some(address)
}

/// The port whose made-up index is in `address`, or which takes the place of the device with that index.
///
/// # Safety
/// `address` is NULL, or has `len` bytes.
unsafe fn named_by(address: *const sockaddr, len: socklen_t) -> Option<String> {
    // SAFETY: the caller upholds the contract above.
    let address = unsafe { link_address(address, len) }?;
    if let Ok(index) = usize::try_from(address.sll_ifindex.saturating_sub(FIRST_INDEX)) {
        return lock(&NAMES).get(index).cloned();
    }
    let has_index = |name: &&String| {
        // SAFETY: the string ends with NUL.
        let index =
            CString::new(name.as_str()).map(|it| unsafe { libc::if_nametoindex(it.as_ptr()) });
        index.is_ok_and(|index| index != 0 && index as c_int == address.sll_ifindex)
    };
    aliases::ALL.iter().filter(|it| !it.is_same_device).map(|it| &it.name).find(has_index).cloned()
}

/// The port that `sendto` is for, if it is for one. The inner `None` is for a port that cannot be opened.
///
/// # Safety
/// As for [`named_by`].
#[inline]
unsafe fn destination(
    fd: c_int,
    address: *const sockaddr,
    len: socklen_t,
) -> Option<Option<&'static OpenPort>> {
    // SAFETY: the caller upholds the contract above.
    if unsafe { link_address(address, len) }.is_none() {
        return bound(fd).map(|(_, port)| Some(port));
    }
    // SAFETY: likewise.
    let name = unsafe { named_by(address, len) }?;
    let has_port = bound(fd).is_some_and(|(_, port)| port.has_name(&name));
    if !has_port && attach(fd, &name) != 0 {
        return Some(None);
    }
    Some(bound(fd).map(|(_, port)| port))
}

fn unbind(fd: c_int) {
    if let Some((index, port)) = bound(fd) {
        crate::inject::flush();
        SOCKETS[index].store(-1, SeqCst);
        port.close();
    }
}

fn bind_to_port(fd: c_int, name: &str) -> c_int {
    // The real socket stays unbound, so without a drop-all filter it would receive from every device.
    let mut nothing = libc::sock_filter { code: libc::BPF_RET as u16, jt: 0, jf: 0, k: 0 };
    let program = libc::sock_fprog { len: 1, filter: &mut nothing };
    // SAFETY: the option takes a `sock_fprog`, and copies it.
    let code = unsafe {
        libc::setsockopt(
            fd,
            libc::SOL_SOCKET,
            libc::SO_ATTACH_FILTER,
            (&raw const program).cast(),
            size_of_val(&program) as _,
        )
    };
    if code < 0 { -1 } else { attach(fd, name) }
}

/// Has what `fd` sends go to the port `name`.
fn attach(fd: c_int, name: &str) -> c_int {
    unbind(fd);
    let mut kind: c_int = 0;
    let mut len = size_of::<c_int>() as socklen_t;
    // SAFETY: the option is an `int`.
    unsafe {
        libc::getsockopt(fd, libc::SOL_SOCKET, libc::SO_TYPE, (&raw mut kind).cast(), &mut len)
    };
    if kind != libc::SOCK_RAW {
        return refuse(
            libc::EPROTOTYPE,
            format!("{name}: only a socket of SOCK_RAW can send on it"),
        );
    }
    match OpenPort::open(name, Purpose::Send) {
        Ok(index) => {
            SOCKETS[index].store(fd, SeqCst);
            USED.fetch_max(index + 1, SeqCst);
            0
        }
        Err(error) => refuse(libc::ENODEV, error),
    }
}

/// # Safety
/// `data` is NULL, or has `len` bytes.
unsafe fn transmit(port: &'static OpenPort, data: *const u8, len: usize, flags: c_int) -> isize {
    // SAFETY: the caller upholds the contract above.
    let frame = if data.is_null() { &[] } else { unsafe { std::slice::from_raw_parts(data, len) } };
    match inject(port, 0, frame, flags & libc::MSG_DONTWAIT != 0) {
        Ok(()) => len as isize,
        Err(errno) => {
            set_errno(errno);
            -1
        }
    }
}

// On x86-64 and aarch64 Linux, the variadic argument of `ioctl` is passed like a fixed one.
interpose! {
    fn ioctl(fd: c_int, request: c_ulong, argument: *mut ifreq) -> c_int,
    if let (name, argument) = port_in_request(request, argument) => answer_ioctl(request, name, argument);

    fn bind(fd: c_int, address: *const sockaddr, len: socklen_t) -> c_int,
    if let name = named_by(address, len) => bind_to_port(fd, &name);

    fn send(fd: c_int, data: *const u8, len: usize, flags: c_int) -> isize,
    if let (_, port) = bound(fd) => transmit(port, data, len, flags);

    fn sendto(fd: c_int, data: *const u8, len: usize, flags: c_int, to: *const sockaddr, to_len: socklen_t) -> isize,
    if let port = destination(fd, to, to_len) => port.map_or(-1, |port| transmit(port, data, len, flags));

    fn close(fd: c_int) -> c_int, if let _ = bound(fd) => {
        unbind(fd);
        system!(close(fd => c_int) -> c_int)
    };
}
