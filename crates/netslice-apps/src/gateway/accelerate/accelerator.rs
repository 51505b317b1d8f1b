//! The state of loss repair, deduplication and pacing that all replicas share for one tunnel.

use super::congestion::CongestionController;
use super::dedup::{ByteLog, Compressor, SenderCache, SweepBudget};
use super::format::{Acknowledgement, ReceiverReport, SEQUENCE_SPACES};
use super::pacer::Pacer;
use super::reception::{SpaceReception, TunnelReception};
use super::repair::{Code, Encoder, MAX_HOLD, PathFacts, Planner, RepairPlan, SharedPlan};
use crate::common::esp::Secret;
use crate::gateway::Features;
use crate::gateway::shared::lock;
use netslice::{Result, Time};
use std::sync::Mutex;
use std::time::Duration;

/// At least this many bytes may be resent in one round trip, however little else is sent.
const LEAST_RESENT_BYTES: f64 = 100_000.0;

/// The state of one sequence space, which is allocated on first use. Each has its own cache lines,
/// since different slices use them.
#[repr(align(128))]
pub struct SpaceSlot<T>(pub Mutex<Option<T>>);

/// The sender's state for one sequence space.
pub struct SpaceSender {
    pub encoder: Option<Encoder>,
    pub compressor: Option<Compressor>,
}

/// The sender's state that the peer's reports update.
struct Feedback {
    generation: Option<u32>,
    new_generations: SweepBudget,
    acknowledged_ranges: SweepBudget,
    controller: CongestionController,
    planner: Planner,
}

/// The shared state of one tunnel that has `fec`, `dedup` or `rate`.
pub struct Accelerator {
    pub features: Features,
    /// A random number that tells our sequence numbers and log positions from those before a
    /// restart.
    pub epoch: u32,
    pub pacer: Pacer,
    /// Spaces resent packets out. They go ahead of the queue in `pacer`, and count against its rate.
    pub resend_pacer: Pacer,
    plan: SharedPlan,
    pub senders: [SpaceSlot<SpaceSender>; SEQUENCE_SPACES],
    pub sent_cache: Option<SenderCache>,
    feedback: Mutex<Feedback>,
    pub receivers: [SpaceSlot<SpaceReception>; SEQUENCE_SPACES],
    pub received_log: Option<ByteLog>,
    pub reception: Mutex<TunnelReception>,
}

impl Accelerator {
    pub fn new(features: Features) -> Result<Self> {
        let random = Secret::random(8)?;
        let [epoch, generation] =
            [0, 1].map(|at| u32::from_ne_bytes(random.expose().as_chunks().0[at]));
        let budget = || SweepBudget::new(features.dedup.unwrap_or(0));
        let mut planner = Planner::default();
        let plan = planner.plan(&features, &PathFacts::default(), Time::default());
        let feedback = Feedback {
            generation: None,
            new_generations: budget(),
            acknowledged_ranges: budget(),
            controller: CongestionController::default(),
            planner,
        };
        let accelerator = Accelerator {
            features,
            epoch,
            pacer: Pacer::default(),
            resend_pacer: Pacer::default(),
            plan: plan.into(),
            senders: std::array::from_fn(|_| SpaceSlot(None.into())),
            sent_cache: features.dedup.map(SenderCache::new),
            feedback: feedback.into(),
            receivers: std::array::from_fn(|_| SpaceSlot(None.into())),
            received_log: features.dedup.map(ByteLog::new),
            reception: TunnelReception::new(&features, generation).into(),
        };
        accelerator.apply(&mut lock(&accelerator.feedback), None, Time::default());
        Ok(accelerator)
    }

    /// Applies the congestion controller's rate and the planner's choice, within the settings.
    fn apply(&self, feedback: &mut Feedback, peer_hold: Option<Duration>, now: Time) {
        let Feedback { controller, planner, .. } = feedback;
        let path = PathFacts { peer_hold, ..controller.facts(self.pacer.backlog(now)) };
        let plan = planner.plan(&self.features, &path, now);
        *lock(&self.plan) = plan;

        let limits = [self.features.rate.map(|bits| bits as f64 / 8.0), controller.limit(now)];
        let limit = limits.into_iter().flatten().reduce(f64::min);
        self.pacer.set(limit, controller.queue() + plan.extra_queue);
        let least = LEAST_RESENT_BYTES / plan.round_trip.as_secs_f64();
        let resend_rate = (path.bytes_per_second / 2.0).max(least).min(limit.unwrap_or(f64::MAX));
        self.resend_pacer.set(Some(resend_rate), plan.round_trip);
    }

    #[inline]
    pub fn plan(&self) -> RepairPlan {
        *lock(&self.plan)
    }

    pub fn new_sender(&self, space: u8) -> SpaceSender {
        SpaceSender {
            encoder: self.features.fec.map(|_| Encoder::new(self.plan())),
            compressor: self.features.dedup.map(|_| Compressor::new(space)),
        }
    }

    /// Handles the peer's report about one of our sequence spaces, and returns the part that is for
    /// that space's encoder. The error is the reason to drop the report.
    pub fn on_report<'report>(
        &self,
        space: usize,
        mut body: &'report [u8],
        now: Time,
    ) -> Result<Acknowledgement<'report>, &'static str> {
        let report = ReceiverReport::read(&mut body).ok_or("malformed")?;
        let acknowledgement = Acknowledgement::read(&mut body).ok_or("malformed")?;
        if report.cache != self.features.dedup.unwrap_or(0) {
            return Err("mismatch");
        }
        if report.about != self.epoch {
            return Err("stale");
        }
        let feedback = &mut *lock(&self.feedback);
        let has_restarted = feedback.generation.is_some_and(|old| old != report.generation);
        if has_restarted && !feedback.new_generations.spend_pass(now) {
            return Err("stale");
        }
        feedback.generation = Some(report.generation);
        if let Some(cache) = &self.sent_cache {
            if has_restarted {
                cache.forget();
            }
            cache.confirm(space, body, &mut feedback.acknowledged_ranges, now);
        }
        if self.features.fec.is_some() {
            feedback.controller.on_report(report, now);
            let peer_hold = Duration::from_micros(report.hold_micros.into()).min(MAX_HOLD);
            self.apply(feedback, Some(peer_hold).filter(|hold| !hold.is_zero()), now);
        }
        Ok(acknowledgement)
    }

    /// The FEC code as `ctl tunnels` shows it.
    pub fn code_name(&self) -> Option<String> {
        self.features.fec.map(|_| match self.plan().code {
            Code::NONE => "idle".into(),
            Code { packets, layers } => format!("{packets},{layers}"),
        })
    }

    /// For how long a lost packet is resent, if it is.
    pub fn resend_for(&self) -> Option<Duration> {
        Some(self.plan().resend_for).filter(|time| !time.is_zero())
    }

    /// The rate in bits per second that congestion control has imposed, if any.
    pub fn backed_off(&self, now: Time) -> Option<f64> {
        let bytes = lock(&self.feedback).controller.limit(now)?;
        (bytes < 1e11).then_some(8.0 * bytes)
    }
}
