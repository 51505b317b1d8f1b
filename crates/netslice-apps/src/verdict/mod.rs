//! Judging a device under test from a [generator](crate::generator) and a [sink](crate::sink)
//! that ran together.

mod search;

pub use search::Search;

use crate::generator::Generator;
use crate::sink::Sink;
use netslice::Account;
use serde::Serialize;
use std::{collections::BTreeMap, fmt, time::Duration};

/// The share of a run by which the generator may end late, and a floor for very short runs.
const LATENESS: (f64, Duration) = (0.01, Duration::from_millis(2));
const LISTED_BURSTS: usize = 1000;
const PRINTED_BURSTS: usize = 10;

/// Packets that were lost one after another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Burst {
    /// The number of the first. Packets count from zero, through the flows in turn.
    pub first: u64,
    /// How many.
    pub count: u64,
}

/// What became of the packets of one run.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Verdict {
    /// Packets that the generator made.
    pub offered: u64,
    /// Those of them that arrived intact at least once.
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
    /// Why they do not.
    pub invalid_because: Vec<String>,
}

impl Verdict {
    /// The sinks must have been made with [`Sink::expecting`]. Each side comes with its account.
    pub fn of(
        (generators, sent): (&[Generator], &Account),
        (sinks, received): (&[Sink], &Account),
    ) -> Self {
        let mut verdict =
            Verdict { offered: generators.iter().map(Generator::made).sum(), ..Verdict::default() };
        let end = generators.iter().map(Generator::end_of_numbers).max().unwrap_or(0);
        let mut open: Option<Burst> = None;
        for word in 0..end.div_ceil(64) {
            let arrived = sinks.iter().fold(0, |arrived, sink| arrived | sink.arrivals(word));
            let absent =
                (0..if arrived == u64::MAX { 0 } else { 64 }).filter(|bit| arrived >> bit & 1 == 0);
            for number in absent
                .map(|bit| 64 * word + bit)
                .filter(|&n| generators.iter().any(|one| one.has_made(n)))
            {
                match &mut open {
                    Some(burst) if burst.first + burst.count == number => burst.count += 1,
                    _ => open
                        .replace(Burst { first: number, count: 1 })
                        .into_iter()
                        .for_each(|burst| verdict.add(burst)),
                }
            }
        }
        open.into_iter().for_each(|burst| verdict.add(burst));
        verdict.delivered = verdict.offered - verdict.lost;
        let arrivals: u64 = sinks.iter().map(Sink::test_packets).sum();
        verdict.duplicates = arrivals.saturating_sub(verdict.delivered);
        verdict.loss = verdict.lost as f64 / verdict.offered.max(1) as f64;

        let late = generators
            .iter()
            .filter_map(Generator::lateness)
            .find(|&(late, span)| late > span.mul_f64(LATENESS.0).max(LATENESS.1));
        let refused = sent.total_dropped();
        let missed = received.missed + received.total_dropped();
        let faults = [
            (verdict.offered == 0).then(|| "nothing was sent".into()),
            late.map(|(late, span)| {
                format!("the generator missed its rate: it was {late:.1?} behind after {span:.1?}")
            }),
            (refused > 0).then(|| format!("our own sender lost {refused} packets")),
            (missed > 0).then(|| format!("our own receiver lost {missed} packets")),
            sinks
                .iter()
                .any(|sink| sink.expected() < end)
                .then(|| "more packets were sent than can be followed".into()),
        ];
        verdict.invalid_because = faults.into_iter().flatten().collect();
        verdict.valid = verdict.invalid_because.is_empty();
        verdict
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
