//! Chooses the entry that a full table evicts, from a random sample.
//!
//! Sampling costs nothing until the table is full, and needs no count for each host: a host with a
//! large share of the table also has a large share of the sample.

use netslice::Time;
use std::net::IpAddr;

/// The sample size. If a flood fills a fifth of the table, one eviction in a million hits a real
/// connection.
pub const MAX_DRAWS: usize = 64;
/// Sampling ends early once it has found this many entries below [`Worth::Confirmed`].
const ENOUGH: usize = 8;
/// A host or network with more than 1/`FAIR_SHARE` of the sample's weight is evicted first.
const FAIR_SHARE: usize = 4;

/// How much is lost by evicting an entry, from least to most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Worth {
    /// The entry has been idle for so long that evicting it is no sign of overload.
    Stale,
    /// The next packet can recreate the entry.
    Replaceable,
    /// The sender may be spoofed, since nobody has answered.
    Unconfirmed,
    Confirmed,
}

/// A candidate for eviction. `place` locates it in its table.
#[derive(Clone, Copy)]
pub struct Sample<Place> {
    pub place: Place,
    pub worth: Worth,
    /// The host that the entry is charged to.
    pub owner: IpAddr,
    /// How much the entry uses of the scarce resource.
    pub weight: usize,
    pub used: Time,
}

/// Whether two addresses count as one host. An IPv6 host can use all addresses of its /64.
pub fn is_same_network(one: IpAddr, other: IpAddr) -> bool {
    match (one, other) {
        (IpAddr::V6(one), IpAddr::V6(other)) => one.to_bits() >> 64 == other.to_bits() >> 64,
        _ => one == other,
    }
}

/// Chooses the victim: the lowest worth first, then a host that is over its share, then the least
/// recently used.
pub fn choose<Place: Copy>(
    mut draws: impl Iterator<Item = Sample<Place>>,
) -> Option<Sample<Place>> {
    let mut least = [draws.next()?; MAX_DRAWS];
    let mut len = 1;
    for sample in draws.take(MAX_DRAWS - 1) {
        if sample.worth > least[0].worth {
            continue;
        }
        if sample.worth < least[0].worth {
            len = 0;
        }
        least[len] = sample;
        len += 1;
        if len == ENOUGH && sample.worth < Worth::Confirmed {
            break;
        }
    }
    let least = &mut least[..len];
    least.sort_unstable_by_key(|sample| sample.owner);
    let of_network = over_share(least, is_same_network);
    let of_host = over_share(of_network, |one, other| one == other);
    of_host.iter().min_by_key(|sample| sample.used).copied()
}

/// Returns the samples of the heaviest owner if that is over its share, and otherwise all samples.
fn over_share<Place>(
    sorted: &[Sample<Place>],
    is_same: fn(IpAddr, IpAddr) -> bool,
) -> &[Sample<Place>] {
    let weight = |samples: &[Sample<Place>]| samples.iter().map(|it| it.weight).sum::<usize>();
    let owners = sorted.chunk_by(|one, other| is_same(one.owner, other.owner));
    match owners.max_by_key(|samples| weight(samples)) {
        Some(heaviest) if FAIR_SHARE * weight(heaviest) > weight(sorted) => heaviest,
        _ => sorted,
    }
}

/// A deterministic random number generator for drawing samples.
#[derive(Default)]
pub struct Rng(u64);

impl Rng {
    /// Returns a number below `end`, or zero if `end` is zero.
    pub fn below(&mut self, end: usize) -> usize {
        self.0 = self.0.wrapping_add(1);
        ((u128::from(crate::common::mix::mix(self.0)) * end as u128) >> 64) as usize
    }
}
