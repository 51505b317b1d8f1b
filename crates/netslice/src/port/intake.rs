//! Which of a device's traffic is ours.

use netslice_wire::protocol;
use std::{fmt, ops::RangeInclusive};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Scope {
    #[default]
    Transit,
    Copies,
    Nothing,
}

/// Which of a port's traffic to receive.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[must_use]
pub struct Intake {
    pub(super) scope: Scope,
    pub(super) claims: Vec<Claim>,
    pub(super) without_chatter: bool,
}

impl Intake {
    /// Everything that is not for one of the host's own addresses. This is the default.
    ///
    /// Link chatter, such as broadcast ARP and router advertisements, goes both to the host and
    /// to us.
    pub fn transit() -> Self {
        Self::default()
    }

    /// A copy of every frame that arrives. The host loses nothing.
    pub fn copies() -> Self {
        Intake { scope: Scope::Copies, ..Self::default() }
    }

    /// Nothing: the port only sends.
    pub fn nothing() -> Self {
        Intake { scope: Scope::Nothing, ..Self::default() }
    }

    /// Also takes some traffic that is addressed to the host.
    pub fn claim(mut self, claim: Claim) -> Self {
        self.claims.push(claim);
        self
    }

    /// Leaves link chatter to the host alone.
    pub fn without_chatter(self) -> Self {
        Intake { without_chatter: true, ..self }
    }

    pub(super) fn receives(&self) -> bool {
        self.scope != Scope::Nothing
    }
}

/// Traffic that is taken although it is addressed to the host, with the ICMP errors about it.
///
/// Later fragments name no port, so the host and we both get those of a claimed protocol.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Claim {
    pub(super) protocol: u8,
    pub(super) ports: Option<RangeInclusive<u16>>,
}

impl Claim {
    /// A whole IP protocol.
    pub fn protocol(protocol: u8) -> Self {
        Claim { protocol, ports: None }
    }

    /// UDP to these ports.
    pub fn udp(ports: RangeInclusive<u16>) -> Self {
        Claim { protocol: protocol::UDP, ports: Some(ports) }
    }

    /// TCP to these ports.
    pub fn tcp(ports: RangeInclusive<u16>) -> Self {
        Claim { protocol: protocol::TCP, ports: Some(ports) }
    }
}

impl fmt::Display for Claim {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = if self.protocol == protocol::TCP { "tcp" } else { "udp" };
        match self.ports.clone().map(RangeInclusive::into_inner) {
            None => write!(out, "proto {}", self.protocol),
            Some((first, last)) if first == last => write!(out, "{name} port {first}"),
            Some((first, last)) => write!(out, "{name} portrange {first}-{last}"),
        }
    }
}
