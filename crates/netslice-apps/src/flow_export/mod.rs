//! A flow meter, which exports a record for each flow in IPFIX.

mod exporter;
mod ipfix;
mod meter;
mod settings;

pub use settings::Settings;

use crate::common::tool::Tool;
use exporter::Exporter;
use ipfix::{EndReason, Record};
use meter::{Counts, measure};
use netslice::port::Intake;
use netslice::wire::FlowKey;
use netslice::wire::header::Tcp;
use netslice::{Batch, Bucket, Buckets, Context, Error, FlowLimit, FlowTable, Frame, Needs};
use netslice::{Offloads, PortSpec, Replication, Result, Stage, Status, Time, graph};
use std::time::Duration;

/// A connection that has sent FIN or RST is kept this long, for its last packets.
const CLOSING_TIMEOUT: Duration = Duration::from_secs(2);
/// At the end of a run, packets are metered for this long, since the RX rings may still have some.
const LAST_PACKETS_TIME: Duration = Duration::from_millis(200);
/// The end of a run waits this long for an output that takes nothing.
const STALL_TIMEOUT: Duration = Duration::from_secs(2);
/// Packets from several queues or devices are out of order by less than this.
const MAX_DISORDER: Duration = Duration::from_secs(2);
/// How long health stays degraded after a packet could not be metered.
const DEGRADED_FOR: Duration = Duration::from_secs(30);

/// Meters what it receives, and sends IPFIX on its last output. Clone it for each replica.
pub struct FlowExport {
    settings: Settings,
    /// Whether it passes the frames on between sides 0 and 1, and does not just watch.
    is_inline: bool,
    limit: FlowLimit,
    replica: Option<Replica>,
}

/// The state of a replica that has started.
struct Replica {
    flows: FlowTable<FlowKey, Counts>,
    exporter: Exporter,
    /// The latest timestamp of any packet, and when that was received. A file's times lie in the past.
    latest: (Time, Time),
    /// The packets of the current batch.
    measured: Vec<(Bucket, FlowKey, Counts)>,
    last_overflow: Option<Time>,
    phase: Phase,
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Running,
    /// The run was asked to end at this time.
    Stopping(Time),
    /// The last records have been leaving since this time, and packets are no longer metered.
    Flushing(Time),
    Flushed,
}

impl Clone for FlowExport {
    fn clone(&self) -> Self {
        FlowExport {
            settings: self.settings.clone(),
            limit: self.limit.clone(),
            replica: None,
            ..*self
        }
    }
}

impl FlowExport {
    /// A meter that watches copies of a port's traffic, in both directions.
    pub fn new(settings: Settings) -> Result<Self> {
        settings.check()?;
        let limit = FlowLimit::new(settings.max_flows);
        Ok(FlowExport { settings, is_inline: false, limit, replica: None })
    }

    /// Makes it a bump in the wire between sides 0 and 1, whose output 2 is for the records.
    #[must_use]
    pub fn inline(self) -> Self {
        FlowExport { is_inline: true, ..self }
    }
}

/// The key by which replicas share the flows. It keeps fragments with the rest of their flow.
#[inline]
fn hosts_hash(flow: FlowKey) -> u32 {
    flow.hosts().symmetric_hash()
}

impl Replica {
    /// The time of the traffic, which goes on while none comes.
    fn clock(&self, cx: &Context) -> Time {
        let (timestamp, received) = self.latest;
        timestamp + cx.now().since(received)
    }

    fn meter(&mut self, batch: &[Frame], settings: &Settings, cx: &mut Context) {
        let device = cx.source(cx.input()).and_then(|port| port.device).unwrap_or(0);
        let mut measured = std::mem::take(&mut self.measured);
        let found = batch.iter().filter_map(|frame| measure(frame, device));
        measured.extend(found.map(|(flow, counts)| (Bucket::of(hosts_hash(flow)), flow, counts)));
        cx.count("not_ip", (batch.len() - measured.len()) as u64);
        // Time goes back after a wrong timestamp, in captures that were joined, and when a clock is set.
        if batch.last().is_some_and(|last| {
            self.latest.0.since(last.timestamp()) > settings.idle_timeout.max(MAX_DISORDER)
        }) {
            self.end_flows();
            self.latest.0 = Time::default();
        }
        if let Some(last) = batch.last() {
            self.latest = (last.timestamp().max(self.latest.0), cx.now());
        }
        measured.iter().for_each(|(bucket, flow, _)| self.flows.prefetch(*bucket, flow));
        for (bucket, flow, counts) in measured.drain(..) {
            self.add(bucket, flow, counts, settings, cx);
        }
        self.measured = measured;
    }

    #[inline]
    fn add(
        &mut self,
        bucket: Bucket,
        flow: FlowKey,
        more: Counts,
        settings: &Settings,
        cx: &mut Context,
    ) {
        let can_export = self.exporter.room() > self.flows.len();
        let nothing = || Counts { packets: 0, bytes: 0, ..more };
        let Some(counts) = self.flows.get_or_insert(bucket, flow, more.last, nothing) else {
            if can_export {
                return self.exporter.add(Record {
                    flow,
                    counts: more,
                    reason: EndReason::LackOfResources,
                });
            }
            self.last_overflow = Some(cx.now());
            return cx.count("unmetered_packets", more.packets);
        };
        if more.last.since(counts.first) >= settings.active_timeout
            && counts.packets > 0
            && can_export
        {
            let counts = std::mem::replace(counts, nothing());
            self.exporter.add(Record { flow, counts, reason: EndReason::ActiveTimeout });
        }
        counts.add(&more);
        if is_closing(&more) {
            self.flows.set_timeout(bucket, &flow, CLOSING_TIMEOUT.min(settings.idle_timeout));
        }
    }

    /// Ends the flows that are idle, sends what is due, and sets the timer.
    fn poll(&mut self, cx: &mut Context) {
        let clock = self.clock(cx);
        // A flow for whose record there is no room yet stays in the table.
        if self.exporter.room() >= self.flows.len() {
            let next = self.flows.expire(clock, |flow, counts| {
                let reason =
                    if is_closing(&counts) { EndReason::EndOfFlow } else { EndReason::IdleTimeout };
                self.exporter.add(Record { flow, counts, reason });
            });
            cx.wake_at(cx.now() + next.since(clock));
        }
        self.exporter.poll(clock, cx);
        // A file can wait for the collector.
        if cx.source(0).is_some_and(|port| port.time_source.as_deref() == Some("file")) {
            cx.set_paused(0, self.exporter.room() < self.flows.len() + Exporter::RESERVE / 2);
        }
    }

    /// Ends as many flows as there is room for the records of.
    fn end_flows(&mut self) {
        let room = self.exporter.room();
        for (flow, counts) in self.flows.drain().take(room) {
            self.exporter.add(Record { flow, counts, reason: EndReason::ForcedEnd });
        }
    }
}

fn is_closing(counts: &Counts) -> bool {
    counts.tcp_flags & (Tcp::FIN | Tcp::RST) != 0
}

impl Stage for FlowExport {
    fn needs(&self) -> Needs {
        let key = |frame: &mut Frame| measure(frame, 0).map_or(0, |(flow, _)| hosts_hash(flow));
        let needs =
            Needs::new().offloads(Offloads::SuperFrames).replication(Replication::ByFlow(key));
        if self.is_inline {
            return needs.bump_in_the_wire().inputs(2..=2).outputs(3..=3);
        }
        let copies = Intake::copies().direction(None).of_any_link_type();
        needs.intake(copies).timestamps().unhurried().inputs(1..=2).outputs(1..=2)
    }

    fn check(&self, outputs: &[Option<&PortSpec>]) -> Result<()> {
        match outputs.last() {
            Some(Some(port)) if port.device().is_some() && !port.is_udp_socket() => {
                Err(not_a_socket(port))
            }
            _ => Ok(()),
        }
    }

    fn flows(&mut self) -> Option<&mut dyn Buckets> {
        Some(self)
    }

    fn start(&mut self, cx: &mut Context) {
        let last = cx.port(cx.outputs().saturating_sub(1));
        if let Some(port) = last.filter(|port| port.device.is_some()) {
            return cx.fail(not_a_socket(&port.port));
        }
        self.replica = Some(Replica {
            flows: FlowTable::with_limit(&self.limit, self.settings.idle_timeout),
            exporter: Exporter::new(&self.settings, cx),
            latest: (Time::default(), cx.now()),
            measured: Vec::with_capacity(8192),
            last_overflow: None,
            phase: Phase::Running,
        });
    }

    fn process(&mut self, batch: &mut Batch, cx: &mut Context) {
        let Some(replica) = &mut self.replica else { return };
        if matches!(replica.phase, Phase::Running | Phase::Stopping(_)) {
            replica.meter(batch, &self.settings, cx);
            replica.poll(cx);
        } else {
            cx.count(
                "unmetered_packets",
                batch.iter().map(|frame| frame.on_wire().packets as u64).sum(),
            );
        }
        if self.is_inline { cx.send_all(cx.opposite(), batch) } else { cx.consume_all(batch) }
    }

    fn timer(&mut self, cx: &mut Context) {
        if let Some(replica) = &mut self.replica {
            replica.poll(cx);
        }
    }

    fn status(&mut self, status: &mut Status, cx: &mut Context) {
        let Some(replica) = &self.replica else { return };
        if replica.last_overflow.is_some_and(|last| cx.now().since(last) < DEGRADED_FOR) {
            status.degraded("packets go unmetered: new flows come faster than `max_messages` lets their records leave");
        }
        if cx.replica() == 0 {
            status.gauge(
                "metered_flows",
                "Flows that are being metered.",
                &[],
                self.limit.used() as f64,
            );
        }
    }

    /// The last records leave at the usual pace, or a collector would lose most of them.
    fn stopping(&mut self, cx: &mut Context) -> bool {
        let Some(replica) = &mut self.replica else { return true };
        let now = cx.now();
        match replica.phase {
            Phase::Running => replica.phase = Phase::Stopping(now),
            Phase::Stopping(since) if now.since(since) >= LAST_PACKETS_TIME => {
                replica.phase = Phase::Flushing(now);
            }
            Phase::Flushing(since) => {
                if !replica.flows.is_empty() {
                    replica.end_flows();
                }
                replica.poll(cx);
                let has_stalled = now.since(since.max(replica.exporter.last_sent)) > STALL_TIMEOUT;
                if replica.exporter.waiting() == 0 || has_stalled {
                    replica.phase = Phase::Flushed;
                }
            }
            Phase::Stopping(_) | Phase::Flushed => {}
        }
        replica.phase == Phase::Flushed
    }

    fn finish(&mut self, cx: &mut Context) {
        let Some(replica) = &mut self.replica else { return };
        replica.end_flows();
        replica.exporter.send(usize::MAX, replica.clock(cx), cx);
        cx.count("records_lost", (replica.exporter.waiting() + replica.flows.len()) as u64);
    }
}

fn not_a_socket(port: impl std::fmt::Display) -> Error {
    Error::new(port, "the records need a socket, and not a device").fix("send them to udp:any")
}

impl Buckets for FlowExport {
    fn move_bucket(&mut self, bucket: Bucket, to: &mut dyn std::any::Any) {
        let to = to.downcast_mut::<Self>().and_then(|to| to.replica.as_mut());
        if let (Some(from), Some(to)) = (&mut self.replica, to) {
            from.flows.move_bucket(bucket, &mut to.flows);
            to.latest = to.latest.max(from.latest);
        }
    }
}

impl Tool for FlowExport {
    const NAME: &str = "flow-export";
    const ABOUT: &str = "Meter a port's flows, and send them to an IPFIX collector";
    type Ports = settings::WatchedPort;
    type Settings = Settings;

    fn from_settings(settings: Settings) -> Result<Self> {
        FlowExport::new(settings)
    }

    fn join_graph(&mut self, section: &mut graph::Settings) -> Result<()> {
        self.is_inline = section.get("inline")?.unwrap_or(false);
        Ok(())
    }
}
