//! `pcap:`, which reads or writes a capture file. A thread of its own does the I/O, and trades
//! chunks of records with the slices, so neither a slow disk nor a silent pipe blocks them.

mod annotations;
mod files;
mod interfaces;
mod read;
mod rotation;
mod scan;
mod write;

pub use read::PcapReader;
pub use write::{CaptureQueue, PcapWriter};

use crate::files::FileUse;
use netslice_wire::capture::Format;
use std::num::NonZero;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::sync::atomic::AtomicU32;
use std::time::Duration;

/// What a slice has lost so far, for a capture file to record.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Losses {
    pub missed: u64,
    pub dropped: u64,
}

impl Losses {
    fn plus(self, more: Losses) -> Losses {
        Losses { missed: self.missed + more.missed, dropped: self.dropped + more.dropped }
    }
}

/// The options of a `pcap:` port.
#[derive(Clone, Debug, Default)]
pub struct FileSpec {
    pub path: PathBuf,
    pub write: bool,
    /// How many times to read the file. Zero repeats it without end.
    pub loops: Option<u64>,
    pub format: Option<Format>,
    pub snap: Option<usize>,
    pub rotate_size: Option<NonZero<u64>>,
    pub rotate_count: Option<NonZero<u64>>,
    pub rotate_time: Option<Duration>,
    pub keep: Option<NonZero<u64>>,
}

impl FileSpec {
    pub fn is_standard_stream(&self) -> bool {
        self.path == Path::new("-")
    }

    fn rotates(&self) -> bool {
        self.rotate_size.is_some() || self.rotate_count.is_some() || self.rotate_time.is_some()
    }

    pub fn has_options_for_writing(&self) -> bool {
        self.rotates() || self.format.is_some() || self.snap.is_some() || self.keep.is_some()
    }

    /// The file or files of the port that is called `label`.
    pub fn file_use(&self, label: &str) -> FileUse {
        match (self.write, self.is_standard_stream()) {
            (false, true) => FileUse::read(label, "/dev/stdin"),
            (false, false) => FileUse::read(label, &self.path),
            (true, true) => FileUse::standard_output(label),
            (true, false) if self.rotates() => FileUse::rotated_capture(label, &self.path),
            (true, false) => FileUse::written(label, &self.path),
        }
    }
}

/// What the summary shows of a file that is being read.
#[derive(Debug, Default)]
pub struct FileStatus {
    /// The share that has been read, in millionths, if the length is known.
    pub progress: OnceLock<AtomicU32>,
    pub warning: OnceLock<String>,
}
