//! Dividing the machine into slices.

use super::topology::Cpu;
use super::{CpuSet, Placement};
use crate::{Error, Result};
use serde::Serialize;
use std::collections::BTreeMap;

/// One share of the machine.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct SlicePlan {
    /// The slice serves the queues whose number, modulo the count of slices, is this.
    pub index: usize,
    /// Where the kernel's half of those queues belongs.
    pub k_peer: CpuSet,
    /// Where our half runs.
    pub u_peer: CpuSet,
    /// The NUMA node of its pool.
    pub node: Option<usize>,
}

/// How the machine is divided.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Plan {
    /// How the two halves of each slice are placed.
    pub placement: Placement,
    /// The slices, by index.
    pub slices: Vec<SlicePlan>,
    /// For each port, the receive queues that its device has; none for a port in memory.
    pub queues: Vec<Option<usize>>,
    /// What could be better.
    pub notes: Vec<String>,
    /// All the CPUs that the run may use. Stages can be mapped to those that the slices leave free.
    #[serde(skip)]
    pub(crate) usable_cpus: CpuSet,
}

/// What the ports and the user ask for.
#[derive(Clone, Debug, Default)]
pub(super) struct Request {
    pub queues: Vec<Option<usize>>,
    /// How many CPUs' worth of time the process may use.
    pub cpu_quota: Option<usize>,
    pub slices: Option<usize>,
    pub placement: Option<Placement>,
    /// The NUMA node of the first NIC.
    pub node: Option<usize>,
    /// Whether pinning is known to help. It does not where the kernel's half runs on whichever CPU
    /// sent the packet, and unpinned processes at least keep out of each other's way.
    pub pins: bool,
}

impl Plan {
    /// `cpus` must not be empty.
    pub(super) fn make(cpus: &[Cpu], request: &Request) -> Result<Plan> {
        let cores = cores(cpus, request.node);
        let queues = request.queues.iter().flatten().max().copied();
        let without_quota = request.slices.unwrap_or(queues.unwrap_or(1).min(cpus.len()));
        // A cgroup that runs out of time is stopped as a whole, and all of its rings overflow.
        let quota = request.cpu_quota.filter(|&quota| quota < without_quota.min(cpus.len()));
        let wanted = request.slices.or(quota).unwrap_or(without_quota);
        let placement =
            request.placement.unwrap_or_else(|| best_placement(&cores, request, wanted));
        let pairs = pairs(&cores, placement);
        let count = request.slices.unwrap_or(wanted.min(pairs.len()).max(1));
        let all: CpuSet = cpus.iter().map(|cpu| cpu.id).collect();
        let mut notes = Vec::new();
        if let Some(quota) = quota {
            notes.push(format!(
                "the cgroup's CPU quota keeps only {quota} of {without_quota} slices busy"
            ));
        }
        if count > pairs.len() {
            if matches!(placement, Placement::Sibling | Placement::SameCache) {
                let cause =
                    format!("CPUs {all} make {} such pairs, for {count} slices", pairs.len());
                return Err(Error::new(format!("--placement {placement}"), cause)
                    .fix("use fewer slices, more CPUs, or --placement same-core"));
            }
            notes.push(format!("{count} slices share {} CPUs", pairs.len()));
        }
        let one_node = cpus.iter().all(|cpu| cpu.node == cpus[0].node);
        let slice = |(index, (kernel, user)): (usize, &(Cpu, Cpu))| match placement {
            Placement::Unpinned => {
                let node = if one_node { user.node } else { request.node };
                SlicePlan { index, k_peer: all.clone(), u_peer: all.clone(), node }
            }
            _ => {
                let [k_peer, u_peer] = [kernel, user].map(|cpu| CpuSet::from_iter([cpu.id]));
                SlicePlan { index, k_peer, u_peer, node: user.node }
            }
        };
        let slices: Vec<_> = pairs.iter().cycle().take(count).enumerate().map(slice).collect();
        if let Some(node) = request.node {
            let remote = slices.iter().filter(|slice| slice.node.is_some_and(|own| own != node));
            if let count @ 1.. = remote.count() {
                notes.push(format!("{count} slices are not on the NIC's NUMA node {node}"));
            }
        }
        Ok(Plan { placement, slices, queues: request.queues.clone(), notes, usable_cpus: all })
    }

    /// The plan of a harness. It has every CPU, so that a test means the same on any machine.
    pub(super) fn simulated(ports: usize, slices: usize, cpus: CpuSet) -> Plan {
        let slice =
            |index| SlicePlan { index, k_peer: cpus.clone(), u_peer: cpus.clone(), node: None };
        Plan {
            placement: Placement::Unpinned,
            slices: (0..slices).map(slice).collect(),
            queues: vec![None; ports],
            notes: Vec::new(),
            usable_cpus: cpus,
        }
    }
}

/// The placement for `slices` slices, unless the user has chosen one.
fn best_placement(cores: &[Vec<Cpu>], request: &Request, slices: usize) -> Placement {
    if !request.pins {
        return Placement::Unpinned;
    }
    // Ports in memory have no k-peer to be near.
    if request.queues.iter().all(Option::is_none) {
        return Placement::SameCore;
    }
    let fits = |placement| pairs(cores, placement).len() >= slices;
    // Fewer slices are better than two on the threads of one core, which would compete for it.
    let may_shrink = request.slices.is_none() && cores.iter().all(|core| core.len() > 1);
    if fits(Placement::Sibling) || may_shrink {
        Placement::Sibling
    } else if fits(Placement::SameCache) {
        Placement::SameCache
    } else {
        Placement::SameCore
    }
}

/// The CPUs of each core, with the NIC's node first and the cores of a cache together.
fn cores(cpus: &[Cpu], node: Option<usize>) -> Vec<Vec<Cpu>> {
    let mut cores = BTreeMap::<_, Vec<Cpu>>::new();
    for &cpu in cpus {
        let remote = node.is_some() && cpu.node != node;
        cores.entry((remote, cpu.node, cpu.cache, cpu.core)).or_default().push(cpu);
    }
    cores.into_values().collect()
}

/// All the (k-peer, u-peer) pairs that `placement` allows, best first.
fn pairs(cores: &[Vec<Cpu>], placement: Placement) -> Vec<(Cpu, Cpu)> {
    let pair_up =
        |cpus: &[Cpu]| cpus.chunks_exact(2).map(|two| (two[0], two[1])).collect::<Vec<_>>();
    if placement == Placement::Sibling {
        return cores.iter().flat_map(|core| pair_up(core)).collect();
    }
    // The first thread of every core comes before the second of any.
    let threads = 0..cores.iter().map(Vec::len).max().unwrap_or(0);
    let layers = threads.map(|n| cores.iter().filter_map(|core| core.get(n).copied()).collect());
    let of_layer = |layer: Vec<Cpu>| match placement {
        Placement::SameCache => {
            let caches = layer.chunk_by(|a, b| (a.node, a.cache) == (b.node, b.cache));
            caches.flat_map(pair_up).collect::<Vec<_>>()
        }
        _ => layer.into_iter().map(|cpu| (cpu, cpu)).collect(),
    };
    layers.flat_map(of_layer).collect()
}

#[cfg(test)]
mod tests {
    use super::super::topology;
    use super::*;
    use Placement::*;

    /// Writes and reads a sysfs tree, numbered as Linux does: all first threads, then all second.
    fn machine(sockets: usize, cores: usize, threads: usize, cores_per_cache: usize) -> Vec<Cpu> {
        let sysfs = tempfile::tempdir().unwrap();
        let all_cores = sockets * cores;
        let cpus_of = |cores: std::ops::Range<usize>| -> CpuSet {
            cores.flat_map(|core| (0..threads).map(move |n| core + n * all_cores)).collect()
        };
        for id in 0..all_cores * threads {
            let core = id % all_cores;
            let folder = sysfs.path().join(format!("devices/system/cpu/cpu{id}"));
            let first = core - core % cores_per_cache;
            for (file, text) in [
                ("topology/thread_siblings_list".into(), cpus_of(core..core + 1).to_string()),
                ("cache/index2/level".into(), "2".into()),
                ("cache/index2/shared_cpu_list".into(), cpus_of(core..core + 1).to_string()),
                ("cache/index3/level".into(), "3".into()),
                (
                    "cache/index3/shared_cpu_list".into(),
                    cpus_of(first..first + cores_per_cache).to_string(),
                ),
                (format!("node{}/online", core / cores), String::new()),
            ] {
                std::fs::create_dir_all(folder.join(&file).parent().unwrap()).unwrap();
                std::fs::write(folder.join(file), text + "\n").unwrap();
            }
        }
        topology::read(sysfs.path(), &(0..all_cores * threads).collect())
    }

    fn nic(queues: usize) -> Request {
        Request { queues: vec![Some(queues)], pins: true, ..Request::default() }
    }

    fn peers(plan: &Plan) -> Vec<(usize, usize)> {
        let only = |cpus: &CpuSet| cpus.to_string().parse().unwrap();
        plan.slices.iter().map(|slice| (only(&slice.k_peer), only(&slice.u_peer))).collect()
    }

    #[test]
    fn the_default_suits_every_size_of_machine() {
        for (shape, queues, placement, slices, first) in [
            ((1, 1, 1, 1), 4, SameCore, 1, (0, 0)),
            ((1, 2, 1, 2), 1, SameCache, 1, (0, 1)),
            ((1, 2, 1, 2), 4, SameCore, 2, (0, 0)),
            ((1, 2, 1, 1), 1, SameCore, 1, (0, 0)),
            ((1, 4, 2, 4), 8, Sibling, 4, (0, 4)),
            ((1, 16, 1, 8), 8, SameCache, 8, (0, 1)),
            ((2, 64, 2, 8), 256, Sibling, 128, (0, 128)),
        ] {
            let plan =
                Plan::make(&machine(shape.0, shape.1, shape.2, shape.3), &nic(queues)).unwrap();
            assert_eq!(
                (plan.placement, plan.slices.len(), peers(&plan)[0]),
                (placement, slices, first)
            );
        }
    }

    #[test]
    fn every_placement_keeps_its_promise_on_a_large_machine() {
        let cpus = machine(2, 64, 2, 8);
        for placement in [Sibling, SameCache, SameCore] {
            let request = Request { placement: Some(placement), node: Some(1), ..nic(32) };
            let plan = Plan::make(&cpus, &request).unwrap();
            let cores: CpuSet = peers(&plan).iter().map(|&(_, user)| cpus[user].core).collect();
            assert_eq!((cores.len(), plan.notes.len()), (32, 0), "{placement}");
            for (kernel, user) in peers(&plan).into_iter().map(|(k, u)| (cpus[k], cpus[u])) {
                assert_eq!((kernel.cache, kernel.node, user.node), (user.cache, Some(1), Some(1)));
                assert_eq!(kernel.id == user.id, placement == SameCore);
                assert_eq!(kernel.core == user.core, placement != SameCache);
            }
        }
        let spilling = Plan::make(&cpus, &Request { node: Some(1), ..nic(70) }).unwrap();
        assert_eq!(spilling.notes, ["6 slices are not on the NIC's NUMA node 1"]);
    }

    #[test]
    fn only_allowed_cpus_are_used() {
        let mut cpus = machine(1, 8, 2, 8);
        cpus.retain(|cpu| [2, 3, 5, 10].contains(&cpu.id));
        assert_eq!(peers(&Plan::make(&cpus, &nic(1)).unwrap()), [(2, 10)]);
        assert_eq!(peers(&Plan::make(&cpus, &nic(3)).unwrap()), [(2, 2), (3, 3), (5, 5)]);
    }

    #[test]
    fn too_many_slices_share_cpus_or_are_refused() {
        let cpus = machine(1, 2, 1, 2);
        let three = Request { slices: Some(3), ..nic(1) };
        let plan = Plan::make(&cpus, &three).unwrap();
        assert_eq!(peers(&plan), [(0, 0), (1, 1), (0, 0)]);
        assert_eq!(plan.notes, ["3 slices share 2 CPUs"]);
        let error = Plan::make(&cpus, &Request { placement: Some(Sibling), ..nic(1) }).unwrap_err();
        assert!(error.to_string().contains("CPUs 0-1 make 0 such pairs"), "{error}");
    }

    #[test]
    fn a_cpu_quota_limits_the_default_number_of_slices() {
        let cpus = machine(1, 16, 1, 16);
        let plan = |cpu_quota, slices| {
            let plan = Plan::make(&cpus, &Request { cpu_quota: Some(cpu_quota), slices, ..nic(8) })
                .unwrap();
            (plan.slices.len(), plan.notes.concat())
        };
        let note = "the cgroup's CPU quota keeps only 2 of 8 slices busy";
        assert_eq!(plan(2, None), (2, note.into()));
        assert_eq!(plan(2, Some(8)), (8, note.into()));
        assert_eq!(plan(16, None), (8, String::new()));
    }

    #[test]
    fn a_missing_sysfs_still_gives_a_plan() {
        let cpus = topology::read("/nonexistent".as_ref(), &(0..4).collect());
        assert_eq!(peers(&Plan::make(&cpus, &nic(2)).unwrap()), [(0, 1), (2, 3)]);
    }
}
