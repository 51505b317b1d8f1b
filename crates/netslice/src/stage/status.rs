//! What stages report for `ctl health` and the metrics.

use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;
use std::fmt::{self, Display};

/// The three answers of `netslice ctl health`, from the best to the worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Health {
    /// Everything works.
    Healthy,
    /// It does its job, but not for all traffic, or not with all of its redundancy.
    Degraded,
    /// It does not do its job.
    Failed,
}

impl Display for Health {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(match self {
            Health::Healthy => "healthy",
            Health::Degraded => "degraded",
            Health::Failed => "failed",
        })
    }
}

/// A value that goes up and down, such as the size of a table.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Gauge {
    /// The metric's name, without `netslice_`.
    pub name: String,
    /// One sentence about it.
    pub help: String,
    /// Names and values that tell it from others of the same name.
    pub labels: Vec<(String, String)>,
    /// Its present value.
    pub value: f64,
}

/// The health and the gauges of a run. Stages fill it in [`Stage::status`](crate::Stage::status).
///
/// Replicas that share their state all report the same, so equal reasons count once, and so do
/// gauges with the same name and labels.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Status {
    /// Why it does not do its job.
    pub failures: BTreeSet<String>,
    /// Why it does only a part of it.
    pub degradations: BTreeSet<String>,
    /// What it measures.
    pub gauges: Vec<Gauge>,
    /// The links that another can stand in for. A stage names outputs, which the engine turns into ports.
    #[serde(skip)]
    pub(crate) redundant: BTreeSet<usize>,
}

impl Status {
    /// Says that the stage does not do its job, and why.
    pub fn failed(&mut self, reason: impl Display) {
        self.failures.insert(reason.to_string());
    }

    /// Says that the stage does only a part of its job, and why.
    pub fn degraded(&mut self, reason: impl Display) {
        self.degradations.insert(reason.to_string());
    }

    /// Says that another link can stand in for that of `output`, so that its loss is no failure.
    pub fn redundant(&mut self, output: usize) {
        self.redundant.insert(output);
    }

    /// Reports the metric `netslice_NAME`.
    pub fn gauge(&mut self, name: &str, help: &str, labels: &[(&str, &str)], value: f64) {
        let labels = labels.iter().map(|&(key, text)| (key.into(), text.into())).collect();
        self.gauges.push(Gauge { name: name.into(), help: help.into(), labels, value });
    }

    /// The worst that was reported.
    pub fn health(&self) -> Health {
        if !self.failures.is_empty() {
            Health::Failed
        } else if !self.degradations.is_empty() {
            Health::Degraded
        } else {
            Health::Healthy
        }
    }

    /// The value of the first gauge with this name.
    pub fn value(&self, name: &str) -> Option<f64> {
        self.gauges.iter().find(|gauge| gauge.name == name).map(|gauge| gauge.value)
    }

    pub(crate) fn merge(&mut self, other: Status) {
        self.failures.extend(other.failures);
        self.degradations.extend(other.degradations);
        self.gauges.extend(other.gauges);
        self.redundant.extend(other.redundant);
    }
}
