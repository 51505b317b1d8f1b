//! The two ways to drive workers: each on a thread of its own, or all on the caller's thread in
//! virtual time.

use super::coordinator::Registration;
use super::shutdown::LAST_FRAMES;
use super::summary::Clocks;
use super::worker::{Phase, Step, Worker};
use crate::base::error::OrExplain;
use crate::base::time::Clock;
use crate::slice::{CpuSet, IdlePolicy, Spinning};
use crate::{Error, Result, Time};
use std::num::NonZero;
use std::sync::mpsc::{Receiver, Sender};
use std::sync::{Arc, OnceLock};
use std::thread::JoinHandle;
use std::time::Duration;

/// The kernel's default of 50 µs would make every timer late.
const TIMER_SLACK_NANOS: u64 = 1000;

pub enum Threads {
    Os(Vec<JoinHandle<Worker>>),
    Simulated(Simulation),
}

/// What a worker's thread needs besides the worker.
pub struct ThreadSetup {
    pub name: String,
    pub cpus: CpuSet,
    pub registration: Registration,
    /// Gets the error of a stage that refuses to start, and is dropped once the stages have started.
    pub start_errors: Sender<Error>,
    /// The start of the run, which the thread waits for.
    pub started: Arc<OnceLock<Clocks>>,
    pub duration: Option<Duration>,
    pub spinning: Spinning,
}

impl Threads {
    pub fn new(clock: &Clock) -> Self {
        if clock.is_virtual() {
            Threads::Simulated(Simulation { workers: Vec::new(), clock: clock.clone() })
        } else {
            Threads::Os(Vec::new())
        }
    }

    pub fn start(&mut self, worker: Worker, setup: ThreadSetup) -> Result<()> {
        match self {
            Threads::Os(handles) => {
                let name = setup.name.clone();
                let thread = std::thread::Builder::new().name(name.clone());
                let handle = thread.spawn(move || run_thread(worker, setup));
                handles.push(handle.or_explain(name, "start a thread")?);
            }
            Threads::Simulated(simulation) => simulation.add(worker, setup),
        }
        Ok(())
    }

    /// Waits for a worker's answer to a request.
    pub fn await_answer<T>(&mut self, channel: &Receiver<T>, timeout: Duration) -> Option<T> {
        match self {
            Threads::Os(_) => channel.recv_timeout(timeout).ok(),
            Threads::Simulated(simulation) => simulation.run_until(|| channel.try_recv().ok()),
        }
    }

    /// Waits for the threads to end, and returns their workers. `None` if one has panicked.
    pub fn join(&mut self) -> Option<Vec<Worker>> {
        match self {
            Threads::Os(handles) => {
                let joined: Vec<_> = handles.drain(..).map(|handle| handle.join().ok()).collect();
                joined.into_iter().collect()
            }
            Threads::Simulated(simulation) => Some(std::mem::take(&mut simulation.workers)),
        }
    }
}

/// The whole life of a slice's or a worker's thread.
fn run_thread(mut worker: Worker, setup: ThreadSetup) -> Worker {
    if let Err(error) = setup.cpus.pin() {
        worker.io.port_set.signals.fail(error);
    }
    let _ = rustix::thread::set_current_timer_slack(NonZero::new(TIMER_SLACK_NANOS));
    if let Some(error) = worker.start_stages() {
        let _ = setup.start_errors.send(error);
    }
    drop(setup.start_errors);
    let start = setup.started.wait().time;
    worker.deadline = setup.duration.map_or(Time::NEVER, |duration| start + duration);

    let mut idle = IdlePolicy::new(setup.spinning);
    loop {
        let step = worker.step(true);
        if worker.busy_time.note_turn(worker.io.cx.now, step == Step::Busy) {
            worker.coordinator.note_saturation();
        }
        match step {
            Step::Busy => idle.on_work(worker.io.cx.now),
            Step::Idle => match idle.sleep_until(worker.io.cx.now, worker.next_timer()) {
                Some(until) => worker.sleep(until),
                None => std::hint::spin_loop(),
            },
            Step::Blocked(Duration::ZERO) => std::thread::yield_now(),
            Step::Blocked(pause) => std::thread::sleep(pause),
            Step::Stopped => break,
        }
    }
    setup.registration.release();
    worker
}

/// All the workers of a run, stepped round-robin. Nothing in it depends on the machine or on real time.
pub struct Simulation {
    pub workers: Vec<Worker>,
    clock: Clock,
}

impl Simulation {
    /// The least time between two turns with timers, so that a stage which always asks to be woken at
    /// once still sees time pass.
    const TURN: Duration = Duration::from_micros(1);
    /// The least time that passes while all workers are blocked, so that their timeouts come soon.
    const BLOCKED: Duration = Duration::from_millis(1);

    fn add(&mut self, mut worker: Worker, setup: ThreadSetup) {
        if let Some(error) = worker.start_stages() {
            let _ = setup.start_errors.send(error);
        }
        let start = setup.started.get().map_or(self.clock.now(), |started| started.time);
        worker.deadline = setup.duration.map_or(Time::NEVER, |duration| start + duration);
        // Nobody waits for a simulated thread to end.
        setup.registration.release();
        self.workers.push(worker);
    }

    /// Steps each worker once, and returns the outcome of the one that got furthest.
    fn round(&mut self, with_timers: bool) -> Step {
        let mut outcome = Step::Idle;
        for worker in &mut self.workers {
            match worker.step(with_timers) {
                Step::Busy => outcome = Step::Busy,
                blocked @ Step::Blocked(_) if outcome == Step::Idle => outcome = blocked,
                _ => {}
            }
        }
        outcome
    }

    /// Moves frames until none can move, while time stands still. Returns whether a worker is
    /// blocked, and so needs time to pass.
    pub fn settle(&mut self) -> bool {
        // Frames that go round a cycle for ever are dropped, as at the end of a real run.
        for worker in &mut self.workers {
            worker.dispatcher.shutdown_budget = LAST_FRAMES;
        }
        // A worker learns of a change in congestion only at the end of a step, so one quiet round
        // proves nothing.
        let mut was_quiet = false;
        loop {
            let outcome = self.round(false);
            let is_quiet = outcome != Step::Busy;
            if is_quiet && was_quiet {
                return outcome != Step::Idle;
            }
            was_quiet = is_quiet;
        }
    }

    /// Runs until `poll` gives a result, or nothing is left that could bring one. Time passes only
    /// while workers are blocked.
    pub fn run_until<T>(&mut self, mut poll: impl FnMut() -> Option<T>) -> Option<T> {
        loop {
            let is_blocked = self.settle();
            let result = poll();
            if result.is_some() || !is_blocked {
                return result;
            }
            self.clock.advance_to(self.clock.now() + Self::BLOCKED);
        }
    }

    /// Lets time pass until `end`, jumping from one timer to the next.
    pub fn advance_to(&mut self, end: Time) {
        let mut earliest = self.clock.now();
        let mut is_blocked = self.settle();
        loop {
            let forwarding =
                self.workers.iter().filter(|worker| matches!(worker.phase, Phase::Forwarding));
            let mut next = forwarding.map(Worker::next_timer).min().unwrap_or(Time::NEVER);
            if is_blocked {
                next = next.min(self.clock.now() + Self::BLOCKED);
            }
            next = next.max(earliest);
            if next > end.min(Time::LATEST) {
                break;
            }
            self.clock.advance_to(next);
            self.round(true);
            is_blocked = self.settle();
            earliest = next + Self::TURN;
        }
        self.clock.advance_to(end.min(Time::LATEST));
        // The workers read the clock only when they are stepped.
        self.settle();
    }

    pub fn has_ended(&self) -> bool {
        self.workers.iter().all(|worker| matches!(worker.phase, Phase::Stopped(_)))
    }
}
