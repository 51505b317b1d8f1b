//! Runs the shipped `netslice` program, and this one, as child processes.

use netslice::Summary;
use netslice_apps::gateway::PrivateKey;
use netslice_cli::bench::{PROGRAM_VARIABLE, sibling_program};
use netslice_lab::{Ended, Namespace, Process, Sites};
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

/// The `netslice` to measure: the one that started this program, or else the nearest.
pub fn netslice() -> io::Result<PathBuf> {
    if let Some(program) = std::env::var_os(PROGRAM_VARIABLE) {
        return Ok(program.into());
    }
    let program = sibling_program("netslice");
    if program.is_absolute() || netslice_lab::installed("netslice") {
        Ok(program)
    } else {
        Err(io::Error::other("it is neither beside netslice-bench nor on the PATH"))
    }
}

/// A command that runs in `namespace`, or where this process is if there is none.
pub fn command(namespace: Option<&Namespace>, program: impl AsRef<Path>) -> Command {
    match namespace {
        Some(namespace) => namespace.command(program.as_ref()),
        None => Command::new(program.as_ref()),
    }
}

/// Starts `netslice ARGUMENTS --json --quiet`, and waits until it is ready.
pub fn start(namespace: Option<&Namespace>, arguments: &str) -> io::Result<Process> {
    start_tool(command(namespace, netslice()?), arguments)
}

/// Starts a graph file that may use the types in [`crate::stages`], and waits until it is ready.
pub fn start_graph(namespace: Option<&Namespace>, file: &Path, flags: &str) -> io::Result<Process> {
    let mut command = command(namespace, std::env::current_exe()?);
    command.arg("bench-graph").arg(file);
    start_tool(command, flags)
}

fn start_tool(mut command: Command, arguments: &str) -> io::Result<Process> {
    command.args(arguments.split_whitespace()).args(["--json", "--quiet"]);
    Process::spawn(&mut command)?.ready()
}

/// The summary of a tool, which must have accounted for every packet.
pub fn summary(ended: Ended) -> io::Result<Summary> {
    let summary: Summary = serde_json::from_value(ended.json()?)?;
    if !summary.account.balanced() {
        return Err(io::Error::other(format!("the account does not close: {}", summary.account)));
    }
    Ok(summary)
}

/// A new private key for each end of a tunnel.
pub fn key_pair() -> netslice::Result<[PrivateKey; 2]> {
    Ok([PrivateKey::generate()?, PrivateKey::generate()?])
}

/// Starts a gateway at each site, and waits until the tunnel carries traffic. `features` are further
/// lines for the `[[tunnel]]` table, and `flags` are for each side's command line.
pub fn start_gateways(
    sites: &Sites,
    features: &str,
    flags: [String; 2],
) -> io::Result<Vec<Process>> {
    let folder = tempfile::tempdir()?;
    let keys = key_pair().map_err(io::Error::other)?;
    let mut gateways = Vec::new();
    for (side, flags) in flags.iter().enumerate() {
        let key_path = folder.path().join(format!("{side}.key"));
        let mut key_file =
            File::options().write(true).create_new(true).mode(0o600).open(key_path)?;
        key_file.write_all(keys[side].to_text().expose())?;

        let tunnel = sites.tunnel(side, 0);
        let peer_key = keys[1 - side].public();
        let settings = format!(
            "lan = 'lan'\nwan = 'wan'\n[[tunnel]]\n{tunnel}{features}\n\
             private_key_file = '{side}.key'\npeer_public_key = '{peer_key}'\n"
        );
        let path = folder.path().join(format!("{side}.toml"));
        fs::write(&path, settings)?;
        let arguments = format!("gateway {} {flags}", path.display());
        gateways.push(start(Some(&sites.gateways[side]), &arguments)?);
    }
    sites.await_connectivity()?;
    Ok(gateways)
}
