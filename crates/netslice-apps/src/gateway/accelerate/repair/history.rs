//! The packets that one sequence space has sent, and that may still be needed for a repair.

use super::WINDOW;
use super::store::{PacketStore, Stored};
use crate::gateway::accelerate::format::{self, Acknowledgement};
use netslice::Time;
use std::ops::Range;
use std::time::Duration;

/// The first sequence number. It is far from zero, so that counting back from it cannot underflow.
pub const FIRST: u64 = 1 << 32;
/// A resent packet counts as lost again once one that left this many microseconds later has arrived.
const REORDERING_MICROS: i64 = 1000;
/// A report is read no further than this many packets that may still arrive, which bounds its cost.
const MAX_UNDER_WAY: usize = 4096;

#[derive(Clone, Copy, Default)]
struct Sent {
    stored: Stored,
    traffic_class: u8,
    /// How often it has been resent.
    resends: u8,
    /// The wire timestamps of its first and its last departure.
    first_clock: u32,
    last_clock: u32,
}

/// A packet that the receiver has asked for.
pub struct Missing<'history> {
    pub number: u32,
    pub bytes: &'history [u8],
    pub traffic_class: u8,
    /// Whether it has been resent before.
    pub is_lost_again: bool,
}

/// A ring of the packets with the sequence numbers from `oldest` to before `next`.
pub struct History {
    ring: Box<[Sent]>,
    store: PacketStore,
    oldest: u64,
    next: u64,
    /// The receiver needs no packet before this one.
    acknowledged: u64,
}

impl History {
    pub fn new() -> Self {
        History {
            ring: vec![Sent::default(); WINDOW as usize].into(),
            store: PacketStore::new(),
            oldest: FIRST,
            next: FIRST,
            acknowledged: FIRST,
        }
    }

    #[inline]
    fn sent(&self, number: u64) -> &Sent {
        &self.ring[(number % WINDOW) as usize]
    }

    /// The sequence numbers of the packets that are kept. It ends at the next packet's.
    #[inline]
    pub fn kept(&self) -> Range<u64> {
        self.oldest..self.next
    }

    /// Those of the kept packets that are not waiting for their departure time any more.
    pub fn departed(&self, now: Time) -> Range<u64> {
        let now = format::clock(now);
        let has_left =
            |&number: &u64| format::micros_between(self.sent(number).first_clock, now) >= 0;
        self.oldest..self.kept().rfind(has_left).map_or(self.oldest, |last| last + 1)
    }

    /// Whether any packet that is kept has not been acknowledged.
    pub fn has_unacknowledged(&self) -> bool {
        self.oldest.max(self.acknowledged) < self.next
    }

    /// The bytes of a packet, which must be one of those [kept](Self::kept).
    #[inline]
    pub fn packet(&self, number: u64) -> &[u8] {
        self.store.get(self.sent(number).stored)
    }

    /// Keeps a packet that leaves at `time`. At the limit, the oldest ones make room for it.
    #[inline]
    pub fn push(&mut self, packet: &[u8], traffic_class: u8, time: Time) {
        while self.oldest < self.next && (self.store.is_full() || self.next - self.oldest == WINDOW)
        {
            self.pop();
        }
        let Some(stored) = self.store.put(packet) else { return self.skip() };
        let clock = format::clock(time);
        self.ring[(self.next % WINDOW) as usize] =
            Sent { stored, traffic_class, resends: 0, first_clock: clock, last_clock: clock };
        self.next += 1;
    }

    /// Uses up a sequence number for a packet that is not kept, and forgets all earlier ones.
    #[inline]
    pub fn skip(&mut self) {
        while self.oldest < self.next {
            self.pop();
        }
        self.next += 1;
        self.oldest = self.next;
    }

    #[inline]
    fn pop(&mut self) {
        self.store.free(self.sent(self.oldest).stored);
        self.oldest += 1;
    }

    /// Forgets the packets before `limit` that are acknowledged, or that left `lifetime` ago.
    #[inline]
    pub fn expire(&mut self, limit: u64, lifetime: Duration, now: Time) {
        let lifetime = lifetime.as_micros() as i64;
        let now = format::clock(now);
        while self.oldest < limit.min(self.next) {
            let age = format::micros_between(self.sent(self.oldest).first_clock, now);
            if self.oldest >= self.acknowledged && age < lifetime && lifetime > 0 {
                return;
            }
            self.pop();
        }
    }

    /// Applies an acknowledgement, and calls `resend` for each packet that is lost. That returns
    /// when the packet leaves, or `None` to resend no more for now.
    ///
    /// Returns whether the receiver waits for a packet that is no longer kept.
    pub fn acknowledge(
        &mut self,
        acknowledgement: &Acknowledgement<'_>,
        mut resend: impl FnMut(Missing<'_>) -> Option<Time>,
    ) -> bool {
        // A report from beyond the last packet is wrong, and counts as far behind.
        let behind = (self.next as u32).wrapping_sub(acknowledgement.next);
        let start = self.next - u64::from(behind);
        self.acknowledged = self.acknowledged.max(start);
        let mut is_waiting_in_vain = false;
        let mut under_way = 0;
        // Gaps are in order, so each packet is looked at once, whatever the peer sends.
        let mut first = self.oldest.max(self.acknowledged);
        for gap in acknowledgement.missing() {
            is_waiting_in_vain |= (self.acknowledged..self.oldest).contains(&(start + gap.start));
            let end = self.next.min(start + gap.end);
            for number in first.max(start + gap.start)..end {
                let sent = &mut self.ring[(number % WINDOW) as usize];
                let is_lost_again = sent.resends > 0;
                let overtaken_by =
                    format::micros_between(sent.last_clock, acknowledgement.newest_clock);
                if overtaken_by < if is_lost_again { REORDERING_MICROS } else { 0 } {
                    under_way += 1;
                    if under_way == MAX_UNDER_WAY {
                        return is_waiting_in_vain;
                    }
                    continue;
                }
                let bytes = self.store.get(sent.stored);
                let traffic_class = sent.traffic_class;
                let missing =
                    Missing { number: number as u32, bytes, traffic_class, is_lost_again };
                let Some(time) = resend(missing) else { return is_waiting_in_vain };
                sent.last_clock = format::clock(time);
                sent.resends = sent.resends.saturating_add(1);
            }
            first = first.max(end);
        }
        is_waiting_in_vain
    }
}
