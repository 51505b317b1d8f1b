//! iperf3 across a forwarder, as the receiver reports it. Both hosts share one CPU.

use crate::peers::{self, TESTPMD, pinned};
use crate::programs::start;
use crate::{Need, Rig, Row};
use netslice_lab::{Line, Process};
use std::io;
use std::net::IpAddr;
use std::process::Command;

pub const IPERF: Need = Need::Program("iperf3");

fn iperf<T>(rig: &Rig, forwarder: impl FnOnce(&Line) -> io::Result<T>) -> io::Result<f64> {
    let line = Line::new()?.address_hosts()?;
    let _forwarder = forwarder(&line)?;
    iperf_to(rig, &line, Line::B[0])
}

pub fn iperf_to(rig: &Rig, line: &Line, server: IpAddr) -> io::Result<f64> {
    iperf_on(rig, line, server, [rig.hosts_cpu; 2])
}

/// `cpus` are the client's and the server's.
pub fn iperf_on(rig: &Rig, line: &Line, server: IpAddr, cpus: [usize; 2]) -> io::Result<f64> {
    let hosts =
        [(&line.a, cpus[0]), (&line.b, cpus[1])].map(|(host, cpu)| pinned(host, cpu, "iperf3"));
    let flags = format!("--omit 1 --time {}", rig.window.as_secs_f64().ceil());
    Ok(Iperf::start(hosts, server, &flags)?.mbits()? / 1e3)
}

pub struct Iperf {
    client: Process,
    _server: Process,
}

impl Iperf {
    pub fn start(
        [mut client, mut server]: [Command; 2],
        address: IpAddr,
        flags: &str,
    ) -> io::Result<Self> {
        server.args(["--server", "--one-off", "--forceflush"]);
        client.args(["--client", &address.to_string(), "--json"]).args(flags.split(' '));
        let _server = Process::spawn(&mut server)?.saying("listening")?;
        Ok(Iperf { client: Process::spawn(&mut client)?, _server })
    }

    pub fn mbits(self) -> io::Result<f64> {
        let report: serde_json::Value =
            serde_json::from_str(&self.client.wait()?.success()?.stdout)?;
        let rate = report["end"]["sum_received"]["bits_per_second"].as_f64();
        rate.map(|bits| bits / 1e6)
            .ok_or_else(|| io::Error::other(format!("iperf3: {}", report["error"])))
    }
}

fn ours(rig: &Rig, ports: &str) -> io::Result<f64> {
    iperf(rig, |line| start(Some(&line.middle), &format!("bridge {ports} {}", rig.on_cpu())))
}

pub fn throughput() -> Vec<Row> {
    vec![
        Row::on_veth("iperf3 through bare device names, default offloads", "Gbit/s")
            .with("netslice bridge", &[IPERF], |rig| ours(rig, "left right"))
            .with("kernel bridge", &[IPERF], |rig| {
                iperf(rig, |line| line.middle.kernel_bridge("bridge", &["left", "right"]))
            })
            .ratio_at_least(0.8),
        Row::on_veth("iperf3 through AF_XDP", "Gbit/s")
            .with("netslice bridge, default offloads", &[IPERF], |rig| {
                ours(rig, "xdp:left xdp:right")
            })
            .with(
                "testpmd io, the hosts' offloads off",
                &[IPERF, TESTPMD, Need::Program("ethtool")],
                |rig| {
                    iperf(rig, |line| {
                        line.a.output("ethtool -K eth0 tx off")?;
                        line.b.output("ethtool -K eth0 tx off")?;
                        peers::testpmd_bridge(rig, &line.middle)
                    })
                },
            )
            .ratio_at_least(0.95),
    ]
}
