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

const VERSION: u8 = 1 << 4;
// The lengths of the headers.
const COMMON: usize = 5;
const DATA: usize = 16;
pub const REPAIR: usize = 18;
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
        (Some(_), None) => REPAIR,
        (Some(_), Some(_)) => REPAIR + super::dedup::HEADER,
    }
}

/// A wire timestamp: microseconds, modulo 2³².
#[inline]
pub fn clock(time: Time) -> u32 {
    (time.as_nanos() / 1000) as u32
}

/// The fields that data packets and repairs have in common.
#[derive(Clone, Copy)]
pub struct Sequence {
    /// The sequence space.
    pub space: u8,
    /// A data packet's sequence number, or the last one that a repair covers.
    pub number: u32,
    /// When the packet left the sender.
    pub clock: u32,
}

/// The header at the start of the ESP payload.
#[derive(Clone, Copy)]
pub enum Header {
    /// A data packet in a tunnel without FEC.
    Plain,
    /// A data packet. No later repair covers a packet more than `back` before this one.
    Data { sequence: Sequence, back: u16 },
    /// The XOR of `count` packets that are `stride` apart. `lens` is the XOR of their lengths.
    Repair { sequence: Sequence, stride: u8, count: u8, lens: u16 },
    /// A [`ReceiverReport`] follows.
    Report,
}

/// The sender's epoch, if the frame has one of these headers.
#[inline]
pub fn epoch(frame: &[u8]) -> Option<u32> {
    let &[.., high, low, _, a, b, c, d] = frame.first_chunk::<{ Ethernet::LEN + COMMON }>()?;
    (u16::from_be_bytes([high, low]) == ETHER_TYPE).then_some(u32::from_be_bytes([a, b, c, d]))
}

impl Header {
    #[inline]
    pub fn len(&self) -> usize {
        match self {
            Header::Plain | Header::Report => COMMON,
            Header::Data { .. } => DATA,
            Header::Repair { .. } => REPAIR,
        }
    }

    /// Returns `None` for a truncated header, and for another version.
    #[inline]
    pub fn read(frame: &[u8]) -> Option<Self> {
        let bytes = frame.get(Ethernet::LEN..).filter(|bytes| bytes.len() >= COMMON)?;
        let word = |at: usize| bytes.get(at..)?.first_chunk().copied().map(u32::from_be_bytes);
        let half = |at: usize| bytes.get(at..)?.first_chunk().copied().map(u16::from_be_bytes);
        let sequence =
            || Some(Sequence { space: *bytes.get(5)?, number: word(6)?, clock: word(10)? });
        match bytes[0] ^ VERSION {
            0 => Some(Header::Plain),
            1 => Some(Header::Data { sequence: sequence()?, back: half(14)? }),
            2 => {
                let [stride, count] = half(14)?.to_be_bytes();
                Some(Header::Repair { sequence: sequence()?, stride, count, lens: half(16)? })
            }
            3 => Some(Header::Report),
            _ => None,
        }
    }

    /// Writes the Ethernet header and this header at the start of `frame`, which must have room.
    #[inline]
    pub fn write(&self, epoch: u32, class: u8, frame: &mut [u8]) {
        let (ethernet, bytes) = frame.split_at_mut(Ethernet::LEN);
        ethernet[0] = class;
        ethernet[12..].copy_from_slice(&ETHER_TYPE.to_be_bytes());
        let mut numbered = |sequence: Sequence, rest: u16| {
            bytes[5] = sequence.space;
            bytes[6..10].copy_from_slice(&sequence.number.to_be_bytes());
            bytes[10..14].copy_from_slice(&sequence.clock.to_be_bytes());
            bytes[14..16].copy_from_slice(&rest.to_be_bytes());
        };
        let kind = match *self {
            Header::Plain => 0,
            Header::Data { sequence, back } => {
                numbered(sequence, back);
                1
            }
            Header::Repair { sequence, stride, count, lens } => {
                numbered(sequence, u16::from_be_bytes([stride, count]));
                bytes[16..18].copy_from_slice(&lens.to_be_bytes());
                2
            }
            Header::Report => 3,
        };
        bytes[0] = VERSION | kind;
        bytes[1..COMMON].copy_from_slice(&epoch.to_be_bytes());
    }

    /// Inserts this header behind the frame's Ethernet header.
    #[inline]
    pub fn wrap(&self, epoch: u32, class: u8, frame: &mut Frame) -> Result<(), NoRoom> {
        frame.prepend(self.len())?;
        self.write(epoch, class, frame);
        Ok(())
    }
}

/// The receiver's feedback, much like an RTCP receiver report. The counters run from the start of
/// the generation.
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
    /// How many data packets arrived.
    pub arrived: u64,
    /// The size of the receiver's cache, or zero.
    pub cache: u64,
}

impl ReceiverReport {
    pub const LEN: usize = 48;

    pub fn write(&self, out: &mut Vec<u8>) {
        let words = [self.about, self.generation, self.least_delay, self.clock];
        out.extend(words.map(u32::to_be_bytes).as_flattened());
        let counts = [self.bytes, self.expected, self.arrived, self.cache];
        out.extend(counts.map(u64::to_be_bytes).as_flattened());
    }

    /// Returns the report and the deduplication acknowledgements that follow it.
    pub fn read(body: &[u8]) -> Option<(Self, &[u8])> {
        let (fixed, rest) = body.split_first_chunk::<{ Self::LEN }>()?;
        let words = fixed[..16].as_chunks().0;
        let counts = fixed[16..].as_chunks().0;
        let [about, generation, least_delay, clock] =
            std::array::from_fn(|at| u32::from_be_bytes(words[at]));
        let [bytes, expected, arrived, cache] =
            std::array::from_fn(|at| u64::from_be_bytes(counts[at]));
        Some((
            ReceiverReport {
                about,
                generation,
                least_delay,
                clock,
                bytes,
                expected,
                arrived,
                cache,
            },
            rest,
        ))
    }
}
