//! The way back to a pool for frames that were freed away from it.
//!
//! Such *strays* gather in a small per-thread bin and go home together, so the lock is taken once
//! for a batch. If the pool itself is gone, its memory stays until the last stray is back.

use super::{About, Fate, Frame, Geometry, PoolId, Recording, SMALL_BUFFER, Slot};
use crate::sys::memory::{Mapping, Region};
use std::cell::RefCell;
use std::io;
use std::os::fd::OwnedFd;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

const BIN: usize = 64;

/// The part of a pool that all threads share.
pub(super) struct Home {
    pub buffers: Region,
    slots: Mapping,
    pub geometry: Geometry,
    /// For another process's pool that is one of our own, seen through a pipe.
    pub original: Option<PoolId>,
    /// For each buffer of a pool of our own, whether it is with a peer.
    pub on_loan: Box<[AtomicBool]>,
    /// What a borrower of this memory has to keep open, or `None` once it may not be passed on.
    pub leases: Mutex<Option<Vec<OwnedFd>>>,
    /// Whether `leases` is `None`.
    pub retired: AtomicBool,
    /// A hint that `door.returned` is not empty, so that the pool need not lock to find out.
    pub knocked: AtomicBool,
    pub door: Mutex<Door>,
}

/// What it takes to make a pool's frames, in a form that stays in registers.
#[derive(Clone, Copy)]
pub(super) struct Layout {
    home: NonNull<Home>,
    slots: NonNull<Slot>,
    buffers: NonNull<u8>,
    pub geometry: Geometry,
}

impl Layout {
    /// A fresh frame of `len` bytes from `start` in buffer `index`.
    ///
    /// # Safety
    /// The buffer must exist, have those bytes and have no other frame, and the home must be
    /// [kept](Home::outlast) for this one.
    #[inline(always)]
    pub unsafe fn frame(self, index: usize, start: usize, len: usize) -> Frame {
        let (offset, capacity) = self.geometry.buffer(index);
        // SAFETY: passed on to the caller.
        unsafe {
            let slot = self.slots.add(index);
            slot.write(Slot {
                buffer: self.buffers.add(offset),
                home: self.home,
                index: index as u32,
                start: start as u32,
                len: len as u32,
                chunks: (capacity / SMALL_BUFFER) as u8,
                recording: Recording::default(),
                fate: Fate::Counted,
                about: About::default(),
            });
            Frame(slot)
        }
    }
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
    /// `buffers` must be as long as `geometry` says.
    pub fn new(
        buffers: Region,
        geometry: Geometry,
        original: Option<PoolId>,
        leases: Vec<OwnedFd>,
    ) -> io::Result<Arc<Self>> {
        let frames = geometry.size.frames();
        assert!(geometry.bytes().is_some_and(|bytes| bytes <= buffers.len()));
        let own = if leases.is_empty() { frames } else { 0 };
        Ok(Arc::new(Home {
            buffers,
            slots: Mapping::anonymous(frames * size_of::<Slot>())?,
            geometry,
            original,
            on_loan: (0..own).map(|_| AtomicBool::new(false)).collect(),
            leases: Mutex::new(Some(leases)),
            retired: AtomicBool::new(false),
            knocked: AtomicBool::new(false),
            door: Mutex::new(Door { returned: Vec::with_capacity(frames), orphaned: None }),
        }))
    }

    #[inline]
    pub fn layout(self: &Arc<Self>) -> Layout {
        Layout {
            // SAFETY: an `Arc` is not null.
            home: unsafe { NonNull::new_unchecked(Arc::as_ptr(self).cast_mut()) },
            slots: self.slots.at(0, self.geometry.size.frames()),
            buffers: self.buffers.start(),
            geometry: self.geometry,
        }
    }

    /// Takes in the frames that came home from elsewhere. `look` sees them all first.
    #[inline(always)]
    pub fn open_door(&self, look: impl FnOnce(&[Frame]), mut take: impl FnMut(Frame, Fate)) {
        let mut door = self.door();
        self.knocked.store(false, Ordering::Relaxed);
        let slots = door.returned.as_ptr();
        let count = door.returned.len();
        // SAFETY: a frame is its slot's pointer, and these slots are the door's.
        look(unsafe { std::slice::from_raw_parts(slots.cast(), count) });
        for mut frame in door.returned.drain(..).map(Frame) {
            let fate = frame.slot().fate;
            if fate != Fate::Counted {
                frame.slot_mut().fate = Fate::Counted;
            }
            take(frame, fate);
        }
    }

    /// Keeps the memory, once its owner is gone, until `away` frames have come back.
    pub fn outlast(self: &Arc<Self>, away: usize) {
        send_strays_home();
        let mut door = self.door();
        if door.returned.len() < away {
            door.orphaned = Some((away, Arc::clone(self)));
        }
    }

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
    #[inline(never)]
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
#[inline]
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

/// Sends `frames` home together, if there are any and they are all of one pool.
pub(super) fn send_home(frames: &mut Vec<Frame>) -> bool {
    if frames.is_empty() || frames.iter().any(|frame| frame.slot().home != frames[0].slot().home) {
        return false;
    }
    // SAFETY: a frame is its slot's pointer, and the vector forgets the frames before they are given up.
    unsafe {
        let slots = std::slice::from_raw_parts(frames.as_ptr().cast(), frames.len());
        frames.set_len(0);
        deliver(slots);
    }
    true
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
