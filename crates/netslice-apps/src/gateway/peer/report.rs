//! Derives a tunnel's state and trouble for `ctl`, the log and the summary.

use super::Peer;
use crate::gateway::shared::lock;
use crate::gateway::{Keying, TunnelStatus};
use netslice::Time;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

/// A manually keyed tunnel that sends for this long without a reply may have lost its peer.
pub const UNANSWERED_TIMEOUT: Duration = Duration::from_secs(10);

impl Peer {
    /// The state that `docs/gateway.md` describes.
    pub fn state(&self, now: Time) -> &'static str {
        if let Some(connection) = &self.ike {
            self.state_with_ike(connection, now)
        } else if self.path.or(self.configured).is_none() {
            "waiting"
        } else if self.in_use().is_none() || self.is_expired() {
            "connecting"
        } else if self.breakage().is_some() {
            "broken"
        } else if self.is_silent(now) {
            "silent"
        } else {
            "up"
        }
    }

    /// Why a tunnel that has SAs carries nothing in one direction.
    pub(super) fn breakage(&self) -> Option<&'static str> {
        if self.is_out_of_numbers() {
            Some("its sequence numbers are used up, so both ends need new keys")
        } else if self.lacks_address {
            Some("the host has lost our outer address")
        } else if [Some(super::MISMATCH), Some(super::OTHER_VERSION)].contains(&self.trouble) {
            self.trouble
        } else {
            None
        }
    }

    fn is_out_of_numbers(&self) -> bool {
        let Keying::Manual { outbound, .. } = &self.tunnel.keying else { return false };
        let last = if outbound.extended { u64::MAX } else { u32::MAX.into() };
        let mut slots = self.sessions().flat_map(|session| &session.outbound);
        slots.any(|slot| slot.number.load(Relaxed) >= last)
    }

    /// The most serious thing that is wrong with the tunnel.
    pub fn trouble(&self) -> Option<&'static str> {
        if let Some(connection) = &self.ike {
            return self.breakage().or(connection.failure().map(|failure| failure.cause));
        }
        let is_unanswered = self.is_manual()
            && self
                .reply_awaited_since
                .is_some_and(|since| self.last_sent.since(since) >= UNANSWERED_TIMEOUT);
        if let Some(trouble) = self.breakage().or(self.recovery.trouble()).or(self.trouble) {
            Some(trouble)
        } else if self.is_expired() {
            Some("its keys have sent twice rekey_bytes, and no handshake has replaced them")
        } else if is_unanswered {
            Some("it has sent for 10 s and nothing has come back")
        } else {
            None
        }
    }

    pub(super) fn update_status(&self, now: Time) {
        let session = self.in_use().map(|entry| &entry.session);
        let path = self.path.or(self.configured);
        let mut status = TunnelStatus {
            name: self.tunnel.name.clone(),
            state: self.state(now),
            cipher: self.tunnel.cipher().to_string(),
            local: path.map(|path| path.local),
            remote: path.map(|path| path.remote),
            encapsulation: session.map(|sas| if sas.in_udp { "udp" } else { "esp" }),
            outbound_sas: session.map_or(0, |sas| sas.outbound.len()),
            inbound_sas: session.map_or(0, |sas| sas.inbound.len()),
            handshakes: self.handshakes,
            sent_bytes: self.sent_bytes,
            received_bytes: self.received_bytes,
            fec: self.accelerator.as_ref().and_then(|accelerator| accelerator.code_name()),
            resend_seconds: self
                .accelerator
                .as_ref()
                .and_then(|accelerator| Some(accelerator.resend_for()?.as_secs_f64())),
            backed_off_bits_per_second: self
                .accelerator
                .as_ref()
                .and_then(|accelerator| accelerator.backed_off(now)),
            heard_seconds_ago: self.last_heard.map(|time| now.since(time).as_secs()),
            trouble: self.trouble(),
            note: self.recovery.note(now),
            detail: None,
            ike: None,
        };
        if let Some(connection) = &self.ike {
            super::with_ike::complete_status(&mut status, connection, now);
        }
        *lock(&self.status) = status;
    }
}
