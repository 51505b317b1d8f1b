//! `netslice gen TX --sink RX`: both ends in one process, and a verdict on what lies between.

use netslice::cli::{self, Flags};
use netslice::slice::CpuSet;
use netslice::units::{self, Rate, si};
use netslice::{Error, Finished, Options, PortSpec, Result, Running};
use netslice_apps::generator::{Generator, Traffic};
use netslice_apps::sink::{Faults, Report, Sink};
use netslice_apps::verdict::{Search, TestEnd, Verdict};
use serde::Serialize;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, Instant};
use std::{fmt, slice};

// Exit codes.
const TOO_MANY_FAULTS: u8 = 3;
const TOO_SLOW: u8 = 4;
const INVALID: u8 = 5;

const DEFAULT_DURATION: Duration = Duration::from_secs(10);
const CARRIER_TIMEOUT: Duration = Duration::from_secs(15);
const POLL: Duration = Duration::from_millis(10);
/// The packet rate to assume without a count or a rate. Untouched pages of the record cost no memory.
const FASTEST: f64 = 200e6;

#[derive(clap::Args)]
#[group(id = "trial")]
#[command(next_help_heading = "Testing a device")]
pub struct Args {
    /// Also receive, on this port, and give a verdict; runs for 10s unless told otherwise
    #[arg(long, value_name = "PORT")]
    pub sink: Option<PortSpec>,

    /// Search for the highest rate without loss, up to --rate, in trials of --duration
    #[arg(long, requires = "sink")]
    search: bool,

    /// Exit with 3 if more is lost or corrupted, such as 0 or 0.1%; with --search, the loss to tolerate
    #[arg(long, value_name = "SHARE", requires = "sink", value_parser = units::fraction)]
    max_loss: Option<f64>,

    /// Exit with 3 if more arrives out of order, such as 0 or 0.1%
    #[arg(long, value_name = "SHARE", requires = "sink", value_parser = units::fraction)]
    max_reordered: Option<f64>,

    /// Exit with 3 if more arrives twice [default: 0 with any other limit or --search]
    #[arg(long, value_name = "SHARE", requires = "sink", value_parser = units::fraction)]
    max_duplicates: Option<f64>,

    /// Exit with 4 if the 99th percentile of latency is longer, such as 200us
    #[arg(long, value_name = "TIME", requires = "sink", value_parser = units::duration)]
    max_p99: Option<Duration>,

    /// Draw latency and inter-arrival times into this file
    #[arg(long, value_name = "FILE.svg", requires = "sink")]
    plot: Option<PathBuf>,

    /// How long to wait for missing packets after the last was sent
    #[arg(long, value_name = "TIME", default_value = "2s", value_parser = units::duration)]
    drain: Duration,
}

impl Args {
    /// Whether the exit code is to judge the device.
    fn has_limits(&self) -> bool {
        let shares = [self.max_loss, self.max_reordered, self.max_duplicates];
        self.search || self.max_p99.is_some() || shares.iter().any(Option::is_some)
    }

    /// Which limit on lost, repeated and reordered packets a trial has broken, if any.
    fn fault_in(&self, Results { report, verdict, .. }: &Results) -> Option<&'static str> {
        let exceeds = |count: u64, most: Option<f64>| {
            most.is_some_and(|most| count as f64 / verdict.offered.max(1) as f64 > most)
        };
        if exceeds(verdict.lost, self.max_loss.or(self.search.then_some(0.0))) {
            Some(match report.corrupted {
                0 => "too many packets were lost",
                _ => "too many packets were lost or corrupted",
            })
        } else if exceeds(
            verdict.duplicates,
            self.max_duplicates.or(self.has_limits().then_some(0.0)),
        ) {
            Some("too many packets arrived twice")
        } else if exceeds(report.faults.reordered, self.max_reordered) {
            Some("too many packets arrived out of order")
        } else {
            None
        }
    }
}

#[derive(Serialize)]
struct Results {
    #[serde(flatten)]
    report: Report,
    #[serde(flatten)]
    verdict: Verdict,
    #[serde(skip_serializing_if = "Option::is_none")]
    search: Option<SearchResult>,
}

/// The outcome of `--search`.
#[derive(Serialize)]
struct SearchResult {
    /// The highest rate that passed, if any did.
    rate: Option<f64>,
    unit: &'static str,
    /// Whether the rate above it was never shown to lose packets in the device.
    limited_by_tester: bool,
    trials: Vec<SearchStep>,
}

/// One trial of a search.
#[derive(Serialize)]
struct SearchStep {
    rate: f64,
    offered: u64,
    lost: u64,
    duplicates: u64,
    reordered: u64,
    valid: bool,
}

impl fmt::Display for Results {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}{}", self.report, self.verdict)?;
        match &self.search {
            Some(SearchResult { rate: Some(rate), unit, limited_by_tester, .. }) => {
                let more = if *limited_by_tester {
                    "; the device may take more than was offered"
                } else {
                    ""
                };
                writeln!(out, "the highest rate that passed is {}{more}", si(*rate, unit))
            }
            Some(_) => writeln!(out, "no rate passed"),
            None => Ok(()),
        }
    }
}

/// A generator and a sink, on the two sides of the device under test.
struct Tester<'a> {
    send_port: &'a PortSpec,
    receive_port: &'a PortSpec,
    /// For the sending end.
    flags: Flags,
    /// For the receiving end.
    receiving: Options,
    drain: Duration,
}

/// One run of the tester.
struct Trial {
    /// The sender's run, with the receiver's account and ports added.
    finished: Finished<Generator>,
    results: Results,
}

impl Tester<'_> {
    /// The most packets that a trial can send, which sizes the sink's record of arrivals.
    fn most_packets(&self, traffic: &Traffic) -> u64 {
        const SMALLEST_FRAME_BITS: f64 = 512.0;
        let seconds = self.flags.options.duration.map_or(0.0, |time| time.as_secs_f64() + 1.0);
        let packets_per_second = match traffic.rate {
            Some(Rate::Packets(rate)) => rate,
            Some(Rate::Bits(rate)) => rate / SMALLEST_FRAME_BITS,
            None => FASTEST,
        };
        traffic.count.unwrap_or((packets_per_second * seconds) as u64)
    }

    fn trial(&self, traffic: &Traffic) -> Result<Trial> {
        let generator = Generator::new(traffic.clone())?;
        let plan = generator.plan();
        let most = self.most_packets(traffic);
        let make_sink = move |_| Sink::expecting(&plan, most);
        let sink = netslice::start(slice::from_ref(self.receive_port), &self.receiving, make_sink)?;
        self.flags.describe(&sink);
        wait_for(&sink, CARRIER_TIMEOUT, |so_far| so_far.ports[0].carrier);
        let mut sent =
            self.flags.run(slice::from_ref(self.send_port), move |_| generator.clone())?;
        let all = sent.summary.account.sent;
        wait_for(&sink, self.drain, |so_far| {
            so_far.account.counters.get(Sink::DISTINCT).copied().unwrap_or(0) >= all
        });
        let mut received = sink.stop()?;
        received.summary.account.counters.remove(Sink::DISTINCT);

        let sender = TestEnd {
            replicas: sent.stages.iter().map(Generator::sent).collect(),
            account: &sent.summary.account,
        };
        let receiver = TestEnd {
            replicas: received.stages.iter().map(Sink::received).collect(),
            account: &received.summary.account,
        };
        let verdict = Verdict::of(&sender, &receiver);
        let mut report = Report::of(&received.stages);
        report.faults.lost = verdict.lost;
        // A flow's own count takes a very late duplicate for a reordered packet.
        let late = report.faults.reordered + report.faults.duplicates;
        report.faults.duplicates = verdict.duplicates;
        report.faults.reordered = late.saturating_sub(verdict.duplicates);
        sent.summary.account += &received.summary.account;
        sent.summary.ports.append(&mut received.summary.ports);
        sent.failure = sent.failure.or(received.failure);
        Ok(Trial { finished: sent, results: Results { report, verdict, search: None } })
    }

    /// The rate that an unpaced generator reaches.
    fn flood_rate(&self, traffic: &Traffic) -> Result<Rate> {
        let flood = self.trial(traffic)?.finished.summary;
        Ok(Rate::Packets((flood.account.sent as f64 / flood.seconds).max(1.0)))
    }

    /// Returns the best trial that passed, or else the last.
    fn search(&self, mut traffic: Traffic, limits: &Args) -> Result<Trial> {
        let ceiling = match traffic.rate {
            Some(rate) => rate,
            None => self.flood_rate(&traffic)?,
        };
        let (mut search, unit) = match ceiling {
            Rate::Packets(rate) => (Search::below(rate), "pps"),
            Rate::Bits(rate) => (Search::below(rate), "bit/s"),
        };
        let mut found =
            SearchResult { rate: None, unit, limited_by_tester: true, trials: Vec::new() };
        let mut kept: Option<Trial> = None;
        while let Some(rate) = search.next_rate() {
            // After a signal, one trial is still needed for the summary.
            if kept.is_some() && cli::interrupted() {
                break;
            }
            traffic.rate = Some(match ceiling {
                Rate::Packets(_) => Rate::Packets(rate),
                Rate::Bits(_) => Rate::Bits(rate),
            });
            traffic.run = traffic.run.wrapping_add(1);
            let trial = self.trial(&traffic)?;
            if let Some(failure) = trial.finished.failure {
                return Err(failure);
            }
            let Verdict { offered, lost, valid, .. } = trial.results.verdict;
            let Faults { duplicates, reordered, .. } = trial.results.report.faults;
            let passed = valid && limits.fault_in(&trial.results).is_none() && !cli::interrupted();
            status!(
                "{}: lost {lost} of {offered}, reordered {reordered}, duplicates {duplicates}{}",
                si(rate, unit),
                if valid { "" } else { ", invalid" }
            );
            found.trials.push(SearchStep { rate, offered, lost, duplicates, reordered, valid });
            if !passed {
                found.limited_by_tester = !valid;
            }
            if passed || search.best().is_none() {
                kept = Some(trial);
            }
            search.record(passed);
        }
        found.rate = search.best();
        let mut trial = kept.ok_or_else(|| Error::new("--search", "no trial was run"))?;
        trial.results.search = Some(found);
        Ok(trial)
    }
}

fn wait_for(sink: &Running<Sink>, most: Duration, condition: impl Fn(&netslice::Summary) -> bool) {
    let started = Instant::now();
    while started.elapsed() < most && sink.sample().is_some_and(|so_far| !condition(&so_far)) {
        std::thread::sleep(POLL);
    }
}

pub fn run(
    send_port: &PortSpec,
    receive_port: &PortSpec,
    traffic: Traffic,
    mut flags: Flags,
    args: &Args,
) -> Result<ExitCode> {
    crate::plot::check_beside(args.plot.as_deref(), &[send_port, receive_port])?;
    if traffic.count.is_none() {
        flags.options.duration.get_or_insert(DEFAULT_DURATION);
    }
    // Each end gets half of the CPUs.
    let cpus: Vec<_> =
        flags.options.cpus.clone().map_or_else(CpuSet::allowed, Ok)?.iter().collect();
    let sending = &cpus[..cpus.len().div_ceil(2)];
    let receiving = &cpus[cpus.len() / 2..];
    let mut options = flags.options.clone();
    options.cpus = Some(receiving.iter().copied().collect());
    options.slices = None;
    options.duration = None;
    flags.options.cpus = Some(sending.iter().copied().collect());
    let mut tester = Tester {
        send_port,
        receive_port,
        flags: flags.clone(),
        receiving: options,
        drain: args.drain,
    };
    tester.flags.quiet |= args.search;

    let Trial { finished, results } =
        if args.search { tester.search(traffic, args)? } else { tester.trial(&traffic)? };
    flags.report(&finished, &results)?;
    if let Some(path) = &args.plot {
        crate::plot::write(path, &results.report)?;
    }

    let p99 = results
        .report
        .latency_ns
        .as_ref()
        .map_or(Duration::MAX, |times| Duration::from_nanos(times.p99));
    let (code, why) = if !results.verdict.valid && args.has_limits() {
        (INVALID, "the run is invalid")
    } else if let Some(fault) = args.fault_in(&results) {
        (TOO_MANY_FAULTS, fault)
    } else if args.max_p99.is_some_and(|most| p99 > most) {
        (TOO_SLOW, "the latency is over --max-p99")
    } else {
        return Ok(ExitCode::SUCCESS);
    };
    status!("FAILED: {why}");
    Ok(code.into())
}
