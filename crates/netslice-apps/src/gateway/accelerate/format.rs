//! The wire format of a tunnel with FEC or deduplication. `docs/gateway-protocol.md` has the
//! layout.

use crate::gateway::Features;
use netslice::wire::header::Ethernet;
use netslice::{Frame, NoRoom, Time};

/// The ESP next header of these packets, which is reserved for experiments (RFC 3692).
pub const NEXT_HEADER: u8 = 253;
/// The EtherType of these packets between the stages, from IEEE 802's local experimental range. The
/// first byte of such a frame holds its traffic class.
pub const ETHER_TYPE: u16 = 0x88b5;

/// The version of these headers, which a handshake announces too.
pub const VERSION: u8 = 2;
// The lengths of the headers.
const COMMON: usize = 6;
pub const NUMBERED: usize = 18;
/// The value of `back` that says that no repair will cover this packet or any earlier one.
pub const UNPROTECTED: u16 = u16::MAX;
/// The longest packet in a tunnel with FEC, which bounds the decoder's memory.
pub const LONGEST: usize = 9000;
/// The number of sequence spaces in a tunnel. Each slice numbers its packets in its own space.
pub const SEQUENCE_SPACES: usize = 16;

/// The most bytes that these headers add to a packet.
#[inline]
pub fn overhead(features: &Features) -> usize {
    match (features.fec, features.dedup) {
        (None, None) => 0,
        (None, Some(_)) => COMMON + super::dedup::HEADER,
        (Some(_), None) => NUMBERED,
        (Some(_), Some(_)) => NUMBERED + super::dedup::HEADER,
    }
}

/// A wire timestamp: microseconds, modulo 2³².
#[inline]
pub fn clock(time: Time) -> u32 {
    (time.as_nanos() / 1000) as u32
}

/// The microseconds from one wire timestamp to another, which are negative if it is earlier.
#[inline]
pub fn micros_between(from: u32, to: u32) -> i64 {
    (to.wrapping_sub(from) as i32).into()
}

/// The fields that every numbered header has.
#[derive(Clone, Copy)]
pub struct Sequence {
    /// The sequence space.
    pub space: u8,
    /// A data packet's sequence number, or the last one that a repair or a probe is about.
    pub number: u32,
    /// When the packet left the sender.
    pub clock: u32,
}

/// The header at the start of the ESP payload. `resend_millis` is how long the sender resends a
/// packet after its loss, or zero if it does not.
#[derive(Clone, Copy)]
pub enum Header {
    /// A data packet in a tunnel without FEC.
    Plain { space: u8 },
    /// A data packet. No later repair covers a packet more than `back` before this one.
    Data { sequence: Sequence, back: u16, resend_millis: u16 },
    /// The XOR of `count` packets that are `stride` apart. `lens` is the XOR of their lengths.
    Repair { sequence: Sequence, stride: u8, count: u8, lens: u16 },
    /// A [`ReceiverReport`] about one of the addressee's sequence spaces follows.
    Report { space: u8 },
    /// A data packet that was reported missing.
    Resent { sequence: Sequence },
    /// Names the last packet sent, and asks for a report. The last `kept` can still be resent.
    Probe { sequence: Sequence, kept: u16, resend_millis: u16 },
}

/// The fields by which received frames are sorted into runs.
#[derive(Clone, Copy, PartialEq)]
pub struct Origin {
    pub epoch: u32,
    pub space: u8,
    pub is_report: bool,
}

const PLAIN: u8 = 0;
const DATA: u8 = 1;
const REPAIR: u8 = 2;
const REPORT: u8 = 3;
const RESENT: u8 = 4;
const PROBE: u8 = 5;

/// The version of a frame's header, if it has one of these.
#[inline]
pub fn version(frame: &[u8]) -> Option<u8> {
    let &[.., high, low, first] = frame.first_chunk::<{ Ethernet::LEN + 1 }>()?;
    (u16::from_be_bytes([high, low]) == ETHER_TYPE).then_some(first >> 4)
}

impl Origin {
    /// Returns `None` unless the frame has a header of our version.
    #[inline]
    pub fn of(frame: &[u8]) -> Option<Self> {
        let &[.., first, a, b, c, d, space] = frame.first_chunk::<{ Ethernet::LEN + COMMON }>()?;
        let epoch = u32::from_be_bytes([a, b, c, d]);
        let is_report = first & 0x0f == REPORT;
        (version(frame)? == VERSION).then_some(Origin { epoch, space, is_report })
    }
}

impl Header {
    #[inline]
    pub fn len(&self) -> usize {
        if self.sequence().is_some() { NUMBERED } else { COMMON }
    }

    #[inline]
    pub fn sequence(&self) -> Option<Sequence> {
        match *self {
            Header::Plain { .. } | Header::Report { .. } => None,
            Header::Data { sequence, .. }
            | Header::Repair { sequence, .. }
            | Header::Resent { sequence }
            | Header::Probe { sequence, .. } => Some(sequence),
        }
    }

    /// Returns `None` for a truncated header, and for another version.
    #[inline]
    pub fn read(frame: &[u8]) -> Option<Self> {
        let bytes = frame.get(Ethernet::LEN..)?;
        let &[first, .., space] = bytes.first_chunk::<COMMON>()?;
        let kind = first ^ VERSION << 4;
        match kind {
            PLAIN => return Some(Header::Plain { space }),
            REPORT => return Some(Header::Report { space }),
            _ => {}
        }
        let [number, clock, rest] = bytes.get(COMMON..NUMBERED)?.as_chunks().0 else { return None };
        let number = u32::from_be_bytes(*number);
        let sequence = Sequence { space, number, clock: u32::from_be_bytes(*clock) };
        let high = u16::from_be_bytes([rest[0], rest[1]]);
        let low = u16::from_be_bytes([rest[2], rest[3]]);
        match kind {
            DATA => Some(Header::Data { sequence, back: high, resend_millis: low }),
            REPAIR => Some(Header::Repair { sequence, stride: rest[0], count: rest[1], lens: low }),
            RESENT => Some(Header::Resent { sequence }),
            PROBE => Some(Header::Probe { sequence, kept: high, resend_millis: low }),
            _ => None,
        }
    }

    /// Writes the Ethernet header and this header at the start of `frame`, which must have room.
    #[inline]
    pub fn write(&self, epoch: u32, class: u8, frame: &mut [u8]) {
        let (ethernet, bytes) = frame.split_at_mut(Ethernet::LEN);
        ethernet[0] = class;
        ethernet[12..].copy_from_slice(&ETHER_TYPE.to_be_bytes());
        let mut numbered = |kind: u8, sequence: Sequence, high: u16, low: u16| {
            let words = [sequence.number, sequence.clock, u32::from(high) << 16 | u32::from(low)];
            bytes[COMMON..NUMBERED].copy_from_slice(words.map(u32::to_be_bytes).as_flattened());
            (kind, sequence.space)
        };
        let (kind, space) = match *self {
            Header::Plain { space } => (PLAIN, space),
            Header::Report { space } => (REPORT, space),
            Header::Data { sequence, back, resend_millis } => {
                numbered(DATA, sequence, back, resend_millis)
            }
            Header::Repair { sequence, stride, count, lens } => {
                numbered(REPAIR, sequence, u16::from_be_bytes([stride, count]), lens)
            }
            Header::Resent { sequence } => numbered(RESENT, sequence, 0, 0),
            Header::Probe { sequence, kept, resend_millis } => {
                numbered(PROBE, sequence, kept, resend_millis)
            }
        };
        bytes[0] = VERSION << 4 | kind;
        bytes[1..5].copy_from_slice(&epoch.to_be_bytes());
        bytes[5] = space;
    }

    /// Inserts this header behind the frame's Ethernet header.
    #[inline]
    pub fn wrap(&self, epoch: u32, class: u8, frame: &mut Frame) -> Result<(), NoRoom> {
        frame.prepend(self.len())?;
        self.write(epoch, class, frame);
        Ok(())
    }
}

/// The receiver's feedback on a whole tunnel, much like an RTCP receiver report. The counters run
/// from the start of the generation.
#[derive(Clone, Copy, Default)]
pub struct ReceiverReport {
    /// The sender's epoch that the report is about.
    pub about: u32,
    /// Changes whenever the receiver has lost its state.
    pub generation: u32,
    /// The lowest one-way delay since the last report, including the offset between the clocks.
    pub least_delay: u32,
    /// When the report was made, by the receiver's clock.
    pub clock: u32,
    /// The bytes received, as counted on the wire.
    pub bytes: u64,
    /// How many data packets the sequence numbers imply.
    pub expected: u64,
    /// How many data packets arrived the first time that they were sent.
    pub arrived: u64,
    /// The size of the receiver's cache, or zero.
    pub cache: u64,
    /// The receiver's `hold` in microseconds, or zero if it has none of its own.
    pub hold_micros: u32,
}

/// Takes the next `N` bytes.
fn take<const N: usize>(bytes: &mut &[u8]) -> Option<[u8; N]> {
    bytes.split_off(..N)?.try_into().ok()
}

impl ReceiverReport {
    pub fn write(&self, out: &mut Vec<u8>) {
        let words = [self.about, self.generation, self.least_delay, self.clock];
        out.extend(words.map(u32::to_be_bytes).as_flattened());
        let counts = [self.bytes, self.expected, self.arrived, self.cache];
        out.extend(counts.map(u64::to_be_bytes).as_flattened());
        out.extend(self.hold_micros.to_be_bytes());
    }

    /// Reads a report from the front of `body`.
    pub fn read(body: &mut &[u8]) -> Option<Self> {
        Some(ReceiverReport {
            about: u32::from_be_bytes(take(body)?),
            generation: u32::from_be_bytes(take(body)?),
            least_delay: u32::from_be_bytes(take(body)?),
            clock: u32::from_be_bytes(take(body)?),
            bytes: u64::from_be_bytes(take(body)?),
            expected: u64::from_be_bytes(take(body)?),
            arrived: u64::from_be_bytes(take(body)?),
            cache: u64::from_be_bytes(take(body)?),
            hold_micros: u32::from_be_bytes(take(body)?),
        })
    }
}

/// What the receiver has of one sequence space, like a selective acknowledgement in TCP.
#[derive(Clone, Copy, Default)]
pub struct Acknowledgement<'report> {
    /// The first sequence number that the receiver has neither delivered nor given up.
    pub next: u32,
    /// The sender's clock in the newest packet that has arrived.
    pub newest_clock: u32,
    /// For each gap, how far after `next` it starts and how many packets it has.
    pub gaps: &'report [[u8; 4]],
}

impl<'report> Acknowledgement<'report> {
    /// The most gaps in one report.
    pub const MAX_GAPS: usize = 96;

    pub fn encode_gap(offset: u16, count: u16) -> [u8; 4] {
        (u32::from(offset) << 16 | u32::from(count)).to_be_bytes()
    }

    /// The missing packets of each gap, counted from `next`.
    pub fn missing(&self) -> impl Iterator<Item = std::ops::Range<u64>> + use<'report> {
        self.gaps.iter().map(|&gap| {
            let gap = u64::from(u32::from_be_bytes(gap));
            let start = gap >> 16;
            start..start + (gap & 0xffff)
        })
    }

    pub fn write(&self, out: &mut Vec<u8>) {
        out.extend(self.next.to_be_bytes());
        out.extend(self.newest_clock.to_be_bytes());
        out.push(self.gaps.len() as u8);
        out.extend(self.gaps.as_flattened());
    }

    /// Reads an acknowledgement from the front of `body`.
    pub fn read(body: &mut &'report [u8]) -> Option<Self> {
        let next = u32::from_be_bytes(take(body)?);
        let newest_clock = u32::from_be_bytes(take(body)?);
        let [count] = take(body)?;
        let gaps = body.split_off(..4 * usize::from(count))?.as_chunks().0;
        Some(Acknowledgement { next, newest_clock, gaps })
    }
}
