//! Which replicas of a stage put fragments together.

use netslice::Context;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// The fewest replicas that the stage has ever had. Clones share it.
///
/// Only that many get fragments, so a datagram keeps its replica when the stage gains others, or loses them again.
#[derive(Clone)]
pub struct FragmentOwners(Arc<AtomicUsize>);

impl Default for FragmentOwners {
    fn default() -> Self {
        FragmentOwners(Arc::new(AtomicUsize::new(usize::MAX)))
    }
}

impl FragmentOwners {
    /// Call it at the start, and after each remap.
    pub fn follow(&self, cx: &Context) {
        self.0.fetch_min(cx.replicas(), Relaxed);
    }

    #[inline]
    pub fn count(&self) -> usize {
        self.0.load(Relaxed)
    }
}
