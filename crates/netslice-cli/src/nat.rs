//! `netslice nat`

use crate::router::{PolicyArgs, RoutingArgs};
use netslice::cli::Flags;
use netslice::{PortSpec, Result, units};
use netslice_apps::generator::{Addresses, UdpPorts};
use netslice_apps::nat::{Filtering, Forward, Inbound, Nat, Settings};
use std::fmt;
use std::time::Duration;

#[derive(clap::Args)]
pub struct Args {
    /// The private side; may be given several times
    #[arg(long, value_name = "PORT", required = true)]
    inside: Vec<PortSpec>,

    /// The public side
    #[arg(long, value_name = "PORT")]
    outside: PortSpec,

    /// An address, range or prefix that the host does not have [default: the outside device's address]
    #[arg(long, value_name = "ADDRESSES")]
    address: Vec<Addresses>,

    /// The outside ports to use [default: 61000-65535, with --address 1024-65535]
    #[arg(long, value_name = "RANGE")]
    ports: Option<UdpPorts>,

    /// A port that always leads inside, like tcp:8080=198.18.0.2:80
    #[arg(long, value_name = "RULE")]
    forward: Vec<Forward>,

    /// Who may send through a session from outside: address-dependent, for the addresses that it has
    /// sent to, or endpoint-independent, for anybody
    #[arg(long, value_name = "HOW", default_value = "address-dependent")]
    filtering: Filtering,

    /// IPv6 traffic that outside hosts may begin, like tcp:443=2001:db8::2, udp:5000-5009 or 2001:db8::/64
    #[arg(long, value_name = "RULE")]
    allow_inbound: Vec<Inbound>,

    /// The most sessions in all
    #[arg(long, value_name = "N", default_value = "1048576", value_parser = units::count)]
    max_sessions: u64,

    /// The most tracked connections: those of IPv6, and those of sessions with further peers
    #[arg(long, value_name = "N", default_value = "262144", value_parser = units::count)]
    max_connections: u64,

    /// The most sessions of one inside host, and the most tracked connections
    #[arg(long, value_name = "N", default_value = "4096", value_parser = units::count)]
    max_per_host: u64,

    /// How long a UDP session lasts after its last packet from inside
    #[arg(long, value_name = "TIME", default_value = "300s", value_parser = units::seconds)]
    udp_timeout: Duration,

    /// How long an established TCP session may be idle
    #[arg(long, value_name = "TIME", default_value = "7440s", value_parser = units::seconds)]
    tcp_timeout: Duration,

    #[command(flatten)]
    routing: RoutingArgs,

    #[command(flatten)]
    policy: PolicyArgs,

    #[command(flatten)]
    flags: Flags,
}

#[derive(serde::Serialize)]
struct Report {
    sessions: usize,
}

impl fmt::Display for Report {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "sessions {}", self.sessions)
    }
}

pub fn run(args: Args) -> Result<()> {
    let mut settings = Settings::default();
    settings.addresses = args.address;
    settings.ports = args.ports.map(|ports| ports.0);
    settings.forwards = args.forward;
    settings.filtering = args.filtering;
    settings.allow_inbound = args.allow_inbound;
    settings.max_sessions = args.max_sessions as usize;
    settings.max_connections = args.max_connections as usize;
    settings.max_per_host = args.max_per_host as usize;
    settings.udp_timeout = args.udp_timeout;
    settings.tcp_timeout = args.tcp_timeout;
    let routing = args.routing.routing().ignore_host_policy(args.policy.ignore_host_policy);
    let nat = Nat::new(&settings, &routing)?;
    let mut ports = args.inside;
    ports.insert(1, args.outside);
    let finished = args.flags.run(&ports, move |_| nat.clone())?;
    args.flags
        .report(&finished, &Report { sessions: finished.stages.first().map_or(0, Nat::sessions) })
}
