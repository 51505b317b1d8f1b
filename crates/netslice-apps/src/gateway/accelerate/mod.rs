//! The accelerate stage, between the selectors and ESP: deduplication, pacing and loss repair.

mod accelerator;
mod congestion;
mod dedup;
pub(super) mod format;
mod pacer;
mod receive;
mod reception;
mod repair;
mod send;

pub(super) use accelerator::Accelerator;
pub(super) use repair::MAX_HOLD;

use super::shared::{GatewayView, TunnelView, lock, refresh};
use super::{Gateway, LAN, WAN, finish_offloads};
use crate::common::delay_line::DelayLine;
use format::{Header, Origin, SEQUENCE_SPACES};
use hashbrown::HashMap;
use netslice::wire::header::Ethernet;
use netslice::{Batch, Context, Frame, Needs, Stage, TableReader, Time};
use receive::{Receiver, discard};
use reception::SpaceReception;
use send::Sender;
use std::sync::atomic::Ordering::Relaxed;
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
    /// The tunnels that have a timer running, each with a bit for every sequence space of the
    /// peer's that holds packets or owes a report.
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
            report: Vec::with_capacity(2048),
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
        let found = accelerator_of(mark, view)
            .filter(|(_, accelerator)| is_outbound || accelerator.features.has_header());
        let Some((tunnel, accelerator)) = found else {
            return cx.send_all(cx.opposite(), &mut self.run);
        };
        if is_outbound {
            return self.send(mark, tunnel, accelerator, cx);
        }
        let Some(first) = self.run.first() else { return };
        let Some(origin) = Origin::of(first) else {
            if format::version(first).is_some_and(|version| version < format::VERSION) {
                tunnel.observed.old_header.store(true, Relaxed);
            }
            return self.run.drain().for_each(|frame| discard(frame, "mismatch", tunnel, cx));
        };
        if usize::from(origin.space) >= SEQUENCE_SPACES {
            return cx.discard_all(&mut self.run, "malformed");
        }
        let Some(era) = lock(&accelerator.reception).admit(origin.epoch, cx.now()) else {
            return cx.discard_all(&mut self.run, "stale");
        };
        if origin.is_report {
            return self.take_reports(mark, origin.space, tunnel, accelerator, cx);
        }
        let space = origin.space;
        let mut slot = lock(&accelerator.receivers[usize::from(space)].0);
        let state = slot.get_or_insert_with(|| SpaceReception::new(&accelerator.features, era));
        state.enter(era);
        let ordered = &mut self.ordered;
        let release_at = Receiver { mark, tunnel, accelerator, space, state, ordered, cx }
            .receive(&mut self.run);
        self.set_timer(mark, 1 << space, earliest([release_at, state.report_at()]));
    }

    /// `spaces` are those of the peer's sequence spaces that the timer is for.
    fn set_timer(&mut self, mark: u32, spaces: u16, due: Option<Time>) {
        if due.is_some() {
            *self.busy.entry(mark).or_default() |= spaces;
            self.next_timer = earliest([self.next_timer, due]);
        }
    }

    /// Hands `run` to the replica that sends in `space`, unless that is this one. All packets of a
    /// space then take one SA, so they reach one slice of the peer, which keeps them in order.
    fn hands_over(&mut self, space: usize, cx: &mut Context) -> bool {
        let is_for_another = space != cx.replica() && space < cx.replicas();
        if is_for_another {
            self.run.drain().for_each(|frame| cx.hand_to(space, frame));
        }
        is_for_another
    }

    fn send(
        &mut self,
        mark: u32,
        tunnel: &TunnelView,
        accelerator: &Accelerator,
        cx: &mut Context,
    ) {
        if tunnel.sending.is_none() {
            return cx.discard_all(&mut self.run, "no_sa");
        }
        if self.hands_over(cx.replica() % SEQUENCE_SPACES, cx) {
            return;
        }
        finish_offloads(&mut self.run, &mut self.ordered, cx);
        let due =
            Sender::new(mark, tunnel, accelerator, &mut self.delay_line, cx).send(&mut self.run);
        self.set_timer(mark, 0, due);
    }

    /// Handles the peer's reports about our sequence space `space`.
    fn take_reports(
        &mut self,
        mark: u32,
        space: u8,
        tunnel: &TunnelView,
        accelerator: &Accelerator,
        cx: &mut Context,
    ) {
        if usize::from(space) >= cx.replicas() {
            return cx.discard_all(&mut self.run, "stale");
        }
        if self.hands_over(space.into(), cx) {
            return;
        }
        let mut due = None;
        for frame in self.run.drain() {
            let body = &frame[Ethernet::LEN + Header::Report { space }.len()..];
            match accelerator.on_report(space.into(), body, cx.now()) {
                Ok(acknowledgement) => {
                    let delay_line = &mut self.delay_line;
                    due = Sender::new(mark, tunnel, accelerator, delay_line, cx)
                        .acknowledge(&acknowledgement);
                    cx.consume(frame);
                }
                Err(reason) => discard(frame, reason, tunnel, cx),
            }
        }
        self.set_timer(mark, 0, due);
    }

    /// Releases the packets of one of the peer's sequence spaces whose hold has expired, and sends
    /// its report if that is due. Returns when to call again.
    fn run_receive_timer(
        &mut self,
        mark: u32,
        space: u8,
        is_last: bool,
        view: &GatewayView,
        cx: &mut Context,
    ) -> Option<Time> {
        let (tunnel, accelerator) = accelerator_of(mark, view)?;
        let now = cx.now();
        let mut slot = lock(&accelerator.receivers[usize::from(space)].0);
        let state = slot.as_mut()?;
        state.enter(lock(&accelerator.reception).era);
        let ordered = &mut self.ordered;
        let release_at =
            Receiver { mark, tunnel, accelerator, space, state, ordered, cx }.release(is_last);
        let mut reception = lock(&accelerator.reception);
        if state.report_at().is_some_and(|time| time <= now) && state.era == reception.era {
            self.report.clear();
            state.write_report(&mut reception, now, &mut self.report);
            let share = REPORT_SHARE * reception.space_count();
            drop(reception);
            let mut sender = Sender::new(mark, tunnel, accelerator, &mut self.delay_line, cx);
            state.quiet_until = now + sender.report(space, &self.report) * share;
        }
        earliest([release_at, state.report_at()])
    }

    /// Runs the timers of all busy tunnels. With `is_last`, nothing is kept back.
    fn run_timers(&mut self, is_last: bool, view: &GatewayView, cx: &mut Context) {
        let mut busy = std::mem::take(&mut self.busy);
        self.next_timer = None;
        busy.retain(|&mark, spaces| {
            let Some((tunnel, accelerator)) = accelerator_of(mark, view) else { return false };
            let mut due = None;
            if cx.replica() < SEQUENCE_SPACES {
                due =
                    Sender::new(mark, tunnel, accelerator, &mut self.delay_line, cx).timer(is_last);
            }
            for space in 0..SEQUENCE_SPACES as u8 {
                if *spaces >> space & 1 != 0 {
                    let again = self.run_receive_timer(mark, space, is_last, view, cx);
                    *spaces &= !(u16::from(again.is_none()) << space);
                    due = earliest([due, again]);
                }
            }
            self.next_timer = earliest([self.next_timer, due]);
            due.is_some()
        });
        self.busy = busy;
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
        needs.segments_super_frames().handoff().follows_remaps().inputs(2..=2).outputs(2..=2)
    }

    fn process(&mut self, batch: &mut Batch, cx: &mut Context) {
        let view = self.view.current();
        let replica = &mut self.replica;
        let is_inbound = cx.input() != LAN;
        // A run has one tunnel and, on the way in, one epoch and sequence space.
        let key = |frame: &Frame| (frame.mark(), is_inbound.then(|| Origin::of(frame)));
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
