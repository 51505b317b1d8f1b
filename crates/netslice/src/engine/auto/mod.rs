//! Automatic mapping: a thread that samples the load, asks the [`policy`], and remaps.
//!
//! It sleeps while all automatic stages are fused, until a thread says that it is saturated.

mod balance;
mod busy_time;
mod policy;
#[cfg(test)]
mod simulation;

pub use busy_time::BusyTime;

use super::Engine;
use super::coordinator::Request;
use super::handle::ANSWER_TIMEOUT;
use super::worker::Worker;
use crate::base::error::OrExplain;
use crate::graph::{GraphPlacement, Mapping};
use crate::{Bucket, ErrorKind, Replication, Result, Time};
use policy::{Change, Decision, Load, PERIOD, Policy, StageLoad};
use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::JoinHandle;
use std::time::Duration;

/// What one thread has done. The times are totals.
pub struct LoadSample {
    time: Time,
    busy: Duration,
    /// By node and number, the time that each replica has run for.
    replicas: BTreeMap<(usize, usize), Duration>,
    bucket_frames: Vec<(usize, Vec<u32>)>,
}

impl LoadSample {
    pub fn take(worker: &mut Worker) -> Self {
        let replicas = worker.dispatcher.replicas.iter();
        LoadSample {
            time: worker.io.cx.now,
            busy: worker.busy_time.total,
            replicas: replicas.map(|it| ((it.node, it.io.replica), it.busy())).collect(),
            bucket_frames: worker.dispatcher.steering.take_bucket_frames(&worker.graph),
        }
    }
}

/// The samples of all threads, and the placement that they were taken in.
struct Snapshot {
    threads: Vec<LoadSample>,
    placement: GraphPlacement,
    remaps: u64,
}

/// The thread that maps a run's automatic stages. Dropping it ends that.
pub struct AutoMapper {
    quits: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl AutoMapper {
    pub fn spawn(engine: &Arc<Engine>) -> Result<Self> {
        let quits = Arc::new(AtomicBool::new(false));
        let mapper = Mapper { engine: Arc::clone(engine), quits: Arc::clone(&quits) };
        let thread = std::thread::Builder::new().name("mapper".into()).spawn(move || mapper.run());
        let thread = thread.or_explain("netslice", "start a thread")?;
        engine.coordinator.set_mapper(thread.thread().clone());
        Ok(AutoMapper { quits, thread: Some(thread) })
    }
}

impl Drop for AutoMapper {
    fn drop(&mut self) {
        self.quits.store(true, Relaxed);
        if let Some(thread) = self.thread.take() {
            thread.thread().unpark();
            let _ = thread.join();
        }
    }
}

struct Mapper {
    engine: Arc<Engine>,
    quits: Arc<AtomicBool>,
}

impl Mapper {
    fn run(self) {
        let mut policy = Policy::default();
        while !self.quits.load(Relaxed) {
            std::thread::park();
            while let Err(error) = self.follow_load(&mut policy) {
                if error.kind() == ErrorKind::Stopped || !self.pause() {
                    return;
                }
                log::warn!("automatic mapping: {error}");
            }
        }
    }

    /// Returns whether the run goes on.
    fn pause(&self) -> bool {
        let started = std::time::Instant::now();
        while let Some(left) = PERIOD.checked_sub(started.elapsed())
            && !self.quits.load(Relaxed)
        {
            std::thread::park_timeout(left);
        }
        !self.quits.load(Relaxed)
    }

    /// Samples and decides, until nothing is left to watch.
    fn follow_load(&self, policy: &mut Policy) -> Result<()> {
        let mut before = self.snapshot()?;
        while self.pause() {
            let now = self.snapshot()?;
            // Someone else may have remapped a stage in between.
            if now.remaps == before.remaps {
                let load = self.load_between(&before, &now);
                if let Some(decision) = policy.decide(&load) {
                    self.carry_out(decision, now.remaps)?;
                    before = self.snapshot()?;
                    continue;
                }
                if load.is_at_rest() {
                    break;
                }
            }
            before = now;
        }
        Ok(())
    }

    fn snapshot(&self) -> Result<Snapshot> {
        let mut state = self.engine.state();
        let threads =
            self.engine.ask(&mut state, ANSWER_TIMEOUT, |_, reply| Request::Load(reply))?;
        Ok(Snapshot { threads, placement: state.placement.clone(), remaps: state.remaps })
    }

    fn load_between(&self, before: &Snapshot, now: &Snapshot) -> Load {
        let share = |thread: usize, time_of: &dyn Fn(&LoadSample) -> Option<Duration>| {
            let (old, new) = (before.threads.get(thread)?, now.threads.get(thread)?);
            let busy = time_of(new)?.saturating_sub(time_of(old)?);
            Some(busy.div_duration_f64(new.time.since(old.time).max(PERIOD / 2)).min(1.0))
        };
        let placement = &now.placement;
        let stage = |node: usize| {
            let own = &placement.nodes[node];
            let needs = &self.engine.graph.nodes[node].needs;
            let busy = |(replica, &thread): (usize, &usize)| {
                share(thread, &|sample| sample.replicas.get(&(node, replica)).copied())
            };
            StageLoad {
                is_auto: own.auto.is_some(),
                is_fused: own.is_fused,
                may_resize: self.engine.why_fixed(node).is_none(),
                may_be_ordered: matches!(needs.replication, Replication::Any)
                    && !needs.handoff
                    && own.auto.as_ref().is_some_and(|asked| asked.spread.is_none()),
                spread: own.spread,
                threads: own.active_threads().to_vec(),
                busy: own
                    .active_threads()
                    .iter()
                    .enumerate()
                    .map(|it| busy(it).unwrap_or(0.0))
                    .collect(),
                owners: Arc::clone(&own.owners),
                bucket_frames: bucket_frames(&now.threads, node),
                free_cpus: placement.cpus_free_for(node),
            }
        };
        let threads = 0..now.threads.len();
        Load {
            time: now.threads[0].time,
            slices: placement.slices,
            threads: threads
                .map(|it| share(it, &|sample| Some(sample.busy)).unwrap_or(0.0))
                .collect(),
            stages: (0..placement.nodes.len()).map(stage).collect(),
        }
    }

    fn carry_out(
        &self,
        Decision { stage: node, change, reason }: Decision,
        remaps: u64,
    ) -> Result<()> {
        let engine = &self.engine;
        let mut state = engine.state();
        let mut placement = state.placement.clone();
        let Some(asked) = placement.nodes[node].auto.clone().filter(|_| state.remaps == remaps)
        else {
            return Ok(());
        };
        match change {
            Change::Fuse => placement.place(&engine.graph, node, &asked)?,
            Change::Replicate { count, spread } => {
                let mapping = Mapping::new().replicas(count).spread(asked.spread.unwrap_or(spread));
                placement.place(&engine.graph, node, &mapping)?;
                placement.nodes[node].auto = Some(asked);
            }
            Change::MoveBuckets(owners) => placement.nodes[node].owners = owners,
        }
        let remapped = engine.apply_placement(&mut state, node, placement)?;
        log::info!(
            "{}, because {reason}; {} buckets moved in a pause of {:.1} ms",
            remapped.placement,
            remapped.moved_buckets,
            1000.0 * remapped.paused_seconds
        );
        let history = &mut state.auto_remaps[node];
        *history = (history.0 + 1, Some(reason));
        Ok(())
    }
}

fn bucket_frames(threads: &[LoadSample], node: usize) -> Vec<f64> {
    let mut totals = vec![0.0; Bucket::COUNT];
    let counts = threads.iter().flat_map(|thread| &thread.bucket_frames);
    for (_, frames) in counts.filter(|(of, _)| *of == node) {
        totals.iter_mut().zip(frames).for_each(|(total, &frames)| *total += f64::from(frames));
    }
    totals
}
