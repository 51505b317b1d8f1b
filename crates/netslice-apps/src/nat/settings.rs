//! The flags and graph keys of the NAT.

use super::{Forward, InboundRule};
use crate::common::conntrack;
use crate::common::ranges::{Addresses, UdpPorts};
use crate::common::tool::{PortList, limit};
use netslice::wire::protocol;
use netslice::{Error, PortSpec, Result, units};
use std::net::{IpAddr, Ipv4Addr};
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;
use std::{fmt, str::FromStr};

const MAX_ADDRESSES: usize = 256;
const MAX_SESSIONS: usize = 1 << 25;
const MAX_FORWARDS: usize = 64;
const MAX_INBOUND_RULES: usize = 256;

/// What a session carries.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Protocol {
    /// TCP.
    Tcp,
    /// UDP.
    Udp,
    /// ICMP queries, whose identifier stands for the port.
    Icmp,
}

impl Protocol {
    pub(super) const ALL: [Protocol; 3] = [Protocol::Tcp, Protocol::Udp, Protocol::Icmp];

    /// The IP protocol number.
    pub(super) fn number(self) -> u8 {
        match self {
            Protocol::Tcp => protocol::TCP,
            Protocol::Udp => protocol::UDP,
            Protocol::Icmp => protocol::ICMP,
        }
    }
}

impl fmt::Display for Protocol {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.pad(["tcp", "udp", "icmp"][*self as usize])
    }
}

/// Who may send through a session from outside (RFC 4787 §5).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Filtering {
    /// The addresses that the inside host has sent to from that port.
    #[default]
    AddressDependent,
    /// Anybody.
    EndpointIndependent,
}

impl FromStr for Filtering {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.trim().to_lowercase().replace('_', "-").as_str() {
            "address-dependent" => Ok(Filtering::AddressDependent),
            "endpoint-independent" => Ok(Filtering::EndpointIndependent),
            _ => Err(Error::new(format!("`{text}`"), "there is no such filtering")
                .fix("use address-dependent or endpoint-independent")),
        }
    }
}

/// The ports of `netslice nat`.
#[derive(clap::Args)]
pub struct Sides {
    /// The private side; may be given several times
    #[arg(long, value_name = "PORT", required = true)]
    inside: Vec<PortSpec>,

    /// The public side
    #[arg(long, value_name = "PORT")]
    outside: PortSpec,
}

impl PortList for Sides {
    fn into_ports(self) -> Vec<PortSpec> {
        let mut ports = self.inside;
        ports.insert(super::OUTSIDE, self.outside);
        ports
    }
}

/// How a NAT behaves. Start from the default and set fields.
#[derive(Clone, Debug, clap::Args)]
#[non_exhaustive]
pub struct Settings {
    /// An address, range or prefix that the host does not have [default: the outside device's address]
    #[arg(long = "address", value_name = "ADDRESSES")]
    pub addresses: Vec<Addresses>,

    /// The outside ports to use [default: 61000-65535, with --address 1024-65535]
    #[arg(long, value_name = "RANGE", value_parser = port_range)]
    pub ports: Option<RangeInclusive<u16>>,

    /// Ports that always lead inside, like tcp:8080=198.18.0.2:80 or udp:5000-5009=198.18.0.2
    #[arg(long = "forward", value_name = "RULE")]
    pub forwards: Vec<Forward>,

    /// Who may send through a session from outside: address-dependent, for the addresses that it has
    /// sent to, or endpoint-independent, for anybody
    #[arg(long, value_name = "HOW", default_value = "address-dependent")]
    pub filtering: Filtering,

    /// IPv6 traffic that outside hosts may begin, like tcp:443=2001:db8::2, udp:5000-5009 or 2001:db8::/64
    #[arg(long, value_name = "RULE")]
    pub allow_inbound: Vec<InboundRule>,

    /// The most sessions in all
    #[arg(long, value_name = "N", default_value = "1048576", value_parser = limit)]
    pub max_sessions: usize,

    /// The most tracked connections: those of IPv6, and those of sessions with further peers
    #[arg(long, value_name = "N", default_value = "262144", value_parser = limit)]
    pub max_connections: usize,

    /// The most sessions of one inside host, and the most tracked connections
    #[arg(long, value_name = "N", default_value = "4096", value_parser = limit)]
    pub max_per_host: usize,

    // The default timeouts are those of RFC 4787 REQ-5 and RFC 5382 REQ-5.
    /// How long a UDP session lasts after its last packet from inside
    #[arg(long, value_name = "TIME", default_value = "300s", value_parser = units::seconds)]
    pub udp_timeout: Duration,

    /// How long an established TCP session may be idle
    #[arg(long, value_name = "TIME", default_value = "7440s", value_parser = units::seconds)]
    pub tcp_timeout: Duration,

    /// Where the sessions are kept from a stop to the next start [default: a file in /run/netslice]
    #[arg(long, value_name = "FILE")]
    pub state_file: Option<PathBuf>,

    /// Keep no sessions, so that a stop ends every connection
    #[arg(long, conflicts_with = "state_file")]
    pub no_state_file: bool,
}

fn port_range(text: &str) -> Result<RangeInclusive<u16>> {
    Ok(text.parse::<UdpPorts>()?.0)
}

impl Default for Settings {
    fn default() -> Self {
        netslice::graph::defaults()
    }
}

impl Settings {
    pub(super) fn tracking(&self) -> conntrack::Settings {
        let default = conntrack::Timeouts::default();
        let timeouts = conntrack::Timeouts {
            tcp_opening: default.tcp_opening.min(self.tcp_timeout),
            tcp_established: self.tcp_timeout,
            tcp_closing: default.tcp_closing.min(self.tcp_timeout),
            udp_unanswered: self.udp_timeout,
            udp: self.udp_timeout,
            ..default
        };
        let Settings { max_connections, max_per_host, .. } = *self;
        conntrack::Settings { max_connections, max_per_host, timeouts }
    }

    /// The outside addresses, sorted. Empty if the outside device's address is shared.
    pub(super) fn outside_addresses(&self) -> Result<Vec<Ipv4Addr>> {
        let mut addresses = Vec::new();
        // One more than the limit is enough to refuse a huge range.
        for address in self.addresses.iter().flat_map(Addresses::iter).take(MAX_ADDRESSES + 1) {
            match address {
                IpAddr::V4(address) if !addresses.contains(&address) => addresses.push(address),
                _ => {
                    return Err(Error::new(address, "it is not IPv4, or is named twice")
                        .fix("leave it out"));
                }
            }
        }
        if addresses.len() > MAX_ADDRESSES {
            return Err(Error::new("the NAT", "it has too many addresses")
                .fix(format!("use at most {MAX_ADDRESSES}")));
        }
        addresses.sort();
        Ok(addresses)
    }

    /// On a shared address the default range lies above Linux's ephemeral ports.
    pub(super) fn outside_ports(&self) -> Result<RangeInclusive<u16>> {
        let first = if self.addresses.is_empty() { 61_000 } else { 1024 };
        let ports = self.ports.clone().unwrap_or(first..=65_535);
        if ports.is_empty() || *ports.start() == 0 {
            return Err(Error::new("ports", "out of range").fix("use 1 to 65535"));
        }
        Ok(ports)
    }

    pub(super) fn check_limits(&self) -> Result<()> {
        let allowed = 1..=MAX_SESSIONS;
        if !allowed.contains(&self.max_sessions) || !allowed.contains(&self.max_per_host) {
            return Err(Error::new("a limit on sessions", "out of range")
                .fix(format!("use 1 to {MAX_SESSIONS}")));
        }
        Ok(())
    }
}

pub(super) fn check_inbound_rules(rules: &[InboundRule]) -> Result<()> {
    if rules.len() > MAX_INBOUND_RULES {
        let fix = format!("use at most {MAX_INBOUND_RULES}, with prefixes and ranges of ports");
        return Err(Error::new("the NAT", "it has too many rules for inbound IPv6").fix(fix));
    }
    Ok(())
}

pub(super) fn check_forwards(forwards: &[Forward]) -> Result<()> {
    if forwards.len() > MAX_FORWARDS {
        return Err(Error::new("the NAT", "it has too many forwards")
            .fix(format!("use at most {MAX_FORWARDS}, with ranges of ports")));
    }
    for (index, forward) in forwards.iter().enumerate() {
        if let Some(other) = forwards[..index].iter().find(|other| other.clashes_with(forward)) {
            let cause = format!("its port or its target is in another forward too, {other}");
            return Err(Error::new(forward, cause).fix("give each its own"));
        }
    }
    Ok(())
}
