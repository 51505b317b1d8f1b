//! The flags and graph keys of the switch.

use super::PortVlans;
use crate::common::offload::OffloadMode;
use crate::common::tool::{PortList, limit};
use netslice::{PortSpec, units};
use std::time::Duration;

/// The ports of `netslice switch`.
#[derive(clap::Args)]
pub struct SwitchPorts {
    /// The ports to switch between
    #[arg(value_name = "PORT", required = true, num_args = 2..)]
    ports: Vec<PortSpec>,
}

impl PortList for SwitchPorts {
    fn into_ports(self) -> Vec<PortSpec> {
        self.ports
    }
}

/// How a switch behaves. Start from the default and set fields.
#[derive(Clone, Debug, clap::Args)]
#[non_exhaustive]
pub struct Settings {
    /// A port's VLANs, like eth0=10 or eth1=1,10t,20-29t with t for tagged [default: all, 1 untagged]
    #[arg(long = "vlan", value_name = "PORT=VLANS")]
    pub vlans: Vec<PortVlans>,

    /// Forget a station that has been silent for this long
    #[arg(long, alias = "aging", value_name = "TIME", default_value = "300s", value_parser = units::seconds)]
    pub ageing: Duration,

    /// How many stations the table has room for
    #[arg(long, value_name = "N", default_value = "65536", value_parser = limit)]
    pub stations: usize,

    /// Whether the kernel takes over the flows between known stations
    #[arg(long, value_enum, value_name = "WHERE", default_value = "auto", ignore_case = true)]
    pub offload: OffloadMode,
}

impl Default for Settings {
    fn default() -> Self {
        netslice::graph::defaults()
    }
}
