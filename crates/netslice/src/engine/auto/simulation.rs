//! The policy in virtual time, on a machine with 64 CPUs and one queue.

use super::policy::{Change, Decision, Load, PERIOD, Policy, StageLoad};
use crate::graph::{Spread, assign_buckets};
use crate::{Bucket, Time};
use std::sync::Arc;
use std::time::Duration;

const CPUS: usize = 64;
/// The seconds that a frame costs the stage, and the slice.
const STAGE_COST: f64 = 1e-6;
const SLICE_COST: f64 = 1e-8;

struct Machine {
    policy: Policy,
    stage: StageLoad,
    now: Time,
    /// Each flow's bucket and its share of the frames.
    flows: Vec<(usize, f64)>,
    random: u64,
    /// The frames that each replica was offered in the last period.
    offered: Vec<f64>,
}

impl Machine {
    /// The shares of the `flows` follow Zipf's law, with the exponent `skew`.
    fn new(seed: u64, flows: u32, skew: f64) -> Self {
        let stage = StageLoad {
            is_auto: true,
            is_fused: true,
            may_resize: true,
            may_be_ordered: false,
            spread: None,
            threads: vec![0],
            busy: Vec::new(),
            owners: Arc::new([0; Bucket::COUNT]),
            bucket_frames: Vec::new(),
            free_cpus: CPUS - 1,
        };
        let mut machine = Machine {
            policy: Policy::default(),
            stage,
            now: Time::default(),
            flows: Vec::new(),
            random: seed,
            offered: Vec::new(),
        };
        machine.draw_flows(flows, skew);
        machine
    }

    /// A number from 0 up to 1.
    fn draw(&mut self) -> f64 {
        self.random = self.random.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (self.random >> 11) as f64 / (1u64 << 53) as f64
    }

    fn draw_flows(&mut self, count: u32, skew: f64) {
        let weight = |rank: u32| f64::from(rank).powf(-skew);
        let total: f64 = (1..=count).map(weight).sum();
        let flow = |rank| ((self.draw() * Bucket::COUNT as f64) as usize, weight(rank) / total);
        self.flows = (1..=count).map(flow).collect();
    }

    /// One period with `rate` frames a second, and up to 5% of noise in all and in each bucket.
    fn step(&mut self, rate: f64) -> Option<Decision> {
        let seconds = PERIOD.as_secs_f64();
        let frames = rate * seconds * (0.95 + 0.1 * self.draw());
        let mut buckets = vec![0.0; Bucket::COUNT];
        self.flows.iter().for_each(|&(bucket, share)| buckets[bucket] += share * frames);
        buckets.iter_mut().for_each(|frames| *frames *= 0.95 + 0.1 * self.draw());
        let replicas = self.stage.threads.len();
        self.offered = match self.stage.spread {
            Some(Spread::Flow) => {
                super::balance::loads(&self.stage.owners, &buckets, &vec![0.0; replicas])
            }
            _ => vec![frames / replicas as f64; replicas],
        };
        let mut threads = vec![0.0; CPUS];
        threads[0] = (frames * SLICE_COST / seconds).min(1.0);
        self.stage.busy.clear();
        for (&thread, frames) in self.stage.threads.iter().zip(&self.offered) {
            let busy = (frames * STAGE_COST / seconds).min(1.0 - threads[thread]);
            threads[thread] += busy;
            self.stage.busy.push(busy);
        }
        let is_counted = self.stage.spread == Some(Spread::Flow);
        self.stage.bucket_frames = if is_counted { buckets } else { vec![0.0; Bucket::COUNT] };
        self.now += PERIOD;
        let load = Load { time: self.now, threads, slices: 1, stages: vec![self.stage.clone()] };
        self.policy.decide(&load).inspect(|decision| self.apply(&decision.change))
    }

    fn apply(&mut self, change: &Change) {
        let stage = &mut self.stage;
        match *change {
            Change::MoveBuckets(ref owners) => return stage.owners = Arc::clone(owners),
            Change::Fuse => (stage.threads, stage.spread) = (vec![0], None),
            Change::Replicate { count, spread } => {
                stage.threads = (1..=count).map(|thread| thread % CPUS).collect();
                stage.spread = Some(spread);
            }
        }
        stage.is_fused = *change == Change::Fuse;
        stage.owners = Arc::new(assign_buckets(&stage.owners, &vec![1; stage.threads.len()]));
    }

    fn run(&mut self, rate: f64, seconds: u64) -> Vec<Decision> {
        let steps = Duration::from_secs(seconds).div_duration_f64(PERIOD) as usize;
        (0..steps).filter_map(|_| self.step(rate)).collect()
    }

    /// No replica may carry over 1.2 times the mean, unless a single bucket of its own does.
    fn assert_even(&self, context: &str) {
        let mut buckets = vec![0.0; Bucket::COUNT];
        self.flows.iter().for_each(|&(bucket, share)| buckets[bucket] += share);
        let replicas = self.stage.threads.len();
        let limit = 1.2 / replicas as f64;
        let shares = super::balance::loads(&self.stage.owners, &buckets, &vec![0.0; replicas]);
        for (replica, share) in shares.into_iter().enumerate() {
            let own =
                (0..Bucket::COUNT).filter(|&it| usize::from(self.stage.owners[it]) == replica);
            let heaviest = own.map(|bucket| buckets[bucket]).fold(0.0, f64::max);
            assert!(
                share <= limit || (heaviest > limit && share < 1.05 * heaviest),
                "{context}: replica {replica} of {replicas} has {share}, and a bucket of {heaviest}"
            );
        }
    }
}

#[test]
fn skewed_flows_end_up_even_and_then_nothing_moves() {
    for seed in 0..24 {
        let skew = [0.0, 0.6, 0.9, 1.1][seed as usize % 4];
        let rate = [3e6, 12e6, 40e6][seed as usize % 3];
        let context = format!("seed {seed}");
        let mut machine = Machine::new(seed, 5000, skew);
        machine.run(rate, 20);
        assert!(machine.stage.threads.len() > 2, "{context}");
        machine.assert_even(&context);
        assert_eq!(machine.run(rate, 120), [], "{context}");

        machine.draw_flows(5000, skew);
        machine.run(rate, 20);
        machine.assert_even(&context);

        machine.run(0.0, 4);
        assert!(machine.stage.is_fused, "{context}");
    }
}

#[test]
fn an_overload_gets_all_that_it_needs_within_seconds() {
    let mut machine = Machine::new(1, 5000, 0.0);
    machine.run(40e6, 3);
    assert!(machine.stage.threads.len() == CPUS);
    assert!(machine.offered.iter().all(|frames| frames * STAGE_COST < PERIOD.as_secs_f64()));
    machine.run(5e6, 30);
    assert_eq!(machine.stage.threads.len(), 16);
}

#[test]
fn no_steady_load_makes_it_swing() {
    for tenths in 1..=60 {
        let rate = f64::from(tenths) * 1e5;
        let mut machine = Machine::new(7, 1000, 0.5);
        machine.run(rate, 60);
        let later = machine.run(rate, 300);
        // Noise may carry a load that is right at a threshold over it, once.
        assert!(
            later.len() <= 1,
            "{rate}: {:?}",
            later.iter().map(|it| &it.reason).collect::<Vec<_>>()
        );
    }
}

#[test]
fn a_burst_of_one_period_changes_nothing() {
    let mut machine = Machine::new(1, 1000, 0.0);
    assert!((0..100).all(|step| machine.step(if step % 2 == 0 { 5e6 } else { 1e5 }).is_none()));
}

#[test]
fn a_single_flow_gets_more_replicas_only_if_they_can_share_it() {
    for may_be_ordered in [false, true] {
        let mut machine = Machine::new(1, 1, 0.0);
        machine.stage.may_be_ordered = may_be_ordered;
        machine.run(6e6, 20);
        let expected = if may_be_ordered { (8, Spread::Ordered) } else { (2, Spread::Flow) };
        assert_eq!((machine.stage.threads.len(), machine.stage.spread.unwrap()), expected);
        assert_eq!(machine.run(6e6, 60), []);
    }
}
