//! The handle of a run.

use super::{Answer, Ended, Engine, Remapped, Summary, clocks};
use crate::graph::{Graph, Mapping, Service, Services};
use crate::port::PortInfo;
use crate::slice::Plan;
use crate::stage::Apart;
use crate::{Error, Options, PortSpec, Result, Stage, Status};
use std::any::Any;
use std::marker::PhantomData;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

/// Opens `ports` and runs one stage between them, with a replica in each slice. `make_stage` is
/// called with each replica's index. For several stages, see [`Graph`].
///
/// It returns once all slices are ready, and installs no signal handler.
///
/// ```
/// # use netslice::{Batch, Context, Options, Stage};
/// # struct Wire;
/// # impl Stage for Wire {
/// #     fn process(&mut self, batch: &mut Batch, cx: &mut Context) {
/// #         cx.send_all(cx.opposite(), batch);
/// #     }
/// # }
/// let mut options = Options::default();
/// options.count = Some(1000);
/// let running = netslice::start(&["null:".parse()?, "null:".parse()?], &options, |_| Wire)?;
/// assert_eq!(running.wait()?.summary.account.sent, 1000);
/// # Ok::<(), netslice::Error>(())
/// ```
pub fn start<S: Stage>(
    ports: &[PortSpec],
    options: &Options,
    make_stage: impl FnMut(usize) -> S + Send + 'static,
) -> Result<Running<S>> {
    super::launch(Graph::lone(ports, make_stage), options)
}

/// A run in progress, of one stage of type `S` or of a graph. Dropping it stops the run.
pub struct Running<S = ()> {
    pub(crate) engine: Arc<Engine>,
    pub(crate) server: Option<crate::control::Server>,
    /// Never locked. It is there so that the handle can be shared between threads.
    pub(super) services: Mutex<Services>,
    pub(super) stages: PhantomData<fn() -> S>,
}

const _: fn() = || {
    fn is_shared<T: Send + Sync>() {}
    is_shared::<Running>();
};

/// The end of a run.
#[derive(Debug)]
#[non_exhaustive]
pub struct Finished<S = ()> {
    /// What it did.
    pub summary: Summary,
    /// For a run of one stage, its replicas.
    pub stages: Vec<S>,
    /// What cut it short, such as a device that was deleted or a stage that panicked.
    pub failure: Option<Error>,
    others: Vec<(usize, Box<dyn Any + Send>)>,
    services: Services,
}

impl Finished {
    /// The replicas of a graph's stage, if they are of type `T`.
    pub fn replicas<'a, T: Stage>(&'a self, stage: &'a str) -> impl Iterator<Item = &'a T> {
        let named =
            self.others.iter().filter(move |(node, _)| self.summary.stages[*node].name == stage);
        named.filter_map(|(_, stage)| Some(&stage.downcast_ref::<Apart<T>>()?.0))
    }

    /// The graph's services of type `T`, with their names.
    pub fn services<T: Service>(&self) -> impl Iterator<Item = (&str, &T)> {
        self.services.of_type().map(|(_, name, service)| (name, service))
    }
}

/// Stops a run from any thread.
#[derive(Clone)]
pub struct Stopper(Arc<super::Control>);

impl Stopper {
    /// Asks the threads to flush and end.
    pub fn stop(&self) {
        self.0.stop();
    }
}

fn texts(answers: Vec<Answer>) -> Vec<String> {
    answers.into_iter().map(|answer| answer.text).collect()
}

impl<S: 'static> Running<S> {
    /// How the machine is divided.
    pub fn plan(&self) -> &Plan {
        &self.engine.shared.plan
    }

    /// The path that each port got.
    pub fn ports(&self) -> impl ExactSizeIterator<Item = &PortInfo> {
        self.engine.shared.ports.iter().map(|port| &port.info)
    }

    /// A handle that stops the run.
    pub fn stopper(&self) -> Stopper {
        Stopper(Arc::clone(&self.engine.control))
    }

    /// The summary so far, or `None` if the run is ending or a thread is stuck.
    pub fn sample(&self) -> Option<Summary> {
        self.engine.sample().ok()
    }

    /// Its health and gauges, as `netslice ctl health` and the metrics show them.
    pub fn status(&self) -> Status {
        self.engine.status()
    }

    /// Gives a control command to the stage that has [registered](crate::Needs::command) it, or to
    /// the only one. Returns the answers of its replicas.
    pub fn command(&self, words: &[&str]) -> Result<Vec<String>> {
        self.engine.command(None, words).map(texts)
    }

    /// Like [`command`](Self::command), for the stage of this name.
    pub fn command_stage(&self, stage: &str, words: &[&str]) -> Result<Vec<String>> {
        self.engine.command(Some(stage), words).map(texts)
    }

    /// Changes where a stage runs. No frame is lost or overtaken, and flows keep their state.
    pub fn remap(&self, stage: &str, mapping: Mapping) -> Result<Remapped> {
        self.engine.remap(stage, mapping)
    }

    /// Waits up to `timeout` for the run to end by itself, and returns whether it has.
    pub fn has_ended(&self, timeout: Duration) -> bool {
        self.engine.has_ended(timeout)
    }

    /// Stops the run, and [`wait`](Self::wait)s for it.
    pub fn stop(self) -> Result<Finished<S>> {
        self.engine.stop();
        self.wait()
    }

    /// Waits for the run to end, and closes the ports.
    pub fn wait(mut self) -> Result<Finished<S>> {
        while !self.has_ended(Duration::from_secs(3600)) {}
        self.server = None;
        let mut state = self.engine.state();
        let joined: Vec<_> = state.threads.drain(..).map(|thread| thread.join().ok()).collect();
        let ended: Option<Vec<Ended>> = joined.into_iter().collect();
        let mut ended = ended.ok_or(Error::new("netslice", "one of its threads panicked"))?;
        let stopped = ended.iter().map(|thread| thread.stopped).max().unwrap_or_else(clocks);
        let samples = ended.iter_mut().map(|thread| thread.worker.sample()).collect();
        let summary = self.engine.summarise(&state, stopped, samples);

        let mut instances: Vec<_> =
            ended.into_iter().flat_map(|one| one.worker.floor.instances).collect();
        instances.sort_by_key(|instance| (instance.node, instance.desk.replica));
        let mut stages = Vec::new();
        let mut others = Vec::new();
        for instance in instances {
            match (instance.stage as Box<dyn Any + Send>).downcast::<Apart<S>>() {
                Ok(stage) => stages.push(stage.0),
                Err(stage) => others.push((instance.node, stage)),
            }
        }
        let mut services =
            std::mem::take(&mut self.services).into_inner().unwrap_or_else(PoisonError::into_inner);
        let failure = self.engine.shared.signals.failure.get().cloned().or(services.stop().err());
        Ok(Finished { summary, stages, failure, others, services })
    }
}

impl<S> Drop for Running<S> {
    fn drop(&mut self) {
        self.server = None;
        self.engine.stop();
        self.engine.started.get_or_init(clocks);
        self.engine.state().threads.drain(..).for_each(|thread| _ = thread.join());
    }
}
