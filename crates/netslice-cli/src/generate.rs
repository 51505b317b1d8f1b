//! `netslice gen`

use netslice::cli::{self, Flags, Nothing};
use netslice::{Finished, PortSpec, Result};
use netslice_apps::generator::Generator;
use netslice_tester::{Endpoint, Frontend, MakeEndpoint};
use std::process::ExitCode;

pub use netslice_tester::Args;

/// Runs a test's sending end as any other tool: with its log, its signals and its control socket.
struct Terminal;

impl Frontend for Terminal {
    fn run(
        &self,
        port: &PortSpec,
        flags: &Flags,
        make: MakeEndpoint,
    ) -> Result<Finished<Endpoint>> {
        flags.run(std::slice::from_ref(port), make)
    }

    fn is_interrupted(&self) -> bool {
        cli::interrupted()
    }

    fn progress(&self, line: &str) {
        status!("{line}");
    }
}

pub fn run(mut args: Args) -> Result<ExitCode> {
    args.prepare(&Terminal)?;
    if args.test.sink.is_none() {
        let generator = Generator::new(args.traffic)?;
        let finished = args.flags.run(&[args.port], move |_| generator.clone())?;
        args.flags.report(&finished, &Nothing {})?;
        return Ok(ExitCode::SUCCESS);
    }
    let (finished, outcome) = args.test_device(&Terminal)?;
    args.flags.report(&finished, &outcome)?;
    args.plot(&outcome)?;
    let Some(failure) = outcome.shown.failed else { return Ok(ExitCode::SUCCESS) };
    status!("FAILED: {}", failure.reason);
    Ok(failure.exit_code.into())
}
