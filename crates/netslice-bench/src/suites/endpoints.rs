//! VXLAN and flow export.

use super::load_on_one_core as load;
use crate::peers::IP;
use crate::peers::dpdk::{self, TESTPMD};
use crate::peers::iperf::{self, IPERF};
use crate::programs::start;
use crate::{Rig, Row};
use netslice_lab::{Line, Namespace};
use std::io;

/// Room for a full inner frame, so that neither contender has to fragment.
const WAN_MTU: usize = 1550;

fn add_kernel_endpoint(inside: &Namespace, device: &str, own: u8) -> io::Result<()> {
    inside.add_address(device, [198, 19, 0, own].into(), 24)?;
    let remote = 3 - own;
    inside
        .output(&format!(
            "ip link add vx0 up mtu 1500 type vxlan id 42 remote 198.19.0.{remote} dstport 4789"
        ))
        .map(drop)
}

/// Host A is on the LAN of the endpoint under test. Host B has the kernel's VXLAN as the far end.
fn through_tunnel(rig: &Rig, is_ours: bool, is_outbound: bool) -> io::Result<f64> {
    let line = Line::new()?;
    line.middle.output(&format!("ip link set right mtu {WAN_MTU}"))?;
    line.b.output(&format!("ip link set eth0 mtu {WAN_MTU}"))?;
    add_kernel_endpoint(&line.b, "eth0", 2)?;
    line.a.add_address("eth0", Line::A[0], 24)?;
    line.b.add_address("vx0", Line::B[0], 24)?;
    let tool = format!(
        "vxlan left right --vni 42 --local 198.19.0.1 --remote 198.19.0.2 {}",
        rig.on_cpu()
    );
    let _tool = is_ours.then(|| start(Some(&line.middle), &tool)).transpose()?;
    if !is_ours {
        add_kernel_endpoint(&line.middle, "right", 1)?;
        line.middle.kernel_bridge("bridge", &["left", "vx0"])?;
    }
    if is_outbound {
        return iperf::gbits(rig, &line, Line::B[0], [rig.hosts_cpu; 2]);
    }
    let reversed = Line { a: line.b.clone(), middle: line.middle.clone(), b: line.a.clone() };
    iperf::gbits(rig, &reversed, Line::A[0], [rig.hosts_cpu; 2])
}

pub fn vxlan() -> Vec<Row> {
    let row = |title: &str, is_outbound: bool| {
        Row::on_veth(title, "Gbit/s")
            .with("netslice vxlan", &[IPERF, IP], move |rig| through_tunnel(rig, true, is_outbound))
            .with("the kernel's, with a bridge", &[IPERF, IP], move |rig| {
                through_tunnel(rig, false, is_outbound)
            })
            .ratio_at_least(0.7)
    };
    vec![row("iperf3 into a VXLAN tunnel", true), row("iperf3 out of a VXLAN tunnel", false)]
}

pub fn flow_export() -> Vec<Row> {
    vec![
        Row::in_memory("64 B in memory, one core", "Mpps")
            .with("flow_export inline, a million flows", &[], load("flow-export", "mpps"))
            .with("testpmd mac, null devices", &[TESTPMD], dpdk::in_memory_rate)
            .ratio_at_least(0.3),
    ]
}
