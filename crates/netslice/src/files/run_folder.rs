//! The folder where a user's processes find each other: control sockets and pipes.

use crate::{Error, ErrorKind, Result};
use std::fs::DirBuilder;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

const VARIABLE: &str = "NETSLICE_RUN_DIR";

/// Returns the run folder, and creates it if necessary. Only this user may have write access, since
/// anyone who has it could impersonate a peer.
pub fn run_folder() -> Result<PathBuf> {
    let user = rustix::process::geteuid().as_raw();
    let create_and_check = |path: &Path| {
        let _ = DirBuilder::new().mode(0o700).create(path);
        let is_private = |metadata: std::fs::Metadata| {
            metadata.is_dir() && metadata.uid() == user && metadata.mode() & 0o022 == 0
        };
        path.symlink_metadata().is_ok_and(is_private)
    };
    let candidates: Vec<PathBuf> = match std::env::var_os(VARIABLE).filter(|path| !path.is_empty())
    {
        Some(path) => vec![path.into()],
        None if user == 0 => vec!["/run/netslice".into(), "/tmp/netslice-0".into()],
        None => vec![
            format!("/run/user/{user}/netslice").into(),
            format!("/tmp/netslice-{user}").into(),
        ],
    };
    candidates.iter().find(|path| create_and_check(path)).cloned().ok_or_else(|| {
        Error::new(candidates[0].display(), "it is not a folder that only this user can write to")
            .with_kind(ErrorKind::PermissionDenied)
            .fix(format!("set {VARIABLE} to one that is"))
    })
}
