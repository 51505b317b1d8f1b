//! The Python module, beside dpkt and scapy.

use crate::peers::python;
use crate::programs::{start, summary};
use crate::random::Random;
use crate::scratch::{self, CaptureWriter};
use crate::{Need, Rig, Row};
use netslice::wire::{Builder, header::Tcp, protocol};
use netslice_lab::Line;
use serde_json::Value;
use sha2::{Digest, Sha256};
use std::net::{IpAddr, SocketAddr};
use std::path::{Path, PathBuf};
use std::{fs, io};

const FLOWS: u16 = 10_000;
/// The simple IMIX, without the FCS. IPv6 and TCP make the shortest a little longer.
const SIZES: [usize; 12] = [60, 60, 60, 60, 60, 60, 60, 590, 590, 590, 590, 1514];
const RECORD_HEADER: u64 = 16;
const WHOLE: u64 = 1_000_000_000;
/// Scapy gets only this much.
const PART: u64 = 20_000_000;

/// One flow in four is IPv6, and every other one is TCP.
fn flow(number: u16) -> (u8, [SocketAddr; 2]) {
    let [high, low] = number.to_be_bytes();
    let host = |side: u8| -> IpAddr {
        match number % 8 {
            0 | 1 => [0x2001, 0xdb8, side.into(), 0, 0, 0, 0, number].into(),
            _ => [198, 18 + side, high, low].into(),
        }
    };
    let protocol = [protocol::TCP, protocol::UDP][usize::from(number % 2)];
    (protocol, [(host(0), 20_000 + number).into(), (host(1), 40_000).into()])
}

/// Writes a capture of `bytes`, and beside it the digest of the right totals.
fn write_capture(path: &Path, bytes: u64) -> io::Result<()> {
    let mut order: Vec<_> =
        (0..FLOWS).flat_map(|number| SIZES.map(|size| (number, size))).collect();
    Random(1).shuffle(&mut order);
    let mut totals = vec![0; FLOWS.into()];
    let mut capture = CaptureWriter::create(path)?;
    let mut written = 0;
    for &(number, size) in order.iter().cycle() {
        let packet = match flow(number) {
            (protocol::TCP, [from, to]) => Builder::tcp(from, to, Tcp::ACK),
            (_, [from, to]) => Builder::udp(from, to),
        };
        let frame = packet.min_len(size).build();
        capture.write(1_000_000_000 + written, &frame)?;
        totals[usize::from(number)] += frame.len();
        written += RECORD_HEADER + frame.len() as u64;
        if written >= bytes {
            break;
        }
    }
    let line = |(number, total)| {
        let (protocol, [from, to]) = flow(number);
        format!("{} {} {protocol} {} {} {total}\n", from.ip(), to.ip(), from.port(), to.port())
    };
    let mut lines: Vec<_> =
        (0..FLOWS).zip(totals).filter(|(_, total)| *total > 0).map(line).collect();
    lines.sort();
    let digest: String =
        Sha256::digest(lines.concat()).iter().map(|byte| format!("{byte:02x}")).collect();
    fs::write(path.with_extension("digest"), digest)?;
    capture.finish()
}

fn capture(rig: &Rig, bytes: u64) -> io::Result<PathBuf> {
    scratch::cached(rig, &format!("flows-{bytes}.pcap"), |path| write_capture(path, bytes))
}

fn number(results: &Value, field: &str) -> f64 {
    results[field].as_f64().unwrap_or(f64::NAN)
}

/// The script's results, once its totals have been found right.
fn totals(rig: &Rig, library: &str, bytes: u64) -> io::Result<Value> {
    let path = capture(rig, bytes)?;
    let mut script = python::start(rig, None, &["totals", library, &path.display().to_string()])?;
    // dpkt can take longer than one wait may.
    for _ in 0..10 {
        let _ = netslice_lab::wait_until("Python", || script.has_ended());
    }
    let results = script.wait()?.json()?;
    if results["digest"] != *fs::read_to_string(path.with_extension("digest"))? {
        return Err(io::Error::other("the totals are wrong"));
    }
    Ok(results)
}

fn megabytes_a_second(library: &'static str, bytes: u64) -> impl Fn(&Rig) -> io::Result<f64> {
    move |rig| Ok(bytes as f64 / 1e6 / number(&totals(rig, library, bytes)?, "seconds"))
}

/// The thousands of packets a second that Python reads of a flood.
fn flood(rig: &Rig, library: &str, port: &str) -> io::Result<f64> {
    let line = Line::new()?;
    for inside in [&line.a, &line.middle] {
        inside.sysctl("ipv6/conf/all/disable_ipv6", "1")?;
    }
    let seconds = (rig.window.as_secs_f64() + 0.5).to_string();
    let reader =
        python::start(rig, Some(&line.middle), &["flood", library, port, &seconds])?.ready()?;
    let sender = format!("gen xdp:eth0 --cpus {} --duration {:?}", rig.hosts_cpu, rig.window);
    let sent = summary(start(Some(&line.a), &sender)?.wait()?)?.account.sent as f64;
    let results = reader.wait()?.json()?;
    let read = number(&results, "read");
    if library == "netslice" && read + number(&results, "missed") != sent {
        return Err(io::Error::other(format!("{sent} were sent, and the account is {results}")));
    }
    Ok(read / number(&results, "seconds") / 1e3)
}

pub fn rows() -> Vec<Row> {
    let needs = [Need::Python];
    vec![
        Row::in_memory("bytes for each five-tuple of a 1 GB capture, one core", "MB/s")
            .with("netslice", &needs, megabytes_a_second("netslice", WHOLE))
            .with("dpkt", &needs, megabytes_a_second("dpkt", WHOLE))
            .ratio_at_least(20.0)
            .with("scapy, on the first 20 MB", &needs, megabytes_a_second("scapy", PART))
            .ratio_at_least(100.0),
        Row::in_memory("peak resident memory for that", "MiB")
            .with("netslice, the whole interpreter", &needs, |rig| {
                Ok(number(&totals(rig, "netslice", WHOLE)?, "peak_mebibytes"))
            })
            .at_most(200.0),
        Row::on_veth("receiving a flood of 64 B", "kpps")
            .with("netslice, copies", &needs, |rig| flood(rig, "netslice", "left"))
            .with("netslice, on xdp:", &needs, |rig| flood(rig, "netslice", "xdp:left"))
            .with("scapy's sniff", &needs, |rig| flood(rig, "scapy", "left"))
            .all_at_least(10.0),
    ]
}
