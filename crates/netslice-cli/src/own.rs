//! Running our own tools as child processes, for the demo and the benchmarks.

use netslice::Summary;
use netslice_lab::{Ended, Namespace, Process};
use std::{io, process::Command};

/// Starts `netslice ARGUMENTS --json`, inside `namespace` if there is one, and waits until it is ready.
pub fn start(namespace: Option<&Namespace>, arguments: &str) -> io::Result<Process> {
    let program = std::env::current_exe()?;
    let mut command =
        namespace.map_or_else(|| Command::new(&program), |inside| inside.command(&program));
    Process::spawn(command.args(arguments.split_whitespace()).args(["--json", "--quiet"]))?.ready()
}

/// The summary of a tool, which must have accounted for every packet.
pub fn summary(ended: Ended) -> io::Result<Summary> {
    let summary: Summary = serde_json::from_value(ended.json()?)?;
    if summary.account.balanced() {
        Ok(summary)
    } else {
        Err(io::Error::other(format!("the account does not close: {}", summary.account)))
    }
}
