//! IP prefixes of either version, as numbers.

use std::net::IpAddr;

/// A prefix in the form that arithmetic on addresses needs. IPv4 is in the low 32 bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NumericPrefix {
    pub network: u128,
    pub host_mask: u128,
    pub ipv6: bool,
}

pub fn bits(address: IpAddr) -> u128 {
    match address {
        IpAddr::V4(address) => address.to_bits().into(),
        IpAddr::V6(address) => address.to_bits(),
    }
}

impl NumericPrefix {
    pub fn read(text: &str) -> Option<Self> {
        let prefix: netslice::wire::Prefix = text.parse().ok()?;
        let ipv6 = prefix.network().is_ipv6();
        let host_mask = u128::MAX.checked_shr(u32::from(prefix.bits()) + if ipv6 { 0 } else { 96 });
        Some(NumericPrefix {
            network: bits(prefix.network()),
            host_mask: host_mask.unwrap_or(0),
            ipv6,
        })
    }

    pub fn contains(self, address: IpAddr) -> bool {
        address.is_ipv6() == self.ipv6 && bits(address) & !self.host_mask == self.network
    }
}
