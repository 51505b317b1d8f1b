//! Saying that a table of nftables is looked after, and learning when somebody else changes it.
//!
//! The sign is an abstract socket, which belongs to the network namespace and goes with the process.

use super::Firewall;
use crate::Result;
use crate::error::OrExplain;
use crate::sys::local;
use crate::sys::netlink::TableChanges;
use rustix::event::PollFlags;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, PipeReader, PipeWriter};
use std::os::fd::AsFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener};

/// The table's name follows, and then a random number that keeps anybody from taking the name first.
const FOLDER: &str = "netslice/keeps/";
const CAP_NET_ADMIN: u32 = 12;

/// While it exists, its table is among the [`kept_tables`].
#[derive(Debug)]
pub struct TableKeeper {
    table: String,
    changes: TableChanges,
    sign: UnixListener,
    closed: PipeReader,
}

/// Dropping it ends [`TableKeeper::wait`].
#[derive(Debug)]
pub struct TableKeeperGuard(#[expect(dead_code, reason = "closing it is the signal")] PipeWriter);

impl TableKeeper {
    /// What `firewall` itself changes is no news. The table's name has at most 70 bytes.
    pub fn open(firewall: &Firewall, table: &str) -> Result<(Self, TableKeeperGuard)> {
        let open = || {
            let random = RandomState::new().hash_one(std::process::id());
            let name = SocketAddr::from_abstract_name(format!("{FOLDER}{table}/{random:x}"))?;
            let sign = UnixListener::bind_addr(&name)?;
            sign.set_nonblocking(true)?;
            let changes = firewall.0.changes_by_others()?;
            let (closed, guard) = io::pipe()?;
            let keeper = TableKeeper { table: table.into(), changes, sign, closed };
            io::Result::Ok((keeper, TableKeeperGuard(guard)))
        };
        open().or_explain("nftables", "follow its changes")
    }

    /// Returns true when the table may have been changed, and false once the guard is gone.
    pub fn wait(&mut self) -> bool {
        let descriptors = [self.closed.as_fd(), self.changes.as_fd(), self.sign.as_fd()];
        let descriptors = descriptors.map(|fd| (fd, PollFlags::IN));
        loop {
            let is_closed = local::wait(&descriptors, None) == Some(0);
            if self.changes.take_any_of(&self.table) {
                return true;
            } else if is_closed {
                return false;
            }
            // Whoever has connected only wants to know who we are.
            drop(self.sign.accept());
        }
    }
}

/// The tables of this network namespace that have a [`TableKeeper`].
pub fn kept_tables() -> Vec<String> {
    let sockets = std::fs::read("/proc/thread-self/net/unix").unwrap_or_default();
    let table = |line: &str| {
        let (_, name) = line.split_once(" @")?;
        let (table, _) = name.strip_prefix(FOLDER)?.split_once('/')?;
        has_privileged_holder(name)?.then(|| table.to_owned())
    };
    String::from_utf8_lossy(&sockets).lines().filter_map(table).collect()
}

/// Anybody can bind such a name, so it counts only if its holder could change a table.
fn has_privileged_holder(name: &str) -> Option<bool> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None).ok()?;
    net::connect(&socket, &SocketAddrUnix::new_abstract_name(name.as_bytes()).ok()?).ok()?;
    let (process, user) = crate::sys::peer(&socket).ok()?;
    if user == 0 || user == rustix::process::geteuid().as_raw() {
        return Some(true);
    }
    let read = |path: &str| std::fs::read_to_string(path).ok();
    // Capabilities in a user namespace of one's own give no power over this one's tables.
    if read(&format!("/proc/{process}/uid_map"))? != read("/proc/self/uid_map")? {
        return Some(false);
    }
    let status = read(&format!("/proc/{process}/status"))?;
    let effective = status.lines().find_map(|line| line.strip_prefix("CapEff:"))?;
    Some(u64::from_str_radix(effective.trim(), 16).ok()? >> CAP_NET_ADMIN & 1 == 1)
}
