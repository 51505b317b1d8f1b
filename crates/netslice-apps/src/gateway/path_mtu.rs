//! Path MTU discovery (PMTUD) for one tunnel.
//!
//! Routes, ICMPv6 and the peer's reports of fragments all lower the estimate. Probes detect a path
//! that drops long packets without any of those signals (RFC 8899).

use super::inner::LEAST_IPV6_MTU;
use super::shared::Observations;
use netslice::Time;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

/// How long a lowered estimate is kept (RFC 8201 §5.3).
const LIFETIME: Duration = Duration::from_secs(600);
/// This many unanswered probes show a black hole.
const MAX_PROBES: u32 = 6;
const PROBE_INTERVAL: Duration = Duration::from_millis(400);

#[derive(Clone, Copy)]
struct Estimate {
    mtu: usize,
    expires: Time,
}

#[derive(Default)]
pub struct PathMtu {
    estimate: Option<Estimate>,
    unanswered_probes: u32,
    /// When the first of the unanswered probes was sent.
    probing_since: Time,
    next_probe: Time,
}

impl PathMtu {
    /// The estimate, or `usize::MAX` while nothing has lowered it.
    pub fn get(&self) -> usize {
        self.estimate.map_or(usize::MAX, |estimate| estimate.mtu)
    }

    fn lower(&mut self, mtu: usize, now: Time) {
        let mtu = mtu.max(LEAST_IPV6_MTU);
        if mtu < self.get() {
            self.estimate = Some(Estimate { mtu, expires: now + LIFETIME });
        }
    }

    /// Ages the estimate, and applies what the slices have seen.
    pub fn update(&mut self, observed: &Observations, now: Time) {
        if self.estimate.is_some_and(|estimate| now >= estimate.expires) {
            *self = PathMtu::default();
        }
        let mtu = observed.outbound_mtu.swap(0, Relaxed);
        if mtu > 0 {
            self.lower(mtu, now);
        }
    }

    fn stop_probing(&mut self, now: Time) {
        self.unanswered_probes = 0;
        self.next_probe = now + LIFETIME;
    }

    /// Returns whether to send a probe now. `is_acknowledged` says whether the peer has
    /// acknowledged a probe since the last call.
    pub fn probe(&mut self, is_acknowledged: bool, last_heard: Option<Time>, now: Time) -> bool {
        // Lost probes count only if the peer answers the short packets that are sent with them.
        let is_peer_alive = last_heard > Some(self.probing_since + PROBE_INTERVAL);
        if is_acknowledged {
            self.stop_probing(now);
        } else if self.unanswered_probes >= MAX_PROBES && is_peer_alive && now >= self.next_probe {
            self.lower(LEAST_IPV6_MTU, now);
            self.stop_probing(now);
        }
        if now < self.next_probe {
            return false;
        }
        self.unanswered_probes = self.unanswered_probes % MAX_PROBES + 1;
        if self.unanswered_probes == 1 {
            self.probing_since = now;
        }
        self.next_probe = now + PROBE_INTERVAL;
        true
    }
}
