//! The free buffers of a pool, sorted by who may take them.
//!
//! Each list is a stack, so that the buffer most likely to be in the cache is used next.

use super::Frame;
use std::ops::Range;

/// Partitions start at multiples of this many buffers, which is a page boundary on every CPU.
const GRANULE: usize = 32;

/// A run of small buffers that is set aside for one RX queue. Such a buffer can be kept and sent
/// like any other, and returns to its partition when it is freed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Partition {
    number: usize,
    /// The indices of its buffers.
    pub indices: Range<usize>,
}

pub(super) struct FreeLists {
    /// The small buffers that belong to no partition.
    pub small: Vec<Frame>,
    pub large: Vec<Frame>,
    /// The buffers with a lower index belong in `small`.
    pub common_end: u32,
    partitions: Vec<Vec<Frame>>,
    /// The number of the partition that each granule belongs to, from `common_end` on.
    partition_of: Vec<usize>,
}

impl FreeLists {
    /// The indices of the `small` buffers are below `small_end`.
    pub fn new(small: Vec<Frame>, large: Vec<Frame>, small_end: usize) -> Self {
        FreeLists {
            small,
            large,
            common_end: small_end as u32,
            partitions: Vec::new(),
            partition_of: vec![0; small_end.div_ceil(GRANULE)],
        }
    }

    /// `frame` must be of this pool.
    #[inline(always)]
    pub fn push(&mut self, frame: Frame) {
        if frame.slot().index < self.common_end {
            self.small.push(frame);
        } else {
            self.push_uncommon(frame);
        }
    }

    #[inline(never)]
    fn push_uncommon(&mut self, frame: Frame) {
        if frame.is_large() {
            self.large.push(frame);
        } else {
            let number = self.partition_of[frame.slot().index as usize / GRANULE];
            self.partitions[number].push(frame);
        }
    }

    /// Sets aside at least `count` buffers whose indices are `stride` apart, from the end of the
    /// common ones. Returns `None` if any of them is in use.
    pub fn split_off(&mut self, count: usize, stride: usize) -> Option<Partition> {
        let end = self.common_end as usize;
        let start = end.checked_sub(count * stride)? / GRANULE * GRANULE;
        let is_inside = |frame: &Frame| frame.slot().index as usize >= start;
        if self.small.iter().filter(|frame| is_inside(frame)).count() * stride != end - start {
            return None;
        }
        let number = self.partitions.len();
        self.partitions.push(self.small.extract_if(.., |frame| is_inside(frame)).collect());
        self.partition_of[start / GRANULE..end.div_ceil(GRANULE)].fill(number);
        self.common_end = start as u32;
        Some(Partition { number, indices: start..end })
    }

    #[inline]
    pub fn of(&mut self, partition: &Partition) -> &mut Vec<Frame> {
        &mut self.partitions[partition.number]
    }

    pub fn len(&self) -> usize {
        self.small.len() + self.large.len() + self.partitions.iter().map(Vec::len).sum::<usize>()
    }
}

/// The buffers go with the pool's memory, so they must not be freed one by one.
impl Drop for FreeLists {
    fn drop(&mut self) {
        for list in self.partitions.iter_mut().chain([&mut self.small, &mut self.large]) {
            list.drain(..).for_each(std::mem::forget);
        }
    }
}
