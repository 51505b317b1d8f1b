//! The anti-replay window (RFC 4303 §3.4.3), as a ring of words that needs no shifting (RFC 6479).

const WORDS: u64 = 64;
/// The window's size in packets. One word of the ring is kept free, to be cleared next.
const SIZE: u64 = (WORDS - 1) * 64;

pub struct ReplayWindow {
    /// The highest sequence number accepted.
    top: u64,
    /// One bit for each sequence number, at the number modulo the ring's size.
    seen: [u64; WORDS as usize],
}

#[inline]
fn word(number: u64) -> usize {
    (number / 64 % WORDS) as usize
}

impl ReplayWindow {
    /// A window in which every number up to `top` counts as seen.
    pub fn new(top: u64) -> Self {
        let mut seen = [u64::MAX; WORDS as usize];
        seen[word(top)] = u64::MAX >> (63 - top % 64);
        ReplayWindow { top, seen }
    }

    #[inline]
    pub fn top(&self) -> u64 {
        self.top
    }

    /// The extended sequence number with these low bits: the first from the window's lower edge on
    /// (appendix A2.2).
    #[inline]
    pub fn extend(&self, low: u32) -> u64 {
        let bottom = self.top.saturating_sub(SIZE - 1);
        bottom.wrapping_add(low.wrapping_sub(bottom as u32).into())
    }

    #[inline]
    pub fn is_new(&self, number: u64) -> bool {
        number > self.top
            || (self.top - number < SIZE && self.seen[word(number)] >> (number % 64) & 1 == 0)
    }

    /// Records the new number of an authentic packet. Returns whether it is the highest so far.
    #[inline]
    pub fn record(&mut self, number: u64) -> bool {
        for step in 1..=(number / 64).saturating_sub(self.top / 64).min(WORDS) {
            self.seen[((self.top / 64 + step) % WORDS) as usize] = 0;
        }
        self.seen[word(number)] |= 1 << (number % 64);
        self.top = self.top.max(number);
        self.top == number
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::collections::HashSet;

    #[test]
    fn it_agrees_with_a_set_of_all_numbers_across_the_wrap_of_the_low_half() {
        for start in [0, 63, (1 << 32) - 50_000] {
            let mut window = ReplayWindow::new(start);
            let mut seen = HashSet::new();
            let mut top = start;
            let mut state = 1u64;
            for _ in 0..200_000 {
                state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
                let reach = [3, 70, 5000, 9000][(state >> 62) as usize];
                let random = state >> 20;
                let number = if random.is_multiple_of(8) {
                    top + random / 8 % reach
                } else {
                    top.saturating_sub(random / 8 % reach)
                };
                let is_new = number > start && number + SIZE > top && !seen.contains(&number);
                assert_eq!(window.is_new(number), is_new, "{number} at {top}");
                assert_eq!(window.extend(number as u32) == number, number + SIZE > top);
                if is_new {
                    assert_eq!(window.record(number), number > top);
                    top = top.max(number);
                    _ = seen.insert(number);
                }
            }
        }
    }
}
