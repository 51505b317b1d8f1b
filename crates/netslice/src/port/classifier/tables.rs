//! The addresses and prefixes that the classifier looks up.

use super::Host;
use crate::port::intake::{Destination, Intake, Scope};
use crate::sys::netlink::Link;
use hashbrown::HashMap;
use netslice_wire::Prefix;
use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr};

/// Names one of a classifier's tables.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TableId(pub u16);

impl TableId {
    /// Who a destination address belongs to.
    pub const DESTINATIONS: TableId = TableId(0);
    /// The addresses about which ARP and neighbour solicitations are ours.
    pub const ANSWERED: TableId = TableId(1);

    /// The destinations of the claim with this index.
    pub fn claimed_to(claim: usize) -> Self {
        TableId(2 + 3 * claim as u16)
    }

    /// The sources of the claim with this index.
    pub fn claimed_from(claim: usize) -> Self {
        TableId(3 + 3 * claim as u16)
    }

    /// The set of ports of the claim with this index.
    pub fn claimed_ports(claim: usize) -> Self {
        TableId(4 + 3 * claim as u16)
    }
}

/// What a lookup gives.
pub mod value {
    /// No prefix matches.
    pub const NONE: u32 = 0;
    /// A member of a plain set.
    pub const MEMBER: u32 = 1;
    /// A claimed multicast group.
    pub const GROUP: u32 = 2;
    /// One of the host's addresses.
    pub const HOST: u32 = 3;
    /// The broadcast address of one of the host's subnets.
    pub const BROADCAST: u32 = 4;
    /// Transit traffic that stays with the host.
    pub const LEFT: u32 = 5;
    /// An address that the port answers for.
    pub const ANSWERED: u32 = 6;
    /// An address that a DHCP server may be offering to the host.
    pub const OFFERABLE: u32 = 7;
}

/// All the tables of one classifier. In each, the longest matching prefix counts.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Tables {
    pub entries: HashMap<(TableId, Prefix), u32>,
    /// The prefix lengths that each table has.
    lengths: BTreeSet<(TableId, u8)>,
}

impl Tables {
    pub fn new(intake: &Intake, host: &Host, device: &Link) -> Self {
        let mut tables = Tables::default();
        let answered = || intake.addresses.iter().map(|&address| Prefix::from(address));
        tables.extend(TableId::ANSWERED, answered(), value::MEMBER);
        if intake.scope != Scope::Transit {
            return tables;
        }
        let on_our_taps = host.on_our_taps.iter().map(|&address| Prefix::from(address));
        tables.extend(TableId::ANSWERED, on_our_taps, value::MEMBER);

        // Where two of these sets have the same prefix, the later one wins.
        let destinations = TableId::DESTINATIONS;
        let left: Vec<_> =
            intake.left_to_host.iter().flat_map(|set| set.prefixes().to_vec()).collect();
        let leaves_all = left.iter().any(|prefix| prefix.bits() == 0 && prefix.network().is_ipv4());
        if !intake.only_claims && !leaves_all {
            tables.add_offerable(host, device);
        }
        tables.extend(destinations, left, value::LEFT);
        tables.extend(destinations, answered(), value::ANSWERED);
        tables.extend(destinations, host.broadcasts(), value::BROADCAST);
        tables.extend(destinations, host.unicast(), value::HOST);

        for (index, claim) in intake.claims.iter().enumerate() {
            tables.add_claimed(TableId::claimed_to(index), &claim.to, host);
            if let Some(from) = &claim.from {
                let id = TableId::claimed_from(index);
                tables.extend(id, from.prefixes().iter().copied(), value::MEMBER);
            }
            if let Some(ports) = &claim.port_set {
                let id = TableId::claimed_ports(index);
                tables.extend(id, ports.networks.prefixes().iter().copied(), value::MEMBER);
            }
        }
        tables
    }

    /// Lets DHCP offers reach the host. A kernel that forwards would route a forged offer around
    /// the stage, so it gets offers only while the device lacks an address, and none for the
    /// subnets of its other devices.
    fn add_offerable(&mut self, host: &Host, device: &Link) {
        let id = TableId::DESTINATIONS;
        let anywhere = Prefix::new(Ipv4Addr::UNSPECIFIED.into(), 0);
        let is_lease = |address: &IpAddr| matches!(address, IpAddr::V4(ip) if !ip.is_link_local());
        if !crate::kernel::forwards(&device.name, false) {
            self.extend(id, anywhere, value::OFFERABLE);
        } else if !host.addresses_of(device.index).iter().any(is_lease) {
            self.extend(id, anywhere, value::OFFERABLE);
            self.extend(
                id,
                host.subnets().filter(|subnet| subnet.network().is_ipv4()),
                value::NONE,
            );
        }
    }

    fn add_claimed(&mut self, id: TableId, place: &Destination, host: &Host) {
        match place {
            Destination::Anywhere | Destination::Host => {}
            Destination::AddressOf(device) => {
                let first = host.addresses_of(*device as u32).into_iter().find(IpAddr::is_ipv4);
                self.extend(id, first.map(Prefix::from), value::MEMBER);
            }
            Destination::Within(networks) => {
                for &prefix in networks.prefixes().iter() {
                    let is_group = prefix.network().is_multicast();
                    self.extend(id, [prefix], if is_group { value::GROUP } else { value::MEMBER });
                }
            }
        }
    }

    fn extend(&mut self, id: TableId, prefixes: impl IntoIterator<Item = Prefix>, value: u32) {
        for prefix in prefixes {
            self.entries.insert((id, prefix), value);
            self.lengths.insert((id, prefix.bits()));
        }
    }

    pub fn lookup(&self, id: TableId, address: IpAddr) -> u32 {
        let longest_first = self.lengths.range((id, 0)..=(id, u8::MAX)).rev();
        let mut prefixes = longest_first.filter_map(|&(_, len)| Prefix::new(address, len));
        let found = prefixes.find_map(|prefix| self.entries.get(&(id, prefix)));
        found.copied().unwrap_or(value::NONE)
    }

    /// The entries of one table and family, the longest prefix first.
    pub fn longest_first(&self, id: TableId, ipv6: bool) -> Vec<(Prefix, u32)> {
        let mut entries = Vec::new();
        for (&(table, prefix), &value) in &self.entries {
            if table == id && prefix.network().is_ipv6() == ipv6 {
                entries.push((prefix, value));
            }
        }
        entries.sort_by_key(|&(prefix, _)| (std::cmp::Reverse(prefix.bits()), prefix));
        entries
    }
}
