//! Flow buckets, and the flow key of the running stage, by which a frame finds its bucket.
//!
//! The key is kept with the thread and not in the frame. Each stage on a frame's way may have
//! another key, and frames that a stage makes or holds need a bucket too.

use super::Frame;
use std::cell::Cell;
use std::fmt;
use std::sync::Arc;

/// A fixed share of all flows. Each belongs to one replica at a time, and moves as a whole,
/// like an entry of a NIC's RSS indirection table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Bucket(u16);

impl Bucket {
    /// How many there are.
    pub const COUNT: usize = 1024;

    /// The bucket of a value of the stage's [flow key](crate::Replication::ByFlow): its low bits.
    #[inline]
    pub const fn of(key: u32) -> Self {
        Bucket((key % Self::COUNT as u32) as u16)
    }

    /// Its number, below [`COUNT`](Self::COUNT).
    #[inline]
    pub const fn index(self) -> usize {
        self.0 as usize % Self::COUNT
    }
}

/// A function that hashes a frame's flow, and may have data of its own.
#[derive(Clone)]
pub struct FlowKeyFn(pub Arc<dyn Fn(&mut Frame) -> u32 + Send + Sync>);

impl fmt::Debug for FlowKeyFn {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("FlowKeyFn")
    }
}

thread_local! {
    static CURRENT: Cell<Option<FlowKeyFn>> = const { Cell::new(None) };
}

/// The flow key of one replica of a stage. It is empty unless the stage is replicated by flow.
pub struct FlowKeySlot {
    has_key: bool,
    /// The stage's key between calls, and during a call whatever the thread had before.
    swapped_out: Option<FlowKeyFn>,
}

impl FlowKeySlot {
    pub fn new(key: Option<FlowKeyFn>) -> Self {
        FlowKeySlot { has_key: key.is_some(), swapped_out: key }
    }

    /// Call this once before the stage runs, and once afterwards.
    #[inline]
    pub fn swap_with_thread(&mut self) {
        if self.has_key {
            self.swapped_out = CURRENT.replace(self.swapped_out.take());
        }
    }
}

impl Frame {
    /// The [`Bucket`] of this frame's flow, by the key that the running stage is
    /// [replicated](crate::Replication::ByFlow) by, or else by [`flow_hash`](Self::flow_hash).
    ///
    /// The key is computed from the frame as it is, so ask before rewriting what the key reads.
    #[inline]
    pub fn bucket(&mut self) -> Bucket {
        // The key is taken out meanwhile, so one that itself asks for a bucket does not recurse.
        let Some(key) = CURRENT.take() else { return Bucket::of(self.flow_hash()) };
        let hash = key.0(self);
        CURRENT.set(Some(key));
        Bucket::of(hash)
    }
}
