//! Judging a device under test from a [generator](crate::generator) and a [sink](crate::sink)
//! that ran together.

mod search;

pub use search::Search;

use crate::common::schedule::Lateness;
use crate::common::test_traffic::{Received, Sent};
use netslice::Account;
use serde::Serialize;
use std::{collections::BTreeMap, fmt, time::Duration};

/// The share of a run by which the generator may end late.
const MAX_LATENESS_SHARE: f64 = 0.01;
/// The lateness that even a very short run may have.
const LATENESS_FLOOR: Duration = Duration::from_millis(2);
const LISTED_BURSTS: usize = 1000;
const PRINTED_BURSTS: usize = 10;

/// Packets that were lost one after another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Burst {
    /// The number of the first packet. Packets count from zero, through the flows in turn.
    pub first: u64,
    /// How many packets were lost.
    pub count: u64,
}

/// What became of the packets of one run.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Verdict {
    /// Packets that the generator made.
    pub offered: u64,
    /// Packets that arrived intact at least once.
    pub delivered: u64,
    /// The rest, at the start and the end of the run too. In JSON it stands in the sink's report.
    #[serde(skip)]
    pub lost: u64,
    /// Arrivals after a packet's first, however late. In JSON it stands in the sink's report.
    #[serde(skip)]
    pub duplicates: u64,
    /// `lost` as a share of `offered`.
    pub loss: f64,
    /// How many bursts of loss there were.
    pub bursts: u64,
    /// How many bursts had each length.
    pub burst_lengths: BTreeMap<u64, u64>,
    /// The first 1,000 bursts.
    pub lost_ranges: Vec<Burst>,
    /// Whether the figures speak of the device, and not of the tester.
    pub valid: bool,
    /// Why the run is not valid.
    pub invalid_because: Vec<String>,
}

/// The replicas at one end of a trial, and their packet account.
pub struct TestEnd<'a, Record> {
    /// What each replica has sent or received.
    pub replicas: Vec<Record>,
    /// The account of that end's run.
    pub account: &'a Account,
}

/// A number above those of all packets that were sent.
fn end_of_run(sent: &[Sent]) -> u64 {
    sent.iter().map(Sent::end).max().unwrap_or(0)
}

/// Why a run says more about the tester than about the device.
fn faults_of_tester(sender: &TestEnd<Sent>, receiver: &TestEnd<Received>) -> Vec<String> {
    let mut faults = Vec::new();
    if sender.replicas.iter().all(|sent| sent.packets() == 0) {
        faults.push("nothing was sent".into());
    }
    let mut lateness = sender.replicas.iter().filter_map(|sent| sent.lateness);
    let is_too_late = |late: &Lateness| {
        late.behind > late.elapsed.mul_f64(MAX_LATENESS_SHARE).max(LATENESS_FLOOR)
    };
    if let Some(Lateness { behind, elapsed }) = lateness.find(is_too_late) {
        faults.push(format!(
            "the generator missed its rate: it was {behind:.1?} behind after {elapsed:.1?}"
        ));
    }
    let refused = sender.account.total_dropped();
    if refused > 0 {
        faults.push(format!("our own sender lost {refused} packets"));
    }
    let missed = receiver.account.missed + receiver.account.total_dropped();
    if missed > 0 {
        faults.push(format!("our own receiver lost {missed} packets"));
    }
    let end = end_of_run(&sender.replicas);
    if receiver.replicas.iter().any(|received| 64 * (received.bitmap.len() as u64) < end) {
        faults.push("more packets were sent than can be followed".into());
    }
    faults
}

impl Verdict {
    /// Compares what a generator has sent with what a sink that expected it has received.
    pub fn of(sender: &TestEnd<Sent>, receiver: &TestEnd<Received>) -> Self {
        let offered = sender.replicas.iter().map(Sent::packets).sum();
        let mut verdict = Verdict { offered, ..Verdict::default() };
        verdict.find_losses(&sender.replicas, &receiver.replicas);
        verdict.delivered = offered - verdict.lost;
        let arrivals: u64 = receiver.replicas.iter().map(|received| received.test_packets).sum();
        verdict.duplicates = arrivals.saturating_sub(verdict.delivered);
        verdict.loss = verdict.lost as f64 / offered.max(1) as f64;
        verdict.invalid_because = faults_of_tester(sender, receiver);
        verdict.valid = verdict.invalid_because.is_empty();
        verdict
    }

    /// Adds each burst of packets that were sent and that no replica has received.
    fn find_losses(&mut self, sent: &[Sent], received: &[Received]) {
        let mut open: Option<Burst> = None;
        for word in 0..end_of_run(sent).div_ceil(64) {
            let words = received.iter().filter_map(|replica| replica.bitmap.get(word as usize));
            let arrived = words.fold(0, |all, bits| all | bits);
            if arrived == u64::MAX {
                continue;
            }
            for bit in (0..64).filter(|bit| (arrived >> bit) & 1 == 0) {
                let number = 64 * word + bit;
                if !sent.iter().any(|replica| replica.includes(number)) {
                    continue;
                }
                if let Some(burst) = &mut open
                    && burst.first + burst.count == number
                {
                    burst.count += 1;
                } else if let Some(ended) = open.replace(Burst { first: number, count: 1 }) {
                    self.add(ended);
                }
            }
        }
        if let Some(last) = open {
            self.add(last);
        }
    }

    fn add(&mut self, burst: Burst) {
        self.lost += burst.count;
        self.bursts += 1;
        *self.burst_lengths.entry(burst.count).or_default() += 1;
        if self.lost_ranges.len() < LISTED_BURSTS {
            self.lost_ranges.push(burst);
        }
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Verdict { offered, delivered, lost, bursts, .. } = self;
        writeln!(
            out,
            "offered {offered}, delivered {delivered}, lost {lost} ({:.4}%)",
            100.0 * self.loss
        )?;
        if let Some((longest, _)) = self.burst_lengths.last_key_value() {
            let range = |burst: &Burst| match burst.count {
                1 => burst.first.to_string(),
                count => format!("{}-{}", burst.first, burst.first + count - 1),
            };
            let ranges: Vec<_> = self.lost_ranges.iter().take(PRINTED_BURSTS).map(range).collect();
            let more = if *bursts > PRINTED_BURSTS as u64 { ", …" } else { "" };
            writeln!(
                out,
                "bursts {bursts}, the longest of {longest}: {}{more}",
                ranges.join(", ")
            )?;
        }
        self.invalid_because.iter().try_for_each(|reason| writeln!(out, "INVALID: {reason}"))
    }
}
