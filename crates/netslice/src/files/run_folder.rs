//! The folder where a user's processes find each other: control sockets and pipes.

use crate::{Error, Result};
use std::fs::DirBuilder;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

const VARIABLE: &str = "NETSLICE_RUN_DIR";

/// Makes it if need be. Whoever could write there could stand in for a peer, so nobody else may.
pub fn run_folder() -> Result<PathBuf> {
    let user = rustix::process::geteuid().as_raw();
    let is_ours = |path: &Path| {
        let _ = DirBuilder::new().mode(0o700).create(path);
        let private = |about: std::fs::Metadata| {
            about.is_dir() && about.uid() == user && about.mode() & 0o022 == 0
        };
        path.symlink_metadata().is_ok_and(private)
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
    candidates.iter().find(|path| is_ours(path)).cloned().ok_or_else(|| {
        Error::new(candidates[0].display(), "it is not a folder that only this user can write to")
            .fix(format!("set {VARIABLE} to one that is"))
    })
}
