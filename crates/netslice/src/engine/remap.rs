//! Changing where a stage runs, while it runs.
//!
//! New replicas and rings are made first. Then no thread takes new frames into the graph until
//! those in it have left; wires are read on into a stash. With nothing under way, instances and
//! buckets change hands, and all threads go on with the new rings. So nothing is lost or overtaken.

use super::control::Request;
use super::instance::{Instance, panic_error};
use super::meeting::Meeting;
use super::wiring::Wiring;
use super::{Engine, launch};
use crate::graph::{Mapping, Seats};
use crate::{Bucket, Error, Replication, Result};
use serde::{Deserialize, Serialize};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

/// How long a new replica may take to start.
const START_WAIT: Duration = Duration::from_secs(60);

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

/// Where the instances of a stage are between their old threads and their new ones.
pub struct Handover {
    pub meeting: Meeting,
    node: usize,
    before: Seats,
    after: Seats,
    /// The instances, and how many threads have yet to give theirs.
    table: Mutex<(Vec<Instance>, usize)>,
}

impl Handover {
    fn table(&self) -> MutexGuard<'_, (Vec<Instance>, usize)> {
        self.table.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn moves(&self) -> impl Iterator<Item = (Bucket, usize, usize)> + '_ {
        let owners = (0..).zip(self.before.owners.iter().zip(&*self.after.owners));
        let moved = owners.filter(|(_, (from, to))| from != to);
        moved.map(|(key, (&from, &to))| (Bucket::of(key), from.into(), to.into()))
    }

    /// The last thread to give moves the buckets.
    pub fn give(&self, own: &mut Vec<Instance>) -> Result<()> {
        let (instances, awaited) = &mut *self.table();
        instances.extend(own.extract_if(.., |instance| instance.node == self.node));
        *awaited -= 1;
        if *awaited > 0 {
            return Ok(());
        }
        instances.sort_unstable_by_key(|instance| instance.desk.replica);
        instances.iter_mut().for_each(|instance| instance.desk.replicas = self.after.replicas);
        let moved = catch_unwind(AssertUnwindSafe(|| self.move_buckets(instances)));
        moved.map_err(|panic| panic_error(&instances[0].name, &*panic))
    }

    fn move_buckets(&self, instances: &mut [Instance]) {
        for (bucket, from, to) in self.moves() {
            if let Ok([from, to]) = instances.get_disjoint_mut([from, to])
                && let (Some(old), Some(new)) = (from.stage.flows(), to.stage.flows())
            {
                old.move_bucket(bucket, new);
                to.desk.wake = to.desk.wake.min(from.desk.wake);
            }
        }
    }

    pub fn take(&self, thread: usize, own: &mut Vec<Instance>) {
        let (instances, _) = &mut *self.table();
        own.extend(instances.extract_if(.., |one| self.after.hosts[one.desk.replica] == thread));
    }
}

impl Engine {
    /// Why the number of a stage's replicas cannot change, if it cannot.
    pub(super) fn why_fixed(&self, node: usize) -> Option<&'static str> {
        let needs = &self.layout.nodes[node].needs;
        match needs.replication {
            _ if needs.stays_in_slices => Some("it runs only in the slices"),
            Replication::Never => Some("it cannot be replicated"),
            _ if needs.hands_off => Some("it hands frames between a fixed number of replicas"),
            Replication::ByFlow(_) if !self.movable[node] => Some("its flows' state cannot move"),
            _ => None,
        }
    }

    pub fn remap(&self, stage: &str, mapping: Mapping) -> Result<Remapped> {
        let node = self.layout.find_stage(stage)?;
        let mut state = self.state();
        let mut placement = state.placement.clone();
        placement.place(&self.layout, node, mapping)?;
        let before = state.placement.nodes[node].clone();
        let after = placement.nodes[node].clone();
        if let Some(why) = self.why_fixed(node).filter(|_| before.replicas != after.replicas) {
            return Err(Error::new(stage, why).fix("start again with the replicas that you want"));
        }
        while state.threads.len() < placement.threads.len() {
            let cpus = placement.threads[state.threads.len()].clone();
            launch::add_worker(self, &mut state, cpus)?;
        }

        let mut fresh: Vec<_> = placement.threads.iter().map(|_| None).collect();
        for replica in before.hosts.len()..after.replicas {
            let stage = (state.makers[node])(replica);
            fresh[after.hosts[replica]] =
                Some(Box::new(self.instance(node, stage, replica, after.replicas)));
        }
        let prepare = |thread: usize, reply| {
            Request::Prepare(placement.threads[thread].clone(), fresh[thread].take(), reply)
        };
        let started = self.ask(&state, START_WAIT, prepare)?.into_iter().flatten().map(|one| *one);
        state.placement.threads.clone_from(&placement.threads);

        let bells = self.control.bells();
        let meeting = Meeting::new(bells.len());
        let table = Mutex::new((started.collect(), bells.len()));
        let handover = Arc::new(Handover { meeting, node, before, after, table });
        let mut wirings =
            Wiring::all(&self.layout, &placement, &bells, self.in_transit).into_iter();
        let remap = |_, reply| {
            Request::Remap(Arc::clone(&handover), wirings.next().unwrap_or_default(), reply)
        };
        // The threads all do it or all leave it, so the first answer tells which.
        let pauses = self
            .post(remap)
            .map(|answers| answers.iter().take(bells.len()).collect::<Option<Vec<_>>>());
        for unused in handover.table().0.drain(..).filter(|_| !matches!(pauses, Ok(Some(_)))) {
            state.of_the_gone += &unused.books.account();
        }
        let pauses = pauses?;
        let paused = pauses.and_then(|pauses| pauses.into_iter().max()).ok_or_else(|| {
            Error::new(stage, "the frames in the graph did not drain, so nothing was changed")
                .fix("look for a stage that is stuck, or for frames that go in circles")
        })?;
        state.placement = placement;
        Ok(Remapped {
            placement: state.placement.describe(&self.layout, node),
            moved_buckets: handover.moves().count(),
            paused_seconds: paused.as_secs_f64(),
        })
    }
}
