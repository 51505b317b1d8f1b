//! What a run did.

use super::Engine;
use super::handle::EngineState;
use super::ring::Occupancy;
use super::worker::{Phase, Worker};
use crate::base::time::{Clock, cpu_time};
use crate::graph::Spread;
use crate::port::{Peers, Port, PortInfo};
use crate::slice::{CpuSet, IoCounts};
use crate::{Account, PortCounts, Time};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

/// What a run has done, as `--json` prints it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Summary {
    /// The time since it was ready.
    pub seconds: f64,
    /// The CPU time that the whole process used in that time.
    pub cpu_seconds: f64,
    /// Where every packet went.
    #[serde(flatten)]
    pub account: Account,
    /// The ports, in the order that they were named.
    pub ports: Vec<PortSummary>,
    /// The stages, in the order that they were named.
    pub stages: Vec<StageSummary>,
    /// The slices, and then the workers that stages were given.
    pub threads: Vec<ThreadSummary>,
}

/// The path that a port got, and what went through it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct PortSummary {
    /// The path.
    #[serde(flatten)]
    pub info: PortInfo,
    /// The traffic.
    #[serde(flatten)]
    pub counts: PortCounts,
    /// Frames that went on to the host, where a program of ours counts them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub passed: Option<u64>,
    /// Whether the link is up and has carrier.
    pub carrier: bool,
    /// For a file of known length: the share of it that has been received, from 0 to 1.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub progress: Option<f64>,
    /// For a file that was cut short: where.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub warning: Option<String>,
    /// For a port in shared memory: who is at its other end.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub peers: Option<Peers>,
}

/// What one thread has done, with the stages that are on it now.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ThreadSummary {
    /// Such as `slice 0` or `worker 1`.
    pub thread: String,
    /// Where it may run.
    pub cpus: CpuSet,
    /// Its part of the account, which need not balance by itself.
    #[serde(flatten)]
    pub account: Account,
}

/// What one stage has done.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct StageSummary {
    /// Its name.
    pub name: String,
    /// Its type.
    #[serde(rename = "type")]
    pub kind: String,
    /// How frames are shared out among its replicas, unless each takes those of its own slice.
    pub spread: Option<Spread>,
    /// Why the number of its replicas cannot change, if it cannot.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fixed: Option<String>,
    /// What automatic mapping has done, if the stage has that.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub auto: Option<AutoSummary>,
    /// Its instances.
    pub replicas: Vec<ReplicaSummary>,
}

/// What automatic mapping has done with one stage.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct AutoSummary {
    /// How often it has remapped the stage.
    pub remaps: u64,
    /// Why it did so the last time.
    pub reason: Option<String>,
}

/// What one instance of a stage has done.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ReplicaSummary {
    /// The thread that it is on.
    pub thread: String,
    /// False for one that is left over from an earlier mapping, and gets no frames.
    pub active: bool,
    /// Frames that it was given.
    pub received: u64,
    /// Frames that it sent on.
    pub sent: u64,
    /// Frames that it dropped, by reason.
    pub dropped: BTreeMap<String, u64>,
    /// What it counted.
    pub counters: BTreeMap<String, u64>,
    /// The time that it has run for, estimated from a sample of its calls.
    pub busy_seconds: f64,
    /// The frames in the fullest ring that leads to it.
    pub queued: usize,
    /// The size of that ring, or zero if it is fused to what comes before it.
    pub queue_size: usize,
}

/// The time, and the CPU time that the process has used.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Clocks {
    pub time: Time,
    cpu: Duration,
}

impl Clocks {
    pub fn read(clock: &Clock) -> Self {
        let cpu = if clock.is_virtual() { Duration::ZERO } else { cpu_time() };
        Clocks { time: clock.now(), cpu }
    }
}

/// The counters of one thread at one moment.
pub struct Sample {
    counts: IoCounts,
    replicas: Vec<ReplicaSample>,
}

struct ReplicaSample {
    node: usize,
    index: usize,
    summary: ReplicaSummary,
}

impl Sample {
    pub fn take(worker: &mut Worker) -> Self {
        let mut counts = worker.io.counts();
        let mut replicas = Vec::new();
        for replica in &worker.dispatcher.replicas {
            let account = replica.counters.account();
            counts.account += &account;
            let mut ring = Occupancy::default();
            if replica.io.is_active() {
                ring = worker.dispatcher.steering.occupancy(&worker.graph, replica.node);
            }
            let summary = ReplicaSummary {
                thread: String::new(),
                active: replica.io.is_active(),
                received: replica.received,
                sent: replica.sent,
                dropped: account.dropped,
                counters: account.counters,
                busy_seconds: replica.busy().as_secs_f64(),
                queued: ring.queued,
                queue_size: ring.size,
            };
            replicas.push(ReplicaSample { node: replica.node, index: replica.io.replica, summary });
        }
        Sample { counts, replicas }
    }
}

impl Engine {
    /// When the last of `workers` stopped, or the present if none has.
    pub(super) fn end_of(&self, workers: &[Worker]) -> Clocks {
        let stopped_at = |worker: &Worker| match worker.phase {
            Phase::Stopped(clocks) => Some(clocks),
            _ => None,
        };
        workers.iter().filter_map(stopped_at).max().unwrap_or_else(|| self.clocks())
    }

    /// Adds up the samples of the threads, and what only the devices know.
    pub(super) fn summarise(
        &self,
        state: &EngineState,
        end: Clocks,
        samples: Vec<Sample>,
    ) -> Summary {
        let placement = &state.placement;
        let start = self.started.get_or_init(|| self.clocks());
        let mut total = Summary {
            seconds: end.time.since(start.time).as_secs_f64(),
            cpu_seconds: end.cpu.saturating_sub(start.cpu).as_secs_f64(),
            account: state.retired.clone(),
            ports: self.port_set.ports.iter().map(|port| self.port_summary(port)).collect(),
            stages: (0..placement.nodes.len())
                .map(|node| self.stage_summary(node, state))
                .collect(),
            threads: Vec::new(),
        };
        total.account.missed += total.ports.iter().map(|port| port.counts.missed).sum::<u64>();
        if let Some(flows) = &self.port_set.flows {
            let (account, ports) = flows.account();
            total.account += &account;
            total.ports.iter_mut().zip(ports).for_each(|(port, counts)| port.counts += counts);
        }
        let mut held = 0;
        for (index, Sample { counts, replicas }) in samples.into_iter().enumerate() {
            let thread = placement.thread_name(index);
            for (port, (counts, peers)) in total.ports.iter_mut().zip(counts.ports) {
                port.counts += counts;
                if let Some(peers) = peers {
                    port.peers.get_or_insert_default().add(peers);
                }
            }
            for ReplicaSample { node, index, summary } in replicas {
                total.stages[node].replicas[index] =
                    ReplicaSummary { thread: thread.clone(), ..summary };
            }
            held += counts.held;
            total.account += &counts.account;
            let cpus = placement.threads[index].clone();
            total.threads.push(ThreadSummary { thread, cpus, account: counts.account });
        }
        total.account.held = held.max(0) as u64;
        total
    }

    fn stage_summary(&self, node: usize, state: &EngineState) -> StageSummary {
        let placement = &state.placement.nodes[node];
        let (remaps, reason) = state.auto_remaps[node].clone();
        StageSummary {
            name: self.graph.nodes[node].name.clone(),
            kind: self.graph.nodes[node].kind.clone(),
            spread: placement.spread,
            fixed: self.why_fixed(node).map(Into::into),
            auto: placement.auto.is_some().then_some(AutoSummary { remaps, reason }),
            replicas: vec![ReplicaSummary::default(); placement.threads.len()],
        }
    }

    fn port_summary(&self, port: &Port) -> PortSummary {
        let millionths_read = port.file.as_ref().and_then(|file| file.progress.get());
        PortSummary {
            info: port.info.clone(),
            counts: PortCounts {
                missed: self.port_set.missed_by_device(port),
                ..PortCounts::default()
            },
            passed: port.passed(),
            carrier: port.state.running(),
            progress: millionths_read.map(|millionths| f64::from(millionths.load(Relaxed)) / 1e6),
            warning: port.file.as_ref().and_then(|file| file.warning.get().cloned()),
            peers: None,
        }
    }
}
