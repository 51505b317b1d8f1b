//! Writes the library's messages to standard error.
//!
//! The program's own threads call these functions, some with a lock of the drop-in held, and the
//! program may have forked. So there is no writer thread, and a line is lost if standard error has
//! no room for it in time.

use log::{Level, LevelFilter, Log, Metadata, Record};
use std::ffi::c_int;
use std::fmt::Display;

/// How long a summary may wait for room. It is written only once, so it is worth a wait.
const SUMMARY_TIMEOUT_MS: c_int = 1000;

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

/// Reports a fault that the program's call has no way to return. This never blocks.
pub fn warn(cause: impl Display) {
    write(&format!("netslice: {}\n", netslice::printable(cause)), 0);
}

/// Writes a port's summary.
pub fn summary(json: impl Display) {
    write(&format!("{json}\n"), SUMMARY_TIMEOUT_MS);
}

struct Logger;

impl Log for Logger {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.level() <= Level::Warn && metadata.target().starts_with("netslice")
    }

    fn log(&self, record: &Record<'_>) {
        if self.enabled(record.metadata()) {
            warn(record.args());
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
