//! The `netslice` program: flags and printing.
//!
//! A tool that is only a stage with settings has no file here. Its subcommand comes from
//! [`netslice_apps::TOOLS`].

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
        netslice::cli::print_line(format_args!($($text)*))
    };
}

#[doc(hidden)]
pub mod bench;
mod capture;
mod ctl;
mod demo;
mod doctor;
mod exec;
mod gateway;
mod generate;
mod ids;
mod listed;
mod manuals;
mod own;
mod plan;
mod replay;
mod run;
mod share;
mod sink;
mod top;

use clap::{CommandFactory, FromArgMatches, Parser};
use std::process::ExitCode;

/// All the types that `netslice run` knows.
pub use netslice_apps::registry;

/// Packet processing in user space on stock Linux, on every queue and core
#[derive(Parser)]
#[command(name = "netslice", version, max_term_width = 100)]
#[command(
    after_help = "A PORT is a device name, xdp:DEVICE, packet:DEVICE, tap:NAME, host:DEVICE, udp:DEVICE,\npipe:NAME, memif:PATH, channel:PATH, pcap:FILE or null:, followed by options such as ,filter=udp"
)]
enum Subcommand {
    /// Run traffic through a bridge in private namespaces, and show what happened
    Demo(demo::Args),
    /// Send test traffic, or test a device with it
    Gen(Box<generate::Args>),
    /// Receive test traffic, and measure rate, loss, order and latency
    Sink(sink::Args),
    /// Write packets to a pcap or pcapng file
    Capture(capture::Args),
    /// Send the packets of a capture file
    Replay(replay::Args),
    #[command(flatten)]
    Listed(listed::ListedTool),
    /// Join networks across an untrusted one, with IPsec, and speed up long or lossy links
    Gateway(gateway::Args),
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
    /// Show a running tool's rates, drops, queues and bottleneck; q quits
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

#[doc(hidden)]
pub fn main() -> ExitCode {
    let matches = Subcommand::command().get_matches();
    let is_quiet = matches
        .subcommand()
        .is_some_and(|(_, flags)| matches!(flags.try_get_one("quiet"), Ok(Some(true))));
    netslice::cli::log_panics();
    netslice::cli::start_log(is_quiet);
    let code =
        dispatch(Subcommand::from_arg_matches(&matches).unwrap_or_else(|error| error.exit()));
    netslice::cli::flush();
    code
}

fn dispatch(subcommand: Subcommand) -> ExitCode {
    netslice::cli::exit_code(match subcommand {
        Subcommand::Demo(args) => demo::run(&args),
        Subcommand::Gen(args) => match generate::run(*args) {
            Ok(code) => return code,
            Err(error) => Err(error),
        },
        Subcommand::Capture(args) => capture::run(args),
        Subcommand::Replay(args) => replay::run(args),
        Subcommand::Listed(tool) => tool.run(),
        Subcommand::Gateway(args) => gateway::run(args),
        Subcommand::Ids(args) => ids::run(*args),
        Subcommand::Run(args) => run::run(&args),
        Subcommand::Share(args) => share::run(args),
        Subcommand::Exec(args) => exec::run(args),
        Subcommand::Completions { shell } => manuals::completions(Subcommand::command(), shell),
        Subcommand::ManualPages { folder } => manuals::pages(Subcommand::command(), &folder),
        Subcommand::Ctl(args) => match ctl::run(args) {
            Ok(code) => return code,
            Err(error) => Err(error),
        },
        Subcommand::Top(args) => top::run(args),
        Subcommand::Doctor(args) => doctor::run(&args),
        Subcommand::Sink(args) => sink::run(args),
        Subcommand::Plan(args) => plan::run(&args),
        Subcommand::Bench(args) => bench::run(&args),
    })
}
