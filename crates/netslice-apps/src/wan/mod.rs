//! A link emulator like netem: a queue and a bottleneck, followed by delay, loss and damage.

mod settings;

pub use settings::Settings;

use crate::common::FCS;
use crate::common::delay_line::DelayLine;
use crate::common::live;
use crate::common::mix::mix;
use crate::common::tool::{Tool, TwoPorts};
use netslice::TableReader;
use netslice::graph;
use netslice::units::Rate;
use netslice::wire::header::Ethernet;
use netslice::{Batch, Context, Error, Frame, Needs, Replication, Result, Stage, Status, Time};
use settings::{BothDirections, Impairments};
use std::time::Duration;

const MAX_LIMIT: usize = 4_000_000;
/// One in this many of the frames on their way may be a jumbo frame.
const JUMBO_SHARE: usize = 128;
/// Frames leave in one batch if their times are within a 200th of the delay, but at most this far apart.
const MAX_TIMER_SLACK: Duration = Duration::from_micros(250);
/// The most frames that leave in one call, so that a port is not flooded after a hiccup.
const BURST: usize = 256;
/// How long health stays degraded after a frame was dropped for exceeding `limit`.
const DEGRADED_FOR: Duration = Duration::from_secs(30);

/// Each decision has its own stream of random numbers, so that changing one setting leaves the
/// patterns of the others alone.
#[derive(Clone, Copy)]
enum Draw {
    Loss,
    Jitter,
    Reorder,
    Duplicate,
    Corrupt,
    Bit,
}

/// The state of one direction of the link.
struct Direction {
    line: DelayLine,
    /// The seed, and one step for each frame that has passed the bottleneck.
    draws: u64,
    /// When the bottleneck will have sent all that it has queued.
    free_at: Time,
    /// The fraction of a nanosecond beyond `free_at`, so that rounding does not change the rate.
    free_at_fraction: f64,
    last_arrival: Time,
    /// How many more frames the current burst of loss takes.
    burst_left: u64,
    /// Whether the input is a file, whose frames bring their own time.
    is_recorded: bool,
    last_over_limit: Option<Time>,
}

impl Direction {
    /// A random number from 0 up to 1, for the current frame.
    fn random(&self, draw: Draw) -> f64 {
        (mix(self.draws.wrapping_mul(8) | draw as u64) >> 11) as f64 / (1u64 << 53) as f64
    }

    fn happens(&self, draw: Draw, share: f64) -> bool {
        share > 0.0 && self.random(draw) < share
    }

    /// When a frame has passed the bottleneck, or `None` if the queue is full.
    fn serialise(&mut self, impairments: &Impairments, len: usize, now: Time) -> Option<Time> {
        let seconds = match impairments.rate {
            None => return Some(now),
            Some(_) if self.free_at.since(now) > impairments.queue() => return None,
            Some(Rate::Packets(rate)) => 1.0 / rate,
            Some(Rate::Bits(rate)) => (8 * (len + FCS)) as f64 / rate,
        };
        let nanos = seconds * 1e9 + self.free_at_fraction;
        self.free_at = self.free_at.max(now) + Duration::from_nanos(nanos as u64);
        self.free_at_fraction = nanos.fract();
        Some(self.free_at)
    }

    /// Cuts short the queue, delay and burst of loss that earlier settings have left behind.
    fn adapt_to(&mut self, impairments: &Impairments, now: Time) {
        self.free_at = self.free_at.min(now + impairments.queue());
        self.last_arrival =
            self.last_arrival.min(self.free_at.max(now) + impairments.delay + impairments.jitter);
        self.burst_left =
            if impairments.loss > 0.0 { self.burst_left.min(impairments.burst) } else { 0 };
    }

    fn is_lost(&mut self, impairments: &Impairments) -> bool {
        // Of the frames outside a burst, this share begins one.
        let begins = impairments.loss
            / (impairments.loss + impairments.burst as f64 * (1.0 - impairments.loss));
        if self.burst_left == 0 && self.happens(Draw::Loss, begins) {
            self.burst_left = impairments.burst;
        }
        let is_lost = self.burst_left > 0;
        self.burst_left -= u64::from(is_lost);
        is_lost
    }

    fn arrival(&mut self, impairments: &Impairments, sent: Time) -> Time {
        let mut time = if impairments.jitter.is_zero() {
            sent + impairments.delay
        } else {
            let spread = impairments.jitter.mul_f64(2.0 * self.random(Draw::Jitter));
            sent + (impairments.delay + spread).saturating_sub(impairments.jitter)
        };
        if !impairments.unordered {
            time = time.max(self.last_arrival);
            self.last_arrival = time;
        }
        time
    }

    /// Applies all impairments to a frame, and puts it on the delay line.
    fn carry(&mut self, impairments: &Impairments, mut frame: Frame, now: Time, cx: &mut Context) {
        let Some(sent) = self.serialise(impairments, frame.len(), now) else {
            return cx.discard(frame, "queue_full");
        };
        self.draws = self.draws.wrapping_add(1);
        if self.is_lost(impairments) {
            return cx.discard(frame, "lost");
        }
        let mut time = self.arrival(impairments, sent);
        if self.happens(Draw::Reorder, impairments.reorder) {
            time += impairments.reorder_by;
            cx.count("reordered", 1);
        }
        let mut copy = None;
        if self.happens(Draw::Duplicate, impairments.duplicate) {
            copy = cx.duplicate(&frame);
        }
        if frame.len() > Ethernet::LEN && self.happens(Draw::Corrupt, impairments.corrupt) {
            let bit =
                (self.random(Draw::Bit) * (8 * (frame.len() - Ethernet::LEN)) as f64) as usize;
            if let Some(byte) = frame.get_mut(Ethernet::LEN + bit / 8) {
                *byte ^= 1 << (bit % 8);
            }
            cx.count("corrupted", 1);
        }
        self.delay(time, frame, cx);
        if let Some(copy) = copy {
            cx.count("duplicated", 1);
            self.delay(time, copy, cx);
        }
    }

    #[inline]
    fn delay(&mut self, until: Time, frame: Frame, cx: &mut Context) {
        if let Err(frame) = self.line.push(until, frame) {
            self.last_over_limit = Some(cx.now());
            cx.discard(frame, "over_limit");
        }
    }

    /// Sends up to `most` frames whose time has come.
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
    /// The impairments in the graph's file: the newest, and those that were taken last.
    from_file: Option<(TableReader<BothDirections>, BothDirections)>,
}

impl Wan {
    /// Fails if the limit is out of range.
    pub fn new(settings: Settings) -> Result<Self> {
        match settings.limit {
            1..=MAX_LIMIT => Ok(Wan { settings, directions: Vec::new(), from_file: None }),
            _ => Err(Error::new("limit", "out of range").fix("use 1 to 4M frames")),
        }
    }

    /// Takes the impairments of a reloaded file, in place of any that `ctl` has set.
    #[inline]
    fn follow_file(&mut self, now: Time) {
        let Some((newest, taken)) = &mut self.from_file else { return };
        if newest.current() != taken {
            *taken = *newest.current();
            self.settings.directions = *taken;
            self.adapt_to_settings(now);
        }
    }

    fn adapt_to_settings(&mut self, now: Time) {
        for (direction, impairments) in self.directions.iter_mut().zip(&self.settings.directions.0)
        {
            if !direction.is_recorded {
                direction.adapt_to(impairments, now);
            }
        }
    }

    fn jumbo_frames(&self) -> usize {
        self.settings.limit.div_ceil(JUMBO_SHARE)
    }

    fn output(input: usize, cx: &Context) -> usize {
        (input ^ 1).min(cx.outputs().saturating_sub(1))
    }
}

/// The same link, with no frames in flight.
impl Clone for Wan {
    fn clone(&self) -> Self {
        let from_file = self.from_file.clone();
        Wan { settings: self.settings.clone(), directions: Vec::new(), from_file }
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
            free_at: Time::default(),
            free_at_fraction: 0.0,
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
        self.follow_file(cx.now());
        let input = cx.input();
        let output = cx.opposite();
        let Some(direction) = self.directions.get_mut(input) else { return };
        for frame in batch.drain() {
            let now = if direction.is_recorded { frame.timestamp() } else { cx.now() };
            direction.carry(&self.settings.directions.0[input], frame, now, cx);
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
            let slack = (self.settings.directions.0[input].delay / 200).min(MAX_TIMER_SLACK);
            if let Some(next) = direction.line.next() {
                cx.wake_at(if next <= cx.now() { next } else { next.max(cx.now() + slack) });
            }
        }
    }

    fn command(&mut self, words: &[&str], cx: &mut Context) -> Result<String> {
        self.follow_file(cx.now());
        match words {
            ["settings"] => cx.answer(&self.settings),
            ["set", key, value @ ..] if !value.is_empty() => {
                self.settings.set(key, &value.join(" "))?;
                self.adapt_to_settings(cx.now());
                Ok(String::new())
            }
            _ => Err(crate::common::no_such_command(words)),
        }
    }

    fn status(&mut self, status: &mut Status, cx: &mut Context) {
        let last = self.directions.iter().filter_map(|it| it.last_over_limit).max();
        if last.is_some_and(|last| cx.now().since(last) < DEGRADED_FOR) {
            status.degraded("more frames are on their way than `limit` allows, so it loses more than it was set to");
        }
    }

    fn finish(&mut self, cx: &mut Context) {
        for (input, direction) in self.directions.iter_mut().enumerate() {
            direction.release(Time::from_nanos(u64::MAX), usize::MAX, Self::output(input, cx), cx);
        }
    }
}

impl Tool for Wan {
    const NAME: &str = "wan";
    const ABOUT: &str = "Emulate a link: delay, jitter, a bottleneck, loss, reordering and damage";
    type Ports = TwoPorts;
    type Settings = Settings;

    fn from_settings(settings: Settings) -> Result<Self> {
        Wan::new(settings)
    }

    fn join_graph(&mut self, section: &mut graph::Settings) -> Result<()> {
        let newest = live::follow(section, &settings::live_keys(), graph::Settings::parse)?;
        self.from_file = Some((newest, self.settings.directions));
        Ok(())
    }
}
