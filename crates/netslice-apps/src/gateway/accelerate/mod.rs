//! Deduplication, the rate limit and loss repair, between the selectors and ESP.

mod dedup;
pub(super) mod format;
mod governor;
mod link;
mod pace;
mod receive;
mod repair;
mod send;

pub(super) use link::Link;

use super::shared::{TunnelView, View, lock, refresh};
use super::{Gateway, LAN, WAN};
use crate::common::delay_line::DelayLine;
use hashbrown::HashMap;
use netslice::{Batch, Context, Frame, Needs, Stage, TableReader, Time};
use receive::Receiver;
use send::Sender;
use std::time::Duration;

/// The small and the large frames that may wait for their time in one replica.
const QUEUED: [usize; 2] = [8192, 256];
/// Those whose times are this close leave together.
const GRAIN: Duration = Duration::from_micros(200);
/// Reports take at most one part in this many of a limited rate.
const REPORT_SHARE: u32 = 10;
const MAX_RUN: usize = 8192;

/// Does for marked frames what their tunnel's [`Features`](super::Features) ask, but for splitting
/// TCP. Side 0 faces the LAN.
pub struct Accelerate {
    view: TableReader<View>,
    work: Work,
}

struct Work {
    line: DelayLine,
    run: Batch,
    ordered: Batch,
    report: Vec<u8>,
    /// The tunnels that have something coming up, each with the lanes that hold packets.
    busy: HashMap<u32, u16>,
    chores_at: Option<Time>,
}

fn link_of(mark: u32, view: &View) -> Option<(&TunnelView, &Link)> {
    let tunnel = view.tunnels.get(&mark)?;
    Some((tunnel, tunnel.link.as_deref()?))
}

fn earliest(times: impl IntoIterator<Item = Option<Time>>) -> Option<Time> {
    times.into_iter().flatten().min()
}

impl Accelerate {
    /// One replica.
    pub fn new(gateway: &Gateway) -> Self {
        let work = Work {
            line: DelayLine::new(QUEUED[0], QUEUED[1]),
            run: Batch::with_capacity(MAX_RUN),
            ordered: Batch::with_capacity(MAX_RUN),
            report: Vec::with_capacity(1024),
            busy: HashMap::with_capacity(2048),
            chores_at: None,
        };
        Accelerate { view: gateway.shared.view.reader(), work }
    }
}

impl Work {
    fn take_run(&mut self, mark: u32, view: &View, cx: &mut Context) {
        let is_outbound = cx.input() == LAN;
        let owner = mark as usize % cx.replicas();
        let found = link_of(mark, view).filter(|(_, link)| is_outbound || link.features.wraps());
        let (due, lanes) = match found {
            None => return cx.send_all(cx.opposite(), &mut self.run),
            // A log has one writer.
            Some((_, link)) if link.features.dedup.is_some() && owner != cx.replica() => {
                return self.run.drain().for_each(|frame| cx.hand_to(owner, frame));
            }
            Some((tunnel, _)) if is_outbound && tunnel.sending.is_none() => {
                return cx.discard_all(&mut self.run, "no_sa");
            }
            Some(both) if is_outbound => {
                (Sender::new(mark, both, &mut self.line, cx).send(&mut self.run), 0)
            }
            Some((tunnel, link)) => {
                let mut receiver = Receiver {
                    mark,
                    tunnel,
                    link,
                    ordered: &mut self.ordered,
                    cx,
                    holding: (None, 0),
                };
                receiver.receive(&mut self.run);
                (
                    earliest([receiver.holding.0, lock(&link.listener).report_at()]),
                    receiver.holding.1,
                )
            }
        };
        if due.is_some() {
            *self.busy.entry(mark).or_default() |= lanes;
            self.chores_at = earliest([self.chores_at, due]);
        }
    }

    /// Flushes bins, ends holds and sends reports.
    fn do_chores(&mut self, is_last: bool, view: &View, cx: &mut Context) {
        let Work { line, ordered, report, busy, chores_at, .. } = self;
        let now = cx.now();
        *chores_at = None;
        busy.retain(|&mark, lanes| {
            let Some((tunnel, link)) = link_of(mark, view) else { return false };
            let mut receiver = Receiver { mark, tunnel, link, ordered, cx, holding: (None, 0) };
            receiver.release(*lanes, is_last);
            let (release_at, holding) = receiver.holding;
            let mut sender = Sender::new(mark, (tunnel, link), line, cx);
            let flush_at = sender.flush(if is_last { Time::from_nanos(u64::MAX) } else { now });
            let mut listener = lock(&link.listener);
            if listener.report_at().is_some_and(|time| time <= now) {
                report.clear();
                listener.write_report(now, report);
                listener.postpone(sender.report(report) * REPORT_SHARE);
            }
            let due = earliest([release_at, flush_at, listener.report_at()]);
            *lanes = holding;
            *chores_at = earliest([*chores_at, due]);
            due.is_some()
        });
    }

    fn dequeue(&mut self, until: Time, cx: &mut Context) {
        std::iter::from_fn(|| self.line.pop(until)).for_each(|(_, frame)| cx.send(WAN, frame));
    }

    fn rest(&mut self, cx: &mut Context) {
        self.dequeue(cx.now(), cx);
        let next = self.line.next().map(|next| next.max(cx.now() + GRAIN));
        earliest([next, self.chores_at]).into_iter().for_each(|time| cx.wake_at(time));
    }
}

impl Stage for Accelerate {
    fn needs(&self) -> Needs {
        let needs = Needs::new().holds(QUEUED[0] + 1024).holds_large(QUEUED[1] + 16);
        needs.hands_off().inputs(2..=2).outputs(2..=2)
    }

    fn process(&mut self, batch: &mut Batch, cx: &mut Context) {
        let view = self.view.current();
        let work = &mut self.work;
        let is_inbound = cx.input() != LAN;
        let key = |frame: &Frame| (frame.mark(), is_inbound.then(|| format::epoch(frame)));
        let mut frames = batch.drain();
        while let Some(first) = frames.as_slice().first().map(key) {
            let count = frames.as_slice().iter().take_while(|frame| key(frame) == first).count();
            frames.by_ref().take(count).for_each(|frame| work.run.push(frame));
            work.take_run(first.0, view, cx);
        }
        work.rest(cx);
    }

    fn timer(&mut self, cx: &mut Context) {
        if self.work.chores_at.is_some_and(|time| time <= cx.now()) {
            self.work.do_chores(false, self.view.current(), cx);
        }
        self.work.rest(cx);
        refresh(&mut self.view, cx);
    }

    fn start(&mut self, cx: &mut Context) {
        cx.wake_at(cx.now());
    }

    fn finish(&mut self, cx: &mut Context) {
        self.work.do_chores(true, self.view.current(), cx);
        self.work.dequeue(Time::from_nanos(u64::MAX), cx);
    }
}
