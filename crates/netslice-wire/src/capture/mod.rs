//! The pcap and pcapng file formats, as bytes in and bytes out.

mod link;
mod options;
mod read;
mod write;

pub use link::{LinkType, Translation};
pub use options::Interface;
pub use read::{Damage, Details, Parser, Step};
pub use write::Format;

/// The most bytes of one packet that a file may hold, as in libpcap and Wireshark.
pub const MAX_RECORD: usize = 262_144;
/// The longest pcapng block.
pub const MAX_BLOCK: usize = 16 << 20;
/// The most interfaces in one pcapng section.
pub const MAX_INTERFACES: usize = 65_536;

const PCAP_NANOS: u32 = 0xa1b2_3c4d;
const SECTION: u32 = 0x0a0d_0d0a;
const BYTE_ORDER: u32 = 0x1a2b_3c4d;
const INTERFACE: u32 = 1;
const STATISTICS: u32 = 5;
const ENHANCED_PACKET: u32 = 6;
const COMMENT: u16 = 1;
const PACKET_FLAGS: u16 = 2;
const TIME_RESOLUTION: u16 = 9;
const FCS_LENGTH: u16 = 13;
/// In `epb_flags`.
const DIRECTION_MASK: u32 = 0b11;
const FCS_LENGTH_MASK: u32 = 0b1111 << 5;
/// In the link type of a pcap file: the top four bits give the FCS's length, in 16-bit words.
const PCAP_HAS_FCS: u32 = 1 << 26;
const PCAP_FCS_SHIFT: u32 = 28;

/// Which way a packet went, as the capturing host saw it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// The host received the packet.
    In = 1,
    /// The host sent the packet.
    Out = 2,
}

/// What a file says about a packet, besides its bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Record {
    /// Nanoseconds since the Unix epoch, or zero if the file gives no time.
    pub unix_nanos: u64,
    /// How many bytes at the end of the packet were not captured.
    pub missing: u32,
    /// The type of the packet's first header.
    pub link_type: LinkType,
    /// Whether the capturing host received or sent the packet.
    pub direction: Option<Direction>,
}
