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

/// The file that is being written.
struct OpenFile {
    file: File,
    /// The length so far, which is always the end of a whole record.
    len: u64,
    packets: u64,
    interfaces: usize,
}

/// The writer thread's state.
pub struct Files {
    spec: FileSpec,
    format: Format,
    snap: u32,
    current: Option<OpenFile>,
    /// Set when the first of the rotating files is opened.
    rotation: Option<Rotation>,
    /// When the current file is due to be rotated.
    expires: Option<Instant>,
    pub interfaces: Vec<Arc<Interface>>,
    pub losses: Losses,
    /// How many records have reached a file.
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
            // The period runs from the last deadline, so that rotations do not drift.
            self.expires = self.spec.rotate_time.and_then(|period| {
                let last_deadline = self.expires.filter(|deadline| deadline.elapsed() < period);
                last_deadline.unwrap_or_else(Instant::now).checked_add(period)
            });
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
        self.current = Some(OpenFile { file, len: 0, packets: 0, interfaces: 0 });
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
        while count > 0
            && let Some(current) = &mut self.current
        {
            let format = self.format;
            let room = self
                .spec
                .rotate_size
                .map(|most| most.get().saturating_sub(current.len + Format::STATISTICS_LEN as u64));
            let max_packets = self.spec.rotate_count.map(|most| most.get() - current.packets);
            let (len, packets) = match (room.unwrap_or(u64::MAX), max_packets.unwrap_or(u64::MAX)) {
                (room, max_packets) if room >= records.len() as u64 && max_packets >= count => {
                    (records.len(), count)
                }
                (room, max_packets) => {
                    match whole_records(format, records, room as usize, max_packets) {
                        // A record longer than a whole file still has to go somewhere.
                        (_, 0) if current.packets == 0 => {
                            whole_records(format, records, usize::MAX, 1)
                        }
                        fitting => fitting,
                    }
                }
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

impl OpenFile {
    /// Appends `bytes`. If only some are written, the file is cut back to the `whole` records among
    /// those, so that it can still be read. The error comes with the length that was kept.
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
            // The cut is relative to our position, since standard output may be appended to an
            // older file.
            if written > 0
                && let Ok(end) = self.file.stream_position()
            {
                let _ = self.file.set_len(end.saturating_sub((written - whole(written)) as u64));
            }
            return Err((error, whole(written)));
        }
        self.len += written as u64;
        Ok(())
    }
}

/// The length and number of the first `records` that fit `room` bytes and `max_packets` packets.
fn whole_records(format: Format, records: &[u8], room: usize, max_packets: u64) -> (usize, u64) {
    let mut len = 0;
    let mut count = 0;
    while let Some(next) =
        format.record_len(&records[len..]).filter(|next| len + next <= room && count < max_packets)
    {
        len += next;
        count += 1;
    }
    (len, count)
}
