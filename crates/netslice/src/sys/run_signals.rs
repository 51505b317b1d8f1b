//! How any thread wakes the threads of a run, or ends the run with a failure.

use super::waker::Waker;
use crate::Error;
use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

#[derive(Debug)]
pub struct RunSignals {
    /// The waker of each slice.
    pub wakers: Vec<Arc<Waker>>,
    /// The wakers of the threads that have no queues. A remap may add some.
    worker_wakers: Mutex<Vec<Arc<Waker>>>,
    /// The first failure, which is the one that is reported.
    pub failure: OnceLock<Error>,
    /// How many slices have not begun to close their queues.
    pub open_slices: AtomicUsize,
}

impl RunSignals {
    pub fn new(slices: usize) -> std::io::Result<Self> {
        let wakers = (0..slices).map(|_| Waker::new().map(Arc::new)).collect::<Result<_, _>>()?;
        Ok(RunSignals {
            wakers,
            worker_wakers: Mutex::default(),
            failure: OnceLock::new(),
            open_slices: AtomicUsize::new(slices),
        })
    }

    pub fn add_worker(&self, waker: &Arc<Waker>) {
        let mut workers = self.worker_wakers.lock().unwrap_or_else(PoisonError::into_inner);
        workers.push(Arc::clone(waker));
    }

    pub fn wake_all(&self) {
        let workers = self.worker_wakers.lock().unwrap_or_else(PoisonError::into_inner);
        for waker in self.wakers.iter().chain(&*workers) {
            waker.wake();
        }
    }

    /// Ends the run.
    pub fn fail(&self, error: Error) {
        let _ = self.failure.set(error);
        self.wake_all();
    }

    #[inline]
    pub fn has_failed(&self) -> bool {
        self.failure.get().is_some()
    }
}
