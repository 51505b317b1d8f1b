//! The filter for IPv6, which is not translated: a stateful firewall (RFC 6092).

use crate::common::conntrack::{Class, Direction, Headers, Kind, Tracker};
use crate::common::ranges::UdpPorts;
use netslice::wire::{FlowKey, Prefix, protocol};
use netslice::{Error, Result, TableReader, Time};
use std::net::{IpAddr, Ipv6Addr};
use std::ops::RangeInclusive;
use std::str::FromStr;

/// IPv6 traffic that outside hosts may begin: `tcp:443=2001:db8::2`, `udp:5000-5009=2001:db8::/64`,
/// `icmp=2001:db8::2`, or only one side of the `=`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct InboundRule {
    protocol: Option<u8>,
    ports: RangeInclusive<u16>,
    to: Prefix,
}

impl InboundRule {
    fn read_service(text: &str, to: Prefix) -> Option<Self> {
        let (name, ports) = match text.split_once(':') {
            Some((name, ports)) => (name, Some(ports.trim().parse::<UdpPorts>().ok()?.0)),
            None => (text, None),
        };
        let protocol = match name.trim().to_lowercase().as_str() {
            "tcp" => protocol::TCP,
            "udp" => protocol::UDP,
            _ if ports.is_some() => return None,
            "icmp" | "icmpv6" => protocol::ICMPV6,
            number => number.parse().ok()?,
        };
        Some(InboundRule { protocol: Some(protocol), ports: ports.unwrap_or(0..=u16::MAX), to })
    }

    /// Whether the rule lets in the packets of `flow`.
    fn allows(&self, flow: &FlowKey) -> bool {
        self.protocol.is_none_or(|protocol| protocol == flow.protocol())
            && self.ports.contains(&flow.destination().port())
            && self.to.contains(flow.destination().ip())
    }
}

impl FromStr for InboundRule {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let anywhere = Prefix::new(IpAddr::V6(Ipv6Addr::UNSPECIFIED), 0);
        let rule = match (text.split_once('='), text.parse()) {
            (Some((service, to)), _) => {
                to.parse().ok().and_then(|to| Self::read_service(service, to))
            }
            (None, Ok(to)) => Some(InboundRule { protocol: None, ports: 0..=u16::MAX, to }),
            (None, Err(_)) => anywhere.and_then(|to| Self::read_service(text, to)),
        };
        match rule {
            Some(rule) if rule.to.network().is_ipv6() => Ok(rule),
            Some(_) => {
                Err(Error::new(format!("`{text}`"), "outside hosts cannot address inside IPv4")
                    .fix("give it a port forward"))
            }
            None => Err(Error::new(format!("`{text}`"), "that names no traffic")
                .fix("write it like tcp:443=2001:db8::2, udp:5000-5009 or 2001:db8::/64")),
        }
    }
}

/// The errors of its methods are drop reasons.
#[derive(Clone)]
pub struct Ipv6Filter {
    pub tracker: Tracker,
    /// Traffic that these allow is not tracked, so that outside hosts cannot fill the table.
    pub allowed: TableReader<Vec<InboundRule>>,
}

impl Ipv6Filter {
    fn allows(&mut self, flow: &FlowKey) -> bool {
        self.allowed.current().iter().any(|rule| rule.allows(flow))
    }

    pub fn outbound(&mut self, headers: &Headers, now: Time) -> Result<(), &'static str> {
        if self.allows(&headers.flow.reversed()) {
            return Ok(());
        }
        self.tracker.record(headers, self.tracker.classify(headers, now), now)
    }

    /// The packet must not be a later fragment, since that has no ports.
    pub fn inbound(&mut self, headers: &Headers, now: Time) -> Result<(), &'static str> {
        let is_allowed = match headers.kind {
            Kind::Error { quoted } => {
                quoted.source().ip() == headers.flow.destination().ip()
                    && self.allows(&quoted.reversed())
            }
            _ => self.allows(&headers.flow),
        };
        if is_allowed {
            return Ok(());
        }
        let lookup = self.tracker.classify(headers, now);
        match lookup.class {
            Class::Established(Direction::Reply) | Class::Related(Direction::Reply) => {
                self.tracker.record(headers, lookup, now)
            }
            _ => Err("unsolicited"),
        }
    }
}
