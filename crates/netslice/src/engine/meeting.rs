//! Finding out that no frame is left between the threads, once the ports have been paused.
//!
//! A thread with nothing to do says so, with how many more entries it has put into rings than it
//! has taken out. It takes that back before it touches a ring again. So when all have said so and
//! the numbers add up to zero, every ring is empty.

use std::sync::{Mutex, MutexGuard, PoisonError};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Progress {
    Going,
    Over,
    CalledOff,
}

struct State {
    /// A meeting has several rounds, one after the other.
    round: usize,
    called_off: bool,
    balances: Vec<Option<i64>>,
}

pub struct Meeting(Mutex<State>);

impl Meeting {
    pub fn new(threads: usize) -> Self {
        Meeting(Mutex::new(State { round: 0, called_off: false, balances: vec![None; threads] }))
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Says that `thread` is at rest with this `balance`, or with `None` that it is about to work.
    pub fn report(&self, round: usize, thread: usize, balance: Option<i64>) -> Progress {
        let mut state = self.state();
        if state.round == round && !state.called_off {
            state.balances[thread] = balance;
            if state.balances.iter().copied().sum::<Option<i64>>() == Some(0) {
                state.round += 1;
                state.balances.fill(None);
            }
        }
        match (state.round > round, state.called_off) {
            (true, _) => Progress::Over,
            (_, true) => Progress::CalledOff,
            _ => Progress::Going,
        }
    }

    /// Ends the meeting for all, unless `round` is over.
    pub fn call_off(&self, round: usize) {
        let mut state = self.state();
        state.called_off |= state.round == round;
    }
}

#[cfg(test)]
mod tests {
    use super::Progress::*;
    use super::*;

    #[test]
    fn a_round_ends_only_when_all_rest_and_nothing_is_under_way() {
        let meeting = Meeting::new(2);
        assert_eq!(meeting.report(0, 0, Some(0)), Going);
        assert_eq!(meeting.report(0, 1, Some(1)), Going);
        assert_eq!(meeting.report(0, 0, None), Going);
        assert_eq!(meeting.report(0, 0, Some(-1)), Over);
        meeting.call_off(0);
        assert_eq!(meeting.report(1, 0, Some(-1)), Going);
        meeting.call_off(1);
        assert_eq!(meeting.report(0, 1, None), Over);
        assert_eq!(meeting.report(1, 1, Some(1)), CalledOff);
    }
}
