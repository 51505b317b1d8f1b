//! Loss, reordering and duplication in one flow's sequence numbers.

use serde::Serialize;

const WINDOW: u32 = u128::BITS;

/// What the sequence numbers of one or more flows show.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Faults {
    /// Numbers between the lowest and the highest seen that never came.
    pub lost: u64,
    /// Packets that came after a higher number.
    pub reordered: u64,
    /// Packets whose number had come before.
    pub duplicates: u64,
}

impl Faults {
    pub(super) fn add(&mut self, other: Faults) {
        self.lost += other.lost;
        self.reordered += other.reordered;
        self.duplicates += other.duplicates;
    }

    pub(super) fn total(self) -> u64 {
        self.lost + self.reordered + self.duplicates
    }
}

/// A sliding window over one flow's sequence numbers.
#[derive(Clone, Copy, Debug)]
pub struct Sequence {
    highest: u32,
    /// From the lowest number seen to the highest.
    span: u64,
    /// Bit *n* says that `highest - n` has come.
    seen: u128,
    pub received: u64,
    pub faults: Faults,
}

impl Sequence {
    pub fn new(first: u32) -> Self {
        Sequence { highest: first, span: 0, seen: 1, received: 1, faults: Faults::default() }
    }

    #[inline]
    pub fn record(&mut self, number: u32) {
        self.received += 1;
        let ahead = number.wrapping_sub(self.highest);
        if ahead == 1 {
            self.highest = number;
            self.span += 1;
            self.seen = self.seen << 1 | 1;
        } else if ahead as i32 > 0 {
            self.faults.lost += u64::from(ahead - 1);
            self.seen = self.seen.checked_shl(ahead).unwrap_or(0) | 1;
            self.highest = number;
            self.span += u64::from(ahead);
        } else {
            self.record_late(ahead.wrapping_neg());
        }
    }

    /// Records the `count` numbers after `number`.
    #[inline]
    pub fn record_after(&mut self, number: u32, count: u32) {
        if number != self.highest || count >= WINDOW {
            for step in 1..=count {
                self.record(number.wrapping_add(step));
            }
            return;
        }
        self.highest = number.wrapping_add(count);
        self.seen = !(!self.seen << count);
        self.span += u64::from(count);
        self.received += u64::from(count);
    }

    #[cold]
    fn record_late(&mut self, behind: u32) {
        let bit = 1u128.checked_shl(behind).unwrap_or(0);
        if u64::from(behind) > self.span {
            self.faults.lost += u64::from(behind) - self.span;
            self.span = behind.into();
        }
        // Beyond the window, a packet is taken to fill a gap as long as there is one.
        if self.seen & bit != 0 || (behind >= WINDOW && self.faults.lost == 0) {
            self.faults.duplicates += 1;
        } else {
            self.faults.lost = self.faults.lost.saturating_sub(1);
            self.faults.reordered += 1;
            self.seen |= bit;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};
    use std::collections::BTreeSet;

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

        #[test]
        fn agrees_with_a_set_of_all_numbers(
            base in prop_oneof![Just(0), Just(u32::MAX - 100)],
            jitters in proptest::collection::vec(0..120u32, 1..400),
        ) {
            let numbers: Vec<u32> = (0..).zip(jitters).map(|(at, jitter)| at + jitter).collect();
            let mut seen = BTreeSet::from([numbers[0]]);
            let mut expected = Faults::default();
            let mut sequence = Sequence::new(base.wrapping_add(numbers[0]));
            for &number in &numbers[1..] {
                sequence.record(base.wrapping_add(number));
                let late = seen.last() > Some(&number);
                if !seen.insert(number) {
                    expected.duplicates += 1;
                } else if late {
                    expected.reordered += 1;
                }
            }
            expected.lost = u64::from(seen.last().unwrap() - seen.first().unwrap() + 1) - seen.len() as u64;
            prop_assert_eq!(sequence.faults, expected);
        }
    }

    #[test]
    fn a_packet_beyond_the_window_fills_a_gap_or_is_a_duplicate() {
        let mut sequence = Sequence::new(0);
        (2..1000).chain([1, 1]).for_each(|number| sequence.record(number));
        assert_eq!(sequence.faults, Faults { lost: 0, reordered: 1, duplicates: 1 });
    }
}
