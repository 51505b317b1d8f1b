//! IP prefixes of either version, as numbers.

use std::net::IpAddr;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Prefix {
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

impl Prefix {
    pub fn read(text: &str) -> Option<Self> {
        let (address, len) =
            text.split_once('/').map_or((text, None), |(address, len)| (address, Some(len)));
        let address: IpAddr = address.trim().parse().ok()?;
        let width: u32 = if address.is_ipv6() { 128 } else { 32 };
        let host_bits =
            width.checked_sub(len.map_or(Some(width), |len| len.trim().parse().ok())?)?;
        let host_mask = u128::MAX.checked_shr(128 - host_bits).unwrap_or(0);
        Some(Prefix { network: bits(address) & !host_mask, host_mask, ipv6: address.is_ipv6() })
    }

    pub fn contains(self, address: IpAddr) -> bool {
        address.is_ipv6() == self.ipv6 && bits(address) & !self.host_mask == self.network
    }
}
