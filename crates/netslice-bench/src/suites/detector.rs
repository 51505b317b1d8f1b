//! The intrusion detector on a capture, from reading the file to writing the alerts.

use crate::peers::HYPERSCAN;
use crate::programs::{self, pinned, summary};
use crate::synthetic_text::{self, PACKETS_OF_A_FLOW};
use crate::{Need, Rig, Row, scratch};
use netslice_lab::Process;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;
use std::{fs, io};

const FLOWS: u32 = 25_000;
const STAGES: [&str; 4] = ["decode", "reassemble", "detect", "log"];

/// The size of the detector's task.
#[derive(Clone, Copy)]
struct Job {
    rules: usize,
    flows: u32,
    stream_memory: &'static str,
}

const USUAL: Job = Job { rules: 1000, flows: FLOWS, stream_memory: "2GiB" };

#[derive(Default)]
struct Outcome {
    seconds: f64,
    alerts: usize,
    peak_mebibytes: f64,
}

fn alerts_file(rig: &Rig, part: u32) -> PathBuf {
    rig.folder().join(format!("eve-{part}.json"))
}

impl Job {
    /// The capture of one of `parts` equal shares of the flows.
    fn capture(self, rig: &Rig, part: u32, parts: u32) -> io::Result<PathBuf> {
        scratch::cached(rig, &format!("{}-{part}-{parts}.pcap", self.flows), |path| {
            synthetic_text::write_capture(path, self.flows, |flow| flow % parts == part)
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

    fn command(self, rig: &Rig, cpus: &[usize], part: u32, parts: u32) -> io::Result<Command> {
        let mut command = pinned(None, cpus, programs::netslice()?);
        command.args(["ids", "--json", "--quiet", "--stream-memory", self.stream_memory]);
        command.arg("--rules").arg(self.rules_file(rig)?);
        command.arg("--alerts").arg(alerts_file(rig, part));
        command.arg(format!("pcap:{}", self.capture(rig, part, parts)?.display()));
        if let [first, second] = cpus {
            command.args(STAGES.map(|stage| format!("--mapping={stage}:cpus={first},{second}")));
        }
        Ok(command)
    }

    /// Shares the flows among a process for each set of CPUs.
    fn run(self, rig: &Rig, cpu_sets: &[&[usize]]) -> io::Result<Outcome> {
        let parts = cpu_sets.len() as u32;
        // All input files are written before the first process starts.
        let mut commands = Vec::new();
        for (part, cpus) in (0..).zip(cpu_sets) {
            commands.push(self.command(rig, cpus, part, parts)?);
        }
        let processes = commands.iter_mut().map(Process::spawn).collect::<io::Result<Vec<_>>>()?;
        let mut outcome = Outcome::default();
        for mut process in processes {
            while !process.has_ended() {
                if let Ok(kibibytes) = process.status("VmHWM") {
                    outcome.peak_mebibytes = kibibytes as f64 / 1024.0;
                }
                std::thread::sleep(Duration::from_millis(50));
            }
            outcome.seconds = outcome.seconds.max(summary(process.wait()?)?.seconds);
        }
        outcome.alerts = self.check_alerts(rig, parts)?;
        Ok(outcome)
    }

    /// Counts the alerts and deletes them. Fails unless they are those of the job's first run, in
    /// any order.
    fn check_alerts(self, rig: &Rig, parts: u32) -> io::Result<usize> {
        let hasher = BuildHasherDefault::<DefaultHasher>::new();
        let mut digest = 0u64;
        let mut alerts = 0;
        for part in 0..parts {
            let file = alerts_file(rig, part);
            for line in fs::read_to_string(&file)?.lines() {
                digest = digest.wrapping_add(hasher.hash_one(line));
                alerts += 1;
            }
            fs::remove_file(file)?;
        }
        let name = format!("{}-{}-{}.digest", self.rules, self.flows, self.stream_memory);
        let first_run = scratch::cached(rig, &name, |path| fs::write(path, digest.to_ne_bytes()))?;
        if alerts == 0 || fs::read(first_run)? != digest.to_ne_bytes() {
            return Err(io::Error::other("the alerts differ"));
        }
        Ok(alerts)
    }

    /// Gbit/s of payload.
    fn rate(self, rig: &Rig, cpu_sets: &[&[usize]]) -> io::Result<f64> {
        let bytes = f64::from(self.flows) * synthetic_text::payload_of_a_flow() as f64;
        Ok(8.0 * bytes / self.run(rig, cpu_sets)?.seconds / 1e9)
    }

    fn on_one_core(self) -> impl Fn(&Rig) -> io::Result<f64> {
        move |rig| self.rate(rig, &[&[rig.cpu]])
    }

    /// Measures `total` on one core, divided by the number of packets.
    fn per_packet(self, total: fn(Outcome) -> f64) -> impl Fn(&Rig) -> io::Result<f64> {
        let packets = f64::from(self.flows) * PACKETS_OF_A_FLOW as f64;
        move |rig| Ok(total(self.run(rig, &[&[rig.cpu]])?) / packets)
    }

    fn hyperscan(self) -> impl Fn(&Rig) -> io::Result<f64> {
        move |rig| {
            let patterns = scratch::cached(rig, &format!("{}.txt", self.rules), |path| {
                fs::write(path, synthetic_text::patterns(self.rules).join("\n"))
            })?;
            let mut command = pinned(None, &[rig.cpu], HYPERSCAN.build(rig)?);
            command.arg(patterns).arg(self.capture(rig, 0, 1)?);
            let output = Process::spawn(&mut command)?.wait()?.success()?.stdout;
            output.split(' ').next().unwrap_or_default().parse().map_err(io::Error::other)
        }
    }
}

pub fn rules() -> Vec<Row> {
    let many = Job { rules: 10_000, ..USUAL };
    let peer = [Need::Source(&HYPERSCAN)];
    vec![
        Row::in_memory("25,000 flows and 1,000 rules, one core", "Gbit/s")
            .with("netslice ids, the whole path", &[], USUAL.on_one_core())
            .with("Hyperscan, the scan alone", &peer, USUAL.hyperscan())
            .ratio_at_least(0.4),
        Row::in_memory("ten times the rules", "Gbit/s")
            .with("netslice ids, 10,000 rules", &[], many.on_one_core())
            .with("netslice ids, 1,000 rules", &[], USUAL.on_one_core())
            .ratio_at_least(0.5)
            .with("Hyperscan, 10,000 patterns", &peer, many.hyperscan()),
        Row::in_memory("alerts", "for each packet")
            .with("1,000 rules", &[], USUAL.per_packet(|it| it.alerts as f64))
            .with("10,000 rules", &[], many.per_packet(|it| it.alerts as f64)),
    ]
}

pub fn scaling() -> Vec<Row> {
    let many = Job { flows: 10 * FLOWS, ..USUAL };
    let peak = |job: Job| move |rig: &Rig| Ok(job.run(rig, &[&[rig.cpu]])?.peak_mebibytes);
    vec![
        Row::in_memory("the detector on two cores", "Gbit/s")
            .with("one process, every stage on both", &[], |rig| {
                USUAL.rate(rig, &[&[rig.hosts_cpu, rig.cpu]])
            })
            .with("two processes, half of the flows each", &[], |rig| {
                USUAL.rate(rig, &[&[rig.hosts_cpu], &[rig.cpu]])
            })
            .ratio_at_least(0.85),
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
