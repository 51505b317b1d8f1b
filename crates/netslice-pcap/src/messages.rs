//! What the library writes to standard error.
//!
//! The program's own threads call it, some with a lock of ours, and it may have forked. So there is
//! no writing thread, and a line is lost if standard error has no room for it in time.

use log::{Level, LevelFilter, Log, Metadata, Record};
use std::ffi::c_int;
use std::fmt::Display;

/// How long a line that is written only once may wait.
const LAST_WORDS_TIMEOUT_MS: c_int = 1000;

fn write(line: &str, timeout_ms: c_int) {
    // A pipe that polls as writable takes this much without blocking.
    for chunk in line.as_bytes().chunks(libc::PIPE_BUF) {
        let mut stderr =
            libc::pollfd { fd: libc::STDERR_FILENO, events: libc::POLLOUT, revents: 0 };
        // SAFETY: there is one entry, as the count says.
        unsafe { libc::poll(&mut stderr, 1, timeout_ms) };
        if stderr.revents != libc::POLLOUT {
            return;
        }
        // SAFETY: the pointer and the length are those of `chunk`.
        unsafe { libc::write(stderr.fd, chunk.as_ptr().cast(), chunk.len()) };
    }
}

/// Names a fault that the program's call has no way to return. It never waits.
pub fn complain(cause: impl Display) {
    write(&format!("netslice: {}\n", netslice::printable(cause)), 0);
}

/// Writes a port's summary.
pub fn summary(json: impl Display) {
    write(&format!("{json}\n"), LAST_WORDS_TIMEOUT_MS);
}

struct Logger;

impl Log for Logger {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.level() <= Level::Warn && metadata.target().starts_with("netslice")
    }

    fn log(&self, record: &Record<'_>) {
        if self.enabled(record.metadata()) {
            complain(record.args());
        }
    }

    fn flush(&self) {}
}

/// Shows the ports' warnings, such as that a peer was turned away.
pub fn start_log() {
    if log::set_logger(&Logger).is_ok() {
        log::set_max_level(LevelFilter::Warn);
    }
}
