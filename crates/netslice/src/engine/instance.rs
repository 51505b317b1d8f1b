//! One replica of a stage, with all that moves with it from thread to thread.

use crate::account::reason;
use crate::graph::Layout;
use crate::stage::{Books, Desk, FlowKeySlot, deliver, fire_timer};
use crate::{Batch, Context, Error, Stage, Time};
use std::mem::swap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

/// Times a call now and then, since two readings of the clock cost more than an empty stage.
#[derive(Default)]
struct Stopwatch {
    next: Time,
    /// Work since the last call that was timed.
    untimed: u64,
    busy: Duration,
}

impl Stopwatch {
    const PERIOD: Duration = Duration::from_micros(250);

    #[inline]
    fn start(&mut self, now: Time, work: usize) -> Option<Time> {
        self.untimed += work as u64;
        (now >= self.next).then(Time::now)
    }

    #[inline]
    fn stop(&mut self, started: Option<Time>, work: usize) {
        if let Some(started) = started {
            self.record(started, work);
        }
    }

    #[cold]
    fn record(&mut self, started: Time, work: usize) {
        let now = Time::now();
        let share = std::mem::take(&mut self.untimed) as f64 / work as f64;
        self.busy += now.since(started).mul_f64(share);
        self.next = started + Self::PERIOD;
    }
}

pub fn panic_error(stage: &str, panic: &dyn std::any::Any) -> Error {
    let text = panic.downcast_ref::<String>().map(String::as_str);
    let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("no message");
    let thread = std::thread::current();
    Error::new(
        format!("the stage {stage}"),
        format!("it panicked on {}: {text}", thread.name().unwrap_or_default()),
    )
}

#[repr(align(128))]
pub struct Instance {
    pub node: usize,
    pub stage: Box<dyn Stage>,
    pub desk: Box<Desk>,
    pub books: Box<Books>,
    flow_key: FlowKeySlot,
    pub received: u64,
    pub sent: u64,
    pub name: String,
    /// For batches, and for timers.
    stopwatches: [Stopwatch; 2],
    /// It has panicked, and is not called again.
    broken: bool,
    /// Its `done` has been passed on.
    pub reported: bool,
}

impl Instance {
    /// `nowhere` is the view for outputs that lead to no single port, and `frames` what an output
    /// has room for.
    pub fn new(
        layout: &Layout,
        node: usize,
        stage: Box<dyn Stage>,
        (replica, replicas): (usize, usize),
        nowhere: usize,
        frames: usize,
    ) -> Self {
        let laid = &layout.nodes[node];
        let ports = laid.edges.iter().map(|&edge| layout.port_beyond(edge).unwrap_or(nowhere));
        let handed = (0..replicas).filter(|_| laid.needs.hands_off);
        let desk = Desk {
            feeds: (0..laid.inputs).map(|input| layout.ports_feeding(node, input)).collect(),
            handed: handed.map(|_| Batch::with_capacity(frames)).collect(),
            replica,
            replicas,
            ..Desk::new(ports, frames)
        };
        Instance {
            node,
            stage,
            desk: desk.into(),
            books: Box::default(),
            flow_key: FlowKeySlot::of(&laid.needs),
            received: 0,
            sent: 0,
            name: laid.name.clone(),
            stopwatches: Default::default(),
            broken: false,
            reported: false,
        }
    }

    /// Calls the stage with its own desk and books in the thread's context. A panic ends the run.
    #[inline(always)]
    pub fn call<T>(
        &mut self,
        cx: &mut Context,
        work: impl FnOnce(&mut dyn Stage, &mut Context) -> T,
    ) -> Option<T> {
        if self.broken {
            return None;
        }
        self.trade_places(cx, Some(self.node));
        let outcome = catch_unwind(AssertUnwindSafe(|| work(&mut *self.stage, cx)));
        self.trade_places(cx, None);
        outcome.map_err(|panic| self.panicked(&*panic, cx)).ok()
    }

    #[inline]
    fn trade_places(&mut self, cx: &mut Context, at_work: Option<usize>) {
        swap(&mut self.desk, &mut cx.desk);
        swap(&mut self.books, &mut cx.stock.books);
        self.flow_key.swap_with_thread();
        if let Some(probe) = &mut cx.stock.probe {
            probe.stage = at_work;
        }
    }

    #[cold]
    fn panicked(&mut self, panic: &dyn std::any::Any, cx: &mut Context) {
        cx.failure.get_or_insert(panic_error(&self.name, panic));
        self.broken = true;
        self.desk.wake = Time::NEVER;
        self.desk.awaited_output = None;
    }

    #[inline(always)]
    pub fn process(&mut self, input: usize, handed: bool, batch: &mut Batch, cx: &mut Context) {
        let count = batch.len();
        self.received += if handed { 0 } else { count as u64 };
        let started = self.stopwatches[0].start(cx.now, count);
        if self.call(cx, |stage, cx| deliver(stage, input, handed, batch, cx)).is_none() {
            cx.discard_all(batch, reason::STOPPING);
        }
        self.stopwatches[0].stop(started, count);
    }

    /// Returns whether the timer was due.
    #[inline]
    pub fn fire_timer(&mut self, cx: &mut Context) -> bool {
        let due = self.desk.next_wake(cx.now, &cx.ports) <= cx.now;
        if due {
            let started = self.stopwatches[1].start(cx.now, 1);
            self.call(cx, fire_timer);
            self.stopwatches[1].stop(started, 1);
        }
        due
    }

    /// An estimate of the time that the stage has run for.
    pub fn busy(&self) -> Duration {
        self.stopwatches.iter().map(|stopwatch| stopwatch.busy).sum()
    }
}
