//! The flags and graph keys of every tool that routes.

use super::Routing;
use crate::common::offload::OffloadMode;
use std::path::PathBuf;

/// The settings of a routing table.
#[derive(Clone, Debug, clap::Args)]
#[command(about = None, long_about = None)]
pub struct TableSettings {
    /// Routes, neighbours and addresses besides the kernel's, as for `ip -batch`
    #[arg(long, value_name = "FILE")]
    routes: Option<PathBuf>,

    /// Create a device that exists only while this runs, for a routing daemon to depend on
    #[arg(long, value_name = "NAME")]
    beacon: Option<String>,
}

impl TableSettings {
    /// The table that these settings describe.
    pub fn routing(self) -> Routing {
        Routing::new().file(self.routes).beacon(self.beacon)
    }
}

/// The settings of a tool that forwards in the kernel's place.
#[derive(Clone, Debug, clap::Args)]
#[command(about = None, long_about = None)]
pub struct RoutingSettings {
    #[command(flatten)]
    table: TableSettings,

    /// Forward by the main table alone, whatever the host's firewall, policy rules and IPsec policies say
    #[arg(long)]
    ignore_host_policy: bool,
}

impl RoutingSettings {
    /// The table that these settings describe.
    pub fn routing(self) -> Routing {
        self.table.routing().ignore_host_policy(self.ignore_host_policy)
    }
}

/// The settings of a tool that also gives flows to the kernel.
#[derive(Clone, Debug, clap::Args)]
#[command(about = None, long_about = None)]
pub struct RouterSettings {
    #[command(flatten)]
    routing: RoutingSettings,

    /// Whether the kernel takes over the flows that have been answered
    #[arg(long, value_enum, value_name = "WHERE", default_value = "auto", ignore_case = true)]
    offload: OffloadMode,
}

impl RouterSettings {
    /// The table that these settings describe.
    pub fn routing(self) -> Routing {
        self.routing.routing().offload(self.offload)
    }
}

/// A tool's own settings, followed by those of its router.
#[derive(Clone, Debug, clap::Args)]
#[command(about = None, long_about = None)]
pub struct Routed<Own: clap::Args> {
    #[command(flatten)]
    pub own: Own,

    #[command(flatten)]
    pub routing: RouterSettings,
}
