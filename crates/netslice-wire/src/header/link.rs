//! Link-layer headers.

use super::{Ipv4Addr, Mac, Stored, U16};
use crate::ether_type;

header! {
    /// An Ethernet II header.
    Ethernet {
        /// The receiving station.
        destination, set_destination: [u8; 6] => Mac;
        /// The sending station.
        source, set_source: [u8; 6] => Mac;
        /// What follows: one of [`ether_type`](crate::ether_type).
        ether_type, set_ether_type: U16 => u16;
    }
}

impl Ethernet {
    /// Addresses the frame back to its sender.
    #[inline]
    pub fn swap_addresses(&mut self) {
        // As whole words: six-byte moves would be twice as many. A mask, because a shift becomes
        // a double shift, which AMD's cores do in microcode.
        let bytes = zerocopy::IntoBytes::as_mut_bytes(self);
        let word = |at: usize| bytes[at..].first_chunk().copied().map_or(0, u64::from_le_bytes);
        let destination = word(0);
        let source = word(6) & (u64::MAX >> 16);
        bytes[..8].copy_from_slice(&(source | destination << 48).to_le_bytes());
        bytes[8..12].copy_from_slice(&((destination >> 16) as u32).to_le_bytes());
    }

    /// The EtherType behind all VLAN tags of `frame`, and the offset of what it names.
    #[inline]
    pub fn skip_tags(frame: &[u8]) -> Option<(u16, usize)> {
        let mut kind = Self::view(frame)?.ether_type();
        let mut offset = Self::LEN;
        while matches!(kind, ether_type::VLAN | ether_type::SERVICE_VLAN) {
            kind = Vlan::view(frame.get(offset..)?)?.ether_type();
            offset += Vlan::LEN;
        }
        Some((kind, offset))
    }
}

header! {
    /// What follows the EtherType of an 802.1Q or 802.1ad tag.
    Vlan {
        /// Priority, drop eligibility and VLAN identifier.
        control, set_control: U16 => u16;
        /// What follows the tag.
        ether_type, set_ether_type: U16 => u16;
    }
}

impl Vlan {
    /// The VLAN identifier.
    pub fn id(&self) -> u16 {
        self.control() & 0x0fff
    }

    /// The priority code point.
    pub fn priority(&self) -> u8 {
        (self.control() >> 13) as u8
    }
}

header! {
    /// ARP for IPv4 over Ethernet (RFC 826).
    Arp {
        /// 1 for Ethernet.
        hardware, set_hardware: U16 => u16;
        /// The EtherType of the addresses being resolved.
        protocol, set_protocol: U16 => u16;
        /// 6 for Ethernet.
        hardware_len, set_hardware_len: u8 => u8;
        /// 4 for IPv4.
        protocol_len, set_protocol_len: u8 => u8;
        /// [`REQUEST`](Self::REQUEST) or [`REPLY`](Self::REPLY).
        operation, set_operation: U16 => u16;
        /// The sender's station.
        sender_mac, set_sender_mac: [u8; 6] => Mac;
        /// The sender's address.
        sender_ip, set_sender_ip: [u8; 4] => Ipv4Addr;
        /// The target's station, in a reply.
        target_mac, set_target_mac: [u8; 6] => Mac;
        /// The target's address.
        target_ip, set_target_ip: [u8; 4] => Ipv4Addr;
    }
}

impl Arp {
    /// Asks who has an address.
    pub const REQUEST: u16 = 1;
    /// Answers a request.
    pub const REPLY: u16 = 2;
}
