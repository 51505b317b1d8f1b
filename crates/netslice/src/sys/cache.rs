//! Prefetching and huge pages, for tables that are larger than the CPU's caches.
//!
//! A lookup in such a table costs a cache miss and a TLB miss. So put the table on huge pages, and
//! go over a batch twice: first to [`prefetch`] each frame's entry, and then to use it.

use crate::sys::memory;
use crate::{Error, ErrorKind, Result};

/// Starts to load `value` into the cache. A value larger than a cache line is loaded whole, and of
/// a smaller one only the line where it starts.
#[inline]
pub fn prefetch<T>(value: &T) {
    const LINE: usize = 64;
    let start = std::ptr::from_ref(value).cast::<u8>();
    memory::prefetch(start);
    if size_of::<T>() > LINE {
        for offset in (LINE..size_of::<T>()).step_by(LINE) {
            memory::prefetch(start.wrapping_add(offset));
        }
        // A value that is not aligned to a line reaches into one more.
        memory::prefetch(start.wrapping_add(size_of::<T>() - 1));
    }
}

/// Like [`try_table`], but aborts if there is no memory, as `Vec` does.
#[doc(hidden)]
pub fn table<T>(len: usize, make: impl FnMut() -> T) -> Box<[T]> {
    fill(Vec::with_capacity(len), len, make)
}

/// Allocates `len` values from `make`, on transparent huge pages if the system allows them. If
/// there is no memory, the error names the table `name`.
pub fn try_table<T>(name: &str, len: usize, make: impl FnMut() -> T) -> Result<Box<[T]>> {
    let mut table = Vec::new();
    table.try_reserve_exact(len).map_err(|_| {
        let mebibytes = len.saturating_mul(size_of::<T>()).div_ceil(1 << 20);
        Error::new(name, format!("cannot get {mebibytes} MiB of memory for it"))
            .with_kind(ErrorKind::OutOfResources)
            .fix("raise the limit with `ulimit -v`, or free some")
    })?;
    Ok(fill(table, len, make))
}

fn fill<T>(mut table: Vec<T>, len: usize, make: impl FnMut() -> T) -> Box<[T]> {
    memory::prefer_huge_pages(table.spare_capacity_mut());
    table.resize_with(len, make);
    table.into_boxed_slice()
}
