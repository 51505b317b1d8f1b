//! Changes of a tunnel's outer addresses that start at our end.
//!
//! The peer follows an authentic packet to its source. So a few keepalives go out from a new
//! address, and traffic resumes in both directions even if we have no data to send.

use super::{Peer, PollContext};
use crate::gateway::Path;
use crate::gateway::messages::Notification;
use std::net::IpAddr;
use std::time::Duration;

/// There are several, since the first may go out before the new link works.
const ANNOUNCEMENTS: u8 = 8;
const ANNOUNCEMENT_INTERVAL: Duration = Duration::from_millis(200);

impl Peer {
    /// Takes a new path from the site file or DNS. `None` leaves the path in use as it is.
    pub fn configure_path(&mut self, path: Option<Path>) {
        self.configured = path;
        if let Some(path) = path {
            if self.path.is_some_and(|old| old.local != path.local) {
                self.set_local_address(Some(path.local));
            }
            self.path = Some(path);
        }
    }

    /// Sends from `address` from now on. `None` says that the host has lost the one in use.
    pub fn set_local_address(&mut self, address: Option<IpAddr>) {
        self.lacks_address = address.is_none();
        let Some(address) = address else { return };
        if self.path.is_some_and(|path| path.local != address) {
            self.announcements_left = ANNOUNCEMENTS;
        }
        for path in self.path.iter_mut().chain(&mut self.configured) {
            if path.local.is_ipv4() == address.is_ipv4() {
                path.local = address;
            }
        }
    }

    pub(super) fn announce_address(&mut self, context: &mut PollContext<'_>) {
        if self.announcements_left > 0
            && self.sending.is_some()
            && context.now >= self.next_announcement
        {
            self.announcements_left -= 1;
            self.next_announcement = context.now + ANNOUNCEMENT_INTERVAL;
            // A NAT keepalive would not do, since it is not authentic.
            self.notify(if self.is_manual() { 0 } else { Notification::ACK_REQUEST }, 0, context);
        }
    }
}
