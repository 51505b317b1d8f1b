//! Where packets were lost, from the wire inwards.

use super::{Finding, Watch};
use netslice::inspect::Statistics;

/// What drivers call a frame that found the DMA ring empty, where they keep it out of `missed`.
const RING_EMPTY: [&str; 5] =
    ["rx_out_of_buffer", "rx_discards", "rx_no_dma_resources", "rx_no_buffer_count", "rx_drops"];
/// Cloud NICs that police traffic.
const POLICED: [&str; 3] =
    ["bw_in_allowance_exceeded", "pps_allowance_exceeded", "conntrack_allowance_exceeded"];

pub fn find(watch: &Watch) -> Vec<Finding> {
    let nic = &watch.after.nic;
    let name = &watch.after.nic.name;
    let device = |count: fn(&Statistics) -> u64| watch.grown(|at| count(&at.nic.statistics));
    let driver =
        |name: &str| watch.grown(|at| at.nic.driver_statistics.get(name).copied().unwrap_or(0));
    let stack = |names: &[&str]| watch.grown(|at| at.stack(names));
    let raise = |setting, least: u64| (2 * watch.after.setting(setting).unwrap_or(0)).max(least);

    // Drivers count one frame under several of these names.
    let ring_empty = RING_EMPTY.map(driver).into_iter().fold(device(|all| all.missed), u64::max);
    let ring_fix = match nic.ring {
        Some((size, most)) if size < most => format!("ethtool -G {name} rx {most}"),
        _ => format!("ethtool -L {name} combined {}", 2 * nic.queues),
    };
    // A backlog drop counts for its device too, while the backlog's own counter is the whole machine's.
    let backlog = watch.grown(|at| at.backlog_drops).min(device(|all| all.dropped));
    let rings: Vec<_> = nic
        .rings
        .iter()
        .map(|(port, missed)| {
            let earlier = watch.before.nic.rings.get(port).copied();
            (
                port.0,
                missed.unwrap_or(0).saturating_sub(earlier.flatten().unwrap_or(0)),
                earlier == Some(None),
            )
        })
        .collect();
    // veth counts as its own drop what an AF_XDP ring had no room for.
    let by_queue =
        (0..nic.queues).map(|queue| driver(&format!("rx_queue_{queue}_drops"))).sum::<u64>();
    let counted_elsewhere = backlog + by_queue.min(rings.iter().map(|ring| ring.1).sum());
    let buffer = raise("core/rmem_max", 16 << 20);
    let window = raise("ipv4/tcp_rmem", 16 << 20);
    let mut losses = vec![
        ("nic", device(|all| all.damaged), "arrived damaged: check the cable, the optics and the MTU".into(), format!("ethtool -m {name}; ip -s -s link show {name}")),
        ("nic", device(|all| all.overrun), "overran the NIC's own memory: its bus is too slow for the bursts".into(), format!("ethtool -A {name} rx on")),
        ("nic", POLICED.map(driver).iter().sum(), "were over the allowance of this cloud instance: send less, or take a larger one".into(), format!("ethtool -S {name} | grep allowance")),
        ("dma_ring", ring_empty, "found the DMA ring full: the kernel did not empty it in time".into(), ring_fix),
        ("backlog", backlog, "found a CPU's backlog queue full".into(), format!("sysctl -w net.core.netdev_max_backlog={}", raise("core/netdev_max_backlog", 10_000))),
        ("stack", device(|all| all.dropped).saturating_sub(counted_elsewhere), "were dropped on entering the stack, mostly for a protocol or VLAN that the host lacks".into(), format!("netslice capture {name} -w odd.pcapng 'not (ip or ip6 or arp)'")),
        ("socket_buffer", stack(&["UdpRcvbufErrors", "Udp6RcvbufErrors"]), "found a UDP socket's buffer full, on any device; `ss -uamp` shows whose".into(), format!("sysctl -w net.core.rmem_max={buffer} net.core.rmem_default={buffer}")),
        ("socket_buffer", stack(&["TcpExtTCPBacklogDrop", "TcpExtTCPZeroWindowDrop"]), "found a TCP socket's buffer or backlog full, on any device".into(), format!("sysctl -w net.ipv4.tcp_rmem='4096 131072 {window}'")),
        ("listen_queue", stack(&["TcpExtListenOverflows"]), "found a TCP listener's queue full, on any device; `ss -ltp` shows whose, and it must ask for more too".into(), "sysctl -w net.core.somaxconn=16384".into()),
        ("tcp_pruning", stack(&["TcpExtTCPRcvQDrop", "TcpExtTCPOFODrop", "TcpExtOfoPruned"]), "were thrown away by TCP for want of memory, on any device".into(), format!("sysctl -w net.ipv4.tcp_rmem='4096 131072 {window}'")),
    ];
    for (process, missed, was_stopped) in rings {
        let since = if was_stopped { " since it started" } else { "" };
        let what = format!("found the rings of netslice process {process} full{since}");
        losses.push((
            "netslice_rings",
            missed,
            what,
            format!("netslice TOOL {name},ring=16384 --slices {}", nic.queues.max(2)),
        ));
    }
    let finding = |(kind, lost, what, fix): (_, u64, String, _)| Finding {
        kind,
        lost: Some(lost),
        text: format!("{lost} packets {what}"),
        fix,
    };
    losses.into_iter().filter(|loss| loss.1 > 0).map(finding).collect()
}
