//! Finds where packets were lost, from the wire inwards.

use super::{Finding, Watch};

/// Drivers' own counters of frames that found no free RX descriptor. Some drivers leave these out
/// of `rx_missed_errors`.
const RING_EMPTY: [&str; 5] =
    ["rx_out_of_buffer", "rx_discards", "rx_no_dma_resources", "rx_no_buffer_count", "rx_drops"];
/// The counters of cloud NICs that police traffic.
const POLICED: [&str; 3] =
    ["bw_in_allowance_exceeded", "pps_allowance_exceeded", "conntrack_allowance_exceeded"];

/// The findings so far. A place that lost no packets is left out.
#[derive(Default)]
struct Losses(Vec<Finding>);

impl Losses {
    /// `what` completes the sentence "N packets …".
    fn add(&mut self, kind: &'static str, lost: u64, what: &str, fix: String) {
        if lost > 0 {
            let text = format!("{lost} packets {what}");
            self.0.push(Finding { kind, lost: Some(lost), text, fix });
        }
    }
}

/// What the rings of one running netslice missed during the watch.
struct RingLoss {
    process: u32,
    missed: u64,
    /// Whether the process did not answer at first, so that `missed` counts from its start.
    was_stopped: bool,
}

pub fn find(watch: &Watch) -> Vec<Finding> {
    let rings = ring_losses(watch);
    let mut losses = Losses::default();
    in_nic(watch, &mut losses);
    entering_stack(watch, &rings, &mut losses);
    in_sockets(watch, &mut losses);
    let nic = &watch.after.nic;
    for RingLoss { process, missed, was_stopped } in rings {
        let since = if was_stopped { " since it started" } else { "" };
        losses.add(
            "netslice_rings",
            missed,
            &format!("found the rings of netslice process {process} full{since}"),
            format!("netslice TOOL {},ring=16384 --slices {}", nic.name, nic.queues.max(2)),
        );
    }
    losses.0
}

fn ring_losses(watch: &Watch) -> Vec<RingLoss> {
    let mut rings = Vec::new();
    for (port @ &(process, _), missed) in &watch.after.nic.rings {
        let earlier = watch.before.nic.rings.get(port).copied();
        let missed = missed.unwrap_or(0).saturating_sub(earlier.flatten().unwrap_or(0));
        rings.push(RingLoss { process, missed, was_stopped: earlier == Some(None) });
    }
    rings
}

/// A value to suggest for a sysctl: twice the present one, and at least `least`.
fn raised(watch: &Watch, setting: &str, least: u64) -> u64 {
    (2 * watch.after.setting(setting).unwrap_or(0)).max(least)
}

fn in_nic(watch: &Watch, losses: &mut Losses) {
    let nic = &watch.after.nic;
    let name = &nic.name;
    losses.add(
        "nic",
        watch.delta(|at| at.nic.statistics.damaged),
        "arrived damaged: check the cable, the optics and the MTU",
        format!("ethtool -m {name}; ip -s -s link show {name}"),
    );
    losses.add(
        "nic",
        watch.delta(|at| at.nic.statistics.overrun),
        "overran the NIC's own memory: its bus is too slow for the bursts",
        format!("ethtool -A {name} rx on"),
    );
    losses.add(
        "nic",
        POLICED.iter().map(|counter| watch.driver_delta(counter)).sum(),
        "were over the allowance of this cloud instance: send less, or take a larger one",
        format!("ethtool -S {name} | grep allowance"),
    );

    // Drivers count one frame under several of these names, so the largest count is taken.
    let missed = watch.delta(|at| at.nic.statistics.missed);
    let by_driver = RING_EMPTY.iter().map(|counter| watch.driver_delta(counter));
    let fix = match nic.ring {
        Some((size, most)) if size < most => format!("ethtool -G {name} rx {most}"),
        _ => format!("ethtool -L {name} combined {}", 2 * nic.queues),
    };
    losses.add(
        "dma_ring",
        by_driver.fold(missed, u64::max),
        "found the DMA ring full: the kernel did not empty it in time",
        fix,
    );
}

/// Splits the device's `rx_dropped` by cause.
fn entering_stack(watch: &Watch, rings: &[RingLoss], losses: &mut Losses) {
    let nic = &watch.after.nic;
    let dropped = watch.delta(|at| at.nic.statistics.dropped);
    // The backlog's counter is for the whole machine, but each such drop also counts for its device.
    let backlog = watch.delta(|at| at.backlog_drops).min(dropped);
    let backlog_len = raised(watch, "core/netdev_max_backlog", 10_000);
    losses.add(
        "backlog",
        backlog,
        "found a CPU's backlog queue full",
        format!("sysctl -w net.core.netdev_max_backlog={backlog_len}"),
    );

    // veth counts as its own drop what an AF_XDP ring had no room for.
    let by_queue: u64 =
        (0..nic.queues).map(|queue| watch.driver_delta(&format!("rx_queue_{queue}_drops"))).sum();
    let in_rings = by_queue.min(rings.iter().map(|ring| ring.missed).sum());
    losses.add(
        "stack",
        dropped.saturating_sub(backlog + in_rings),
        "were dropped on entering the stack, mostly for a protocol or VLAN that the host lacks",
        format!("netslice capture {} -w odd.pcapng 'not (ip or ip6 or arp)'", nic.name),
    );
}

fn in_sockets(watch: &Watch, losses: &mut Losses) {
    let stack = |names: &[&str]| watch.delta(|at| at.stack(names));
    let buffer = raised(watch, "core/rmem_max", 16 << 20);
    let window = raised(watch, "ipv4/tcp_rmem", 16 << 20);
    let tcp_fix = format!("sysctl -w net.ipv4.tcp_rmem='4096 131072 {window}'");
    losses.add(
        "socket_buffer",
        stack(&["UdpRcvbufErrors", "Udp6RcvbufErrors"]),
        "found a UDP socket's buffer full, on any device; `ss -uamp` shows whose",
        format!("sysctl -w net.core.rmem_max={buffer} net.core.rmem_default={buffer}"),
    );
    losses.add(
        "socket_buffer",
        stack(&["TcpExtTCPBacklogDrop", "TcpExtTCPZeroWindowDrop"]),
        "found a TCP socket's buffer or backlog full, on any device",
        tcp_fix.clone(),
    );
    losses.add(
        "listen_queue",
        stack(&["TcpExtListenOverflows"]),
        "found a TCP listener's queue full, on any device; `ss -ltp` shows whose, and it must ask \
         for more too",
        "sysctl -w net.core.somaxconn=16384".into(),
    );
    losses.add(
        "tcp_pruning",
        stack(&["TcpExtTCPRcvQDrop", "TcpExtTCPOFODrop", "TcpExtOfoPruned"]),
        "were thrown away by TCP for want of memory, on any device",
        tcp_fix,
    );
}
