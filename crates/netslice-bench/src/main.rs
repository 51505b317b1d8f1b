//! `netslice-bench` measures netslice and its peers in alternation. `netslice bench SUITE` runs it.
//!
//! Wherever a tool exists, the shipped `netslice` program is what is measured. For the rest, this
//! program starts itself with one of two hidden subcommands.

/// `println!`, except that a closed pipe is no reason to panic.
macro_rules! show {
    ($($text:tt)*) => {{
        use std::io::Write;
        let _ = writeln!(std::io::stdout(), $($text)*);
    }};
}

/// The same for standard error, where it never blocks.
macro_rules! status {
    ($($text:tt)*) => {
        netslice::cli::print_line(format_args!($($text)*))
    };
}

mod acl;
mod bgp_table;
mod huge_pages;
mod loads;
mod needs;
mod peers;
mod plots;
mod programs;
mod random;
mod scratch;
mod stages;
mod suites;
mod synthetic_text;

use clap::{Parser, ValueEnum};
use huge_pages::SamePages;
use needs::Need;
use netslice::cli::GraphFile;
use netslice::{Error, Result};
use netslice_cli::bench::{Flags, Report, Rig, Selection, Suite};
use std::process::ExitCode;

type Row = netslice_cli::bench::Row<Need>;

/// Measure netslice beside the peers that are installed
#[derive(Parser)]
#[command(name = "netslice-bench", version, max_term_width = 100)]
#[command(args_conflicts_with_subcommands = true, disable_help_subcommand = true)]
struct Args {
    #[command(subcommand)]
    child: Option<Child>,

    #[command(flatten)]
    selection: Selection,

    #[command(flatten)]
    flags: Flags,
}

/// What the suites run in processes of their own.
#[derive(clap::Subcommand)]
enum Child {
    /// `netslice run`, with the stage types that the benchmarks use
    #[command(hide = true)]
    BenchGraph(Box<GraphFile>),
    /// One appliance under a benchmark's load
    #[command(hide = true)]
    BenchLoad(Box<loads::Args>),
}

/// Measures a row, and has the report name its peers' versions and the pages that DPDK ran on.
fn measure(report: &mut Report, suite: &str, mut row: Row, rig: &Rig) {
    let needs = row.requirements_in_use(rig);
    for need in &needs {
        row.conditions.extend(need.versions(rig));
    }
    let has_dpdk = needs.iter().any(|need| need.is_dpdk());
    let same_pages = has_dpdk.then(|| SamePages::arrange(rig));
    if let Some(pages) = &same_pages {
        row.conditions.insert("huge pages", pages.description.into());
    }
    report.measure(suite, &row, rig);
}

fn run_suites(selection: &Selection, flags: &Flags) -> Result<()> {
    let rig = Rig::new(flags)?;
    programs::netslice().map_err(|error| {
        Error::new("netslice", error).fix("install it, and run `netslice bench`")
    })?;
    if let Some(folder) = &selection.plots {
        std::fs::create_dir_all(folder)
            .map_err(|error| Error::io(folder.display(), "make it", &error))?;
    }
    let mut report = Report::begin(flags, &rig);
    for suite in Suite::value_variants() {
        if !selection.suites.is_empty() && !selection.suites.contains(suite) {
            continue;
        }
        let name = suite.to_possible_value().unwrap_or_default();
        for row in suites::rows(*suite) {
            measure(&mut report, name.get_name(), row, &rig);
        }
    }
    let outcome = report.finish();
    if let Some(folder) = &selection.plots {
        plots::write(folder, report.rows())?;
    }
    outcome
}

fn main() -> ExitCode {
    let args = Args::parse();
    let is_quiet = matches!(&args.child, Some(Child::BenchGraph(graph)) if graph.flags.quiet);
    netslice::cli::log_panics();
    netslice::cli::start_log(is_quiet);
    netslice::cli::exit_code(match &args.child {
        Some(Child::BenchGraph(graph)) => stages::run(graph),
        Some(Child::BenchLoad(load)) => loads::run(load),
        None => run_suites(&args.selection, &args.flags),
    })
}
