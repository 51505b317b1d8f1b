//! Checksum and segmentation offload (GSO) in software.
//!
//! There is one rule. Every stage and every port says which [`Offloads`] it accepts. A frame keeps
//! its offload state until it is handed to one that accepts less, and is adapted there.

use super::{Batch, CountedPool, Frame};
use crate::base::account::reason;
use netslice_wire::{Offload, Segments};

/// The offload state that a stage or a port accepts. The runtime does the remaining work before it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Offloads {
    /// Only frames as they would be on a wire.
    #[default]
    None,
    /// Also frames with unfinished checksums, which Linux calls `CHECKSUM_PARTIAL`.
    Checksums,
    /// Also super-frames: GSO, TSO or GRO packets of up to 64 KiB.
    SuperFrames,
}

impl Batch {
    /// Whether any frame has a checksum to finish, or is to be segmented.
    #[inline]
    pub(crate) fn has_offloads(&self) -> bool {
        // Counting has no early exit, so the loop needs no branch for each frame.
        self.iter().filter(|frame| !frame.offload().is_none()).count() > 0
    }
}

impl CountedPool {
    /// Moves all `frames` to `out`, each as [`adapt`](Self::adapt) would.
    #[inline]
    pub fn adapt_all(&mut self, frames: &mut Batch, accepted: Offloads, out: &mut Batch) {
        if accepted == Offloads::SuperFrames || !frames.has_offloads() {
            return out.append(frames);
        }
        for frame in frames.drain() {
            self.adapt(frame, accepted, &mut out.0);
        }
    }

    /// Appends `frame` to `out`, checksummed and segmented as far as `accepted` requires.
    #[inline]
    pub fn adapt(&mut self, mut frame: Frame, accepted: Offloads, out: &mut Vec<Frame>) {
        let offload = frame.offload();
        if offload.segment_size().is_some() && accepted < Offloads::SuperFrames {
            return self.segment(frame, out);
        }
        if !offload.is_none() && accepted == Offloads::None {
            match offload.finish(&mut frame) {
                Ok(remaining) => frame.set_offload(remaining),
                Err(fault) => return self.discard(frame, fault.reason()),
            }
        }
        out.push(frame);
    }

    /// The super-frame counts as consumed, and its segments as created.
    fn segment(&mut self, frame: Frame, out: &mut Vec<Frame>) {
        let segments = match Segments::new(&frame, frame.offload()) {
            Ok(segments) => segments,
            Err(fault) => return self.discard(frame, fault.reason()),
        };
        for index in 0..segments.count() {
            self.counters.created += 1;
            let Some(mut segment) = self.buffers.alloc(segments.len_of(index)) else {
                self.counters.dropped.add(reason::NO_BUFFER, 1);
                continue;
            };
            segments.write(index, &mut segment);
            segment.inherit(&frame);
            segment.set_offload(Offload::NONE);
            out.push(segment);
        }
        self.counters.consumed += 1;
        self.buffers.free(frame);
    }
}
