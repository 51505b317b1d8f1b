//! The sizes of a slice's rings for one port, and the buffers that they need.

/// RX ring entries for one port of one slice, shared out among its queues.
const RECEIVE_BUDGET: usize = 2048;
const MIN_RECEIVE_RING: usize = 512;
pub const TRANSMIT_RING: usize = 1024;
/// What a NIC's RX ring is taken to hold if its driver does not say.
const USUAL_NIC_RING: usize = 1024;
/// A driver refills its ring in batches, and the host's frames borrow a buffer for a moment.
const DRIVER_SLACK: usize = 128;

/// How many of a slice's queues have the whole pool as their UMEM. The one that sends needs that, and
/// two is what a slice has by default on a CPU with SMT.
///
/// For each socket, the kernel takes about 120 bytes for each chunk of its UMEM. The pool grows with
/// the queues, so that would grow with their square. Each further queue has a partition instead.
const QUEUES_ON_WHOLE_POOL: usize = 2;
/// The buffers of a partition that can be held by stages or wait to be sent, before new frames are
/// copied.
const PARTITION_SLACK: usize = 512;
/// The most that the pool adds to a partition in order to start it on a page.
const PARTITION_PADDING: usize = 32;

pub struct Sizing {
    /// The device's queues that the slice opens.
    pub queues: Vec<usize>,
    /// The entries of each RX ring.
    pub ring: usize,
    /// The buffers that each queue keeps with the kernel for receiving.
    pub fill: usize,
}

impl Sizing {
    /// `ring` is the port's `ring=`.
    pub fn for_copy_mode(queues: Vec<usize>, ring: Option<usize>) -> Self {
        let even = (RECEIVE_BUDGET / queues.len().next_power_of_two()).max(MIN_RECEIVE_RING);
        let ring = ring.unwrap_or(even);
        Sizing { queues, ring, fill: ring }
    }

    /// A zero-copy driver receives the host's frames into our buffers too, even if we only send. So it
    /// gets enough to keep its own ring full, also while we are stopped and our RX ring is full.
    pub fn for_zero_copy(queues: Vec<usize>, ring: Option<usize>, nic_ring: Option<usize>) -> Self {
        let sizing = Self::for_copy_mode(queues, ring);
        let nic_ring = nic_ring.filter(|&size| size > 0).unwrap_or(USUAL_NIC_RING);
        Sizing { fill: sizing.ring + nic_ring + DRIVER_SLACK, ..sizing }
    }

    /// The size of the partition for the queue at this position in the list, if it is to have one.
    pub fn partition(&self, position: usize) -> Option<usize> {
        (position >= QUEUES_ON_WHOLE_POOL).then_some(self.fill + PARTITION_SLACK)
    }

    /// How many buffers the pool needs for all of the queues.
    pub fn buffers(&self) -> usize {
        let of_queue = |position| match self.partition(position) {
            Some(buffers) => buffers + PARTITION_PADDING,
            None => self.fill,
        };
        TRANSMIT_RING + (0..self.queues.len()).map(of_queue).sum::<usize>()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_kernels_records_of_chunks_grow_no_faster_than_the_queues() {
        let records = |count: usize| {
            let sizing = Sizing::for_zero_copy((0..count).collect(), None, Some(1024));
            let umem = |position| sizing.partition(position).unwrap_or(sizing.buffers());
            (0..count).map(umem).sum::<usize>()
        };
        assert!(records(16) <= 5 * records(4) && records(64) <= 5 * records(16));
    }
}
