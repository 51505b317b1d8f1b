//! The command line of `netslice run`, for programs with stage types of their own.

use super::{Flags, Nothing, exit_code};
use crate::base::error::OrExplain;
use crate::graph::Registry;
use crate::{Finished, Result};
use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

/// Makes a program that runs graphs with the types in `registry`: `PROGRAM [FLAGS] GRAPH.toml`.
pub fn graph_main(registry: &Registry) -> ExitCode {
    let args: GraphFile = clap::Parser::parse();
    let report = |finished| args.flags.report(&finished, &Nothing {});
    exit_code(args.run(registry).and_then(|finished| finished.map_or(Ok(()), report)))
}

/// The arguments of [`graph_main`], to flatten into a parser of your own.
#[derive(Clone, Debug, clap::Parser)]
#[command(about = None, long_about = None, version = None)]
#[non_exhaustive]
pub struct GraphFile {
    /// The graph; SIGHUP reads its settings again
    #[arg(value_name = "GRAPH.toml")]
    pub path: PathBuf,

    /// Only check it, and say where each stage would run
    #[arg(long, conflicts_with = "dot")]
    pub check: bool,

    /// Only print it in Graphviz's language, to draw with `dot -Tsvg`
    #[arg(long)]
    pub dot: bool,

    /// The usual flags.
    #[command(flatten)]
    pub flags: Flags,
}

impl GraphFile {
    /// Runs the graph, or with `--check` or `--dot` prints that and returns `None`.
    pub fn run(&self, registry: &Registry) -> Result<Option<Finished>> {
        super::start_log(self.flags.quiet);
        let graph = registry.load(&self.path)?;
        let options = &self.flags.options;
        let text = if self.check {
            let placement: String =
                graph.check(options)?.iter().map(|line| format!("{line}\n")).collect();
            placement + "the graph is valid\n"
        } else if self.dot {
            graph.dot(options)?
        } else {
            return self.flags.run_graph(graph).map(Some);
        };
        std::io::stdout()
            .write_all(crate::printable(text).as_bytes())
            .or_explain("standard output", "write")?;
        Ok(None)
    }
}
