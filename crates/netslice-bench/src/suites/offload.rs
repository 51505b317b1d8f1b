//! Flows in the kernel, beside the kernel's own forwarding and beside flows that stay with us.

use super::appliances::Appliance;
use super::forwarding::arrival_rate;
use crate::peers::iperf::{self, IPERF};
use crate::peers::{ETHTOOL, IP, NFT};
use crate::programs::{on_pinned_thread, start, start_graph, summary};
use crate::{Rig, Row, scratch};
use netslice_cli::bench::median;
use netslice_lab::{Line, Process};
use std::io;
use std::net::UdpSocket;
use std::time::{Duration, Instant};

const ECHO_PORT: u16 = 9;
const FIRST_SOURCE_PORT: u16 = 1024;
const FLOWS: u16 = 1000;

/// Who forwards: a tool with this prefix before its devices and these flags, or else the kernel.
type Forwarder = Option<(&'static str, &'static str)>;

const XDP_OFFLOADED: Forwarder = Some(("xdp:", "--offload on"));

/// The first is what users get by default, and the second is its peer.
const FORWARDERS: [(&str, Forwarder); 5] = [
    ("netslice, bare names", Some(("", ""))),
    ("the kernel", None),
    ("bare names, --offload off", Some(("", "--offload off"))),
    ("xdp:, --offload on", XDP_OFFLOADED),
    ("xdp:, --offload off", Some(("xdp:", "--offload off"))),
];

fn forward(
    rig: &Rig,
    line: &Line,
    appliance: Appliance,
    forwarder: Forwarder,
) -> io::Result<Option<Process>> {
    match forwarder {
        Some((prefix, flags)) => appliance.start(rig, line, prefix, flags).map(Some),
        None => appliance.set_up_kernel(line).map(|()| None),
    }
}

/// A UDP socket in host B that answers those in host A, through a NAT too.
struct Echo(UdpSocket);

impl Echo {
    const TIMEOUT: Option<Duration> = Some(Duration::from_secs(5));

    fn new(line: &Line) -> io::Result<Self> {
        let server = line.b.run(|| UdpSocket::bind((Line::FAR[0], ECHO_PORT)))?;
        server.set_read_timeout(Self::TIMEOUT)?;
        Ok(Echo(server))
    }

    fn client(line: &Line, port: u16) -> io::Result<UdpSocket> {
        let client = line.a.run(|| UdpSocket::bind((Line::B[0], port)))?;
        client.connect((Line::FAR[0], ECHO_PORT))?;
        client.set_read_timeout(Self::TIMEOUT)?;
        Ok(client)
    }

    fn round_trip(&self, client: &UdpSocket) -> io::Result<Duration> {
        let mut payload = [0; 18];
        let started = Instant::now();
        client.send(&payload)?;
        let (_, source) = self.0.recv_from(&mut payload)?;
        self.0.send_to(&payload, source)?;
        client.recv(&mut payload)?;
        Ok(started.elapsed())
    }
}

/// The median round trip of one flow with pauses of 1 ms, in µs.
fn round_trip(rig: &Rig, appliance: Appliance, forwarder: Forwarder) -> io::Result<f64> {
    let line = Line::new()?.address_subnets()?;
    let _tool = forward(rig, &line, appliance, forwarder)?;
    let echo = Echo::new(&line)?;
    let client = Echo::client(&line, FIRST_SOURCE_PORT)?;
    on_pinned_thread(rig.hosts_cpu, || {
        let started = Instant::now();
        let mut times = Vec::new();
        while times.is_empty() || started.elapsed() < rig.window {
            times.push(echo.round_trip(&client)?.as_secs_f64() * 1e6);
            std::thread::sleep(Duration::from_millis(1));
        }
        Ok(median(&mut times))
    })
}

/// One TCP flow through the NAT: its Gbit/s, and the percentage of a core that netslice used.
fn bulk_tcp(rig: &Rig, forwarder: Forwarder) -> io::Result<(f64, f64)> {
    let line = Line::new()?.address_subnets()?;
    let tool = forward(rig, &line, Appliance::Nat, forwarder)?;
    let gbits = iperf::gbits(rig, &line, Line::FAR[0], [rig.hosts_cpu; 2])?;
    let Some(tool) = tool else { return Ok((gbits, 0.0)) };
    let summary = summary(tool.stop()?)?;
    Ok((gbits, 100.0 * summary.cpu_seconds / summary.seconds))
}

/// The Mpps that arrive behind the NAT, of flows that have each been answered once.
fn established_flows(rig: &Rig, forwarder: Forwarder) -> io::Result<f64> {
    const FAR_MAC: &str = "02:00:00:00:00:03";
    let line = Line::new()?.address_subnets()?;
    line.b.output(&format!("ip link set eth0 address {FAR_MAC}"))?;
    line.middle.output(&format!("ip neighbour add {} lladdr {FAR_MAC} dev right", Line::FAR[0]))?;
    if forwarder == XDP_OFFLOADED {
        // XDP can send out of a veth only if its peer has NAPI.
        line.b.output("ethtool -K eth0 gro on")?;
    }
    let _tool = forward(rig, &line, Appliance::Nat, forwarder)?;
    let echo = Echo::new(&line)?;
    for port in FIRST_SOURCE_PORT..FIRST_SOURCE_PORT + FLOWS {
        echo.round_trip(&Echo::client(&line, port)?)?;
    }
    // From here on the far host counts the frames, and then finds that they are not for it.
    line.b.output("ip link set eth0 address 02:00:00:00:00:04")?;
    let flood = format!(
        "gen xdp:eth0 --via {} --src {} --dst {} --flows {FLOWS} {}",
        Line::A[0],
        Line::B[0],
        Line::FAR[0],
        rig.on_hosts_cpu()
    );
    let _sender = start(Some(&line.a), &flood)?;
    arrival_rate(rig, &line.b, "eth0")
}

/// The nanoseconds of CPU that a flood's sender and receiver together spend on a packet. The kernel
/// receives on the sender's CPU, so its part is in the sender's time.
fn flood_cost(rig: &Rig, receiver: Option<(&str, bool)>) -> io::Result<f64> {
    let line = Line::new()?;
    let start_blocker = |(port, in_kernel)| {
        let lines = [
            "links = ['in -> block']".to_owned(),
            format!("ports.in = '{port},ring=16384'"),
            format!("stages.block = {{ type = 'block', in_kernel = {in_kernel} }}"),
        ];
        let file = scratch::write_lines(rig, "block.toml", lines)?;
        start_graph(Some(&line.middle), &file, &rig.on_cpu())
    };
    let blocker = receiver.map(start_blocker).transpose()?;
    let flags = format!("--cpus {} --duration {:?}", rig.hosts_cpu, rig.window);
    let sender =
        summary(start(Some(&line.a), &format!("gen xdp:eth0 --flows 16 {flags}"))?.wait()?)?;
    let mut seconds = sender.seconds;
    if let Some(blocker) = blocker {
        let blocker = summary(blocker.stop()?)?;
        let dropped = blocker.account.dropped.get("blocked").copied().unwrap_or(0);
        if (dropped as f64) < 0.95 * sender.account.sent as f64 {
            return Err(io::Error::other(format!("too few were dropped: {}", blocker.account)));
        }
        seconds += blocker.cpu_seconds;
    }
    Ok(1e9 * seconds / sender.account.sent as f64)
}

fn flood_row(port: &'static str) -> Row {
    Row::on_veth(format!("CPU for a packet of a flood that {port} drops, with its sender"), "ns")
        .with("in the kernel", &[], move |rig| flood_cost(rig, Some((port, true))))
        .with("in the stage", &[], move |rig| flood_cost(rig, Some((port, false))))
        .ratio_at_most(0.5)
        .with("the sender alone, into a veth that nobody reads", &[], |rig| flood_cost(rig, None))
}

/// A row of all [`FORWARDERS`]. `target` sets a bound between the first two.
fn forwarder_row(
    mut row: Row,
    target: fn(Row) -> Row,
    measure: impl Fn(&Rig, Forwarder) -> io::Result<f64> + Copy + 'static,
) -> Row {
    for (name, forwarder) in FORWARDERS {
        row = row.with(name, &[IP, NFT, IPERF, ETHTOOL], move |rig| measure(rig, forwarder));
        if forwarder.is_none() {
            row = target(row);
        }
    }
    row
}

fn latency_row(title: &str, appliance: Appliance) -> Row {
    let measure = move |rig: &Rig, forwarder| round_trip(rig, appliance, forwarder);
    forwarder_row(Row::on_veth(title, "µs"), |row| row.ratio_at_most(1.2), measure).with(
        "bare names, --offload off --spin",
        &[],
        move |rig| measure(rig, Some(("", "--offload off --spin"))),
    )
}

pub fn rows() -> Vec<Row> {
    vec![
        latency_row("UDP round trip through a router, with pauses of 1 ms", Appliance::Router),
        latency_row("the same through a NAT", Appliance::Nat),
        forwarder_row(
            Row::on_veth("iperf3 through a NAT", "Gbit/s"),
            |row| row.ratio_at_least(1.0),
            |rig, forwarder| Ok(bulk_tcp(rig, forwarder)?.0),
        ),
        Row::on_veth("netslice's CPU meanwhile", "% of a core")
            .with("bare names", &[IPERF], |rig| Ok(bulk_tcp(rig, FORWARDERS[0].1)?.1))
            .at_most(5.0),
        forwarder_row(
            Row::on_veth("64 B of 1,000 established flows through a NAT", "Mpps"),
            |row| row.ratio_at_least(1.2),
            established_flows,
        ),
        flood_row("packet:left"),
        flood_row("xdp:left"),
    ]
}
