//! Port forwards: outside ports that always lead to one inside host.

use super::settings::Protocol;
use crate::common::ranges::UdpPorts;
use netslice::{Error, Result};
use std::fmt;
use std::net::SocketAddrV4;
use std::ops::RangeInclusive;
use std::str::FromStr;

/// Ports of the lowest outside address that always lead to one inside host, written like
/// `tcp:8080=198.18.0.2:80` or `udp:5000-5009=198.18.0.2`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Forward {
    pub(super) protocol: Protocol,
    /// The first outside port, and where it leads.
    port: u16,
    pub(super) to: SocketAddrV4,
    /// How many of the following ports lead to the following inside ports.
    more: u16,
}

fn read_ports(text: &str) -> Option<RangeInclusive<u16>> {
    Some(text.parse::<UdpPorts>().ok()?.0).filter(|ports| *ports.start() != 0)
}

fn overlap(left: RangeInclusive<u16>, right: RangeInclusive<u16>) -> bool {
    left.start() <= right.end() && right.start() <= left.end()
}

impl Forward {
    /// Returns the forward, and how many inside ports the text names.
    fn read(text: &str) -> Option<(Self, usize)> {
        let (from, to) = text.split_once('=')?;
        let (protocol, outside) = from.split_once(':')?;
        let protocol = match protocol.trim().to_ascii_lowercase().as_str() {
            "tcp" => Protocol::Tcp,
            "udp" => Protocol::Udp,
            _ => return None,
        };
        let (host, inside) = to.split_once(':').unwrap_or((to, outside));
        let inside = read_ports(inside)?;
        let (port, last) = read_ports(outside)?.into_inner();
        let to = SocketAddrV4::new(host.trim().parse().ok()?, *inside.start());
        Some((Forward { protocol, port, to, more: last - port }, inside.len()))
    }

    pub(super) fn outside_ports(&self) -> RangeInclusive<u16> {
        self.port..=self.port + self.more
    }

    fn inside_ports(&self) -> RangeInclusive<u16> {
        self.to.port()..=self.to.port() + self.more
    }

    /// Where an outside port leads, if it is one of this forward's.
    #[inline]
    pub(super) fn inside_of(&self, protocol: Protocol, port: u16) -> Option<SocketAddrV4> {
        let offset = port.wrapping_sub(self.port);
        let is_ours = protocol == self.protocol && offset <= self.more;
        is_ours.then(|| SocketAddrV4::new(*self.to.ip(), self.to.port() + offset))
    }

    /// The outside port that leads to `inside`, if that is one of this forward's.
    #[inline]
    pub(super) fn outside_of(&self, protocol: Protocol, inside: SocketAddrV4) -> Option<u16> {
        let offset = inside.port().wrapping_sub(self.to.port());
        let is_ours =
            protocol == self.protocol && inside.ip() == self.to.ip() && offset <= self.more;
        is_ours.then(|| self.port + offset)
    }

    /// Whether `name` is this forward, or its outside part such as `tcp:8080`.
    pub(super) fn is_called(&self, name: &str) -> bool {
        if name.contains('=') {
            return name.parse().ok() == Some(*self);
        }
        let outside = Self::read(&format!("{name}={}", self.to.ip())).map(|(named, _)| named);
        outside.is_some_and(|named| {
            named.protocol == self.protocol && named.outside_ports() == self.outside_ports()
        })
    }

    pub(super) fn clashes_with(&self, other: &Forward) -> bool {
        let shares_target =
            self.to.ip() == other.to.ip() && overlap(self.inside_ports(), other.inside_ports());
        self.protocol == other.protocol
            && (shares_target || overlap(self.outside_ports(), other.outside_ports()))
    }
}

/// Writes the forward as it is read.
impl fmt::Display for Forward {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let show = |ports: RangeInclusive<u16>| match ports.into_inner() {
            (first, last) if first == last => first.to_string(),
            (first, last) => format!("{first}-{last}"),
        };
        let outside = show(self.outside_ports());
        let inside = show(self.inside_ports());
        write!(out, "{}:{outside}={}:{inside}", self.protocol, self.to.ip())
    }
}

impl FromStr for Forward {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let refuse = |cause: &str, fix: &str| Err(Error::new(format!("`{text}`"), cause).fix(fix));
        match Self::read(text) {
            Some((forward, inside_count)) if inside_count == forward.outside_ports().len() => {
                Ok(forward)
            }
            Some(_) => refuse(
                "its two sides differ in their number of ports",
                "write it like udp:5000-5009=198.18.0.2:6000-6009",
            ),
            None => refuse("that is no port forward", "write it like tcp:8080=198.18.0.2:80"),
        }
    }
}
