//! How many buffers a thread's pool gets.

use super::SlicePlan;
use super::backpressure::TX_BACKLOG;
use super::port_set::PortRequest;
use crate::Result;
use crate::base::error::OrExplain;
use crate::frame::{CountedPool, Offloads, Pool, PoolSize, SMALL_FRAME, SmallBuffers};
use crate::port::{Candidate, Device, LARGE_BURST};

/// For the super-frames being processed, and the segments cut from them. With two batches on top, a
/// bridge on `xdp:` just fills ten huge pages.
const WORKING_SET: PoolSize = PoolSize { small: 896, large: 24 };
/// No ring between two threads has fewer entries.
pub const MIN_RING: usize = 256;

pub struct PoolSizing {
    /// What every thread needs, before the ports' rings and backlogs.
    base: PoolSize,
    small_buffers: SmallBuffers,
    longest_frame: usize,
    slices: usize,
}

impl PoolSizing {
    pub fn new(
        request: &PortRequest<'_>,
        ports: &[Candidate],
        devices: &[Option<Device>],
        slices: usize,
    ) -> Self {
        let longest_frame = ports.iter().map(Candidate::longest_frame).max().unwrap_or(0);
        let between_threads = match request.ring_buffers {
            0 => 0,
            buffers => buffers.max(MIN_RING * slices),
        };

        // With jumbo frames, each segment of a super-frame takes a large buffer.
        let mtus = devices.iter().flatten().map(|device| device.link.mtu as usize);
        let jumbo_mtu = mtus.filter(|&mtu| mtu > SMALL_FRAME).min();
        let segments = jumbo_mtu.map_or(0, |mtu| longest_frame / mtu + 1);
        let receives_from_device =
            |port: usize| devices[port].is_some() && request.needs.intake_of(port).receives();
        let needs = request.needs;
        let segments_all = needs.offloads < Offloads::SuperFrames || needs.segments_super_frames;
        let segments_on_rx = segments_all && (0..ports.len()).any(receives_from_device);
        let segmented_at_once = if segments_on_rx { LARGE_BURST } else { 1 };

        let in_progress = PoolSize {
            small: 2 * request.options.batch + between_threads,
            large: segmented_at_once * segments,
        };
        let small_buffers = ports.iter().map(Candidate::small_buffers).max().unwrap_or_default();
        let mut base = WORKING_SET + request.needs.held + in_progress;
        if small_buffers == SmallBuffers::Wide {
            // A frame that a stage counts as large may be in a wide buffer.
            base.small = base.small.saturating_add(base.large);
        }
        PoolSizing { base, small_buffers, longest_frame, slices }
    }

    /// The pool of a slice, on the slice's NUMA node.
    pub fn slice_pool(&self, slice: &SlicePlan, ports: &[Candidate]) -> Result<CountedPool> {
        let mut size = self.base;
        for port in ports {
            size = size + TX_BACKLOG + port.buffers(slice.index, self.slices);
        }
        let _on_its_node = slice.u_peer.visit();
        let action = format!("allocate a pool of {} buffers", size.frames());
        let pool = Pool::with(self.small_buffers, size, self.longest_frame, slice.node);
        Ok(CountedPool::new(pool.or_explain(format!("slice {}", slice.index), &action)?))
    }

    /// The pool of a thread that has no queues.
    pub fn worker_pool(&self) -> Result<CountedPool> {
        let pool = Pool::new(self.base + TX_BACKLOG, self.longest_frame, None);
        Ok(CountedPool::new(pool.or_explain("a worker", "allocate a pool")?))
    }
}
