//! What a bridge costs when little happens: CPU, memory and round-trip time.

use crate::programs::{start, summary};
use crate::{Rig, Row};
use netslice::slice::CpuSet;
use netslice_cli::bench::median;
use netslice_lab::{Line, Process, transfer};
use std::io;
use std::time::{Duration, Instant};

const BRIDGES: [&str; 2] = ["left right", "xdp:left xdp:right"];

fn bridge(rig: &Rig, line: &Line, ports: &str) -> io::Result<Process> {
    start(Some(&line.middle), &format!("bridge {ports} {}", rig.on_cpu()))
}

/// The percentage of a core that a bridge uses while `rate` packets a second cross it.
fn cpu(rig: &Rig, ports: &str, rate: u64) -> io::Result<f64> {
    let line = Line::new()?;
    let flags =
        format!("gen packet:eth0 --rate {rate}pps --cpus {} {}", rig.hosts_cpu, Rig::TIME_LIMIT);
    let _generator = (rate > 0).then(|| start(Some(&line.a), &flags)).transpose()?;
    let bridge = bridge(rig, &line, ports)?;
    std::thread::sleep(rig.window);
    let summary = summary(bridge.stop()?)?;
    if (line.b.counters("eth0")?.received as f64) < 0.9 * rate as f64 * summary.seconds {
        return Err(io::Error::other(format!("too few packets arrived: {}", summary.account)));
    }
    Ok(100.0 * summary.cpu_seconds / summary.seconds)
}

/// The peak resident memory of a bridge that has carried bulk TCP, in MiB.
fn memory(rig: &Rig, ports: &str) -> io::Result<f64> {
    let line = Line::new()?.address_hosts()?;
    let bridge = bridge(rig, &line, ports)?;
    let (client, server) = transfer::connect(&line.a, &line.b, Line::B[0])?;
    transfer::tcp(&client, &server, 64 << 20)?;
    Ok(bridge.status("VmHWM")? as f64 / 1024.0)
}

pub fn idle() -> Vec<Row> {
    let row = |title, unit, limit, measure: fn(&Rig, &str) -> io::Result<f64>| {
        let with = |row: Row, ports| {
            row.with(format!("bridge {ports}"), &[], move |rig| measure(rig, ports)).at_most(limit)
        };
        BRIDGES.into_iter().fold(Row::on_veth(title, unit), with)
    };
    vec![
        row("CPU without traffic", "% of a core", 1.0, |rig, ports| cpu(rig, ports, 0)),
        row("CPU at 1,000 packets/s", "% of a core", 10.0, |rig, ports| cpu(rig, ports, 1000)),
        row("peak resident memory of one slice", "MiB", 32.0, memory),
    ]
}

/// The median time for a UDP datagram to cross and come back, in µs. No `ports` is the kernel's bridge.
fn round_trip(rig: &Rig, ports: Option<&str>, pause: Duration) -> io::Result<f64> {
    let line = Line::new()?.address_hosts()?;
    let _bridge = match ports {
        Some(ports) => Some(bridge(rig, &line, ports)?),
        None => line.middle.kernel_bridge("bridge", &["left", "right"]).map(|()| None)?,
    };
    let sockets = transfer::udp_pair([(&line.a, Line::A[0]), (&line.b, Line::B[0])])?;
    let window = rig.window;
    let cpu = rig.hosts_cpu;
    line.a.run(|| {
        CpuSet::from_iter([cpu]).pin().map_err(io::Error::other)?;
        let started = Instant::now();
        let mut times = Vec::new();
        while times.is_empty() || started.elapsed() < window {
            times.push(transfer::round_trip(&sockets, times.len() as u64)?.as_secs_f64() * 1e6);
            std::thread::sleep(pause);
        }
        Ok(median(&mut times))
    })
}

pub fn latency() -> Vec<Row> {
    let row = |title, pause| {
        let with = |row: Row, ports: Option<&'static str>| {
            let name = ports.map_or("kernel bridge".into(), |ports| format!("bridge {ports}"));
            row.with(name, &[], move |rig| round_trip(rig, ports, pause))
        };
        BRIDGES.map(Some).into_iter().chain([None]).fold(Row::on_veth(title, "µs"), with)
    };
    vec![
        row("UDP round trip, back to back", Duration::ZERO),
        row("UDP round trip after a pause of 1 ms", Duration::from_millis(1)),
    ]
}
