//! TCP and test traffic over `netslice wan`, with and without gateways.
//!
//! TCP takes seconds to find the rate of a long path, so these turns ignore `--duration`.

use crate::peers::iperf::{IPERF, Iperf};
use crate::programs::{start, start_gateways, summary};
use crate::{Rig, Row};
use netslice_lab::{Line, Process, Sites};
use serde_json::Value;
use std::io;
use std::time::{Duration, Instant};

// iperf3's flags for the seconds that are left out of a turn, and for those that are measured.
const LOSS_TURN: &str = "--omit 5 --time 15";
const SPLIT_TURN: &str = "--omit 3 --time 8";

// Lines for the `[[tunnel]]` table.
const FIXED_FEC: &str = "fec = '8,3'";
const AUTO_FEC: &str = "fec = 'auto'";

// The generator's flags for two kinds of traffic.
const STREAM: &str = "--rate 50Mbit --size 1400";
const VOICE: &str = "--rate 50pps --size 218";

/// The share of packets that a link loses, and the mean length of a run of them.
#[derive(Clone, Copy)]
struct Loss {
    percent: f64,
    burst: u32,
}

impl Loss {
    const NONE: Loss = Loss::random(0.0);

    const fn random(percent: f64) -> Self {
        Loss { percent, burst: 1 }
    }
}

/// Two sites with an emulated link between them.
struct EmulatedWan {
    sites: Sites,
    gateways: Vec<Process>,
    _emulator: Process,
}

impl EmulatedWan {
    /// `link` has the flags of `netslice wan`. Without a `tunnel`, kernel routers join the sites.
    fn new(link: &str, tunnel: Option<&str>) -> io::Result<Self> {
        let sites = if tunnel.is_some() { Sites::bridged(1)? } else { Sites::without_gateways()? };
        let emulator = format!("wan left right {link} {}", Rig::TIME_LIMIT);
        let emulator = start(Some(&sites.line.middle), &emulator)?;
        let mut gateways = Vec::new();
        if let Some(features) = tunnel {
            let flags = format!("--slices 1 {}", Rig::TIME_LIMIT);
            gateways = start_gateways(&sites, "wan", features, [flags.clone(), flags])?;
        } else {
            sites.await_connectivity()?;
        }
        Ok(EmulatedWan { sites, gateways, _emulator: emulator })
    }

    /// A link of 100 Mbit/s and a round trip of 100 ms, with this loss in each direction.
    fn lossy(loss: Loss, tunnel: Option<&str>) -> io::Result<Self> {
        let Loss { percent, burst } = loss;
        Self::new(&format!("--rate 100Mbit --delay 50ms --loss {percent}% --burst {burst}"), tunnel)
    }

    fn iperf(&self, flags: &str) -> io::Result<Iperf> {
        let Line { a, b, .. } = &self.sites.line;
        Iperf::start(a.command("iperf3"), b.command("iperf3"), Line::FAR[0], flags)
    }

    /// Starts `netslice gen` from the near host to the far one.
    fn generator(&self, flags: &str) -> io::Result<Process> {
        let addresses = format!("--src 198.18.0.2 --via 198.18.0.1 --dst {}", Line::FAR[0]);
        start(Some(&self.sites.line.a), &format!("gen packet:eth0 {addresses} {flags}"))
    }

    /// Runs the generator to its end, and returns the report of a sink at the far host.
    fn test_traffic(&self, flags: &str) -> io::Result<Value> {
        let sink =
            start(Some(&self.sites.line.b), &format!("sink packet:eth0 {}", Rig::TIME_LIMIT))?;
        summary(self.generator(flags)?.wait()?)?;
        // The last packets are still on the link.
        std::thread::sleep(Duration::from_millis(500));
        sink.stop()?.json()
    }

    /// The percentage that the first gateway's headers, repair packets and reports have added.
    fn overhead(mut self) -> io::Result<f64> {
        let counters = summary(self.gateways.remove(0).stop()?)?.account.counters;
        let count = |name| counters.get(name).copied().unwrap_or(0) as f64;
        Ok(100.0 * count("overhead_bytes") / count("data_bytes"))
    }
}

fn lossy_goodput(
    loss: Loss,
    tunnel: Option<&'static str>,
    congestion_control: &'static str,
) -> impl Fn(&Rig) -> io::Result<f64> {
    move |_| {
        let wan = EmulatedWan::lossy(loss, tunnel)?;
        wan.iperf(&format!("-C {congestion_control} {LOSS_TURN}"))?.mbits()
    }
}

/// `target` is the share of its rate without loss that `auto` should keep.
fn loss_row(loss: Loss, target: Option<f64>) -> Row {
    let Loss { percent, burst } = loss;
    let title = format!("100 Mbit/s, 100 ms, {percent}% loss each way");
    let mut row = match burst {
        1 => Row::on_veth(title, "Mbit/s").plotted("loss", "loss each way, %", percent),
        _ => Row::on_veth(format!("{title}, in bursts of {burst}"), "Mbit/s"),
    };
    row = row.with("fec = \"auto\"", &[IPERF], lossy_goodput(loss, Some(AUTO_FEC), "cubic"));
    if let Some(target) = target {
        let clean = lossy_goodput(Loss::NONE, Some(AUTO_FEC), "cubic");
        row = row.with("the same without loss", &[IPERF], clean).ratio_at_least(target);
    }
    if burst == 1 {
        row = row
            .with("fec = \"8,3\"", &[IPERF], lossy_goodput(loss, Some(FIXED_FEC), "cubic"))
            .with("the bare link, Cubic", &[IPERF], lossy_goodput(loss, None, "cubic"));
    }
    row.with("the bare link, BBR", &[IPERF], lossy_goodput(loss, None, "bbr"))
}

pub fn loss() -> Vec<Row> {
    vec![
        loss_row(Loss::NONE, None),
        loss_row(Loss::random(1.0), Some(0.93)),
        loss_row(Loss::random(5.0), Some(0.85)),
        loss_row(Loss { percent: 1.0, burst: 20 }, Some(0.9)),
    ]
}

/// Mbit/s of a flow between the gateways' own hosts, which shares the link with one in the tunnel.
/// `algorithms` are the congestion control of the tunnelled flow and of the plain one.
fn plain_flow_beside(tunnel: &str, loss: Loss, algorithms: [&str; 2]) -> io::Result<f64> {
    let wan = EmulatedWan::lossy(loss, Some(tunnel))?;
    let flags = algorithms.map(|algorithm| format!("-C {algorithm} --omit 8 --time 18"));
    let [client, server] = wan.sites.gateways.each_ref().map(|host| host.command("iperf3"));
    let tunnelled = wan.iperf(&flags[0])?;
    let plain = Iperf::start(client, server, wan.sites.ends[1][0], &flags[1])?;
    tunnelled.mbits()?;
    plain.mbits()
}

fn competing_flow(tunnel: &str) -> io::Result<f64> {
    plain_flow_beside(tunnel, Loss::NONE, ["cubic"; 2])
}

/// On a lossy link the plain flow has BBR, since Cubic would leave its share unused.
fn competing_bbr(tunnel: &str, tunnelled: &str) -> io::Result<f64> {
    plain_flow_beside(tunnel, Loss::random(1.0), [tunnelled, "bbr"])
}

/// The milliseconds that a quantile of the packets take beyond the link's own delay, at 1% loss.
fn added_delay(
    tunnel: &'static str,
    traffic: &'static str,
    quantile: &'static str,
) -> impl Fn(&Rig) -> io::Result<f64> {
    move |_| {
        let wan = EmulatedWan::lossy(Loss::random(1.0), Some(tunnel))?;
        let report = wan.test_traffic(&format!("{traffic} --duration 6s"))?;
        Ok(report["latency_ns"][quantile].as_f64().unwrap_or(f64::NAN) / 1e6 - 50.0)
    }
}

fn bulk_overhead(percent: f64) -> impl Fn(&Rig) -> io::Result<f64> {
    move |_| {
        let wan = EmulatedWan::lossy(Loss::random(percent), Some(AUTO_FEC))?;
        wan.iperf(&format!("-C cubic {LOSS_TURN}"))?.mbits()?;
        wan.overhead()
    }
}

fn sparse_overhead(_: &Rig) -> io::Result<f64> {
    let wan = EmulatedWan::lossy(Loss::random(1.0), Some(FIXED_FEC))?;
    wan.test_traffic(&format!("{VOICE} --duration 4s"))?;
    wan.overhead()
}

pub fn costs() -> Vec<Row> {
    vec![
        Row::on_veth("overhead", "%")
            .with("TCP on a clean link, auto", &[IPERF], bulk_overhead(0.0))
            .with("TCP at 1% loss, auto", &[IPERF], bulk_overhead(1.0))
            .with("TCP at 5% loss, auto", &[IPERF], bulk_overhead(5.0))
            .with("200 B every 20 ms, 8,3", &[], sparse_overhead),
        Row::on_veth("delay that repair adds at 1% loss", "ms")
            .with("50 Mbit/s, auto, median", &[], added_delay(AUTO_FEC, STREAM, "p50"))
            .with("50 Mbit/s, auto, 99th percentile", &[], added_delay(AUTO_FEC, STREAM, "p99"))
            .with("50 Mbit/s, 8,3, 99th percentile", &[], added_delay(FIXED_FEC, STREAM, "p99"))
            .with(
                "200 B every 20 ms, auto, 99th percentile",
                &[],
                added_delay(AUTO_FEC, VOICE, "p99"),
            ),
        Row::on_veth("a plain Cubic flow on a clean link of 100 Mbit/s", "Mbit/s")
            .with("beside a tunnel with auto", &[IPERF], |_| competing_flow(AUTO_FEC))
            .with("beside a tunnel with 8,3", &[IPERF], |_| competing_flow(FIXED_FEC))
            .with("beside a tunnel without repair", &[IPERF], |_| competing_flow(""))
            .all_at_least(0.5),
        Row::on_veth("a plain BBR flow on that link at 1% loss", "Mbit/s")
            .with("beside a tunnel with auto", &[IPERF], |_| competing_bbr(AUTO_FEC, "cubic"))
            .with("beside a plain tunnel with BBR", &[IPERF], |_| competing_bbr("", "bbr"))
            .ratio_at_least(0.5),
    ]
}

/// Mbit/s between hosts whose socket buffers are limited to 256 KiB. `round_trip` is in ms.
fn small_window_goodput(
    round_trip: f64,
    tunnel: Option<&'static str>,
    congestion_control: &'static str,
) -> impl Fn(&Rig) -> io::Result<f64> {
    move |_| {
        let wan =
            EmulatedWan::new(&format!("--rate 300Mbit --delay {}ms", round_trip / 2.0), tunnel)?;
        for host in [&wan.sites.line.a, &wan.sites.line.b] {
            host.sysctl("ipv4/tcp_rmem", "4096 131072 262144")?;
            host.sysctl("ipv4/tcp_wmem", "4096 131072 262144")?;
        }
        wan.iperf(&format!("-C {congestion_control} {SPLIT_TURN}"))?.mbits()
    }
}

fn split_row(round_trip: f64) -> Row {
    const SPLIT: &str = "split_tcp = true";
    Row::on_veth(format!("300 Mbit/s, {round_trip} ms, hosts with 256 KiB"), "Mbit/s")
        .plotted("round-trip", "round trip, ms", round_trip)
        .with(SPLIT, &[IPERF], small_window_goodput(round_trip, Some(SPLIT), "cubic"))
        .at_least(240.0)
        .with("the bare link, Cubic", &[IPERF], small_window_goodput(round_trip, None, "cubic"))
        .with("the bare link, BBR", &[IPERF], small_window_goodput(round_trip, None, "bbr"))
}

pub fn split() -> Vec<Row> {
    [16.0, 75.0, 138.0, 195.0].map(split_row).into()
}

fn percent_error(measured: f64, expected: f64) -> f64 {
    100.0 * (measured / expected - 1.0).abs()
}

/// The error of the bottleneck's rate, as the far host's kernel counts it while more is offered.
fn rate_error(rig: &Rig) -> io::Result<f64> {
    let wan = EmulatedWan::lossy(Loss::NONE, None)?;
    let far_host = &wan.sites.line.b;
    let _flood = wan.generator(&format!("--rate 150Mbit --size 1500 {}", Rig::TIME_LIMIT))?;
    std::thread::sleep(Duration::from_millis(500));
    let before = far_host.counters("eth0")?.received;
    let started = Instant::now();
    std::thread::sleep(rig.window);
    let arrived = far_host.counters("eth0")?.received - before;
    Ok(percent_error(8.0 * 1500.0 * arrived as f64 / started.elapsed().as_secs_f64(), 100e6))
}

fn delay_error(_: &Rig) -> io::Result<f64> {
    let wan = EmulatedWan::lossy(Loss::NONE, None)?;
    let report = wan.test_traffic("--rate 90Mbit --size 1500 --duration 4s")?;
    // Besides the 50 ms, a frame takes 120 µs to pass the bottleneck.
    Ok(percent_error(report["latency_ns"]["p50"].as_f64().unwrap_or(f64::NAN), 50.12e6))
}

pub fn emulator() -> Vec<Row> {
    vec![
        Row::on_veth("error of `wan` at 50 ms and 100 Mbit/s", "%")
            .with("median delay, at 90 Mbit/s", &[], delay_error)
            .at_most(1.0)
            .with("rate, with 150 Mbit/s offered", &[], rate_error)
            .at_most(2.0),
    ]
}
