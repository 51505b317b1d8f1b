//! Numbering packets, and making their repairs.
//!
//! A layer's repair is due at every *r*-th packet, and names that and the *r* − 1 before it in its
//! bin. The interleave has no factor in common with *r*, so the bins fill in turn, evenly spaced, and
//! each packet is in one repair of each layer.

use super::{Named, USUAL_LEN, add_into};
use crate::gateway::accelerate::format::UNPROTECTED;
use netslice::Time;
use std::time::Duration;

/// The layers' interleaves. A slow flow gets narrower ones, or its repairs would come after the hold.
const INTERLEAVES: [[u8; 4]; 4] = [[1, 19, 41, 11], [1, 9, 19, 5], [1, 5, 9, 3], [1, 2, 3, 5]];
const PACE_PACKETS: u64 = 128;
/// After a pause this long, the bins are sent as they are.
const PAUSE: Duration = Duration::from_millis(10);
/// Far from zero, so that counting back from it cannot wrap.
const FIRST: u64 = 1 << 32;

/// One repair in each layer for every so many packets.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Code {
    pub packets: u8,
    pub layers: u8,
}

impl Code {
    pub const NONE: Code = Code::new(0, 0);

    pub const fn new(packets: u8, layers: u8) -> Self {
        Code { packets, layers }
    }

    fn strides(self, interleaves: [u8; 4]) -> [u8; 4] {
        let fits = |stride: u8| {
            (2..=self.packets)
                .all(|it| !stride.is_multiple_of(it) || !self.packets.is_multiple_of(it))
        };
        let mut strides = [0; 4];
        for layer in 0..self.layers.into() {
            let free = (interleaves[layer]..u8::MAX).find(|it| fits(*it) && !strides.contains(it));
            strides[layer] = free.unwrap_or(1);
        }
        strides
    }

    /// How far back a repair reaches.
    fn reach(self, stride: u8) -> u64 {
        u64::from(self.packets.saturating_sub(1)) * u64::from(stride)
    }

    fn span(self, interleaves: [u8; 4]) -> u64 {
        self.reach(self.strides(interleaves).into_iter().max().unwrap_or(0))
    }
}

pub struct Encoder {
    /// The latest packets, by their numbers.
    ring: Box<[Vec<u8>]>,
    next: u64,
    /// No repair will name a packet before this one.
    floor: u64,
    code: Code,
    strides: [u8; 4],
    span: u64,
    /// The place of the last packet in its group of *r*, and of each layer's repair.
    phase: u8,
    phases: [u8; 4],
    hold: Duration,
    /// The time between packets, and when it was last taken.
    pace: (Duration, Time),
    /// When the last packet left, and the first that has no repair in the first layer.
    left_at: [Time; 2],
}

impl Encoder {
    /// For codes up to `widest`.
    pub fn new(widest: Code, hold: Duration) -> Self {
        let slots = (widest.span(INTERLEAVES[0]) + 1).next_power_of_two();
        Encoder {
            ring: (0..slots).map(|_| Vec::with_capacity(USUAL_LEN)).collect(),
            next: FIRST,
            floor: FIRST,
            code: Code::NONE,
            strides: [0; 4],
            span: 0,
            phase: 0,
            phases: [0; 4],
            hold,
            pace: Default::default(),
            left_at: Default::default(),
        }
    }

    #[inline]
    pub fn set_code(&mut self, code: Code) {
        if code != self.code {
            self.code = code;
            self.phase = 0;
            self.phases = [0, 1, 2, 3].map(|layer| layer * code.packets / code.layers.max(1));
            self.choose_strides();
        }
    }

    fn choose_strides(&mut self) {
        let is_in_time = |&interleaves: &[u8; 4]| {
            self.pace.0 * self.code.span(interleaves) as u32 <= self.hold * 4 / 5
        };
        let interleaves = INTERLEAVES.into_iter().find(is_in_time).unwrap_or(INTERLEAVES[3]);
        self.strides = self.code.strides(interleaves);
        self.span = self.code.span(interleaves).min(self.ring.len() as u64 - 1);
    }

    #[inline]
    fn slot(&self, number: u64) -> usize {
        number as usize & (self.ring.len() - 1)
    }

    /// Takes a packet that leaves at `time`, and returns its number and its `back`.
    #[inline]
    pub fn push(&mut self, packet: &[u8], time: Time) -> (u32, u16) {
        let number = self.next;
        let slot = self.slot(self.next);
        self.next += 1;
        if number.is_multiple_of(PACE_PACKETS) {
            self.take_pace(number, time);
        }
        if self.code.layers == 0 {
            self.floor = self.next;
            return (number as u32, UNPROTECTED);
        }
        let is_first = self.phase == 0 || number == self.floor;
        self.left_at = [time, if is_first { time } else { self.left_at[1] }];
        self.phase = if self.phase + 1 == self.code.packets { 0 } else { self.phase + 1 };
        self.floor = self.floor.max(number - self.span);
        self.ring[slot].clear();
        self.ring[slot].extend_from_slice(packet);
        (number as u32, (number - self.floor) as u16)
    }

    #[cold]
    fn take_pace(&mut self, number: u64, time: Time) {
        let passed = if number == FIRST { Duration::ZERO } else { time.since(self.pace.1) };
        self.pace = (passed.min(self.hold * 1000) / PACE_PACKETS as u32, time);
        self.choose_strides();
    }

    /// The repair of one layer that is due after the last packet.
    #[inline]
    pub fn due(&self, layer: usize) -> Option<Named> {
        let last = self.next - 1;
        // For a packet on its own, the first layer is enough.
        if layer >= self.code.layers.into()
            || self.phases[layer] != self.phase
            || layer > 0 && last == self.floor
        {
            return None;
        }
        let stride = self.strides[layer];
        let count = ((last - self.floor) / u64::from(stride) + 1).min(self.code.packets.into());
        Some(Named { last, stride, count: count as u8 })
    }

    /// When to [`flush`](Self::flush).
    pub fn flush_at(&self) -> Option<Time> {
        let [last, first] = self.left_at;
        let waited = if self.phase == 0 { last + PAUSE } else { first + self.hold / 2 };
        (self.floor < self.next).then(|| waited.min(last + PAUSE))
    }

    /// Ends all bins. An outer layer's would be mostly empty, so its packets are spread over as few
    /// as hold them.
    pub fn flush(&mut self, mut send: impl FnMut(&Self, Named)) {
        let last = self.next - 1;
        let open = self.next - self.floor;
        let tail = open.min(self.phase.into());
        if tail > 0 {
            send(self, Named { last, stride: 1, count: tail as u8 });
        }
        // Each layer has another number of bins, or its repairs would say nothing new.
        let mut taken = [1; 4];
        for layer in 1..self.code.layers.into() {
            let count = open.min(self.code.reach(self.strides[layer]) + 1);
            let mut enough = count.div_ceil(self.code.packets.into())..=count / 2;
            let Some(bins) = enough.find(|bins| !taken.contains(bins)) else { continue };
            for bin in 0..bins {
                let count = (count - bin).div_ceil(bins) as u8;
                send(self, Named { last: last - bin, stride: bins as u8, count });
            }
            taken[layer] = bins;
        }
        self.floor = self.next;
    }

    #[inline]
    fn packets(&self, named: Named) -> impl Iterator<Item = &[u8]> {
        named.numbers().map(|number| &self.ring[self.slot(number)][..])
    }

    /// The length of a repair, and the XOR of its packets' lengths.
    #[inline]
    pub fn measure(&self, named: Named) -> (usize, u16) {
        self.packets(named)
            .fold((0, 0), |(most, lens), it| (most.max(it.len()), lens ^ it.len() as u16))
    }

    #[inline]
    pub fn write(&self, named: Named, repair: &mut [u8]) {
        repair.fill(0);
        add_into(repair, self.packets(named));
    }
}
