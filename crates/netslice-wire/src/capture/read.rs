//! Parses pcap and pcapng, one record or block at a time.

use super::*;
use std::{fmt, ops::Range};

const PCAP_MICROS: u32 = 0xa1b2_c3d4;
/// Microseconds, with eight more bytes in each record header.
const PCAP_PATCHED: u32 = 0xa1b2_cd34;
const OLD_PACKET: u32 = 2;
const SIMPLE_PACKET: u32 = 3;
const TIME_OFFSET: u16 = 14;
const NANOS: u128 = 1_000_000_000;

/// Why a file cannot be read any further.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Damage {
    /// The file does not start like pcap or pcapng.
    NotACapture,
    /// The file has an unknown major version.
    Version(u16),
    /// A packet is longer than [`MAX_RECORD`].
    LongRecord(u32),
    /// A block is longer than [`MAX_BLOCK`].
    LongBlock(u32),
    /// A section has more than [`MAX_INTERFACES`].
    ManyInterfaces,
    /// A block's lengths contradict each other.
    BadBlock,
    /// A packet names an interface that was not described.
    NoInterface(u32),
}

impl fmt::Display for Damage {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Damage::NotACapture => write!(out, "this is neither pcap nor pcapng"),
            Damage::Version(major) => write!(out, "the format has no version {major}"),
            Damage::LongRecord(len) => {
                write!(out, "a packet of {len} bytes is over the limit of {MAX_RECORD}")
            }
            Damage::LongBlock(len) => {
                write!(out, "a block of {len} bytes is over the limit of {MAX_BLOCK}")
            }
            Damage::ManyInterfaces => {
                write!(out, "a section is over the limit of {MAX_INTERFACES} interfaces")
            }
            Damage::BadBlock => write!(out, "a block's lengths contradict each other"),
            Damage::NoInterface(id) => {
                write!(out, "a packet is of interface {id}, which was never described")
            }
        }
    }
}

impl std::error::Error for Damage {}

/// What the next bytes of a file hold.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Step {
    /// The parser needs at least this many bytes to go on.
    Needs(usize),
    /// A header or block of this length, which holds no packet.
    Other(usize),
    /// A record of this length, with the packet's bytes in the range.
    Packet(usize, Range<usize>, Record),
}

/// What a file says about a packet besides its [`Record`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Details {
    /// The number of its interface within its section.
    pub interface: usize,
    /// How many bytes at the end of the original packet are the frame check sequence.
    pub fcs_len: u8,
    /// Where its options begin, if they say more than its direction.
    options_at: Option<usize>,
}

/// How to read the packets of one interface.
#[derive(Clone, Copy, Debug)]
struct Decoding {
    link_type: LinkType,
    fcs_len: u8,
    snap: u32,
    ticks_per_second: u128,
    offset_seconds: i64,
}

#[derive(Clone, Debug, Default)]
enum State {
    #[default]
    Start,
    Pcap {
        link_type: LinkType,
        nanos_per_tick: u64,
        header_len: usize,
    },
    Pcapng(Vec<Decoding>),
}

/// Reads a file from its start. Give [`step`](Self::step) the bytes that it has not used yet.
#[derive(Clone, Debug, Default)]
pub struct Parser {
    state: State,
    big_endian: bool,
    details: Details,
    /// The comments of the current section, until its first interface takes them.
    section_comments: Vec<u8>,
    described: Option<Interface>,
}

/// Bytes that are read in the file's byte order. A field beyond their end reads as zero.
#[derive(Clone, Copy)]
pub(super) struct Fields<'a> {
    bytes: &'a [u8],
    big_endian: bool,
}

impl<'a> Fields<'a> {
    #[inline]
    fn new(bytes: &'a [u8], big_endian: bool) -> Self {
        Fields { bytes, big_endian }
    }

    pub fn bytes(self) -> &'a [u8] {
        self.bytes
    }

    #[inline]
    pub fn little_endian<const N: usize>(self, at: usize) -> [u8; N] {
        let mut bytes =
            self.bytes.get(at..).and_then(<[u8]>::first_chunk).copied().unwrap_or([0; N]);
        if self.big_endian {
            bytes.reverse();
        }
        bytes
    }

    #[inline]
    fn u16(self, at: usize) -> u16 {
        u16::from_le_bytes(self.little_endian(at))
    }

    #[inline]
    pub fn u32(self, at: usize) -> u32 {
        u32::from_le_bytes(self.little_endian(at))
    }

    /// The code and value of each option from `at` on.
    #[inline]
    pub fn options(self, mut at: usize) -> impl Iterator<Item = (u16, Self)> {
        std::iter::from_fn(move || {
            let code = self.u16(at);
            if code == 0 {
                return None;
            }
            let len = usize::from(self.u16(at + 2));
            let value = self.bytes.get(at + 4..at + 4 + len)?;
            at += 4 + len.next_multiple_of(4);
            Some((code, Fields::new(value, self.big_endian)))
        })
    }

    /// The value of the first option with `code`, among those from `at` on.
    fn option(self, at: usize, code: u16) -> Option<Self> {
        self.options(at).find(|(found, _)| *found == code).map(|(_, value)| value)
    }
}

impl Parser {
    /// Whether the current file or section was written on a big-endian machine.
    pub fn is_big_endian(&self) -> bool {
        self.big_endian
    }

    /// The interface that the last [`Step::Other`] described, if it described one.
    pub fn take_interface(&mut self) -> Option<Interface> {
        self.described.take()
    }

    /// How many interfaces the current section has described.
    pub fn interface_count(&self) -> usize {
        match &self.state {
            State::Start => 0,
            State::Pcap { .. } => 1,
            State::Pcapng(interfaces) => interfaces.len(),
        }
    }

    /// More about the last [`Step::Packet`].
    #[inline]
    pub fn details(&self) -> Details {
        self.details
    }

    /// Appends the comments and other options of the last [`Step::Packet`], whose bytes are `block`,
    /// for [`Format::annotated_record`]. It appends nothing if they only give a direction.
    #[inline]
    pub fn copy_options(&self, block: &[u8], keeps_fcs: bool, out: &mut Vec<u8>) {
        if let Some(at) = self.details.options_at {
            let body = &block[..block.len().saturating_sub(4)];
            options::of_packet(Fields::new(body, self.big_endian), at, keeps_fcs, out);
        }
    }

    /// Parses the record or block at the start of `bytes`.
    #[inline]
    pub fn step(&mut self, bytes: &[u8]) -> Result<Step, Damage> {
        let fields = Fields::new(bytes, self.big_endian);
        match self.state {
            State::Start => self.start(bytes),
            State::Pcapng(_) => self.block(bytes),
            State::Pcap { header_len, .. } if bytes.len() < header_len => {
                Ok(Step::Needs(header_len))
            }
            State::Pcap { link_type, nanos_per_tick, header_len } => {
                let captured = fields.u32(8);
                let end = header_len + record_len(captured)?;
                let unix_nanos = u64::from(fields.u32(0)) * NANOS as u64
                    + u64::from(fields.u32(4)) * nanos_per_tick;
                let missing = fields.u32(12).saturating_sub(captured);
                let record = Record { unix_nanos, missing, link_type, direction: None };
                Ok(if bytes.len() < end {
                    Step::Needs(end)
                } else {
                    Step::Packet(end, header_len..end, record)
                })
            }
        }
    }

    fn start(&mut self, bytes: &[u8]) -> Result<Step, Damage> {
        let Some(&magic) = bytes.first_chunk::<4>() else { return Ok(Step::Needs(4)) };
        self.big_endian = magic[0] == 0xa1;
        let fields = Fields::new(bytes, self.big_endian);
        let (nanos_per_tick, header_len) = match fields.u32(0) {
            SECTION => {
                self.state = State::Pcapng(Vec::new());
                return self.block(bytes);
            }
            PCAP_MICROS => (1000, 16),
            PCAP_PATCHED => (1000, 24),
            PCAP_NANOS => (1, 16),
            _ => return Err(Damage::NotACapture),
        };
        if bytes.len() < 24 {
            return Ok(Step::Needs(24));
        }
        match fields.u16(4) {
            2 => {
                let word = fields.u32(20);
                let link_type = LinkType(word as u16);
                let fcs_words = if word & PCAP_HAS_FCS != 0 { word >> PCAP_FCS_SHIFT } else { 0 };
                let fcs_len = 2 * fcs_words as u8;
                self.details.fcs_len = fcs_len;
                self.described = Some(Interface { fcs_len, ..Interface::new(link_type) });
                self.state = State::Pcap { link_type, nanos_per_tick, header_len };
                Ok(Step::Other(24))
            }
            major => Err(Damage::Version(major)),
        }
    }

    fn block(&mut self, bytes: &[u8]) -> Result<Step, Damage> {
        let State::Pcapng(interfaces) = &mut self.state else { return Err(Damage::NotACapture) };
        if bytes.len() < 12 {
            return Ok(Step::Needs(12));
        }
        let kind = Fields::new(bytes, self.big_endian).u32(0);
        if kind == SECTION {
            self.big_endian = match Fields::new(bytes, true).u32(8) {
                BYTE_ORDER => true,
                other if other.swap_bytes() == BYTE_ORDER => false,
                _ => return Err(Damage::NotACapture),
            };
        }
        let stated = Fields::new(bytes, self.big_endian).u32(4);
        // Some writers leave the padding out of the length.
        let len = match stated as usize {
            ..12 => return Err(Damage::BadBlock),
            len @ ..=MAX_BLOCK => len.next_multiple_of(4),
            _ => return Err(Damage::LongBlock(stated)),
        };
        if bytes.len() < len {
            return Ok(Step::Needs(len));
        }
        if Fields::new(bytes, self.big_endian).u32(len - 4) != stated {
            return Err(Damage::BadBlock);
        }
        let block = Fields::new(&bytes[..len - 4], self.big_endian);
        match kind {
            SECTION if block.u16(12) != 1 => return Err(Damage::Version(block.u16(12))),
            SECTION => {
                interfaces.clear();
                self.section_comments = options::of_section(block);
            }
            INTERFACE if interfaces.len() == MAX_INTERFACES => return Err(Damage::ManyInterfaces),
            INTERFACE => {
                let decoding = decoding(block)?;
                interfaces.push(decoding);
                self.described = Some(Interface {
                    link_type: decoding.link_type,
                    fcs_len: decoding.fcs_len,
                    options: options::of_interface(block),
                    section_comments: std::mem::take(&mut self.section_comments),
                });
            }
            ENHANCED_PACKET | OLD_PACKET | SIMPLE_PACKET => {
                return packet(kind, block, interfaces, &mut self.details);
            }
            _ => {}
        }
        Ok(Step::Other(len))
    }
}

#[inline]
fn record_len(captured: u32) -> Result<usize, Damage> {
    if captured as usize > MAX_RECORD {
        return Err(Damage::LongRecord(captured));
    }
    Ok(captured as usize)
}

fn decoding(block: Fields<'_>) -> Result<Decoding, Damage> {
    if block.bytes.len() < 16 {
        return Err(Damage::BadBlock);
    }
    let resolution =
        block.option(16, TIME_RESOLUTION).and_then(|value| value.bytes.first().copied());
    let ticks_per_second = match resolution.unwrap_or(6) {
        exponent @ ..0x80 => 10u128.saturating_pow(exponent.into()),
        exponent => 1 << (exponent & 0x7f),
    };
    let offset =
        block.option(16, TIME_OFFSET).map(|value| i64::from_le_bytes(value.little_endian(0)));
    // The specification counts bits, but its example and many writers count bytes.
    let fcs_len = match block.option(16, FCS_LENGTH).and_then(|value| value.bytes.first().copied())
    {
        Some(bits @ 8..) => bits / 8,
        bytes => bytes.unwrap_or(0),
    };
    Ok(Decoding {
        link_type: LinkType(block.u16(8)),
        fcs_len,
        snap: block.u32(12),
        ticks_per_second,
        offset_seconds: offset.unwrap_or(0),
    })
}

#[inline]
fn packet(
    kind: u32,
    block: Fields<'_>,
    interfaces: &[Decoding],
    details: &mut Details,
) -> Result<Step, Damage> {
    let id = match kind {
        ENHANCED_PACKET => block.u32(8),
        OLD_PACKET => block.u16(8).into(),
        _ => 0,
    };
    let interface = interfaces.get(id as usize).ok_or(Damage::NoInterface(id))?;
    let (start, captured, original) = match (kind, interface.snap) {
        (SIMPLE_PACKET, 0) => (12, block.u32(8), block.u32(8)),
        (SIMPLE_PACKET, snap) => (12, block.u32(8).min(snap), block.u32(8)),
        _ => (28, block.u32(20), block.u32(24)),
    };
    let end = start + record_len(captured)?;
    if end > block.bytes.len() {
        return Err(Damage::BadBlock);
    }
    let missing = original.saturating_sub(captured);
    let mut record = Record { missing, link_type: interface.link_type, ..Record::default() };
    *details = Details { interface: id as usize, fcs_len: interface.fcs_len, options_at: None };
    if kind != SIMPLE_PACKET {
        let ticks = u64::from(block.u32(12)) << 32 | u64::from(block.u32(16));
        let nanos = match interface.ticks_per_second {
            NANOS => ticks.into(),
            1_000_000 => u128::from(ticks) * 1000,
            per_second => u128::from(ticks) * NANOS / per_second,
        };
        let nanos = nanos as i128 + i128::from(interface.offset_seconds) * NANOS as i128;
        record.unix_nanos = nanos.clamp(0, u64::MAX.into()) as u64;
        let options_at = end.next_multiple_of(4);
        for (code, value) in block.options(options_at) {
            if code != PACKET_FLAGS || value.u32(0) & !DIRECTION_MASK != 0 {
                details.options_at = Some(options_at);
            }
            if code == PACKET_FLAGS {
                read_flags(value.u32(0), &mut record, details);
            }
        }
    }
    Ok(Step::Packet(block.bytes.len() + 4, start..end, record))
}

#[inline]
fn read_flags(flags: u32, record: &mut Record, details: &mut Details) {
    record.direction = match flags & DIRECTION_MASK {
        1 => Some(Direction::In),
        2 => Some(Direction::Out),
        _ => None,
    };
    // Zero means that the interface's length holds.
    let fcs_len = (flags & FCS_LENGTH_MASK) >> FCS_LENGTH_MASK.trailing_zeros();
    if fcs_len > 0 {
        details.fcs_len = fcs_len as u8;
    }
}
