//! The kernel's devices, addresses, routes and neighbours, for stages that are configured with `ip`
//! or by a routing daemon. Every call here makes system calls, so use them on a control thread.

pub mod conntrack;
mod edit;
mod namespace;
pub mod nftables;
mod parse;
pub mod policy;

#[doc(hidden)]
pub use edit::*;
pub use namespace::Namespace;

use crate::base::error::OrExplain;
use crate::sys::local;
use crate::sys::netlink::{Address, Backlog, Link, Netlink, Subscription};
use crate::sys::tap::Tap;
use crate::{Error, ErrorKind, Result};
use hashbrown::HashSet;
use netslice_wire::{Mac, Prefix};
use rustix::event::PollFlags;
use std::io::{PipeReader, PipeWriter};
use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::os::fd::AsFd;
use std::time::Duration;

/// The number of the main routing table.
pub const MAIN_TABLE: u32 = libc::RT_TABLE_MAIN as u32;
/// The number of the table with the host's own addresses.
pub const LOCAL_TABLE: u32 = libc::RT_TABLE_LOCAL as u32;

/// A network device.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Device {
    /// The interface index, as in [`PortInfo::device`](crate::port::PortInfo::device).
    pub index: u32,
    /// The name.
    pub name: String,
    /// The type of a virtual device, such as `veth` or `macvlan`.
    pub kind: Option<String>,
    /// The index of the device that this one is on, such as a macvlan's lower device.
    pub parent: Option<u32>,
    /// The index of the bridge, bond or VRF that the device belongs to.
    pub master: Option<u32>,
    /// The routing table of a VRF.
    pub vrf_table: Option<u32>,
    /// The number of the device's group.
    pub group: u32,
    /// One of `ARPHRD_*`.
    pub link_type: u16,
    /// Whether the device carries Ethernet frames, which PPP and TUN devices do not.
    pub is_ethernet: bool,
    /// The Ethernet address.
    pub mac: Mac,
    /// The MTU.
    pub mtu: usize,
    /// Whether the device is administratively up.
    pub is_up: bool,
    /// Whether the device is up and has carrier.
    pub is_running: bool,
    /// Each IP address with its subnet, the primary ones first.
    pub addresses: Vec<(IpAddr, Prefix)>,
}

impl Device {
    fn of(link: Link, all_addresses: &[Address]) -> Self {
        let own = all_addresses.iter().filter(|address| address.device == link.index);
        let with_subnet = |own: &Address| Some((own.ip, Prefix::new(own.ip, own.prefix)?));
        Device {
            index: link.index,
            name: link.name,
            kind: link.kind,
            parent: link.parent,
            master: link.master,
            vrf_table: link.vrf_table,
            group: link.group,
            link_type: link.layer.into(),
            is_ethernet: link.layer == netlink_packet_route::link::LinkLayerType::Ether,
            mac: link.mac,
            mtu: link.mtu as usize,
            is_up: link.up,
            is_running: link.running,
            addresses: own.filter_map(with_subnet).collect(),
        }
    }

    /// Whether this is a macvlan on the device with the index `lower`, and is up.
    pub fn is_macvlan_on(&self, lower: u32) -> bool {
        self.is_up && self.parent == Some(lower) && self.kind.as_deref() == Some("macvlan")
    }
}

/// A next hop of a route. A multipath (ECMP) route has several.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct NextHop {
    /// The index of the device.
    pub device: u32,
    /// The gateway, or `None` if the destination is on-link.
    pub gateway: Option<IpAddr>,
    /// The next hop's share of the flows, relative to the route's other next hops.
    pub weight: u16,
}

impl NextHop {
    /// A next hop out of the device with this index, to `gateway` or else straight to the
    /// destination.
    pub fn new(device: u32, gateway: Option<IpAddr>) -> Self {
        NextHop { device, gateway, weight: 1 }
    }
}

/// What a route does.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum RouteKind {
    /// Forwards to these next hops. Dead ones are left out.
    Unicast(Vec<NextHop>),
    /// Delivers to the host, or is a broadcast address.
    Local,
    /// Drops silently.
    Blackhole,
    /// Drops, with an ICMP destination unreachable.
    Unreachable,
    /// Drops, with an ICMP administratively prohibited.
    Prohibit,
    /// Ends the lookup in this table, as if there were no route.
    Throw,
    /// Applies only to some sources, or to one TOS.
    Selective,
    /// Needs more than plain forwarding, such as an encapsulation.
    Other,
}

/// A route.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Route {
    /// The number of its table. A route of the local table has that of the main table.
    pub table: u32,
    /// The destination prefix.
    pub prefix: Prefix,
    /// Among routes for one prefix, the lowest wins.
    pub metric: u32,
    /// The routing protocol that added the route, as in `ip route show proto`.
    pub protocol: u8,
    /// The route's own MTU, if it has one.
    pub mtu: Option<usize>,
    /// The source address of the host's own packets, as in `ip route add … src`.
    pub source: Option<IpAddr>,
    /// What the route does.
    pub kind: RouteKind,
}

/// The state of an entry in the neighbour (ARP or NDP) table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reachability {
    /// The neighbour has this address.
    Known(Mac),
    /// The neighbour had this address, which has to be [confirmed](Prober::probe) when it is used.
    Stale(Mac),
    /// The neighbour has not answered, or not yet.
    Unresolved,
    /// The entry was deleted, or has no Ethernet address.
    Unknown,
}

/// An entry of a dump, or a change to the kernel's tables.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Change {
    /// A new route, after the others with its prefix and metric.
    Appended(Route),
    /// A new route, before the others with its prefix and metric.
    Prepended(Route),
    /// A route that replaces the first with its prefix and metric.
    Replaced(Route),
    /// A deleted route. For an IPv6 multipath route, only the listed next hops are deleted.
    Deleted(Route),
    /// A neighbour on the device with this index.
    Neighbour(u32, IpAddr, Reachability),
    /// Devices or addresses have changed, so read them again. The kernel may have removed routes
    /// with them, without a notification.
    Devices,
    /// Notifications were lost, for example in an overrun, so read everything again.
    Lost,
}

/// All devices of the caller's network namespace, as they are now.
#[doc(hidden)]
pub fn devices() -> Result<Vec<Device>> {
    let (mut monitor, _guard) = NetlinkMonitor::open()?;
    monitor.devices()
}

/// Reads the devices, routes and neighbours of the network namespace that it was opened in, and
/// reports their changes, like `ip monitor`.
#[derive(Debug)]
pub struct NetlinkMonitor {
    queries: Netlink,
    changes: Subscription,
    closed: PipeReader,
    /// The devices that any route has led to since the last dump, or `None` before the first.
    routed: Option<HashSet<u32>>,
    has_all_tables: bool,
}

/// Ends [`NetlinkMonitor::wait`] when it is dropped.
#[derive(Debug)]
pub struct NetlinkMonitorGuard(
    #[expect(dead_code, reason = "closing it is the signal")] PipeWriter,
);

impl NetlinkMonitor {
    /// Subscribes to changes, which are queued from now on.
    pub fn open() -> Result<(Self, NetlinkMonitorGuard)> {
        let mode = std::fs::read_to_string("/proc/sys/net/ipv4/nexthop_compat_mode");
        if mode.is_ok_and(|mode| mode.trim() == "0") {
            let cause = "the kernel is set not to tell where routes with next-hop objects lead";
            return Err(Error::new("netlink", cause)
                .with_kind(ErrorKind::Unsupported)
                .fix("run `sysctl net.ipv4.nexthop_compat_mode=1`"));
        }
        let open = || {
            let (closed, guard) = std::io::pipe()?;
            let monitor = NetlinkMonitor {
                changes: Subscription::to_routing()?,
                queries: Netlink::open()?,
                closed,
                routed: None,
                has_all_tables: false,
            };
            Ok::<_, std::io::Error>((monitor, NetlinkMonitorGuard(guard)))
        };
        open().or_explain("netlink", "follow the kernel's routes")
    }

    /// Reports the routes of every table from now on, and not only those of the main and the local.
    pub fn follow_all_tables(&mut self) {
        self.has_all_tables = true;
    }

    /// All devices as they are now.
    pub fn devices(&mut self) -> Result<Vec<Device>> {
        let links = self.queries.links().or_explain("netlink", "list the devices")?;
        let addresses = self.queries.addresses().or_explain("netlink", "list the addresses")?;
        Ok(links.into_iter().map(|link| Device::of(link, &addresses)).collect())
    }

    /// Calls `each` for every route and neighbour. Queued changes are discarded first. A later
    /// change may repeat what the dump has already shown.
    pub fn read_all(&mut self, mut each: impl FnMut(Change)) -> Result<()> {
        while self.changes.read(|_, _, _| {}) != Backlog::Empty {}
        self.routed = None;
        let mut routed = HashSet::new();
        let each = |kind, payload: &[u8]| {
            parse::devices_of_route(kind, payload, |device| _ = routed.insert(device));
            if let Some(change) = parse::dumped(kind, payload, self.has_all_tables) {
                each(change);
            }
        };
        self.queries.dump_routing(each).or_explain("netlink", "list the routes")?;
        self.routed = Some(routed);
        Ok(())
    }

    /// Whether a change to the device with this index can affect a route. That of a container's
    /// veth in a bridge cannot.
    pub fn has_routes(&self, device: u32) -> bool {
        self.routed.as_ref().is_none_or(|routed| routed.contains(&device))
    }

    /// Waits up to `timeout` for changes, and calls `each` for a bounded number of them. Returns
    /// false once the guard has been dropped.
    pub fn wait(&mut self, timeout: Option<Duration>, mut each: impl FnMut(Change)) -> bool {
        let descriptors = [self.closed.as_fd(), self.changes.as_fd()].map(|fd| (fd, PollFlags::IN));
        let is_closed = local::wait(&descriptors, timeout) == Some(0);
        if is_closed {
            return false;
        }
        let backlog = self.changes.read(|kind, flags, payload| {
            let mut is_unrouted = false;
            if let Some(routed) = &mut self.routed {
                parse::devices_of_route(kind, payload, |device| _ = routed.insert(device));
                is_unrouted =
                    parse::device_of(kind, payload).is_some_and(|it| !routed.contains(&it));
            }
            match parse::change(kind, flags, payload, self.has_all_tables) {
                Some(Change::Lost) if is_unrouted => each(Change::Devices),
                Some(change) => each(change),
                None => {}
            }
        });
        if backlog == Backlog::Overrun {
            each(Change::Lost);
        }
        true
    }
}

/// Makes the kernel resolve neighbours with ARP or NDP, as it does for its own traffic.
#[derive(Debug)]
pub struct Prober(Netlink);

impl Prober {
    /// Opens a socket in the calling thread's network namespace.
    pub fn open() -> Result<Self> {
        Netlink::open().map(Prober).or_explain("netlink", "open a socket")
    }

    /// Starts to resolve `address`, which needs `CAP_NET_ADMIN`. The result comes as a
    /// [`Change::Neighbour`].
    pub fn probe(&mut self, device: u32, address: IpAddr) -> Result<()> {
        self.0.use_neighbour(device, address).or_explain(address, "have the kernel look for it")
    }
}

/// A TAP device that exists for as long as this value does, even if the process gets `kill -9`. Its
/// routes disappear with it, which tells a routing daemon that the process is gone.
#[derive(Debug)]
#[doc(hidden)]
pub struct Beacon(#[expect(dead_code, reason = "closing it removes the device")] Tap);

impl Beacon {
    /// Creates the device, and brings it up.
    pub fn raise(name: &str) -> Result<Self> {
        let mut netlink = Netlink::open().or_explain("netlink", "open a socket")?;
        let is_valid = (1..libc::IFNAMSIZ).contains(&name.len());
        if !is_valid || netlink.link_named(name).is_ok() {
            let kind = if is_valid { ErrorKind::Busy } else { ErrorKind::InvalidInput };
            return Err(Error::new(name, "no new device can have that name")
                .with_kind(kind)
                .fix("use up to 15 letters that no device has"));
        }
        let (tap, name) = Tap::open(name, false).or_explain(name, "create that device")?;
        let raised =
            netlink.link_named(&name).and_then(|link| netlink.bring_up(link.index, None, None));
        raised.or_explain(name, "bring that device up")?;
        Ok(Beacon(tap))
    }
}

/// The first of `ports` that the host may use as an ephemeral port, if any.
#[doc(hidden)]
pub fn first_ephemeral_port(mut ports: RangeInclusive<u16>) -> Option<u16> {
    let read = |name| {
        std::fs::read_to_string(format!("/proc/sys/net/ipv4/ip_local_{name}")).unwrap_or_default()
    };
    let range = |text: &str| {
        let mut ends =
            text.split(['-', '\t', ' ']).filter_map(|end| end.trim().parse::<u16>().ok());
        ends.next().map(|first| first..=ends.next().unwrap_or(first))
    };
    let ephemeral = range(&read("port_range"))?;
    let reserved: Vec<_> = read("reserved_ports").split(',').filter_map(range).collect();
    ports
        .find(|port| ephemeral.contains(port) && !reserved.iter().any(|range| range.contains(port)))
}

/// Whether the kernel's IPv4 multipath routes leave out a next hop that is unresolved
/// (`fib_multipath_use_neigh`).
pub fn multipath_heeds_neighbours() -> bool {
    sysctl("ipv4/fib_multipath_use_neigh").is_some_and(|value| value != 0)
}

/// A number under `/proc/sys/net`, in the calling thread's network namespace.
pub fn sysctl(path: &str) -> Option<u32> {
    std::fs::read_to_string(format!("/proc/sys/net/{path}")).ok()?.trim().parse().ok()
}
