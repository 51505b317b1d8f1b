//! The states that an IKE SA and a child SA go through, and when (§2.8).

use super::backoff::{Backoff, jitter};
use netslice::Time;
use std::time::Duration;

/// An SA ends this long after 110% of its rekey time.
const GRACE_PERIOD: Duration = Duration::from_secs(60);
/// How long the peer may take to delete an SA that it has replaced.
const REPLACED_TIMEOUT: Duration = Duration::from_secs(30);
/// How long a deleted SA still takes the packets that were on their way.
const LINGER: Duration = Duration::from_secs(5);
/// The pause after a rekey has been refused for now (§2.25), and after it has been refused for good.
pub const SHORT_PAUSE: Duration = Duration::from_secs(1);
pub const LONG_PAUSE: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum State {
    Active,
    /// It has a successor, and the peer is to delete it.
    Replaced,
    /// We are to delete it.
    Unwanted,
    /// We have sent the request to delete it.
    Deleting,
    Closed,
}

pub struct Lifetime {
    pub state: State,
    rekey_at: Time,
    retries: Backoff,
    /// When the present state times out.
    deadline: Time,
}

impl Lifetime {
    pub fn new(rekey_time: Duration, now: Time) -> Self {
        Lifetime {
            state: State::Active,
            rekey_at: now + (rekey_time - jitter(rekey_time / 10)),
            retries: Backoff::up_to(2 * SHORT_PAUSE),
            deadline: now + rekey_time.saturating_add(rekey_time / 10 + GRACE_PERIOD),
        }
    }

    pub fn is_active(&self) -> bool {
        self.state == State::Active
    }

    /// Whether both ends still have the SA.
    pub fn is_usable(&self) -> bool {
        matches!(self.state, State::Active | State::Replaced)
    }

    /// `is_worn` says that the SA has reached a limit other than time.
    pub fn is_rekey_due(&self, is_worn: bool, now: Time) -> bool {
        self.is_active() && self.retries.is_over(now) && (is_worn || now >= self.rekey_at)
    }

    /// Puts off the next rekey for `pause`. A short one hardly grows, since a busy peer may refuse many rekeys
    /// for now before the SA ends.
    pub fn pause(&mut self, pause: Duration, now: Time) {
        self.retries.pause(pause, now);
    }

    pub fn replace(&mut self, now: Time) {
        if self.is_active() {
            self.state = State::Replaced;
            self.deadline = now + REPLACED_TIMEOUT;
        }
    }

    pub fn give_up(&mut self) {
        if self.is_usable() {
            self.state = State::Unwanted;
        }
    }

    pub fn close(&mut self, now: Time) {
        if self.state != State::Closed {
            self.state = State::Closed;
            self.deadline = now + LINGER;
        }
    }

    /// Gives up an SA whose time is over, and returns whether it has done so.
    pub fn expire(&mut self, now: Time) -> bool {
        let has_expired = self.is_usable() && now >= self.deadline;
        if has_expired {
            self.give_up();
        }
        has_expired
    }

    pub fn can_be_forgotten(&self, now: Time) -> bool {
        self.state == State::Closed && now >= self.deadline
    }
}

/// The lower of the two nonces of an exchange. Of two rekeys that collide, the one with the lowest loses (§2.8.1).
#[derive(Clone, PartialEq, PartialOrd)]
pub struct LowestNonce(Vec<u8>);

impl LowestNonce {
    pub fn of([first, second]: [&[u8]; 2]) -> Self {
        LowestNonce(first.min(second).into())
    }
}
