//! The kernel's counters and settings at one moment. A file that the system lacks reads as empty.

use netslice::inspect::{Nic, queue_interrupts};
use netslice::slice::CpuSet;
use std::collections::BTreeMap;
use std::path::Path;

/// An interrupt that serves a queue of the device.
pub struct Interrupt {
    pub number: usize,
    pub queue: usize,
    pub count: u64,
    pub cpus: CpuSet,
}

/// One CPU's line in `/proc/stat`.
pub struct CpuTicks {
    pub softirq: u64,
    pub total: u64,
}

pub struct Snapshot {
    pub nic: Nic,
    /// The protocol counters, by the names that `nstat` shows.
    stack: BTreeMap<String, u64>,
    pub backlog_drops: u64,
    pub cpus: BTreeMap<usize, CpuTicks>,
    pub interrupts: Vec<Interrupt>,
    /// The CPUs of the device's NUMA node.
    pub near: Option<CpuSet>,
    /// The last number of each setting under `/proc/sys/net`.
    settings: BTreeMap<&'static str, u64>,
}

const SETTINGS: [&str; 5] = [
    "core/netdev_max_backlog",
    "core/rmem_max",
    "ipv4/tcp_rmem",
    "ipv4/tcp_wmem",
    "ipv4/tcp_window_scaling",
];

impl Snapshot {
    /// Reads the files under `root`, which holds `proc` and `sys`.
    pub fn take(root: &Path, nic: Nic) -> Self {
        let read = |file: &str| std::fs::read_to_string(root.join(file)).unwrap_or_default();
        let setting = |name: &'static str| {
            Some((
                name,
                read(&format!("proc/sys/net/{name}")).split_whitespace().last()?.parse().ok()?,
            ))
        };
        let dropped = |row: &str| u64::from_str_radix(row.split_whitespace().nth(1)?, 16).ok();
        let table = read("proc/interrupts");
        let interrupt = |(number, queue)| {
            let row =
                table.lines().find_map(|row| row.trim_start().strip_prefix(&format!("{number}:")));
            let cpus = |file| read(&format!("proc/irq/{number}/{file}")).parse().ok();
            let cpus = cpus("effective_affinity_list")
                .or_else(|| cpus("smp_affinity_list"))
                .unwrap_or_default();
            Interrupt { number, queue, count: numbers(row.unwrap_or_default()).iter().sum(), cpus }
        };
        let interrupts =
            nic.sysfs.iter().flat_map(|device| queue_interrupts(&root.join("proc"), device));
        Snapshot {
            stack: stack(
                &(read("proc/net/snmp") + &read("proc/net/netstat")),
                &read("proc/net/snmp6"),
            ),
            backlog_drops: read("proc/net/softnet_stat").lines().filter_map(dropped).sum(),
            cpus: read("proc/stat").lines().filter_map(cpu).collect(),
            interrupts: interrupts.map(interrupt).collect(),
            near: nic.node.and_then(|node| {
                read(&format!("sys/devices/system/node/node{node}/cpulist")).parse().ok()
            }),
            settings: SETTINGS.into_iter().filter_map(setting).collect(),
            nic,
        }
    }

    /// The sum of some of the stack's counters.
    pub fn stack(&self, names: &[&str]) -> u64 {
        names.iter().filter_map(|&name| self.stack.get(name)).sum()
    }

    pub fn setting(&self, name: &str) -> Option<u64> {
        self.settings.get(name).copied()
    }
}

/// The numbers at the start of `text`.
fn numbers(text: &str) -> Vec<u64> {
    text.split_whitespace().map_while(|word| word.parse().ok()).collect()
}

fn cpu(row: &str) -> Option<(usize, CpuTicks)> {
    let (cpu, ticks) = row.strip_prefix("cpu")?.split_once(' ')?;
    let ticks = numbers(ticks);
    // The columns after the eighth (guest time) are already included in the first two.
    Some((
        cpu.parse().ok()?,
        CpuTicks { softirq: *ticks.get(6)?, total: ticks.iter().take(8).sum() },
    ))
}

/// Parses protocol counters. `paired` has a row of names above each row of values, as in
/// `/proc/net/snmp`. `listed` has one name and value in each row, as in `/proc/net/snmp6`.
fn stack(paired: &str, listed: &str) -> BTreeMap<String, u64> {
    let rows: Vec<_> = paired.lines().filter_map(|row| row.split_once(':')).collect();
    let paired = rows.chunks_exact(2).flat_map(|pair| {
        let names = pair[0].1.split_whitespace().map(|name| format!("{}{name}", pair[0].0));
        names.zip(pair[1].1.split_whitespace())
    });
    let listed = listed.lines().filter_map(|row| row.split_once(char::is_whitespace));
    let all = paired.chain(listed.map(|(name, value)| (name.to_owned(), value)));
    all.filter_map(|(name, value)| Some((name, value.trim().parse().ok()?))).collect()
}
