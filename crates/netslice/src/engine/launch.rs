//! From a graph to running threads.

use super::control::{Allowance, Congestion, Control};
use super::edge::Doorbell;
use super::floor::Floor;
use super::instance::Instance;
use super::wiring::Wiring;
use super::worker::Worker;
use super::{Ended, Engine, Running, State, clocks};
use crate::error::OrExplain;
use crate::graph::{Built, Graph, Placement};
use crate::slice::CpuSet;
use crate::{Batch, Options, Ports, Result, Slice, Stage, Time};
use std::collections::VecDeque;
use std::marker::PhantomData;
use std::num::NonZero;
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Mutex};

pub fn launch<S>(mut graph: Graph, options: &Options) -> Result<Running<S>> {
    let services = Mutex::new(graph.start_services(options)?);
    let Built { layout, specs, makers, mut firsts, mappings } = graph.build(options)?;
    let needs = layout.port_needs(&mappings);
    // Before any port is opened, in case a mapping is refused.
    Placement::new(
        &layout,
        mappings.clone(),
        &crate::slice::Plan::for_ports(&specs, options, &needs)?,
        options,
    )?;
    let mut ports = Ports::open(&specs, options, &needs)?;
    let placement = Placement::new(&layout, mappings, ports.plan(), options)?;
    let slices = (0..placement.slices).map(|index| ports.slice(index));
    let mut slices = slices.collect::<Result<Vec<_>>>()?;
    let shared = Arc::clone(&ports.shared);
    let is_patient =
        |inlet: &crate::graph::Inlet| !inlet.origins.iter().any(|&port| shared.is_lossy(port));
    let engine = Arc::new(Engine {
        control: Arc::new(Control::new(Arc::clone(&shared.signals), layout.nodes.len())),
        started: Arc::default(),
        failed_start: Arc::default(),
        allowance: options.count.map(|count| Arc::new(Allowance::new(count))),
        options: options.clone(),
        patient: layout.inlets.iter().map(is_patient).collect(),
        movable: firsts.iter_mut().map(|stage| stage.flows().is_some()).collect(),
        frames: slices.iter().map(|slice| slice.cx.stock.pool.size().frames()).max().unwrap_or(0),
        huge_pages: slices.iter().all(Slice::has_huge_pages),
        in_transit: needs.in_transit,
        unhurried: needs.unhurried,
        wants_timestamps: needs.timestamps,
        watched: Mutex::new(()),
        state: Mutex::new(State {
            placement: placement.clone(),
            makers,
            threads: Vec::new(),
            of_the_gone: Default::default(),
        }),
        layout,
        shared,
    });
    for _ in placement.slices..placement.threads.len() {
        slices.push(Slice::without_queues(&engine.shared, options.batch)?);
    }
    let running =
        Running { engine: Arc::clone(&engine), server: None, services, stages: PhantomData };
    let workers =
        slices.into_iter().enumerate().map(|(thread, slice)| worker(&engine, thread, slice));
    let mut workers = workers.collect::<Result<Vec<_>>>()?;

    let mut state = engine.state();
    for (node, (first, seats)) in firsts.into_iter().zip(&placement.nodes).enumerate() {
        let stages = [first].into_iter().chain((1..seats.replicas).map(&mut state.makers[node]));
        for (replica, stage) in stages.enumerate() {
            let instance = engine.instance(node, stage, replica, seats.replicas);
            workers[seats.hosts[replica]].0.floor.instances.push(instance);
        }
    }
    let wirings =
        Wiring::all(&engine.layout, &placement, &engine.control.bells(), engine.in_transit);
    let (ready, all_ready) = mpsc::channel();
    for ((mut worker, presence), wiring) in workers.into_iter().zip(wirings) {
        worker.floor.rewire(wiring);
        spawn(&engine, &mut state, (worker, presence), ready.clone())?;
    }
    drop((ready, state));
    // Nothing is ever sent: this ends when every thread has dropped its sender.
    let _ = all_ready.recv();
    engine.started.get_or_init(clocks);
    engine.failed_start.get().cloned().map_or(Ok(running), Err)
}

/// Starts one more thread, which has nothing to do yet.
pub fn add_worker(engine: &Engine, state: &mut State, cpus: CpuSet) -> Result<()> {
    let slice = Slice::without_queues(&engine.shared, engine.options.batch)?;
    let worker = worker(engine, state.threads.len(), slice)?;
    state.placement.threads.push(cpus);
    spawn(engine, state, worker, mpsc::channel().0)
}

/// Stands for a thread on the roster, and takes it off even if it never starts.
struct Presence {
    control: Arc<Control>,
    ended_in_turn: bool,
}

impl Drop for Presence {
    fn drop(&mut self) {
        self.control.thread_ended(self.ended_in_turn);
    }
}

fn worker(engine: &Engine, thread: usize, mut slice: Slice) -> Result<(Worker, Presence)> {
    let layout = &engine.layout;
    let bell = Doorbell::new(Arc::clone(&slice.waker));
    let ports = if thread < slice.slices() { layout.ports.len() } else { 0 };
    slice.serve_graph(&engine.patient[..layout.ports.len()], engine.frames);
    let worker = Worker {
        thread,
        floor: Floor::new(layout, engine.patient.clone(), engine.options.batch, engine.frames),
        layout: Arc::clone(layout),
        requests: engine.control.enrol(&bell)?,
        control: Arc::clone(&engine.control),
        allowance: engine.allowance.clone(),
        unhurried: engine.unhurried,
        stash: (0..ports).map(|_| VecDeque::with_capacity(engine.frames)).collect(),
        batch: Batch::with_capacity(engine.frames),
        congestion: Congestion::default(),
        slice,
        bell,
    };
    Ok((worker, Presence { control: Arc::clone(&engine.control), ended_in_turn: false }))
}

fn spawn(
    engine: &Engine,
    state: &mut State,
    (mut worker, presence): (Worker, Presence),
    ready: Sender<()>,
) -> Result<()> {
    let name = state.placement.thread_name(worker.thread);
    let cpus = state.placement.threads[worker.thread].clone();
    let started = Arc::clone(&engine.started);
    let duration = engine.options.duration;
    let failed_start = Arc::clone(&engine.failed_start);
    let work = move || {
        let mut presence = presence;
        if let Err(error) = cpus.pin() {
            worker.control.signals.fail(error);
        }
        // The default slack of 50 µs would make every timer late.
        let _ = rustix::thread::set_current_timer_slack(NonZero::new(1000));
        if let Some(error) = worker.start() {
            let _ = failed_start.set(error);
        }
        drop(ready);
        let start = started.wait().0;
        let stopped = worker.run(duration.map_or(Time::NEVER, |duration| start + duration));
        presence.ended_in_turn = true;
        Ended { worker, stopped }
    };
    let thread = std::thread::Builder::new().name(name.clone()).spawn(work);
    state.threads.push(thread.or_explain(name, "start a thread")?);
    Ok(())
}

impl Engine {
    pub(super) fn instance(
        &self,
        node: usize,
        stage: Box<dyn Stage>,
        replica: usize,
        replicas: usize,
    ) -> Instance {
        Instance::new(
            &self.layout,
            node,
            stage,
            (replica, replicas),
            self.shared.ports.len(),
            self.frames,
        )
    }
}
