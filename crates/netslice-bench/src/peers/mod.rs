//! The programs that netslice is measured against, and how to ask each for its version.

pub mod dpdk;
pub mod iperf;
pub mod python;
mod source;
pub mod vpn;

pub use source::*;

use crate::{Need, Rig};
use netslice_lab::Process;
use std::path::Path;
use std::process::Command;

/// A program that has to be installed.
pub struct Program {
    pub name: &'static str,
    /// The arguments that make the program print its version and end.
    version_arguments: &'static str,
    versions: &'static [Version],
}

/// Where a version stands in a program's output.
struct Version {
    /// What the report calls the peer.
    of: &'static str,
    /// The text just before the version.
    after: &'static str,
}

pub const TCPDUMP: Need = Need::Program(&Program {
    name: "tcpdump",
    version_arguments: "--version",
    versions: &[Version { of: "tcpdump", after: "tcpdump version " }, LIBPCAP_VERSION],
});

const LIBPCAP_VERSION: Version = Version { of: "libpcap", after: "libpcap version " };

pub const TCPREPLAY: Need = Need::Program(&Program {
    name: "tcpreplay",
    version_arguments: "--version",
    versions: &[Version { of: "tcpreplay", after: "tcpreplay version: " }],
});

pub const SURICATA: Need = Need::Program(&Program {
    name: "suricata",
    version_arguments: "-V",
    versions: &[Version { of: "Suricata", after: "Suricata version " }],
});

pub const ZSTD: Need = Need::Program(&Program {
    name: "zstd",
    version_arguments: "--version",
    versions: &[Version { of: "zstd", after: " v" }],
});

pub const IP: Need = Need::Program(&Program {
    name: "ip",
    version_arguments: "-Version",
    versions: &[Version { of: "iproute2", after: "iproute2-" }],
});

pub const NFT: Need = Need::Program(&Program::for_setup("nft"));
pub const ETHTOOL: Need = Need::Program(&Program::for_setup("ethtool"));

impl Program {
    /// A program that only sets a measurement up, so that its version does not matter.
    const fn for_setup(name: &'static str) -> Self {
        Program { name, version_arguments: "", versions: &[] }
    }

    pub fn versions(&self, rig: &Rig) -> Vec<(&'static str, String)> {
        ask_versions(rig, self.name.as_ref(), self.version_arguments, self.versions)
    }
}

/// Runs `program`, and finds each of `versions` in its output. The exit status is ignored, since
/// some programs fail after they have printed their help.
fn ask_versions(
    rig: &Rig,
    program: &Path,
    arguments: &str,
    versions: &[Version],
) -> Vec<(&'static str, String)> {
    if versions.is_empty() {
        return Vec::new();
    }
    let mut command = Command::new(program);
    command.args(arguments.split_whitespace()).env(dpdk::RUNTIME_FOLDER, rig.folder());
    let output = match Process::spawn(&mut command).and_then(Process::wait) {
        Ok(ended) => ended.stdout + &ended.stderr,
        Err(_) => String::new(),
    };
    let mut found = Vec::new();
    for version in versions {
        let word = word_after(&output, version.after).unwrap_or("unknown");
        found.push((version.of, word.trim_end_matches([',', '\'']).into()));
    }
    found
}

/// The first word after `label` in `text`.
pub fn word_after<'a>(text: &'a str, label: &str) -> Option<&'a str> {
    text.split_once(label)?.1.split_whitespace().next()
}

/// ring is linked into this program and cannot tell its version, so the lock file is asked.
pub fn ring_version() -> String {
    let lock_file = include_str!("../../../../Cargo.lock");
    let version = word_after(lock_file, "name = \"ring\"\nversion = ").unwrap_or("unknown");
    version.trim_matches('"').into()
}

/// The version of a Go program's main module, from the build information in the file. It names the
/// commit, which `--version` may not.
pub fn go_module_version(program: &str) -> String {
    const LABEL: &[u8] = b"\nmod\t";
    let find = || {
        let path = std::env::var_os("PATH")?;
        let bytes = std::env::split_paths(&path)
            .find_map(|folder| std::fs::read(folder.join(program)).ok())?;
        let at = bytes.windows(LABEL.len()).position(|window| window == LABEL)?;
        let version = bytes[at..].split(|&byte| byte == b'\t').nth(2)?;
        String::from_utf8(version.into()).ok()
    };
    find().unwrap_or_else(|| "unknown".into())
}
