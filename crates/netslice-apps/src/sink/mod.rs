//! The far end of the [generator](crate::generator): rate, loss, order and timing.

mod report;
mod sequence;
mod settings;
mod times;

pub use report::{FlowReport, Report};
pub use sequence::Faults;
pub use settings::Settings;
pub use times::Distribution;

use crate::common::ranges::UdpPorts;
use crate::common::test_traffic::{DEFAULT_PORT, Received, RunPlan, Stamp, ports_or_default};
use hashbrown::HashMap;
use netslice::graph::Registry;
use netslice::port::{Claim, Intake};
use netslice::wire::{FlowKey, Packet, checksum};
use netslice::{Batch, Context, Frame, Needs, Offloads, Stage, Time};
use sequence::Sequence;
use times::Times;

/// A clock that is read once for a batch can be this many nanoseconds behind one of its packets.
const CLOCK_TOLERANCE: i64 = 1_000_000;
/// Ethernet, IPv4 and UDP, without tags or options.
const PLAIN_HEADERS: usize = 42;

/// Measures the generator's frames. It takes only test traffic from a device, and consumes all that it gets.
#[derive(Debug)]
pub struct Sink {
    ports: UdpPorts,
    max_flows: usize,
    /// In the order of their first packets.
    flows: Vec<Flow>,
    /// The index in `flows` of each stamp's `stream`.
    flow_index: HashMap<u32, u32>,
    /// The index of the last packet's flow.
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

/// The record of a planned run.
#[derive(Debug)]
struct Expected {
    plan: RunPlan,
    /// A bit for each packet.
    arrived: Vec<u64>,
    /// How many have come for the first time.
    distinct: u64,
}

impl Sink {
    /// A sink that takes UDP to `ports`, and follows up to `max_flows` flows. What is not for the host
    /// needs the generator's stamp, and may go to any port if `ports` is just [`DEFAULT_PORT`].
    pub fn new(ports: UdpPorts, max_flows: usize) -> Self {
        Sink {
            ports,
            max_flows: max_flows.min(Stamp::MAX_FLOWS as usize),
            flows: Vec::new(),
            flow_index: HashMap::new(),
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

    /// A sink as flags or a graph's keys describe it.
    pub fn from_settings(settings: &Settings) -> Self {
        Sink::new(ports_or_default(settings.dst_port.clone()), settings.max_flows)
    }

    /// A sink for one planned run, which records the arrival of each of its first `packets` for a
    /// verdict. That takes a bit for each, up to 2³² of them.
    #[doc(hidden)]
    pub fn expecting(plan: &RunPlan, packets: u64) -> Self {
        let flows = u64::from(plan.flows);
        let arrived = vec![0; packets.saturating_add(flows).min(1 << 32).div_ceil(64) as usize];
        let expected = Some(Expected { plan: plan.clone(), arrived, distinct: 0 });
        Sink { expected, ..Sink::new(plan.ports.clone(), plan.flows as usize) }
    }

    /// What this replica has received of the run that it is [`expecting`](Self::expecting).
    #[doc(hidden)]
    pub fn received(&self) -> Received<'_> {
        let bitmap = self.expected.as_ref().map_or(&[][..], |expected| &expected.arrived);
        Received { test_packets: self.test_packets, bitmap }
    }

    /// How many of the expected packets have arrived at least once.
    #[doc(hidden)]
    pub fn distinct(&self) -> u64 {
        self.expected.as_ref().map_or(0, |expected| expected.distinct)
    }

    /// Finds or adds the flow of a test packet, and records the packet in it.
    #[inline(never)]
    fn look_up(&mut self, Stamp { stream, sequence, .. }: Stamp, frame: &Frame) {
        match (self.flow_index.get(&stream), frame.packet()) {
            (Some(&index), _) => {
                self.recent = index as usize;
                self.flows[self.recent].sequence.record(sequence);
            }
            (None, Ok(packet)) if self.flows.len() < self.max_flows => {
                self.recent = self.flows.len();
                self.flow_index.insert(stream, self.recent as u32);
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
        let Some(stamp) = Stamp::read(packet.payload()) else { return 1 };
        if packet.ports().is_none() {
            return 1;
        }
        // The rest of a test packet is zeros anyway, so only a cut within the stamp loses anything.
        if packet.payload_offset() + Stamp::LEN + frame.zero_padding() > frame.len() {
            self.cut_short += 1;
            return 1;
        }
        // The stamp itself may be damaged, so the packet counts for no flow.
        if !is_intact(&packet) {
            self.corrupted += 1;
            return 1;
        }
        if let Some(Expected { plan, arrived, distinct }) = &mut self.expected {
            if stamp.run() != plan.run {
                return 1;
            }
            if !packet.is_fragment()
                && plan.payload_lens.binary_search(&packet.payload().len()).is_err()
            {
                self.corrupted += 1;
                return 1;
            }
            let number =
                u64::from(stamp.sequence) * u64::from(plan.flows) + u64::from(stamp.flow());
            if let Some(word) = arrived.get_mut((number / 64) as usize) {
                *distinct += (!*word >> (number % 64)) & 1;
                *word |= 1 << (number % 64);
            }
        }
        let arrival = frame.timestamp();
        // A generator sends its flows in turn, so the next flow is tried before the hash table.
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

/// The loop has no early exit, so that the compiler vectorises it.
#[inline]
fn is_zero(bytes: &[u8]) -> bool {
    bytes.iter().fold(0, |bits, byte| bits | byte) == 0
}

/// The fast path for one flow: how many of `later` continue the intact packet `first`. They must
/// have the same headers and times, the next sequence numbers, and right checksums.
#[inline]
fn burst(first: &Frame, mut stamp: Stamp, later: &[Frame]) -> u32 {
    // The headers are compared without the UDP checksum.
    let headers = |frame: &Frame| {
        let words = frame.first_chunk::<{ PLAIN_HEADERS - 2 }>()?.as_chunks().0;
        Some(std::array::from_fn::<_, 5, _>(|index| u64::from_ne_bytes(words[index])))
    };
    let Some(known) = headers(first) else { return 0 };
    let differs =
        |other: [u64; 5]| (0..5).fold(0, |bits, index| bits | (other[index] ^ known[index]));
    // If only the sequence number differs, its sum with a right UDP checksum stays the same.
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
        let plan = self.expected.as_ref().map(|expected| &expected.plan);
        let claim = match plan.and_then(|plan| plan.only_to) {
            Some(address) => Claim::udp(ports.clone()).to(&[address.into()]),
            None => Claim::udp(ports.clone()).to_host(),
        };
        // A device under test may translate ports. Sinks that were given ports keep to their own.
        let takes_any_port = self.expected.is_some() || ports == (DEFAULT_PORT..=DEFAULT_PORT);
        let transit_ports = if takes_any_port { 0..=u16::MAX } else { ports };
        let mut intake = Stamp::take_in_transit(Intake::only_claims().claim(claim), transit_ports);
        if plan.is_some_and(|plan| plan.has_tcp) {
            intake = Stamp::take_tcp_in_transit(intake);
        }
        Needs::new()
            .offloads(Offloads::Checksums)
            .intake(intake)
            .small_packets()
            .timestamps()
            .outputs(0..=0)
    }

    fn start(&mut self, _: &mut Context) {
        self.flows.reserve(self.max_flows);
        self.flow_index.reserve(self.max_flows);
    }

    fn process(&mut self, batch: &mut Batch, cx: &mut Context) {
        let mut rest = &batch[..];
        while !rest.is_empty() {
            rest = &rest[self.measure(rest)..];
        }
        cx.consume_all(batch);
    }
}

/// Adds the type `sink` for graph files.
pub(crate) fn register(registry: Registry) -> Registry {
    registry.stage("sink", |keys| {
        let settings: Settings = keys.parse()?;
        Ok(move |_| Sink::from_settings(&settings))
    })
}
