//! The network device behind a port.

use super::{Intake, PortSpec, drivers, intake::Scope};
use crate::base::error::OrExplain;
use crate::sys::netlink::{Link, Netlink, Statistics};
use crate::sys::{errno, ethtool};
use crate::{Error, ErrorKind, Result};
use netlink_packet_route::link::LinkLayerType;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

/// A device as it was when it was looked up.
#[derive(Clone, Debug)]
pub struct Device {
    pub link: Link,
    pub driver: String,
    /// The devices that a bond or a VLAN device is on.
    lower: Vec<Device>,
}

impl Device {
    pub fn find(spec: &impl std::fmt::Display, name: &str, netlink: &mut Netlink) -> Result<Self> {
        let link = match netlink.link_named(name) {
            Err(error) if matches!(errno(&error), libc::ENODEV | libc::ERANGE | libc::EINVAL) => {
                let links = netlink.links().unwrap_or_default();
                let names: Vec<_> = links.iter().take(16).map(|link| link.name.as_str()).collect();
                return Err(Error::new(spec, format!("there is no device named {name}"))
                    .with_kind(ErrorKind::NotFound)
                    .fix(format!("this network namespace has {}", names.join(", "))));
            }
            found => found.or_explain(spec, "look the device up")?,
        };
        Ok(Device::of(link, netlink))
    }

    /// The kernel allows no loop among stacked devices, so the recursion ends.
    fn of(link: Link, netlink: &mut Netlink) -> Self {
        let mut lower = Vec::new();
        match link.kind.as_deref() {
            Some("bond" | "team") => {
                lower = netlink.links().unwrap_or_default();
                lower.retain(|member| member.master == Some(link.index));
            }
            Some("vlan" | "macvlan" | "macvtap" | "ipvlan") => {
                lower.extend(link.parent.and_then(|parent| netlink.link(parent).ok()));
            }
            _ => {}
        }
        let driver = ethtool::driver(&link.name).or_else(|| link.kind.clone());
        Device {
            driver: driver.unwrap_or_else(|| "unknown".into()),
            lower: lower.into_iter().map(|link| Device::of(link, netlink)).collect(),
            link,
        }
    }

    /// The NICs whose queues and interrupts serve this device: itself, or those that it is stacked
    /// on. A purely virtual device has none.
    pub fn nics(&self) -> Vec<&Device> {
        match self.is_virtual() {
            true => self.lower.iter().flat_map(Device::nics).collect(),
            false => vec![self],
        }
    }

    /// Whether frames arrive on other devices first, and are handed on to this one unchanged. On
    /// Hyper-V and Azure that is a virtual function, which may be added at any time.
    pub fn is_aggregate(&self) -> bool {
        matches!(self.link.kind.as_deref(), Some("bond" | "team")) || self.driver == "hv_netvsc"
    }

    /// The counters of `link`, a newer reading of this device, with the same meaning for all drivers.
    pub fn statistics(&self, link: &Link) -> Statistics {
        drivers::with_ring_drops_as_missed(&self.driver, link.statistics, |wanted| {
            let counters = ethtool::statistics(&link.name).into_iter().flatten();
            counters.filter(|(name, _)| name.trim() == wanted).map(|(_, count)| count).sum()
        })
    }

    /// How many frames have found the device's DMA ring full.
    pub fn missed(&self, netlink: &mut Netlink) -> u64 {
        netlink.link(self.link.index).map_or(0, |link| self.statistics(&link).missed)
    }

    /// Checks that a port with this intake can use the device.
    pub(super) fn suits(&self, spec: &PortSpec, intake: &Intake) -> Result<()> {
        match self.link.layer {
            LinkLayerType::Ether => Ok(()),
            LinkLayerType::Loopback if intake.scope == Scope::Copies => Ok(()),
            LinkLayerType::Loopback => {
                Err(Error::new(spec, "a loopback device would hand back all that is sent")
                    .with_kind(ErrorKind::Unsupported)
                    .fix("use a veth pair"))
            }
            _ if intake.is_of_any_link_type() && spec.may_be_cooked() => Ok(()),
            _ => Err(Error::new(spec, "the device does not carry Ethernet frames")
                .with_kind(ErrorKind::Unsupported)
                .fix("use an Ethernet device, such as a TAP in place of a TUN")),
        }
    }

    /// Whether this is a loopback device, where each frame is seen twice: leaving and arriving.
    pub fn is_loopback(&self) -> bool {
        self.link.layer == LinkLayerType::Loopback
    }

    /// Whether this is a software device, whose senders leave checksums and segmentation undone.
    pub fn is_virtual(&self) -> bool {
        self.link.kind.is_some() || self.is_loopback()
    }

    /// The current numbers of RX and TX queues.
    pub fn queues(&self) -> (usize, usize) {
        let (receive, transmit) = match ethtool::channels(&self.link.name) {
            Ok(now) => (now.combined + now.receive, now.combined + now.transmit),
            Err(_) if self.is_virtual() => (1, 1),
            Err(_) => (self.listed_queues("rx-").unwrap_or(self.link.allocated_queues), 1),
        };
        // Beside an XDP program, virtio-net reports TX queues that only the program can use.
        let transmit = transmit.min(self.listed_queues("tx-").unwrap_or(u32::MAX));
        (receive.max(1) as usize, transmit.max(1) as usize)
    }

    /// How many queues sysfs shows whose names start with `prefix`.
    fn listed_queues(&self, prefix: &str) -> Option<u32> {
        let queues = self.sysfs()?.join("queues").read_dir().ok()?.flatten();
        let names = queues.map(|queue| queue.file_name());
        Some(names.filter(|name| name.as_encoded_bytes().starts_with(prefix.as_bytes())).count()
            as u32)
    }

    /// The device's folder, unless the mounted sysfs is that of another network namespace.
    pub fn sysfs(&self) -> Option<PathBuf> {
        let folder = Path::new("/sys/class/net").join(&self.link.name);
        let file_has = |file, expected: String| {
            std::fs::read_to_string(folder.join(file)).is_ok_and(|text| text.trim() == expected)
        };
        let is_ours = file_has("ifindex", self.link.index.to_string())
            && file_has("address", self.link.mac.to_string());
        is_ours.then_some(folder)
    }

    pub fn numa_node(&self) -> Option<usize> {
        let folder = self.nics().first()?.sysfs()?;
        // A virtio device is one level below its PCI function.
        let mut files = ["device/numa_node", "device/../numa_node"].into_iter();
        files.find_map(|file| std::fs::read_to_string(folder.join(file)).ok())?.trim().parse().ok()
    }
}

/// The carrier and MTU of a port, which the monitor keeps up to date for the slices.
#[derive(Debug)]
pub struct LinkState {
    running: AtomicBool,
    mtu: AtomicUsize,
}

impl LinkState {
    /// An MTU that no frame reaches.
    pub const NO_LIMIT: usize = 1 << 20;

    /// The state of a port without a device.
    pub fn unlimited() -> Self {
        LinkState { running: AtomicBool::new(true), mtu: AtomicUsize::new(Self::NO_LIMIT) }
    }

    /// Takes the state from `link`, and returns whether anything changed.
    pub fn follow(&self, link: &Link) -> bool {
        let mtu = link.mtu as usize;
        let old_mtu = self.mtu.swap(mtu, Relaxed);
        let was_running = self.running.swap(link.running, Relaxed);
        old_mtu != mtu || was_running != link.running
    }

    pub fn set_mtu(&self, mtu: usize) {
        self.mtu.store(mtu, Relaxed);
    }

    pub fn set_running(&self, running: bool) {
        self.running.store(running, Relaxed);
    }

    #[inline]
    pub fn running(&self) -> bool {
        self.running.load(Relaxed)
    }

    #[inline]
    pub fn mtu(&self) -> usize {
        self.mtu.load(Relaxed)
    }
}
