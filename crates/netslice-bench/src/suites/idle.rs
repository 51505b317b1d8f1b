//! What a bridge costs when little happens: CPU, memory and round-trip time.

use crate::programs::{on_pinned_thread, start, summary};
use crate::{Rig, Row};
use netslice_cli::bench::median;
use netslice_lab::{Line, Process, transfer};
use std::io;
use std::time::{Duration, Instant};

const PORT_PAIRS: [&str; 2] = ["left right", "xdp:left xdp:right"];

fn bridge(rig: &Rig, line: &Line, ports: &str) -> io::Result<Process> {
    start(Some(&line.middle), &format!("bridge {ports} {}", rig.on_cpu()))
}

/// The percentage of a core that a bridge uses while `rate` packets a second cross it.
fn cpu_use(rig: &Rig, ports: &str, rate: u64) -> io::Result<f64> {
    let line = Line::new()?;
    let traffic = format!("gen packet:eth0 --rate {rate}pps {}", rig.on_hosts_cpu());
    let _generator = if rate > 0 { Some(start(Some(&line.a), &traffic)?) } else { None };
    let bridge = bridge(rig, &line, ports)?;
    std::thread::sleep(rig.window);
    let summary = summary(bridge.stop()?)?;
    let arrived = line.b.counters("eth0")?.received as f64;
    if arrived < 0.9 * rate as f64 * summary.seconds {
        return Err(io::Error::other(format!("too few packets arrived: {}", summary.account)));
    }
    Ok(100.0 * summary.cpu_seconds / summary.seconds)
}

/// The peak resident memory of a bridge that has carried bulk TCP, in MiB.
fn peak_memory(rig: &Rig, ports: &str) -> io::Result<f64> {
    let line = Line::new()?.address_hosts()?;
    let bridge = bridge(rig, &line, ports)?;
    let (client, server) = transfer::connect(&line.a, &line.b, Line::B[0])?;
    transfer::tcp(&client, &server, 64 << 20)?;
    Ok(bridge.status("VmHWM")? as f64 / 1024.0)
}

fn cost_row(
    title: &str,
    unit: &'static str,
    limit: f64,
    measure: fn(&Rig, &str) -> io::Result<f64>,
) -> Row {
    let mut row = Row::on_veth(title, unit);
    for ports in PORT_PAIRS {
        row =
            row.with(format!("bridge {ports}"), &[], move |rig| measure(rig, ports)).at_most(limit);
    }
    row
}

pub fn idle() -> Vec<Row> {
    const CORE: &str = "% of a core";
    vec![
        cost_row("CPU without traffic", CORE, 1.0, |rig, ports| cpu_use(rig, ports, 0)),
        cost_row("CPU at 1,000 packets/s", CORE, 10.0, |rig, ports| cpu_use(rig, ports, 1000)),
        cost_row("peak resident memory of one slice", "MiB", 32.0, peak_memory),
    ]
}

/// The median time for a UDP datagram to cross a bridge and come back, in µs.
fn round_trip<T>(
    rig: &Rig,
    pause: Duration,
    bridge: impl FnOnce(&Line) -> io::Result<T>,
) -> io::Result<f64> {
    let line = Line::new()?.address_hosts()?;
    let _bridge = bridge(&line)?;
    let sockets = transfer::udp_pair([(&line.a, Line::A[0]), (&line.b, Line::B[0])])?;
    on_pinned_thread(rig.hosts_cpu, || {
        let started = Instant::now();
        let mut times = Vec::new();
        while times.is_empty() || started.elapsed() < rig.window {
            times.push(transfer::round_trip(&sockets, times.len() as u64)?.as_secs_f64() * 1e6);
            std::thread::sleep(pause);
        }
        Ok(median(&mut times))
    })
}

fn latency_row(title: &str, pause: Duration) -> Row {
    let mut row = Row::on_veth(title, "µs");
    for ports in PORT_PAIRS {
        row = row.with(format!("bridge {ports}"), &[], move |rig| {
            round_trip(rig, pause, |line| bridge(rig, line, ports))
        });
    }
    row.with("kernel bridge", &[], move |rig| {
        round_trip(rig, pause, |line| line.middle.kernel_bridge("bridge", &["left", "right"]))
    })
}

pub fn latency() -> Vec<Row> {
    vec![
        latency_row("UDP round trip, back to back", Duration::ZERO),
        latency_row("UDP round trip after a pause of 1 ms", Duration::from_millis(1)),
    ]
}
