//! `netslice run`

use crate::gateway::{self, SiteService};
use crate::ids::{self, Detector};
use netslice::cli::GraphFile;
use netslice::graph::{Registry, Service};
use netslice::{Error, Result, Stage};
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
    ids::register(gateway::register(netslice_apps::registry()))
}

/// Adds a type of stage that is made from a part of the service which its setting `key` names.
pub fn stage_of<Whole: Service, Part: Send + 'static, S: Stage>(
    registry: Registry,
    (key, part): (&'static str, impl Fn(&Whole) -> Part + 'static),
    kind: &str,
    new: fn(&Part) -> S,
) -> Registry {
    registry.stage(kind, move |keys| {
        let part = part(keys.service(key)?);
        Ok(move |_| new(&part))
    })
}

/// Refuses a service unless it has a stage of each `needed` type, and no type twice.
pub fn require_stages(thing: impl fmt::Display, needed: &[&str], stages: &[String]) -> Result<()> {
    let count = |kind: &str| stages.iter().filter(|stage| *stage == kind).count();
    if let Some(kind) = needed.iter().find(|kind| count(kind) == 0) {
        return Err(Error::new(thing, format!("it needs a stage of type {kind}")).fix("add one"));
    }
    stages.iter().find(|kind| count(kind) > 1).map_or(Ok(()), |kind| {
        Err(Error::new(thing, format!("it has several stages of type {kind}"))
            .fix("keep one, and give that replicas"))
    })
}

pub fn run(args: &GraphFile) -> Result<()> {
    let Some(finished) = args.run(&registry())? else { return Ok(()) };
    let sinks = finished.summary.stages.iter().filter(|stage| stage.kind == "sink");
    let reports = Reports {
        sinks: sinks
            .map(|it| (&*it.name, Report::of(finished.replicas::<Sink>(&it.name))))
            .collect(),
        detectors: finished.services::<Detector>().map(|(name, it)| (name, &it.report)).collect(),
        gateways: finished.services::<SiteService>().map(|(name, it)| (name, &it.report)).collect(),
    };
    args.flags.report(&finished, &reports)
}
