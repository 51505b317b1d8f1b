//! Keeps two runs from having the same `--name`, by which `ctl` would reach the wrong one.

use super::Instance;
use crate::base::error::OrExplain;
use crate::files::run_folder;
use crate::{Error, ErrorKind, Result};
use rustix::fs::{FlockOperation, flock};
use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

/// A lock on a run's name, held until this is dropped or the process ends.
pub struct NameLock {
    path: PathBuf,
    _locked: File,
}

impl NameLock {
    /// Locks `name`. Returns `None` if there is no run folder, since there are then no control
    /// sockets either.
    pub fn take(name: &str) -> Result<Option<Self>> {
        let Ok(folder) = run_folder() else { return Ok(None) };
        let in_use = |holder: String| {
            Error::new(format!("--name {name}"), format!("{holder} has that name"))
                .with_kind(ErrorKind::Busy)
                .fix("stop it, or choose another")
        };
        if let Some(other) = Instance::all()?.iter().find(|other| other.name == name) {
            return Err(in_use(format!("process {}", other.process)));
        }
        // A run that is still opening its ports has no socket yet.
        let path = folder.join(format!("{name}.lock"));
        loop {
            let file = File::create(&path).or_explain(path.display(), "create it")?;
            if flock(&file, FlockOperation::NonBlockingLockExclusive).is_err() {
                return Err(in_use("another run".into()));
            }
            // The previous holder may have removed the file since it was opened.
            if file.metadata().or_explain(path.display(), "look at it")?.nlink() > 0 {
                return Ok(Some(NameLock { path, _locked: file }));
            }
        }
    }
}

impl Drop for NameLock {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(&self.path);
    }
}
