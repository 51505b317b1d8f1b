//! 64-byte frames from one process to another. One writes each, and the other reads it.

use super::memory::steady_rate;
use crate::peers::{self, TESTPMD};
use crate::programs::{start, summary};
use crate::{Rig, Row};
use std::io;

fn ours(rig: &Rig, kind: &str, client: &str) -> io::Result<f64> {
    let port = format!("{kind}:{}", rig.folder().join(kind).display());
    let sink = start(None, &format!("sink {port} {}", rig.on_cpu()))?;
    let sender = start(
        None,
        &format!("gen {port}{client} --cpus {} --duration {:?}", rig.hosts_cpu, rig.window),
    )?;
    let seconds = summary(sender.wait()?)?.seconds;
    let report = sink.stop()?.json()?;
    match (report["test_packets"].as_f64(), report["lost"].as_u64()) {
        (Some(packets), Some(0)) => Ok(packets / seconds / 1e6),
        _ => Err(io::Error::other("packets were lost")),
    }
}

fn testpmd(rig: &Rig) -> io::Result<f64> {
    let socket = rig.folder().join("testpmd");
    let _ = std::fs::remove_file(&socket);
    let device =
        |role| format!("net_memif0,role={role},socket={},socket-abstract=no", socket.display());
    let receiver = peers::testpmd(rig, None, rig.cpu, &[&device("server")], "rxonly")?;
    let _sender = peers::testpmd(rig, None, rig.hosts_cpu, &[&device("client")], "txonly")?;
    // The second that is under way began before the sender did.
    steady_rate(rig, &receiver, "Rx", 1, receiver.stdout().matches("Rx-pps:").count() + 1)
}

pub fn pipes() -> Vec<Row> {
    vec![
        Row::in_memory("64 B between two processes", "Mpps")
            .with("netslice gen pipe: to sink pipe:", &[], |rig| ours(rig, "pipe", ""))
            .with("netslice gen memif: to sink memif:", &[], |rig| {
                ours(rig, "memif", ",role=client")
            })
            .with("testpmd txonly to rxonly, memif", &[TESTPMD], testpmd)
            .each_at_least(&[2.5, 1.0]),
    ]
}
