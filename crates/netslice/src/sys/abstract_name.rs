//! Names in the abstract Unix socket namespace, by which a process advertises what it holds. Such a
//! name belongs to the network namespace, and disappears with its process.

use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener};

pub const CAP_NET_ADMIN: u32 = 12;
pub const CAP_NET_RAW: u32 = 13;

/// Binds `name` with a random suffix, so that no other process can take the name first. The caller
/// has to accept and drop the connections that [`AbstractName::privileged_holder`] makes.
pub fn bind_unique(name: &str) -> io::Result<UnixListener> {
    let random = RandomState::new().hash_one(std::process::id());
    let socket =
        UnixListener::bind_addr(&SocketAddr::from_abstract_name(format!("{name}/{random:x}"))?)?;
    socket.set_nonblocking(true)?;
    Ok(socket)
}

/// The full name of an abstract socket.
pub struct AbstractName(String);

impl AbstractName {
    /// The names in this network namespace that start with `prefix`.
    pub fn list(prefix: &str) -> Vec<Self> {
        let sockets = std::fs::read("/proc/thread-self/net/unix").unwrap_or_default();
        let sockets = String::from_utf8_lossy(&sockets);
        let names = sockets.lines().filter_map(|line| Some(line.split_once(" @")?.1));
        names
            .filter(|name| name.starts_with(prefix))
            .map(|name| AbstractName(name.into()))
            .collect()
    }

    /// The name without `prefix` and without its random suffix.
    pub fn subject(&self, prefix: &str) -> Option<&str> {
        Some(self.0.strip_prefix(prefix)?.rsplit_once('/')?.0)
    }

    /// Whether `socket` is bound to this name.
    pub fn is_of(&self, socket: &UnixListener) -> bool {
        socket.local_addr().is_ok_and(|own| own.as_abstract_name() == Some(self.0.as_bytes()))
    }

    /// The ID of the process that has bound the name. Any process can bind one, so this is `None`
    /// unless the process is root's, is our own user's, or has `capability`.
    pub fn privileged_holder(&self, capability: u32) -> Option<i32> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let socket = net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None).ok()?;
        net::connect(&socket, &SocketAddrUnix::new_abstract_name(self.0.as_bytes()).ok()?).ok()?;
        // A peer in another PID namespace has the process ID zero, which rustix cannot express.
        let credentials = super::socket::option(&socket, libc::SOL_SOCKET, libc::SO_PEERCRED);
        let [process, user, _group]: [u32; 3] = credentials.ok()?;
        let is_trusted = user == 0 || user == rustix::process::geteuid().as_raw();
        (is_trusted || has_capability(process, capability)?).then_some(process as i32)
    }
}

fn has_capability(process: u32, capability: u32) -> Option<bool> {
    let read = |path: &str| std::fs::read_to_string(path).ok();
    // Capabilities in another user namespace give no power over this one's network.
    if read(&format!("/proc/{process}/uid_map"))? != read("/proc/self/uid_map")? {
        return Some(false);
    }
    let status = read(&format!("/proc/{process}/status"))?;
    let effective = status.lines().find_map(|line| line.strip_prefix("CapEff:"))?;
    Some(u64::from_str_radix(effective.trim(), 16).ok()? >> capability & 1 == 1)
}
