//! The results of a run, added up over the sink's replicas.

use super::times::Times;
use super::{Distribution, Faults, Sink};
use serde::Serialize;
use std::{cmp::Reverse, fmt, net::SocketAddr};

const LISTED_FLOWS: usize = 4096;
const PRINTED_FLOWS: usize = 10;

/// What the sinks of all slices measured.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Report {
    /// Frames that carried the generator's stamp, and were intact.
    pub test_packets: u64,
    /// Frames with the stamp whose checksums or payload were wrong. Their numbers count as lost.
    pub corrupted: u64,
    /// Frames that a capture cut off within the stamp, so that they could not be measured.
    pub cut_short: u64,
    /// Loss, reordering and duplicates, over all flows.
    #[serde(flatten)]
    pub faults: Faults,
    /// How many flows were followed.
    pub flows: usize,
    /// Test packets of flows beyond the limit, whose order was not checked.
    pub untracked: u64,
    /// Test packets that were stamped later than they arrived: the two clocks disagree.
    pub from_the_future: u64,
    /// From the generator's stamp to arrival.
    pub latency_ns: Option<Distribution>,
    /// Between successive test packets of a slice.
    pub inter_arrival_ns: Option<Distribution>,
    /// Up to 4,096 flows, those with the most faults first.
    pub per_flow: Vec<FlowReport>,
}

/// What one flow showed.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct FlowReport {
    /// The sender, as its first packet arrived.
    pub source: SocketAddr,
    /// The receiver.
    pub destination: SocketAddr,
    /// Packets, with duplicates.
    pub received: u64,
    /// What the flow's sequence numbers show.
    #[serde(flatten)]
    pub faults: Faults,
}

impl Report {
    /// Adds up the sinks of a run.
    pub fn of<'a>(sinks: impl IntoIterator<Item = &'a Sink>) -> Self {
        let sinks: Vec<_> = sinks.into_iter().collect();
        let total = |count: fn(&Sink) -> u64| sinks.iter().copied().map(count).sum();
        let merged = |times: fn(&Sink) -> &Times| {
            let mut all = Times::new();
            for sink in &sinks {
                all.add(times(sink));
            }
            all.distribution()
        };
        let mut flows: Vec<_> = sinks
            .iter()
            .flat_map(|sink| &sink.flows)
            .map(|flow| (&flow.sequence, &flow.key))
            .collect();
        flows.sort_unstable_by_key(|(sequence, key)| (Reverse(sequence.faults.total()), **key));
        let mut faults = Faults::default();
        for (sequence, _) in &flows {
            faults.add(sequence.faults);
        }
        let listed = flows.iter().take(LISTED_FLOWS).map(|(sequence, key)| FlowReport {
            source: key.source(),
            destination: key.destination(),
            received: sequence.received,
            faults: sequence.faults,
        });
        Report {
            test_packets: total(|sink| sink.test_packets),
            corrupted: total(|sink| sink.corrupted),
            cut_short: total(|sink| sink.cut_short),
            faults,
            flows: flows.len(),
            untracked: total(|sink| sink.untracked),
            from_the_future: total(|sink| sink.from_the_future),
            latency_ns: merged(|sink| &sink.latency),
            inter_arrival_ns: merged(|sink| &sink.gaps),
            per_flow: listed.collect(),
        }
    }
}

impl fmt::Display for Faults {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            out,
            "lost {}, reordered {}, duplicates {}",
            self.lost, self.reordered, self.duplicates
        )
    }
}

impl fmt::Display for Report {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(out, "test packets {}, flows {}, {}", self.test_packets, self.flows, self.faults)?;
        for flow in self.per_flow.iter().take(PRINTED_FLOWS).filter(|flow| flow.faults.total() > 0)
        {
            writeln!(out, "  {} > {}: {}", flow.source, flow.destination, flow.faults)?;
        }
        if self.corrupted > 0 {
            writeln!(out, "corrupted {}: their checksums or payload were wrong", self.corrupted)?;
        }
        if self.cut_short > 0 {
            writeln!(
                out,
                "{} packets were captured without their whole stamp: raise the snap length",
                self.cut_short
            )?;
        }
        if self.untracked > 0 {
            writeln!(out, "{} packets were of flows beyond --max-flows", self.untracked)?;
        }
        if self.from_the_future > 0 {
            writeln!(
                out,
                "{} packets came before they were sent: synchronise the clocks",
                self.from_the_future
            )?;
        }
        for (name, times) in
            [("latency", &self.latency_ns), ("inter-arrival", &self.inter_arrival_ns)]
        {
            if let Some(times) = times {
                writeln!(out, "{name}: {times:#}")?;
            }
        }
        Ok(())
    }
}
