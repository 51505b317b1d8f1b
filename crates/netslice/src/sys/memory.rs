//! Memory mappings, shared regions on huge pages, memory locking and prefetching.

use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, fcntl_get_seals, memfd_create};
use rustix::fs::{fstat, fstatfs, ftruncate};
use rustix::mm::{MapFlags, MlockAllFlags, ProtFlags, mlockall, mmap, mmap_anonymous, munmap};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr::{NonNull, null_mut};
use std::sync::atomic::{AtomicU16, AtomicU64};

const HUGE_PAGE: usize = 2 << 20;
const MADV_COLLAPSE: i32 = 25;
const MPOL_PREFERRED: usize = 1;
const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

/// A range of addresses that is unmapped when dropped.
#[derive(Debug)]
pub struct Mapping {
    start: NonNull<u8>,
    len: usize,
}

// SAFETY: a mapping only hands out raw pointers, and their user is responsible for each access.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// Maps zeroed private memory.
    pub fn anonymous(len: usize) -> io::Result<Self> {
        // SAFETY: the kernel picks an unused address.
        let start = unsafe { mmap_anonymous(null_mut(), len, READ_WRITE, MapFlags::PRIVATE) }?;
        Self::own(start.cast(), len)
    }

    /// Maps a ring that a socket shares with the kernel.
    pub fn of(socket: impl AsFd, offset: u64, len: usize) -> io::Result<Self> {
        let flags = MapFlags::SHARED | MapFlags::POPULATE;
        // SAFETY: the kernel picks an unused address.
        let start = unsafe { mmap(null_mut(), len, READ_WRITE, flags, socket, offset) }?;
        Self::own(start.cast(), len)
    }

    fn own(start: *mut u8, len: usize) -> io::Result<Self> {
        Ok(Mapping { start: NonNull::new(start).ok_or(io::ErrorKind::OutOfMemory)?, len })
    }

    /// A pointer to `count` values of `T`. Panics unless they are aligned and inside the mapping.
    #[inline]
    pub fn at<T>(&self, offset: usize, count: usize) -> NonNull<T> {
        assert!(offset <= self.len && count * size_of::<T>() <= self.len - offset);
        assert!(offset.is_multiple_of(align_of::<T>()));
        // SAFETY: the offset is inside the mapping.
        unsafe { self.start.add(offset).cast() }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the range is ours, and whoever holds a pointer into it also holds `self`.
        let _ = unsafe { munmap(self.start.as_ptr().cast(), self.len) };
    }
}

/// Memory that can be shared: a sealed memfd, mapped.
#[derive(Debug)]
pub struct Region {
    file: OwnedFd,
    /// The mapped address range. The region starts `offset` bytes into it, where it is aligned.
    reservation: Mapping,
    offset: usize,
    len: usize,
    pub huge_pages: bool,
}

impl Region {
    /// Uses reserved huge pages if there are enough, else transparent ones, else small pages.
    pub fn new(len: usize, node: Option<usize>) -> io::Result<Self> {
        let len = len.next_multiple_of(HUGE_PAGE);
        let reserved = MemfdFlags::HUGETLB | MemfdFlags::HUGE_2MB;
        let map = |kind| Self::map(sealed_file("netslice-pool", len, kind)?, len, node);
        if let Ok(region) = map(reserved).and_then(Self::populated) {
            return Ok(Region { huge_pages: true, ..region });
        }
        // `MADV_COLLAPSE` copies the small pages that it finds, and needs only one in each huge
        // page.
        let region = map(MemfdFlags::empty())?;
        for start in (0..len).step_by(HUGE_PAGE) {
            region.advise(start..start + 1, libc::MADV_POPULATE_WRITE)?;
        }
        let huge_pages = region.advise(0..len, MADV_COLLAPSE).is_ok();
        Region { huge_pages, ..region }.populated()
    }

    /// Allocates a region on small pages, for data that would not fill a huge page.
    pub fn small(len: usize) -> io::Result<Self> {
        let len = len.next_multiple_of(rustix::param::page_size());
        Self::map(sealed_file("netslice-rings", len, MemfdFlags::empty())?, len, None)?.populated()
    }

    /// Maps the first `len` bytes of another process's memory.
    ///
    /// Touching a page that the file no longer has raises SIGBUS, so the file must be a memfd that
    /// is sealed against shrinking. Huge pages can be removed despite the seal, so they need
    /// `trusted`, which accepts any file.
    pub fn adopt(file: OwnedFd, len: usize, trusted: bool) -> io::Result<Self> {
        let sealed = fcntl_get_seals(&file).is_ok_and(|seals| seals.contains(SealFlags::SHRINK));
        let system = fstatfs(&file)?;
        if !trusted && (!sealed || system.f_type != libc::TMPFS_MAGIC) {
            return Err(io::Error::other(
                "it needs `trusted`, as it is no sealed memfd on small pages",
            ));
        }
        if len == 0 || (fstat(&file)?.st_size as u64) < len as u64 {
            return Err(io::Error::other("it is shorter than was said"));
        }
        Self::place(file, len, (system.f_bsize as usize).max(HUGE_PAGE))
    }

    /// Maps `file` at an aligned address, as huge pages require. If the kernel's own choice is not
    /// aligned, this reserves a larger range and maps inside it.
    fn place(file: OwnedFd, len: usize, alignment: usize) -> io::Result<Self> {
        let whole = len.next_multiple_of(alignment);
        // SAFETY: the kernel picks an unused address.
        let start = unsafe { mmap(null_mut(), whole, READ_WRITE, MapFlags::SHARED, &file, 0) }?;
        let anywhere = Mapping::own(start.cast(), whole)?;
        if anywhere.start.align_offset(alignment) == 0 {
            return Ok(Region { file, reservation: anywhere, offset: 0, len, huge_pages: false });
        }
        drop(anywhere);
        let reserved = whole + alignment;
        // SAFETY: the kernel picks an unused address.
        let reservation =
            unsafe { mmap_anonymous(null_mut(), reserved, ProtFlags::empty(), MapFlags::PRIVATE) }?;
        let reservation = Mapping::own(reservation.cast(), reserved)?;
        let offset = reservation.start.align_offset(alignment);
        let region = Region { file, reservation, offset, len, huge_pages: false };
        let start = region.start().as_ptr().cast();
        let flags = MapFlags::SHARED | MapFlags::FIXED;
        // SAFETY: this replaces only a part of our own reservation, which nothing refers to.
        if let Err(error) = unsafe { mmap(start, len, READ_WRITE, flags, &region.file, 0) } {
            // The failed call may have left a hole, which another thread may have mapped by now.
            std::mem::forget(region.reservation);
            return Err(error.into());
        }
        Ok(region)
    }

    fn map(file: OwnedFd, len: usize, node: Option<usize>) -> io::Result<Self> {
        let region = Self::place(file, len, HUGE_PAGE)?;
        if let Some(node) = node {
            region.prefer_node(node);
        }
        let _ = region.advise(0..len, libc::MADV_HUGEPAGE);
        Ok(region)
    }

    /// Faults in every page. Unlike touching the pages, this reports a shortage instead of raising
    /// SIGBUS.
    fn populated(self) -> io::Result<Self> {
        self.advise(0..self.len, libc::MADV_POPULATE_WRITE)?;
        Ok(self)
    }

    pub fn file(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    #[inline]
    fn bytes_at(&self, offset: usize, len: usize) -> Option<*mut u8> {
        // SAFETY: the offset is inside the region, which is inside the reservation.
        (offset <= self.len && len <= self.len - offset)
            .then(|| unsafe { self.reservation.start.as_ptr().add(self.offset + offset) })
    }

    /// `count` atomic words at `offset`, which another process may change at any time. Returns
    /// `None` unless they are aligned and inside the region.
    #[inline]
    pub fn words<Word: SharedWord>(&self, offset: usize, count: usize) -> Option<&[Word]> {
        let start = self.bytes_at(offset, count.checked_mul(size_of::<Word>())?)?.cast::<Word>();
        // SAFETY: they are mapped for as long as `self` lives, and any bits are a valid atomic.
        start.is_aligned().then(|| unsafe { std::slice::from_raw_parts(start, count) })
    }

    /// Copies out of a region that no frame points into. Returns whether the range is inside.
    #[inline]
    pub fn read(&self, offset: usize, to: &mut [u8]) -> bool {
        let Some(from) = self.bytes_at(offset, to.len()) else { return false };
        // SAFETY: both ranges are valid. A peer that writes meanwhile only changes the bytes.
        unsafe { copy(from, to.as_mut_ptr(), to.len()) };
        true
    }

    /// Copies into the region, under the same conditions as [`read`](Self::read).
    #[inline]
    pub fn write(&self, offset: usize, from: &[u8]) -> bool {
        let Some(to) = self.bytes_at(offset, from.len()) else { return false };
        // SAFETY: as above.
        unsafe { copy(from.as_ptr(), to, from.len()) };
        true
    }

    #[inline]
    pub fn prefetch(&self, offset: usize, to_write: bool) {
        let address = self.start().as_ptr().wrapping_add(offset);
        if to_write { prefetch_to_write(address) } else { prefetch(address) }
    }

    #[inline]
    pub fn start(&self) -> NonNull<u8> {
        // SAFETY: `place` left the offset inside the reservation.
        unsafe { self.reservation.start.add(self.offset) }
    }

    fn advise(&self, range: Range<usize>, advice: i32) -> io::Result<()> {
        let start = self.bytes_at(range.start, range.len()).ok_or(io::ErrorKind::InvalidInput)?;
        // SAFETY: the range is ours, and no advice given here changes its contents.
        let result = unsafe { libc::madvise(start.cast(), range.len(), advice) };
        super::check(result).map(drop)
    }

    /// Sets the region's preferred NUMA node. If that is refused, pages still come from the node of
    /// the CPU that faults them in.
    fn prefer_node(&self, node: usize) {
        let mut nodes = [0u64; 16];
        if let Some(word) = nodes.get_mut(node / 64) {
            *word = 1 << (node % 64);
            let start = self.start().as_ptr();
            let bits = nodes.len() * 64;
            // SAFETY: the range is ours, and the kernel reads `bits` bits of `nodes`.
            unsafe {
                libc::syscall(libc::SYS_mbind, start, self.len, MPOL_PREFERRED, &nodes, bits, 0)
            };
        }
    }
}

/// The atomic integers, for which any bits are valid.
pub trait SharedWord: Sync {}
impl SharedWord for AtomicU16 {}
impl SharedWord for AtomicU64 {}

/// Copies `len` bytes. For the shortest frames, two overlapping moves replace the call to `memcpy`.
///
/// # Safety
/// As for `copy_nonoverlapping`.
#[inline]
unsafe fn copy(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: passed on to the caller.
    unsafe {
        if (32..=64).contains(&len) {
            from.copy_to_nonoverlapping(to, 32);
            from.add(len - 32).copy_to_nonoverlapping(to.add(len - 32), 32);
        } else {
            from.copy_to_nonoverlapping(to, len);
        }
    }
}

/// Copies as many bytes as both slices have. It is faster than `copy_from_slice` for the shortest
/// frames.
#[inline]
pub fn copy_bytes(from: &[u8], to: &mut [u8]) {
    // SAFETY: both are that long, and a mutable slice overlaps no other.
    unsafe { copy(from.as_ptr(), to.as_mut_ptr(), from.len().min(to.len())) };
}

fn sealed_file(name: &str, len: usize, kind: MemfdFlags) -> io::Result<OwnedFd> {
    let file = memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING | kind)?;
    ftruncate(&file, len as u64)?;
    fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
    Ok(file)
}

/// Locks and faults in all current and future memory of the process.
pub fn lock_all() -> io::Result<()> {
    // Keep freed heap, or the next allocation would fault it in again.
    #[cfg(target_env = "gnu")]
    // SAFETY: no pointer is passed.
    unsafe {
        libc::mallopt(libc::M_TRIM_THRESHOLD, -1);
        libc::mallopt(libc::M_MMAP_MAX, 0);
    }
    Ok(mlockall(MlockAllFlags::CURRENT | MlockAllFlags::FUTURE)?)
}

/// Raises the soft `RLIMIT_MEMLOCK` to the hard limit. Returns that limit, or `None` if it is
/// unlimited.
pub fn raise_lock_limit() -> Option<u64> {
    let maximum = getrlimit(Resource::Memlock).maximum;
    let _ = setrlimit(Resource::Memlock, Rlimit { current: maximum, maximum });
    maximum
}

/// Requests transparent huge pages for the aligned part of `memory`. Call this before the memory is
/// touched.
pub fn prefer_huge_pages<T>(memory: &mut [std::mem::MaybeUninit<T>]) {
    let start = memory.as_mut_ptr().cast::<u8>();
    let len = size_of_val(memory);
    let skipped = start.align_offset(HUGE_PAGE);
    if let whole @ 1.. = len.saturating_sub(skipped) / HUGE_PAGE * HUGE_PAGE {
        // SAFETY: the range is inside `memory`, and this advice does not change its contents.
        unsafe { libc::madvise(start.add(skipped).cast(), whole, libc::MADV_HUGEPAGE) };
    }
}

/// Starts to load the cache line at `address`.
#[inline]
pub fn prefetch(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, and every x86-64 CPU has SSE.
    unsafe {
        std::arch::x86_64::_mm_prefetch(address.cast(), std::arch::x86_64::_MM_HINT_T0);
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch never faults.
    unsafe {
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) address, options(nostack, readonly));
    }
}

/// Like [`prefetch`], but requests exclusive ownership of the cache line.
#[inline]
pub fn prefetch_to_write(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, and an x86-64 CPU without this one ignores it.
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch never faults.
    unsafe {
        std::arch::asm!("prfm pstl1keep, [{}]", in(reg) address, options(nostack, readonly));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Without reserved huge pages each region begins with a mapping that fails.
    #[test]
    fn creating_a_region_never_unmaps_another_threads_memory() {
        let make = || {
            for _ in 0..60 {
                let region = Region::new(1, None).unwrap();
                let other = Region::small(1).unwrap();
                assert!(region.start().align_offset(HUGE_PAGE) == 0 && other.write(0, &[1]));
                for _ in 0..20 {
                    let mapping = Mapping::anonymous(HUGE_PAGE).unwrap();
                    std::thread::yield_now();
                    // SAFETY: the byte is inside the mapping.
                    unsafe { mapping.at::<u8>(0, 1).write_volatile(1) };
                }
            }
        };
        std::thread::scope(|scope| {
            for _ in 0..6 {
                scope.spawn(make);
            }
        });
    }
}
