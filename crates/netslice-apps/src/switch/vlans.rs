//! Which VLANs a port carries (IEEE 802.1Q).

use netslice::{Error, Result};
use std::ops::RangeInclusive;
use std::str::FromStr;

/// The VLAN of untagged frames on a port that was given none.
const DEFAULT: u16 = 1;
const ALL: RangeInclusive<u16> = 1..=4094;

/// A port's VLANs, written like `eth0=10` for an access port, or `eth1=1,10t,20-29t` with `t` for
/// those that are tagged. The port is a name or an index.
#[derive(Clone, Debug)]
pub struct PortVlans {
    pub(super) port: String,
    pub(super) membership: Membership,
}

/// The VLANs that one port carries.
#[derive(Clone, Debug)]
pub struct Membership {
    /// The native VLAN, or PVID.
    pub untagged: Option<u16>,
    /// A bit for each VLAN.
    members: [u64; 64],
}

impl Membership {
    /// All VLANs, with the default one untagged.
    pub fn trunk() -> Self {
        let mut all = Membership { untagged: Some(DEFAULT), members: [0; 64] };
        all.add(ALL);
        all
    }

    fn add(&mut self, vlans: RangeInclusive<u16>) {
        for vlan in vlans {
            self.members[usize::from(vlan / 64)] |= 1 << (vlan % 64);
        }
    }

    #[inline]
    pub fn has(&self, vlan: u16) -> bool {
        self.members[usize::from(vlan / 64 % 64)] >> (vlan % 64) & 1 != 0
    }
}

impl FromStr for PortVlans {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let refuse = |cause: &str| {
            Error::new(format!("`{text}`"), cause).fix("write it like eth0=10 or eth1=1,10t,20-29t")
        };
        let (port, list) = text.rsplit_once('=').ok_or_else(|| refuse("it names no port"))?;
        let mut membership = Membership { untagged: None, members: [0; 64] };
        for part in list.split(',').map(str::trim) {
            let range = part.trim_end_matches(['t', 'T']);
            let number = |text: &str| text.trim().parse().ok().filter(|vlan| ALL.contains(vlan));
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            let (first, last) = number(first)
                .zip(number(last))
                .filter(|(first, last)| first <= last)
                .ok_or_else(|| refuse("a VLAN is from 1 to 4094"))?;
            let is_untagged = range == part;
            if is_untagged {
                if first != last || membership.untagged.is_some() {
                    return Err(refuse("only one VLAN can be untagged"));
                }
                membership.untagged = Some(first);
            }
            membership.add(first..=last);
        }
        Ok(PortVlans { port: port.trim().into(), membership })
    }
}
