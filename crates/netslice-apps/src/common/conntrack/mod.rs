//! A connection tracker for IPv4 and IPv6, which all slices share.
//!
//! [`Tracker::admit`] is a whole stateful filter in one call. For rules of your own,
//! [`Tracker::classify`] tells how a packet relates to the known connections, in the terms of
//! nftables' `ct state`. The stage then decides, and has the tracker [`record`](Tracker::record) only
//! the packets that it lets through. Later fragments have no ports, so [`Fragments`] lets them
//! follow their first fragment.
//!
//! ```
//! use netslice::{Time, wire::Builder};
//! use netslice_apps::conntrack::{Class, Direction, Headers, Settings, Tracker};
//!
//! let tracker = Tracker::new(&Settings::default())?;
//! let now = Time::default(); // In a stage, `cx.now()`.
//! let client = "[2001:db8::2]:1000".parse()?;
//! let server = "[2001:db8:1::2]:53".parse()?;
//! let request = Headers::read(&Builder::udp(client, server).build()).unwrap();
//! let reply = Headers::read(&Builder::udp(server, client).build()).unwrap();
//! assert_eq!(tracker.classify(&reply, now).class, Class::New);
//!
//! let lookup = tracker.classify(&request, now);
//! tracker.record(&request, lookup, now)?;
//! assert_eq!(tracker.classify(&reply, now).class, Class::Established(Direction::Reply));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod fragments;
mod headers;
mod saved;
mod state;
mod table;

pub use fragments::{Datagram, Fragments};
pub(crate) use headers::Network;
pub use headers::{Headers, Kind};
pub(crate) use saved::SavedConnection;
pub use state::Timeouts;

use netslice::wire::FlowKey;
use netslice::{Error, Result, Time};
use state::ConnectionState;
use std::sync::Arc;
use std::time::Duration;
use table::{ConnectionTable, Found};

const MAX_CONNECTIONS: usize = 1 << 25;
/// Each entry is checked for expiry about this often.
const SWEEP_PERIOD: Duration = Duration::from_secs(4);
/// How many entries one sweep checks.
const SWEEP_STEP: usize = 2048;

/// How many connections are tracked, and for how long. Start from the default and set fields.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Settings {
    /// The most connections. Each takes 72 bytes from the start.
    pub max_connections: usize,
    /// The most connections that one address may have begun.
    pub max_per_host: usize,
    /// How long each state lasts.
    pub timeouts: Timeouts,
}

impl Default for Settings {
    fn default() -> Self {
        Settings { max_connections: 1 << 18, max_per_host: 4096, timeouts: Timeouts::default() }
    }
}

/// Which way a packet goes within its connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// The direction of the connection's first packet.
    Original,
    /// The opposite direction.
    Reply,
}

/// How a packet relates to the known connections.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    /// The packet would begin a connection. TCP may do so in mid-stream, so that connections survive a restart.
    New,
    /// The packet belongs to a connection.
    Established(Direction),
    /// The packet is an ICMP error about a packet of a connection, and goes to that packet's sender.
    Related(Direction),
    /// The packet belongs to no connection and can begin none, like a stray reset, echo reply or error.
    Invalid,
}

/// The answer of [`Tracker::classify`].
#[derive(Clone, Copy, Debug)]
pub struct Lookup {
    /// How the packet relates to the known connections.
    pub class: Class,
    found: Option<Found>,
}

/// A line of [`Tracker::connections`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Connection {
    /// The 5-tuple of the connection's first packet.
    pub flow: FlowKey,
    /// `opening`, `established`, `closing` or `closed`.
    pub state: &'static str,
    /// How long it lasts without another packet.
    pub remaining: Duration,
}

/// A table of connections, which all its clones share. A packet of a known connection takes no lock.
#[derive(Clone)]
pub struct Tracker {
    table: Arc<ConnectionTable>,
}

fn seconds(time: Time) -> u32 {
    (time.as_nanos() / 1_000_000_000) as u32
}

impl Tracker {
    /// Checks the settings, and makes the table.
    pub fn new(settings: &Settings) -> Result<Self> {
        let limits = [settings.max_connections, settings.max_per_host];
        if limits.iter().any(|limit| !(1..=MAX_CONNECTIONS).contains(limit)) {
            return Err(Error::new("a limit on connections", "out of range")
                .fix(format!("use 1 to {MAX_CONNECTIONS}")));
        }
        Ok(Tracker { table: Arc::new(ConnectionTable::new(settings)?) })
    }

    /// Looks up a packet's connection, without changing anything.
    pub fn classify(&self, headers: &Headers, now: Time) -> Lookup {
        let now = seconds(now);
        let live = |flow| self.table.find(flow).filter(|found| found.state.expires() > now);
        let found = match headers.kind {
            Kind::Error { quoted } => {
                let is_to_sender = quoted.source().ip() == headers.flow.destination().ip();
                let class = match live(&quoted.reversed()) {
                    Some(found) if is_to_sender => Class::Related(found.direction),
                    _ => Class::Invalid,
                };
                return Lookup { class, found: None };
            }
            Kind::LaterFragment => return Lookup { class: Class::Invalid, found: None },
            _ => live(&headers.flow),
        };
        let class = match found {
            Some(found) if !found.state.is_reopened_by(headers.kind) => {
                Class::Established(found.direction)
            }
            _ if headers.kind.may_begin() => Class::New,
            _ => Class::Invalid,
        };
        Lookup { class, found }
    }

    /// Records a packet that is let through, and begins its connection if that is new. The
    /// error is the drop reason: `host_limit` or `table_full`.
    pub fn record(&self, headers: &Headers, lookup: Lookup, now: Time) -> Result<(), &'static str> {
        let now = seconds(now);
        let after = |state: ConnectionState, direction| {
            self.table.timeouts.after(state, headers, direction, now)
        };
        match (lookup.class, lookup.found) {
            (Class::Established(direction), Some(found)) => {
                self.table.update(found, |state| after(state, direction));
                Ok(())
            }
            (Class::New, _) => {
                let state = after(ConnectionState::NEW, Direction::Original)
                    .unwrap_or(ConnectionState::NEW);
                self.table.begin(&headers.flow, state, now)
            }
            _ => Ok(()),
        }
    }

    /// Lets an Ethernet frame through if it belongs to a connection, is an ICMP error about one, or
    /// `may_begin` a new one. ARP, neighbour discovery and MLD always pass.
    ///
    /// The error is the drop reason: `denied`, `invalid`, `not_ip`, or one of [`record`](Self::record).
    /// Fragments need a [`Reassembler`](crate::Reassembler) first.
    pub fn admit(
        &self,
        frame: &[u8],
        now: Time,
        may_begin: impl FnOnce(FlowKey) -> bool,
    ) -> Result<(), &'static str> {
        if headers::is_link_control(frame) {
            return Ok(());
        }
        let headers = Headers::read(frame).ok_or("not_ip")?;
        let lookup = self.classify(&headers, now);
        match lookup.class {
            Class::Invalid => Err("invalid"),
            Class::New if !may_begin(headers.flow) => Err("denied"),
            _ => self.record(&headers, lookup, now),
        }
    }

    /// Frees some of the connections that have timed out. Returns when to call it again, for as long
    /// as there are any. Each of `replicas` callers does its part.
    pub fn sweep(&self, now: Time, replicas: usize) -> Time {
        let entries = self.table.sweep(SWEEP_STEP, seconds(now));
        now + SWEEP_PERIOD * replicas as u32 / entries.div_ceil(SWEEP_STEP).max(1) as u32
    }

    /// How many connections there are.
    pub fn len(&self) -> usize {
        self.table.len()
    }

    /// Whether there are no connections.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Whether a new connection would be refused, or would evict one that is in use.
    pub fn is_full(&self, now: Time) -> bool {
        self.table.is_full(seconds(now))
    }

    /// All connections, for a listing.
    pub fn connections(&self, now: Time) -> impl Iterator<Item = Connection> {
        let now = seconds(now);
        self.table.list().map(move |(flow, state)| Connection {
            flow,
            state: state.name(),
            remaining: Duration::from_secs(state.expires().saturating_sub(now).into()),
        })
    }
}
