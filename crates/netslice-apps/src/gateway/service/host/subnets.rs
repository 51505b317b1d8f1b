//! Decides which of the host's subnets it reaches outside the tunnels.
//!
//! Any DHCP server or router advertisement can choose a subnet. So only the subnets that existed at
//! the start are trusted, and a reload does not add to them.

use super::address_set::{AddressSet, is_within};
use super::plan::Devices;
use crate::gateway::settings::Site;
use netslice::kernel::Device;
use netslice::wire::Prefix;

/// RFC 1918, RFC 6598, RFC 2544 and RFC 4193.
const PRIVATE: [&str; 6] =
    ["10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "100.64.0.0/10", "198.18.0.0/15", "fc00::/7"];

fn is_private(subnet: Prefix) -> bool {
    PRIVATE.iter().filter_map(|net| net.parse().ok()).any(|net| is_within(subnet, net))
}

/// No real link is wider than /8, or /32 for IPv6. A wider lease is an attempt to capture the
/// host's traffic.
fn is_plausible(subnet: &Prefix) -> bool {
    subnet.bits() >= if subnet.network().is_ipv4() { 8 } else { 32 }
}

pub fn subnets_of<'a>(
    devices: impl IntoIterator<Item = &'a Device>,
) -> impl Iterator<Item = Prefix> {
    devices.into_iter().flat_map(|device| &device.addresses).map(|(_, subnet)| *subnet)
}

/// The subnets that the host had when the gateway started.
pub struct KnownSubnets {
    wan: Vec<Prefix>,
    inside: Vec<Prefix>,
}

impl KnownSubnets {
    pub fn learn(devices: &Devices) -> Self {
        KnownSubnets {
            wan: subnets_of(&devices.wan).filter(is_plausible).collect(),
            inside: subnets_of(devices.inside()).filter(is_plausible).collect(),
        }
    }

    /// The known subnets that the WAN still has.
    pub fn on_wan(&self, devices: &Devices) -> Vec<Prefix> {
        subnets_of(&devices.wan).filter(|subnet| self.wan.contains(subnet)).collect()
    }

    /// The known subnets that the other devices still have. A later subnet is trusted too if it is
    /// static and private, like a new container bridge's, and lies in no remote network other than
    /// a default route.
    pub fn inside(&self, site: &Site, devices: &Devices) -> Vec<Prefix> {
        let named = AddressSet::of(site.remote_nets().filter(|net| net.bits() > 0));
        let mut trusted = Vec::new();
        for &(address, subnet) in devices.inside().flat_map(|device| &device.addresses) {
            let is_harmless = !devices.leased.contains(&address)
                && is_private(subnet)
                && named.covering(subnet).is_none();
            if is_harmless || self.inside.contains(&subnet) {
                trusted.push(subnet);
            }
        }
        trusted
    }
}
