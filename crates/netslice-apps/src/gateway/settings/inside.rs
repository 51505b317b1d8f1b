//! Reads what makes a tunnel route-based: its inside addresses, and the networks to protect.

use super::values;
use netslice::graph::Section;
use netslice::wire::Prefix;
use netslice::{Error, Result};
use std::net::IpAddr;

/// The addresses that the two ends have within a tunnel, in one family.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Inside {
    pub address: IpAddr,
    pub subnet: Prefix,
    pub peer: IpAddr,
}

#[derive(Clone)]
pub struct RouteBased {
    pub inside: Vec<Inside>,
    /// The networks that must not be reached in the clear while no route leads into a tunnel.
    pub protected_nets: Vec<Prefix>,
}

fn inside_address(text: &str) -> Result<(IpAddr, Prefix)> {
    let (address, subnet) = values::address(text)?;
    if matches!(address, IpAddr::V6(it) if it.is_unicast_link_local()) {
        return Err(Error::new(address, "a tunnel does not carry link-local IPv6")
            .fix("use a unique local or a global address"));
    }
    Ok((address, subnet))
}

fn protected_net(text: &str) -> Result<Prefix> {
    let net = values::network(text)?;
    if net.bits() == 0 {
        return Err(Error::new(net, "its blackholes would hide a default route into the tunnel")
            .fix("name the far site's own networks"));
    }
    Ok(net)
}

impl RouteBased {
    /// Returns `None` for a tunnel without `inside`.
    pub fn read(section: &mut Section) -> Result<Option<Self>> {
        let addresses = section.list("inside", inside_address)?;
        let peers = section.list("inside_peer", values::parsed::<IpAddr>)?;
        let protected_nets = section.list("protected_nets", protected_net)?;
        if addresses.is_empty() {
            let is_absent = peers.is_empty() && protected_nets.is_empty();
            return if is_absent { Ok(None) } else { Err(section.missing("inside")) };
        } else if protected_nets.is_empty() {
            return Err(section.missing("protected_nets"));
        }
        let mut inside = Vec::new();
        for (address, subnet) in addresses {
            let Some(&peer) = peers.iter().find(|&&peer| peer != address && subnet.contains(peer))
            else {
                let error =
                    Error::new("inside_peer", format!("it has no other address in {subnet}"));
                return Err(
                    section.at_heading(error.fix("give the peer's address within the tunnel"))
                );
            };
            inside.push(Inside { address, subnet, peer });
        }
        Ok(Some(RouteBased { inside, protected_nets }))
    }

    /// The selectors for everything, in each family that has inside addresses.
    pub fn default_selectors(&self) -> Vec<Prefix> {
        let mut all: Vec<_> =
            self.inside.iter().filter_map(|it| Prefix::new(it.address, 0)).collect();
        all.sort();
        all.dedup();
        all
    }

    /// The protected networks and the inside subnets.
    pub fn nets(&self) -> impl Iterator<Item = Prefix> {
        self.protected_nets.iter().copied().chain(self.inside.iter().map(|it| it.subnet))
    }
}
