//! Mapped memory.

use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, ftruncate, memfd_create};
use rustix::mm::{MapFlags, MlockAllFlags, ProtFlags, mlockall, mmap, mmap_anonymous, munmap};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::ptr::{NonNull, null_mut};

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

// SAFETY: a mapping only hands out raw pointers; whoever follows them answers for the access.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// Zeroed private memory.
    pub fn anonymous(len: usize) -> io::Result<Self> {
        // SAFETY: the kernel picks an unused address.
        let start = unsafe { mmap_anonymous(null_mut(), len, READ_WRITE, MapFlags::PRIVATE) }?;
        Self::own(start.cast(), len)
    }

    /// Memory that a socket shares with the kernel.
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

/// The memory of a pool: a sealed memfd, mapped and faulted in.
#[derive(Debug)]
pub struct Region {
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
        if let Ok(region) = Self::map(len, node, reserved) {
            return Ok(Region { huge_pages: true, ..region });
        }
        let region = Self::map(len, node, MemfdFlags::empty())?;
        Ok(Region { huge_pages: region.advise(MADV_COLLAPSE).is_ok(), ..region })
    }

    fn map(len: usize, node: Option<usize>, kind: MemfdFlags) -> io::Result<Self> {
        let file = sealed_file(len, kind)?;
        // Huge pages need an aligned address, so reserve more than is needed and map inside.
        // SAFETY: the kernel picks an unused address.
        let reservation = unsafe {
            mmap_anonymous(null_mut(), len + HUGE_PAGE, ProtFlags::empty(), MapFlags::PRIVATE)
        }?;
        let reservation = Mapping::own(reservation.cast(), len + HUGE_PAGE)?;
        let offset = reservation.start.align_offset(HUGE_PAGE);
        let region = Region { reservation, offset, len, huge_pages: false };
        let start = region.start().as_ptr().cast();
        // SAFETY: this replaces only a part of our own reservation, which nothing refers to.
        unsafe { mmap(start, len, READ_WRITE, MapFlags::SHARED | MapFlags::FIXED, &file, 0) }?;
        if let Some(node) = node {
            region.prefer_node(node);
        }
        let _ = region.advise(libc::MADV_HUGEPAGE);
        // Unlike touching each page, this reports a shortage instead of raising SIGBUS.
        region.advise(libc::MADV_POPULATE_WRITE)?;
        Ok(region)
    }

    #[inline]
    pub fn start(&self) -> NonNull<u8> {
        self.reservation.at(self.offset, self.len)
    }

    fn advise(&self, advice: i32) -> io::Result<()> {
        // SAFETY: the range is ours, and no advice given here changes its contents.
        let result = unsafe { libc::madvise(self.start().as_ptr().cast(), self.len, advice) };
        super::check(result).map(drop)
    }

    /// Where this is refused, pages still come from the node of the CPU that faults them in.
    fn prefer_node(&self, node: usize) {
        let mut nodes = [0u64; 16];
        if let Some(word) = nodes.get_mut(node / 64) {
            *word = 1 << (node % 64);
            let (start, bits) = (self.start().as_ptr(), nodes.len() * 64);
            // SAFETY: the range is ours, and the kernel reads `bits` bits of `nodes`.
            unsafe {
                libc::syscall(libc::SYS_mbind, start, self.len, MPOL_PREFERRED, &nodes, bits, 0)
            };
        }
    }
}

fn sealed_file(len: usize, kind: MemfdFlags) -> io::Result<OwnedFd> {
    let file = memfd_create("netslice", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING | kind)?;
    ftruncate(&file, len as u64)?;
    fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
    Ok(file)
}

/// Locks and faults in all memory of the process, now and from now on.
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

/// Raises the soft limit on locked memory to the hard one, and returns it if there is one.
pub fn raise_lock_limit() -> Option<u64> {
    let maximum = getrlimit(Resource::Memlock).maximum;
    let _ = setrlimit(Resource::Memlock, Rlimit { current: maximum, maximum });
    maximum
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
