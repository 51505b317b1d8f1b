//! Medians, spreads and ratios, as a table and as JSON.

use super::Flags;
use super::row::{Point, Requirement, Rig, Row, Target};
use netslice::{Error, Result};
use serde::Serialize;
use std::collections::BTreeMap;
use std::fmt;

/// The median of `samples`, which must not be empty. It sorts them.
pub fn median(samples: &mut [f64]) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples[(samples.len() - 1) / 2].midpoint(samples[samples.len() / 2])
}

/// What came of a contender's turns.
#[derive(Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Outcome {
    Samples(Vec<f64>),
    Skipped(String),
    Failed(String),
}

#[derive(Clone, Copy, Serialize)]
struct Spread {
    median: f64,
    min: f64,
    max: f64,
}

impl Spread {
    fn of(outcome: &Outcome) -> Option<Self> {
        let Outcome::Samples(samples) = outcome else { return None };
        let mut sorted = samples.clone();
        let median = median(&mut sorted);
        Some(Spread { median, min: sorted[0], max: sorted[sorted.len() - 1] })
    }
}

/// One contender's line in the report.
#[derive(Serialize)]
struct Entry {
    name: String,
    #[serde(flatten)]
    spread: Option<Spread>,
    #[serde(flatten)]
    outcome: Outcome,
}

/// Whether a target was met.
#[derive(Serialize)]
struct Verdict {
    of: String,
    /// With a peer, `value` is a ratio. Without one, it is a median.
    against: Option<String>,
    value: f64,
    target: f64,
    at_least: bool,
    met: bool,
}

impl Verdict {
    /// There is no verdict if either contender was skipped or failed.
    fn of(target: &Target, entries: &[Entry]) -> Option<Self> {
        let ours = &entries[target.ours];
        let peer = target.peer.map(|index| &entries[index]);
        let our_median = ours.spread?.median;
        let divisor = match peer {
            Some(peer) => peer.spread?.median,
            None => 1.0,
        };
        // Two zeros count as equal, where a division would give NaN.
        let value = if our_median == divisor { 1.0 } else { our_median / divisor };
        Some(Verdict {
            of: ours.name.clone(),
            against: peer.map(|peer| peer.name.clone()),
            value,
            target: target.bound,
            at_least: target.at_least,
            met: if target.at_least { value >= target.bound } else { value <= target.bound },
        })
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Verdict { value, target, .. } = self;
        let met = if self.met { "met" } else { "MISSED" };
        let sign = if self.at_least { "≥" } else { "≤" };
        match self.against {
            Some(_) => write!(out, "ours is {value:.3}×, target {sign} {target}×: {met}"),
            None => write!(out, "target {sign} {target}: {met}"),
        }
    }
}

/// The results of one row.
#[derive(Serialize)]
pub struct Measured {
    suite: String,
    title: String,
    /// The row's place in a plot, if it has one.
    #[serde(skip)]
    pub point: Option<Point>,
    /// The unit of every figure in the row.
    pub unit: &'static str,
    contenders: Vec<Entry>,
    targets: Vec<Verdict>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    conditions: BTreeMap<&'static str, String>,
}

impl Measured {
    fn new<R>(suite: &str, row: &Row<R>, outcomes: Vec<Outcome>) -> Self {
        let mut entries = Vec::new();
        for (contender, outcome) in row.contenders.iter().zip(outcomes) {
            let spread = Spread::of(&outcome);
            entries.push(Entry { name: contender.name.clone(), spread, outcome });
        }
        Measured {
            suite: suite.into(),
            title: row.title.clone(),
            point: row.point,
            unit: row.unit,
            targets: row.targets.iter().filter_map(|it| Verdict::of(it, &entries)).collect(),
            contenders: entries,
            conditions: row.conditions.clone(),
        }
    }

    /// The name and the median of each contender that ran.
    pub fn medians(&self) -> impl Iterator<Item = (&str, f64)> {
        self.contenders.iter().filter_map(|entry| Some((&*entry.name, entry.spread?.median)))
    }

    fn has_failure(&self) -> bool {
        self.contenders.iter().any(|entry| matches!(entry.outcome, Outcome::Failed(_)))
    }

    /// The contender on whose line a verdict is printed. A ratio stands beside the peer, unless
    /// several contenders are compared with that peer.
    fn line_of<'a>(&self, verdict: &'a Verdict) -> &'a str {
        let comparisons = self.targets.iter().filter(|it| it.against == verdict.against).count();
        match &verdict.against {
            Some(peer) if comparisons == 1 => peer,
            _ => &verdict.of,
        }
    }

    fn print(&self) {
        for Entry { name, spread, outcome } in &self.contenders {
            match (spread, outcome) {
                (Some(Spread { median, min, max }), _) => {
                    let verdicts = self.targets.iter().filter(|it| self.line_of(it) == name);
                    let verdicts = verdicts.map(Verdict::to_string).collect::<Vec<_>>().join("; ");
                    let range = format!("{min:.3}–{max:.3}");
                    let line = format!("  {name:<40}{median:>9.3}  {range:<17} {verdicts}");
                    show!("{}", line.trim_end());
                }
                (_, Outcome::Failed(why)) => show!("  {name:<40}failed: {why}"),
                (_, Outcome::Skipped(why)) => show!("  {name:<40}skipped: {why}"),
                (None, Outcome::Samples(_)) => {}
            }
        }
        for (name, value) in &self.conditions {
            show!("  ({name}: {value})");
        }
    }
}

/// A whole run. Each row is printed as soon as it has been measured.
#[derive(Serialize)]
pub struct Report {
    machine: String,
    rounds: u32,
    seconds: f64,
    rows: Vec<Measured>,
    #[serde(skip)]
    prints_json: bool,
}

impl Report {
    /// Prints the heading, which names the CPU and the kernel.
    pub fn begin(flags: &Flags, rig: &Rig) -> Self {
        if cfg!(debug_assertions) {
            status!("this is a debug build; use --release for figures that mean something");
        }
        let machine = describe_machine(rig.cpu_count);
        show!("{machine}; medians of {} alternating rounds of {:?}", flags.rounds, flags.duration);
        Report {
            machine,
            rounds: flags.rounds,
            seconds: flags.duration.as_secs_f64(),
            rows: Vec::new(),
            prints_json: flags.json,
        }
    }

    /// Measures a row and prints it.
    pub fn measure<R: Requirement>(&mut self, suite: &str, row: &Row<R>, rig: &Rig) {
        show!("\n{suite}: {} ({})", row.title, row.unit);
        let measured = Measured::new(suite, row, row.run(rig, self.rounds));
        measured.print();
        self.rows.push(measured);
    }

    /// The rows so far.
    pub fn rows(&self) -> &[Measured] {
        &self.rows
    }

    /// Prints the JSON if it was asked for. Fails if a contender did, but not for a missed target.
    pub fn finish(&self) -> Result<()> {
        if self.prints_json {
            show!("{}", serde_json::json!(self));
        }
        match self.rows.iter().find(|row| row.has_failure()) {
            Some(row) => {
                Err(Error::new(&row.suite, "a contender failed").fix("see its line above"))
            }
            None => Ok(()),
        }
    }
}

fn describe_machine(cpus: usize) -> String {
    let cpuinfo = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let model = cpuinfo.lines().find_map(|line| line.strip_prefix("model name")?.split_once(':'));
    let model = model.map_or(std::env::consts::ARCH, |(_, model)| model.trim());
    let kernel = rustix::system::uname();
    format!("{cpus} CPUs ({model}), Linux {}", kernel.release().to_string_lossy())
}
