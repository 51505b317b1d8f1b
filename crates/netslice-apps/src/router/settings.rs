//! The ports of the router. Its flags and graph keys are those of every tool that routes, in
//! `common/routing/settings.rs`.

use crate::common::tool::PortList;
use netslice::PortSpec;

/// The ports of `netslice router`.
#[derive(clap::Args)]
pub struct RouterPorts {
    /// The ports to route between
    #[arg(value_name = "PORT", required = true)]
    ports: Vec<PortSpec>,
}

impl PortList for RouterPorts {
    fn into_ports(self) -> Vec<PortSpec> {
        self.ports
    }
}
