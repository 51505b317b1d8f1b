//! The search for the highest rate without loss (RFC 2544 §26.1).

/// The search ends when the answer is known to within this share.
const PRECISION: f64 = 0.01;
/// The search also ends when even this share of the ceiling has failed.
const FLOOR: f64 = 0.001;

/// A binary search between zero and a ceiling, which is tried first.
#[derive(Clone, Copy, Debug)]
pub struct Search {
    ceiling: f64,
    passed: Option<f64>,
    failed: Option<f64>,
}

impl Search {
    /// The rates may be in any unit.
    pub fn below(ceiling: f64) -> Self {
        Search { ceiling, passed: None, failed: None }
    }

    /// The rate to try next, or `None` if the search is over.
    pub fn next_rate(&self) -> Option<f64> {
        let Some(failed) = self.failed else {
            return self.passed.is_none().then_some(self.ceiling);
        };
        let passed = self.passed.unwrap_or(0.0);
        (failed - passed > PRECISION * failed && failed > FLOOR * self.ceiling)
            .then(|| passed.midpoint(failed))
    }

    /// Notes how the trial at [`next_rate`](Self::next_rate) went.
    pub fn record(&mut self, passed: bool) {
        let rate = self.next_rate();
        let bound = if passed { &mut self.passed } else { &mut self.failed };
        *bound = rate.or(*bound);
    }

    /// The highest rate that has passed.
    pub fn best(&self) -> Option<f64> {
        self.passed
    }
}

#[cfg(test)]
mod tests {
    use super::Search;

    fn search(limit: f64) -> Option<f64> {
        let mut search = Search::below(1000.0);
        for _ in 0..20 {
            let Some(rate) = search.next_rate() else { break };
            search.record(rate <= limit);
        }
        assert_eq!(search.next_rate(), None);
        search.best()
    }

    #[test]
    fn the_search_finds_the_limit_to_within_one_percent() {
        for limit in [3.0, 123.0, 500.0, 999.0] {
            assert!((0.99 * limit..=limit).contains(&search(limit).unwrap()), "{limit}");
        }
        assert_eq!([search(2000.0), search(0.0)], [Some(1000.0), None]);
    }
}
