//! Python programs on netslice's module, on dpkt and on scapy.

use super::{Version, ask_versions};
use crate::programs::pinned;
use crate::{Rig, scratch};
use netslice_lab::{Namespace, Process};
use std::io;
use std::path::PathBuf;

const VERSIONS: [Version; 4] = [
    Version { of: "Python", after: "Python " },
    Version { of: "NumPy", after: "numpy " },
    Version { of: "dpkt", after: "dpkt " },
    Version { of: "scapy", after: "scapy " },
];

fn script(rig: &Rig) -> io::Result<PathBuf> {
    scratch::cached(rig, "python_loads.py", |path| {
        std::fs::write(path, include_str!("python_loads.py"))
    })
}

/// Starts the script on the CPU under test.
pub fn start(rig: &Rig, namespace: Option<&Namespace>, words: &[&str]) -> io::Result<Process> {
    Process::spawn(pinned(namespace, &[rig.cpu], "python3").arg(script(rig)?).args(words))
}

pub fn is_installed(rig: &Rig) -> bool {
    start(rig, None, &["--version"]).and_then(|it| it.wait()?.success()).is_ok()
}

pub fn versions(rig: &Rig) -> Vec<(&'static str, String)> {
    let script = script(rig).unwrap_or_default();
    ask_versions(rig, "python3".as_ref(), &format!("{} --version", script.display()), &VERSIONS)
}
