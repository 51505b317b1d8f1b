//! The `netslice` binary. Each subcommand is a thin wiring of flags, ports and a stage.

/// `println!`, except that a closed pipe is no reason to panic.
macro_rules! show {
    ($($text:tt)*) => {{
        use std::io::Write;
        let _ = writeln!(std::io::stdout(), $($text)*);
    }};
}

/// The same for standard error.
macro_rules! status {
    ($($text:tt)*) => {{
        use std::io::Write;
        let _ = writeln!(std::io::stderr(), $($text)*);
    }};
}

mod bench;
mod bridge;
mod demo;
mod generate;
mod next_hop;
mod own;
mod plan;
mod sink;

use clap::Parser;
use std::process::ExitCode;

/// Packet processing in user space on stock Linux, on every queue and core
#[derive(Parser)]
#[command(name = "netslice", version, max_term_width = 100)]
#[command(after_help = "A PORT is a device name, xdp:DEVICE, packet:DEVICE or null:")]
enum Tool {
    /// Run traffic through a bridge in private namespaces, and show what happened
    Demo(demo::Args),
    /// Send UDP test traffic
    Gen(Box<generate::Args>),
    /// Receive test traffic, and measure rate, loss, order and latency
    Sink(sink::Args),
    /// Forward frames between two ports
    Bridge(bridge::Args),
    /// Show how the machine would be divided into slices
    Plan(plan::Args),
    /// Measure netslice beside the peers that are installed
    Bench(bench::Args),
}

fn main() -> ExitCode {
    netslice::cli::exit_code(match Tool::parse() {
        Tool::Demo(args) => demo::run(&args),
        Tool::Gen(args) => generate::run(*args),
        Tool::Sink(args) => sink::run(args),
        Tool::Bridge(args) => bridge::run(args),
        Tool::Plan(args) => plan::run(&args),
        Tool::Bench(args) => bench::run(&args),
    })
}
