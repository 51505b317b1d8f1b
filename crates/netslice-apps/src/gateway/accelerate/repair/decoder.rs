//! The FEC decoder: recovers lost packets and releases packets in order. One ring of packets serves
//! both as the reorder buffer and as the input to repairs.

use super::{MAX_PACKETS, RepairGroup, USUAL_LEN, xor_into};
use crate::gateway::accelerate::format::UNPROTECTED;
use netslice::Time;
use std::time::Duration;

/// The size of the ring, in packets.
const SLOTS: u64 = 2048;
/// How many repairs may wait because they lack more than one packet.
const MAX_PENDING: usize = 128;
/// A repair that this many packets have overtaken still finds all the packets that it covers.
const LATE: u64 = 128;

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
enum SlotState {
    /// The packet has been missing since this time.
    Missing(Time),
    /// The packet is in the ring, and has not been delivered.
    Buffered,
    /// The packet has been delivered, and its bytes are kept for repairs.
    Delivered,
    /// The packet has been delivered, and its buffer has been reused.
    Recycled,
    /// The slot is unused, or its packet was delivered and no repair covers it.
    Unused,
}

struct Slot {
    state: SlotState,
    bytes: Vec<u8>,
}

/// A repair that cannot be used yet.
struct Pending {
    group: RepairGroup,
    lens: u16,
    bytes: Vec<u8>,
}

/// The receiver's FEC state for one sequence space.
pub struct Decoder {
    /// The ring, for the [`SLOTS`] sequence numbers before `top`.
    slots: Box<[Slot]>,
    /// Preallocated repairs, of which the first `pending_count` are in use.
    pending: Box<[Pending]>,
    pending_count: usize,
    /// The first sequence number that has been neither delivered nor given up.
    next: u64,
    /// One more than the highest sequence number seen, or zero before the first packet.
    top: u64,
    /// No future repair covers a packet before this one.
    floor: u64,
    pub counters: DecoderCounters,
}

impl Decoder {
    pub fn new() -> Self {
        let slot = |_| Slot { state: SlotState::Unused, bytes: Vec::with_capacity(USUAL_LEN) };
        let group = RepairGroup { last: 0, stride: 1, count: 1 };
        let pending = |_| Pending { group, lens: 0, bytes: Vec::with_capacity(USUAL_LEN) };
        Decoder {
            slots: (0..SLOTS).map(slot).collect(),
            pending: (0..MAX_PENDING).map(pending).collect(),
            pending_count: 0,
            next: 0,
            top: 0,
            floor: 0,
            counters: DecoderCounters::default(),
        }
    }

    /// Starts again for a sender that has restarted. Held packets are lost.
    pub fn reset(&mut self) {
        self.counters.unrepaired += self.top - self.next;
        self.slots.iter_mut().for_each(|slot| slot.state = SlotState::Unused);
        self.pending_count = 0;
        self.next = 0;
        self.top = 0;
        self.floor = 0;
    }

    #[inline]
    fn slot(&mut self, number: u64) -> &mut Slot {
        &mut self.slots[(number % SLOTS) as usize]
    }

    #[inline]
    fn state(&self, number: u64) -> SlotState {
        self.slots[(number % SLOTS) as usize].state
    }

    /// Extends `low` to a 64-bit sequence number, and advances the ring to include it.
    #[inline]
    fn advance_to(&mut self, low: u32, back: u64, now: Time, out: &mut impl PacketSink) -> u64 {
        if self.top == 0 {
            self.top = (2 << 32 | u64::from(low)) - back;
            self.next = self.top;
        }
        let number =
            self.top.wrapping_add_signed((low.wrapping_sub(self.top as u32) as i32).into());
        if number >= self.next + SLOTS {
            self.make_room(number + 1 - SLOTS, out);
        }
        while self.top <= number {
            self.slot(self.top).state = SlotState::Missing(now);
            self.top += 1;
            self.counters.expected += 1;
        }
        number
    }

    /// Releases or gives up everything before `first`, because the ring is about to overwrite it.
    #[cold]
    fn make_room(&mut self, first: u64, out: &mut impl PacketSink) {
        for number in self.next..self.top.min(first) {
            let slot = self.slot(number);
            if slot.state == SlotState::Buffered && out(&slot.bytes) {
                slot.state = SlotState::Delivered
            } else {
                self.counters.unrepaired += 1
            }
        }
        let unseen = first.saturating_sub(self.top);
        self.counters.expected += unseen;
        self.counters.unrepaired += unseen;
        self.next = first;
        self.top += unseen;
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
        let top = self.top;
        let back = if is_protected { back.into() } else { 0 };
        let number = self.advance_to(low, back, now, out);
        self.floor = self.floor.max(number - back);
        self.counters.arrived += 1;
        if number + SLOTS < self.top {
            return Verdict::Pass;
        }
        // Skip the gaps that no repair can fill any more, so that this packet need not wait.
        while self.next < number && self.is_unrecoverable(self.next) {
            self.next += 1;
            self.counters.unrepaired += 1;
        }
        let next = self.next;
        let slot = self.slot(number);
        let verdict = match slot.state {
            SlotState::Missing(_) if number > next => Verdict::Held,
            SlotState::Missing(_) => Verdict::Pass,
            SlotState::Buffered if number < next => Verdict::Pass,
            // The packet is older than the first one that we saw.
            SlotState::Unused => return Verdict::Pass,
            SlotState::Buffered | SlotState::Delivered | SlotState::Recycled => {
                return Verdict::Duplicate;
            }
        };
        slot.state = match (&verdict, is_protected) {
            (Verdict::Held, _) => SlotState::Buffered,
            (_, true) => SlotState::Delivered,
            (_, false) => SlotState::Unused,
        };
        if slot.state != SlotState::Unused {
            self.store(number, bytes);
        }
        self.next += u64::from(number == next);
        self.counters.held += u64::from(verdict == Verdict::Held);
        if number < top && self.pending_count > 0 {
            self.solve();
        }
        verdict
    }

    /// Copies a packet into the ring. It reuses the buffer of a packet that no repair needs any
    /// more, which is still in the CPU's cache, whereas the whole ring would not fit there.
    #[inline]
    fn store(&mut self, number: u64, bytes: &[u8]) {
        let old = self.floor - LATE - 1;
        if self.state(old) == SlotState::Delivered
            && old + SLOTS >= self.top
            && self.pending[..self.pending_count].iter().all(|it| it.group.first() > old)
            && let Ok([old, new]) =
                self.slots.get_disjoint_mut([old, number].map(|it| (it % SLOTS) as usize))
        {
            std::mem::swap(&mut old.bytes, &mut new.bytes);
            old.state = SlotState::Recycled;
        }
        let kept = &mut self.slot(number).bytes;
        kept.clear();
        kept.extend_from_slice(bytes);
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
        if stride == 0 || !(1..=MAX_PACKETS).contains(&count.into()) || back >= SLOTS {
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
        if group.first() + SLOTS < self.top {
            return None;
        }
        let mut missing =
            group.numbers().filter(|&it| matches!(self.state(it), SlotState::Missing(_)));
        let last = missing.next()?;
        let is_whole = group
            .numbers()
            .all(|it| !matches!(self.state(it), SlotState::Recycled | SlotState::Unused));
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
        let others = group.numbers().filter(|&it| it != number);
        let others = others.map(|it| &self.slots[(it % SLOTS) as usize].bytes[..]);
        let len = others.clone().fold(*lens, |lens, other| lens ^ other.len() as u16);
        if usize::from(len) <= bytes.len() {
            bytes.truncate(len.into());
            xor_into(bytes, others);
            let slot = &mut self.slots[(number % SLOTS) as usize];
            std::mem::swap(&mut slot.bytes, bytes);
            slot.state = SlotState::Buffered;
            self.counters.repaired += u64::from(number >= self.next);
        }
    }

    /// Whether the packet is missing, and no pending or future repair can recover it.
    fn is_unrecoverable(&self, number: u64) -> bool {
        let covers_it =
            |it: &Pending| it.group.last >= self.floor && it.group.numbers().any(|it| it == number);
        number < self.floor
            && matches!(self.state(number), SlotState::Missing(_))
            && !self.pending[..self.pending_count].iter().any(covers_it)
    }

    /// Releases the packets that are in order, and skips gaps older than `hold`. Returns when to
    /// call again.
    #[inline]
    pub fn release(
        &mut self,
        now: Time,
        hold: Duration,
        out: &mut impl PacketSink,
    ) -> Option<Time> {
        while self.next < self.top {
            if let SlotState::Missing(since) = self.state(self.next) {
                if now < since + hold && !self.is_unrecoverable(self.next) {
                    return Some(since + hold);
                }
                self.counters.unrepaired += 1;
            } else if out(&self.slot(self.next).bytes) {
                self.slot(self.next).state = SlotState::Delivered;
            } else {
                // The sink is full, so the caller should try again at once.
                return Some(now);
            }
            self.next += 1;
        }
        None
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
        decoder.packet(number, back, &bytes(number), Time::default(), &mut |_: &[u8]| false)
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
        decoder.release(Time::default(), Duration::from_secs(1), &mut |packet: &[u8]| {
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
    fn a_packet_whose_buffer_is_gone_is_still_known() {
        assert!(arrive(&mut decoder(None), 100) == Verdict::Duplicate);
    }
}
