//! When to spin and when to sleep.
//!
//! Waking from sleep costs several microseconds, on the sender's CPU too. Spinning saves that only
//! if the next packet is near, and the last pause is the best guess at the next one.

use crate::{Needs, Options, Time};
use std::time::Duration;

/// How long to busy-poll after the last frame of dense traffic.
const SPIN: Duration = Duration::from_micros(50);
/// After a pause longer than this, traffic is sparse and spinning would be wasted.
const SPARSE: Duration = Duration::from_micros(150);
/// Sleep ends this long before a timer, and the rest is spun, so that the timer is on time.
const EARLY: Duration = Duration::from_micros(30);

/// A slice that never sleeps still does this often what a sleep would, such as flushing its captures.
const CHORES_PERIOD: Duration = Duration::from_millis(1);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Spinning {
    Never,
    #[default]
    WhenDense,
    Always,
}

impl Spinning {
    pub fn of_slice(options: &Options, needs: &Needs) -> Self {
        if options.spin { Spinning::Always } else { Self::of_worker(needs) }
    }

    pub fn of_worker(needs: &Needs) -> Self {
        if needs.unhurried { Spinning::Never } else { Spinning::WhenDense }
    }
}

#[derive(Default)]
pub struct IdlePolicy {
    idle_since: Option<Time>,
    /// Whether the last pause was short, so that spinning is worth it.
    traffic_is_dense: bool,
    spinning: Spinning,
    next_chores: Time,
}

impl IdlePolicy {
    pub fn new(spinning: Spinning) -> Self {
        IdlePolicy { spinning, ..IdlePolicy::default() }
    }

    /// Call after a turn in which frames moved.
    #[inline]
    pub fn on_work(&mut self, now: Time) {
        if let Some(since) = self.idle_since.take() {
            self.traffic_is_dense = now.since(since) < SPARSE && self.spinning != Spinning::Never;
        }
    }

    /// Call after a turn without work. Returns until when to sleep, or `None` to spin.
    #[inline]
    pub fn sleep_until(&mut self, now: Time, timer: Time) -> Option<Time> {
        if self.spinning == Spinning::Always {
            let are_chores_due = now >= self.next_chores;
            if are_chores_due {
                self.next_chores = now + CHORES_PERIOD;
            }
            return are_chores_due.then_some(now);
        }
        let idle_since = *self.idle_since.get_or_insert(now);
        if self.traffic_is_dense && now.since(idle_since) < SPIN {
            return None;
        }
        if timer == Time::NEVER {
            return Some(timer);
        }
        let sleep = timer.since(now).checked_sub(EARLY)?;
        Some(now + sleep)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The share of time spent spinning with a packet every `gap` microseconds.
    fn spinning(gap: u64) -> f64 {
        let mut policy = IdlePolicy::default();
        let mut spun = 0;
        let at = |micros| Time::from_nanos(micros * 1000);
        for packet in 0..1000 {
            policy.on_work(at(packet * gap));
            let turns = packet * gap..(packet + 1) * gap;
            spun +=
                turns.take_while(|&now| policy.sleep_until(at(now), Time::NEVER).is_none()).count();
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
    fn when_told_to_spin_it_never_waits() {
        let mut policy = IdlePolicy::new(Spinning::Always);
        let turns = (0..10_000).map(|micros| Time::from_nanos(micros * 1000));
        let sleeps: Vec<_> = turns
            .filter_map(|now| Some(policy.sleep_until(now, Time::NEVER)?.since(now)))
            .collect();
        assert_eq!(sleeps, [Duration::ZERO; 10]);
    }

    #[test]
    fn it_wakes_before_a_timer_and_spins_the_rest() {
        let mut policy = IdlePolicy::default();
        let timer = Time::from_nanos(1_000_000);
        assert_eq!(policy.sleep_until(Time::default(), timer), Some(Time::from_nanos(970_000)));
        assert_eq!(policy.sleep_until(Time::from_nanos(980_000), timer), None);
    }
}
