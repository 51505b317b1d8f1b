//! Going round a range of flows like an odometer. The sequence number counts the rounds.

use super::template::Tuple;
use super::traffic::Dimension;
use std::ops::Range;

#[derive(Clone, Debug)]
pub struct Turns {
    pub dimensions: [Dimension; 4],
    pub flows: Range<u32>,
    first: ([u32; 4], Tuple),
    digits: [u32; 4],
    /// These three are of the next packet.
    pub tuple: Tuple,
    pub flow: u32,
    pub round: u64,
}

impl Turns {
    pub fn new(dimensions: [Dimension; 4], flows: Range<u32>) -> Self {
        let mut rest = flows.start;
        let digits = dimensions.map(|(_, len)| {
            let digit = rest % len;
            rest /= len;
            digit
        });
        let tuple = std::array::from_fn(|n| dimensions[n].0 + u128::from(digits[n]));
        Turns {
            dimensions,
            first: (digits, tuple),
            digits,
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
                (self.digits, self.tuple) = self.first;
            }
            self.round += 1;
            return;
        }
        self.flow += 1;
        for (n, (base, len)) in self.dimensions.iter().enumerate() {
            self.digits[n] = if self.digits[n] + 1 == *len { 0 } else { self.digits[n] + 1 };
            self.tuple[n] = base + u128::from(self.digits[n]);
            if self.digits[n] != 0 {
                break;
            }
        }
    }
}
