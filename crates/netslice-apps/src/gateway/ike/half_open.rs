//! The IKE SAs whose initiators have not authenticated yet, and the share of them that each source may have.

use super::INITIATOR;
use super::keys::Transcript;
use super::message::Header;
use super::proposal::Proposal;
use super::sa::IkeSa;
use netslice::Time;
use netslice::wire::Prefix;
use std::collections::{HashMap, VecDeque};
use std::net::IpAddr;
use std::time::Duration;

/// The most half-open SAs of one source that has returned cookies.
const MAX_PER_SOURCE: usize = 8;
const MAX_OF_STRANGERS: usize = 256;
const TIMEOUT: Duration = Duration::from_secs(15);
/// A real caller has authenticated by then, so a stranger's SA of this age makes room for one who has none.
const GRACE_PERIOD: Duration = Duration::from_secs(2);
/// How many requests are remembered after their SAs have left the table.
const MAX_COMPLETED: usize = 256;

/// Where an `IKE_SA_INIT` request has come from.
#[derive(Clone, Copy)]
pub struct Caller {
    pub address: IpAddr,
    /// Whether no tunnel names the address.
    pub is_stranger: bool,
    /// Whether a cookie has shown that the address is not forged.
    pub is_proven: bool,
}

impl Caller {
    /// The addresses that share a quota. A stranger may well have all of an IPv6 /48.
    fn source(self) -> Option<Prefix> {
        match self.address {
            IpAddr::V6(_) if self.is_stranger => Prefix::new(self.address, 48),
            address => Some(address.into()),
        }
    }
}

/// An IKE SA whose initiator has not authenticated yet.
pub struct HalfOpen {
    pub sa: IkeSa,
    pub transcript: Transcript,
    pub created: Time,
    /// What we have chosen, without knowing which tunnel the caller wants.
    pub proposal: Proposal,
    pub caller: Caller,
    /// A request with an invalid public value gets no answer (RFC 6989 §2.5), but counts against the bounds.
    pub is_valid: bool,
}

#[derive(Default)]
pub struct HalfOpenSas {
    /// The oldest comes first.
    all: Vec<HalfOpen>,
    /// The nonces of the last callers that have authenticated.
    completed: VecDeque<Vec<u8>>,
}

impl HalfOpenSas {
    pub fn len(&self) -> usize {
        self.all.len()
    }

    pub fn push(&mut self, half_open: HalfOpen) {
        self.all.push(half_open);
    }

    pub fn expire(&mut self, now: Time) {
        self.all.retain(|it| now.since(it.created) < TIMEOUT);
    }

    /// A retransmission is known by all its bytes, since two callers may have one SPI (§2.1).
    pub fn made_by(&self, request: &[u8], source: IpAddr) -> Option<&HalfOpen> {
        let mut of_source = self.all.iter().filter(|it| it.caller.address == source);
        of_source.find(|it| it.transcript.messages[INITIATOR] == request)
    }

    pub fn addressed_by(&mut self, header: Header) -> Option<&mut HalfOpen> {
        self.all.iter_mut().find(|it| it.sa.is_addressed_by(header))
    }

    /// Takes out the SA whose initiator has authenticated with the message that has `header`.
    pub fn complete(&mut self, header: Header) -> Option<HalfOpen> {
        let index = self.all.iter().position(|it| it.sa.is_addressed_by(header))?;
        let half_open = self.all.remove(index);
        self.completed.push_front(half_open.transcript.nonces[INITIATOR].clone());
        self.completed.truncate(MAX_COMPLETED);
        Some(half_open)
    }

    /// Whether the request with `nonce` is a late copy of one whose sender has authenticated (§2.1).
    pub fn has_completed(&self, nonce: &[u8]) -> bool {
        self.completed.iter().any(|it| it == nonce)
    }

    /// Whether `caller` may have another SA. In a full table, a stranger's takes the place of another stranger's.
    pub fn make_room(&mut self, caller: Caller, now: Time) -> bool {
        let is_own = |it: &&HalfOpen| it.caller.is_proven && it.caller.source() == caller.source();
        let own = self.all.iter().filter(is_own).count();
        if own >= MAX_PER_SOURCE {
            return false;
        }
        let strangers = self.all.iter().enumerate().filter(|(_, it)| it.caller.is_stranger);
        if !caller.is_stranger || strangers.clone().count() < MAX_OF_STRANGERS {
            return true;
        }
        let mut counts = HashMap::<_, usize>::new();
        for (_, half_open) in strangers.clone() {
            *counts.entry(half_open.caller.source()).or_default() += 1;
        }
        let has_more = |it: &HalfOpen| counts[&it.caller.source()] > own + 1;
        let is_idle = |it: &HalfOpen| own == 0 && now.since(it.created) >= GRACE_PERIOD;
        let victim = strangers.clone().find(|(_, it)| has_more(it) || is_idle(it));
        let Some((index, _)) = victim else { return false };
        self.all.remove(index);
        true
    }
}
