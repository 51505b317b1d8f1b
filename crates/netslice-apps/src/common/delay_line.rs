//! Frames that wait for their time.

use netslice::{Frame, Time};
use std::cmp::Ordering;
use std::collections::{BinaryHeap, VecDeque};

/// Longer frames take a large buffer, as [`Needs::holds`](netslice::Needs::holds) says.
pub const SMALL_FRAME: usize = 1792;

struct Waiting {
    /// Its time, and a number that keeps those of one time in order.
    turn: (Time, u64),
    frame: Frame,
}

/// The earliest is the greatest, for the heap.
impl Ord for Waiting {
    fn cmp(&self, other: &Self) -> Ordering {
        other.turn.cmp(&self.turn)
    }
}

impl PartialOrd for Waiting {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Waiting {
    fn eq(&self, other: &Self) -> bool {
        self.turn == other.turn
    }
}

impl Eq for Waiting {}

/// Frames that come in the order of their times cost a queue's work, and the others a heap's.
pub struct DelayLine {
    in_order: VecDeque<Waiting>,
    others: BinaryHeap<Waiting>,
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
        let waiting = Waiting { turn: (time, self.count), frame };
        match self.in_order.back() {
            Some(last) if last.turn.0 > time => self.others.push(waiting),
            _ => self.in_order.push_back(waiting),
        }
        Ok(())
    }

    /// The time of the earliest frame.
    #[inline]
    pub fn next(&self) -> Option<Time> {
        self.in_order.front().max(self.others.peek()).map(|first| first.turn.0)
    }

    /// The earliest frame with its time, if that has come.
    #[inline]
    pub fn pop(&mut self, now: Time) -> Option<(Time, Frame)> {
        self.next().filter(|&time| time <= now)?;
        let Waiting { turn, frame } = match self.in_order.front() > self.others.peek() {
            true => self.in_order.pop_front(),
            false => self.others.pop(),
        }?;
        self.room[usize::from(frame.len() > SMALL_FRAME)] += 1;
        Some((turn.0, frame))
    }
}
