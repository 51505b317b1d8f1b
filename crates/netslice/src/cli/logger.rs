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

/// Whether the terminal shows the live rate, which the next line has to overwrite.
static SHOWS_RATE: AtomicBool = AtomicBool::new(false);
const ERASE_LINE: &str = "\r\x1b[K";

/// Whether lines get a timestamp. The journal adds its own, and a terminal needs none.
static NEEDS_TIME: LazyLock<bool> = LazyLock::new(|| !io::stderr().is_terminal() && !is_journal());

/// Whether standard error is the systemd journal. See `$JOURNAL_STREAM` in systemd.exec(5). A child
/// inherits the variable even if it is redirected, so the inode is compared.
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
        STDERR.send_or_drop(as_lines(with_time(format_args!("{label}{}", record.args()))));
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

/// Prints panics through the queue of standard error. The default hook writes directly, and would
/// hang its thread if the stream is blocked.
#[doc(hidden)]
pub fn log_panics() {
    std::panic::set_hook(Box::new(|panic| {
        let backtrace = Backtrace::capture();
        match backtrace.status() {
            BacktraceStatus::Captured => print_line(format_args!("{panic}\n{backtrace}")),
            _ => print_line(panic),
        }
        flush();
    }));
}

/// Puts a timestamp before each line, unless the reader is a terminal or the journal.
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

/// Prints a line that is not a log event, such as `ready` or a part of the summary, to standard
/// error. This never blocks.
#[doc(hidden)]
pub fn print_line(line: impl Display) {
    STDERR.send(as_lines(line));
}

/// Waits until standard error has been written, unless it is blocked.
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
