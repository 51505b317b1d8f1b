//! An end that has restarted with a clock that went back, or without its state file.
//!
//! Its peer takes its stamps or its sequence numbers for replays. So the peer tells it the highest
//! that it has had, and it goes on from there. Skipping ahead is always safe, so a replay of either
//! message does no harm. Anybody can replay or forge the packets that show such a fault, so they never
//! change a tunnel's state.

use super::{Peer, Turn};
use crate::gateway::Path;
use crate::gateway::shared::{Outgoing, Sign, lock};
use netslice::Time;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

/// Between two notices to the peer. Whoever replays old packets gets no more than these.
const NOTICE_GAP: Duration = Duration::from_millis(500);
/// Stale numbers within this time of a fresh one are duplicates that the path has made.
const DUPLICATES: Duration = Duration::from_secs(1);
/// A tunnel has trouble for this long after a stale number, unless a fresh one comes.
const STALE_LASTS: Duration = Duration::from_secs(60);
/// Between two searches for an extended number, which a forged packet can cause too.
const SEARCH_GAP: Duration = Duration::from_millis(500);
/// Bad ICVs are trouble once they have come for this long, with no authentic packet among them.
const BAD_ICVS_SUSTAINED: Duration = Duration::from_secs(3);
/// A pause of this length ends a run of them.
const BAD_ICVS_PAUSE: Duration = Duration::from_secs(10);
const NOTE_LASTS: Duration = Duration::from_secs(600);

const OUR_CLOCK: &str = "our clock has gone back since an earlier handshake";
const PEERS_CLOCK: &str = "the peer's clock has gone back, or an old handshake was replayed";
const OUR_NUMBERS: &str =
    "our state file was deleted or is an old copy, so sequence numbers were used twice";
const PEERS_NUMBERS: &str =
    "the peer's state file was deleted or is an old copy, or old packets were replayed";
const BAD_ICVS: &str = "all that comes fails its integrity check (bad_icv): the ends differ in \
    auth_key or extended, a state file was lost, or the packets are forged";

#[derive(Default)]
pub struct Recovery {
    next_notice: Time,
    /// When the last stale number came, unless a fresh one has come since.
    stale_at: Option<Time>,
    next_search: Time,
    /// When the first and the last of a run of bad ICVs came.
    bad_icvs: Option<(Time, Time)>,
    note: Option<(&'static str, Time)>,
}

impl Recovery {
    pub fn trouble(&self) -> Option<&'static str> {
        if self.stale_at.is_some() {
            return Some(PEERS_NUMBERS);
        }
        let (first, last) = self.bad_icvs?;
        (last.since(first) >= BAD_ICVS_SUSTAINED).then_some(BAD_ICVS)
    }

    pub fn note(&self, now: Time) -> Option<&'static str> {
        let (note, since) = self.note?;
        let is_current = now.since(since) < NOTE_LASTS && self.trouble() != Some(note);
        is_current.then_some(note)
    }
}

impl Peer {
    /// Tells the peer that its initiation had too low a stamp.
    pub fn refuse_stamp(&mut self, path: Path, stamp: u64, turn: &mut Turn<'_>) {
        let Some(gate) = &self.gate else { return };
        turn.outgoing.push(Outgoing::Datagram(path, gate.stale_notice(stamp)));
        self.recovery.next_notice = turn.now + NOTICE_GAP;
        self.recovery.note = Some((PEERS_CLOCK, turn.now));
    }

    /// Has the next initiation come at once, with a higher stamp than this.
    pub(super) fn skip_stamps(&mut self, stamp: u64, turn: &Turn<'_>) {
        self.last_stamp = self.last_stamp.max(stamp);
        self.next_try = turn.now;
        self.recovery.note = Some((OUR_CLOCK, turn.now));
    }

    pub(super) fn recover(&mut self, turn: &mut Turn<'_>) {
        self.follow_bad_icvs(turn.now);
        if self.gate.is_some() {
            self.noticed.takes_stale_stamp.store(turn.now >= self.recovery.next_notice, Relaxed);
        } else {
            self.refuse_numbers(turn);
            self.skip_numbers(turn);
            self.allow_search(turn.now);
        }
    }

    fn has_fresh_packets(&self, now: Time) -> bool {
        self.last_heard.is_some_and(|heard| now.since(heard) < DUPLICATES)
    }

    fn follow_bad_icvs(&mut self, now: Time) {
        let has_fresh = self.has_fresh_packets(now);
        let run = &mut self.recovery.bad_icvs;
        if self.noticed.bad_icv.swap(false, Relaxed) {
            let first = run.map_or(now, |(first, _)| first);
            *run = Some((first, now));
        }
        run.take_if(|(_, last)| has_fresh || now.since(*last) >= BAD_ICVS_PAUSE);
    }

    fn allow_search(&mut self, now: Time) {
        if now >= self.recovery.next_search {
            self.recovery.next_search = now + SEARCH_GAP;
            self.noticed.may_search_number.store(!self.has_fresh_packets(now), Relaxed);
        }
    }

    fn refuse_numbers(&mut self, turn: &mut Turn<'_>) {
        let now = turn.now;
        let has_stale = self.noticed.stale_number.swap(false, Relaxed);
        let has_fresh = self.has_fresh_packets(now);
        self.recovery.stale_at.take_if(|stale| has_fresh || now.since(*stale) >= STALE_LASTS);
        if !has_stale || has_fresh {
            return;
        }
        self.recovery.stale_at = Some(now);
        self.recovery.note = Some((PEERS_NUMBERS, now));
        if now >= self.recovery.next_notice {
            self.recovery.next_notice = now + NOTICE_GAP;
            let lanes = self.sessions().flat_map(|session| &session.inbound);
            let received = lanes.map(|lane| lane.number.load(Relaxed)).max().unwrap_or(0);
            let sign = Sign { flags: Sign::STALE, mtu: 0, received };
            turn.outgoing.push(Outgoing::Sign(self.mark, sign));
        }
    }

    fn skip_numbers(&mut self, turn: &mut Turn<'_>) {
        let number @ 1.. = self.noticed.peer_received.swap(0, Relaxed) else { return };
        let Some(lane) = self.sessions().next().and_then(|session| session.outbound.first()) else {
            return;
        };
        let mut sa = lock(&lane.sa);
        let was_behind = sa.sent() < number;
        sa.skip_to(number);
        lane.number.store(sa.sent(), Relaxed);
        drop(sa);
        if was_behind {
            self.recovery.note = Some((OUR_NUMBERS, turn.now));
        } else {
            // The packets were replays. A fresh one shows the peer that all is well.
            self.send_sign(0, 0, turn);
        }
    }
}
