//! Writes alerts to standard output, a file or syslog, on a thread of its own.

use super::Requests;
use super::rotation::rotate;
use crate::ids::{Alerts, Ids, Settings};
use netslice::files::{self, FileUse};
use netslice::{Error, Result};
use rustix::fs::{Access, AtFlags, CWD, accessat};
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::net::UnixDatagram;
use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

/// Quotes in strings are escaped, so a packet cannot put this into another event.
const EVE_ALERT: &[u8] = br#""event_type":"alert""#;

/// The facility `auth`, and the severity `warning` (RFC 3164 §4.1).
const SYSLOG_HEADER: &[u8] = b"<36>netslice: ";
/// How long the thread waits for alerts before it looks at its [`Requests`] again.
const POLL_INTERVAL: Duration = Duration::from_millis(20);

/// Refuses an output that could not be opened. Creates nothing.
pub fn check(settings: &Settings) -> Result<()> {
    let file = settings.alert_file();
    let is_ordinary_file = file.is_some_and(|path| !path.exists() || path.is_file());
    if settings.rotate_size.is_some() && !is_ordinary_file {
        return Err(Error::new("--rotate-size", "the alerts do not go to an ordinary file"));
    }
    let may_write = |path: &Path| Ok(accessat(CWD, path, Access::WRITE_OK, AtFlags::EACCESS)?);
    let outcome = match file {
        Some(path) if path.is_dir() => Err(io::ErrorKind::IsADirectory.into()),
        Some(path) if path.exists() => may_write(path),
        Some(path) => may_write(&path.with_file_name(".")),
        None => Destination::open(settings).map(drop),
    };
    outcome.map_err(|error| explain(settings, "open it", &error))
}

/// The file that alerts are written to, or `None` for syslog.
pub fn file_use(settings: &Settings) -> Option<FileUse> {
    let label = |path: &Path| format!("--alerts {}", path.display());
    match settings.alert_file() {
        Some(path) if settings.rotate_size.is_some() => {
            Some(FileUse::rotated_log(label(path), path))
        }
        Some(path) => Some(FileUse::written(label(path), path)),
        None if settings.syslog.is_some() => None,
        None => Some(FileUse::standard_output("the alerts on standard output")),
    }
}

fn explain(settings: &Settings, action: &str, error: &io::Error) -> Error {
    let path = settings.alert_file().or(settings.syslog.as_deref());
    Error::io(path.unwrap_or("standard output".as_ref()).display(), action, error)
}

enum Destination {
    StandardOutput,
    File { file: File, size: u64 },
    Syslog(UnixDatagram),
}

impl Destination {
    fn open(settings: &Settings) -> io::Result<Self> {
        if let Some(path) = settings.alert_file() {
            let file = files::open_log(path)?;
            let size = file.metadata()?.len();
            Ok(Destination::File { file, size })
        } else if let Some(path) = &settings.syslog {
            let socket = UnixDatagram::unbound()?;
            socket.connect(path)?;
            Ok(Destination::Syslog(socket))
        } else {
            Ok(Destination::StandardOutput)
        }
    }
}

/// What the writer has done by the end of a run.
pub struct Written {
    pub alerts: u64,
    pub first_error: Option<Error>,
}

/// The state of the thread that writes alerts.
pub struct AlertWriter {
    settings: Settings,
    destination: Destination,
    alerts_written: u64,
}

impl AlertWriter {
    pub fn open(settings: &Settings) -> Result<Self> {
        check(settings)?;
        let destination =
            Destination::open(settings).map_err(|error| explain(settings, "open it", &error))?;
        Ok(AlertWriter { settings: settings.clone(), destination, alerts_written: 0 })
    }

    fn reopen(&mut self) -> io::Result<()> {
        self.destination = Destination::open(&self.settings)?;
        Ok(())
    }

    /// Writes as many whole lines as one write can take, and returns their length. If the file has
    /// no room for a line, rotates it and returns 0.
    fn write_some(&mut self, lines: &[u8]) -> io::Result<usize> {
        let first_len = memchr::memchr(b'\n', lines).map_or(lines.len(), |at| at + 1);
        match &mut self.destination {
            Destination::StandardOutput => {
                io::stdout().lock().write_all(lines)?;
                Ok(lines.len())
            }
            Destination::Syslog(socket) => {
                socket.send(&[SYSLOG_HEADER, lines[..first_len].trim_ascii_end()].concat())?;
                Ok(first_len)
            }
            Destination::File { file, size } => {
                let room = self.settings.rotate_size.unwrap_or(u64::MAX).saturating_sub(*size);
                let fitting = &lines[..room.min(lines.len() as u64) as usize];
                let len = match memchr::memrchr(b'\n', fitting) {
                    Some(at) => at + 1,
                    // A line that is longer than the limit gets a file of its own.
                    None if *size == 0 => first_len,
                    None => {
                        self.rotate()?;
                        return Ok(0);
                    }
                };
                if let Err(error) = file.write_all(&lines[..len]) {
                    // Half a line would spoil the next one too.
                    let _ = file.metadata().and_then(|now| file.set_len(now.len().min(*size)));
                    return Err(error);
                }
                *size += len as u64;
                Ok(len)
            }
        }
    }

    fn rotate(&mut self) -> io::Result<()> {
        if let Some(path) = self.settings.alert_file() {
            rotate(path, self.settings.keep)?;
        }
        self.reopen()
    }

    fn write(&mut self, mut lines: &[u8]) -> io::Result<()> {
        while !lines.is_empty() {
            let len = match self.write_some(lines) {
                // The syslog daemon may have been restarted.
                Err(_) if self.settings.syslog.is_some() => {
                    self.reopen()?;
                    self.write_some(lines)?
                }
                outcome => outcome?,
            };
            let mark: &[u8] = if self.settings.events.is_empty() { b"\n" } else { EVE_ALERT };
            self.alerts_written += memchr::memmem::find_iter(&lines[..len], mark).count() as u64;
            lines = &lines[len..];
        }
        Ok(())
    }

    /// Writes alerts until it is told to stop and none are left. A failure does not end the run,
    /// because inline traffic depends on the detector.
    pub fn run(mut self, ids: &Ids, alerts: &Alerts, requests: &Requests) -> Written {
        let mut first_error = None;
        let mut is_failing = false;
        loop {
            let is_stopping = requests.stop.load(Relaxed);
            let timeout = if is_stopping { Duration::ZERO } else { POLL_INTERVAL };
            let outcome = if requests.reopen_log.swap(false, Relaxed) {
                Some(self.reopen())
            } else {
                alerts.take(timeout, |lines| self.write(lines))
            };
            match outcome {
                None if is_stopping => return Written { alerts: self.alerts_written, first_error },
                Some(Ok(())) if is_failing => {
                    is_failing = false;
                    ids.set_log_error(None);
                    log::info!("alerts can be written again");
                }
                Some(Err(error)) if !is_failing => {
                    is_failing = true;
                    let error = explain(&self.settings, "write alerts", &error);
                    ids.set_log_error(Some(error.clone()));
                    log::warn!("{error}");
                    first_error.get_or_insert(error);
                }
                _ => {}
            }
        }
    }
}
