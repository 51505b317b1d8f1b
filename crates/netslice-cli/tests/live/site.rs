//! Tools that find each other through a run folder of the test's own.

use crate::support::*;
use netslice::Summary;
use netslice_lab::{Ended, Namespace, Process, wait_until};
use std::io;
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::process::Command;

/// A scratch folder that is also `NETSLICE_RUN_DIR` for the tools that are started through it.
pub struct Site(tempfile::TempDir);

impl Site {
    pub fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        std::fs::set_permissions(&folder, PermissionsExt::from_mode(0o755)).unwrap();
        Site(folder)
    }

    pub fn path(&self, name: &str) -> String {
        self.0.path().join(name).display().to_string()
    }

    /// In `arguments`, `$` stands for the folder and `~` for a space inside a word.
    pub fn spawn(&self, mut command: Command, arguments: &str) -> io::Result<Process> {
        let words = arguments
            .split_whitespace()
            .map(|word| word.replace('~', " ").replace('$', &self.path("")));
        Process::spawn(command.env("NETSLICE_RUN_DIR", self.0.path()).args(words))
    }

    /// Adds the flags for a summary in JSON, and a time limit unless there is one.
    fn bounded(arguments: &str) -> String {
        format!(
            "{arguments} --json --quiet {}",
            if arguments.contains("--duration") { "" } else { "--duration 120s" }
        )
    }

    /// `bench-graph`, whose `work` stage is as slow as a test likes, is in the benchmark program.
    fn program(arguments: &str) -> std::path::PathBuf {
        if arguments.starts_with("bench-graph") { netslice_bench() } else { NETSLICE.into() }
    }

    pub fn start(&self, arguments: &str) -> io::Result<Process> {
        self.spawn(Command::new(Self::program(arguments)), &Self::bounded(arguments))?.ready()
    }

    pub fn start_in(&self, inside: &Namespace, arguments: &str) -> io::Result<Process> {
        self.spawn(inside.command(Self::program(arguments)), &Self::bounded(arguments))?.ready()
    }

    /// Starts a tool without any privilege, from a copy that every user can run.
    pub fn start_as(&self, user: u32, arguments: &str) -> io::Result<Process> {
        if !self.0.path().join("netslice").exists() {
            Process::spawn(Command::new("install").args([NETSLICE, &self.path("netslice")]))?
                .wait()?
                .success()?;
        }
        let mut command = Command::new("setpriv");
        command.args([
            &format!("--reuid={user}"),
            &format!("--regid={user}"),
            "--clear-groups",
            "--pdeathsig=KILL",
            &self.path("netslice"),
        ]);
        self.spawn(command, &Self::bounded(arguments))?.ready()
    }

    /// Runs a command such as `ctl` to its end.
    pub fn run(&self, arguments: &str) -> io::Result<Ended> {
        self.spawn(Command::new(NETSLICE), arguments)?.wait()
    }

    pub fn stats(&self, tool: &Process) -> io::Result<Summary> {
        Ok(serde_json::from_value(
            self.run(&format!("ctl -i {} stats --json", tool.id()))?.json()?,
        )?)
    }

    pub fn await_stats(
        &self,
        tool: &Process,
        what: &str,
        holds: impl Fn(&Summary) -> bool,
    ) -> io::Result<()> {
        wait_until(what, || self.stats(tool).is_ok_and(|stats| holds(&stats))).map_err(|error| {
            io::Error::other(format!(
                "{error}: {:?}",
                self.stats(tool).map(|stats| (stats.account, stats.ports))
            ))
        })
    }

    /// Waits until the tool has received at least `count` more.
    pub fn await_traffic(&self, tool: &Process, count: u64) -> io::Result<()> {
        let awaited = self.stats(tool)?.account.received + count;
        self.await_stats(tool, "traffic", |stats| stats.account.received >= awaited)
    }
}

/// The packets that a sink saw, which must have had no gap, disorder or duplicate.
pub fn faultless(sink: Ended) -> io::Result<u64> {
    let report = sink.json()?;
    assert!(
        ["lost", "reordered", "duplicates", "corrupted", "held"]
            .iter()
            .all(|fault| report[fault] == 0),
        "{report}"
    );
    Ok(report["test_packets"].as_u64().unwrap())
}

/// Writes seeded random words over the rings that `tool` shares, and returns how many it found.
pub fn scribble(tool: &Process, seed: u64) -> usize {
    let mut state = seed.wrapping_mul(0x9e37_79b9_7f4a_7c15) | 1;
    let mut random = move || {
        state ^= state << 13;
        state ^= state >> 7;
        state ^= state << 17;
        state
    };
    let descriptors = std::fs::read_dir(format!("/proc/{}/fd", tool.id())).unwrap().flatten();
    let is_rings = |entry: &std::fs::DirEntry| {
        entry.path().read_link().is_ok_and(|name| name.to_string_lossy().contains("netslice-rings"))
    };
    let files = descriptors.filter(is_rings).filter_map(|entry| {
        std::fs::File::options().read(true).write(true).open(entry.path()).ok()
    });
    let mut count = 0;
    for file in files {
        count += 1;
        // Positions and descriptors come first. Small changes are the ones that look plausible.
        let len = file
            .metadata()
            .unwrap()
            .len()
            .min([256, 1024, 16 << 10, 1 << 30][random() as usize % 4]);
        for _ in 0..200 {
            let at = random() % len / 8 * 8;
            let mut word = [0; 8];
            file.read_exact_at(&mut word, at).unwrap();
            let change = if seed.is_multiple_of(2) { random() } else { 1 << (random() % 64) };
            file.write_all_at(&(u64::from_le_bytes(word) ^ change).to_le_bytes(), at).unwrap();
        }
    }
    count
}
