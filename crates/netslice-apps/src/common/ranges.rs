//! Ranges of addresses and ports, as people write them.

use crate::common::prefix::{NumericPrefix, bits};
use netslice::{Error, Result};
use std::net::IpAddr;
use std::{ops::RangeInclusive, str::FromStr};

/// Consecutive addresses: `198.18.0.1`, `198.18.0.1-198.18.0.9`, `198.18.0.1-9` or `198.18.0.0/24`.
///
/// An IPv4 prefix shorter than /31 leaves out its network and broadcast addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Addresses {
    pub(crate) first: u128,
    pub(crate) last: u128,
    pub(crate) ipv6: bool,
}

impl From<IpAddr> for Addresses {
    fn from(address: IpAddr) -> Self {
        Addresses { first: bits(address), last: bits(address), ipv6: address.is_ipv6() }
    }
}

impl Addresses {
    pub(crate) fn iter(&self) -> impl Iterator<Item = IpAddr> {
        (0..=self.last - self.first).map(|index| self.nth(index))
    }

    pub(crate) fn nth(&self, index: u128) -> IpAddr {
        let bits = self.first + index;
        if self.ipv6 { IpAddr::V6(bits.into()) } else { IpAddr::V4((bits as u32).into()) }
    }

    fn read(text: &str) -> Option<Self> {
        let one = |text: &str| text.trim().parse::<IpAddr>().ok().map(Addresses::from);
        if text.contains('/') {
            let NumericPrefix { network, host_mask, ipv6 } = NumericPrefix::read(text)?;
            let edge = u128::from(!ipv6 && host_mask > 1);
            return Some(Addresses {
                first: network + edge,
                last: (network | host_mask) - edge,
                ipv6,
            });
        }
        let Some((first, last)) = text.split_once('-') else { return one(text) };
        let first = one(first)?;
        let last = match last.trim().parse::<u8>() {
            // The short form gives only the last octet.
            Ok(octet) if !first.ipv6 => first.first & !0xff | u128::from(octet),
            _ => one(last).filter(|last| last.ipv6 == first.ipv6)?.first,
        };
        (first.first <= last).then_some(Addresses { last, ..first })
    }
}

impl FromStr for Addresses {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Self::read(text).ok_or_else(|| {
            Error::new(format!("`{text}`"), "not an address or a rising range of them")
                .fix("write it like 198.18.0.1, 198.18.0.1-198.18.0.9 or 2001:db8::/120")
        })
    }
}

/// Consecutive UDP ports: `9` or `1000-1015`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct UdpPorts(pub RangeInclusive<u16>);

impl FromStr for UdpPorts {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (first, last) = text.split_once('-').unwrap_or((text, text));
        match (first.trim().parse(), last.trim().parse()) {
            (Ok(first), Ok(last)) if first <= last => Ok(UdpPorts(first..=last)),
            _ => Err(Error::new(format!("`{text}`"), "not a port or a rising range of them")
                .fix("write it like 9 or 1000-1015")),
        }
    }
}
