//! IP headers.

use super::{Ipv4Addr, Ipv6Addr, Stored, U16, U32};

header! {
    /// An IPv4 header (RFC 791).
    Ipv4 {
        /// The version, and the header's length in words.
        version_and_len, set_version_and_len: u8 => u8;
        /// DSCP and ECN.
        traffic_class, set_traffic_class: u8 => u8;
        /// Bytes of header and payload.
        total_len, set_total_len: U16 => u16;
        /// Ties fragments together.
        id, set_id: U16 => u16;
        /// Flags and fragment offset.
        fragment, set_fragment: U16 => u16;
        /// Hops left.
        ttl, set_ttl: u8 => u8;
        /// What follows: one of [`protocol`](crate::protocol).
        protocol, set_protocol: u8 => u8;
        /// The checksum of this header.
        checksum, set_checksum: U16 => u16;
        /// The sender.
        source, set_source: [u8; 4] => Ipv4Addr;
        /// The receiver.
        destination, set_destination: [u8; 4] => Ipv4Addr;
    }
}

impl Ipv4 {
    /// The flag in [`fragment`](Self::fragment) that forbids fragmentation.
    pub const DONT_FRAGMENT: u16 = 0x4000;
    /// The flag in [`fragment`](Self::fragment) on all fragments but the last.
    pub const MORE_FRAGMENTS: u16 = 0x2000;

    /// Bytes of header, with options.
    #[inline]
    pub fn header_len(&self) -> usize {
        usize::from(self.version_and_len & 0x0f) * 4
    }

    /// Where this fragment's payload belongs in the datagram, in bytes.
    #[inline]
    pub fn fragment_offset(&self) -> usize {
        usize::from(self.fragment() & 0x1fff) * 8
    }
}

header! {
    /// The fixed IPv6 header (RFC 8200).
    Ipv6 {
        /// Version, traffic class and flow label.
        version_class_label, set_version_class_label: U32 => u32;
        /// Bytes after this header.
        payload_len, set_payload_len: U16 => u16;
        /// What follows: an extension header or one of [`protocol`](crate::protocol).
        next_header, set_next_header: u8 => u8;
        /// Hops left.
        hop_limit, set_hop_limit: u8 => u8;
        /// The sender.
        source, set_source: [u8; 16] => Ipv6Addr;
        /// The receiver.
        destination, set_destination: [u8; 16] => Ipv6Addr;
    }
}
