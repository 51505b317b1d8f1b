//! The way back to a pool for frames that were freed away from it.
//!
//! Such *strays* gather in a small per-thread bin and go home together, so the lock is taken once
//! for a batch. If the pool itself is gone, its memory stays until the last stray is back.

use super::Slot;
use crate::sys::memory::{Mapping, Region};
use std::cell::RefCell;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

const BIN: usize = 64;

/// The part of a pool that all threads share.
pub(super) struct Home {
    pub buffers: Region,
    pub slots: Mapping,
    /// A hint that `door.returned` is not empty, so that the pool need not lock to find out.
    pub knocked: AtomicBool,
    pub door: Mutex<Door>,
}

pub(super) struct Door {
    /// Has capacity for every slot of the pool.
    pub returned: Vec<NonNull<Slot>>,
    /// Once the pool is gone: how long `returned` will get, and what keeps the memory until then.
    pub orphaned: Option<(usize, Arc<Home>)>,
}

// SAFETY: the pointers are frames without their handles, and frames are `Send`.
unsafe impl Send for Door {}

impl Home {
    pub fn door(&self) -> MutexGuard<'_, Door> {
        self.door.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

struct Bin {
    slots: [NonNull<Slot>; BIN],
    len: usize,
}

thread_local! {
    static STRAYS: RefCell<Bin> =
        const { RefCell::new(Bin { slots: [NonNull::dangling(); BIN], len: 0 }) };
}

impl Bin {
    fn empty(&mut self) {
        let mut rest = &self.slots[..std::mem::take(&mut self.len)];
        while let Some(&first) = rest.first() {
            // SAFETY: the bin owns the slots in `rest`.
            let home = |slot: NonNull<Slot>| unsafe { slot.as_ref() }.home;
            let run = rest.iter().take_while(|&&slot| home(slot) == home(first)).count();
            // SAFETY: they share a home, and are not looked at again.
            unsafe { deliver(&rest[..run]) };
            rest = &rest[run..];
        }
    }
}

impl Drop for Bin {
    fn drop(&mut self) {
        self.empty();
    }
}

/// Starts a frame on its way home.
///
/// # Safety
/// The caller must own `slot`, and gives it up.
pub(super) unsafe fn stray(slot: NonNull<Slot>) {
    let binned = STRAYS.try_with(|bin| {
        let bin = &mut *bin.borrow_mut();
        bin.slots[bin.len] = slot;
        bin.len += 1;
        if bin.len == BIN {
            bin.empty();
        }
    });
    if binned.is_err() {
        // SAFETY: passed on to the caller. The thread is ending and its bin is gone.
        unsafe { deliver(&[slot]) };
    }
}

/// Sends this thread's strays home without waiting for the bin to fill.
#[inline]
pub(super) fn send_strays_home() {
    let _ = STRAYS.try_with(|bin| {
        if bin.borrow().len > 0 {
            bin.borrow_mut().empty();
        }
    });
}

/// # Safety
/// The caller must own the `slots`, all of one pool, and gives them up.
unsafe fn deliver(slots: &[NonNull<Slot>]) {
    // SAFETY: while a slot is away, its pool or `Door::orphaned` holds a count of the `Arc`.
    let home = unsafe {
        let home = slots[0].as_ref().home.as_ptr();
        Arc::increment_strong_count(home);
        Arc::from_raw(home)
    };
    let mut door = home.door();
    door.returned.extend_from_slice(slots);
    home.knocked.store(true, Ordering::Relaxed);
    let returned = door.returned.len();
    door.orphaned.take_if(|(expected, _)| *expected == returned);
}
