//! `netslice run`

use netslice::Result;
use netslice::cli::GraphFile;
use netslice_apps::sink::{Report, Sink};
use serde::Serialize;
use std::collections::BTreeMap;
use std::fmt;

#[derive(Serialize)]
struct Sinks {
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    sinks: BTreeMap<String, Report>,
}

impl fmt::Display for Sinks {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.sinks.iter().try_for_each(|(name, report)| write!(out, "{name}: {report}"))
    }
}

pub fn run(args: &GraphFile) -> Result<()> {
    let Some(finished) = args.run(&netslice_apps::registry())? else { return Ok(()) };
    let sinks = finished.summary.stages.iter().filter(|stage| stage.kind == "sink");
    let reports =
        sinks.map(|stage| (stage.name.clone(), Report::of(finished.replicas::<Sink>(&stage.name))));
    args.flags.report(&finished, &Sinks { sinks: reports.collect() })
}
