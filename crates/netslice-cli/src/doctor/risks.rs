//! Finds conditions that can lose packets or distort timing, even if they have not done so yet.

use super::snapshot::Interrupt;
use super::{Finding, TcpTarget, Watch};
use netslice::units::si;
use std::collections::BTreeMap;

/// Programs on a CPU starve once softirqs take this share of its time.
const LIVELOCK: f64 = 0.9;
/// Fewer packets than this say nothing about balance.
const MIN_PACKETS: u64 = 1000;
const COALESCING_MICROS: u32 = 20;

pub fn find(watch: &Watch) -> Vec<Finding> {
    let checks = [
        link,
        stopped,
        livelock,
        imbalance,
        far_interrupts,
        crowded_interrupts,
        coalescing,
        windows,
    ];
    checks.into_iter().filter_map(|check| check(watch)).collect()
}

fn risk(kind: &'static str, text: String, fix: String) -> Option<Finding> {
    Some(Finding { kind, lost: None, text, fix })
}

fn link(watch: &Watch) -> Option<Finding> {
    let nic = &watch.after.nic;
    if nic.running {
        return None;
    }
    risk(
        "link_down",
        "the link is down or has no carrier".into(),
        format!("ip link set {} up", nic.name),
    )
}

fn stopped(watch: &Watch) -> Option<Finding> {
    let ((process, _), _) = watch.after.nic.rings.iter().find(|(_, missed)| missed.is_none())?;
    risk(
        "netslice_stopped",
        format!("netslice process {process} is stopped, so what its rings lose cannot be read"),
        format!("kill -CONT {process}"),
    )
}

/// The command that enables RPS, so that other CPUs share the receive work of each queue.
fn enable_rps(watch: &Watch) -> String {
    let all = watch.after.cpus.keys().copied().collect::<netslice::slice::CpuSet>();
    format!(
        "echo {} | tee /sys/class/net/{}/queues/rx-*/rps_cpus",
        all.mask(),
        watch.after.nic.name
    )
}

fn livelock(watch: &Watch) -> Option<Finding> {
    let share = |&cpu: &usize| {
        let softirq = watch.delta(|at| at.cpus.get(&cpu).map_or(0, |ticks| ticks.softirq));
        let total = watch.delta(|at| at.cpus.get(&cpu).map_or(0, |ticks| ticks.total));
        (cpu, softirq as f64 / total.max(10) as f64)
    };
    let (cpu, share) = watch.after.cpus.keys().map(share).find(|&(_, share)| share >= LIVELOCK)?;
    risk(
        "livelock",
        format!(
            "CPU {cpu} spent {:.0}% of its time receiving, which leaves none for the programs that are to read the packets",
            100.0 * share
        ),
        enable_rps(watch),
    )
}

/// The queue in a counter such as `rx_queue_3_packets`, `rx3_packets` or `rx-3.packets`.
fn queue_of(counter: &str) -> Option<usize> {
    let rest = counter.strip_prefix("rx").and_then(|rest| rest.strip_suffix("packets"));
    let rest = rest.or_else(|| counter.strip_prefix("queue")?.strip_suffix("rx_cnt"))?;
    rest.trim_start_matches("_queue")
        .trim_end_matches("xdp_")
        .trim_matches(['_', '-', '.'])
        .parse()
        .ok()
}

fn imbalance(watch: &Watch) -> Option<Finding> {
    let nic = &watch.after.nic;
    let mut load = BTreeMap::<usize, u64>::new();
    for name in nic.driver_statistics.keys() {
        // A driver may count one queue's packets under several names.
        if let Some(queue) = queue_of(name) {
            let packets = load.entry(queue).or_default();
            *packets = watch.driver_delta(name).max(*packets);
        }
    }
    let mut unit = "packets";
    if load.is_empty() {
        unit = "interrupts";
        for interrupt in &watch.after.interrupts {
            *load.entry(interrupt.queue).or_default() += watch.interrupts(interrupt.number);
        }
    }
    let total = load.values().sum::<u64>();
    let (queue, most) = load.iter().max_by_key(|(_, load)| **load)?;
    let share = *most as f64 / total.max(1) as f64;
    if nic.queues <= 1 || total < MIN_PACKETS || share < (3.0 / nic.queues as f64).min(0.85) {
        return None;
    }
    let fix = if nic.is_virtual {
        enable_rps(watch)
    } else {
        format!("ethtool -X {0} default; ethtool -N {0} rx-flow-hash udp4 sdfn", nic.name)
    };
    risk(
        "queue_imbalance",
        format!(
            "queue {queue} of {} took {:.0}% of the {unit}; a single flow cannot be spread",
            nic.queues,
            100.0 * share
        ),
        fix,
    )
}

/// The commands that distribute `interrupts` over the CPUs of the device's NUMA node.
fn set_irq_affinity<'a>(watch: &Watch, interrupts: impl Iterator<Item = &'a Interrupt>) -> String {
    let cpus: Vec<_> = watch
        .after
        .near
        .as_ref()
        .map_or_else(|| watch.after.cpus.keys().copied().collect(), |near| near.iter().collect());
    let command = |one: &Interrupt| {
        format!(
            "echo {} > /proc/irq/{}/smp_affinity_list",
            cpus.get(one.queue % cpus.len().max(1)).unwrap_or(&0),
            one.number
        )
    };
    interrupts.map(command).collect::<Vec<_>>().join("; ")
}

fn far_interrupts(watch: &Watch) -> Option<Finding> {
    let (near, node) = watch.after.near.as_ref().zip(watch.after.nic.node)?;
    let is_far =
        |one: &&Interrupt| !one.cpus.is_empty() && one.cpus.iter().all(|cpu| !near.contains(cpu));
    let far = watch.after.interrupts.iter().filter(is_far);
    let count = far.clone().count();
    if count == 0 {
        return None;
    }
    risk(
        "interrupt_node",
        format!("{count} queue interrupts run outside the NIC's NUMA node {node}"),
        set_irq_affinity(watch, far),
    )
}

fn crowded_interrupts(watch: &Watch) -> Option<Finding> {
    let all = &watch.after.interrupts;
    let cpus = &all.first()?.cpus;
    let could_spread = watch.after.cpus.len() > 1 && all.iter().any(|one| one.queue > 0);
    let share_one_cpu = cpus.len() == 1 && all.iter().all(|one| one.cpus == *cpus);
    if !could_spread || !share_one_cpu {
        return None;
    }
    risk(
        "interrupt_cpu",
        format!("all queues interrupt CPU {cpus}"),
        set_irq_affinity(watch, all.iter()),
    )
}

fn coalescing(watch: &Watch) -> Option<Finding> {
    let (micros, adaptive) = watch.after.nic.coalescing?;
    if !adaptive && micros <= COALESCING_MICROS {
        return None;
    }
    let (delay, off) = if adaptive {
        ("a time that varies with the load".into(), " adaptive-rx off")
    } else {
        (format!("up to {micros} µs"), "")
    };
    let text = format!(
        "the NIC holds packets back for {delay}, which bunches their timestamps; without that, receiving costs more CPU"
    );
    risk("coalescing", text, format!("ethtool -C {}{off} rx-usecs 0", watch.after.nic.name))
}

fn windows(watch: &Watch) -> Option<Finding> {
    let TcpTarget { rtt, bits_per_second } = watch.tcp_target?;
    let setting = |name| watch.after.setting(name);
    // About half of a buffer goes on the kernel's own overhead.
    let buffers = setting("ipv4/tcp_rmem")?.min(setting("ipv4/tcp_wmem")?) / 2;
    let window =
        if setting("ipv4/tcp_window_scaling") == Some(0) { buffers.min(65_535) } else { buffers };
    // The window must cover the bandwidth-delay product.
    let needed = (bits_per_second / 8.0 * rtt.as_secs_f64()) as u64;
    if needed <= window {
        return None;
    }
    let most = 2 * needed;
    let reach = si(8.0 * window as f64 / rtt.as_secs_f64(), "bit/s");
    let text = format!(
        "a TCP window reaches {}, which gives {reach} at this round trip; the rate needs {}",
        si(window as f64, "B"),
        si(needed as f64, "B")
    );
    risk(
        "tcp_window",
        text,
        format!(
            "sysctl -w net.ipv4.tcp_window_scaling=1 net.ipv4.tcp_rmem='4096 131072 {most}' net.ipv4.tcp_wmem='4096 16384 {most}'"
        ),
    )
}
