//! Finding out whether the rules treat all packets of a flow as they treat one.
//!
//! The packets that the kernel handles for an offloaded flow have the same MAC addresses, DSCP, IP addresses
//! and ports, and plain headers. Their TCP flags are ACK, with or without PSH, ECE and CWR. A rule that
//! could tell them apart by anything else keeps the flow with us.

use super::condition::{Reader, SlotTest};
use super::packet::{ABSENT, Packet, Slot};
use super::program::{Environment, Rule, Step, find};
use netslice::kernel::conntrack::status::ASSURED;
use netslice::kernel::nftables::ct_state;
use netslice::wire::header::Tcp;
use netslice::wire::protocol;
use std::cell::Cell;

const ECE: u8 = 0x40;
/// The most counting rules on the way of a flow that is offloaded.
const MAX_COUNTED: usize = 31;

/// The rules that count each packet of a flow.
#[derive(Clone, Copy, Default)]
pub struct CountedRules {
    len: u32,
    numbers: [u32; MAX_COUNTED],
}

impl CountedRules {
    pub fn numbers(&self) -> &[u32] {
        &self.numbers[..self.len as usize]
    }
}

/// What the rules have shown while one packet passed them.
#[derive(Default)]
pub struct Audit {
    /// Whether another packet of the flow could fare differently, or has to be logged or limited.
    pub varies: Cell<bool>,
    pub is_untracked: Cell<bool>,
    pub counted: Cell<CountedRules>,
}

/// How a test comes out for the packets of the flow.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Holds {
    Always,
    Never,
    Sometimes,
}

/// The values that `slot` can have in the packets of the flow, or `None` if there are too many.
fn values_of(slot: Slot, packet: &Packet<'_>) -> Option<impl Iterator<Item = u64> + use<>> {
    let value = packet[slot];
    let free_bits = match slot {
        // In UDP, the place of TCP's flags is in the payload. The other direction may change a mark.
        Slot::TcpFlags if packet.protocol() != protocol::TCP => return None,
        Slot::Length | Slot::ConnectionMark => return None,
        _ if value == ABSENT => 0,
        Slot::TcpFlags => u64::from(Tcp::PSH | ECE | Tcp::CWR),
        Slot::Status => u64::from(ASSURED) & !value,
        _ => 0,
    };
    let subsets = (0..=free_bits).filter(move |bits| bits & !free_bits == 0);
    Some(subsets.map(move |bits| value & !free_bits | bits))
}

impl Audit {
    /// Looks at a rule that `packet` is about to meet.
    pub(super) fn examine(&self, rule: &Rule, packet: &Packet<'_>, environment: &Environment<'_>) {
        let mut packet = packet.clone();
        // Whether only some packets get as far as the present step.
        let mut is_selective = false;
        for test in &rule.tests {
            match self.test_slot(test, &packet) {
                Holds::Never => return,
                holds => is_selective |= holds == Holds::Sometimes,
            }
        }
        for step in &rule.steps {
            let (holds, acts) = self.examine_step(step, rule.number, &mut packet, environment);
            if acts && (is_selective || holds == Holds::Sometimes) {
                self.varies.set(true);
            }
            match holds {
                Holds::Never => return,
                holds => is_selective |= holds == Holds::Sometimes,
            }
        }
    }

    /// Returns whether the rule goes on after the step, and whether the step has an effect.
    fn examine_step(
        &self,
        step: &Step,
        rule: u32,
        packet: &mut Packet<'_>,
        environment: &Environment<'_>,
    ) -> (Holds, bool) {
        let holds = match step {
            Step::Slot(test) => return (self.test_slot(test, packet), false),
            Step::Within(reader, _) if self.may_vary(reader, packet, environment) => {
                return (Holds::Sometimes, false);
            }
            Step::InSet { key, .. } | Step::Map { key, .. }
                if key.iter().any(|reader| self.may_vary(reader, packet, environment)) =>
            {
                return (Holds::Sometimes, matches!(step, Step::Map { .. }));
            }
            Step::Within(..) | Step::InSet { .. } => {
                let holds = step.run(rule, packet, environment).is_ok();
                return (if holds { Holds::Always } else { Holds::Never }, false);
            }
            // Only a SYN has an MSS.
            Step::ClampMss(_) => return (Holds::Always, false),
            Step::Map { key, map, actions, counts } => {
                let Ok(Some(element)) = find(key, map, packet, environment) else {
                    return (Holds::Never, false);
                };
                if *counts {
                    self.note_counted(rule);
                }
                if actions[element].is_some() { Holds::Never } else { Holds::Always }
            }
            Step::Count => {
                self.note_counted(rule);
                Holds::Always
            }
            Step::Limit(_) | Step::Log(_) => Holds::Sometimes,
            Step::SetMark { slot, value, .. } => {
                let varies =
                    *slot == Slot::ConnectionMark || self.may_vary(value, packet, environment);
                let _ = step.run(rule, packet, environment);
                if varies { Holds::Sometimes } else { Holds::Always }
            }
            Step::Untrack => {
                let _ = step.run(rule, packet, environment);
                self.is_untracked.set(packet[Slot::State] == u64::from(ct_state::UNTRACKED));
                Holds::Always
            }
            Step::Act(_) | Step::End(_) => Holds::Never,
        };
        (holds, true)
    }

    fn note_counted(&self, rule: u32) {
        let mut counted = self.counted.get();
        let Some(free) = counted.numbers.get_mut(counted.len as usize) else {
            return self.varies.set(true);
        };
        *free = rule;
        counted.len += 1;
        self.counted.set(counted);
    }

    fn note_read(&self, slot: Slot, packet: &Packet<'_>) {
        if !matches!(slot, Slot::State | Slot::Status | Slot::Direction) {
            return;
        }
        // An invalid packet is no example of the valid ones.
        if packet[Slot::State] & u64::from(ct_state::ESTABLISHED | ct_state::UNTRACKED) == 0 {
            self.varies.set(true);
        }
    }

    /// Whether `read` gives the same for all packets of the flow, given that it depends only on `slot`.
    fn is_steady<T: PartialEq>(
        &self,
        slot: Slot,
        packet: &Packet<'_>,
        read: impl Fn(&Packet<'_>) -> T,
    ) -> bool {
        self.note_read(slot, packet);
        let expected = read(packet);
        let mut other = packet.clone();
        let gives_the_same = |value| {
            other[slot] = value;
            read(&other) == expected
        };
        values_of(slot, packet).is_some_and(|mut values| values.all(gives_the_same))
    }

    fn test_slot(&self, test: &SlotTest, packet: &Packet<'_>) -> Holds {
        match self.is_steady(test.slot(), packet, |packet| test.holds(packet)) {
            false => Holds::Sometimes,
            true if test.holds(packet) => Holds::Always,
            true => Holds::Never,
        }
    }

    fn may_vary(
        &self,
        reader: &Reader,
        packet: &Packet<'_>,
        environment: &Environment<'_>,
    ) -> bool {
        match reader.slot() {
            Some(slot) => !self.is_steady(slot, packet, |packet| reader.read(packet, environment)),
            None => !reader.reads_only_flow(packet),
        }
    }
}
