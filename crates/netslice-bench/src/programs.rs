//! Runs the shipped `netslice` program, this program and the peers as child processes.

use crate::Rig;
use netslice::Summary;
use netslice::slice::CpuSet;
use netslice_apps::gateway::PrivateKey;
use netslice_cli::bench::{PROGRAM_VARIABLE, sibling_program};
use netslice_lab::{Ended, Namespace, Process, Signal, Sites, wait_until};
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Instant;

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

pub fn cpu_list(cpus: &[usize]) -> String {
    cpus.iter().map(usize::to_string).collect::<Vec<_>>().join(",")
}

/// A [`command`] that stays on `cpus`.
pub fn pinned(namespace: Option<&Namespace>, cpus: &[usize], program: impl AsRef<Path>) -> Command {
    let mut command = command(namespace, "taskset");
    command.args(["-c", &cpu_list(cpus)]).arg(program.as_ref());
    command
}

/// Runs `work` on a thread of this process that is pinned to `cpu`.
pub fn on_pinned_thread<T: Send>(
    cpu: usize,
    work: impl FnOnce() -> io::Result<T> + Send,
) -> io::Result<T> {
    let pin_and_work = || {
        CpuSet::from_iter([cpu]).pin().map_err(io::Error::other)?;
        work()
    };
    let outcome = std::thread::scope(|scope| scope.spawn(pin_and_work).join());
    outcome.map_err(|_| io::Error::other("a thread panicked"))?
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

/// Waits for a tool's end, and returns the Mpps that it sent on all its ports together.
pub fn sent_rate(tool: Process) -> io::Result<f64> {
    let summary = summary(tool.wait()?)?;
    Ok(summary.account.sent as f64 / summary.seconds / 1e6)
}

/// Runs one of [`crate::loads`] in a process for each set of CPUs, all at once, with a slice on each
/// CPU. Returns the sum of `field` in their results.
pub fn run_load(rig: &Rig, load: &str, processes: &[&[usize]], field: &str) -> io::Result<f64> {
    let mut spawned = Vec::new();
    for cpus in processes {
        let arguments = format!(
            "bench-load {load} --slices {} --cpus {} --duration {:?}",
            cpus.len(),
            cpu_list(cpus),
            rig.window
        );
        let mut command = Command::new(std::env::current_exe()?);
        spawned.push(Process::spawn(command.args(arguments.split(' ')))?);
    }
    // The signal starts the measurement, so that all processes are measured over the same time.
    // The kernel takes some 20 s to list a set of a million addresses.
    let await_start = |process: Process| process.ready_after(std::time::Duration::from_secs(120));
    let mut ready = spawned.into_iter().map(await_start).collect::<io::Result<Vec<_>>>()?;
    for process in &mut ready {
        process.signal(Signal::INT)?;
    }
    let mut sum = 0.0;
    for process in ready {
        sum += process.wait()?.json()?[field].as_f64().unwrap_or(f64::NAN);
    }
    Ok(sum)
}

/// What a whole run of a program took.
pub struct Cost {
    pub seconds: f64,
    /// The peak of resident memory.
    pub peak_mebibytes: f64,
    pub ended: Ended,
}

/// Runs a program to its end, which must be a success.
pub fn cost(command: &mut Command) -> io::Result<Cost> {
    let started = Instant::now();
    let mut peak_kibibytes = 0;
    let mut process = Process::spawn(command)?;
    wait_until("the program to end", || {
        peak_kibibytes = process.status("VmHWM").unwrap_or(peak_kibibytes);
        process.has_ended()
    })?;
    Ok(Cost {
        seconds: started.elapsed().as_secs_f64(),
        peak_mebibytes: peak_kibibytes as f64 / 1024.0,
        ended: process.wait()?.success()?,
    })
}

/// A new private key for each end of a tunnel.
pub fn key_pair() -> netslice::Result<[PrivateKey; 2]> {
    Ok([PrivateKey::generate()?, PrivateKey::generate()?])
}

/// Starts a gateway at each site, and waits until the tunnel carries traffic. `wan` is the WAN's port,
/// `features` are further lines for the `[[tunnel]]` table, and `flags` are for each command line.
pub fn start_gateways(
    sites: &Sites,
    wan: &str,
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
        // With IKE, the first private key serves as the pre-shared key.
        let keying = match features.contains("[tunnel.ike]") {
            true => "psk_file = '0.key'".into(),
            false => format!("private_key_file = '{side}.key'\npeer_public_key = '{peer_key}'"),
        };
        let settings =
            format!("lan = 'lan'\nwan = '{wan}'\n[[tunnel]]\n{tunnel}{features}\n{keying}\n");
        let path = folder.path().join(format!("{side}.toml"));
        fs::write(&path, settings)?;
        let arguments = format!("gateway {} {flags}", path.display());
        gateways.push(start(Some(&sites.gateways[side]), &arguments)?);
    }
    sites.await_connectivity()?;
    Ok(gateways)
}
