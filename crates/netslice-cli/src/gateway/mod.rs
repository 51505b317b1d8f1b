//! `netslice gateway`

mod config;
pub mod demo;
mod driver;
mod host;
mod locator;
mod numbers;
mod secrets;
mod section;
mod service;
mod split;
pub mod wan_demo;

use crate::router::{PolicyArgs, RoutingArgs};
pub use service::{SiteService, register};

use config::Site;
use netslice::Result;
use netslice::cli::Flags;
use std::fmt;
use std::path::PathBuf;

#[derive(clap::Args)]
#[command(args_conflicts_with_subcommands = true, subcommand_negates_reqs = true)]
pub struct Args {
    #[command(subcommand)]
    action: Option<Action>,

    /// The ports and the tunnels; SIGHUP reads it again
    #[arg(value_name = "SITE.toml", required = true)]
    site: Option<PathBuf>,

    /// Only check the file, its keys and the host, and refuse what a start would
    #[arg(long)]
    check: bool,

    #[command(flatten)]
    routing: RoutingArgs,

    #[command(flatten)]
    policy: PolicyArgs,

    #[command(flatten)]
    flags: Flags,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Write a new private key to a file, and print its public key
    Keygen { file: PathBuf },
    /// Print the public key of a private key's file
    Pubkey { file: PathBuf },
    /// Remove the blackhole routes and firewall tables that stopped gateways have left: one file's, or all
    Down {
        #[arg(value_name = "SITE.toml")]
        site: Option<PathBuf>,
    },
}

#[derive(Default, serde::Serialize)]
pub struct Report {
    tunnels: Vec<TunnelReport>,
}

#[derive(Clone, PartialEq, serde::Serialize)]
struct TunnelReport {
    name: String,
    state: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    trouble: Option<&'static str>,
}

impl fmt::Display for TunnelReport {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{} is {}", self.name, self.state)?;
        self.trouble.iter().try_for_each(|trouble| write!(out, ": {trouble}"))
    }
}

impl fmt::Display for Report {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.tunnels.iter().try_for_each(|tunnel| writeln!(out, "{tunnel}"))
    }
}

pub fn run(Args { action, site, check, routing, policy, flags }: Args) -> Result<()> {
    match action {
        Some(Action::Keygen { file }) => show!("{}", secrets::generate(&file)?),
        Some(Action::Pubkey { file }) => show!("{}", secrets::private_key(&file)?.public()),
        Some(Action::Down { site }) => {
            let site = site.as_deref().map(Site::load).transpose()?;
            let (routes, tables) = host::take_down(site.as_ref())?;
            status!("removed {routes} routes and {tables} tables");
        }
        None => {
            let routing = routing.routing().ignore_host_policy(policy.ignore_host_policy);
            let site = SiteService::open(site.unwrap_or_default(), routing)?;
            if check {
                let tunnels = site.tunnel_count();
                site.into_graph().check(&flags.options)?;
                show!("{tunnels} tunnels");
                return Ok(());
            }
            let finished = flags.run_graph(site.into_graph())?;
            let mut sites = finished.services::<SiteService>();
            return sites.try_for_each(|(_, site)| flags.report(&finished, &site.report));
        }
    }
    Ok(())
}
