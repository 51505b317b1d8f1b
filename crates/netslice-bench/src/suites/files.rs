//! Capture, replay and filtering, beside tcpdump and tcpreplay.

use super::Side::{self, Netslice, Peer};
use super::forwarding::arrival_rate;
use crate::peers::{TCPDUMP, TCPREPLAY};
use crate::programs::{self, pinned, start, summary};
use crate::scratch::{PACKET_GAP, udp_capture};
use crate::{Rig, Row};
use netslice::wire::capture::{Parser, Step};
use netslice_lab::{Line, Process};
use std::path::Path;
use std::process::Command;
use std::time::Duration;
use std::{fs, io};

const PCAP_FILE_HEADER: u64 = 24;

/// Reads the timestamp of every packet in a capture, and deletes the file.
fn take_timestamps(path: &Path) -> io::Result<Vec<u64>> {
    let bytes = fs::read(path)?;
    fs::remove_file(path)?;
    let mut parser = Parser::default();
    let mut offset = 0;
    let mut timestamps = Vec::new();
    loop {
        match parser.step(&bytes[offset..]).map_err(io::Error::other)? {
            Step::Needs(_) => return Ok(timestamps),
            Step::Other(used) => offset += used,
            Step::Packet(used, _, record) => {
                timestamps.push(record.unix_nanos);
                offset += used;
            }
        }
    }
}

/// The nanoseconds that all threads of a process have run.
fn cpu_time(process: &Process) -> io::Result<f64> {
    let mut total = 0.0;
    for thread in fs::read_dir(format!("/proc/{}/task", process.id()))? {
        let schedstat = fs::read_to_string(thread?.path().join("schedstat"))?;
        let running = schedstat.split(' ').next().unwrap_or_default();
        total += running.parse::<f64>().map_err(io::Error::other)?;
    }
    Ok(total)
}

struct Captured {
    /// The CPU time for each packet in the file.
    nanoseconds: f64,
    loss_percent: f64,
}

fn capture_flood(rig: &Rig, side: Side) -> io::Result<Captured> {
    let line = Line::new()?;
    let middle = Some(&line.middle);
    let file = rig.folder().join("flood.pcap");
    let recorder = match side {
        Netslice => start(middle, &format!("capture left -w {} {}", file.display(), rig.on_cpu()))?,
        Peer => {
            let mut tcpdump = pinned(middle, &[rig.cpu], "tcpdump");
            tcpdump.args(["-Z", "root", "-i", "left", "-w"]).arg(&file);
            Process::spawn(&mut tcpdump)?.saying("listening")?
        }
    };
    let time_before = cpu_time(&recorder)?;
    let flood = format!("gen xdp:eth0 --cpus {} --duration {:?}", rig.hosts_cpu, rig.window);
    let sent = summary(start(Some(&line.a), &flood)?.wait()?)?.account.sent as f64;
    // The kernel hands tcpdump its last block after a second.
    std::thread::sleep(Duration::from_millis(1200));
    let time = cpu_time(&recorder)? - time_before;
    recorder.stop()?.success()?;
    let written = take_timestamps(&file)?.len() as f64;
    Ok(Captured { nanoseconds: time / written, loss_percent: 100.0 * (1.0 - written / sent) })
}

fn capture_row(title: &str, unit: &'static str, figure: fn(Captured) -> f64) -> Row {
    Row::on_veth(title, unit)
        .with("netslice capture", &[], move |rig| capture_flood(rig, Netslice).map(figure))
        .with("tcpdump", &[TCPDUMP], move |rig| capture_flood(rig, Peer).map(figure))
}

pub fn capture() -> Vec<Row> {
    vec![
        capture_row("CPU time to capture a 64 B flood", "ns a packet", |it| it.nanoseconds)
            .ratio_at_most(0.8),
        capture_row("loss in capturing it", "%", |it| it.loss_percent).ratio_at_most(1.0),
    ]
}

fn start_replay(
    rig: &Rig,
    line: &Line,
    side: Side,
    file: &Path,
    flags: &str,
) -> io::Result<Process> {
    let host = Some(&line.a);
    match side {
        Netslice => {
            start(host, &format!("replay {} eth0 {flags} {}", file.display(), rig.on_cpu()))
        }
        Peer => {
            let mut tcpreplay = pinned(host, &[rig.cpu], "tcpreplay");
            tcpreplay.args(["--preload-pcap", "-i", "eth0"]).args(flags.split_whitespace());
            Process::spawn(tcpreplay.arg(file))
        }
    }
}

fn top_speed(rig: &Rig, side: Side) -> io::Result<f64> {
    let line = Line::new()?;
    let file = udp_capture(rig, "small.pcap", 100_000, &[60])?;
    let flags = match side {
        Netslice => "--speed max --loop 1000",
        Peer => "--topspeed --loop 1000 --duration 90",
    };
    let _replay = start_replay(rig, &line, side, &file, flags)?;
    arrival_rate(rig, &line.middle, "left")
}

/// The error of the time from the first packet to the last, in parts per million.
fn timing_error(rig: &Rig, side: Side) -> io::Result<f64> {
    let gaps = rig.window.div_duration_f64(PACKET_GAP) as usize;
    let packets = gaps + 1;
    let line = Line::new()?;
    let file = udp_capture(rig, "timed.pcap", packets as u64, &[60])?;
    let arrivals = rig.folder().join("arrivals.pcap");
    let capture = format!("capture left -w {} {}", arrivals.display(), rig.on_hosts_cpu());
    let recorder = start(Some(&line.middle), &capture)?;
    start_replay(rig, &line, side, &file, "")?.wait()?.success()?;
    recorder.stop()?.success()?;

    let timestamps = take_timestamps(&arrivals)?;
    if timestamps.len() != packets {
        return Err(io::Error::other(format!("{} of {packets} packets arrived", timestamps.len())));
    }
    let measured = (timestamps[gaps] - timestamps[0]) as f64;
    let expected = gaps as f64 * PACKET_GAP.as_nanos() as f64;
    Ok(1e6 * (measured / expected - 1.0).abs())
}

pub fn replay() -> Vec<Row> {
    vec![
        Row::on_veth("64 B from a file into a veth", "Mpps")
            .with("netslice replay --speed max", &[], |rig| top_speed(rig, Netslice))
            .with("tcpreplay --topspeed, preloaded", &[TCPREPLAY], |rig| top_speed(rig, Peer))
            .ratio_at_least(1.5),
        Row::on_veth("error in the total time", "ppm")
            .with("netslice replay", &[], |rig| timing_error(rig, Netslice))
            .at_most(2000.0)
            .with("tcpreplay, preloaded", &[TCPREPLAY], |rig| timing_error(rig, Peer))
            .ratio_at_most(1.0),
    ]
}

struct Filtered {
    /// The gigabytes that were read in a second.
    rate: f64,
    peak_mebibytes: f64,
}

/// Copies half of the packets of a 1 GB capture into another file.
fn filter_file(rig: &Rig, side: Side) -> io::Result<Filtered> {
    // The simple IMIX: seven small frames, four of medium size and one large.
    let sizes = [60, 590, 60, 60, 590, 60, 1514, 60, 590, 60, 60, 590];
    let input = udp_capture(rig, "large.pcap", 2_676_000, &sizes)?;
    let output = rig.folder().join("half.pcap");
    let mut command;
    match side {
        Netslice => {
            command = Command::new(programs::netslice()?);
            command.args(["capture", "--quiet", &format!("pcap:{}", input.display())]);
        }
        Peer => {
            command = Command::new("tcpdump");
            command.args(["-Z", "root", "-r"]).arg(&input);
        }
    }
    let cost = programs::cost(command.arg("-w").arg(&output).arg("udp dst port 1000"))?;
    let read = input.metadata()?.len();
    let written = output.metadata()?.len();
    fs::remove_file(output)?;
    if written != PCAP_FILE_HEADER + (read - PCAP_FILE_HEADER) / 2 {
        return Err(io::Error::other(format!("it wrote {written} bytes of {read}, not half")));
    }
    Ok(Filtered { rate: read as f64 / 1e9 / cost.seconds, peak_mebibytes: cost.peak_mebibytes })
}

pub fn filter() -> Vec<Row> {
    vec![
        Row::in_memory("filtering 1 GB into another file", "GB/s")
            .with("netslice capture pcap:", &[], |rig| Ok(filter_file(rig, Netslice)?.rate))
            .with("tcpdump -r -w", &[TCPDUMP], |rig| Ok(filter_file(rig, Peer)?.rate))
            .ratio_at_least(1.5),
        Row::in_memory("peak resident memory for that", "MiB")
            .with("netslice capture pcap:", &[], |rig| {
                Ok(filter_file(rig, Netslice)?.peak_mebibytes)
            })
            .at_most(64.0),
    ]
}
