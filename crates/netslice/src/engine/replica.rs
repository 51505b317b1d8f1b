//! One replica of a stage, with all that moves with it from thread to thread.

use crate::base::account::reason;
use crate::base::counters::Counters;
use crate::flow_offload::OwnFlows;
use crate::frame::FlowKeySlot;
use crate::graph::{CompiledGraph, NodePlacement, Target};
use crate::slice::PortSet;
use crate::stage::StageIo;
use crate::{Batch, Context, Error, ErrorKind, Stage, Time};
use std::any::Any;
use std::mem::swap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

#[repr(align(128))]
pub struct Replica {
    /// The index of its stage in the graph.
    pub node: usize,
    pub name: String,
    pub stage: Box<dyn Stage>,
    pub io: Box<StageIo>,
    pub counters: Box<Counters>,
    flow_key: FlowKeySlot,
    pub received: u64,
    pub sent: u64,
    process_time: SampledTime,
    timer_time: SampledTime,
    /// Set once the stage has panicked. It is not called again.
    pub panic: Option<Box<Error>>,
    /// Whether the run has been told that the stage called `Context::done`.
    pub done_reported: bool,
}

impl Replica {
    /// Makes `stage` replica number `index` of those in `placement`.
    pub fn new(
        graph: &CompiledGraph,
        port_set: &PortSet,
        node: usize,
        stage: Box<dyn Stage>,
        index: usize,
        placement: &NodePlacement,
    ) -> Self {
        let count = placement.replicas;
        let compiled = &graph.nodes[node];
        let capacity = port_set.batch_capacity;
        let any_port = port_set.ports.len();
        let ports = compiled.edges.iter().map(|&edge| graph.port_beyond(edge).unwrap_or(any_port));
        let mut io = StageIo::new(ports, capacity);
        io.input_ports =
            (0..compiled.inputs).map(|input| graph.ports_feeding(node, input)).collect();
        for (output, &edge) in io.outputs.iter_mut().zip(&compiled.edges) {
            output.is_direct = matches!(graph.target_of(edge), Target::Port(_));
        }
        if compiled.needs.flow_offload && port_set.flows.is_some() {
            let may_offload = |&port: &usize| {
                port_set.ports[port].info.flow_offload && graph.may_bypass_to(port, node)
            };
            io.offload_ports = (0..graph.ports.len()).filter(may_offload).collect();
            io.flows = OwnFlows::new(true);
        }
        io.replica = index;
        io.replicas = count;
        io.is_fused = placement.is_fused;
        if compiled.needs.handoff {
            io.handoffs.resize_with(count, || Batch::with_capacity(capacity));
        }
        Replica {
            node,
            name: compiled.name.clone(),
            stage,
            io: Box::new(io),
            counters: Box::default(),
            flow_key: FlowKeySlot::new(compiled.needs.flow_key()),
            received: 0,
            sent: 0,
            process_time: SampledTime::default(),
            timer_time: SampledTime::default(),
            panic: None,
            done_reported: false,
        }
    }

    /// Tells the stage of its new placement. No frame is being handed off.
    pub fn follow_remap(&mut self, placement: &NodePlacement, capacity: usize, cx: &mut Context) {
        self.io.is_fused = placement.is_fused;
        if !self.io.handoffs.is_empty() {
            self.io.handoffs.resize_with(placement.replicas, || Batch::with_capacity(capacity));
        }
        self.call(cx, |stage, cx| stage.remapped(cx));
    }

    /// Gives the stage a batch from `input`. What it sends is left in `self.io`.
    #[inline(always)]
    pub fn process(&mut self, input: usize, is_handoff: bool, batch: &mut Batch, cx: &mut Context) {
        let count = batch.len();
        // Frames that are handed off were counted by the replica that got them first.
        if !is_handoff {
            self.received += count as u64;
        }
        let sample = self.process_time.start(cx.now, count);
        let outcome = self.call(cx, |stage, cx| {
            cx.io.input = input;
            if is_handoff {
                stage.handed(batch, cx);
            } else {
                stage.process(batch, cx);
            }
            if !batch.is_empty() {
                cx.discard_all(batch, reason::UNHANDLED);
            }
        });
        if outcome.is_none() {
            cx.discard_all(batch, reason::STOPPING);
        }
        self.process_time.stop(sample, count);
    }

    /// Calls the stage's timer if it is due, and returns whether it was.
    #[inline]
    pub fn fire_timer(&mut self, cx: &mut Context) -> bool {
        if self.io.next_timer(cx.now, &cx.ports) > cx.now {
            return false;
        }
        self.cancel_timer();
        self.io.input = 0;
        let sample = self.timer_time.start(cx.now, 1);
        self.call(cx, |stage, cx| stage.timer(cx));
        self.timer_time.stop(sample, 1);
        true
    }

    #[inline]
    fn cancel_timer(&mut self) {
        self.io.timer = Time::NEVER;
        self.io.awaited_output = None;
    }

    /// Calls the stage with its own outputs and counters in the thread's context. Returns `None` if
    /// it has panicked, which ends the run.
    #[inline(always)]
    pub fn call<T>(
        &mut self,
        cx: &mut Context,
        work: impl FnOnce(&mut dyn Stage, &mut Context) -> T,
    ) -> Option<T> {
        if self.panic.is_some() {
            return None;
        }
        self.swap_with_context(cx, Some(self.node));
        let outcome = catch_unwind(AssertUnwindSafe(|| work(&mut *self.stage, cx)));
        self.swap_with_context(cx, None);
        match outcome {
            Ok(result) => Some(result),
            Err(panic) => {
                self.on_panic(&*panic, cx);
                None
            }
        }
    }

    #[inline]
    fn swap_with_context(&mut self, cx: &mut Context, running_node: Option<usize>) {
        swap(&mut self.io, &mut cx.io);
        swap(&mut self.counters, &mut cx.pool.counters);
        self.flow_key.swap_with_thread();
        if let Some(probe) = &mut cx.pool.probe {
            probe.stage = running_node;
        }
    }

    #[cold]
    fn on_panic(&mut self, panic: &dyn Any, cx: &mut Context) {
        let error = panic_error(&self.name, panic);
        cx.failure.get_or_insert(error.clone());
        self.panic = Some(Box::new(error));
        self.cancel_timer();
    }

    /// An estimate of the time that the stage has run for.
    pub fn busy(&self) -> Duration {
        self.process_time.total + self.timer_time.total
    }
}

pub fn panic_error(stage: &str, panic: &dyn Any) -> Error {
    let formatted = panic.downcast_ref::<String>().map(String::as_str);
    let message = formatted.or(panic.downcast_ref::<&str>().copied()).unwrap_or("no message");
    let thread = std::thread::current();
    let cause = format!("it panicked on {}: {message}", thread.name().unwrap_or_default());
    Error::new(format!("the stage {stage}"), cause).with_kind(ErrorKind::Panicked)
}

/// Estimates a stage's time from a sample of its calls, since two readings of the clock cost more
/// than an empty stage.
#[derive(Default)]
struct SampledTime {
    next_sample: Time,
    /// The units of work since the last sample.
    unsampled_work: u64,
    total: Duration,
}

impl SampledTime {
    const PERIOD: Duration = Duration::from_micros(250);

    /// Returns the start of the call, if this one is to be timed.
    #[inline]
    fn start(&mut self, now: Time, work: usize) -> Option<Time> {
        self.unsampled_work += work as u64;
        (now >= self.next_sample).then(Time::now)
    }

    #[inline]
    fn stop(&mut self, started: Option<Time>, work: usize) {
        if let Some(started) = started {
            self.record(started, work);
        }
    }

    #[cold]
    fn record(&mut self, started: Time, work: usize) {
        let elapsed = Time::now().since(started);
        let scale = std::mem::take(&mut self.unsampled_work) as f64 / work as f64;
        self.total += elapsed.mul_f64(scale);
        self.next_sample = started + Self::PERIOD;
    }
}
