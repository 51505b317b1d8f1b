//! A slice's buffers. Only the owning thread takes from a pool, so that needs no lock.

use super::free_lists::{FreeLists, Partition};
use super::shared::{self, PoolShared};
use super::{Disposition, Frame, HEADROOM, LARGE_BUFFER, PoolMemory, SMALL_BUFFER};
use crate::sys::memory::Region;
use std::io;
use std::mem::ManuallyDrop;
use std::ops::{Add, Range};
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering;

/// How many buffers of each class.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PoolSize {
    pub small: usize,
    pub large: usize,
}

impl PoolSize {
    pub fn frames(self) -> usize {
        self.small.saturating_add(self.large)
    }

    /// How many of the first `frames` fit within this size, taken as a limit: at most `small`
    /// frames in all, of which at most `large` are large.
    #[inline]
    pub fn fitting(self, frames: &[Frame]) -> usize {
        let mut large = 0;
        let within = |frame: &&Frame| {
            large += usize::from(frame.is_large());
            large <= self.large
        };
        frames.iter().take(self.small).take_while(within).count()
    }
}

impl Add for PoolSize {
    type Output = PoolSize;

    fn add(self, more: PoolSize) -> PoolSize {
        let small = self.small.saturating_add(more.small);
        PoolSize { small, large: self.large.saturating_add(more.large) }
    }
}

/// The size of a pool's small buffers, which is the chunk size of its AF_XDP UMEM.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum SmallBuffers {
    /// 2 KiB.
    #[default]
    Ordinary = 1,
    /// 4 KiB. Each takes the place of two ordinary buffers, and has the index of the first.
    Wide = 2,
}

impl SmallBuffers {
    pub const fn bytes(self) -> usize {
        self as usize * SMALL_BUFFER
    }

    /// The longest frame that such a buffer is handed out for.
    pub const fn longest_frame(self) -> usize {
        self.bytes() - HEADROOM
    }
}

/// Where a pool's buffers are: the small ones first, which are the UMEM, and then the large.
///
/// A pipe's peer is told this. It counts in ordinary buffers, so a wide one counts twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Geometry {
    pub size: PoolSize,
    pub large_buffer: usize,
}

impl Geometry {
    const MAX_FRAMES: usize = 1 << 23;
    /// A slot counts the small buffers in it with one byte.
    const MAX_BUFFER: usize = u8::MAX as usize * SMALL_BUFFER;

    /// The length of the memory, or `None` if no pool looks like this.
    pub fn bytes(self) -> Option<usize> {
        let Geometry { size, large_buffer } = self;
        let valid = (1..=Self::MAX_FRAMES).contains(&size.frames())
            && (LARGE_BUFFER..=Self::MAX_BUFFER).contains(&large_buffer)
            && large_buffer.is_multiple_of(SMALL_BUFFER);
        valid.then(|| size.small * SMALL_BUFFER + size.large * large_buffer)
    }

    /// The offset and capacity of a buffer.
    #[inline]
    pub(super) fn buffer(self, index: usize) -> (usize, usize) {
        match index.checked_sub(self.size.small) {
            None => (index * SMALL_BUFFER, SMALL_BUFFER),
            Some(n) => (self.size.small * SMALL_BUFFER + n * self.large_buffer, self.large_buffer),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PoolId(usize);

impl PoolId {
    #[inline]
    pub(super) fn of(shared: NonNull<PoolShared>) -> Self {
        PoolId(shared.addr().get())
    }

    #[inline]
    pub(super) fn of_shared(shared: &Arc<PoolShared>) -> Self {
        PoolId(Arc::as_ptr(shared).addr())
    }
}

/// Small buffers, and large ones for jumbo frames and super-frames.
pub struct Pool {
    shared: Arc<PoolShared>,
    size: PoolSize,
    small_buffers: SmallBuffers,
    longest_small: usize,
    longest: usize,
    free: FreeLists,
    abandoned: u64,
    forfeited: usize,
    /// While a probe records drops, abandoned frames wait here so that it can see them.
    pub abandoned_frames: Option<Vec<Frame>>,
}

impl Pool {
    pub fn new(size: PoolSize, longest: usize, node: Option<usize>) -> io::Result<Self> {
        Self::with(SmallBuffers::Ordinary, size, longest, node)
    }

    pub fn with(
        small_buffers: SmallBuffers,
        size: PoolSize,
        longest: usize,
        node: Option<usize>,
    ) -> io::Result<Self> {
        let stride = small_buffers as usize;
        let small_end = size.small.saturating_mul(stride);
        let large_buffer = (longest + HEADROOM).next_multiple_of(SMALL_BUFFER).max(LARGE_BUFFER);
        let geometry = Geometry { size: PoolSize { small: small_end, ..size }, large_buffer };
        let bytes = geometry.bytes().ok_or(io::ErrorKind::OutOfMemory)?;
        let shared = PoolShared::new(Region::new(bytes, node)?, geometry, None, Vec::new())?;
        PoolMemory::register(&shared);
        // SAFETY: each index is used once, and dropping the pool sees to the rest.
        let frame = |index: usize| unsafe { shared.layout().frame(index, 0, 0) };
        let small_frame = |number: usize| {
            let mut small = frame(number * stride);
            // No frame is made for the index in between, so this one can have its bytes too.
            small.slot_mut().chunks = stride as u8;
            small
        };
        let small = (0..size.small).rev().map(small_frame).collect();
        let large = (small_end..geometry.size.frames()).rev().map(frame).collect();
        Ok(Pool {
            free: FreeLists::new(small, large, small_end),
            shared,
            size,
            small_buffers,
            longest_small: small_buffers.longest_frame(),
            longest: large_buffer - HEADROOM,
            abandoned: 0,
            forfeited: 0,
            abandoned_frames: None,
        })
    }

    #[inline]
    pub fn id(&self) -> PoolId {
        PoolId::of_shared(&self.shared)
    }

    pub fn size(&self) -> PoolSize {
        self.size
    }

    #[inline]
    pub fn small_buffers(&self) -> SmallBuffers {
        self.small_buffers
    }

    /// The indices of all small buffers. A buffer starts at its index times [`SMALL_BUFFER`].
    pub fn small_indices(&self) -> Range<usize> {
        0..self.shared.geometry.size.small
    }

    /// Sets aside at least `count` small buffers, unless too many are in use.
    pub fn partition(&mut self, count: usize) -> Option<Partition> {
        self.free.split_off(count, self.small_buffers as usize)
    }

    /// The longest frame that it has a buffer for.
    #[inline]
    pub fn longest(&self) -> usize {
        self.longest
    }

    pub fn region(&self) -> &Region {
        &self.shared.buffers
    }

    /// A frame of `len` bytes that hold whatever the buffer held before.
    #[inline(always)]
    pub fn alloc(&mut self, len: usize) -> Option<Frame> {
        let is_small = len <= self.longest_small;
        let mut frame = if is_small { self.take_small()? } else { self.take_large(len)? };
        frame.renew(len);
        Some(frame)
    }

    /// Like [`alloc`](Self::alloc), but in a large buffer whatever the length.
    pub fn alloc_large(&mut self, len: usize) -> Option<Frame> {
        let mut frame = self.take_large(len)?;
        frame.renew(len);
        Some(frame)
    }

    /// Appends up to `count` small buffers in no particular state, in one move. The caller must renew them.
    #[inline]
    pub fn take_many(&mut self, count: usize, out: &mut Vec<Frame>) {
        if self.free.small.len() < count {
            self.reclaim();
        }
        out.extend(self.free.small.drain(self.free.small.len().saturating_sub(count)..));
    }

    /// A small buffer in no particular state, for the kernel to fill.
    #[inline]
    pub fn take_small(&mut self) -> Option<Frame> {
        if self.free.small.is_empty() {
            self.reclaim();
        }
        self.free.small.pop()
    }

    /// Like [`take_small`](Self::take_small), from a partition.
    #[inline]
    pub fn take_from(&mut self, partition: &Partition) -> Option<Frame> {
        if self.free.of(partition).is_empty() {
            self.reclaim();
        }
        self.free.of(partition).pop()
    }

    #[inline(never)]
    fn take_large(&mut self, len: usize) -> Option<Frame> {
        if self.free.large.is_empty() {
            self.reclaim();
        }
        self.free.large.pop_if(|_| len <= self.longest)
    }

    /// Takes back a frame that has been accounted for, of this pool or another.
    #[inline(always)]
    pub fn free(&mut self, frame: Frame) {
        if PoolId::of(frame.slot().shared) != self.id() {
            // SAFETY: the handle is never used or dropped again.
            unsafe { shared::free_remotely(ManuallyDrop::new(frame).0) };
        } else {
            self.free.push(frame);
        }
    }

    /// Frees all of `frames`, in one move if they are small and ours. Returns their total length.
    #[inline]
    pub fn free_all(&mut self, frames: &mut Vec<Frame>) -> u64 {
        let id = self.id().0;
        let common_end = self.free.common_end;
        let mut bytes = 0;
        let mut others = 0;
        for slot in frames.iter().map(Frame::slot) {
            bytes += u64::from(slot.len);
            // This stays zero while every frame is a common one of ours, and needs no branch.
            others |= (PoolId::of(slot.shared).0 ^ id) | usize::from(slot.index >= common_end);
        }
        if others == 0 {
            self.free.small.append(frames);
        } else if frames[0].address().0 == self.id() || !shared::free_all_remotely(frames) {
            frames.drain(..).for_each(|frame| self.free(frame));
        }
        bytes
    }

    /// Frees each of `frames`. Returns how many those were, and how many of them large.
    #[inline(always)]
    pub fn free_each(&mut self, frames: impl Iterator<Item = Frame>) -> (usize, usize) {
        // The list is moved out of `self`, so that its length can stay in a register.
        let mut small = std::mem::take(&mut self.free.small);
        let id = self.id();
        let common_end = self.free.common_end;
        let before = small.len();
        let mut others = 0;
        let mut large = 0;
        for frame in frames {
            if frame.address().0 == id && frame.slot().index < common_end {
                small.push(frame);
            } else {
                others += 1;
                large += usize::from(frame.is_large());
                self.free(frame);
            }
        }
        self.free.small = small;
        (self.free.small.len() - before + others, large)
    }

    /// Takes back the frames that were freed on other threads, or went out of scope.
    #[inline]
    pub fn reclaim(&mut self) {
        shared::flush_remote_frees();
        if self.shared.has_remote_frees.load(Ordering::Relaxed) {
            self.take_remote_frees();
        }
    }

    #[inline(never)]
    fn take_remote_frees(&mut self) {
        let Pool { shared, free, abandoned, forfeited, abandoned_frames, .. } = self;
        // These buffers are the next to be used, and another core has their cache lines.
        shared.take_remote_frees(Frame::prefetch_from_other_core, |frame, disposition| {
            match (disposition, &mut *abandoned_frames) {
                (Disposition::Forfeited, _) => {
                    *forfeited += 1;
                    std::mem::forget(frame);
                }
                (Disposition::Abandoned, Some(aside)) => aside.push(frame),
                _ => {
                    *abandoned += u64::from(disposition == Disposition::Abandoned);
                    free.push(frame);
                }
            }
        });
    }

    /// Whether fewer buffers are left than one turn of the loop may need.
    #[inline]
    pub fn is_low(&self) -> bool {
        self.free.small.len() < 512 || self.free.large.len() < 8
    }

    pub fn has_buffers(&self) -> bool {
        !self.free.small.is_empty() && !self.free.large.is_empty()
    }

    /// Buffers that are not in the pool.
    pub fn outstanding(&self) -> usize {
        self.size.frames() - self.free.len() - self.forfeited
    }

    /// How many frames went out of scope without being sent, consumed or discarded.
    pub fn abandoned(&self) -> u64 {
        self.abandoned
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.abandoned_frames = None;
        self.shared.keep_for_frames(self.outstanding());
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use netslice_wire::Offload;

    fn pool() -> Pool {
        Pool::new(PoolSize { small: 200, large: 2 }, 0, None).unwrap()
    }

    #[test]
    fn a_handle_is_one_word_and_its_metadata_one_cache_line() {
        assert_eq!((size_of::<Option<Frame>>(), size_of::<super::super::Slot>()), (8, 64));
    }

    #[test]
    fn buffers_do_not_overlap_and_run_out() {
        let mut pool = pool();
        let mut frames: Vec<_> = std::iter::from_fn(|| pool.alloc(60)).collect();
        assert!(pool.alloc(Frame::MAX_LEN + 1).is_none());
        frames.extend(std::iter::from_fn(|| pool.alloc(Frame::MAX_LEN)));
        assert_eq!(frames.len(), 202);
        frames.iter_mut().zip(0..).for_each(|(frame, tag)| frame.buffer().fill(tag));
        for (frame, tag) in frames.iter_mut().zip(0..) {
            assert!(frame.buffer().iter().all(|&byte| byte == tag));
        }
    }

    #[test]
    fn wide_buffers_hold_longer_frames_and_do_not_overlap() {
        let size = PoolSize { small: 100, large: 1 };
        let mut pool = Pool::with(SmallBuffers::Wide, size, 0, None).unwrap();
        let mut frames: Vec<_> = std::iter::from_fn(|| pool.alloc(3840)).collect();
        assert_eq!(frames.len(), 100);
        assert!(frames.iter().all(|frame| !frame.is_large() && frame.exceeds_geometry()));
        frames.push(pool.alloc(3841).unwrap());
        frames.iter_mut().zip(0..).for_each(|(frame, tag)| frame.buffer().fill(tag));
        for (frame, tag) in frames.iter_mut().zip(0..) {
            assert!(frame.buffer().iter().all(|&byte| byte == tag));
        }
        pool.free_all(&mut frames);
        assert_eq!(pool.outstanding(), 0);
        assert!(!pool.alloc(1792).unwrap().exceeds_geometry());
    }

    #[test]
    fn a_partitions_buffers_return_to_it_by_every_way() {
        for small_buffers in [SmallBuffers::Ordinary, SmallBuffers::Wide] {
            let size = PoolSize { small: 200, large: 2 };
            let mut pool = Pool::with(small_buffers, size, 0, None).unwrap();
            let other = pool.partition(32).unwrap();
            let partition = pool.partition(64).unwrap();
            assert_eq!(partition.indices.end, other.indices.start);
            let ways: [fn(&mut Pool, Vec<Frame>); 4] = [
                |pool, frames| frames.into_iter().for_each(|frame| pool.free(frame)),
                |pool, mut frames| _ = pool.free_all(&mut frames),
                |pool, frames| _ = pool.free_each(frames.into_iter()),
                |_, frames| drop(frames),
            ];
            for free in ways {
                let frames: Vec<_> = std::iter::from_fn(|| pool.take_from(&partition)).collect();
                assert_eq!(frames.len(), 64);
                assert!(frames.iter().all(|frame| partition.indices.contains(&frame.address().1)));
                free(&mut pool, frames);
            }
            let common: Vec<_> = std::iter::from_fn(|| pool.take_small()).collect();
            assert!(common.iter().all(|frame| frame.address().1 < partition.indices.start));
            assert_eq!(pool.outstanding(), common.len());
            assert_eq!(pool.partition(1), None, "those buffers are in use");
        }
    }

    #[test]
    fn frames_return_from_other_threads_and_pools() {
        let mut other = pool();
        let mut pool = pool();
        let frames: Vec<_> = (0..150).map(|_| pool.alloc(60).unwrap()).collect();
        other.free(pool.alloc(9000).unwrap());
        std::thread::spawn(|| drop(frames)).join().unwrap();
        pool.reclaim();
        assert_eq!((pool.outstanding(), pool.abandoned(), other.outstanding()), (0, 150, 0));
    }

    #[test]
    fn memory_outlives_its_pool_until_the_last_frame_is_gone() {
        let mut pool = pool();
        let shared = Arc::downgrade(&pool.shared);
        let mut frame = pool.alloc(60).unwrap();
        drop(pool);
        frame.fill(7);
        assert!(shared.upgrade().is_some());
        drop(frame);
        shared::flush_remote_frees();
        assert!(shared.upgrade().is_none());
    }

    #[test]
    fn a_frame_grows_to_its_whole_buffer_from_either_end() {
        let mut pool = pool();
        let mut frame = pool.alloc(3).unwrap();
        frame.copy_from_slice(b"abc");
        frame.set_offload(Offload::unfinished(2, 6));
        frame.prepend(1500).unwrap().fill(1);
        frame.append(SMALL_BUFFER - 1503).unwrap().fill(2);
        assert_eq!(frame.offload().checksum(), Some((1502, 6)));
        assert!(frame.append(1).is_err() && frame.prepend(1).is_err());
        assert!(frame.append(usize::MAX).is_err() && frame.prepend(usize::MAX).is_err());
        frame.trim_front(1499);
        frame.truncate(5);
        assert_eq!((&frame[..], frame.offload().checksum()), (&b"\x01abc\x02"[..], Some((3, 6))));
    }
}
