//! `netslice sink`

use netslice::cli::Flags;
use netslice::{PortSpec, Result, units};
use netslice_apps::generator::{DEFAULT_PORT, UdpPorts};
use netslice_apps::sink::{Report, Sink};

#[derive(clap::Args)]
pub struct Args {
    /// Where to receive
    port: PortSpec,

    /// The UDP ports to take. What is not for this host needs gen's stamp [default: 9, and any port in transit]
    #[arg(long, value_name = "PORTS")]
    dst_port: Option<UdpPorts>,

    /// The most flows that a slice checks for loss and order
    #[arg(long, value_name = "N", default_value = "100k", value_parser = units::count)]
    max_flows: u64,

    /// Draw latency and inter-arrival times into this file
    #[arg(long, value_name = "FILE.svg")]
    plot: Option<std::path::PathBuf>,

    #[command(flatten)]
    flags: Flags,
}

pub fn run(Args { port, dst_port, max_flows, plot, flags }: Args) -> Result<()> {
    crate::plot::check_beside(plot.as_deref(), &[&port])?;
    let ports = dst_port.unwrap_or(UdpPorts(DEFAULT_PORT..=DEFAULT_PORT));
    let finished = flags.run(&[port], move |_| Sink::new(ports.clone(), max_flows as usize))?;
    let report = Report::of(&finished.stages);
    flags.report(&finished, &report)?;
    plot.iter().try_for_each(|path| crate::plot::write(path, &report))
}
