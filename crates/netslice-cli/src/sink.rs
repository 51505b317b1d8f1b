//! `netslice sink`

use netslice::cli::Flags;
use netslice::{PortSpec, Result};
use netslice_apps::sink::{Report, Settings, Sink};
use netslice_tester::plot;

#[derive(clap::Args)]
pub struct Args {
    /// Where to receive
    port: PortSpec,

    #[command(flatten)]
    settings: Settings,

    /// Draw latency and inter-arrival times into this file
    #[arg(long, value_name = "FILE.svg")]
    plot: Option<std::path::PathBuf>,

    #[command(flatten)]
    flags: Flags,
}

pub fn run(Args { port, settings, plot, flags }: Args) -> Result<()> {
    plot::check_beside(plot.as_deref(), &[&port])?;
    let finished = flags.run(&[port], move |_| Sink::from_settings(&settings))?;
    let report = Report::of(&finished.stages);
    flags.report(&finished, &report)?;
    if let Some(path) = plot {
        plot::write_report(&path, &report)?;
    }
    Ok(())
}
