//! What the threads of a run share with each other, and with the threads that control it.

use super::auto::LoadSample;
use super::barrier::QuiescenceBarrier;
use super::offload::FlowOrder;
use super::remap::Remapping;
use super::replica::Replica;
use super::ring::Doorbell;
use super::summary::Sample;
use crate::frame::probe::Probe;
use crate::graph::{CompiledGraph, GraphPlacement};
use crate::slice::{Congestion, CpuSet};
use crate::{Error, ErrorKind, Result, Status};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock, PoisonError};
use std::thread::Thread;
use std::time::Duration;

/// One replica's answer to a command.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub struct Answer {
    /// For people.
    pub text: String,
    /// For programs, if the stage has given any.
    pub fields: Option<serde_json::Value>,
}

/// A message that a thread serves between two turns. All threads get them in the same order.
pub enum Request {
    Sample(Sender<Sample>),
    Status(Sender<Status>),
    Load(Sender<LoadSample>),
    Command {
        node: usize,
        /// Otherwise only replica 0 gets it.
        every_replica: bool,
        words: Vec<String>,
        reply: Sender<Vec<(usize, Result<Answer>)>>,
    },
    SetProbe(Option<Box<Probe>>),
    /// Moves the thread to `cpus`, and starts a new replica there, which is sent back.
    PrepareRemap {
        cpus: CpuSet,
        replica: Option<Box<Replica>>,
        reply: Sender<Option<Box<Replica>>>,
    },
    Remap(Box<Remapping>),
    Stop(Arc<QuiescenceBarrier>),
}

struct Mailbox {
    requests: Sender<Request>,
    doorbell: Arc<Doorbell>,
}

fn wake(mailboxes: &[Mailbox]) {
    for mailbox in mailboxes {
        mailbox.doorbell.waker.wake();
    }
}

#[derive(Clone, Copy, Default)]
struct NodeProgress {
    done_replicas: usize,
    all_done: bool,
}

#[derive(Default)]
struct State {
    /// By thread.
    mailboxes: Vec<Mailbox>,
    is_stopping: bool,
    running_threads: usize,
    nodes: Vec<NodeProgress>,
    /// How many threads have yet to confirm the current round.
    unconfirmed: usize,
}

/// How many threads have each kind of backlog: rings in the low half, and ports in the high half.
/// Every thread reads it in every turn, so it has cache lines of its own.
#[derive(Default)]
#[repr(align(128))]
struct CongestionCounts(AtomicU64);

pub struct Coordinator {
    /// Goes up with each post, so that a thread need not poll its mailbox.
    posts: AtomicU64,
    congestion: CongestionCounts,
    /// See [`FlowOrder`]. They differ by one while a round is under way.
    rounds_begun: AtomicU64,
    rounds_ended: AtomicU64,
    /// A thread has ended without shutting down, so no barrier can be complete.
    worker_died: AtomicBool,
    /// The run was told to stop, so it does not wait long for outputs that are stuck.
    is_hurried: AtomicBool,
    /// The thread for automatic mappings, and whether any stage has one.
    mapper: OnceLock<Thread>,
    has_auto_stages: AtomicBool,
    state: Mutex<State>,
    thread_ended: Condvar,
}

impl Coordinator {
    pub fn new(nodes: usize) -> Self {
        Coordinator {
            posts: AtomicU64::new(0),
            congestion: CongestionCounts::default(),
            rounds_begun: AtomicU64::new(0),
            rounds_ended: AtomicU64::new(0),
            worker_died: AtomicBool::new(false),
            is_hurried: AtomicBool::new(false),
            mapper: OnceLock::new(),
            has_auto_stages: AtomicBool::new(false),
            state: Mutex::new(State {
                nodes: vec![NodeProgress::default(); nodes],
                ..State::default()
            }),
            thread_ended: Condvar::new(),
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn state_unless_stopping(&self) -> Result<MutexGuard<'_, State>> {
        let state = self.state();
        if state.is_stopping {
            return Err(Error::new("the run", "it is ending").with_kind(ErrorKind::Stopped));
        }
        Ok(state)
    }

    /// Adds the next thread, and returns its mailbox and its place in the rounds.
    pub fn register(
        self: &Arc<Self>,
        doorbell: &Arc<Doorbell>,
    ) -> Result<(Receiver<Request>, FlowOrder, Registration)> {
        let mut state = self.state_unless_stopping()?;
        let (requests, mailbox) = mpsc::channel();
        state.mailboxes.push(Mailbox { requests, doorbell: Arc::clone(doorbell) });
        state.running_threads += 1;
        let registration = Registration { coordinator: Arc::clone(self), has_shut_down: false };
        Ok((mailbox, FlowOrder::new(self.rounds_begun()), registration))
    }

    pub fn doorbells(&self) -> Vec<Arc<Doorbell>> {
        self.state().mailboxes.iter().map(|mailbox| Arc::clone(&mailbox.doorbell)).collect()
    }

    /// Sends each thread the request for its index.
    pub fn post(&self, request: impl FnMut(usize) -> Request) -> Result<()> {
        self.post_to(&self.state_unless_stopping()?.mailboxes, request);
        Ok(())
    }

    fn post_to(&self, mailboxes: &[Mailbox], mut request: impl FnMut(usize) -> Request) {
        for (thread, mailbox) in mailboxes.iter().enumerate() {
            let _ = mailbox.requests.send(request(thread));
        }
        self.posts.fetch_add(1, Release);
        wake(mailboxes);
    }

    #[inline]
    pub fn posts(&self) -> u64 {
        self.posts.load(Acquire)
    }

    pub fn set_mapper(&self, thread: Thread) {
        self.mapper.get_or_init(|| thread);
    }

    pub fn follow_placement(&self, placement: &GraphPlacement) {
        self.has_auto_stages.store(placement.nodes.iter().any(|node| node.auto.is_some()), Relaxed);
    }

    /// Wakes the mapper, if it has any stage to map.
    #[cold]
    pub fn note_saturation(&self) {
        if let Some(mapper) = self.mapper.get().filter(|_| self.has_auto_stages.load(Relaxed)) {
            mapper.unpark();
        }
    }

    #[inline]
    pub fn rounds_begun(&self) -> u64 {
        self.rounds_begun.load(Acquire)
    }

    pub fn rounds_ended(&self) -> u64 {
        self.rounds_ended.load(Acquire)
    }

    /// Begins a round unless one is under way, and returns whether it did.
    pub fn begin_round(&self) -> bool {
        if self.rounds_begun() != self.rounds_ended() {
            return false;
        }
        let mut state = self.state();
        if state.unconfirmed == 0 {
            state.unconfirmed = state.mailboxes.len();
            self.rounds_begun.fetch_add(1, Release);
            wake(&state.mailboxes);
        }
        true
    }

    pub fn confirm_round(&self) {
        let mut state = self.state();
        state.unconfirmed -= 1;
        if state.unconfirmed == 0 {
            self.rounds_ended.fetch_add(1, Release);
            wake(&state.mailboxes);
        }
    }

    /// Ends the run, without waiting long for outputs that are stuck.
    pub fn stop(&self) {
        self.is_hurried.store(true, Relaxed);
        self.end_of_input();
    }

    /// Ends the run once all that it has taken in has left.
    pub fn end_of_input(&self) {
        let Ok(mut state) = self.state_unless_stopping() else { return };
        let barrier = Arc::new(QuiescenceBarrier::new(state.mailboxes.len()));
        self.post_to(&state.mailboxes, |_| Request::Stop(Arc::clone(&barrier)));
        state.is_stopping = true;
    }

    pub fn is_hurried(&self) -> bool {
        self.is_hurried.load(Relaxed)
    }

    pub fn worker_died(&self) -> bool {
        self.worker_died.load(Relaxed)
    }

    /// Notes a change in one thread's backlogs, and returns those of all threads.
    #[inline]
    pub fn update_congestion(&self, before: Congestion, now: Congestion) -> Congestion {
        let pack = |one: Congestion| u64::from(one.rings) | (u64::from(one.ports) << 32);
        if before != now {
            self.congestion.0.fetch_add(pack(now).wrapping_sub(pack(before)), Relaxed);
        }
        let counts = self.congestion.0.load(Relaxed);
        Congestion { rings: counts as u32 != 0, ports: counts >> 32 != 0 }
    }

    /// Ends the run once some stage is done, and so is every stage without an input.
    pub fn replica_done(&self, graph: &CompiledGraph, node: usize, replicas: usize) {
        let mut state = self.state();
        let progress = &mut state.nodes[node];
        progress.done_replicas += 1;
        progress.all_done = progress.done_replicas >= replicas;
        let some_stage_is_done = state.nodes.iter().any(|progress| progress.all_done);
        let mut nodes = graph.nodes.iter().zip(&state.nodes);
        let generators_are_done =
            nodes.all(|(node, progress)| node.inputs > 0 || progress.all_done);
        drop(state);
        if some_stage_is_done && generators_are_done {
            self.end_of_input();
        }
    }

    /// Waits up to `timeout`, and returns whether all threads have ended.
    pub fn wait(&self, timeout: Duration) -> bool {
        let waited = self
            .thread_ended
            .wait_timeout_while(self.state(), timeout, |state| state.running_threads > 0);
        let (state, _) = waited.unwrap_or_else(PoisonError::into_inner);
        state.running_threads == 0
    }
}

/// Counts a thread as running until it is dropped. If the thread has panicked or never started,
/// that also stops the others.
pub struct Registration {
    coordinator: Arc<Coordinator>,
    has_shut_down: bool,
}

impl Registration {
    /// Says that the thread has ended as it should.
    pub fn release(mut self) {
        self.has_shut_down = true;
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        if !self.has_shut_down {
            self.coordinator.worker_died.store(true, Relaxed);
            self.coordinator.stop();
        }
        self.coordinator.state().running_threads -= 1;
        self.coordinator.thread_ended.notify_all();
    }
}
