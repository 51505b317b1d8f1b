//! Link types, and the translation of other link layers to Ethernet.

use crate::ether_type;
use std::fmt;

const STAND_IN_SOURCE: [u8; 6] = [2, 0, 0, 0, 0, 1];
const STAND_IN_DESTINATION: [u8; 6] = [2, 0, 0, 0, 0, 2];
const ARPHRD_NETLINK: [u8; 2] = 824u16.to_be_bytes();
const COOKED_BROADCAST: u8 = 1;
const COOKED_LLC: u16 = 4;

const NULL: u16 = 0;
const DLT_RAW: u16 = 12;
const DLT_RAW_OPENBSD: u16 = 14;
const RAW: u16 = 101;
const LOOP: u16 = 108;
const LINUX_SLL: u16 = 113;
const IPV4: u16 = 228;
const IPV6: u16 = 229;
const LINUX_SLL2: u16 = 276;

/// A Linux cooked (SLL or SLL2) header, as in a capture on the `any` device.
struct Cooked<'packet> {
    len: usize,
    hardware: [u8; 2],
    packet_type: u8,
    address_len: u8,
    address: &'packet [u8],
    protocol: u16,
}

impl<'packet> Cooked<'packet> {
    #[inline]
    fn parse(link_type: LinkType, packet: &'packet [u8]) -> Option<Self> {
        if link_type.0 == LINUX_SLL {
            let header = packet.first_chunk::<16>()?;
            return Some(Cooked {
                len: header.len(),
                hardware: [header[2], header[3]],
                packet_type: header[1],
                address_len: header[5],
                address: &header[6..],
                protocol: u16::from_be_bytes([header[14], header[15]]),
            });
        }
        let header = packet.first_chunk::<20>()?;
        Some(Cooked {
            len: header.len(),
            hardware: [header[8], header[9]],
            packet_type: header[10],
            address_len: header[11],
            address: &header[12..],
            protocol: u16::from_be_bytes([header[0], header[1]]),
        })
    }

    /// The sender's Ethernet address, if the header has one.
    #[inline]
    fn source(&self) -> Option<[u8; 6]> {
        let address = *self.address.first_chunk()?;
        (self.address_len == 6 && address != [0; 6]).then_some(address)
    }

    /// The type field of the Ethernet frame, which for LLC is a length.
    #[inline]
    fn ether_type(&self, packet_len: usize) -> Option<u16> {
        if self.hardware == ARPHRD_NETLINK {
            return None;
        }
        match self.protocol {
            COOKED_LLC => u16::try_from(packet_len - self.len).ok().filter(|&len| len <= 1500),
            kind => (kind >= 0x0600).then_some(kind),
        }
    }
}

/// The first header of a captured packet: a `LINKTYPE_` number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct LinkType(pub u16);

/// How a packet becomes an Ethernet frame: `header` takes the place of its first `skip` bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Translation {
    /// The new header; none if the packet is Ethernet already.
    pub header: Option<[u8; 14]>,
    /// The length of the old header, which the packet has in full.
    pub skip: usize,
}

impl Default for LinkType {
    #[inline]
    fn default() -> Self {
        Self::ETHERNET
    }
}

impl LinkType {
    /// Ethernet.
    pub const ETHERNET: LinkType = LinkType(1);

    /// IPv4 or IPv6 with no link header, as on a TUN device.
    pub const RAW: LinkType = LinkType(RAW);
    /// The second version of Linux's cooked header, as on the `any` device.
    pub const LINUX_SLL2: LinkType = LinkType(LINUX_SLL2);

    /// How to make an Ethernet frame of `packet`, if it is Linux cooked, raw IP or loopback.
    /// Addresses that the packet lacks are `02:00:00:00:00:01` and `…:02`.
    #[inline]
    pub fn to_ethernet(self, packet: &[u8]) -> Option<Translation> {
        let ip = |skip: usize| match packet.get(skip)? >> 4 {
            4 => Some((ether_type::IPV4, skip)),
            6 => Some((ether_type::IPV6, skip)),
            _ => None,
        };
        let mut source = STAND_IN_SOURCE;
        let mut broadcast = false;
        let (kind, skip) = match self.0 {
            1 => return Some(Translation { header: None, skip: 0 }),
            NULL | LOOP => ip(4)?,
            DLT_RAW | DLT_RAW_OPENBSD | RAW | IPV4 | IPV6 => ip(0)?,
            LINUX_SLL | LINUX_SLL2 => {
                let cooked = Cooked::parse(self, packet)?;
                source = cooked.source().unwrap_or(source);
                broadcast = cooked.packet_type == COOKED_BROADCAST;
                (cooked.ether_type(packet.len())?, cooked.len)
            }
            _ => return None,
        };
        let mut header = [0; 14];
        header[..6].copy_from_slice(if broadcast { &[0xff; 6] } else { &STAND_IN_DESTINATION });
        header[6..12].copy_from_slice(&source);
        header[12..].copy_from_slice(&kind.to_be_bytes());
        Some(Translation { header: Some(header), skip })
    }
}

impl fmt::Display for LinkType {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = match self.0 {
            0 => "NULL",
            1 => "ETHERNET",
            6 => "IEEE802_5",
            8 => "SLIP",
            9 => "PPP",
            10 => "FDDI",
            50 => "PPP_HDLC",
            101 => "RAW",
            104 => "C_HDLC",
            105 => "IEEE802_11",
            107 => "FRELAY",
            108 => "LOOP",
            113 => "LINUX_SLL",
            117 => "PFLOG",
            119 => "IEEE802_11_PRISM",
            127 => "IEEE802_11_RADIOTAP",
            147..=162 => "USER",
            187 | 201 => "BLUETOOTH_HCI_H4",
            189 | 220 => "USB_LINUX",
            192 => "PPI",
            195 | 230 => "IEEE802_15_4",
            197 => "ERF",
            227 => "CAN_SOCKETCAN",
            239 => "NFLOG",
            249 => "USBPCAP",
            253 => "NETLINK",
            276 => "LINUX_SLL2",
            number => return write!(out, "number {number}"),
        };
        write!(out, "{name} ({})", self.0)
    }
}
