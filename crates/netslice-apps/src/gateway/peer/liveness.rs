//! Keepalives, dead peer detection (DPD) and PMTU probes.
//!
//! As in WireGuard, any packet from the peer counts as a reply to our data. A keepalive is needed
//! as a reply only when there is no data to send.

use super::report::UNANSWERED_TIMEOUT;
use super::{DEAD_PEER_TIMEOUT, Peer, PollContext};
use crate::gateway::messages::{NAT_KEEPALIVE, Notification, Outgoing};
use crate::gateway::sa::SaCounters;
use netslice::Time;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

/// A peer that waits for a reply gets a keepalive after this long without data.
const REPLY_DELAY: Duration = Duration::from_secs(1);

impl Peer {
    pub(super) fn notify(&self, flags: u8, mtu: usize, context: &mut PollContext<'_>) {
        let notification = Notification { flags, mtu: mtu.min(0xffff) as u16, received: 0 };
        context.outgoing.push(Outgoing::Notification(self.mark, notification));
    }

    /// Sends a dummy packet with `flags`. A manually keyed peer may not be netslice, so it gets a
    /// standard NAT keepalive instead.
    pub(super) fn send_keepalive(&mut self, flags: u8, context: &mut PollContext<'_>) {
        if self.sending.is_some()
            && let Some(path) = self.path
        {
            if !self.is_manual() {
                self.notify(flags, 0, context);
            } else if self.tunnel.in_udp {
                context.outgoing.push(Outgoing::Datagram(path, vec![NAT_KEEPALIVE]));
            }
        }
        self.reply_owed_since = None;
        if flags & Notification::ACK_REQUEST != 0 {
            self.next_keepalive = context.now + self.tunnel.keepalive.unwrap_or_default();
        }
    }

    pub(super) fn send_due_keepalives(&mut self, context: &mut PollContext<'_>) {
        if self.tunnel.keepalive.is_some() && context.now >= self.next_keepalive {
            self.send_keepalive(Notification::ACK_REQUEST, context);
        }
        let is_reply_due =
            self.reply_owed_since.is_some_and(|since| context.now.since(since) >= REPLY_DELAY);
        if is_reply_due && !self.is_manual() {
            self.send_keepalive(0, context);
        }
    }

    /// Updates the liveness timers from the traffic since the last tick.
    pub(super) fn read_counters(&mut self, now: Time) {
        let mut sent = SaCounters::default();
        let mut received = SaCounters::default();
        for entry in &mut self.sessions {
            let total_sent = SaCounters::sum(&entry.session.outbound);
            let total_received = SaCounters::sum(&entry.session.inbound);
            sent.add_growth(entry.sent, total_sent);
            received.add_growth(entry.received, total_received);
            entry.sent = total_sent;
            entry.received = total_received;
        }
        self.sent_bytes += sent.bytes;
        self.received_bytes += received.bytes;

        // A manually keyed peer need not answer the last packet before a pause.
        if self.is_manual() && now.since(self.last_sent) > UNANSWERED_TIMEOUT {
            self.reply_awaited_since = None;
        }
        if sent.packets > 0 {
            self.reply_owed_since = None;
        }
        if sent.needing_reply > 0 {
            self.last_sent = now;
            self.reply_awaited_since.get_or_insert(now);
        }
        if received.packets > 0 {
            self.last_heard = Some(now);
            self.reply_awaited_since = None;
        }
        if received.needing_reply > 0 {
            self.reply_owed_since.get_or_insert(now);
        }
    }

    /// Updates the PMTU estimate, answers the peer's probes, and sends our own.
    pub(super) fn update_path_mtu(&mut self, context: &mut PollContext<'_>) {
        let before = self.path_mtu.get();
        let flags = self.observed.notification_flags.swap(0, Relaxed);
        self.path_mtu.update(&self.observed, context.now);
        if !self.is_manual() && self.in_use().is_some() {
            let fragment_len = self.observed.inbound_mtu.swap(0, Relaxed);
            if flags & Notification::PROBE != 0 {
                self.notify(Notification::PROBE_ACK, fragment_len, context);
            } else if fragment_len > 0 {
                self.notify(0, fragment_len, context);
            }
            let is_acknowledged = flags & Notification::PROBE_ACK != 0;
            if !self.is_silent(context.now)
                && self.path_mtu.probe(is_acknowledged, self.last_heard, context.now)
            {
                self.notify(Notification::PROBE, 0, context);
                self.notify(Notification::ACK_REQUEST, 0, context);
            }
        }
        context.changed |= self.path_mtu.get() != before;
    }

    /// Whether the peer has failed to reply in time. A manually keyed peer has no duty to reply.
    pub(super) fn is_silent(&self, now: Time) -> bool {
        !self.is_manual()
            && self.reply_awaited_since.is_some_and(|since| now.since(since) >= DEAD_PEER_TIMEOUT)
    }
}
