//! Transport headers.

use super::{Stored, U16, U32};

header! {
    /// A UDP header (RFC 768).
    Udp {
        /// The sender's port.
        source_port, set_source_port: U16 => u16;
        /// The receiver's port.
        destination_port, set_destination_port: U16 => u16;
        /// Bytes of header and payload.
        total_len, set_total_len: U16 => u16;
        /// The checksum, or zero if there is none.
        checksum, set_checksum: U16 => u16;
    }
}

impl Udp {
    /// The offset of the checksum in the header.
    pub const CHECKSUM_AT: usize = 6;
}

header! {
    /// A TCP header (RFC 9293).
    Tcp {
        /// The sender's port.
        source_port, set_source_port: U16 => u16;
        /// The receiver's port.
        destination_port, set_destination_port: U16 => u16;
        /// The number of the first byte.
        sequence, set_sequence: U32 => u32;
        /// The next byte that the sender expects.
        acknowledgment, set_acknowledgment: U32 => u32;
        /// The header's length in words, in the upper four bits.
        data_offset, set_data_offset: u8 => u8;
        /// The control bits, such as [`SYN`](Self::SYN).
        flags, set_flags: u8 => u8;
        /// The receive window, before scaling.
        window, set_window: U16 => u16;
        /// The checksum.
        checksum, set_checksum: U16 => u16;
        /// The urgent pointer.
        urgent, set_urgent: U16 => u16;
    }
}

impl Tcp {
    /// The offset of the checksum in the header.
    pub const CHECKSUM_AT: usize = 16;
    /// No more data from the sender.
    pub const FIN: u8 = 0x01;
    /// Opens a connection.
    pub const SYN: u8 = 0x02;
    /// Aborts a connection.
    pub const RST: u8 = 0x04;
    /// Deliver without waiting for more.
    pub const PSH: u8 = 0x08;
    /// The acknowledgment field counts.
    pub const ACK: u8 = 0x10;
    /// The congestion window was reduced (RFC 3168).
    pub const CWR: u8 = 0x80;

    /// Bytes of header, with options.
    #[inline]
    pub fn header_len(&self) -> usize {
        usize::from(self.data_offset >> 4) * 4
    }
}

header! {
    /// An ICMP or ICMPv6 header (RFC 792, RFC 4443).
    Icmp {
        /// The message type.
        kind, set_kind: u8 => u8;
        /// The subtype.
        code, set_code: u8 => u8;
        /// The checksum.
        checksum, set_checksum: U16 => u16;
        /// A word whose meaning depends on the type.
        rest, set_rest: U32 => u32;
    }
}

impl Icmp {
    /// The offset of the checksum in the header.
    pub const CHECKSUM_AT: usize = 2;
}
