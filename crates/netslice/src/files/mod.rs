//! The files that a run reads and writes: reading text files, and checking that no output
//! overwrites an input or another output.

mod identity;
mod run_folder;
mod series;
mod text;

pub use identity::{FileUse, check_distinct};
#[doc(hidden)]
pub use run_folder::run_folder;
pub(crate) use series::Series;
pub use text::{decode_text, read_text};

use rustix::fs::{FlockOperation, flock};
use rustix::io::Errno;
use std::fs::{File, Permissions};
use std::io;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::Path;

/// A capture holds other people's traffic, so only its owner may read it.
const CAPTURE_MODE: u32 = 0o600;
/// Logs are group-readable, as in `/var/log`, so that a log shipper can read them.
const LOG_MODE: u32 = 0o640;
const WORLD_ACCESS: u32 = 0o007;

/// Opens `path` for a new capture, which is not world-readable even if it replaces a file that was.
/// Fails, and changes nothing, while another process is writing a capture there.
#[doc(hidden)]
pub fn create_capture(path: &Path) -> io::Result<File> {
    let mut options = File::options();
    let file = options.write(true).create(true).truncate(false).mode(CAPTURE_MODE).open(path)?;
    let metadata = file.metadata()?;
    if !metadata.is_file() {
        return Ok(file);
    }
    lock(&file)?;
    // This fails for another user's file, whose owner has then chosen who may read it.
    let mode = metadata.permissions().mode() & !WORLD_ACCESS;
    let _ = file.set_permissions(Permissions::from_mode(mode));
    file.set_len(0)?;
    Ok(file)
}

/// Like [`create_capture`], but it fails if the file exists.
pub(crate) fn create_new_capture(path: &Path) -> io::Result<File> {
    let file = File::options().write(true).create_new(true).mode(CAPTURE_MODE).open(path)?;
    lock(&file)?;
    Ok(file)
}

/// Takes an advisory lock on a capture until it is closed. A file system without locks is not an
/// error.
pub(crate) fn lock(file: &File) -> io::Result<()> {
    match flock(file, FlockOperation::NonBlockingLockExclusive) {
        Err(Errno::WOULDBLOCK) => Err(io::Error::other("another program is writing this file")),
        _ => Ok(()),
    }
}

/// Opens a log to append to. A new one is not world-readable, and an old one keeps its mode.
#[doc(hidden)]
pub fn open_log(path: &Path) -> io::Result<File> {
    File::options().append(true).create(true).mode(LOG_MODE).open(path)
}

/// The folder that `path` is in.
pub(crate) fn folder_of(path: &Path) -> &Path {
    match path.parent() {
        Some(folder) if !folder.as_os_str().is_empty() => folder,
        _ => Path::new("."),
    }
}
