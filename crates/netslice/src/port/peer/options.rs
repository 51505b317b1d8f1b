//! The options of the ports in shared memory, and of `share=`.

use crate::sys::users;
use crate::units;
use std::path::PathBuf;

/// The parsed options. `docs/pipes.md` describes each.
#[derive(Clone, Debug, Default)]
pub struct PeerSpec {
    pub is_client: bool,
    pub id: u32,
    pub secret: String,
    pub queues: Option<usize>,
    /// Whether a memif server maps memory that the client could shrink.
    pub trusted: bool,
    /// Whether a channel's frames are spread round-robin, and not by flow.
    pub round_robin: bool,
    /// Whether a channel sends to the holder's stages, and not out of the shared port.
    pub inner: bool,
    /// Who may be at the other end, besides our own user and root.
    pub users: Vec<u32>,
    pub share: Option<PathBuf>,
    pub share_mode: Option<u32>,
    pub share_group: Option<u32>,
    pub share_users: Vec<u32>,
}

impl PeerSpec {
    /// The options that every kind of port takes.
    pub const SHARING: [&str; 4] = ["share", "share-mode", "share-group", "share-user"];
    pub const MAX_QUEUES: usize = 255;
    pub const MAX_RING: usize = 1 << 14;

    /// Sets one option. `switch` is the value read as on or off. The error says what to use
    /// instead.
    pub fn set(
        &mut self,
        key: &str,
        value: &str,
        switch: Option<bool>,
    ) -> Result<(), &'static str> {
        let word = value.to_lowercase();
        let number = units::count(value).ok();
        match (key, word.as_str()) {
            ("role", "server" | "client") => self.is_client = word == "client",
            ("role", _) => return Err("server or client"),
            ("spread", "flow") => self.round_robin = false,
            ("spread", "unordered" | "round-robin") => self.round_robin = true,
            ("spread", _) => return Err("flow or round-robin"),
            ("id", _) => self.id = number.and_then(|id| id.try_into().ok()).ok_or("a number")?,
            ("secret", _) if value.len() < 24 => self.secret = value.into(),
            ("secret", _) => return Err("at most 23 bytes"),
            ("queues", _) => {
                let queues = number.filter(|queues| (1..=Self::MAX_QUEUES as u64).contains(queues));
                self.queues = Some(queues.ok_or("1 to 255")? as usize);
            }
            ("trusted", _) => self.trusted = switch.ok_or("on or off")?,
            ("inner", _) => self.inner = switch.ok_or("on or off")?,
            ("user", _) => self.users.push(users::user_id(value).ok_or("a user that exists")?),
            ("share", "" | "on") => return Err("the path of a socket"),
            ("share", _) => self.share = Some(value.into()),
            ("share-mode", _) => {
                let mode = u32::from_str_radix(value, 8).ok().filter(|&mode| mode <= 0o777);
                self.share_mode = Some(mode.ok_or("an octal mode, such as 660")?);
            }
            ("share-group", _) => {
                self.share_group = Some(users::group_id(value).ok_or("a group that exists")?)
            }
            _ => self.share_users.push(users::user_id(value).ok_or("a user that exists")?),
        }
        Ok(())
    }

    pub fn restricts_sharing(&self) -> bool {
        self.share_mode.is_some() || self.share_group.is_some() || !self.share_users.is_empty()
    }
}
