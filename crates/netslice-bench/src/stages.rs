//! Stage types that exist to be measured. The hidden subcommand `bench-graph` runs graphs of them.

use netslice::cli::{GraphFile, Nothing};
use netslice::wire::FlowKey;
use netslice::{Batch, Buckets, Context, FlowTable, Frame, Needs, Replication, Result, Stage};
use std::collections::HashMap;
use std::hint::black_box;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

const MAX_FLOWS: usize = 100_000;

/// Reads each frame, and then computes for a fixed number of steps. With none it only passes on.
struct Work(u64);

fn compute(seed: u64, steps: u64) -> u64 {
    (0..steps).fold(seed, |value, _| value.wrapping_mul(value | 1).rotate_left(7))
}

/// How many steps take a microsecond on this machine, when nothing disturbs it.
pub fn steps_per_microsecond() -> f64 {
    let time = |_| {
        let started = Instant::now();
        black_box(compute(black_box(3), black_box(1_000_000)));
        started.elapsed()
    };
    1.0 / (0..20).map(time).min().unwrap_or_default().as_secs_f64()
}

impl Stage for Work {
    fn process(&mut self, batch: &mut Batch, cx: &mut Context) {
        if self.0 > 0 {
            // Each frame's steps wait for the last one's, so that the CPU cannot overlap them.
            black_box(batch.iter().fold(3, |seed, frame| {
                compute(seed ^ frame.get(30).map_or(0, |&byte| byte.into()), self.0)
            }));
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
            self.0
                .get_or_insert(frame.bucket(), flow, cx.now(), || 0)
                .into_iter()
                .for_each(|count| *count += 1);
        }
        cx.send_all(0, batch);
    }
}

/// The same in one table for all, which reserves as much, with a lock for each bucket.
struct Locked(Arc<[Mutex<HashMap<FlowKey, u64, hashbrown::DefaultHashBuilder>>]>);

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

pub fn run(args: &GraphFile) -> Result<()> {
    let registry = netslice_apps::registry()
        .stage("work", |settings| settings.require("steps").map(|steps| move |_| Work(steps)))
        .stage("pinned", |_| Ok(|_| Pinned(FlowTable::new(MAX_FLOWS, Duration::MAX))))
        .stage("locked", |settings| {
            let locks: usize = settings.require("locks")?;
            let locks = locks.clamp(1, netslice::Bucket::COUNT);
            let part = |_| {
                HashMap::with_capacity_and_hasher(MAX_FLOWS.div_ceil(locks), Default::default())
            };
            let table: Arc<[_]> = (0..locks).map(part).map(Mutex::new).collect();
            Ok(move |_| Locked(Arc::clone(&table)))
        });
    args.run(&registry)?.map_or(Ok(()), |finished| args.flags.report(&finished, &Nothing {}))
}
