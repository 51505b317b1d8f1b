//! The flow key of the stage that is running, by which a frame finds its bucket.
//!
//! It is kept with the thread and not in the frame, because each stage on a frame's way may have
//! another key, and because frames that a stage makes or holds need a bucket too.

use super::{Bucket, Classifier, Needs, Replication};
use crate::Frame;
use std::cell::Cell;
use std::sync::Arc;

thread_local! {
    static CURRENT: Cell<Option<Classifier>> = const { Cell::new(None) };
}

/// The key of one instance of a stage. It is empty unless the stage is replicated by flow.
pub struct FlowKeySlot {
    is_by_flow: bool,
    /// The stage's key between calls, and during one whatever the thread had before.
    spare: Option<Classifier>,
}

impl FlowKeySlot {
    pub fn of(needs: &Needs) -> Self {
        let spare = match needs.replication {
            Replication::ByFlow(key) => {
                needs.classifier.clone().or(Some(Classifier(Arc::new(key))))
            }
            _ => None,
        };
        FlowKeySlot { is_by_flow: spare.is_some(), spare }
    }

    /// Call it once before the stage runs, and once afterwards.
    #[inline]
    pub fn swap_with_thread(&mut self) {
        if self.is_by_flow {
            self.spare = CURRENT.replace(self.spare.take());
        }
    }
}

impl Frame {
    /// The [`Bucket`] of this frame's flow, by the key that the running stage is
    /// [replicated](Replication::ByFlow) by, or else by [`flow_hash`](Self::flow_hash).
    ///
    /// The key is computed from the frame as it is, so ask before rewriting what the key reads.
    #[inline]
    pub fn bucket(&mut self) -> Bucket {
        // It is taken out meanwhile, so a key that itself asks for a bucket does not recurse.
        let Some(classifier) = CURRENT.take() else { return Bucket::of(self.flow_hash()) };
        let key = classifier.0(self);
        CURRENT.set(Some(classifier));
        Bucket::of(key)
    }
}
