//! What an operator says about a NAT.

use super::Inbound;
use crate::common::conntrack;
use crate::generator::Addresses;
use netslice::{Error, Result};
use std::net::{Ipv4Addr, SocketAddrV4};
use std::ops::RangeInclusive;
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
}

impl fmt::Display for Protocol {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.pad(["tcp", "udp", "icmp"][*self as usize])
    }
}

/// A port of the lowest outside address that always leads to one inside host, written like
/// `tcp:8080=198.18.0.2:80`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Forward {
    pub(super) protocol: Protocol,
    pub(super) port: u16,
    pub(super) to: SocketAddrV4,
}

impl FromStr for Forward {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let read = || {
            let ((protocol, port), to) = text
                .split_once('=')
                .and_then(|(from, to)| Some((from.split_once(':')?, to.trim())))?;
            let protocol = [Protocol::Tcp, Protocol::Udp]
                .into_iter()
                .find(|known| known.to_string().eq_ignore_ascii_case(protocol.trim()))?;
            let port = port.trim().parse().ok().filter(|&port| port != 0)?;
            let to = to.parse().ok().or_else(|| Some(SocketAddrV4::new(to.parse().ok()?, port)))?;
            Some(Forward { protocol, port, to })
        };
        read().ok_or_else(|| {
            Error::new(format!("`{text}`"), "that is no port forward")
                .fix("write it like tcp:8080=198.18.0.2:80")
        })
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

/// How a NAT behaves. Start from the default and set fields.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Settings {
    /// Outside addresses that the host does not have. Without any, the outside device's is shared.
    pub addresses: Vec<Addresses>,
    /// The outside ports: by default 61000 to 65535 of a shared address, and from 1024 of others.
    pub ports: Option<RangeInclusive<u16>>,
    /// Ports that always lead inside.
    pub forwards: Vec<Forward>,
    /// Who may send through a session from outside.
    pub filtering: Filtering,
    /// The IPv6 traffic that outside hosts may begin.
    pub allow_inbound: Vec<Inbound>,
    /// The most sessions.
    pub max_sessions: usize,
    /// The most tracked connections: those of IPv6, and those of sessions with further peers.
    pub max_connections: usize,
    /// The most sessions of one inside host, and the most tracked connections.
    pub max_per_host: usize,
    /// How long a UDP session lasts after its last packet from inside.
    pub udp_timeout: Duration,
    /// How long an established TCP session may be idle.
    pub tcp_timeout: Duration,
}

impl Default for Settings {
    fn default() -> Self {
        Settings {
            addresses: Vec::new(),
            ports: None,
            forwards: Vec::new(),
            filtering: Filtering::default(),
            allow_inbound: Vec::new(),
            max_sessions: 1 << 20,
            max_connections: conntrack::Settings::default().max_connections,
            max_per_host: 4096,
            // RFC 4787 REQ-5 and RFC 5382 REQ-5.
            udp_timeout: Duration::from_secs(300),
            tcp_timeout: Duration::from_secs(7440),
        }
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

    /// The outside addresses in order, and their ports.
    pub(super) fn check(&self) -> Result<(Vec<Ipv4Addr>, RangeInclusive<u16>)> {
        let refuse = |thing: &dyn fmt::Display, cause: &str, fix: String| {
            Err(Error::new(thing, cause).fix(fix))
        };
        let mut addresses = Vec::new();
        for address in self.addresses.iter().flat_map(Addresses::iter).take(MAX_ADDRESSES + 1) {
            match address {
                std::net::IpAddr::V4(address) if !addresses.contains(&address) => {
                    addresses.push(address)
                }
                _ => {
                    return refuse(
                        &address,
                        "it is not IPv4, or is named twice",
                        "leave it out".into(),
                    );
                }
            }
        }
        addresses.sort();
        let ports =
            self.ports.clone().unwrap_or(if addresses.is_empty() { 61_000 } else { 1024 }..=65_535);
        if addresses.len() > MAX_ADDRESSES || self.forwards.len() > MAX_FORWARDS {
            return refuse(
                &"the NAT",
                "it has too many addresses or forwards",
                format!("use at most {MAX_ADDRESSES} and {MAX_FORWARDS}"),
            );
        } else if self.allow_inbound.len() > MAX_INBOUND_RULES {
            let fix = format!("use at most {MAX_INBOUND_RULES}, with prefixes and ranges of ports");
            return refuse(&"the NAT", "it has too many rules for inbound IPv6", fix);
        } else if ports.is_empty() || *ports.start() == 0 {
            return refuse(&"ports", "out of range", "use 1 to 65535".into());
        } else if [self.max_sessions, self.max_per_host]
            .iter()
            .any(|limit| !(1..=MAX_SESSIONS).contains(limit))
        {
            return refuse(
                &"a limit on sessions",
                "out of range",
                format!("use 1 to {MAX_SESSIONS}"),
            );
        }
        for (index, forward) in self.forwards.iter().enumerate() {
            let clashes = |other: &Forward| {
                other.protocol == forward.protocol
                    && (other.port == forward.port || other.to == forward.to)
            };
            if self.forwards[..index].iter().any(clashes) {
                return refuse(
                    &forward.to,
                    "its port or its target is in another forward too",
                    "give each its own".into(),
                );
            }
        }
        Ok((addresses, ports))
    }
}
