//! What a contender needs in order to run. One that lacks something is skipped, with the reason.

use crate::peers::{self, Program, Source};
use crate::{Rig, bgp_table};
use netslice_cli::bench::Requirement;

#[derive(Clone, Copy)]
pub enum Need {
    /// The routing table in the corpus.
    Corpus,
    /// Emerging Threats Open and the traffic for it, beside the corpus.
    RuleSet,
    /// A program that has to be installed.
    Program(&'static Program),
    /// An installed program in Go, whose version is that of its module.
    GoProgram(&'static str),
    /// A program in C, which has to compile.
    Source(&'static Source),
    /// `python3`, with the packages netslice, dpkt and scapy.
    Python,
    /// The ring crate. It is always there, and is named only so that the report gives its version.
    Ring,
    /// This machine cannot run the contender, for the reason given.
    Impossible(&'static str),
}

impl Need {
    /// The name and the version of each peer that this need brings in.
    pub fn versions(self, rig: &Rig) -> Vec<(&'static str, String)> {
        match self {
            Need::Program(program) => program.versions(rig),
            Need::GoProgram(name) => vec![(name, peers::go_module_version(name))],
            Need::Source(source) => source.versions(rig),
            Need::Python => peers::python::versions(rig),
            Need::Ring => vec![("ring", peers::ring_version())],
            Need::Corpus | Need::RuleSet | Need::Impossible(_) => Vec::new(),
        }
    }

    pub fn is_dpdk(self) -> bool {
        matches!(self, Need::Program(program) if program.name.starts_with("dpdk-"))
    }
}

impl Requirement for Need {
    fn unmet(self, rig: &Rig) -> Option<String> {
        match self {
            Need::Corpus if bgp_table::path().is_none() => {
                Some("needs the corpus, in NETSLICE_CORPUS".into())
            }
            Need::RuleSet if crate::suites::real_rules::folder().is_none() => {
                Some("needs the rule sets, in ids/ beside NETSLICE_CORPUS".into())
            }
            Need::Program(&Program { name, .. }) | Need::GoProgram(name)
                if !netslice_lab::installed(name) =>
            {
                Some(format!("{name} is not installed"))
            }
            Need::Source(source) if source.build(rig).is_err() => Some(source.if_missing.into()),
            Need::Python if !peers::python::is_installed(rig) => {
                Some("needs python3 with netslice, dpkt and scapy".into())
            }
            Need::Impossible(reason) => Some(reason.into()),
            _ => None,
        }
    }
}
