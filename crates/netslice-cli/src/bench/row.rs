//! A row of a benchmark: contenders that are measured in turn, and the targets that they should meet.
//!
//! The contenders alternate, round after round, so that whatever else the machine does affects all
//! of them alike.

use super::Flags;
use super::report::Outcome;
use netslice::slice::CpuSet;
use netslice::{Error, Result};
use std::collections::BTreeMap;
use std::convert::Infallible;
use std::io;
use std::path::Path;
use std::time::Duration;

/// The test rig: what every measurement is given.
pub struct Rig {
    /// How long one turn is measured for.
    pub window: Duration,
    /// The CPU of traffic generators and end hosts.
    pub hosts_cpu: usize,
    /// The CPU of the program under test.
    pub cpu: usize,
    pub(super) cpu_count: usize,
    folder: tempfile::TempDir,
}

impl Rig {
    /// Ends a netslice tool that the benchmark fails to stop. No turn is this long.
    pub const TIME_LIMIT: &str = "--duration 90s";

    /// Takes the first two CPUs that this process may use.
    pub fn new(flags: &Flags) -> Result<Self> {
        let cpus: Vec<_> = CpuSet::allowed()?.iter().collect();
        let [hosts_cpu, cpu, ..] = cpus[..] else {
            return Err(Error::new("bench", "it has only one CPU").fix("give it two"));
        };
        if !(Duration::from_millis(100)..=Duration::from_secs(20)).contains(&flags.duration) {
            return Err(Error::new("--duration", "out of range").fix("use 100ms to 20s"));
        }
        let folder =
            tempfile::tempdir().map_err(|error| Error::io("bench", "make a folder", &error))?;
        Ok(Rig { window: flags.duration, hosts_cpu, cpu, cpu_count: cpus.len(), folder })
    }

    /// A scratch folder, which is deleted with the rig.
    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    /// The flags that keep a netslice tool to the CPU under test.
    pub fn on_cpu(&self) -> String {
        format!("--cpus {} {}", self.cpu, Self::TIME_LIMIT)
    }

    /// The flags that keep a netslice tool to the hosts' CPU.
    pub fn on_hosts_cpu(&self) -> String {
        format!("--cpus {} {}", self.hosts_cpu, Self::TIME_LIMIT)
    }

    /// Both CPUs, as a list for a command line.
    pub fn both_cpus(&self) -> String {
        format!("{},{}", self.hosts_cpu, self.cpu)
    }
}

/// Something that a contender cannot run without.
pub trait Requirement: Copy {
    /// Why the requirement is not met, if it is not.
    fn unmet(self, rig: &Rig) -> Option<String>;
}

/// For rows that require nothing.
impl Requirement for Infallible {
    fn unmet(self, _: &Rig) -> Option<String> {
        None
    }
}

type Measure = Box<dyn Fn(&Rig) -> io::Result<f64>>;

pub(super) struct Contender<R> {
    pub name: String,
    requirements: Vec<R>,
    measure: Measure,
}

/// A bound on a contender's median, or on its ratio to a peer's. Both are indices into the row.
#[derive(Clone, Copy)]
pub(super) struct Target {
    pub ours: usize,
    pub peer: Option<usize>,
    pub bound: f64,
    pub at_least: bool,
}

/// A row's place in a plot.
#[derive(Clone, Copy)]
pub struct Point {
    /// The plot's file name, without an extension.
    pub file: &'static str,
    /// The label of the x axis.
    pub axis: &'static str,
    /// The row's position on that axis.
    pub x: f64,
}

/// Contenders that are measured in one unit and compared.
pub struct Row<R = Infallible> {
    pub(super) title: String,
    pub(super) unit: &'static str,
    pub(super) point: Option<Point>,
    pub(super) contenders: Vec<Contender<R>>,
    pub(super) targets: Vec<Target>,
    /// What a reader needs to repeat the row, such as each peer's version. The report shows it.
    pub conditions: BTreeMap<&'static str, String>,
    needs_root: bool,
}

impl<R: Requirement> Row<R> {
    /// A row that needs no privilege.
    pub fn in_memory(title: impl Into<String>, unit: &'static str) -> Self {
        Row {
            title: title.into(),
            unit,
            point: None,
            contenders: Vec::new(),
            targets: Vec::new(),
            conditions: BTreeMap::new(),
            needs_root: false,
        }
    }

    /// A row that makes namespaces and attaches XDP programs, and so needs root.
    pub fn on_veth(title: impl Into<String>, unit: &'static str) -> Self {
        Row { needs_root: true, ..Self::in_memory(title, unit) }
    }

    /// Adds a contender. Each call of `measure` is one turn.
    pub fn with(
        mut self,
        name: impl Into<String>,
        requirements: &[R],
        measure: impl Fn(&Rig) -> io::Result<f64> + 'static,
    ) -> Self {
        self.contenders.push(Contender {
            name: name.into(),
            requirements: requirements.to_vec(),
            measure: Box::new(measure),
        });
        self
    }

    /// The first contender should reach `bound` times the one added last.
    pub fn ratio_at_least(self, bound: f64) -> Self {
        self.each_at_least(&[bound])
    }

    /// Contender *n* should reach `bounds[n]` times the one added last.
    pub fn each_at_least(mut self, bounds: &[f64]) -> Self {
        let peer = Some(self.last());
        for (ours, &bound) in bounds.iter().enumerate() {
            self.targets.push(Target { ours, peer, bound, at_least: true });
        }
        self
    }

    /// Every earlier contender should reach `bound` times the one added last.
    pub fn all_at_least(self, bound: f64) -> Self {
        let bounds = vec![bound; self.last()];
        self.each_at_least(&bounds)
    }

    /// The first contender should stay within `bound` times the one added last.
    pub fn ratio_at_most(mut self, bound: f64) -> Self {
        self.targets.push(Target { ours: 0, peer: Some(self.last()), bound, at_least: false });
        self
    }

    /// The contender added last should stay within `bound`.
    pub fn at_most(mut self, bound: f64) -> Self {
        self.targets.push(Target { ours: self.last(), peer: None, bound, at_least: false });
        self
    }

    /// The contender added last should reach `bound`.
    pub fn at_least(mut self, bound: f64) -> Self {
        self.targets.push(Target { ours: self.last(), peer: None, bound, at_least: true });
        self
    }

    /// Makes the row a point of the plot in `file`.
    pub fn plotted(self, file: &'static str, axis: &'static str, x: f64) -> Self {
        Row { point: Some(Point { file, axis, x }), ..self }
    }

    /// The requirements of the contenders that can run on this machine.
    pub fn requirements_in_use(&self, rig: &Rig) -> Vec<R> {
        let runnable = self.contenders.iter().filter(|it| self.reason_to_skip(it, rig).is_none());
        runnable.flat_map(|contender| contender.requirements.clone()).collect()
    }

    fn last(&self) -> usize {
        self.contenders.len() - 1
    }

    fn reason_to_skip(&self, contender: &Contender<R>, rig: &Rig) -> Option<String> {
        if self.needs_root && netslice_lab::Namespace::new().is_err() {
            return Some("needs root".into());
        }
        contender.requirements.iter().find_map(|requirement| requirement.unmet(rig))
    }

    /// Returns an outcome for each contender. One that fails gets no further turn.
    pub(super) fn run(&self, rig: &Rig, rounds: u32) -> Vec<Outcome> {
        let mut outcomes = Vec::new();
        for contender in &self.contenders {
            outcomes.push(match self.reason_to_skip(contender, rig) {
                Some(reason) => Outcome::Skipped(reason),
                None => Outcome::Samples(Vec::new()),
            });
        }
        for _ in 0..rounds {
            for (contender, outcome) in self.contenders.iter().zip(&mut outcomes) {
                let Outcome::Samples(samples) = outcome else { continue };
                match (contender.measure)(rig) {
                    Ok(sample) => samples.push(sample),
                    Err(error) => *outcome = Outcome::Failed(error.to_string()),
                }
            }
        }
        outcomes
    }
}
