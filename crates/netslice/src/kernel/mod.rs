//! The kernel's devices, addresses, routes and neighbours, for stages that are configured with the
//! tools that Linux has. It is for a control thread: every call here makes system calls.

mod edit;
mod namespace;
mod parse;
pub mod policy;

pub use edit::*;
pub use namespace::Namespace;

use crate::Result;
use crate::base::error::OrExplain;
use crate::sys::local;
use crate::sys::netlink::{Netlink, Subscription};
use crate::sys::tap::Tap;
use netslice_wire::{Mac, Prefix};
use rustix::event::PollFlags;
use std::io::{PipeReader, PipeWriter};
use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::os::fd::AsFd;
use std::time::Duration;

/// A network device.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Device {
    /// Its index, as in [`PortInfo::device`](crate::port::PortInfo::device).
    pub index: u32,
    /// Its Ethernet address.
    pub mac: Mac,
    /// Its MTU.
    pub mtu: usize,
    /// Whether it is up, and whether it has carrier too.
    pub state: (bool, bool),
    /// Its addresses, each with its subnet, the primary ones first.
    pub addresses: Vec<(IpAddr, Prefix)>,
}

/// One of the ways of a route.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct NextHop {
    /// The index of the device.
    pub device: u32,
    /// `None` where the destination is on the link.
    pub gateway: Option<IpAddr>,
    /// Its share of the flows.
    pub weight: u16,
}

impl NextHop {
    /// Out of the device with this index, to `gateway` or else straight to the destination.
    pub fn new(device: u32, gateway: Option<IpAddr>) -> Self {
        NextHop { device, gateway, weight: 1 }
    }
}

/// What a route does.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum RouteKind {
    /// Sends by these ways, which are those that are alive.
    Unicast(Vec<NextHop>),
    /// Delivers to the host, or is a broadcast address.
    Local,
    /// Drops in silence.
    Blackhole,
    /// Drops, and says that the destination is unreachable.
    Unreachable,
    /// Drops, and says that this is forbidden.
    Prohibit,
    /// Needs something more, such as an encapsulation.
    Other,
}

/// A route of the main or the local table.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Route {
    /// Its destinations.
    pub prefix: Prefix,
    /// Among routes for one prefix, the lowest wins.
    pub metric: u32,
    /// Who has added it, as in `ip route show proto`.
    pub protocol: u8,
    /// An MTU of its own.
    pub mtu: Option<usize>,
    /// What it does.
    pub kind: RouteKind,
}

/// What is known of a neighbour.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reachability {
    /// It is at this address.
    Known(Mac),
    /// It was at this address, and has to be [confirmed](Prober::probe) when it is used.
    Stale(Mac),
    /// Nothing.
    Unknown,
}

/// Something that the kernel has, or that has changed.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Change {
    /// A route that comes after those with its prefix and metric.
    Appended(Route),
    /// One that comes before them.
    Prepended(Route),
    /// One that takes the place of the first of them.
    Replaced(Route),
    /// One that is gone. For an IPv6 route with several ways, it may be only some of them.
    Deleted(Route),
    /// A route of the main table that goes by more than the destination, in the words of `ip route`.
    /// When one is deleted, [`Lost`](Self::Lost) comes.
    Selective(String),
    /// A neighbour on the device with this index.
    Neighbour(u32, IpAddr, Reachability),
    /// Devices or addresses have changed, so read them again. Routes may have gone with them,
    /// of which the kernel says nothing.
    Devices,
    /// Changes were lost, as when they came too fast, so read everything again.
    Lost,
}

/// Follows the network namespace that it was opened in.
#[derive(Debug)]
pub struct Mirror {
    queries: Netlink,
    changes: Subscription,
    closed: PipeReader,
}

/// Dropping it ends [`Mirror::wait`].
#[derive(Debug)]
pub struct MirrorGuard(#[expect(dead_code, reason = "closing it is the signal")] PipeWriter);

impl Mirror {
    /// Changes are kept from now on.
    pub fn open() -> Result<(Self, MirrorGuard)> {
        let mode = std::fs::read_to_string("/proc/sys/net/ipv4/nexthop_compat_mode");
        if mode.is_ok_and(|mode| mode.trim() == "0") {
            let cause = "the kernel is set not to tell where routes with next-hop objects lead";
            return Err(crate::Error::new("netlink", cause)
                .fix("run `sysctl net.ipv4.nexthop_compat_mode=1`"));
        }
        let open = || {
            let (closed, guard) = std::io::pipe()?;
            let mirror =
                Mirror { changes: Subscription::to_routing()?, queries: Netlink::open()?, closed };
            Ok::<_, std::io::Error>((mirror, MirrorGuard(guard)))
        };
        open().or_explain("netlink", "follow the kernel's routes")
    }

    /// All devices as they are now.
    pub fn devices(&mut self) -> Result<Vec<Device>> {
        let links = self.queries.links().or_explain("netlink", "list the devices")?;
        let addresses = self.queries.addresses().or_explain("netlink", "list the addresses")?;
        let device = |link: crate::sys::netlink::Link| {
            let own = addresses.iter().filter(|address| address.device == link.index);
            let addresses =
                own.filter_map(|own| Some((own.ip, Prefix::new(own.ip, own.prefix)?))).collect();
            Device {
                index: link.index,
                mac: link.mac,
                mtu: link.mtu as usize,
                state: (link.up, link.running),
                addresses,
            }
        };
        Ok(links.into_iter().map(device).collect())
    }

    /// Calls `each` for every route and neighbour. Changes from before this are forgotten; those
    /// that come later may be ones that it has shown already.
    pub fn read_all(&mut self, mut each: impl FnMut(Change)) -> Result<()> {
        while self.changes.read(|_, _, _| {}) != Some(true) {}
        let each = |kind, payload: &[u8]| {
            parse::change(kind, libc::NLM_F_APPEND as u16, payload).into_iter().for_each(&mut each)
        };
        self.queries.dump_routing(each).or_explain("netlink", "list the routes")
    }

    /// Waits for changes, for at most `timeout`, and calls `each` for a good many. Returns false once
    /// the guard is gone.
    pub fn wait(&mut self, timeout: Option<Duration>, mut each: impl FnMut(Change)) -> bool {
        if local::wait(
            &[(self.closed.as_fd(), PollFlags::IN), (self.changes.as_fd(), PollFlags::IN)],
            timeout,
        ) == Some(0)
        {
            return false;
        }
        if self
            .changes
            .read(|kind, flags, payload| {
                parse::change(kind, flags, payload).into_iter().for_each(&mut each)
            })
            .is_none()
        {
            each(Change::Lost);
        }
        true
    }
}

/// Has the kernel look for neighbours, as it does for its own traffic.
#[derive(Debug)]
pub struct Prober(Netlink);

impl Prober {
    /// For the calling thread's network namespace.
    pub fn open() -> Result<Self> {
        Netlink::open().map(Prober).or_explain("netlink", "open a socket")
    }

    /// The outcome comes as a [`Change::Neighbour`]. It needs `CAP_NET_ADMIN`.
    pub fn probe(&mut self, device: u32, address: IpAddr) -> Result<()> {
        self.0.use_neighbour(device, address).or_explain(address, "have the kernel look for it")
    }
}

/// A device that exists for as long as this does, and goes away also after `kill -9`. So do the
/// routes through it, which tells a routing daemon that this process is gone.
#[derive(Debug)]
pub struct Beacon(#[expect(dead_code, reason = "closing it removes the device")] Tap);

impl Beacon {
    /// Creates it and brings it up.
    pub fn raise(name: &str) -> Result<Self> {
        let mut netlink = Netlink::open().or_explain("netlink", "open a socket")?;
        if !(1..libc::IFNAMSIZ).contains(&name.len()) || netlink.link_named(name).is_ok() {
            return Err(crate::Error::new(name, "no new device can have that name")
                .fix("use up to 15 letters that no device has"));
        }
        let (tap, name) = Tap::open(name, false).or_explain(name, "create that device")?;
        let raised =
            netlink.link_named(&name).and_then(|link| netlink.bring_up(link.index, None, None));
        raised.map(|()| Beacon(tap)).or_explain(name, "bring that device up")
    }
}

/// The first of `ports` that the host may choose for a connection of its own, if any.
pub fn first_ephemeral_port(mut ports: RangeInclusive<u16>) -> Option<u16> {
    let read = |name| {
        std::fs::read_to_string(format!("/proc/sys/net/ipv4/ip_local_{name}")).unwrap_or_default()
    };
    let range = |text: &str| {
        let mut ends =
            text.split(['-', '\t', ' ']).filter_map(|end| end.trim().parse::<u16>().ok());
        ends.next().map(|first| first..=ends.next().unwrap_or(first))
    };
    let chosen = range(&read("port_range"))?;
    let reserved: Vec<_> = read("reserved_ports").split(',').filter_map(range).collect();
    ports.find(|port| chosen.contains(port) && !reserved.iter().any(|range| range.contains(port)))
}
