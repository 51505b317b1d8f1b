//! Medians, spreads and ratios, as a table and as JSON.

use super::{Row, Target};
use serde::Serialize;

#[derive(Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Outcome {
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

/// `samples` must not be empty.
pub fn median(samples: &mut [f64]) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples[(samples.len() - 1) / 2].midpoint(samples[samples.len() / 2])
}

#[derive(Serialize)]
struct Entry {
    name: String,
    #[serde(flatten)]
    spread: Option<Spread>,
    #[serde(flatten)]
    outcome: Outcome,
}

#[derive(Serialize)]
struct Verdict {
    of: String,
    /// With a peer, `value` is a ratio; without, a median.
    against: Option<String>,
    value: f64,
    target: f64,
    at_least: bool,
    met: bool,
}

#[derive(Serialize)]
pub struct Measured {
    pub suite: &'static str,
    title: String,
    #[serde(skip)]
    pub point: Option<super::curves::Point>,
    pub unit: &'static str,
    contenders: Vec<Entry>,
    targets: Vec<Verdict>,
}

impl Measured {
    pub fn new(suite: &'static str, row: &Row, outcomes: Vec<Outcome>) -> Self {
        let entry = |(contender, outcome): (&super::Contender, Outcome)| {
            let spread = match &outcome {
                Outcome::Samples(samples) => {
                    let mut sorted = samples.clone();
                    Some(Spread {
                        median: median(&mut sorted),
                        min: sorted[0],
                        max: sorted[sorted.len() - 1],
                    })
                }
                _ => None,
            };
            Entry { name: contender.name.clone(), spread, outcome }
        };
        let contenders: Vec<_> = row.contenders.iter().zip(outcomes).map(entry).collect();
        let name = |n: usize| contenders[n].name.clone();
        let median = |n: usize| Some(contenders[n].spread?.median);
        let verdict = |&Target { ours, peer, bound, at_least }: &Target| {
            let own = median(ours)?;
            let theirs = peer.map_or(Some(1.0), median)?;
            // Two zeros are equal.
            let value = if own == theirs { 1.0 } else { own / theirs };
            let met = if at_least { value >= bound } else { value <= bound };
            Some(Verdict {
                of: name(ours),
                against: peer.map(name),
                value,
                target: bound,
                at_least,
                met,
            })
        };
        let targets = row.targets.iter().filter_map(verdict).collect();
        Measured {
            suite,
            title: row.title.clone(),
            point: row.point,
            unit: row.unit,
            contenders,
            targets,
        }
    }

    pub fn medians(&self) -> impl Iterator<Item = (&str, f64)> {
        self.contenders.iter().filter_map(|entry| Some((&*entry.name, entry.spread?.median)))
    }

    pub fn has_failure(&self) -> bool {
        self.contenders.iter().any(|entry| matches!(entry.outcome, Outcome::Failed(_)))
    }

    pub fn print(&self) {
        for Entry { name, spread, outcome } in &self.contenders {
            // A ratio stands beside the peer, unless that has several.
            let shared = |verdict: &Verdict| {
                self.targets.iter().filter(|other| other.against == verdict.against).count() > 1
            };
            let is_here = |verdict: &&Verdict| {
                verdict.against.as_ref().filter(|_| !shared(verdict)).unwrap_or(&verdict.of) == name
            };
            let describe = |Verdict { against, value, target, at_least, met, .. }: &Verdict| {
                let met = if *met { "met" } else { "MISSED" };
                let sign = if *at_least { "≥" } else { "≤" };
                match against {
                    Some(_) => format!("ours is {value:.3}×, target {sign} {target}×: {met}"),
                    None => format!("target {sign} {target}: {met}"),
                }
            };
            let verdict =
                self.targets.iter().filter(is_here).map(describe).collect::<Vec<_>>().join("; ");
            match (spread, outcome) {
                (Some(Spread { median, min, max }), _) => {
                    let line = format!(
                        "  {name:<40}{median:>9.3}  {:<17} {verdict}",
                        format!("{min:.3}–{max:.3}")
                    );
                    show!("{}", line.trim_end());
                }
                (_, Outcome::Failed(why)) => show!("  {name:<40}failed: {why}"),
                (_, Outcome::Skipped(why)) => show!("  {name:<40}skipped: {why}"),
                (None, Outcome::Samples(_)) => {}
            }
        }
    }
}

pub fn machine(cpus: usize) -> String {
    let read = |file| std::fs::read_to_string(file).unwrap_or_default();
    let info = read("/proc/cpuinfo");
    let model = info.lines().find_map(|line| line.strip_prefix("model name")?.split_once(':'));
    let model = model.map_or(std::env::consts::ARCH, |(_, model)| model.trim());
    format!("{cpus} CPUs ({model}), Linux {}", read("/proc/sys/kernel/osrelease").trim())
}
