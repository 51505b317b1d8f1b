//! A bounded FIFO for frames that a stage keeps until something happens, such as an ARP reply.

use crate::common::delay_line::SMALL_FRAME;
use netslice::Frame;
use std::collections::VecDeque;

/// Frames in order of arrival, each with a `Tag` that says what it waits for.
///
/// Held frames take buffers from the pool, so the stage must declare the same two limits with
/// [`Needs::holds`](netslice::Needs::holds) and [`Needs::holds_large`](netslice::Needs::holds_large).
/// Only [`new`](Self::new) allocates.
pub struct HoldQueue<Tag> {
    entries: VecDeque<(Tag, Frame)>,
    max_frames: usize,
    /// How many of the frames take a large buffer.
    large: usize,
    max_large: usize,
}

fn is_large(frame: &Frame) -> bool {
    frame.len() > SMALL_FRAME
}

impl<Tag> HoldQueue<Tag> {
    /// A queue for `max_frames`, of which `max_large` may be longer than [`SMALL_FRAME`].
    pub fn new(max_frames: usize, max_large: usize) -> Self {
        HoldQueue { entries: VecDeque::with_capacity(max_frames), max_frames, large: 0, max_large }
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn is_full(&self) -> bool {
        self.len() == self.max_frames
    }

    /// Whether `frame` is large, and the queue has all the large frames that it may hold.
    pub fn exceeds_large_limit(&self, frame: &Frame) -> bool {
        is_large(frame) && self.large >= self.max_large
    }

    /// Appends a frame, or gives it back if that would exceed either limit.
    pub fn push(&mut self, tag: Tag, frame: Frame) -> Result<(), Frame> {
        if self.is_full() || self.exceeds_large_limit(&frame) {
            return Err(frame);
        }
        self.append(tag, frame);
        Ok(())
    }

    fn append(&mut self, tag: Tag, frame: Frame) {
        self.large += usize::from(is_large(&frame));
        self.entries.push_back((tag, frame));
    }

    /// The tag of the oldest frame.
    #[inline]
    pub fn oldest(&self) -> Option<&Tag> {
        self.entries.front().map(|(tag, _)| tag)
    }

    /// Takes out the oldest frame.
    pub fn pop(&mut self) -> Option<(Tag, Frame)> {
        let (tag, frame) = self.entries.pop_front()?;
        self.large -= usize::from(is_large(&frame));
        Some((tag, frame))
    }

    /// Offers each frame to `release`, oldest first. A frame that it gives back as the error stays
    /// in the queue, in its order.
    pub fn offer_each(&mut self, mut release: impl FnMut(&Tag, Frame) -> Result<(), Frame>) {
        for _ in 0..self.len() {
            let Some((tag, frame)) = self.pop() else { break };
            if let Err(frame) = release(&tag, frame) {
                self.append(tag, frame);
            }
        }
    }
}
