//! `netslice ids`

mod output;
mod sources;

use netslice::cli::Flags;
use netslice::{Error, PortSpec, Result, units};
use netslice_apps::ids::{Ids, Rules, Seat, Settings};
use output::{Output, Scribe};
use sources::Sources;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

const LOOK: Duration = Duration::from_millis(100);
const WARNING_GAP: Duration = Duration::from_secs(10);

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

    #[command(flatten)]
    flags: Flags,
}

#[derive(serde::Serialize)]
struct Report {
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
        let (loaded, skipped) = (rules.loaded(), rules.skipped());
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

/// Reloads the rules on SIGHUP, and tells of lost alerts. Returns the counts of the rules in use.
fn attend(
    ids: &Ids,
    sources: &Sources,
    mut counts: [usize; 2],
    [reload, stopping]: [&AtomicBool; 2],
) -> [usize; 2] {
    let mut warned = (0, None::<Instant>);
    while !stopping.load(Relaxed) {
        if reload.swap(false, Relaxed) {
            match sources.load().and_then(|rules| ids.set_rules(&rules).map(|()| rules)) {
                Ok(rules) => {
                    counts = [rules.loaded(), rules.skipped().len()];
                    status!("reloaded the rules: {rules}");
                }
                Err(error) => status!("error: not reloaded: {error}"),
            }
        }
        if ids.alerts_lost() > warned.0 && warned.1.is_none_or(|time| time.elapsed() >= WARNING_GAP)
        {
            warned = (ids.alerts_lost(), Some(Instant::now()));
            status!("warning: the log is too slow, and {} alerts have been dropped", warned.0);
        }
        std::thread::park_timeout(LOOK);
    }
    counts
}

pub fn run(args: Args) -> Result<()> {
    let Args { ports, sources, flags, .. } = &args;
    let rules = sources.load()?;
    if args.check {
        return check(&rules, flags.json);
    }
    let mut settings = Settings::default();
    settings.seat = match &ports[..] {
        [only] if only.device().or(only.tap()).is_some() => Seat::Watching,
        [_] => Seat::Offline,
        _ => Seat::Inline,
    };
    (settings.format, settings.shows_payload) = (args.output.format(), args.payload);
    (settings.verifies_checksums, settings.finds_scans) =
        (args.verify_checksums, !args.no_port_scans);
    settings.max_flows = args.max_flows.map_or(settings.max_flows, |flows| flows as usize);
    settings.stream_memory =
        args.stream_memory.map_or(settings.stream_memory, |bytes| bytes as usize);
    let (ids, alerts) = Ids::new(&rules, settings)?;
    if !flags.quiet || !rules.skipped().is_empty() {
        status!("rules: {rules}");
    }
    let (counts, graph) = ([rules.loaded(), rules.skipped().len()], ids.graph(ports)?);
    drop(rules);
    let [reload, reopen, stopping] = [(); 3].map(|()| Arc::<AtomicBool>::default());
    for flag in [&reload, &reopen] {
        let registered = signal_hook::flag::register(signal_hook::consts::SIGHUP, Arc::clone(flag));
        registered.map_err(|error| Error::io("ids", "catch SIGHUP", &error))?;
    }
    let scribe = Scribe::open(&args.output)?;
    let (finished, written, [rules_loaded, rules_skipped]) = std::thread::scope(|scope| {
        let (signals, cpus) = ([&*reopen, &*stopping], flags.options.cpus.as_ref());
        let writing = scope.spawn(move || {
            let _ = cpus.map(|cpus| cpus.pin());
            scribe.run(&alerts, signals)
        });
        let attending = scope.spawn(|| attend(&ids, sources, counts, [&reload, &stopping]));
        let finished = flags.run_graph(graph);
        stopping.store(true, Relaxed);
        attending.thread().unpark();
        (finished, writing.join(), attending.join().unwrap_or(counts))
    });
    let (alerts_written, outcome) =
        written.map_err(|_| Error::new("ids", "the log's thread has failed"))?;
    flags.report(&finished?, &Report { rules_loaded, rules_skipped, alerts_written }).and(outcome)
}
