//! TCP and test traffic over `netslice wan`, with and without gateways.
//!
//! TCP takes seconds to find a long path's rate, so these turns have a length of their own.

use super::tcp::{IPERF, Iperf};
use crate::programs::start_gateways;
use crate::programs::{start, summary};
use crate::{Rig, Row};
use netslice::Summary;
use netslice_lab::{Line, Process, Sites};
use serde_json::Value;
use std::io;
use std::time::{Duration, Instant};

/// What is left out of a turn, and what is measured.
const TURN: &str = "--omit 5 --time 15";
const FAST_TURN: &str = "--omit 3 --time 8";
const FIXED: &str = "fec = '8,3'";
const SHAPED: &str = "fec = '8,3'\nrate = '100Mbit'";
const AUTO: &str = "fec = 'auto'";

struct Path {
    sites: Sites,
    gateways: Vec<Process>,
    _link: Process,
}

impl Path {
    /// Without `features` the hosts are joined by the link alone.
    fn new(_rig: &Rig, link: &str, features: Option<&str>) -> io::Result<Self> {
        let sites =
            if features.is_some() { Sites::bridged(1)? } else { Sites::without_gateways()? };
        let _link =
            start(Some(&sites.line.middle), &format!("wan left right {link} {}", Rig::TIME_LIMIT))?;
        let gateways = match features {
            Some(features) => {
                let flags = format!("--slices 1 {}", Rig::TIME_LIMIT);
                start_gateways(&sites, features, [flags.clone(), flags])?
            }
            None => sites.await_connectivity().map(|()| Vec::new())?,
        };
        Ok(Path { sites, gateways, _link })
    }

    fn iperf(&self, flags: &str) -> io::Result<Iperf> {
        let Line { a, b, .. } = &self.sites.line;
        Iperf::start([a, b].map(|host| host.command("iperf3")), Line::FAR[0], flags)
    }

    /// What a sink at the far host reports of `gen`.
    fn test_traffic(&self, flags: &str) -> io::Result<Value> {
        let Line { a, b, .. } = &self.sites.line;
        let sink = start(Some(b), &format!("sink packet:eth0 {}", Rig::TIME_LIMIT))?;
        summary(
            start(
                Some(a),
                &format!(
                    "gen packet:eth0 --src 198.18.0.2 --via 198.18.0.1 --dst {} {flags}",
                    Line::FAR[0]
                ),
            )?
            .wait()?,
        )?;
        std::thread::sleep(Duration::from_millis(500));
        sink.stop()?.json()
    }

    /// The percentage that the first gateway's headers, repairs and reports add.
    fn overhead(mut self) -> io::Result<f64> {
        let Summary { account, .. } = summary(self.gateways.remove(0).stop()?)?;
        let count = |name| account.counters.get(name).copied().unwrap_or(0) as f64;
        Ok(100.0 * count("overhead_bytes") / count("data_bytes"))
    }
}

fn lossy(percent: f64) -> String {
    format!("--rate 100Mbit --delay 50ms --loss {percent}%")
}

fn goodput(
    percent: f64,
    features: Option<&'static str>,
    congestion: &'static str,
) -> impl Fn(&Rig) -> io::Result<f64> {
    move |rig| {
        Path::new(rig, &lossy(percent), features)?
            .iperf(&format!("-C {congestion} {TURN}"))?
            .mbits()
    }
}

pub fn loss() -> Vec<Row> {
    let row = |percent: f64| {
        let is_target = percent == 1.0;
        let mut row =
            Row::on_veth(format!("100 Mbit/s, 100 ms, {percent}% loss each way"), "Mbit/s")
                .plotted("loss", "loss each way, %", percent)
                .with("fec = \"auto\"", &[IPERF], goodput(percent, Some(AUTO), "cubic"))
                .with("fec = \"8,3\"", &[IPERF], goodput(percent, Some(FIXED), "cubic"));
        if is_target {
            row = row.ratio_at_least(1.0).at_least(55.0);
            row = row
                .with(
                    "fec = \"8,3\" with a rate",
                    &[IPERF],
                    goodput(percent, Some(SHAPED), "cubic"),
                )
                .at_least(55.0);
        }
        row = row.with("the bare link, Cubic", &[IPERF], goodput(percent, None, "cubic"));
        row = if is_target { row.all_at_least(20.0) } else { row };
        row.with("the bare link, BBR", &[IPERF], goodput(percent, None, "bbr"))
    };
    [0.0, 0.1, 1.0, 3.0, 5.0].map(row).into()
}

/// A plain flow runs between the gateways' own hosts.
fn plain_share(rig: &Rig, features: &str) -> io::Result<f64> {
    let path = Path::new(rig, &lossy(0.0), Some(features))?;
    let flags = "-C cubic --omit 8 --time 18";
    let hosts = path.sites.gateways.each_ref().map(|host| host.command("iperf3"));
    let repaired = path.iperf(flags)?;
    let plain = Iperf::start(hosts, path.sites.ends[1][0], flags)?;
    repaired.mbits().and(plain.mbits())
}

/// The milliseconds that a quantile of the packets take beyond the link's delay.
fn held(quantile: &'static str) -> impl Fn(&Rig) -> io::Result<f64> {
    move |rig| {
        let report = Path::new(rig, &lossy(1.0), Some(FIXED))?
            .test_traffic("--rate 50Mbit --size 1400 --duration 4s")?;
        Ok(report["latency_ns"][quantile].as_f64().unwrap_or(f64::NAN) / 1e6 - 50.0)
    }
}

pub fn costs() -> Vec<Row> {
    let sparse = |loss, features| {
        move |rig: &Rig| {
            let path = Path::new(rig, &lossy(loss), Some(features))?;
            path.test_traffic("--rate 50pps --size 218 --duration 4s").and_then(|_| path.overhead())
        }
    };
    let clean = |rig: &Rig| {
        let path = Path::new(rig, &lossy(0.0), Some(AUTO))?;
        path.iperf(&format!("-C cubic {TURN}"))?.mbits().and_then(|_| path.overhead())
    };
    vec![
        Row::on_veth("overhead", "%")
            .with("TCP on a clean link, auto", &[IPERF], clean)
            .at_most(2.0)
            .with("200 B every 20 ms, 8,3", &[], sparse(1.0, FIXED)),
        Row::on_veth("delay that repair adds at 50 Mbit/s and 1% loss", "ms")
            .with("median", &[], held("p50"))
            .with("99th percentile", &[], held("p99"))
            .with("longest", &[], held("max")),
        Row::on_veth("a plain Cubic flow on a clean link of 100 Mbit/s", "Mbit/s")
            .with("beside a tunnel with 8,3", &[IPERF], |rig| plain_share(rig, FIXED))
            .with("beside a tunnel without repair", &[IPERF], |rig| plain_share(rig, ""))
            .ratio_at_least(0.5),
    ]
}

pub fn split() -> Vec<Row> {
    let goodput = |round_trip: f64, features: Option<&'static str>, congestion: &'static str| {
        move |rig: &Rig| {
            let path = Path::new(
                rig,
                &format!("--rate 300Mbit --delay {}ms", round_trip / 2.0),
                features,
            )?;
            for host in [&path.sites.line.a, &path.sites.line.b] {
                ["ipv4/tcp_rmem", "ipv4/tcp_wmem"]
                    .into_iter()
                    .try_for_each(|name| host.sysctl(name, "4096 131072 262144"))?;
            }
            path.iperf(&format!("-C {congestion} {FAST_TURN}"))?.mbits()
        }
    };
    let row = |round_trip| {
        Row::on_veth(format!("300 Mbit/s, {round_trip} ms, hosts with 256 KiB"), "Mbit/s")
            .plotted("round-trip", "round trip, ms", round_trip)
            .with(
                "split_tcp = true",
                &[IPERF],
                goodput(round_trip, Some("split_tcp = true"), "cubic"),
            )
            .at_least(240.0)
            .with("the bare link, Cubic", &[IPERF], goodput(round_trip, None, "cubic"))
            .with("the bare link, BBR", &[IPERF], goodput(round_trip, None, "bbr"))
    };
    [16.0, 75.0, 138.0, 195.0].map(row).into()
}

/// As the far host's kernel counts it, while more is offered.
fn bottleneck(rig: &Rig) -> io::Result<f64> {
    let path = Path::new(rig, &lossy(0.0), None)?;
    let Line { a, b, .. } = &path.sites.line;
    let flood = format!(
        "gen packet:eth0 --src 198.18.0.2 --via 198.18.0.1 --dst {} --rate 150Mbit --size 1500 {}",
        Line::FAR[0],
        Rig::TIME_LIMIT
    );
    let _flood = start(Some(a), &flood)?;
    let count = |pause| {
        std::thread::sleep(pause);
        b.counters("eth0").map(|counters| (counters.received, Instant::now()))
    };
    let first = count(Duration::from_millis(500))?;
    let last = count(rig.window)?;
    Ok(8.0 * 1500.0 * (last.0 - first.0) as f64 / (last.1 - first.1).as_secs_f64())
}

pub fn emulator() -> Vec<Row> {
    let error = |measured: f64, right: f64| 100.0 * (measured / right - 1.0).abs();
    let delay = move |rig: &Rig| {
        let report = Path::new(rig, &lossy(0.0), None)?
            .test_traffic("--rate 90Mbit --size 1500 --duration 4s")?;
        // A frame also takes 120 µs to pass the bottleneck.
        Ok(error(report["latency_ns"]["p50"].as_f64().unwrap_or(f64::NAN), 50.12e6))
    };
    vec![
        Row::on_veth("error of `wan` at 50 ms and 100 Mbit/s", "%")
            .with("median delay, at 90 Mbit/s", &[], delay)
            .at_most(1.0)
            .with("rate, with 150 Mbit/s offered", &[], move |rig| {
                Ok(error(bottleneck(rig)?, 100e6))
            })
            .at_most(2.0),
    ]
}
