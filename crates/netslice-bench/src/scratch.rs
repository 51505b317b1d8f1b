//! Input files for the contenders, in the rig's scratch folder.

use crate::Rig;
use netslice::wire::Builder;
use netslice::wire::capture::{Format, LinkType, Record};
use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

/// The time between two packets of a [`udp_capture`].
pub const PACKET_GAP: Duration = Duration::from_micros(50);

/// Writes the file `name` afresh, and returns its path.
pub fn write_lines(
    rig: &Rig,
    name: &str,
    lines: impl IntoIterator<Item = String>,
) -> io::Result<PathBuf> {
    let path = rig.folder().join(name);
    let mut file = BufWriter::new(File::create(&path)?);
    for line in lines {
        writeln!(file, "{line}")?;
    }
    file.flush()?;
    Ok(path)
}

/// The path of the file `name`. `write` is called to make it, unless an earlier turn has done so.
pub fn cached(
    rig: &Rig,
    name: &str,
    write: impl FnOnce(&Path) -> io::Result<()>,
) -> io::Result<PathBuf> {
    let path = rig.folder().join(name);
    if !path.exists() {
        write(&path)?;
    }
    Ok(path)
}

/// Writes a pcap file of Ethernet frames.
pub struct CaptureWriter {
    file: File,
    buffer: Vec<u8>,
}

impl CaptureWriter {
    pub fn create(path: &Path) -> io::Result<Self> {
        let mut buffer = Vec::new();
        Format::Pcap.interface(LinkType::ETHERNET, 65_535, &mut buffer);
        Ok(CaptureWriter { file: File::create(path)?, buffer })
    }

    pub fn write(&mut self, unix_nanos: u64, frame: &[u8]) -> io::Result<()> {
        let mut record = Record::default();
        record.unix_nanos = unix_nanos;
        Format::Pcap.record(0, record, frame, &mut self.buffer);
        if self.buffer.len() > 1 << 20 {
            self.file.write_all(&self.buffer)?;
            self.buffer.clear();
        }
        Ok(())
    }

    /// Waits for the disk, so that write-back does not disturb the measurement that follows.
    pub fn finish(mut self) -> io::Result<()> {
        self.file.write_all(&self.buffer)?;
        self.file.sync_all()
    }
}

/// A pcap file of UDP packets. Each of `sizes` in turn goes to port 1000 and then to port 2000.
pub fn udp_capture(rig: &Rig, name: &str, packets: u64, sizes: &[usize]) -> io::Result<PathBuf> {
    cached(rig, name, |path| {
        let mut frames = Vec::new();
        for &size in sizes {
            for port in [1000, 2000] {
                let udp = Builder::udp(([198, 18, 0, 1], 1).into(), ([198, 19, 0, 1], port).into());
                frames.push(udp.min_len(size).build());
            }
        }
        let mut capture = CaptureWriter::create(path)?;
        for (number, frame) in (0..packets).zip(frames.iter().cycle()) {
            capture.write(1_000_000_000 + number * PACKET_GAP.as_nanos() as u64, frame)?;
        }
        capture.finish()
    })
}
