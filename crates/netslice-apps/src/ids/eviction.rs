//! Choosing what a full table gives up, from a random sample of its entries.
//!
//! A sample costs nothing until the table is full, and needs no count for each host: one that has
//! a large share of the table also has a large share of the sample.

use netslice::Time;
use std::net::IpAddr;

/// With this many, a table that is a fifth flood loses one connection in a million evictions.
pub const MAX_DRAWS: usize = 64;
/// The search ends early at this many entries that are less than [`Worth::Confirmed`].
const ENOUGH: usize = 8;
/// A host or network with more than one in this many of the sample's weight is evicted first.
const FAIR_SHARE: usize = 4;

/// How much is lost with an entry, from the least.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Worth {
    /// It has been unused for so long that evicting it is no sign of overload.
    Stale,
    /// The next packet can make it again.
    Replaceable,
    /// Its sender may be spoofed, since nobody has answered.
    Unconfirmed,
    Confirmed,
}

/// An entry that may be evicted. `place` says where its table has it.
#[derive(Clone, Copy)]
pub struct Sample<Place> {
    pub place: Place,
    pub worth: Worth,
    /// The host that it is charged to.
    pub owner: IpAddr,
    /// How much it has of what is short.
    pub weight: usize,
    pub used: Time,
}

/// One IPv6 host can use all the addresses of its /64.
pub fn is_same_network(one: IpAddr, other: IpAddr) -> bool {
    match (one, other) {
        (IpAddr::V6(one), IpAddr::V6(other)) => one.to_bits() >> 64 == other.to_bits() >> 64,
        _ => one == other,
    }
}

/// Of the samples that are worth least, takes those of any host that has more than its share, and
/// of those the one that has been unused for longest.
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

/// The samples of the heaviest owner if that has more than its share, and otherwise all of them.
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

/// Numbers for drawing samples.
#[derive(Default)]
pub struct Dice(u64);

impl Dice {
    /// Zero if `end` is.
    pub fn below(&mut self, end: usize) -> usize {
        self.0 = self.0.wrapping_add(1);
        ((u128::from(crate::common::mix::mix(self.0)) * end as u128) >> 64) as usize
    }
}
