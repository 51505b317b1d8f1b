//! `netslice bridge`

use netslice::cli::{Flags, Nothing};
use netslice::{PortSpec, Result};
use netslice_apps::bridge::Bridge;

#[derive(clap::Args)]
pub struct Args {
    /// One side
    #[arg(value_name = "PORT")]
    left: PortSpec,

    /// The other side
    #[arg(value_name = "PORT")]
    right: PortSpec,

    /// Exchange each frame's source and destination MAC
    #[arg(long)]
    swap_macs: bool,

    #[command(flatten)]
    flags: Flags,
}

pub fn run(Args { left, right, swap_macs, flags }: Args) -> Result<()> {
    let finished = flags.run(&[left, right], move |_| Bridge::new().swap_macs(swap_macs))?;
    flags.report(&finished, &Nothing {})
}
