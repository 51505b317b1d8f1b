//! Watching an nftables table for changes by other programs, and advertising that it is watched.
//!
//! The marker is an abstract socket, which belongs to the network namespace and disappears with the
//! process.

use super::Firewall;
use crate::Result;
use crate::base::error::OrExplain;
use crate::sys::abstract_name::{AbstractName, CAP_NET_ADMIN, bind_unique};
use crate::sys::local;
use crate::sys::netlink::TableChanges;
use rustix::event::PollFlags;
use std::io::{self, PipeReader, PipeWriter};
use std::os::fd::AsFd;
use std::os::unix::net::UnixListener;

/// The start of a marker's name, which the table's name follows.
const NAME_PREFIX: &str = "netslice/keeps/";

/// Watches one table, which is among the [`monitored_tables`] for as long as this exists.
#[derive(Debug)]
pub struct TableMonitor {
    table: String,
    changes: TableChanges,
    marker: UnixListener,
    closed: PipeReader,
}

/// Ends [`TableMonitor::wait`] when it is dropped.
#[derive(Debug)]
pub struct TableMonitorGuard(#[expect(dead_code, reason = "closing it is the signal")] PipeWriter);

impl TableMonitor {
    /// Starts to watch `table`, whose name has at most 70 bytes. Changes made through `firewall`
    /// are not reported.
    pub fn open(firewall: &Firewall, table: &str) -> Result<(Self, TableMonitorGuard)> {
        let open = || {
            let marker = bind_unique(&format!("{NAME_PREFIX}{table}"))?;
            let changes = firewall.0.changes_by_others()?;
            let (closed, guard) = io::pipe()?;
            let monitor = TableMonitor { table: table.into(), changes, marker, closed };
            io::Result::Ok((monitor, TableMonitorGuard(guard)))
        };
        open().or_explain("nftables", "follow its changes")
    }

    /// Returns true when the table may have been changed, and false once the guard is gone.
    pub fn wait(&mut self) -> bool {
        let descriptors = [self.closed.as_fd(), self.changes.as_fd(), self.marker.as_fd()];
        let descriptors = descriptors.map(|fd| (fd, PollFlags::IN));
        loop {
            let is_closed = local::wait(&descriptors, None) == Some(0);
            if self.changes.take_any_of(&self.table) {
                return true;
            }
            if is_closed {
                return false;
            }
            // A client connects only to read this process's credentials.
            drop(self.marker.accept());
        }
    }
}

/// The tables of this network namespace that have a [`TableMonitor`].
pub fn monitored_tables() -> Vec<String> {
    let table = |name: &AbstractName| {
        name.privileged_holder(CAP_NET_ADMIN)?;
        name.subject(NAME_PREFIX).map(String::from)
    };
    AbstractName::list(NAME_PREFIX).iter().filter_map(table).collect()
}
