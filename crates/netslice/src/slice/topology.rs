//! Which CPUs share a core, a cache and a NUMA node, from sysfs.

use super::CpuSet;
use std::path::Path;

/// A logical CPU. Its core and its cache are each identified by the lowest CPU that shares them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cpu {
    pub id: usize,
    pub core: usize,
    /// The last-level cache.
    pub cache: usize,
    pub node: Option<usize>,
}

/// Reads the topology of `cpus`. Where sysfs lacks it, as in some containers, each CPU counts as
/// its own core, and all share one cache.
pub fn read(sysfs: &Path, cpus: &CpuSet) -> Vec<Cpu> {
    let describe = |id| {
        let folder = sysfs.join(format!("devices/system/cpu/cpu{id}"));
        let lowest = |file: &Path| text(file)?.parse::<CpuSet>().ok()?.iter().next();
        let caches = entries(&folder.join("cache"), "index").filter_map(|index| {
            let cache = folder.join(format!("cache/index{index}"));
            let level: u32 = text(&cache.join("level"))?.trim().parse().ok()?;
            Some((level, lowest(&cache.join("shared_cpu_list"))?))
        });
        Cpu {
            id,
            core: lowest(&folder.join("topology/thread_siblings_list")).unwrap_or(id),
            cache: caches.max().map_or(0, |(_, cache)| cache),
            node: entries(&folder, "node").next(),
        }
    };
    cpus.iter().map(describe).collect()
}

fn text(file: &Path) -> Option<String> {
    std::fs::read_to_string(file).ok()
}

/// The numbers of the entries in `folder` whose names are `prefix` and a number.
pub fn entries(folder: &Path, prefix: &'static str) -> impl Iterator<Item = usize> + use<> {
    let names = folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.file_name());
    names.filter_map(move |name| name.to_str()?.strip_prefix(prefix)?.parse().ok())
}
