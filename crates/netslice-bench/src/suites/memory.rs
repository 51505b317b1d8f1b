//! Packet rates between in-memory ports, where no kernel hides our own cost.

use crate::peers::{self, TESTPMD};
use crate::programs::{start, summary};
use crate::{Rig, Row};
use netslice_cli::bench::median;
use netslice_lab::{Process, wait_until};
use std::io;

pub const BATCHES: [usize; 9] = [1, 2, 4, 8, 16, 32, 64, 128, 256];

/// Every frame is taken from the pool, written, has its MACs read and rewritten, and is freed.
fn bridge(rig: &Rig, flags: &str) -> io::Result<Process> {
    start(None, &format!("bridge null: null: --swap-macs --duration {:?} {flags}", rig.window))
}

/// Millions of frames a second that the ports took, in both directions together.
pub fn rate(bridge: Process) -> io::Result<f64> {
    let summary = summary(bridge.wait()?)?;
    Ok(summary.account.sent as f64 / summary.seconds / 1e6)
}

/// The median of the rates that testpmd prints for a `direction`, over all its `ports`. It prints
/// them once a second, and those of the first `skipped` seconds are left out.
pub fn steady_rate(
    rig: &Rig,
    testpmd: &Process,
    direction: &str,
    ports: usize,
    skipped: usize,
) -> io::Result<f64> {
    let seconds = || {
        let output = testpmd.stdout();
        let end = format!("{direction}-bps");
        let rates = output
            .split(&format!("{direction}-pps:"))
            .skip(1 + skipped * ports)
            .filter_map(|rest| rest.split_once(&end)?.0.trim().parse().ok())
            .collect::<Vec<f64>>();
        rates.chunks_exact(ports).map(|rates| rates.iter().sum::<f64>() / 1e6).collect::<Vec<_>>()
    };
    std::thread::sleep(rig.window);
    wait_until("testpmd's rates", || seconds().len() as f64 >= rig.window.as_secs_f64())?;
    Ok(median(&mut seconds()))
}

pub fn testpmd(rig: &Rig) -> io::Result<f64> {
    steady_rate(
        rig,
        &peers::testpmd(rig, None, rig.cpu, &["net_null0", "net_null1"], "mac")?,
        "Tx",
        2,
        1,
    )
}

/// The sum of what `alone` measures on each of the two CPUs at the same time.
pub fn together(rig: &Rig, alone: impl Fn(usize) -> io::Result<f64> + Sync) -> io::Result<f64> {
    let both = std::thread::scope(|scope| {
        let alone = &alone;
        [rig.hosts_cpu, rig.cpu]
            .map(|cpu| scope.spawn(move || alone(cpu)))
            .map(|thread| thread.join())
    });
    both.into_iter().map(|rate| rate.map_err(|_| io::Error::other("a thread panicked"))?).sum()
}

pub fn null() -> Vec<Row> {
    vec![
        Row::in_memory("64 B in memory, one core", "Mpps")
            .with("netslice bridge null: null: --swap-macs", &[], |rig| {
                rate(bridge(rig, &format!("--cpus {}", rig.cpu))?)
            })
            .with("testpmd mac, null devices", &[TESTPMD], testpmd)
            .ratio_at_least(2.5),
    ]
}

pub fn scaling() -> Vec<Row> {
    vec![
        Row::in_memory("64 B in memory, two cores", "Mpps")
            .with("one process, two slices", &[], |rig| {
                rate(bridge(rig, &format!("--slices 2 --cpus {},{}", rig.hosts_cpu, rig.cpu))?)
            })
            .with("two processes, one slice each", &[], |rig| {
                together(rig, |cpu| rate(bridge(rig, &format!("--cpus {cpu}"))?))
            })
            .ratio_at_least(0.95),
    ]
}

pub fn batch() -> Vec<Row> {
    let with = |row: Row, batch| {
        row.with(format!("--batch {batch}"), &[], move |rig| {
            rate(bridge(rig, &format!("--cpus {} --batch {batch}", rig.cpu))?)
        })
    };
    vec![
        BATCHES
            .into_iter()
            .fold(Row::in_memory("bridge null: null: --swap-macs, 64 B", "Mpps"), with),
    ]
}
