//! Stage types that exist to be measured. The hidden subcommand `bench-graph` runs graphs of them.

use netslice::cli::{GraphFile, Nothing};
use netslice::flow_offload::{Action, Flow};
use netslice::wire::FlowKey;
use netslice::{Batch, Buckets, Context, FlowTable, Frame, Needs, Replication, Result, Stage};
use std::collections::HashMap;
use std::hint::black_box;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

const MAX_FLOWS: usize = 100_000;

/// Reads each frame, and then computes for a fixed number of steps. With 0 it only passes frames on.
struct Work {
    steps: u64,
}

fn compute(seed: u64, steps: u64) -> u64 {
    (0..steps).fold(seed, |value, _| value.wrapping_mul(value | 1).rotate_left(7))
}

/// How many steps take a microsecond on this machine, when nothing disturbs it.
pub fn steps_per_microsecond() -> f64 {
    let mut fastest = Duration::MAX;
    for _ in 0..20 {
        let started = Instant::now();
        black_box(compute(black_box(3), black_box(1_000_000)));
        fastest = fastest.min(started.elapsed());
    }
    // Millions of steps a second are steps a microsecond.
    1.0 / fastest.as_secs_f64()
}

impl Stage for Work {
    fn process(&mut self, batch: &mut Batch, cx: &mut Context) {
        if self.steps > 0 {
            // Each frame's steps depend on the last frame's result, so the CPU cannot overlap them.
            let mut value = 3;
            for frame in batch.iter() {
                let byte = frame.get(30).copied().unwrap_or(0);
                value = compute(value ^ u64::from(byte), self.steps);
            }
            black_box(value);
        }
        cx.send_all(0, batch);
    }
}

/// Counts packets by flow, in a table for each replica.
struct Pinned(FlowTable<FlowKey, u64>);

impl Stage for Pinned {
    fn needs(&self) -> Needs {
        Needs::new().replication(Replication::ByFlow(Frame::flow_hash))
    }

    fn flows(&mut self) -> Option<&mut dyn Buckets> {
        Some(&mut self.0)
    }

    fn process(&mut self, batch: &mut Batch, cx: &mut Context) {
        for frame in batch.iter_mut() {
            let Ok(flow) = frame.packet().map(|packet| packet.flow()) else { continue };
            if let Some(count) = self.0.get_or_insert(frame.bucket(), flow, cx.now(), || 0) {
                *count += 1;
            }
        }
        cx.send_all(0, batch);
    }
}

type Shard = Mutex<HashMap<FlowKey, u64, hashbrown::DefaultHashBuilder>>;

/// Counts packets by flow in one table that all replicas share, with a lock for each shard.
#[derive(Clone)]
struct Locked(Arc<[Shard]>);

impl Locked {
    /// The shards together reserve as much as one table of [`Pinned`].
    fn new(locks: usize) -> Self {
        let locks = locks.clamp(1, netslice::Bucket::COUNT);
        let capacity = MAX_FLOWS.div_ceil(locks);
        let shard = || Mutex::new(HashMap::with_capacity_and_hasher(capacity, Default::default()));
        Locked(std::iter::repeat_with(shard).take(locks).collect())
    }
}

impl Stage for Locked {
    fn process(&mut self, batch: &mut Batch, cx: &mut Context) {
        for frame in batch.iter_mut() {
            let Ok(flow) = frame.packet().map(|packet| packet.flow()) else { continue };
            let mut flows = self.0[frame.bucket().index() % self.0.len()]
                .lock()
                .unwrap_or_else(PoisonError::into_inner);
            *flows.entry(flow).or_default() += 1;
        }
        cx.send_all(0, batch);
    }
}

/// Drops every flow, or has the kernel do so.
struct Block {
    in_kernel: bool,
}

impl Stage for Block {
    fn needs(&self) -> Needs {
        if self.in_kernel { Needs::new().flow_offload() } else { Needs::new() }
    }

    fn process(&mut self, batch: &mut Batch, cx: &mut Context) {
        for frame in batch.drain() {
            if self.in_kernel
                && let Some(flow) = Flow::of(&frame)
            {
                cx.offload(flow, Action::Drop("blocked"));
            }
            cx.discard(frame, "blocked");
        }
    }
}

pub fn run(args: &GraphFile) -> Result<()> {
    let registry = netslice_apps::registry()
        .stage("work", |settings| {
            let steps = settings.require("steps")?;
            Ok(move |_| Work { steps })
        })
        .stage("block", |settings| {
            let in_kernel = settings.require("in_kernel")?;
            Ok(move |_| Block { in_kernel })
        })
        .stage("pinned", |_| Ok(|_| Pinned(FlowTable::new(MAX_FLOWS, Duration::MAX))))
        .stage("locked", |settings| {
            let locked = Locked::new(settings.require("locks")?);
            Ok(move |_| locked.clone())
        });
    match args.run(&registry)? {
        Some(finished) => args.flags.report(&finished, &Nothing {}),
        None => Ok(()),
    }
}
