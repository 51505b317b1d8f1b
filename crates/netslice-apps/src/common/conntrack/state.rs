//! The state of a connection, and how long each state lasts.

use super::{Direction, Headers, Kind};
use crate::common::eviction::EvictionCost;
use crate::common::exchange::{BRIEF_IDLE, Exchange, SLACK, idle_time};
use netslice::wire::header::Tcp;
use netslice::wire::protocol;
use std::time::Duration;

/// How long a connection lasts after its last packet. Each may last up to 8 s longer, so that few
/// packets write to it. The defaults are those of RFC 6092 §3.2 and §3.3 where it has one.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Timeouts {
    /// TCP that has not been answered.
    pub tcp_opening: Duration,
    /// TCP that has been answered.
    pub tcp_established: Duration,
    /// TCP of which one side has sent a FIN.
    pub tcp_closing: Duration,
    /// TCP that both sides have closed, or one has reset.
    pub tcp_closed: Duration,
    /// UDP that has not been answered.
    pub udp_unanswered: Duration,
    /// UDP that has been answered.
    pub udp: Duration,
    /// An ICMP query.
    pub icmp: Duration,
    /// Any other protocol, such as ESP or GRE.
    pub other: Duration,
}

impl Default for Timeouts {
    fn default() -> Self {
        Timeouts {
            tcp_opening: Duration::from_secs(240),
            tcp_established: Duration::from_secs(7440),
            tcp_closing: Duration::from_secs(240),
            tcp_closed: Duration::from_secs(10),
            udp_unanswered: Duration::from_secs(120),
            udp: Duration::from_secs(300),
            icmp: Duration::from_secs(60),
            other: Duration::from_secs(600),
        }
    }
}

const IS_TCP: u16 = 1 << 15;
const ANSWERED: u16 = 1;
const FIN_ORIGINAL: u16 = 2;
const FIN_REPLY: u16 = 4;
const BOTH_FINS: u16 = FIN_ORIGINAL | FIN_REPLY;
const RESET: u16 = 8;
/// A segment has come after both FINs.
const LAST_ACK: u16 = 16;
/// The originator has acknowledged the reply, which a forged source cannot do.
const CONFIRMED: u16 = 32;

/// A connection's state, which fits one atomic word.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ConnectionState {
    /// In seconds.
    expires: u32,
    /// For TCP the bits above, and for other protocols an [`Exchange`].
    seen: u16,
}

impl ConnectionState {
    pub const NEW: ConnectionState = ConnectionState { expires: 0, seen: 0 };
    pub const BITS: u32 = 48;

    pub fn from_bits(bits: u64) -> Self {
        ConnectionState { expires: bits as u32, seen: (bits >> 32) as u16 }
    }

    pub fn to_bits(self) -> u64 {
        u64::from(self.seen) << 32 | u64::from(self.expires)
    }

    pub fn expires(self) -> u32 {
        self.expires
    }

    fn exchange(self) -> Option<Exchange> {
        (self.seen & IS_TCP == 0).then_some(Exchange(self.seen))
    }

    fn is_closed(self) -> bool {
        self.seen & IS_TCP != 0 && (self.seen & RESET != 0 || self.seen & BOTH_FINS == BOTH_FINS)
    }

    /// Whether a new connection may take its place.
    pub fn is_over(self, now: u32) -> bool {
        self.expires <= now || self.is_closed()
    }

    /// Whether a packet begins a new TCP connection with the ports of this one.
    pub fn is_reopened_by(self, kind: Kind) -> bool {
        self.is_closed()
            && matches!(kind, Kind::Tcp(flags) if flags & (Tcp::SYN | Tcp::ACK) == Tcp::SYN)
    }

    pub fn name(self) -> &'static str {
        match self.exchange() {
            Some(exchange) if exchange.is_answered() => "established",
            Some(_) => "opening",
            None if self.is_closed() => "closed",
            None if self.seen & ANSWERED == 0 => "opening",
            None if self.seen & BOTH_FINS != 0 => "closing",
            None => "established",
        }
    }
}

/// [`Timeouts`] in whole seconds.
#[derive(Clone, Copy)]
pub struct TimeoutSeconds {
    tcp_opening: u32,
    tcp_established: u32,
    tcp_closing: u32,
    tcp_closed: u32,
    udp_unanswered: u32,
    udp: u32,
    icmp: u32,
    other: u32,
}

impl From<&Timeouts> for TimeoutSeconds {
    fn from(timeouts: &Timeouts) -> Self {
        let whole = |time: Duration| time.as_secs_f64().ceil().clamp(1.0, 1e8) as u32;
        TimeoutSeconds {
            tcp_opening: whole(timeouts.tcp_opening),
            tcp_established: whole(timeouts.tcp_established),
            tcp_closing: whole(timeouts.tcp_closing),
            tcp_closed: whole(timeouts.tcp_closed),
            udp_unanswered: whole(timeouts.udp_unanswered),
            udp: whole(timeouts.udp),
            icmp: whole(timeouts.icmp),
            other: whole(timeouts.other),
        }
    }
}

fn seen_after_tcp(mut seen: u16, flags: u8, direction: Direction) -> u16 {
    let is_original = direction == Direction::Original;
    if flags & Tcp::RST != 0 {
        seen |= RESET;
    } else if flags & Tcp::FIN != 0 {
        seen |= if is_original { FIN_ORIGINAL } else { FIN_REPLY };
    } else if seen & BOTH_FINS == BOTH_FINS {
        seen |= LAST_ACK;
    } else if is_original && flags & (Tcp::SYN | Tcp::ACK) == Tcp::ACK {
        // Sequence numbers are not followed, but a reset that its receiver ignores was forged or late.
        seen &= !RESET;
    }
    if is_original && flags & Tcp::ACK != 0 && seen & ANSWERED != 0 {
        seen |= CONFIRMED;
    }
    seen | IS_TCP | if is_original { 0 } else { ANSWERED }
}

fn is_icmp(protocol: u8) -> bool {
    [protocol::ICMP, protocol::ICMPV6].contains(&protocol)
}

impl TimeoutSeconds {
    fn timeout(&self, protocol: u8, state: ConnectionState) -> u32 {
        match state.exchange() {
            None if state.is_closed() => self.tcp_closed,
            None if state.seen & ANSWERED == 0 => self.tcp_opening,
            None if state.seen & BOTH_FINS != 0 => self.tcp_closing,
            None => self.tcp_established,
            Some(_) if is_icmp(protocol) => self.icmp,
            Some(_) if protocol != protocol::UDP => self.other,
            Some(exchange) if exchange.is_answered() => self.udp,
            Some(_) => self.udp_unanswered,
        }
    }

    pub fn eviction_cost(&self, protocol: u8, state: ConnectionState, now: u32) -> EvictionCost {
        if state.expires <= now {
            return EvictionCost::Finished;
        }
        let idle = idle_time(state.expires, self.timeout(protocol, state), now);
        match state.exchange() {
            Some(exchange) => exchange.eviction_cost(idle),
            None if state.seen & (RESET | LAST_ACK) != 0 => EvictionCost::Finished,
            None if state.seen & CONFIRMED == 0 && idle >= BRIEF_IDLE => EvictionCost::Finished,
            None if state.seen & CONFIRMED == 0 => EvictionCost::Unanswered,
            None if state.seen & BOTH_FINS != 0 => EvictionCost::Brief,
            None => EvictionCost::Established,
        }
    }

    /// The state after a packet, or `None` if the stored state is still good enough.
    pub fn after(
        &self,
        state: ConnectionState,
        headers: &Headers,
        direction: Direction,
        now: u32,
    ) -> Option<ConnectionState> {
        let protocol = headers.flow.protocol();
        let seen = match (headers.kind, direction) {
            (Kind::Tcp(flags), _) => seen_after_tcp(state.seen, flags, direction),
            (_, Direction::Reply) => Exchange(state.seen).after_reply().0,
            (_, Direction::Original) => {
                let port = headers.flow.destination().port();
                Exchange(state.seen)
                    .after_request(is_icmp(protocol) || Exchange::is_query_port(port))
                    .0
            }
        };
        let timeout = self.timeout(protocol, ConnectionState { expires: 0, seen });
        let needs_writing = seen != state.seen || state.expires <= now.saturating_add(timeout);
        let expires = now.saturating_add(timeout + SLACK.min(timeout));
        needs_writing.then_some(ConnectionState { expires, seen })
    }
}
