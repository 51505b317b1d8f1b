//! The host's own addresses.

use crate::Result;
use crate::error::OrExplain;
use crate::sys::netlink::{Address, Netlink};
use std::collections::BTreeSet;
use std::net::IpAddr;

/// Instructions that may go on comparing addresses. The socket filter has to fit the 20 KiB that
/// older kernels allow a socket, twice over while it is swapped.
const BUDGET: usize = 300;

/// The addresses of every device in the namespace, since Linux accepts any of them on any device.
#[derive(Clone, Debug, Default)]
pub struct Host(pub(super) Vec<Address>);

impl Host {
    pub fn read(netlink: &mut Netlink) -> Result<Self> {
        let mut addresses =
            netlink.addresses().or_explain("netlink", "list the host's addresses")?;
        addresses.retain(|address| !address.ip.is_loopback());
        Ok(Host(addresses))
    }

    pub fn addresses_of(&self, device: u32) -> Vec<IpAddr> {
        self.0.iter().filter(|address| address.device == device).map(|address| address.ip).collect()
    }

    pub(super) fn ipv4(&self) -> BTreeSet<u32> {
        self.ipv4_with_prefix().map(|(address, _)| address).collect()
    }

    pub(super) fn broadcasts(&self) -> BTreeSet<u32> {
        let subnets = self.ipv4_with_prefix().filter(|&(_, prefix)| prefix < 31);
        subnets.map(|(address, prefix)| address | u32::MAX >> prefix).collect()
    }

    fn ipv4_with_prefix(&self) -> impl Iterator<Item = (u32, u8)> {
        self.0.iter().filter_map(|address| match address.ip {
            IpAddr::V4(ip) => Some((ip.to_bits(), address.prefix)),
            IpAddr::V6(_) => None,
        })
    }

    pub(super) fn ipv6(&self) -> BTreeSet<u128> {
        let bits = |address: &Address| match address.ip {
            IpAddr::V4(_) => None,
            IpAddr::V6(ip) => Some(ip.to_bits()),
        };
        self.0.iter().filter_map(bits).collect()
    }

    /// Whether the addresses are too many to list, so that the device's MAC has to stand for them.
    pub(super) fn is_crowded(&self) -> bool {
        2 * self.ipv4().len() + self.broadcasts().len() + 8 * self.ipv6().len() > BUDGET
    }

    pub fn note(&self) -> Option<String> {
        self.is_crowded().then(|| {
            format!(
                "the host has {} addresses, too many to list, so it gets all IP traffic to this \
                 device's MAC that is not claimed",
                self.0.len()
            )
        })
    }
}
