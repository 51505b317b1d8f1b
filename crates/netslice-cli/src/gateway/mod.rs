//! `netslice gateway`

pub mod demo;
pub mod wan_demo;

use netslice::Result;
use netslice::cli::Flags;
use netslice_apps::gateway::{Removed, Site, SiteService, key_file, take_down};
use netslice_apps::router::RoutingSettings;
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
    routing: RoutingSettings,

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

pub fn run(Args { action, site, check, routing, flags }: Args) -> Result<()> {
    if let Some(action) = action {
        return run_action(action);
    }
    let routing = routing.routing();
    let service = SiteService::open(site.unwrap_or_default(), routing)?;
    if check {
        let tunnels = service.tunnel_count();
        service.into_graph().check(&flags.options)?;
        show!("{tunnels} tunnels");
        return Ok(());
    }
    let finished = flags.run_graph(service.into_graph())?;
    for (_, service) in finished.services::<SiteService>() {
        flags.report(&finished, service.report())?;
    }
    Ok(())
}

fn run_action(action: Action) -> Result<()> {
    match action {
        Action::Keygen { file } => show!("{}", key_file::generate(&file)?),
        Action::Pubkey { file } => show!("{}", key_file::read(&file)?.public()),
        Action::Down { site } => {
            let site = site.as_deref().map(Site::load).transpose()?;
            let Removed { routes, tables } = take_down(site.as_ref())?;
            status!("removed {routes} routes and {tables} tables");
        }
    }
    Ok(())
}
