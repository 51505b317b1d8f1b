//! iperf3 across a bridge. Both hosts share one CPU, and the bridge has the other.

use crate::peers::ETHTOOL;
use crate::peers::dpdk::{self, TESTPMD};
use crate::peers::iperf::{self, IPERF};
use crate::programs::start;
use crate::{Rig, Row};
use netslice_lab::Line;
use std::io;

fn goodput<T>(rig: &Rig, bridge: impl FnOnce(&Line) -> io::Result<T>) -> io::Result<f64> {
    let line = Line::new()?.address_hosts()?;
    let _bridge = bridge(&line)?;
    iperf::gbits(rig, &line, Line::B[0], [rig.hosts_cpu; 2])
}

fn netslice(rig: &Rig, ports: &str) -> io::Result<f64> {
    goodput(rig, |line| start(Some(&line.middle), &format!("bridge {ports} {}", rig.on_cpu())))
}

/// testpmd does not complete checksums, so TCP passes only with the hosts' offloads off.
fn testpmd(rig: &Rig) -> io::Result<f64> {
    goodput(rig, |line| {
        line.a.output("ethtool -K eth0 tx off")?;
        line.b.output("ethtool -K eth0 tx off")?;
        dpdk::testpmd_bridge(rig, &line.middle)
    })
}

pub fn throughput() -> Vec<Row> {
    vec![
        Row::on_veth("iperf3 through bare device names, default offloads", "Gbit/s")
            .with("netslice bridge", &[IPERF], |rig| netslice(rig, "left right"))
            .with("kernel bridge", &[IPERF], |rig| {
                goodput(rig, |line| line.middle.kernel_bridge("bridge", &["left", "right"]))
            })
            .ratio_at_least(0.8),
        Row::on_veth("iperf3 through AF_XDP", "Gbit/s")
            .with("netslice bridge, default offloads", &[IPERF], |rig| {
                netslice(rig, "xdp:left xdp:right")
            })
            .with("testpmd io, the hosts' offloads off", &[IPERF, TESTPMD, ETHTOOL], testpmd)
            .ratio_at_least(0.95),
    ]
}
