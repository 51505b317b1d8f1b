//! The file that has a NAT's sessions while it is not running.

use crate::nat::snapshot::{Snapshot, Unreadable};
use netslice::{Error, Result};
use rustix::fs::{Access, FlockOperation, Mode, OFlags, flock};
use rustix::io::Errno;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

/// This is more than the largest tables need.
const MAX_FILE_BYTES: u64 = 4 << 30;
/// Enough of a file to tell whether it is a state file.
const HEADING_BYTES: u64 = 64;
const DEFAULT_PREFIX: &str = "nat-";
const DEFAULT_SUFFIX: &str = ".sessions";
/// A file of this age in the run folder is from a NAT that has not come back.
const ABANDONED_AFTER: Duration = Duration::from_secs(24 * 3600);

/// An open state file, which is locked against other NATs.
pub struct StateFile {
    path: PathBuf,
    locked: File,
}

/// The path in the run folder for the NAT that `key` stands for.
pub fn default_path(key: &str) -> Result<PathBuf> {
    let folder = netslice::files::run_folder()?;
    let path = folder.join(format!("{DEFAULT_PREFIX}{key}{DEFAULT_SUFFIX}"));
    for entry in fs::read_dir(&folder).into_iter().flatten().flatten() {
        if entry.path() != path && is_abandoned(&entry) {
            let _ = fs::remove_file(entry.path());
        }
    }
    Ok(path)
}

fn is_abandoned(entry: &fs::DirEntry) -> bool {
    let name = entry.file_name().display().to_string();
    let age = || entry.metadata().ok()?.modified().ok()?.elapsed().ok();
    name.starts_with(DEFAULT_PREFIX)
        && name.ends_with(DEFAULT_SUFFIX)
        && age().is_some_and(|age| age > ABANDONED_AFTER)
}

fn unusable(path: &Path, error: impl Into<io::Error>) -> Error {
    Error::io(path.display(), "keep the NAT's sessions there", &error.into())
}

/// A new file is private, since the sessions tell who talks to whom. A FIFO does not block.
fn open(path: &Path, flags: OFlags) -> io::Result<File> {
    let flags = flags | OFlags::CLOEXEC | OFlags::NONBLOCK;
    Ok(rustix::fs::open(path, flags, Mode::RUSR | Mode::WUSR)?.into())
}

impl StateFile {
    /// Refuses a path that a save could not write, or where it would destroy another kind of file.
    pub fn check(path: &Path) -> Result<()> {
        let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty());
        rustix::fs::access(folder.unwrap_or(Path::new(".")), Access::WRITE_OK)
            .map_err(|error| unusable(path, error))?;
        let Ok(metadata) = fs::metadata(path) else { return Ok(()) };
        if metadata.is_file() {
            let mut start = Vec::new();
            open(path, OFlags::RDONLY)
                .and_then(|file| file.take(HEADING_BYTES).read_to_end(&mut start))
                .map_err(|error| unusable(path, error))?;
            if Snapshot::decode(&start).err() != Some(Unreadable::Foreign) {
                return Ok(());
            }
        }
        Err(Error::new(path.display(), "it is not a state file of the NAT")
            .fix("delete it, name another with --state-file, or give --no-state-file"))
    }

    /// Locks the file, or creates an empty one.
    pub fn open(path: &Path) -> Result<Self> {
        Self::check(path)?;
        let locked =
            open(path, OFlags::RDWR | OFlags::CREATE).map_err(|error| unusable(path, error))?;
        if flock(&locked, FlockOperation::NonBlockingLockExclusive) == Err(Errno::WOULDBLOCK) {
            return Err(Error::new(path.display(), "another NAT keeps its sessions there")
                .fix("give each its own --state-file"));
        }
        // A save replaces the file that a symbolic link leads to, and not the link.
        let path = path.canonicalize().map_err(|error| unusable(path, error))?;
        Ok(StateFile { path, locked })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn read(&self) -> Result<Snapshot> {
        let mut bytes = Vec::new();
        let outcome = (&self.locked).take(MAX_FILE_BYTES).read_to_end(&mut bytes);
        outcome.map_err(|error| Error::io(self.path.display(), "read it", &error))?;
        Snapshot::decode(&bytes).map_err(|reason| {
            let cause = match reason {
                Unreadable::LaterVersion => "a later version of netslice wrote it",
                Unreadable::Damaged | Unreadable::Foreign => "it is damaged",
            };
            Error::new(self.path.display(), cause)
        })
    }

    /// Replaces the file atomically, or removes it if there is nothing to keep.
    pub fn save(self, snapshot: &Snapshot) -> Result<()> {
        if snapshot.is_empty() {
            let _ = fs::remove_file(&self.path);
            return Ok(());
        }
        let mut temporary = self.path.clone().into_os_string();
        temporary.push(".new");
        let _ = fs::remove_file(&temporary);
        let write = || {
            let mut file =
                open(temporary.as_ref(), OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL)?;
            file.write_all(&snapshot.encode())?;
            file.sync_all()?;
            fs::rename(&temporary, &self.path)
        };
        write().map_err(|error| {
            let _ = fs::remove_file(&temporary);
            Error::io(self.path.display(), "save the NAT's sessions there", &error)
        })
    }
}
