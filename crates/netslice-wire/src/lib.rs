//! Packet headers, checksums, flow keys, segmentation and capture formats. No I/O.
//!
//! [`Packet`] finds the IP and transport headers of an Ethernet frame once; after that its
//! accessors cannot fail and its setters keep every checksum right.
//!
//! ```
//! use netslice_wire::{Builder, Packet};
//!
//! let mut frame = Builder::udp("198.18.0.1:5000".parse()?, "198.19.0.1:53".parse()?)
//!     .payload(b"hello")
//!     .build();
//! let mut packet = Packet::parse(&mut frame[..])?;
//! packet.set_source("198.18.9.9".parse()?)?;
//! packet.set_source_port(40000);
//! assert!(packet.checksums_are_valid());
//! assert_eq!(packet.payload(), b"hello");
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! Not supported: IPv6 jumbograms, SCTP checksums, and parsing past an AH or ESP header.

mod build;
pub mod capture;
pub mod checksum;
mod flow;
mod fragment;
pub mod header;
pub mod icmp;
mod layout;
mod mac;
pub mod neighbour;
mod offload;
mod packet;
mod prefix;
mod readdress;
mod segment;
mod tcp_option;

pub use build::Builder;
pub use flow::FlowKey;
pub use fragment::Fragments;
pub use layout::Malformed;
pub use mac::{InvalidMac, Mac};
pub use offload::{Offload, WireSize};
pub use packet::{Packet, WrongFamily};
pub use prefix::{InvalidPrefix, Prefix};
pub use readdress::Readdress;
pub use segment::Segments;
pub use tcp_option::{TcpOption, TcpOptions};

/// EtherType values.
pub mod ether_type {
    /// IPv4.
    pub const IPV4: u16 = 0x0800;
    /// ARP.
    pub const ARP: u16 = 0x0806;
    /// An 802.1Q customer tag.
    pub const VLAN: u16 = 0x8100;
    /// IPv6.
    pub const IPV6: u16 = 0x86dd;
    /// An 802.1ad service tag.
    pub const SERVICE_VLAN: u16 = 0x88a8;
}

/// IP protocol numbers.
pub mod protocol {
    /// ICMP for IPv4.
    pub const ICMP: u8 = 1;
    /// TCP.
    pub const TCP: u8 = 6;
    /// UDP.
    pub const UDP: u8 = 17;
    /// The IPv6 fragment header.
    pub const IPV6_FRAGMENT: u8 = 44;
    /// ICMP for IPv6.
    pub const ICMPV6: u8 = 58;
}
