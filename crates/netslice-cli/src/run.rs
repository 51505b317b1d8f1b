//! `netslice run`

use netslice::Result;
use netslice::cli::GraphFile;
use netslice_apps::Reports;

pub fn run(args: &GraphFile) -> Result<()> {
    let Some(finished) = args.run(&netslice_apps::registry())? else { return Ok(()) };
    args.flags.report(&finished, &Reports::of(&finished))
}
