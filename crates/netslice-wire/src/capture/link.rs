//! Link types, and making Ethernet frames of those that are not.

use crate::ether_type;
use std::fmt;

const STAND_IN_SOURCE: [u8; 6] = [2, 0, 0, 0, 0, 1];
const STAND_IN_DESTINATION: [u8; 6] = [2, 0, 0, 0, 0, 2];
const ARPHRD_NETLINK: [u8; 2] = 824u16.to_be_bytes();
const COOKED_BROADCAST: u8 = 1;
const COOKED_LLC: u16 = 4;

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

    /// How to make an Ethernet frame of `packet`, if it is Linux cooked, raw IP or loopback.
    /// Addresses that the packet lacks are `02:00:00:00:00:01` and `…:02`.
    #[inline]
    pub fn to_ethernet(self, packet: &[u8]) -> Option<Translation> {
        let mut source = STAND_IN_SOURCE;
        let mut broadcast = false;
        let mut cooked =
            |hardware: &[u8], kind: u8, len: u8, address: &[u8], protocol: [u8; 2], skip| {
                broadcast = kind == COOKED_BROADCAST;
                if len == 6 && address[..6] != [0; 6] {
                    source.copy_from_slice(&address[..6]);
                }
                match u16::from_be_bytes(protocol) {
                    _ if hardware == ARPHRD_NETLINK => None,
                    COOKED_LLC => Some((
                        u16::try_from(packet.len() - skip).ok().filter(|&len| len <= 1500)?,
                        skip,
                    )),
                    kind => (kind >= 0x0600).then_some((kind, skip)),
                }
            };
        let ip = |skip: usize| match packet.get(skip)? >> 4 {
            4 => Some((ether_type::IPV4, skip)),
            6 => Some((ether_type::IPV6, skip)),
            _ => None,
        };
        let (kind, skip) = match self.0 {
            1 => return Some(Translation { header: None, skip: 0 }),
            0 | 108 => ip(4)?,
            12 | 14 | 101 | 228 | 229 => ip(0)?,
            113 => {
                let old = packet.first_chunk::<16>()?;
                cooked(&old[2..4], old[1], old[5], &old[6..], [old[14], old[15]], 16)?
            }
            276 => {
                let old = packet.first_chunk::<20>()?;
                cooked(&old[8..10], old[10], old[11], &old[12..], [old[0], old[1]], 20)?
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
