//! For tables that are larger than the CPU's caches.
//!
//! A lookup in one waits for memory, and for the page tables too. So put the table on huge pages,
//! and go over a batch twice: first to [`prefetch`] each frame's entry, and then to use it.

use crate::sys::memory;
use crate::{Error, Result};

/// Starts to load `value` into the cache: its first line, or all of one that is larger than a line.
#[inline]
pub fn prefetch<T>(value: &T) {
    const LINE: usize = 64;
    let start = std::ptr::from_ref(value).cast::<u8>();
    memory::prefetch(start);
    if size_of::<T>() > LINE {
        let rest = (LINE..size_of::<T>()).step_by(LINE).chain([size_of::<T>() - 1]);
        rest.for_each(|offset| memory::prefetch(start.wrapping_add(offset)));
    }
}

/// `len` values from `make`, on transparent huge pages if the system allows those.
pub fn table<T>(len: usize, make: impl FnMut() -> T) -> Box<[T]> {
    fill(Vec::with_capacity(len), len, make)
}

/// Like [`table`], with an error about `name` should there be no memory.
pub fn try_table<T>(name: &str, len: usize, make: impl FnMut() -> T) -> Result<Box<[T]>> {
    let mut table = Vec::new();
    table.try_reserve_exact(len).map_err(|_| {
        let mebibytes = len.saturating_mul(size_of::<T>()).div_ceil(1 << 20);
        Error::new(name, format!("cannot get {mebibytes} MiB of memory for it"))
            .fix("raise the limit with `ulimit -v`, or free some")
    })?;
    Ok(fill(table, len, make))
}

fn fill<T>(mut table: Vec<T>, len: usize, make: impl FnMut() -> T) -> Box<[T]> {
    memory::prefer_huge_pages(table.spare_capacity_mut());
    table.resize_with(len, make);
    table.into_boxed_slice()
}
