//! The handle of a run.

use super::auto::AutoMapper;
use super::coordinator::Coordinator;
use super::summary::Sample;
use super::{Answer, Engine, Remapped, Summary};
use crate::graph::{Graph, Mapping, Service, Services};
use crate::port::PortInfo;
use crate::slice::Plan;
use crate::stage::CacheAligned;
use crate::{Error, ErrorKind, Options, PortSpec, Result, Stage, Status};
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
    super::launch(Graph::single_stage(ports, make_stage), options)
}

/// A run in progress, of one stage of type `S` or of a graph. Dropping it stops the run.
pub struct Running<S = ()> {
    pub(crate) engine: Arc<Engine>,
    /// The control socket's server, which has to stop before the run does.
    pub(crate) server: Option<Box<dyn Send + Sync>>,
    pub(super) mapper: Option<AutoMapper>,
    /// Never locked. It is there so that the handle can be shared between threads.
    services: Mutex<Services>,
    stages: PhantomData<fn() -> S>,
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
    /// The replicas that are not in `stages`, each with the index of its stage.
    others: Vec<(usize, Box<dyn Any + Send>)>,
    services: Services,
}

impl Finished {
    /// The replicas of a graph's stage, if they are of type `T`.
    pub fn replicas<'a, T: Stage>(&'a self, stage: &'a str) -> impl Iterator<Item = &'a T> {
        let named =
            self.others.iter().filter(move |(node, _)| self.summary.stages[*node].name == stage);
        named.filter_map(|(_, stage)| Some(&stage.downcast_ref::<CacheAligned<T>>()?.0))
    }

    /// The graph's services of type `T`, with their names.
    pub fn services<T: Service>(&self) -> impl Iterator<Item = (&str, &T)> {
        self.services.of_type().map(|(_, name, service)| (name, service))
    }
}

/// Stops a run from any thread.
#[derive(Clone)]
pub struct Stopper(Arc<Coordinator>);

impl Stopper {
    /// Asks the threads to flush and end.
    pub fn stop(&self) {
        self.0.stop();
    }
}

fn texts(answers: Vec<Answer>) -> Vec<String> {
    answers.into_iter().map(|answer| answer.text).collect()
}

impl<S> Running<S> {
    pub(super) fn new(engine: Engine, services: Services) -> Self {
        Running {
            engine: Arc::new(engine),
            server: None,
            mapper: None,
            services: Mutex::new(services),
            stages: PhantomData,
        }
    }
}

impl<S: 'static> Running<S> {
    /// How the machine is divided.
    pub fn plan(&self) -> &Plan {
        &self.engine.port_set.plan
    }

    /// The path that each port got.
    pub fn ports(&self) -> impl ExactSizeIterator<Item = &PortInfo> {
        self.engine.port_set.ports.iter().map(|port| &port.info)
    }

    /// A handle that stops the run.
    pub fn stopper(&self) -> Stopper {
        Stopper(Arc::clone(&self.engine.coordinator))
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
        self.engine.remap(stage, &mapping)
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
        self.mapper = None;
        let mut state = self.engine.state();
        let Some(mut workers) = state.threads.join() else {
            return Err(Error::new("netslice", "one of its threads panicked")
                .with_kind(ErrorKind::Panicked));
        };
        let samples = workers.iter_mut().map(Sample::take).collect();
        let summary = self.engine.summarise(&state, self.engine.end_of(&workers), samples);

        let mut replicas: Vec<_> =
            workers.into_iter().flat_map(|worker| worker.dispatcher.replicas).collect();
        replicas.sort_by_key(|replica| (replica.node, replica.io.replica));
        let mut stages = Vec::new();
        let mut others = Vec::new();
        for replica in replicas {
            match (replica.stage as Box<dyn Any + Send>).downcast::<CacheAligned<S>>() {
                Ok(stage) => stages.push(stage.0),
                Err(stage) => others.push((replica.node, stage)),
            }
        }
        let services = std::mem::take(&mut self.services);
        let mut services = services.into_inner().unwrap_or_else(PoisonError::into_inner);
        let service_failure = services.stop().err();
        let failure = self.engine.port_set.signals.failure.get().cloned().or(service_failure);
        Ok(Finished { summary, stages, failure, others, services })
    }
}

impl<S> Drop for Running<S> {
    fn drop(&mut self) {
        self.server = None;
        self.mapper = None;
        self.engine.stop();
        // After a failed launch, some threads are still waiting for the start.
        self.engine.started.get_or_init(|| self.engine.clocks());
        self.engine.state().threads.join();
    }
}
