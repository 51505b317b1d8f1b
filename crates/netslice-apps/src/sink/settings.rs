//! The flags and graph keys of the sink.

use crate::common::ranges::UdpPorts;
use crate::common::tool::limit;

/// Which traffic a sink measures.
#[derive(Clone, Debug, clap::Args)]
#[command(about = None, long_about = None)]
#[non_exhaustive]
pub struct Settings {
    /// The UDP ports to take. What is not for this host needs gen's stamp [default: 9, and any port in transit]
    #[arg(long, value_name = "PORTS")]
    pub dst_port: Option<UdpPorts>,

    /// The most flows that a slice checks for loss and order
    #[arg(long, value_name = "N", default_value = "100k", value_parser = limit)]
    pub max_flows: usize,
}

impl Default for Settings {
    fn default() -> Self {
        netslice::graph::defaults()
    }
}
