//! Shares the entries of a table among hosts, and chooses the one that gives way to a new one.

use hashbrown::{DefaultHashBuilder, HashMap};
use std::hash::BuildHasher;
use std::net::IpAddr;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError};

const SHARDS: usize = 64;
/// How many entries are looked at for one new one, which bounds the cost of a packet.
pub const CANDIDATES: usize = 64;
/// A host that has less than this part of a table is a light user of it.
const LIGHT_SHARE: usize = 64;
/// One that has more than this part is a heavy user.
const HEAVY_SHARE: usize = 16;

/// What is lost with an entry, from the least to the most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Worth {
    /// Nothing: it has ended, or is idle after a finished exchange.
    Finished,
    /// An attempt that nobody has answered yet, or TCP whose handshake is not complete.
    Unanswered,
    /// A few packets each way, or a connection that is closing.
    Brief,
    /// A connection in use.
    Established,
}

/// An entry that might give way.
pub struct Candidate {
    pub entry: usize,
    pub owner: IpAddr,
    pub worth: Worth,
    /// When it would end by itself, in seconds.
    pub ends: u32,
}

/// An entry's place in the ring of its host's entries. Only the holder of the host's lock uses it.
#[derive(Default)]
pub struct Links {
    previous: AtomicU32,
    next: AtomicU32,
}

/// A table whose entries are shared.
pub trait Entries {
    fn links(&self, entry: usize) -> &Links;

    /// `None` if the entry is free.
    fn candidate(&self, entry: usize, now: u32) -> Option<Candidate>;
}

/// What one host has of each of `KINDS` kinds of entry.
pub struct Share<const KINDS: usize> {
    counts: [u32; KINDS],
    oldest: [u32; KINDS],
    /// For the table's own use. It lasts as long as the host has an entry.
    pub note: u32,
}

impl<const KINDS: usize> Share<KINDS> {
    pub fn total(&self) -> usize {
        self.counts.iter().sum::<u32>() as usize
    }
}

/// The hosts of one lock.
pub struct Shard<const KINDS: usize>(HashMap<IpAddr, Share<KINDS>>);

impl<const KINDS: usize> Shard<KINDS> {
    pub fn get(&self, host: IpAddr) -> Option<&Share<KINDS>> {
        self.0.get(&host)
    }

    /// Makes `entry` the host's newest of its kind.
    pub fn add(
        &mut self,
        host: IpAddr,
        kind: usize,
        entry: usize,
        table: &impl Entries,
    ) -> &mut Share<KINDS> {
        let new = Share { counts: [0; KINDS], oldest: [0; KINDS], note: 0 };
        let share = self.0.entry(host).or_insert(new);
        let links = table.links(entry);
        if share.counts[kind] == 0 {
            share.oldest[kind] = entry as u32;
            links.previous.store(entry as u32, Relaxed);
        }
        let oldest = share.oldest[kind];
        let newest = table.links(oldest as usize).previous.swap(entry as u32, Relaxed);
        links.previous.store(newest, Relaxed);
        links.next.store(oldest, Relaxed);
        table.links(newest as usize).next.store(entry as u32, Relaxed);
        share.counts[kind] += 1;
        share
    }

    pub fn remove(&mut self, host: IpAddr, kind: usize, entry: usize, table: &impl Entries) {
        let Some(share) = self.0.get_mut(&host) else { return };
        let previous = table.links(entry).previous.load(Relaxed);
        let next = table.links(entry).next.load(Relaxed);
        table.links(previous as usize).next.store(next, Relaxed);
        table.links(next as usize).previous.store(previous, Relaxed);
        if share.oldest[kind] == entry as u32 {
            share.oldest[kind] = next;
        }
        share.counts[kind] -= 1;
        if share.total() == 0 {
            self.0.remove(&host);
        }
    }
}

/// Which entries each host has. All slices share it, and lock it only to add or end an entry.
pub struct Shares<const KINDS: usize> {
    shards: Box<[Mutex<Shard<KINDS>>]>,
    hasher: DefaultHashBuilder,
}

impl<const KINDS: usize> Shares<KINDS> {
    pub fn new(entries: usize) -> Self {
        let shard = |_| Mutex::new(Shard(HashMap::with_capacity((entries / SHARDS).min(512))));
        Shares { shards: (0..SHARDS).map(shard).collect(), hasher: DefaultHashBuilder::default() }
    }

    pub fn lock(&self, host: IpAddr) -> MutexGuard<'_, Shard<KINDS>> {
        let shard = &self.shards[self.hasher.hash_one(host) as usize % SHARDS];
        shard.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// A finished entry of the host's own, for when it is at its limit. Each call goes on in the
    /// host's rings where the last one stopped.
    pub fn own_victim(&self, host: IpAddr, table: &impl Entries, now: u32) -> Option<Candidate> {
        let mut shard = self.lock(host);
        let share = shard.0.get_mut(&host)?;
        for (oldest, &count) in share.oldest.iter_mut().zip(&share.counts) {
            for _ in 0..CANDIDATES.min(count as usize) {
                let entry = *oldest as usize;
                *oldest = table.links(entry).next.load(Relaxed);
                let candidate = table.candidate(entry, now);
                if candidate.as_ref().is_some_and(|it| it.worth == Worth::Finished) {
                    return candidate;
                }
            }
        }
        None
    }

    /// The least valuable of `candidates` that `host` may end, for when `capacity` entries of one
    /// `kind`, or of all kinds, are in use.
    ///
    /// Anybody may end a finished entry. A flood from forged addresses makes many light hosts. So
    /// those may end each other's short-lived entries, and an established one is taken only from a
    /// heavy host that has twice as many.
    pub fn shared_victim(
        &self,
        host: IpAddr,
        kind: Option<usize>,
        capacity: usize,
        candidates: impl Iterator<Item = Candidate>,
    ) -> Option<Candidate> {
        let count = |host| {
            let shard = self.lock(host);
            let Some(share) = shard.get(host) else { return 0 };
            kind.map_or(share.total(), |kind| share.counts[kind] as usize)
        };
        let own = count(host);
        let may_end = |candidate: &Candidate| match candidate.worth {
            Worth::Finished => true,
            _ if candidate.owner == host => false,
            Worth::Unanswered | Worth::Brief => {
                own < capacity / LIGHT_SHARE || count(candidate.owner) > own + 1
            }
            Worth::Established => {
                count(candidate.owner) > (2 * own + 1).max(capacity / HEAVY_SHARE)
            }
        };
        let mut best: Option<Candidate> = None;
        for candidate in candidates.take(CANDIDATES) {
            let rank = |it: &Candidate| (it.worth, it.ends);
            let is_better = best.as_ref().is_none_or(|best| rank(&candidate) < rank(best));
            if is_better && may_end(&candidate) {
                best = Some(candidate);
            }
        }
        best
    }

    #[cfg(test)]
    pub fn is_empty(&self) -> bool {
        self.shards.iter().all(|shard| shard.lock().unwrap().0.is_empty())
    }
}
