//! What a contender needs in order to run. One that lacks something is skipped, with the reason.

use crate::{Rig, bgp_table, peers};
use netslice_cli::bench::Requirement;

#[derive(Clone, Copy, PartialEq)]
pub enum Need {
    /// The routing table in the corpus.
    Corpus,
    Program(&'static str),
    /// A peer in C, which has to compile.
    Source(&'static peers::Source),
    /// This machine cannot run the contender, for the reason given.
    Impossible(&'static str),
}

impl Requirement for Need {
    fn unmet(self, rig: &Rig) -> Option<String> {
        match self {
            Need::Corpus if bgp_table::path().is_none() => {
                Some("needs the corpus, in NETSLICE_CORPUS".into())
            }
            Need::Program(name) if !netslice_lab::installed(name) => {
                Some(format!("{name} is not installed"))
            }
            Need::Source(source) if source.build(rig).is_err() => Some(source.wants.into()),
            Need::Impossible(reason) => Some(reason.into()),
            _ => None,
        }
    }
}
