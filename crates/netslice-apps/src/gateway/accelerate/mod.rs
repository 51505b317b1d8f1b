//! The accelerate stage, between the selectors and ESP: deduplication, pacing and forward error
//! correction (FEC).

mod accelerator;
mod congestion;
mod dedup;
pub(super) mod format;
mod pacer;
mod receive;
mod repair;
mod send;

pub(super) use accelerator::Accelerator;

use super::shared::{GatewayView, TunnelView, lock, refresh};
use super::{Gateway, LAN, WAN};
use crate::common::delay_line::DelayLine;
use hashbrown::HashMap;
use netslice::{Batch, Context, Frame, Needs, Stage, TableReader, Time};
use receive::{Holding, Receiver};
use send::Sender;
use std::time::Duration;

/// How many frames may wait for their departure time in one replica.
const MAX_QUEUED: usize = 8192;
/// The same limit for jumbo frames.
const MAX_QUEUED_LARGE: usize = 256;
/// Frames whose departure times are this close leave together.
const TIMER_SLACK: Duration = Duration::from_micros(200);
/// Reports take at most one part in this many of a limited rate.
const REPORT_SHARE: u32 = 10;
const MAX_RUN: usize = 8192;

/// Applies each marked frame's [`Features`](super::Features), except for split TCP. Side 0 faces
/// the LAN.
pub struct Accelerate {
    view: TableReader<GatewayView>,
    replica: AccelerateReplica,
}

/// A replica's queues and timers.
struct AccelerateReplica {
    /// The frames that wait for their departure time.
    delay_line: DelayLine,
    /// Consecutive frames of one tunnel.
    run: Batch,
    /// Received frames that are in order, before decompression.
    ordered: Batch,
    /// Scratch space for a receiver report.
    report: Vec<u8>,
    /// The tunnels that have a timer running, each with a bit for every sequence space that holds
    /// packets.
    busy: HashMap<u32, u16>,
    /// When the first of those timers is due.
    next_timer: Option<Time>,
}

fn accelerator_of(mark: u32, view: &GatewayView) -> Option<(&TunnelView, &Accelerator)> {
    let tunnel = view.tunnels.get(&mark)?;
    Some((tunnel, tunnel.accelerator.as_deref()?))
}

fn earliest(times: impl IntoIterator<Item = Option<Time>>) -> Option<Time> {
    times.into_iter().flatten().min()
}

impl Accelerate {
    /// Makes one replica.
    pub fn new(gateway: &Gateway) -> Self {
        let replica = AccelerateReplica {
            delay_line: DelayLine::new(MAX_QUEUED, MAX_QUEUED_LARGE),
            run: Batch::with_capacity(MAX_RUN),
            ordered: Batch::with_capacity(MAX_RUN),
            report: Vec::with_capacity(1024),
            busy: HashMap::with_capacity(2048),
            next_timer: None,
        };
        Accelerate { view: gateway.shared.view.reader(), replica }
    }
}

impl AccelerateReplica {
    /// Sends or receives the frames in `run`.
    fn process_run(&mut self, mark: u32, view: &GatewayView, cx: &mut Context) {
        let is_outbound = cx.input() == LAN;
        let owner = mark as usize % cx.replicas();
        let found = accelerator_of(mark, view)
            .filter(|(_, accelerator)| is_outbound || accelerator.features.has_header());
        let Some((tunnel, accelerator)) = found else {
            return cx.send_all(cx.opposite(), &mut self.run);
        };
        // One replica does all of a tunnel's deduplication, since the log has a single writer.
        if accelerator.features.dedup.is_some() && owner != cx.replica() {
            return self.run.drain().for_each(|frame| cx.hand_to(owner, frame));
        }
        let mut holding = Holding::default();
        let due = if is_outbound {
            if tunnel.sending.is_none() {
                return cx.discard_all(&mut self.run, "no_sa");
            }
            Sender::new(mark, tunnel, accelerator, &mut self.delay_line, cx).send(&mut self.run)
        } else {
            let mut receiver =
                Receiver { mark, tunnel, accelerator, ordered: &mut self.ordered, cx, holding };
            receiver.receive(&mut self.run);
            holding = receiver.holding;
            earliest([holding.until, lock(&accelerator.receiver_state).report_at()])
        };
        if due.is_some() {
            *self.busy.entry(mark).or_default() |= holding.spaces;
            self.next_timer = earliest([self.next_timer, due]);
        }
    }

    /// Sends the repairs and reports that are due, and releases packets whose hold has expired.
    /// With `is_last`, nothing is kept back.
    fn run_timers(&mut self, is_last: bool, view: &GatewayView, cx: &mut Context) {
        let AccelerateReplica { delay_line, ordered, report, busy, next_timer, .. } = self;
        let now = cx.now();
        *next_timer = None;
        busy.retain(|&mark, spaces| {
            let Some((tunnel, accelerator)) = accelerator_of(mark, view) else { return false };
            let mut receiver =
                Receiver { mark, tunnel, accelerator, ordered, cx, holding: Holding::default() };
            receiver.release(*spaces, is_last);
            let holding = receiver.holding;
            let mut sender = Sender::new(mark, tunnel, accelerator, delay_line, cx);
            let flush_at = sender.flush(if is_last { Time::from_nanos(u64::MAX) } else { now });
            let mut receiver_state = lock(&accelerator.receiver_state);
            if receiver_state.report_at().is_some_and(|time| time <= now) {
                report.clear();
                receiver_state.write_report(now, report);
                receiver_state.postpone(sender.report(report) * REPORT_SHARE);
            }
            let due = earliest([holding.until, flush_at, receiver_state.report_at()]);
            *spaces = holding.spaces;
            *next_timer = earliest([*next_timer, due]);
            due.is_some()
        });
    }

    fn dequeue(&mut self, until: Time, cx: &mut Context) {
        while let Some((_, frame)) = self.delay_line.pop(until) {
            cx.send(WAN, frame);
        }
    }

    /// Sends the frames that are due, and sets the stage's timer.
    fn send_due(&mut self, cx: &mut Context) {
        self.dequeue(cx.now(), cx);
        let next = self.delay_line.next().map(|next| next.max(cx.now() + TIMER_SLACK));
        if let Some(time) = earliest([next, self.next_timer]) {
            cx.wake_at(time);
        }
    }
}

impl Stage for Accelerate {
    fn needs(&self) -> Needs {
        let needs = Needs::new().holds(MAX_QUEUED + 1024).holds_large(MAX_QUEUED_LARGE + 16);
        needs.handoff().inputs(2..=2).outputs(2..=2)
    }

    fn process(&mut self, batch: &mut Batch, cx: &mut Context) {
        let view = self.view.current();
        let replica = &mut self.replica;
        let is_inbound = cx.input() != LAN;
        // A run has one tunnel and, on the way in, one epoch.
        let key = |frame: &Frame| (frame.mark(), is_inbound.then(|| format::epoch(frame)));
        let mut frames = batch.drain();
        while let Some(first @ (mark, _)) = frames.as_slice().first().map(key) {
            let count = frames.as_slice().iter().take_while(|frame| key(frame) == first).count();
            frames.by_ref().take(count).for_each(|frame| replica.run.push(frame));
            replica.process_run(mark, view, cx);
        }
        replica.send_due(cx);
    }

    fn timer(&mut self, cx: &mut Context) {
        if self.replica.next_timer.is_some_and(|time| time <= cx.now()) {
            self.replica.run_timers(false, self.view.current(), cx);
        }
        self.replica.send_due(cx);
        refresh(&mut self.view, cx);
    }

    fn start(&mut self, cx: &mut Context) {
        cx.wake_at(cx.now());
    }

    fn finish(&mut self, cx: &mut Context) {
        self.replica.run_timers(true, self.view.current(), cx);
        self.replica.dequeue(Time::from_nanos(u64::MAX), cx);
    }
}
