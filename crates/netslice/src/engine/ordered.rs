//! Round-robin replicas whose order is restored.
//!
//! The thread that has a batch sends it to the next replica, followed by a marker. The replica
//! sends back whatever came of it, also followed by a marker. The first thread takes the answers
//! in the order of its questions, so a stage may drop or multiply frames.

use super::edge::{Doorbell, Inbox, Outbox, edge};
use crate::{Batch, Frame};
use std::collections::VecDeque;
use std::sync::Arc;

pub enum Item {
    Frame(Frame),
    /// The frames before this left by this output.
    Output(usize),
    /// The batch, or the answer to it, is complete.
    End,
}

/// One end of the two rings between a thread and a replica.
pub struct Line {
    pub outbox: Outbox<Item>,
    pub inbox: Inbox<Item>,
    /// What was taken from the ring, in reverse order.
    items: Vec<Item>,
    /// The frames whose marker is still to come.
    run: Batch,
}

impl Line {
    pub fn pair(size: usize, caller: &Arc<Doorbell>, replica: &Arc<Doorbell>) -> (Line, Line) {
        let questions = edge(2 * size, replica);
        let answers = edge(2 * size, caller);
        let line = |outbox, inbox| Line {
            outbox,
            inbox,
            items: Vec::with_capacity(size),
            run: Batch::with_capacity(size),
        };
        (line(questions.0, answers.1), line(answers.0, questions.1))
    }

    pub fn send(&mut self, frames: &mut Batch, marker: Item) {
        self.outbox.backlog.extend(frames.drain().map(Item::Frame).chain([marker]));
    }

    /// The next marker, once it has come. The frames before it are appended to `frames`.
    pub fn receive(&mut self, frames: &mut Batch) -> Option<Item> {
        loop {
            match self.items.pop() {
                Some(Item::Frame(frame)) => self.run.push(frame),
                Some(marker) => {
                    frames.append(&mut self.run);
                    return Some(marker);
                }
                None if self.inbox.pull(self.items.capacity(), &mut self.items) => {
                    self.items.reverse()
                }
                None => return None,
            }
        }
    }

    pub fn has_news(&self) -> bool {
        !self.items.is_empty() || !self.inbox.is_empty()
    }

    pub fn queued(&self) -> usize {
        self.items.len() + self.inbox.fill().0
    }
}

/// The side that has the batches.
pub struct Caller {
    pub node: usize,
    pub lines: Vec<Line>,
    /// The sizes of the batches that are out, oldest first.
    out: VecDeque<usize>,
    frames_out: usize,
    limit: usize,
    /// The replica that has the oldest.
    oldest: usize,
}

impl Caller {
    pub fn new(node: usize, lines: Vec<Line>, size: usize) -> Self {
        let limit = size * lines.len().min(2);
        Caller {
            node,
            lines,
            out: VecDeque::with_capacity(2 * limit),
            frames_out: 0,
            limit,
            oldest: 0,
        }
    }

    /// By how many frames more than enough are out, or zero.
    pub fn excess(&self) -> usize {
        self.frames_out.saturating_sub(self.limit)
    }

    pub fn ask(&mut self, frames: &mut Batch) {
        let next = (self.oldest + self.out.len()) % self.lines.len();
        self.out.push_back(frames.len());
        self.frames_out += frames.len();
        self.lines[next].send(frames, Item::End);
        self.lines[next].outbox.push();
    }

    /// Whether the answer that is due next has begun to arrive.
    pub fn has_news(&self) -> bool {
        self.lines[self.oldest].has_news()
    }

    pub fn is_waiting(&self) -> bool {
        !self.out.is_empty()
    }

    /// The next frames in order, with their output.
    pub fn answer(&mut self, frames: &mut Batch) -> Option<usize> {
        loop {
            if let Item::Output(output) = self.lines[self.oldest].receive(frames)? {
                return Some(output);
            }
            self.frames_out -= self.out.pop_front().unwrap_or(0);
            self.oldest = (self.oldest + 1) % self.lines.len();
        }
    }
}
