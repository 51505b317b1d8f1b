//! The flags of a device test, and the limits that they set.

use crate::results::{Direction, Failure, Results};
use netslice::wire::Mac;
use netslice::{PortSpec, units};
use netslice_apps::generator::Size;
use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

// Exit codes.
pub const TOO_MANY_FAULTS: u8 = 3;
const TOO_SLOW: u8 = 4;
pub const INVALID: u8 = 5;

/// The flags that make `gen` a tester.
#[derive(clap::Args)]
#[group(id = "trial")]
#[command(about = None, long_about = None, next_help_heading = "Testing a device")]
pub struct TestSettings {
    /// Also receive, on this port, and give a verdict; runs for 10s unless told otherwise
    #[arg(long, value_name = "PORT")]
    pub sink: Option<PortSpec>,

    /// Send the same flows back from the sink's port too, at the same rate
    #[arg(long, requires = "sink")]
    pub(crate) both_ways: bool,

    /// Like --via, for the traffic that goes back
    #[arg(long, value_name = "IP", requires = "both_ways", conflicts_with = "sink_dst_mac")]
    pub(crate) sink_via: Option<IpAddr>,

    /// Like --dst-mac, for the traffic that goes back
    #[arg(long, value_name = "MAC", requires = "both_ways")]
    pub(crate) sink_dst_mac: Option<Mac>,

    /// Test each of these frame sizes, such as 64,512,1518,imix, and give a table
    #[arg(
        long,
        value_name = "LIST",
        value_delimiter = ',',
        requires = "sink",
        conflicts_with = "size"
    )]
    pub(crate) sizes: Vec<Size>,

    /// Search for the highest rate without loss, up to --rate, in trials of --duration
    #[arg(long, requires = "sink")]
    pub(crate) search: bool,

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

    /// Draw the verdict, the rates and the latency into this file
    #[arg(long, value_name = "FILE.svg", requires = "sink")]
    pub(crate) plot: Option<PathBuf>,

    /// How long to wait for missing packets after the last was sent
    #[arg(long, value_name = "TIME", default_value = "2s", value_parser = units::duration)]
    pub(crate) drain: Duration,
}

impl TestSettings {
    /// Whether the exit code is to judge the device.
    fn has_limits(&self) -> bool {
        let shares = [self.max_loss, self.max_reordered, self.max_duplicates];
        self.search || self.max_p99.is_some() || shares.iter().any(Option::is_some)
    }

    /// Which limit on lost, repeated and reordered packets a trial has broken, if any.
    pub(crate) fn fault_in(
        &self,
        Direction { report, verdict, .. }: &Direction,
    ) -> Option<&'static str> {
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

    /// Why a trial has failed, if it has.
    pub(crate) fn judge(&self, results: &Results) -> Option<Failure> {
        let is_slow = |way: &Direction| {
            let p99 = way.report.latency_ns.as_ref().map_or(u64::MAX, |times| times.p99);
            self.max_p99.is_some_and(|most| Duration::from_nanos(p99) > most)
        };
        let (exit_code, reason) = if !results.is_valid() && self.has_limits() {
            (INVALID, "the run is invalid")
        } else if let Some(fault) = results.directions().find_map(|way| self.fault_in(way)) {
            (TOO_MANY_FAULTS, fault)
        } else if results.directions().any(is_slow) {
            (TOO_SLOW, "the latency is over --max-p99")
        } else {
            return None;
        };
        Some(Failure { exit_code, reason })
    }
}
