//! The engine: threads that run a graph. Each slice is one, and stages may be given more.

mod control;
pub(crate) mod edge;
mod floor;
mod health;
mod instance;
mod launch;
mod meeting;
mod ordered;
mod pacer;
mod remap;
mod running;
mod summary;
mod wiring;
mod worker;

pub(crate) use control::Congestion;
pub(crate) use launch::launch;
pub(crate) use pacer::Pacer;
pub use remap::Remapped;
pub use running::{Finished, Running, Stopper, start};
pub use summary::{PortSummary, ReplicaSummary, StageSummary, Summary, ThreadSummary};

use crate::graph::{Layout, Maker, Placement};
use crate::slice::Shared;
use crate::time::cpu_time;
use crate::watch::{Job, Watch};
use crate::{Error, Options, Result, Time};
pub use control::Answer;
use control::{Allowance, Control, Request};
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::thread::JoinHandle;
use std::time::Duration;

/// How long a thread may take to answer before it counts as stuck.
const ANSWER_WAIT: Duration = Duration::from_secs(2);

/// The time and the process's CPU time.
type Clocks = (Time, Duration);

fn clocks() -> Clocks {
    (Time::now(), cpu_time())
}

struct Ended {
    worker: worker::Worker,
    stopped: Clocks,
}

/// What a remap changes. Whoever asks the threads anything holds its lock.
struct State {
    placement: Placement,
    makers: Vec<Maker>,
    threads: Vec<JoinHandle<Ended>>,
    /// What was counted by replicas that were started for a remap which was then called off.
    of_the_gone: crate::Account,
}

/// A run as other threads see it.
pub(crate) struct Engine {
    pub layout: Arc<Layout>,
    pub shared: Arc<Shared>,
    pub huge_pages: bool,
    pub wants_timestamps: bool,
    control: Arc<Control>,
    state: Mutex<State>,
    started: Arc<OnceLock<Clocks>>,
    /// What a stage failed with before it had a frame.
    failed_start: Arc<OnceLock<Error>>,
    allowance: Option<Arc<Allowance>>,
    options: Options,
    /// By inlet: whether no wire feeds it.
    patient: Vec<bool>,
    /// By stage: whether it shows its flows' state.
    movable: Vec<bool>,
    /// The capacity of every batch: that of a pool, so that none has to grow.
    frames: usize,
    in_transit: usize,
    unhurried: bool,
    watched: Mutex<()>,
}

impl Engine {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The answers of all threads come on one channel, in no order.
    fn post<T>(&self, mut request: impl FnMut(usize, Sender<T>) -> Request) -> Result<Receiver<T>> {
        let (reply, answers) = mpsc::channel();
        self.control.post(|thread| request(thread, reply.clone())).map(|()| answers)
    }

    /// The answer of each thread.
    fn ask<T>(
        &self,
        state: &State,
        patience: Duration,
        mut request: impl FnMut(usize, Sender<T>) -> Request,
    ) -> Result<Vec<T>> {
        let mut answers = Vec::new();
        self.control.post(|thread| {
            let (reply, answer) = mpsc::channel();
            answers.push(answer);
            request(thread, reply)
        })?;
        let stuck = |thread| Error::new(state.placement.thread_name(thread), "it does not answer");
        let wait = |(thread, answer): (_, Receiver<T>)| {
            answer.recv_timeout(patience).map_err(|_| stuck(thread))
        };
        answers.into_iter().enumerate().map(wait).collect()
    }

    pub fn sample(&self) -> Result<Summary> {
        let state = self.state();
        let samples = self.ask(&state, ANSWER_WAIT, |_, reply| Request::Sample(reply))?;
        Ok(self.summarise(&state, clocks(), samples))
    }

    /// A line for each stage that says where it runs, unless there is nothing to say.
    pub fn describe(&self) -> Vec<String> {
        let placement = &self.state().placement;
        let nodes = 0..self.layout.nodes.len();
        let plain = nodes.len() == 1 && placement.nodes[0].mapping == crate::graph::Mapping::new();
        nodes.filter(|_| !plain).map(|node| placement.describe(&self.layout, node)).collect()
    }

    /// The stage that has registered the command in `words`, or else the only one.
    fn taker_of(&self, words: &[&str]) -> Result<usize> {
        let nodes = &self.layout.nodes;
        let takes = |node: &usize| {
            nodes[*node].needs.commands.iter().any(|one| one.matches(words).is_some())
        };
        let refuse = |cause| Error::new(format!("`{}`", words.join(" ")), cause);
        match (0..nodes.len()).filter(takes).collect::<Vec<_>>()[..] {
            [node] => Ok(node),
            [] if nodes.len() == 1 && nodes[0].needs.commands.is_empty() => Ok(0),
            [] => Err(refuse("no stage has such a command").fix("see `netslice ctl commands`")),
            [first, ..] => Err(refuse("several stages have that command").fix(format!(
                "name one, as in `netslice ctl stage {} {}`",
                nodes[first].name,
                words.join(" ")
            ))),
        }
    }

    /// The answers of the replicas, in their order.
    pub fn command(&self, stage: Option<&str>, words: &[&str]) -> Result<Vec<Answer>> {
        let node =
            stage.map_or_else(|| self.taker_of(words), |name| self.layout.find_stage(name))?;
        let registered = self.layout.nodes[node].needs.commands.iter();
        let best = registered
            .filter(|one| one.matches(words).is_some())
            .max_by_key(|one| one.matches(words));
        let all = best.is_none_or(|command| command.for_each_replica);
        let words: Vec<_> = words.iter().map(|&word| word.to_owned()).collect();
        let request = |_, reply| Request::Command { node, all, words: words.clone(), reply };
        let mut answers: Vec<_> =
            self.ask(&self.state(), 5 * ANSWER_WAIT, request)?.into_iter().flatten().collect();
        answers.sort_by_key(|(replica, _)| *replica);
        answers.into_iter().map(|(_, answer)| answer).collect()
    }

    /// Calls `follow` over and over with what the threads see, until it returns false or the run
    /// ends. Returns how many events were lost because it did not keep up.
    pub fn watch(&self, job: Job, mut follow: impl FnMut(&mut Watch) -> bool) -> Result<u64> {
        let _alone = self.watched.try_lock().map_err(|_| {
            Error::new("the run", "another trace or capture is under way").fix("end that first")
        })?;
        let mut watch = Watch::new(job);
        let outcome = loop {
            // A remap may add threads.
            if self.control.bells().len() > watch.threads() {
                let state = self.state();
                let probe = |thread| {
                    Request::Watch(Some(watch.probe(state.placement.thread_name(thread), thread)))
                };
                if let Err(error) = self.control.post(probe) {
                    break if watch.threads() == 0 { Err(error) } else { Ok(()) };
                }
                // Once they have answered, the probes are in place.
                let _ = self.ask(&state, ANSWER_WAIT, |_, reply| Request::Sample(reply));
                watch.begin();
            }
            watch.ended = self.has_ended(Duration::ZERO);
            if !follow(&mut watch) || watch.ended {
                break Ok(());
            }
        };
        let _ = self.control.post(|_| Request::Watch(None));
        outcome.map(|()| watch.lost())
    }

    pub fn stop(&self) {
        self.control.stop();
    }

    pub fn has_ended(&self, timeout: Duration) -> bool {
        self.control.wait(timeout)
    }
}
