//! The files of one writing port: opening, rotating and closing them.

use super::FileSpec;
use super::rotation::Rotation;
use crate::Time;
use crate::files::{self, Series};
use crate::port::Losses;
use netslice_wire::capture::{Format, Interface};
use std::fs::File;
use std::io::{self, Seek, Write};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

struct Current {
    file: File,
    /// Always the end of a whole record.
    len: u64,
    packets: u64,
    interfaces: usize,
}

pub struct Files {
    spec: FileSpec,
    format: Format,
    snap: u32,
    current: Option<Current>,
    /// Set when the first of the rotating files is opened.
    rotation: Option<Rotation>,
    /// When the current one has had its time.
    expires: Option<Instant>,
    pub interfaces: Vec<Arc<Interface>>,
    pub losses: Losses,
    /// Records that are in a file.
    pub written: u64,
}

impl Files {
    pub fn new(spec: FileSpec, format: Format, snap: u32) -> Self {
        Files {
            spec,
            format,
            snap,
            current: None,
            rotation: None,
            expires: None,
            interfaces: Vec::new(),
            losses: Losses::default(),
            written: 0,
        }
    }

    pub fn time_left(&self) -> Option<Duration> {
        self.expires.map(|expires| expires.saturating_duration_since(Instant::now()))
    }

    /// Opens the first file, or the next if the time has come.
    pub fn tick(&mut self) -> io::Result<()> {
        let expired = self.time_left() == Some(Duration::ZERO);
        if self.current.is_none() || expired {
            // Files that ended early leave the beat as it is.
            let beat = self
                .expires
                .filter(|beat| beat.elapsed() < self.spec.rotate_time.unwrap_or_default());
            self.expires = self
                .spec
                .rotate_time
                .and_then(|period| beat.unwrap_or_else(Instant::now).checked_add(period));
            self.open_next()?;
        }
        Ok(())
    }

    fn create_next(&mut self) -> io::Result<File> {
        if self.spec.is_standard_stream() {
            return io::stdout().as_fd().try_clone_to_owned().map(File::from);
        }
        if !self.spec.rotates() {
            return files::create_capture(&self.spec.path);
        }
        let rotation = match self.rotation.take() {
            Some(rotation) => rotation,
            None => Rotation::resume(Series::of_capture(&self.spec.path), self.spec.keep)?,
        };
        self.rotation.insert(rotation).create_next()
    }

    fn open_next(&mut self) -> io::Result<()> {
        self.close()?;
        let file = self.create_next()?;
        self.current = Some(Current { file, len: 0, packets: 0, interfaces: 0 });
        if self.interfaces.is_empty() {
            self.interfaces.push(Arc::default());
        }
        self.describe_interfaces()
    }

    /// Writes the interfaces that the current file does not have yet.
    fn describe_interfaces(&mut self) -> io::Result<()> {
        let Some(current) = &mut self.current else { return Ok(()) };
        let mut bytes = Vec::new();
        for (index, interface) in self.interfaces.iter().enumerate().skip(current.interfaces) {
            if index == 0 {
                self.format.start_with(interface, self.snap, &mut bytes);
            } else {
                self.format.describe(interface, self.snap, &mut bytes);
            }
        }
        current.interfaces = self.interfaces.len();
        current.append(&bytes, |_| 0).map_err(|(error, _)| error)
    }

    /// Writes `count` whole records.
    pub fn write(&mut self, mut records: &[u8], mut count: u64) -> io::Result<()> {
        self.tick()?;
        self.describe_interfaces()?;
        while let Some(current) = self.current.as_mut().filter(|_| count > 0) {
            let format = self.format;
            let room = self
                .spec
                .rotate_size
                .map(|most| most.get().saturating_sub(current.len + Format::STATISTICS_LEN as u64));
            let places = self.spec.rotate_count.map(|most| most.get() - current.packets);
            let (len, packets) = match (room.unwrap_or(u64::MAX), places.unwrap_or(u64::MAX)) {
                (room, places) if room >= records.len() as u64 && places >= count => {
                    (records.len(), count)
                }
                (room, places) => match whole_records(format, records, room as usize, places) {
                    // A record longer than a whole file still has to go somewhere.
                    (_, 0) if current.packets == 0 => whole_records(format, records, usize::MAX, 1),
                    fitting => fitting,
                },
            };
            let whole = |written| whole_records(format, records, written, u64::MAX);
            if let Err((error, kept)) = current.append(&records[..len], |written| whole(written).0)
            {
                self.written += whole(kept).1;
                return Err(error);
            }
            current.packets += packets;
            self.written += packets;
            records = &records[len..];
            count -= packets;
            if count > 0 {
                self.open_next()?;
            }
        }
        Ok(())
    }

    /// Ends the current file with the drop counts so far.
    pub fn close(&mut self) -> io::Result<()> {
        let Some(mut current) = self.current.take() else { return Ok(()) };
        let mut bytes = Vec::new();
        self.format.statistics(
            Time::now().as_nanos(),
            self.losses.missed,
            self.losses.dropped,
            &mut bytes,
        );
        current.append(&bytes, |_| 0).map_err(|(error, _)| error)
    }
}

impl Current {
    /// If not all can be written, keeps as much as `whole` says of what was, so that the file can
    /// still be read, and returns that with the error.
    fn append(
        &mut self,
        bytes: &[u8],
        whole: impl Fn(usize) -> usize,
    ) -> Result<(), (io::Error, usize)> {
        let mut written = 0;
        while written < bytes.len() {
            let error = match self.file.write(&bytes[written..]) {
                Ok(0) => io::ErrorKind::WriteZero.into(),
                Ok(more) => {
                    written += more;
                    continue;
                }
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                Err(error) => error,
            };
            // From where we are, since standard output may be appended to an older file.
            if let Some(end) = self.file.stream_position().ok().filter(|_| written > 0) {
                let _ = self.file.set_len(end.saturating_sub((written - whole(written)) as u64));
            }
            return Err((error, whole(written)));
        }
        self.len += written as u64;
        Ok(())
    }
}

/// The length and number of the first `records` that fit `room` bytes and `places` packets.
fn whole_records(format: Format, records: &[u8], room: usize, places: u64) -> (usize, u64) {
    let mut len = 0;
    let mut count = 0;
    while let Some(next) =
        format.record_len(&records[len..]).filter(|next| len + next <= room && count < places)
    {
        len += next;
        count += 1;
    }
    (len, count)
}
