//! `netslice bench`. It measures two cabled ports itself, and hands every suite to the program
//! `netslice-bench`.
//!
//! That program shares the rows and the report, which is why this module is public. It is not a
//! stable interface.

mod nic;
mod report;
mod row;
mod suites;

pub use crate::exec::installed as installed_library;
pub use report::{Measured, Report, median};
pub use row::{Point, Requirement, Rig, Row};
pub use suites::{Selection, Suite};

use netslice::{Error, Result, units};
use std::io::ErrorKind;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

/// The environment variable that tells `netslice-bench` which `netslice` to measure.
pub const PROGRAM_VARIABLE: &str = "NETSLICE_PROGRAM";

#[derive(clap::Args)]
#[command(args_conflicts_with_subcommands = true)]
#[command(after_help = "The suites are run by the program netslice-bench, which is looked for \
    beside netslice and then on the PATH. `netslice bench nic` does not need it.")]
pub(crate) struct Args {
    #[command(subcommand)]
    built_in: Option<BuiltIn>,

    #[command(flatten)]
    selection: Selection,

    #[command(flatten)]
    flags: Flags,
}

#[derive(clap::Subcommand)]
enum BuiltIn {
    /// Measure two ports that a cable joins: the rate for each frame size and number of slices
    Nic {
        #[command(flatten)]
        cable: Box<nic::Args>,

        #[command(flatten)]
        flags: Flags,
    },
}

/// The flags of every benchmark.
#[derive(clap::Args)]
#[command(about = None, long_about = None)]
pub struct Flags {
    /// How many turns each contender gets
    #[arg(long, value_name = "N", default_value_t = 5)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=1000))]
    rounds: u32,

    /// How long each turn is measured for, up to 20s
    #[arg(long, value_name = "TIME", default_value = "2s")]
    #[arg(value_parser = units::duration)]
    duration: Duration,

    /// Print the results as JSON, on the last line of standard output
    #[arg(long)]
    json: bool,
}

/// The program `name` in the folder of the running one. If it is not there, the bare name is
/// returned, which is looked up on the `PATH` when it is run.
pub fn sibling_program(name: &str) -> PathBuf {
    match std::env::current_exe().map(|own| own.with_file_name(name)) {
        Ok(sibling) if sibling.is_file() => sibling,
        _ => name.into(),
    }
}

/// Replaces this process with `netslice-bench`, and so returns only if that fails.
fn exec_suites() -> Error {
    let program = sibling_program("netslice-bench");
    let mut command = Command::new(&program);
    // The first two words are `netslice bench`.
    command.args(std::env::args_os().skip(2));
    if let Ok(own) = std::env::current_exe() {
        command.env(PROGRAM_VARIABLE, own);
    }
    let error = command.exec();
    if error.kind() != ErrorKind::NotFound {
        return Error::io(program.display(), "run it", &error);
    }
    Error::new(
        "netslice-bench",
        "it runs the suites, and is neither beside netslice nor on the PATH",
    )
    .fix(
        "in netslice's source, run `cargo install --locked --path crates/netslice-bench`, \
             or `cargo build --release` to have it in target/release",
    )
}

pub(crate) fn run(args: &Args) -> Result<()> {
    let Some(BuiltIn::Nic { cable, flags }) = &args.built_in else {
        return Err(exec_suites());
    };
    let rig = Rig::new(flags)?;
    let mut report = Report::begin(flags, &rig);
    for row in cable.rows()? {
        report.measure("nic", &row, &rig);
    }
    report.finish()
}
