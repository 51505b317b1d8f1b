//! The network device behind a port.

use super::{Intake, PortSpec, intake::Scope};
use crate::base::error::OrExplain;
use crate::sys::netlink::{Link, Netlink};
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
        let driver = ethtool::driver(&link.name).or_else(|| link.kind.clone());
        Ok(Device { driver: driver.unwrap_or_else(|| "unknown".into()), link })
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
            Err(_) => {
                let listed = self.sysfs().and_then(|path| path.join("queues").read_dir().ok());
                let receives =
                    |name: std::ffi::OsString| name.as_encoded_bytes().starts_with(b"rx");
                let count =
                    listed.map(|all| all.flatten().filter(|q| receives(q.file_name())).count());
                (count.map_or(self.link.allocated_queues, |count| count as u32), 1)
            }
        };
        (receive.max(1) as usize, transmit.max(1) as usize)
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
        let folder = self.sysfs()?;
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
