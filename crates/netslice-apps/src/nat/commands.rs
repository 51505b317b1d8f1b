//! What a NAT tells `ctl` and the metrics.

use super::sessions::Session;
use super::settings::Protocol;
use super::{Nat, OUTSIDE};
use crate::common::MAX_LISTED;
use crate::common::listing::Listing;
use netslice::{Context, Error, Result, Status};
use serde::Serialize;
use std::fmt;
use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4};

#[derive(Serialize)]
struct SessionLine {
    protocol: String,
    inside: SocketAddrV4,
    outside: SocketAddrV4,
    state: &'static str,
    seconds_left: u32,
}

#[derive(Serialize)]
struct SessionList {
    sessions: Vec<SessionLine>,
    /// All sessions, also those that are not listed.
    total: usize,
}

impl fmt::Display for SessionList {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        for SessionLine { protocol, inside, outside, state, seconds_left } in &self.sessions {
            writeln!(out, "{protocol} {inside} {outside} {state} {seconds_left}s")?;
        }
        write!(out, "{} sessions", self.total)
    }
}

#[derive(Serialize)]
struct ConnectionLine {
    protocol: u8,
    inside: SocketAddr,
    peer: SocketAddr,
    state: &'static str,
    seconds_left: u64,
}

impl fmt::Display for ConnectionLine {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ConnectionLine { protocol, inside, peer, state, seconds_left } = self;
        write!(out, "proto {protocol} {inside} {peer} {state} {seconds_left}s")
    }
}

impl Nat {
    fn outside_address(&self, index: usize) -> Ipv4Addr {
        self.translator.addresses.get(index).copied().unwrap_or(Ipv4Addr::UNSPECIFIED)
    }

    pub(super) fn list_sessions(&self, host: Option<&str>, cx: &mut Context) -> Result<String> {
        let read = |host: &str| {
            host.parse().map_err(|_| Error::new(format!("`{host}`"), "that is not an IPv4 address"))
        };
        let host: Option<Ipv4Addr> = host.map(read).transpose()?;
        let all = self.translator.sessions.list();
        let chosen = all.filter(|session| host.is_none_or(|host| *session.inside.ip() == host));
        let listed =
            chosen.take(MAX_LISTED).map(|Session { protocol, inside, outside, state, .. }| {
                SessionLine {
                    protocol: protocol.to_string(),
                    inside,
                    outside: SocketAddrV4::new(self.outside_address(outside.address), outside.port),
                    state: if protocol == Protocol::Tcp { state.name() } else { "open" },
                    seconds_left: state.expires().saturating_sub(self.translator.now),
                }
            });
        cx.answer(&SessionList { sessions: listed.collect(), total: self.sessions() })
    }

    pub(super) fn list_connections(&self, cx: &mut Context) -> Result<String> {
        let listed =
            self.filter.tracker.connections(cx.now()).take(MAX_LISTED).map(|one| ConnectionLine {
                protocol: one.flow.protocol(),
                inside: one.flow.source(),
                peer: one.flow.destination(),
                state: one.state,
                seconds_left: one.remaining.as_secs(),
            });
        cx.answer(&Listing::new("connections", listed))
    }

    pub(super) fn list_forwards(&self, cx: &mut Context) -> Result<String> {
        let forwards = self.rules.list_forwards();
        cx.answer(&Listing::new("forwards", forwards.iter().map(ToString::to_string)))
    }

    /// Answers `forward` followed by `words`.
    pub(super) fn change_forwards(&self, words: &[&str]) -> Result<String> {
        match words {
            ["add", rule] => self.rules.add_forward(rule.parse()?)?,
            ["delete", name] => self.rules.delete_forward(name)?,
            _ => {
                return Err(Error::new("`forward`", "it takes add or delete, and one rule")
                    .fix("write it like `forward add tcp:8080=198.18.0.2:80`"));
            }
        }
        Ok(String::new())
    }

    pub(super) fn report(&self, status: &mut Status, cx: &Context) {
        let sessions = &self.translator.sessions;
        let tracker = &self.filter.tracker;
        if !cx.has_carrier(OUTSIDE) {
            status.failed("the outside port has no carrier");
        } else if self.translator.addresses.is_empty() {
            status.failed("the outside device has no IPv4 address");
        }
        if sessions.is_full(self.translator.now) {
            status.degraded(format!("the table is full, with {} sessions", sessions.max()));
        }
        for (address, protocol) in sessions.exhausted(self.translator.now) {
            let address = self.outside_address(address);
            status.degraded(format!("all {protocol} ports of {address} are in use"));
        }
        if tracker.is_full(cx.now()) {
            status.degraded("the table of tracked connections is full");
        }
        status.gauge("sessions", "Sessions of the NAT.", &[], sessions.len() as f64);
        status.gauge(
            "sessions_limit",
            "The most sessions there can be.",
            &[],
            sessions.max() as f64,
        );
        status.gauge("connections", "Tracked connections.", &[], tracker.len() as f64);
    }
}
