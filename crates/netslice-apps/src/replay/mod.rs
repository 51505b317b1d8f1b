//! Playing a recording out of a port.

use crate::common::rewrite::Rewrite;
use crate::common::schedule::Schedule;
use netslice::port::Intake;
use netslice::units::Rate;
use netslice::{Batch, Context, Error, Frame, Needs, Replication, Result, Stage, Time};
use std::collections::VecDeque;
use std::{str::FromStr, time::Duration};

const INPUT: usize = 0;
const OUTPUT: usize = 1;
/// The most frames that wait: one batch, after its super-frames have been segmented.
const HELD: usize = 2048;

/// A later timestamp than this, three years after the epoch, is taken to come from a real clock.
const REAL_CLOCK: Time = Time::from_nanos(100_000_000_000_000_000);

/// When to send each frame.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Pace {
    /// As recorded, so many times faster.
    Speed(f64),
    /// Evenly, whatever was recorded.
    Rate(Rate),
    /// As fast as the port takes them.
    Max,
}

/// Reads a speed: `2`, `0.5x` or `max`.
impl FromStr for Pace {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let plain = text.trim().to_lowercase();
        if plain == "max" {
            return Ok(Pace::Max);
        }
        match plain.trim_end_matches(['x', '×']).trim_end().parse::<f64>() {
            Ok(speed) if speed > 0.0 && speed.is_finite() => Ok(Pace::Speed(speed)),
            _ => {
                Err(Error::new(format!("`{text}`"), "not a speed")
                    .fix("write it like 2, 0.5 or max"))
            }
        }
    }
}

#[derive(Debug)]
enum Timing {
    /// Times count from the first frame. So lateness does not add up, and a frame whose time runs
    /// backwards leaves at once and shifts nothing.
    Recorded {
        speed: f64,
        first: Option<FirstFrame>,
    },
    Even(Schedule),
    Max,
}

#[derive(Clone, Copy, Debug)]
struct FirstFrame {
    recorded: Time,
    sent: Time,
}

impl Timing {
    #[inline]
    fn due(&mut self, frame: &Frame, now: Time) -> Time {
        match self {
            Timing::Recorded { speed, first } => {
                let recorded = frame.timestamp();
                // A zero that real timestamps follow means that the first record had no time.
                first.take_if(|first| first.recorded == Time::default() && recorded > REAL_CLOCK);
                let first = first.get_or_insert(FirstFrame { recorded, sent: now });
                let nanos = recorded.since(first.recorded).as_nanos() as f64 / *speed;
                first.sent + Duration::from_nanos(nanos as u64)
            }
            Timing::Even(schedule) => schedule.due(now, frame.len()),
            Timing::Max => now,
        }
    }
}

/// Sends the frames of port 0 on port 1, each at its time, and none is dropped for being early.
#[derive(Debug)]
pub struct Replay {
    timing: Timing,
    rewrite: Rewrite,
    waiting: VecDeque<Frame>,
}

impl Replay {
    /// A replay that rewrites each frame as it leaves.
    pub fn new(pace: Pace, rewrite: Rewrite) -> Self {
        let timing = match pace {
            Pace::Speed(speed) => Timing::Recorded { speed, first: None },
            Pace::Rate(rate) => Timing::Even(Schedule::new(rate, 1.0, 0.0)),
            Pace::Max => Timing::Max,
        };
        Replay { timing, rewrite, waiting: VecDeque::with_capacity(HELD) }
    }
}

impl Stage for Replay {
    fn needs(&self) -> Needs {
        let needs = Needs::new().intake_on(OUTPUT, Intake::nothing());
        needs.replication(Replication::Never).stays_in_slices().holds(HELD).small_packets()
    }

    fn process(&mut self, batch: &mut Batch, cx: &mut Context) {
        self.waiting.extend(batch.drain());
        self.timer(cx);
    }

    fn timer(&mut self, cx: &mut Context) {
        while let Some(next) = self.waiting.front() {
            if cx.room(OUTPUT) == 0 {
                cx.wake_on_room(OUTPUT);
                break;
            }
            let due = self.timing.due(next, cx.now());
            if due > cx.now() {
                cx.wake_at(due);
                break;
            }
            let Some(frame) = self.waiting.pop_front() else { break };
            if let Timing::Even(schedule) = &mut self.timing {
                schedule.sent(frame.len());
            }
            self.rewrite.send(OUTPUT, frame, cx);
        }
        cx.set_paused(INPUT, !self.waiting.is_empty());
    }

    fn finish(&mut self, cx: &mut Context) {
        for frame in self.waiting.drain(..) {
            cx.discard(frame, "stopping");
        }
    }
}
