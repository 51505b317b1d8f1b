//! Saying that a table of nftables is looked after, and learning when somebody else changes it.
//!
//! The sign is an abstract socket, which belongs to the network namespace and goes with the process.

use super::Firewall;
use crate::Result;
use crate::base::error::OrExplain;
use crate::sys::announce::{Announcement, CAP_NET_ADMIN, announce};
use crate::sys::local;
use crate::sys::netlink::TableChanges;
use rustix::event::PollFlags;
use std::io::{self, PipeReader, PipeWriter};
use std::os::fd::AsFd;
use std::os::unix::net::UnixListener;

/// The table's name follows.
const FOLDER: &str = "netslice/keeps/";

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
            let sign = announce(&format!("{FOLDER}{table}"))?;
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
    let table = |sign: &Announcement| {
        sign.privileged_holder(CAP_NET_ADMIN)?;
        sign.subject(FOLDER).map(String::from)
    };
    Announcement::list(FOLDER).iter().filter_map(table).collect()
}
