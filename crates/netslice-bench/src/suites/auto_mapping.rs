//! How well and how fast `--mapping auto` follows the load of a stage that takes 1 µs a frame.

use super::graphs::{MANY_FLOWS, Mapping, TWO_CORE_MAPPINGS, start_chain, work};
use crate::programs::start;
use crate::{Rig, Row};
use netslice::Summary;
use netslice::control::Instance;
use netslice_lab::{Process, wait_until};
use std::io;
use std::time::{Duration, Instant};

/// How long after the start of an overload the mapping has to be right.
const SETTLING: Duration = Duration::from_secs(2);
const STEADY: Duration = Duration::from_secs(20);

fn start_on_one_queue(
    rig: &Rig,
    input: &str,
    stages: &[String],
    flags: &str,
) -> io::Result<Process> {
    let flags = format!("--slices 1 --cpus {} {flags} {}", rig.both_cpus(), Rig::TIME_LIMIT);
    start_chain(rig, None, input, stages, &flags)
}

fn start_auto(rig: &Rig, input: &str) -> io::Result<Process> {
    start_on_one_queue(rig, input, &[work(1.0)], "--mapping auto")
}

fn sample(graph: &Process) -> io::Result<Summary> {
    let instance = Instance::find(Some(&graph.id().to_string()));
    instance.and_then(|it| it.stats()).map_err(io::Error::other)
}

/// Samples from the start and the end of a `window` that begins after [`SETTLING`].
fn settled_samples(graph: &Process, window: Duration) -> io::Result<[Summary; 2]> {
    std::thread::sleep(SETTLING);
    let before = sample(graph)?;
    std::thread::sleep(window);
    Ok([before, sample(graph)?])
}

fn settled_rate(rig: &Rig, graph: &Process) -> io::Result<f64> {
    let [before, after] = settled_samples(graph, rig.window)?;
    Ok((after.account.sent - before.account.sent) as f64 / (after.seconds - before.seconds) / 1e6)
}

fn remaps_under_steady_load(rig: &Rig) -> io::Result<f64> {
    let remaps = |summary: Summary| summary.stages[0].auto.as_ref().map_or(0, |it| it.remaps);
    let [before, after] = settled_samples(&start_auto(rig, MANY_FLOWS)?, STEADY)?.map(remaps);
    Ok((after - before) as f64)
}

/// The seconds from the end of an overload until the stage is fused again.
fn time_to_fuse(rig: &Rig) -> io::Result<f64> {
    let pipe = format!("pipe:{}", rig.folder().join("auto").display());
    let graph = start_auto(rig, &pipe)?;
    let is_fused = || sample(&graph).is_ok_and(|summary| summary.stages[0].spread.is_none());
    let sender =
        start(None, &format!("gen {pipe} --flows 25000 --src 198.18.0.0/16 {}", rig.on_cpu()))?;
    wait_until("the stage to be replicated", || !is_fused())?;
    std::thread::sleep(SETTLING);
    let started = Instant::now();
    sender.stop()?;
    wait_until("the stage to be fused", is_fused)?;
    Ok(started.elapsed().as_secs_f64())
}

pub fn rows() -> Vec<Row> {
    let mut rates = Row::in_memory("an overloaded stage of 1 µs a frame, from 2 s on", "Mpps")
        .with("auto", &[], |rig| settled_rate(rig, &start_auto(rig, MANY_FLOWS)?));
    for (name, mapping) in TWO_CORE_MAPPINGS.into_iter().chain([("fused", Mapping::Fused)]) {
        let measure = move |rig: &Rig| {
            settled_rate(rig, &start_on_one_queue(rig, MANY_FLOWS, &mapping.stages(rig, 1.0), "")?)
        };
        rates = rates.with(name, &[], measure).ratio_at_least(0.9);
    }
    vec![
        rates,
        Row::in_memory("remaps in the 20 s after that", "remaps")
            .with("auto", &[], remaps_under_steady_load)
            .at_most(0.0),
        Row::in_memory("from the load's end until it is fused", "s")
            .with("auto", &[], time_to_fuse)
            .at_most(10.0),
    ]
}
