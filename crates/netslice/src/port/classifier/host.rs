//! The host's own addresses.

use crate::Result;
use crate::base::error::OrExplain;
use crate::sys::netlink::{Address, LocalRoute, Netlink};
use netslice_wire::Prefix;
use std::net::{IpAddr, Ipv4Addr};

/// The addresses of every device in the namespace, since Linux accepts any of them on any device.
#[derive(Clone, Debug, Default)]
pub struct Host {
    own: Vec<Address>,
    /// The local routing table, which also has anycast addresses and whole prefixes.
    routes: Vec<LocalRoute>,
    /// The addresses on our TAP ports, which the stack must not answer for on another device.
    pub(super) on_our_taps: Vec<IpAddr>,
}

impl Host {
    pub fn read(netlink: &mut Netlink) -> Result<Self> {
        let mut own = netlink.addresses().or_explain("netlink", "list the host's addresses")?;
        own.retain(|address| !address.ip.is_loopback());
        let mut routes = Netlink::local_routes().or_explain("netlink", "list the local routes")?;
        routes.retain(|route| !route.prefix.network().is_loopback());
        Ok(Host { own, routes, on_our_taps: Vec::new() })
    }

    /// Stops counting the addresses of `device`, one of our TAPs, as the host's.
    pub fn without(mut self, device: u32) -> Self {
        self.on_our_taps.extend(self.addresses_of(device));
        self.own.retain(|address| address.device != device);
        self.routes.retain(|route| route.device != device);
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

    /// The destinations that the stack delivers to its own sockets.
    pub(super) fn unicast(&self) -> impl Iterator<Item = Prefix> {
        let routes = self.routes.iter().filter(|route| !route.is_broadcast);
        let addresses = self.own.iter().map(|address| address.ip.into());
        routes.map(|route| route.prefix).chain(addresses)
    }

    pub(super) fn subnets(&self) -> impl Iterator<Item = Prefix> {
        self.own.iter().filter_map(|address| Prefix::new(address.ip, address.prefix))
    }

    /// The broadcast addresses of the host's IPv4 subnets. A device that is down has no routes for
    /// them, so they are also computed.
    pub(super) fn broadcasts(&self) -> impl Iterator<Item = Prefix> {
        let of_subnet = |address: &Address| match address.ip {
            IpAddr::V4(ip) if address.prefix < 31 => {
                let last = Ipv4Addr::from(ip.to_bits() | u32::MAX >> address.prefix);
                Some(IpAddr::from(last).into())
            }
            _ => None,
        };
        let routes = self.routes.iter().filter(|route| route.is_broadcast);
        routes.map(|route| route.prefix).chain(self.own.iter().filter_map(of_subnet))
    }
}
