//! What edges, fused stages and mappings cost.

use super::memory::{testpmd, together};
use crate::peers::{self, TESTPMD};
use crate::programs::{start, summary};
use crate::stages::steps_per_microsecond;
use crate::{Need, Rig, Row};
use netslice_lab::{Line, Namespace, Process};
use std::io;
use std::process::Command;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

static STEPS: LazyLock<f64> = LazyLock::new(steps_per_microsecond);
const FLOWS: &str = "null:,flows=25000";

/// Starts `input -> stages… -> null:`, where a stage is the inside of a TOML table.
fn chain(
    rig: &Rig,
    inside: Option<&Namespace>,
    input: &str,
    stages: &[String],
    flags: &str,
) -> io::Result<Process> {
    static FILES: AtomicUsize = AtomicUsize::new(0);
    let names: String = (0..stages.len()).map(|n| format!("s{n} -> ")).collect();
    let tables =
        stages.iter().enumerate().map(|(n, stage)| format!("stages.s{n} = {{ {stage} }}\n"));
    let text =
        format!("links = ['in -> {names}out']\nports = {{ in = '{input}', out = 'null:' }}\n");
    let path = rig.folder().join(format!("{}.toml", FILES.fetch_add(1, Relaxed)));
    std::fs::write(&path, text + &tables.collect::<String>())?;
    crate::programs::start_graph(inside, &path, flags)
}

/// Millions of frames a second out of a chain in memory.
fn rate(rig: &Rig, input: &str, stages: &[String], flags: &str) -> io::Result<f64> {
    let summary = summary(
        chain(rig, None, input, stages, &format!("--duration {:?} {flags}", rig.window))?.wait()?,
    )?;
    Ok(summary.account.sent as f64 / summary.seconds / 1e6)
}

fn work(microseconds: f64, mapping: &str) -> String {
    format!("type = 'work', steps = {:.0}{mapping}", microseconds * *STEPS)
}

fn both_cpus(rig: &Rig) -> String {
    format!("{},{}", rig.hosts_cpu, rig.cpu)
}

/// The stages for `microseconds` of work, with the slice on the first CPU.
fn mapped(rig: &Rig, mapping: &str, microseconds: f64) -> Vec<String> {
    match mapping {
        "fused" => vec![work(microseconds, "")],
        "pipeline" => vec![
            work(microseconds / 2.0, ""),
            work(microseconds / 2.0, &format!(", cpus = {}", rig.cpu)),
        ],
        spread => {
            vec![work(microseconds, &format!(", cpus = '{}', spread = '{spread}'", both_cpus(rig)))]
        }
    }
}

const MAPPINGS: [(&str, &str); 4] = [
    ("two replicas, flows pinned", "flow"),
    ("two replicas, order restored", "ordered"),
    ("two replicas, unordered", "unordered"),
    ("a pipeline of two halves", "pipeline"),
];

pub fn mappings() -> Vec<Row> {
    let with = |row: Row, (name, mapping): (&str, &'static str)| {
        row.with(name, &[], move |rig| {
            rate(
                rig,
                FLOWS,
                &mapped(rig, mapping, 1.0),
                &format!("--slices 1 --cpus {}", both_cpus(rig)),
            )
        })
    };
    let row = MAPPINGS
        .into_iter()
        .fold(Row::in_memory("a stage of 1 µs a frame, two cores", "Mpps"), with);
    let alone = |rig: &Rig| {
        together(rig, |cpu| rate(rig, FLOWS, &[work(1.0, "")], &format!("--cpus {cpu}")))
    };
    vec![row.with("two processes, one core each", &[], alone).all_at_least(0.9)]
}

pub fn fused() -> Vec<Row> {
    const MORE: usize = 32;
    let each_further = |rig: &Rig| {
        let time = |stages| {
            rate(rig, "null:", &vec![work(0.0, ""); stages], &format!("--cpus {}", rig.cpu))
        };
        Ok((1e3 / time(1 + MORE)? - 1e3 / time(1)?) / MORE as f64)
    };
    vec![
        Row::in_memory("time for a packet, one core", "ns")
            .with("each further empty fused stage", &[], each_further)
            .with("testpmd mac, null devices", &[TESTPMD], |rig| {
                testpmd(rig).map(|rate| 1e3 / rate)
            })
            .ratio_at_most(0.02),
    ]
}

/// It prints the cycles of both threads together, for one pointer.
fn rte_ring(rig: &Rig) -> io::Result<f64> {
    let mut command = Command::new("stdbuf");
    command.env("DPDK_TEST", "ring_perf_autotest").env("RUNTIME_DIRECTORY", rig.folder());
    command
        .args(["-oL", "dpdk-test", "-m", "512", "-l", &both_cpus(rig)])
        .args(peers::DPDK_ALONE.split(' '));
    let test = Process::spawn(&mut command)?.saying("using all")?;
    let output = test.stdout();
    let two_cores = output.split_once("### Testing using two").unwrap_or_default().1;
    peers::nanoseconds(two_cores, "SP/SC: bulk (size: 32):", &(test.stderr() + &output))
}

pub fn edge() -> Vec<Row> {
    let ours = |rig: &Rig| {
        netslice::inspect::edge_nanoseconds([rig.hosts_cpu, rig.cpu], 32, rig.window)
            .map_err(io::Error::other)
    };
    vec![
        Row::in_memory("between two threads in 32s, both sides' time for a frame", "ns")
            .with("netslice edge", &[], ours)
            .with("rte_ring, SP/SC bulk", &[Need::Program("dpdk-test")], rte_ring)
            .ratio_at_most(1.0),
    ]
}

/// The most microseconds for a frame at which none of 100,000 a second is lost, by bisection.
fn budget(rig: &Rig, mapping: &str) -> io::Result<f64> {
    let line = Line::new()?;
    let count = (100_000.0 * rig.window.as_secs_f64() / 2.0) as u64;
    let mut passes = 0.0;
    let mut fails = 32.0;
    for _ in 0..6 {
        let microseconds: f64 = (passes + fails) / 2.0;
        let flags = format!(
            "--slices 1 --placement same-core --cpus {} {}",
            both_cpus(rig),
            Rig::TIME_LIMIT
        );
        let graph = chain(
            rig,
            Some(&line.middle),
            "xdp:left",
            &mapped(rig, mapping, microseconds),
            &flags,
        )?;
        let sender = format!(
            "gen xdp:eth0 --src 198.18.0.0/22 --rate 100kpps --count {count} --cpus {} {}",
            rig.cpu,
            Rig::TIME_LIMIT
        );
        let sent = summary(start(Some(&line.a), &sender)?.wait()?)?;
        let kept_pace = sent.seconds < 1.02 * count as f64 / 1e5;
        let whole = summary(graph.stop()?)?.account.sent >= count;
        *(if kept_pace && whole { &mut passes } else { &mut fails }) = microseconds;
    }
    Ok(passes)
}

pub fn budgets() -> Vec<Row> {
    let with = |row: Row, (name, mapping): (&str, &'static str)| {
        row.with(name, &[], move |rig| budget(rig, mapping))
    };
    let all = [("fused", "fused")].into_iter().chain(MAPPINGS);
    vec![all.fold(
        Row::on_veth("work for each frame without loss, at 100 kpps on one queue", "µs"),
        with,
    )]
}

pub fn pinning() -> Vec<Row> {
    let with = |row: Row, (name, stage, slices): (&str, &'static str, usize)| {
        row.with(name, &[], move |rig| {
            rate(
                rig,
                FLOWS,
                &[stage.into()],
                &format!("--slices {slices} --cpus {}", both_cpus(rig)),
            )
        })
    };
    let all = [
        ("two slices, flows pinned", "type = 'pinned'", 2),
        ("two slices, one table, one lock", "type = 'locked', locks = 1", 2),
        ("two slices, one table, 1,024 locks", "type = 'locked', locks = 1024", 2),
        ("one slice", "type = 'pinned'", 1),
    ];
    vec![
        all.into_iter()
            .fold(Row::in_memory("counting 25,000 flows that arrive on every slice", "Mpps"), with),
    ]
}
