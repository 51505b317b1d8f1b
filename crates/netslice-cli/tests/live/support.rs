//! Helpers that most live tests use.

use netslice::port::Intake;
use netslice::wire::Builder;
use netslice::{Batch, Needs, Offloads, Options, PortSpec, Ports, Running, Slice, Stage, Summary};
use netslice_lab::{Ended, Namespace, Process, wait_until};
use std::io::{self, Write};
use std::process::Command;
use std::time::Duration;

pub type Test = Result<(), Box<dyn std::error::Error>>;

pub const NETSLICE: &str = env!("CARGO_BIN_EXE_netslice");

/// The benchmark program. Cargo builds it beside `netslice` for the tests of the whole workspace.
pub fn netslice_bench() -> std::path::PathBuf {
    let program = std::path::Path::new(NETSLICE).with_file_name("netslice-bench");
    assert!(program.exists(), "netslice-bench is not built; give `cargo test` --workspace");
    program
}

/// Ways to name a device, with `{}` for its name.
pub const BACKENDS: [&str; 3] = ["xdp:{}", "xdp:{},mode=generic", "packet:{}"];

/// Ends the test as skipped unless it runs as root with these programs. In CI that is a failure.
macro_rules! needs_root {
    ($($program:literal),*) => {
        if !crate::support::has_root_and(&[$($program),*]) {
            return Ok(());
        }
    };
}

pub fn has_root_and(programs: &[&str]) -> bool {
    if Namespace::new().is_err() {
        skip("root");
        return false;
    }
    if let Some(missing) = programs.iter().find(|program| !netslice_lab::installed(program)) {
        skip(missing);
        return false;
    }
    true
}

/// Says that the current test is skipped, or fails it in CI.
pub fn skip(lacking: &str) {
    let test = std::thread::current().name().unwrap_or_default().to_owned();
    assert!(std::env::var_os("CI").is_none(), "{test} needs {lacking}");
    // Not `eprintln!`, whose output is hidden for a test that passes.
    let _ = writeln!(io::stderr(), "SKIPPED {test}: it needs {lacking}");
}

pub fn port(backend: &str, device: &str) -> String {
    backend.replace("{}", device)
}

/// Starts `WRAPPER netslice ARGUMENTS`, which ends by itself within two minutes.
pub fn spawn_under(inside: &Namespace, wrapper: &str, arguments: &str) -> io::Result<Process> {
    let bound = if arguments.contains("--duration") { "" } else { "--duration 120s" };
    let arguments = format!("{arguments} --json {bound}");
    let mut words =
        wrapper.split_whitespace().chain([NETSLICE]).chain(arguments.split_whitespace());
    Process::spawn(inside.command(words.next().unwrap()).args(words))
}

pub fn start(inside: &Namespace, arguments: &str) -> io::Result<Process> {
    spawn_under(inside, "", arguments)?.ready()
}

pub fn bridge(middle: &Namespace, backend: &str) -> io::Result<Process> {
    start(middle, &format!("bridge {} {}", port(backend, "left"), port(backend, "right")))
}

/// Runs a tool to its own end.
pub fn run(inside: &Namespace, arguments: &str) -> io::Result<Summary> {
    summary(start(inside, arguments)?.wait()?)
}

/// Runs the binary without a device or a namespace.
pub fn run_plain(arguments: &str) -> io::Result<Ended> {
    Process::spawn(Command::new(NETSLICE).args(arguments.split_whitespace()))?.wait()
}

/// The message of a tool that must refuse.
pub fn refusal(ended: Ended) -> String {
    assert!(matches!(ended.status.code(), Some(1 | 2)), "{ended:?}");
    assert!(!ended.stderr.contains("os error") && !ended.stderr.contains("panicked"), "{ended:?}");
    ended.stderr
}

/// The summary of a tool whose account must close, with the pool whole.
pub fn summary(ended: Ended) -> io::Result<Summary> {
    let summary: Summary = serde_json::from_value(ended.json()?)?;
    assert!(summary.account.balanced() && summary.account.held == 0, "{}", summary.account);
    Ok(summary)
}

pub fn stop(tool: Process) -> io::Result<Summary> {
    summary(tool.stop()?)
}

#[track_caller]
pub fn assert_has(text: &str, expected: &str) {
    assert!(text.contains(expected), "no {expected:?} in {text:?}");
}

/// Waits until the kernel has counted `count` packets into `eth0` of `host`.
pub fn await_arrival(host: &Namespace, count: u64) -> io::Result<()> {
    let received = || host.counters("eth0").map_or(0, |counters| counters.received);
    let _ = wait_until("packets", || received() >= count);
    assert_eq!(received(), count);
    Ok(())
}

/// Stops a process with SIGSTOP, and waits until all its threads have stopped.
pub fn freeze(tool: &mut Process) -> io::Result<()> {
    tool.signal(netslice_lab::Signal::STOP)?;
    let stopped = |task: std::fs::DirEntry| {
        std::fs::read_to_string(task.path().join("status"))
            .is_ok_and(|text| text.contains("T (stopped)"))
    };
    let tasks = || std::fs::read_dir(format!("/proc/{}/task", tool.id()));
    wait_until("the process to stop", || tasks().is_ok_and(|tasks| tasks.flatten().all(stopped)))
}

/// The contents of `/proc/PID/task/TID/FILE` for the thread of a tool's first slice.
pub fn first_slice_proc_file(tool: &Process, file: &str) -> io::Result<String> {
    for thread in std::fs::read_dir(format!("/proc/{}/task", tool.id()))? {
        let folder = thread?.path();
        if std::fs::read_to_string(folder.join("comm")).is_ok_and(|name| name == "slice 0\n") {
            return std::fs::read_to_string(folder.join(file));
        }
    }
    Err(io::Error::other("the tool has no thread called `slice 0`"))
}

/// A pipe in which the next write blocks, for as long as its reader is kept.
pub fn full_pipe() -> io::Result<(io::PipeReader, io::PipeWriter)> {
    let (reader, writer) = io::pipe()?;
    rustix::io::ioctl_fionbio(&writer, true)?;
    while rustix::io::write(&writer, &[0; 4096]).is_ok() {}
    rustix::io::ioctl_fionbio(&writer, false)?;
    Ok((reader, writer))
}

/// A counter of the host's stack, such as `Udp` `InCsumErrors`, summed over IPv4 and IPv6.
pub fn snmp(host: &Namespace, group: &str, name: &str) -> io::Result<u64> {
    let table = host.proc_net("snmp")?;
    let mut rows = table.lines().filter(|row| row.starts_with(&format!("{group}:")));
    let names = rows.next().unwrap_or_default();
    let values = rows.next().unwrap_or_default();
    let mut counts: Vec<u64> = Vec::new();
    for (label, value) in names.split(' ').zip(values.split(' ')) {
        if label == name {
            counts.push(value.parse().unwrap());
        }
    }
    for row in host.proc_net("snmp6")?.lines() {
        if let Some((label, value)) = row.split_once(char::is_whitespace)
            && label == format!("{group}6{name}")
        {
            counts.push(value.trim().parse().unwrap());
        }
    }
    assert!(!counts.is_empty(), "the kernel has no counter {group} {name}");
    Ok(counts.iter().sum())
}

pub fn udp(from: &str, to: &str) -> Builder {
    Builder::udp(from.parse().unwrap(), to.parse().unwrap())
}

pub fn specs(names: &[&str]) -> Vec<PortSpec> {
    names.iter().map(|name| name.parse().unwrap()).collect()
}

pub fn options(slices: usize) -> Options {
    let mut options = Options::default();
    options.slices = Some(slices);
    options.duration = Some(Duration::from_secs(120));
    options
}

/// Runs a stage of the test's own between `left` and `right`.
pub fn run_stage<S: Stage>(
    middle: &Namespace,
    backend: &str,
    slices: usize,
    stage: impl FnMut(usize) -> S + Send + 'static,
) -> io::Result<Running<S>> {
    let ports = specs(&[&port(backend, "left"), &port(backend, "right")]);
    middle.run(|| netslice::start(&ports, &options(slices), stage).map_err(io::Error::other))
}

/// A port that the test itself sends and receives on.
pub struct Probe(pub Slice);

impl Probe {
    pub fn open(inside: &Namespace, port: &str, intake: Intake) -> io::Result<Self> {
        let needs = Needs::new().intake(intake).offloads(Offloads::SuperFrames);
        let open = || Ports::open(&specs(&[port]), &options(1), &needs)?.slice(0);
        inside.run(|| open().map(Probe).map_err(io::Error::other))
    }

    /// Sends on `eth0` of `host`, and sees all that arrives there.
    pub fn on(host: &Namespace) -> io::Result<Self> {
        Self::open(host, "packet:eth0", Intake::copies())
    }

    pub fn send(&mut self, bytes: &[u8]) {
        let mut batch = Batch::default();
        batch.push(self.0.context().create(bytes).unwrap());
        self.0.send(0, &mut batch);
    }

    pub fn send_all(&mut self, frames: &[Vec<u8>]) {
        for frame in frames {
            self.send(frame);
        }
    }

    /// Receives until `enough` holds for the frames so far.
    pub fn receive_until(
        &mut self,
        enough: impl Fn(&[Vec<u8>]) -> bool,
    ) -> io::Result<Vec<Vec<u8>>> {
        let mut frames = Vec::new();
        let mut batch = Batch::default();
        wait_until("frames", || {
            while self.0.receive(0, &mut batch).unwrap() > 0 {
                frames.extend(batch.drain().map(|frame| frame.to_vec()));
            }
            enough(&frames)
        })?;
        Ok(frames)
    }

    pub fn receive(&mut self, count: usize) -> io::Result<Vec<Vec<u8>>> {
        self.receive_until(|frames| frames.len() >= count)
    }
}

pub fn set_mtu(line: &netslice_lab::Line, mtu: usize) -> io::Result<()> {
    let ends =
        [(&line.a, "eth0"), (&line.middle, "left"), (&line.middle, "right"), (&line.b, "eth0")];
    for (inside, device) in ends {
        inside.output(&format!("ip link set {device} mtu {mtu}"))?;
    }
    Ok(())
}

/// Gives both devices of `middle` the Ethernet address that a [`Builder`] sends to.
pub fn with_builder_macs(line: &netslice_lab::Line) -> io::Result<()> {
    for device in ["left", "right"] {
        line.middle.output(&format!("ip link set {device} address 02:00:00:00:00:02"))?;
    }
    Ok(())
}

/// The hops that traceroute shows.
pub fn traceroute(host: &Namespace, arguments: &str) -> io::Result<Vec<String>> {
    let lines = host.output(&format!("traceroute -n -q 1 -N 1 -m 4 -w 10,0,0 {arguments}"))?;
    let hop = |line: &str| line.split_whitespace().nth(1).unwrap_or_default().to_owned();
    Ok(lines.lines().skip(1).map(hop).collect())
}
