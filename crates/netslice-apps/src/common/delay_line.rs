//! A bounded queue of frames, each of which leaves at a given time.

use netslice::{Frame, Time};
use std::cmp::Ordering;
use std::collections::{BinaryHeap, VecDeque};

/// Longer frames take a large buffer, as [`Needs::holds`](netslice::Needs::holds) says.
pub const SMALL_FRAME: usize = 1792;

struct Delayed {
    /// The sort key: the frame's time, and a serial number that keeps equal times in order.
    key: (Time, u64),
    frame: Frame,
}

/// The order is reversed, so that the max-heap gives the earliest frame.
impl Ord for Delayed {
    fn cmp(&self, other: &Self) -> Ordering {
        other.key.cmp(&self.key)
    }
}

impl PartialOrd for Delayed {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Delayed {
    fn eq(&self, other: &Self) -> bool {
        self.key == other.key
    }
}

impl Eq for Delayed {}

/// Frames that are pushed in the order of their times go into a FIFO, and only the others into a heap.
pub struct DelayLine {
    in_order: VecDeque<Delayed>,
    others: BinaryHeap<Delayed>,
    count: u64,
    /// How many more small frames fit, and how many large ones.
    room: [usize; 2],
}

impl DelayLine {
    pub fn new(small: usize, large: usize) -> Self {
        DelayLine {
            in_order: VecDeque::with_capacity(small + large),
            others: BinaryHeap::with_capacity(small + large),
            count: 0,
            room: [small, large],
        }
    }

    /// How many more frames of `len` bytes fit.
    #[inline]
    pub fn room(&self, len: usize) -> usize {
        self.room[usize::from(len > SMALL_FRAME)]
    }

    /// Gives the frame back if it does not fit.
    #[inline]
    pub fn push(&mut self, time: Time, frame: Frame) -> Result<(), Frame> {
        let room = &mut self.room[usize::from(frame.len() > SMALL_FRAME)];
        if *room == 0 {
            return Err(frame);
        }
        *room -= 1;
        self.count += 1;
        let delayed = Delayed { key: (time, self.count), frame };
        match self.in_order.back() {
            Some(last) if last.key.0 > time => self.others.push(delayed),
            _ => self.in_order.push_back(delayed),
        }
        Ok(())
    }

    /// The time of the earliest frame.
    #[inline]
    pub fn next(&self) -> Option<Time> {
        self.in_order.front().max(self.others.peek()).map(|first| first.key.0)
    }

    /// The earliest frame with its time, if that has come.
    #[inline]
    pub fn pop(&mut self, now: Time) -> Option<(Time, Frame)> {
        if self.next()? > now {
            return None;
        }
        let earliest = if self.in_order.front() > self.others.peek() {
            self.in_order.pop_front()
        } else {
            self.others.pop()
        };
        let Delayed { key, frame } = earliest?;
        self.room[usize::from(frame.len() > SMALL_FRAME)] += 1;
        Some((key.0, frame))
    }
}
