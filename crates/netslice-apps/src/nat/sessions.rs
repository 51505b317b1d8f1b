//! The sessions of a NAT. All slices share them, and a packet of a known session takes no lock.
//!
//! A session maps an inside address and port to an outside one, whoever the peer is. It lives in the
//! slot of its outside port, so return traffic finds it with one read. Outbound traffic finds the
//! slot through an index, which is divided into buckets. A session belongs to one bucket, whose lock
//! is taken to begin and to end it. A reader that races with that may miss, and then takes the lock.

use super::lifetime::{Sighting, State, Timeouts};
use super::settings::{Protocol, Settings};
use crate::common::shares::{CANDIDATES, Candidate, Entries, Links, Shares, Worth};
use hashbrown::DefaultHashBuilder;
use netslice::cache;
use std::hash::BuildHasher;
use std::hint::select_unpredictable;
use std::net::{IpAddr, Ipv4Addr, SocketAddrV4};
use std::ops::RangeInclusive;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64, AtomicUsize};
use std::sync::{Mutex, MutexGuard, PoisonError};

const BUCKETS: usize = 64;
/// Random ports that are tried before the rest are gone through in order.
const GUESSES: u64 = 32;
/// Slices compete for the place that one of them has freed.
const ATTEMPTS: usize = 4;
/// The lines of the index that are searched for sessions that might give way.
const SAMPLED_LINES: usize = 512;
const NAME: &str = "the table of sessions";

/// The inside end of a session. Zero is none.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Inside(u64);

impl Inside {
    #[inline(always)]
    pub fn new(protocol: Protocol, end: SocketAddrV4) -> Self {
        Inside(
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

/// The index of an outside address, and a port.
pub type Outside = (usize, u16);

#[derive(Default)]
#[repr(align(32))]
struct Slot {
    inside: AtomicU64,
    state: AtomicU64,
    /// The address that the session's first packet went to.
    first_peer: AtomicU32,
    links: Links,
}

/// Places of the index. A search starts at the start of a line, and nearly always ends in it.
#[derive(Default)]
#[repr(align(64))]
struct Line([AtomicU64; LINE]);
const LINE: usize = 8;

/// A forwarded port inside the range.
const RESERVED: u64 = u64::MAX;

pub struct Sessions {
    /// By address, protocol and port.
    slots: Box<[Slot]>,
    ports: (u16, usize),
    /// For each address and protocol, the slots in use.
    used: Box<[AtomicUsize]>,
    /// 32 bits of hash above the slot's number, plus one. Each bucket has `places`, probed in a ring.
    index: Box<[Line]>,
    places: usize,
    /// How many sessions each bucket has.
    buckets: Box<[Mutex<usize>]>,
    /// By protocol. A host's note is the outside address that all its sessions have (RFC 4787 REQ-2).
    shares: Shares<3>,
    count: AtomicUsize,
    next_address: AtomicUsize,
    next_swept: AtomicUsize,
    next_sampled: AtomicUsize,
    max_sessions: usize,
    max_per_host: usize,
    timeouts: Timeouts,
    hasher: DefaultHashBuilder,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Why a session cannot begin.
#[derive(Clone, Copy)]
enum Shortage {
    HostLimit,
    TableFull,
    /// In this row of slots, which is one protocol of one address.
    NoFreePort(usize),
}

impl Entries for Sessions {
    fn links(&self, slot: usize) -> &Links {
        &self.slots[slot].links
    }

    fn candidate(&self, slot: usize, now: u32) -> Option<Candidate> {
        let owner = IpAddr::V4(*self.inside_of(slot)?.end().ip());
        let state = State(self.slots[slot].state.load(Relaxed));
        let worth = self.timeouts.worth(self.protocol_of(slot), state, now);
        Some(Candidate { entry: slot, owner, worth, ends: state.ends() })
    }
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
        let sessions = Sessions {
            slots: cache::try_table(NAME, slots, Slot::default)?,
            ports: (*ports.start(), ports.len()),
            used: (0..addresses * Protocol::ALL.len()).map(|_| AtomicUsize::new(0)).collect(),
            index: cache::try_table(NAME, BUCKETS * places / LINE, Line::default)?,
            places,
            buckets: (0..BUCKETS).map(|_| Mutex::new(0)).collect(),
            shares: Shares::new(most),
            count: AtomicUsize::new(0),
            next_address: AtomicUsize::new(0),
            next_swept: AtomicUsize::new(0),
            next_sampled: AtomicUsize::new(0),
            max_sessions: most,
            max_per_host: settings.max_per_host,
            timeouts: Timeouts::new(settings),
            hasher: DefaultHashBuilder::default(),
        };
        for slot in settings
            .forwards
            .iter()
            .filter_map(|forward| sessions.slot_of(forward.protocol, (0, forward.port)))
        {
            sessions.slots[slot].inside.store(RESERVED, Relaxed);
            sessions.used[slot / ports.len()].fetch_add(1, Relaxed);
        }
        Ok(sessions)
    }

    pub fn max(&self) -> usize {
        self.max_sessions
    }

    fn protocol_of(&self, slot: usize) -> Protocol {
        Protocol::ALL[slot / self.ports.1 % Protocol::ALL.len()]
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
    pub fn slot_of(&self, protocol: Protocol, (address, port): Outside) -> Option<usize> {
        let offset = Some(usize::from(port.wrapping_sub(self.ports.0)))
            .filter(|&offset| offset < self.ports.1)?;
        Some((address * Protocol::ALL.len() + protocol as usize) * self.ports.1 + offset)
    }

    #[inline(always)]
    pub fn outside_of(&self, slot: usize) -> Outside {
        let row = slot as u32 / self.ports.1 as u32;
        let offset = slot as u32 % self.ports.1 as u32;
        (row as usize / Protocol::ALL.len(), self.ports.0 + offset as u16)
    }

    #[inline(always)]
    pub fn inside_of(&self, slot: usize) -> Option<Inside> {
        Some(Inside(self.slots[slot].inside.load(Acquire)))
            .filter(|inside| !matches!(inside.0, 0 | RESERVED))
    }

    #[inline(always)]
    pub fn prefetch_slot(&self, slot: usize) {
        self.slots.get(slot).inspect(|slot| cache::prefetch(*slot));
    }

    /// Also starts to load its place in the index into the cache.
    #[inline(always)]
    pub fn hash(&self, inside: Inside) -> u32 {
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

    /// The steps and slots of the entries with this hash.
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
        // A branch on a word that is still on its way would stop the reads for later packets.
        let entries = self.line(hash, 0).0.iter().map(|place| place.load(Relaxed));
        let pick = |found, entry| select_unpredictable((entry >> 32) as u32 == hash, entry, found);
        let in_line = (entries.fold(0, pick) as u32 as usize).checked_sub(1);
        in_line.or_else(|| self.candidates(hash).next().map(|(_, slot)| slot))
    }

    #[inline(always)]
    pub fn find(&self, inside: Inside, hash: u32) -> Option<usize> {
        self.candidates(hash)
            .map(|(_, slot)| slot)
            .find(|&slot| self.inside_of(slot) == Some(inside))
    }

    /// Like [`find`](Self::find), and sure.
    #[cold]
    pub fn find_surely(&self, inside: Inside, hash: u32) -> Option<usize> {
        let _bucket = lock(&self.buckets[Self::bucket(hash)]);
        self.find(inside, hash)
    }

    #[inline(always)]
    pub fn note(&self, slot: usize, packet: Sighting, now: u32) {
        let state = &self.slots[slot].state;
        if self.timeouts.after(State(state.load(Relaxed)), packet, now).is_some() {
            self.update(slot, packet, now);
        }
    }

    #[inline(never)]
    fn update(&self, slot: usize, packet: Sighting, now: u32) {
        let after = |old| Some(self.timeouts.after(State(old), packet, now)?.0);
        let _ = self.slots[slot].state.fetch_update(Relaxed, Relaxed, after);
    }

    /// The slot of a session, which is begun if need be, and has noted `packet`. The error is the reason to drop the packet.
    #[cold]
    pub fn begin(
        &self,
        inside: Inside,
        hash: u32,
        packet: Sighting,
        now: u32,
    ) -> Result<usize, &'static str> {
        // The address for a host that has none yet. Room is made there, so each attempt uses it.
        let mut spare_address = None;
        let mut outcome = self.try_to_begin(inside, hash, packet, &mut spare_address, now);
        let host = IpAddr::V4(*inside.end().ip());
        for _ in 0..ATTEMPTS {
            let victim = match outcome {
                Ok(_) => None,
                Err(Shortage::HostLimit) => self.shares.own_victim(host, self, now),
                Err(Shortage::TableFull) => {
                    let candidates = self.sample_index(hash, now);
                    self.shares.shared_victim(host, None, self.max_sessions, candidates)
                }
                Err(Shortage::NoFreePort(row)) => {
                    let kind = Some(packet.protocol as usize);
                    self.shares.shared_victim(host, kind, self.ports.1, self.sample_row(row, now))
                }
            };
            let Some(Candidate { entry: slot, worth, .. }) = victim else { break };
            let protocol = self.protocol_of(slot);
            self.end_if(slot, |state| self.timeouts.worth(protocol, state, now) <= worth);
            outcome = self.try_to_begin(inside, hash, packet, &mut spare_address, now);
        }
        outcome.map_err(|shortage| match shortage {
            Shortage::HostLimit => "host_limit",
            Shortage::TableFull => "table_full",
            Shortage::NoFreePort(_) => "no_free_port",
        })
    }

    /// The next sessions of a row in turn.
    fn sample_row(&self, row: usize, now: u32) -> impl Iterator<Item = Candidate> {
        let len = self.ports.1;
        let first = self.next_sampled.fetch_add(CANDIDATES, Relaxed) % len;
        let offsets = (first..len).chain(0..first).take(CANDIDATES);
        offsets.filter_map(move |offset| self.candidate(row * len + offset, now))
    }

    /// Sessions of any row. They are found through the index, which is dense when the table is full.
    fn sample_index(&self, hash: u32, now: u32) -> impl Iterator<Item = Candidate> {
        let lines = self.places / LINE;
        let first = Self::bucket(hash) * lines + self.next_sampled.fetch_add(1, Relaxed) % lines;
        let lines = self.index[first..].iter().chain(&self.index[..first]).take(SAMPLED_LINES);
        let entries = lines.flat_map(|line| &line.0).map(|place| place.load(Relaxed));
        let slots = entries.filter_map(|entry| (entry as u32 as usize).checked_sub(1));
        slots.filter_map(move |slot| self.candidate(slot, now)).take(CANDIDATES)
    }

    /// Whether the table is full of sessions that are in use.
    pub fn is_full(&self, now: u32) -> bool {
        self.len() >= self.max_sessions
            && self.sample_index(0, now).all(|it| it.worth > Worth::Finished)
    }

    /// The addresses and protocols whose ports all belong to sessions that are in use.
    pub fn exhausted(&self, now: u32) -> impl Iterator<Item = (usize, Protocol)> {
        let is_exhausted = move |&row: &usize| {
            self.used[row].load(Relaxed) >= self.ports.1
                && self.sample_row(row, now).all(|it| it.worth > Worth::Finished)
        };
        let rows = (0..self.used.len()).filter(is_exhausted);
        rows.map(|row| (row / Protocol::ALL.len(), Protocol::ALL[row % Protocol::ALL.len()]))
    }

    fn try_to_begin(
        &self,
        inside: Inside,
        hash: u32,
        packet: Sighting,
        spare_address: &mut Option<usize>,
        now: u32,
    ) -> Result<usize, Shortage> {
        let mut bucket = lock(&self.buckets[Self::bucket(hash)]);
        if let Some(slot) = self.find(inside, hash) {
            self.note(slot, packet, now);
            return Ok(slot);
        }
        let host = IpAddr::V4(*inside.end().ip());
        let mut hosts = self.shares.lock(host);
        let addresses = self.used.len() / Protocol::ALL.len();
        let address = match hosts.get(host) {
            Some(share) if share.total() >= self.max_per_host => return Err(Shortage::HostLimit),
            Some(share) => share.note as usize,
            None => *spare_address
                .get_or_insert_with(|| self.next_address.fetch_add(1, Relaxed) % addresses),
        };
        let has_room = |count| count < self.max_sessions && 8 * *bucket < 7 * self.places;
        let counted = |count| has_room(count).then_some(count + 1);
        self.count.fetch_update(Relaxed, Relaxed, counted).map_err(|_| Shortage::TableFull)?;
        let row = address * Protocol::ALL.len() + packet.protocol as usize;
        let Some(slot) = self.take_port(inside, row, now) else {
            self.count.fetch_sub(1, Relaxed);
            return Err(Shortage::NoFreePort(row));
        };
        self.slots[slot].first_peer.store(packet.peer_end.ip().to_bits(), Relaxed);
        self.slots[slot].state.store(
            self.timeouts.after(State::NEW, packet, now).map_or(0, |state| state.0),
            Relaxed,
        );
        let free = (0..self.places)
            .map(|step| self.place(hash, step))
            .find(|place| place.load(Relaxed) == 0);
        free.inspect(|place| place.store(u64::from(hash) << 32 | (slot as u64 + 1), Release));
        hosts.add(host, packet.protocol as usize, slot, self).note = address as u32;
        *bucket += 1;
        Ok(slot)
    }

    /// A port that cannot be guessed (RFC 6056), and of the same parity if one is found soon.
    fn take_port(&self, inside: Inside, row: usize, now: u32) -> Option<usize> {
        let (first, len) = self.ports;
        self.used[row]
            .fetch_update(Relaxed, Relaxed, |used| (used < len).then_some(used + 1))
            .ok()?;
        let random = |n| {
            (self.hasher.hash_one((inside, now, n)).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32)
                as usize
                % len
        };
        let guesses = (0..GUESSES).map(random).filter(|offset| {
            (usize::from(first) + offset) % 2 == usize::from(inside.end().port() % 2)
        });
        let is_taken = |&slot: &usize| {
            let place = &self.slots[slot].inside;
            place.load(Relaxed) == 0
                && place.compare_exchange(0, inside.0, Release, Relaxed).is_ok()
        };
        let start = random(GUESSES);
        let found = guesses
            .chain((start..len).chain(0..start))
            .map(|offset| row * len + offset)
            .find(is_taken);
        self.used[row].fetch_sub(found.is_none().into(), Relaxed);
        found
    }

    fn end_if(&self, slot: usize, is_over: impl Fn(State) -> bool) -> bool {
        let is_over = || is_over(State(self.slots[slot].state.load(Relaxed)));
        let Some(inside) = self.inside_of(slot).filter(|_| is_over()) else { return false };
        let hash = self.hash(inside);
        let mut bucket = lock(&self.buckets[Self::bucket(hash)]);
        let entry = self.candidates(hash).find(|(_, found)| *found == slot);
        let Some((mut hole, _)) =
            entry.filter(|_| self.inside_of(slot) == Some(inside) && is_over())
        else {
            return false;
        };
        // Later entries move up, unless that would put them before their own place.
        for step in hole + 1.. {
            let entry = self.place(hash, step).load(Relaxed);
            let own = Self::first_place((entry >> 32) as u32);
            let away =
                Self::first_place(hash).wrapping_add(step).wrapping_sub(own) & (self.places - 1);
            if entry == 0 || away >= step - hole {
                self.place(hash, hole).store(entry, Relaxed);
                hole = step;
            }
            if entry == 0 {
                break;
            }
        }
        // Before the slot is free, since its next session has the same links.
        let host = IpAddr::V4(*inside.end().ip());
        self.shares.lock(host).remove(host, self.protocol_of(slot) as usize, slot, self);
        self.slots[slot].first_peer.store(0, Relaxed);
        self.slots[slot].state.store(State::NEW.0, Relaxed);
        self.slots[slot].inside.store(0, Release);
        self.used[slot / self.ports.1].fetch_sub(1, Relaxed);
        self.count.fetch_sub(1, Relaxed);
        *bucket -= 1;
        true
    }

    /// Ends the sessions that have run out among the next `count` slots.
    pub fn sweep(&self, count: usize, now: u32) {
        let first = self.next_swept.fetch_add(count, Relaxed) % self.slots.len();
        for slot in (first..self.slots.len()).chain(0..first).take(count) {
            self.end_if(slot, |state| state.ends() <= now);
        }
    }

    /// Each session with its state.
    pub fn list(&self) -> impl Iterator<Item = (Protocol, SocketAddrV4, Outside, State)> {
        (0..self.slots.len()).filter_map(|slot| {
            let state = State(self.slots[slot].state.load(Relaxed));
            Some((
                self.protocol_of(slot),
                self.inside_of(slot)?.end(),
                self.outside_of(slot),
                state,
            ))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Four threads fight over the same few hundred sessions, and end them as they go.
    #[test]
    fn sessions_stay_unique_and_findable_while_threads_begin_and_end_them() {
        let settings =
            Settings { udp_timeout: std::time::Duration::from_secs(1), ..Settings::default() };
        let sessions = Sessions::new(&settings, 2, &(1000..=1399)).unwrap();
        let peer_end = "198.19.0.2:9".parse().unwrap();
        let packet =
            Sighting { protocol: Protocol::Udp, outbound: true, flags: 0, peer: 0, peer_end };
        let inside = |n: u32| {
            Inside::new(Protocol::Udp, SocketAddrV4::new((n % 7).into(), (n % 700) as u16))
        };
        std::thread::scope(|scope| {
            for thread in 1..=4 {
                let sessions = &sessions;
                scope.spawn(move || {
                    for n in 0..30_000u32 {
                        let inside = inside(n.wrapping_mul(2 * thread + 101));
                        let _ = sessions.begin(inside, sessions.hash(inside), packet, n / 100);
                        sessions.sweep(8, n / 100);
                    }
                });
            }
        });
        let all: Vec<_> = sessions.list().collect();
        assert!(all.len() == sessions.len() && all.len() > 50);
        for (_, end, outside, _) in all {
            let inside = Inside::new(Protocol::Udp, end);
            assert_eq!(
                sessions.find(inside, sessions.hash(inside)).map(|slot| sessions.outside_of(slot)),
                Some(outside)
            );
        }
        sessions.sweep(sessions.slots(), u32::MAX);
        assert!(
            sessions.len() == 0
                && sessions
                    .index
                    .iter()
                    .flat_map(|line| &line.0)
                    .all(|place| place.load(Relaxed) == 0)
        );
        assert!(sessions.shares.is_empty());
    }
}
