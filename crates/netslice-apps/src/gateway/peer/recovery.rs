//! Resynchronisation after one end has restarted with an earlier clock, or without its state file.
//!
//! Its peer then rejects its handshake timestamps or its sequence numbers as replays. So the peer
//! reports the highest value that it has seen, and the restarted end continues from there. Skipping
//! ahead is always safe, so a replay of that report does no harm. Anybody can replay or forge the
//! packets that suggest such a fault, so they never change a tunnel's state.

use super::{Peer, PollContext};
use crate::gateway::Path;
use crate::gateway::messages::{Notification, Outgoing};
use crate::gateway::shared::lock;
use netslice::Time;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

/// The least time between two notices to the peer, which bounds what replayed packets can provoke.
const NOTICE_INTERVAL: Duration = Duration::from_millis(500);
/// A stale sequence number within this time of a fresh one counts as a duplicate made by the path.
const DUPLICATE_WINDOW: Duration = Duration::from_secs(1);
/// A stale sequence number counts as trouble for this long, unless a fresh one arrives.
const STALE_TIMEOUT: Duration = Duration::from_secs(60);
/// The least time between two searches for an extended sequence number, since forged packets can
/// trigger them.
const SEARCH_INTERVAL: Duration = Duration::from_millis(500);
/// Bad ICVs count as trouble after this long without an authentic packet among them.
const BAD_ICVS_SUSTAINED: Duration = Duration::from_secs(3);
/// A pause of this length ends a run of bad ICVs.
const BAD_ICVS_PAUSE: Duration = Duration::from_secs(10);
/// How long the status mentions a fault that has been worked around.
const NOTE_LIFETIME: Duration = Duration::from_secs(600);

const OUR_CLOCK: &str = "our clock has gone back since an earlier handshake";
const PEERS_CLOCK: &str = "the peer's clock has gone back, or an old handshake was replayed";
const OUR_NUMBERS: &str =
    "our state file was deleted or is an old copy, so sequence numbers were used twice";
const PEERS_NUMBERS: &str =
    "the peer's state file was deleted or is an old copy, or old packets were replayed";
const BAD_ICVS: &str = "all that comes fails its integrity check (bad_icv): the ends differ in \
    auth_key or extended, a state file was lost, or the packets are forged";

/// The recent signs that one end has lost its state.
#[derive(Default)]
pub struct Recovery {
    next_notice: Time,
    /// When the last stale number came, unless a fresh one has come since.
    stale_at: Option<Time>,
    next_search: Time,
    /// When the first and the last of a run of bad ICVs came.
    bad_icvs: Option<(Time, Time)>,
    /// The last fault that was worked around, and when.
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
        let is_current = now.since(since) < NOTE_LIFETIME && self.trouble() != Some(note);
        is_current.then_some(note)
    }
}

impl Peer {
    /// Tells the peer that its initiation's timestamp was too low.
    pub fn refuse_stamp(&mut self, path: Path, stamp: u64, context: &mut PollContext<'_>) {
        let Some(authenticator) = &self.authenticator else { return };
        context.outgoing.push(Outgoing::Datagram(path, authenticator.stale_notice(stamp)));
        self.recovery.next_notice = context.now + NOTICE_INTERVAL;
        self.recovery.note = Some((PEERS_CLOCK, context.now));
    }

    /// Makes the next initiation go out at once, with a timestamp above `stamp`.
    pub(super) fn skip_stamps(&mut self, stamp: u64, context: &PollContext<'_>) {
        self.last_stamp = self.last_stamp.max(stamp);
        self.next_attempt = context.now;
        self.recovery.note = Some((OUR_CLOCK, context.now));
    }

    pub(super) fn recover(&mut self, context: &mut PollContext<'_>) {
        self.track_bad_icvs(context.now);
        if self.is_manual() {
            self.report_stale_numbers(context);
            self.skip_numbers(context);
            self.allow_search(context.now);
        } else {
            self.observed
                .takes_stale_stamp
                .store(context.now >= self.recovery.next_notice, Relaxed);
        }
    }

    fn has_fresh_packets(&self, now: Time) -> bool {
        self.last_heard.is_some_and(|heard| now.since(heard) < DUPLICATE_WINDOW)
    }

    fn track_bad_icvs(&mut self, now: Time) {
        let has_fresh = self.has_fresh_packets(now);
        let run = &mut self.recovery.bad_icvs;
        if self.observed.bad_icv.swap(false, Relaxed) {
            let first = run.map_or(now, |(first, _)| first);
            *run = Some((first, now));
        }
        run.take_if(|(_, last)| has_fresh || now.since(*last) >= BAD_ICVS_PAUSE);
    }

    /// Lets a slice do one search for a sequence number's high half, if nothing authentic is
    /// arriving.
    fn allow_search(&mut self, now: Time) {
        if now >= self.recovery.next_search {
            self.recovery.next_search = now + SEARCH_INTERVAL;
            self.observed.may_search_number.store(!self.has_fresh_packets(now), Relaxed);
        }
    }

    /// Tells a peer that sends only stale sequence numbers which is the highest that we have
    /// accepted.
    fn report_stale_numbers(&mut self, context: &mut PollContext<'_>) {
        let now = context.now;
        let has_stale = self.observed.stale_number.swap(false, Relaxed);
        let has_fresh = self.has_fresh_packets(now);
        self.recovery.stale_at.take_if(|stale| has_fresh || now.since(*stale) >= STALE_TIMEOUT);
        if !has_stale || has_fresh {
            return;
        }
        self.recovery.stale_at = Some(now);
        self.recovery.note = Some((PEERS_NUMBERS, now));
        if now >= self.recovery.next_notice {
            self.recovery.next_notice = now + NOTICE_INTERVAL;
            let slots = self.sessions().flat_map(|session| &session.inbound);
            let received = slots.map(|slot| slot.number.load(Relaxed)).max().unwrap_or(0);
            let notification =
                Notification { flags: Notification::STALE_SEQUENCE, mtu: 0, received };
            context.outgoing.push(Outgoing::Notification(self.mark, notification));
        }
    }

    /// Advances our sequence number past the one that the peer has reported.
    fn skip_numbers(&mut self, context: &mut PollContext<'_>) {
        let number = self.observed.peer_received.swap(0, Relaxed);
        if number == 0 {
            return;
        }
        let Some(slot) = self.sessions().next().and_then(|session| session.outbound.first()) else {
            return;
        };
        let mut sa = lock(&slot.sa);
        let was_behind = sa.sent() < number;
        sa.skip_to(number);
        slot.number.store(sa.sent(), Relaxed);
        drop(sa);
        if was_behind {
            self.recovery.note = Some((OUR_NUMBERS, context.now));
        } else {
            // The stale packets were replays. A fresh packet shows the peer that all is well.
            self.notify(0, 0, context);
        }
    }
}
