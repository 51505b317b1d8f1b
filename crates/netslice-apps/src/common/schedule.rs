//! Sending at an even rate.

use crate::common::FCS;
use netslice::{Time, units::Rate};
use std::time::Duration;

/// A sender that fell further behind than this does not make up for it with a burst.
const MAX_DEBT: Duration = Duration::from_millis(100);

/// When each frame is due. Times count from the start, so lateness does not add up.
#[derive(Clone, Debug)]
pub struct Schedule {
    nanos_per_frame: f64,
    nanos_per_byte: f64,
    /// The part of a gap to wait at the start, so that the slices do not all send at once.
    phase: f64,
    start: Option<Time>,
    frames: u64,
    bytes: u64,
    /// When the first frame was due.
    first: Option<Time>,
    /// The lateness that was written off for exceeding [`MAX_DEBT`].
    forgiven: Duration,
}

/// How far a sender is behind its schedule.
#[derive(Clone, Copy, Debug)]
pub struct Lateness {
    /// This includes what was written off.
    pub behind: Duration,
    /// How long the sender has run.
    pub elapsed: Duration,
}

impl Schedule {
    /// A schedule for `fraction` of `rate`, which is one slice's part.
    pub fn new(rate: Rate, fraction: f64, phase: f64) -> Self {
        let (nanos_per_frame, nanos_per_byte) = match rate {
            Rate::Packets(rate) => (1e9 / (rate * fraction), 0.0),
            Rate::Bits(rate) => (0.0, 8e9 / (rate * fraction)),
        };
        Schedule {
            nanos_per_frame,
            nanos_per_byte,
            phase,
            start: None,
            frames: 0,
            bytes: 0,
            first: None,
            forgiven: Duration::ZERO,
        }
    }

    /// When the next frame, of `len` bytes, is due.
    #[inline]
    pub fn due(&mut self, now: Time, len: usize) -> Time {
        let frames = self.frames as f64 + self.phase;
        let bytes = self.bytes as f64 + self.phase * (len + FCS) as f64;
        let nanos = frames * self.nanos_per_frame + bytes * self.nanos_per_byte;
        let due = *self.start.get_or_insert(now) + Duration::from_nanos(nanos as u64);
        self.first.get_or_insert(now);
        if now.since(due) > MAX_DEBT {
            self.forgiven += now.since(due);
            self.start = Some(now);
            self.frames = 0;
            self.bytes = 0;
            self.phase = 0.0;
        }
        due
    }

    pub fn lateness(&mut self, now: Time) -> Lateness {
        let forgiven = self.forgiven;
        let due = self.due(now, 0);
        Lateness {
            behind: forgiven + now.since(due),
            elapsed: now.since(self.first.unwrap_or(now)),
        }
    }

    #[inline]
    pub fn sent(&mut self, len: usize) {
        self.frames += 1;
        self.bytes += (len + FCS) as u64;
    }
}
