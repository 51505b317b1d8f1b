//! Per-host accounting for a state table, and the choice of the entry to evict when it is full.

use hashbrown::{DefaultHashBuilder, HashMap};
use std::hash::BuildHasher;
use std::net::IpAddr;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError};

const SHARDS: usize = 64;
/// How many entries are sampled for one eviction, which bounds the cost of a packet.
pub const CANDIDATES: usize = 64;
/// A host that has less than 1/64 of a table is a light user of it.
const LIGHT_SHARE: usize = 64;
/// A host that has more than 1/16 of a table is a heavy user.
const HEAVY_SHARE: usize = 16;

/// What evicting an entry would break, from the least to the most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum EvictionCost {
    /// Nothing: the connection has ended, or is idle after a finished exchange.
    Finished,
    /// An attempt that nobody has answered yet, or TCP whose handshake is not complete.
    Unanswered,
    /// A few packets each way, or a connection that is closing.
    Brief,
    /// A connection in use.
    Established,
}

/// An entry that might be evicted.
pub struct Candidate {
    pub entry: usize,
    pub owner: IpAddr,
    pub cost: EvictionCost,
    /// When the entry would time out, in seconds.
    pub expires: u32,
}

/// An entry's node in the circular list of its host's entries. The host's lock protects it.
#[derive(Default)]
pub struct ListNode {
    previous: AtomicU32,
    next: AtomicU32,
}

/// A table whose entries belong to hosts, and can be evicted.
pub trait Evictable {
    fn node(&self, entry: usize) -> &ListNode;

    /// `None` if the entry is free.
    fn candidate(&self, entry: usize, now: u32) -> Option<Candidate>;
}

/// One host's entries, in a list for each of `KINDS` kinds, such as the NAT's three protocols.
pub struct HostUsage<const KINDS: usize> {
    counts: [u32; KINDS],
    oldest: [u32; KINDS],
    /// A value that the table keeps with the host, for as long as the host has an entry.
    pub data: u32,
}

impl<const KINDS: usize> HostUsage<KINDS> {
    pub fn total(&self) -> usize {
        self.counts.iter().sum::<u32>() as usize
    }
}

/// The hosts that one lock protects.
pub struct HostShard<const KINDS: usize>(HashMap<IpAddr, HostUsage<KINDS>>);

impl<const KINDS: usize> HostShard<KINDS> {
    pub fn get(&self, host: IpAddr) -> Option<&HostUsage<KINDS>> {
        self.0.get(&host)
    }

    /// Makes `entry` the host's newest of its kind.
    pub fn add(
        &mut self,
        host: IpAddr,
        kind: usize,
        entry: usize,
        table: &impl Evictable,
    ) -> &mut HostUsage<KINDS> {
        let new = HostUsage { counts: [0; KINDS], oldest: [0; KINDS], data: 0 };
        let usage = self.0.entry(host).or_insert(new);
        let node = table.node(entry);
        if usage.counts[kind] == 0 {
            usage.oldest[kind] = entry as u32;
            node.previous.store(entry as u32, Relaxed);
        }
        let oldest = usage.oldest[kind];
        let newest = table.node(oldest as usize).previous.swap(entry as u32, Relaxed);
        node.previous.store(newest, Relaxed);
        node.next.store(oldest, Relaxed);
        table.node(newest as usize).next.store(entry as u32, Relaxed);
        usage.counts[kind] += 1;
        usage
    }

    pub fn remove(&mut self, host: IpAddr, kind: usize, entry: usize, table: &impl Evictable) {
        let Some(usage) = self.0.get_mut(&host) else { return };
        let previous = table.node(entry).previous.load(Relaxed);
        let next = table.node(entry).next.load(Relaxed);
        table.node(previous as usize).next.store(next, Relaxed);
        table.node(next as usize).previous.store(previous, Relaxed);
        if usage.oldest[kind] == entry as u32 {
            usage.oldest[kind] = next;
        }
        usage.counts[kind] -= 1;
        if usage.total() == 0 {
            self.0.remove(&host);
        }
    }
}

/// Which entries each host has. All slices share it, and lock it only to add or end an entry.
pub struct HostQuotas<const KINDS: usize> {
    shards: Box<[Mutex<HostShard<KINDS>>]>,
    hasher: DefaultHashBuilder,
}

impl<const KINDS: usize> HostQuotas<KINDS> {
    pub fn new(entries: usize) -> Self {
        let shard = |_| Mutex::new(HostShard(HashMap::with_capacity((entries / SHARDS).min(512))));
        HostQuotas {
            shards: (0..SHARDS).map(shard).collect(),
            hasher: DefaultHashBuilder::default(),
        }
    }

    pub fn lock(&self, host: IpAddr) -> MutexGuard<'_, HostShard<KINDS>> {
        let shard = &self.shards[self.hasher.hash_one(host) as usize % SHARDS];
        shard.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// A finished entry of the host's own, for when the host is at its limit. Each call resumes in
    /// the host's lists where the last one stopped.
    pub fn own_victim(&self, host: IpAddr, table: &impl Evictable, now: u32) -> Option<Candidate> {
        let mut shard = self.lock(host);
        let usage = shard.0.get_mut(&host)?;
        for (oldest, &count) in usage.oldest.iter_mut().zip(&usage.counts) {
            for _ in 0..CANDIDATES.min(count as usize) {
                let entry = *oldest as usize;
                *oldest = table.node(entry).next.load(Relaxed);
                let candidate = table.candidate(entry, now);
                if candidate.as_ref().is_some_and(|it| it.cost == EvictionCost::Finished) {
                    return candidate;
                }
            }
        }
        None
    }

    /// The cheapest of `candidates` that `host` may evict, for when `capacity` entries of one
    /// `kind`, or of all kinds, are in use.
    ///
    /// Any host may evict a finished entry. A flood from forged addresses looks like many light
    /// hosts, so those may evict only short-lived entries. An established entry is taken only from a
    /// heavy host that has twice as many as `host`.
    pub fn shared_victim(
        &self,
        host: IpAddr,
        kind: Option<usize>,
        capacity: usize,
        candidates: impl Iterator<Item = Candidate>,
    ) -> Option<Candidate> {
        let count = |host| {
            let shard = self.lock(host);
            let Some(usage) = shard.get(host) else { return 0 };
            kind.map_or(usage.total(), |kind| usage.counts[kind] as usize)
        };
        let own = count(host);
        let may_evict = |candidate: &Candidate| match candidate.cost {
            EvictionCost::Finished => true,
            _ if candidate.owner == host => false,
            EvictionCost::Unanswered | EvictionCost::Brief => {
                own < capacity / LIGHT_SHARE || count(candidate.owner) > own + 1
            }
            EvictionCost::Established => {
                count(candidate.owner) > (2 * own + 1).max(capacity / HEAVY_SHARE)
            }
        };
        let mut best: Option<Candidate> = None;
        for candidate in candidates.take(CANDIDATES) {
            let rank = |it: &Candidate| (it.cost, it.expires);
            let is_better = best.as_ref().is_none_or(|best| rank(&candidate) < rank(best));
            if is_better && may_evict(&candidate) {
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
