//! Solving repairs, and letting packets go in order. One ring serves both.

use super::{MAX_PACKETS, Named, USUAL_LEN, add_into};
use crate::gateway::accelerate::format::UNPROTECTED;
use netslice::Time;
use std::time::Duration;

const SLOTS: u64 = 2048;
/// Repairs that lack more than one packet.
const MAX_PENDING: usize = 128;
/// A repair that this many packets have overtaken still finds all that it names.
const LATE: u64 = 128;

/// Takes the packets that were held or repaired. False if it has no room for now.
pub trait Outlet: FnMut(&[u8]) -> bool {}

impl<T: FnMut(&[u8]) -> bool> Outlet for T {}

/// What is to become of a packet that has arrived.
#[derive(PartialEq)]
pub enum Verdict {
    Pass,
    /// The decoder has its bytes, and will let them go.
    Held,
    /// It has been repaired already.
    Duplicate,
}

#[derive(Clone, Copy, Default)]
pub struct Tally {
    pub expected: u64,
    pub arrived: u64,
    pub repaired: u64,
    pub unrepaired: u64,
    pub held: u64,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    /// Since then.
    Missing(Time),
    /// Its bytes are here, and have not gone on.
    Kept,
    Passed,
    /// It has gone on, and a later packet has its buffer.
    Spent,
    /// It has gone on, and no repair wants its bytes.
    Forgotten,
}

struct Slot {
    state: State,
    bytes: Vec<u8>,
}

struct Pending {
    named: Named,
    lens: u16,
    bytes: Vec<u8>,
}

pub struct Decoder {
    /// For the [`SLOTS`] numbers before `top`.
    slots: Box<[Slot]>,
    /// The first `waiting` are in use.
    pending: Box<[Pending]>,
    waiting: usize,
    /// The first that has not been let go or given up, and the one after the highest. Zero at first.
    next: u64,
    top: u64,
    /// No repair that is yet to come names a packet before this.
    floor: u64,
    pub tally: Tally,
}

impl Decoder {
    pub fn new() -> Self {
        let slot = |_| Slot { state: State::Forgotten, bytes: Vec::with_capacity(USUAL_LEN) };
        let named = Named { last: 0, stride: 1, count: 1 };
        let pending = |_| Pending { named, lens: 0, bytes: Vec::with_capacity(USUAL_LEN) };
        Decoder {
            slots: (0..SLOTS).map(slot).collect(),
            pending: (0..MAX_PENDING).map(pending).collect(),
            waiting: 0,
            next: 0,
            top: 0,
            floor: 0,
            tally: Tally::default(),
        }
    }

    /// For a sender that has started afresh. What is held is lost.
    pub fn reset(&mut self) {
        self.tally.unrepaired += self.top - self.next;
        self.slots.iter_mut().for_each(|slot| slot.state = State::Forgotten);
        self.waiting = 0;
        self.next = 0;
        self.top = 0;
        self.floor = 0;
    }

    #[inline]
    fn slot(&mut self, number: u64) -> &mut Slot {
        &mut self.slots[(number % SLOTS) as usize]
    }

    #[inline]
    fn state(&self, number: u64) -> State {
        self.slots[(number % SLOTS) as usize].state
    }

    /// The whole number that ends in `low`. The ring then reaches that far.
    #[inline]
    fn reach(&mut self, low: u32, back: u64, now: Time, out: &mut impl Outlet) -> u64 {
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
            self.slot(self.top).state = State::Missing(now);
            self.top += 1;
            self.tally.expected += 1;
        }
        number
    }

    #[cold]
    fn make_room(&mut self, first: u64, out: &mut impl Outlet) {
        for number in self.next..self.top.min(first) {
            let slot = self.slot(number);
            if slot.state == State::Kept && out(&slot.bytes) {
                slot.state = State::Passed
            } else {
                self.tally.unrepaired += 1
            }
        }
        let unseen = first.saturating_sub(self.top);
        self.tally.expected += unseen;
        self.tally.unrepaired += unseen;
        self.next = first;
        self.top += unseen;
    }

    #[inline]
    pub fn packet(
        &mut self,
        low: u32,
        back: u16,
        bytes: &[u8],
        now: Time,
        out: &mut impl Outlet,
    ) -> Verdict {
        let is_protected = back != UNPROTECTED;
        let top = self.top;
        let back = if is_protected { back.into() } else { 0 };
        let number = self.reach(low, back, now, out);
        self.floor = self.floor.max(number - back);
        self.tally.arrived += 1;
        if number + SLOTS < self.top {
            return Verdict::Pass;
        }
        // Gaps that nothing can fill any more need not make this one wait.
        while self.next < number && self.is_hopeless(self.next) {
            self.next += 1;
            self.tally.unrepaired += 1;
        }
        let next = self.next;
        let slot = self.slot(number);
        let verdict = match slot.state {
            State::Missing(_) if number > next => Verdict::Held,
            State::Missing(_) => Verdict::Pass,
            State::Kept if number < next => Verdict::Pass,
            // It is from before the first that we saw.
            State::Forgotten => return Verdict::Pass,
            State::Kept | State::Passed | State::Spent => return Verdict::Duplicate,
        };
        slot.state = match (&verdict, is_protected) {
            (Verdict::Held, _) => State::Kept,
            (_, true) => State::Passed,
            (_, false) => State::Forgotten,
        };
        if slot.state != State::Forgotten {
            self.keep(number, bytes);
        }
        self.next += u64::from(number == next);
        self.tally.held += u64::from(verdict == Verdict::Held);
        if number < top && self.waiting > 0 {
            self.solve();
        }
        verdict
    }

    /// Takes the buffer of a packet that no repair wants any more, since the whole ring is larger
    /// than a core's cache.
    #[inline]
    fn keep(&mut self, number: u64, bytes: &[u8]) {
        let old = self.floor - LATE - 1;
        if self.state(old) == State::Passed
            && old + SLOTS >= self.top
            && self.pending[..self.waiting].iter().all(|it| it.named.first() > old)
            && let Ok([old, new]) =
                self.slots.get_disjoint_mut([old, number].map(|it| (it % SLOTS) as usize))
        {
            std::mem::swap(&mut old.bytes, &mut new.bytes);
            old.state = State::Spent;
        }
        let kept = &mut self.slot(number).bytes;
        kept.clear();
        kept.extend_from_slice(bytes);
    }

    /// False if no encoder could have made it.
    #[inline]
    pub fn repair(
        &mut self,
        low: u32,
        [stride, count]: [u8; 2],
        lens: u16,
        bytes: &[u8],
        now: Time,
        out: &mut impl Outlet,
    ) -> bool {
        let back = u64::from(count.saturating_sub(1)) * u64::from(stride);
        if stride == 0 || !(1..=MAX_PACKETS).contains(&count.into()) || back >= SLOTS {
            return false;
        }
        let named = Named { last: self.reach(low, back, now, out), stride, count };
        if self.lacking(named).is_some() {
            if self.waiting == MAX_PENDING {
                let oldest = (0..MAX_PENDING).min_by_key(|&at| self.pending[at].named.last);
                self.retire(oldest.unwrap_or(0));
            }
            let pending = &mut self.pending[self.waiting];
            pending.named = named;
            pending.lens = lens;
            self.waiting += 1;
            pending.bytes.clear();
            pending.bytes.extend_from_slice(bytes);
            self.solve();
        }
        true
    }

    /// The last packet that a repair lacks, and how many it lacks. `None` if it is of no use.
    #[inline]
    fn lacking(&self, named: Named) -> Option<(u64, usize)> {
        if named.first() + SLOTS < self.top {
            return None;
        }
        let mut missing = named.numbers().filter(|&it| matches!(self.state(it), State::Missing(_)));
        let last = missing.next()?;
        let is_whole =
            named.numbers().all(|it| !matches!(self.state(it), State::Spent | State::Forgotten));
        is_whole.then(|| (last, 1 + missing.count()))
    }

    fn retire(&mut self, index: usize) {
        self.waiting -= 1;
        self.pending.swap(index, self.waiting);
    }

    /// Each packet that comes out may complete another repair, so the search then begins again.
    #[cold]
    fn solve(&mut self) {
        let mut index = 0;
        while index < self.waiting {
            match self.lacking(self.pending[index].named) {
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

    fn recover(&mut self, index: usize, number: u64) {
        let Pending { named, lens, bytes } = &mut self.pending[index];
        let others = named.numbers().filter(|&it| it != number);
        let others = others.map(|it| &self.slots[(it % SLOTS) as usize].bytes[..]);
        let len = others.clone().fold(*lens, |lens, other| lens ^ other.len() as u16);
        if usize::from(len) <= bytes.len() {
            bytes.truncate(len.into());
            add_into(bytes, others);
            let slot = &mut self.slots[(number % SLOTS) as usize];
            std::mem::swap(&mut slot.bytes, bytes);
            slot.state = State::Kept;
            self.tally.repaired += u64::from(number >= self.next);
        }
    }

    fn is_hopeless(&self, number: u64) -> bool {
        let names_it =
            |it: &Pending| it.named.last >= self.floor && it.named.numbers().any(|it| it == number);
        number < self.floor
            && matches!(self.state(number), State::Missing(_))
            && !self.pending[..self.waiting].iter().any(names_it)
    }

    /// Lets go of what is in order, or has waited for `hold`. Returns when to do so again.
    #[inline]
    pub fn release(&mut self, now: Time, hold: Duration, out: &mut impl Outlet) -> Option<Time> {
        while self.next < self.top {
            match self.state(self.next) {
                State::Missing(since) if now < since + hold && !self.is_hopeless(self.next) => {
                    return Some(since + hold);
                }
                State::Missing(_) => self.tally.unrepaired += 1,
                _ if out(&self.slot(self.next).bytes) => self.slot(self.next).state = State::Passed,
                _ => return Some(now),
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

    /// Has had the packets before [`LAST`], but for the `lost` one.
    fn decoder(lost: Option<u32>) -> Decoder {
        let mut decoder = Decoder::new();
        (0..LAST).filter(|&it| Some(it) != lost).for_each(|it| _ = arrive(&mut decoder, it));
        decoder
    }

    fn repair(decoder: &mut Decoder) {
        let named = (0..8).map(|step| u32::from_be_bytes(bytes(LAST - 41 * step)));
        let sum = named.fold(0, |sum, it| sum ^ it).to_be_bytes();
        assert!(decoder.repair(LAST, SHAPE, 0, &sum, Time::default(), &mut |_: &[u8]| false));
    }

    /// What comes out, without giving up on any gap that could be mended.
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
            let expected = (LAST..=LAST + overtaken).filter(|_| overtaken <= 128).map(bytes);
            assert_eq!(released(&mut decoder), expected.collect::<Vec<_>>(), "{overtaken}");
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
