//! For tables that are larger than the CPU's caches.
//!
//! A lookup in one waits for memory, and for the page tables too. So put the table on huge pages,
//! and go over a batch twice: first to [`prefetch`] each frame's entry, and then to use it.

use crate::sys::memory;

/// Starts to load `value` into the cache.
#[inline]
pub fn prefetch<T>(value: &T) {
    memory::prefetch(std::ptr::from_ref(value).cast());
}

/// `len` values from `make`, on transparent huge pages if the system allows those.
pub fn table<T>(len: usize, make: impl FnMut() -> T) -> Box<[T]> {
    let mut table = Vec::with_capacity(len);
    memory::prefer_huge_pages(table.spare_capacity_mut());
    table.resize_with(len, make);
    table.into_boxed_slice()
}
