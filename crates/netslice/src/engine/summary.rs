//! What a run did.

use super::floor::Floor;
use super::{Clocks, Engine, State, clocks};
use crate::graph::Spread;
use crate::port::{Peers, PortInfo};
use crate::slice::CpuSet;
use crate::{Account, PortCounts, Slice};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;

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
    /// Its instances.
    pub replicas: Vec<ReplicaSummary>,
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

/// What one thread has to tell.
pub struct Sample {
    account: Account,
    held: i64,
    ports: Vec<(PortCounts, Option<Peers>)>,
    /// With their stage and index.
    replicas: Vec<(usize, usize, ReplicaSummary)>,
}

impl Sample {
    pub fn take(slice: &mut Slice, floor: &Floor) -> Self {
        let ((mut account, held), counts) = slice.counts();
        let mut replicas = Vec::new();
        for instance in &floor.instances {
            let own = instance.books.account();
            let active = instance.desk.replica < instance.desk.replicas;
            let (queued, queue_size) = if active { floor.fill(instance.node) } else { (0, 0) };
            account += &own;
            let summary = ReplicaSummary {
                thread: String::new(),
                active,
                received: instance.received,
                sent: instance.sent,
                dropped: own.dropped,
                counters: own.counters,
                busy_seconds: instance.busy().as_secs_f64(),
                queued,
                queue_size,
            };
            replicas.push((instance.node, instance.desk.replica, summary));
        }
        Sample { account, held, ports: counts.into_iter().zip(slice.peers()).collect(), replicas }
    }
}

impl Engine {
    /// Adds up the threads, and what only the devices know.
    pub(super) fn summarise(
        &self,
        State { placement, of_the_gone, .. }: &State,
        (now, cpu): Clocks,
        samples: Vec<Sample>,
    ) -> Summary {
        let (start, cpu_at_start) = *self.started.get_or_init(clocks);
        let stage = |(index, seats): (usize, &crate::graph::Seats)| StageSummary {
            name: self.layout.nodes[index].name.clone(),
            kind: self.layout.nodes[index].kind.clone(),
            spread: seats.spread,
            fixed: self.why_fixed(index).map(Into::into),
            replicas: vec![ReplicaSummary::default(); seats.hosts.len()],
        };
        let mut total = Summary {
            seconds: now.since(start).as_secs_f64(),
            cpu_seconds: cpu.saturating_sub(cpu_at_start).as_secs_f64(),
            ports: self.shared.ports.iter().map(|port| self.port_summary(port)).collect(),
            stages: placement.nodes.iter().enumerate().map(stage).collect(),
            ..Summary::default()
        };
        let missed = total.ports.iter().map(|port| port.counts.missed);
        let held = samples.iter().map(|one| one.held);
        let missed: u64 = missed.sum();
        let held: i64 = held.sum();
        for (index, Sample { account, ports, replicas, .. }) in samples.into_iter().enumerate() {
            let thread = placement.thread_name(index);
            for (sum, (counts, peers)) in total.ports.iter_mut().zip(ports) {
                sum.counts += counts;
                peers.into_iter().for_each(|peers| sum.peers.get_or_insert_default().add(peers));
            }
            for (node, replica, summary) in replicas {
                total.stages[node].replicas[replica] =
                    ReplicaSummary { thread: thread.clone(), ..summary };
            }
            total.account += &account;
            total.threads.push(ThreadSummary {
                thread,
                cpus: placement.threads[index].clone(),
                account,
            });
        }
        total.account += of_the_gone;
        total.account.missed += missed;
        total.account.held = held.max(0) as u64;
        total
    }

    fn port_summary(&self, port: &crate::port::Port) -> PortSummary {
        let progress = port.file.as_ref().and_then(|file| file.progress.get());
        PortSummary {
            info: port.info.clone(),
            counts: PortCounts {
                missed: self.shared.missed_by_device(port),
                ..PortCounts::default()
            },
            passed: port.passed(),
            carrier: port.state.running(),
            progress: progress.map(|share| f64::from(share.load(Relaxed)) / 1e6),
            warning: port.file.as_ref().and_then(|file| file.warning.get().cloned()),
            peers: None,
        }
    }
}
