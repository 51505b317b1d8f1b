//! The part of a pool that all threads share, and the way back for frames freed on another thread.
//!
//! Such a *remote free* goes to a small per-thread cache first, and from there to the pool's remote
//! free list with up to 63 others. If the pool itself is gone, its memory stays until the last frame
//! is back.

use super::{CaptureInfo, Disposition, Frame, Geometry, Metadata, PoolId, SMALL_BUFFER, Slot};
use crate::sys::memory::{Mapping, Region};
use std::cell::RefCell;
use std::io;
use std::os::fd::OwnedFd;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

const CACHE_SIZE: usize = 64;

/// The part of a pool that all threads share.
pub(super) struct PoolShared {
    pub buffers: Region,
    slots: Mapping,
    pub geometry: Geometry,
    /// If a peer has lent us one of our own pools back, the identity of that pool.
    pub original: Option<PoolId>,
    /// What a borrower of this memory has to keep open, or `None` once it may not be passed on.
    pub leases: Mutex<Option<Vec<OwnedFd>>>,
    /// Whether `leases` is `None`.
    pub retired: AtomicBool,
    /// A hint that `remote_frees.returned` is not empty, so that the pool need not lock to find out.
    pub has_remote_frees: AtomicBool,
    pub remote_frees: Mutex<RemoteFreeList>,
}

/// The addresses needed to make a pool's frames, copied so that they can stay in registers.
#[derive(Clone, Copy)]
pub(super) struct PoolLayout {
    shared: NonNull<PoolShared>,
    slots: NonNull<Slot>,
    buffers: NonNull<u8>,
    pub geometry: Geometry,
}

impl PoolLayout {
    /// A fresh frame of `len` bytes from `start` in buffer `index`.
    ///
    /// # Safety
    /// The buffer must exist, have those bytes and have no other frame, and the memory must be
    /// [kept](PoolShared::keep_for_frames) for this one.
    #[inline(always)]
    pub unsafe fn frame(self, index: usize, start: usize, len: usize) -> Frame {
        let (offset, capacity) = self.geometry.buffer(index);
        // SAFETY: passed on to the caller.
        unsafe {
            let slot = self.slots.add(index);
            slot.write(Slot {
                buffer: self.buffers.add(offset),
                shared: self.shared,
                index: index as u32,
                start: start as u32,
                len: len as u32,
                chunks: (capacity / SMALL_BUFFER) as u8,
                capture_info: CaptureInfo::default(),
                disposition: Disposition::Counted,
                metadata: Metadata::default(),
            });
            Frame(slot)
        }
    }
}

/// Frames that were freed away from their pool, until the pool takes them back.
pub(super) struct RemoteFreeList {
    /// Has capacity for every slot of the pool.
    pub returned: Vec<NonNull<Slot>>,
    /// Set once the pool is dropped: the length of `returned` when every frame is back, and the
    /// reference that keeps the memory until then.
    pub orphaned: Option<(usize, Arc<PoolShared>)>,
}

// SAFETY: the pointers are frames without their handles, and frames are `Send`.
unsafe impl Send for RemoteFreeList {}

impl PoolShared {
    /// `buffers` must be as long as `geometry` says.
    pub fn new(
        buffers: Region,
        geometry: Geometry,
        original: Option<PoolId>,
        leases: Vec<OwnedFd>,
    ) -> io::Result<Arc<Self>> {
        let frames = geometry.size.frames();
        assert!(geometry.bytes().is_some_and(|bytes| bytes <= buffers.len()));
        Ok(Arc::new(PoolShared {
            buffers,
            slots: Mapping::anonymous(frames * size_of::<Slot>())?,
            geometry,
            original,
            leases: Mutex::new(Some(leases)),
            retired: AtomicBool::new(false),
            has_remote_frees: AtomicBool::new(false),
            remote_frees: Mutex::new(RemoteFreeList {
                returned: Vec::with_capacity(frames),
                orphaned: None,
            }),
        }))
    }

    #[inline]
    pub fn layout(self: &Arc<Self>) -> PoolLayout {
        PoolLayout {
            // SAFETY: an `Arc` is not null.
            shared: unsafe { NonNull::new_unchecked(Arc::as_ptr(self).cast_mut()) },
            slots: self.slots.at(0, self.geometry.size.frames()),
            buffers: self.buffers.start(),
            geometry: self.geometry,
        }
    }

    /// Empties the remote free list into `take`. `inspect` sees them all first.
    #[inline(always)]
    pub fn take_remote_frees(
        &self,
        inspect: impl FnOnce(&[Frame]),
        mut take: impl FnMut(Frame, Disposition),
    ) {
        let mut remote_frees = self.remote_frees();
        self.has_remote_frees.store(false, Ordering::Relaxed);
        let slots = remote_frees.returned.as_ptr();
        let count = remote_frees.returned.len();
        // SAFETY: a frame is its slot's pointer, and the list owns these slots.
        inspect(unsafe { std::slice::from_raw_parts(slots.cast(), count) });
        for mut frame in remote_frees.returned.drain(..).map(Frame) {
            let disposition = frame.slot().disposition;
            if disposition != Disposition::Counted {
                frame.slot_mut().disposition = Disposition::Counted;
            }
            take(frame, disposition);
        }
    }

    /// Keeps the memory, once its owner is gone, until `outstanding` frames have come back.
    pub fn keep_for_frames(self: &Arc<Self>, outstanding: usize) {
        flush_remote_frees();
        let mut remote_frees = self.remote_frees();
        if remote_frees.returned.len() < outstanding {
            remote_frees.orphaned = Some((outstanding, Arc::clone(self)));
        }
    }

    pub fn remote_frees(&self) -> MutexGuard<'_, RemoteFreeList> {
        self.remote_frees.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Gathers one thread's remote frees, so that a pool's lock is taken once for a batch.
struct FreeCache {
    slots: [NonNull<Slot>; CACHE_SIZE],
    len: usize,
}

thread_local! {
    static FREE_CACHE: RefCell<FreeCache> =
        const { RefCell::new(FreeCache { slots: [NonNull::dangling(); CACHE_SIZE], len: 0 }) };
}

impl FreeCache {
    #[inline(never)]
    fn flush(&mut self) {
        let mut rest = &self.slots[..std::mem::take(&mut self.len)];
        while let Some(&first) = rest.first() {
            // SAFETY: the cache owns the slots in `rest`.
            let shared = |slot: NonNull<Slot>| unsafe { slot.as_ref() }.shared;
            let run = rest.iter().take_while(|&&slot| shared(slot) == shared(first)).count();
            // SAFETY: they are of one pool, and are not looked at again.
            unsafe { return_to_pool(&rest[..run]) };
            rest = &rest[run..];
        }
    }
}

impl Drop for FreeCache {
    fn drop(&mut self) {
        self.flush();
    }
}

/// Frees a frame without access to its pool.
///
/// # Safety
/// The caller must own `slot`, and gives it up.
#[inline]
pub(super) unsafe fn free_remotely(slot: NonNull<Slot>) {
    let cached = FREE_CACHE.try_with(|cache| {
        let cache = &mut *cache.borrow_mut();
        cache.slots[cache.len] = slot;
        cache.len += 1;
        if cache.len == CACHE_SIZE {
            cache.flush();
        }
    });
    if cached.is_err() {
        // SAFETY: passed on to the caller. The thread is ending and its cache is gone.
        unsafe { return_to_pool(&[slot]) };
    }
}

/// Frees `frames` under one lock. Returns false, and does nothing, unless they are all of one pool.
pub(super) fn free_all_remotely(frames: &mut Vec<Frame>) -> bool {
    if frames.is_empty()
        || frames.iter().any(|frame| frame.slot().shared != frames[0].slot().shared)
    {
        return false;
    }
    // SAFETY: a frame is its slot's pointer, and the vector forgets the frames before they are given up.
    unsafe {
        let slots = std::slice::from_raw_parts(frames.as_ptr().cast(), frames.len());
        frames.set_len(0);
        return_to_pool(slots);
    }
    true
}

/// Returns the frames in this thread's cache to their pools, without waiting for it to fill.
#[inline]
pub(super) fn flush_remote_frees() {
    let _ = FREE_CACHE.try_with(|cache| {
        if cache.borrow().len > 0 {
            cache.borrow_mut().flush();
        }
    });
}

/// # Safety
/// The caller must own the `slots`, all of one pool, and gives them up.
unsafe fn return_to_pool(slots: &[NonNull<Slot>]) {
    // SAFETY: while a slot is in use, its pool or `RemoteFreeList::orphaned` holds a count of the `Arc`.
    let shared = unsafe {
        let shared = slots[0].as_ref().shared.as_ptr();
        Arc::increment_strong_count(shared);
        Arc::from_raw(shared)
    };
    let mut remote_frees = shared.remote_frees();
    remote_frees.returned.extend_from_slice(slots);
    shared.has_remote_frees.store(true, Ordering::Relaxed);
    let returned = remote_frees.returned.len();
    remote_frees.orphaned.take_if(|(expected, _)| *expected == returned);
}
