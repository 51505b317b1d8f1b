//! What edges, fused stages and mappings cost.

use super::sum_over_both_cpus;
use crate::peers::dpdk::{self, TESTPMD};
use crate::programs::{sent_rate, start, start_graph, summary};
use crate::stages::steps_per_microsecond;
use crate::{Rig, Row, scratch};
use netslice_lab::{Line, Namespace, Process};
use std::io;
use std::process::Command;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

static STEPS_PER_MICROSECOND: LazyLock<f64> = LazyLock::new(steps_per_microsecond);
pub const MANY_FLOWS: &str = "null:,flows=25000";

/// Starts the graph `input -> stages… -> null:`. Each stage is the inside of a TOML table.
pub fn start_chain(
    rig: &Rig,
    namespace: Option<&Namespace>,
    input: &str,
    stages: &[String],
    flags: &str,
) -> io::Result<Process> {
    // Two chains may start at once, so each gets a file of its own.
    static FILES: AtomicUsize = AtomicUsize::new(0);
    let names: String = (0..stages.len()).map(|n| format!("s{n} -> ")).collect();
    let mut lines = vec![
        format!("links = ['in -> {names}out']"),
        format!("ports = {{ in = '{input}', out = 'null:' }}"),
    ];
    for (n, stage) in stages.iter().enumerate() {
        lines.push(format!("stages.s{n} = {{ {stage} }}"));
    }
    let file = scratch::write_lines(rig, &format!("{}.toml", FILES.fetch_add(1, Relaxed)), lines)?;
    start_graph(namespace, &file, flags)
}

/// The Mpps out of a chain in memory.
fn chain_rate(rig: &Rig, input: &str, stages: &[String], flags: &str) -> io::Result<f64> {
    let flags = format!("--duration {:?} {flags}", rig.window);
    sent_rate(start_chain(rig, None, input, stages, &flags)?)
}

/// A stage that computes for this long on each frame.
pub fn work(microseconds: f64) -> String {
    format!("type = 'work', steps = {:.0}", microseconds * *STEPS_PER_MICROSECOND)
}

/// How the work is spread over the two CPUs. The slice is always on the first.
#[derive(Clone, Copy)]
pub enum Mapping {
    /// All of the work is on the slice's thread.
    Fused,
    /// Each CPU does half of the work on every frame.
    Pipeline,
    /// Each CPU has a replica, with this value of `spread`.
    Replicas(&'static str),
}

pub const TWO_CORE_MAPPINGS: [(&str, Mapping); 4] = [
    ("two replicas, flows pinned", Mapping::Replicas("flow")),
    ("two replicas, order restored", Mapping::Replicas("ordered")),
    ("two replicas, unordered", Mapping::Replicas("unordered")),
    ("a pipeline of two halves", Mapping::Pipeline),
];

impl Mapping {
    pub fn stages(self, rig: &Rig, microseconds: f64) -> Vec<String> {
        let whole = work(microseconds);
        let half = work(microseconds / 2.0);
        match self {
            Mapping::Fused => vec![whole],
            Mapping::Pipeline => vec![half.clone(), format!("{half}, cpus = {}", rig.cpu)],
            Mapping::Replicas(spread) => {
                vec![format!("{whole}, cpus = '{}', spread = '{spread}'", rig.both_cpus())]
            }
        }
    }
}

pub fn mappings() -> Vec<Row> {
    let mut row = Row::in_memory("a stage of 1 µs a frame, two cores", "Mpps");
    for (name, mapping) in TWO_CORE_MAPPINGS {
        row = row.with(name, &[], move |rig| {
            let flags = format!("--slices 1 --cpus {}", rig.both_cpus());
            chain_rate(rig, MANY_FLOWS, &mapping.stages(rig, 1.0), &flags)
        });
    }
    row = row.with("two processes, one core each", &[], |rig| {
        sum_over_both_cpus(rig, |cpu| {
            chain_rate(rig, MANY_FLOWS, &[work(1.0)], &format!("--cpus {cpu}"))
        })
    });
    vec![row.all_at_least(0.9)]
}

/// The nanoseconds that one more empty stage adds for each frame.
fn fused_stage_time(rig: &Rig) -> io::Result<f64> {
    const EXTRA_STAGES: usize = 32;
    let flags = format!("--cpus {}", rig.cpu);
    let long = 1e3 / chain_rate(rig, "null:", &vec![work(0.0); 1 + EXTRA_STAGES], &flags)?;
    let short = 1e3 / chain_rate(rig, "null:", &[work(0.0)], &flags)?;
    Ok((long - short) / EXTRA_STAGES as f64)
}

pub fn fused() -> Vec<Row> {
    vec![
        Row::in_memory("time for a packet, one core", "ns")
            .with("each further empty fused stage", &[], fused_stage_time)
            .with("testpmd mac, null devices", &[TESTPMD], |rig| {
                Ok(1e3 / dpdk::in_memory_rate(rig)?)
            })
            .ratio_at_most(0.02),
    ]
}

/// The nanoseconds that both threads together spend on one pointer in DPDK's ring test.
fn rte_ring(rig: &Rig) -> io::Result<f64> {
    // Line buffering lets us end the long test as soon as our figure is out.
    let mut command = Command::new("stdbuf");
    command.env("DPDK_TEST", "ring_perf_autotest").args(["-oL", "dpdk-test"]);
    dpdk::prepare(rig, &mut command);
    command.args([dpdk::LOG_CLOCK, "-m", "512", "-l", &rig.both_cpus()]);
    let test = Process::spawn(&mut command)?.saying("using all")?;
    let output = test.stdout();
    let (_, on_two_cores) = output.split_once("### Testing using two").unwrap_or_default();
    dpdk::nanoseconds(on_two_cores, "SP/SC: bulk (size: 32):", &(test.stderr() + &output))
}

pub fn edge() -> Vec<Row> {
    vec![
        Row::in_memory("between two threads in 32s, both sides' time for a frame", "ns")
            .with("netslice edge", &[], |rig| {
                netslice::inspect::edge_nanoseconds([rig.hosts_cpu, rig.cpu], 32, rig.window)
                    .map_err(io::Error::other)
            })
            .with("rte_ring, SP/SC bulk", &[dpdk::TEST], rte_ring)
            .ratio_at_most(1.0),
    ]
}

/// Whether a graph with this much work for each frame loses none of 100,000 a second.
fn keeps_up(rig: &Rig, line: &Line, mapping: Mapping, microseconds: f64) -> io::Result<bool> {
    const RATE: f64 = 100_000.0;
    let count = (RATE * rig.window.as_secs_f64() / 2.0) as u64;
    let flags =
        format!("--slices 1 --placement same-core --cpus {} {}", rig.both_cpus(), Rig::TIME_LIMIT);
    let stages = mapping.stages(rig, microseconds);
    let graph = start_chain(rig, Some(&line.middle), "xdp:left", &stages, &flags)?;
    let traffic = format!(
        "gen xdp:eth0 --src 198.18.0.0/22 --rate {RATE}pps --count {count} {}",
        rig.on_cpu()
    );
    let sender = summary(start(Some(&line.a), &traffic)?.wait()?)?;
    // The sender shares a CPU with the graph, which could otherwise pass by slowing it down.
    let sender_kept_pace = sender.seconds < 1.02 * count as f64 / RATE;
    let forwarded = summary(graph.stop()?)?.account.sent;
    Ok(sender_kept_pace && forwarded >= count)
}

/// The most microseconds of work for each frame at which the graph keeps up, found by bisection.
fn budget(rig: &Rig, mapping: Mapping) -> io::Result<f64> {
    let line = Line::new()?;
    let mut passes = 0.0;
    let mut fails = 32.0;
    for _ in 0..6 {
        let microseconds = (passes + fails) / 2.0;
        if keeps_up(rig, &line, mapping, microseconds)? {
            passes = microseconds;
        } else {
            fails = microseconds;
        }
    }
    Ok(passes)
}

pub fn budgets() -> Vec<Row> {
    let mut row = Row::on_veth("work for each frame without loss, at 100 kpps on one queue", "µs")
        .with("fused", &[], |rig| budget(rig, Mapping::Fused));
    for (name, mapping) in TWO_CORE_MAPPINGS {
        row = row.with(name, &[], move |rig| budget(rig, mapping));
    }
    vec![row]
}

fn counting(stage: &'static str, slices: usize) -> impl Fn(&Rig) -> io::Result<f64> {
    move |rig| {
        let flags = format!("--slices {slices} --cpus {}", rig.both_cpus());
        chain_rate(rig, MANY_FLOWS, &[stage.into()], &flags)
    }
}

pub fn pinning() -> Vec<Row> {
    vec![
        Row::in_memory("counting 25,000 flows that arrive on every slice", "Mpps")
            .with("two slices, flows pinned", &[], counting("type = 'pinned'", 2))
            .with("two slices, one table, one lock", &[], counting("type = 'locked', locks = 1", 2))
            .with(
                "two slices, one table, 1,024 locks",
                &[],
                counting("type = 'locked', locks = 1024", 2),
            )
            .with("one slice", &[], counting("type = 'pinned'", 1)),
    ]
}
