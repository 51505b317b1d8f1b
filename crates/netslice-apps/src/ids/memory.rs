//! The caps on what all replicas together keep.

use crate::common::delay_line::SMALL_FRAME;
use netslice::{Context, Needs};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// One part in this many is kept free by evicting, so that a replica with nothing to evict finds room.
const HEADROOM: usize = 8;

#[repr(align(128))]
pub struct Memory {
    free: AtomicUsize,
    cap: usize,
}

impl Memory {
    pub fn new(cap: usize) -> Self {
        Memory { free: cap.into(), cap }
    }

    pub fn take(&self, bytes: usize) -> bool {
        self.free.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(bytes)).is_ok()
    }

    pub fn give_back(&self, bytes: usize) {
        if bytes > 0 {
            self.free.fetch_add(bytes, Relaxed);
        }
    }

    pub fn used(&self) -> usize {
        self.cap - self.free.load(Relaxed)
    }

    /// Whether a replica that has taken `own` should evict: little is free, and it has more than its share.
    #[inline]
    pub fn is_crowded_by(&self, own: usize, cx: &Context) -> bool {
        let usable = self.cap - self.cap / HEADROOM;
        own.saturating_mul(cx.replicas()) > usable && self.used() > usable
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

    pub fn weight(frame: &[u8]) -> usize {
        if frame.len() > SMALL_FRAME { Self::LARGE } else { 1 }
    }

    pub fn used(&self) -> usize {
        self.0.used()
    }

    #[inline]
    pub fn is_crowded_by(&self, own: usize, cx: &Context) -> bool {
        self.0.is_crowded_by(own, cx)
    }

    pub fn take(&self, frame: &[u8]) -> bool {
        self.0.take(Self::weight(frame))
    }

    pub fn give_back(&self, frame: &[u8]) {
        self.0.give_back(Self::weight(frame));
    }
}
