//! The caps on what all replicas together keep.

use crate::delay_line::SMALL_FRAME;
use netslice::Needs;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

#[repr(align(128))]
pub struct Memory(AtomicUsize);

impl Memory {
    pub fn new(cap: usize) -> Self {
        Memory(cap.into())
    }

    pub fn take(&self, bytes: usize) -> bool {
        self.0.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(bytes)).is_ok()
    }

    pub fn give_back(&self, bytes: usize) {
        if bytes > 0 {
            self.0.fetch_add(bytes, Relaxed);
        }
    }
}

/// Frames, of which a long one counts for several.
pub struct Held(Memory);

impl Held {
    const LARGE: usize = 64;

    pub fn new(frames: usize) -> Self {
        Held(Memory::new(frames))
    }

    /// Any one replica may come to hold them all.
    pub fn needs(frames: usize) -> Needs {
        Needs::new().holds(frames).holds_large(frames / Self::LARGE + 8)
    }

    fn weight(frame: &[u8]) -> usize {
        if frame.len() > SMALL_FRAME { Self::LARGE } else { 1 }
    }

    pub fn take(&self, frame: &[u8]) -> bool {
        self.0.take(Self::weight(frame))
    }

    pub fn give_back(&self, frame: &[u8]) {
        self.0.give_back(Self::weight(frame));
    }
}
