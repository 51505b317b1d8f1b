//! Which of a device's traffic is ours.

use super::classifier::Filter;
use netslice_wire::{Prefix, capture::Direction, protocol};
use std::net::IpAddr;
use std::{fmt, ops::RangeInclusive};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Scope {
    #[default]
    Transit,
    /// The host's traffic too, since its side of the device is a port as well.
    Everything,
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
    pub(super) outgoing: bool,
    pub(super) without_incoming: bool,
    snap: Option<usize>,
    /// These two come from the port's options.
    pub(super) filter: Option<Filter>,
    pub(super) claim_filter: Option<Filter>,
    pub(super) addresses: Vec<IpAddr>,
}

impl Intake {
    /// Everything that is not for one of the host's own addresses. This is the default.
    ///
    /// Link chatter, such as broadcast ARP and router advertisements, goes both to the host and
    /// to us.
    pub fn transit() -> Self {
        Self::default()
    }

    /// A copy of every frame that arrives. The host loses nothing, and a file's packets come as they
    /// were recorded, of any link type.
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

    /// Has the port answer ARP or neighbour discovery for an address that the host lacks, as `addr=` does.
    pub fn answer_for(mut self, address: IpAddr) -> Self {
        self.addresses.push(address);
        self
    }

    /// Leaves link chatter to the host alone.
    pub fn without_chatter(self) -> Self {
        Intake { without_chatter: true, ..self }
    }

    /// For [`copies`](Self::copies): which way the frames are to go, or `None` for both.
    pub fn direction(self, only: Option<Direction>) -> Self {
        let (outgoing, without_incoming) =
            (only != Some(Direction::In), only == Some(Direction::Out));
        if self.scope == Scope::Copies {
            Intake { outgoing, without_incoming, ..self }
        } else {
            self
        }
    }

    /// For [`copies`](Self::copies): a device need give only the first `len` bytes of a frame.
    pub fn snap_len(self, len: usize) -> Self {
        Intake { snap: (self.scope == Scope::Copies).then_some(len.max(64)), ..self }
    }

    pub(crate) fn with_claims_of(mut self, other: Intake) -> Self {
        let new: Vec<_> =
            other.claims.into_iter().filter(|claim| !self.claims.contains(claim)).collect();
        self.claims.extend(new);
        let new: Vec<_> = other
            .addresses
            .into_iter()
            .filter(|address| !self.addresses.contains(address))
            .collect();
        self.addresses.extend(new);
        self
    }

    /// Puts another index for each one that a claim names a port by. Claims without one go.
    pub(crate) fn renumbered(mut self, new: impl Fn(usize) -> Option<usize>) -> Self {
        self.claims.retain_mut(|claim| match &mut claim.to {
            Place::AddressOf(index) => new(*index).map(|new| *index = new).is_some(),
            _ => true,
        });
        self
    }

    pub(super) fn everything() -> Self {
        Intake { scope: Scope::Everything, ..Self::default() }
    }

    /// A filter may have to look at a whole frame again, once its VLAN tag is back.
    pub(super) fn snap(&self) -> usize {
        self.snap.filter(|_| !self.has_filters()).unwrap_or(u32::MAX as usize)
    }

    pub(super) fn has_filters(&self) -> bool {
        self.filter.is_some() || self.claim_filter.is_some()
    }

    pub(crate) fn receives(&self) -> bool {
        self.scope != Scope::Nothing || !self.addresses.is_empty()
    }
}

/// Which of the host's addresses a claim is for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Place {
    Anywhere,
    Within(Vec<Prefix>),
    /// The index is that of an output, then of its port, and in the end of that port's device.
    AddressOf(usize),
}

/// Traffic that is taken although it is addressed to the host, with the ICMP errors about it.
///
/// Later fragments name no port, so the host and we both get those of a claimed protocol.
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct Claim {
    pub(super) protocol: Option<u8>,
    pub(super) ports: Option<RangeInclusive<u16>>,
    pub(super) to: Place,
    pub(super) from: Vec<Prefix>,
}

impl Claim {
    fn new(protocol: Option<u8>, ports: Option<RangeInclusive<u16>>) -> Self {
        Claim { protocol, ports, to: Place::Anywhere, from: Vec::new() }
    }

    /// A whole IP protocol.
    pub fn protocol(protocol: u8) -> Self {
        Self::new(Some(protocol), None)
    }

    /// UDP to these ports.
    pub fn udp(ports: RangeInclusive<u16>) -> Self {
        Self::new(Some(protocol::UDP), Some(ports))
    }

    /// Replies to IPv4 pings and timestamp requests with these identifiers. The host gets them too,
    /// since it cannot be kept from choosing such an identifier itself.
    pub fn echo_replies(identifiers: RangeInclusive<u16>) -> Self {
        Self::new(Some(protocol::ICMP), Some(identifiers))
    }

    /// TCP to these ports.
    pub fn tcp(ports: RangeInclusive<u16>) -> Self {
        Self::new(Some(protocol::TCP), Some(ports))
    }

    /// All IP from these networks, or from anywhere if there are none. Each makes the program in the
    /// kernel longer, which has room for some dozens.
    pub fn from_networks(networks: &[Prefix]) -> Self {
        Claim { from: networks.into(), ..Self::new(None, None) }
    }

    /// Narrows it to the host's addresses in these networks, or to single multicast groups.
    pub fn to(self, networks: &[Prefix]) -> Self {
        Claim { to: Place::Within(networks.into()), ..self }
    }

    /// Narrows it to the first IPv4 address of the device that `output` leads to, as that changes.
    pub fn to_address_of(self, output: usize) -> Self {
        Claim { to: Place::AddressOf(output), ..self }
    }
}

impl fmt::Display for Claim {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let list =
            |nets: &[Prefix]| nets.iter().map(Prefix::to_string).collect::<Vec<_>>().join(" ");
        let name = if self.protocol == Some(protocol::TCP) { "tcp" } else { "udp" };
        match (self.protocol, self.ports.clone().map(RangeInclusive::into_inner)) {
            (None, _) if self.from.is_empty() => write!(out, "all IP"),
            (None, _) => write!(out, "all IP from {}", list(&self.from)),
            (Some(protocol), None) => write!(out, "proto {protocol}"),
            (Some(protocol::ICMP), Some((first, last))) => {
                write!(out, "a copy of ping replies with identifiers {first}-{last}")
            }
            (_, Some((first, last))) if first == last => write!(out, "{name} port {first}"),
            (_, Some((first, last))) => write!(out, "{name} portrange {first}-{last}"),
        }?;
        if let Place::Within(nets) = &self.to { write!(out, " to {}", list(nets)) } else { Ok(()) }
    }
}
