//! Congestion control: turns the peer's reports into a rate limit and an FEC code.
//!
//! FEC hides loss from TCP, so the gateway must detect congestion on TCP's behalf. It then follows
//! CUBIC (RFC 9438) with a rate in place of a window. The pacer's queue drops packets before they
//! are encoded, and TCP sees those losses.
//!
//! Times that are `f64` are in seconds.

use super::format::{self, ReceiverReport};
use super::repair::Code;
use netslice::Time;
use std::time::Duration;

/// A queueing delay below this counts as none.
const NO_QUEUE: f64 = 0.002;
/// A queueing delay that grows by this much is congestion even without loss.
const BLOAT: f64 = 0.050;
/// The shortest measurement window.
const LEAST_WINDOW: f64 = 0.050;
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
/// The number of packets over which loss is averaged.
const HORIZON: f64 = 16_384.0;
/// The code for each loss rate, from the strongest to the weakest.
const LADDER: [(f64, Code); 5] = [
    (0.05, Code::new(4, 3)),
    (0.02, Code::new(8, 3)),
    (0.003, Code::new(12, 3)),
    (0.0005, Code::new(24, 2)),
    (0.25 / HORIZON, Code::new(32, 2)),
];
/// Until this many packets have been reported, use at least this rung of the ladder. A single early
/// loss would end TCP's slow start.
const STARTUP_RUNGS: [(f64, usize); 2] = [(500.0, 1), (2000.0, 4)];
/// A code whose repairs reach back as far as any on the ladder, for sizing the encoder.
pub const WIDEST: Code = Code::new(24, 3);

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
    /// The rate of the last window, in bytes per second.
    previous_rate: f64,
    /// The queueing delay that our last decrease did not remove, and which other traffic must
    /// cause.
    foreign_queue: f64,
    decrease: Option<Decrease>,
    /// The moving average of loss while the path is not congested.
    background: Losses,
}

/// The difference between two wire timestamps.
fn seconds(later: u32, earlier: u32) -> f64 {
    f64::from(later.wrapping_sub(earlier) as i32) / 1e6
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
        if report.bytes <= last.bytes {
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
            self.check_congestion(&window, &report, now);
        }
    }

    /// Decreases the rate if the finished window shows congestion.
    fn check_congestion(
        &mut self,
        &Measurement { ref first, queue, round_trip }: &Measurement,
        last: &ReceiverReport,
        now: Time,
    ) {
        let rate =
            (last.bytes - first.bytes) as f64 / seconds(last.clock, first.clock).max(LEAST_WINDOW);
        let queue_before = std::mem::replace(&mut self.previous_queue, queue);
        let rate_before = std::mem::replace(&mut self.previous_rate, rate);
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
        let Losses { expected, lost } = Losses::between(first, last);
        let grown = queue - self.foreign_queue;
        let usual = expected * self.loss();
        let overflows = queue >= NO_QUEUE
            && queue >= queue_before - NO_QUEUE / 2.0
            && lost > 2.0 * usual + 3.0 * usual.sqrt();
        let has_loss_with_delay = lost > 0.0 && grown > (round_trip / 8.0).max(0.005);
        if overflows || grown > BLOAT || has_loss_with_delay {
            self.decrease = Some(Decrease { at: now, from: rate.max(rate_before).max(LEAST_RATE) });
            self.foreign_queue = queue;
        }
    }

    /// The path's loss rate without congestion.
    fn loss(&self) -> f64 {
        self.background.lost / self.background.expected.max(1.0)
    }

    /// The code for the current loss rate.
    pub fn code(&self) -> Code {
        let rung = LADDER.iter().position(|(least, _)| self.loss() >= *least);
        let startup = STARTUP_RUNGS
            .iter()
            .find(|(packets, _)| self.background.expected < *packets)
            .map(|&(_, rung)| rung);
        rung.into_iter().chain(startup).min().map_or(Code::NONE, |rung| LADDER[rung].1)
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
