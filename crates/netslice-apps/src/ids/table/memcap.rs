//! Caps on what all replicas together keep, like Suricata's memcaps.

use crate::common::delay_line::SMALL_FRAME;
use netslice::{Context, Needs};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// Eviction keeps 1/`HEADROOM` of a cap free, so that a replica with nothing to evict still finds
/// room.
const HEADROOM: usize = 8;

/// A budget that the replicas take from and give back to.
#[repr(align(128))]
pub struct Memcap {
    free: AtomicUsize,
    cap: usize,
}

impl Memcap {
    pub fn new(cap: usize) -> Self {
        Memcap { free: cap.into(), cap }
    }

    /// Takes `bytes` from the budget, and returns whether that much was free.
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

    /// Whether a replica that has taken `own` should evict, because little is free and it is over
    /// its share.
    #[inline]
    pub fn is_crowded_by(&self, own: usize, cx: &Context) -> bool {
        let usable = self.cap - self.cap / HEADROOM;
        own.saturating_mul(cx.replicas()) > usable && self.used() > usable
    }
}

/// A cap on held frames, in which a jumbo frame counts as several.
pub struct FrameCap(Memcap);

impl FrameCap {
    const LARGE: usize = 64;

    pub fn new(frames: usize) -> Self {
        FrameCap(Memcap::new(frames))
    }

    /// The buffers that a stage must reserve, since one replica may come to hold all the frames.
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

    pub fn take_weight(&self, weight: usize) -> bool {
        self.0.take(weight)
    }

    pub fn give_back_weight(&self, weight: usize) {
        self.0.give_back(weight);
    }

    pub fn give_back(&self, frame: &[u8]) {
        self.0.give_back(Self::weight(frame));
    }
}
