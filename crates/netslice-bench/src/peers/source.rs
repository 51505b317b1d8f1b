//! Programs in C, which are carried as source and compiled when they are first needed.

use super::{LIBPCAP_VERSION, Version, ask_versions};
use crate::Rig;
use crate::programs::pinned;
use netslice_cli::bench::installed_library;
use netslice_lab::{Namespace, Process};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{fs, io};

pub struct Source {
    name: &'static str,
    text: &'static str,
    link_flags: &'static [&'static str],
    /// The libraries whose versions the program prints for `--version`.
    versions: &'static [Version],
    /// What the report says if the program does not compile.
    pub if_missing: &'static str,
}

pub const PCAP_FORWARDER: Source = Source {
    name: "pcap_forward",
    text: include_str!("pcap_forward.c"),
    link_flags: &["-lpcap"],
    versions: &[LIBPCAP_VERSION],
    if_missing: "needs a C compiler and libpcap's headers",
};

pub const RAW_SENDER: Source = Source {
    name: "raw_send",
    text: include_str!("raw_send.c"),
    link_flags: &[],
    versions: &[],
    if_missing: "needs a C compiler",
};

pub const OPENSSL_CBC: Source = Source {
    name: "openssl_cbc",
    text: include_str!("openssl_cbc.c"),
    link_flags: &["-lcrypto"],
    versions: &[Version { of: "OpenSSL", after: "OpenSSL " }],
    if_missing: "needs a C compiler and the headers of OpenSSL 3",
};

pub const SOCKET_FORWARDER: Source = Source {
    name: "socket",
    text: include_str!("../../../../examples/c/socket.c"),
    link_flags: LIBNETSLICE,
    versions: &[],
    if_missing: "needs a C compiler and libnetslice",
};

pub const ZERO_COPY_FORWARDER: Source = Source {
    name: "zero_copy",
    text: include_str!("../../../../examples/c/zero_copy.c"),
    ..SOCKET_FORWARDER
};

/// Not a peer, but the library that gives DPDK transparent huge pages.
pub const DPDK_THP: Source = Source {
    name: "dpdk_thp",
    text: include_str!("dpdk_thp.c"),
    link_flags: &["-shared", "-fPIC"],
    ..RAW_SENDER
};

const LIBNETSLICE: &[&str] = &["-pthread", "-l:libnetslice.so.0"];

/// Puts the header into `folder`, and a link to the library that was built or installed with this
/// program.
fn provide_libnetslice(folder: &Path) -> io::Result<()> {
    fs::write(folder.join("netslice.h"), include_str!("../../../netslice-c/include/netslice.h"))?;
    let link = folder.join("libnetslice.so.0");
    if link.is_symlink() {
        return Ok(());
    }
    let built = std::env::current_exe()?.with_file_name("libnetslice_c.so");
    std::os::unix::fs::symlink(installed_library("libnetslice.so.0").unwrap_or(built), link)
}

impl Source {
    /// Compiles the program unless that has been done, and returns its path.
    pub fn build(&self, rig: &Rig) -> io::Result<PathBuf> {
        let program = rig.folder().join(self.name);
        if program.exists() {
            return Ok(program);
        }
        let source = program.with_extension("c");
        fs::write(&source, self.text)?;
        let mut compiler = Command::new("cc");
        if self.link_flags == LIBNETSLICE {
            provide_libnetslice(rig.folder())?;
            for flag in ["-I", "-L", "-Wl,-rpath,"] {
                compiler.arg(format!("{flag}{}", rig.folder().display()));
            }
        }
        compiler.args(["-O2", "-o"]).args([&program, &source]).args(self.link_flags);
        Process::spawn(&mut compiler)?.wait()?.success()?;
        Ok(program)
    }

    /// Starts the program on the CPU under test, and waits until it is ready.
    pub fn start(
        &self,
        rig: &Rig,
        namespace: Option<&Namespace>,
        arguments: &[&str],
    ) -> io::Result<Process> {
        Process::spawn(pinned(namespace, &[rig.cpu], self.build(rig)?).args(arguments))?.ready()
    }

    pub fn versions(&self, rig: &Rig) -> Vec<(&'static str, String)> {
        match self.build(rig) {
            Ok(program) => ask_versions(rig, &program, "--version", self.versions),
            Err(_) => Vec::new(),
        }
    }
}
