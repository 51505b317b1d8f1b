//! How to run: the settings that every tool shares.

mod mapping;

pub use mapping::{Mapping, Remap, Spread};

use crate::sys::cpuset::CpuSet;
use crate::{Error, Result, units};
use serde::Serialize;
use std::fmt;
use std::time::Duration;

/// Enough frames to share the fixed cost of a turn of the loop. Larger batches gain little more.
const DEFAULT_BATCH: usize = 128;
const MAX_BATCH: usize = 1024;

/// How to run. Start from the default and set fields.
#[derive(Clone, Debug, clap::Args)]
#[command(about = None, long_about = None)]
#[non_exhaustive]
pub struct Options {
    /// Stop after this many packets
    #[arg(long, value_name = "N", value_parser = units::count)]
    pub count: Option<u64>,

    /// Stop after this long, such as 5s
    #[arg(long, value_name = "TIME", value_parser = units::seconds)]
    pub duration: Option<Duration>,

    /// How many slices to run; by default one for each queue, as far as the CPUs go
    #[arg(long, value_name = "N")]
    pub slices: Option<usize>,

    /// The CPUs to use, such as 2-5,8; by default all that this process may use
    #[arg(long, value_name = "LIST")]
    pub cpus: Option<CpuSet>,

    /// Where a slice runs relative to the kernel's half of its queue
    #[arg(long, value_enum, value_name = "HOW")]
    pub placement: Option<Placement>,

    /// The most frames to receive at once, from 1 to 1024
    #[arg(long, value_name = "N", default_value_t = DEFAULT_BATCH)]
    pub batch: usize,

    /// Where a stage runs, such as detect:replicas=2,cpus=2-3,spread=flow, or `auto` for all stages; see docs/graphs.md
    #[arg(long, value_name = "STAGE:HOW")]
    pub mapping: Vec<Remap>,

    /// Keep each slice polling while there is no traffic, which spends a core on latency
    #[arg(long)]
    pub spin: bool,

    /// Set queue counts, interrupts and NAPI threads to match the plan, until exit
    #[arg(long)]
    pub tune: bool,

    /// Lock all memory, so that a loaded run takes no page fault
    #[arg(long)]
    pub lock_memory: bool,
}

impl Default for Options {
    fn default() -> Self {
        Options {
            count: None,
            duration: None,
            slices: None,
            cpus: None,
            placement: None,
            batch: DEFAULT_BATCH,
            mapping: Vec::new(),
            spin: false,
            tune: false,
            lock_memory: false,
        }
    }
}

impl Options {
    pub(crate) fn check(&self) -> Result<()> {
        check_range("--batch", self.batch, MAX_BATCH)?;
        check_range("--slices", self.slices.unwrap_or(1), CpuSet::LIMIT)
    }

    /// The CPUs of `--cpus`, or without that flag all that are `allowed`.
    pub(crate) fn usable_cpus(&self, allowed: CpuSet) -> Result<CpuSet> {
        let Some(cpus) = &self.cpus else { return Ok(allowed) };
        if cpus.is_empty() || !cpus.iter().all(|cpu| allowed.contains(cpu)) {
            return Err(Error::new(format!("--cpus {cpus}"), "this process may not run there")
                .fix(format!("choose from {allowed}")));
        }
        Ok(cpus.clone())
    }
}

fn check_range(flag: &str, value: usize, max: usize) -> Result<()> {
    if (1..=max).contains(&value) {
        return Ok(());
    }
    Err(Error::new(format!("{flag} {value}"), "out of range").fix(format!("use 1 to {max}")))
}

/// Where our half of a slice (the u-peer) runs, relative to the kernel's (the k-peer).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Placement {
    /// On the two hardware threads of one core
    Sibling,
    /// On two cores that share a cache
    SameCache,
    /// Both on one CPU
    SameCore,
    /// Wherever the scheduler likes
    Unpinned,
}

impl fmt::Display for Placement {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.pad(match self {
            Placement::Sibling => "sibling",
            Placement::SameCache => "same-cache",
            Placement::SameCore => "same-core",
            Placement::Unpinned => "unpinned",
        })
    }
}
