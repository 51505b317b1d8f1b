//! Packet rates on veth, as the kernel at the far end counts them.

use super::BATCH_SIZES;
use crate::peers::dpdk::{self, TESTPMD};
use crate::peers::{PCAP_FORWARDER, RAW_SENDER};
use crate::programs::start;
use crate::{Need, Rig, Row};
use netslice::slice::{Placement, Plan};
use netslice::{Needs, Options, PortSpec};
use netslice_lab::{Line, Namespace, Process, wait_until};
use std::io;
use std::time::{Duration, Instant};

const WARM_UP: Duration = Duration::from_millis(300);

/// The Mpps that arrive at `device`.
pub fn arrival_rate(rig: &Rig, namespace: &Namespace, device: &str) -> io::Result<f64> {
    wait_until("the first packets", || {
        namespace.counters(device).is_ok_and(|counters| counters.received > 100)
    })?;
    std::thread::sleep(WARM_UP);
    let before = namespace.counters(device)?.received;
    let started = Instant::now();
    std::thread::sleep(rig.window);
    let arrived = namespace.counters(device)?.received - before;
    Ok(arrived as f64 / started.elapsed().as_secs_f64() / 1e6)
}

/// The Mpps that reach host B when host A floods what `forwarder` starts in the middle of a line.
pub fn forwarding_rate<T>(
    rig: &Rig,
    size: usize,
    forwarder: impl FnOnce(&Namespace) -> io::Result<T>,
) -> io::Result<f64> {
    let line = Line::new()?;
    let _forwarder = forwarder(&line.middle)?;
    let flood = format!("gen xdp:eth0 --size {size} {}", rig.on_hosts_cpu());
    let _generator = start(Some(&line.a), &flood)?;
    arrival_rate(rig, &line.b, "eth0")
}

/// The same through the system's libpcap.
pub fn libpcap_rate(rig: &Rig) -> io::Result<f64> {
    forwarding_rate(rig, 64, |middle| PCAP_FORWARDER.start(rig, Some(middle), &["left", "right"]))
}

pub fn bridge(rig: &Rig, backend: &str, size: usize, flags: &str) -> io::Result<f64> {
    let arguments = format!("bridge {backend}:left {backend}:right {flags}");
    forwarding_rate(rig, size, |middle| start(Some(middle), &arguments))
}

pub fn forward() -> Vec<Row> {
    vec![
        Row::on_veth("64 B between two veth pairs", "Mpps")
            .with("netslice bridge xdp: xdp:", &[], |rig| bridge(rig, "xdp", 64, &rig.on_cpu()))
            .with("testpmd io, AF_XDP", &[TESTPMD], |rig| {
                forwarding_rate(rig, 64, |middle| dpdk::testpmd_bridge(rig, middle))
            })
            .ratio_at_least(0.95)
            .with("libpcap forwarder", &[Need::Source(&PCAP_FORWARDER)], libpcap_rate)
            .ratio_at_least(1.5)
            .with("netslice bridge xdp: xdp: --tune", &[], |rig| {
                let flags = format!("--tune --cpus {} {}", rig.both_cpus(), Rig::TIME_LIMIT);
                bridge(rig, "xdp", 64, &flags)
            })
            .with("netslice bridge packet: packet:", &[], |rig| {
                bridge(rig, "packet", 64, &rig.on_cpu())
            })
            .with("kernel bridge, on the sender's CPU", &[], |rig| {
                forwarding_rate(rig, 64, |middle| {
                    middle.kernel_bridge("bridge", &["left", "right"])
                })
            }),
    ]
}

/// The Mpps that cross one veth pair from what `sender` starts in host A.
fn sending_rate(
    rig: &Rig,
    sender: impl FnOnce(&Namespace) -> io::Result<Process>,
) -> io::Result<f64> {
    let line = Line::new()?;
    let _sender = sender(&line.a)?;
    arrival_rate(rig, &line.middle, "left")
}

fn generator(rig: &Rig, backend: &str) -> io::Result<f64> {
    sending_rate(rig, |host| start(Some(host), &format!("gen {backend}:eth0 {}", rig.on_cpu())))
}

pub fn generate() -> Vec<Row> {
    vec![
        Row::on_veth("64 B into a veth", "Mpps")
            .with("netslice gen xdp:", &[], |rig| generator(rig, "xdp"))
            .with("testpmd txonly, AF_XDP", &[TESTPMD], |rig| {
                sending_rate(rig, |host| {
                    dpdk::testpmd(rig, Some(host), rig.cpu, &["net_af_xdp0,iface=eth0"], "txonly")
                })
            })
            .ratio_at_least(0.95)
            .with("raw socket, a call per packet", &[Need::Source(&RAW_SENDER)], |rig| {
                sending_rate(rig, |host| RAW_SENDER.start(rig, Some(host), &["eth0"]))
            })
            .ratio_at_least(1.9)
            .with("netslice gen packet:", &[], |rig| generator(rig, "packet")),
    ]
}

pub fn batch() -> Row {
    let mut row = Row::on_veth("bridge xdp: xdp:, 64 B", "Mpps");
    for batch in BATCH_SIZES {
        row = row.with(format!("--batch {batch}"), &[], move |rig| {
            bridge(rig, "xdp", 64, &format!("--batch {batch} {}", rig.on_cpu()))
        });
    }
    row
}

pub fn size() -> Vec<Row> {
    let mut row = Row::on_veth("bridge xdp: xdp:", "Mpps");
    for size in [64, 128, 256, 512, 1024, 1518] {
        row = row.with(format!("--size {size}"), &[], move |rig| {
            bridge(rig, "xdp", size, &rig.on_cpu())
        });
    }
    vec![row]
}

fn needs_of(placement: Placement) -> &'static [Need] {
    let mut options = Options::default();
    options.placement = Some(placement);
    match Plan::for_ports(&[PortSpec::null([])], &options, &Needs::new()) {
        Ok(_) => &[],
        Err(_) => &[Need::Impossible("this machine has no such pair of CPUs")],
    }
}

pub fn placement() -> Vec<Row> {
    let mut row = Row::on_veth("bridge xdp: xdp: --tune, 64 B", "Mpps");
    for placement in
        [Placement::Sibling, Placement::SameCache, Placement::SameCore, Placement::Unpinned]
    {
        row = row.with(format!("--placement {placement}"), needs_of(placement), move |rig| {
            // `same-core` keeps off the sender's CPU. The other placements take the first pair.
            let cpus = if placement == Placement::SameCore {
                rig.on_cpu()
            } else {
                Rig::TIME_LIMIT.into()
            };
            bridge(rig, "xdp", 64, &format!("--tune --placement {placement} {cpus}"))
        });
    }
    vec![row]
}
