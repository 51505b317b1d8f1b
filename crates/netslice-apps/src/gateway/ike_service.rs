//! The control plane's side of IKE for all tunnels: it takes the messages that the slices have queued.

use super::ike::{self, Responder};
use super::ike_inbox::IkeInbox;
use super::messages::PollContext;
use super::peer::Peer;
use super::shared::{GatewayState, lock};
use netslice::Time;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

/// More messages than this in `FLOOD_WINDOW` are a flood.
const FLOOD_MESSAGES: usize = 200;
const FLOOD_WINDOW: Duration = Duration::from_millis(100);
/// In a flood, messages are taken this often, since a wake-up for each would cost the slices too much.
const FLOOD_INTERVAL: Duration = Duration::from_millis(10);

#[derive(Default)]
pub struct IkeService {
    responder: Responder,
    /// It is empty between calls.
    taken: IkeInbox,
    window_start: Time,
    /// The messages in the present window, and in the one before.
    counts: [usize; 2],
}

impl IkeService {
    /// How soon to poll again without being woken, if there is a flood.
    pub fn flood_interval(&self) -> Option<Duration> {
        self.counts.iter().any(|&count| count > FLOOD_MESSAGES).then_some(FLOOD_INTERVAL)
    }

    pub fn poll(
        &mut self,
        shared: &GatewayState,
        peers: &mut [Peer],
        context: &mut PollContext<'_>,
    ) {
        if context.now.since(self.window_start) >= FLOOD_WINDOW {
            self.window_start = context.now;
            self.counts = [0, self.counts[0]];
        }
        // This comes first, so that a message which misses the swap wakes us again.
        shared.is_control_awake.store(self.flood_interval().is_some(), SeqCst);
        std::mem::swap(&mut *lock(&shared.ike_inbox), &mut self.taken);
        self.counts[0] += self.taken.iter().len();
        self.responder.expire(context.now);
        let mut connections = Vec::new();
        for peer in peers {
            if let Some(connection) = &mut peer.ike {
                connection.set_configured(peer.configured, context.now);
                connections.push(connection);
            }
        }
        for (from, message) in self.taken.iter() {
            ike::receive(message, from, &mut self.responder, &mut connections, context);
        }
        self.taken.clear();
        if shared.is_stopping.load(SeqCst) {
            connections.iter_mut().for_each(|connection| connection.stop(context));
        }
    }
}
