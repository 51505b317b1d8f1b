//! 64-byte frames from one process to another. One writes each frame, and the other reads it.

use crate::peers::dpdk::{self, TESTPMD};
use crate::programs::{start, summary};
use crate::{Rig, Row};
use std::io;

/// `sender_options` are appended to the sender's port.
fn netslice(rig: &Rig, backend: &str, sender_options: &str) -> io::Result<f64> {
    let port = format!("{backend}:{}", rig.folder().join(backend).display());
    let sink = start(None, &format!("sink {port} {}", rig.on_cpu()))?;
    let flags = format!("--cpus {} --duration {:?}", rig.hosts_cpu, rig.window);
    let sender = start(None, &format!("gen {port}{sender_options} {flags}"))?;
    let seconds = summary(sender.wait()?)?.seconds;
    let report = sink.stop()?.json()?;
    match report["test_packets"].as_f64() {
        Some(packets) if report["lost"] == 0 => Ok(packets / seconds / 1e6),
        _ => Err(io::Error::other("packets were lost")),
    }
}

fn testpmd(rig: &Rig) -> io::Result<f64> {
    let socket = rig.folder().join("testpmd");
    let _ = std::fs::remove_file(&socket);
    let device =
        |role| format!("net_memif0,role={role},socket={},socket-abstract=no", socket.display());
    let receiver = dpdk::testpmd(rig, None, rig.cpu, &[&device("server")], "rxonly")?;
    let _sender = dpdk::testpmd(rig, None, rig.hosts_cpu, &[&device("client")], "txonly")?;
    // The second that is under way is skipped too, since it began before the sender did.
    let skipped = receiver.stdout().matches("Rx-pps:").count() + 1;
    dpdk::steady_rate(rig, &receiver, "Rx", 1, skipped)
}

pub fn pipes() -> Vec<Row> {
    vec![
        Row::in_memory("64 B between two processes", "Mpps")
            .with("netslice gen pipe: to sink pipe:", &[], |rig| netslice(rig, "pipe", ""))
            .with("netslice gen memif: to sink memif:", &[], |rig| {
                netslice(rig, "memif", ",role=client")
            })
            .with("testpmd txonly to rxonly, memif", &[TESTPMD], testpmd)
            .each_at_least(&[2.5, 1.0]),
    ]
}
