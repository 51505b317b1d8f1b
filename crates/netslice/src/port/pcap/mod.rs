//! `pcap:`, which reads or writes a capture file. A thread of its own does the I/O, and trades
//! chunks of records with the slices, so neither a slow disk nor a silent pipe blocks them.

mod files;
mod read;
mod scan;
mod write;

pub use read::Reading;
pub use write::Writing;

use netslice_wire::capture::Format;
use std::num::NonZero;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::sync::atomic::AtomicU32;
use std::time::Duration;

/// The options of a `pcap:` port.
#[derive(Clone, Debug, Default)]
pub struct FileSpec {
    pub path: PathBuf,
    pub write: bool,
    /// Zero is without end.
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

    /// Whether writing this could overwrite or delete `other`.
    pub fn endangers(&self, other: &FileSpec) -> bool {
        let stem = other
            .path
            .canonicalize()
            .ok()
            .and_then(|path| Some(path.file_stem()?.to_str()?.to_owned()));
        let number = stem.and_then(|stem| stem.rsplit_once('_')?.1.parse().ok()).unwrap_or(1);
        let written =
            FileSpec { path: files::Files::path(self, number), ..self.clone() }.identity();
        self.write
            && (other.write && self.path == other.path
                || written.is_some() && written == other.identity())
    }

    /// What tells whether two names are one file.
    fn identity(&self) -> Option<(u64, u64)> {
        let standard = if self.write { "/dev/stdout" } else { "/dev/stdin" };
        let path = if self.is_standard_stream() { Path::new(standard) } else { &self.path };
        path.metadata().ok().filter(|file| file.is_file()).map(|file| (file.dev(), file.ino()))
    }
}

/// What the summary shows of a file that is being read.
#[derive(Debug, Default)]
pub struct FileStatus {
    /// In millionths, where the length is known.
    pub progress: OnceLock<AtomicU32>,
    pub warning: OnceLock<String>,
}
