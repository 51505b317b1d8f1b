//! Capture, replay and filtering, beside tcpdump and tcpreplay.

use super::forwarding::arriving;
use crate::peers::pinned;
use crate::programs::{start, summary};
use crate::{Need, Rig, Row};
use netslice::wire::Builder;
use netslice::wire::capture::{Format, LinkType, Parser, Record, Step};
use netslice_lab::{Ended, Line, Process};
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

const TCPDUMP: Need = Need::Program("tcpdump");
const TCPREPLAY: Need = Need::Program("tcpreplay");
const GAP: Duration = Duration::from_micros(50);
const FILTER: &str = "udp dst port 1000";

/// Writes a pcap file of `packets`, whose sizes and two ports take turns, unless it is there.
pub fn recording(rig: &Rig, name: &str, packets: u64, sizes: &[usize]) -> io::Result<PathBuf> {
    let path = rig.folder().join(name);
    if !path.exists() {
        let frame = |size, port| {
            Builder::udp(([198, 18, 0, 1], 1).into(), ([198, 19, 0, 1], port).into())
                .min_len(size)
                .build()
        };
        let frames: Vec<_> =
            sizes.iter().flat_map(|&size| [frame(size, 1000), frame(size, 2000)]).collect();
        let mut file = File::create(&path)?;
        let mut bytes = Vec::new();
        let mut record = Record::default();
        Format::Pcap.interface(LinkType::ETHERNET, 65_535, &mut bytes);
        for (number, frame) in (0..packets).zip(frames.iter().cycle()) {
            record.unix_nanos = 1_000_000_000 + number * GAP.as_nanos() as u64;
            Format::Pcap.record(0, record, frame, &mut bytes);
            if bytes.len() > 1 << 20 || number + 1 == packets {
                file.write_all(&std::mem::take(&mut bytes))?;
            }
        }
        file.sync_all()?;
    }
    Ok(path)
}

/// The time of every packet in a file, which is then deleted.
fn times(path: &Path) -> io::Result<Vec<u64>> {
    let bytes = fs::read(path)?;
    let mut parser = Parser::default();
    let mut at = 0;
    let mut times = Vec::new();
    loop {
        at += match parser.step(&bytes[at..]).map_err(io::Error::other)? {
            Step::Needs(_) => return fs::remove_file(path).map(|()| times),
            Step::Other(used) => used,
            Step::Packet(used, _, record) => {
                times.push(record.unix_nanos);
                used
            }
        };
    }
}

/// Nanoseconds that all threads of a process have run.
fn cpu_time(process: &Process) -> io::Result<f64> {
    let of_thread = |task: io::Result<fs::DirEntry>| {
        let times = fs::read_to_string(task?.path().join("schedstat"))?;
        times.split(' ').next().unwrap_or_default().parse::<f64>().map_err(io::Error::other)
    };
    fs::read_dir(format!("/proc/{}/task", process.id()))?.map(of_thread).sum()
}

/// Captures a flood. Returns the nanoseconds of CPU for each packet in the file, and the share lost in %.
fn captured(rig: &Rig, ours: bool) -> io::Result<(f64, f64)> {
    let line = Line::new()?;
    let file = rig.folder().join("flood.pcap");
    let recorder = if ours {
        start(Some(&line.middle), &format!("capture left -w {} {}", file.display(), rig.on_cpu()))?
    } else {
        Process::spawn(
            pinned(&line.middle, rig.cpu, "tcpdump")
                .args(["-Z", "root", "-i", "left", "-w"])
                .arg(&file),
        )?
        .saying("listening")?
    };
    let before = cpu_time(&recorder)?;
    let flood = format!("gen xdp:eth0 --cpus {} --duration {:?}", rig.hosts_cpu, rig.window);
    let sent = summary(start(Some(&line.a), &flood)?.wait()?)?.account.sent as f64;
    // tcpdump gets its last block after a second.
    std::thread::sleep(Duration::from_millis(1200));
    let used = cpu_time(&recorder)? - before;
    recorder.stop()?.success()?;
    let written = times(&file)?.len() as f64;
    Ok((used / written, 100.0 * (1.0 - written / sent)))
}

pub fn capture() -> Vec<Row> {
    let row = |title, unit, pick: fn((f64, f64)) -> f64| {
        Row::on_veth(title, unit)
            .with("netslice capture", &[], move |rig| captured(rig, true).map(pick))
            .with("tcpdump", &[TCPDUMP], move |rig| captured(rig, false).map(pick))
    };
    vec![
        row("CPU time to capture a 64 B flood", "ns a packet", |(cpu, _)| cpu).ratio_at_most(0.8),
        row("loss in capturing it", "%", |(_, loss)| loss).ratio_at_most(1.0),
    ]
}

fn player(rig: &Rig, line: &Line, ours: bool, file: &Path, flags: &str) -> io::Result<Process> {
    if ours {
        start(Some(&line.a), &format!("replay {} eth0 {flags} {}", file.display(), rig.on_cpu()))
    } else {
        Process::spawn(
            pinned(&line.a, rig.cpu, "tcpreplay")
                .args(["--preload-pcap", "-i", "eth0"])
                .args(flags.split_whitespace())
                .arg(file),
        )
    }
}

fn top_speed(rig: &Rig, ours: bool) -> io::Result<f64> {
    let line = Line::new()?;
    let file = recording(rig, "small.pcap", 100_000, &[60])?;
    let flags =
        if ours { "--speed max --loop 1000" } else { "--topspeed --loop 1000 --duration 90" };
    let _player = player(rig, &line, ours, &file, flags)?;
    arriving(rig, &line.middle, "left")
}

/// How far the time from the first packet to the last is off, in parts per million.
fn timing_error(rig: &Rig, ours: bool) -> io::Result<f64> {
    let gaps = rig.window.div_duration_f64(GAP) as u64;
    let line = Line::new()?;
    let file = recording(rig, "timed.pcap", gaps + 1, &[60])?;
    let arrivals = rig.folder().join("arrivals.pcap");
    let recorder = start(
        Some(&line.middle),
        &format!(
            "capture left -w {} --cpus {} {}",
            arrivals.display(),
            rig.hosts_cpu,
            Rig::TIME_LIMIT
        ),
    )?;
    player(rig, &line, ours, &file, "")?.wait()?.success()?;
    recorder.stop()?.success()?;
    match &times(&arrivals)?[..] {
        all @ [first, .., last] if all.len() as u64 == gaps + 1 => {
            Ok(1e6 * ((last - first) as f64 / (gaps as f64 * GAP.as_nanos() as f64) - 1.0).abs())
        }
        some => Err(io::Error::other(format!("{} of {} packets arrived", some.len(), gaps + 1))),
    }
}

pub fn replay() -> Vec<Row> {
    vec![
        Row::on_veth("64 B from a file into a veth", "Mpps")
            .with("netslice replay --speed max", &[], |rig| top_speed(rig, true))
            .with("tcpreplay --topspeed, preloaded", &[TCPREPLAY], |rig| top_speed(rig, false))
            .ratio_at_least(1.5),
        Row::on_veth("error in the total time", "ppm")
            .with("netslice replay", &[], |rig| timing_error(rig, true))
            .at_most(2000.0)
            .with("tcpreplay, preloaded", &[TCPREPLAY], |rig| timing_error(rig, false))
            .ratio_at_most(1.0),
    ]
}

/// Runs a program to its end. The peak is of resident memory, in MiB.
pub fn seconds_and_peak(command: &mut Command) -> io::Result<(f64, f64, Ended)> {
    let started = Instant::now();
    let mut peak = 0;
    let mut process = Process::spawn(command)?;
    netslice_lab::wait_until("the program to end", || {
        peak = process.status("VmHWM").unwrap_or(peak);
        process.has_ended()
    })?;
    Ok((started.elapsed().as_secs_f64(), peak as f64 / 1024.0, process.wait()?.success()?))
}

/// Filters the large file. Returns gigabytes read in a second, and the peak resident MiB.
fn filtered(rig: &Rig, ours: bool) -> io::Result<(f64, f64)> {
    let sizes = [60, 590, 60, 60, 590, 60, 1514, 60, 590, 60, 60, 590];
    let input = recording(rig, "large.pcap", 2_676_000, &sizes)?;
    let output = rig.folder().join("half.pcap");
    let mut command =
        Command::new(if ours { crate::programs::netslice()? } else { "tcpdump".into() });
    if ours {
        command.args(["capture", "--quiet", &format!("pcap:{}", input.display())])
    } else {
        command.args(["-Z", "root", "-r"]).arg(&input)
    };
    let (seconds, peak, _) = seconds_and_peak(command.arg("-w").arg(&output).arg(FILTER))?;
    let read = input.metadata()?.len();
    let written = output.metadata()?.len();
    fs::remove_file(output)?;
    if written - 24 == (read - 24) / 2 {
        Ok((read as f64 / 1e9 / seconds, peak))
    } else {
        Err(io::Error::other(format!("it wrote {written} bytes of {read}, not half")))
    }
}

pub fn filter() -> Vec<Row> {
    vec![
        Row::in_memory("filtering 1 GB into another file", "GB/s")
            .with("netslice capture pcap:", &[], |rig| Ok(filtered(rig, true)?.0))
            .with("tcpdump -r -w", &[TCPDUMP], |rig| Ok(filtered(rig, false)?.0))
            .ratio_at_least(1.5),
        Row::in_memory("peak resident memory for that", "MiB")
            .with("netslice capture pcap:", &[], |rig| Ok(filtered(rig, true)?.1))
            .at_most(64.0),
    ]
}
