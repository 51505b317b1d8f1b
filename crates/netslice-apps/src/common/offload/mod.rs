//! Offloading the flows of a stage that forwards, by example.
//!
//! Once a flow has had a few packets, one of them goes through the stage alone. If the flow has been
//! answered, and the stage says that its other packets would fare alike, the kernel is told to do to them
//! what the stage has done to that one. So there is no second copy of the stage's logic.

mod recent;

use super::routing::Forwarder;
use netslice::flow_offload::{Action, Flow, Forward, Report};
use netslice::port::Backend;
use netslice::wire::FlowKey;
use netslice::wire::header::Tcp;
use netslice::{Batch, Context, Frame, Needs};
use recent::{Attempt, RecentFlows};
use std::time::Duration;

/// State that times out sooner than this could end while the kernel still has its flow.
pub const MIN_TIMEOUT: Duration = Duration::from_secs(10);

const ECE: u8 = 0x40;

/// Where flows are given to the kernel.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
#[non_exhaustive]
pub enum OffloadMode {
    /// On the ports where that is known to be faster
    #[default]
    Auto,
    /// On all ports that can
    #[value(alias = "true")]
    On,
    /// Nowhere
    #[value(alias = "false")]
    Off,
}

impl OffloadMode {
    pub(crate) fn add_to(self, needs: Needs) -> Needs {
        if self == OffloadMode::Off { needs } else { needs.flow_offload() }
    }

    /// Whether the flows from `input` are to be forwarded by the kernel.
    fn covers(self, input: usize, cx: &Context) -> bool {
        let is_packet = cx.source(input).is_some_and(|port| port.backend == Backend::Packet);
        self == OffloadMode::On || (self == OffloadMode::Auto && is_packet)
    }
}

/// A stage whose flows can be offloaded by example.
pub trait Offloading {
    fn offloader(&mut self) -> &mut Offloader;

    /// Does the stage's work.
    fn pass(&mut self, batch: &mut Batch, cx: &mut Context);

    /// The stage's router, whose rules have to take notes on each example.
    fn forwarder(&mut self) -> Option<&mut Forwarder>;

    /// Offloads the flow of the last example, unless its packets could fare differently.
    fn offer(&mut self, flow: Flow, forward: Forward, cx: &mut Context) -> bool;

    /// Whether the packets after a FIN or a reset fare differently.
    fn follows_tcp(&mut self) -> bool;
}

/// One replica's means of choosing examples. Clones share what they know of recent flows.
pub struct Offloader {
    mode: OffloadMode,
    recent: RecentFlows,
    /// The frames since the last example.
    run: Batch,
    /// By output, the port that answers come from.
    ports: Vec<Option<usize>>,
}

impl Clone for Offloader {
    fn clone(&self) -> Self {
        Offloader { recent: self.recent.clone(), ..Offloader::new(self.mode) }
    }
}

impl Offloader {
    pub fn new(mode: OffloadMode) -> Self {
        Offloader { mode, recent: RecentFlows::default(), run: Batch::default(), ports: Vec::new() }
    }

    pub fn mode(&self) -> OffloadMode {
        self.mode
    }

    /// Call it in [`Stage::start`](netslice::Stage::start).
    pub fn start(&mut self, cx: &Context) {
        if self.mode != OffloadMode::Off && cx.offloaded_flows().is_some() {
            self.recent.allocate();
            self.run = Batch::with_capacity(8192);
            self.ports = (0..cx.outputs()).map(|output| cx.port_number(output)).collect();
        }
    }

    #[inline]
    fn is_on(&self, batch: &Batch, cx: &Context) -> bool {
        !self.ports.is_empty()
            && batch.first().is_some_and(|frame| cx.can_offload(frame.port()))
            && self.mode.covers(cx.input(), cx)
    }
}

/// Why a frame goes through the stage alone.
enum Example {
    Candidate { flow: Flow, ttl: u8 },
    Closes { port: usize, key: FlowKey },
}

/// Takes a batch through `stage`, and offloads the flows that are due.
#[inline]
pub fn process(stage: &mut impl Offloading, batch: &mut Batch, cx: &mut Context) {
    if stage.offloader().is_on(batch, cx) {
        process_with_examples(stage, batch, cx);
    } else {
        stage.pass(batch, cx);
    }
}

#[inline(never)]
fn process_with_examples(stage: &mut impl Offloading, batch: &mut Batch, cx: &mut Context) {
    let follows_tcp = stage.follows_tcp();
    let mut run = std::mem::take(&mut stage.offloader().run);
    for frame in batch.drain() {
        let Some(example) = choose(&frame, follows_tcp, &stage.offloader().recent) else {
            run.push(frame);
            continue;
        };
        if !run.is_empty() {
            stage.pass(&mut run, cx);
        }
        let buffer = frame.as_ptr();
        run.push(frame);
        stage.forwarder().into_iter().for_each(Forwarder::begin_audit);
        stage.pass(&mut run, cx);
        stage.forwarder().into_iter().for_each(Forwarder::end_audit);
        let is_example =
            |&output: &usize| cx.last_sent(output).is_some_and(|it| it.as_ptr() == buffer);
        let output = (0..cx.outputs()).find(is_example);
        match example {
            Example::Candidate { flow, ttl } => consider(stage, flow, ttl, output, cx),
            Example::Closes { port, key } => close(stage.offloader(), port, key, output, cx),
        }
    }
    if !run.is_empty() {
        stage.pass(&mut run, cx);
    }
    stage.offloader().run = run;
}

#[inline]
fn choose(frame: &Frame, follows_tcp: bool, recent: &RecentFlows) -> Option<Example> {
    let packet = frame.packet().ok()?;
    let flags = packet.tcp().map_or(0, Tcp::flags);
    if flags & (Tcp::FIN | Tcp::RST) != 0 {
        return follows_tcp.then(|| Example::Closes { port: frame.port(), key: packet.flow() });
    }
    let is_due = recent.count_packet(&packet.flow(), flags & Tcp::SYN != 0);
    // An example must be a packet that the kernel would handle.
    let is_typical = packet.tcp().is_none() || flags & !(Tcp::PSH | ECE | Tcp::CWR) == Tcp::ACK;
    (is_due && is_typical)
        .then(|| Some(Example::Candidate { flow: Flow::of(frame)?, ttl: packet.ttl() }))?
}

fn consider(
    stage: &mut impl Offloading,
    flow: Flow,
    ttl: u8,
    output: Option<usize>,
    cx: &mut Context,
) {
    let forward =
        output.and_then(|output| Forward::like(output, &flow, ttl, cx.last_sent(output)?));
    let recent = &stage.offloader().recent;
    let answered = forward.filter(|it| recent.has(&it.apply(&flow).key().reversed()));
    let attempt = match answered {
        Some(_) if cx.is_offloaded(&flow) => Attempt::Needless,
        Some(forward) if stage.offer(flow, forward, cx) => Attempt::Succeeded,
        _ => Attempt::Failed,
    };
    stage.offloader().recent.note_attempt(&flow.key(), attempt);
}

/// Takes back both directions of a connection, so that the stage sees it end.
fn close(offloader: &Offloader, port: usize, key: FlowKey, output: Option<usize>, cx: &Context) {
    let Some(flows) = cx.offloaded_flows() else { return };
    let take_back = |port, key| {
        if flows.take_back(port, key) {
            offloader.recent.postpone(&key);
        }
    };
    take_back(port, key);
    if let Some(output) = output
        && let Some(reply_port) = offloader.ports[output]
        && let Some(Ok(sent)) = cx.last_sent(output).map(Frame::packet)
    {
        take_back(reply_port, sent.flow().reversed());
    }
}

/// How the kernel forwards the flow of `report`, if it does.
pub fn forwarding(report: &Report) -> Option<Forward> {
    if let Action::Forward(forward) = report.action { Some(forward) } else { None }
}

/// The packets of `flow` as they leave under `action`.
pub fn as_sent(flow: &Flow, action: &Action) -> Flow {
    if let Action::Forward(forward) = action { forward.apply(flow) } else { *flow }
}
