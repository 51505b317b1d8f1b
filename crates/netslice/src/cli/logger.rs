//! The tools' logger for the `log` facade, and everything else that they print to standard error.

use super::output::STDERR;
use crate::printable;
use log::{Level, LevelFilter, Log, Metadata, Record};
use std::backtrace::{Backtrace, BacktraceStatus};
use std::fmt::Display;
use std::io::{self, IsTerminal};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::SystemTime;

/// Whether the live rate is on the terminal, where the next line has to replace it.
static SHOWS_RATE: AtomicBool = AtomicBool::new(false);
const ERASE_LINE: &str = "\r\x1b[K";

/// The journal adds the time itself, and someone at a terminal knows it.
static NEEDS_TIME: LazyLock<bool> = LazyLock::new(|| !io::stderr().is_terminal() && !is_journal());

/// See `$JOURNAL_STREAM` in systemd.exec(5). Children inherit it even if they are redirected.
fn is_journal() -> bool {
    let Ok(stream) = rustix::fs::fstat(io::stderr()) else { return false };
    let identity = format!("{}:{}", stream.st_dev, stream.st_ino);
    std::env::var("JOURNAL_STREAM").is_ok_and(|journal| journal == identity)
}

struct Logger;

impl Log for Logger {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        // The netlink crates warn of each attribute that is newer than they are.
        !metadata.target().starts_with("netlink_")
    }

    fn log(&self, record: &Record<'_>) {
        if !self.enabled(record.metadata()) {
            return;
        }
        let label = match record.level() {
            Level::Error => "error: ",
            Level::Warn => "warning: ",
            _ => "",
        };
        STDERR.offer(as_lines(with_time(format_args!("{label}{}", record.args()))));
    }

    fn flush(&self) {
        flush();
    }
}

/// Sends the `log` facade to standard error, unless the program has installed a logger of its own.
/// With `quiet`, only warnings and errors go there. [`Flags::run`](super::Flags::run) does this itself.
pub fn start_log(quiet: bool) {
    static IS_OURS: LazyLock<bool> = LazyLock::new(|| log::set_logger(&Logger).is_ok());
    if *IS_OURS {
        log::set_max_level(if quiet { LevelFilter::Warn } else { LevelFilter::Info });
    }
}

/// The default hook writes to standard error itself, and would hang its thread if that is blocked.
#[doc(hidden)]
pub fn log_panics() {
    std::panic::set_hook(Box::new(|panic| {
        let backtrace = Backtrace::capture();
        match backtrace.status() {
            BacktraceStatus::Captured => say(format_args!("{panic}\n{backtrace}")),
            _ => say(panic),
        }
        flush();
    }));
}

/// Puts the time before each line, where the reader would not know it otherwise.
pub(super) fn with_time(text: impl Display) -> String {
    let text = text.to_string();
    if !*NEEDS_TIME {
        return text;
    }
    let time = humantime::format_rfc3339_millis(SystemTime::now().max(SystemTime::UNIX_EPOCH));
    text.lines().map(|line| format!("{time} {line}")).collect::<Vec<_>>().join("\n")
}

fn as_lines(text: impl Display) -> String {
    let erase = if SHOWS_RATE.swap(false, Relaxed) { ERASE_LINE } else { "" };
    format!("{erase}{}\n", printable(text))
}

/// Prints a line that is no event, such as `ready` or a part of the summary. It never blocks.
#[doc(hidden)]
pub fn say(line: impl Display) {
    STDERR.send(as_lines(line));
}

/// Waits for standard error to take what was printed, unless it is blocked.
#[doc(hidden)]
pub fn flush() {
    let _ = STDERR.flush(|| true);
}

/// Writes the live rate over the last one.
pub(super) fn show_rate(line: &str) {
    if STDERR.is_idle() {
        SHOWS_RATE.store(true, Relaxed);
        STDERR.send(format!("\r{line}\x1b[K"));
    }
}

pub(super) fn erase_rate() {
    if SHOWS_RATE.swap(false, Relaxed) {
        STDERR.send(ERASE_LINE.into());
    }
}
