//! Traffic selectors (§3.13), and their narrowing (§2.9).

use super::message::{Malformed, Parsed, Reader, write_structure};
use crate::gateway::inner::{quoted, selector_ports};
use netslice::wire::{Packet, Prefix};
use std::fmt;
use std::net::IpAddr;

const IPV4_RANGE: u8 = 7;
const IPV6_RANGE: u8 = 8;
const ANY_PROTOCOL: u8 = 0;
const ANY_PORT: Bounds<u16> = Bounds { first: 0, last: u16::MAX };
/// A payload counts its selectors in one byte.
const MAX_SELECTORS: usize = 255;
/// How many selectors of a list are shown.
const MAX_SHOWN: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq)]
struct Bounds<T> {
    first: T,
    last: T,
}

impl<T: Copy + Ord> Bounds<T> {
    fn intersect(self, other: Self) -> Option<Self> {
        let common = Bounds { first: self.first.max(other.first), last: self.last.min(other.last) };
        (common.first <= common.last).then_some(common)
    }

    fn contains(self, value: T) -> bool {
        (self.first..=self.last).contains(&value)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Selector {
    protocol: u8,
    ports: Bounds<u16>,
    /// All of IPv4 sorts before all of IPv6, so ranges of two families never intersect.
    addresses: Bounds<IpAddr>,
}

impl From<Prefix> for Selector {
    fn from(net: Prefix) -> Self {
        let bits = u32::from(net.bits());
        let last = match net.network() {
            IpAddr::V4(first) => {
                IpAddr::V4((first.to_bits() | u32::MAX.checked_shr(bits).unwrap_or(0)).into())
            }
            IpAddr::V6(first) => {
                IpAddr::V6((first.to_bits() | u128::MAX.checked_shr(bits).unwrap_or(0)).into())
            }
        };
        let addresses = Bounds { first: net.network(), last };
        Selector { protocol: ANY_PROTOCOL, ports: ANY_PORT, addresses }
    }
}

impl Selector {
    /// Selectors of other types are left out, which only narrows the offer.
    pub(super) fn parse_all(mut body: Reader<'_>) -> Parsed<Vec<Self>> {
        let [count, ..] = body.array::<4>()?;
        let mut all = Vec::new();
        for _ in 0..count {
            let ([kind, protocol], mut fields) = body.structure()?;
            if ![IPV4_RANGE, IPV6_RANGE].contains(&kind) {
                continue;
            }
            let ports = Bounds { first: fields.u16()?, last: fields.u16()? };
            let mut address = || match kind {
                IPV4_RANGE => fields.array::<4>().map(IpAddr::from),
                _ => fields.array::<16>().map(IpAddr::from),
            };
            let addresses = Bounds { first: address()?, last: address()? };
            all.push(Selector { protocol, ports, addresses });
        }
        if body.is_empty() { Ok(all) } else { Err(Malformed::Syntax) }
    }

    pub(super) fn write_all(all: &[Self]) -> Vec<u8> {
        let all = &all[..all.len().min(MAX_SELECTORS)];
        let mut out = vec![all.len() as u8, 0, 0, 0];
        for selector @ Selector { protocol, ports, addresses } in all {
            let mut fields = [ports.first, ports.last].map(u16::to_be_bytes).concat();
            for address in [addresses.first, addresses.last] {
                match address {
                    IpAddr::V4(address) => fields.extend(address.octets()),
                    IpAddr::V6(address) => fields.extend(address.octets()),
                }
            }
            let kind = if selector.is_ipv6() { IPV6_RANGE } else { IPV4_RANGE };
            write_structure([kind, *protocol], &fields, &mut out);
        }
        out
    }

    fn is_ipv6(&self) -> bool {
        self.addresses.first.is_ipv6()
    }

    fn intersect(&self, other: &Self) -> Option<Self> {
        let protocol = match (self.protocol, other.protocol) {
            (ANY_PROTOCOL, only) | (only, ANY_PROTOCOL) => only,
            (ours, theirs) if ours == theirs => ours,
            _ => return None,
        };
        let ports = self.ports.intersect(other.ports)?;
        Some(Selector { protocol, ports, addresses: self.addresses.intersect(other.addresses)? })
    }

    fn covers(&self, other: &Self) -> bool {
        self.intersect(other).as_ref() == Some(other)
    }

    /// A packet without ports, such as a later fragment, matches only a selector for any port.
    fn matches(&self, address: IpAddr, protocol: u8, port: Option<u16>) -> bool {
        self.addresses.contains(address)
            && [ANY_PROTOCOL, protocol].contains(&self.protocol)
            && port.map_or(self.ports == ANY_PORT, |port| self.ports.contains(port))
    }
}

impl fmt::Display for Selector {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Bounds { first, last } = self.addresses;
        let mut prefixes = (0..=128).filter_map(|bits| Prefix::new(first, bits));
        match prefixes.find(|&net| Selector::from(net).addresses == self.addresses) {
            Some(net) => write!(out, "{net}")?,
            None => write!(out, "{first}-{last}")?,
        }
        if self.protocol != ANY_PROTOCOL || self.ports != ANY_PORT {
            let Bounds { first, last } = self.ports;
            write!(out, "[protocol {} ports {first}-{last}]", self.protocol)?;
        }
        Ok(())
    }
}

/// What both lists allow, without selectors that others cover.
fn narrow(offered: &[Selector], allowed: &[Selector]) -> Vec<Selector> {
    let mut kept = Vec::<Selector>::new();
    for common in offered.iter().flat_map(|it| allowed.iter().filter_map(|own| own.intersect(it))) {
        if !kept.iter().any(|wider| wider.covers(&common)) {
            kept.retain(|narrower| !common.covers(narrower));
            kept.push(common);
            kept.truncate(MAX_SELECTORS);
        }
    }
    kept
}

/// The traffic between any of the `local` selectors and any of the `remote` ones.
#[derive(Clone, Debug, PartialEq)]
pub struct SelectorPair {
    local: Vec<Selector>,
    remote: Vec<Selector>,
}

impl SelectorPair {
    pub(super) fn of(local: &[Prefix], remote: &[Prefix]) -> Self {
        let selectors = |nets: &[Prefix]| nets.iter().copied().map(Selector::from).collect();
        SelectorPair { local: selectors(local), remote: selectors(remote) }
    }

    /// Reads TSi and TSr, of which ours is at `own_side`.
    pub(super) fn from_payloads(
        both: &[Option<Vec<Selector>>; 2],
        own_side: usize,
    ) -> Option<Self> {
        Some(SelectorPair { local: both[own_side].clone()?, remote: both[1 - own_side].clone()? })
    }

    pub(super) fn to_payloads(&self, own_side: usize) -> [Option<Vec<Selector>>; 2] {
        let mut both = [Some(self.local.clone()), Some(self.remote.clone())];
        both.rotate_left(own_side);
        both
    }

    /// The part that `allowed` has too, if there is any.
    pub(super) fn narrowed(&self, allowed: &Self) -> Option<Self> {
        let mut local = narrow(&self.local, &allowed.local);
        let mut remote = narrow(&self.remote, &allowed.remote);
        local.retain(|ours| remote.iter().any(|theirs| ours.is_ipv6() == theirs.is_ipv6()));
        remote.retain(|theirs| local.iter().any(|ours| ours.is_ipv6() == theirs.is_ipv6()));
        (!local.is_empty()).then_some(SelectorPair { local, remote })
    }

    pub(super) fn covers(&self, other: &Self) -> bool {
        let covers = |wide: &[Selector], narrow: &[Selector]| {
            narrow.iter().all(|inner| wide.iter().any(|outer| outer.covers(inner)))
        };
        covers(&self.local, &other.local) && covers(&self.remote, &other.remote)
    }

    pub(super) fn overlaps(&self, other: &Self) -> bool {
        let overlaps = |ours: &[Selector], theirs: &[Selector]| {
            ours.iter().any(|one| theirs.iter().any(|another| one.intersect(another).is_some()))
        };
        overlaps(&self.local, &other.local) && overlaps(&self.remote, &other.remote)
    }

    /// Each pair of one local and one remote selector of a family.
    pub(super) fn single_pairs(&self) -> impl Iterator<Item = SelectorPair> {
        self.local.iter().flat_map(|&local| {
            let remotes = self.remote.iter().filter(move |it| it.is_ipv6() == local.is_ipv6());
            remotes.map(move |&remote| SelectorPair { local: vec![local], remote: vec![remote] })
        })
    }

    /// Whether a child SA with these selectors may carry the packet in `frame`.
    pub fn allow(&self, frame: &[u8], is_outbound: bool) -> bool {
        let Ok(packet) = Packet::parse(frame) else { return false };
        let [sources, destinations] =
            if is_outbound { [&self.local, &self.remote] } else { [&self.remote, &self.local] };
        let matches = |source: IpAddr, protocol: u8, ports: Option<[u16; 2]>| {
            let [from, to] = ports.map_or([None; 2], |ports| ports.map(Some));
            sources.iter().any(|it| it.matches(source, protocol, from))
                && destinations.iter().any(|it| it.matches(packet.destination(), protocol, to))
        };
        // An ICMP error also belongs to the SA of the answers to the packet that it quotes (RFC 4301 §6.2).
        if let Some(quote) = quoted(&packet, frame)
            && matches(quote.destination, quote.protocol, quote.ports.map(|[from, to]| [to, from]))
        {
            return true;
        }
        let ports = if packet.is_fragment() {
            packet.ports().map(Into::into)
        } else {
            let header = frame.get(packet.transport_offset()..).unwrap_or_default();
            selector_ports(packet.protocol(), header)
        };
        matches(packet.source(), packet.protocol(), ports)
    }
}

/// Our side comes first.
impl fmt::Display for SelectorPair {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let list = |all: &[Selector]| {
            let shown: Vec<_> = all.iter().take(MAX_SHOWN).map(Selector::to_string).collect();
            shown.join(",") + if all.len() > MAX_SHOWN { ",..." } else { "" }
        };
        write!(out, "{} <-> {}", list(&self.local), list(&self.remote))
    }
}
