//! The topology of most tests: two hosts with a forwarder between them.

use crate::Namespace;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

/// Three namespaces in a row, with default offloads:
///
/// ```text
///     a                middle                 b
///  [ eth0 ]──────[ left      right ]──────[ eth0 ]
/// ```
#[derive(Debug)]
pub struct Line {
    /// The host on the left.
    pub a: Namespace,
    /// Where the forwarder runs.
    pub middle: Namespace,
    /// The host on the right.
    pub b: Namespace,
}

impl Line {
    /// The addresses that [`address_hosts`](Self::address_hosts) gives to `a`.
    pub const A: [IpAddr; 2] = Self::addresses(1);
    /// The addresses that it gives to `b`.
    pub const B: [IpAddr; 2] = Self::addresses(2);

    /// The IPv4 and the IPv6 address of host number `host` on the line.
    pub const fn addresses(host: u8) -> [IpAddr; 2] {
        let ipv6 = Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, host as u16);
        [IpAddr::V4(Ipv4Addr::new(198, 18, 0, host)), IpAddr::V6(ipv6)]
    }

    /// A line with one queue on each device.
    pub fn new() -> io::Result<Self> {
        Self::with_queues(1, 1)
    }

    /// A line with that many queues on the left and on the right pair.
    pub fn with_queues(left: u32, right: u32) -> io::Result<Self> {
        let line = Line { a: Namespace::new()?, middle: Namespace::new()?, b: Namespace::new()? };
        line.middle.veth("left", &line.a, "eth0", left)?;
        line.middle.veth("right", &line.b, "eth0", right)?;
        Ok(line)
    }

    /// The addresses that [`address_subnets`](Self::address_subnets) gives to `b`.
    pub const FAR: [IpAddr; 2] = [
        IpAddr::V4(Ipv4Addr::new(198, 19, 0, 2)),
        IpAddr::V6(Ipv6Addr::new(0x2001, 0xdb8, 1, 0, 0, 0, 0, 2)),
    ];

    /// Gives each side a subnet of both families, with `middle` as its default router at address 1.
    /// `a` has [`B`](Self::B)'s addresses, and `b` has [`FAR`](Self::FAR). This runs `ip`.
    pub fn address_subnets(self) -> io::Result<Self> {
        for (host, device, ipv4, ipv6) in [
            (&self.a, "left", "198.18.0.", "2001:db8::"),
            (&self.b, "right", "198.19.0.", "2001:db8:1::"),
        ] {
            // Neighbour discovery for a forwarded packet is sent from a link-local address.
            self.middle.output(&format!("ip address add fe80::1/64 nodad dev {device}"))?;
            for (subnet, suffix) in [(ipv4, "/24"), (ipv6, "/64 nodad")] {
                self.middle.output(&format!("ip address add {subnet}1{suffix} dev {device}"))?;
                host.output(&format!("ip address add {subnet}2{suffix} dev eth0"))?;
                host.output(&format!("ip route add default via {subnet}1"))?;
            }
        }
        Ok(self)
    }

    /// Puts both hosts in one subnet of each family that the kernel has.
    pub fn address_hosts(self) -> io::Result<Self> {
        for (host, [ipv4, ipv6]) in [(&self.a, Self::A), (&self.b, Self::B)] {
            host.add_address("eth0", ipv4, 24)?;
            if host.proc_net("if_inet6").is_ok() {
                host.add_address("eth0", ipv6, 64)?;
            }
        }
        Ok(self)
    }
}
