//! What routes lead to, and the view of that which the data path reads.

use hashbrown::HashMap;
use netslice::wire::{Mac, Prefix};
use std::net::IpAddr;
use std::sync::Arc;

/// One way out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Way {
    /// The output.
    pub port: usize,
    /// `None` where the destination is on the link.
    pub gateway: Option<IpAddr>,
    /// Its share of the flows, where there are several ways.
    pub weight: u16,
    /// An MTU below the port's.
    pub mtu: Option<usize>,
}

impl Way {
    /// Out of `port`, to `gateway` or else straight to the destination.
    pub fn new(port: usize, gateway: Option<IpAddr>) -> Self {
        Way { port, gateway, weight: 1, mtu: None }
    }
}

/// What a route does with a packet.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Target {
    /// Sends it by one of these ways, chosen by its flow. With none, there is no route.
    Via(Vec<Way>),
    /// Drops it in silence.
    Blackhole,
    /// Drops it, and says that the destination is unreachable.
    Unreachable,
    /// Drops it, and says that this is forbidden.
    Prohibit,
    /// It is for the host, so it is not ours to forward.
    Host,
    /// It would leave by a device that is not one of the ports.
    Elsewhere,
}

/// What the router knows of one of its ports.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Interface {
    /// Its name on the command line.
    pub name: String,
    /// With none, it takes frames to any station.
    pub mac: Option<Mac>,
    /// Its MTU.
    pub mtu: usize,
    /// Its addresses, each with its subnet.
    pub addresses: Vec<(IpAddr, Prefix)>,
    /// The kernel's device, which finds its neighbours.
    pub device: Option<u32>,
}

impl Interface {
    /// One without a device or an address.
    pub fn new(name: &str, mac: Option<Mac>, mtu: usize) -> Self {
        Interface { name: name.into(), mac, mtu, addresses: Vec::new(), device: None }
    }

    /// The first twelve bytes of a frame to `station`.
    pub(super) fn header_to(&self, station: Mac) -> [u8; 12] {
        let mut header = [2, 0, 0, 0, 0, 0, 2, 0, 0, 0, 0, 1];
        header[..6].copy_from_slice(&station.0);
        self.mac.inspect(|mac| header[6..].copy_from_slice(&mac.0));
        header
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Neighbour {
    pub mac: Mac,
    pub stale: bool,
    /// From a file or a call, so the kernel's news does not change it.
    pub fixed: bool,
}

/// A target with one gateway that is known. For any other, the MTU is zero.
#[derive(Clone, Copy, Debug, Default)]
pub struct Shortcut {
    pub header: [u8; 12],
    pub port: u16,
    pub mtu: u16,
}

/// Everything but the prefixes. It is small, and is replaced whole.
#[derive(Debug, Default)]
pub struct Snapshot {
    pub version: u64,
    /// These two are indexed by the tries' values.
    pub targets: Vec<Arc<Target>>,
    pub shortcuts: Vec<Shortcut>,
    pub neighbours: HashMap<(usize, IpAddr), Neighbour>,
    pub interfaces: Vec<Interface>,
    /// Addresses of the host's other devices.
    pub other_addresses: Vec<IpAddr>,
}

impl Snapshot {
    pub fn shortcut(&self, target: &Target) -> Option<Shortcut> {
        let Target::Via(ways) = target else { return None };
        let [way] = ways[..] else { return None };
        let interface = self.interfaces.get(way.port)?;
        let neighbour = self.neighbours.get(&(way.port, way.gateway?))?;
        let mtu = interface.mtu.min(way.mtu.unwrap_or(usize::MAX)).min(0xffff) as u16;
        (!neighbour.stale).then(|| Shortcut {
            header: interface.header_to(neighbour.mac),
            port: way.port as u16,
            mtu,
        })
    }

    /// Our address for talking to `peer` through `port`, whose next hop is `next`.
    pub fn source(&self, port: usize, next: IpAddr, peer: IpAddr) -> Option<IpAddr> {
        let is_link_local = |address: IpAddr| matches!(address, IpAddr::V6(address) if address.is_unicast_link_local());
        let fits = |own: &IpAddr| {
            own.is_ipv4() == peer.is_ipv4() && is_link_local(*own) == is_link_local(peer)
        };
        let own = &self.interfaces.get(port)?.addresses;
        let near = own.iter().filter(|(_, subnet)| subnet.contains(next));
        let all = near.chain(own).chain(self.interfaces.iter().flat_map(|other| &other.addresses));
        all.map(|(own, _)| own).chain(&self.other_addresses).copied().find(fits)
    }
}
