//! Stepping through a range of flows like an odometer. The sequence number counts the rounds.

use super::settings::Dimension;
use super::template::Tuple;
use std::ops::Range;

/// The flow and the sequence number of a replica's next packet.
#[derive(Clone, Debug)]
pub struct FlowCursor {
    pub dimensions: [Dimension; 4],
    /// The flows of this replica.
    pub flows: Range<u32>,
    /// `digits` and `tuple` at the start of each round.
    first_digits: [u32; 4],
    first_tuple: Tuple,
    /// The flow's index in each dimension.
    digits: [u32; 4],
    /// 1 if sources and destinations change places, and otherwise 0.
    mirror: usize,
    pub tuple: Tuple,
    pub flow: u32,
    pub round: u64,
}

impl FlowCursor {
    pub fn new(dimensions: [Dimension; 4], flows: Range<u32>, is_reverse: bool) -> Self {
        let mirror = usize::from(is_reverse);
        let mut rest = flows.start;
        let digits = dimensions.map(|dimension| {
            let digit = rest % dimension.len;
            rest /= dimension.len;
            digit
        });
        let tuple =
            [0, 1, 2, 3].map(|n| dimensions[n ^ mirror].first + u128::from(digits[n ^ mirror]));
        FlowCursor {
            dimensions,
            first_digits: digits,
            first_tuple: tuple,
            digits,
            mirror,
            tuple,
            flow: flows.start,
            flows,
            round: 0,
        }
    }

    #[inline]
    pub fn advance(&mut self) {
        if self.flow + 1 == self.flows.end {
            if self.flow != self.flows.start {
                self.flow = self.flows.start;
                self.digits = self.first_digits;
                self.tuple = self.first_tuple;
            }
            self.round += 1;
            return;
        }
        self.flow += 1;
        for (n, Dimension { first, len }) in self.dimensions.iter().enumerate() {
            self.digits[n] = if self.digits[n] + 1 == *len { 0 } else { self.digits[n] + 1 };
            self.tuple[n ^ (self.mirror & 1)] = first + u128::from(self.digits[n]);
            if self.digits[n] != 0 {
                break;
            }
        }
    }
}
