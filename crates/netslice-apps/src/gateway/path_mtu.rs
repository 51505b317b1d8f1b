//! What a path carries whole. Routes, ICMPv6 and the fragments that the peer gets tell of that.
//! Where all of them are silent, probes show it (RFC 8899).

use super::shared::{Noticed, Sign};
use netslice::Time;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

/// RFC 8201 §5.3.
const LASTS: Duration = Duration::from_secs(600);
const LEAST: usize = 1280;
const PROBES: u32 = 6;
const PROBE_GAP: Duration = Duration::from_millis(400);

#[derive(Default)]
pub struct PathMtu {
    /// With when it lapses.
    known: Option<(usize, Time)>,
    /// How many probes have had no answer, when the first of them went, and when the next is due.
    unanswered: u32,
    probing_since: Time,
    next_probe: Time,
}

impl PathMtu {
    pub fn get(&self) -> usize {
        self.known.map_or(usize::MAX, |(mtu, _)| mtu)
    }

    fn lower(&mut self, mtu: usize, now: Time) {
        if mtu.max(LEAST) < self.get() {
            self.known = Some((mtu.max(LEAST), now + LASTS));
        }
    }

    pub fn follow(&mut self, noticed: &Noticed, now: Time) {
        if self.known.is_some_and(|(_, lapses)| now >= lapses) {
            *self = PathMtu::default();
        }
        if let mtu @ 1.. = noticed.outbound_mtu.swap(0, Relaxed) {
            self.lower(mtu, now);
        }
    }

    /// `signs` are those that have come since the last call. Returns whether to send a probe.
    pub fn probe(&mut self, signs: u8, last_heard: Option<Time>, now: Time) -> bool {
        // Only a peer that is there can fail to answer. It is asked for a sign of life meanwhile.
        let has_failed =
            self.unanswered >= PROBES && last_heard > Some(self.probing_since + PROBE_GAP);
        if signs & Sign::PROBED != 0 || has_failed && now >= self.next_probe {
            if signs & Sign::PROBED == 0 {
                self.lower(LEAST, now);
            }
            self.unanswered = 0;
            self.next_probe = now + LASTS;
        }
        let is_due = now >= self.next_probe;
        if is_due {
            self.unanswered = self.unanswered % PROBES + 1;
            self.probing_since = if self.unanswered == 1 { now } else { self.probing_since };
            self.next_probe = now + PROBE_GAP;
        }
        is_due
    }
}
