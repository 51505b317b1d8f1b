//! From the mappings that an operator asks for to threads and CPUs.
//!
//! The threads of a run are its slices, followed by its *workers*, which have no queues.

use super::compiled::CompiledNode;
use super::{CompiledGraph, Mapping, Spread};
use crate::slice::{CpuSet, Placement, Plan};
use crate::{Bucket, Error, Replication, Result};
use std::sync::Arc;

/// A bucket's owner is stored in one byte.
pub const MAX_REPLICAS: usize = 256;
/// A replica on a slice's thread gets fewer buckets, because that thread also receives and hashes.
const SLICE_WEIGHT: usize = 15;
const WORKER_WEIGHT: usize = 16;

/// The replica that each bucket of flows belongs to.
pub type BucketOwners = [u8; Bucket::COUNT];

/// Where the replicas of one stage run.
#[derive(Clone, Debug)]
pub struct NodePlacement {
    /// The thread of each replica. Those from `replicas` on are left over from earlier mappings:
    /// they get no frames, but their timers run.
    pub threads: Vec<usize>,
    pub replicas: usize,
    /// `None` for a fused stage, where a frame goes to the replica on its own thread.
    pub spread: Option<Spread>,
    pub owners: Arc<BucketOwners>,
    /// Whether no mapping was asked for.
    pub is_default: bool,
    /// Whether its replicas are those of the slices, with no number asked for.
    pub is_fused: bool,
    /// The mapping that was asked for, if that leaves the number of replicas to the runtime.
    pub auto: Option<Mapping>,
}

impl NodePlacement {
    /// The threads of the replicas that get frames.
    pub fn active_threads(&self) -> &[usize] {
        &self.threads[..self.replicas]
    }
}

/// Where all the stages of a graph run.
#[derive(Clone, Debug)]
pub struct GraphPlacement {
    /// The CPUs of each thread.
    pub threads: Vec<CpuSet>,
    pub slices: usize,
    pub nodes: Vec<NodePlacement>,
    usable_cpus: CpuSet,
    /// The k-peer and u-peer CPUs of the slices, if those are pinned.
    slice_cpus: Option<CpuSet>,
}

impl GraphPlacement {
    pub fn new(graph: &CompiledGraph, mappings: &[Mapping], plan: &Plan) -> Result<Self> {
        let unplaced = NodePlacement {
            threads: Vec::new(),
            replicas: 0,
            spread: None,
            owners: Arc::new([0; Bucket::COUNT]),
            is_default: true,
            is_fused: true,
            auto: None,
        };
        let peers =
            plan.slices.iter().flat_map(|slice| slice.u_peer.iter().chain(slice.k_peer.iter()));
        let mut placement = GraphPlacement {
            threads: plan.slices.iter().map(|slice| slice.u_peer.clone()).collect(),
            slices: plan.slices.len(),
            nodes: vec![unplaced; mappings.len()],
            usable_cpus: plan.usable_cpus.clone(),
            slice_cpus: (plan.placement != Placement::Unpinned).then(|| peers.collect()),
        };
        // Stages that name their CPUs are placed first, so that the others can avoid those.
        let mut mappings: Vec<_> = mappings.iter().enumerate().collect();
        mappings.sort_by_key(|(_, mapping)| mapping.cpus.is_none());
        for (node, mapping) in mappings {
            placement.place(graph, node, mapping)?;
        }
        Ok(placement)
    }

    pub fn thread_name(&self, thread: usize) -> String {
        match thread.checked_sub(self.slices) {
            None => format!("slice {thread}"),
            Some(worker) => format!("worker {worker}"),
        }
    }

    /// One line that says where a stage runs.
    pub fn describe(&self, graph: &CompiledGraph, node: usize) -> String {
        let placement = &self.nodes[node];
        let mut line = format!("{}: ", graph.nodes[node].name);
        if placement.active_threads().iter().copied().eq(0..self.slices) {
            line += "fused into each slice";
        } else {
            let describe = |&thread: &usize| {
                format!("{} (CPU {})", self.thread_name(thread), self.threads[thread])
            };
            let threads: Vec<_> = placement.active_threads().iter().map(describe).collect();
            line += &format!("on {}", threads.join(", "));
        }
        if let Some(spread) = placement.spread
            && placement.replicas > 1
        {
            line += &format!("; spread: {spread}");
        }
        if placement.auto.is_some() {
            line += "; automatic";
        }
        line
    }

    /// How many CPUs `node` could have workers on, with those that it has.
    pub fn cpus_free_for(&self, node: usize) -> usize {
        let others = self.nodes.iter().enumerate().filter(|&(other, _)| other != node);
        let busy: Vec<_> = others.flat_map(|(_, other)| other.active_threads()).copied().collect();
        self.spare_cpus(MAX_REPLICAS, &busy).len()
    }

    /// Gives `node` a new mapping. That may add threads, and move idle ones to other CPUs.
    pub fn place(&mut self, graph: &CompiledGraph, node: usize, mapping: &Mapping) -> Result<()> {
        let compiled = &graph.nodes[node];
        check_mapping(mapping, compiled)?;
        // The stage's own threads are free to be chosen again.
        self.nodes[node].replicas = 0;
        let busy: Vec<_> =
            self.nodes.iter().flat_map(NodePlacement::active_threads).copied().collect();
        let mut threads = match (&mapping.cpus, mapping.count()) {
            (Some(cpus), Some(count)) => self.threads_on(cpus, count, &busy, &compiled.name)?,
            (_, Some(count)) => self.threads_anywhere(count, &busy),
            (_, None) if matches!(compiled.needs.replication, Replication::Never) => vec![0],
            (_, None) => (0..self.slices).collect(),
        };
        let replicas = threads.len();

        let needs_whole_flows = matches!(compiled.needs.replication, Replication::ByFlow(_));
        // An automatic mapping's spread is for when it has replicated the stage.
        let asked = mapping.spread.filter(|_| !mapping.is_auto());
        let stays_local = mapping.count().is_none() && !needs_whole_flows;
        let spread = if stays_local { asked } else { asked.or(Some(Spread::Flow)) };
        if spread.is_some() && replicas > MAX_REPLICAS {
            return Err(Error::new(&compiled.name, "it would have too many replicas")
                .fix(format!("use at most {MAX_REPLICAS}")));
        }

        let weight =
            |&thread: &usize| if thread < self.slices { SLICE_WEIGHT } else { WORKER_WEIGHT };
        let weights: Vec<_> = threads.iter().take(MAX_REPLICAS).map(weight).collect();
        let before = &self.nodes[node];
        let owners = Arc::new(assign_buckets(&before.owners, &weights));
        threads.extend(before.threads.iter().skip(replicas));
        self.nodes[node] = NodePlacement {
            threads,
            replicas,
            spread,
            owners,
            is_default: *mapping == Mapping::new(),
            is_fused: mapping.count().is_none(),
            auto: mapping.is_auto().then(|| mapping.clone()),
        };
        Ok(())
    }

    /// A thread for each of `count` replicas, round-robin on `cpus`. A thread that is already pinned
    /// to such a CPU is shared.
    fn threads_on(
        &mut self,
        cpus: &CpuSet,
        count: usize,
        busy: &[usize],
        stage: &str,
    ) -> Result<Vec<usize>> {
        if !cpus.iter().all(|cpu| self.usable_cpus.contains(cpu)) {
            return Err(Error::new(stage, format!("this run may not use CPU {cpus}"))
                .fix(format!("choose from {}", self.usable_cpus)));
        }
        let cpus: Vec<_> = cpus.iter().map(|cpu| CpuSet::from_iter([cpu])).collect();
        let mut chosen = Vec::new();
        for cpu in cpus.iter().cycle().take(count) {
            let is_there =
                |thread: &usize| self.threads[*thread] == *cpu && !chosen.contains(thread);
            let existing = (0..self.threads.len()).find(is_there);
            chosen.push(existing.unwrap_or_else(|| self.idle_worker(cpu, busy, &chosen)));
        }
        Ok(chosen)
    }

    /// A thread for each of `count` replicas: workers on spare CPUs first, then the slices, and then
    /// workers that share CPUs.
    fn threads_anywhere(&mut self, count: usize, busy: &[usize]) -> Vec<usize> {
        let mut chosen = Vec::new();
        for cpus in self.spare_cpus(count, busy) {
            chosen.push(self.idle_worker(&cpus, busy, &chosen));
        }
        chosen.extend((0..self.slices).take(count - chosen.len()));
        while chosen.len() < count {
            chosen.push(self.idle_worker(&self.usable_cpus.clone(), busy, &chosen));
        }
        chosen
    }

    /// The affinities of up to `count` more workers, as far as there are CPUs that no thread needs.
    fn spare_cpus(&self, count: usize, busy: &[usize]) -> Vec<CpuSet> {
        let workers: Vec<_> =
            (self.slices..self.threads.len()).filter(|thread| busy.contains(thread)).collect();
        let Some(slice_cpus) = &self.slice_cpus else {
            let spare = self.usable_cpus.len().saturating_sub(self.slices + workers.len());
            return vec![self.usable_cpus.clone(); spare.min(count)];
        };
        let has_no_worker =
            |cpu: &CpuSet| workers.iter().all(|&worker| self.threads[worker] != *cpu);
        let without_slice = self.usable_cpus.iter().filter(|&cpu| !slice_cpus.contains(cpu));
        without_slice
            .map(|cpu| CpuSet::from_iter([cpu]))
            .filter(has_no_worker)
            .take(count)
            .collect()
    }

    /// A worker on `cpus` that has nothing else to do. It is added if there is none.
    fn idle_worker(&mut self, cpus: &CpuSet, busy: &[usize], chosen: &[usize]) -> usize {
        let is_idle = |thread: &usize| !busy.contains(thread) && !chosen.contains(thread);
        let thread = (self.slices..).find(is_idle).unwrap_or_default();
        if thread == self.threads.len() {
            self.threads.push(CpuSet::default());
        }
        self.threads[thread] = cpus.clone();
        thread
    }
}

/// Refuses a mapping that goes against what the stage needs.
pub fn check_mapping(mapping: &Mapping, node: &CompiledNode) -> Result<()> {
    let refuse = |cause: &str, fix: &str| Err(Error::new(&node.name, cause).fix(fix));
    if node.needs.stays_in_slices && *mapping != Mapping::new() {
        return refuse("this stage runs only in the slices", "use --slices and --cpus");
    }
    if mapping.cpus.as_ref().is_some_and(CpuSet::is_empty) {
        return refuse("it is given no CPU", "name one");
    }
    if mapping.is_auto() && mapping.cpus.is_some() {
        return refuse(
            "`auto` chooses its own CPUs",
            "leave out `cpus`, and limit the run with --cpus",
        );
    }
    let count = mapping.count().unwrap_or(1);
    if !(1..=MAX_REPLICAS).contains(&count) {
        return refuse(
            &format!("it cannot have {count} replicas"),
            &format!("use 1 to {MAX_REPLICAS}"),
        );
    }
    let splits_flows = matches!(mapping.spread, Some(Spread::Ordered | Spread::Unordered));
    match node.needs.replication {
        Replication::Never if count > 1 => {
            refuse("this stage cannot be replicated", "use one replica")
        }
        Replication::ByFlow(_) if splits_flows => {
            refuse("this stage has to see whole flows", "spread it by flow")
        }
        _ => Ok(()),
    }
}

/// Gives each replica a share of the buckets by its weight, and moves as few as that takes.
pub fn assign_buckets(before: &BucketOwners, weights: &[usize]) -> BucketOwners {
    let total: usize = weights.iter().sum();
    let buckets_of_first =
        |replicas: usize| Bucket::COUNT * weights[..replicas].iter().sum::<usize>() / total;
    let share = |replica: usize| buckets_of_first(replica + 1) - buckets_of_first(replica);
    let mut room: Vec<_> = (0..weights.len()).map(share).collect();

    // A bucket stays with its owner while that has room.
    let kept = before.map(|owner| {
        let room = room.get_mut(usize::from(owner))?;
        *room = room.checked_sub(1)?;
        Some(owner)
    });
    let mut vacancies =
        room.iter().enumerate().flat_map(|(replica, &room)| vec![replica as u8; room]);
    kept.map(|owner| owner.or_else(|| vacancies.next()).unwrap_or(0))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn buckets_are_shared_evenly_and_few_move() {
        let mut owners = [0; Bucket::COUNT];
        let mut before = 1;
        for replicas in [2, 3, 7, 6, 256, 1] {
            let next = assign_buckets(&owners, &vec![1; replicas]);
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
}
