//! What the kernel is to do with the packets of a flow.

use super::flow::{Flow, address_bytes, port_bytes};
use super::layout::{Rule, flag, verdict};
use crate::Frame;
use netslice_wire::{FlowKey, Mac, checksum};
use std::net::SocketAddr;

/// What the kernel does with the packets of an offloaded flow.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Action {
    /// Drops them, and counts them under this reason.
    Drop(&'static str),
    /// Leaves them to the host, as if the port had not taken them.
    Host,
    /// Sends them out of a port.
    Forward(Forward),
}

/// How the kernel forwards a flow. Checksums follow the changes.
///
/// ```
/// use netslice::flow_offload::Forward;
/// use netslice::wire::Mac;
///
/// let (own, gateway) = (Mac([2, 0, 0, 0, 0, 1]), Mac([2, 0, 0, 0, 0, 2]));
/// let translated = Forward::by(1).macs(own, gateway).lower_ttl().source("198.19.0.1:4000".parse()?);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Forward {
    output: usize,
    macs: Option<[u8; 12]>,
    source: Option<SocketAddr>,
    destination: Option<SocketAddr>,
    mtu: usize,
    /// Bits of [`flag`].
    flags: u8,
    /// The number of the sender's [`Window`](super::Window), and its window scale.
    window: (u32, u8),
}

impl Forward {
    /// Sends the packets as they are, by an output that is linked straight to a port.
    pub fn by(output: usize) -> Self {
        Forward {
            output,
            macs: None,
            source: None,
            destination: None,
            mtu: usize::MAX,
            flags: 0,
            window: (0, 0),
        }
    }

    /// The changes that have made `sent` of a packet of `flow`, whose TTL was `ttl`. Returns `None` if
    /// the kernel could not make them.
    #[doc(hidden)]
    pub fn like(output: usize, flow: &Flow, ttl: u8, sent: &Frame) -> Option<Self> {
        let changed = Flow::of(sent)?;
        let forward = Forward {
            macs: Some(changed.macs),
            source: Some(changed.key.source()),
            destination: Some(changed.key.destination()),
            ..Forward::by(output)
        };
        let is_alike = changed.dscp == flow.dscp && changed.key.protocol() == flow.key.protocol();
        match ttl.wrapping_sub(sent.packet().ok()?.ttl()) {
            0 if is_alike => Some(forward),
            1 if is_alike => Some(forward.lower_ttl()),
            _ => None,
        }
    }

    /// Gives them new MAC addresses.
    pub fn macs(self, source: Mac, destination: Mac) -> Self {
        let both = [destination.0, source.0];
        Forward { macs: both.as_flattened().first_chunk().copied(), ..self }
    }

    /// Lowers their TTL or hop limit by one, and strips their padding, as a router does.
    pub fn lower_ttl(self) -> Self {
        self.with(flag::ROUTED)
    }

    /// Gives them a new source address and port, of the same IP version.
    pub fn source(self, source: SocketAddr) -> Self {
        Forward { source: Some(source), ..self }
    }

    /// Gives them a new destination address and port, of the same IP version.
    pub fn destination(self, destination: SocketAddr) -> Self {
        Forward { destination: Some(destination), ..self }
    }

    /// Leaves longer packets to the stage. The port's own MTU always counts.
    pub fn mtu(self, mtu: usize) -> Self {
        Forward { mtu, ..self }
    }

    /// Leaves IPv4 packets without the DF flag to the stage. A NAT has to give those a new ID (RFC 6864 §5.3.1).
    pub fn only_dont_fragment(self) -> Self {
        self.with(flag::NEEDS_DF)
    }

    /// Leaves packets with a wrong TCP or UDP checksum to the stage.
    pub fn only_valid_checksums(self) -> Self {
        self.with(flag::VERIFIES_CHECKSUM)
    }

    /// Leaves TCP outside its windows to the stage. `side` is the sender's in the [`SharedWindows`](super::SharedWindows).
    #[doc(hidden)]
    pub fn only_within(self, connection: u32, side: usize, scale: u8) -> Self {
        Forward { window: (2 * connection + side as u32, scale), ..self.with(flag::CHECKS_WINDOW) }
    }

    /// Lets TCP outside its windows pass, as with `nf_conntrack_tcp_be_liberal`.
    #[doc(hidden)]
    pub fn liberal(self) -> Self {
        self.with(flag::IS_LIBERAL)
    }

    /// The connection that was given to [`only_within`](Self::only_within).
    #[doc(hidden)]
    pub fn windows(&self) -> Option<u32> {
        (self.flags & flag::CHECKS_WINDOW != 0).then_some(self.window.0 / 2)
    }

    fn with(self, flag: u8) -> Self {
        Forward { flags: self.flags | flag, ..self }
    }

    /// The stage's output.
    pub fn output(&self) -> usize {
        self.output
    }

    /// The packets of `flow` as they leave. Its port stays the one that they came by.
    pub fn apply(&self, flow: &Flow) -> Flow {
        let source = self.source.unwrap_or(flow.key.source());
        let destination = self.destination.unwrap_or(flow.key.destination());
        let mut changed = *flow;
        changed.key = FlowKey::new(flow.key.protocol(), source, destination);
        changed.macs = self.macs.unwrap_or(flow.macs);
        changed
    }

    /// Completes the rule for `flow`. Returns `None` if a new address is of the other IP version.
    fn fill(&self, flow: &Flow, rule: &mut Rule) -> Option<()> {
        let changed = self.apply(flow);
        let (old, new) = (flow.key, changed.key);
        let ends = [new.source(), new.destination()];
        if ends.iter().any(|end| end.is_ipv6() != old.source().is_ipv6()) {
            return None;
        }
        rule.flags = self.flags | if old == new { 0 } else { flag::TRANSLATES };
        rule.mtu = self.mtu.try_into().unwrap_or(u16::MAX);
        (rule.window, rule.window_scale) = self.window;
        rule.new_macs = changed.macs;
        rule.new_addresses = address_bytes(new);
        rule.new_ports = port_bytes(new);
        rule.address_change = change(&address_bytes(old), &rule.new_addresses);
        rule.port_change = change(&port_bytes(old), &rule.new_ports);
        let protocol = old.protocol().into();
        rule.pseudo_sum = checksum::add(checksum::sum(&address_bytes(old)), protocol).to_be();
        Some(())
    }
}

/// What replacing `old` with `new` adds to a checksum's sum (RFC 1624), in network order.
fn change(old: &[u8], new: &[u8]) -> u16 {
    checksum::add(!checksum::sum(old), checksum::sum(new)).to_be()
}

impl Action {
    /// The rule for `flow`, but for what depends on the ports.
    pub(super) fn rule(&self, flow: &Flow) -> Option<Rule> {
        let mut rule = Rule { macs: flow.macs, dscp: flow.dscp, ..Rule::default() };
        rule.verdict = match self {
            Action::Drop(_) => verdict::DROP,
            Action::Host => verdict::HOST,
            Action::Forward(forward) => {
                forward.fill(flow, &mut rule)?;
                verdict::FORWARD
            }
        };
        Some(rule)
    }
}
