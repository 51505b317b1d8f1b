//! A run as other threads see it. They reach the workers only by posting requests to them.

use super::Summary;
use super::budget::PacketBudget;
use super::coordinator::{Answer, Coordinator, Request};
use super::summary::Clocks;
use super::threads::Threads;
use crate::frame::probe::{ProbeJob, ProbeReader, Subject};
use crate::graph::{CompiledGraph, GraphPlacement, StageFactory};
use crate::slice::{PortSet, Spinning};
use crate::{Account, Error, ErrorKind, Filter, Options, Result};
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Duration;

/// How long a thread may take to answer before it counts as stuck.
pub const ANSWER_TIMEOUT: Duration = Duration::from_secs(2);
/// A stage may do real work for a command, such as reading a file.
const COMMAND_TIMEOUT: Duration = Duration::from_secs(10);

/// What a remap changes. Whoever asks the threads anything holds its lock, so requests never overlap.
pub struct EngineState {
    pub placement: GraphPlacement,
    /// For each node, what makes a new replica.
    pub factories: Vec<StageFactory>,
    pub threads: Threads,
    /// The counts of replicas that were started for a remap which was then cancelled.
    pub retired: Account,
    /// How many remaps there have been.
    pub remaps: u64,
    /// For each node, how many of its remaps were automatic, and the reason for the last.
    pub auto_remaps: Vec<(u64, Option<String>)>,
}

pub struct Engine {
    pub graph: Arc<CompiledGraph>,
    pub port_set: Arc<PortSet>,
    /// Whether every slice's pool is on huge pages.
    pub huge_pages: bool,
    pub wants_timestamps: bool,
    pub(super) coordinator: Arc<Coordinator>,
    pub(super) state: Mutex<EngineState>,
    /// Set when all stages have started. The workers wait for it.
    pub(super) started: Arc<OnceLock<Clocks>>,
    pub(super) budget: Option<Arc<PacketBudget>>,
    pub(super) options: Options,
    /// For each node, whether it has `Stage::flows`, so that a remap can move its state.
    pub(super) has_flow_state: Vec<bool>,
    pub(super) ring_buffers: usize,
    /// That of the slices, and that of the workers.
    pub(super) spinning: [Spinning; 2],
    /// Locked while a trace or capture runs.
    pub(super) probing: Mutex<()>,
    /// Why the last reload of the graph's file was refused.
    pub reload_error: Arc<Mutex<Option<Error>>>,
}

impl Engine {
    pub(super) fn state(&self) -> MutexGuard<'_, EngineState> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn clocks(&self) -> Clocks {
        Clocks::read(&self.port_set.clock)
    }

    /// Posts a request to each thread, and returns their answers in the order of the threads.
    pub(super) fn ask<T>(
        &self,
        state: &mut EngineState,
        timeout: Duration,
        mut request: impl FnMut(usize, Sender<T>) -> Request,
    ) -> Result<Vec<T>> {
        let mut channels = Vec::new();
        self.coordinator.post(|thread| {
            let (reply, channel) = mpsc::channel();
            channels.push(channel);
            request(thread, reply)
        })?;
        let mut answers = Vec::new();
        for (thread, channel) in channels.iter().enumerate() {
            let Some(answer) = state.threads.await_answer(channel, timeout) else {
                let name = state.placement.thread_name(thread);
                return Err(Error::new(name, "it does not answer").with_kind(ErrorKind::TimedOut));
            };
            answers.push(answer);
        }
        Ok(answers)
    }

    pub fn sample(&self) -> Result<Summary> {
        let mut state = self.state();
        let samples = self.ask(&mut state, ANSWER_TIMEOUT, |_, reply| Request::Sample(reply))?;
        Ok(self.summarise(&state, self.clocks(), samples))
    }

    /// A line for each stage that says where it runs. There is none for a single stage that is fused.
    pub fn describe(&self) -> Vec<String> {
        let placement = &self.state().placement;
        if let [only] = &placement.nodes[..]
            && only.is_default
        {
            return Vec::new();
        }
        (0..self.graph.nodes.len()).map(|node| placement.describe(&self.graph, node)).collect()
    }

    /// The stage that has registered the command in `words`, or else the only stage.
    fn stage_for_command(&self, words: &[&str]) -> Result<usize> {
        let nodes = &self.graph.nodes;
        let has_command = |&node: &usize| {
            nodes[node].needs.commands.iter().any(|command| command.matches(words).is_some())
        };
        let refuse = |cause| Error::new(format!("`{}`", words.join(" ")), cause);
        match (0..nodes.len()).filter(has_command).collect::<Vec<_>>()[..] {
            [node] => Ok(node),
            [] if nodes.len() == 1 && nodes[0].needs.commands.is_empty() => Ok(0),
            [] => Err(refuse("no stage has such a command").fix("see `netslice ctl commands`")),
            [first, ..] => {
                let example =
                    format!("netslice ctl stage {} {}", nodes[first].name, words.join(" "));
                Err(refuse("several stages have that command")
                    .fix(format!("name one, as in `{example}`")))
            }
        }
    }

    /// Gives a stage a command, and returns the answers of its replicas in their order.
    pub fn command(&self, stage: Option<&str>, words: &[&str]) -> Result<Vec<Answer>> {
        let node = match stage {
            Some(name) => self.graph.find_stage(name)?,
            None => self.stage_for_command(words)?,
        };
        let commands = self.graph.nodes[node].needs.commands.iter();
        let matching = commands.filter_map(|command| Some((command.matches(words)?, command)));
        let longest_match = matching.max_by_key(|(matched_words, _)| *matched_words);
        let every_replica = longest_match.is_none_or(|(_, command)| command.for_each_replica);
        let by_thread = self.ask(&mut self.state(), COMMAND_TIMEOUT, |_, reply| {
            let words = words.iter().map(|&word| word.to_owned()).collect();
            Request::Command { node, every_replica, words, reply }
        })?;
        let mut answers: Vec<_> = by_thread.into_iter().flatten().collect();
        answers.sort_by_key(|(replica, _)| *replica);
        answers.into_iter().map(|(_, answer)| answer).collect()
    }

    /// Installs probes, and calls `read` over and over until it returns false or the run ends.
    /// Returns how many events were lost because `read` did not keep up.
    ///
    /// Meanwhile the flows that `filter` may match are not offloaded.
    pub fn probe(
        &self,
        subject: Subject,
        filter: Filter,
        mut read: impl FnMut(&mut ProbeReader) -> bool,
    ) -> Result<u64> {
        let Ok(_exclusive) = self.probing.try_lock() else {
            return Err(Error::new("the run", "another trace or capture is under way")
                .fix("end that first")
                .with_kind(ErrorKind::Busy));
        };
        let frames = filter.clone();
        let job = ProbeJob::new(subject, Box::new(move |frame| frames.accepts(frame)));
        let mut reader = ProbeReader::new(job);
        self.install_probes(&mut reader)?;
        if let Some(flows) = &self.port_set.flows {
            flows.watch(Some(Box::new(move |flow| filter.may_match(flow))));
        }
        loop {
            reader.run_has_ended = self.has_ended(Duration::ZERO);
            if !read(&mut reader) || reader.run_has_ended {
                break;
            }
            // A remap may have added threads.
            let has_new_threads = self.coordinator.doorbells().len() > reader.threads();
            if has_new_threads && self.install_probes(&mut reader).is_err() {
                break;
            }
        }
        if let Some(flows) = &self.port_set.flows {
            flows.watch(None);
        }
        let _ = self.coordinator.post(|_| Request::SetProbe(None));
        Ok(reader.lost())
    }

    fn install_probes(&self, reader: &mut ProbeReader) -> Result<()> {
        let mut state = self.state();
        self.coordinator.post(|thread| {
            Request::SetProbe(Some(reader.new_probe(thread, state.placement.thread_name(thread))))
        })?;
        // Requests are served in order, so the probes are in place once this one is answered.
        let _ = self.ask(&mut state, ANSWER_TIMEOUT, |_, reply| Request::Sample(reply));
        reader.start();
        Ok(())
    }

    pub fn stop(&self) {
        self.coordinator.stop();
    }

    /// Waits up to `timeout` for the threads to end, and returns whether they have.
    pub fn has_ended(&self, timeout: Duration) -> bool {
        self.coordinator.wait(timeout)
    }
}
