//! What we know of NIC drivers from their source, and the kernel does not report.
//! `docs/drivers.md` has the same for users.

use crate::sys::netlink::Statistics;

/// The best XDP mode of a driver.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BestMode {
    Generic,
    Copy,
    ZeroCopy,
}

/// The best mode in Linux 6.1, for the kernels before 6.3, which cannot be asked.
pub fn best_mode_in_old_kernels(driver: &str) -> Option<BestMode> {
    Some(match driver {
        "i40e" | "ice" | "igc" | "ixgbe" | "mlx5_core" => BestMode::ZeroCopy,
        "bnxt_en" | "ena" | "igb" | "virtio_net" => BestMode::Copy,
        "e1000" | "e1000e" | "gve" | "vmxnet3" => BestMode::Generic,
        _ => return None,
    })
}

/// Whether the driver takes the device down to attach the first XDP program, and to detach it.
pub fn resets_link_for_xdp(driver: &str) -> bool {
    let intel = ["i40e", "ice", "igb", "igc", "ixgbe"];
    let others = ["bnxt_en", "ena", "gve", "mlx5_core", "vmxnet3"];
    intel.contains(&driver) || others.contains(&driver)
}

/// Whether the NIC counts a buffer's size in whole KiB, and so can use only 1,024 bytes of a 2 KiB
/// chunk in zero-copy. Of ixgbe that is true for the 82599.
pub fn rounds_buffers_down(driver: &str) -> bool {
    matches!(driver, "igb" | "igc" | "ixgbe")
}

/// Whether the driver stops polling a queue while our RX ring is full, if the socket uses
/// need-wakeup. The host's frames would then wait behind ours, for as long as we are stopped.
pub fn stalls_with_need_wakeup(driver: &str) -> bool {
    matches!(driver, "i40e" | "ice" | "idpf" | "igb" | "ixgbe")
}

/// Whether the driver refuses XDP unless half of its queues are unused.
pub fn needs_spare_queues(driver: &str) -> bool {
    matches!(driver, "ena" | "gve")
}

/// Whether the driver registers its queues with XDP without a NAPI ID. Before Linux 6.14, busy
/// polling has no other way to find the queue.
pub fn registers_no_napi_id(driver: &str) -> bool {
    matches!(driver, "bnxt_en" | "ena" | "igb")
}

/// The first kernel in which we know that the driver finishes every checksum that AF_XDP asks of it
/// in copy mode. The kernel leaves the offset of the IP header unset there, and most drivers need it.
pub fn copy_mode_checksums_since(driver: &str) -> Option<(u32, u32, u32)> {
    match driver {
        "veth" => Some((6, 11, 0)),
        // Linux 6.12 ignores the request for a driver that takes frames without a linear part.
        "virtio_net" => Some((7, 3, 0)),
        _ => None,
    }
}

/// Whether the driver applies one frame's request for a checksum, or its absence, to the frames that
/// follow it in the same work request.
pub fn shares_checksum_requests(driver: &str) -> bool {
    driver == "mlx5_core"
}

/// Moves the frames that found the DMA ring full to [`Statistics::missed`], from wherever the driver
/// counts them. `counter` sums the driver's own counters of a name, as `ethtool -S` shows them.
pub fn with_ring_drops_as_missed(
    driver: &str,
    mut statistics: Statistics,
    counter: impl FnOnce(&str) -> u64,
) -> Statistics {
    match driver {
        // Their FIFO errors are the missed frames and the drops of each queue.
        "igb" | "igc" => statistics.missed = std::mem::take(&mut statistics.overrun),
        "ena" => statistics.missed += std::mem::take(&mut statistics.dropped),
        "ice" => {
            let drops = counter("rx_dropped");
            statistics.missed += drops;
            statistics.dropped = statistics.dropped.saturating_sub(drops);
        }
        "ixgbe" => statistics.missed += counter("rx_no_dma_resources"),
        "vmxnet3" => statistics.missed += counter("pkts rx OOB"),
        _ => {}
    }
    statistics
}

/// Whether XDP may redirect frames out of a device whose driver offers that. With virtio-net it has crashed
/// Linux 6.12 and 7.3, in `virtnet_xdp_xmit`.
pub fn survives_redirect(driver: &str) -> bool {
    driver != "virtio_net"
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_manuals_table_says_the_same() {
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/drivers.md");
        let manual = std::fs::read_to_string(path).unwrap();
        let rows = manual.lines().map(|row| row.split('|').map(str::trim).collect::<Vec<_>>());
        let mut known = 0;
        for row in rows.filter(|row| row.len() == 8 && row[1].starts_with('`')) {
            let driver = row[1].split('`').nth(1).unwrap();
            assert_eq!(resets_link_for_xdp(driver), row[5] == "yes", "{driver}");
            let mode = match best_mode_in_old_kernels(driver) {
                Some(BestMode::Generic) => "packet",
                Some(BestMode::Copy) => "copy",
                Some(BestMode::ZeroCopy) => "zero-copy",
                None => continue,
            };
            assert_eq!(mode, row[2], "{driver}");
            known += 1;
        }
        assert_eq!(known, 12);
    }

    #[test]
    fn ring_drops_count_as_missed_and_as_nothing_else() {
        let raw = Statistics { missed: 1, overrun: 21, dropped: 300, ..Statistics::default() };
        let sorted = |driver| {
            let sorted = with_ring_drops_as_missed(driver, raw, |_| 200);
            [sorted.missed, sorted.overrun, sorted.dropped]
        };
        assert_eq!(sorted("mlx5_core"), [1, 21, 300]);
        assert_eq!(sorted("igb"), [21, 0, 300]);
        assert_eq!(sorted("ena"), [301, 21, 0]);
        assert_eq!(sorted("ice"), [201, 21, 100]);
        assert_eq!(sorted("ixgbe"), [201, 21, 300]);
    }
}
