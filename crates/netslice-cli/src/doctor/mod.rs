//! `netslice doctor`: compares two snapshots of the kernel's counters.

mod losses;
mod risks;
mod snapshot;
#[cfg(test)]
mod tests;

use netslice::inspect::{Nic, XdpSupport};
use netslice::units::{self, Rate};
use netslice::{Error, Result};
use serde::Serialize;
use snapshot::Snapshot;
use std::time::{Duration, Instant};

const KINDS_OF_LOSS: [&str; 8] = [
    "nic",
    "dma_ring",
    "backlog",
    "stack",
    "socket_buffer",
    "listen_queue",
    "tcp_pruning",
    "netslice_rings",
];

#[derive(clap::Args)]
pub struct Args {
    /// The device that receives
    device: String,

    /// How long to watch
    #[arg(long, value_name = "TIME", default_value = "3s", value_parser = units::seconds)]
    duration: Duration,

    /// With --rate: check that TCP windows suffice for this round-trip time, such as 80ms
    #[arg(long, value_name = "TIME", requires = "rate", value_parser = units::duration)]
    rtt: Option<Duration>,

    /// The rate that TCP is to reach, such as 1Gbit
    #[arg(long, requires = "rtt")]
    rate: Option<Rate>,

    /// Print the findings as JSON
    #[arg(long)]
    json: bool,
}

/// The snapshots from the start and the end of the observation.
struct Watch {
    before: Snapshot,
    after: Snapshot,
    tcp_target: Option<TcpTarget>,
}

/// The rate that TCP should reach, and the round-trip time at which it should.
#[derive(Clone, Copy)]
struct TcpTarget {
    rtt: Duration,
    bits_per_second: f64,
}

/// A loss or a risk, with the command that fixes it.
#[derive(Debug, Serialize)]
struct Finding {
    kind: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    lost: Option<u64>,
    text: String,
    fix: String,
}

impl Watch {
    /// How much a counter has increased between the snapshots.
    fn delta(&self, counter: impl Fn(&Snapshot) -> u64) -> u64 {
        counter(&self.after).saturating_sub(counter(&self.before))
    }

    /// The increase of one of the driver's counters, as `ethtool -S` lists them.
    fn driver_delta(&self, name: &str) -> u64 {
        self.delta(|at| at.nic.driver_statistics.get(name).copied().unwrap_or(0))
    }

    fn interrupts(&self, number: usize) -> u64 {
        self.delta(|at| {
            at.interrupts.iter().find(|one| one.number == number).map_or(0, |one| one.count)
        })
    }

    fn findings(&self) -> Vec<Finding> {
        losses::find(self).into_iter().chain(risks::find(self)).collect()
    }
}

/// The fastest path that the device supports, as a name for JSON and as a phrase.
fn path(nic: &Nic) -> (&'static str, String) {
    let (path, mut words) = fastest_path(nic);
    if resets_link(nic) {
        words += "; attaching XDP resets the link";
    }
    if let Some(id) = nic.xdp_program {
        words += &format!(" (XDP program {id} is attached now)");
    }
    (path, words)
}

fn fastest_path(nic: &Nic) -> (&'static str, String) {
    match &nic.xdp {
        _ if !nic.is_ethernet => ("none", "none, since it is not an Ethernet link".into()),
        XdpSupport::Unusable(why) | XdpSupport::Generic(why) => {
            ("packet", format!("packet:, since {why}"))
        }
        _ if nic.is_virtual => {
            ("xdp-copy", "xdp: in copy mode for small packets, and packet: for TCP".into())
        }
        XdpSupport::Copy(why) | XdpSupport::DoubtfulZeroCopy(why) => {
            ("xdp-copy", format!("xdp: in copy mode, without zero-copy: {why}"))
        }
        XdpSupport::ZeroCopy => ("xdp-zero-copy", "xdp: with zero-copy".into()),
        XdpSupport::Unknown => {
            ("unknown", "packet:, and perhaps xdp:; before Linux 6.3 only trying tells".into())
        }
    }
}

/// Whether taking the fastest path costs the link its carrier for a moment.
fn resets_link(nic: &Nic) -> bool {
    nic.xdp_resets_link && fastest_path(nic).0.starts_with("xdp")
}

pub fn run(args: &Args) -> Result<()> {
    let bits = match args.rate {
        Some(Rate::Packets(_)) => {
            return Err(Error::new("--rate", "TCP needs it in bits").fix("write it like 1Gbit"));
        }
        Some(Rate::Bits(bits)) => Some(bits),
        None => None,
    };
    let snapshot_now = || Ok(Snapshot::take("/".as_ref(), Nic::read(&args.device)?));
    netslice::cli::catch_signals()?;
    let before = snapshot_now()?;
    let started = Instant::now();
    status!("watching {} for {:?}\nready", args.device, args.duration);
    while let Some(left) = args.duration.checked_sub(started.elapsed())
        && !netslice::cli::interrupted()
    {
        std::thread::sleep(left.min(Duration::from_millis(20)));
    }
    let seconds = started.elapsed().as_secs_f64();
    let tcp_target =
        args.rtt.zip(bits).map(|(rtt, bits_per_second)| TcpTarget { rtt, bits_per_second });
    let watch = Watch { before, after: snapshot_now()?, tcp_target };
    let findings = watch.findings();
    let nic = &watch.after.nic;
    let received = watch.delta(|at| at.nic.statistics.received);
    let (path, words) = path(nic);
    if args.json {
        let total = |kind| {
            findings.iter().filter(|one| one.kind == kind).filter_map(|one| one.lost).sum::<u64>()
        };
        let lost: serde_json::Map<_, _> =
            KINDS_OF_LOSS.into_iter().map(|kind| (kind.into(), total(kind).into())).collect();
        let report = serde_json::json!({
            "device": nic.name,
            "driver": nic.driver,
            "queues": nic.queues,
            "path": path,
            "resets_link": resets_link(nic),
            "seconds": seconds,
            "received": received,
            "lost": lost,
            "findings": findings,
        });
        show!("{report}");
        return Ok(());
    }
    show!(
        "{}: driver {}, queues {}, {received} packets in {seconds:.1} s",
        nic.name,
        nic.driver,
        nic.queues
    );
    show!("netslice path: {words}");
    for Finding { kind, text, fix, .. } in &findings {
        show!("\n{kind}: {text}\n  fix: {fix}");
    }
    if findings.is_empty() {
        show!("nothing was lost, and nothing looks wrong");
    }
    Ok(())
}
