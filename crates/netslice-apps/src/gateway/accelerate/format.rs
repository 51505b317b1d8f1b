//! The headers of a tunnel with loss repair or deduplication, as in `docs/gateway-protocol.md`.

use crate::gateway::Features;
use netslice::wire::header::Ethernet;
use netslice::{Frame, NoRoom, Time};

/// Both are set aside for experiments (RFC 3692, IEEE 802). The second is used between stages only,
/// and the frame's first byte is then its traffic class.
pub const NEXT_HEADER: u8 = 253;
pub const ETHER_TYPE: u16 = 0x88b5;

const VERSION: u8 = 1 << 4;
const COMMON: usize = 5;
const DATA: usize = 16;
pub const REPAIR: usize = 18;
/// The `back` of a packet that no repair names, nor any before it.
pub const UNPROTECTED: u16 = u16::MAX;
/// The longest packet that a tunnel with loss repair carries, which bounds the decoder's memory.
pub const LONGEST: usize = 9000;
pub const LANES: usize = 16;

/// The most bytes that a packet grows by.
#[inline]
pub fn overhead(features: &Features) -> usize {
    match (features.fec, features.dedup.map_or(0, |_| super::dedup::HEADER)) {
        (None, 0) => 0,
        (None, dedup) => COMMON + dedup,
        (Some(_), dedup) => REPAIR + dedup,
    }
}

/// Microseconds, which wrap.
#[inline]
pub fn clock(time: Time) -> u32 {
    (time.as_nanos() / 1000) as u32
}

#[derive(Clone, Copy)]
pub struct Place {
    pub lane: u8,
    /// A packet's own, or the last that a repair names.
    pub number: u32,
    /// When it left.
    pub clock: u32,
}

#[derive(Clone, Copy)]
pub enum Header {
    /// In a tunnel without loss repair.
    Plain,
    /// No later repair names a packet more than `back` before this one.
    Data {
        place: Place,
        back: u16,
    },
    /// It names `count` packets that are `stride` apart, and `lens` is the XOR of their lengths.
    Repair {
        place: Place,
        stride: u8,
        count: u8,
        lens: u16,
    },
    Report,
}

/// That of the sender, if the frame is one of these.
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

    /// `None` for another version too.
    #[inline]
    pub fn read(frame: &[u8]) -> Option<Self> {
        let bytes = frame.get(Ethernet::LEN..).filter(|bytes| bytes.len() >= COMMON)?;
        let word = |at: usize| bytes.get(at..)?.first_chunk().copied().map(u32::from_be_bytes);
        let half = |at: usize| bytes.get(at..)?.first_chunk().copied().map(u16::from_be_bytes);
        let place = || Some(Place { lane: *bytes.get(5)?, number: word(6)?, clock: word(10)? });
        match bytes[0] ^ VERSION {
            0 => Some(Header::Plain),
            1 => Some(Header::Data { place: place()?, back: half(14)? }),
            2 => {
                let [stride, count] = half(14)?.to_be_bytes();
                Some(Header::Repair { place: place()?, stride, count, lens: half(16)? })
            }
            3 => Some(Header::Report),
            _ => None,
        }
    }

    /// Writes it, with an Ethernet header, at the start of a frame that is long enough.
    #[inline]
    pub fn write(&self, epoch: u32, class: u8, frame: &mut [u8]) {
        let (link, bytes) = frame.split_at_mut(Ethernet::LEN);
        link[0] = class;
        link[12..].copy_from_slice(&ETHER_TYPE.to_be_bytes());
        let mut numbered = |place: Place, rest: u16| {
            bytes[5] = place.lane;
            bytes[6..10].copy_from_slice(&place.number.to_be_bytes());
            bytes[10..14].copy_from_slice(&place.clock.to_be_bytes());
            bytes[14..16].copy_from_slice(&rest.to_be_bytes());
        };
        let kind = match *self {
            Header::Plain => 0,
            Header::Data { place, back } => {
                numbered(place, back);
                1
            }
            Header::Repair { place, stride, count, lens } => {
                numbered(place, u16::from_be_bytes([stride, count]));
                bytes[16..18].copy_from_slice(&lens.to_be_bytes());
                2
            }
            Header::Report => 3,
        };
        bytes[0] = VERSION | kind;
        bytes[1..COMMON].copy_from_slice(&epoch.to_be_bytes());
    }

    /// Makes room for it behind a frame's Ethernet header, and writes it.
    #[inline]
    pub fn wrap(&self, epoch: u32, class: u8, frame: &mut Frame) -> Result<(), NoRoom> {
        frame.prepend(self.len())?;
        self.write(epoch, class, frame);
        Ok(())
    }
}

/// What has come of one epoch's packets. The counts are from the start of the generation.
#[derive(Clone, Copy, Default)]
pub struct Report {
    pub about: u32,
    /// It changes whenever the receiver has lost its state.
    pub generation: u32,
    /// The least difference between the receiver's clock and a packet's, since the last report.
    pub least_delay: u32,
    pub clock: u32,
    /// As on the wire.
    pub bytes: u64,
    pub expected: u64,
    pub arrived: u64,
    /// The size of the receiver's cache, or zero.
    pub cache: u64,
}

impl Report {
    pub const LEN: usize = 48;

    pub fn write(&self, out: &mut Vec<u8>) {
        let words = [self.about, self.generation, self.least_delay, self.clock];
        out.extend(words.map(u32::to_be_bytes).as_flattened());
        let counts = [self.bytes, self.expected, self.arrived, self.cache];
        out.extend(counts.map(u64::to_be_bytes).as_flattened());
    }

    /// With what follows it.
    pub fn read(body: &[u8]) -> Option<(Self, &[u8])> {
        let (fixed, rest) = body.split_first_chunk::<{ Self::LEN }>()?;
        let words = fixed[..16].as_chunks().0;
        let counts = fixed[16..].as_chunks().0;
        let [about, generation, least_delay, clock] =
            std::array::from_fn(|at| u32::from_be_bytes(words[at]));
        let [bytes, expected, arrived, cache] =
            std::array::from_fn(|at| u64::from_be_bytes(counts[at]));
        Some((
            Report { about, generation, least_delay, clock, bytes, expected, arrived, cache },
            rest,
        ))
    }
}
