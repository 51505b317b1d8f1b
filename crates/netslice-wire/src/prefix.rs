//! IP prefixes.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::{fmt, str::FromStr};

/// The addresses that start with some bits, written like `198.18.0.0/15` or `2001:db8::/32`.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Prefix {
    network: IpAddr,
    len: u8,
}

fn width(address: IpAddr) -> u8 {
    if address.is_ipv6() { 128 } else { 32 }
}

impl Prefix {
    /// The first `len` bits of `address`, or `None` if it has fewer.
    pub fn new(address: IpAddr, len: u8) -> Option<Self> {
        let host_bits = u32::from(width(address).checked_sub(len)?);
        let network = match address {
            IpAddr::V4(address) => {
                Ipv4Addr::from(address.to_bits() & u32::MAX.checked_shl(host_bits).unwrap_or(0))
                    .into()
            }
            IpAddr::V6(address) => {
                Ipv6Addr::from(address.to_bits() & u128::MAX.checked_shl(host_bits).unwrap_or(0))
                    .into()
            }
        };
        Some(Prefix { network, len })
    }

    /// The first address of the prefix.
    pub fn network(self) -> IpAddr {
        self.network
    }

    /// The prefix length.
    pub fn bits(self) -> u8 {
        self.len
    }

    /// Whether `address` lies within the prefix.
    pub fn contains(self, address: IpAddr) -> bool {
        Prefix::new(address, self.len) == Some(self)
    }
}

/// A host prefix, which holds that address alone.
impl From<IpAddr> for Prefix {
    fn from(network: IpAddr) -> Self {
        Prefix { network, len: width(network) }
    }
}

/// Text that is not a prefix.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct InvalidPrefix;

impl fmt::Display for InvalidPrefix {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("expected an address or a prefix, such as 198.18.0.0/24")
    }
}

impl std::error::Error for InvalidPrefix {}

/// An address without a length is a host prefix. Bits beyond the length are ignored.
impl FromStr for Prefix {
    type Err = InvalidPrefix;

    fn from_str(text: &str) -> Result<Self, InvalidPrefix> {
        let (address, len) =
            text.split_once('/').map_or((text, None), |(address, len)| (address, Some(len)));
        let address = address.trim().parse().map_err(|_| InvalidPrefix)?;
        let len = len.map_or(Some(width(address)), |len| len.trim().parse().ok());
        len.and_then(|len| Prefix::new(address, len)).ok_or(InvalidPrefix)
    }
}

impl fmt::Display for Prefix {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}/{}", self.network, self.len)
    }
}

impl fmt::Debug for Prefix {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, out)
    }
}
