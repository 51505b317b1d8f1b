//! What the slices' threads share with the thread that started them.

use crate::slice::Signals;
use crate::{Account, PortCounts, Result};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::mpsc::Sender;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;

/// Served by a slice between two turns.
pub enum Request {
    Counts(Sender<(Account, Vec<PortCounts>)>),
    Command(Vec<String>, Sender<Result<String>>),
}

pub struct Control {
    pub signals: Arc<Signals>,
    stopping: AtomicBool,
    /// Goes up after each round of requests, so that a slice need not look at its channel.
    requests: AtomicU64,
    /// Slices whose stage has not said that it is done.
    working: AtomicUsize,
    running: Mutex<usize>,
    ended: Condvar,
}

impl Control {
    pub fn new(signals: Arc<Signals>) -> Self {
        Control {
            stopping: AtomicBool::new(false),
            requests: AtomicU64::new(0),
            working: AtomicUsize::new(signals.wakers.len()),
            running: Mutex::new(signals.wakers.len()),
            ended: Condvar::new(),
            signals,
        }
    }

    pub fn stop(&self) {
        if !self.stopping.swap(true, Relaxed) {
            self.signals.wake_all();
        }
    }

    #[inline]
    pub fn is_stopping(&self) -> bool {
        self.stopping.load(Relaxed)
    }

    pub fn announce_requests(&self) {
        self.requests.fetch_add(1, Release);
        self.signals.wake_all();
    }

    #[inline]
    pub fn requests(&self) -> u64 {
        self.requests.load(Acquire)
    }

    pub fn stage_done(&self) {
        if self.working.fetch_sub(1, AcqRel) == 1 {
            self.stop();
        }
    }

    pub fn thread_ended(&self) {
        *self.running.lock().unwrap_or_else(PoisonError::into_inner) -= 1;
        self.ended.notify_all();
    }

    /// Returns whether all threads have ended.
    pub fn wait(&self, timeout: Duration) -> bool {
        let running = self.running.lock().unwrap_or_else(PoisonError::into_inner);
        let waited = self.ended.wait_timeout_while(running, timeout, |running| *running > 0);
        *waited.unwrap_or_else(PoisonError::into_inner).0 == 0
    }
}

/// The packets that `--count` still allows. A slice draws before it receives, so that the slices
/// together never take one too many.
pub struct Allowance {
    undrawn: AtomicU64,
    unused: AtomicU64,
}

impl Allowance {
    pub fn new(count: u64) -> Self {
        Allowance { undrawn: AtomicU64::new(count), unused: AtomicU64::new(count) }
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

    pub fn is_spent(&self) -> bool {
        self.unused.load(Relaxed) == 0
    }
}
