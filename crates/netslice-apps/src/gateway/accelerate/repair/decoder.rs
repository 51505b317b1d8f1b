//! The receiver's side of loss repair: finds the gaps, fills them from repairs and resent packets,
//! and releases packets in order. One ring serves as the reorder buffer and as the input to repairs.

use super::store::{PacketStore, Stored};
use super::{MAX_HOLD, MAX_REACH, RepairGroup, USUAL_HOLD, WINDOW, xor_into};
use crate::gateway::accelerate::dedup::SweepBudget;
use crate::gateway::accelerate::format::{self, Acknowledgement, UNPROTECTED};
use netslice::Time;
use std::time::Duration;

/// How many repairs may wait because they lack more than one packet.
const MAX_PENDING: usize = 128;
/// A repair that this many packets have overtaken still finds all the packets that it covers.
const LATE: u64 = 128;
/// A packet may skip this many sequence numbers at any time.
const FREE_SKIP: i32 = 64;
/// What a skipped number counts as in a [`SweepBudget`]. That allows ten million a second.
const SKIP_COST: u64 = 4096;
/// The initial capacity of a repair's buffer, which grows for a jumbo frame.
const USUAL_LEN: usize = 1536;

/// Takes a packet that was held or recovered. Returns false if it has no room at the moment.
pub trait PacketSink: FnMut(&[u8]) -> bool {}

impl<T: FnMut(&[u8]) -> bool> PacketSink for T {}

/// What the caller should do with a packet that has arrived.
#[derive(PartialEq)]
pub enum Verdict {
    /// The packet can be delivered now.
    Pass,
    /// The decoder has copied the packet, and will release it later.
    Held,
    /// The packet has already been recovered.
    Duplicate,
    /// The packet was resent, and came after it had been given up.
    TooLate,
}

/// Packet counts since the caller last took them. `docs/long-links.md` describes the counters.
#[derive(Clone, Copy, Default)]
pub struct DecoderCounters {
    pub expected: u64,
    pub arrived: u64,
    pub repaired: u64,
    pub unrepaired: u64,
    pub held: u64,
}

/// The state of one sequence number in the ring.
#[derive(Clone, Copy, PartialEq)]
enum Slot {
    /// The packet has been missing since this time.
    Missing(Time),
    /// The packet has not been delivered.
    Buffered(Stored),
    /// The packet has been delivered, and its bytes are kept for repairs.
    Delivered(Stored),
    /// The packet has been delivered, and its bytes are gone.
    Done,
    /// The number is from before the first packet that we saw.
    Unused,
}

impl Slot {
    #[inline]
    fn stored(self) -> Option<Stored> {
        match self {
            Slot::Buffered(stored) | Slot::Delivered(stored) => Some(stored),
            Slot::Missing(_) | Slot::Done | Slot::Unused => None,
        }
    }
}

/// A repair that cannot be used yet.
struct Pending {
    group: RepairGroup,
    lens: u16,
    bytes: Vec<u8>,
}

/// The receiver's state for one sequence space.
pub struct Decoder {
    /// The ring, for the [`WINDOW`] sequence numbers before `top`.
    slots: Box<[Slot]>,
    store: PacketStore,
    /// Preallocated repairs, of which the first `pending_count` are in use.
    pending: Box<[Pending]>,
    pending_count: usize,
    /// No slot before this one has bytes in the store.
    stored_from: u64,
    /// The first sequence number that has been neither delivered nor given up.
    next: u64,
    /// One more than the highest sequence number seen, or zero before the first packet.
    top: u64,
    /// No future repair covers a packet before this one.
    floor: u64,
    /// How long the sender resends a lost packet, and the first one that it still has.
    resend_for: Duration,
    resend_floor: u64,
    /// The sender's clock in the newest packet.
    newest_clock: u32,
    /// Where the next report starts to list gaps, if the last had no room for all.
    unlisted: u64,
    skips: SweepBudget,
    /// Whether the sender should hear of a new gap soon.
    pub has_new_gap: bool,
    pub counters: DecoderCounters,
}

impl Decoder {
    pub fn new() -> Self {
        let group = RepairGroup { last: 0, stride: 1, count: 1 };
        let pending = |_| Pending { group, lens: 0, bytes: Vec::with_capacity(USUAL_LEN) };
        Decoder {
            slots: vec![Slot::Unused; WINDOW as usize].into(),
            store: PacketStore::new(),
            pending: (0..MAX_PENDING).map(pending).collect(),
            pending_count: 0,
            stored_from: 0,
            next: 0,
            top: 0,
            floor: 0,
            resend_for: Duration::ZERO,
            resend_floor: 0,
            newest_clock: 0,
            unlisted: 0,
            skips: SweepBudget::new(WINDOW * SKIP_COST),
            has_new_gap: false,
            counters: DecoderCounters::default(),
        }
    }

    /// Starts again for a sender that has restarted. Held packets are lost.
    pub fn reset(&mut self) {
        self.counters.unrepaired += self.top - self.next;
        self.free_before(self.top);
        self.slots.fill(Slot::Unused);
        self.pending_count = 0;
        self.next = 0;
        self.top = 0;
        self.floor = 0;
        self.resend_floor = 0;
        self.unlisted = 0;
    }

    #[inline]
    fn slot(&self, number: u64) -> Slot {
        self.slots[(number % WINDOW) as usize]
    }

    #[inline]
    fn set(&mut self, number: u64, slot: Slot) {
        self.slots[(number % WINDOW) as usize] = slot;
    }

    #[inline]
    fn is_missing(&self, number: u64) -> bool {
        matches!(self.slot(number), Slot::Missing(_))
    }

    /// Whether a packet with this sequence number may be handled. Each number that it skips costs
    /// work, so a faulty peer may skip only so many in a second.
    #[inline]
    pub fn may_skip_to(&mut self, low: u32, now: Time) -> bool {
        let skipped = low.wrapping_sub(self.top as u32) as i32;
        self.top == 0
            || skipped <= FREE_SKIP
            || self.skips.spend((skipped as u64).min(WINDOW) * SKIP_COST, now)
    }

    /// Notes the sender's clock in a packet. Call it before the packet is handled.
    #[inline]
    pub fn note_clock(&mut self, clock: u32) {
        // A clock that seems far behind has wrapped during a pause.
        let is_overtaken =
            (-10_000_000..0).contains(&format::micros_between(self.newest_clock, clock));
        if self.top == 0 || !is_overtaken {
            self.newest_clock = clock;
        }
    }

    /// Notes for how long the sender now resends a lost packet.
    #[inline]
    pub fn note_resend_millis(&mut self, millis: u16) {
        self.resend_for = Duration::from_millis(millis.into()).min(MAX_HOLD);
    }

    /// Extends `low` to a 64-bit sequence number, and advances the ring to include it.
    #[inline]
    fn advance_to(&mut self, low: u32, back: u64, now: Time, out: &mut impl PacketSink) -> u64 {
        if self.top == 0 {
            self.top = (2 << 32 | u64::from(low)) - back;
            self.next = self.top;
            self.stored_from = self.top;
        }
        let number =
            self.top.wrapping_add_signed((low.wrapping_sub(self.top as u32) as i32).into());
        if number >= self.stored_from + WINDOW {
            self.make_room(number + 1 - WINDOW, out);
        }
        while self.store.is_full() && self.stored_from < self.top {
            self.make_room(self.stored_from + 1, out);
        }
        self.has_new_gap |= number > self.top && !self.resend_for.is_zero();
        while self.top <= number {
            self.set(self.top, Slot::Missing(now));
            self.top += 1;
            self.counters.expected += 1;
        }
        number
    }

    /// Releases or gives up everything before `first`, and frees its memory.
    #[cold]
    fn make_room(&mut self, first: u64, out: &mut impl PacketSink) {
        for number in self.next..self.top.min(first) {
            match self.slot(number) {
                Slot::Buffered(stored) if out(self.store.get(stored)) => {
                    self.set(number, Slot::Delivered(stored));
                }
                _ => self.counters.unrepaired += 1,
            }
        }
        self.free_before(self.top.min(first));
        let unseen = first.saturating_sub(self.top);
        self.counters.expected += unseen;
        self.counters.unrepaired += unseen;
        self.next = self.next.max(first);
        self.stored_from = first;
        self.top += unseen;
    }

    #[inline]
    fn free_before(&mut self, end: u64) {
        for number in self.stored_from..end {
            let slot = self.slot(number);
            let Some(stored) = slot.stored() else { continue };
            self.store.free(stored);
            let was_delivered = matches!(slot, Slot::Delivered(_));
            self.set(
                number,
                if was_delivered { Slot::Done } else { Slot::Missing(Time::default()) },
            );
        }
        self.stored_from = self.stored_from.max(end);
    }

    /// Frees the delivered packets that no repair can need any more.
    #[inline]
    fn free_unneeded(&mut self) {
        let pending = self.pending[..self.pending_count].iter().map(|it| it.group.first());
        let needed = pending.fold(self.floor.saturating_sub(LATE), u64::min);
        self.free_before(self.next.min(needed.max(self.top.saturating_sub(2 * MAX_REACH))));
    }

    /// Handles a data packet.
    #[inline]
    pub fn packet(
        &mut self,
        low: u32,
        back: u16,
        bytes: &[u8],
        now: Time,
        out: &mut impl PacketSink,
    ) -> Verdict {
        let is_protected = back != UNPROTECTED;
        let back = if is_protected { u64::from(back).min(MAX_REACH) } else { 0 };
        let top = self.top;
        let number = self.advance_to(low, back, now, out);
        self.floor = self.floor.max(number - back);
        self.counters.arrived += 1;
        if number + WINDOW < self.top {
            return Verdict::Pass;
        }
        // Skip the gaps that nothing can fill any more, so that this packet need not wait.
        while self.next < number && self.is_unrecoverable(self.next) {
            self.next += 1;
            self.counters.unrepaired += 1;
        }
        let verdict = match self.slot(number) {
            Slot::Missing(_) => self.accept(number, bytes, is_protected),
            // A repair had recovered the packet, but only after it was given up.
            Slot::Buffered(stored) if number < self.next => {
                self.set(number, Slot::Delivered(stored));
                Verdict::Pass
            }
            Slot::Unused => Verdict::Pass,
            Slot::Buffered(_) | Slot::Delivered(_) | Slot::Done => Verdict::Duplicate,
        };
        if number < top && self.pending_count > 0 {
            self.solve();
        }
        verdict
    }

    /// Fills the slot of a missing packet.
    #[inline]
    fn accept(&mut self, number: u64, bytes: &[u8], is_protected: bool) -> Verdict {
        let must_wait = number > self.next;
        let is_kept = must_wait || (is_protected && number >= self.stored_from);
        let stored = if is_kept { self.store.put(bytes) } else { None };
        match stored {
            Some(stored) if must_wait => {
                self.set(number, Slot::Buffered(stored));
                self.counters.held += 1;
                return Verdict::Held;
            }
            Some(stored) => self.set(number, Slot::Delivered(stored)),
            None => self.set(number, Slot::Done),
        }
        self.next += u64::from(number == self.next);
        Verdict::Pass
    }

    /// Handles a packet that was sent again.
    pub fn resent(
        &mut self,
        low: u32,
        bytes: &[u8],
        now: Time,
        out: &mut impl PacketSink,
    ) -> Verdict {
        let number = self.advance_to(low, 0, now, out);
        if number + WINDOW < self.top {
            return Verdict::TooLate;
        }
        match self.slot(number) {
            Slot::Missing(_) if number >= self.next => {}
            Slot::Missing(_) | Slot::Unused => return Verdict::TooLate,
            Slot::Buffered(_) | Slot::Delivered(_) | Slot::Done => return Verdict::Duplicate,
        }
        let verdict = self.accept(number, bytes, self.pending_count > 0);
        self.counters.repaired += 1;
        self.solve();
        verdict
    }

    /// Handles a probe, which says that the sender has sent all packets up to `low`.
    pub fn probe(&mut self, low: u32, kept: u16, now: Time, out: &mut impl PacketSink) {
        let number = self.advance_to(low, 0, now, out);
        self.resend_floor = self.resend_floor.max(number + 1 - u64::from(kept));
    }

    /// Handles a repair. Returns false if no encoder could have made it.
    #[inline]
    pub fn repair(
        &mut self,
        low: u32,
        [stride, count]: [u8; 2],
        lens: u16,
        bytes: &[u8],
        now: Time,
        out: &mut impl PacketSink,
    ) -> bool {
        let back = u64::from(count.saturating_sub(1)) * u64::from(stride);
        if stride == 0 || count == 0 || back >= MAX_REACH {
            return false;
        }
        let group = RepairGroup { last: self.advance_to(low, back, now, out), stride, count };
        if self.missing_in(group).is_some() {
            if self.pending_count == MAX_PENDING {
                let oldest = (0..MAX_PENDING).min_by_key(|&at| self.pending[at].group.last);
                self.retire(oldest.unwrap_or(0));
            }
            let pending = &mut self.pending[self.pending_count];
            pending.group = group;
            pending.lens = lens;
            self.pending_count += 1;
            pending.bytes.clear();
            pending.bytes.extend_from_slice(bytes);
            self.solve();
        }
        true
    }

    /// The last missing packet of a group, and how many are missing. Returns `None` if the repair
    /// is of no use.
    #[inline]
    fn missing_in(&self, group: RepairGroup) -> Option<(u64, usize)> {
        if group.first() < self.stored_from {
            return None;
        }
        let mut missing = group.numbers().filter(|&it| self.is_missing(it));
        let last = missing.next()?;
        let is_whole =
            group.numbers().all(|it| !matches!(self.slot(it), Slot::Done | Slot::Unused));
        is_whole.then(|| (last, 1 + missing.count()))
    }

    fn retire(&mut self, index: usize) {
        self.pending_count -= 1;
        self.pending.swap(index, self.pending_count);
    }

    /// Applies every pending repair that lacks exactly one packet. Each recovered packet may
    /// complete another repair, so the search then starts again.
    #[cold]
    fn solve(&mut self) {
        let mut index = 0;
        while index < self.pending_count {
            match self.missing_in(self.pending[index].group) {
                Some((number, 1)) => {
                    self.recover(index, number);
                    self.retire(index);
                    index = 0;
                }
                Some((last, _)) if last >= self.next => index += 1,
                _ => self.retire(index),
            }
        }
    }

    /// XORs the group's other packets into the repair, which leaves the missing packet.
    fn recover(&mut self, index: usize, number: u64) {
        let Pending { group, lens, bytes } = &mut self.pending[index];
        let others = group.numbers().filter_map(|it| self.slots[(it % WINDOW) as usize].stored());
        let others = others.map(|stored| self.store.get(stored));
        let len = others.clone().fold(*lens, |lens, other| lens ^ other.len() as u16);
        let Some(packet) = bytes.get_mut(..len.into()) else { return };
        xor_into(packet, others);
        if let Some(stored) = self.store.put(packet) {
            self.set(number, Slot::Buffered(stored));
            self.counters.repaired += u64::from(number >= self.next);
        }
    }

    fn may_be_resent(&self, number: u64) -> bool {
        !self.resend_for.is_zero() && number >= self.resend_floor
    }

    /// Whether the packet is missing, will not be resent, and no repair can recover it.
    fn is_unrecoverable(&self, number: u64) -> bool {
        let covers_it = |it: &Pending| it.group.last >= self.floor && it.group.contains(number);
        number < self.floor
            && self.is_missing(number)
            && !self.may_be_resent(number)
            && !self.pending[..self.pending_count].iter().any(covers_it)
    }

    /// Releases the packets that are in order, and skips gaps older than `hold`. Without a `hold`,
    /// it waits for as long as the sender resends. Returns when to call again.
    #[inline]
    pub fn release(
        &mut self,
        now: Time,
        hold: Option<Duration>,
        out: &mut impl PacketSink,
    ) -> Option<Time> {
        let hold = hold.unwrap_or(self.resend_for.max(USUAL_HOLD));
        let mut again = None;
        while self.next < self.top && again.is_none() {
            match self.slot(self.next) {
                Slot::Missing(since) if now < since + hold && !self.is_unrecoverable(self.next) => {
                    again = Some(since + hold);
                }
                Slot::Missing(_) => self.counters.unrepaired += 1,
                Slot::Buffered(stored) if out(self.store.get(stored)) => {
                    self.set(self.next, Slot::Delivered(stored));
                }
                // The sink is full, so the caller should try again at once.
                Slot::Buffered(_) => again = Some(now),
                Slot::Delivered(_) | Slot::Done | Slot::Unused => {}
            }
            self.next += u64::from(again.is_none());
        }
        self.free_unneeded();
        again
    }

    /// Appends an [`Acknowledgement`] to a report. If there are too many gaps for one, the next
    /// continues with the rest.
    pub fn acknowledge(&mut self, out: &mut Vec<u8>) {
        let mut gaps = [[0; 4]; Acknowledgement::MAX_GAPS];
        let mut count = 0;
        let mut number = std::mem::take(&mut self.unlisted).max(self.next).max(self.resend_floor);
        while !self.resend_for.is_zero()
            && let Some(start) = (number..self.top).find(|&it| self.is_missing(it))
        {
            if count == gaps.len() {
                self.unlisted = start;
                break;
            }
            number = (start..self.top).find(|&it| !self.is_missing(it)).unwrap_or(self.top);
            gaps[count] =
                Acknowledgement::encode_gap((start - self.next) as u16, (number - start) as u16);
            count += 1;
        }
        self.has_new_gap = self.unlisted != 0;
        let next = self.next as u32;
        Acknowledgement { next, newest_clock: self.newest_clock, gaps: &gaps[..count] }.write(out);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The widest layer of `8,3`.
    const SHAPE: [u8; 2] = [41, 8];
    const BACK: u32 = 41 * 7;
    const LAST: u32 = 1000;

    fn bytes(number: u32) -> [u8; 4] {
        number.wrapping_mul(0x9e37_79b1).to_be_bytes()
    }

    fn arrive(decoder: &mut Decoder, number: u32) -> Verdict {
        let back = number.min(BACK) as u16;
        let out = &mut |_: &[u8]| false;
        let verdict = decoder.packet(number, back, &bytes(number), Time::default(), out);
        decoder.free_unneeded();
        verdict
    }

    /// A decoder that has received the packets before [`LAST`], except for `lost`.
    fn decoder(lost: Option<u32>) -> Decoder {
        let mut decoder = Decoder::new();
        (0..LAST).filter(|&it| Some(it) != lost).for_each(|it| _ = arrive(&mut decoder, it));
        decoder
    }

    fn repair(decoder: &mut Decoder) {
        let group = (0..8).map(|step| u32::from_be_bytes(bytes(LAST - 41 * step)));
        let sum = group.fold(0, |sum, it| sum ^ it).to_be_bytes();
        assert!(decoder.repair(LAST, SHAPE, 0, &sum, Time::default(), &mut |_: &[u8]| false));
    }

    /// The packets that come out without giving up on a gap that could still be repaired.
    fn released(decoder: &mut Decoder) -> Vec<Vec<u8>> {
        let mut all = Vec::new();
        decoder.release(Time::default(), Some(Duration::from_secs(1)), &mut |packet: &[u8]| {
            all.push(packet.to_vec());
            true
        });
        all
    }

    #[test]
    fn a_late_repair_gives_the_right_packet_or_none() {
        for overtaken in [0, 128, 129, 250] {
            let mut decoder = decoder(None);
            (1..=overtaken).for_each(|it| _ = arrive(&mut decoder, LAST + it));
            repair(&mut decoder);
            let expected: Vec<_> = if overtaken <= 128 {
                (LAST..=LAST + overtaken).map(bytes).collect()
            } else {
                Vec::new()
            };
            assert_eq!(released(&mut decoder), expected, "{overtaken}");
        }
    }

    #[test]
    fn a_waiting_repair_keeps_its_packets() {
        let mut decoder = decoder(Some(LAST - 41));
        repair(&mut decoder);
        (1..=200).for_each(|it| _ = arrive(&mut decoder, LAST + it));
        assert!(arrive(&mut decoder, LAST - 41) == Verdict::Pass);
        assert_eq!(released(&mut decoder), (LAST - 40..=LAST + 200).map(bytes).collect::<Vec<_>>());
    }

    #[test]
    fn a_peer_cannot_skip_a_whole_window_with_each_packet() {
        let mut decoder = decoder(None);
        let far_ahead = LAST + WINDOW as u32;
        let allowed = (0..100).filter(|_| decoder.may_skip_to(far_ahead, Time::default())).count();
        assert!((1..=5).contains(&allowed), "{allowed}");
        assert!(decoder.may_skip_to(LAST + 1, Time::default()));
        assert!(decoder.may_skip_to(far_ahead, Time::default() + Duration::from_millis(10)));
    }

    #[test]
    fn a_packet_whose_buffer_is_gone_is_still_known() {
        assert!(arrive(&mut decoder(None), 100) == Verdict::Duplicate);
    }
}
