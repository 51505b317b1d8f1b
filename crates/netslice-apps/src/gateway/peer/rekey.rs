//! When to run a handshake, and when to switch to the session that it makes.

use super::{Peer, PollContext, SessionEntry};
use crate::gateway::handshake::{self, Initiation, Message, Offer, Refusal};
use crate::gateway::messages::{Notification, Outgoing};
use crate::gateway::sa::REKEY_PACKETS;
use crate::gateway::{Negotiated, Path, noise};
use netslice::Time;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

/// The seconds between initiations. The last interval repeats.
const RETRY_SECONDS: [u64; 5] = [1, 1, 2, 3, 5];
/// A session expires this long after 110% of `rekey_time`. An unconfirmed one lives only this long.
const GRACE_PERIOD: Duration = Duration::from_secs(60);
/// A later response is ignored, since an attacker may have delayed it.
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(10);

impl Peer {
    fn offer(&self, context: &mut PollContext<'_>) -> Offer {
        // A peer with no configured address may be behind a firewall that lets in only replies.
        let spreads_ports = self.configured.is_some()
            && self.tunnel.negotiated().is_some_and(|keys| keys.spread_ports);
        Offer {
            spi: (context.new_spi)(),
            sa_count: context.slices.min(handshake::MAX_SAS),
            in_udp: self.tunnel.in_udp,
            spreads_ports,
        }
    }

    /// Starts sending with the session that has this inbound SPI.
    fn switch_to(&mut self, spi: u32, path: Option<Path>, context: &mut PollContext<'_>) {
        self.move_to(path, context);
        self.sending = Some(spi);
        self.handshakes += 1;
        self.attempts = 0;
        self.next_attempt = context.now;
        self.reply_awaited_since = None;
        self.trouble = None;
        context.changed = true;
    }

    /// Handles an authentic handshake message that came by `path`.
    pub fn on_handshake(&mut self, path: Path, message: &Message, context: &mut PollContext<'_>) {
        if message.is_initiation() {
            self.on_initiation(path, message, context);
        } else {
            self.on_response(path, message, context);
        }
    }

    fn on_initiation(&mut self, path: Path, message: &Message, context: &mut PollContext<'_>) {
        let Some(authenticator) = &self.authenticator else { return };
        let ends = [path.remote, SocketAddr::new(path.local, context.port)];
        match handshake::respond(&self.tunnel, authenticator, self.offer(context), message, ends) {
            // The initiation may be a replay from before our restart, so we switch to the new
            // session only when the peer uses it.
            Ok((session, response)) => {
                self.add_session(session, Some(path), context.now);
                context.outgoing.push(Outgoing::Datagram(path, response));
                context.changed = true;
            }
            Err(Refusal { reason, response }) => {
                self.trouble = Some(reason);
                if let Some(response) = response {
                    context.outgoing.push(Outgoing::Datagram(path, response));
                }
            }
        }
    }

    fn on_response(&mut self, path: Path, message: &Message, context: &mut PollContext<'_>) {
        let Some(initiation) = self.initiation.take_if(|ours| ours.stamp == message.stamp()) else {
            return;
        };
        if let Some(stamp) = message.stamp_to_exceed() {
            return self.skip_stamps(stamp, context);
        }
        match initiation.finish(&self.tunnel, message) {
            Ok(session) => {
                self.switch_to(session.spi, Some(path), context);
                self.add_session(session, Some(path), context.now);
                // This confirms the session to the responder.
                self.send_keepalive(Notification::ACK_REQUEST, context);
            }
            Err(reason) => self.trouble = Some(reason),
        }
    }

    /// Handles a slice's report of an authentic packet in the session `spi`, perhaps by a new path.
    pub fn on_authentic_packet(
        &mut self,
        spi: u32,
        path: Option<Path>,
        context: &mut PollContext<'_>,
    ) {
        if let Some((connection, path)) = self.ike.as_mut().zip(path) {
            return connection.follow(spi, path, context);
        }
        let index_of = |spi| self.sessions.iter().position(|entry| entry.session.spi == spi);
        let Some(index) = index_of(spi) else { return };
        let in_use = self.sending.and_then(index_of);
        let SessionEntry { session, path: handshake_path, .. } = &self.sessions[index];
        let was_confirmed = session.confirmed.swap(true, Relaxed);
        if !was_confirmed && in_use < Some(index) {
            self.switch_to(spi, path.or(*handshake_path), context);
            self.prune_sessions();
        } else if in_use <= Some(index) {
            // An older session must not move the path. Its last packet stays its newest, however
            // long an attacker delays it.
            self.move_to(path, context);
        }
    }

    /// Drops expired sessions, and starts a handshake if the keys are old or the peer is silent.
    pub(super) fn rekey_if_due(&mut self, context: &mut PollContext<'_>) {
        let now = context.now;
        let tunnel = Arc::clone(&self.tunnel);
        let Some(keys) = tunnel.negotiated() else { return };
        if now.since(self.initiated_at) > RESPONSE_TIMEOUT {
            self.initiation = None;
        }
        let count = self.sessions.len();
        let lifetime = keys.rekey_time.saturating_add(keys.rekey_time / 10 + GRACE_PERIOD);
        self.sessions.retain(|entry| {
            let limit = if entry.session.confirmed.load(Relaxed) { lifetime } else { GRACE_PERIOD };
            now.since(entry.created) < limit
        });
        context.changed |= self.sessions.len() < count;
        if now >= self.next_attempt && (self.is_silent(now) || self.needs_keys(keys, now)) {
            noise::with_wiped_stack(|| self.initiate(context));
        }
    }

    fn needs_keys(&self, keys: &Negotiated, now: Time) -> bool {
        let Some(entry) = self.in_use() else { return true };
        if entry.sent.bytes >= keys.soft_byte_limit()
            || entry.sent.packets >= REKEY_PACKETS
            || self.is_expired()
        {
            return true;
        }
        let Some(overdue) = now.since(entry.created).checked_sub(keys.rekey_time) else {
            return false;
        };
        // The end with the higher public key waits, so that both do not initiate at once.
        overdue >= keys.rekey_time / 10 || keys.private_key.public().0 < keys.peer_key.0
    }

    /// Whether an SA in use has reached its hard byte limit.
    pub(super) fn is_expired(&self) -> bool {
        self.sending == Some(self.observed.expired.load(Relaxed))
    }

    fn initiate(&mut self, context: &mut PollContext<'_>) {
        // Attempts alternate between the peer's last known address and its configured one.
        let path = if self.attempts.is_multiple_of(2) {
            self.path.or(self.configured)
        } else {
            self.configured.or(self.path)
        };
        let Some(path) = path else { return };
        let Some(authenticator) = &self.authenticator else { return };
        self.last_stamp = context.now.as_nanos().max(self.last_stamp.saturating_add(1));
        self.initiated_at = context.now;
        let ends = [SocketAddr::new(path.local, context.port), path.remote];
        let (initiation, datagram) = Initiation::new(
            &self.tunnel,
            authenticator,
            self.offer(context),
            self.last_stamp,
            ends,
        )
        .unzip();
        self.initiation = initiation;
        if let Some(datagram) = datagram {
            context.outgoing.push(Outgoing::Datagram(path, datagram));
        }
        let pause = RETRY_SECONDS[self.attempts.min(RETRY_SECONDS.len() - 1)];
        self.next_attempt = context.now + Duration::from_secs(pause);
        self.attempts += 1;
    }
}
