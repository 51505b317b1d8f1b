//! The `netslice` program. Each subcommand is a thin wiring of flags, ports and a stage.

/// `println!`, except that a closed pipe is no reason to panic, and control bytes are escaped.
macro_rules! show {
    ($($text:tt)*) => {{
        use std::io::Write;
        let _ = writeln!(std::io::stdout(), "{}", netslice::printable(format_args!($($text)*)));
    }};
}

/// The same for standard error, where it never blocks. Events go to the `log` facade instead.
macro_rules! status {
    ($($text:tt)*) => {
        netslice::cli::say(format_args!($($text)*))
    };
}

#[doc(hidden)]
pub mod bench;
mod bridge;
mod capture;
mod ctl;
mod demo;
mod doctor;
mod exec;
mod gateway;
mod generate;
mod ids;
mod manuals;
mod nat;
mod next_hop;
mod own;
mod plan;
mod plot;
mod relay;
mod replay;
mod router;
mod run;
mod share;
mod sink;
mod switch;
mod top;
mod trial;
mod wan;

use clap::{CommandFactory, FromArgMatches, Parser};
use netslice::graph::Registry;
use std::process::ExitCode;

/// Packet processing in user space on stock Linux, on every queue and core
#[derive(Parser)]
#[command(name = "netslice", version, max_term_width = 100)]
#[command(
    after_help = "A PORT is a device name, xdp:DEVICE, packet:DEVICE, tap:NAME, host:DEVICE, pipe:NAME,\nmemif:PATH, channel:PATH, pcap:FILE or null:, followed by options such as ,filter=udp"
)]
enum Tool {
    /// Run traffic through a bridge in private namespaces, and show what happened
    Demo(demo::Args),
    /// Send UDP test traffic
    Gen(Box<generate::Args>),
    /// Receive test traffic, and measure rate, loss, order and latency
    Sink(sink::Args),
    /// Forward frames between two ports
    Bridge(Box<bridge::Args>),
    /// Write packets to a pcap or pcapng file
    Capture(capture::Args),
    /// Send the packets of a capture file
    Replay(replay::Args),
    /// Switch Ethernet between ports, with learning and VLANs
    Switch(switch::Args),
    /// Route IPv4 and IPv6 by the kernel's table, or by a file
    Router(router::Args),
    /// Route, and translate IPv4 addresses and ports
    Nat(Box<nat::Args>),
    /// Send a copy of a UDP stream to each of a list of receivers
    Relay(relay::Args),
    /// Join networks across an untrusted one, with IPsec, and speed up long or lossy links
    Gateway(gateway::Args),
    /// Emulate a link: delay, jitter, a bottleneck, loss, reordering and damage
    Wan(Box<wan::Args>),
    /// Detect intrusions by Snort or Suricata rules, and between two ports drop them
    Ids(Box<ids::Args>),
    /// Run a graph of stages from a TOML file
    Run(netslice::cli::GraphFile),
    /// Hold a port, and give programs without privilege their share of its packets
    Share(share::Args),
    /// Run an unmodified libpcap program, with ports such as pipe:a as its devices
    Exec(exec::Args),
    /// List the running tools, look inside one, or change where its stages run
    Ctl(ctl::Args),
    /// Show a running tool's rates, drops, queues and bottleneck
    Top(top::Args),
    /// Find where a host loses the packets that a device receives
    Doctor(doctor::Args),
    /// Show how the machine would be divided into slices
    Plan(plan::Args),
    /// Measure netslice beside the peers that are installed
    Bench(bench::Args),
    /// Print the script that completes these commands in a shell
    Completions { shell: clap_complete::Shell },
    /// Write the manual pages into a folder
    #[command(hide = true)]
    ManualPages { folder: std::path::PathBuf },
}

/// All the types that `netslice run` knows: those of [`netslice_apps::registry`], and the gateway's
/// and the detector's, which need files and threads. Add your own with [`Registry::stage`].
pub fn registry() -> Registry {
    run::registry()
}

#[doc(hidden)]
pub fn main() -> ExitCode {
    let matches = Tool::command().get_matches();
    let is_quiet =
        |(_, tool): (_, &clap::ArgMatches)| matches!(tool.try_get_one("quiet"), Ok(Some(true)));
    netslice::cli::log_panics();
    netslice::cli::start_log(matches.subcommand().is_some_and(is_quiet));
    let code = dispatch(Tool::from_arg_matches(&matches).unwrap_or_else(|error| error.exit()));
    netslice::cli::flush();
    code
}

fn dispatch(tool: Tool) -> ExitCode {
    netslice::cli::exit_code(match tool {
        Tool::Demo(args) => demo::run(&args),
        Tool::Gen(args) => match generate::run(*args) {
            Ok(code) => return code,
            Err(error) => Err(error),
        },
        Tool::Capture(args) => capture::run(args),
        Tool::Replay(args) => replay::run(args),
        Tool::Switch(args) => switch::run(args),
        Tool::Router(args) => router::run(args),
        Tool::Nat(args) => nat::run(*args),
        Tool::Relay(args) => relay::run(args),
        Tool::Gateway(args) => gateway::run(args),
        Tool::Wan(args) => wan::run(*args),
        Tool::Ids(args) => ids::run(*args),
        Tool::Run(args) => run::run(&args),
        Tool::Share(args) => share::run(args),
        Tool::Exec(args) => exec::run(args),
        Tool::Completions { shell } => manuals::completions(Tool::command(), shell),
        Tool::ManualPages { folder } => manuals::pages(Tool::command(), &folder),
        Tool::Ctl(args) => match ctl::run(args) {
            Ok(code) => return code,
            Err(error) => Err(error),
        },
        Tool::Top(args) => top::run(args),
        Tool::Doctor(args) => doctor::run(&args),
        Tool::Sink(args) => sink::run(args),
        Tool::Bridge(args) => bridge::run(*args),
        Tool::Plan(args) => plan::run(&args),
        Tool::Bench(args) => bench::run(&args),
    })
}
