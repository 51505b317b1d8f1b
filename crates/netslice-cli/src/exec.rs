//! `netslice exec`

use netslice::{Error, PortSpec, Result};
use rustix::fs::{MemfdFlags, memfd_create};
use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::IntoRawFd;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

/// The libpcap shim, for when no installed copy can be used.
const EMBEDDED_LIBRARY: &[u8] = include_bytes!(netslice_artifact::shared_library!(netslice_pcap));
/// The library's descriptor lies above those that shell scripts use.
const FIRST_DESCRIPTOR: i32 = 100;

#[derive(clap::Args)]
pub struct Args {
    /// When a port closes, print its path and its packet account as JSON on standard error
    #[arg(long)]
    summary: bool,

    /// Open this port when the program names that device, such as eth0=xdp:eth0; may be repeated
    #[arg(long = "port", value_name = "NAME=PORT", value_parser = alias)]
    aliases: Vec<(String, String)>,

    /// A program that uses libpcap, and its arguments
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
    words: Vec<OsString>,
}

fn alias(text: &str) -> Result<(String, String)> {
    const LONGEST_NAME: usize = 15;
    let is_name = |name: &str| {
        (1..=LONGEST_NAME).contains(&name.len()) && !name.contains([':', ',', '/', ' '])
    };
    let Some((name, port)) =
        text.split_once('=').filter(|(name, _)| is_name(name) && !text.contains('\n'))
    else {
        return Err(Error::new(format!("`{text}`"), "that is no device name with a port")
            .fix("write it like eth0=xdp:eth0"));
    };
    port.parse::<PortSpec>()?;
    Ok((name.into(), port.into()))
}

/// Whether only root and our own user can change what `path` leads to, links aside.
fn is_trusted(path: &Path) -> bool {
    const OTHERS_WRITE: u32 = 0o022;
    const STICKY: u32 = 0o1000;
    let user = rustix::process::geteuid().as_raw();
    path.ancestors().enumerate().all(|(depth, part)| {
        let Ok(metadata) = part.symlink_metadata() else { return false };
        // In a sticky folder others cannot replace a folder of ours, but could add a link to a file.
        let protects_entries = depth > 1 && metadata.mode() & STICKY != 0;
        let is_closed =
            metadata.is_symlink() || metadata.mode() & OTHERS_WRITE == 0 || protects_entries;
        [0, user].contains(&metadata.uid()) && is_closed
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

/// Writes the embedded library to a memfd that the program inherits.
fn unpack() -> io::Result<PathBuf> {
    let mut file = File::from(memfd_create("libnetslice-pcap.so", MemfdFlags::CLOEXEC)?);
    file.write_all(EMBEDDED_LIBRARY)?;
    let kept = rustix::io::fcntl_dupfd_cloexec(&file, FIRST_DESCRIPTOR)?;
    rustix::io::fcntl_setfd(&kept, rustix::io::FdFlags::empty())?;
    Ok(format!("/proc/self/fd/{}", kept.into_raw_fd()).into())
}

/// Whether a program is setuid or setgid or has capabilities, so that the loader ignores `LD_PRELOAD`.
fn gains_privilege(program: &Path) -> bool {
    let is_bare_name = program.components().count() == 1;
    let folders =
        if is_bare_name { std::env::var_os("PATH").unwrap_or_default() } else { OsString::new() };
    let mut paths = std::env::split_paths(&folders).map(|folder| folder.join(program));
    let Some((metadata, path)) = paths.find_map(|path| Some((path.metadata().ok()?, path))) else {
        return false;
    };
    let user = rustix::process::getuid();
    let group = rustix::process::getgid();
    let has_capabilities =
        rustix::fs::getxattr(&path, "security.capability", &mut [0u8; 64][..]).is_ok();
    let changes_user = metadata.mode() & 0o4000 != 0 && metadata.uid() != user.as_raw();
    let changes_group = metadata.mode() & 0o2000 != 0 && metadata.gid() != group.as_raw();
    changes_user || changes_group || (has_capabilities && !user.is_root())
}

pub fn run(Args { summary, aliases, words }: Args) -> Result<()> {
    let Some((program, arguments)) = words.split_first() else { return Ok(()) };
    if gains_privilege(program.as_ref()) {
        status!(
            "warning: {}: it has privileges of its own, so it will not load our library; run it as root, or run a copy",
            program.display()
        );
    }
    // The loader splits `LD_PRELOAD` at spaces and colons.
    let is_plain = |path: &PathBuf| !path.to_string_lossy().contains([' ', ':']);
    let library = installed("libnetslice-pcap.so").filter(is_plain).map_or_else(unpack, Ok);
    let library = library.map_err(|error| Error::io("exec", "unpack the library", &error))?;
    // Our library goes last, since a sanitizer's runtime has to be first.
    let earlier = std::env::var_os("LD_PRELOAD").filter(|earlier| !earlier.is_empty());
    let preloads: Vec<_> = earlier.into_iter().chain([library.into()]).collect();
    let mut command = Command::new(program);
    command.args(arguments).env("LD_PRELOAD", preloads.join(":".as_ref()));
    let mut lines = BTreeMap::new();
    for (name, port) in &aliases {
        if lines.insert(name, format!("{name}={port}\n")).is_some() {
            return Err(Error::new(format!("--port {name}"), "it is given twice").fix("keep one"));
        }
    }
    if !lines.is_empty() {
        command.env("NETSLICE_PORTS", lines.into_values().collect::<String>());
    }
    // Without this, scapy has packet sockets of its own.
    if std::env::var_os("SCAPY_USE_LIBPCAP").is_none() {
        command.env("SCAPY_USE_LIBPCAP", "yes");
    }
    if summary {
        command.env("NETSLICE_SUMMARY", "1");
    }
    Err(Error::io(program.display(), "run it", &command.exec()))
}
