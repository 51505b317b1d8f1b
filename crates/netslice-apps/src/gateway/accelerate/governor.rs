//! From the peer's reports to a rate and a code.
//!
//! Repair hides loss from TCP, so the gateway has to notice congestion for it. It then does what
//! Cubic would (RFC 9438), but with a rate, and the queue that this makes drops packets for good.

use super::format::{self, Report};
use super::repair::Code;
use netslice::Time;
use std::time::Duration;

/// Times are in seconds here. A queue below this is none.
const NO_QUEUE: f64 = 0.002;
/// A queue that grows by this much is congestion even without loss.
const BLOAT: f64 = 0.050;
const LEAST_WINDOW: f64 = 0.050;
/// The least and the greatest delay are those of the last one or two such periods.
const MEMORY: Duration = Duration::from_secs(20);
const CUT: f64 = 0.85;
const CUBIC: f64 = 0.4;
/// Packets more in each round trip, where that is faster than the curve.
const RENO: f64 = 0.25;
const PACKET: f64 = 1500.0;
const LEAST_RATE: f64 = 16_000.0;
/// The packets over which loss is averaged.
const HORIZON: f64 = 16_384.0;
/// The code for each least share of loss.
const LADDER: [(f64, Code); 5] = [
    (0.05, Code::new(4, 3)),
    (0.02, Code::new(8, 3)),
    (0.003, Code::new(12, 3)),
    (0.0005, Code::new(24, 2)),
    (0.25 / HORIZON, Code::new(32, 2)),
];
/// The code until so many packets have been reported. One early loss would end TCP's slow start.
const AT_FIRST: [(f64, usize); 2] = [(500.0, 1), (2000.0, 4)];
pub const WIDEST: Code = Code::new(24, 3);

/// The least of the recent values.
#[derive(Default)]
struct Least {
    periods: Option<[f64; 2]>,
    began: Time,
}

impl Least {
    fn with(&mut self, value: f64, now: Time) -> f64 {
        let [earlier, current] = self.periods.get_or_insert([value; 2]);
        if now.since(self.began) >= MEMORY {
            *earlier = *current;
            *current = value;
            self.began = now;
        }
        *current = current.min(value);
        earlier.min(*current)
    }
}

/// About one round trip of reports.
struct Window {
    first: Report,
    queue: f64,
    round_trip: f64,
}

struct Cut {
    at: Time,
    /// The bytes a second that got through then.
    from: f64,
}

#[derive(Default)]
pub struct Governor {
    last: Option<Report>,
    /// One way, plus whatever the two clocks differ by.
    delay: f64,
    base: Least,
    /// Those of the last reports, the newest first.
    queues: [f64; 4],
    /// Negated. It counts only if it lasted for all of `queues`, which a hiccup does not.
    longest_queue: Least,
    window: Option<Window>,
    round_trip: f64,
    /// The last window's queue and rate.
    previous: (f64, f64),
    /// The queue that our last cut did not remove, and so is that of others.
    foreign_queue: f64,
    cut: Option<Cut>,
    /// Averaged over the times without congestion: packets lost, and of how many.
    quiet: (f64, f64),
}

fn seconds(later: u32, earlier: u32) -> f64 {
    f64::from(later.wrapping_sub(earlier) as i32) / 1e6
}

/// The packets that were expected from one report to another, and those lost.
fn losses(from: &Report, to: &Report) -> (f64, f64) {
    let expected = to.expected.saturating_sub(from.expected) as f64;
    (expected, expected - to.arrived.saturating_sub(from.arrived) as f64)
}

impl Governor {
    pub fn hear(&mut self, report: Report, now: Time) {
        let Some(last) = self.last.filter(|last| last.generation == report.generation) else {
            let cut = self.cut.take();
            let quiet = self.quiet;
            let round_trip = self.round_trip;
            *self = Governor { last: Some(report), cut, quiet, round_trip, ..Governor::default() };
            return;
        };
        if report.bytes <= last.bytes {
            return;
        }
        self.last = Some(report);
        self.delay += seconds(report.least_delay, last.least_delay);
        let queue = self.delay - self.base.with(self.delay, now);
        self.queues.rotate_right(1);
        self.queues[0] = queue;
        let lasting = self.queues.into_iter().fold(queue, f64::min);
        let longest = -self.longest_queue.with(-lasting, now);
        // What a full queue dropped last shows only in the first report after it has drained.
        if queue.max(self.queues[1]) < NO_QUEUE.max(longest / 2.0) {
            let (expected, lost) = losses(&last, &report);
            let kept = (-expected / HORIZON).exp();
            // A packet that is late counts as lost in one report, and less than that in the next.
            self.quiet = ((self.quiet.0 * kept + lost).max(0.0), self.quiet.1 * kept + expected);
        }
        // The clocks' difference is in both terms, with opposite signs.
        let round_trip = seconds(format::clock(now).wrapping_add(report.least_delay), report.clock);
        let round_trip = round_trip.clamp(0.0005, 5.0);
        let window = self.window.get_or_insert(Window { first: last, queue, round_trip });
        window.queue = window.queue.min(queue);
        window.round_trip = window.round_trip.min(round_trip);
        let length = window.round_trip.max(LEAST_WINDOW);
        let is_over = |window: &mut Window| {
            !(0.0..length).contains(&seconds(report.clock, window.first.clock))
        };
        if let Some(window) = self.window.take_if(is_over) {
            self.judge(&window, &report, now);
        }
    }

    fn judge(
        &mut self,
        &Window { ref first, queue, round_trip }: &Window,
        last: &Report,
        now: Time,
    ) {
        let rate =
            (last.bytes - first.bytes) as f64 / seconds(last.clock, first.clock).max(LEAST_WINDOW);
        let (queue_before, rate_before) = std::mem::replace(&mut self.previous, (queue, rate));
        self.round_trip = round_trip;
        // Until then the reports are about packets from before the cut.
        let settling = 2.5 * round_trip.max(LEAST_WINDOW);
        if self.cut.as_ref().is_some_and(|cut| now.since(cut.at).as_secs_f64() < settling) {
            self.foreign_queue = queue;
            return;
        }
        self.foreign_queue = self.foreign_queue.min(queue);
        let (expected, lost) = losses(first, last);
        let grown = queue - self.foreign_queue;
        let usual = expected * self.loss();
        let overflows = queue >= NO_QUEUE
            && queue >= queue_before - NO_QUEUE / 2.0
            && lost > 2.0 * usual + 3.0 * usual.sqrt();
        if overflows || grown > BLOAT || lost > 0.0 && grown > (round_trip / 8.0).max(0.005) {
            self.cut = Some(Cut { at: now, from: rate.max(rate_before).max(LEAST_RATE) });
            self.foreign_queue = queue;
        }
    }

    /// The share of packets that the path loses by itself.
    fn loss(&self) -> f64 {
        self.quiet.0 / self.quiet.1.max(1.0)
    }

    pub fn code(&self) -> Code {
        let rung = LADDER.iter().position(|(least, _)| self.loss() >= *least);
        let young = AT_FIRST.iter().find(|(packets, _)| self.quiet.1 < *packets).map(|it| it.1);
        rung.into_iter().chain(young).min().map_or(Code::NONE, |rung| LADDER[rung].1)
    }

    /// The bytes a second that may be sent.
    pub fn limit(&self, now: Time) -> Option<f64> {
        let Cut { at, from } = self.cut.as_ref()?;
        let round_trip = self.round_trip.max(0.005);
        let window = from * round_trip / PACKET;
        let time = now.since(*at).as_secs_f64();
        let cubic = window + CUBIC * (time - (window * (1.0 - CUT) / CUBIC).cbrt()).powi(3);
        Some(cubic.max(window * CUT + RENO * time / round_trip) * PACKET / round_trip)
    }

    /// Cubic needs about half a round trip of it to keep a link busy.
    pub fn queue(&self) -> Duration {
        Duration::from_secs_f64(if self.round_trip > 0.0 {
            (self.round_trip / 2.0).clamp(0.010, 0.100)
        } else {
            0.050
        })
    }
}
