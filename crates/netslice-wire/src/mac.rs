//! Ethernet addresses.

use std::{fmt, str::FromStr};

/// An Ethernet address.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Mac(pub [u8; 6]);

impl Mac {
    /// Every station.
    pub const BROADCAST: Mac = Mac([0xff; 6]);

    /// Whether this is a multicast or broadcast address.
    pub fn is_group(self) -> bool {
        self.0[0] & 1 != 0
    }
}

impl From<[u8; 6]> for Mac {
    fn from(octets: [u8; 6]) -> Self {
        Mac(octets)
    }
}

impl From<Mac> for [u8; 6] {
    fn from(mac: Mac) -> Self {
        mac.0
    }
}

impl fmt::Display for Mac {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [a, b, c, d, e, f] = self.0;
        write!(out, "{a:02x}:{b:02x}:{c:02x}:{d:02x}:{e:02x}:{f:02x}")
    }
}

impl fmt::Debug for Mac {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, out)
    }
}

/// Text that is not an Ethernet address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct InvalidMac;

impl fmt::Display for InvalidMac {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("expected six hexadecimal bytes, such as 02:00:00:00:00:01")
    }
}

impl std::error::Error for InvalidMac {}

/// Reads `02:00:00:00:00:01`, `02-00-00-00-00-01` and `0200.0000.0001`.
impl FromStr for Mac {
    type Err = InvalidMac;

    fn from_str(text: &str) -> Result<Self, InvalidMac> {
        let groups = text.trim().split([':', '-', '.']);
        let digits = match groups.clone().count() {
            6 => 2,
            3 if !text.contains(':') => 4,
            _ => return Err(InvalidMac),
        };
        let mut value = 0u64;
        for group in groups {
            if group.len() > digits || !group.bytes().all(|digit| digit.is_ascii_hexdigit()) {
                return Err(InvalidMac);
            }
            let group = u64::from_str_radix(group, 16).map_err(|_| InvalidMac)?;
            value = value << (4 * digits) | group;
        }
        let [_, _, octets @ ..] = value.to_be_bytes();
        Ok(Mac(octets))
    }
}
