//! `spread = "ordered"`: round-robin replicas, with the order of the frames restored afterwards.
//!
//! A [`Distributor`] sends each batch to the next replica, followed by a marker. The replica sends
//! back whatever came of the batch, also followed by a marker. The distributor takes the results in
//! the order in which it sent the batches, so a stage may drop or multiply frames.

use super::ring::{Doorbell, Occupancy, RingConsumer, RingProducer, ring};
use crate::{Batch, Frame};
use std::collections::VecDeque;
use std::sync::Arc;

pub enum Entry {
    Frame(Frame),
    /// The frames before this marker left the stage by this output.
    Output(usize),
    /// The batch, or its result, is complete.
    End,
}

/// One end of the two rings between a distributor and a replica.
pub struct RingPair {
    pub tx: RingProducer<Entry>,
    pub rx: RingConsumer<Entry>,
    /// The entries that have been dequeued and not looked at yet, in reverse order.
    unread: Vec<Entry>,
    /// The frames whose marker is still to come.
    partial: Batch,
}

impl RingPair {
    /// Returns the distributor's end and the replica's, for `size` frames and their markers.
    pub fn new(size: usize, distributor: &Arc<Doorbell>, replica: &Arc<Doorbell>) -> (Self, Self) {
        let (batches_tx, batches_rx) = ring(2 * size, replica);
        let (results_tx, results_rx) = ring(2 * size, distributor);
        let end = |tx, rx| RingPair {
            tx,
            rx,
            unread: Vec::with_capacity(size),
            partial: Batch::with_capacity(size),
        };
        (end(batches_tx, results_rx), end(results_tx, batches_rx))
    }

    pub fn send(&mut self, frames: &mut Batch, marker: Entry) {
        self.tx.backlog.extend(frames.drain().map(Entry::Frame).chain([marker]));
    }

    /// The next marker, once it has come. The frames before it are appended to `frames`.
    pub fn receive(&mut self, frames: &mut Batch) -> Option<Entry> {
        loop {
            match self.unread.pop() {
                Some(Entry::Frame(frame)) => self.partial.push(frame),
                Some(marker) => {
                    frames.append(&mut self.partial);
                    return Some(marker);
                }
                None => {
                    if !self.rx.dequeue(self.unread.capacity(), &mut self.unread) {
                        return None;
                    }
                    self.unread.reverse();
                }
            }
        }
    }

    pub fn has_input(&self) -> bool {
        !self.unread.is_empty() || !self.rx.is_empty()
    }

    pub fn occupancy(&self) -> Occupancy {
        let ring = self.rx.occupancy();
        // Half of the ring is for markers.
        let size = ring.size / 2;
        Occupancy { queued: (self.unread.len() + ring.queued).min(size), size }
    }
}

/// Sends one thread's batches round the replicas of a stage, and collects the results in order.
pub struct Distributor {
    pub node: usize,
    /// One for each replica.
    pub rings: Vec<RingPair>,
    /// The sizes of the batches whose results are outstanding, oldest first.
    outstanding: VecDeque<usize>,
    outstanding_frames: usize,
    /// More outstanding frames than this count as a backlog.
    window: usize,
    /// The replica that has the oldest outstanding batch.
    oldest: usize,
}

impl Distributor {
    pub fn new(node: usize, rings: Vec<RingPair>, ring_size: usize) -> Self {
        let window = ring_size * rings.len().min(2);
        Distributor {
            node,
            rings,
            outstanding: VecDeque::with_capacity(2 * window),
            outstanding_frames: 0,
            window,
            oldest: 0,
        }
    }

    /// By how many frames the window is exceeded.
    pub fn backlog(&self) -> usize {
        self.outstanding_frames.saturating_sub(self.window)
    }

    pub fn send(&mut self, frames: &mut Batch) {
        let replica = (self.oldest + self.outstanding.len()) % self.rings.len();
        self.outstanding.push_back(frames.len());
        self.outstanding_frames += frames.len();
        self.rings[replica].send(frames, Entry::End);
        self.rings[replica].tx.enqueue();
    }

    /// Whether the result that is due next has begun to arrive.
    pub fn has_input(&self) -> bool {
        self.rings[self.oldest].has_input()
    }

    pub fn has_outstanding(&self) -> bool {
        !self.outstanding.is_empty()
    }

    /// Appends the next frames in order to `frames`, and returns the output by which they left.
    pub fn receive(&mut self, frames: &mut Batch) -> Option<usize> {
        loop {
            if let Entry::Output(output) = self.rings[self.oldest].receive(frames)? {
                return Some(output);
            }
            self.outstanding_frames -= self.outstanding.pop_front().unwrap_or(0);
            self.oldest = (self.oldest + 1) % self.rings.len();
        }
    }
}
