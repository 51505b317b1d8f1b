//! Waiting for the host's policy to change.

use super::{Table, iptables, nftables};
use crate::Result;
use crate::base::error::OrExplain;
use crate::kernel::nftables::Mirror;
use crate::sys::netlink::Changes;
use crate::sys::{errno, local};
use netlink_sys::protocols::{NETLINK_NETFILTER, NETLINK_ROUTE, NETLINK_XFRM};
use rustix::event::PollFlags;
use std::io::{self, PipeReader, PipeWriter};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

/// Legacy iptables sends no notifications, so it is polled at this interval.
const POLL_INTERVAL: Duration = Duration::from_millis(500);
const XFRM_GROUP_EXPIRE: u32 = 2;
const XFRM_GROUP_POLICY: u32 = 4;

/// Watches the policy of the network namespace that it was opened in. Use it from a thread in that
/// namespace.
#[derive(Debug)]
pub struct PolicyMonitor {
    changes: Vec<Changes>,
    iptables: Option<Vec<Table>>,
    next_poll: Instant,
    closed: PipeReader,
}

/// Why [`PolicyMonitor::wait_with`] has returned.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PolicyEvent {
    /// Any part of the policy may have changed.
    Changed,
    /// Only the elements of nftables sets may have changed.
    Elements,
    /// The guard is gone.
    Closed,
}

/// Ends [`PolicyMonitor::wait`] when it is dropped.
#[derive(Debug)]
pub struct PolicyMonitorGuard(#[expect(dead_code, reason = "closing it is the signal")] PipeWriter);

impl PolicyMonitor {
    /// Starts to watch. Call this before you [read](super::Policy::read) the policy, so that no
    /// change is missed.
    pub fn open() -> Result<(Self, PolicyMonitorGuard)> {
        let routing = [
            libc::RTNLGRP_LINK,
            libc::RTNLGRP_IPV4_IFADDR,
            libc::RTNLGRP_IPV6_IFADDR,
            libc::RTNLGRP_IPV4_NETCONF,
            libc::RTNLGRP_IPV6_NETCONF,
            libc::RTNLGRP_IPV4_RULE,
            libc::RTNLGRP_IPV6_RULE,
        ];
        let mut changes = Vec::new();
        for (protocol, groups) in [
            (NETLINK_ROUTE, &routing[..]),
            (NETLINK_NETFILTER, &[libc::NFNLGRP_NFTABLES as u32]),
            (NETLINK_XFRM, &[XFRM_GROUP_EXPIRE, XFRM_GROUP_POLICY]),
        ] {
            match Changes::of_groups(protocol, groups) {
                Ok(socket) => changes.push(socket),
                // A kernel without the subsystem has no rules in it.
                Err(error) if errno(&error) == libc::EPROTONOSUPPORT => {}
                Err(error) => return Err(super::unreadable("changes", &error)),
            }
        }
        let (closed, guard) = io::pipe().or_explain("netslice", "create a pipe")?;
        let monitor = PolicyMonitor {
            changes,
            iptables: iptables::read().ok(),
            next_poll: Instant::now(),
            closed,
        };
        Ok((monitor, PolicyMonitorGuard(guard)))
    }

    /// Returns true when the policy may have changed, and false once the guard is gone.
    pub fn wait(&mut self) -> bool {
        self.wait_or(None, None) != PolicyEvent::Closed
    }

    /// Like [`wait`](Self::wait), and also returns when `mirror` needs an update. With `retries`
    /// it returns within half a second in any case.
    pub fn wait_with(&mut self, mirror: &Mirror, retries: bool) -> PolicyEvent {
        let retry_at = retries.then(|| Instant::now() + POLL_INTERVAL);
        self.wait_or(mirror.changes(), retry_at.or(mirror.next_expiry()))
    }

    fn wait_or(&mut self, other: Option<BorrowedFd<'_>>, deadline: Option<Instant>) -> PolicyEvent {
        let own = [self.closed.as_fd()].into_iter().chain(self.changes.iter().map(AsFd::as_fd));
        let descriptors: Vec<_> = own.chain(other).map(|fd| (fd, PollFlags::IN)).collect();
        loop {
            let until = deadline.map_or(self.next_poll, |deadline| deadline.min(self.next_poll));
            let ready =
                local::wait(&descriptors, Some(until.saturating_duration_since(Instant::now())));
            if ready == Some(0) {
                return PolicyEvent::Closed;
            }
            // Every socket is drained. The messages of other subsystems have other types than the
            // harmless ones of nftables, so they all count.
            let mut was_notified = false;
            for changes in &self.changes {
                was_notified |= changes.take_any(nftables::changes_rules);
            }
            if was_notified || self.next_poll <= Instant::now() {
                self.next_poll = Instant::now() + POLL_INTERVAL;
                let before = std::mem::replace(&mut self.iptables, iptables::read().ok());
                if was_notified || before != self.iptables || self.iptables.is_none() {
                    return PolicyEvent::Changed;
                }
            }
            let is_due = deadline.is_some_and(|deadline| deadline <= Instant::now());
            if is_due || (other.is_some() && ready.is_some()) {
                return PolicyEvent::Elements;
            }
        }
    }
}
