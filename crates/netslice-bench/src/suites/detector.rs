//! The intrusion detector on a synthetic capture, from reading the file to writing the alerts.

use crate::programs::{self, pinned, summary};
use crate::synthetic_text::{self, PACKETS_OF_A_FLOW};
use crate::{Rig, Row, scratch};
use netslice_lab::{Ended, Process};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;
use std::{fs, io};

const FLOWS: u32 = 25_000;

/// The size of the detector's task.
#[derive(Clone, Copy)]
struct Job {
    rules: usize,
    flows: u32,
    stream_memory: &'static str,
}

const USUAL: Job = Job { rules: 1000, flows: FLOWS, stream_memory: "2GiB" };

struct Outcome {
    seconds: f64,
    peak_mebibytes: f64,
}

/// The detector on `capture`. With two CPUs, the rules run on both.
pub fn ids_command(
    cpus: &[usize],
    rules: &Path,
    capture: &Path,
    log: &Path,
) -> io::Result<Command> {
    let mut command = pinned(None, cpus, programs::netslice()?);
    command.args(["ids", "--json", "--quiet"]);
    command.arg("--rules").arg(rules).arg("--alerts").arg(log);
    command.arg(format!("pcap:{}", capture.display()));
    if let [first, second] = cpus {
        command.arg(format!("--mapping=detect:cpus={first},{second}"));
    }
    Ok(command)
}

/// Waits for a process that may take long. Also returns its peak of resident memory, in MiB.
pub fn finish(mut process: Process) -> io::Result<(Ended, f64)> {
    let mut peak_kibibytes = 0;
    while !process.has_ended() {
        peak_kibibytes = process.status("VmHWM").unwrap_or(peak_kibibytes);
        std::thread::sleep(Duration::from_millis(50));
    }
    Ok((process.wait()?, peak_kibibytes as f64 / 1024.0))
}

impl Job {
    fn capture(self, rig: &Rig) -> io::Result<PathBuf> {
        scratch::cached(rig, &format!("{}.pcap", self.flows), |path| {
            synthetic_text::write_capture(path, self.flows)
        })
    }

    fn rules_file(self, rig: &Rig) -> io::Result<PathBuf> {
        scratch::cached(rig, &format!("{}.rules", self.rules), |path| {
            let mut text = String::new();
            for (sid, pattern) in (1..).zip(synthetic_text::patterns(self.rules)) {
                let options = format!("msg:\"rule {sid}\"; content:\"{pattern}\"; sid:{sid};");
                text += &format!("alert tcp any any -> any any ({options})\n");
            }
            fs::write(path, text)
        })
    }

    fn run(self, rig: &Rig) -> io::Result<Outcome> {
        let log = rig.folder().join("eve.json");
        let mut command =
            ids_command(&[rig.cpu], &self.rules_file(rig)?, &self.capture(rig)?, &log)?;
        command.args(["--stream-memory", self.stream_memory]);
        let (ended, peak_mebibytes) = finish(Process::spawn(&mut command)?)?;
        let seconds = summary(ended)?.seconds;
        self.check_alerts(rig, &log)?;
        Ok(Outcome { seconds, peak_mebibytes })
    }

    /// Deletes the alerts. Fails unless they are those of the job's first run, in any order.
    fn check_alerts(self, rig: &Rig, log: &Path) -> io::Result<()> {
        let hasher = BuildHasherDefault::<DefaultHasher>::new();
        let text = fs::read_to_string(log)?;
        let digest = text.lines().map(|line| hasher.hash_one(line)).fold(0, u64::wrapping_add);
        fs::remove_file(log)?;
        let name = format!("{}-{}-{}.digest", self.rules, self.flows, self.stream_memory);
        let first_run = scratch::cached(rig, &name, |path| fs::write(path, digest.to_ne_bytes()))?;
        if text.is_empty() || fs::read(first_run)? != digest.to_ne_bytes() {
            return Err(io::Error::other("the alerts differ"));
        }
        Ok(())
    }

    /// Gbit/s of payload.
    fn rate(self) -> impl Fn(&Rig) -> io::Result<f64> {
        let bytes = f64::from(self.flows) * synthetic_text::payload_of_a_flow() as f64;
        move |rig| Ok(8.0 * bytes / self.run(rig)?.seconds / 1e9)
    }

    /// Measures `total` on one core, divided by the number of packets.
    fn per_packet(self, total: fn(Outcome) -> f64) -> impl Fn(&Rig) -> io::Result<f64> {
        let packets = f64::from(self.flows) * PACKETS_OF_A_FLOW as f64;
        move |rig| Ok(total(self.run(rig)?) / packets)
    }
}

pub fn scaling() -> Vec<Row> {
    let many = Job { flows: 10 * FLOWS, ..USUAL };
    let peak = |job: Job| move |rig: &Rig| Ok(job.run(rig)?.peak_mebibytes);
    vec![
        Row::in_memory("ten times the rules", "Gbit/s")
            .with("10,000 rules", &[], Job { rules: 10_000, ..USUAL }.rate())
            .with("1,000 rules", &[], USUAL.rate())
            .ratio_at_least(0.5),
        Row::in_memory("ten times the flows", "ns a packet")
            .with("250,000 flows", &[], many.per_packet(|it| it.seconds * 1e9))
            .with("25,000 flows", &[], USUAL.per_packet(|it| it.seconds * 1e9))
            .ratio_at_most(1.5),
        Row::in_memory("peak resident memory with 250,000 flows", "MiB")
            .with("--stream-memory 2GiB", &[], peak(many))
            .at_most(2048.0 + 320.0)
            .with("--stream-memory 256MiB", &[], peak(Job { stream_memory: "256MiB", ..many }))
            .at_most(256.0 + 320.0),
    ]
}
