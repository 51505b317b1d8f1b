//! The host's policy for the packets that it forwards: its firewalls, policy routing, IPsec and VRFs.
//!
//! Frames that a port takes bypass all of that. So a stage that forwards has to know whether the
//! kernel would have dropped them, changed them or routed them differently.
//!
//! ```no_run
//! use netslice::kernel::policy::{Policy, Transit};
//!
//! let transit = Transit::between(&[2, 3]);
//! if let Some(rule) = Policy::read()?.first_that_applies(&transit) {
//!     println!("{rule} could apply");
//! }
//! # Ok::<(), netslice::Error>(())
//! ```

mod firewall;
mod ipsec;
mod iptables;
mod monitor;
mod nftables;
mod rules;

pub use firewall::{
    Chain, DevicePattern, Expression, Family, Hook, Rule, Side, Step, Table, Verdict,
};
pub use ipsec::{IpsecDirection, IpsecPolicy};
pub use monitor::{PolicyEvent, PolicyMonitor, PolicyMonitorGuard};
pub use rules::{RoutingRule, RuleAction};

use crate::base::error::OrExplain;
use crate::sys::errno;
use crate::sys::netlink::{Address, Link, Netlink, malformed};
use crate::{Error, Result};
use netslice_wire::Prefix;
use std::io;

/// The traffic that a stage forwards.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Transit {
    /// The indices of the devices that the traffic arrives on and leaves by, in every combination.
    pub devices: Vec<u32>,
    /// The devices whose frames also reach the host's stack.
    pub seen_by_host: Vec<u32>,
    /// Whether the traffic also uses ports that have no kernel device.
    pub has_other_ports: bool,
    /// Whether some packets leave with one of the host's addresses as their source, as through a
    /// NAT.
    pub uses_host_addresses: bool,
}

impl Transit {
    /// Plain routing between the devices with these indices.
    pub fn between(devices: &[u32]) -> Self {
        Transit { devices: devices.into(), ..Self::default() }
    }
}

/// The policy of a network namespace at one moment.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Policy {
    /// The tables of nftables, which include those of iptables-nft. Those that are dormant, or that
    /// see only the host's own traffic, are left out.
    pub nftables: Vec<Table>,
    /// The tables of legacy iptables and ip6tables.
    pub iptables: Vec<Table>,
    /// The rules of `ip rule`, in their order within each family.
    pub routing_rules: Vec<RoutingRule>,
    /// The policies of `ip xfrm policy`, including default policies that block.
    pub ipsec: Vec<IpsecPolicy>,
    links: Vec<Link>,
    addresses: Vec<Address>,
}

impl Policy {
    /// Reads the policy of the calling thread's network namespace, which needs `CAP_NET_ADMIN`.
    pub fn read() -> Result<Self> {
        Self::read_chains(Hook::sees_transit)
    }

    /// Like [`read`](Self::read), without the chains that a [`Mirror`](super::nftables::Mirror) has.
    /// Of nftables, that leaves those on the ingress and egress hooks.
    pub fn read_unmirrored() -> Result<Self> {
        Self::read_chains(|hook| matches!(hook, Hook::Ingress(_) | Hook::Egress(_)))
    }

    fn read_chains(is_wanted: fn(&Hook) -> bool) -> Result<Self> {
        let mut netlink = Netlink::open().or_explain("netlink", "open a socket")?;
        let addresses = netlink.addresses().or_explain("netlink", "list the addresses")?;
        Ok(Policy {
            nftables: nftables::read(is_wanted).map_err(|error| unreadable("nftables", &error))?,
            iptables: iptables::read().map_err(|error| unreadable("legacy iptables", &error))?,
            routing_rules: rules::read(&mut netlink).or_explain("netlink", "list the rules")?,
            ipsec: ipsec::read().map_err(|error| unreadable("IPsec policies", &error))?,
            links: netlink.links().or_explain("netlink", "list the devices")?,
            addresses,
        })
    }

    /// Describes a rule that could drop or change some of `transit`, or route it differently from
    /// the main table. A rule counts unless it certainly does not apply.
    pub fn first_that_applies(&self, transit: &Transit) -> Option<String> {
        self.unsuitable_device(transit)
            .or_else(|| self.firewall_rule(transit))
            .or_else(|| self.routing_policy(transit))
    }

    /// Describes a device of `transit` whose frames the kernel would not route, or would route too.
    pub fn unsuitable_device(&self, transit: &Transit) -> Option<String> {
        let outside_vrfs = |device: &Link| self.membership_of(device, false);
        let devices = self.devices_of(transit);
        let member = devices.iter().copied().find_map(outside_vrfs);
        member.or_else(|| devices.iter().find_map(|device| forwarding_on(device, transit)))
    }

    /// Describes a rule of nftables or iptables that could drop or change some of `transit`.
    pub fn firewall_rule(&self, transit: &Transit) -> Option<String> {
        let devices = self.devices_of(transit);
        let is_host_table = |table: &&Table| !table.name.starts_with(super::GATEWAY_TABLES);
        let mut tables = self.nftables.iter().filter(is_host_table).chain(&self.iptables);
        tables.find_map(|table| table.first_that_applies(&devices, transit))
    }

    /// Describes a VRF, an IPsec policy or a policy rule that could keep some of `transit` from
    /// following the main table.
    pub fn routing_policy(&self, transit: &Transit) -> Option<String> {
        let devices = self.devices_of(transit);
        if devices.is_empty() {
            return None;
        }
        let is_foreign =
            |source: Prefix| transit.uses_host_addresses || !self.is_host_address(source);
        let vrf = devices.iter().find_map(|device| self.membership_of(device, true));
        vrf.or_else(|| ipsec::first_that_applies(&self.ipsec, transit, is_foreign))
            .or_else(|| rules::first_that_applies(&self.routing_rules, &devices, is_foreign))
    }

    /// The IPsec policies that could protect or block some of `transit`.
    pub fn ipsec_for(&self, transit: &Transit) -> impl Iterator<Item = &IpsecPolicy> {
        let uses_host_addresses = transit.uses_host_addresses;
        let is_foreign = move |source| uses_host_addresses || !self.is_host_address(source);
        self.ipsec.iter().filter(move |policy| policy.applies(transit, is_foreign))
    }

    /// All devices of the host.
    pub fn devices(&self) -> Vec<super::Device> {
        self.links.iter().map(|link| super::Device::of(link.clone(), &self.addresses)).collect()
    }

    fn devices_of(&self, transit: &Transit) -> Vec<&Link> {
        self.links.iter().filter(|link| transit.devices.contains(&link.index)).collect()
    }

    /// Whether `prefix` is exactly one of the host's addresses, which no routed packet has as its
    /// source.
    fn is_host_address(&self, prefix: Prefix) -> bool {
        self.addresses.iter().any(|address| prefix == address.ip.into())
    }

    /// Describes the VRF that a device belongs to, or else its bridge or bond. The kernel hands a
    /// member's frames to that master, whose rules and routes then apply.
    fn membership_of(&self, device: &Link, of_vrf: bool) -> Option<String> {
        let master = self.links.iter().find(|link| Some(link.index) == device.master)?;
        let kind = match (master.kind.as_deref(), of_vrf) {
            (Some("vrf"), true) => "VRF",
            (Some("vrf"), false) | (_, true) => return None,
            (kind, false) => kind.unwrap_or("device"),
        };
        Some(format!("the {kind} {}, which {} belongs to,", master.name, device.name))
    }
}

/// Describes the kernel's forwarding on a device whose frames the host also gets. The kernel would
/// forward a second copy of each packet, which a NAT would not have translated.
fn forwarding_on(device: &Link, transit: &Transit) -> Option<String> {
    let forwards = || [false, true].into_iter().any(|ipv6| super::forwards(&device.name, ipv6));
    (transit.seen_by_host.contains(&device.index) && forwards()).then(|| {
        format!(
            "the kernel's forwarding on {}, whose frames only XDP or TCX could hide,",
            device.name
        )
    })
}

pub(super) fn unreadable(what: &str, error: &io::Error) -> Error {
    let failure = Error::io("the host's policy", format!("read its {what}"), error);
    match errno(error) {
        libc::EPERM | libc::EACCES => failure.fix("grant CAP_NET_ADMIN"),
        _ => failure,
    }
}

/// The first `len` bits of an address of that family. Without an address, they are zero.
fn prefix(address: Option<&[u8]>, ipv6: bool, len: u8) -> Option<Prefix> {
    let address = address.unwrap_or(&[0; 16]);
    if ipv6 {
        Prefix::new((*address.first_chunk::<16>()?).into(), len)
    } else {
        Prefix::new((*address.first_chunk::<4>()?).into(), len)
    }
}

/// A NUL-terminated name, which may also fill its whole field.
fn text(bytes: &[u8]) -> String {
    let name = bytes.split(|&byte| byte == 0).next().unwrap_or_default();
    String::from_utf8_lossy(name).into_owned()
}

/// The number at `offset` of a C structure.
fn word_at(bytes: &[u8], offset: usize) -> Option<u32> {
    Some(u32::from_ne_bytes(*bytes.get(offset..)?.first_chunk()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_device_is_in_the_vrf_of_its_master() {
        let link = |index, name: &str, kind: &str, master| Link {
            index,
            name: name.into(),
            kind: Some(kind.into()),
            master,
            ..Link::default()
        };
        let links = vec![
            link(2, "red", "vrf", None),
            link(4, "eth0", "veth", Some(2)),
            link(5, "eth1", "veth", None),
        ];
        let policy = Policy { links, ..Policy::default() };
        let found = policy.first_that_applies(&Transit::between(&[5, 4]));
        assert_eq!(found.unwrap(), "the VRF red, which eth0 belongs to,");
        assert_eq!(policy.first_that_applies(&Transit::between(&[5])), None);
    }
}
