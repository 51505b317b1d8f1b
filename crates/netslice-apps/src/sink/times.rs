//! Distributions of times.

use hdrhistogram::Histogram;
use netslice::units::si;
use serde::Serialize;
use std::{collections::BTreeMap, fmt};

/// Longer times count as this: more than 18 minutes.
const LONGEST: u64 = 1 << 40;
const SIGNIFICANT_DIGITS: u8 = 2;
/// The width of the longest bar of a printed histogram.
const BAR: u64 = 40;

/// A histogram of nanoseconds, to within 1%.
#[derive(Clone, Debug)]
pub struct Times {
    histogram: Histogram<u64>,
    /// The frames of a batch often have the same time, so repeats are counted before they are recorded.
    last_value: u64,
    repeats: u64,
}

impl Times {
    pub fn new() -> Self {
        let histogram = Histogram::new_with_max(LONGEST, SIGNIFICANT_DIGITS);
        Times { histogram: histogram.expect("the bounds are valid"), last_value: 0, repeats: 0 }
    }

    #[inline]
    pub fn record(&mut self, nanos: u64, count: u64) {
        if nanos != self.last_value {
            self.flush();
            self.last_value = nanos;
        }
        self.repeats += count;
    }

    #[inline(never)]
    fn flush(&mut self) {
        if self.repeats > 0 {
            self.histogram.saturating_record_n(self.last_value, self.repeats);
            self.repeats = 0;
        }
    }

    /// The histogram with the pending repeats.
    fn whole(&self) -> Histogram<u64> {
        let mut all = self.clone();
        all.flush();
        all.histogram
    }

    pub fn add(&mut self, other: &Times) {
        // Fails only for different bounds.
        let _ = self.histogram.add(other.whole());
    }

    pub fn distribution(&self) -> Option<Distribution> {
        let all = self.whole();
        let at = |quantile| all.value_at_quantile(quantile);
        let mut bins = BTreeMap::<u64, u64>::new();
        let steps: Vec<_> = all
            .iter_recorded()
            .map(|step| (step.value_iterated_to(), step.count_at_value()))
            .collect();
        for &(nanos, count) in &steps {
            *bins.entry(nanos.next_power_of_two()).or_default() += count;
        }
        (!all.is_empty()).then(|| Distribution {
            min: all.min(),
            p50: at(0.5),
            p90: at(0.9),
            p99: at(0.99),
            p999: at(0.999),
            max: all.max(),
            histogram: bins.into_iter().collect(),
            steps,
        })
    }
}

/// A distribution of times, in nanoseconds.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Distribution {
    /// The shortest.
    pub min: u64,
    /// The median.
    pub p50: u64,
    /// The 90th percentile.
    pub p90: u64,
    /// The 99th percentile.
    pub p99: u64,
    /// The 99.9th percentile.
    pub p999: u64,
    /// The longest.
    pub max: u64,
    /// The upper bound, a power of two, and the count of each bin that is not empty.
    pub histogram: Vec<(u64, u64)>,
    /// The same in steps of about 1%.
    #[serde(skip)]
    pub steps: Vec<(u64, u64)>,
}

/// One line, and with `{:#}` a bar for each bin.
impl fmt::Display for Distribution {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [min, p50, p99, p999, max] = [self.min, self.p50, self.p99, self.p999, self.max]
            .map(|nanos| si(nanos as f64 / 1e9, "s"));
        write!(out, "min {min}, median {p50}, 99% {p99}, 99.9% {p999}, max {max}")?;
        if !out.alternate() {
            return Ok(());
        }
        let tallest = self.histogram.iter().map(|&(_, count)| count).max().unwrap_or(1);
        for &(bound, count) in &self.histogram {
            let bar = "#".repeat((count * BAR).div_ceil(tallest) as usize);
            write!(out, "\n  ≤ {:>8} {count:>11} {bar}", si(bound as f64 / 1e9, "s"))?;
        }
        Ok(())
    }
}
