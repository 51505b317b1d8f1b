//! How `fec = "auto"` divides the work between resending and FEC.
//!
//! Resending costs only what is lost, but holds the packets behind a gap for a round trip. FEC
//! repairs within milliseconds, but costs several times the loss. So FEC is used where a round trip
//! is too long for `hold`, for thin traffic, where it costs little, and while the rate is rising.
//! TCP would take a held packet for a queue then, and leave slow start (HyStart).

use super::{Code, MAX_HOLD, USUAL_HOLD};
use crate::gateway::{Features, Fec};
use netslice::Time;
use std::sync::Mutex;
use std::time::Duration;

/// The code for each loss rate while nothing is resent, from the strongest to the weakest.
const LADDER: [(f64, Code); 5] = [
    (0.05, Code::new(4, 3)),
    (0.02, Code::new(8, 3)),
    (0.003, Code::new(12, 3)),
    (0.0005, Code::new(24, 2)),
    (TRACE, Code::new(32, 2)),
];
/// The lowest loss rate that counts as any.
const TRACE: f64 = 0.25 / 16_384.0;
/// Until this many packets have been reported, use at least this rung of the ladder. A single early
/// loss would end TCP's slow start.
const STARTUP_RUNGS: [(f64, usize); 2] = [(500.0, 1), (2000.0, 4)];
/// The round trip that is assumed until one has been measured.
const FIRST_ROUND_TRIP: Duration = Duration::from_millis(100);
/// What a report and a resend take besides their round trip.
const RESEND_SLACK: Duration = Duration::from_millis(10);
/// Without a `hold`, a lost packet is resent for this many round trips.
const RESEND_ROUND_TRIPS: u32 = 4;
/// Below this round trip, resending is about as quick as FEC.
const SHORT_ROUND_TRIP: Duration = Duration::from_millis(20);
/// On a lossy path, a pause this long calls for a probe. It is longer than that between the packets
/// of a voice call.
const EARLY_PROBE: Duration = Duration::from_millis(25);
/// On a clean path a probe waits for this long after a round trip, by when a report is overdue.
const OVERDUE_PROBE: Duration = Duration::from_millis(250);
/// Traffic is thin below this rate, or if its packets are this short on average, as TCP's ACKs are.
const THIN_PACKET_RATE: f64 = 200.0;
const THIN_PACKET_BYTES: f64 = 400.0;
/// The rate is rising until it has failed to grow by this factor for this many round trips.
const GROWTH: f64 = 1.1;
const GROWTH_ROUND_TRIPS: u32 = 5;
/// Packets are resent twice over if this many single copies would be lost in a round trip.
const TOO_MANY_LOST_AGAIN: f64 = 0.25;
/// A queue that has not emptied for this many round trips is a standing one, and not a burst.
const BURST_ROUND_TRIPS: u32 = 20;
const MAX_EXTRA_QUEUE: Duration = Duration::from_millis(600);

/// What the sender knows about its path and its traffic.
#[derive(Clone, Copy, Default)]
pub struct PathFacts {
    /// The share of packets that the path loses without congestion.
    pub loss: f64,
    /// About how many packets that share is taken from.
    pub samples: f64,
    /// `None` until the first reports have come.
    pub round_trip: Option<Duration>,
    /// The highest rates of the last few round trips.
    pub packets_per_second: f64,
    pub bytes_per_second: f64,
    /// How long packets now wait in the pacer, and how long in the path's queues.
    pub own_queue: Duration,
    pub path_queue: Duration,
    /// The `hold` that the peer has reported, if it has one of its own.
    pub peer_hold: Option<Duration>,
}

/// How the sender repairs loss at present.
#[derive(Clone, Copy)]
pub struct RepairPlan {
    pub code: Code,
    /// The time within which the repairs of a packet should follow it.
    pub repair_within: Duration,
    /// How long after its loss a packet is resent, or zero if none is.
    pub resend_for: Duration,
    /// Whether a lost packet is resent twice over, since a single copy would often be lost too.
    pub resends_twice: bool,
    /// The pause after which the sender probes.
    pub probe_after: Duration,
    pub round_trip: Duration,
    /// How much longer the pacer's queue is, for the bursts that TCP sends after a gap is filled.
    pub extra_queue: Duration,
}

impl RepairPlan {
    /// How long after its departure a packet may be asked for.
    #[inline]
    pub fn keep_for(&self) -> Duration {
        if self.resend_for.is_zero() { Duration::ZERO } else { self.resend_for + self.round_trip }
    }
}

/// The plan that all slices read once for a run of packets.
pub type SharedPlan = Mutex<RepairPlan>;

/// Chooses the plan from the reports.
#[derive(Default)]
pub struct Planner {
    /// The packet rate at its last rise, and when that was, unless the link has filled since.
    plateau: f64,
    rose_at: Option<Time>,
    /// When the pacer's queue was last about empty.
    drained_at: Time,
}

fn ladder_code(path: &PathFacts) -> Code {
    let rung = LADDER.iter().position(|(least, _)| path.loss >= *least);
    let startup = STARTUP_RUNGS.iter().find(|(packets, _)| path.samples < *packets);
    let rungs = rung.into_iter().chain(startup.map(|&(_, rung)| rung));
    rungs.min().map_or(Code::NONE, |rung| LADDER[rung].1)
}

impl Planner {
    pub fn plan(&mut self, features: &Features, path: &PathFacts, now: Time) -> RepairPlan {
        let round_trip = path.round_trip.unwrap_or(FIRST_ROUND_TRIP);
        let hold = features.hold.into_iter().chain(path.peer_hold).min();
        let mut plan = RepairPlan {
            code: Code::NONE,
            repair_within: hold.unwrap_or(USUAL_HOLD),
            resend_for: Duration::ZERO,
            resends_twice: false,
            probe_after: round_trip + OVERDUE_PROBE,
            round_trip,
            extra_queue: Duration::ZERO,
        };
        let one_resend = round_trip + RESEND_SLACK;
        let resend_for =
            hold.unwrap_or((one_resend * RESEND_ROUND_TRIPS).clamp(USUAL_HOLD, MAX_HOLD));
        match features.fec {
            None => {}
            Some(Fec::Fixed { packets, layers }) => plan.code = Code::new(packets, layers),
            Some(Fec::Auto) if resend_for < one_resend => plan.code = ladder_code(path),
            Some(Fec::Auto) => {
                plan.resend_for = resend_for;
                self.plan_resending(&mut plan, path, now);
            }
        }
        plan
    }

    fn plan_resending(&mut self, plan: &mut RepairPlan, path: &PathFacts, now: Time) {
        let round_trip = plan.round_trip;
        if self.is_thin_or_rising(path, round_trip, now) && round_trip >= SHORT_ROUND_TRIP {
            // Resending catches what the strongest code would add.
            plan.code = ladder_code(&PathFacts { loss: path.loss.min(LADDER[1].0), ..*path });
        }
        plan.repair_within = plan.repair_within.min(round_trip / 2);

        let has_one_try = plan.resend_for < 2 * (round_trip + RESEND_SLACK);
        let resent = path.packets_per_second * round_trip.as_secs_f64() * path.loss;
        plan.resends_twice =
            has_one_try || (plan.code == Code::NONE && resent * path.loss > TOO_MANY_LOST_AGAIN);

        if path.own_queue < round_trip / 8 {
            self.drained_at = now;
        }
        let may_be_lossy = ladder_code(path) != Code::NONE;
        if may_be_lossy {
            plan.probe_after = EARLY_PROBE;
            let is_burst = now.since(self.drained_at) < round_trip * BURST_ROUND_TRIPS;
            plan.extra_queue = (round_trip * if is_burst { 3 } else { 1 }).min(MAX_EXTRA_QUEUE);
        }
    }

    fn is_thin_or_rising(&mut self, path: &PathFacts, round_trip: Duration, now: Time) -> bool {
        let rate = path.packets_per_second;
        let is_thin = rate < THIN_PACKET_RATE || path.bytes_per_second <= THIN_PACKET_BYTES * rate;
        if is_thin || rate > GROWTH * self.plateau {
            self.rose_at = Some(now);
            self.plateau = rate;
        }
        let is_link_full = path.own_queue + path.path_queue > round_trip / 8;
        if is_link_full {
            self.rose_at = None;
        }
        let rise = round_trip * GROWTH_ROUND_TRIPS;
        is_thin || self.rose_at.is_some_and(|rose_at| now.since(rose_at) < rise)
    }
}
