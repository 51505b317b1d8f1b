//! Pseudo-random numbers that are the same in every run.

/// A linear congruential generator with Knuth's MMIX constants. The field is its state, or seed.
pub struct Random(pub u64);

impl Random {
    /// A number below `bound`, which may be at most 2³².
    pub fn below(&mut self, bound: u64) -> u64 {
        self.0 =
            self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        ((self.0 >> 32) * bound) >> 32
    }

    /// The Fisher–Yates shuffle.
    pub fn shuffle<T>(&mut self, items: &mut [T]) {
        for last in (1..items.len()).rev() {
            items.swap(last, self.below(last as u64 + 1) as usize);
        }
    }
}
