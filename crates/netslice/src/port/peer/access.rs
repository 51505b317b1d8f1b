//! Which users may be at the other end of a port's socket.
//!
//! The kernel checks the mode of a socket's file. An abstract socket has no file, and any local
//! user can connect to it or take its name, so both ends check the peer's credentials.

use crate::sys::local::{self, Socket};
use std::path::Path;

const GROUP_WRITES: u32 = 0o020;
const OTHERS_WRITE: u32 = 0o002;

/// The rule for who may be at the other end of one socket.
pub struct Access<'a> {
    pub path: &'a Path,
    /// The user who opened the port.
    pub owner: u32,
    /// If any users are listed, only they, the owner and root are admitted.
    pub users: &'a [u32],
    /// The mode and group that the socket's file would have. They apply to an abstract socket.
    pub mode: u32,
    pub group: Option<u32>,
}

impl<'a> Access<'a> {
    /// The rule for an end without `share-mode`, which acts as if its mode were 600.
    pub fn private(path: &'a Path, owner: u32, users: &'a [u32]) -> Self {
        Access { path, owner, users, mode: 0o600, group: None }
    }

    /// Returns the peer's user, or why it is not admitted.
    pub fn admit(&self, peer: &Socket) -> Result<u32, String> {
        let user = peer.peer_user().map_err(|error| error.to_string())?;
        let is_admitted = if user == self.owner || user == 0 {
            true
        } else if !self.users.is_empty() {
            self.users.contains(&user)
        } else {
            !local::is_abstract(self.path) || self.mode_admits(peer)
        };
        if is_admitted { Ok(user) } else { Err(format!("user {user} is not allowed")) }
    }

    fn mode_admits(&self, peer: &Socket) -> bool {
        let group = self.group.unwrap_or_else(|| rustix::process::getegid().as_raw());
        let is_member = peer.peer_groups().is_ok_and(|groups| groups.contains(&group));
        let needed = if is_member { GROUP_WRITES } else { OTHERS_WRITE };
        self.mode & needed != 0
    }
}
