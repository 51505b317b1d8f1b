//! Putting the events of each traced frame together.

use super::{Event, Step};
use crate::Time;
use crate::graph::Layout;
use netslice_wire::header::Ethernet;
use netslice_wire::{Packet, protocol};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::time::Duration;

/// A frame's story is told this long after its end, in case copies of it are still under way.
const SETTLED: Duration = Duration::from_millis(100);
/// One that has no end is told after this long.
const GIVEN_UP: Duration = Duration::from_secs(3);
/// More than any frame has, unless it goes in circles.
const MAX_STEPS: usize = 1000;

/// What happened to one frame, and to the copies and segments made of it.
#[derive(Debug, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Story {
    pub number: u16,
    pub packet: String,
    pub steps: Vec<StoryStep>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct StoryStep {
    pub microseconds: f64,
    pub thread: String,
    pub event: String,
    /// What the frame has become, if it has changed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub packet: Option<String>,
}

#[derive(Default)]
pub struct Stories(BTreeMap<u16, Vec<(Event, String, Option<String>)>>);

impl Stories {
    pub fn add(&mut self, event: Event, thread: &str, bytes: &[u8]) {
        let packet = (!bytes.is_empty()).then(|| describe(bytes, event.record.missing as usize));
        let events = self.0.entry(event.number).or_default();
        if events.len() < MAX_STEPS {
            events.push((event, thread.into(), packet));
        }
    }

    /// Takes out the stories that are complete at `now`.
    pub fn tell(&mut self, now: Time, layout: &Layout, ports: &[String]) -> Vec<Story> {
        let mut told = Vec::new();
        self.0.retain(|&number, events| {
            events.sort_by_key(|(event, ..)| event.time);
            let Some(&(last, ..)) = events.last() else { return false };
            let ended = !matches!(last.step, Step::Edge(_));
            if now.since(last.time) < if ended { SETTLED } else { GIVEN_UP } {
                return true;
            }
            let start = events[0].0.time;
            let first = events[0].2.clone().unwrap_or_default();
            let mut seen = first.clone();
            let step = |(event, thread, packet): (Event, String, Option<String>)| StoryStep {
                microseconds: event.time.since(start).as_secs_f64() * 1e6,
                event: wording(event.step, layout, ports),
                packet: packet.filter(|now| *now != seen).inspect(|now| seen.clone_from(now)),
                thread,
            };
            let mut steps: Vec<_> = events.drain(..).map(step).collect();
            if let Some(StoryStep { microseconds, thread, .. }) = steps.last().filter(|_| !ended) {
                let microseconds = *microseconds;
                let thread = thread.clone();
                steps.push(StoryStep {
                    microseconds,
                    thread,
                    event: "still held".into(),
                    packet: None,
                });
            }
            told.push(Story { number, packet: first, steps });
            false
        });
        told
    }
}

pub fn wording(step: Step, layout: &Layout, ports: &[String]) -> String {
    let by = |stage: Option<usize>| {
        stage.map_or(String::new(), |node| format!(" by {}", layout.nodes[node].name))
    };
    match step {
        Step::Edge(edge) => layout.edges[edge].names.join(" -> "),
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
