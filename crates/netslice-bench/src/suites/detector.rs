//! The intrusion detector on a capture, from reading the file to writing the alerts.

use crate::peers::{HYPERSCAN, on_cpus};
use crate::programs::summary;
use crate::synthetic_text::{self, PACKETS_OF_A_FLOW};
use crate::{Need, Rig, Row};
use netslice_lab::Process;
use std::fs;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io;
use std::path::{Path, PathBuf};
use std::process::Command;

const FLOWS: u32 = 25_000;
const STAGES: [&str; 4] = ["decode", "reassemble", "detect", "log"];

#[derive(Clone, Copy)]
struct Job {
    rules: usize,
    flows: u32,
    stream_memory: &'static str,
}

const USUAL: Job = Job { rules: 1000, flows: FLOWS, stream_memory: "2GiB" };

struct Outcome {
    seconds: f64,
    alerts: usize,
    peak_mebibytes: f64,
}

/// Has `write` make the file, unless it is there.
fn made(
    rig: &Rig,
    name: String,
    write: impl FnOnce(&Path) -> io::Result<()>,
) -> io::Result<PathBuf> {
    let path = rig.folder().join(name);
    if path.exists() { Ok(path) } else { write(&path).map(|()| path) }
}

impl Job {
    fn capture(self, rig: &Rig, part: u32, parts: u32) -> io::Result<PathBuf> {
        made(rig, format!("{}-{part}-{parts}.pcap", self.flows), |path| {
            synthetic_text::write_capture(path, self.flows, |flow| flow % parts == part)
        })
    }

    fn command(
        self,
        rig: &Rig,
        cpus: &[usize],
        capture: PathBuf,
        alerts: &Path,
    ) -> io::Result<Command> {
        let rule = |(pattern, sid): (&String, u32)| {
            format!(
                "alert tcp any any -> any any (msg:\"rule {sid}\"; content:\"{pattern}\"; sid:{sid};)\n"
            )
        };
        let rules = made(rig, format!("{}.rules", self.rules), |path| {
            fs::write(
                path,
                synthetic_text::patterns(self.rules).iter().zip(1..).map(rule).collect::<String>(),
            )
        })?;
        let mut command = on_cpus(cpus);
        command.arg(crate::programs::netslice()?).args([
            "ids",
            "--json",
            "--quiet",
            "--stream-memory",
            self.stream_memory,
        ]);
        command
            .arg("--rules")
            .arg(rules)
            .arg("--alerts")
            .arg(alerts)
            .arg(format!("pcap:{}", capture.display()));
        if let [first, second] = cpus {
            command.args(STAGES.map(|stage| format!("--mapping={stage}:cpus={first},{second}")));
        }
        Ok(command)
    }

    /// Shares the flows among a process for each set of CPUs. It fails unless the alerts are those of
    /// the job's first run.
    fn run(self, rig: &Rig, processes: &[&[usize]]) -> io::Result<Outcome> {
        let logs: Vec<_> = (0..processes.len())
            .map(|part| rig.folder().join(format!("eve-{part}.json")))
            .collect();
        let command = |part: usize| {
            self.command(
                rig,
                processes[part],
                self.capture(rig, part as u32, logs.len() as u32)?,
                &logs[part],
            )
        };
        let mut commands = (0..logs.len()).map(command).collect::<io::Result<Vec<_>>>()?;
        let mut outcome = Outcome { seconds: 0.0, alerts: 0, peak_mebibytes: 0.0 };
        for mut process in
            commands.iter_mut().map(Process::spawn).collect::<io::Result<Vec<_>>>()?
        {
            while !process.has_ended() {
                outcome.peak_mebibytes = process
                    .status("VmHWM")
                    .map_or(outcome.peak_mebibytes, |peak| peak as f64 / 1024.0);
                std::thread::sleep(std::time::Duration::from_millis(50));
            }
            outcome.seconds = outcome.seconds.max(summary(process.wait()?)?.seconds);
        }
        let mut digest = 0u64;
        for log in logs {
            for line in fs::read_to_string(&log)?.lines() {
                digest =
                    digest.wrapping_add(BuildHasherDefault::<DefaultHasher>::new().hash_one(line));
                outcome.alerts += 1;
            }
            fs::remove_file(log)?;
        }
        let name = format!("{}-{}-{}.digest", self.rules, self.flows, self.stream_memory);
        let first = fs::read(made(rig, name, |path| fs::write(path, digest.to_ne_bytes()))?)?;
        if first == digest.to_ne_bytes() && outcome.alerts > 0 {
            Ok(outcome)
        } else {
            Err(io::Error::other("the alerts differ"))
        }
    }

    fn rate(self, rig: &Rig, processes: &[&[usize]]) -> io::Result<f64> {
        Ok(8.0 * f64::from(self.flows) * synthetic_text::payload_of_a_flow() as f64
            / self.run(rig, processes)?.seconds
            / 1e9)
    }

    fn on_one_core(self) -> impl Fn(&Rig) -> io::Result<f64> {
        move |rig| self.rate(rig, &[&[rig.cpu]])
    }

    fn for_each_packet(self, pick: fn(Outcome) -> f64) -> impl Fn(&Rig) -> io::Result<f64> {
        move |rig| {
            Ok(pick(self.run(rig, &[&[rig.cpu]])?)
                / f64::from(self.flows)
                / PACKETS_OF_A_FLOW as f64)
        }
    }

    fn hyperscan(self) -> impl Fn(&Rig) -> io::Result<f64> {
        move |rig| {
            let list = made(rig, format!("{}.txt", self.rules), |path| {
                fs::write(path, synthetic_text::patterns(self.rules).join("\n"))
            })?;
            let arguments = [HYPERSCAN.build(rig)?, list, self.capture(rig, 0, 1)?];
            let output =
                Process::spawn(on_cpus(&[rig.cpu]).args(arguments))?.wait()?.success()?.stdout;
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
            .with("1,000 rules", &[], USUAL.for_each_packet(|it| it.alerts as f64))
            .with("10,000 rules", &[], many.for_each_packet(|it| it.alerts as f64)),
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
            .with("250,000 flows", &[], many.for_each_packet(|it| it.seconds * 1e9))
            .with("25,000 flows", &[], USUAL.for_each_packet(|it| it.seconds * 1e9))
            .ratio_at_most(1.5),
        Row::in_memory("peak resident memory with 250,000 flows", "MiB")
            .with("--stream-memory 2GiB", &[], peak(many))
            .at_most(2048.0 + 320.0)
            .with("--stream-memory 256MiB", &[], peak(Job { stream_memory: "256MiB", ..many }))
            .at_most(256.0 + 320.0),
    ]
}
