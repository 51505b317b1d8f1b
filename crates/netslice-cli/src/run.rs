//! `netslice run`

use netslice::Result;
use netslice::cli::GraphFile;
use netslice::graph::Registry;
use netslice_apps::gateway::{self, SiteService};
use netslice_apps::ids::{self, IdsService};
use netslice_apps::sink::{Report, Sink};
use serde::Serialize;
use std::collections::BTreeMap;
use std::fmt;

#[derive(Serialize)]
struct Reports<'a> {
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    sinks: BTreeMap<&'a str, Report>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    detectors: BTreeMap<&'a str, &'a ids::Report>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    gateways: BTreeMap<&'a str, &'a gateway::Report>,
}

impl fmt::Display for Reports<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.sinks.iter().try_for_each(|(name, report)| write!(out, "{name}: {report}"))?;
        self.detectors.iter().try_for_each(|(name, report)| writeln!(out, "{name}: {report}"))?;
        self.gateways.values().try_for_each(|report| report.fmt(out))
    }
}

pub fn registry() -> Registry {
    netslice_apps::registry()
}

pub fn run(args: &GraphFile) -> Result<()> {
    let Some(finished) = args.run(&registry())? else { return Ok(()) };
    let sinks = finished.summary.stages.iter().filter(|stage| stage.kind == "sink");
    let reports = Reports {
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
    };
    args.flags.report(&finished, &reports)
}
