//! Intakes and claims, which say what a port takes of its device's traffic.

use super::classifier::Filter;
use super::{Networks, PortNumbers};
use netslice_wire::{Prefix, capture::Direction, protocol};
use std::net::IpAddr;
use std::{fmt, ops::RangeInclusive};

/// What an intake starts from, before claims and filters.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Scope {
    /// The traffic that is not addressed to the host.
    #[default]
    Transit,
    /// The host's traffic too, since its side of the device is a port as well.
    Everything,
    /// A copy of each frame, which the host still gets.
    Copies,
    Nothing,
}

/// The offset of a 16-bit word from the start of the transport header, and the values that it may have.
pub(super) type TransportWord = (u16, RangeInclusive<u16>);

/// Some of the VLANs of a trunk.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Vlans {
    Listed(Vec<u16>),
    All,
}

impl Default for Vlans {
    fn default() -> Self {
        Vlans::Listed(Vec::new())
    }
}

/// Which of a port's traffic to receive.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[must_use]
pub struct Intake {
    pub(super) scope: Scope,
    pub(super) claims: Vec<Claim>,
    pub(super) only_claims: bool,
    /// Whether the stages further on in a graph add nothing to it.
    is_final: bool,
    /// Each is a protocol, and what its header and payload must hold.
    pub(super) patterns: Vec<(u8, Vec<TransportWord>)>,
    pub(super) wants_neighbour_messages: bool,
    /// Whether what stays with the host is copied to us too.
    pub(super) copies_the_rest: bool,
    pub(super) takes_any_link_type: bool,
    /// Whether the stage sends super-frames inside UDP tunnels.
    pub(super) sends_tunnels: bool,
    /// The UDP port whose datagrams the kernel should join.
    pub(super) gro_port: Option<u16>,
    /// Transit traffic to these networks stays with the host.
    pub(super) left_to_host: Vec<Networks>,
    /// Frames that are tagged for these VLANs stay with the host.
    pub(super) host_vlans: Vlans,
    pub(super) is_router: bool,
    pub(super) hands_back: bool,
    pub(super) without_link_control: bool,
    /// Whether the frames that the host sends are received too.
    pub(super) outgoing: bool,
    pub(super) without_incoming: bool,
    snap: Option<usize>,
    /// Whether a port that cannot see transit traffic is refused.
    pub(super) requires_transit: bool,
    /// The port's `filter=`.
    pub(super) filter: Option<Filter>,
    /// The port's `claim=`.
    pub(super) claim_filter: Option<Filter>,
    /// The addresses for which the port answers ARP and neighbour discovery.
    pub(super) addresses: Vec<IpAddr>,
}

impl Intake {
    /// Everything that is not for one of the host's own addresses. This is the default.
    ///
    /// Link-local control traffic, such as broadcast ARP and router advertisements, goes both to
    /// the host and to us.
    pub fn transit() -> Self {
        Self::default()
    }

    /// Only what is [claimed](Self::claim), whoever it is addressed to, and all traffic to the
    /// addresses that the port [answers for](Self::answer_for). A port with `filter=` also gets the
    /// transit traffic that matches.
    pub fn only_claims() -> Self {
        Intake { only_claims: true, without_link_control: true, ..Self::default() }
    }

    /// With [`only_claims`](Self::only_claims), also takes transit packets of `protocol` that match all
    /// of `words`. Each is the offset of a 16-bit word from the start of the transport header, and its
    /// allowed values.
    #[doc(hidden)]
    pub fn transit_with(mut self, protocol: u8, words: &[(u16, RangeInclusive<u16>)]) -> Self {
        self.patterns.push((protocol, words.into()));
        self
    }

    /// In a graph, a port also takes what the stages and ports behind the first one would. This keeps it to
    /// the first one's traffic, as an endpoint needs, which passes nothing else on.
    pub fn and_nothing_else(self) -> Self {
        Intake { is_final: true, ..self }
    }

    /// Also gives a copy of ARP and of neighbour advertisements, which a [`Neighbour`](crate::Neighbour)
    /// learns from.
    pub fn with_neighbour_messages(self) -> Self {
        Intake { wants_neighbour_messages: true, ..self }
    }

    /// Also gives a copy of all that stays with the host, and of all that the host sends.
    #[doc(hidden)]
    pub fn with_copies_of_the_rest(self) -> Self {
        Intake { copies_the_rest: true, outgoing: true, ..self }
    }

    /// Lets [`copies`](Self::copies) come from `any`, or from a device without Ethernet, such as a TUN.
    /// [`Frame::record`](crate::Frame::record) then gives their link type.
    pub fn of_any_link_type(self) -> Self {
        Intake { takes_any_link_type: true, ..self }
    }

    /// Says that the stage sends super-frames [inside UDP](crate::Context::push_udp) on this port. They
    /// then leave whole where the kernel allows it.
    pub fn sending_tunnels(self) -> Self {
        Intake { sends_tunnels: true, ..self }
    }

    /// Asks the kernel to join the datagrams for this claimed UDP port into super-frames (GRO),
    /// where the port can receive those.
    #[doc(hidden)]
    pub fn with_udp_gro(self, port: u16) -> Self {
        Intake { gro_port: Some(port), ..self }
    }

    /// A copy of every frame that arrives. The host loses nothing, and a file's packets come as
    /// they were recorded, of any link type.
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

    /// Makes the port answer ARP or neighbour discovery for an address that the host lacks, as
    /// `addr=` does.
    pub fn answer_for(mut self, address: IpAddr) -> Self {
        self.addresses.push(address);
        self
    }

    /// Leaves transit traffic to these networks with the host.
    pub fn except_to(mut self, networks: &Networks) -> Self {
        self.left_to_host.push(networks.clone());
        self
    }

    /// Leaves VLAN-tagged frames to the host and its VLAN devices, for a stage that would drop them.
    pub fn untagged(self) -> Self {
        Intake { host_vlans: Vlans::All, ..self }
    }

    /// Says that the stage routes IPv6. Neighbour advertisements on the port then have the Router
    /// flag, those of the host too, without which hosts delete their default route (RFC 4861
    /// §7.2.5).
    pub fn as_router(self) -> Self {
        Intake { is_router: true, ..self }
    }

    /// Asks for a way to give frames [back to the kernel](crate::Context::hand_back).
    pub fn with_hand_back(self) -> Self {
        Intake { hands_back: true, ..self }
    }

    /// Leaves link-local control traffic to the host, without a copy for us.
    pub fn without_link_control(self) -> Self {
        Intake { without_link_control: true, ..self }
    }

    /// Limits [`copies`](Self::copies) to one direction. `None` is both.
    pub fn direction(self, only: Option<Direction>) -> Self {
        let outgoing = only != Some(Direction::In);
        let without_incoming = only == Some(Direction::Out);
        if self.scope == Scope::Copies {
            Intake { outgoing, without_incoming, ..self }
        } else {
            self
        }
    }

    /// Refuses a device whose transit traffic another run hides by XDP, unless the port has `filter=`.
    #[doc(hidden)]
    pub fn requiring_transit(self) -> Self {
        Intake { requires_transit: true, ..self }
    }

    /// Lets a device cut [`copies`](Self::copies) to their first `len` bytes.
    pub fn snap_len(self, len: usize) -> Self {
        Intake { snap: (self.scope == Scope::Copies).then_some(len.max(64)), ..self }
    }

    /// Adds what `other` takes, for a port that feeds several stages.
    pub(crate) fn with_claims_of(mut self, other: Intake) -> Self {
        if self.is_final {
            return self;
        }
        let new: Vec<_> =
            other.claims.into_iter().filter(|claim| !self.claims.contains(claim)).collect();
        self.claims.extend(new);
        let new: Vec<_> = other
            .addresses
            .into_iter()
            .filter(|address| !self.addresses.contains(address))
            .collect();
        self.addresses.extend(new);
        self.left_to_host.extend(other.left_to_host);
        self.patterns.extend(other.patterns);
        self.wants_neighbour_messages |= other.wants_neighbour_messages;
        self.sends_tunnels |= other.sends_tunnels;
        self.gro_port = self.gro_port.or(other.gro_port);
        self.is_router |= other.is_router;
        self.hands_back |= other.hands_back;
        if other.scope != Scope::Nothing && other.host_vlans != Vlans::All {
            self.host_vlans = other.host_vlans;
        }
        if other.scope != Scope::Nothing && !other.only_claims && self.only_claims {
            self.only_claims = false;
            self.without_link_control = other.without_link_control;
        }
        self
    }

    /// Translates the indices in [`Destination::AddressOf`], and removes the claims for which `new`
    /// has none.
    pub(crate) fn renumbered(mut self, new: impl Fn(usize) -> Option<usize>) -> Self {
        self.claims.retain_mut(|claim| match &mut claim.to {
            Destination::AddressOf(index) => {
                let Some(translated) = new(*index) else { return false };
                *index = translated;
                true
            }
            _ => true,
        });
        self
    }

    pub(super) fn everything() -> Self {
        Intake { scope: Scope::Everything, ..Self::default() }
    }

    /// The snap length. There is none with a filter, which may have to see the whole frame again
    /// once its VLAN tag is back.
    pub(super) fn snap(&self) -> usize {
        match self.snap {
            Some(len) if !self.has_filters() => len,
            _ => u32::MAX as usize,
        }
    }

    /// Every set of networks that the intake depends on.
    pub(super) fn networks(&self) -> Vec<&Networks> {
        let mut all: Vec<_> = self.left_to_host.iter().collect();
        for claim in &self.claims {
            all.extend(&claim.from);
            all.extend(claim.port_set.as_ref().map(|set| &set.networks));
            if let Destination::Within(networks) = &claim.to {
                all.push(networks);
            }
        }
        all
    }

    pub(super) fn is_of_any_link_type(&self) -> bool {
        self.scope == Scope::Copies && self.takes_any_link_type
    }

    pub(crate) fn is_untagged(&self) -> bool {
        self.host_vlans == Vlans::All
    }

    /// Whether frames are taken away from the host, and not just copied.
    pub(super) fn takes_frames(&self) -> bool {
        matches!(self.scope, Scope::Transit | Scope::Everything)
    }

    /// Whether it wants transit traffic without a reservation, and so beside another taker.
    pub(super) fn watches_transit(&self) -> bool {
        (self.scope == Scope::Copies && !self.without_incoming) || !self.patterns.is_empty()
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
pub(super) enum Destination {
    Anywhere,
    /// Any of the host's own addresses, but no broadcast, multicast or transit address.
    Host,
    Within(Networks),
    /// The address of a device. The index starts as that of a stage's output, and is translated to
    /// that of a port and then to an ifindex.
    AddressOf(usize),
}

/// Traffic that is taken although it is addressed to the host, with the ICMP errors about it.
///
/// Non-initial fragments carry no port number, so both the host and we get those of a claimed
/// protocol.
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct Claim {
    pub(super) protocol: Option<u8>,
    pub(super) ports: Option<RangeInclusive<u16>>,
    /// Narrows `ports`.
    pub(super) port_set: Option<PortNumbers>,
    pub(super) to: Destination,
    pub(super) from: Option<Networks>,
}

impl Claim {
    fn new(protocol: Option<u8>, ports: Option<RangeInclusive<u16>>) -> Self {
        Claim { protocol, ports, port_set: None, to: Destination::Anywhere, from: None }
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

    /// Like [`tcp`](Self::tcp), and follows changes to the set.
    pub fn tcp_set(ports: &PortNumbers) -> Self {
        Claim { port_set: Some(ports.clone()), ..Self::tcp(0..=u16::MAX) }
    }

    /// Like [`udp`](Self::udp), and follows changes to the set.
    pub fn udp_set(ports: &PortNumbers) -> Self {
        Claim { port_set: Some(ports.clone()), ..Self::udp(0..=u16::MAX) }
    }

    /// What is claimed at present, as claims without a set of ports.
    pub(super) fn expanded(&self) -> Vec<Claim> {
        let Some(set) = &self.port_set else { return vec![self.clone()] };
        let fixed = |ports| Claim { ports: Some(ports), port_set: None, ..self.clone() };
        set.ranges().into_iter().map(fixed).collect()
    }

    /// All IP from these networks, or from anywhere if there are none. The host keeps the DHCP
    /// answers and the neighbour discovery that come from networks named here.
    pub fn from_networks(networks: &[Prefix]) -> Self {
        let from = (!networks.is_empty()).then(|| Networks::constant(networks));
        Claim { from, ..Self::new(None, None) }
    }

    /// Like [`from_networks`](Self::from_networks), and follows changes to the set. An empty set
    /// claims nothing.
    pub fn from_set(networks: &Networks) -> Self {
        Claim { from: Some(networks.clone()), ..Self::new(None, None) }
    }

    /// Narrows the claim to the host's addresses in these networks, or to multicast groups.
    pub fn to(self, networks: &[Prefix]) -> Self {
        self.to_set(&Networks::constant(networks))
    }

    /// Like [`to`](Self::to), and follows changes to the set.
    pub fn to_set(self, networks: &Networks) -> Self {
        Claim { to: Destination::Within(networks.clone()), ..self }
    }

    /// Narrows the claim to the host's own addresses, even with [`Intake::only_claims`].
    pub fn to_host(self) -> Self {
        Claim { to: Destination::Host, ..self }
    }

    /// Narrows the claim to the first IPv4 address of the device that `output` leads to, and
    /// follows changes to that address.
    pub fn to_address_of(self, output: usize) -> Self {
        Claim { to: Destination::AddressOf(output), ..self }
    }
}

impl fmt::Display for Claim {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.port_set.is_some() {
            let parts: Vec<_> = self.expanded().iter().map(Claim::to_string).collect();
            return out.write_str(&parts.join(", "));
        }
        let name = if self.protocol == Some(protocol::TCP) { "tcp" } else { "udp" };
        match (self.protocol, self.ports.clone().map(RangeInclusive::into_inner)) {
            (None, _) => match &self.from {
                None => write!(out, "all IP"),
                Some(from) => write!(out, "all IP from {from}"),
            },
            (Some(protocol), None) => write!(out, "proto {protocol}"),
            (Some(protocol::ICMP), Some((first, last))) => {
                write!(out, "a copy of ping replies with identifiers {first}-{last}")
            }
            (_, Some((first, last))) if first == last => write!(out, "{name} port {first}"),
            (_, Some((first, last))) => write!(out, "{name} portrange {first}-{last}"),
        }?;
        if let Destination::Within(networks) = &self.to {
            write!(out, " to {networks}")?;
        }
        Ok(())
    }
}
