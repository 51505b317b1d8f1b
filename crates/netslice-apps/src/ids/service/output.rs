//! Writing alerts to standard output, a file or syslog, on a thread of its own.

use super::rotation::rotate;
use netslice::files::{self, FileUse};
use netslice::{Error, Result, graph, units};
use netslice_apps::ids::{Alerts, Format, Ids};
use rustix::fs::{Access, AtFlags, CWD, accessat};
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::net::UnixDatagram;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

/// The facility `auth`, and the severity `warning` (RFC 3164 §4.1).
const SYSLOG_HEADER: &[u8] = b"<36>netslice: ";
const LOOK: Duration = Duration::from_millis(20);

#[derive(Clone, Copy, clap::ValueEnum)]
enum Style {
    /// JSON lines, as in Suricata's eve.json
    #[value(alias = "json")]
    Eve,
    /// One line of text
    #[value(alias = "fast")]
    Text,
}

#[derive(clap::Args)]
pub struct Output {
    /// Append alerts to this file, which SIGHUP opens again [default: standard output]
    #[arg(long, value_name = "FILE")]
    alerts: Option<PathBuf>,

    /// Send alerts to syslog, or with --syslog=SOCKET to that one
    #[arg(long, value_name = "SOCKET", conflicts_with = "alerts", num_args = 0..=1, require_equals = true, default_missing_value = "/dev/log")]
    syslog: Option<PathBuf>,

    /// [default: eve with --alerts, else text]
    #[arg(long, value_enum)]
    format: Option<Style>,

    /// Rename the file to FILE.1, and so on, before it passes this size
    #[arg(long, value_name = "SIZE", requires = "alerts", value_parser = units::bytes)]
    rotate_size: Option<u64>,

    /// How many renamed files to keep [default: all]
    #[arg(long, value_name = "N", requires = "rotate_size", value_parser = clap::value_parser!(u32).range(1..))]
    keep: Option<u32>,
}

impl Output {
    pub fn read(keys: &mut graph::Settings) -> Result<Self> {
        let style = |text: &str| {
            clap::ValueEnum::from_str(text, true).map_err(|_| {
                Error::new(format!("`{text}`"), "that is no format").fix("use eve or text")
            })
        };
        let output = Output {
            alerts: keys.path("alerts")?,
            syslog: keys.path("syslog")?,
            format: keys.get_with("format", style)?,
            rotate_size: keys.get_with("rotate_size", units::bytes)?,
            keep: keys.get("keep")?.map(std::num::NonZero::<u32>::get),
        };
        if output.alerts.is_some() && output.syslog.is_some() {
            Err(Error::new("alerts and syslog", "both are set").fix("keep one"))
        } else {
            Ok(output)
        }
    }

    pub fn format(&self) -> Format {
        match (self.format, &self.alerts) {
            (Some(Style::Eve), _) | (None, Some(_)) => Format::Eve,
            _ => Format::Text,
        }
    }

    fn file(&self) -> Option<&Path> {
        self.alerts.as_deref().filter(|path| *path != Path::new("-"))
    }

    /// Refuses what opening it would, and creates nothing.
    pub fn check(&self) -> Result<()> {
        if self.rotate_size.is_some()
            && self.file().is_none_or(|path| path.exists() && !path.is_file())
        {
            return Err(Error::new("--rotate-size", "the alerts do not go to an ordinary file"));
        }
        let may_write = |path: &Path| Ok(accessat(CWD, path, Access::WRITE_OK, AtFlags::EACCESS)?);
        let outcome = match self.file() {
            Some(path) if path.is_dir() => Err(io::ErrorKind::IsADirectory.into()),
            Some(path) if path.exists() => may_write(path),
            Some(path) => may_write(&path.with_file_name(".")),
            None => connect(self).map(drop),
        };
        outcome.map_err(|error| self.failure("open it", &error))
    }

    /// `None` for syslog.
    pub fn file_use(&self) -> Option<FileUse> {
        let label = |path: &Path| format!("--alerts {}", path.display());
        match self.file() {
            Some(path) if self.rotate_size.is_some() => {
                Some(FileUse::rotated_log(label(path), path))
            }
            Some(path) => Some(FileUse::written(label(path), path)),
            None if self.syslog.is_some() => None,
            None => Some(FileUse::standard_output("the alerts on standard output")),
        }
    }

    fn failure(&self, action: &str, error: &io::Error) -> Error {
        Error::io(
            self.file().or(self.syslog.as_deref()).unwrap_or("standard output".as_ref()).display(),
            action,
            error,
        )
    }
}

enum Sink {
    Standard,
    /// With its size.
    File(File, u64),
    Syslog(UnixDatagram),
}

pub struct Scribe {
    output: Output,
    sink: Sink,
    written: u64,
}

fn connect(output: &Output) -> io::Result<Sink> {
    if let Some(path) = output.file() {
        let file = files::open_log(path)?;
        let size = file.metadata()?.len();
        Ok(Sink::File(file, size))
    } else if let Some(path) = &output.syslog {
        UnixDatagram::unbound()
            .and_then(|socket| socket.connect(path).map(|()| Sink::Syslog(socket)))
    } else {
        Ok(Sink::Standard)
    }
}

impl Scribe {
    pub fn open(output: Output) -> Result<Self> {
        output.check()?;
        let sink = connect(&output).map_err(|error| output.failure("open it", &error))?;
        Ok(Scribe { output, sink, written: 0 })
    }

    /// Writes as many whole lines as go together, and returns their length.
    fn write_some(&mut self, lines: &[u8]) -> io::Result<usize> {
        let first = memchr::memchr(b'\n', lines).map_or(lines.len(), |at| at + 1);
        match &mut self.sink {
            Sink::Standard => io::stdout().lock().write_all(lines).map(|()| lines.len()),
            Sink::Syslog(socket) => socket
                .send(&[SYSLOG_HEADER, lines[..first].trim_ascii_end()].concat())
                .map(|_| first),
            Sink::File(file, size) => {
                let room = self
                    .output
                    .rotate_size
                    .unwrap_or(u64::MAX)
                    .saturating_sub(*size)
                    .min(lines.len() as u64);
                let Some(len) = memchr::memrchr(b'\n', &lines[..room as usize])
                    .map(|at| at + 1)
                    .or((*size == 0).then_some(first))
                else {
                    self.output.file().map_or(Ok(()), |path| rotate(path, self.output.keep))?;
                    self.sink = connect(&self.output)?;
                    return Ok(0);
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

    fn write(&mut self, mut lines: &[u8]) -> io::Result<()> {
        while !lines.is_empty() {
            // The daemon may have been restarted.
            let len = match self.write_some(lines) {
                Err(_) if self.output.syslog.is_some() => connect(&self.output)
                    .map(|sink| self.sink = sink)
                    .and_then(|()| self.write_some(lines))?,
                outcome => outcome?,
            };
            self.written += memchr::memchr_iter(b'\n', &lines[..len]).count() as u64;
            lines = &lines[len..];
        }
        Ok(())
    }

    /// A failure does not end the run, since traffic may depend on it. Returns the lines written, and
    /// the first failure.
    pub fn run(
        mut self,
        ids: &Ids,
        alerts: &Alerts,
        [reopen, stopping]: [&AtomicBool; 2],
    ) -> (u64, Result<()>) {
        let mut outcome = Ok(());
        let mut is_failing = false;
        loop {
            let is_last = stopping.load(Relaxed);
            let reopened = reopen
                .swap(false, Relaxed)
                .then(|| connect(&self.output).map(|sink| self.sink = sink));
            match reopened.or_else(|| {
                alerts.take(if is_last { Duration::ZERO } else { LOOK }, |lines| self.write(lines))
            }) {
                None if is_last => return (self.written, outcome),
                None => {}
                Some(Ok(())) if is_failing => {
                    is_failing = false;
                    ids.set_log_error(None);
                    log::info!("alerts can be written again");
                }
                Some(Ok(())) => {}
                Some(Err(error)) => {
                    let error = self.output.failure("write alerts", &error);
                    if !std::mem::replace(&mut is_failing, true) {
                        ids.set_log_error(Some(error.clone()));
                        log::warn!("{error}");
                    }
                    outcome = outcome.and(Err(error));
                }
            }
        }
    }
}
