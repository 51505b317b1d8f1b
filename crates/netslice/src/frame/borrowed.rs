//! Pools between processes: frames in the memory of a peer, and our memory as a peer gets it.

use super::shared::{self, PoolShared};
use super::{Disposition, Frame, Geometry, PoolId};
use crate::sys::memory::Region;
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

/// The memory of a pool, ours or borrowed.
pub struct PoolMemory(Arc<PoolShared>);

fn own_pools() -> MutexGuard<'static, Vec<Weak<PoolShared>>> {
    static POOLS: Mutex<Vec<Weak<PoolShared>>> = Mutex::new(Vec::new());
    POOLS.lock().unwrap_or_else(PoisonError::into_inner)
}

fn identity(region: &Region) -> Option<(u64, u64)> {
    rustix::fs::fstat(region.file()).ok().map(|file| (file.st_dev, file.st_ino))
}

impl PoolMemory {
    /// Registers a pool of our own, so that it is recognised when it comes back through a pipe.
    pub(super) fn register(shared: &Arc<PoolShared>) {
        let mut pools = own_pools();
        pools.retain(|pool| pool.strong_count() > 0);
        pools.push(Arc::downgrade(shared));
    }

    pub fn of(frame: &Frame) -> Self {
        let shared = frame.slot().shared.as_ptr();
        // SAFETY: the pointer is that of an `Arc`, which lives as long as the frame.
        unsafe {
            Arc::increment_strong_count(shared);
            PoolMemory(Arc::from_raw(shared))
        }
    }

    #[inline]
    pub fn id(&self) -> PoolId {
        PoolId::of_shared(&self.0)
    }

    pub fn geometry(&self) -> Geometry {
        self.0.geometry
    }

    pub fn file(&self) -> BorrowedFd<'_> {
        self.0.buffers.file()
    }

    /// The leases under which it was borrowed, or `None` if it may not be passed on any more.
    pub fn leases(&self) -> MutexGuard<'_, Option<Vec<OwnedFd>>> {
        self.0.leases.lock().unwrap_or_else(PoisonError::into_inner)
    }

    #[inline]
    pub fn is_retired(&self) -> bool {
        self.0.retired.load(Relaxed)
    }
}

/// A peer's pool. It makes at most one frame for each buffer, whatever the peer says.
pub struct BorrowedPool {
    shared: Arc<PoolShared>,
    /// The pool of our own that this is another view of. It is kept so that no other gets its identity.
    _original: Option<Arc<PoolShared>>,
    held: Vec<bool>,
    out: usize,
    /// Frames that will never come back.
    forfeited: usize,
}

/// What [`BorrowedPool::collect`] has given back.
#[derive(Default)]
pub struct Collected {
    pub buffers: usize,
    pub large: usize,
    /// How many of the frames were dropped without being counted.
    pub abandoned: u64,
}

impl BorrowedPool {
    /// `leases` must not be empty.
    pub fn adopt(file: OwnedFd, geometry: Geometry, leases: Vec<OwnedFd>) -> io::Result<Self> {
        let bytes = geometry.bytes().ok_or_else(|| io::Error::other("no pool is of that size"))?;
        let seals = rustix::fs::fcntl_get_seals(&file)?;
        if !seals.contains(rustix::fs::SealFlags::SHRINK) {
            return Err(io::Error::other("the pool is not sealed"));
        }
        let region = Region::adopt(file, bytes, true)?;
        let same = |shared: &Arc<PoolShared>| {
            shared.geometry == geometry && identity(&shared.buffers) == identity(&region)
        };
        let original = own_pools().iter().filter_map(Weak::upgrade).find(same);
        let shared =
            PoolShared::new(region, geometry, original.as_ref().map(PoolId::of_shared), leases)?;
        let held = vec![false; geometry.size.frames()];
        Ok(BorrowedPool { shared, _original: original, held, out: 0, forfeited: 0 })
    }

    /// Appends the frame of each descriptor, which is an index, a start and a length. It stops at one
    /// that points outside its buffer, or at a buffer that we hold. Returns the frames' length, and
    /// how many are large.
    #[inline]
    pub fn claim(
        &mut self,
        descriptors: impl Iterator<Item = [usize; 3]>,
        out: &mut Vec<Frame>,
    ) -> (u64, usize) {
        let held = &mut self.held[..];
        let layout = self.shared.layout();
        let first = out.len();
        let mut bytes = 0;
        let mut large = 0;
        for [index, start, len] in descriptors {
            let Some(held @ false) = held.get_mut(index) else { break };
            let capacity = layout.geometry.buffer(index).1;
            if start.saturating_add(len) > capacity {
                break;
            }
            *held = true;
            // SAFETY: `held` has a place for each buffer, and said that it has no other frame. The
            // bytes are inside it, and dropping `self` sees to the rest.
            let frame = unsafe { layout.frame(index, start, len) };
            frame.prefetch();
            out.push(frame);
            bytes += len as u64;
            large += usize::from(index >= layout.geometry.size.small);
        }
        self.out += out.len() - first;
        (bytes, large)
    }

    /// Calls `give_back` with the index of each buffer whose frame was freed.
    #[inline(always)]
    pub fn collect(&mut self, mut give_back: impl FnMut(usize)) -> Collected {
        let mut collected = Collected::default();
        if self.out == 0 {
            return collected;
        }
        shared::flush_remote_frees();
        if self.shared.has_remote_frees.load(Relaxed) {
            let held = &mut self.held[..];
            let mut forfeited = 0;
            self.shared.take_remote_frees(
                |_| {},
                |frame, disposition| {
                    let index = frame.slot().index as usize;
                    let is_large = frame.is_large();
                    std::mem::forget(frame);
                    collected.abandoned += u64::from(disposition == Disposition::Abandoned);
                    if disposition == Disposition::Forfeited {
                        forfeited += 1;
                    } else {
                        held[index] = false;
                        collected.buffers += 1;
                        collected.large += usize::from(is_large);
                        give_back(index);
                    }
                },
            );
            self.out -= collected.buffers + forfeited;
            self.forfeited += forfeited;
        }
        collected
    }

    /// Frames that have not been freed.
    #[inline]
    pub fn out(&self) -> usize {
        self.out
    }

    /// The buffers that have not been given back.
    pub fn holdings(&self) -> impl Iterator<Item = usize> + '_ {
        let held = self.held.iter().enumerate().filter(|(_, held)| **held);
        held.map(|(index, _)| index).take(self.out + self.forfeited)
    }

    /// Stops its frames from being lent on, and takes the leases back.
    pub fn retire(&self) -> Vec<OwnedFd> {
        self.shared.retired.store(true, Relaxed);
        PoolMemory(Arc::clone(&self.shared)).leases().take().unwrap_or_default()
    }

    /// Keeps `leases` open for as long as any of its frames exists.
    pub fn keep_with_frames(&self, leases: Vec<OwnedFd>) {
        let memory = PoolMemory(Arc::clone(&self.shared));
        memory.leases().get_or_insert_default().extend(leases);
    }
}

impl Drop for BorrowedPool {
    fn drop(&mut self) {
        self.shared.keep_for_frames(self.out);
    }
}
