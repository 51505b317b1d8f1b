//! `netslice switch`

use netslice::cli::{Flags, Nothing};
use netslice::{PortSpec, Result, units};
use netslice_apps::switch::{PortVlans, Settings, Switch};
use std::time::Duration;

#[derive(clap::Args)]
pub struct Args {
    /// The ports to switch between
    #[arg(value_name = "PORT", required = true, num_args = 2..)]
    ports: Vec<PortSpec>,

    /// A port's VLANs, like eth0=10 or eth1=1,10t,20-29t with t for tagged [default: all, 1 untagged]
    #[arg(long, value_name = "PORT=VLANS")]
    vlan: Vec<PortVlans>,

    /// Forget a station that has been silent for this long
    #[arg(long, alias = "aging", value_name = "TIME", default_value = "300s", value_parser = units::seconds)]
    ageing: Duration,

    /// How many stations the table has room for
    #[arg(long, value_name = "N", default_value = "65536", value_parser = units::count)]
    stations: u64,

    #[command(flatten)]
    flags: Flags,
}

pub fn run(Args { ports, vlan, ageing, stations, flags }: Args) -> Result<()> {
    let mut settings = Settings::default();
    settings.vlans = vlan;
    settings.ageing = ageing;
    settings.stations = stations as usize;
    let switch = Switch::new(settings)?;
    flags.report(&flags.run(&ports, move |_| switch.clone())?, &Nothing {})
}
