//! Deciding where automatic stages run. It has no clock and no I/O: the same samples give the same decisions.
//!
//! | When | For | It |
//! |---|---|---|
//! | A replica has 15% more than the mean, and others could take some | 3 samples | moves buckets |
//! | A thread is saturated, and the stage has a large share of it | 2 samples | doubles the replicas |
//! | The same, but one bucket has most of that replica's frames | 2 samples | spreads the stage in order, if it can be |
//! | The slices could do the work and stay 40% idle | 3 s | fuses the stage |
//! | Half as many replicas would be half idle | 5 s | halves them |
//!
//! The gap between saturation and those margins keeps a steady load from causing remaps.

use super::balance::{balance, loads};
use crate::Time;
use crate::graph::{BucketOwners, MAX_REPLICAS, Spread};
use std::sync::Arc;
use std::time::Duration;

/// The time between two samples.
pub const PERIOD: Duration = Duration::from_millis(200);

// Shares of a CPU.
const SATURATED: f64 = 0.9;
/// A stage that takes less of a saturated thread saves too little there to pay for a ring.
const WORTH_MOVING: f64 = 0.35;
const FUSED_LIMIT: f64 = 0.6;
const HALVED_LIMIT: f64 = 0.5;

// Multiples of the mean load.
const UNEVEN: f64 = 1.15;
const LEAST_RELIEF: f64 = 0.03;
/// With fewer frames for each replica, an uneven load may be chance.
const LEAST_FRAMES: f64 = 2000.0;
/// More replicas do not help one whose heaviest bucket has this share of its frames.
const DOMINANT: f64 = 0.7;

/// The first pause between two moves of buckets. It doubles while they keep being needed.
const FIRST_MOVE_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_MOVE_PAUSE: Duration = Duration::from_secs(60);

/// What one stage has done in one period.
#[derive(Clone)]
pub struct StageLoad {
    pub is_auto: bool,
    pub is_fused: bool,
    /// Whether the number of its replicas can change.
    pub may_resize: bool,
    pub may_be_ordered: bool,
    pub spread: Option<Spread>,
    /// For each replica, its thread and the share of the period that it ran for.
    pub threads: Vec<usize>,
    pub busy: Vec<f64>,
    pub owners: Arc<BucketOwners>,
    /// All zero unless it is spread by flow.
    pub bucket_frames: Vec<f64>,
    /// The CPUs that it has workers on or could have.
    pub free_cpus: usize,
}

/// What a run has done in one period.
#[derive(Clone)]
pub struct Load {
    pub time: Time,
    /// The share of the period that each thread was busy for. The slices come first.
    pub threads: Vec<f64>,
    pub slices: usize,
    pub stages: Vec<StageLoad>,
}

impl Load {
    /// Whether there is nothing to decide until a thread is saturated.
    pub fn is_at_rest(&self) -> bool {
        let mut auto = self.stages.iter().filter(|stage| stage.is_auto).peekable();
        auto.peek().is_none()
            || (auto.all(|stage| stage.is_fused)
                && self.threads.iter().all(|&busy| busy < SATURATED))
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Change {
    Fuse,
    Replicate { count: usize, spread: Spread },
    MoveBuckets(Arc<BucketOwners>),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Decision {
    pub stage: usize,
    pub change: Change,
    /// For people. It completes "because".
    pub reason: String,
}

/// What the load calls for, if it lasts.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Wish {
    Balance,
    Grow,
    Halve,
    Fuse,
}

impl Wish {
    /// For how many samples in a row it has to hold.
    fn samples(self) -> u32 {
        match self {
            Wish::Grow => 2,
            Wish::Balance => 3,
            Wish::Fuse => 15,
            Wish::Halve => 25,
        }
    }
}

/// What is remembered of one stage.
#[derive(Clone, Default)]
struct Memory {
    /// The wish of the last samples, and how many they were.
    streak: Option<(Wish, u32)>,
    /// The frames of each bucket, in which each sample counts half as much as the next.
    bucket_frames: Vec<f64>,
    /// When buckets last moved, and the pause after that.
    last_move: Option<(Time, Duration)>,
}

#[derive(Default)]
pub struct Policy {
    stages: Vec<Memory>,
}

impl Policy {
    /// Takes the next sample, and returns at most one change.
    pub fn decide(&mut self, load: &Load) -> Option<Decision> {
        self.stages.resize(load.stages.len(), Memory::default());
        let mut due = Vec::new();
        for (index, memory) in self.stages.iter_mut().enumerate() {
            let stage = &load.stages[index];
            memory.bucket_frames.resize(stage.bucket_frames.len(), 0.0);
            for (remembered, frames) in memory.bucket_frames.iter_mut().zip(&stage.bucket_frames) {
                *remembered = *remembered / 2.0 + frames;
            }
            let wish = View { load, stage, memory }.wish().filter(|_| stage.is_auto);
            let before = memory.streak.take();
            let Some((wish, change, reason)) = wish else { continue };
            let samples =
                before.filter(|(same, _)| *same == wish).map_or(1, |(_, count)| count + 1);
            memory.streak = Some((wish, samples));
            if samples >= wish.samples() {
                due.push(Decision { stage: index, change, reason });
            }
        }
        // The costliest stage goes first, and the others see what that has changed.
        let work = |decision: &Decision| load.stages[decision.stage].busy.iter().sum::<f64>();
        let decision = due.into_iter().max_by(|one, other| work(one).total_cmp(&work(other)))?;
        self.stages.iter_mut().for_each(|memory| memory.streak = None);
        self.stages[decision.stage].note(&decision.change, load.time);
        Some(decision)
    }
}

impl Memory {
    fn note(&mut self, change: &Change, now: Time) {
        let pause = match self.last_move {
            Some((at, pause)) if now < at + 4 * pause => (2 * pause).min(LONGEST_MOVE_PAUSE),
            _ => FIRST_MOVE_PAUSE,
        };
        self.last_move = matches!(change, Change::MoveBuckets(_)).then_some((now, pause));
    }
}

/// One stage in one sample.
struct View<'a> {
    load: &'a Load,
    stage: &'a StageLoad,
    memory: &'a Memory,
}

fn percent(share: f64) -> String {
    format!("{:.0}%", 100.0 * share)
}

impl View<'_> {
    fn wish(&self) -> Option<(Wish, Change, String)> {
        let with = |wish| move |(change, reason)| (wish, change, reason);
        self.fusing()
            .map(with(Wish::Fuse))
            .or_else(|| self.growing(true).map(with(Wish::Grow)))
            .or_else(|| self.balancing().map(with(Wish::Balance)))
            .or_else(|| self.growing(false).map(with(Wish::Grow)))
            .or_else(|| self.halving().map(with(Wish::Halve)))
    }

    /// In CPUs.
    fn work(&self) -> f64 {
        self.stage.busy.iter().sum()
    }

    /// What a thread does besides this stage.
    fn other_work(&self, thread: usize) -> f64 {
        let of_stage = |stage: &StageLoad| {
            let replicas = stage.threads.iter().zip(&stage.busy);
            replicas.filter(|(on, _)| **on == thread).map(|(_, busy)| busy).sum::<f64>()
        };
        // A worker's own overhead follows its frames, but a slice receives for all replicas.
        let total = match thread < self.load.slices {
            true => self.load.threads[thread],
            false => self.load.stages.iter().map(of_stage).sum(),
        };
        (total - of_stage(self.stage)).max(0.0)
    }

    fn fusing(&self) -> Option<(Change, String)> {
        // The frames would stay with the slices that receive them, of which the busiest gets the most.
        let slices: Vec<_> = (0..self.load.slices).map(|slice| self.other_work(slice)).collect();
        let busiest = slices.iter().copied().fold(0.0, f64::max);
        let its_share = if busiest > 0.0 { busiest / slices.iter().sum::<f64>() } else { 1.0 };
        let fits = busiest + its_share * self.work() < FUSED_LIMIT;
        (fits && !self.stage.is_fused)
            .then(|| (Change::Fuse, format!("it needs only {} of a CPU", percent(self.work()))))
    }

    fn halving(&self) -> Option<(Change, String)> {
        let count = self.stage.threads.len() / 2;
        let fits = count >= self.load.slices && self.work() < HALVED_LIMIT * count as f64;
        let spread = self.stage.spread?;
        let reason =
            format!("its {} replicas need only {:.1} CPUs", self.stage.threads.len(), self.work());
        (fits && self.stage.may_resize && !self.stage.is_fused)
            .then_some((Change::Replicate { count, spread }, reason))
    }

    /// Unless `only_if_all_are_busy`, one saturated replica is reason enough.
    fn growing(&self, only_if_all_are_busy: bool) -> Option<(Change, String)> {
        let StageLoad { threads, busy, .. } = self.stage;
        let is_bottleneck = |&replica: &usize| {
            self.load.threads[threads[replica]] >= SATURATED && busy[replica] >= WORTH_MOVING
        };
        let hottest = (0..threads.len())
            .filter(is_bottleneck)
            .max_by(|a, b| busy[*a].total_cmp(&busy[*b]))?;
        if only_if_all_are_busy && self.work() < 0.75 * threads.len() as f64 {
            return None;
        }
        let spread = self.stage.spread.unwrap_or(Spread::Flow);
        if self.has_dominant_bucket(hottest) && !only_if_all_are_busy {
            let reason = "one pair of hosts saturates a replica".into();
            let change = Change::Replicate { count: threads.len(), spread: Spread::Ordered };
            return self.stage.may_be_ordered.then_some((change, reason));
        }
        let reason = format!("it takes {} of a thread that is saturated", percent(busy[hottest]));
        Some((Change::Replicate { count: self.next_count()?, spread }, reason))
    }

    /// The number of replicas that relieves a saturated one, if there is room for that.
    fn next_count(&self) -> Option<usize> {
        let StageLoad { threads, free_cpus, is_fused, .. } = self.stage;
        let count = threads.len();
        if !self.stage.may_resize {
            // It can still leave the slices, which makes a pipeline.
            return (*is_fused && *free_cpus >= count).then_some(count);
        }
        let more = (2 * count).min(free_cpus + self.load.slices).min(MAX_REPLICAS);
        // Without a spare CPU, the slices can still share what one of them receives.
        let has_idle_slice =
            self.load.threads[..self.load.slices].iter().any(|&busy| busy < HALVED_LIMIT);
        (more > count || (self.stage.spread.is_none() && has_idle_slice)).then_some(more)
    }

    fn has_dominant_bucket(&self, replica: usize) -> bool {
        let buckets = self.stage.owners.iter().zip(&self.memory.bucket_frames);
        let own =
            buckets.filter(|(owner, _)| usize::from(**owner) == replica).map(|(_, frames)| *frames);
        let (total, heaviest) = own.fold((0.0, 0.0), |(sum, max), it| (sum + it, it.max(max)));
        self.stage.spread == Some(Spread::Flow) && heaviest > DOMINANT * total
    }

    fn balancing(&self) -> Option<(Change, String)> {
        let StageLoad { threads, owners, busy, .. } = self.stage;
        let frames = &self.memory.bucket_frames;
        let total: f64 = frames.iter().sum();
        let is_pausing =
            self.memory.last_move.is_some_and(|(at, pause)| self.load.time < at + pause);
        let matters = busy.iter().any(|&busy| busy >= WORTH_MOVING);
        let can_move = self.stage.may_resize && self.stage.spread == Some(Spread::Flow);
        if !can_move || is_pausing || !matters || total < LEAST_FRAMES * threads.len() as f64 {
            return None;
        }
        // All loads are in frames here.
        let frames_per_cpu = total / self.work();
        let besides: Vec<_> =
            threads.iter().map(|&it| self.other_work(it) * frames_per_cpu).collect();
        let before = loads(owners, frames, &besides);
        let mean = before.iter().sum::<f64>() / threads.len() as f64;
        if before.iter().all(|&load| load <= UNEVEN * mean) {
            return None;
        }
        let new_owners = balance(owners, frames, &besides);
        let after = loads(&new_owners, frames, &besides);
        let is_relieved = |&replica: &usize| {
            before[replica] > UNEVEN * mean
                && before[replica] - after[replica] > LEAST_RELIEF * mean
        };
        let relieved = (0..threads.len())
            .filter(is_relieved)
            .max_by(|a, b| before[*a].total_cmp(&before[*b]))?;
        let reason =
            format!("replica {relieved} has {:.1} times the mean load", before[relieved] / mean);
        Some((Change::MoveBuckets(Arc::new(new_owners)), reason))
    }
}
