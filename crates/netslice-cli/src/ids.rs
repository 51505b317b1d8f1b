//! `netslice ids`

mod output;
mod rotation;
mod service;
mod sources;

pub use service::{Detector, register};

use netslice::cli::Flags;
use netslice::{Error, PortSpec, Result, graph, units};
use netslice_apps::ids::{Rules, Seat, Settings};
use output::Output;
use sources::Sources;
use std::fmt;

#[derive(clap::Args)]
pub struct Args {
    /// One port to watch, such as eth0 or pcap:FILE, or two to sit between
    #[arg(value_name = "PORT", num_args = 1..=2, required_unless_present = "check")]
    ports: Vec<PortSpec>,

    #[command(flatten)]
    sources: Sources,

    /// Only read the rules, and list those that are skipped
    #[arg(long)]
    check: bool,

    #[command(flatten)]
    output: Output,

    #[command(flatten)]
    inspection: Inspection,

    #[command(flatten)]
    flags: Flags,
}

#[derive(clap::Args)]
struct Inspection {
    /// Show up to 256 bytes of the packet's payload in each alert
    #[arg(long)]
    payload: bool,

    /// Leave out packets with a wrong checksum; inline they are dropped in any case
    #[arg(long)]
    verify_checksums: bool,

    /// Do not look for port scans
    #[arg(long)]
    no_port_scans: bool,

    /// The most flows that each replica follows [default: 400k]
    #[arg(long, value_name = "N", value_parser = units::count)]
    max_flows: Option<u64>,

    /// The most memory for the recent bytes of all streams [default: 1GiB]
    #[arg(long, value_name = "SIZE", value_parser = units::bytes)]
    stream_memory: Option<u64>,

    /// Inline, pass what cannot be inspected, and do not drop it
    #[arg(long)]
    fail_open: bool,
}

impl Inspection {
    fn read(keys: &mut graph::Settings) -> Result<Self> {
        Ok(Inspection {
            payload: keys.get("payload")?.unwrap_or(false),
            verify_checksums: keys.get("verify_checksums")?.unwrap_or(false),
            no_port_scans: keys.get("no_port_scans")?.unwrap_or(false),
            max_flows: keys.get_with("max_flows", units::count)?,
            stream_memory: keys.get_with("stream_memory", units::bytes)?,
            fail_open: keys.get("fail_open")?.unwrap_or(false),
        })
    }

    fn settings(&self, seat: Seat) -> Settings {
        let mut settings = Settings::default();
        settings.seat = seat;
        settings.shows_payload = self.payload;
        settings.verifies_checksums = self.verify_checksums;
        settings.finds_scans = !self.no_port_scans;
        settings.max_flows = self.max_flows.map_or(settings.max_flows, |flows| flows as usize);
        settings.stream_memory =
            self.stream_memory.map_or(settings.stream_memory, |bytes| bytes as usize);
        settings.fails_open = self.fail_open;
        settings
    }
}

#[derive(serde::Serialize)]
pub struct Report {
    rules_loaded: usize,
    rules_skipped: usize,
    alerts_written: u64,
}

impl fmt::Display for Report {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{} alerts from {} rules", self.alerts_written, self.rules_loaded)
    }
}

fn check(rules: &Rules, as_json: bool) -> Result<()> {
    if as_json {
        let loaded = rules.loaded();
        let skipped = rules.skipped();
        show!(
            "{}",
            serde_json::json!({ "rules_loaded": loaded, "rules_skipped": skipped.len(), "skipped": skipped })
        );
    } else {
        rules.skipped().iter().for_each(|skipped| show!("{skipped}"));
        show!("{rules}");
    }
    if rules.loaded() == 0 { Err(Error::new("the rules", "none can be used")) } else { Ok(()) }
}

pub fn run(
    Args { ports, sources, check: only_checks, output, inspection, flags }: Args,
) -> Result<()> {
    netslice::cli::start_log(flags.quiet);
    let rules = sources.load()?;
    if only_checks {
        return check(&rules, flags.json);
    }
    let seat = match &ports[..] {
        [only] if only.device().or(only.tap()).is_some() => Seat::Watching,
        [_] => Seat::Offline,
        _ => Seat::Inline,
    };
    let detector = Detector::new(rules, sources, output, inspection.settings(seat))?;
    let finished = flags.run_graph(detector.ids.graph(&ports)?.service("ids", detector))?;
    finished.services::<Detector>().try_for_each(|(_, it)| flags.report(&finished, &it.report))
}
