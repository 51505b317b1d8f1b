//! Reading single keys from the terminal.

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::termios::{self, LocalModes, OptionalActions, Termios};
use std::io::stdin;
use std::time::Duration;

/// While this exists, keys arrive without a newline and are not echoed.
pub struct Keyboard {
    original: Termios,
}

impl Keyboard {
    /// Returns `None` unless the program is in the foreground of a terminal.
    pub fn take() -> Option<Self> {
        termios::tcgetpgrp(stdin()).ok().filter(|&group| group == rustix::process::getpgrp())?;
        let original = termios::tcgetattr(stdin()).ok()?;
        let mut raw = original.clone();
        raw.local_modes.remove(LocalModes::ICANON | LocalModes::ECHO);
        termios::tcsetattr(stdin(), OptionalActions::Now, &raw).ok()?;
        Some(Keyboard { original })
    }

    /// Waits up to `timeout` for a key, and returns whether it was `q` or the terminal has gone.
    pub fn says_quit(&self, timeout: Duration) -> bool {
        let input = stdin();
        let timeout = Timespec::try_from(timeout).ok();
        if poll(&mut [PollFd::new(&input, PollFlags::IN)], timeout.as_ref()) != Ok(1) {
            return false;
        }
        let mut key = [0];
        rustix::io::read(&input, &mut key) != Ok(1) || key.eq_ignore_ascii_case(b"q")
    }
}

impl Drop for Keyboard {
    fn drop(&mut self) {
        let _ = termios::tcsetattr(stdin(), OptionalActions::Now, &self.original);
    }
}
