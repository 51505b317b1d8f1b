//! One TCP flow from iperf3, as its receiver reports it.

use super::{Program, Version};
use crate::programs::pinned;
use crate::{Need, Rig};
use netslice_lab::{Line, Process};
use std::io;
use std::net::IpAddr;
use std::process::Command;

pub const IPERF: Need = Need::Program(&Program {
    name: "iperf3",
    version_arguments: "--version",
    versions: &[Version { of: "iperf3", after: "iperf " }],
});

/// A transfer that is under way.
pub struct Iperf {
    client: Process,
    _server: Process,
}

impl Iperf {
    /// `client` and `server` are bare `iperf3` commands, and `flags` are for the client.
    pub fn start(
        mut client: Command,
        mut server: Command,
        address: IpAddr,
        flags: &str,
    ) -> io::Result<Self> {
        server.args(["--server", "--one-off", "--forceflush"]);
        client.args(["--client", &address.to_string(), "--json"]).args(flags.split(' '));
        let server = Process::spawn(&mut server)?.saying("listening")?;
        Ok(Iperf { client: Process::spawn(&mut client)?, _server: server })
    }

    /// Waits for the end of the transfer, and returns its goodput in Mbit/s.
    pub fn mbits(self) -> io::Result<f64> {
        let output = self.client.wait()?.success()?.stdout;
        let report: serde_json::Value = serde_json::from_str(&output)?;
        match report["end"]["sum_received"]["bits_per_second"].as_f64() {
            Some(bits) => Ok(bits / 1e6),
            None => Err(io::Error::other(format!("iperf3: {}", report["error"]))),
        }
    }
}

/// Gbit/s from host A to `server` in host B. `cpus` are the client's and the server's.
pub fn gbits(rig: &Rig, line: &Line, server: IpAddr, cpus: [usize; 2]) -> io::Result<f64> {
    let client_command = pinned(Some(&line.a), &[cpus[0]], "iperf3");
    let server_command = pinned(Some(&line.b), &[cpus[1]], "iperf3");
    let flags = format!("--omit 1 --time {}", rig.window.as_secs_f64().ceil());
    Ok(Iperf::start(client_command, server_command, server, &flags)?.mbits()? / 1e3)
}
