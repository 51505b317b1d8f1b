//! The flags and graph keys of the generator, which describe its traffic.

use super::{Captured, Pace};
use crate::common::FCS;
use crate::common::ranges::{Addresses, UdpPorts};
use crate::common::test_traffic::{DEFAULT_PORT, Stamp};
use netslice::units::{self, Rate};
use netslice::wire::header::{Ethernet, Ipv4, Ipv6, Udp, Vlan};
use netslice::wire::{Builder, Mac};
use netslice::{Error, Result};
use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::str::FromStr;

const FIRST_SOURCE_PORT: u16 = 1024;
const DEFAULT_SOURCE: Mac = Mac([2, 0, 0, 0, 0, 1]);
const DEFAULT_DESTINATION: Mac = Mac([2, 0, 0, 0, 0, 2]);
const SMALLEST: usize = 64;
const LARGEST: usize = 65_535;
/// The simple IMIX, 7:4:1, with the sizes interleaved.
const IMIX: [usize; 12] = [64, 594, 64, 64, 594, 64, 1518, 64, 594, 64, 64, 594];

/// Frame sizes, with the FCS.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Size {
    /// All frames have this size.
    Fixed(usize),
    /// 64, 594 and 1,518 bytes in the ratio 7:4:1.
    Imix,
}

impl FromStr for Size {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let plain = text.trim().to_lowercase();
        if plain == "imix" {
            return Ok(Size::Imix);
        }
        match units::count(plain.trim_end_matches('b')) {
            Ok(bytes) => Ok(Size::Fixed(bytes.try_into().unwrap_or(usize::MAX))),
            Err(_) => Err(Error::new(format!("`{text}`"), "not a frame size")
                .fix("give bytes with the FCS, such as 64, or imix")),
        }
    }
}

impl fmt::Display for Size {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Size::Fixed(bytes) => bytes.fmt(out),
            Size::Imix => out.pad("imix"),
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
#[derive(Clone, Debug, Default, clap::Args)]
#[command(about = None, long_about = None)]
#[non_exhaustive]
pub struct Traffic {
    /// Bytes in a frame, with the 4-byte FCS, or imix [default: 64, for IPv6 80]
    #[arg(long, value_name = "BYTES")]
    pub size: Option<Size>,

    /// Such as 1Mpps, 500Mbit, or 50% of the line [default: as fast as the port takes them]
    #[arg(long = "rate", value_name = "RATE")]
    pub pace: Option<Pace>,

    /// The speed of the line, for a rate in % [default: the device's]
    #[arg(long, value_name = "RATE", value_parser = super::pace::line_rate)]
    pub line_rate: Option<f64>,

    /// A rate that takes the place of `pace`.
    #[arg(skip)]
    pub rate: Option<Rate>,

    /// How many flows; without ranges they differ in their source port
    #[arg(long, value_name = "N", value_parser = units::count)]
    pub flows: Option<u64>,

    /// Send IPv6, even without an IPv6 address in --src or --dst
    #[arg(long, short = '6')]
    pub ipv6: bool,

    /// Source address, range or prefix [default: 198.18.0.1 or 2001:db8::1]
    #[arg(long = "src", alias = "src-ip", value_name = "ADDRESSES")]
    pub source: Option<Addresses>,

    /// Destination address, range or prefix [default: 198.19.0.1 or 2001:db8:1::1]
    #[arg(long = "dst", alias = "dst-ip", value_name = "ADDRESSES")]
    pub destination: Option<Addresses>,

    /// Source port or range [default: 1024]
    #[arg(long = "src-port", value_name = "PORTS")]
    pub source_ports: Option<UdpPorts>,

    /// Destination port or range [default: 9]
    #[arg(long = "dst-port", value_name = "PORTS")]
    pub destination_ports: Option<UdpPorts>,

    /// A VLAN tag; give it twice for stacked tags, the outer first
    #[arg(long = "vlan", value_name = "ID[:PRIORITY]")]
    pub tags: Vec<Tag>,

    /// The source MAC [default: the device's]
    #[arg(long = "src-mac", value_name = "MAC")]
    pub source_mac: Option<Mac>,

    /// The destination MAC
    #[arg(long = "dst-mac", value_name = "MAC")]
    pub destination_mac: Option<Mac>,

    /// How many packets all slices send together. By default there is no end. On the command line
    /// this is the `--count` of every tool.
    #[arg(skip)]
    pub count: Option<u64>,

    /// Tells this run from the one before, for a sink that sees both.
    #[arg(skip)]
    pub run: u8,

    /// Packets to imitate, each of which is a flow. They take the place of the addresses and ports.
    #[arg(skip)]
    pub templates: Vec<Captured>,

    /// Whether each flow goes the other way: from its destination to its source.
    #[arg(skip)]
    pub is_reverse: bool,
}

/// The values that one field of the flows takes, such as their source port.
#[derive(Clone, Copy, Debug)]
pub(super) struct Dimension {
    pub first: u128,
    pub len: u32,
}

impl Dimension {
    /// The values from `first` to `last`. More than a run can have flows are cut off.
    fn between(first: u128, last: u128) -> Self {
        Dimension { first, len: last.saturating_sub(first).min(Stamp::MAX_FLOWS.into()) as u32 + 1 }
    }

    pub fn as_ports(self) -> UdpPorts {
        UdpPorts(self.first as u16..=(self.first + u128::from(self.len) - 1) as u16)
    }

    fn of_ports(ports: Option<&UdpPorts>, default: u16) -> Self {
        match ports {
            Some(UdpPorts(range)) => Self::between((*range.start()).into(), (*range.end()).into()),
            None => Dimension { first: default.into(), len: 1 },
        }
    }
}

impl Traffic {
    pub(super) fn is_ipv6(&self) -> bool {
        self.ipv6 || [self.source, self.destination].iter().flatten().any(|range| range.ipv6)
    }

    /// The VLAN tags of frame `index`.
    pub(super) fn tags_of(&self, index: usize) -> &[Tag] {
        match self.templates.get(index) {
            Some(template) if self.tags.is_empty() => &template.tags,
            _ => &self.tags,
        }
    }

    /// The length of the headers of frame `index`.
    pub(super) fn headers_len(&self, index: usize) -> usize {
        let ip = if self.is_ipv6() { Ipv6::LEN } else { Ipv4::LEN };
        let packet = self.templates.get(index).map_or(ip + Udp::LEN, Captured::headers_len);
        Ethernet::LEN + Vlan::LEN * self.tags_of(index).len() + packet
    }

    /// Gives `packet` the link header of frame `index`. `device` is the address of the port.
    pub(super) fn frame(&self, packet: Builder, index: usize, device: Option<Mac>) -> Builder {
        let source = self.source_mac.or(device).unwrap_or(DEFAULT_SOURCE);
        let untagged = packet.macs(source, self.destination_mac.unwrap_or(DEFAULT_DESTINATION));
        self.tags_of(index).iter().fold(untagged, |frame, tag| frame.vlan(tag.id, tag.priority))
    }

    /// The sizes of successive frames, without FCS.
    pub(super) fn lengths(&self) -> Result<Vec<usize>> {
        let count = match (self.templates.len(), self.size) {
            (0, Some(Size::Imix)) => IMIX.len(),
            (templates, _) => templates.max(1),
        };
        (0..count).map(|index| Ok(self.size_of(index)? - FCS)).collect()
    }

    fn size_of(&self, index: usize) -> Result<usize> {
        let template = self.templates.get(index);
        let headers = self.headers_len(index) + FCS;
        let least = (headers + template.map_or(Stamp::LEN, Captured::least_payload)).max(SMALLEST);
        match self.size {
            None => Ok(template.map_or(0, |it| headers + it.payload_len).max(least)),
            Some(Size::Imix) => Ok(IMIX[index % IMIX.len()].max(least)),
            Some(Size::Fixed(size)) if (least..=LARGEST).contains(&size) => Ok(size),
            Some(Size::Fixed(size)) => Err(Error::new(format!("--size {size}"), "out of range")
                .fix(format!("with these headers and the FCS, use {least} to {LARGEST}"))),
        }
    }

    /// The mean size of the frames, with their FCS.
    pub fn mean_size(&self) -> Result<f64> {
        let lengths = self.lengths()?;
        Ok(FCS as f64 + lengths.iter().sum::<usize>() as f64 / lengths.len() as f64)
    }

    /// The rate in packets or bits, or `None` for as fast as possible.
    pub fn resolved_rate(&self) -> Result<Option<Rate>> {
        match self.pace {
            Some(pace) if self.rate.is_none() => {
                pace.rate(self.mean_size()?, self.line_rate).map(Some)
            }
            _ => Ok(self.rate),
        }
    }

    /// The source and the destination addresses.
    fn addresses(&self) -> [Addresses; 2] {
        let defaults: [IpAddr; 2] = if self.is_ipv6() {
            [0, 1].map(|net| Ipv6Addr::new(0x2001, 0xdb8, net, 0, 0, 0, 0, 1).into())
        } else {
            [18, 19].map(|net| Ipv4Addr::new(198, net, 0, 1).into())
        };
        [self.source.unwrap_or(defaults[0].into()), self.destination.unwrap_or(defaults[1].into())]
    }

    /// Where the first packet goes.
    pub fn first_destination(&self) -> IpAddr {
        let ends = match self.templates.first() {
            Some(template) => [template.flow.source().ip(), template.flow.destination().ip()],
            None => self.addresses().map(|range| range.nth(0)),
        };
        ends[usize::from(!self.is_reverse)]
    }

    /// The values of the source port, the destination port, the source address and the destination
    /// address, followed by the number of flows.
    pub(super) fn dimensions(&self) -> Result<([Dimension; 4], u32)> {
        if !self.templates.is_empty() {
            let port = Dimension::of_ports(None, DEFAULT_PORT);
            let flows = Dimension { first: 0, len: self.templates.len() as u32 };
            return Ok(([port, port, port, flows], flows.len));
        }
        let [source, destination] = self.addresses();
        if [source, destination].iter().any(|range| range.ipv6 != self.is_ipv6()) {
            return Err(Error::new("--src and --dst", "IPv4 and IPv6 are mixed").fix("use one"));
        }
        let mut dimensions = [
            Dimension::of_ports(self.source_ports.as_ref(), FIRST_SOURCE_PORT),
            Dimension::of_ports(self.destination_ports.as_ref(), DEFAULT_PORT),
            Dimension::between(source.first, source.last),
            Dimension::between(destination.first, destination.last),
        ];
        // Without ranges, the flows differ in their source port, and then in their source address.
        if let Some(flows @ 2..) = self.flows.map(u128::from)
            && dimensions.iter().all(|dimension| dimension.len == 1)
        {
            let [ports, _, addresses, _] = &mut dimensions;
            let free_ports = if self.source_ports.is_some() { 1 } else { 65_536 - ports.first };
            ports.len = flows.min(free_ports) as u32;
            let last = addresses.first.saturating_add((flows - 1) / free_ports);
            *addresses = Dimension::between(addresses.first, last);
        }
        let tuples = dimensions.iter().fold(1u64, |all, it| all.saturating_mul(it.len.into()));
        let most = tuples.min(Stamp::MAX_FLOWS.into());
        match self.flows {
            None if tuples == most => Ok((dimensions, tuples as u32)),
            None => Err(Error::new("the ranges", format!("they make over {most} flows"))
                .fix("narrow them, or take their start with --flows")),
            Some(flows) if (1..=most).contains(&flows) => Ok((dimensions, flows as u32)),
            Some(flows) => Err(Error::new(format!("--flows {flows}"), "out of range")
                .fix(format!("with these addresses and ports, use 1 to {most}"))),
        }
    }
}
