//! `netslice relay`

use crate::router::RoutingArgs;
use netslice::cli::{Flags, Nothing};
use netslice::{PortSpec, Result};
use netslice_apps::relay::Relay;
use std::net::SocketAddr;

#[derive(clap::Args)]
pub struct Args {
    /// The ports that the stream comes in on and goes out of
    #[arg(value_name = "PORT", required = true)]
    ports: Vec<PortSpec>,

    /// Where the stream is sent: an address of this host, or a multicast group
    #[arg(long, value_name = "ADDRESS:PORT")]
    listen: SocketAddr,

    /// A receiver; may be given several times, and changed with `netslice ctl receivers`
    #[arg(long, value_name = "ADDRESS:PORT", value_delimiter = ',')]
    to: Vec<SocketAddr>,

    /// Where the copies come from [default: as --listen]
    #[arg(long, value_name = "ADDRESS:PORT")]
    source: Option<SocketAddr>,

    #[command(flatten)]
    routing: RoutingArgs,

    #[command(flatten)]
    flags: Flags,
}

pub fn run(Args { ports, listen, to, source, routing, flags }: Args) -> Result<()> {
    let relay = Relay::new(listen, source, &to, &routing.routing())?;
    flags.report(&flags.run(&ports, move |_| relay.clone())?, &Nothing {})
}
