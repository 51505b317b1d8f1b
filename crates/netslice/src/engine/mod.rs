//! The engine: one thread for each slice, running its own instance of a stage.

mod control;
mod handoff;
mod pacer;
mod summary;
mod worker;

pub(crate) use handoff::buffers as handoff_buffers;
pub use summary::{PortSummary, Summary};

use crate::error::OrExplain;
use crate::port::PortInfo;
use crate::slice::{Plan, Shared};
use crate::time::cpu_time;
use crate::{Batch, Error, Options, PortSpec, Ports, Result, Slice, Stage, Time};
use control::{Allowance, Control, Request};
use handoff::Exchange;
use std::num::NonZero;
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, OnceLock};
use std::thread::JoinHandle;
use std::time::Duration;
use worker::Worker;

/// How long a slice may take to answer before it counts as stuck.
const ANSWER_WAIT: Duration = Duration::from_secs(2);

/// The time and the process's CPU time.
type Clocks = (Time, Duration);

fn clocks() -> Clocks {
    (Time::now(), cpu_time())
}

/// Opens `ports` and runs a stage on each slice. `make_stage` is called with each slice's index.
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
    mut make_stage: impl FnMut(usize) -> S,
) -> Result<Running<S>> {
    let first = make_stage(0);
    let needs = first.needs();
    let mut ports = Ports::open(ports, options, &needs)?;
    let (shared, count) = (Arc::clone(&ports.shared), ports.plan().slices.len());
    let stages: Vec<S> = [first].into_iter().chain((1..count).map(make_stage)).collect();

    let control = Arc::new(Control::new(Arc::clone(&shared.signals)));
    let allowance = options.count.map(|count| Arc::new(Allowance::new(count)));
    let mut running = Running {
        threads: Vec::new(),
        mailboxes: Vec::new(),
        control: Arc::clone(&control),
        started: Arc::default(),
        huge_pages: true,
        wants_timestamps: needs.timestamps,
        shared,
    };
    // Dropped before `running` should a thread not start, so that the others need not wait for it.
    let mut mesh = needs.crosses_slices().then(|| Exchange::mesh(&control.signals).into_iter());
    let (ready, all_ready) = mpsc::channel::<()>();
    for (index, stage) in stages.into_iter().enumerate() {
        let mut slice = ports.slice(index)?;
        running.huge_pages &= slice.has_huge_pages();
        let frames = slice.cx.stock.pool.size().frames();
        let exchange = mesh.as_mut().and_then(Iterator::next);
        if exchange.is_some() {
            slice.cx.handed = (0..count).map(|_| Batch::with_capacity(frames)).collect();
        }
        let (mailbox, requests) = mpsc::channel();
        let worker = Worker {
            stage,
            slice,
            replication: needs.replication,
            unhurried: needs.unhurried,
            exchange,
            allowance: allowance.clone(),
            control: Arc::clone(&control),
            requests,
            batch: Batch::with_capacity(frames),
            handed: Batch::with_capacity(frames),
        };
        let (ready, started, duration) =
            (ready.clone(), Arc::clone(&running.started), options.duration);
        let thread = std::thread::Builder::new().name(format!("slice {index}"));
        let thread = thread.spawn(move || work(worker, ready, &started, duration));
        running.threads.push(thread.or_explain(format!("slice {index}"), "start a thread")?);
        running.mailboxes.push(mailbox);
    }
    drop(ready);
    // Nothing is ever sent: this ends when every thread has dropped its sender.
    let _ = all_ready.recv();
    running.started.get_or_init(clocks);
    Ok(running)
}

/// The body of a slice's thread.
fn work<S: Stage>(
    mut worker: Worker<S>,
    ready: Sender<()>,
    started: &OnceLock<Clocks>,
    duration: Option<Duration>,
) -> Ended<S> {
    /// Also runs if the stage panics.
    struct Leaving(Arc<Control>);
    impl Drop for Leaving {
        fn drop(&mut self) {
            self.0.stop();
            self.0.thread_ended();
        }
    }
    let _leaving = Leaving(Arc::clone(&worker.control));
    if let Err(error) = worker.slice.plan().u_peer.pin() {
        worker.control.signals.fail(error);
    }
    // The default slack of 50 µs would make every timer late.
    let _ = rustix::thread::set_current_timer_slack(NonZero::new(1000));
    worker.start();
    drop(ready);
    let start = started.wait().0;
    let stopped = worker.run(duration.map_or(Time::NEVER, |duration| start + duration));
    Ended { stage: worker.stage, slice: worker.slice, stopped }
}

struct Ended<S> {
    stage: S,
    slice: Slice,
    stopped: Clocks,
}

/// A run in progress. Dropping it stops the run.
pub struct Running<S> {
    threads: Vec<JoinHandle<Ended<S>>>,
    mailboxes: Vec<Sender<Request>>,
    control: Arc<Control>,
    started: Arc<OnceLock<Clocks>>,
    pub(crate) huge_pages: bool,
    pub(crate) wants_timestamps: bool,
    shared: Arc<Shared>,
}

/// The end of a run.
#[derive(Debug)]
#[non_exhaustive]
pub struct Finished<S> {
    /// What it did.
    pub summary: Summary,
    /// The stage of each slice.
    pub stages: Vec<S>,
    /// What cut it short, such as a device that was deleted.
    pub failure: Option<Error>,
}

/// Stops a run from any thread.
#[derive(Clone)]
pub struct Stopper(Arc<Control>);

impl Stopper {
    /// Asks the slices to flush and end.
    pub fn stop(&self) {
        self.0.stop();
    }
}

impl<S> Running<S> {
    /// How the machine is divided.
    pub fn plan(&self) -> &Plan {
        &self.shared.plan
    }

    /// The path that each port got.
    pub fn ports(&self) -> impl ExactSizeIterator<Item = &PortInfo> {
        self.shared.ports.iter().map(|port| &port.info)
    }

    /// A handle that stops the run.
    pub fn stopper(&self) -> Stopper {
        Stopper(Arc::clone(&self.control))
    }

    /// The summary so far, or `None` if a slice has ended or is stuck.
    pub fn sample(&self) -> Option<Summary> {
        Some(self.total(&self.sample_slices()?))
    }

    /// Like [`sample`](Self::sample), for each slice.
    pub fn sample_slices(&self) -> Option<Vec<Summary>> {
        let answers = self.ask(Request::Counts);
        let times = self.times(clocks());
        let summary = |answer: Receiver<_>| {
            Some(Summary::of_slice(&self.shared, times, answer.recv_timeout(ANSWER_WAIT).ok()?))
        };
        answers.into_iter().map(summary).collect()
    }

    pub(crate) fn total(&self, slices: &[Summary]) -> Summary {
        Summary::total(&self.shared, slices)
    }

    /// Gives a control command to the stage of every slice, and returns their answers.
    pub fn command(&self, words: &[&str]) -> Result<Vec<String>> {
        let words: Vec<_> = words.iter().map(|&word| word.to_owned()).collect();
        let answers = self.ask(|reply| Request::Command(words.clone(), reply)).into_iter();
        let silent = |index| Error::new(format!("slice {index}"), "it has ended or is stuck");
        let answer = |(index, answer): (_, Receiver<_>)| {
            answer.recv_timeout(ANSWER_WAIT).map_err(|_| silent(index))?
        };
        answers.enumerate().map(answer).collect()
    }

    fn ask<T>(&self, request: impl Fn(Sender<T>) -> Request) -> Vec<Receiver<T>> {
        let post = |mailbox: &Sender<Request>| {
            let (reply, answer) = mpsc::channel();
            let _ = mailbox.send(request(reply));
            answer
        };
        let answers = self.mailboxes.iter().map(post).collect();
        self.control.announce_requests();
        answers
    }

    fn times(&self, (now, cpu): Clocks) -> (f64, f64) {
        let (start, cpu_at_start) = *self.started.get_or_init(clocks);
        (now.since(start).as_secs_f64(), cpu.saturating_sub(cpu_at_start).as_secs_f64())
    }

    /// Waits up to `timeout` for the run to end by itself, and returns whether it has.
    pub fn has_ended(&self, timeout: Duration) -> bool {
        self.control.wait(timeout)
    }

    /// Stops the run, and [`wait`](Self::wait)s for it.
    pub fn stop(self) -> Result<Finished<S>> {
        self.control.stop();
        self.wait()
    }

    /// Waits for the run to end, and closes the ports. Fails if a stage panicked.
    pub fn wait(mut self) -> Result<Finished<S>> {
        let joined: Vec<_> = self.threads.drain(..).map(JoinHandle::join).collect();
        let mut ended = Vec::new();
        for (index, outcome) in joined.into_iter().enumerate() {
            ended.push(outcome.map_err(|panic| {
                let text = panic.downcast_ref::<String>().map(String::as_str);
                let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("no message");
                Error::new(
                    std::any::type_name::<S>(),
                    format!("it panicked on slice {index}: {text}"),
                )
            })?);
        }
        let times =
            self.times(ended.iter().map(|slice| slice.stopped).max().unwrap_or_else(clocks));
        let summary =
            |ended: &mut Ended<S>| Summary::of_slice(&self.shared, times, ended.slice.counts());
        let slices: Vec<_> = ended.iter_mut().map(summary).collect();
        Ok(Finished {
            summary: self.total(&slices),
            stages: ended.into_iter().map(|ended| ended.stage).collect(),
            failure: self.shared.signals.failure.get().cloned(),
        })
    }
}

impl<S> Drop for Running<S> {
    fn drop(&mut self) {
        self.control.stop();
        self.started.get_or_init(clocks);
        self.threads.drain(..).for_each(|thread| _ = thread.join());
    }
}
