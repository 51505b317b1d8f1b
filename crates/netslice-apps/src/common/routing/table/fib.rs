//! The forwarding information base: the part of the routing table that packets read.

use super::target::{Snapshot, Target};
use super::trie::{Trie, aligned};
use netslice::{TableReader, cache};
use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;

/// How many lookups ahead to prefetch.
pub const LOOKAHEAD: usize = 32;

/// The reading side of [`Routes`](super::Routes). Each thread needs its own clone.
#[derive(Clone)]
pub struct Fib {
    /// IPv4 and IPv6.
    pub(crate) tries: [Arc<Trie>; 2],
    pub(crate) snapshot: TableReader<Snapshot>,
}

impl Fib {
    /// Writes the number of each address's target to `targets`, or zero where there is no route.
    #[inline]
    pub fn lookup_ipv4(&self, addresses: &[Ipv4Addr], targets: &mut [u32]) {
        let trie = &*self.tries[0];
        for address in addresses.iter().take(LOOKAHEAD) {
            cache::prefetch(trie.root_entry(address.to_bits()));
        }
        for (index, (address, target)) in addresses.iter().zip(targets).enumerate() {
            if let Some(later) = addresses.get(index + LOOKAHEAD) {
                cache::prefetch(trie.root_entry(later.to_bits()));
            }
            *target = trie.lookup(u128::from(address.to_bits()) << 96);
        }
    }

    /// The number of one address's target, or zero if there is no route.
    #[inline]
    pub fn lookup(&self, address: IpAddr) -> u32 {
        self.tries[usize::from(address.is_ipv6())].lookup(aligned(address))
    }

    /// Like [`lookup`](Self::lookup), with the length of the prefix that has matched.
    pub(crate) fn lookup_with_len(&self, address: IpAddr) -> (u32, u32) {
        self.tries[usize::from(address.is_ipv6())].lookup_with_len(aligned(address))
    }

    /// The target whose number a lookup has just given.
    pub fn target(&mut self, number: u32) -> Option<&Target> {
        if number == 0 {
            return None;
        }
        self.snapshot.current().target(number)
    }
}
