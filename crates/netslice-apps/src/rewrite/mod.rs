//! Fitting recorded traffic into another network.

use crate::prefix::{Prefix, bits};
use netslice::wire::header::{Ethernet, Vlan};
use netslice::wire::{Mac, ether_type};
use netslice::{Batch, Context, Error, Frame, Needs, NoRoom, Offloads, Result, Stage};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::str::FromStr;

const MACS: usize = 12;
/// The low bits of an address outside every prefix that vary from round to round.
const VARYING_BITS: u32 = 16;

/// `FROM=TO`, such as `10.0.0.0/8=198.18.0.0/16`. An address keeps as many of its low bits as `TO`
/// has room for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PrefixMap {
    from: Prefix,
    to: Prefix,
}

impl FromStr for PrefixMap {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.split_once('=').and_then(|(from, to)| Prefix::read(from).zip(Prefix::read(to))) {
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
/// payloads are left as they are.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Rewrite {
    /// For source and destination alike. The longest match counts.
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
        if !self.prefixes.is_empty() || self.vary || self.fix_checksums {
            self.readdress(frame);
        }
        if (self.source_mac.is_some() || self.destination_mac.is_some())
            && let Some(ethernet) = Ethernet::view_mut(frame)
        {
            ethernet.set_source(self.source_mac.unwrap_or(ethernet.source()));
            ethernet.set_destination(self.destination_mac.unwrap_or(ethernet.destination()));
        }
        if self.vlans.is_empty() { Ok(()) } else { self.retag(frame) }
    }

    fn readdress(&self, frame: &mut Frame) {
        let round = if self.vary { frame.mark() } else { 0 };
        let Ok(mut packet) = frame.packet_mut() else { return };
        // The family never changes, so these cannot fail.
        let _ = packet.set_source(self.map(packet.source(), round));
        let _ = packet.set_destination(self.map(packet.destination(), round));
        if self.fix_checksums {
            packet.recompute_checksums();
        }
    }

    fn map(&self, address: IpAddr, round: u32) -> IpAddr {
        if address.is_multicast() || address.is_unspecified() || address == Ipv4Addr::BROADCAST {
            return address;
        }
        let map = self
            .prefixes
            .iter()
            .filter(|map| map.from.contains(address))
            .min_by_key(|map| map.from.host_mask);
        let unmapped = (1 << VARYING_BITS) - 1;
        let (network, mask) = map.map_or((bits(address) & !unmapped, unmapped), |map| {
            (map.to.network, map.to.host_mask)
        });
        let new = network | bits(address).wrapping_add(round.into()) & mask;
        if address.is_ipv6() {
            Ipv6Addr::from(new).into()
        } else {
            Ipv4Addr::from(new as u32).into()
        }
    }

    fn retag(&self, frame: &mut Frame) -> Result<(), NoRoom> {
        let Some(ethernet) = Ethernet::view(frame) else { return Ok(()) };
        let tagged = matches!(ethernet.ether_type(), ether_type::VLAN | ether_type::SERVICE_VLAN);
        let tag = Vlan::view(&frame[Ethernet::LEN..]).filter(|_| tagged).copied();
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
            (Some(tag), Some(Some(id))) => tag.control() & !0x0fff | id,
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
        match self.apply(&mut frame) {
            Ok(()) => cx.send(output, frame),
            Err(_) => cx.discard(frame, "too_long"),
        }
    }
}

impl Stage for Rewrite {
    fn needs(&self) -> Needs {
        Needs::new().offloads(Offloads::SuperFrames)
    }

    fn process(&mut self, batch: &mut Batch, cx: &mut Context) {
        batch.drain().for_each(|frame| self.send(cx.opposite(), frame, cx));
    }
}
