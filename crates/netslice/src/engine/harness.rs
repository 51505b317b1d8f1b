//! Running a stage or a whole graph in a test: the real engine, on one thread, in virtual time.

use super::summary::Sample;
use super::threads::{Simulation, Threads};
use super::worker::Worker;
use super::{Answer, Engine, Remapped, Summary};
use crate::base::time::Clock;
use crate::graph::{Graph, Mapping, Services};
use crate::port::{Cable, TestFrame, TestPort};
use crate::stage::CacheAligned;
use crate::{Account, Error, ErrorKind, Frame, Options, PortSpec, Result, Stage, Status, Time};
use netslice_wire::{Mac, Offload};
use std::any::Any;
use std::marker::PhantomData;
use std::sync::{Arc, PoisonError};
use std::time::Duration;

/// 2001-09-09: far from zero, as real times are.
const START: Time = Time::from_nanos(1_000_000_000_000_000_000);

/// Runs a stage or a graph without privilege, threads or real time, and records what it sends.
///
/// It is the engine itself, with each port replaced by a [`TestPort`]. A call returns when all
/// frames have gone as far as they can. Time stands still, and timers wait, until
/// [`advance`](Self::advance). The ports have no kernel behind them, so every frame that is pushed
/// is received, whatever the stage's [`Intake`](crate::port::Intake) says.
///
/// ```
/// use netslice::{Batch, Context, Harness, Stage, wire::Builder};
///
/// struct Wire;
/// impl Stage for Wire {
///     fn process(&mut self, batch: &mut Batch, cx: &mut Context) {
///         cx.send_all(cx.opposite(), batch);
///     }
/// }
///
/// let packet = Builder::udp("198.18.0.1:1".parse()?, "198.19.0.1:2".parse()?).build();
/// let mut harness = Harness::new(Wire, 2);
/// harness.push(0, &packet);
/// assert_eq!(harness.take(1), [packet]);
/// assert!(harness.account().balanced());
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// # Panics
///
/// A call panics if a stage does, if it names a port that does not exist, or if it pushes frames
/// after the run has [ended](Self::has_ended).
pub struct Harness<S = ()> {
    engine: Engine,
    /// By port.
    cables: Vec<Arc<Cable>>,
    /// After the engine, so that they stop after the stages are gone.
    services: Services,
    stage: PhantomData<fn() -> S>,
}

impl<S: Stage> Harness<S> {
    /// Starts `stage` between `ports` [default ports](TestPort). Input *n* and output *n* are port *n*.
    ///
    /// If the stage refuses to start, [`failure`](Self::failure) says why.
    pub fn new(stage: S, ports: usize) -> Self {
        Self::with_ports(stage, vec![TestPort::new(); ports])
    }

    /// Like [`new`](Self::new), for ports that have addresses or other MTUs.
    pub fn with_ports(stage: S, ports: impl IntoIterator<Item = TestPort>) -> Self {
        let clock = Clock::virtual_from(START);
        let cables: Vec<_> =
            ports.into_iter().map(|port| Cable::new(port, clock.clone())).collect();
        let spec =
            |(index, cable): (usize, _)| PortSpec::simulated(&index.to_string(), Arc::clone(cable));
        let specs: Vec<_> = cables.iter().enumerate().map(spec).collect();
        let mut stage = Some(stage);
        let graph =
            Graph::single_stage(&specs, move |_| stage.take().expect("there is one replica"));
        let (engine, unstarted) =
            Engine::open(graph, &Options::default(), clock).expect("memory for the harness");
        // The stage's refusal also ends the run, and is kept as its failure.
        let _ = engine.start(unstarted);
        Harness::assemble(engine, cables, Services::default())
    }

    /// The stage, to look at its state.
    pub fn stage(&mut self) -> &mut S {
        let stage: &mut dyn Any = &mut *self.simulation().workers[0].dispatcher.replicas[0].stage;
        &mut stage.downcast_mut::<CacheAligned<S>>().expect("the stage is of its own type").0
    }

    /// Whether the stage has called [`Context::done`](crate::Context::done).
    pub fn is_done(&self) -> bool {
        self.inspect(|simulation| simulation.workers[0].dispatcher.replicas[0].io.done)
    }
}

impl Harness {
    /// Starts a graph, which may be the very one that runs in production.
    ///
    /// Each of its ports is replaced by the entry of that name in `ports`, or else by a default
    /// [`TestPort`]. It keeps its `filter=`, `addr=` and `mac=`, and without any MAC gets
    /// `02:00:00:00:00:01` if it is the first, and so on. `options` gives the slices, of which there is
    /// one by default, and further mappings. Any CPU may be named. The graph's services do run.
    ///
    /// ```
    /// # use netslice::{Batch, Context, Stage};
    /// # struct Pass;
    /// # impl Stage for Pass {
    /// #     fn process(&mut self, batch: &mut Batch, cx: &mut Context) {
    /// #         cx.send_all(0, batch);
    /// #     }
    /// # }
    /// use netslice::graph::{Mapping, Registry};
    /// use netslice::{Harness, Options, TestPort, wire::Builder};
    ///
    /// let registry = Registry::new().stage("pass", |_| Ok(|_replica| Pass));
    /// let text = r#"
    ///     links = ["lan -> pass -> wan"]
    ///     ports = { lan = "xdp:eth0", wan = "xdp:eth1" }
    ///     stages.pass = { type = "pass", cpus = "4-7" }
    /// "#;
    /// let graph = registry.parse("site.toml".as_ref(), text)?;
    /// let ports = [("wan", TestPort::new().mtu(1400))];
    /// let mut harness = Harness::for_graph(graph, &Options::default(), &ports)?;
    /// let [lan, wan] = ["lan", "wan"].map(|name| harness.port(name));
    ///
    /// let udp = Builder::udp("198.18.0.1:1".parse()?, "198.19.0.1:2".parse()?);
    /// harness.push(lan, &udp.clone().min_len(1414).build());
    /// harness.remap("pass", Mapping::new().replicas(2))?;
    /// harness.push(lan, &udp.min_len(1415).build());
    /// assert_eq!(harness.take(wan).len(), 1);
    /// assert_eq!(harness.dropped("too_long"), 1);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn for_graph(
        mut graph: Graph,
        options: &Options,
        ports: &[(&str, TestPort)],
    ) -> Result<Self> {
        if let Some(service) = graph.service_that_configures_host() {
            return Err(Error::new(
                service,
                "this service would change the host's network configuration",
            )
            .fix("test its stages in a graph without it, or run the graph in a namespace")
            .with_kind(ErrorKind::Unsupported));
        }
        let clock = Clock::virtual_from(START);
        let cables = replace_ports(&mut graph, ports, &clock)?;
        let services = graph.start_services(options)?;
        let options = Options { tune: false, lock_memory: false, ..options.clone() };
        let (engine, unstarted) = Engine::open(graph, &options, clock)?;
        let started = engine.start(unstarted);
        let harness = Harness::assemble(engine, cables, services);
        started?;
        Ok(harness)
    }

    /// The index of the port that the graph calls `name`. Ports count from 0, in the graph's order.
    pub fn port(&self, name: &str) -> usize {
        let mut ports = self.engine.graph.ports.iter();
        let found = ports.position(|port| port.name.eq_ignore_ascii_case(name));
        found.unwrap_or_else(|| panic!("the graph has no port `{name}`"))
    }

    /// Changes where a stage runs, as `netslice ctl map` does.
    pub fn remap(&mut self, stage: &str, mapping: Mapping) -> Result<Remapped> {
        let remapped = self.engine.remap(stage, &mapping);
        self.settle();
        remapped
    }

    /// Like [`command`](Self::command), for the stage of this name.
    pub fn command_stage(&mut self, stage: &str, words: &[&str]) -> Result<String> {
        Ok(joined_text(self.answers(Some(stage), words)?))
    }

    /// The replicas of a stage in their order, to look at their state. Empty unless they are of type `T`.
    pub fn replicas<T: Stage>(&mut self, stage: &str) -> Vec<&mut T> {
        let all =
            self.simulation().workers.iter_mut().flat_map(|worker| &mut worker.dispatcher.replicas);
        let mut replicas: Vec<_> =
            all.filter(|replica| replica.name.eq_ignore_ascii_case(stage)).collect();
        replicas.sort_by_key(|replica| replica.io.replica);
        let stages = replicas.into_iter().map(|replica| &mut *replica.stage as &mut dyn Any);
        stages.filter_map(|stage| Some(&mut stage.downcast_mut::<CacheAligned<T>>()?.0)).collect()
    }
}

impl<S> Harness<S> {
    fn assemble(engine: Engine, cables: Vec<Arc<Cable>>, services: Services) -> Self {
        let mut harness = Harness { engine, cables, services, stage: PhantomData };
        harness.settle();
        harness
    }

    /// Lets one frame arrive on `port`.
    pub fn push(&mut self, port: usize, frame: &[u8]) {
        self.push_batch(port, &[frame]);
    }

    /// Lets several frames arrive on `port` at once. They are received in batches of
    /// [`Options::batch`].
    pub fn push_batch(&mut self, port: usize, frames: &[impl AsRef<[u8]>]) {
        let now = self.now();
        self.inject(port, frames.iter().map(|frame| plain_frame(frame.as_ref(), now)));
    }

    /// Lets a super-frame, or a frame with an unfinished checksum, arrive on `port`.
    pub fn push_offloaded(&mut self, port: usize, frame: &[u8], offload: Offload) {
        self.inject(port, [TestFrame { offload, ..plain_frame(frame, self.now()) }]);
    }

    /// Lets one frame arrive on `port`, after `prepare` has set its timestamp, mark or offload state.
    pub fn push_with(&mut self, port: usize, frame: &[u8], prepare: impl Fn(&mut Frame)) {
        let mut prepared = plain_frame(frame, self.now());
        let pool = &mut self.simulation().workers[0].io.cx.pool.buffers;
        // Without a buffer for this, there is none to receive the frame into either.
        if let Some(mut draft) = pool.alloc(frame.len()) {
            draft.copy_from_slice(frame);
            draft.set_timestamp(prepared.time);
            prepare(&mut draft);
            prepared = TestFrame {
                bytes: draft.to_vec(),
                offload: draft.offload(),
                mark: draft.mark(),
                time: draft.timestamp(),
            };
            pool.free(draft);
        }
        self.inject(port, [prepared]);
    }

    /// The frames sent on `port` since they were last taken.
    pub fn take(&mut self, port: usize) -> Vec<Vec<u8>> {
        self.cables[port].take_transmitted().into_iter().map(|frame| frame.bytes).collect()
    }

    /// Like [`take`](Self::take), with the time at which each was sent.
    pub fn take_timed(&mut self, port: usize) -> Vec<(Time, Vec<u8>)> {
        let frames = self.cables[port].take_transmitted();
        frames.into_iter().map(|frame| (frame.time, frame.bytes)).collect()
    }

    /// Like [`take`](Self::take), with each one's [mark](Frame::mark).
    pub fn take_marked(&mut self, port: usize) -> Vec<(u32, Vec<u8>)> {
        let frames = self.cables[port].take_transmitted();
        frames.into_iter().map(|frame| (frame.mark, frame.bytes)).collect()
    }

    /// Like [`take`](Self::take), with each one's offload state.
    pub fn take_offloaded(&mut self, port: usize) -> Vec<(Offload, Vec<u8>)> {
        let frames = self.cables[port].take_transmitted();
        frames.into_iter().map(|frame| (frame.offload, frame.bytes)).collect()
    }

    /// The virtual time.
    pub fn now(&self) -> Time {
        self.engine.port_set.clock.now()
    }

    /// Lets time pass, jumping from one timer to the next.
    pub fn advance(&mut self, duration: Duration) {
        let end = self.now() + duration;
        self.simulation().advance_to(end);
        self.propagate_panic();
    }

    /// Takes the link of `port` down, or brings it up again.
    pub fn set_carrier(&mut self, port: usize, has_carrier: bool) {
        self.cables[port].link.set_running(has_carrier);
        self.engine.port_set.follow_links();
        self.settle();
    }

    /// Has `port` take no frames, as if its TX ring were full, or take them again.
    pub fn set_stalled(&mut self, port: usize, is_stalled: bool) {
        self.cables[port].set_tx_stalled(is_stalled);
        self.settle();
    }

    /// Whether a stage has [paused](crate::Context::set_paused) `port`.
    pub fn is_paused(&self, port: usize) -> bool {
        self.inspect(|simulation| {
            simulation.workers.iter().any(|worker| worker.io.cx.ports[port].paused)
        })
    }

    /// Gives a control command to the stage that has registered it. The answers of several replicas
    /// each get a line.
    pub fn command(&mut self, words: &[&str]) -> Result<String> {
        Ok(joined_text(self.answers(None, words)?))
    }

    /// Like [`command`](Self::command), with the answer as JSON. The answers of several replicas make an array.
    pub fn command_json(&mut self, words: &[&str]) -> Result<serde_json::Value> {
        let as_json = |answer: Answer| answer.fields.unwrap_or(answer.text.into());
        let mut answers: Vec<_> = self.answers(None, words)?.into_iter().map(as_json).collect();
        Ok(if answers.len() == 1 { answers.remove(0) } else { answers.into() })
    }

    fn answers(&mut self, stage: Option<&str>, words: &[&str]) -> Result<Vec<Answer>> {
        let answers = self.engine.command(stage, words);
        self.propagate_panic();
        answers
    }

    /// The health and the gauges, as `netslice ctl health` and the metrics show them.
    pub fn status(&mut self) -> Status {
        // The workers are asked directly, so that this also works once the run has ended.
        let threads = self.simulation().workers.iter_mut().map(Worker::status).collect();
        self.settle();
        self.engine.combine_status(Ok(threads))
    }

    /// The counters so far, by port, stage and thread.
    pub fn summary(&mut self) -> Summary {
        let samples = self.simulation().workers.iter_mut().map(Sample::take).collect();
        let end = self.inspect(|simulation| self.engine.end_of(&simulation.workers));
        self.engine.summarise(&self.engine.state(), end, samples)
    }

    /// The packet account so far.
    pub fn account(&mut self) -> Account {
        self.summary().account
    }

    /// How many frames were dropped for `reason`.
    pub fn dropped(&mut self, reason: &str) -> u64 {
        self.account().dropped.get(reason).copied().unwrap_or(0)
    }

    /// Stops the run as a signal would: the stages get [`Stage::finish`], and then the services stop.
    pub fn finish(&mut self) {
        self.engine.stop();
        self.simulation().run_until(|| None::<()>);
        if let Err(error) = self.services.stop() {
            self.engine.port_set.signals.fail(error);
        }
        self.propagate_panic();
    }

    /// Whether the run has ended: by [`finish`](Self::finish), by a failure, because its stages are
    /// done, or at its count or duration.
    pub fn has_ended(&self) -> bool {
        self.inspect(Simulation::has_ended)
    }

    /// What has ended the run, such as the error that a stage gave to [`Context::fail`](crate::Context::fail).
    pub fn failure(&self) -> Option<&Error> {
        self.engine.port_set.signals.failure.get()
    }

    fn settle(&mut self) {
        self.simulation().settle();
        self.propagate_panic();
    }

    /// The engine turns a panic into a failure of the run, which a test must not be able to overlook.
    fn propagate_panic(&mut self) {
        // The run keeps only its first failure, so each replica is asked too.
        for worker in &self.simulation().workers {
            if let Some(panic) = worker.dispatcher.replicas.iter().find_map(|it| it.panic.as_ref())
            {
                panic!("{panic}");
            }
        }
        if let Some(failure) = self.failure()
            && failure.kind() == ErrorKind::Panicked
        {
            panic!("{failure}");
        }
    }

    /// A test that pushes frames into a run which has ended would check nothing.
    fn inject(&mut self, port: usize, frames: impl IntoIterator<Item = TestFrame>) {
        assert!(
            !self.simulation().has_ended(),
            "the run has ended; its failure: {:?}",
            self.failure()
        );
        for frame in frames {
            self.cables[port].inject(frame);
        }
        self.settle();
    }

    fn simulation(&mut self) -> &mut Simulation {
        match &mut self.engine.state.get_mut().unwrap_or_else(PoisonError::into_inner).threads {
            Threads::Simulated(simulation) => simulation,
            Threads::Os(_) => unreachable!("a harness has a virtual clock"),
        }
    }

    fn inspect<T>(&self, look: impl FnOnce(&Simulation) -> T) -> T {
        match &self.engine.state().threads {
            Threads::Simulated(simulation) => look(simulation),
            Threads::Os(_) => unreachable!("a harness has a virtual clock"),
        }
    }
}

fn plain_frame(bytes: &[u8], time: Time) -> TestFrame {
    TestFrame { bytes: bytes.to_vec(), offload: Offload::NONE, mark: 0, time }
}

fn joined_text(answers: Vec<Answer>) -> String {
    answers.into_iter().map(|answer| answer.text).collect::<Vec<_>>().join("\n")
}

/// Puts a simulated port in the place of each port of `graph`, and returns their cables.
fn replace_ports(
    graph: &mut Graph,
    settings: &[(&str, TestPort)],
    clock: &Clock,
) -> Result<Vec<Arc<Cable>>> {
    for (wanted, _) in settings {
        if !graph.ports_mut().any(|(name, _)| name.eq_ignore_ascii_case(wanted)) {
            let names: Vec<_> = graph.ports_mut().map(|(name, _)| name).collect();
            return Err(Error::new(format!("`{wanted}`"), "the graph has no such port")
                .fix(format!("choose from {}", names.join(", "))));
        }
    }
    let mut cables = Vec::new();
    for (index, (name, spec)) in graph.ports_mut().enumerate() {
        let given = settings.iter().find(|(wanted, _)| name.eq_ignore_ascii_case(wanted));
        let mut port = given.map(|(_, port)| port.clone()).unwrap_or_default();
        let [high, low] = (index as u16 + 1).to_be_bytes();
        port.mac = port.mac.or(spec.mac()).or(Some(Mac([2, 0, 0, 0, high, low])));
        let cable = Cable::new(port, clock.clone());
        *spec = spec.replaced_by(Arc::clone(&cable));
        cables.push(cable);
    }
    Ok(cables)
}
