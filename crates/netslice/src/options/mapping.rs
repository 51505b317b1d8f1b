//! Where an operator wants a stage to run. `graph/placement.rs` turns that into threads.

use crate::sys::cpuset::CpuSet;
use crate::{Error, Result};
use serde::{Deserialize, Serialize};
use std::{fmt, str::FromStr};

/// How frames are shared out among the replicas of a stage.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Spread {
    /// Each flow stays with one replica
    Flow,
    /// Batches go round the replicas, and their order is restored afterwards
    Ordered,
    /// Batches go round the replicas, and may overtake each other
    Unordered,
}

impl fmt::Display for Spread {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.pad(match self {
            Spread::Flow => "flow",
            Spread::Ordered => "ordered",
            Spread::Unordered => "unordered",
        })
    }
}

impl FromStr for Spread {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        clap::ValueEnum::from_str(text.trim(), true).map_err(|_| {
            Error::new(format!("`{text}`"), "that is no spread")
                .fix("use flow, ordered or unordered")
        })
    }
}

/// How many replicas a mapping asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Replicas {
    Count(usize),
    Auto,
}

impl FromStr for Replicas {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        if text.trim().eq_ignore_ascii_case("auto") {
            return Ok(Replicas::Auto);
        }
        text.trim().parse().map(Replicas::Count).map_err(|_| {
            Error::new(format!("`{text}`"), "that is no number of replicas")
                .fix("give one, or `auto`")
        })
    }
}

impl fmt::Display for Replicas {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Replicas::Count(count) => count.fmt(out),
            Replicas::Auto => out.pad("auto"),
        }
    }
}

/// Where a stage runs. By default it is fused: each slice has a replica, which takes its frames.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, clap::Args)]
#[command(about = None, long_about = None)]
#[must_use]
pub struct Mapping {
    /// How many replicas, or `auto`; they get threads of their own as far as there are spare CPUs
    #[arg(long, value_name = "N")]
    pub(crate) replicas: Option<Replicas>,

    /// Their CPUs, such as 2-5; by default one replica on each
    #[arg(long, value_name = "LIST")]
    pub(crate) cpus: Option<CpuSet>,

    /// How frames are shared out [default: flow]
    #[arg(long, value_enum, value_name = "HOW", ignore_case = true)]
    pub(crate) spread: Option<Spread>,
}

impl Mapping {
    /// Fused into the slices.
    pub fn new() -> Self {
        Self::default()
    }

    /// This many replicas in all. They get threads of their own while there are spare CPUs, then
    /// share the slices' threads, and beyond that get threads that share CPUs.
    pub fn replicas(self, replicas: usize) -> Self {
        Mapping { replicas: Some(Replicas::Count(replicas)), ..self }
    }

    /// Fused at first, and from then on with as many replicas as the load calls for.
    pub fn auto(self) -> Self {
        Mapping { replicas: Some(Replicas::Auto), ..self }
    }

    pub(crate) fn is_auto(&self) -> bool {
        self.replicas == Some(Replicas::Auto)
    }

    /// Replicas on these CPUs: one each, unless [`replicas`](Self::replicas) says otherwise. Stages
    /// and slices that are pinned to one CPU share a thread.
    pub fn cpus(self, cpus: CpuSet) -> Self {
        Mapping { cpus: Some(cpus), ..self }
    }

    /// How frames are shared out. By default each flow stays with one replica.
    pub fn spread(self, spread: Spread) -> Self {
        Mapping { spread: Some(spread), ..self }
    }

    /// How many replicas were asked for, if any number was.
    pub(crate) fn count(&self) -> Option<usize> {
        match self.replicas {
            Some(Replicas::Count(count)) => Some(count),
            Some(Replicas::Auto) => None,
            None => self.cpus.as_ref().map(CpuSet::len),
        }
    }
}

impl fmt::Display for Mapping {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let parts = [
            self.replicas.map(|replicas| format!("replicas={replicas}")),
            self.cpus.as_ref().map(|cpus| format!("cpus={cpus}")),
            self.spread.map(|spread| format!("spread={spread}")),
        ];
        let text = parts.into_iter().flatten().collect::<Vec<_>>().join(",");
        out.pad(if text.is_empty() { "fused" } else { &text })
    }
}

/// A stage with its mapping, written like `detect:replicas=2,cpus=2-3,spread=ordered`. `auto` alone is
/// for every stage that can be mapped.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Remap {
    pub(crate) stage: Option<String>,
    pub(crate) mapping: Mapping,
}

impl FromStr for Remap {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let refuse = || {
            Error::new(format!("`{text}`"), "that is no mapping")
                .fix("write it like STAGE:replicas=2,cpus=2-3,spread=flow, STAGE:fused, STAGE:auto or auto")
        };
        if text.trim().eq_ignore_ascii_case("auto") {
            return Ok(Remap { stage: None, mapping: Mapping::new().auto() });
        }
        let (stage, settings) = text.split_once(':').ok_or_else(refuse)?;
        let mut pairs: Vec<(String, String)> = Vec::new();
        for part in settings.split(',') {
            if part.trim().eq_ignore_ascii_case("fused") {
                continue;
            }
            if part.trim().eq_ignore_ascii_case("auto") {
                pairs.push(("replicas".into(), part.into()));
                continue;
            }
            match part.split_once('=') {
                Some((key, value)) => pairs.push((key.trim().to_lowercase(), value.into())),
                // A list of CPUs has commas of its own.
                None => pairs.last_mut().ok_or_else(refuse)?.1 += &format!(",{part}"),
            }
        }
        let mut mapping = Mapping::new();
        for (key, value) in pairs {
            mapping = match key.as_str() {
                "replicas" => Mapping { replicas: Some(value.parse()?), ..mapping },
                "cpus" => mapping.cpus(value.parse()?),
                "spread" => mapping.spread(value.parse()?),
                _ => return Err(refuse()),
            };
        }
        Ok(Remap { stage: Some(stage.trim().into()), mapping })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mapping_reads_back_as_it_is_shown() {
        let remap: Remap = "ids: Replicas=3, cpus=2-3,8 ,spread=Ordered".parse().unwrap();
        assert_eq!(remap.mapping.to_string(), "replicas=3,cpus=2-3,8,spread=ordered");
        assert_eq!("ids:fused".parse::<Remap>().unwrap().mapping, Mapping::new());
        for auto in ["Auto", "ids:auto", "ids:replicas=auto"] {
            assert_eq!(auto.parse::<Remap>().unwrap().mapping.to_string(), "replicas=auto");
        }
        assert!(["ids", "ids:2", "ids:cores=2"].iter().all(|bad| bad.parse::<Remap>().is_err()));
    }
}
