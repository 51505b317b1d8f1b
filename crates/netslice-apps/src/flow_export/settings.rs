//! The flags and graph keys of the flow exporter.

use crate::common::tool::{PortList, limit};
use netslice::{Error, PortSpec, Result, units};
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

/// The port of IPFIX (RFC 7011 §10.3.4).
const IPFIX_PORT: u16 = 4739;
const MAX_FLOWS: usize = 50_000_000;

/// The port of `netslice flow-export`.
#[derive(clap::Args)]
pub struct WatchedPort {
    /// What to watch, such as eth0, any or pcap:FILE
    #[arg(value_name = "PORT")]
    port: PortSpec,
}

impl PortList for WatchedPort {
    fn into_ports(self) -> Vec<PortSpec> {
        vec![self.port, PortSpec::udp_sender()]
    }
}

/// Where records go, and when a flow gets one.
#[derive(Clone, Debug, clap::Args)]
#[non_exhaustive]
pub struct Settings {
    /// Where to send IPFIX over UDP; the port is 4739 unless it is given
    #[arg(long, value_name = "IP[:PORT]", value_parser = collector)]
    pub collector: SocketAddr,

    /// End a flow that has had no packet for this long
    #[arg(long, value_name = "TIME", default_value = "15s", value_parser = units::seconds)]
    pub idle_timeout: Duration,

    /// Report a flow that goes on this often
    #[arg(long, value_name = "TIME", default_value = "60s", value_parser = units::seconds)]
    pub active_timeout: Duration,

    /// The most flows of all slices together; beyond that each packet is a record
    #[arg(long, value_name = "N", default_value = "1M", value_parser = limit)]
    pub max_flows: usize,

    /// The most messages that a slice sends in a second, each with up to 23 records
    #[arg(long, value_name = "N", default_value = "5k", value_parser = limit)]
    pub max_messages: usize,

    /// The observation domain of the first slice; the others have the following numbers
    #[arg(long, value_name = "ID", default_value = "1")]
    pub domain: u32,
}

fn collector(text: &str) -> Result<SocketAddr> {
    let text = text.trim();
    let bare = text.trim_matches(['[', ']']).parse::<IpAddr>().map(|ip| (ip, IPFIX_PORT).into());
    let address: Option<SocketAddr> = text.parse().or(bare).ok();
    address.filter(|it| it.port() != 0 && !it.ip().is_unspecified()).ok_or_else(|| {
        Error::new(format!("`{text}`"), "that is no address of a collector")
            .fix("write it like 198.18.0.9, 198.18.0.9:2055 or [2001:db8::9]:2055")
    })
}

impl Settings {
    pub(super) fn check(&self) -> Result<()> {
        if !(1..=MAX_FLOWS).contains(&self.max_flows) {
            return Err(Error::new("max_flows", "out of range").fix("use 1 to 50M"));
        }
        if !(1..=1_000_000).contains(&self.max_messages) {
            return Err(Error::new("max_messages", "out of range").fix("use 1 to 1M"));
        }
        Ok(())
    }
}
