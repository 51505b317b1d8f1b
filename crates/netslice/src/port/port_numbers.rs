//! Sets of TCP or UDP port numbers that may change while ports are open.

use super::Networks;
use crate::Result;
use netslice_wire::Prefix;
use std::net::{IpAddr, Ipv4Addr};
use std::ops::RangeInclusive;

/// A set of port numbers for a [`Claim`](super::Claim). Its clones are the same set.
///
/// ```
/// use netslice::port::{Claim, PortNumbers};
///
/// let served = PortNumbers::default();
/// let claim = Claim::tcp_set(&served);
/// // Later, while ports with that claim are open:
/// served.replace(&[443..=443, 8000..=8009])?;
/// assert_eq!(served.ranges(), [443..=443, 8000..=8009]);
/// # Ok::<(), netslice::Error>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PortNumbers {
    /// Each port is the high half of an IPv4 address. So the classifier looks up the four bytes that
    /// start with a port as it does an address, and the other two never count.
    pub(super) networks: Networks,
}

impl PortNumbers {
    /// Changes the set, as [`Networks::replace`] does. It makes system calls.
    pub fn replace(&self, ranges: &[RangeInclusive<u16>]) -> Result<()> {
        let mut prefixes: Vec<_> = ranges.iter().flat_map(prefixes_of).collect();
        prefixes.sort();
        prefixes.dedup();
        self.networks.replace(&prefixes)
    }

    /// The current ports in rising order, with adjacent ones joined.
    pub fn ranges(&self) -> Vec<RangeInclusive<u16>> {
        let mut blocks: Vec<_> = self.networks.prefixes().iter().filter_map(ports_of).collect();
        blocks.sort_by_key(|block| *block.start());
        let mut ranges: Vec<RangeInclusive<u16>> = Vec::new();
        for block in blocks {
            match ranges.last_mut() {
                Some(last) if *block.start() <= last.end().saturating_add(1) => {
                    *last = *last.start()..=*last.end().max(block.end());
                }
                _ => ranges.push(block),
            }
        }
        ranges
    }
}

/// The fewest prefixes that cover `ports`.
fn prefixes_of(ports: &RangeInclusive<u16>) -> Vec<Prefix> {
    let mut prefixes = Vec::new();
    let mut first = u32::from(*ports.start());
    let end = u32::from(*ports.end()) + 1;
    while first < end {
        let free_bits = first.trailing_zeros().min((end - first).ilog2());
        let address = Ipv4Addr::from_bits(first << 16);
        prefixes.extend(Prefix::new(address.into(), 16 - free_bits as u8));
        first += 1 << free_bits;
    }
    prefixes
}

fn ports_of(prefix: &Prefix) -> Option<RangeInclusive<u16>> {
    let IpAddr::V4(address) = prefix.network() else { return None };
    let first = (address.to_bits() >> 16) as u16;
    Some(first..=first | (0xffff_u32 >> prefix.bits()) as u16)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_set_has_exactly_the_ports_of_its_ranges() {
        let set = PortNumbers::default();
        for range in [0..=0, 0..=65_535, 1..=65_534, 5000..=5009, 65_535..=65_535] {
            set.replace(std::slice::from_ref(&range)).unwrap();
            let prefixes = set.networks.prefixes();
            for port in 0..=u16::MAX {
                let word = Ipv4Addr::from_bits(u32::from(port) << 16 | 0xa5a5);
                let is_member = prefixes.iter().any(|prefix| prefix.contains(word.into()));
                assert_eq!(is_member, range.contains(&port), "{port}");
            }
            assert_eq!(set.ranges(), [range]);
        }
    }
}
