//! Creating, evicting and expiring sessions. All of this is off the fast path, and takes locks.

use super::{InsideKey, LINE, Session, Sessions, lock};
use crate::common::eviction::{CANDIDATES, Candidate, Evictable, EvictionCost, ListNode};
use crate::nat::lifetime::{PacketInfo, SessionState};
use crate::nat::settings::Protocol;
use std::hash::BuildHasher;
use std::net::IpAddr;
use std::sync::atomic::Ordering::{Relaxed, Release};

/// How many random ports are tried before the rest are searched in order.
const GUESSES: u64 = 32;
/// How often a new session tries to evict, since another slice may take the freed slot.
const ATTEMPTS: usize = 4;
/// How many lines of the index are searched for candidates for eviction.
const SAMPLED_LINES: usize = 512;

/// Why a session cannot begin.
#[derive(Clone, Copy)]
enum Shortage {
    HostLimit,
    TableFull,
    /// In this row of slots, which is one protocol of one address.
    NoFreePort(usize),
}

impl Evictable for Sessions {
    fn node(&self, slot: usize) -> &ListNode {
        &self.slots[slot].node
    }

    fn candidate(&self, slot: usize, now: u32) -> Option<Candidate> {
        let owner = IpAddr::V4(*self.inside_of(slot)?.end().ip());
        let state = SessionState(self.slots[slot].state.load(Relaxed));
        let cost = self.timeouts.eviction_cost(self.protocol_of(slot), state, now);
        Some(Candidate { entry: slot, owner, cost, expires: state.expires() })
    }
}

impl Sessions {
    /// Finds or creates a session, evicting another if need be, and records `packet` in it. Returns
    /// the slot, or the drop reason.
    #[cold]
    pub fn begin(
        &self,
        inside: InsideKey,
        hash: u32,
        packet: PacketInfo,
        now: u32,
    ) -> Result<usize, &'static str> {
        // The outside address for a host that has none yet. Eviction makes room on that address, so
        // every attempt must use the same.
        let mut spare_address = None;
        let mut outcome = self.try_to_begin(inside, hash, packet, &mut spare_address, now);
        let host = IpAddr::V4(*inside.end().ip());
        for _ in 0..ATTEMPTS {
            let victim = match outcome {
                Ok(_) => None,
                Err(Shortage::HostLimit) => self.quotas.own_victim(host, self, now),
                Err(Shortage::TableFull) => {
                    let candidates = self.sample_index(hash, now);
                    self.quotas.shared_victim(host, None, self.max_sessions, candidates)
                }
                Err(Shortage::NoFreePort(row)) => {
                    let kind = Some(packet.protocol as usize);
                    self.quotas.shared_victim(host, kind, self.row_len, self.sample_row(row, now))
                }
            };
            let Some(Candidate { entry: slot, cost, .. }) = victim else { break };
            let protocol = self.protocol_of(slot);
            self.end_if(slot, Some(now), |state| {
                self.timeouts.eviction_cost(protocol, state, now) <= cost
            });
            outcome = self.try_to_begin(inside, hash, packet, &mut spare_address, now);
        }
        outcome.map_err(|shortage| match shortage {
            Shortage::HostLimit => "host_limit",
            Shortage::TableFull => "table_full",
            Shortage::NoFreePort(_) => "no_free_port",
        })
    }

    /// The next candidates for eviction in a row, round robin.
    fn sample_row(&self, row: usize, now: u32) -> impl Iterator<Item = Candidate> {
        let len = self.row_len;
        let first = self.next_sampled.fetch_add(CANDIDATES, Relaxed) % len;
        let offsets = (first..len).chain(0..first).take(CANDIDATES);
        offsets.filter_map(move |offset| self.candidate(row * len + offset, now))
    }

    /// Candidates for eviction in any row. They are found through the index, which is dense when the table is full.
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
            && self.sample_index(0, now).all(|it| it.cost > EvictionCost::Finished)
    }

    /// The addresses and protocols whose ports all belong to sessions that are in use.
    pub fn exhausted(&self, now: u32) -> impl Iterator<Item = (usize, Protocol)> {
        let is_exhausted = move |&row: &usize| {
            self.used[row].load(Relaxed) >= self.row_len
                && self.sample_row(row, now).all(|it| it.cost > EvictionCost::Finished)
        };
        let rows = (0..self.used.len()).filter(is_exhausted);
        rows.map(|row| (row / Protocol::ALL.len(), Protocol::ALL[row % Protocol::ALL.len()]))
    }

    fn try_to_begin(
        &self,
        inside: InsideKey,
        hash: u32,
        packet: PacketInfo,
        spare_address: &mut Option<usize>,
        now: u32,
    ) -> Result<usize, Shortage> {
        let mut bucket = lock(&self.buckets[Self::bucket(hash)]);
        if let Some(slot) = self.find(inside, hash) {
            self.record(slot, packet, now);
            return Ok(slot);
        }
        let host = IpAddr::V4(*inside.end().ip());
        let mut hosts = self.quotas.lock(host);
        let addresses = self.used.len() / Protocol::ALL.len();
        let address = match hosts.get(host) {
            Some(usage) if usage.total() >= self.max_per_host => return Err(Shortage::HostLimit),
            Some(usage) => usage.data as usize,
            None => *spare_address
                .get_or_insert_with(|| self.next_address.fetch_add(1, Relaxed) % addresses),
        };
        self.count_one_more(*bucket)?;
        let row = address * Protocol::ALL.len() + packet.protocol as usize;
        let Some(slot) = self.take_port(inside, row, now) else {
            self.count.fetch_sub(1, Relaxed);
            return Err(Shortage::NoFreePort(row));
        };
        self.slots[slot].first_peer.store(packet.peer_address.ip().to_bits(), Relaxed);
        self.slots[slot].state.store(
            self.timeouts.after(SessionState::NEW, packet, now).map_or(0, |state| state.0),
            Relaxed,
        );
        self.add_to_index(hash, slot);
        hosts.add(host, packet.protocol as usize, slot, self).data = address as u32;
        *bucket += 1;
        Ok(slot)
    }

    /// Puts a session back on its outside port, and returns whether there was room for it. No frames
    /// may be flowing yet.
    pub fn restore(&self, session: &Session) -> bool {
        let Some(slot) = self.slot_of(session.protocol, session.outside) else { return false };
        let inside = InsideKey::new(session.protocol, session.inside);
        let hash = self.hash(inside);
        let mut bucket = lock(&self.buckets[Self::bucket(hash)]);
        let host = IpAddr::V4(*session.inside.ip());
        let mut hosts = self.quotas.lock(host);
        let is_at_limit = hosts.get(host).is_some_and(|usage| usage.total() >= self.max_per_host);
        let is_taken =
            self.slots[slot].inside.load(Relaxed) != 0 || self.find(inside, hash).is_some();
        if is_at_limit || is_taken || self.count_one_more(*bucket).is_err() {
            return false;
        }
        self.used[slot / self.row_len].fetch_add(1, Relaxed);
        self.slots[slot].first_peer.store(session.first_peer.to_bits(), Relaxed);
        self.slots[slot].state.store(session.state.0, Relaxed);
        self.slots[slot].inside.store(inside.0, Release);
        self.add_to_index(hash, slot);
        let usage = hosts.add(host, session.protocol as usize, slot, self);
        usage.data = session.outside.address as u32;
        *bucket += 1;
        true
    }

    /// Counts a new session, for a bucket that has `in_bucket` already.
    fn count_one_more(&self, in_bucket: usize) -> Result<(), Shortage> {
        // Probing needs free entries, so a bucket of the index is filled to 7/8 at most.
        let has_room = |count| count < self.max_sessions && 8 * in_bucket < 7 * self.places;
        let counted = |count| has_room(count).then_some(count + 1);
        self.count.fetch_update(Relaxed, Relaxed, counted).map_err(|_| Shortage::TableFull)?;
        Ok(())
    }

    /// The caller must hold the bucket's lock.
    fn add_to_index(&self, hash: u32, slot: usize) {
        let mut places = (0..self.places).map(|step| self.place(hash, step));
        if let Some(free) = places.find(|place| place.load(Relaxed) == 0) {
            free.store(u64::from(hash) << 32 | (slot as u64 + 1), Release);
        }
    }

    /// Claims a random free slot of a row (RFC 6056). The port keeps its parity if that is easy.
    fn take_port(&self, inside: InsideKey, row: usize, now: u32) -> Option<usize> {
        let first = self.first_port;
        let len = self.row_len;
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
        let try_to_claim = |&slot: &usize| {
            let place = &self.slots[slot].inside;
            place.load(Relaxed) == 0
                && place.compare_exchange(0, inside.0, Release, Relaxed).is_ok()
        };
        let start = random(GUESSES);
        let found = guesses
            .chain((start..len).chain(0..start))
            .map(|offset| row * len + offset)
            .find(try_to_claim);
        if found.is_none() {
            self.used[row].fetch_sub(1, Relaxed);
        }
        found
    }

    /// Deletes the entry at probe distance `hole` by backward shifting. The caller must hold the
    /// bucket's lock.
    fn remove_from_index(&self, hash: u32, mut hole: usize) {
        for step in hole + 1.. {
            let entry = self.place(hash, step).load(Relaxed);
            let home = Self::first_place((entry >> 32) as u32);
            let distance =
                Self::first_place(hash).wrapping_add(step).wrapping_sub(home) & (self.places - 1);
            // An entry moves up into the hole, unless that would put it before its home.
            if entry == 0 || distance >= step - hole {
                self.place(hash, hole).store(entry, Relaxed);
                hole = step;
            }
            if entry == 0 {
                break;
            }
        }
    }

    /// Ends the session in `slot` if its state `is_over`.
    pub(super) fn end_if(
        &self,
        slot: usize,
        now: Option<u32>,
        is_over: impl Fn(SessionState) -> bool,
    ) {
        let is_over = || is_over(SessionState(self.slots[slot].state.load(Relaxed)));
        let Some(inside) = self.inside_of(slot) else { return };
        if !is_over() {
            return;
        }
        let hash = self.hash(inside);
        let mut bucket = lock(&self.buckets[Self::bucket(hash)]);
        let Some((step, _)) = self.candidates(hash).find(|(_, found)| *found == slot) else {
            return;
        };
        // The session may have been refreshed or replaced before the lock was taken.
        if self.inside_of(slot) != Some(inside) || !is_over() {
            return;
        }
        self.remove_from_index(hash, step);
        // This comes before the slot is freed, since its next session will use the same list node.
        let host = IpAddr::V4(*inside.end().ip());
        self.quotas.lock(host).remove(host, self.protocol_of(slot) as usize, slot, self);
        self.slots[slot].first_peer.store(0, Relaxed);
        self.slots[slot].state.store(SessionState::NEW.0, Relaxed);
        self.take_flows_back(slot, inside, now);
        self.slots[slot].inside.store(0, Release);
        self.used[slot / self.row_len].fetch_sub(1, Relaxed);
        self.count.fetch_sub(1, Relaxed);
        *bucket -= 1;
    }

    /// Ends the sessions that have timed out among the next `count` slots.
    pub fn sweep(&self, count: usize, now: u32) {
        let first = self.next_swept.fetch_add(count, Relaxed) % self.slots.len();
        for slot in (first..self.slots.len()).chain(0..first).take(count) {
            self.end_if(slot, Some(now), |state| state.expires() <= now);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::nat::Settings;
    use std::net::SocketAddrV4;

    /// Four threads fight over the same few hundred sessions, and end them as they go.
    #[test]
    fn sessions_stay_unique_and_findable_while_threads_begin_and_end_them() {
        let settings =
            Settings { udp_timeout: std::time::Duration::from_secs(1), ..Settings::default() };
        let sessions = Sessions::new(&settings, 2, &(1000..=1399)).unwrap();
        let peer_address = "198.19.0.2:9".parse().unwrap();
        let packet =
            PacketInfo { protocol: Protocol::Udp, outbound: true, flags: 0, peer: 0, peer_address };
        let inside = |n: u32| {
            InsideKey::new(Protocol::Udp, SocketAddrV4::new((n % 7).into(), (n % 700) as u16))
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
        for Session { inside: end, outside, .. } in all {
            let inside = InsideKey::new(Protocol::Udp, end);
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
        assert!(sessions.quotas.is_empty());
    }
}
