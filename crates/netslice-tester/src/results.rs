//! What a test has found, as JSON and as text.

use netslice::units::si;
use netslice_apps::sink::Report;
use netslice_apps::verdict::Verdict;
use serde::Serialize;
use std::fmt;

/// The results of a whole test.
#[derive(Serialize)]
pub struct Outcome {
    /// Those of the first size that has failed, or else of the last.
    #[serde(flatten)]
    pub shown: Results,
    /// With `--sizes`, those of each.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub sizes: Vec<Results>,
}

/// A limit that a trial has broken.
#[derive(Clone, Copy, Serialize)]
pub struct Failure {
    /// What the program exits with.
    pub exit_code: u8,
    /// The same in words.
    pub reason: &'static str,
}

/// The results of one frame size. After a search they are those of its best trial.
#[derive(Clone, Serialize)]
pub struct Results {
    pub(crate) size: String,
    #[serde(flatten)]
    pub(crate) forward: Direction,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) reverse: Option<Direction>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) search: Option<SearchResult>,
    /// Why the device has failed, if it has.
    pub failed: Option<Failure>,
}

/// What became of the traffic from one port to the other.
#[derive(Clone, Serialize)]
pub(crate) struct Direction {
    #[serde(flatten)]
    pub report: Report,
    #[serde(flatten)]
    pub verdict: Verdict,
    /// Zero if all packets have left in one batch.
    pub offered_pps: f64,
    /// Of frames with their FCS.
    pub offered_bps: f64,
    /// With preambles and gaps, if the line's speed is known.
    pub offered_share_of_line: Option<f64>,
    /// If nothing has arrived.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub likely_cause: Option<String>,
}

/// The outcome of `--search`.
#[derive(Clone, Serialize)]
pub(crate) struct SearchResult {
    /// The highest rate that passed, if any did.
    pub rate: Option<f64>,
    pub unit: &'static str,
    /// Whether the rate above it was never shown to lose packets in the device.
    pub limited_by_tester: bool,
    pub trials: Vec<SearchStep>,
}

/// One trial of a search.
#[derive(Clone, Serialize)]
pub(crate) struct SearchStep {
    pub rate: f64,
    pub offered: u64,
    pub lost: u64,
    pub duplicates: u64,
    pub reordered: u64,
    pub valid: bool,
    pub passed: bool,
}

impl Direction {
    /// The rate that was offered, in all its units.
    pub fn rate(&self) -> String {
        if self.offered_pps == 0.0 {
            return "too few packets for a rate".into();
        }
        let share =
            self.offered_share_of_line.map(|it| format!(", {:.1}% of the line", 100.0 * it));
        format!(
            "{}, {}{}",
            si(self.offered_pps, "pps"),
            si(self.offered_bps, "bit/s"),
            share.unwrap_or_default()
        )
    }
}

impl Results {
    pub(crate) fn directions(&self) -> impl Iterator<Item = &Direction> {
        [Some(&self.forward), self.reverse.as_ref()].into_iter().flatten()
    }

    /// The sum of a count over the directions.
    pub(crate) fn total(&self, count: impl Fn(&Direction) -> u64) -> u64 {
        self.directions().map(count).sum()
    }

    pub(crate) fn is_valid(&self) -> bool {
        self.directions().all(|way| way.verdict.valid)
    }

    fn loss(&self) -> String {
        let offered = self.total(|way| way.verdict.offered).max(1);
        format!("{:.4}%", 100.0 * self.total(|way| way.verdict.lost) as f64 / offered as f64)
    }

    pub(crate) fn verdict(&self) -> &'static str {
        match self.failed {
            _ if !self.is_valid() => "INVALID",
            Some(_) => "FAILED",
            None => "passed",
        }
    }

    /// The rate, the loss and the verdict, in one line.
    pub(crate) fn headline(&self) -> String {
        let ways = if self.reverse.is_some() { " each way" } else { "" };
        format!("{}{ways}; lost {}; {}", self.forward.rate(), self.loss(), self.verdict())
    }

    fn row(&self) -> [String; 8] {
        let Direction { offered_pps, offered_bps, offered_share_of_line, .. } = self.forward;
        let rate = |rate: f64, unit| if rate > 0.0 { si(rate, unit) } else { "-".into() };
        let latencies = || self.directions().filter_map(|way| way.report.latency_ns.as_ref());
        let time =
            |nanos: Option<u64>| nanos.map_or("-".into(), |nanos| si(nanos as f64 / 1e9, "s"));
        [
            self.size.clone(),
            rate(offered_pps, "pps"),
            rate(offered_bps, "bit/s"),
            offered_share_of_line
                .filter(|&share| share > 0.0)
                .map_or("-".into(), |share| format!("{:.1}%", 100.0 * share)),
            self.loss(),
            time(latencies().map(|times| times.p50).max()),
            time(latencies().map(|times| times.p99).max()),
            self.verdict().into(),
        ]
    }
}

impl fmt::Display for Direction {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(out, "{}{}rate: {}", self.report, self.verdict, self.rate())?;
        self.likely_cause.iter().try_for_each(|cause| writeln!(out, "nothing arrived: {cause}"))
    }
}

impl fmt::Display for Results {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.reverse {
            Some(reverse) => write!(out, "forward: {}reverse: {reverse}", self.forward)?,
            None => self.forward.fmt(out)?,
        }
        match &self.search {
            Some(SearchResult { rate: Some(rate), unit, limited_by_tester, .. }) => {
                let more = if *limited_by_tester {
                    "; the device may take more than was offered"
                } else {
                    ""
                };
                writeln!(out, "the highest rate that passed is {}{more}", si(*rate, unit))
            }
            Some(_) => writeln!(out, "no rate passed"),
            None => Ok(()),
        }
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        const HEADING: [&str; 8] = ["SIZE", "RATE", "", "OF LINE", "LOST", "P50", "P99", "VERDICT"];
        self.shown.fmt(out)?;
        let heading = self.sizes.first().map(|_| HEADING.map(String::from));
        for row in heading.into_iter().chain(self.sizes.iter().map(Results::row)) {
            let [size, packets, bits, share, lost, p50, p99, verdict] = row;
            writeln!(
                out,
                "{size:>5}  {packets:>9}  {bits:>11}  {share:>7}  {lost:>9}  {p50:>7}  {p99:>7}  {verdict}"
            )?;
        }
        Ok(())
    }
}
