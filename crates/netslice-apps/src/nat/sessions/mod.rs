//! The sessions of a NAT. All slices share them, and a packet of a known session takes no lock.
//!
//! A session maps an inside address and port to an outside one, whoever the peer is. It lives in the
//! slot of its outside port, so return traffic finds it with one read. Outbound traffic finds the
//! slot through an index, which is divided into buckets. A session belongs to one bucket, whose lock
//! is taken to begin and to end it. A reader that races with that may miss, and then takes the lock.

mod forwarded;
mod lifecycle;
mod offloaded;

use super::lifetime::{PacketInfo, SessionState, SessionTimeouts};
use super::settings::{Protocol, Settings};
use crate::common::eviction::{HostQuotas, ListNode};
use hashbrown::DefaultHashBuilder;
use netslice::cache;
use netslice::flow_offload::OffloadedFlows;
use std::hash::BuildHasher;
use std::hint::select_unpredictable;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::ops::RangeInclusive;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::{AtomicU32, AtomicU64, AtomicUsize};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

const BUCKETS: usize = 64;
const NAME: &str = "the table of sessions";

/// The protocol, address and port of a session's inside end, in one word that is never zero.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct InsideKey(u64);

impl InsideKey {
    #[inline(always)]
    pub fn new(protocol: Protocol, end: SocketAddrV4) -> Self {
        InsideKey(
            (protocol as u64 + 1) << 48
                | u64::from(end.ip().to_bits()) << 16
                | u64::from(end.port()),
        )
    }

    #[inline(always)]
    pub fn end(self) -> SocketAddrV4 {
        SocketAddrV4::new(((self.0 >> 16) as u32).into(), self.0 as u16)
    }
}

/// The outside end of a session.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Outside {
    /// An index into the NAT's addresses.
    pub address: usize,
    pub port: u16,
}

/// A session, for a listing or a state file.
pub struct Session {
    pub protocol: Protocol,
    pub inside: SocketAddrV4,
    pub outside: Outside,
    pub first_peer: Ipv4Addr,
    pub state: SessionState,
}

/// One outside port of one protocol and address.
#[derive(Default)]
#[repr(align(32))]
struct Slot {
    /// An [`InsideKey`], zero if the slot is free, or [`RESERVED`].
    inside: AtomicU64,
    state: AtomicU64,
    /// The address that the session's first packet went to.
    first_peer: AtomicU32,
    node: ListNode,
    /// Until this second the kernel may have flows of the session.
    offloaded_until: AtomicU32,
}

const _: () = assert!(size_of::<Slot>() == 32);

/// One cache line of the index. A search starts at the start of a line, and nearly always ends in it.
#[derive(Default)]
#[repr(align(64))]
struct Line([AtomicU64; LINE]);
const LINE: usize = 8;

/// Marks the slot of a forwarded port that lies within the range.
const RESERVED: u64 = u64::MAX;

pub struct Sessions {
    /// A row of `row_len` slots for each address and protocol.
    slots: Box<[Slot]>,
    first_port: u16,
    row_len: usize,
    /// How many slots of each row are in use.
    used: Box<[AtomicUsize]>,
    /// A hash table with linear probing for each bucket. An entry has 32 bits of hash in its high
    /// half, and the slot's number plus one in its low half.
    index: Box<[Line]>,
    /// How many entries of the index each bucket has.
    places: usize,
    /// How many sessions each bucket has.
    buckets: Box<[Mutex<usize>]>,
    /// By protocol. A host's `data` is the outside address that all its sessions have (RFC 4787 REQ-2).
    quotas: HostQuotas<3>,
    count: AtomicUsize,
    next_address: AtomicUsize,
    next_swept: AtomicUsize,
    next_sampled: AtomicUsize,
    max_sessions: usize,
    max_per_host: usize,
    timeouts: SessionTimeouts,
    hasher: DefaultHashBuilder,
    /// Set at the start, if flows can be offloaded.
    pub offloaded: OnceLock<OffloadedFlows>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Sessions {
    pub fn new(
        settings: &Settings,
        addresses: usize,
        ports: &RangeInclusive<u16>,
    ) -> netslice::Result<Self> {
        let slots = addresses * Protocol::ALL.len() * ports.len();
        let most = settings.max_sessions.min(slots);
        let places = (2 * most / BUCKETS).max(64).next_power_of_two();
        Ok(Sessions {
            slots: cache::try_table(NAME, slots, Slot::default)?,
            first_port: *ports.start(),
            row_len: ports.len(),
            used: (0..addresses * Protocol::ALL.len()).map(|_| AtomicUsize::new(0)).collect(),
            index: cache::try_table(NAME, BUCKETS * places / LINE, Line::default)?,
            places,
            buckets: (0..BUCKETS).map(|_| Mutex::new(0)).collect(),
            quotas: HostQuotas::new(most),
            count: AtomicUsize::new(0),
            next_address: AtomicUsize::new(0),
            next_swept: AtomicUsize::new(0),
            next_sampled: AtomicUsize::new(0),
            max_sessions: most,
            max_per_host: settings.max_per_host,
            timeouts: SessionTimeouts::new(settings),
            hasher: DefaultHashBuilder::default(),
            offloaded: OnceLock::new(),
        })
    }

    pub fn max(&self) -> usize {
        self.max_sessions
    }

    fn protocol_of(&self, slot: usize) -> Protocol {
        Protocol::ALL[slot / self.row_len % Protocol::ALL.len()]
    }

    #[inline(always)]
    pub fn first_peer(&self, slot: usize) -> Ipv4Addr {
        self.slots[slot].first_peer.load(Relaxed).into()
    }

    pub fn len(&self) -> usize {
        self.count.load(Relaxed)
    }

    pub fn slots(&self) -> usize {
        self.slots.len()
    }

    #[inline(always)]
    pub fn slot_of(&self, protocol: Protocol, Outside { address, port }: Outside) -> Option<usize> {
        let offset = usize::from(port.wrapping_sub(self.first_port));
        if offset >= self.row_len {
            return None;
        }
        Some((address * Protocol::ALL.len() + protocol as usize) * self.row_len + offset)
    }

    #[inline(always)]
    pub fn outside_of(&self, slot: usize) -> Outside {
        let row = slot as u32 / self.row_len as u32;
        let offset = slot as u32 % self.row_len as u32;
        Outside {
            address: row as usize / Protocol::ALL.len(),
            port: self.first_port + offset as u16,
        }
    }

    #[inline(always)]
    pub fn inside_of(&self, slot: usize) -> Option<InsideKey> {
        match self.slots[slot].inside.load(Acquire) {
            0 | RESERVED => None,
            key => Some(InsideKey(key)),
        }
    }

    #[inline(always)]
    pub fn prefetch_slot(&self, slot: usize) {
        if let Some(slot) = self.slots.get(slot) {
            cache::prefetch(slot);
        }
    }

    /// Hashes a session's key, and prefetches its line of the index.
    #[inline(always)]
    pub fn hash(&self, inside: InsideKey) -> u32 {
        let hash = (self.hasher.hash_one(inside).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) as u32;
        cache::prefetch(self.line(hash, 0));
        hash
    }

    #[inline(always)]
    fn bucket(hash: u32) -> usize {
        (hash >> (32 - BUCKETS.ilog2())) as usize
    }

    #[inline(always)]
    fn first_place(hash: u32) -> usize {
        hash as usize / LINE * LINE
    }

    #[inline(always)]
    fn line(&self, hash: u32, step: usize) -> &Line {
        let place = Self::first_place(hash).wrapping_add(step) & (self.places - 1);
        &self.index[(Self::bucket(hash) * self.places + place) / LINE]
    }

    #[inline(always)]
    fn place(&self, hash: u32, step: usize) -> &AtomicU64 {
        &self.line(hash, step).0[step % LINE]
    }

    /// The entries of the index that have this hash, each as its probe distance and its slot.
    #[inline(always)]
    fn candidates(&self, hash: u32) -> impl Iterator<Item = (usize, usize)> {
        let entries =
            (0..self.places).map(move |step| (step, self.place(hash, step).load(Relaxed)));
        let own = entries
            .take_while(|(_, entry)| *entry != 0)
            .filter(move |(_, entry)| (entry >> 32) as u32 == hash);
        own.map(|(step, entry)| (step, entry as u32 as usize - 1))
    }

    /// The slot that a session with this hash most likely has.
    #[inline(always)]
    pub fn guess(&self, hash: u32) -> Option<usize> {
        // This is branchless, since a branch on a cache miss would stall the reads for later packets.
        let entries = self.line(hash, 0).0.iter().map(|place| place.load(Relaxed));
        let pick = |found, entry| select_unpredictable((entry >> 32) as u32 == hash, entry, found);
        let in_line = (entries.fold(0, pick) as u32 as usize).checked_sub(1);
        in_line.or_else(|| self.candidates(hash).next().map(|(_, slot)| slot))
    }

    #[inline(always)]
    pub fn find(&self, inside: InsideKey, hash: u32) -> Option<usize> {
        self.candidates(hash)
            .map(|(_, slot)| slot)
            .find(|&slot| self.inside_of(slot) == Some(inside))
    }

    /// Like [`find`](Self::find), under the bucket's lock, so that it cannot miss a moving entry.
    #[cold]
    pub fn find_locked(&self, inside: InsideKey, hash: u32) -> Option<usize> {
        let _bucket = lock(&self.buckets[Self::bucket(hash)]);
        self.find(inside, hash)
    }

    /// Updates a session's state for a packet. Most packets need not write anything.
    #[inline(always)]
    pub fn record(&self, slot: usize, packet: PacketInfo, now: u32) {
        let state = &self.slots[slot].state;
        if self.timeouts.after(SessionState(state.load(Relaxed)), packet, now).is_some() {
            self.update(slot, packet, now);
        }
    }

    #[inline(never)]
    fn update(&self, slot: usize, packet: PacketInfo, now: u32) {
        let after = |old| Some(self.timeouts.after(SessionState(old), packet, now)?.0);
        let _ = self.slots[slot].state.fetch_update(Relaxed, Relaxed, after);
    }

    /// All sessions, in the order of their slots.
    pub fn list(&self) -> impl Iterator<Item = Session> {
        (0..self.slots.len()).filter_map(|slot| {
            Some(Session {
                inside: self.inside_of(slot)?.end(),
                protocol: self.protocol_of(slot),
                outside: self.outside_of(slot),
                first_peer: self.first_peer(slot),
                state: SessionState(self.slots[slot].state.load(Relaxed)),
            })
        })
    }
}
