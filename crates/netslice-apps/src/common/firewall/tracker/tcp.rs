//! Following a TCP connection from the middle, so that each segment gets the state that Linux would
//! give it.
//!
//! The bounds on sequence numbers are those of van Rooij, "Real Stateful TCP Packet Filtering in IP
//! Filter" (2001). The tests compare every verdict with the kernel's.

use crate::common::firewall::packet::tcp_options;
use netslice::flow_offload::Window;
use netslice::wire::header::Tcp;
use zerocopy::{FromBytes, Immutable, IntoBytes, transmute};

/// The states, numbered as in `enum tcp_conntrack`.
pub mod state {
    pub const NONE: u8 = 0;
    pub const SYN_SENT: u8 = 1;
    pub const SYN_RECEIVED: u8 = 2;
    pub const ESTABLISHED: u8 = 3;
    pub const FIN_WAIT: u8 = 4;
    pub const CLOSE_WAIT: u8 = 5;
    pub const LAST_ACK: u8 = 6;
    pub const TIME_WAIT: u8 = 7;
    pub const CLOSED: u8 = 8;
    /// Both ends have sent a SYN.
    pub const SIMULTANEOUS_OPEN: u8 = 9;
}
use state::*;

const URG: u8 = 0x20;
const ECE: u8 = 0x40;
const WINDOW_SCALE_OPTION: u8 = 3;
const SACK_PERMITTED_OPTION: u8 = 4;
const SACK_OPTION: u8 = 5;
/// An acknowledgment may lag behind by the sender's window, or by this much if that is more.
const MIN_ACK_LAG: u32 = 66_000;

// The bits of `Peer::flags`.
const SCALES_WINDOW: u8 = 1;
const PERMITS_SACK: u8 = 2;
const HAS_CLOSED_FIRST: u8 = 4;
/// Its segments pass whatever their numbers, since the handshake was not seen.
const IS_UNCHECKED: u8 = 8;
const HAS_ACKNOWLEDGED: u8 = 16;
// Further bits of `Last::flags`.
const MAY_BE_CHALLENGED: u8 = 32;
const OPENS_SIMULTANEOUSLY: u8 = 64;

#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
enum Kind {
    Syn = 1,
    SynAck,
    Fin,
    Ack,
    Reset,
}

/// The fields of one segment.
#[derive(Clone, Copy)]
pub struct Segment<'packet> {
    bytes: &'packet [u8],
    kind: Kind,
    flags: u8,
    sequence: u32,
    /// The number after its last byte, SYN or FIN.
    end: u32,
    acknowledgment: u32,
    window: u16,
}

impl<'packet> Segment<'packet> {
    /// Returns `None` for a bad header length, and for flags that TCP never combines.
    #[inline(always)]
    pub fn read(bytes: &'packet [u8]) -> Option<Self> {
        const SYN_ACK: u8 = Tcp::SYN | Tcp::ACK;
        const FIN_ACK: u8 = Tcp::FIN | Tcp::ACK;
        let tcp = Tcp::view(bytes).filter(|tcp| tcp.header_len() >= Tcp::LEN)?;
        let data = bytes.len().checked_sub(tcp.header_len())? as u32;
        let flags = tcp.flags() & !(Tcp::PSH | ECE | Tcp::CWR);
        let kind = match flags & !URG {
            Tcp::ACK => Kind::Ack,
            Tcp::SYN => Kind::Syn,
            FIN_ACK => Kind::Fin,
            _ if flags == SYN_ACK => Kind::SynAck,
            _ if flags & !Tcp::ACK == Tcp::RST => Kind::Reset,
            _ => return None,
        };
        let len = data + u32::from(flags & (Tcp::SYN | Tcp::FIN) != 0);
        Some(Segment {
            bytes,
            kind,
            flags,
            sequence: tcp.sequence(),
            end: tcp.sequence().wrapping_add(len),
            acknowledgment: tcp.acknowledgment(),
            window: tcp.window(),
        })
    }

    pub fn is_reset(&self) -> bool {
        self.kind == Kind::Reset
    }

    pub fn is_syn(&self) -> bool {
        self.kind == Kind::Syn
    }

    fn has(&self, flag: u8) -> bool {
        self.flags & flag != 0
    }

    /// The flags and the window scale that its options announce, if it has any options.
    fn announced(&self) -> Option<(u8, u8)> {
        Tcp::view(self.bytes).filter(|tcp| tcp.header_len() > Tcp::LEN)?;
        Some(tcp_options(self.bytes).fold((0, 0), |(flags, scale), option| match *option {
            [WINDOW_SCALE_OPTION, _, shift] => (flags | SCALES_WINDOW, shift.min(14)),
            [SACK_PERMITTED_OPTION, _] => (flags | PERMITS_SACK, scale),
            _ => (flags, scale),
        }))
    }

    /// The highest number that it acknowledges, selectively or not.
    #[inline(always)]
    fn highest_acknowledged(&self) -> u32 {
        let is_sack = |option: &&[u8]| option[0] == SACK_OPTION && option.len() % 8 == 2;
        let blocks = tcp_options(self.bytes).find(is_sack).map_or(&[][..], |option| &option[2..]);
        let right_edges =
            blocks.as_chunks::<8>().0.iter().map(|block| u64::from_be_bytes(*block) as u32);
        right_edges.fold(self.acknowledgment, later_of)
    }
}

/// Compares sequence numbers, which wrap around.
#[inline(always)]
fn is_after(one: u32, other: u32) -> bool {
    (other.wrapping_sub(one) as i32) < 0
}

#[inline(always)]
fn later_of(one: u32, other: u32) -> u32 {
    if is_after(other, one) { other } else { one }
}

/// What one end has sent, and may send.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Peer {
    /// The number after the last that it has sent.
    end: u32,
    /// The highest number that the other end's window allows it.
    max_end: u32,
    /// Its largest window so far, or zero before its first segment.
    max_window: u32,
    max_acknowledged: u32,
}

/// The last segment that a later one may have to be understood by.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Last {
    end: u32,
    acknowledgment: u32,
    window: u16,
    /// A [`Kind`], or zero.
    kind: u8,
    is_reply: u8,
}

/// The state of a connection. Arrays have the originator first.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct TcpState {
    /// When the connection began, in seconds. Only UDP needs it, so offloaded TCP keeps another number here.
    pub started: u32,
    pub state: u8,
    /// What the last SYN that was let pass has announced.
    last_flags: u8,
    last_scale: u8,
    unused: u8,
    flags: [u8; 2],
    scales: [u8; 2],
    last: Last,
    peers: [Peer; 2],
}

/// What a segment means for its connection.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Judgement {
    Advances,
    /// It belongs to the connection, but neither changes its state nor keeps it alive.
    Tolerated,
    Invalid,
    /// It begins a new connection in the place of this one.
    Reopens,
}

/// The state after a segment of `kind`, or else what to make of that segment.
#[inline(always)]
fn transition(from: u8, kind: Kind, is_reply: bool) -> Result<u8, Judgement> {
    Ok(match (kind, from, is_reply) {
        (Kind::Ack, ESTABLISHED, _) | (Kind::Ack, NONE | SYN_RECEIVED, false) => ESTABLISHED,
        (Kind::Ack, SYN_RECEIVED, true) => SYN_RECEIVED,
        (Kind::Ack, FIN_WAIT | CLOSE_WAIT, _) => CLOSE_WAIT,
        (Kind::Ack, LAST_ACK | TIME_WAIT, _) | (Kind::Fin, TIME_WAIT, _) => TIME_WAIT,
        (Kind::Ack | Kind::Fin, CLOSED, _) | (Kind::Reset, SYN_SENT.., _) => CLOSED,
        (Kind::Fin, SYN_RECEIVED | ESTABLISHED, _) => FIN_WAIT,
        (Kind::Fin, FIN_WAIT..=LAST_ACK, _) => LAST_ACK,
        (Kind::Syn, NONE | SYN_SENT | CLOSED, false) | (Kind::Syn, TIME_WAIT, _) => SYN_SENT,
        (Kind::Syn, SIMULTANEOUS_OPEN, _) | (Kind::Syn, SYN_SENT, true) => SIMULTANEOUS_OPEN,
        (Kind::SynAck, SIMULTANEOUS_OPEN, _) => SYN_RECEIVED,
        (Kind::SynAck, SYN_SENT, true) | (Kind::SynAck, SYN_RECEIVED, false) => SYN_RECEIVED,
        // The ends may know better than we do, so they get to see these.
        (Kind::Ack, SYN_SENT | SIMULTANEOUS_OPEN, true)
        | (Kind::Syn, SYN_RECEIVED..=LAST_ACK, false)
        | (Kind::SynAck, SYN_RECEIVED..=CLOSED, true) => return Err(Judgement::Tolerated),
        _ => return Err(Judgement::Invalid),
    })
}

impl TcpState {
    pub const WORDS: usize = size_of::<Self>() / 4;

    #[inline(always)]
    pub fn from_words(words: [u32; Self::WORDS]) -> Self {
        transmute!(words)
    }

    #[inline(always)]
    pub fn to_words(self) -> [u32; Self::WORDS] {
        transmute!(self)
    }

    /// A connection in `state` whose sequence numbers are not known.
    pub fn unchecked(state: u8) -> Self {
        TcpState { state, flags: [IS_UNCHECKED | PERMITS_SACK; 2], ..Self::default() }
    }

    pub fn is_unchecked(&self, sender: usize) -> bool {
        self.flags[sender] & IS_UNCHECKED != 0
    }

    pub fn has_acknowledged(&self, sender: usize) -> bool {
        self.flags[sender] & HAS_ACKNOWLEDGED != 0
    }

    pub fn scale(&self, sender: usize) -> u8 {
        self.scales[sender]
    }

    /// The numbers that the kernel's program needs, and moves on.
    pub fn windows(&self) -> [Window; 2] {
        [0, 1].map(|sender| Window {
            end: self.peers[sender].end,
            limit: self.peers[1 - sender].max_end,
            acknowledged: self.peers[sender].max_acknowledged,
            largest: self.peers[sender].max_window,
        })
    }

    /// Takes over the numbers from the kernel's program.
    pub fn catch_up(&mut self, windows: [Window; 2]) {
        // Those may be gigabytes ahead, so they count unless another slice has just got a little further.
        const MAX_LEAD: u32 = 1 << 24;
        let newer = |own: u32, shared: u32| {
            if own.wrapping_sub(shared) < MAX_LEAD { own } else { shared }
        };
        for (sender, Window { end, limit, acknowledged, largest }) in
            windows.into_iter().enumerate()
        {
            let own = &mut self.peers[sender];
            own.end = newer(own.end, end);
            own.max_acknowledged = newer(own.max_acknowledged, acknowledged);
            own.max_window = own.max_window.max(largest);
            let other = &mut self.peers[1 - sender];
            other.max_end = newer(other.max_end, limit);
        }
    }

    /// Remembers a segment that the kernel's program has passed, for the reset that may follow it.
    pub fn note_last_ack(&mut self, sender: usize, end: u32) {
        self.last = Last { end, kind: Kind::Ack as u8, is_reply: sender as u8, ..self.last };
    }

    /// A connection that is to begin with `segment`, which is a SYN or, with `picks_up`, an ACK.
    pub fn before(segment: &Segment<'_>, picks_up: bool) -> Option<Self> {
        let mut new = match segment.kind {
            Kind::Syn => Self::default(),
            Kind::Ack if picks_up => Self::unchecked(NONE),
            _ => return None,
        };
        new.restart(0, segment);
        if segment.kind == Kind::Ack {
            new.flags[0] = new.flags[1];
            new.peers[0].max_end = segment.end.wrapping_add(new.peers[0].max_window);
        }
        Some(new)
    }

    /// Takes the numbers and the options of one end from its SYN.
    fn restart(&mut self, sender: usize, syn: &Segment<'_>) {
        self.peers[sender].end = syn.end;
        self.peers[sender].max_end = syn.end;
        self.peers[sender].max_window = u32::from(syn.window).max(1);
        if let Some((flags, scale)) = syn.announced().filter(|_| syn.has(Tcp::SYN)) {
            self.flags[sender] = self.flags[sender] & IS_UNCHECKED | flags;
            self.scales[sender] = scale;
        }
        // Windows are scaled only if both ends have asked for it (RFC 7323 §2.2).
        if sender == 1 && self.flags[0] & self.flags[1] & SCALES_WINDOW == 0 {
            self.scales = [0; 2];
        }
    }

    fn last_was(&self, kind: Kind, is_reply: bool) -> bool {
        self.last.kind == kind as u8 && self.last.is_reply == u8::from(is_reply)
    }

    /// Judges a segment, and updates the state. The flags are those of the connection. With
    /// `is_liberal` no sequence number makes a segment invalid.
    #[inline(always)]
    pub fn judge(
        &mut self,
        segment: &Segment<'_>,
        is_reply: bool,
        seen: Seen,
        is_liberal: bool,
    ) -> Judgement {
        let from = self.state;
        let mut checks_window = true;
        let next = match transition(from, segment.kind, is_reply) {
            Ok(ESTABLISHED) => Ok(ESTABLISHED),
            Ok(CLOSED) if segment.is_reset() => {
                self.judge_reset(segment, is_reply, seen, &mut checks_window)
            }
            other => self.judge_unusual(other, segment, is_reply),
        };
        let next = match next {
            Ok(next) => next,
            Err(judgement) => return judgement,
        };
        let sender = usize::from(is_reply);
        if checks_window
            && let Err(judgement) = self.check_window(segment, sender)
            && !is_liberal
            && self.flags[sender] & IS_UNCHECKED == 0
        {
            if judgement == Judgement::Invalid {
                self.note_invalid(segment, is_reply, seen);
            }
            return judgement;
        }
        self.last.kind = segment.kind as u8;
        self.last.is_reply = is_reply.into();
        self.state = next;
        if next == FIN_WAIT && from != FIN_WAIT {
            self.flags[sender] |= HAS_CLOSED_FIRST;
        }
        Judgement::Advances
    }

    /// A FIN or a reset outside the window is remembered, unless it answers another.
    fn note_invalid(&mut self, segment: &Segment<'_>, is_reply: bool, seen: Seen) {
        let endings = [Kind::Fin, Kind::Reset];
        let is_answer = endings.into_iter().any(|kind| self.last_was(kind, !is_reply));
        if seen.is_assured && endings.contains(&segment.kind) && !is_answer {
            self.last.kind = segment.kind as u8;
            self.last.is_reply = is_reply.into();
        }
    }

    #[inline(never)]
    fn judge_unusual(
        &mut self,
        transition: Result<u8, Judgement>,
        segment: &Segment<'_>,
        is_reply: bool,
    ) -> Result<u8, Judgement> {
        match transition {
            Ok(SYN_SENT) if self.state >= TIME_WAIT => {
                let was_closed = (self.flags[0] | self.flags[1]) & HAS_CLOSED_FIRST != 0;
                if was_closed || self.last_was(Kind::Reset, is_reply) {
                    return Err(Judgement::Reopens);
                }
                self.tolerate(segment, is_reply)
            }
            Err(Judgement::Tolerated) => self.tolerate(segment, is_reply),
            // This ACK answers a SYN that was let pass (RFC 5961 §4), and not the last FIN.
            Ok(TIME_WAIT)
                if self.state == LAST_ACK
                    && self.last_was(Kind::Syn, !is_reply)
                    && self.last_flags & MAY_BE_CHALLENGED != 0 =>
            {
                self.last_flags &= !MAY_BE_CHALLENGED;
                Err(Judgement::Tolerated)
            }
            Ok(SIMULTANEOUS_OPEN) => {
                self.last_flags |= OPENS_SIMULTANEOUSLY;
                transition
            }
            Ok(SYN_RECEIVED)
                if segment.kind == Kind::Ack && self.last_flags & OPENS_SIMULTANEOUSLY != 0 =>
            {
                Ok(ESTABLISHED)
            }
            _ => transition,
        }
    }

    /// Remembers a segment that does not fit the state. If it answers a SYN that did not fit either,
    /// the two ends have begun anew, and the state follows them.
    fn tolerate(&mut self, segment: &Segment<'_>, is_reply: bool) -> Result<u8, Judgement> {
        let sender = usize::from(is_reply);
        if segment.kind == Kind::SynAck
            && self.last_was(Kind::Syn, !is_reply)
            && segment.acknowledgment == self.last.end
        {
            let opener = &mut self.peers[1 - sender];
            opener.end = self.last.end;
            opener.max_end = self.last.end;
            opener.max_window = u32::from(self.last.window).max(1);
            self.last_flags &= !MAY_BE_CHALLENGED;
            self.flags[1 - sender] = self.last_flags;
            self.scales[1 - sender] = self.last_scale;
            self.peers[sender] = Peer::default();
            self.flags[sender] &= IS_UNCHECKED;
            self.scales[sender] = 0;
            return Ok(SYN_RECEIVED);
        }
        self.last = Last {
            end: segment.end,
            window: segment.window,
            kind: segment.kind as u8,
            is_reply: is_reply.into(),
            ..self.last
        };
        if segment.is_syn() && !is_reply {
            (self.last_flags, self.last_scale) = segment.announced().unwrap_or_default();
            if self.state == LAST_ACK {
                self.last_flags |= MAY_BE_CHALLENGED;
            }
        }
        if self.state == SYN_SENT && segment.kind == Kind::Ack {
            self.last.acknowledgment = segment.acknowledgment;
        }
        Err(Judgement::Tolerated)
    }

    /// The state after a reset. `checks_window` is cleared for one that answers what was let pass.
    #[inline(never)]
    fn judge_reset(
        &self,
        reset: &Segment<'_>,
        is_reply: bool,
        seen: Seen,
        checks_window: &mut bool,
    ) -> Result<u8, Judgement> {
        // The ports of a closing connection may be in use again, with other numbers.
        if (FIN_WAIT..=CLOSED).contains(&self.state) {
            *checks_window = false;
            return Ok(CLOSED);
        }
        let receiver = usize::from(!is_reply);
        let follows_syn = self.last.kind == Kind::Syn as u8;
        let mut next = CLOSED;
        if self.flags[receiver] & HAS_ACKNOWLEDGED != 0 && !follows_syn {
            let expected = self.peers[receiver].max_acknowledged;
            let is_established = self.state == ESTABLISHED && seen.is_assured;
            if is_after(expected, reset.sequence) && (is_established || reset.sequence != 0) {
                return Err(Judgement::Invalid);
            }
            let ends_a_train =
                self.last_was(Kind::Ack, is_reply) && reset.sequence == self.last.end;
            if !is_established || reset.sequence == expected || ends_a_train {
                return Ok(CLOSED);
            }
            // The receiver will challenge an inexact reset (RFC 5961 §3.2), so the connection stays.
            next = self.state;
        }
        let answers_last = (seen.has_reply && self.last_was(Kind::Syn, !is_reply))
            || (!seen.is_assured && self.last_was(Kind::Ack, !is_reply));
        let answers_challenge = self.state == SYN_SENT && self.last_was(Kind::Ack, true);
        *checks_window = !(answers_last && reset.acknowledgment == self.last.end
            || answers_challenge && reset.sequence == self.last.acknowledgment);
        Ok(next)
    }

    /// Learns the numbers of an end from its first segment, or from a new SYN. Returns false if there
    /// is nothing to check that segment against.
    #[inline(never)]
    fn learn(&mut self, segment: &Segment<'_>, sender: usize, acknowledged: u32) -> bool {
        let is_first = self.peers[sender].max_window == 0;
        if segment.has(Tcp::SYN) {
            let is_opening = matches!(self.state, SYN_SENT | SYN_RECEIVED);
            // The true answer to a SYN counts, whatever forged segments have come before it.
            let is_answer = self.state == SYN_SENT
                && segment.kind == Kind::SynAck
                && segment.acknowledgment == self.peers[0].end;
            if is_first
                || is_answer
                || (is_opening && is_after(segment.end, self.peers[sender].end))
            {
                self.restart(sender, segment);
                return segment.has(Tcp::ACK) || (!is_first && sender == 0);
            }
            return true;
        }
        let own = &mut self.peers[sender];
        own.end = segment.end;
        own.max_window = (u32::from(segment.window) << self.scales[sender]).max(1);
        own.max_end = segment.end.wrapping_add(own.max_window);
        let other = &mut self.peers[1 - sender];
        if other.max_window == 0 {
            other.end = acknowledged;
            other.max_end = acknowledged;
        } else if acknowledged == other.end.wrapping_add(1) {
            // This answers a keep-alive, which was one below the next number.
            other.end = acknowledged;
        }
        true
    }

    /// Checks that a segment is within both windows, and moves them on.
    #[inline(always)]
    fn check_window(&mut self, segment: &Segment<'_>, sender: usize) -> Result<(), Judgement> {
        let receiver = 1 - sender;
        let Segment { mut sequence, mut end, mut acknowledgment, .. } = *segment;
        let may_sack = self.flags[receiver] & PERMITS_SACK != 0;
        let mut highest = if may_sack { segment.highest_acknowledged() } else { acknowledgment };
        let is_learning = self.peers[sender].max_window == 0 || segment.has(Tcp::SYN);
        if is_learning && !self.learn(segment, sender, highest) {
            return Ok(());
        }
        let (mut own, mut other) = (self.peers[sender], self.peers[receiver]);
        if !segment.has(Tcp::ACK) || (segment.is_reset() && acknowledgment == 0) {
            acknowledgment = other.end;
            highest = other.end;
        }
        if segment.is_reset() && sequence == 0 && self.state == SYN_SENT {
            sequence = own.end;
            end = own.end;
        }

        let acknowledges_unsent = is_after(highest, other.end);
        let is_old_ack = is_after(other.end.wrapping_sub(own.max_window.max(MIN_ACK_LAG)), highest);
        let is_old_data =
            other.max_window != 0 && is_after(own.end.wrapping_sub(other.max_window), end);
        if is_after(sequence, own.max_end) {
            // Some stacks send a little more than they may, and their peers acknowledge it.
            let is_slight = end.wrapping_sub(own.max_end).wrapping_add(1) <= other.max_window;
            if other.max_window == 0
                || !is_slight
                || acknowledges_unsent
                || is_old_ack
                || is_old_data
            {
                return Err(Judgement::Invalid);
            }
            self.peers[sender].end = end;
            return Err(Judgement::Tolerated);
        }
        if acknowledges_unsent {
            return Err(Judgement::Invalid);
        }
        if is_old_data || is_old_ack {
            return Err(Judgement::Tolerated);
        }

        let scale = if segment.has(Tcp::SYN) { 0 } else { self.scales[sender] };
        let window = u32::from(segment.window) << scale;
        own.max_window =
            own.max_window.max(window.wrapping_add(highest.wrapping_sub(acknowledgment)));
        own.end = later_of(own.end, end);
        if segment.has(Tcp::ACK) {
            let is_first = self.flags[sender] & HAS_ACKNOWLEDGED == 0;
            own.max_acknowledged = if is_first {
                acknowledgment
            } else {
                later_of(own.max_acknowledged, acknowledgment)
            };
            self.flags[sender] |= HAS_ACKNOWLEDGED;
        }
        if other.max_window != 0 && is_after(end, own.max_end) {
            other.max_window = other.max_window.wrapping_add(end.wrapping_sub(own.max_end));
        }
        let edge = highest.wrapping_add(window);
        if !is_after(other.max_end, edge) {
            // A closed window may still be probed with one byte.
            other.max_end = edge.wrapping_add((window == 0).into());
        }
        self.peers[sender] = own;
        self.peers[receiver] = other;
        if segment.kind == Kind::Ack {
            self.last = Last { end, acknowledgment, window: segment.window, ..self.last };
        }
        Ok(())
    }
}

/// What has been seen of a connection.
#[derive(Clone, Copy)]
pub struct Seen {
    pub has_reply: bool,
    /// Whether its handshake has been completed.
    pub is_assured: bool,
}
