//! Connects a tunnel to its IKE state machine, and turns what that has into the tunnel's view and status.

use super::{Peer, PollContext};
use crate::gateway::TunnelStatus;
use crate::gateway::ike::Connection;
use crate::gateway::shared::TunnelView;
use crate::gateway::status::IkeStatus;
use netslice::Time;
use std::sync::Arc;

impl Peer {
    pub(super) fn tick_with_ike(&mut self, context: &mut PollContext<'_>) {
        let Some(connection) = &mut self.ike else { return };
        connection.set_configured(self.configured, context.now);
        connection.tick(context);
        let path = connection.path();
        self.move_to(path, context);
        self.update_path_mtu(context);
        self.update_status(context.now);
    }

    pub(super) fn state_with_ike(&self, connection: &Connection, now: Time) -> &'static str {
        if connection.sending().next().is_none() {
            if self.configured.is_some() { "connecting" } else { "waiting" }
        } else if self.breakage().is_some() {
            "broken"
        } else if connection.is_silent(now) {
            "silent"
        } else {
            "up"
        }
    }
}

pub fn complete_view(view: &mut TunnelView, connection: &Connection) {
    view.path = connection.path().or(view.path);
    view.roams = connection.follows_peer();
    view.sending = connection.sending().next().map(Arc::clone);
    if view.sending.as_ref().is_some_and(|session| session.selectors.is_some()) {
        view.children = connection.sending().map(Arc::clone).collect();
    }
    let ciphers = connection.sending().map(|session| session.cipher);
    view.cipher = ciphers.max_by_key(|cipher| cipher.packet_len(0)).unwrap_or(view.cipher);
}

pub fn complete_status(status: &mut TunnelStatus, connection: &Connection, now: Time) {
    let session = connection.sending().next();
    status.cipher = session.map_or_else(|| "none".into(), |it| it.cipher.to_string());
    status.encapsulation = session.map(|it| if it.in_udp { "udp" } else { "esp" });
    status.outbound_sas = connection.sending().count();
    status.inbound_sas = status.outbound_sas;
    status.handshakes = connection.children_made;
    status.sent_bytes = connection.sent.bytes;
    status.received_bytes = connection.received.bytes;
    status.heard_seconds_ago = connection.last_heard().map(|time| now.since(time).as_secs());
    status.detail = connection.failure().map(|it| it.detail.clone()).filter(|it| !it.is_empty());
    status.ike =
        Some(IkeStatus { ike_sas: connection.ike_sas_made, narrowed: connection.narrowed() });
}
