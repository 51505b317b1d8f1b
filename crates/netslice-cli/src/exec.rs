//! `netslice exec`

use netslice::{Error, Result};
use rustix::fs::{MemfdFlags, memfd_create};
use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::IntoRawFd;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

const CARRIED: &[u8] = include_bytes!(netslice_artifact::shared_library!(netslice_pcap));
/// Above those that shell scripts take for themselves.
const FIRST_DESCRIPTOR: i32 = 100;

#[derive(clap::Args)]
pub struct Args {
    /// When a port closes, print its path and its packet account as JSON on standard error
    #[arg(long)]
    summary: bool,

    /// A program that uses libpcap, and its arguments
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
    words: Vec<OsString>,
}

/// Whether only root and our own user can change what `path` leads to, links aside.
fn is_trusted(path: &Path) -> bool {
    const OTHERS_WRITE: u32 = 0o022;
    const STICKY: u32 = 0o1000;
    let user = rustix::process::geteuid().as_raw();
    path.ancestors().enumerate().all(|(depth, part)| {
        let Ok(about) = part.symlink_metadata() else { return false };
        // In a sticky folder others cannot replace a folder of ours, but could add a link to a file.
        let protects_entries = depth > 1 && about.mode() & STICKY != 0;
        let is_closed = about.is_symlink() || about.mode() & OTHERS_WRITE == 0 || protects_entries;
        [0, user].contains(&about.uid()) && is_closed
    })
}

/// A library of this installation, such as `PREFIX/lib/NAME`, unless another user could have put
/// it there.
pub fn installed(name: &str) -> Option<PathBuf> {
    let prefix = std::env::current_exe().ok()?.parent()?.parent()?.to_owned();
    let folders = ["lib", "lib64", &format!("lib/{}-linux-gnu", std::env::consts::ARCH)];
    folders.iter().find_map(|folder| {
        let path = prefix.join(folder).join(name);
        let real = path.canonicalize().ok()?;
        (real.is_file() && is_trusted(&path) && is_trusted(&real)).then_some(real)
    })
}

/// Puts the carried library in memory that the program inherits.
fn unpack() -> io::Result<PathBuf> {
    let mut file = File::from(memfd_create("libnetslice-pcap.so", MemfdFlags::CLOEXEC)?);
    file.write_all(CARRIED)?;
    let kept = rustix::io::fcntl_dupfd_cloexec(&file, FIRST_DESCRIPTOR)?;
    rustix::io::fcntl_setfd(&kept, rustix::io::FdFlags::empty())?;
    Ok(format!("/proc/self/fd/{}", kept.into_raw_fd()).into())
}

/// Whether running it changes our privileges, which makes the loader ignore us.
fn gains_privilege(program: &Path) -> bool {
    let folders =
        std::env::var_os("PATH").filter(|_| program.components().count() == 1).unwrap_or_default();
    let mut paths = std::env::split_paths(&folders).map(|folder| folder.join(program));
    let Some((about, path)) = paths.find_map(|path| Some((path.metadata().ok()?, path))) else {
        return false;
    };
    let user = rustix::process::getuid();
    let group = rustix::process::getgid();
    let has_capabilities =
        rustix::fs::getxattr(&path, "security.capability", &mut [0u8; 64][..]).is_ok();
    about.mode() & 0o4000 != 0 && about.uid() != user.as_raw()
        || about.mode() & 0o2000 != 0 && about.gid() != group.as_raw()
        || has_capabilities && !user.is_root()
}

pub fn run(Args { summary, words }: Args) -> Result<()> {
    let Some((program, arguments)) = words.split_first() else { return Ok(()) };
    if gains_privilege(program.as_ref()) {
        status!(
            "warning: {}: it has privileges of its own, so it will not load our library; run it as root, or run a copy",
            program.display()
        );
    }
    // The loader splits its list at both of these.
    let is_plain = |path: &PathBuf| !path.to_string_lossy().contains([' ', ':']);
    let library = installed("libnetslice-pcap.so").filter(is_plain).map_or_else(unpack, Ok);
    let library = library.map_err(|error| Error::io("exec", "unpack the library", &error))?;
    // Last, since a sanitizer's runtime has to be first.
    let earlier = std::env::var_os("LD_PRELOAD").filter(|earlier| !earlier.is_empty());
    let preloads: Vec<_> = earlier.into_iter().chain([library.into()]).collect();
    let mut command = Command::new(program);
    command.args(arguments).env("LD_PRELOAD", preloads.join(":".as_ref()));
    command.envs(summary.then_some(("NETSLICE_SUMMARY", "1")));
    Err(Error::io(program.display(), "run it", &command.exec()))
}
