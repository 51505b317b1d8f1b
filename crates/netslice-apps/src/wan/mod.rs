//! A link emulator: a queue and a bottleneck, and then a long, imperfect wire.

mod settings;

pub use settings::Settings;

use crate::common::FCS;
use crate::common::delay_line::DelayLine;
use crate::common::mix::mix;
use netslice::units::Rate;
use netslice::wire::header::Ethernet;
use netslice::{Batch, Context, Error, Frame, Needs, Replication, Result, Stage, Status, Time};
use settings::Way;
use std::time::Duration;

const MAX_LIMIT: usize = 4_000_000;
/// One in this many of the frames on their way may be a jumbo frame.
const JUMBO_SHARE: usize = 128;
/// Frames leave together if their times are within a 200th of the delay, and within this.
const COARSEST: Duration = Duration::from_micros(250);
/// The most that leave in one turn, so that a port is not flooded after a hiccup.
const BURST: usize = 256;
/// How long it stays degraded after it has dropped a frame that its settings did not ask it to.
const RECOVERY: Duration = Duration::from_secs(30);

/// Each has numbers of its own, so that changing one setting leaves the others' patterns alone.
#[derive(Clone, Copy)]
enum Dice {
    Loss,
    Jitter,
    Reorder,
    Duplicate,
    Corrupt,
    Bit,
}

struct Direction {
    line: DelayLine,
    /// The seed, and one step for each frame that has passed the bottleneck.
    draws: u64,
    /// When the bottleneck has sent all that it has, and the part of a nanosecond beyond that.
    free_at: (Time, f64),
    last_arrival: Time,
    burst_left: u64,
    /// Whether the input is a file, whose frames bring their own time.
    is_recorded: bool,
    last_over_limit: Option<Time>,
}

impl Direction {
    fn roll(&self, dice: Dice) -> f64 {
        (mix(self.draws.wrapping_mul(8) | dice as u64) >> 11) as f64 / (1u64 << 53) as f64
    }

    fn happens(&self, dice: Dice, share: f64) -> bool {
        share > 0.0 && self.roll(dice) < share
    }

    /// When a frame has passed the bottleneck, or `None` if the queue is full.
    fn serialise(&mut self, way: &Way, len: usize, now: Time) -> Option<Time> {
        let seconds = match way.rate {
            None => return Some(now),
            Some(_) if self.free_at.0.since(now) > way.queue => return None,
            Some(Rate::Packets(rate)) => 1.0 / rate,
            Some(Rate::Bits(rate)) => (8 * (len + FCS)) as f64 / rate,
        };
        let nanos = seconds * 1e9 + self.free_at.1;
        self.free_at =
            (self.free_at.0.max(now) + Duration::from_nanos(nanos as u64), nanos.fract());
        Some(self.free_at.0)
    }

    /// New settings are not held up by what the old ones began.
    fn follow(&mut self, way: &Way, now: Time) {
        self.free_at.0 = self.free_at.0.min(now + way.queue);
        self.last_arrival = self.last_arrival.min(self.free_at.0.max(now) + way.delay + way.jitter);
        self.burst_left = if way.loss > 0.0 { self.burst_left.min(way.burst) } else { 0 };
    }

    fn is_lost(&mut self, way: &Way) -> bool {
        // Of the frames outside a burst, this share begins one.
        let begins = way.loss / (way.loss + way.burst as f64 * (1.0 - way.loss));
        if self.burst_left == 0 && self.happens(Dice::Loss, begins) {
            self.burst_left = way.burst;
        }
        let is_lost = self.burst_left > 0;
        self.burst_left -= u64::from(is_lost);
        is_lost
    }

    fn arrival(&mut self, way: &Way, sent: Time) -> Time {
        let mut time = if way.jitter.is_zero() {
            sent + way.delay
        } else {
            let spread = way.jitter.mul_f64(2.0 * self.roll(Dice::Jitter));
            sent + (way.delay + spread).saturating_sub(way.jitter)
        };
        if !way.unordered {
            time = time.max(self.last_arrival);
            self.last_arrival = time;
        }
        time
    }

    fn carry(&mut self, way: &Way, mut frame: Frame, now: Time, cx: &mut Context) {
        let Some(sent) = self.serialise(way, frame.len(), now) else {
            return cx.discard(frame, "queue_full");
        };
        self.draws = self.draws.wrapping_add(1);
        if self.is_lost(way) {
            return cx.discard(frame, "lost");
        }
        let mut time = self.arrival(way, sent);
        if self.happens(Dice::Reorder, way.reorder) {
            time += way.reorder_by;
            cx.count("reordered", 1);
        }
        let copy = self.happens(Dice::Duplicate, way.duplicate).then(|| cx.duplicate(&frame));
        copy.iter().flatten().for_each(|_| cx.count("duplicated", 1));
        if frame.len() > Ethernet::LEN && self.happens(Dice::Corrupt, way.corrupt) {
            let bit = (self.roll(Dice::Bit) * (8 * (frame.len() - Ethernet::LEN)) as f64) as usize;
            frame.get_mut(Ethernet::LEN + bit / 8).into_iter().for_each(|it| *it ^= 1 << (bit % 8));
            cx.count("corrupted", 1);
        }
        for frame in [frame].into_iter().chain(copy.flatten()) {
            if let Err(frame) = self.line.push(time, frame) {
                self.last_over_limit = Some(cx.now());
                cx.discard(frame, "over_limit");
            }
        }
    }

    fn release(&mut self, now: Time, most: usize, output: usize, cx: &mut Context) {
        for (time, mut frame) in (0..most).map_while(|_| self.line.pop(now)) {
            frame.set_timestamp(time);
            cx.send(output, frame);
        }
    }
}

/// Carries frames from each input to the opposite output, as a link with those [`Settings`] would.
pub struct Wan {
    settings: Settings,
    directions: Vec<Direction>,
}

impl Wan {
    /// Fails if the limit is out of range.
    pub fn new(settings: Settings) -> Result<Self> {
        match settings.limit {
            1..=MAX_LIMIT => Ok(Wan { settings, directions: Vec::new() }),
            _ => Err(Error::new("limit", "out of range").fix("use 1 to 4M frames")),
        }
    }

    fn jumbo_frames(&self) -> usize {
        self.settings.limit.div_ceil(JUMBO_SHARE)
    }

    fn output(input: usize, cx: &Context) -> usize {
        (input ^ 1).min(cx.outputs().saturating_sub(1))
    }
}

/// The same link, with nothing on its way.
impl Clone for Wan {
    fn clone(&self) -> Self {
        Wan { settings: self.settings.clone(), directions: Vec::new() }
    }
}

impl Stage for Wan {
    fn needs(&self) -> Needs {
        let needs = Needs::new().replication(Replication::Never).inputs(1..=2).outputs(1..=2);
        needs
            .holds(2 * self.settings.limit)
            .holds_large(2 * self.jumbo_frames())
            .command(
                "set KEY VALUE",
                "change the link, as in `set loss 1%` or `set delay 50ms,10ms`",
            )
            .command("settings", "show what the link does")
    }

    fn start(&mut self, cx: &mut Context) {
        let direction = |input: usize| Direction {
            line: DelayLine::new(self.settings.limit, self.jumbo_frames()),
            draws: mix(mix(self.settings.seed) ^ input as u64),
            free_at: Default::default(),
            last_arrival: Time::default(),
            burst_left: 0,
            last_over_limit: None,
            is_recorded: cx
                .source(input)
                .is_some_and(|port| port.backend == netslice::port::Backend::Pcap),
        };
        self.directions = (0..2).map(direction).collect();
    }

    fn process(&mut self, batch: &mut Batch, cx: &mut Context) {
        let input = cx.input();
        let output = cx.opposite();
        let Some(direction) = self.directions.get_mut(input) else { return };
        for frame in batch.drain() {
            let now = if direction.is_recorded { frame.timestamp() } else { cx.now() };
            direction.carry(&self.settings.ways[input], frame, now, cx);
            if direction.is_recorded {
                direction.release(now, BURST, output, cx);
            }
        }
        self.timer(cx);
    }

    fn timer(&mut self, cx: &mut Context) {
        let live = self.directions.iter_mut().enumerate().filter(|(_, it)| !it.is_recorded);
        for (input, direction) in live {
            direction.release(cx.now(), BURST, Self::output(input, cx), cx);
            let grain = (self.settings.ways[input].delay / 200).min(COARSEST);
            if let Some(next) = direction.line.next() {
                cx.wake_at(if next <= cx.now() { next } else { next.max(cx.now() + grain) });
            }
        }
    }

    fn command(&mut self, words: &[&str], cx: &mut Context) -> Result<String> {
        match words {
            ["settings"] => cx.answer(&self.settings),
            ["set", key, value @ ..] if !value.is_empty() => {
                self.settings.set(key, &value.join(" "))?;
                let live = self.directions.iter_mut().zip(&self.settings.ways);
                live.filter(|(it, _)| !it.is_recorded)
                    .for_each(|(it, way)| it.follow(way, cx.now()));
                Ok(String::new())
            }
            _ => Err(crate::common::no_such_command(words)),
        }
    }

    fn status(&mut self, status: &mut Status, cx: &mut Context) {
        let last = self.directions.iter().filter_map(|it| it.last_over_limit).max();
        if last.is_some_and(|last| cx.now().since(last) < RECOVERY) {
            status.degraded("more frames are on their way than `limit` allows, so it loses more than it was set to");
        }
    }

    fn finish(&mut self, cx: &mut Context) {
        for (input, direction) in self.directions.iter_mut().enumerate() {
            direction.release(Time::from_nanos(u64::MAX), usize::MAX, Self::output(input, cx), cx);
        }
    }
}
