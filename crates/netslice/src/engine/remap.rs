//! Changing where a stage runs, while it runs.
//!
//! 1. [`Engine::remap`] makes the new threads, replicas and rings, while traffic goes on.
//! 2. Each thread stops taking new frames into the graph, and moves on those that are in it. Wires
//!    are still read, into a backlog. Round 0 of the barrier ends when the graph is empty.
//! 3. Each thread gives up its replicas of the stage. The last one to do so moves the flow buckets
//!    that change owner. Round 1 of the barrier ends when that is done.
//! 4. Each thread takes its new replicas and steering table, and goes on, with the backlog first.
//!
//! No frame is in flight while anything moves, so none that was received is lost or overtaken.

use super::Engine;
use super::barrier::{Drain, QuiescenceBarrier};
use super::coordinator::Request;
use super::handle::EngineState;
use super::replica::{Replica, panic_error};
use super::steering::SteeringTable;
use super::worker::{Phase, Step, Worker};
use crate::graph::{GraphPlacement, Mapping, NodePlacement};
use crate::slice::Congestion;
use crate::{Bucket, Error, ErrorKind, Replication, Result, Time};
use serde::{Deserialize, Serialize};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::Sender;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

/// How long a new replica may take to start.
const START_TIMEOUT: Duration = Duration::from_secs(60);
/// How long the graph may take to drain, before the remap is cancelled.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(5);

const DRAIN_ROUND: usize = 0;
const MIGRATE_ROUND: usize = 1;

/// What a remap did.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Remapped {
    /// Where the stage runs now, in words.
    pub placement: String,
    /// How many buckets went to another replica.
    pub moved_buckets: usize,
    /// The longest that any thread held new frames back.
    pub paused_seconds: f64,
}

impl Engine {
    /// Why the number of a stage's replicas cannot change, if it cannot.
    pub(super) fn why_fixed(&self, node: usize) -> Option<&'static str> {
        let needs = &self.graph.nodes[node].needs;
        if needs.stays_in_slices {
            Some("it runs only in the slices")
        } else if matches!(needs.replication, Replication::Never) {
            Some("it cannot be replicated")
        } else if needs.handoff && !needs.follows_remaps {
            Some("it hands frames between a fixed number of replicas")
        } else if matches!(needs.replication, Replication::ByFlow(_)) && !self.has_flow_state[node]
        {
            Some("its flows' state cannot move")
        } else {
            None
        }
    }

    pub fn remap(&self, stage: &str, mapping: &Mapping) -> Result<Remapped> {
        let node = self.graph.find_stage(stage)?;
        let mut state = self.state();
        let mut placement = state.placement.clone();
        placement.place(&self.graph, node, mapping)?;
        self.apply_placement(&mut state, node, placement)
    }

    /// Changes to `placement`, which may differ from the present one in `node` alone.
    pub(super) fn apply_placement(
        &self,
        state: &mut EngineState,
        node: usize,
        placement: GraphPlacement,
    ) -> Result<Remapped> {
        let stage = &self.graph.nodes[node].name;
        let before = state.placement.nodes[node].clone();
        let after = placement.nodes[node].clone();
        if before.replicas != after.replicas
            && let Some(why) = self.why_fixed(node)
        {
            return Err(Error::new(stage, why).fix("start again with the replicas that you want"));
        }

        let new_replicas = self.prepare_threads(state, &placement, node)?;
        let doorbells = self.coordinator.doorbells();
        let migration = Arc::new(Migration {
            barrier: QuiescenceBarrier::new(doorbells.len()),
            node,
            before,
            after,
            in_transit: Mutex::new(InTransit {
                replicas: new_replicas,
                awaited_threads: doorbells.len(),
            }),
        });
        let mut tables =
            SteeringTable::for_all_threads(&self.graph, &placement, &doorbells, self.ring_buffers);
        // The threads have a timeout of their own, and either all remap or all give up.
        let pauses = self.ask(state, Duration::MAX, |thread, reply| {
            Request::Remap(Box::new(Remapping {
                migration: Arc::clone(&migration),
                steering: std::mem::take(&mut tables[thread]),
                reply,
                round: DRAIN_ROUND,
                started: Time::default(),
            }))
        });
        // If a thread has died, the others may still be taking their replicas.
        let has_dead_thread =
            pauses.as_ref().is_err_and(|error| error.kind() != ErrorKind::Stopped);
        if !has_dead_thread {
            // Replicas are left only if the remap did not happen. Their `start` may have counted frames.
            for unused in migration.in_transit().replicas.drain(..) {
                state.retired += &unused.counters.account();
            }
        }
        let Some(paused) = pauses?.into_iter().max().flatten() else {
            return Err(Error::new(
                stage,
                "the frames in the graph did not drain, so nothing was changed",
            )
            .fix("look for a stage or an output that is stuck, or for frames that go in circles")
            .with_kind(ErrorKind::TimedOut));
        };
        state.placement = placement;
        state.remaps += 1;
        self.coordinator.follow_placement(&state.placement);
        Ok(Remapped {
            placement: state.placement.describe(&self.graph, node),
            moved_buckets: migration.bucket_moves().count(),
            paused_seconds: paused.as_secs_f64(),
        })
    }

    /// Starts the threads that `placement` adds, and moves the idle ones to their new CPUs. Returns
    /// the new replicas of `node`, each started on the thread that it will run on.
    fn prepare_threads(
        &self,
        state: &mut EngineState,
        placement: &GraphPlacement,
        node: usize,
    ) -> Result<Vec<Replica>> {
        for cpus in &placement.threads[state.placement.threads.len()..] {
            self.add_worker(state, cpus.clone())?;
        }
        let after = &placement.nodes[node];
        let existing = state.placement.nodes[node].threads.len();
        let mut by_thread: Vec<_> = placement.threads.iter().map(|_| None).collect();
        for index in existing..after.replicas {
            let stage = (state.factories[node])(index);
            let replica = Replica::new(&self.graph, &self.port_set, node, stage, index, after);
            by_thread[after.threads[index]] = Some(Box::new(replica));
        }
        let started = self.ask(state, START_TIMEOUT, |thread, reply| Request::PrepareRemap {
            cpus: placement.threads[thread].clone(),
            replica: by_thread[thread].take(),
            reply,
        })?;
        state.placement.threads.clone_from(&placement.threads);
        Ok(started.into_iter().flatten().map(|replica| *replica).collect())
    }
}

/// One thread's part in a remap.
pub struct Remapping {
    migration: Arc<Migration>,
    /// The thread's steering table for the new placement.
    steering: SteeringTable,
    /// Gets the time for which the thread took no new frames, or `None` if nothing was changed.
    reply: Sender<Option<Duration>>,
    round: usize,
    started: Time,
}

impl Worker {
    pub fn begin_remap(&mut self, mut remapping: Box<Remapping>) {
        remapping.started = self.io.cx.now;
        self.io.last_moved = self.io.cx.now;
        self.phase = Phase::Remapping(remapping);
    }

    pub fn step_remap(&mut self, mut remapping: Box<Remapping>) -> Step {
        let migration = &remapping.migration;
        let is_draining = remapping.round == DRAIN_ROUND;
        // A flow may leave by another slice afterwards, and must not overtake what waits in this one.
        let with_tx = is_draining && self.io.port_set.slices() > 1;
        let step = match self.drain(&migration.barrier, remapping.round, with_tx) {
            Drain::Open(step) => {
                for port in 0..self.rx_backlogs.len() {
                    self.fill_rx_backlog(port);
                }
                if is_draining && self.io.cx.now.since(remapping.started) > DRAIN_TIMEOUT {
                    migration.barrier.cancel(DRAIN_ROUND);
                }
                step
            }
            Drain::Cancelled if is_draining => {
                let _ = remapping.reply.send(None);
                return Step::Busy;
            }
            Drain::Complete if is_draining => {
                self.take_back_flows_with_state(migration.node);
                if let Err(error) = migration.give_up(&mut self.dispatcher.replicas) {
                    self.io.port_set.signals.fail(error);
                }
                self.dispatcher.set_steering(SteeringTable::default());
                remapping.round = MIGRATE_ROUND;
                Step::Busy
            }
            Drain::Complete | Drain::Cancelled => {
                self.finish_remap(*remapping);
                return Step::Busy;
            }
        };
        self.phase = Phase::Remapping(remapping);
        step
    }

    fn finish_remap(&mut self, Remapping { migration, steering, reply, started, .. }: Remapping) {
        migration.take_over(self.thread, &mut self.dispatcher.replicas);
        self.dispatcher.set_steering(steering);
        self.flow_order.reset();
        for replica in &mut self.dispatcher.replicas {
            if replica.node == migration.node {
                replica.follow_remap(
                    &migration.after,
                    self.io.port_set.batch_capacity,
                    &mut self.io.cx,
                );
            }
        }
        // A new replica may have sent frames from `start`.
        for replica in 0..self.dispatcher.replicas.len() {
            self.dispatcher.collect_outputs(replica, &mut self.io.cx);
        }
        self.publish_congestion(Congestion::default());
        let _ = reply.send(Some(self.io.read_clock().since(started)));
    }
}

/// The replicas of one stage, between their old threads and their new ones.
struct Migration {
    barrier: QuiescenceBarrier,
    node: usize,
    before: NodePlacement,
    after: NodePlacement,
    in_transit: Mutex<InTransit>,
}

struct InTransit {
    replicas: Vec<Replica>,
    /// How many threads have yet to give up theirs.
    awaited_threads: usize,
}

struct BucketMove {
    bucket: Bucket,
    from: usize,
    to: usize,
}

impl Migration {
    fn in_transit(&self) -> MutexGuard<'_, InTransit> {
        self.in_transit.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn bucket_moves(&self) -> impl Iterator<Item = BucketMove> + '_ {
        let of_bucket = |index: usize| BucketMove {
            bucket: Bucket::of(index as u32),
            from: self.before.owners[index].into(),
            to: self.after.owners[index].into(),
        };
        (0..Bucket::COUNT).map(of_bucket).filter(|step| step.from != step.to)
    }

    /// Takes the stage's replicas out of one thread's. The last thread to call this moves the buckets.
    fn give_up(&self, own: &mut Vec<Replica>) -> Result<()> {
        let InTransit { replicas, awaited_threads } = &mut *self.in_transit();
        replicas.extend(own.extract_if(.., |replica| replica.node == self.node));
        *awaited_threads -= 1;
        if *awaited_threads > 0 {
            return Ok(());
        }
        replicas.sort_unstable_by_key(|replica| replica.io.replica);
        for replica in replicas.iter_mut() {
            replica.io.replicas = self.after.replicas;
        }
        let moved = catch_unwind(AssertUnwindSafe(|| self.move_buckets(replicas)));
        moved.map_err(|panic| panic_error(&replicas[0].name, &*panic))
    }

    fn move_buckets(&self, replicas: &mut [Replica]) {
        for BucketMove { bucket, from, to } in self.bucket_moves() {
            if let Ok([from, to]) = replicas.get_disjoint_mut([from, to])
                && let Some(old_state) = from.stage.flows()
                && let Some(new_state) = to.stage.flows()
            {
                old_state.move_bucket(bucket, new_state);
                // The flows must not expire later for having moved.
                to.io.timer = to.io.timer.min(from.io.timer);
            }
        }
    }

    /// Adds the replicas that run on `thread` from now on to its `own`.
    fn take_over(&self, thread: usize, own: &mut Vec<Replica>) {
        let belongs_here = |replica: &mut Replica| self.after.threads[replica.io.replica] == thread;
        own.extend(self.in_transit().replicas.extract_if(.., belongs_here));
    }
}
