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
pub struct Host {
    own: Vec<Address>,
    /// Those on our TAP ports, which the stack must not answer for on another device.
    pub(super) behind_us: Vec<IpAddr>,
}

impl Host {
    pub fn read(netlink: &mut Netlink) -> Result<Self> {
        let mut addresses =
            netlink.addresses().or_explain("netlink", "list the host's addresses")?;
        addresses.retain(|address| !address.ip.is_loopback());
        Ok(Host { own: addresses, behind_us: Vec::new() })
    }

    pub fn without(mut self, device: u32) -> Self {
        self.behind_us.extend(self.addresses_of(device));
        self.own.retain(|address| address.device != device);
        self
    }

    pub fn has(&self, ip: IpAddr) -> bool {
        self.own.iter().any(|address| address.ip == ip)
    }

    pub fn addresses_of(&self, device: u32) -> Vec<IpAddr> {
        self.own
            .iter()
            .filter(|address| address.device == device)
            .map(|address| address.ip)
            .collect()
    }

    pub(super) fn of_family(&self, ipv6: bool) -> BTreeSet<IpAddr> {
        self.own.iter().map(|address| address.ip).filter(|ip| ip.is_ipv6() == ipv6).collect()
    }

    pub(super) fn broadcasts(&self) -> BTreeSet<u32> {
        let broadcast = |address: &Address| match address.ip {
            IpAddr::V4(ip) if address.prefix < 31 => {
                Some(ip.to_bits() | u32::MAX >> address.prefix)
            }
            _ => None,
        };
        self.own.iter().filter_map(broadcast).collect()
    }

    /// Whether the addresses are too many to list, so that the device's MAC has to stand for them.
    pub(super) fn is_crowded(&self) -> bool {
        2 * self.of_family(false).len() + self.broadcasts().len() + 8 * self.of_family(true).len()
            > BUDGET
    }

    pub fn note(&self) -> Option<String> {
        self.is_crowded().then(|| {
            format!(
                "the host has {} addresses, too many to list, so it gets all IP traffic to this \
                 device's MAC that is not claimed",
                self.own.len()
            )
        })
    }
}
