//! `netslice router`

use netslice::cli::{Flags, Nothing};
use netslice::{PortSpec, Result};
use netslice_apps::router::{Router, Routing};
use std::path::PathBuf;

/// The flags of every tool that routes.
#[derive(clap::Args)]
pub struct RoutingArgs {
    /// Routes, neighbours and addresses besides the kernel's, as for `ip -batch`
    #[arg(long, value_name = "FILE")]
    routes: Option<PathBuf>,

    /// Create a device that exists only while this runs, for a routing daemon to depend on
    #[arg(long, value_name = "NAME")]
    beacon: Option<String>,
}

impl RoutingArgs {
    pub fn routing(self) -> Routing {
        Routing::new().file(self.routes).beacon(self.beacon)
    }
}

/// The flag of every tool that forwards in the kernel's place.
#[derive(clap::Args)]
pub struct PolicyArgs {
    /// Forward even where the host's firewall, policy rules, IPsec policies or VRFs could apply
    #[arg(long)]
    pub ignore_host_policy: bool,
}

#[derive(clap::Args)]
pub struct Args {
    /// The ports to route between
    #[arg(value_name = "PORT", required = true)]
    ports: Vec<PortSpec>,

    #[command(flatten)]
    routing: RoutingArgs,

    #[command(flatten)]
    policy: PolicyArgs,

    #[command(flatten)]
    flags: Flags,
}

pub fn run(Args { ports, routing, policy, flags }: Args) -> Result<()> {
    let routing = routing.routing().ignore_host_policy(policy.ignore_host_policy);
    flags.report(&flags.run(&ports, move |_| Router::new(&routing))?, &Nothing {})
}
