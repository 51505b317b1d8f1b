//! Taking connections out of one process's tracker, and putting them into the next one's.

use super::state::ConnectionState;
use super::{Tracker, seconds};
use netslice::Time;
use netslice::wire::FlowKey;

#[derive(Clone, Copy, Debug)]
pub struct SavedConnection {
    /// The 5-tuple of the connection's first packet.
    pub flow: FlowKey,
    /// The flags of its [`ConnectionState`]. Files keep them, so they must not change their meaning.
    pub state: u16,
    pub seconds_left: u32,
}

impl Tracker {
    /// The connections that have not timed out.
    pub(crate) fn save(&self, now: Time) -> impl Iterator<Item = SavedConnection> {
        let now = seconds(now);
        let live = self.table.list().filter(move |(_, state)| state.expires() > now);
        live.map(move |(flow, state)| SavedConnection {
            flow,
            state: (state.to_bits() >> 32) as u16,
            seconds_left: state.expires() - now,
        })
    }

    /// Begins a connection in its saved state. The error is that of [`record`](Self::record).
    pub(crate) fn restore(&self, saved: &SavedConnection, now: Time) -> Result<(), &'static str> {
        let now = seconds(now);
        let expires = now.saturating_add(saved.seconds_left);
        let state = ConnectionState::from_bits(u64::from(saved.state) << 32 | u64::from(expires));
        self.table.begin(&saved.flow, state, now)
    }
}
