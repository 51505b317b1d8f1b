//! The topology for tunnels: two sites, each with a host and a gateway.

use crate::{Line, Namespace, transfer, wait_until};
use std::io;
use std::net::{IpAddr, Ipv6Addr};
use std::time::Duration;

/// Two hosts, each behind a gateway. Between those there is a cable, or a kernel router:
///
/// ```text
///  line.a      gateways[0]       line.middle       gateways[1]      line.b
/// [ eth0 ]───[ lan     wan ]───[ left  right ]───[ wan     lan ]───[ eth0 ]
/// ```
#[derive(Debug)]
pub struct Sites {
    /// The hosts have [`Line::B`] and [`Line::FAR`].
    pub line: Line,
    /// Where the gateways run. The kernel's forwarding is off there.
    pub gateways: [Namespace; 2],
    /// Each gateway's IPv4 and IPv6 address on the WAN.
    pub ends: [[IpAddr; 2]; 2],
}

/// The IPv4 and IPv6 address of a host. Subnets 0 and 256 are the LANs, and 1 and 2 are the WAN.
fn addresses(subnet: u16, host: u8) -> [IpAddr; 2] {
    let [high, low] = subnet.to_be_bytes();
    let ipv6 = Ipv6Addr::new(0x2001, 0xdb8, high.into(), low.into(), 0, 0, 0, host.into());
    [[198, 18 + high, low, host].into(), ipv6.into()]
}

fn assign_addresses(inside: &Namespace, device: &str, subnet: u16, host: u8) -> io::Result<()> {
    let [ipv4, ipv6] = addresses(subnet, host);
    let link_local = Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, host.into());
    inside.add_address(device, ipv4, 24)?;
    inside.add_address(device, ipv6, 64)?;
    inside.add_address(device, link_local.into(), 64)
}

fn add_default_routes(inside: &Namespace, subnet: u16, host: u8) -> io::Result<()> {
    let [ipv4, ipv6] = addresses(subnet, host);
    inside.add_default_route(ipv4)?;
    inside.add_default_route(ipv6)
}

impl Sites {
    /// Each LAN's networks.
    pub const NETS: [[&str; 2]; 2] =
        [["198.18.0.0/24", "2001:db8::/64"], ["198.19.0.0/24", "2001:db8:1::/64"]];

    /// Sites whose gateways one veth pair joins. Every device has `queues` queues.
    pub fn cabled(queues: u32) -> io::Result<Self> {
        let sites = Self::without_wan(queues, 1)?;
        sites.gateways[0].veth("wan", &sites.gateways[1], "wan", queues)?;
        assign_addresses(&sites.gateways[0], "wan", 1, 1)?;
        assign_addresses(&sites.gateways[1], "wan", 1, 2)?;
        Ok(sites)
    }

    /// Sites whose gateways are in one subnet. The caller bridges `left` and `right` to join them.
    pub fn bridged(queues: u32) -> io::Result<Self> {
        let sites = Self::without_wan(queues, 1)?;
        for ((gateway, device), host) in sites.gateways.iter().zip(["left", "right"]).zip(1..) {
            sites.line.middle.veth(device, gateway, "wan", queues)?;
            assign_addresses(gateway, "wan", 1, host)?;
        }
        Ok(sites)
    }

    /// Like [`bridged`](Self::bridged), but the kernel routes where the gateways would be.
    pub fn without_gateways() -> io::Result<Self> {
        let sites = Self::bridged(1)?;
        for (router, other) in sites.gateways.iter().zip([2, 1]) {
            add_default_routes(router, 1, other)?;
            router.sysctl("ipv4/ip_forward", "1")?;
        }
        Ok(sites)
    }

    /// Sites with a kernel router between their gateways.
    pub fn routed(queues: u32) -> io::Result<Self> {
        let sites = Self::without_wan(queues, 2)?;
        let router = &sites.line.middle;
        for ((gateway, device), subnet) in sites.gateways.iter().zip(["left", "right"]).zip(1..) {
            router.veth(device, gateway, "wan", queues)?;
            assign_addresses(router, device, subnet, 254)?;
            assign_addresses(gateway, "wan", subnet, subnet as u8)?;
            add_default_routes(gateway, subnet, 254)?;
        }
        router.sysctl("ipv4/ip_forward", "1")?;
        router.sysctl("ipv6/conf/all/forwarding", "1")?;
        Ok(sites)
    }

    /// Waits until a datagram has gone from one host to the other and back.
    pub fn await_connectivity(&self) -> io::Result<()> {
        wait_until("the tunnel", || self.ping().is_ok())
    }

    fn ping(&self) -> io::Result<Duration> {
        let hosts = [(&self.line.a, Line::B[0]), (&self.line.b, Line::FAR[0])];
        let sockets = transfer::udp_pair(hosts)?;
        for socket in &sockets {
            socket.set_read_timeout(Some(Duration::from_millis(500)))?;
        }
        transfer::round_trip(&sockets, 0)
    }

    /// Both LANs, and no WAN yet.
    fn without_wan(queues: u32, far_subnet: u16) -> io::Result<Self> {
        let line = Line { a: Namespace::new()?, middle: Namespace::new()?, b: Namespace::new()? };
        let gateways = [Namespace::new()?, Namespace::new()?];
        for ((gateway, host), subnet) in gateways.iter().zip([&line.a, &line.b]).zip([0, 256]) {
            gateway.veth("lan", host, "eth0", queues)?;
            assign_addresses(gateway, "lan", subnet, 1)?;
            assign_addresses(host, "eth0", subnet, 2)?;
            add_default_routes(host, subnet, 1)?;
        }
        Ok(Sites { line, gateways, ends: [addresses(1, 1), addresses(far_subnet, 2)] })
    }

    /// The lines of a `[[tunnel]]` that say where it goes. The outer `family` is 0 for IPv4, 1 for IPv6.
    pub fn tunnel(&self, side: usize, family: usize) -> String {
        let local = Self::NETS[side];
        let remote = Self::NETS[1 - side];
        let peer = self.ends[1 - side][family];
        format!("remote = \"{peer}\"\nlocal_nets = {local:?}\nremote_nets = {remote:?}\n")
    }
}
