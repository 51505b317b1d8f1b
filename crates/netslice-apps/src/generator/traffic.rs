//! What to generate.

use super::span::{Addresses, UdpPorts};
use crate::common::{FCS, stamp::Stamp};
use netslice::units::{self, Rate};
use netslice::wire::Mac;
use netslice::wire::header::{Ethernet, Ipv4, Ipv6, Udp, Vlan};
use netslice::{Error, Result};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::str::FromStr;

/// The UDP port that test traffic goes to unless told otherwise: *discard* (RFC 863).
pub const DEFAULT_PORT: u16 = 9;

const FIRST_SOURCE_PORT: u16 = 1024;
const SMALLEST: usize = 64;
const LARGEST: usize = 65_535;
/// Seven, four and one in twelve, spread out.
const IMIX: [usize; 12] = [64, 594, 64, 64, 594, 64, 1518, 64, 594, 64, 64, 594];

/// Frame sizes, with the FCS.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Size {
    /// All alike.
    Fixed(usize),
    /// 64, 594 and 1,518 bytes in the ratio 7:4:1.
    Imix,
}

impl FromStr for Size {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let plain = text.trim().to_lowercase();
        match units::count(plain.trim_end_matches('b')) {
            _ if plain == "imix" => Ok(Size::Imix),
            Ok(bytes) => Ok(Size::Fixed(bytes.try_into().unwrap_or(usize::MAX))),
            Err(_) => Err(Error::new(format!("`{text}`"), "not a frame size")
                .fix("give bytes with the FCS, such as 64, or imix")),
        }
    }
}

/// A VLAN tag: `100`, or `100:5` with a priority.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tag {
    pub(super) id: u16,
    pub(super) priority: u8,
}

impl Tag {
    /// The VLAN identifier.
    pub fn id(self) -> u16 {
        self.id
    }
}

impl FromStr for Tag {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (id, priority) = text.split_once(':').unwrap_or((text, "0"));
        match (id.trim().parse(), priority.trim().parse()) {
            (Ok(id @ ..=4094), Ok(priority @ ..=7)) => Ok(Tag { id, priority }),
            _ => Err(Error::new(format!("`{text}`"), "not a VLAN tag")
                .fix("write an ID from 0 to 4094, and optionally a priority to 7, like 100:5")),
        }
    }
}

/// A description of UDP test traffic. Start from the default and set fields.
///
/// Each combination of addresses and ports is a flow, and the flows take turns.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Traffic {
    /// By default 64 bytes, or as few more as the headers need.
    pub size: Option<Size>,
    /// Over all slices. By default as fast as the port takes them.
    pub rate: Option<Rate>,
    /// Over all slices. By default without end.
    pub count: Option<u64>,
    /// How many flows: the first of those in the ranges, or, without ranges, from that many source
    /// ports and then addresses.
    pub flows: Option<u64>,
    /// Use IPv6 even though no address says so.
    pub ipv6: bool,
    /// By default 198.18.0.1 or 2001:db8::1.
    pub source: Option<Addresses>,
    /// By default 198.19.0.1 or 2001:db8:1::1.
    pub destination: Option<Addresses>,
    /// By default 1024.
    pub source_ports: Option<UdpPorts>,
    /// By default [`DEFAULT_PORT`].
    pub destination_ports: Option<UdpPorts>,
    /// By default the device's.
    pub source_mac: Option<Mac>,
    /// By default 02:00:00:00:00:02.
    pub destination_mac: Option<Mac>,
    /// From the outermost in.
    pub tags: Vec<Tag>,
    /// Tells this run from the one before, for a sink that sees both.
    pub run: u8,
}

/// The first value of one field of a flow, and how many values it takes.
pub(super) type Dimension = (u128, u32);

impl Traffic {
    pub(super) fn is_ipv6(&self) -> bool {
        self.ipv6 || [self.source, self.destination].iter().flatten().any(|range| range.ipv6)
    }

    pub(super) fn headers_len(&self) -> usize {
        let ip = if self.is_ipv6() { Ipv6::LEN } else { Ipv4::LEN };
        Ethernet::LEN + Vlan::LEN * self.tags.len() + ip + Udp::LEN
    }

    /// The sizes of successive frames, without FCS.
    pub(super) fn lengths(&self) -> Result<Vec<usize>> {
        let least = (self.headers_len() + Stamp::LEN + FCS).max(SMALLEST);
        match self.size.unwrap_or(Size::Fixed(least)) {
            Size::Imix => Ok(IMIX.map(|size| size.max(least) - FCS).into()),
            Size::Fixed(size) if (least..=LARGEST).contains(&size) => Ok(vec![size - FCS]),
            Size::Fixed(size) => Err(Error::new(format!("--size {size}"), "out of range")
                .fix(format!("with these headers and the FCS, use {least} to {LARGEST}"))),
        }
    }

    /// Source port, destination port, source and destination, and the number of flows.
    pub(super) fn dimensions(&self) -> Result<([Dimension; 4], u32)> {
        let defaults: [IpAddr; 2] = if self.is_ipv6() {
            [0, 1].map(|net| Ipv6Addr::new(0x2001, 0xdb8, net, 0, 0, 0, 0, 1).into())
        } else {
            [18, 19].map(|net| Ipv4Addr::new(198, net, 0, 1).into())
        };
        let source = self.source.unwrap_or(defaults[0].into());
        let destination = self.destination.unwrap_or(defaults[1].into());
        if [source, destination].iter().any(|range| range.ipv6 != self.is_ipv6()) {
            return Err(Error::new("--src and --dst", "IPv4 and IPv6 are mixed").fix("use one"));
        }
        let ports = |range: &Option<UdpPorts>, default: u16| {
            let (first, last) =
                range.clone().map_or((default, default), |range| range.0.into_inner());
            (u128::from(first), u128::from(last.max(first)))
        };
        let mut ranges = [
            ports(&self.source_ports, FIRST_SOURCE_PORT),
            ports(&self.destination_ports, DEFAULT_PORT),
            (source.first, source.last),
            (destination.first, destination.last),
        ];
        if let Some(flows @ 2..) = self.flows.map(u128::from)
            && ranges.iter().all(|(first, last)| first == last)
        {
            let free = if self.source_ports.is_some() { 1 } else { 65_536 - ranges[0].0 };
            ranges[0].1 += flows.min(free) - 1;
            ranges[2].1 = ranges[2].1.saturating_add((flows - 1) / free);
        }
        let dimensions = ranges
            .map(|(first, last)| (first, (last - first).min(Stamp::MAX_FLOWS.into()) as u32 + 1));
        let tuples = dimensions.iter().fold(1u64, |all, &(_, len)| all.saturating_mul(len.into()));
        let most = tuples.min(Stamp::MAX_FLOWS.into());
        match self.flows.unwrap_or(tuples) {
            flows if (1..=most).contains(&flows) => Ok((dimensions, flows as u32)),
            _ if self.flows.is_none() => {
                Err(Error::new("the ranges", format!("they make over {most} flows"))
                    .fix("narrow them, or take their start with --flows"))
            }
            flows => Err(Error::new(format!("--flows {flows}"), "out of range")
                .fix(format!("with these addresses and ports, use 1 to {most}"))),
        }
    }
}
