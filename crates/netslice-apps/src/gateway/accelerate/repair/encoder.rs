//! The sender's side of loss repair: numbers the packets of one sequence space, makes their
//! repairs, and says when to probe for a lost last packet.
//!
//! With a code of *r* packets, each layer sends a repair at every *r*-th packet. The repair covers
//! that packet and the *r* − 1 before it at the layer's stride. The stride is coprime to *r*, so
//! the repairs are evenly spaced, and each packet is in exactly one repair of each layer.

use super::history::{FIRST, History, Missing};
use super::{MAX_REACH, RepairGroup, RepairPlan, xor_into};
use crate::gateway::accelerate::format::{Acknowledgement, UNPROTECTED};
use netslice::Time;
use std::time::Duration;

/// The strides of the four layers, from the widest set to the narrowest. A slow flow gets a
/// narrower set, so that its repairs arrive within the receiver's hold time.
const INTERLEAVES: [[u8; 4]; 4] = [[1, 19, 41, 11], [1, 9, 19, 5], [1, 5, 9, 3], [1, 2, 3, 5]];
/// The packet rate is measured over this many packets.
const GAP_SAMPLE_PACKETS: u64 = 128;
/// After a pause this long, the partial groups are flushed.
const PAUSE: Duration = Duration::from_millis(10);
/// No two probes are closer together than a round trip and this.
const PROBE_SLACK: Duration = Duration::from_millis(40);

/// An FEC code: each of `layers` sends one repair for every `packets` data packets.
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

    /// For each layer, the first stride from its interleave on that is coprime to `packets` and
    /// unused.
    fn strides(self, interleaves: [u8; 4]) -> [u8; 4] {
        let is_coprime = |stride: u8| {
            (2..=self.packets)
                .all(|it| !stride.is_multiple_of(it) || !self.packets.is_multiple_of(it))
        };
        let mut strides = [0; 4];
        for layer in 0..self.layers.into() {
            let free =
                (interleaves[layer]..u8::MAX).find(|it| is_coprime(*it) && !strides.contains(it));
            strides[layer] = free.unwrap_or(1);
        }
        strides
    }

    /// How many packets back a repair with this stride reaches.
    fn reach(self, stride: u8) -> u64 {
        u64::from(self.packets.saturating_sub(1)) * u64::from(stride)
    }

    /// How many packets back the widest layer reaches.
    fn span(self, interleaves: [u8; 4]) -> u64 {
        self.reach(self.strides(interleaves).into_iter().max().unwrap_or(0))
    }
}

/// The sender's state for one sequence space.
pub struct Encoder {
    history: History,
    plan: RepairPlan,
    /// When to ask for a report, if packets are still unacknowledged by then.
    probe_at: Time,
    /// No future repair covers a packet before this one.
    floor: u64,
    code: Code,
    strides: [u8; 4],
    span: u64,
    /// The number of packets so far, modulo *r*.
    phase: u8,
    /// The phase at which each layer's repair is due. They are staggered, to avoid bursts.
    phases: [u8; 4],
    /// The mean time between packets, and when it was last measured.
    packet_gap: Duration,
    gap_measured_at: Time,
    /// When the last packet left.
    last_left_at: Time,
    /// When the oldest packet left that no repair of the first layer covers yet.
    first_left_at: Time,
}

impl Encoder {
    pub fn new(plan: RepairPlan) -> Self {
        Encoder {
            history: History::new(),
            plan,
            probe_at: Time::default(),
            floor: FIRST,
            code: Code::NONE,
            strides: [0; 4],
            span: 0,
            phase: 0,
            phases: [0; 4],
            packet_gap: Duration::ZERO,
            gap_measured_at: Time::default(),
            last_left_at: Time::default(),
            first_left_at: Time::default(),
        }
    }

    #[inline]
    pub fn set_plan(&mut self, plan: RepairPlan) {
        let code = plan.code;
        self.plan = plan;
        if code != self.code {
            self.code = code;
            self.phase = 0;
            self.phases = [0, 1, 2, 3].map(|layer| {
                (layer * u16::from(code.packets) / u16::from(code.layers.max(1))) as u8
            });
            self.choose_strides();
        }
    }

    fn choose_strides(&mut self) {
        let is_in_time = |&interleaves: &[u8; 4]| {
            let span = self.code.span(interleaves);
            span < MAX_REACH && self.packet_gap * span as u32 <= self.plan.repair_within * 4 / 5
        };
        let interleaves = INTERLEAVES.into_iter().find(is_in_time).unwrap_or(INTERLEAVES[3]);
        self.strides = self.code.strides(interleaves);
        self.span = self.code.span(interleaves);
    }

    #[inline]
    fn next(&self) -> u64 {
        self.history.kept().end
    }

    /// Records a packet that leaves at `time`. Returns its sequence number and its header's `back`.
    #[inline]
    pub fn push(&mut self, packet: &[u8], traffic_class: u8, time: Time) -> (u32, u16) {
        let number = self.next();
        if self.code.layers == 0 && self.plan.resend_for.is_zero() {
            self.history.skip();
        } else {
            self.history.push(packet, traffic_class, time);
        }
        self.probe_at = time + self.plan.probe_after;
        if number.is_multiple_of(GAP_SAMPLE_PACKETS) {
            self.measure_gap(number, time);
        }
        if self.code.layers == 0 || self.history.kept().is_empty() {
            self.floor = self.next();
            return (number as u32, UNPROTECTED);
        }
        let is_first = self.phase == 0 || number == self.floor;
        self.last_left_at = time;
        if is_first {
            self.first_left_at = time;
        }
        self.phase = if self.phase + 1 == self.code.packets { 0 } else { self.phase + 1 };
        self.floor = self.floor.max(number - self.span).max(self.history.kept().start);
        (number as u32, (number - self.floor) as u16)
    }

    /// Frees the packets that neither a repair nor the receiver can need any more.
    #[inline]
    pub fn expire(&mut self, now: Time) {
        self.history.expire(self.floor, self.plan.keep_for(), now);
    }

    /// See [`History::acknowledge`].
    pub fn acknowledge(
        &mut self,
        acknowledgement: &Acknowledgement<'_>,
        now: Time,
        mut resend: impl FnMut(Missing<'_>) -> Option<Time>,
    ) {
        let mut last_resent_at = None;
        let is_waiting_in_vain = self.history.acknowledge(acknowledgement, |missing| {
            last_resent_at = Some(resend(missing)?);
            last_resent_at
        });
        if is_waiting_in_vain {
            self.probe_at = now;
        } else if let Some(time) = last_resent_at {
            self.probe_at = self.probe_at.min(time + self.plan.probe_after);
        }
        self.expire(now);
    }

    /// When to call [`probe`](Self::probe). Without a probe, the receiver would not know that the
    /// last packets before a pause are missing.
    pub fn probe_at(&self) -> Option<Time> {
        let is_needed = !self.plan.resend_for.is_zero() && self.history.has_unacknowledged();
        is_needed.then_some(self.probe_at)
    }

    /// Returns the last sequence number that has left by `now`, and how many packets up to that one
    /// can be resent.
    pub fn probe(&mut self, now: Time) -> (u32, u16) {
        self.probe_at = now + self.plan.round_trip + PROBE_SLACK;
        let departed = self.history.departed(now);
        ((departed.end - 1) as u32, (departed.end - departed.start) as u16)
    }

    #[cold]
    fn measure_gap(&mut self, number: u64, time: Time) {
        let passed =
            if number == FIRST { Duration::ZERO } else { time.since(self.gap_measured_at) };
        self.packet_gap = passed.min(self.plan.repair_within * 1000) / GAP_SAMPLE_PACKETS as u32;
        self.gap_measured_at = time;
        self.choose_strides();
    }

    /// The group for which `layer` owes a repair after the last packet, if any.
    #[inline]
    pub fn due(&self, layer: usize) -> Option<RepairGroup> {
        let last = self.next() - 1;
        // A lone packet needs only the first layer's repair.
        if layer >= self.code.layers.into()
            || last < self.floor
            || self.phases[layer] != self.phase
            || (layer > 0 && last == self.floor)
        {
            return None;
        }
        let stride = self.strides[layer];
        let count = ((last - self.floor) / u64::from(stride) + 1).min(self.code.packets.into());
        Some(RepairGroup { last, stride, count: count as u8 })
    }

    /// When to call [`flush`](Self::flush), if any packets are not fully covered.
    pub fn flush_at(&self) -> Option<Time> {
        if self.floor >= self.next() {
            return None;
        }
        let after_pause = self.last_left_at + PAUSE;
        if self.phase == 0 {
            Some(after_pause)
        } else {
            Some(after_pause.min(self.first_left_at + self.plan.repair_within / 2))
        }
    }

    /// Sends repairs for all partial groups. An outer layer's groups would be mostly empty, so its
    /// packets are regrouped into as few repairs as can hold them.
    pub fn flush(&mut self, mut send: impl FnMut(&Self, RepairGroup)) {
        let last = self.next() - 1;
        let uncovered = self.next() - self.floor;
        let tail = uncovered.min(self.phase.into());
        if tail > 0 {
            send(self, RepairGroup { last, stride: 1, count: tail as u8 });
        }
        // Each layer needs a different number of groups, or its repairs would be duplicates.
        let mut taken = [1; 4];
        for layer in 1..self.code.layers.into() {
            let count = uncovered.min(self.code.reach(self.strides[layer]) + 1);
            let mut enough = count.div_ceil(self.code.packets.into())..=count / 2;
            let Some(groups) = enough.find(|groups| !taken.contains(groups)) else { continue };
            for offset in 0..groups {
                let count = (count - offset).div_ceil(groups) as u8;
                send(self, RepairGroup { last: last - offset, stride: groups as u8, count });
            }
            taken[layer] = groups;
        }
        self.floor = self.next();
    }

    #[inline]
    fn packets(&self, group: RepairGroup) -> impl Iterator<Item = &[u8]> {
        group.numbers().map(|number| self.history.packet(number))
    }

    /// The length of a repair, and the XOR of its packets' lengths.
    #[inline]
    pub fn measure(&self, group: RepairGroup) -> (usize, u16) {
        self.packets(group)
            .fold((0, 0), |(most, lens), it| (most.max(it.len()), lens ^ it.len() as u16))
    }

    #[inline]
    pub fn write(&self, group: RepairGroup, repair: &mut [u8]) {
        repair.fill(0);
        xor_into(repair, self.packets(group));
    }
}
