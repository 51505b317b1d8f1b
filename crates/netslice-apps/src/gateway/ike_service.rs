//! The control plane's side of IKE for all tunnels: it takes the messages that the slices have queued.

use super::ike::{self, Connection, Responder};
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
/// How long a removed tunnel may take to delete its SAs at the peer.
const RETIREMENT_TIMEOUT: Duration = Duration::from_secs(5);

/// The connection of a removed tunnel.
struct Retired {
    connection: Connection,
    /// When it was first polled as such.
    since: Option<Time>,
}

#[derive(Default)]
pub struct IkeService {
    responder: Responder,
    retired: Vec<Retired>,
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

    /// Keeps the connection of a removed tunnel until its peer has been told.
    pub fn retire(&mut self, connection: Option<Connection>) {
        self.retired.extend(connection.map(|connection| Retired { connection, since: None }));
    }

    pub fn has_retired(&self) -> bool {
        !self.retired.is_empty()
    }

    fn tick_retired(&mut self, context: &mut PollContext<'_>) {
        self.retired.retain_mut(|Retired { connection, since }| {
            connection.stop(context);
            connection.tick(context);
            let age = context.now.since(*since.get_or_insert(context.now));
            let stays = connection.has_open_sa() && age < RETIREMENT_TIMEOUT;
            context.changed |= !stays;
            stays
        });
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
        self.tick_retired(context);
        let mut connections = Vec::new();
        for peer in peers {
            if let Some(connection) = &mut peer.ike {
                connection.set_configured(peer.configured, context.now);
                connections.push(connection);
            }
        }
        connections.extend(self.retired.iter_mut().map(|it| &mut it.connection));
        for (from, message) in self.taken.iter() {
            ike::receive(message, from, &mut self.responder, &mut connections, context);
        }
        self.taken.clear();
        if shared.is_stopping.load(SeqCst) {
            connections.iter_mut().for_each(|connection| connection.stop(context));
        }
    }
}
