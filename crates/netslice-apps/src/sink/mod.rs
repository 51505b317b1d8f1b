//! The far end of the [generator](crate::generator): rate, loss, order and timing.

mod sequence;
mod times;

pub use sequence::Faults;
pub use times::Distribution;

use crate::common::stamp::Stamp;
use crate::generator::{DEFAULT_PORT, Generator, UdpPorts};
use hashbrown::HashMap;
use netslice::port::{Claim, Intake};
use netslice::wire::{FlowKey, Packet, checksum, protocol};
use netslice::{Batch, Context, Frame, Needs, Offloads, Stage, Time};
use sequence::Sequence;
use serde::Serialize;
use std::{cmp::Reverse, fmt, net::SocketAddr};
use times::Times;

/// A clock that is read once for a batch can be this far behind a packet of the batch.
const CLOCK_TOLERANCE: i64 = 1_000_000;
/// Ethernet, IPv4 and UDP, without tags or options.
const PLAIN_HEADERS: usize = 42;
const LISTED_FLOWS: usize = 4096;
const PRINTED_FLOWS: usize = 10;

/// Measures the generator's frames. It takes only test traffic from a device, and consumes all that it gets.
#[derive(Debug)]
pub struct Sink {
    ports: UdpPorts,
    max_flows: usize,
    /// In the order of their first packets.
    flows: Vec<Flow>,
    places: HashMap<u32, u32>,
    recent: usize,
    test_packets: u64,
    corrupted: u64,
    cut_short: u64,
    untracked: u64,
    from_the_future: u64,
    last_arrival: Option<Time>,
    latency: Times,
    gaps: Times,
    expected: Option<Expected>,
}

#[derive(Debug)]
struct Flow {
    stream: u32,
    sequence: Sequence,
    key: FlowKey,
}

/// One bit for each packet of a known run.
#[derive(Debug)]
struct Expected {
    run: u8,
    flows: u64,
    payload_lens: Vec<usize>,
    arrived: Vec<u64>,
    /// Packets that came for the first time, since this was last counted.
    fresh: u64,
}

impl Sink {
    /// A sink that takes UDP to `ports`, and follows up to `max_flows` flows. What is not for the host
    /// needs the generator's stamp, and may go to any port if `ports` is just [`DEFAULT_PORT`].
    pub fn new(ports: UdpPorts, max_flows: usize) -> Self {
        Sink {
            ports,
            max_flows: max_flows.min(Stamp::MAX_FLOWS as usize),
            flows: Vec::new(),
            places: HashMap::new(),
            recent: 0,
            test_packets: 0,
            corrupted: 0,
            cut_short: 0,
            untracked: 0,
            from_the_future: 0,
            last_arrival: None,
            latency: Times::new(),
            gaps: Times::new(),
            expected: None,
        }
    }

    /// The counter in which a sink that is [`expecting`](Self::expecting) counts distinct packets.
    #[doc(hidden)]
    pub const DISTINCT: &str = "distinct_test_packets";

    /// A sink for the traffic of `generator` alone, which notes each of its first `packets` for a
    /// [`Verdict`](crate::verdict::Verdict). That takes a bit for each, up to 2³² of them.
    pub fn expecting(generator: &Generator, packets: u64) -> Self {
        let traffic = generator.traffic();
        let flows = generator.flows() as u64;
        let ports =
            traffic.destination_ports.clone().unwrap_or(UdpPorts(DEFAULT_PORT..=DEFAULT_PORT));
        let arrived = vec![0; packets.saturating_add(flows).min(1 << 32).div_ceil(64) as usize];
        let expected = Some(Expected {
            run: traffic.run,
            flows,
            payload_lens: generator.payload_lens(),
            arrived,
            fresh: 0,
        });
        Sink { expected, ..Sink::new(ports, generator.flows()) }
    }

    /// How many intact test packets have arrived, with duplicates.
    pub(crate) fn test_packets(&self) -> u64 {
        self.test_packets
    }

    /// How many packets it could note.
    pub(crate) fn expected(&self) -> u64 {
        self.expected.as_ref().map_or(0, |expected| 64 * expected.arrived.len() as u64)
    }

    /// Which of the packets from `64 * word` on have arrived.
    pub(crate) fn arrivals(&self, word: u64) -> u64 {
        self.expected
            .as_ref()
            .and_then(|expected| expected.arrived.get(word as usize).copied())
            .unwrap_or(0)
    }

    #[inline(never)]
    fn look_up(&mut self, Stamp { stream, sequence, .. }: Stamp, frame: &Frame) {
        match (self.places.get(&stream), frame.packet()) {
            (Some(&place), _) => {
                self.recent = place as usize;
                self.flows[self.recent].sequence.record(sequence);
            }
            (None, Ok(packet)) if self.flows.len() < self.max_flows => {
                self.recent = self.flows.len();
                self.places.insert(stream, self.recent as u32);
                self.flows.push(Flow {
                    stream,
                    sequence: Sequence::new(sequence),
                    key: packet.flow(),
                });
            }
            _ => self.untracked += 1,
        }
    }

    /// Measures the first of `frames`, and those that continue its burst. Returns how many that is.
    #[inline]
    fn measure(&mut self, frames: &[Frame]) -> usize {
        let [frame, later @ ..] = frames else { return 0 };
        let Ok(packet) = frame.packet() else { return 1 };
        let Some(stamp) =
            Stamp::read(packet.payload()).filter(|_| packet.protocol() == protocol::UDP)
        else {
            return 1;
        };
        // The rest of a test packet is zeros anyway, so only a cut within the stamp loses anything.
        if packet.payload_offset() + Stamp::LEN + frame.zero_padding() > frame.len() {
            self.cut_short += 1;
            return 1;
        }
        // Its stamp may be what was damaged, so it counts for no flow.
        if !is_intact(&packet) {
            self.corrupted += 1;
            return 1;
        }
        if let Some(Expected { run, flows, payload_lens, arrived, fresh }) = &mut self.expected {
            if stamp.run() != *run {
                return 1;
            }
            if !packet.is_fragment() && !payload_lens.contains(&packet.payload().len()) {
                self.corrupted += 1;
                return 1;
            }
            let number = u64::from(stamp.sequence) * *flows + u64::from(stamp.flow());
            if let Some(word) = arrived.get_mut((number / 64) as usize) {
                *fresh += !*word >> (number % 64) & 1;
                *word |= 1 << (number % 64);
            }
        }
        let arrival = frame.timestamp();
        // A generator sends its flows in turn, so the one after the last is worth a look first.
        self.recent = if self.recent + 1 < self.flows.len() { self.recent + 1 } else { 0 };
        let mut more = 0;
        match self.flows.get_mut(self.recent).filter(|flow| flow.stream == stamp.stream) {
            Some(flow) => {
                flow.sequence.record(stamp.sequence);
                if self.expected.is_none() && packet.payload_offset() == PLAIN_HEADERS {
                    more = burst(frame, stamp, later);
                    flow.sequence.record_after(stamp.sequence, more);
                }
            }
            None => self.look_up(stamp, frame),
        }
        let count = 1 + u64::from(more);
        self.test_packets += count;
        match stamp.age(arrival) {
            age if age < -CLOCK_TOLERANCE => self.from_the_future += count,
            age => self.latency.record(age.max(0) as u64, count),
        }
        if let Some(last) = self.last_arrival.replace(arrival) {
            self.gaps.record(arrival.as_nanos().saturating_sub(last.as_nanos()), 1);
        }
        if more > 0 {
            self.gaps.record(0, more.into());
        }
        count as usize
    }
}

/// Whether a test packet's checksums hold, and all after its stamp is zero.
#[inline]
fn is_intact(packet: &Packet<&[u8]>) -> bool {
    packet.checksums_are_valid() && is_zero(&packet.payload()[Stamp::LEN..])
}

/// It has no early exit, so that it becomes vector instructions.
#[inline]
fn is_zero(bytes: &[u8]) -> bool {
    bytes.iter().fold(0, |bits, byte| bits | byte) == 0
}

/// How many of `later` are intact, are like the intact `first` in headers and times, and have the
/// numbers that follow.
#[inline]
fn burst(first: &Frame, mut stamp: Stamp, later: &[Frame]) -> u32 {
    // All but the UDP checksum.
    let headers = |frame: &Frame| {
        let words = frame.first_chunk::<{ PLAIN_HEADERS - 2 }>()?.as_chunks().0;
        Some(std::array::from_fn::<_, 5, _>(|index| u64::from_ne_bytes(words[index])))
    };
    let Some(known) = headers(first) else { return 0 };
    let differs =
        |other: [u64; 5]| (0..5).fold(0, |bits, index| bits | other[index] ^ known[index]);
    // Where only the number differs, a right checksum makes up for it.
    let balance = |frame: &Frame, sequence: u32| {
        let udp_checksum = u16::from_be_bytes([frame[PLAIN_HEADERS - 2], frame[PLAIN_HEADERS - 1]]);
        checksum::fold(u64::from(udp_checksum) + u64::from(sequence))
    };
    let right_balance = balance(first, stamp.sequence);
    let continues = |frame: &&Frame| {
        stamp.sequence = stamp.sequence.wrapping_add(1);
        frame.get(PLAIN_HEADERS..).and_then(Stamp::read) == Some(stamp)
            && (frame.len(), frame.timestamp()) == (first.len(), first.timestamp())
            && headers(frame).map(differs) == Some(0)
            && balance(frame, stamp.sequence) == right_balance
            && is_zero(&frame[PLAIN_HEADERS + Stamp::LEN..])
    };
    later.iter().take_while(continues).count() as u32
}

impl Stage for Sink {
    fn needs(&self) -> Needs {
        let ports = self.ports.0.clone();
        let of_host = Intake::only_claims().claim(Claim::udp(ports.clone()).to_host());
        // A device under test may translate ports. Sinks that were given ports keep to their own.
        let takes_any_port = self.expected.is_some() || ports == (DEFAULT_PORT..=DEFAULT_PORT);
        let transit_ports = if takes_any_port { 0..=u16::MAX } else { ports };
        let intake = Stamp::take_in_transit(of_host, transit_ports);
        Needs::new()
            .offloads(Offloads::Checksums)
            .intake(intake)
            .small_packets()
            .timestamps()
            .outputs(0..=0)
    }

    fn start(&mut self, _: &mut Context) {
        self.flows.reserve(self.max_flows);
        self.places.reserve(self.max_flows);
    }

    fn process(&mut self, batch: &mut Batch, cx: &mut Context) {
        let mut rest = &batch[..];
        while !rest.is_empty() {
            rest = &rest[self.measure(rest)..];
        }
        cx.consume_all(batch);
        if let Some(expected) = &mut self.expected {
            cx.count(Self::DISTINCT, std::mem::take(&mut expected.fresh));
        }
    }
}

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
    /// Over all flows.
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
    /// What its sequence numbers show.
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
            sinks.iter().for_each(|sink| all.add(times(sink)));
            all.distribution()
        };
        let mut flows: Vec<_> = sinks
            .iter()
            .flat_map(|sink| &sink.flows)
            .map(|flow| (&flow.sequence, &flow.key))
            .collect();
        flows.sort_unstable_by_key(|(sequence, key)| (Reverse(sequence.faults.total()), **key));
        let mut faults = Faults::default();
        flows.iter().for_each(|(sequence, _)| faults.add(sequence.faults));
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
            times.iter().try_for_each(|times| writeln!(out, "{name}: {times:#}"))?;
        }
        Ok(())
    }
}
