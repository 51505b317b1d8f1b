//! Programs in C: one on libpcap through the drop-in, and the examples of libnetslice.

use super::forwarding::across;
use super::memory::rate;
use crate::peers::{self, PCAP_FORWARDER, SOCKET_FORWARDER, ZERO_COPY_FORWARDER};
use crate::programs::start;
use crate::{Need, Rig, Row};
use netslice_lab::Process;
use std::io;
use std::process::Command;
use std::time::Instant;

const PCAP: &[Need] = &[Need::Source(&PCAP_FORWARDER)];
/// Frames go one way, since the libpcap forwarder has one loop.
const ONE_WAY: [&str; 2] = ["null:", "null:,flows=0"];

fn through_drop_in(rig: &Rig, mut pinned: Command, ports: [&str; 2]) -> io::Result<Process> {
    pinned.arg(crate::programs::netslice()?).args(["exec", "--summary", "--"]);
    Process::spawn(pinned.arg(PCAP_FORWARDER.build(rig)?).args(ports))?.ready()
}

fn rust(rig: &Rig, ports: [&str; 2], flags: &str) -> io::Result<f64> {
    rate(start(
        None,
        &format!(
            "bridge {} {flags} --cpus {} --duration {:?}",
            ports.join(" "),
            rig.cpu,
            rig.window
        ),
    )?)
}

pub fn libpcap() -> Vec<Row> {
    vec![
        Row::on_veth("one libpcap forwarder, 64 B between two veth pairs", "Mpps")
            .with("the drop-in, on xdp:", PCAP, |rig| {
                across(rig, 64, |middle| {
                    through_drop_in(
                        rig,
                        peers::pinned(middle, rig.cpu, "env"),
                        ["xdp:left", "xdp:right"],
                    )
                })
            })
            .with("the system's libpcap", PCAP, |rig| {
                across(rig, 64, |middle| PCAP_FORWARDER.start(rig, middle, &["left", "right"]))
            })
            .ratio_at_least(1.4),
        Row::in_memory("the same program, 64 B in memory", "Mpps")
            .with("the drop-in", PCAP, |rig| {
                let stopped = through_drop_in(rig, peers::on_cpus(&[rig.cpu]), ONE_WAY).and_then(
                    |forwarder| {
                        std::thread::sleep(rig.window);
                        forwarder.stop()?.success()
                    },
                )?;
                let ports =
                    stopped.stderr.lines().filter_map(|line| serde_json::from_str(line).ok());
                let rate = |port: serde_json::Value| {
                    Some(port["sent"].as_f64()? / port["seconds"].as_f64()? / 1e6)
                };
                ports
                    .filter_map(rate)
                    .reduce(f64::max)
                    .ok_or_else(|| io::Error::other("it printed no summary"))
            })
            .with("netslice bridge", &[], |rig| rust(rig, ONE_WAY, ""))
            .ratio_at_least(0.3),
    ]
}

pub fn library() -> Vec<Row> {
    let socket = |row: Row, batch: &'static str| {
        row.with(format!("batches of {batch}"), &[Need::Source(&SOCKET_FORWARDER)], move |rig| {
            across(rig, 64, |middle| {
                SOCKET_FORWARDER.start(rig, middle, &["xdp:left", "xdp:right", batch])
            })
        })
    };
    vec![
        Row::in_memory("exchanging addresses, 64 B in memory", "Mpps")
            .with("examples/c/zero_copy.c", &[Need::Source(&ZERO_COPY_FORWARDER)], |rig| {
                let mut command = peers::on_cpus(&[rig.cpu]);
                command.arg(ZERO_COPY_FORWARDER.build(rig)?).args(["null:"; 2]);
                let forwarder = Process::spawn(&mut command)?.ready()?;
                let started = Instant::now();
                std::thread::sleep(rig.window);
                let (seconds, ended) =
                    (started.elapsed().as_secs_f64(), forwarder.stop()?.success()?);
                let sent: f64 = ended
                    .stdout
                    .trim_start_matches("sent")
                    .trim()
                    .parse()
                    .map_err(io::Error::other)?;
                Ok(sent / seconds / 1e6)
            })
            .with("netslice bridge --swap-macs", &[], |rig| rust(rig, ["null:"; 2], "--swap-macs"))
            .ratio_at_least(0.85),
        ["256", "1"]
            .into_iter()
            .fold(Row::on_veth("examples/c/socket.c on xdp:, 64 B", "Mpps"), socket),
    ]
}
