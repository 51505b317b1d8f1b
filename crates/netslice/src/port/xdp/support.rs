//! The best that AF_XDP can do on a device. It is worked out before a program is attached, since
//! attaching may reset the link. `doctor` shows the same answer.

use crate::frame::{SMALL_FRAME, SmallBuffers};
use crate::port::Device;
use crate::port::drivers::{self, BestMode};
use crate::sys::kernel_release;
use crate::sys::netlink::{XdpFeatures, xdp_features};

/// What the kernel adds to the MTU when it checks a chunk's size: a header, two tags and the FCS.
const LINK_OVERHEAD: usize = 26;
/// The longest frame that every driver puts in one buffer of 4 KiB.
const LONGEST_UNCHAINED: usize = 3072;
/// No driver runs XDP with an MTU above this, unless it can chain buffers.
const LARGEST_UNCHAINED_MTU: usize = 3520;

/// The best mode of a device. A text is the reason why there is nothing better.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum XdpSupport {
    /// Receiving would lose or damage frames in every mode.
    Unusable(String),
    /// The driver cannot run the program.
    Generic(String),
    /// The driver runs the program, and the kernel copies each frame.
    Copy(String),
    /// The driver offers zero-copy, but it would fail or damage frames.
    DoubtfulZeroCopy(String),
    /// The NIC writes to our buffers.
    ZeroCopy,
    /// The kernel cannot be asked, and we do not know the driver. Only trying tells.
    #[default]
    Unknown,
}

/// Everything that the support depends on.
#[derive(Clone, Debug, Default)]
pub struct Facts {
    pub driver: String,
    pub mtu: usize,
    pub kernel: (u32, u32, u32),
    pub features: Option<XdpFeatures>,
    is_virtual: bool,
    is_aggregate: bool,
    /// Whether this is a virtio device that does not use the DMA API.
    bypasses_dma: bool,
}

impl Facts {
    pub fn of(device: &Device) -> Self {
        Facts {
            driver: device.driver.clone(),
            mtu: device.link.mtu as usize,
            kernel: kernel_release(),
            features: xdp_features(device.link.index),
            is_virtual: device.is_virtual(),
            is_aggregate: device.is_aggregate(),
            bypasses_dma: device.driver == "virtio_net" && lacks_access_platform(device),
        }
    }

    /// Whether the longest frame takes several chunks.
    pub fn needs_chains(&self) -> bool {
        self.mtu + LINK_OVERHEAD > LONGEST_UNCHAINED
    }

    pub fn chunks(&self, zero_copy: bool) -> SmallBuffers {
        let is_cut_short = zero_copy && drivers::rounds_buffers_down(&self.driver);
        match is_cut_short || self.mtu + LINK_OVERHEAD > SMALL_FRAME {
            true => SmallBuffers::Wide,
            false => SmallBuffers::Ordinary,
        }
    }

    /// Whether to leave checksums to the device, through a request in front of each frame.
    pub fn offloads_checksums(&self, zero_copy: bool) -> bool {
        if !zero_copy {
            return drivers::copy_mode_checksums_since(&self.driver)
                .is_some_and(|it| self.kernel >= it);
        }
        self.kernel >= (6, 11, 0)
            && self.features.is_some_and(|features| features.tx_checksums)
            && !drivers::shares_checksum_requests(&self.driver)
    }

    pub fn support(&self) -> XdpSupport {
        let Facts { driver, mtu, .. } = self;
        if self.is_aggregate {
            // A native program runs on the lower device, whose frames `xsk_rcv_check` refuses.
            return XdpSupport::Unusable(format!(
                "with the driver {driver}, frames arrive on another device first, so native XDP \
                 cannot deliver them and generic XDP loses their VLAN tags"
            ));
        }
        if self.needs_chains() && self.features.is_none() {
            return XdpSupport::Unusable(format!("an MTU of {mtu} needs Linux 6.6"));
        }
        match self.best_mode() {
            None => XdpSupport::Unknown,
            Some(BestMode::Generic) => XdpSupport::Generic(self.why_not_native()),
            Some(_) if self.is_mtu_too_large() => {
                XdpSupport::Generic(format!("the driver {driver} has no XDP with an MTU of {mtu}"))
            }
            Some(BestMode::Copy) => {
                XdpSupport::Copy(format!("the driver {driver} has no zero-copy mode"))
            }
            Some(BestMode::ZeroCopy) => self.zero_copy_support(),
        }
    }

    fn best_mode(&self) -> Option<BestMode> {
        match self.features {
            // What these two report depends on their other end, so only attaching tells.
            _ if matches!(self.driver.as_str(), "veth" | "tun") => Some(BestMode::Copy),
            Some(XdpFeatures { native: false, .. }) => Some(BestMode::Generic),
            Some(XdpFeatures { zero_copy: false, .. }) => Some(BestMode::Copy),
            Some(_) => Some(BestMode::ZeroCopy),
            None if self.is_virtual => Some(BestMode::Generic),
            None => drivers::best_mode_in_old_kernels(&self.driver),
        }
    }

    /// Some drivers report no XDP only because of how they are set up.
    fn why_not_native(&self) -> String {
        let driver = &self.driver;
        let has_had_xdp =
            drivers::best_mode_in_old_kernels(driver).is_some_and(|it| it != BestMode::Generic);
        if self.features.is_some() && drivers::needs_spare_queues(driver) {
            format!(
                "the driver {driver} has XDP only if `ethtool -L` leaves half of its queues unused"
            )
        } else if has_had_xdp {
            format!(
                "the driver {driver} has no XDP with its present settings, such as lro or rx-gro-hw"
            )
        } else {
            format!("the driver {driver} has no native XDP")
        }
    }

    fn is_mtu_too_large(&self) -> bool {
        let can_chain = self.is_virtual || self.features.is_some_and(|it| it.multi_buffer);
        self.mtu > LARGEST_UNCHAINED_MTU && !can_chain
    }

    fn zero_copy_support(&self) -> XdpSupport {
        let Facts { driver, mtu, .. } = self;
        let can_chain = self.features.is_some_and(|features| features.multi_buffer_zero_copy);
        if self.needs_chains() && !can_chain {
            XdpSupport::Copy(format!("the driver {driver} has no zero-copy with an MTU of {mtu}"))
        } else if self.needs_chains() && !keeps_chains_whole(self.kernel) {
            let risk = "in zero-copy, this kernel may splice jumbo frames when a ring is full";
            XdpSupport::DoubtfulZeroCopy(risk.into())
        } else if self.bypasses_dma {
            let lack = "virtio-net has it only if the hypervisor sets iommu_platform=on";
            XdpSupport::DoubtfulZeroCopy(lack.into())
        } else {
            XdpSupport::ZeroCopy
        }
    }
}

/// Whether `xsk_rcv_zc` makes sure of room for a whole chain before it queues the first buffer.
/// These are the first releases in whose source we have seen that.
fn keeps_chains_whole(kernel: (u32, u32, u32)) -> bool {
    matches!(kernel, (6, 12, 122..)) || kernel >= (7, 3, 0)
}

/// Sysfs lists a virtio device's feature bits as digits, the lowest first.
fn lacks_access_platform(device: &Device) -> bool {
    const VIRTIO_F_ACCESS_PLATFORM: usize = 33;
    let bits = device.sysfs().and_then(|folder| std::fs::read(folder.join("device/features")).ok());
    bits.is_some_and(|bits| bits.get(VIRTIO_F_ACCESS_PLATFORM) == Some(&b'0'))
}

#[cfg(test)]
mod tests {
    use super::*;

    const INTEL: XdpFeatures = XdpFeatures {
        native: true,
        multi_buffer: true,
        redirect_target: true,
        zero_copy: true,
        multi_buffer_zero_copy: true,
        rx_timestamps: false,
        rx_vlan_tags: false,
        tx_checksums: false,
    };

    fn facts(driver: &str, mtu: usize, features: XdpFeatures) -> Facts {
        let features = Some(features);
        Facts { driver: driver.into(), mtu, kernel: (7, 3, 0), features, ..Facts::default() }
    }

    #[test]
    fn chunks_are_wide_where_the_driver_or_the_mtu_needs_it() {
        use SmallBuffers::*;
        for (driver, mtu, zero_copy, chunks, needs_chains) in [
            ("ice", 1766, true, Ordinary, false),
            ("ice", 1767, true, Wide, false),
            ("igb", 1500, false, Ordinary, false),
            ("igb", 1500, true, Wide, false),
            ("ixgbe", 3046, true, Wide, false),
            ("ice", 3047, true, Wide, true),
        ] {
            let facts = facts(driver, mtu, INTEL);
            assert_eq!((facts.chunks(zero_copy), facts.needs_chains()), (chunks, needs_chains));
            assert_eq!(facts.support(), XdpSupport::ZeroCopy);
        }
    }

    #[test]
    fn jumbo_frames_get_zero_copy_only_where_chains_are_safe() {
        let on = |kernel| Facts { kernel, ..facts("ice", 9000, INTEL) }.support();
        assert_eq!([on((6, 12, 122)), on((7, 3, 0))], [XdpSupport::ZeroCopy, XdpSupport::ZeroCopy]);
        for kernel in [(6, 6, 200), (6, 12, 48), (6, 18, 0)] {
            assert!(matches!(on(kernel), XdpSupport::DoubtfulZeroCopy(_)), "{kernel:?}");
        }
        let unchained = XdpFeatures { multi_buffer_zero_copy: false, ..INTEL };
        assert!(matches!(facts("mlx5_core", 9000, unchained).support(), XdpSupport::Copy(_)));
        let ena = XdpFeatures { native: true, ..XdpFeatures::default() };
        assert!(matches!(facts("ena", 9001, ena).support(), XdpSupport::Generic(_)));
    }

    #[test]
    fn a_device_that_fronts_for_another_is_never_used_whatever_it_reports() {
        let azure = Facts { is_aggregate: true, ..facts("hv_netvsc", 1500, INTEL) };
        assert!(matches!(azure.support(), XdpSupport::Unusable(_)));
    }

    #[test]
    fn checksums_are_left_only_to_a_device_that_will_finish_them() {
        let offloads = |driver, kernel| {
            let features = XdpFeatures { tx_checksums: driver != "virtio_net", ..INTEL };
            let facts = Facts { kernel, ..facts(driver, 1500, features) };
            [true, false].map(|zero_copy| facts.offloads_checksums(zero_copy))
        };
        assert_eq!(offloads("idpf", (7, 3, 0)), [true, false]);
        assert_eq!(offloads("mlx5_core", (7, 3, 0)), [false, false]);
        assert_eq!(offloads("virtio_net", (7, 3, 0)), [false, true]);
        assert_eq!(offloads("virtio_net", (6, 12, 122)), [false, false]);
    }

    #[test]
    fn a_driver_that_lacks_xdp_for_its_settings_names_them() {
        for (driver, expected) in
            [("ena", "half of its queues"), ("mlx5_core", "lro"), ("r8169", "no native")]
        {
            let support = facts(driver, 1500, XdpFeatures::default()).support();
            assert!(
                matches!(&support, XdpSupport::Generic(why) if why.contains(expected)),
                "{support:?}"
            );
        }
    }
}
