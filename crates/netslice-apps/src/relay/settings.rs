//! The flags and graph keys of the relay.

use crate::common::routing::TableSettings;
use crate::common::tool::PortList;
use netslice::PortSpec;
use std::net::SocketAddr;

/// The ports of `netslice relay`.
#[derive(clap::Args)]
pub struct RelayPorts {
    /// The ports that the stream comes in on and goes out of
    #[arg(value_name = "PORT", required = true)]
    ports: Vec<PortSpec>,
}

impl PortList for RelayPorts {
    fn into_ports(self) -> Vec<PortSpec> {
        self.ports
    }
}

/// Which stream a relay copies, and to whom.
#[derive(clap::Args)]
pub struct Settings {
    /// Where the stream is sent: an address of this host, or a multicast group
    #[arg(long, value_name = "ADDRESS:PORT")]
    pub listen: SocketAddr,

    /// A receiver; may be given several times, and changed with `netslice ctl receivers`
    #[arg(long, value_name = "ADDRESS:PORT", value_delimiter = ',')]
    pub to: Vec<SocketAddr>,

    /// Where the copies come from [default: as --listen]
    #[arg(long, value_name = "ADDRESS:PORT")]
    pub source: Option<SocketAddr>,

    #[command(flatten)]
    pub table: TableSettings,
}
