//! How long a session lasts: RFC 4787 §4.3, RFC 5382 §5 and RFC 5508 §3.2.

use super::settings::{Protocol, Settings};
use netslice::wire::header::Tcp;

/// All in seconds.
const ICMP: u32 = 60;
/// For TCP that is opening or half closed.
const TRANSITORY: u32 = 240;
const CLOSED: u32 = 10;
/// A session lasts up to this much longer than it must, so that few of its packets write to it.
const SLACK: u32 = 8;

const ANSWERED: u8 = 1;
const FIN_OUT: u8 = 2;
const FIN_IN: u8 = 4;
const RESET: u8 = 8;
/// The inside port talks to several peers at once, so the end of one connection says nothing.
const SEVERAL: u8 = 16;

/// When it ends, what TCP has been seen, and a hash of the peer that this was with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct State(pub u64);

/// What a packet tells.
#[derive(Clone, Copy)]
pub struct Sighting {
    pub protocol: Protocol,
    pub outbound: bool,
    pub flags: u8,
    /// 24 bits.
    pub peer: u32,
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
    pub fn is_closed(self) -> bool {
        self.seen() & SEVERAL == 0
            && (self.seen() & RESET != 0 || self.seen() & (FIN_OUT | FIN_IN) == FIN_OUT | FIN_IN)
    }

    pub fn name(self) -> &'static str {
        match self.seen() {
            _ if self.is_closed() => "closed",
            seen if seen & ANSWERED == 0 => "opening",
            seen if seen & SEVERAL == 0 && seen & (FIN_OUT | FIN_IN) != 0 => "closing",
            _ => "established",
        }
    }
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
        let lasts = match packet.protocol {
            Protocol::Tcp => return self.after_tcp(state, packet, now),
            // Or anyone outside could keep it for ever (RFC 4787 §13).
            _ if !packet.outbound => return None,
            Protocol::Udp => self.udp,
            Protocol::Icmp => ICMP,
        };
        (state.ends() <= now + lasts).then(|| State((now + lasts + SLACK.min(lasts)).into()))
    }

    #[inline(always)]
    fn after_tcp(
        self,
        state: State,
        Sighting { outbound, flags, peer, .. }: Sighting,
        now: u32,
    ) -> Option<State> {
        let (mut seen, mut known) = (state.seen(), (state.0 >> 40) as u32);
        let opens = flags & (Tcp::SYN | Tcp::ACK) == Tcp::SYN;
        if state == State::NEW || outbound && opens && state.is_closed() {
            (seen, known) = (0, peer);
        } else if peer != known {
            // A stranger can neither close a session nor keep it.
            if !outbound || flags & Tcp::RST != 0 {
                return None;
            }
            seen |= SEVERAL | ANSWERED;
        }
        seen |= match flags {
            _ if flags & Tcp::RST != 0 => RESET,
            _ if flags & Tcp::FIN != 0 => {
                if outbound {
                    FIN_OUT
                } else {
                    FIN_IN
                }
            }
            _ => 0,
        };
        // A reset that the inside host ignored was forged or late.
        if outbound && flags & (Tcp::RST | Tcp::SYN | Tcp::ACK) == Tcp::ACK {
            seen &= !RESET;
        }
        let next = State(
            u64::from(known) << 40 | u64::from(seen | if outbound { 0 } else { ANSWERED }) << 32,
        );
        let lasts = match next.seen() {
            _ if next.is_closed() => CLOSED,
            seen if seen & SEVERAL != 0 || seen & (ANSWERED | FIN_OUT | FIN_IN) == ANSWERED => {
                self.tcp
            }
            _ => TRANSITORY.min(self.tcp),
        };
        (next.0 >> 32 != state.0 >> 32 || state.ends() <= now + lasts)
            .then(|| State(next.0 | u64::from(now + lasts + SLACK.min(lasts))))
    }
}
