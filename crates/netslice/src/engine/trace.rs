//! Putting the probes' events together into the trace of each frame.

use crate::Time;
use crate::frame::probe::{Event, Step};
use crate::graph::CompiledGraph;
use netslice_wire::header::Ethernet;
use netslice_wire::{Packet, protocol};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::time::Duration;

/// A trace is complete this long after its frame has ended, in case copies of it are still under way.
const SETTLE_TIME: Duration = Duration::from_millis(100);
/// The trace of a frame that a stage holds is given out after this long.
const HELD_TIMEOUT: Duration = Duration::from_secs(3);
/// More than any frame has, unless it goes round a cycle.
const MAX_STEPS: usize = 1000;

/// What happened to one frame, and to the copies and segments made of it.
#[derive(Debug, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct PacketTrace {
    pub number: u16,
    pub packet: String,
    pub steps: Vec<TraceStep>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct TraceStep {
    pub microseconds: f64,
    pub thread: String,
    pub event: String,
    /// What the frame has become, if it has changed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub packet: Option<String>,
}

struct Observation {
    event: Event,
    thread: String,
    packet: Option<String>,
}

/// The traces that are not complete yet, by the number of their frame.
#[derive(Default)]
pub struct TraceAssembler(BTreeMap<u16, Vec<Observation>>);

impl TraceAssembler {
    pub fn add(&mut self, event: Event, thread: &str, bytes: &[u8]) {
        let packet = (!bytes.is_empty()).then(|| describe(bytes, event.record.missing as usize));
        let observations = self.0.entry(event.number).or_default();
        if observations.len() < MAX_STEPS {
            observations.push(Observation { event, thread: thread.into(), packet });
        }
    }

    /// Takes out the traces that are complete at `now`.
    pub fn take_complete(
        &mut self,
        now: Time,
        graph: &CompiledGraph,
        ports: &[String],
    ) -> Vec<PacketTrace> {
        let mut complete = Vec::new();
        self.0.retain(|&number, observations| {
            observations.sort_by_key(|observation| observation.event.time);
            let Some(Observation { event: last, .. }) = observations.last() else { return false };
            let is_held = matches!(last.step, Step::Edge(_));
            let timeout = if is_held { HELD_TIMEOUT } else { SETTLE_TIME };
            if now.since(last.time) < timeout {
                return true;
            }
            complete.push(assemble(number, observations, is_held, graph, ports));
            false
        });
        complete
    }
}

/// `observations` must be in order, and not empty.
fn assemble(
    number: u16,
    observations: &[Observation],
    is_held: bool,
    graph: &CompiledGraph,
    ports: &[String],
) -> PacketTrace {
    let start = observations[0].event.time;
    let original = observations[0].packet.clone().unwrap_or_default();
    let mut current = &original;
    let mut steps = Vec::new();
    for Observation { event, thread, packet } in observations {
        let changed = packet.as_ref().filter(|&packet| packet != current);
        current = changed.unwrap_or(current);
        steps.push(TraceStep {
            microseconds: event.time.since(start).as_secs_f64() * 1e6,
            thread: thread.clone(),
            event: describe_step(event.step, graph, ports),
            packet: changed.cloned(),
        });
    }
    if is_held && let Some(last) = steps.last() {
        steps.push(TraceStep {
            microseconds: last.microseconds,
            thread: last.thread.clone(),
            event: "still held".into(),
            packet: None,
        });
    }
    PacketTrace { number, packet: original, steps }
}

pub fn describe_step(step: Step, graph: &CompiledGraph, ports: &[String]) -> String {
    let by = |stage: Option<usize>| {
        stage.map_or(String::new(), |node| format!(" by {}", graph.nodes[node].name))
    };
    match step {
        Step::Edge(edge) => graph.edges[edge].names.join(" -> "),
        Step::Dropped(stage, reason) => format!("dropped{}: {reason}", by(stage)),
        Step::Consumed(stage) => format!("consumed{}", by(stage)),
        Step::Sent(port) => format!("sent on {}", ports[port]),
    }
}

fn describe(headers: &[u8], missing: usize) -> String {
    let mut frame = headers.to_vec();
    frame.resize(headers.len() + missing.min(1 << 18), 0);
    let what = match (Packet::parse(&frame[..]), Ethernet::view(&frame)) {
        (Ok(packet), _) => {
            let name = match packet.protocol() {
                protocol::TCP => "TCP".into(),
                protocol::UDP => "UDP".into(),
                protocol::ICMP | protocol::ICMPV6 => "ICMP".into(),
                other => format!("protocol {other}"),
            };
            let ends = match packet.ports() {
                Some(_) => format!("{} > {}", packet.flow().source(), packet.flow().destination()),
                None => format!("{} > {}", packet.source(), packet.destination()),
            };
            format!("{name} {ends}, TTL {}", packet.ttl())
        }
        (_, Some(link)) => {
            format!("{} > {}, type {:#06x}", link.source(), link.destination(), link.ether_type())
        }
        _ => "a runt".into(),
    };
    format!("{what}, {} bytes", headers.len() + missing)
}
