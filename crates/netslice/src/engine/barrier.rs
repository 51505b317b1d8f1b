//! Finding out that no frame is left between the threads, once the ports are no longer read.
//!
//! A thread with nothing to do reports its *ring balance*: how many more entries it has put into
//! rings than it has taken out. It withdraws that before it touches a ring again. So when all have
//! reported and the balances add up to zero, every ring is empty.

use super::worker::{Step, Worker};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

/// A thread yields for this long while it waits for the others, and then sleeps between tries.
const YIELD_TIME: Duration = Duration::from_millis(1);
const SLEEP_TIME: Duration = Duration::from_micros(50);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Round {
    Open,
    Complete,
    Cancelled,
}

struct State {
    /// A barrier has several rounds, one after the other.
    round: usize,
    is_cancelled: bool,
    /// By thread. `None` is for one that is still working.
    balances: Vec<Option<i64>>,
}

pub struct QuiescenceBarrier(Mutex<State>);

impl QuiescenceBarrier {
    pub fn new(threads: usize) -> Self {
        Self(Mutex::new(State { round: 0, is_cancelled: false, balances: vec![None; threads] }))
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Says that `thread` is idle with this ring `balance`, or with `None` that it is about to work.
    fn report(&self, round: usize, thread: usize, balance: Option<i64>) -> Round {
        let mut state = self.state();
        if state.round == round && !state.is_cancelled {
            state.balances[thread] = balance;
            if state.balances.iter().copied().sum::<Option<i64>>() == Some(0) {
                state.round += 1;
                state.balances.fill(None);
            }
        }
        if state.round > round {
            Round::Complete
        } else if state.is_cancelled {
            Round::Cancelled
        } else {
            Round::Open
        }
    }

    /// Cancels this round and all later ones for every thread, unless it is complete.
    pub fn cancel(&self, round: usize) {
        let mut state = self.state();
        state.is_cancelled |= state.round == round;
    }
}

/// What a worker found in one step towards quiescence.
pub enum Drain {
    /// The round is still open, and this is how the step went.
    Open(Step),
    Complete,
    Cancelled,
}

impl Worker {
    /// Reports to the barrier, and moves frames on while the round is open. With `with_tx`, frames
    /// that wait for a port count as work too.
    pub fn drain(&mut self, barrier: &QuiescenceBarrier, round: usize, with_tx: bool) -> Drain {
        if self.coordinator.worker_died() {
            barrier.cancel(round);
        }
        let has_work = self.dispatcher.has_work() || (with_tx && self.io.is_transmitting());
        let balance = if has_work { None } else { Some(self.dispatcher.steering.ring_balance()) };
        let now = self.io.cx.now;
        match barrier.report(round, self.thread, balance) {
            Round::Open => {}
            Round::Cancelled => return Drain::Cancelled,
            Round::Complete => {
                self.io.last_moved = now;
                return Drain::Complete;
            }
        }
        // A thread that has reported a balance must not touch its rings.
        let moved = if has_work { self.forward_pending() } else { self.io.transmit() };
        if moved {
            self.io.last_moved = now;
            return Drain::Open(Step::Busy);
        }
        let pause =
            if now.since(self.io.last_moved) < YIELD_TIME { Duration::ZERO } else { SLEEP_TIME };
        Drain::Open(Step::Blocked(pause))
    }
}

#[cfg(test)]
mod tests {
    use super::Round::*;
    use super::*;

    #[test]
    fn a_round_ends_only_when_all_are_idle_and_the_rings_are_empty() {
        let barrier = QuiescenceBarrier::new(2);
        assert_eq!(barrier.report(0, 0, Some(0)), Open);
        assert_eq!(barrier.report(0, 1, Some(1)), Open);
        assert_eq!(barrier.report(0, 0, None), Open);
        assert_eq!(barrier.report(0, 0, Some(-1)), Complete);
        barrier.cancel(0);
        assert_eq!(barrier.report(1, 0, Some(-1)), Open);
        barrier.cancel(1);
        assert_eq!(barrier.report(0, 1, None), Complete);
        assert_eq!(barrier.report(1, 1, Some(1)), Cancelled);
    }
}
