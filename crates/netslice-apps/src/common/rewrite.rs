//! Fitting recorded traffic into another network.

use crate::common::encapsulation;
use crate::common::prefix::{NumericPrefix, bits};
use netslice::wire::header::{Ethernet, Vlan};
use netslice::wire::{Mac, Offload, Packet, ether_type};
use netslice::{Batch, Context, Error, Frame, Needs, NoRoom, Offloads, Result, Stage};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::str::FromStr;

/// The length of the two MAC addresses that a VLAN tag follows.
const MACS: usize = 12;
/// The low bits of an address outside every prefix that vary from round to round.
const VARYING_MASK: u128 = 0xffff;

/// `FROM=TO`, such as `10.0.0.0/8=198.18.0.0/16`. An address keeps as many of its low bits as `TO`
/// has room for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PrefixMap {
    from: NumericPrefix,
    to: NumericPrefix,
}

impl PrefixMap {
    /// Whether the map also applies to multicast, broadcast and unspecified addresses. A map of
    /// `0.0.0.0/0` does not, since it would turn each of those into a host's address.
    fn moves_special(&self) -> bool {
        let first = from_bits(self.from.network, self.from.ipv6);
        first.is_multicast() || self.from.host_mask == 0
    }
}

fn from_bits(bits: u128, ipv6: bool) -> IpAddr {
    if ipv6 { Ipv6Addr::from(bits).into() } else { Ipv4Addr::from(bits as u32).into() }
}

impl FromStr for PrefixMap {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text
            .split_once('=')
            .and_then(|(from, to)| NumericPrefix::read(from).zip(NumericPrefix::read(to)))
        {
            Some((from, to)) if from.ipv6 == to.ipv6 => Ok(PrefixMap { from, to }),
            _ => Err(Error::new(format!("`{text}`"), "not two prefixes of one IP version")
                .fix("write it like 10.0.0.0/8=198.18.0.0/16")),
        }
    }
}

/// `FROM=TO` for the outer VLAN tag. Each is an ID or `none`, and `FROM` may be `any`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct VlanMap {
    /// The outer `None` matches any frame.
    from: Option<Option<u16>>,
    to: Option<u16>,
}

impl VlanMap {
    /// The VLAN that matching frames end up on.
    pub fn target(self) -> Option<u16> {
        self.to
    }
}

/// A lone `TO` means `any=TO`.
impl FromStr for VlanMap {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let plain = text.to_lowercase();
        let (from, to) = plain.split_once('=').unwrap_or(("any", &plain));
        let tag = |text: &str| match text.trim() {
            "none" => Some(None),
            id => id.parse().ok().filter(|&id| id <= 4094).map(Some),
        };
        let from = if from.trim() == "any" { Some(None) } else { tag(from).map(Some) };
        from.zip(tag(to)).map(|(from, to)| VlanMap { from, to }).ok_or_else(|| {
            Error::new(format!("`{text}`"), "not a VLAN mapping")
                .fix("write it like 100=200, none=200 or any=none")
        })
    }
}

/// Rewrites frames and sends them to the opposite port. Start from the default and set fields.
///
/// Checksums are updated, so one that was wrong stays wrong. Addresses inside ARP, ICMP errors and
/// payloads are left as they are. A frame whose IP header cannot be rewritten as asked goes on, and
/// counts as `not_rewritten`.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Rewrite {
    /// For source and destination alike. The longest match counts. Only a multicast prefix moves a
    /// multicast address, and the destination MAC follows it.
    pub prefixes: Vec<PrefixMap>,
    /// The first match counts.
    pub vlans: Vec<VlanMap>,
    /// Replaces every source MAC.
    pub source_mac: Option<Mac>,
    /// Replaces every destination MAC.
    pub destination_mac: Option<Mac>,
    /// Adds a frame's [mark](Frame::mark), the round of a looping file, to both unicast addresses.
    /// They wrap within their new prefix, or else within their low 16 bits.
    pub vary: bool,
    /// Computes checksums afresh, for files that were recorded before the NIC had finished them.
    pub fix_checksums: bool,
}

impl Rewrite {
    /// Rewrites one frame. Fails if its buffer has no room for a tag.
    #[inline]
    pub fn apply(&self, frame: &mut Frame) -> Result<(), NoRoom> {
        self.rewrite_ip(frame);
        self.rewrite_ethernet(frame)
    }

    #[inline]
    fn rewrite_ethernet(&self, frame: &mut Frame) -> Result<(), NoRoom> {
        if (self.source_mac.is_some() || self.destination_mac.is_some())
            && let Some(ethernet) = Ethernet::view_mut(frame)
        {
            ethernet.set_source(self.source_mac.unwrap_or(ethernet.source()));
            ethernet.set_destination(self.destination_mac.unwrap_or(ethernet.destination()));
        }
        if self.vlans.is_empty() { Ok(()) } else { self.retag(frame) }
    }

    /// Returns false if an address that should have been rewritten was not.
    #[inline]
    fn rewrite_ip(&self, frame: &mut Frame) -> bool {
        let is_asked = !self.prefixes.is_empty() || self.vary || self.fix_checksums;
        !is_asked || self.readdress(frame)
    }

    fn readdress(&self, frame: &mut Frame) -> bool {
        let round = if self.vary { frame.mark() } else { 0 };
        let offload = frame.offload();
        if self.fix_checksums && offload.is_none() {
            // In a tunnel, it is the inner checksum that the sender left to its NIC.
            let _ = Offload::recognise(frame, usize::MAX).finish(frame);
        }
        let Some(found) = encapsulation::find_ip(frame) else { return false };
        if found.is_doubtful {
            return false;
        }
        let Ok(mut packet) = Packet::parse_at(&mut frame[..], found.offset, offload) else {
            return false;
        };
        let old_destination = packet.destination();
        let source = self.map(packet.source(), round);
        let destination = self.map(old_destination, round);
        // The family never changes, so these cannot fail.
        let _ = packet.set_source(source.unwrap_or(packet.source()));
        let _ = packet.set_destination(destination.unwrap_or(old_destination));
        if self.fix_checksums {
            packet.recompute_checksums();
        }
        if let Some(group) = destination
            && group.is_multicast()
            && group != old_destination
            && found.is_addressed_by_ip
            && let Some(ethernet) = Ethernet::view_mut(frame)
        {
            ethernet.set_destination(group_mac(group));
        }
        source.is_some() && destination.is_some()
    }

    /// `None` if a map covers the address, but is only meant for hosts.
    fn map(&self, address: IpAddr, round: u32) -> Option<IpAddr> {
        let covering = self.prefixes.iter().filter(|map| map.from.contains(address));
        let longest = covering.min_by_key(|map| map.from.host_mask);
        let is_special = is_special(address);
        let (network, host_mask) = match longest {
            Some(map) if is_special && !map.moves_special() => return None,
            Some(map) => (map.to.network, map.to.host_mask),
            None => (bits(address) & !VARYING_MASK, VARYING_MASK),
        };
        let shift = if is_special { 0 } else { round };
        let host = bits(address).wrapping_add(shift.into()) & host_mask;
        Some(from_bits(network | host, address.is_ipv6()))
    }

    fn retag(&self, frame: &mut Frame) -> Result<(), NoRoom> {
        let Some(ethernet) = Ethernet::view(frame) else { return Ok(()) };
        let is_tagged = encapsulation::is_tag(ethernet.ether_type());
        let tag = if is_tagged { Vlan::view(&frame[Ethernet::LEN..]).copied() } else { None };
        let map = self
            .vlans
            .iter()
            .find(|map| map.from.is_none_or(|from| from == tag.map(|tag| tag.id())));
        let control = match (tag, map.map(|map| map.to)) {
            (_, None) | (None, Some(None)) => return Ok(()),
            (Some(_), Some(None)) => {
                frame.copy_within(..MACS, Vlan::LEN);
                frame.trim_front(Vlan::LEN);
                return Ok(());
            }
            (Some(tag), Some(Some(id))) => (tag.control() & !0x0fff) | id,
            (None, Some(Some(id))) => {
                frame.prepend(Vlan::LEN)?;
                frame.copy_within(Vlan::LEN..Vlan::LEN + MACS, 0);
                frame[MACS..Ethernet::LEN].copy_from_slice(&ether_type::VLAN.to_be_bytes());
                id
            }
        };
        frame[Ethernet::LEN..][..2].copy_from_slice(&control.to_be_bytes());
        Ok(())
    }

    #[inline]
    pub(crate) fn send(&self, output: usize, mut frame: Frame, cx: &mut Context) {
        if !self.rewrite_ip(&mut frame) {
            cx.count("not_rewritten", 1);
        }
        match self.rewrite_ethernet(&mut frame) {
            Ok(()) => cx.send(output, frame),
            Err(_) => cx.discard(frame, "too_long"),
        }
    }
}

/// Whether an address names no single host.
fn is_special(address: IpAddr) -> bool {
    address.is_multicast() || address.is_unspecified() || address == Ipv4Addr::BROADCAST
}

/// The Ethernet address of a multicast group (RFC 1112 §6.4, RFC 2464 §7).
fn group_mac(group: IpAddr) -> Mac {
    let [.., a, b, c, d] = bits(group).to_be_bytes();
    Mac(if group.is_ipv6() { [0x33, 0x33, a, b, c, d] } else { [1, 0, 0x5e, b & 0x7f, c, d] })
}

impl Stage for Rewrite {
    fn needs(&self) -> Needs {
        Needs::new().offloads(Offloads::SuperFrames)
    }

    fn process(&mut self, batch: &mut Batch, cx: &mut Context) {
        for frame in batch.drain() {
            self.send(cx.opposite(), frame, cx);
        }
    }
}
