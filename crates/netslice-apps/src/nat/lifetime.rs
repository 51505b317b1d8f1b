//! How long a session lasts: RFC 4787 §4.3, RFC 5382 §5 and RFC 5508 §3.2.

use super::settings::{Protocol, Settings};
use crate::common::eviction::EvictionCost;
use crate::common::exchange::{BRIEF_IDLE, Exchange, SLACK, idle_time};
use netslice::wire::header::Tcp;

// Timeouts, in seconds.
const ICMP: u32 = 60;
/// For TCP that is opening or half closed.
const TRANSITORY: u32 = 240;
const CLOSED: u32 = 10;

// What a TCP session has seen.
const ANSWERED: u8 = 1;
const FIN_OUT: u8 = 2;
const FIN_IN: u8 = 4;
const BOTH_FINS: u8 = FIN_OUT | FIN_IN;
const RESET: u8 = 8;
/// A segment has come after both FINs.
const LAST_ACK: u8 = 16;
/// The inside port talks to several peers at once. The peer's hash is then replaced by two short
/// tags, which stand for the peers that the inside host has not finished with.
const SEVERAL: u8 = 32;
/// There were more peers than tags, so the end of one connection says nothing about the session.
const CROWDED: u8 = 64;
/// The inside host has acknowledged the reply, which a forged source cannot do.
const CONFIRMED: u8 = 128;
const TAG_BITS: u32 = 12;

/// A session's state, in one atomic word. State files keep its high half, so a change to the meaning
/// of those bits needs a new version of the file.
///
/// | Bits | TCP | UDP and ICMP |
/// |---|---|---|
/// | 0 to 31 | the expiry time, in seconds | the same |
/// | 32 to 39 | the flags above | an [`Exchange`], up to bit 40 |
/// | 40 to 63 | a hash of the peer, or two tags | |
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SessionState(pub u64);

/// The fields of a packet that a session's state depends on.
#[derive(Clone, Copy)]
pub struct PacketInfo {
    pub protocol: Protocol,
    pub outbound: bool,
    /// TCP's flags.
    pub flags: u8,
    /// A 24-bit hash of `peer_address`.
    pub peer: u32,
    /// The address and port of the outside host.
    pub peer_address: std::net::SocketAddrV4,
}

/// The configurable timeouts, in seconds.
#[derive(Clone, Copy)]
pub struct SessionTimeouts {
    udp: u32,
    tcp: u32,
}

impl SessionState {
    pub const NEW: SessionState = SessionState(0);

    #[inline(always)]
    pub fn expires(self) -> u32 {
        self.0 as u32
    }

    #[inline(always)]
    fn seen(self) -> u8 {
        (self.0 >> 32) as u8
    }

    #[inline(always)]
    fn exchange(self) -> Exchange {
        Exchange((self.0 >> 32) as u16)
    }

    #[inline(always)]
    pub fn is_closed(self) -> bool {
        self.seen() & SEVERAL == 0
            && (self.seen() & RESET != 0 || self.seen() & BOTH_FINS == BOTH_FINS)
    }

    /// Whether the connection has closed, and not even a last ACK is expected.
    fn is_spent(self) -> bool {
        self.is_closed() && self.seen() & (RESET | LAST_ACK) != 0
    }

    #[inline(always)]
    fn is_established(self) -> bool {
        match self.seen() & (ANSWERED | FIN_OUT | FIN_IN | RESET | SEVERAL | CROWDED) {
            seen if seen == ANSWERED | SEVERAL => self.0 >> 40 != 0,
            seen => seen & !(SEVERAL | CROWDED) == ANSWERED,
        }
    }

    pub fn name(self) -> &'static str {
        if self.is_closed() {
            "closed"
        } else if self.seen() & ANSWERED == 0 {
            "opening"
        } else if self.is_established() {
            "established"
        } else {
            "closing"
        }
    }
}

/// The flags after a segment of a session that has a single connection.
#[inline(always)]
fn with_one(mut seen: u8, PacketInfo { outbound, flags, .. }: PacketInfo) -> u8 {
    if flags & Tcp::RST != 0 {
        seen |= RESET;
    } else if flags & Tcp::FIN != 0 {
        seen |= if outbound { FIN_OUT } else { FIN_IN };
    } else if seen & BOTH_FINS == BOTH_FINS {
        seen |= LAST_ACK;
    }
    // A reset that the inside host ignored was forged or late.
    if outbound && flags & (Tcp::RST | Tcp::SYN | Tcp::ACK) == Tcp::ACK {
        seen &= !RESET;
    }
    seen | if outbound { 0 } else { ANSWERED }
}

/// A short hash of a peer. It is never zero, which marks a free tag.
fn tag(peer: u32) -> u32 {
    (peer.wrapping_mul(0x9e37_79b1) >> (32 - TAG_BITS)).max(1)
}

/// The flags and tags after a segment of a session that has several connections, or `None` if the
/// segment must not count. Tags are too short to keep strangers out, so only the inside host removes one.
#[inline(never)]
fn with_several(mut seen: u8, known: u32, packet: PacketInfo) -> Option<(u8, u32)> {
    let mut tags = [known >> TAG_BITS, known % (1 << TAG_BITS)];
    let own = tag(packet.peer);
    let place = |wanted| tags.iter().position(|&tag| tag == wanted);
    match (packet.outbound, place(own), place(0)) {
        (false, None, _) if seen & (CROWDED | ANSWERED) != CROWDED => return None,
        (false, ..) => seen |= ANSWERED,
        (true, Some(place), _) if packet.flags & (Tcp::FIN | Tcp::RST) != 0 => tags[place] = 0,
        (true, None, Some(free)) if packet.flags & Tcp::SYN != 0 => tags[free] = own,
        (true, None, None) if packet.flags & Tcp::SYN != 0 => seen |= CROWDED,
        _ => {}
    }
    Some((seen, tags[0] << TAG_BITS | tags[1]))
}

impl SessionTimeouts {
    pub fn new(settings: &Settings) -> Self {
        let [udp, tcp] = [settings.udp_timeout, settings.tcp_timeout]
            .map(|time| time.as_secs_f64().ceil().min(1e8) as u32);
        SessionTimeouts { udp, tcp }
    }

    /// The state after a packet, or `None` if the stored state is still good enough.
    #[inline(always)]
    pub fn after(self, state: SessionState, packet: PacketInfo, now: u32) -> Option<SessionState> {
        let (timeout, is_query) = match packet.protocol {
            Protocol::Tcp => return self.after_tcp(state, packet, now),
            Protocol::Udp => (self.udp, Exchange::is_query_port(packet.peer_address.port())),
            Protocol::Icmp => (ICMP, true),
        };
        let before = state.exchange();
        let with = |exchange: Exchange, expires: u32| {
            SessionState(u64::from(exchange.0) << 32 | u64::from(expires))
        };
        if !packet.outbound {
            // Inbound packets do not refresh a session, or anyone could keep it alive (RFC 4787 §13).
            let exchange = before.after_reply();
            return (exchange != before).then(|| with(exchange, state.expires()));
        }
        let exchange = before.after_request(is_query);
        let needs_writing = exchange != before || state.expires() <= now + timeout;
        needs_writing.then(|| with(exchange, now + timeout + SLACK.min(timeout)))
    }

    pub fn eviction_cost(self, protocol: Protocol, state: SessionState, now: u32) -> EvictionCost {
        // Another slice is just creating the session.
        if state == SessionState::NEW {
            return EvictionCost::Established;
        }
        if state.expires() <= now {
            return EvictionCost::Finished;
        }
        let idle = |timeout| idle_time(state.expires(), timeout, now);
        match protocol {
            Protocol::Udp => state.exchange().eviction_cost(idle(self.udp)),
            Protocol::Icmp => state.exchange().eviction_cost(idle(ICMP)),
            Protocol::Tcp if state.is_spent() => EvictionCost::Finished,
            Protocol::Tcp if state.seen() & CONFIRMED != 0 => {
                if state.is_established() {
                    EvictionCost::Established
                } else {
                    EvictionCost::Brief
                }
            }
            Protocol::Tcp if idle(self.tcp_timeout(state)) >= BRIEF_IDLE => EvictionCost::Finished,
            Protocol::Tcp => EvictionCost::Unanswered,
        }
    }

    #[inline(always)]
    fn tcp_timeout(self, state: SessionState) -> u32 {
        if state.is_established() {
            self.tcp
        } else if state.is_closed() {
            CLOSED
        } else {
            TRANSITORY.min(self.tcp)
        }
    }

    #[inline(always)]
    fn after_tcp(self, state: SessionState, packet: PacketInfo, now: u32) -> Option<SessionState> {
        let seen = state.seen();
        let known = (state.0 >> 40) as u32;
        let opens = packet.outbound && packet.flags & Tcp::SYN != 0;
        let (seen, known) = if state == SessionState::NEW || (opens && state.is_closed()) {
            (0, packet.peer)
        } else if seen & SEVERAL != 0 {
            with_several(seen, known, packet)?
        } else if packet.peer == known {
            (with_one(seen, packet), known)
        } else if opens {
            let first = if seen & FIN_OUT == 0 { tag(known) } else { 0 };
            // Two connections with one tag could not be told apart.
            let alike = if first == tag(packet.peer) { CROWDED } else { 0 };
            with_several((seen & (ANSWERED | CONFIRMED)) | SEVERAL | alike, first, packet)?
        } else {
            // A stranger can neither close a session nor keep it alive.
            return None;
        };
        let confirms = packet.outbound && packet.flags & Tcp::ACK != 0 && seen & ANSWERED != 0;
        let seen = if confirms { seen | CONFIRMED } else { seen };
        let next = SessionState(u64::from(known) << 40 | u64::from(seen) << 32);
        let timeout = self.tcp_timeout(next);
        let needs_writing = next.0 >> 32 != state.0 >> 32 || state.expires() <= now + timeout;
        needs_writing.then(|| SessionState(next.0 | u64::from(now + timeout + SLACK.min(timeout))))
    }
}
