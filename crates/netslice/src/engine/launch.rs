//! From a graph to running workers.

use super::auto::{AutoMapper, BusyTime};
use super::budget::PacketBudget;
use super::coordinator::{Coordinator, Registration};
use super::dispatcher::Dispatcher;
use super::handle::EngineState;
use super::replica::Replica;
use super::ring::Doorbell;
use super::steering::SteeringTable;
use super::threads::{ThreadSetup, Threads};
use super::worker::{Phase, Worker};
use super::{Engine, Running};
use crate::base::time::Clock;
use crate::graph::{Built, Graph, GraphPlacement};
use crate::slice::{Congestion, CpuSet, Plan, PortRequest, PortSet, SliceIo, Spinning};
use crate::{Account, Batch, Error, Options, Result, Stage, Time};
use std::collections::VecDeque;
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Mutex};

impl Graph {
    /// Opens the ports and runs the graph. It returns once all threads are ready.
    pub fn start(self, options: &Options) -> Result<Running> {
        launch(self, options)
    }
}

pub fn launch<S>(mut graph: Graph, options: &Options) -> Result<Running<S>> {
    let services = graph.start_services(options)?;
    let (engine, unstarted) = Engine::open(graph, options, Clock::System)?;
    // From here on, an error drops the handle, which ends the threads that have started.
    let mut running = Running::new(engine, services);
    running.engine.start(unstarted)?;
    running.mapper = Some(AutoMapper::spawn(&running.engine)?);
    Ok(running)
}

/// What becomes the workers of a run.
pub struct Unstarted {
    slices: Vec<SliceIo>,
    /// Replica 0 of each stage, which was made to ask what the stage needs.
    first_replicas: Vec<Box<dyn Stage>>,
}

impl Engine {
    /// Checks the graph, opens its ports, and decides where its stages will run.
    pub(super) fn open(
        graph: Graph,
        options: &Options,
        clock: Clock,
    ) -> Result<(Engine, Unstarted)> {
        let Built { graph, specs, factories, mut first_replicas, mappings } =
            graph.build(options)?;
        let needs = graph.port_needs();
        if !clock.is_virtual() {
            // A mapping that is refused should not have disturbed any device.
            GraphPlacement::new(&graph, &mappings, &Plan::for_ports(&specs, options, &needs)?)?;
        }
        let ports = &graph.destinations[..specs.len()];
        let origins: Vec<_> = ports.iter().map(|port| port.origins.clone()).collect();
        let ring_buffers = graph.ring_buffers(&mappings);
        let (port_set, slices) = PortSet::open(&PortRequest {
            specs: &specs,
            options,
            needs: &needs,
            origins: Some(&origins),
            ring_buffers,
            clock,
        })?;
        let state = EngineState {
            placement: GraphPlacement::new(&graph, &mappings, &port_set.plan)?,
            factories,
            threads: Threads::new(&port_set.clock),
            retired: Account::default(),
            remaps: 0,
            auto_remaps: vec![(0, None); graph.nodes.len()],
        };
        let engine = Engine {
            huge_pages: slices.iter().all(|slice| slice.cx.pool.buffers.region().huge_pages),
            wants_timestamps: needs.timestamps,
            coordinator: Arc::new(Coordinator::new(graph.nodes.len())),
            state: Mutex::new(state),
            started: Arc::default(),
            budget: options.count.map(|count| Arc::new(PacketBudget::new(count))),
            options: options.clone(),
            has_flow_state: first_replicas
                .iter_mut()
                .map(|stage| stage.flows().is_some())
                .collect(),
            ring_buffers,
            spinning: [Spinning::of_slice(options, &needs), Spinning::of_worker(&needs)],
            probing: Mutex::new(()),
            reload_error: Arc::default(),
            graph,
            port_set,
        };
        Ok((engine, Unstarted { slices, first_replicas }))
    }

    /// Starts all workers, and returns once their stages have started.
    pub(super) fn start(&self, Unstarted { slices, first_replicas }: Unstarted) -> Result<()> {
        let mut state = self.state();
        self.coordinator.follow_placement(&state.placement);
        let mut all_io = slices;
        while all_io.len() < state.placement.threads.len() {
            all_io.push(SliceIo::without_queues(&self.port_set)?);
        }
        let workers =
            all_io.into_iter().enumerate().map(|(thread, io)| self.new_worker(thread, io));
        let (mut workers, registrations): (Vec<_>, Vec<_>) = workers.collect::<Result<_>>()?;

        let EngineState { placement, factories, .. } = &mut *state;
        for (node, first) in first_replicas.into_iter().enumerate() {
            let count = placement.nodes[node].replicas;
            let stages = [first].into_iter().chain((1..count).map(&mut factories[node]));
            for (index, stage) in stages.enumerate() {
                let replica = Replica::new(
                    &self.graph,
                    &self.port_set,
                    node,
                    stage,
                    index,
                    &placement.nodes[node],
                );
                workers[placement.nodes[node].threads[index]].dispatcher.replicas.push(replica);
            }
        }
        let doorbells = self.coordinator.doorbells();
        let tables =
            SteeringTable::for_all_threads(&self.graph, placement, &doorbells, self.ring_buffers);
        for (worker, steering) in workers.iter_mut().zip(tables) {
            worker.dispatcher.set_steering(steering);
        }

        let (start_errors, refusals) = mpsc::channel();
        for (worker, registration) in workers.into_iter().zip(registrations) {
            self.start_thread(&mut state, worker, registration, start_errors.clone())?;
        }
        drop(state);
        drop(start_errors);
        // The channel ends when every thread has started its stages and dropped its sender.
        let refusals: Vec<Error> = refusals.iter().collect();
        self.started.get_or_init(|| self.clocks());
        refusals.into_iter().next().map_or(Ok(()), Err)
    }

    /// Starts one more worker thread, which has no stage yet.
    pub(super) fn add_worker(&self, state: &mut EngineState, cpus: CpuSet) -> Result<()> {
        let io = SliceIo::without_queues(&self.port_set)?;
        let (worker, registration) = self.new_worker(state.placement.threads.len(), io)?;
        state.placement.threads.push(cpus);
        self.start_thread(state, worker, registration, mpsc::channel().0)
    }

    fn new_worker(&self, thread: usize, io: SliceIo) -> Result<(Worker, Registration)> {
        let doorbell = Doorbell::new(Arc::clone(&io.waker));
        let (mailbox, flow_order, registration) = self.coordinator.register(&doorbell)?;
        let ports = if thread < self.port_set.slices() { self.graph.ports.len() } else { 0 };
        let capacity = self.port_set.batch_capacity;
        let worker = Worker {
            thread,
            phase: Phase::Forwarding,
            io,
            dispatcher: Dispatcher::new(&self.graph, &self.port_set, self.options.batch),
            graph: Arc::clone(&self.graph),
            coordinator: Arc::clone(&self.coordinator),
            doorbell,
            mailbox,
            posts_seen: 0,
            budget: self.budget.clone(),
            deadline: Time::NEVER,
            rx_backlogs: (0..ports).map(|_| VecDeque::with_capacity(capacity)).collect(),
            batch: Batch::with_capacity(capacity),
            own_congestion: Congestion::default(),
            flow_order,
            busy_time: BusyTime::default(),
        };
        Ok((worker, registration))
    }

    fn start_thread(
        &self,
        state: &mut EngineState,
        worker: Worker,
        registration: Registration,
        start_errors: Sender<Error>,
    ) -> Result<()> {
        let setup = ThreadSetup {
            name: state.placement.thread_name(worker.thread),
            cpus: state.placement.threads[worker.thread].clone(),
            registration,
            start_errors,
            started: Arc::clone(&self.started),
            duration: self.options.duration,
            spinning: self.spinning[usize::from(!worker.is_slice())],
        };
        state.threads.start(worker, setup)
    }
}
