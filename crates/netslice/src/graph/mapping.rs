//! Where stages run: from what the operator asks for to threads and CPUs.

use super::Layout;
use super::layout::LaidNode;
use crate::slice::{CpuSet, Plan, usable_cpus};
use crate::{Bucket, Error, Options, Replication, Result};
use serde::{Deserialize, Serialize};
use std::sync::Arc;
use std::{fmt, str::FromStr};

const MAX_REPLICAS: usize = 256;

/// How frames are shared out among the replicas of a stage.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Spread {
    /// Each flow stays with one replica
    Flow,
    /// Batches go round the replicas, and their order is restored afterwards
    Ordered,
    /// Batches go round the replicas, and may overtake each other
    Unordered,
}

impl fmt::Display for Spread {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.pad(match self {
            Spread::Flow => "flow",
            Spread::Ordered => "ordered",
            Spread::Unordered => "unordered",
        })
    }
}

impl FromStr for Spread {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        clap::ValueEnum::from_str(text.trim(), true).map_err(|_| {
            Error::new(format!("`{text}`"), "that is no spread")
                .fix("use flow, ordered or unordered")
        })
    }
}

/// Where a stage runs. By default it is fused: each slice has a replica, which takes its frames.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, clap::Args)]
#[command(about = None, long_about = None)]
#[must_use]
pub struct Mapping {
    /// How many replicas; they get threads of their own as far as there are spare CPUs
    #[arg(long, value_name = "N")]
    pub(crate) replicas: Option<usize>,

    /// Their CPUs, such as 2-5; by default one replica on each
    #[arg(long, value_name = "LIST")]
    pub(crate) cpus: Option<CpuSet>,

    /// How frames are shared out [default: flow]
    #[arg(long, value_enum, value_name = "HOW", ignore_case = true)]
    pub(crate) spread: Option<Spread>,
}

impl Mapping {
    /// Fused into the slices.
    pub fn new() -> Self {
        Self::default()
    }

    /// This many replicas in all. They get threads of their own while there are spare CPUs, then
    /// share the slices' threads, and beyond that get threads that share CPUs.
    pub fn replicas(self, replicas: usize) -> Self {
        Mapping { replicas: Some(replicas), ..self }
    }

    /// Replicas on these CPUs: one each, unless [`replicas`](Self::replicas) says otherwise. Stages
    /// and slices that are pinned to one CPU share a thread.
    pub fn cpus(self, cpus: CpuSet) -> Self {
        Mapping { cpus: Some(cpus), ..self }
    }

    /// How frames are shared out. By default each flow stays with one replica.
    pub fn spread(self, spread: Spread) -> Self {
        Mapping { spread: Some(spread), ..self }
    }

    fn count(&self) -> Option<usize> {
        self.replicas.or(self.cpus.as_ref().map(CpuSet::len))
    }

    pub(crate) fn suits(&self, node: &LaidNode) -> Result<()> {
        let refuse = |cause: &str, fix: &str| Err(Error::new(&node.name, cause).fix(fix));
        match (node.needs.replication, self.count(), self.spread) {
            _ if node.needs.stays_in_slices && *self != Mapping::new() => {
                refuse("this stage runs only in the slices", "use --slices and --cpus")
            }
            _ if self.cpus.as_ref().is_some_and(CpuSet::is_empty) => {
                refuse("it is given no CPU", "name one")
            }
            (_, Some(count), _) if !(1..=MAX_REPLICAS).contains(&count) => refuse(
                &format!("it cannot have {count} replicas"),
                &format!("use 1 to {MAX_REPLICAS}"),
            ),
            (Replication::Never, Some(2..), _) => {
                refuse("this stage cannot be replicated", "use one replica")
            }
            (Replication::ByFlow(_), _, Some(Spread::Ordered | Spread::Unordered)) => {
                refuse("this stage has to see whole flows", "spread it by flow")
            }
            _ => Ok(()),
        }
    }
}

impl fmt::Display for Mapping {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let parts = [
            self.replicas.map(|replicas| format!("replicas={replicas}")),
            self.cpus.as_ref().map(|cpus| format!("cpus={cpus}")),
            self.spread.map(|spread| format!("spread={spread}")),
        ];
        let text = parts.into_iter().flatten().collect::<Vec<_>>().join(",");
        out.pad(if text.is_empty() { "fused" } else { &text })
    }
}

/// A stage with its mapping, written like `detect:replicas=2,cpus=2-3,spread=ordered`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Remap {
    pub(super) stage: String,
    pub(super) mapping: Mapping,
}

impl FromStr for Remap {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let refuse = || {
            Error::new(format!("`{text}`"), "that is no mapping")
                .fix("write it like STAGE:replicas=2,cpus=2-3,spread=flow or STAGE:fused")
        };
        let (stage, settings) = text.split_once(':').ok_or_else(refuse)?;
        let mut pairs: Vec<(String, String)> = Vec::new();
        for part in settings.split(',').filter(|part| !part.trim().eq_ignore_ascii_case("fused")) {
            match part.split_once('=') {
                Some((key, value)) => pairs.push((key.trim().to_lowercase(), value.into())),
                // A list of CPUs has commas of its own.
                None => pairs.last_mut().ok_or_else(refuse)?.1 += &format!(",{part}"),
            }
        }
        let set = |mapping: Mapping, (key, value): &(String, String)| match key.as_str() {
            "replicas" => Ok(mapping.replicas(value.trim().parse().map_err(|_| refuse())?)),
            "cpus" => Ok(mapping.cpus(value.parse()?)),
            "spread" => Ok(mapping.spread(value.parse()?)),
            _ => Err(refuse()),
        };
        Ok(Remap {
            stage: stage.trim().into(),
            mapping: pairs.iter().try_fold(Mapping::new(), set)?,
        })
    }
}

/// Where the instances of one stage are.
#[derive(Clone, Debug)]
pub struct Seats {
    pub mapping: Mapping,
    /// The thread of each instance. Those from `replicas` on are left over from earlier mappings:
    /// they get no frames, but their timers run.
    pub hosts: Vec<usize>,
    pub replicas: usize,
    /// `None` where a frame goes to the replica on its own thread.
    pub spread: Option<Spread>,
    /// The replica of each bucket.
    pub owners: Arc<[u8; Bucket::COUNT]>,
}

impl Seats {
    pub fn active(&self) -> &[usize] {
        &self.hosts[..self.replicas]
    }
}

/// Where everything is.
#[derive(Clone, Debug)]
pub struct Placement {
    /// The CPUs of each thread: the slices', and then the workers'.
    pub threads: Vec<CpuSet>,
    pub slices: usize,
    pub nodes: Vec<Seats>,
    pub usable: CpuSet,
    /// The CPUs of both halves of the slices, if they are pinned.
    occupied: Option<CpuSet>,
}

impl Placement {
    pub fn new(
        layout: &Layout,
        mappings: Vec<Mapping>,
        plan: &Plan,
        options: &Options,
    ) -> Result<Self> {
        let halves =
            plan.slices.iter().flat_map(|slice| slice.u_peer.iter().chain(slice.k_peer.iter()));
        let owners = Arc::new([0; Bucket::COUNT]);
        let nowhere =
            Seats { mapping: Mapping::new(), hosts: Vec::new(), replicas: 0, spread: None, owners };
        let mut placement = Placement {
            threads: plan.slices.iter().map(|slice| slice.u_peer.clone()).collect(),
            slices: plan.slices.len(),
            nodes: vec![nowhere; mappings.len()],
            usable: usable_cpus(options)?,
            occupied: (plan.placement != crate::slice::Placement::Unpinned)
                .then(|| halves.collect()),
        };
        // Those that name their CPUs first, so that the others can keep out of their way.
        let mut mappings: Vec<_> = mappings.into_iter().enumerate().collect();
        mappings.sort_by_key(|(_, mapping)| mapping.cpus.is_none());
        for (node, mapping) in mappings {
            placement.place(layout, node, mapping)?;
        }
        Ok(placement)
    }

    pub fn thread_name(&self, thread: usize) -> String {
        match thread.checked_sub(self.slices) {
            None => format!("slice {thread}"),
            Some(worker) => format!("worker {worker}"),
        }
    }

    pub fn describe(&self, layout: &Layout, node: usize) -> String {
        let seats = &self.nodes[node];
        let name = &layout.nodes[node].name;
        let thread = |&thread: &usize| {
            format!("{} (CPU {})", self.thread_name(thread), self.threads[thread])
        };
        let threads = if seats.active().iter().copied().eq(0..self.slices) {
            "fused into each slice".into()
        } else {
            format!("on {}", seats.active().iter().map(thread).collect::<Vec<_>>().join(", "))
        };
        match seats.spread.filter(|_| seats.replicas > 1) {
            Some(spread) => format!("{name}: {threads}; spread: {spread}"),
            None => format!("{name}: {threads}"),
        }
    }

    /// Gives `node` a new mapping. That may add threads, and move idle ones to other CPUs.
    pub fn place(&mut self, layout: &Layout, node: usize, mapping: Mapping) -> Result<()> {
        let laid = &layout.nodes[node];
        mapping.suits(laid)?;
        self.nodes[node].replicas = 0;
        let busy: Vec<_> = self.nodes.iter().flat_map(Seats::active).copied().collect();
        let chosen = match (&mapping.cpus, mapping.count(), laid.needs.replication) {
            (Some(cpus), count, _) => {
                if !cpus.iter().all(|cpu| self.usable.contains(cpu)) {
                    return Err(Error::new(&laid.name, format!("this run may not use CPU {cpus}"))
                        .fix(format!("choose from {}", self.usable)));
                }
                let cpus: Vec<_> = cpus.iter().map(|cpu| CpuSet::from_iter([cpu])).collect();
                let mut chosen = Vec::new();
                for cpu in cpus.iter().cycle().take(count.unwrap_or(0)) {
                    let there =
                        |thread: &usize| self.threads[*thread] == *cpu && !chosen.contains(thread);
                    let shared = (0..self.threads.len()).find(there);
                    chosen.push(shared.unwrap_or_else(|| self.idle_worker(cpu, &busy, &chosen)));
                }
                chosen
            }
            (None, Some(count), _) => self.choose(count, &busy),
            (None, None, Replication::Never) => vec![0],
            (None, None, _) => (0..self.slices).collect(),
        };
        let by_flow = matches!(laid.needs.replication, Replication::ByFlow(_));
        let spread =
            mapping.spread.or((by_flow || mapping.count().is_some()).then_some(Spread::Flow));
        if spread.is_some() && chosen.len() > MAX_REPLICAS {
            return Err(Error::new(&laid.name, "it would have too many replicas")
                .fix(format!("use at most {MAX_REPLICAS}")));
        }
        let seats = &mut self.nodes[node];
        // A slice also receives, and sorts the frames for all.
        let weight = |thread: &usize| if *thread < self.slices { 15 } else { 16 };
        let weights: Vec<_> = chosen.iter().take(MAX_REPLICAS).map(weight).collect();
        let owners = Arc::new(share_out(&seats.owners, &weights));
        let hosts = chosen.iter().chain(seats.hosts.iter().skip(chosen.len())).copied().collect();
        *seats = Seats { mapping, hosts, replicas: chosen.len(), spread, owners };
        Ok(())
    }

    fn choose(&mut self, count: usize, busy: &[usize]) -> Vec<usize> {
        let workers: Vec<_> =
            (self.slices..self.threads.len()).filter(|n| busy.contains(n)).collect();
        let spare: Vec<CpuSet> = match &self.occupied {
            Some(occupied) => {
                let own = |cpu: &CpuSet| workers.iter().all(|&worker| self.threads[worker] != *cpu);
                let free = self.usable.iter().filter(|&cpu| !occupied.contains(cpu));
                free.map(|cpu| CpuSet::from_iter([cpu])).filter(own).collect()
            }
            None => vec![
                self.usable.clone();
                self.usable.len().saturating_sub(self.slices + workers.len())
            ],
        };
        let mut chosen = Vec::new();
        for cpus in spare.iter().take(count) {
            chosen.push(self.idle_worker(cpus, busy, &chosen));
        }
        chosen.extend((0..self.slices).take(count - chosen.len()));
        while chosen.len() < count {
            chosen.push(self.idle_worker(&self.usable.clone(), busy, &chosen));
        }
        chosen
    }

    /// A worker on `cpus` that has nothing else to do.
    fn idle_worker(&mut self, cpus: &CpuSet, busy: &[usize], chosen: &[usize]) -> usize {
        let idle = |thread: &usize| !busy.contains(thread) && !chosen.contains(thread);
        let thread = (self.slices..).find(idle).unwrap_or_default();
        if thread == self.threads.len() {
            self.threads.push(CpuSet::default());
        }
        self.threads[thread] = cpus.clone();
        thread
    }
}

/// Gives each replica its share of the buckets, and moves as few as that takes.
fn share_out(before: &[u8; Bucket::COUNT], weights: &[usize]) -> [u8; Bucket::COUNT] {
    let up_to = |end: usize| {
        Bucket::COUNT * weights[..end].iter().sum::<usize>() / weights.iter().sum::<usize>()
    };
    let mut room: Vec<_> = (0..weights.len()).map(|n| up_to(n + 1) - up_to(n)).collect();
    let stay = |owner: u8| {
        let room = room.get_mut(usize::from(owner)).filter(|room| **room > 0)?;
        *room -= 1;
        Some(owner)
    };
    let kept = before.map(stay);
    let mut free = room.iter().enumerate().flat_map(|(replica, &room)| vec![replica as u8; room]);
    kept.map(|owner| owner.or_else(|| free.next()).unwrap_or(0))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn buckets_are_shared_evenly_and_few_move() {
        let mut owners = [0; Bucket::COUNT];
        let mut before = 1;
        for replicas in [2, 3, 7, 6, 256, 1] {
            let next = share_out(&owners, &vec![1; replicas]);
            let share =
                |replica| next.iter().filter(|&&owner| usize::from(owner) == replica).count();
            assert!((0..replicas).all(|n| share(n).abs_diff(Bucket::COUNT / replicas) <= 1));
            let moved = owners.iter().zip(next).filter(|(old, new)| **old != *new).count();
            let least = Bucket::COUNT * replicas.abs_diff(before) / replicas.max(before);
            assert!(moved <= least + replicas.min(before), "{before} to {replicas}: {moved}");
            owners = next;
            before = replicas;
        }
    }

    #[test]
    fn a_mapping_reads_back_as_it_is_shown() {
        let remap: Remap = "ids: Replicas=3, cpus=2-3,8 ,spread=Ordered".parse().unwrap();
        assert_eq!(remap.mapping.to_string(), "replicas=3,cpus=2-3,8,spread=ordered");
        assert_eq!("ids:fused".parse::<Remap>().unwrap().mapping, Mapping::new());
        assert!(["ids", "ids:2", "ids:cores=2"].iter().all(|bad| bad.parse::<Remap>().is_err()));
    }
}
