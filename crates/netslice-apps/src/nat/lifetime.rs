//! How long a session lasts: RFC 4787 §4.3, RFC 5382 §5 and RFC 5508 §3.2.

use super::settings::{Protocol, Settings};
use crate::common::exchange::{BRIEF_IDLE, Exchange, SLACK, idle_time};
use crate::common::shares::Worth;
use netslice::wire::header::Tcp;

/// All in seconds.
const ICMP: u32 = 60;
/// For TCP that is opening or half closed.
const TRANSITORY: u32 = 240;
const CLOSED: u32 = 10;

const ANSWERED: u8 = 1;
const FIN_OUT: u8 = 2;
const FIN_IN: u8 = 4;
const RESET: u8 = 8;
/// Something has come after both FINs.
const LAST_ACK: u8 = 16;
/// The inside port talks to several peers at once. In place of a peer's hash there are then two tags,
/// for those that the inside host has not finished with.
const SEVERAL: u8 = 32;
/// There were more than two, so no end of a connection says anything.
const CROWDED: u8 = 64;
/// The inside host has acknowledged the answer, which a forged one does not.
const CONFIRMED: u8 = 128;
const TAG_BITS: u32 = 12;

/// When it ends, what TCP has been seen, and a hash of the peer that this was with. UDP and ICMP
/// have an [`Exchange`] in place of the last two.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct State(pub u64);

/// What a packet tells.
#[derive(Clone, Copy)]
pub struct Sighting {
    pub protocol: Protocol,
    pub outbound: bool,
    pub flags: u8,
    /// A hash of its address and port, in 24 bits.
    pub peer: u32,
    pub peer_end: std::net::SocketAddrV4,
}

#[derive(Clone, Copy)]
pub struct Timeouts {
    udp: u32,
    tcp: u32,
}

impl State {
    pub const NEW: State = State(0);

    #[inline(always)]
    pub fn ends(self) -> u32 {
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
            && (self.seen() & RESET != 0 || self.seen() & (FIN_OUT | FIN_IN) == FIN_OUT | FIN_IN)
    }

    /// Whether nothing more is expected of it.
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
        match self.seen() {
            _ if self.is_closed() => "closed",
            seen if seen & ANSWERED == 0 => "opening",
            _ if self.is_established() => "established",
            _ => "closing",
        }
    }
}

/// What has been seen after a packet of the one connection.
#[inline(always)]
fn with_one(mut seen: u8, Sighting { outbound, flags, .. }: Sighting) -> u8 {
    seen |= match flags {
        _ if flags & Tcp::RST != 0 => RESET,
        _ if flags & Tcp::FIN != 0 => [FIN_IN, FIN_OUT][usize::from(outbound)],
        _ if seen & (FIN_OUT | FIN_IN) == FIN_OUT | FIN_IN => LAST_ACK,
        _ => 0,
    };
    // A reset that the inside host ignored was forged or late.
    if outbound && flags & (Tcp::RST | Tcp::SYN | Tcp::ACK) == Tcp::ACK {
        seen &= !RESET;
    }
    seen | if outbound { 0 } else { ANSWERED }
}

/// Never zero.
fn tag(peer: u32) -> u32 {
    (peer.wrapping_mul(0x9e37_79b1) >> (32 - TAG_BITS)).max(1)
}

/// Tags are too short to keep strangers out, so only the inside host takes one away.
#[inline(never)]
fn with_several(mut seen: u8, known: u32, packet: Sighting) -> Option<(u8, u32)> {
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

impl Timeouts {
    pub fn new(settings: &Settings) -> Self {
        let [udp, tcp] = [settings.udp_timeout, settings.tcp_timeout]
            .map(|time| time.as_secs_f64().ceil().min(1e8) as u32);
        Timeouts { udp, tcp }
    }

    /// The state after a packet, if that is worth writing.
    #[inline(always)]
    pub fn after(self, state: State, packet: Sighting, now: u32) -> Option<State> {
        let (lasts, is_query) = match packet.protocol {
            Protocol::Tcp => return self.after_tcp(state, packet, now),
            Protocol::Udp => (self.udp, Exchange::is_query_port(packet.peer_end.port())),
            Protocol::Icmp => (ICMP, true),
        };
        let before = state.exchange();
        let with =
            |exchange: Exchange, ends: u32| State(u64::from(exchange.0) << 32 | u64::from(ends));
        if !packet.outbound {
            // It lasts no longer, or anyone outside could keep it for ever (RFC 4787 §13).
            let exchange = before.after_reply();
            return (exchange != before).then(|| with(exchange, state.ends()));
        }
        let exchange = before.after_request(is_query);
        let is_worth_writing = exchange != before || state.ends() <= now + lasts;
        is_worth_writing.then(|| with(exchange, now + lasts + SLACK.min(lasts)))
    }

    /// What would be lost with a session.
    pub fn worth(self, protocol: Protocol, state: State, now: u32) -> Worth {
        let idle = |lasts| idle_time(state.ends(), lasts, now);
        match protocol {
            // It is just being begun.
            _ if state == State::NEW => Worth::Established,
            _ if state.ends() <= now => Worth::Finished,
            Protocol::Udp => state.exchange().worth(idle(self.udp)),
            Protocol::Icmp => state.exchange().worth(idle(ICMP)),
            Protocol::Tcp if state.is_spent() => Worth::Finished,
            Protocol::Tcp if state.seen() & CONFIRMED != 0 => {
                if state.is_established() {
                    Worth::Established
                } else {
                    Worth::Brief
                }
            }
            Protocol::Tcp if idle(self.tcp_lasts(state)) >= BRIEF_IDLE => Worth::Finished,
            Protocol::Tcp => Worth::Unanswered,
        }
    }

    #[inline(always)]
    fn tcp_lasts(self, state: State) -> u32 {
        if state.is_established() {
            self.tcp
        } else if state.is_closed() {
            CLOSED
        } else {
            TRANSITORY.min(self.tcp)
        }
    }

    #[inline(always)]
    fn after_tcp(self, state: State, packet: Sighting, now: u32) -> Option<State> {
        let seen = state.seen();
        let known = (state.0 >> 40) as u32;
        let opens = packet.outbound && packet.flags & Tcp::SYN != 0;
        let (seen, known) = match () {
            () if state == State::NEW || opens && state.is_closed() => (0, packet.peer),
            () if seen & SEVERAL != 0 => with_several(seen, known, packet)?,
            () if packet.peer == known => (with_one(seen, packet), known),
            () if opens => {
                let first = if seen & FIN_OUT == 0 { tag(known) } else { 0 };
                // Two connections with one tag could not be told apart.
                let alike = if first == tag(packet.peer) { CROWDED } else { 0 };
                with_several(seen & (ANSWERED | CONFIRMED) | SEVERAL | alike, first, packet)?
            }
            // A stranger can neither close a session nor keep it.
            () => return None,
        };
        let confirms = packet.outbound && packet.flags & Tcp::ACK != 0 && seen & ANSWERED != 0;
        let seen = if confirms { seen | CONFIRMED } else { seen };
        let next = State(u64::from(known) << 40 | u64::from(seen) << 32);
        let lasts = self.tcp_lasts(next);
        (next.0 >> 32 != state.0 >> 32 || state.ends() <= now + lasts)
            .then(|| State(next.0 | u64::from(now + lasts + SLACK.min(lasts))))
    }
}
