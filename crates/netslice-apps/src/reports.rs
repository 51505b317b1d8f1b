//! The results of a graph's built-in stages.

use crate::gateway::{self, SiteService};
use crate::ids::{self, IdsService};
use crate::sink::{Report, Sink};
use netslice::Finished;
use serde::Serialize;
use std::collections::BTreeMap;
use std::fmt;

/// What a graph's sinks and services add to the summary, by their names.
#[derive(Serialize)]
pub struct Reports<'a> {
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    sinks: BTreeMap<&'a str, Report>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    detectors: BTreeMap<&'a str, &'a ids::Report>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    gateways: BTreeMap<&'a str, &'a gateway::Report>,
}

impl fmt::Display for Reports<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (name, report) in &self.sinks {
            write!(out, "{name}: {report}")?;
        }
        for (name, report) in &self.detectors {
            writeln!(out, "{name}: {report}")?;
        }
        self.gateways.values().try_for_each(|report| report.fmt(out))
    }
}

impl<'a> Reports<'a> {
    /// Collects them from a run that has ended.
    pub fn of(finished: &'a Finished) -> Self {
        let sinks = finished.summary.stages.iter().filter(|stage| stage.kind == "sink");
        Reports {
            sinks: sinks
                .map(|it| (&*it.name, Report::of(finished.replicas::<Sink>(&it.name))))
                .collect(),
            detectors: finished
                .services::<IdsService>()
                .map(|(name, it)| (name, it.report()))
                .collect(),
            gateways: finished
                .services::<SiteService>()
                .map(|(name, it)| (name, it.report()))
                .collect(),
        }
    }
}
