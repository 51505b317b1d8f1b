//! Packet rates on veth, counted by the kernel at the far end.

use crate::peers::{self, PCAP_FORWARDER, RAW_SENDER, TESTPMD};
use crate::programs::start;
use crate::{Need, Rig, Row};
use netslice::slice::{Placement, Plan};
use netslice::{Needs, Options};
use netslice_lab::{Line, Namespace, Process, wait_until};
use std::io;
use std::time::{Duration, Instant};

const WARM_UP: Duration = Duration::from_millis(300);

/// Millions of packets a second that arrive at `device`.
pub fn arriving(rig: &Rig, inside: &Namespace, device: &str) -> io::Result<f64> {
    wait_until("the first packets", || {
        inside.counters(device).is_ok_and(|so_far| so_far.received > 100)
    })?;
    std::thread::sleep(WARM_UP);
    let before = inside.counters(device)?;
    let started = Instant::now();
    std::thread::sleep(rig.window);
    Ok((inside.counters(device)?.received - before.received) as f64
        / started.elapsed().as_secs_f64()
        / 1e6)
}

/// Floods a line from host A, through what `forwarder` starts in its middle.
pub fn across<T>(
    rig: &Rig,
    size: usize,
    forwarder: impl FnOnce(&Namespace) -> io::Result<T>,
) -> io::Result<f64> {
    let line = Line::new()?;
    let _forwarder = forwarder(&line.middle)?;
    let flood = format!("gen xdp:eth0 --size {size} --cpus {} {}", rig.hosts_cpu, Rig::TIME_LIMIT);
    let _generator = start(Some(&line.a), &flood)?;
    arriving(rig, &line.b, "eth0")
}

fn bridge(rig: &Rig, kind: &str, size: usize, flags: &str) -> io::Result<f64> {
    let bridge = format!("bridge {kind}:left {kind}:right {} {flags}", rig.on_cpu());
    across(rig, size, |middle| start(Some(middle), &bridge))
}

pub fn forward() -> Vec<Row> {
    vec![
        Row::on_veth("64 B between two veth pairs", "Mpps")
            .with("netslice bridge xdp: xdp:", &[], |rig| bridge(rig, "xdp", 64, ""))
            .with("testpmd io, AF_XDP", &[TESTPMD], |rig| {
                across(rig, 64, |middle| peers::testpmd_bridge(rig, middle))
            })
            .ratio_at_least(0.95)
            .with("libpcap forwarder", &[Need::Source(&PCAP_FORWARDER)], |rig| {
                across(rig, 64, |middle| PCAP_FORWARDER.start(rig, middle, &["left", "right"]))
            })
            .ratio_at_least(1.5)
            .with("netslice bridge xdp: xdp: --tune", &[], |rig| {
                let (cpus, bound) =
                    (format!("--cpus {},{}", rig.hosts_cpu, rig.cpu), Rig::TIME_LIMIT);
                across(rig, 64, |middle| {
                    start(Some(middle), &format!("bridge xdp:left xdp:right --tune {cpus} {bound}"))
                })
            })
            .with("netslice bridge packet: packet:", &[], |rig| bridge(rig, "packet", 64, ""))
            .with("kernel bridge, on the sender's CPU", &[], |rig| {
                across(rig, 64, |middle| middle.kernel_bridge("bridge", &["left", "right"]))
            }),
    ]
}

pub fn generate() -> Vec<Row> {
    fn from(rig: &Rig, sender: impl FnOnce(&Namespace) -> io::Result<Process>) -> io::Result<f64> {
        let line = Line::new()?;
        let _sender = sender(&line.a)?;
        arriving(rig, &line.middle, "left")
    }
    let ours = |kind| {
        move |rig: &Rig| from(rig, |a| start(Some(a), &format!("gen {kind}:eth0 {}", rig.on_cpu())))
    };
    vec![
        Row::on_veth("64 B into a veth", "Mpps")
            .with("netslice gen xdp:", &[], ours("xdp"))
            .with("testpmd txonly, AF_XDP", &[TESTPMD], |rig| {
                from(rig, |a| {
                    peers::testpmd(rig, Some(a), rig.cpu, &["net_af_xdp0,iface=eth0"], "txonly")
                })
            })
            .ratio_at_least(0.95)
            .with("raw socket, a call per packet", &[Need::Source(&RAW_SENDER)], |rig| {
                from(rig, |a| RAW_SENDER.start(rig, a, &["eth0"]))
            })
            .ratio_at_least(1.9)
            .with("netslice gen packet:", &[], ours("packet")),
    ]
}

pub fn batch() -> Vec<Row> {
    let with = |row: Row, batch| {
        row.with(format!("--batch {batch}"), &[], move |rig| {
            bridge(rig, "xdp", 64, &format!("--batch {batch}"))
        })
    };
    vec![
        super::memory::BATCHES
            .into_iter()
            .fold(Row::on_veth("bridge xdp: xdp:, 64 B", "Mpps"), with),
    ]
}

pub fn size() -> Vec<Row> {
    let with = |row: Row, size| {
        row.with(format!("--size {size}"), &[], move |rig| bridge(rig, "xdp", size, ""))
    };
    vec![
        [64, 128, 256, 512, 1024, 1518]
            .into_iter()
            .fold(Row::on_veth("bridge xdp: xdp:", "Mpps"), with),
    ]
}

pub fn placement() -> Vec<Row> {
    let with = |row: Row, placement| {
        let mut options = Options::default();
        options.placement = Some(placement);
        let plan = Plan::for_ports(&[netslice::PortSpec::null([])], &options, &Needs::new());
        let lacking = plan.err().map(|_| Need::Impossible("this machine has no such pair of CPUs"));
        row.with(format!("--placement {placement}"), lacking.as_slice(), move |rig| {
            // On one core the slice keeps off the sender's CPU; the others take the first pair.
            let cpus = if placement == Placement::SameCore {
                rig.on_cpu()
            } else {
                Rig::TIME_LIMIT.into()
            };
            let bridge = format!("bridge xdp:left xdp:right --tune --placement {placement} {cpus}");
            across(rig, 64, |middle| start(Some(middle), &bridge))
        })
    };
    let placements =
        [Placement::Sibling, Placement::SameCache, Placement::SameCore, Placement::Unpinned];
    vec![placements.into_iter().fold(Row::on_veth("bridge xdp: xdp: --tune, 64 B", "Mpps"), with)]
}
