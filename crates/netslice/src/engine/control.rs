//! What the threads of a run share with each other, and with the thread that started them.

use super::edge::Doorbell;
use super::instance::Instance;
use super::meeting::Meeting;
use super::remap::Handover;
use super::summary::Sample;
use super::wiring::Wiring;
use crate::graph::Layout;
use crate::slice::{CpuSet, Signals};
use crate::watch::Probe;
use crate::{Error, Result, Status};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

/// One replica's answer to a command.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub struct Answer {
    /// For people.
    pub text: String,
    /// For programs, if the stage has given any.
    pub fields: Option<serde_json::Value>,
}

/// Served by a thread between two turns. All threads get them in the same order.
pub enum Request {
    Sample(Sender<Sample>),
    Status(Sender<Status>),
    /// For the instances of a stage, or only for its first.
    Command {
        node: usize,
        all: bool,
        words: Vec<String>,
        reply: Sender<Vec<(usize, Result<Answer>)>>,
    },
    Watch(Option<Box<Probe>>),
    /// Moves to these CPUs and starts an instance, which is sent back.
    Prepare(CpuSet, Option<Box<Instance>>, Sender<Option<Box<Instance>>>),
    Remap(Arc<Handover>, Wiring, Sender<Option<Duration>>),
    Stop(Arc<Meeting>),
}

#[derive(Default)]
struct Roster {
    mailboxes: Vec<(Sender<Request>, Arc<Doorbell>)>,
    stopping: bool,
    running: usize,
    /// For each stage: how many of its instances are done, and whether that is all of them.
    done: Vec<(usize, bool)>,
}

/// Which kinds of backlog a thread has, or any thread has.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Congestion {
    pub edges: bool,
    pub ports: bool,
}

impl Congestion {
    fn bits(self) -> u64 {
        u64::from(self.edges) | u64::from(self.ports) << 32
    }
}

/// Alone on its cache line.
#[derive(Default)]
#[repr(align(128))]
struct Apart(AtomicU64);

pub struct Control {
    pub signals: Arc<Signals>,
    /// Goes up after each round of requests, so that a thread need not look at its channel.
    requests: AtomicU64,
    /// How many threads have each kind of backlog.
    congestion: Apart,
    /// A thread has ended out of turn, so no meeting can be complete.
    pub short_handed: AtomicBool,
    pub hurried: AtomicBool,
    roster: Mutex<Roster>,
    ended: Condvar,
}

impl Control {
    pub fn new(signals: Arc<Signals>, stages: usize) -> Self {
        Control {
            requests: AtomicU64::new(0),
            congestion: Apart::default(),
            short_handed: AtomicBool::new(false),
            hurried: AtomicBool::new(false),
            roster: Mutex::new(Roster { done: vec![(0, false); stages], ..Roster::default() }),
            ended: Condvar::new(),
            signals,
        }
    }

    fn roster(&self) -> MutexGuard<'_, Roster> {
        self.roster.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn open_roster(&self) -> Result<MutexGuard<'_, Roster>> {
        Some(self.roster())
            .filter(|roster| !roster.stopping)
            .ok_or(Error::new("the run", "it is ending"))
    }

    /// Adds the next thread, which has to call [`thread_ended`](Self::thread_ended).
    pub fn enrol(&self, bell: &Arc<Doorbell>) -> Result<Receiver<Request>> {
        let mut roster = self.open_roster()?;
        let (mailbox, requests) = mpsc::channel();
        roster.mailboxes.push((mailbox, Arc::clone(bell)));
        roster.running += 1;
        Ok(requests)
    }

    pub fn bells(&self) -> Vec<Arc<Doorbell>> {
        self.roster().mailboxes.iter().map(|(_, bell)| Arc::clone(bell)).collect()
    }

    /// Gives each thread the request for its index.
    pub fn post(&self, request: impl FnMut(usize) -> Request) -> Result<()> {
        self.post_to(&*self.open_roster()?, request);
        Ok(())
    }

    fn post_to(&self, roster: &Roster, mut request: impl FnMut(usize) -> Request) {
        for (thread, (mailbox, _)) in roster.mailboxes.iter().enumerate() {
            let _ = mailbox.send(request(thread));
        }
        self.requests.fetch_add(1, Release);
        roster.mailboxes.iter().for_each(|(_, bell)| bell.waker.wake());
    }

    /// Ends the run, without waiting long for outputs that are stuck.
    pub fn stop(&self) {
        self.hurried.store(true, Relaxed);
        self.conclude();
    }

    /// Ends the run because its input has ended.
    pub fn conclude(&self) {
        if let Ok(mut roster) = self.open_roster() {
            let meeting = Arc::new(Meeting::new(roster.mailboxes.len()));
            self.post_to(&roster, |_| Request::Stop(Arc::clone(&meeting)));
            roster.stopping = true;
        }
    }

    #[inline]
    pub fn requests(&self) -> u64 {
        self.requests.load(Acquire)
    }

    /// Notes a change in one thread's backlogs, and returns whether any thread has one.
    #[inline]
    pub fn congestion(&self, before: Congestion, now: Congestion) -> Congestion {
        if before != now {
            self.congestion.0.fetch_add(now.bits().wrapping_sub(before.bits()), Relaxed);
        }
        let all = self.congestion.0.load(Relaxed);
        Congestion { edges: all as u32 != 0, ports: all >> 32 != 0 }
    }

    /// Ends the run once a stage is done, and every stage without an input is too.
    pub fn instance_done(&self, layout: &Layout, node: usize, replicas: usize) {
        let over = {
            let done = &mut self.roster().done;
            done[node] = (done[node].0 + 1, done[node].0 + 1 >= replicas);
            let mut stages = layout.nodes.iter().zip(&*done);
            done.iter().any(|(_, all)| *all)
                && stages.all(|(node, (_, all))| *all || node.inputs > 0)
        };
        if over {
            self.conclude();
        }
    }

    pub fn thread_ended(&self, in_turn: bool) {
        if !in_turn {
            self.short_handed.store(true, Relaxed);
            self.stop();
        }
        self.roster().running -= 1;
        self.ended.notify_all();
    }

    /// Returns whether all threads have ended.
    pub fn wait(&self, timeout: Duration) -> bool {
        let waited = self.ended.wait_timeout_while(self.roster(), timeout, |all| all.running > 0);
        waited.unwrap_or_else(PoisonError::into_inner).0.running == 0
    }
}

/// The packets that `--count` still allows. A slice draws before it receives, so that the slices
/// together never take one too many.
pub struct Allowance {
    undrawn: AtomicU64,
    unused: AtomicU64,
    announced: AtomicBool,
}

impl Allowance {
    pub fn new(count: u64) -> Self {
        Allowance {
            undrawn: AtomicU64::new(count),
            unused: AtomicU64::new(count),
            announced: AtomicBool::new(false),
        }
    }

    pub fn draw(&self, most: usize) -> usize {
        let most = most as u64;
        let before =
            self.undrawn.fetch_update(Relaxed, Relaxed, |left| Some(left.saturating_sub(most)));
        before.unwrap_or(0).min(most) as usize
    }

    /// Gives back what was drawn and not used.
    pub fn settle(&self, drawn: usize, used: usize) {
        self.undrawn.fetch_add((drawn - used) as u64, Relaxed);
        self.unused.fetch_sub(used as u64, Relaxed);
    }

    /// Returns true once, to the worker that is to tell the slices that it is spent.
    pub fn announce(&self) -> bool {
        !self.announced.swap(true, Relaxed)
    }

    pub fn is_spent(&self) -> bool {
        self.unused.load(Relaxed) == 0
    }
}
