//! Pauses that double while an operation keeps failing (§2.4).

use crate::gateway::ike::keys::random_number;
use netslice::Time;
use std::time::Duration;

/// A random part of `whole`, which keeps two ends from acting at the same time (§2.8.1).
pub fn jitter(whole: Duration) -> Duration {
    whole / 1000 * (random_number().unwrap_or(0) % 1000) as u32
}

pub struct Backoff {
    longest: Duration,
    /// The length of the last pause, before its jitter.
    last: Duration,
    until: Time,
}

impl Backoff {
    pub fn up_to(longest: Duration) -> Self {
        Backoff { longest, last: Duration::ZERO, until: Time::default() }
    }

    pub fn is_over(&self, now: Time) -> bool {
        now >= self.until
    }

    /// Pauses for `first`, or for twice the last pause if that was recent. Jitter takes up to half off.
    pub fn pause(&mut self, first: Duration, now: Time) {
        // Failures during a pause have the same cause as the one before it.
        if !self.is_over(now) {
            return;
        }
        let is_repeat = now.since(self.until) < self.longest;
        let doubled = if is_repeat { self.longest.min(self.last * 2) } else { Duration::ZERO };
        self.last = first.max(doubled);
        self.until = now + (self.last - jitter(self.last / 2));
    }

    /// Forgets the failures so far, and ends the present pause.
    pub fn reset(&mut self) {
        *self = Self::up_to(self.longest);
    }
}
