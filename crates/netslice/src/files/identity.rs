//! Whether one input or output of a run would overwrite another, however their names are spelt.

use super::{Series, folder_of};
use crate::{Error, Result};
use std::fmt::Display;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

/// The most symbolic links that Linux follows in one path.
const MAX_LINKS: usize = 40;

const STANDARD_OUTPUT: &str = "/dev/stdout";

/// A device and an inode.
type Inode = (u64, u64);

/// A file that a run reads or writes, for [`check_distinct`].
#[derive(Clone, Debug)]
pub struct FileUse {
    /// The name that errors use for the file.
    label: String,
    is_written: bool,
    path: Option<PathBuf>,
    /// The numbered files of an output that is rotated.
    series: Option<Series>,
}

impl FileUse {
    /// An input.
    pub fn read(label: impl Display, path: impl Into<PathBuf>) -> Self {
        let label = label.to_string();
        FileUse { label, is_written: false, path: Some(path.into()), series: None }
    }

    /// An output, which need not exist yet.
    pub fn written(label: impl Display, path: impl Into<PathBuf>) -> Self {
        FileUse { is_written: true, ..Self::read(label, path) }
    }

    /// The file or pipe that standard output is connected to.
    pub fn standard_output(label: impl Display) -> Self {
        Self::written(label, STANDARD_OUTPUT)
    }

    /// An output that is renamed to `PATH.1`, `PATH.2` and so on.
    #[doc(hidden)]
    pub fn rotated_log(label: impl Display, path: &Path) -> Self {
        FileUse { series: Some(Series::of_log(path)), ..Self::written(label, path) }
    }

    pub(crate) fn rotated_capture(label: impl Display, path: &Path) -> Self {
        let series = Some(Series::of_capture(path));
        FileUse { label: label.to_string(), is_written: true, path: None, series }
    }

    /// Fails if the two uses share a file that at least one of them writes.
    pub(crate) fn check_beside(&self, other: &FileUse) -> Result<()> {
        if (self.is_written || other.is_written) && (self.covers(other) || other.covers(self)) {
            let cause = format!("it is the same file as {}", other.label);
            return Err(Error::new(&self.label, cause).fix("write to another"));
        }
        Ok(())
    }

    /// Whether `other`'s file, or the first of its series, is among this use's files.
    fn covers(&self, other: &FileUse) -> bool {
        let mut theirs: Vec<_> = other.path.iter().cloned().collect();
        theirs.extend(other.series.iter().map(|series| series.path(1)));
        theirs.iter().any(|path| {
            self.path.as_ref().is_some_and(|ours| is_same_file(ours, path))
                || self.series.as_ref().is_some_and(|ours| is_in_series(ours, path))
        })
    }
}

/// Refuses a run in which an output is also an input or another output.
pub fn check_distinct(files: &[FileUse]) -> Result<()> {
    for (index, file) in files.iter().enumerate() {
        for earlier in &files[..index] {
            file.check_beside(earlier)?;
        }
    }
    Ok(())
}

fn inode(path: &Path) -> Option<Inode> {
    path.metadata().ok().map(|metadata| (metadata.dev(), metadata.ino()))
}

/// The path at which opening `path` would create a file. The two differ for a dangling symbolic
/// link.
fn link_target(path: &Path) -> PathBuf {
    let mut path = path.to_owned();
    for _ in 0..MAX_LINKS {
        let Ok(target) = path.read_link() else { break };
        path = folder_of(&path).join(target);
    }
    path
}

fn is_same_folder(one: &Path, other: &Path) -> bool {
    inode(one).is_some() && inode(one) == inode(other)
}

fn is_same_file(one: &Path, other: &Path) -> bool {
    if one == other && one == Path::new(STANDARD_OUTPUT) {
        return true;
    }
    match one.metadata() {
        // A terminal or /dev/null stores nothing, and a socket has a stream for each direction.
        Ok(metadata) if !metadata.is_file() && !metadata.file_type().is_fifo() => false,
        Ok(_) => inode(one) == inode(other),
        Err(_) => {
            let one = link_target(one);
            let other = link_target(other);
            one.file_name() == other.file_name()
                && is_same_folder(folder_of(&one), folder_of(&other))
        }
    }
}

fn is_in_series(series: &Series, path: &Path) -> bool {
    let target = link_target(path);
    let has_its_name = target.file_name().is_some_and(|name| series.claims_name(name));
    if has_its_name && is_same_folder(&series.folder, folder_of(&target)) {
        return true;
    }
    let numbers = series.existing().unwrap_or_default();
    numbers.into_iter().any(|number| is_same_file(&series.path(number), path))
}
