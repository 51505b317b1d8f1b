//! When to spin and when to sleep.
//!
//! Waking from sleep costs several microseconds, on the sender's CPU too. Spinning saves that only
//! if the next packet is near, and the last pause is the best guess at the next one.

use crate::Time;
use std::time::Duration;

const SPIN: Duration = Duration::from_micros(50);
/// After a pause longer than this, traffic is sparse and spinning would be wasted.
const SPARSE: Duration = Duration::from_micros(150);
/// Sleep ends this long before a timer, and the rest is spun, so that the timer is on time.
const EARLY: Duration = Duration::from_micros(30);

#[derive(Default)]
pub struct Pacer {
    idle_since: Option<Time>,
    dense: bool,
    unhurried: bool,
}

impl Pacer {
    pub fn new(unhurried: bool) -> Self {
        Pacer { unhurried, ..Pacer::default() }
    }

    #[inline]
    pub fn worked(&mut self, now: Time) {
        if let Some(since) = self.idle_since.take() {
            self.dense = now.since(since) < SPARSE && !self.unhurried;
        }
    }

    /// After a turn without work: until when to sleep, or `None` to spin.
    #[inline]
    pub fn idled(&mut self, now: Time, timer: Time) -> Option<Time> {
        let since = *self.idle_since.get_or_insert(now);
        match timer.since(now) {
            _ if self.dense && now.since(since) < SPIN => None,
            _ if timer == Time::NEVER => Some(timer),
            ahead => ahead.checked_sub(EARLY).map(|asleep| now + asleep),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The share of time spent spinning with a packet every `gap` microseconds.
    fn spinning(gap: u64) -> f64 {
        let mut pacer = Pacer::default();
        let mut spun = 0;
        let at = |micros| Time::from_nanos(micros * 1000);
        for packet in 0..1000 {
            pacer.worked(at(packet * gap));
            let turns = packet * gap..(packet + 1) * gap;
            spun += turns.take_while(|&now| pacer.idled(at(now), Time::NEVER).is_none()).count();
        }
        spun as f64 / (1000 * gap) as f64
    }

    #[test]
    fn it_spins_through_dense_traffic_and_sleeps_through_sparse() {
        assert!(spinning(20) > 0.99);
        assert!((0.49..=0.5).contains(&spinning(100)));
        assert_eq!(spinning(1000), 0.0);
    }

    #[test]
    fn it_wakes_before_a_timer_and_spins_the_rest() {
        let mut pacer = Pacer::default();
        let timer = Time::from_nanos(1_000_000);
        assert_eq!(pacer.idled(Time::default(), timer), Some(Time::from_nanos(970_000)));
        assert_eq!(pacer.idled(Time::from_nanos(980_000), timer), None);
    }
}
