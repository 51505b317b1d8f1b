//! Congestion control: turns the peer's reports into a rate limit, and into facts about the path.
//!
//! Repair hides loss from TCP, so the gateway must detect congestion on TCP's behalf. It then follows
//! CUBIC (RFC 9438) with a rate in place of a window. The pacer's queue drops packets before they
//! are encoded, and TCP sees those losses.
//!
//! Times that are `f64` are in seconds.

use super::format::{self, ReceiverReport};
use super::repair::PathFacts;
use netslice::Time;
use std::time::Duration;

/// A queueing delay below this counts as none.
const NO_QUEUE: f64 = 0.002;
/// A queueing delay that grows by this much is congestion even without loss.
const BLOAT: f64 = 0.050;
/// The shortest measurement window.
const LEAST_WINDOW: f64 = 0.050;
/// The delivery rate is the highest of this many windows.
const RATE_WINDOWS: usize = 5;
/// The minimum and maximum delays are taken over the last one or two periods of this length.
const FILTER_PERIOD: Duration = Duration::from_secs(20);
/// The multiplicative decrease, which is β in RFC 9438.
const BETA: f64 = 0.85;
/// The constant C of RFC 9438.
const CUBIC: f64 = 0.4;
/// The additive increase in packets per round trip, where that is faster than the cubic curve.
const RENO: f64 = 0.25;
/// The bytes in a packet, for converting between rates and windows.
const PACKET: f64 = 1500.0;
/// The lowest rate that a decrease starts from, in bytes per second.
const LEAST_RATE: f64 = 16_000.0;
/// The loss without congestion from which a path counts as lossy.
const LOSSY: f64 = 0.001;
/// The number of packets over which loss is averaged.
const HORIZON: f64 = 16_384.0;
/// Each sequence space has its own reports. One that follows another this closely is skipped.
const LEAST_REPORT_GAP: f64 = 0.015;

/// A windowed minimum filter.
#[derive(Default)]
struct WindowedMin {
    periods: Option<[f64; 2]>,
    began: Time,
}

impl WindowedMin {
    /// Adds a sample, and returns the minimum.
    fn update(&mut self, value: f64, now: Time) -> f64 {
        let [earlier, current] = self.periods.get_or_insert([value; 2]);
        if now.since(self.began) >= FILTER_PERIOD {
            *earlier = *current;
            *current = value;
            self.began = now;
        }
        *current = current.min(value);
        earlier.min(*current)
    }
}

/// The reports of about one round trip, with their lowest queueing delay and RTT.
struct Measurement {
    first: ReceiverReport,
    queue: f64,
    round_trip: f64,
}

/// What arrived in one second of a window.
#[derive(Clone, Copy, Default)]
struct Rate {
    bytes: f64,
    packets: f64,
}

/// A multiplicative decrease.
struct Decrease {
    at: Time,
    /// The delivery rate before the decrease, in bytes per second.
    from: f64,
}

/// The congestion state of one tunnel's sender.
#[derive(Default)]
pub struct CongestionController {
    last: Option<ReceiverReport>,
    /// The one-way delay, relative to that of the first report.
    delay: f64,
    /// The lowest recent `delay`, which is that of an empty queue.
    base: WindowedMin,
    /// The queueing delays of the last reports, newest first.
    queues: [f64; 4],
    /// The highest queueing delay, negated. A delay counts only if it lasted for all of `queues`,
    /// so that a brief stall does not.
    longest_queue: WindowedMin,
    window: Option<Measurement>,
    round_trip: f64,
    /// The queueing delay of the last window.
    previous_queue: f64,
    /// The delivery rates of the last windows, newest first. Held packets make TCP send in bursts,
    /// so one window says little.
    rates: [Rate; RATE_WINDOWS],
    /// The queueing delay that our last decrease did not remove, and which other traffic must
    /// cause.
    foreign_queue: f64,
    decrease: Option<Decrease>,
    /// The moving average of loss while the path is not congested.
    background: Losses,
}

/// The difference between two wire timestamps.
fn seconds(later: u32, earlier: u32) -> f64 {
    format::micros_between(earlier, later) as f64 / 1e6
}

/// A number of packets, and how many of them were lost.
#[derive(Clone, Copy, Default)]
struct Losses {
    expected: f64,
    lost: f64,
}

impl Losses {
    fn between(from: &ReceiverReport, to: &ReceiverReport) -> Self {
        let expected = to.expected.saturating_sub(from.expected) as f64;
        let arrived = to.arrived.saturating_sub(from.arrived) as f64;
        Losses { expected, lost: expected - arrived }
    }
}

impl CongestionController {
    /// Updates the estimates with a report, and checks for congestion once a round trip.
    pub fn on_report(&mut self, report: ReceiverReport, now: Time) {
        let Some(last) = self.last.filter(|last| last.generation == report.generation) else {
            let decrease = self.decrease.take();
            let background = self.background;
            let round_trip = self.round_trip;
            *self = CongestionController {
                last: Some(report),
                decrease,
                background,
                round_trip,
                ..CongestionController::default()
            };
            return;
        };
        let is_too_soon = (0.0..LEAST_REPORT_GAP).contains(&seconds(report.clock, last.clock));
        if report.bytes <= last.bytes || is_too_soon {
            return;
        }
        self.last = Some(report);
        self.delay += seconds(report.least_delay, last.least_delay);
        let queue = self.delay - self.base.update(self.delay, now);
        self.queues.rotate_right(1);
        self.queues[0] = queue;
        let lasting = self.queues.into_iter().fold(queue, f64::min);
        let longest = -self.longest_queue.update(-lasting, now);
        // The last drops of a full queue show only in the first report after it has drained.
        if queue.max(self.queues[1]) < NO_QUEUE.max(longest / 2.0) {
            let Losses { expected, lost } = Losses::between(&last, &report);
            let kept = (-expected / HORIZON).exp();
            // A late packet counts as lost in one report, and as a negative loss in the next.
            self.background.lost = (self.background.lost * kept + lost).max(0.0);
            self.background.expected = self.background.expected * kept + expected;
        }
        // The offset between the clocks is in both directions' delays with opposite signs, so it
        // cancels.
        let round_trip = seconds(format::clock(now).wrapping_add(report.least_delay), report.clock);
        let round_trip = round_trip.clamp(0.0005, 5.0);
        let window = self.window.get_or_insert(Measurement { first: last, queue, round_trip });
        window.queue = window.queue.min(queue);
        window.round_trip = window.round_trip.min(round_trip);
        let length = window.round_trip.max(LEAST_WINDOW);
        let is_over = |window: &mut Measurement| {
            !(0.0..length).contains(&seconds(report.clock, window.first.clock))
        };
        if let Some(window) = self.window.take_if(is_over) {
            self.check_congestion(&window, &report, longest, now);
        }
    }

    /// Decreases the rate if the finished window shows congestion. `longest_queue` is the highest
    /// recent queueing delay.
    fn check_congestion(
        &mut self,
        &Measurement { ref first, queue, round_trip }: &Measurement,
        last: &ReceiverReport,
        longest_queue: f64,
        now: Time,
    ) {
        let length = seconds(last.clock, first.clock).max(LEAST_WINDOW);
        let Losses { expected, lost } = Losses::between(first, last);
        let rate =
            Rate { bytes: (last.bytes - first.bytes) as f64 / length, packets: expected / length };
        // A window that contains a pause stands for several.
        for _ in 0..((length / round_trip.max(LEAST_WINDOW)) as usize).clamp(1, RATE_WINDOWS) {
            self.rates.rotate_right(1);
            self.rates[0] = rate;
        }
        let queue_before = std::mem::replace(&mut self.previous_queue, queue);
        self.round_trip = round_trip;
        // For this long, the reports describe packets from before the last decrease.
        let settling = 2.5 * round_trip.max(LEAST_WINDOW);
        if self
            .decrease
            .as_ref()
            .is_some_and(|decrease| now.since(decrease.at).as_secs_f64() < settling)
        {
            self.foreign_queue = queue;
            return;
        }
        self.foreign_queue = self.foreign_queue.min(queue);
        let grown = queue - self.foreign_queue;
        let usual = expected * self.loss();
        // A lossy path loses bursts at any time, so there the queue must also be well filled.
        let least_full = if self.loss() >= LOSSY { longest_queue / 2.0 } else { 0.0 };
        let overflows = queue >= NO_QUEUE.max(least_full)
            && queue >= queue_before - NO_QUEUE / 2.0
            && lost > 2.0 * usual + 3.0 * usual.sqrt();
        let has_loss_with_delay = lost > 0.0 && grown > (round_trip / 8.0).max(0.005);
        if overflows || grown > BLOAT || has_loss_with_delay {
            // What the path loses without congestion has taken its share of the link too.
            let carried = self.highest_rate().bytes / (1.0 - self.loss().min(0.5));
            let from = carried.min(self.limit(now).unwrap_or(f64::MAX)).max(LEAST_RATE);
            self.decrease = Some(Decrease { at: now, from });
            self.foreign_queue = queue;
        }
    }

    fn highest_rate(&self) -> Rate {
        self.rates.into_iter().max_by(|a, b| a.bytes.total_cmp(&b.bytes)).unwrap_or_default()
    }

    /// The path's loss rate without congestion.
    fn loss(&self) -> f64 {
        self.background.lost / self.background.expected.max(1.0)
    }

    /// What the reports have shown. `own_queue` is how long packets wait in the pacer.
    pub fn facts(&self, own_queue: Duration) -> PathFacts {
        let rate = self.highest_rate();
        PathFacts {
            loss: self.loss(),
            samples: self.background.expected,
            round_trip: (self.round_trip > 0.0).then(|| Duration::from_secs_f64(self.round_trip)),
            packets_per_second: rate.packets,
            bytes_per_second: rate.bytes,
            own_queue,
            path_queue: Duration::from_secs_f64(self.previous_queue.clamp(0.0, 5.0)),
            peer_hold: None,
        }
    }

    /// The rate limit in bytes per second, or `None` before any congestion.
    pub fn limit(&self, now: Time) -> Option<f64> {
        let Decrease { at, from } = self.decrease.as_ref()?;
        let round_trip = self.round_trip.max(0.005);
        let window = from * round_trip / PACKET;
        let time = now.since(*at).as_secs_f64();
        let cubic = window + CUBIC * (time - (window * (1.0 - BETA) / CUBIC).cbrt()).powi(3);
        Some(cubic.max(window * BETA + RENO * time / round_trip) * PACKET / round_trip)
    }

    /// The depth of the pacer's queue. CUBIC needs about half a round trip to keep a link busy.
    pub fn queue(&self) -> Duration {
        Duration::from_secs_f64(if self.round_trip > 0.0 {
            (self.round_trip / 2.0).clamp(0.010, 0.100)
        } else {
            0.050
        })
    }
}
