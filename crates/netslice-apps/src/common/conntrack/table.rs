//! The tracker's hash table, with chains that are read without a lock.
//!
//! The chains are divided among shards. A shard's lock is taken to change one of its chains, and
//! its version is odd meanwhile (a seqlock). A reader that sees the version move reads again under
//! the lock.

use super::state::{ConnectionState, TimeoutSeconds};
use super::{Direction, Settings};
use crate::common::eviction::{
    CANDIDATES, Candidate, Evictable, EvictionCost, HostQuotas, ListNode,
};
use hashbrown::DefaultHashBuilder;
use netslice::wire::FlowKey;
use netslice::{Result, cache};
use std::hash::BuildHasher;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64, AtomicUsize, fence};
use std::sync::{Mutex, MutexGuard, PoisonError};

const NAME: &str = "the table of connections";
const SHARDS: usize = 256;
/// Only a reader that races with changes can walk this far.
const MAX_CHAIN: usize = 64;
/// How often a new connection tries to evict, since another slice may take the freed entry.
const ATTEMPTS: usize = 4;
const IN_USE: u64 = 1 << 41;
const IS_IPV6: u64 = 1 << 40;

/// A 5-tuple in words: two for each address, and one for the flags above, the protocol and the ports.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct Key([u64; 5]);

impl Key {
    fn of(flow: &FlowKey) -> Self {
        let source = flow.source();
        let destination = flow.destination();
        let [from, to] = [source, destination].map(|end| match end.ip() {
            IpAddr::V4(address) => address.to_bits().into(),
            IpAddr::V6(address) => address.to_bits(),
        });
        let family = if source.is_ipv6() { IS_IPV6 } else { 0 };
        let ports = u64::from(source.port()) << 16 | u64::from(destination.port());
        let rest = IN_USE | family | u64::from(flow.protocol()) << 32 | ports;
        Key([(from >> 64) as u64, from as u64, (to >> 64) as u64, to as u64, rest])
    }

    /// `None` for a free entry.
    fn flow(self) -> Option<FlowKey> {
        let Key([from_high, from_low, to_high, to_low, rest]) = self;
        let address = |high: u64, low: u64| match rest & IS_IPV6 {
            0 => IpAddr::V4(Ipv4Addr::from_bits(low as u32)),
            _ => IpAddr::V6(Ipv6Addr::from_bits(u128::from(high) << 64 | u128::from(low))),
        };
        let source = (address(from_high, from_low), (rest >> 16) as u16).into();
        let destination = (address(to_high, to_low), rest as u16).into();
        (rest & IN_USE != 0).then(|| FlowKey::new((rest >> 32) as u8, source, destination))
    }
}

#[derive(Default)]
#[repr(align(64))]
struct Entry {
    key: [AtomicU64; 5],
    /// A [`ConnectionState`] in the low bits, and above it a generation. The generation keeps a late update
    /// from changing the entry's next connection.
    state: AtomicU64,
    /// The number of the next entry in its chain or among the free ones, plus one.
    next: AtomicU32,
    node: ListNode,
}

impl Entry {
    fn key(&self) -> Key {
        Key(self.key.each_ref().map(|word| word.load(Relaxed)))
    }

    fn state(&self) -> ConnectionState {
        ConnectionState::from_bits(self.state.load(Relaxed))
    }
}

/// A connection as it was when it was looked up.
#[derive(Clone, Copy, Debug)]
pub struct Found {
    entry: usize,
    generation: u64,
    pub state: ConnectionState,
    /// The direction of the flow that was looked up.
    pub direction: Direction,
}

/// Both directions of a flow, and the chain that it would be in.
struct Query {
    original: Key,
    reply: Key,
    chain: usize,
}

#[derive(Default)]
#[repr(align(128))]
struct Shard {
    version: AtomicU32,
    lock: Mutex<()>,
}

impl Shard {
    fn lock(&self) -> MutexGuard<'_, ()> {
        self.lock.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The caller must hold the lock.
    fn write(&self, change: impl FnOnce()) {
        self.version.fetch_add(1, Relaxed);
        fence(Release);
        change();
        self.version.fetch_add(1, Release);
    }
}

/// Locks are taken in the order shard, host, free list.
pub struct ConnectionTable {
    entries: Box<[Entry]>,
    /// The number of each chain's first entry, plus one.
    chains: Box<[AtomicU32]>,
    shards: Box<[Shard]>,
    quotas: HostQuotas<1>,
    /// The number of the entry that was freed last, plus one.
    free: Mutex<u32>,
    /// The entries from this one on have never been used.
    high_water: AtomicUsize,
    count: AtomicUsize,
    next_candidate: AtomicUsize,
    next_swept: AtomicUsize,
    max_per_host: usize,
    pub timeouts: TimeoutSeconds,
    hasher: DefaultHashBuilder,
}

impl Evictable for ConnectionTable {
    fn node(&self, entry: usize) -> &ListNode {
        &self.entries[entry].node
    }

    fn candidate(&self, entry: usize, now: u32) -> Option<Candidate> {
        let flow = self.entries[entry].key().flow()?;
        let state = self.entries[entry].state();
        let cost = self.timeouts.eviction_cost(flow.protocol(), state, now);
        Some(Candidate { entry, owner: flow.source().ip(), cost, expires: state.expires() })
    }
}

impl ConnectionTable {
    pub fn new(settings: &Settings) -> Result<Self> {
        let capacity = settings.max_connections;
        Ok(ConnectionTable {
            entries: cache::try_table(NAME, capacity, Entry::default)?,
            chains: cache::try_table(NAME, (2 * capacity).next_power_of_two(), AtomicU32::default)?,
            shards: (0..SHARDS).map(|_| Shard::default()).collect(),
            quotas: HostQuotas::new(capacity),
            free: Mutex::new(0),
            high_water: AtomicUsize::new(0),
            count: AtomicUsize::new(0),
            next_candidate: AtomicUsize::new(0),
            next_swept: AtomicUsize::new(0),
            max_per_host: settings.max_per_host,
            timeouts: TimeoutSeconds::from(&settings.timeouts),
            hasher: DefaultHashBuilder::default(),
        })
    }

    pub fn len(&self) -> usize {
        self.count.load(Relaxed)
    }

    fn query(&self, flow: &FlowKey) -> Query {
        let original = Key::of(flow);
        let reply = Key::of(&flow.reversed());
        let chain = self.hasher.hash_one(original.min(reply)) as usize & (self.chains.len() - 1);
        Query { original, reply, chain }
    }

    fn shard(&self, query: &Query) -> &Shard {
        &self.shards[query.chain % SHARDS]
    }

    fn chain(&self, query: &Query) -> impl Iterator<Item = usize> {
        let follow = |link: &AtomicU32| (link.load(Relaxed) as usize).checked_sub(1);
        let first = follow(&self.chains[query.chain]);
        std::iter::successors(first, move |&entry| follow(&self.entries[entry].next))
    }

    fn matching(&self, entry: usize, query: &Query) -> Option<Found> {
        let direction = match self.entries[entry].key() {
            key if key == query.original => Direction::Original,
            key if key == query.reply => Direction::Reply,
            _ => return None,
        };
        let bits = self.entries[entry].state.load(Relaxed);
        Some(Found {
            entry,
            generation: bits >> ConnectionState::BITS,
            state: ConnectionState::from_bits(bits),
            direction,
        })
    }

    /// The caller must hold the shard's lock.
    fn find_locked(&self, query: &Query) -> Option<Found> {
        self.chain(query).find_map(|entry| self.matching(entry, query))
    }

    /// The connection of a flow, in either direction.
    pub fn find(&self, flow: &FlowKey) -> Option<Found> {
        let query = self.query(flow);
        let shard = self.shard(&query);
        let version = shard.version.load(Acquire);
        let mut chain = self.chain(&query);
        let found = chain.by_ref().take(MAX_CHAIN).find_map(|entry| self.matching(entry, &query));
        let is_complete = found.is_some() || chain.next().is_none();
        fence(Acquire);
        if is_complete && version.is_multiple_of(2) && shard.version.load(Relaxed) == version {
            return found;
        }
        let _locked = shard.lock();
        self.find_locked(&query)
    }

    /// `after` gives the new state, if there is one.
    pub fn update(&self, found: Found, after: impl Fn(ConnectionState) -> Option<ConnectionState>) {
        let _ = self.entries[found.entry].state.fetch_update(Relaxed, Relaxed, |bits| {
            if bits >> ConnectionState::BITS != found.generation {
                return None;
            }
            Some(
                found.generation << ConnectionState::BITS
                    | after(ConnectionState::from_bits(bits))?.to_bits(),
            )
        });
    }

    /// Begins a connection, unless another slice just has. The error is the drop reason.
    #[cold]
    pub fn begin(
        &self,
        flow: &FlowKey,
        state: ConnectionState,
        now: u32,
    ) -> Result<(), &'static str> {
        let host = flow.source().ip();
        let mut outcome = self.try_to_begin(flow, state, now);
        for _ in 0..ATTEMPTS {
            let victim = match outcome {
                Ok(()) => None,
                Err("host_limit") => self.quotas.own_victim(host, self, now),
                Err(_) => {
                    self.quotas.shared_victim(host, None, self.entries.len(), self.sample(now))
                }
            };
            let Some(victim) = victim else { break };
            self.end_if(victim.entry, |protocol, state| {
                self.timeouts.eviction_cost(protocol, state, now) <= victim.cost
            });
            outcome = self.try_to_begin(flow, state, now);
        }
        outcome
    }

    /// The next candidates for eviction, round robin.
    fn sample(&self, now: u32) -> impl Iterator<Item = Candidate> {
        let first = self.next_candidate.fetch_add(CANDIDATES, Relaxed) % self.entries.len();
        let entries = (first..self.entries.len()).chain(0..first).take(CANDIDATES);
        entries.filter_map(move |entry| self.candidate(entry, now))
    }

    pub fn is_full(&self, now: u32) -> bool {
        self.len() == self.entries.len()
            && self.sample(now).all(|it| it.cost > EvictionCost::Finished)
    }

    fn try_to_begin(
        &self,
        flow: &FlowKey,
        state: ConnectionState,
        now: u32,
    ) -> Result<(), &'static str> {
        let query = self.query(flow);
        let shard = self.shard(&query);
        let _locked = shard.lock();
        match self.find_locked(&query) {
            Some(old) if old.state.is_over(now) => self.remove(old.entry, &query),
            Some(_) => return Ok(()),
            None => {}
        }
        let host = flow.source().ip();
        let mut hosts = self.quotas.lock(host);
        if hosts.get(host).is_some_and(|share| share.total() >= self.max_per_host) {
            return Err("host_limit");
        }
        let number = self.take_free().ok_or("table_full")?;
        hosts.add(host, 0, number, self);
        let entry = &self.entries[number];
        let head = &self.chains[query.chain];
        shard.write(|| {
            let generation = (entry.state.load(Relaxed) >> ConnectionState::BITS) + 1;
            entry.state.store(generation << ConnectionState::BITS | state.to_bits(), Relaxed);
            for (word, value) in entry.key.iter().zip(query.original.0) {
                word.store(value, Relaxed);
            }
            entry.next.store(head.load(Relaxed), Relaxed);
            head.store(number as u32 + 1, Relaxed);
        });
        Ok(())
    }

    fn free_list(&self) -> MutexGuard<'_, u32> {
        self.free.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn take_free(&self) -> Option<usize> {
        let mut free = self.free_list();
        let number = match (*free as usize).checked_sub(1) {
            Some(number) => {
                *free = self.entries[number].next.load(Relaxed);
                number
            }
            None if self.high_water.load(Relaxed) == self.entries.len() => return None,
            None => self.high_water.fetch_add(1, Relaxed),
        };
        self.count.fetch_add(1, Relaxed);
        Some(number)
    }

    fn end_if(&self, entry: usize, is_over: impl Fn(u8, ConnectionState) -> bool) {
        // This read takes no lock, so the key may be torn. The locked lookup then does not find it.
        let Some(flow) = self.entries[entry].key().flow() else { return };
        let is_over = |state| is_over(flow.protocol(), state);
        if !is_over(self.entries[entry].state()) {
            return;
        }
        let query = self.query(&flow);
        let _locked = self.shard(&query).lock();
        if self.find_locked(&query).is_some_and(|it| it.entry == entry && is_over(it.state)) {
            self.remove(entry, &query);
        }
    }

    /// The caller must hold the shard's lock, and the entry must be in the chain of `query`.
    fn remove(&self, number: usize, query: &Query) {
        let entry = &self.entries[number];
        let Some(host) = entry.key().flow().map(|flow| flow.source().ip()) else { return };
        let before = self.chain(query).take_while(|&other| other != number).last();
        let link = before.map_or(&self.chains[query.chain], |before| &self.entries[before].next);
        self.shard(query).write(|| {
            link.store(entry.next.load(Relaxed), Relaxed);
            entry.key[4].store(0, Relaxed);
        });
        self.quotas.lock(host).remove(host, 0, number, self);
        let mut free = self.free_list();
        // A reader that follows this link must also see that the version has moved.
        fence(Release);
        entry.next.store(*free, Relaxed);
        *free = number as u32 + 1;
        self.count.fetch_sub(1, Relaxed);
    }

    /// Ends the connections that have timed out among the next `count` entries. Returns how many
    /// entries there are to go through.
    pub fn sweep(&self, count: usize, now: u32) -> usize {
        let used = self.high_water.load(Relaxed);
        let first = self.next_swept.fetch_add(count, Relaxed) % used.max(1);
        for entry in (first..used).chain(0..first).take(count) {
            self.end_if(entry, |_, state| state.expires() <= now);
        }
        used
    }

    pub fn list(&self) -> impl Iterator<Item = (FlowKey, ConnectionState)> {
        let used = &self.entries[..self.high_water.load(Relaxed)];
        used.iter().filter_map(|entry| Some((entry.key().flow()?, entry.state())))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Three threads begin and end connections, while a fourth must always find those that stay.
    #[test]
    fn connections_stay_unique_and_findable_while_threads_begin_and_end_others() {
        let table = ConnectionTable::new(&Settings { max_connections: 256, ..Settings::default() })
            .unwrap();
        let flow = |n: u32| {
            let host = Ipv6Addr::from_bits((n % 7).into());
            FlowKey::new(17, (host, n as u16).into(), (Ipv6Addr::LOCALHOST, 9).into())
        };
        let until = |expires: u32| ConnectionState::from_bits(expires.into());
        let staying = 1000..1020;
        for n in staying.clone() {
            table.try_to_begin(&flow(n), until(u32::MAX), 0).unwrap();
        }
        std::thread::scope(|scope| {
            for thread in 1..=3 {
                let table = &table;
                scope.spawn(move || {
                    for n in 0..30_000u32 {
                        let now = n / 50;
                        let _ = table.try_to_begin(&flow(n * thread % 700), until(now + 1), now);
                        table.sweep(8, now);
                    }
                });
            }
            for n in staying.clone().cycle().take(100_000) {
                assert_eq!(table.find(&flow(n).reversed()).unwrap().direction, Direction::Reply);
            }
        });
        let flows: std::collections::HashSet<_> = table.list().map(|(flow, _)| flow).collect();
        assert!(flows.len() == table.len() && flows.len() > staying.len());
        assert!(flows.iter().all(|flow| table.find(flow).is_some()));
        table.sweep(256, u32::MAX);
        assert!(table.len() == 0 && table.quotas.is_empty());
        assert!(table.chains.iter().all(|head| head.load(Relaxed) == 0));
    }
}
