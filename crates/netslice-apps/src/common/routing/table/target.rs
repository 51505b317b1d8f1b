//! What routes lead to: next hops, interfaces and neighbours.

use super::trie::{Trie, aligned};
use hashbrown::{HashMap, HashSet};
use netslice::wire::{Mac, Prefix};
use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;

/// One next hop of a route: a port, and the gateway on it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Way {
    /// The stage's output.
    pub port: usize,
    /// `None` where the destination is on the link.
    pub gateway: Option<IpAddr>,
    /// This next hop's share of the flows in a multipath (ECMP) route.
    pub weight: u16,
    /// The route's own MTU, which counts if it is below the port's.
    pub mtu: Option<usize>,
}

impl Way {
    /// A next hop out of `port`, to `gateway` or else straight to the destination.
    pub fn new(port: usize, gateway: Option<IpAddr>) -> Self {
        Way { port, gateway, weight: 1, mtu: None }
    }
}

/// What a route does with a packet.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Target {
    /// Sends it to one of these next hops, chosen by a flow hash. With none, there is no route.
    Via(Vec<Way>),
    /// Drops it in silence.
    Blackhole,
    /// Drops it, and says that the destination is unreachable.
    Unreachable,
    /// Drops it, and says that this is forbidden.
    Prohibit,
    /// Drops it, since it is addressed to the host.
    Host,
    /// Hands it back to the kernel, or else drops it, since it would leave by a device that is not
    /// one of the ports.
    Elsewhere,
    /// Ends the lookup in this table, as if there were no route.
    Throw,
}

/// What the router knows of one of its ports.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Interface {
    /// The port's name on the command line.
    pub name: String,
    /// Without a MAC address, the port accepts frames to any unicast address.
    pub mac: Option<Mac>,
    /// The longest IP packet that the port sends.
    pub mtu: usize,
    /// The port's addresses, each with its subnet.
    pub addresses: Vec<(IpAddr, Prefix)>,
    /// The ifindex of the kernel's device, which resolves the port's neighbours.
    pub device: Option<u32>,
    /// The MAC addresses of the macvlans on that device, which the port accepts too.
    pub aliases: Vec<Mac>,
    /// The routing table of the VRF that the device belongs to.
    pub vrf_table: Option<u32>,
}

impl Interface {
    /// An interface without a device or an address.
    pub fn new(name: &str, mac: Option<Mac>, mtu: usize) -> Self {
        Interface {
            name: name.into(),
            mac,
            mtu,
            addresses: Vec::new(),
            device: None,
            aliases: Vec::new(),
            vrf_table: None,
        }
    }

    /// The destination and source MAC of a frame to `destination`.
    pub(crate) fn header_to(&self, destination: Mac) -> [u8; 12] {
        let mut header = [0; 12];
        header[..6].copy_from_slice(&destination.0);
        header[6..].copy_from_slice(&self.mac.unwrap_or(DEFAULT_SOURCE).0);
        header
    }
}

/// The source of frames from a port without a MAC address.
const DEFAULT_SOURCE: Mac = Mac([2, 0, 0, 0, 0, 1]);

/// A neighbour's port and address.
pub type NeighbourKey = (usize, IpAddr);

/// An entry of the ARP or neighbour discovery cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Neighbour {
    pub mac: Mac,
    /// The kernel has to confirm it again (`NUD_STALE`).
    pub stale: bool,
    /// It came from a route file or from the program, so the kernel's updates do not change it.
    pub permanent: bool,
}

/// The precomputed Ethernet rewrite of a target with a single, resolved gateway.
///
/// Any other target has an MTU of zero here, which sends its packets to the slow path.
#[derive(Clone, Copy, Debug, Default)]
pub struct Adjacency {
    pub header: [u8; 12],
    pub port: u16,
    pub mtu: u16,
}

/// All of the FIB but the prefixes. It is small, so each change publishes a whole new one.
#[derive(Default)]
pub struct Snapshot {
    pub version: u64,
    /// Indexed by the number that a lookup gives.
    pub targets: Vec<Arc<Target>>,
    /// Indexed like `targets`.
    pub adjacencies: Vec<Adjacency>,
    pub neighbours: HashMap<NeighbourKey, Neighbour>,
    /// The neighbours that IPv4 multipath routes avoid, since they have not answered.
    pub unresolved: HashSet<NeighbourKey>,
    pub interfaces: Vec<Interface>,
    /// Addresses of the host's other devices.
    pub other_addresses: Vec<IpAddr>,
    /// The IPv4 and the IPv6 prefixes of each table but the main one, by its number.
    pub other_tables: BTreeMap<u32, [Arc<Trie>; 2]>,
    /// Whether the kernel has more tables than those.
    pub lacks_tables: bool,
}

#[inline]
pub fn is_link_local(address: IpAddr) -> bool {
    matches!(address, IpAddr::V6(address) if address.is_unicast_link_local())
}

impl Snapshot {
    #[inline]
    pub fn target(&self, number: u32) -> Option<&Target> {
        self.targets.get(number as usize).map(|target| &**target)
    }

    /// Empty unless the target forwards.
    #[inline]
    pub fn next_hops(&self, number: u32) -> &[Way] {
        match self.target(number) {
            Some(Target::Via(hops)) => hops,
            _ => &[],
        }
    }

    /// A target's number and its prefix's length, from a table other than the main one.
    pub fn lookup_in(&self, table: u32, address: IpAddr) -> Option<(u32, u32)> {
        let tries = self.other_tables.get(&table)?;
        Some(tries[usize::from(address.is_ipv6())].lookup_with_len(aligned(address)))
    }

    pub fn adjacency(&self, target: &Target) -> Option<Adjacency> {
        let Target::Via(hops) = target else { return None };
        let [hop] = hops[..] else { return None };
        let interface = self.interfaces.get(hop.port)?;
        let neighbour = self.neighbours.get(&(hop.port, hop.gateway?))?;
        // The slow path asks the kernel to confirm a stale neighbour.
        if neighbour.stale {
            return None;
        }
        let mtu = interface.mtu.min(hop.mtu.unwrap_or(usize::MAX)).min(0xffff) as u16;
        Some(Adjacency { header: interface.header_to(neighbour.mac), port: hop.port as u16, mtu })
    }

    /// Selects our source address for a packet to `peer` that leaves by `hop`.
    ///
    /// The port's address in the next hop's subnet is best, then any of the port's, then any of
    /// another port's, and last one of another device's.
    pub fn source_address(&self, hop: &Way, peer: IpAddr) -> Option<IpAddr> {
        let next = hop.gateway.unwrap_or(peer);
        let of_port = &self.interfaces.get(hop.port)?.addresses;
        let in_subnet = of_port.iter().filter(|(_, subnet)| subnet.contains(next));
        let of_any_port = self.interfaces.iter().flat_map(|other| &other.addresses);
        let of_ports = in_subnet.chain(of_port).chain(of_any_port).map(|(own, _)| own);
        of_ports.chain(&self.other_addresses).copied().find(|&own| {
            own.is_ipv4() == peer.is_ipv4() && is_link_local(own) == is_link_local(peer)
        })
    }
}
