//! Programs in C: one on libpcap through the drop-in, and the examples of libnetslice.

use super::forwarding::{forwarding_rate, libpcap_rate};
use crate::peers::{PCAP_FORWARDER, SOCKET_FORWARDER, ZERO_COPY_FORWARDER, word_after};
use crate::programs::{self, pinned, sent_rate, start};
use crate::{Need, Rig, Row};
use netslice_lab::{Namespace, Process};
use serde_json::Value;
use std::io;
use std::time::Instant;

/// Ports on which frames go only one way, since the libpcap forwarder has only one loop.
const ONE_WAY: [&str; 2] = ["null:", "null:,flows=0"];

/// Starts the libpcap forwarder under `netslice exec`.
fn start_on_drop_in(
    rig: &Rig,
    namespace: Option<&Namespace>,
    ports: [&str; 2],
) -> io::Result<Process> {
    let mut command = pinned(namespace, &[rig.cpu], programs::netslice()?);
    command.args(["exec", "--summary", "--"]).arg(PCAP_FORWARDER.build(rig)?).args(ports);
    Process::spawn(&mut command)?.ready()
}

/// The Mpps that a port sent, if `line` is one of the drop-in's summaries.
fn port_rate(line: &str) -> Option<f64> {
    let port: Value = serde_json::from_str(line).ok()?;
    Some(port["sent"].as_f64()? / port["seconds"].as_f64()? / 1e6)
}

fn drop_in_in_memory(rig: &Rig) -> io::Result<f64> {
    let forwarder = start_on_drop_in(rig, None, ONE_WAY)?;
    std::thread::sleep(rig.window);
    let summaries = forwarder.stop()?.success()?.stderr;
    let rate = summaries.lines().filter_map(port_rate).reduce(f64::max);
    rate.ok_or_else(|| io::Error::other("it printed no summary"))
}

fn bridge(rig: &Rig, arguments: &str) -> io::Result<f64> {
    let arguments = format!("bridge {arguments} --cpus {} --duration {:?}", rig.cpu, rig.window);
    sent_rate(start(None, &arguments)?)
}

pub fn libpcap() -> Vec<Row> {
    let needs = [Need::Source(&PCAP_FORWARDER)];
    vec![
        Row::on_veth("one libpcap forwarder, 64 B between two veth pairs", "Mpps")
            .with("the drop-in, on xdp:", &needs, |rig| {
                forwarding_rate(rig, 64, |middle| {
                    start_on_drop_in(rig, Some(middle), ["xdp:left", "xdp:right"])
                })
            })
            .with("the system's libpcap", &needs, libpcap_rate)
            .ratio_at_least(1.0)
            .with("netslice bridge xdp: xdp:", &[], |rig| {
                super::forwarding::bridge(rig, "xdp", 64, &rig.on_cpu())
            })
            .ratio_at_least(0.95),
        Row::in_memory("the same program, 64 B in memory", "Mpps")
            .with("the drop-in", &needs, drop_in_in_memory)
            .with("netslice bridge", &[], |rig| bridge(rig, &ONE_WAY.join(" ")))
            .ratio_at_least(0.3),
    ]
}

fn zero_copy(rig: &Rig) -> io::Result<f64> {
    let forwarder = ZERO_COPY_FORWARDER.start(rig, None, &["null:", "null:"])?;
    let started = Instant::now();
    std::thread::sleep(rig.window);
    let seconds = started.elapsed().as_secs_f64();
    let output = forwarder.stop()?.success()?.stdout;
    let sent: f64 =
        word_after(&output, "sent").unwrap_or_default().parse().map_err(io::Error::other)?;
    Ok(sent / seconds / 1e6)
}

fn socket(rig: &Rig, batch: &str) -> io::Result<f64> {
    forwarding_rate(rig, 64, |middle| {
        SOCKET_FORWARDER.start(rig, Some(middle), &["xdp:left", "xdp:right", batch])
    })
}

pub fn library() -> Vec<Row> {
    vec![
        Row::in_memory("exchanging addresses, 64 B in memory", "Mpps")
            .with("examples/c/zero_copy.c", &[Need::Source(&ZERO_COPY_FORWARDER)], zero_copy)
            .with("netslice bridge --swap-macs", &[], |rig| bridge(rig, "null: null: --swap-macs"))
            .ratio_at_least(0.85),
        Row::on_veth("examples/c/socket.c on xdp:, 64 B", "Mpps")
            .with("batches of 256", &[Need::Source(&SOCKET_FORWARDER)], |rig| socket(rig, "256"))
            .with("batches of 1", &[Need::Source(&SOCKET_FORWARDER)], |rig| socket(rig, "1")),
    ]
}
