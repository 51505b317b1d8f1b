//! The third stage: each flow's rules, and inline the verdict.

use super::compile::RuleSet;
use super::inspect::{Facts, Inspection, Scratch};
use super::mark::{self, Clock};
use super::rules::Action;
use super::stream::Stream;
use super::warm::warm;
use super::{IDLE, Ids, Shared};
use netslice::cache::prefetch;
use netslice::wire::header::Tcp;
use netslice::wire::{FlowKey, protocol};
use netslice::{
    Batch, Bucket, Buckets, Context, FlowTable, Frame, Needs, Replication, Stage, TableReader, Time,
};
use std::sync::Arc;

/// Alerts are frames, and one batch may raise many.
const ALERTS: usize = 8192;

#[derive(Default)]
struct Flow {
    facts: Facts,
    /// To the server, and to the client.
    streams: [Stream; 2],
    generation: u32,
    last: Time,
    /// Whether its key in the table goes to the client.
    is_reversed: bool,
    /// If it is blocked: the port from which a SYN has come since.
    reopened_from: Option<u32>,
}

impl Flow {
    /// From its key in the table.
    fn to_server(&self, filed: FlowKey) -> FlowKey {
        if self.is_reversed { filed.reversed() } else { filed }
    }
}

/// What all of one batch's inspections have in common.
struct Desk<'a> {
    shared: &'a Shared,
    set: &'a RuleSet,
    scratch: &'a mut Scratch,
    cx: &'a mut Context,
}

/// Why a frame may not pass.
type Verdict = Option<&'static str>;

impl Desk<'_> {
    /// `key` goes to the server. It returns the inspection, the flow's streams and the scratch buffers.
    #[inline]
    fn open<'a>(
        &'a mut self,
        flow: &'a mut Flow,
        key: FlowKey,
        to_client: bool,
    ) -> (Inspection<'a>, &'a mut [Stream; 2], &'a mut Scratch) {
        if std::mem::replace(&mut flow.generation, self.set.generation) != self.set.generation {
            flow.streams.iter_mut().for_each(|stream| stream.renumber(self.set));
        }
        let (key, verdict) =
            (if to_client { key.reversed() } else { key }, flow.facts.fate.unwrap_or_default());
        let Desk { shared, set, .. } = *self;
        let inspection = Inspection {
            shared,
            set,
            cx: self.cx,
            facts: &mut flow.facts,
            key,
            to_client,
            time: flow.last,
            verdict,
        };
        (inspection, &mut flow.streams, self.scratch)
    }

    /// Decides what is still open, and gives the memory back. A flow that is dropped stays so.
    fn close(&mut self, flow: &mut Flow, key: FlowKey) {
        for to_client in [false, true] {
            if flow.facts.fate.is_none() {
                let (mut inspection, streams, scratch) = self.open(flow, key, to_client);
                streams[usize::from(to_client)].end_message(&mut inspection, scratch);
            }
        }
        let bits = size_of::<u64>() * std::mem::take(&mut flow.facts.bits).capacity();
        self.shared.memory.give_back(
            bits + std::mem::take(&mut flow.streams).iter().map(|it| it.charged).sum::<usize>(),
        );
    }

    #[inline]
    fn inspect(
        &mut self,
        flow: &mut Flow,
        key: FlowKey,
        frame: &Frame,
        packet: &netslice::wire::Packet<&[u8]>,
    ) -> Verdict {
        let (state, payload, to_client) =
            (frame.mark(), packet.payload(), frame.mark() & mark::TO_CLIENT != 0);
        let (has, behind) = (|flag| state & flag != 0, state & mark::BEHIND);
        let new =
            payload.get(behind as usize..).filter(|_| has(mark::IN_STREAM)).unwrap_or_default();
        flow.last = flow.last.max(frame.timestamp());
        let is_now_established =
            has(mark::ESTABLISHED) && !std::mem::replace(&mut flow.facts.is_established, true);
        if flow.facts.fate.is_none() && (!new.is_empty() || is_now_established) {
            let (mut inspection, streams, scratch) = self.open(flow, key, !to_client);
            let other = &mut streams[usize::from(!to_client)];
            if new.is_empty() {
                other.try_again(&mut inspection, scratch)
            } else {
                other.end_message(&mut inspection, scratch)
            }
        }
        if let Some(fate) = flow.facts.fate {
            return (fate == Action::Drop).then_some("flow_blocked");
        }
        let (mut inspection, streams, scratch) = self.open(flow, key, to_client);
        let stream = &mut streams[usize::from(to_client)];
        let (is_first, app) =
            (has(mark::BEGINS_DIRECTION) || !has(mark::TRACKED), inspection.facts.app);
        if !has(mark::STREAM_ONLY) {
            inspection.packet(packet, frame, is_first, |_| true, scratch);
        }
        if has(mark::GAP) {
            stream.skip_gap(&mut inspection, scratch);
        }

        let conflicts = behind > 0
            && behind < mark::BEHIND
            && stream.window.contradicts(payload, behind.into());
        if conflicts {
            inspection.cx.count("overlap_conflicts", 1);
            if inspection.shared.is_inline() {
                inspection.facts.fate = Some(Action::Drop);
                return Some("overlap_conflict");
            }
        }
        if (conflicts || has(mark::LONE)) && packet.protocol() == protocol::TCP {
            let mut lone = Stream::default();
            lone.take(payload, &mut inspection, scratch);
            lone.end_message(&mut inspection, scratch);
        }
        stream.take(new, &mut inspection, scratch);
        if has(mark::ENDS_DIRECTION) {
            stream.end_message(&mut inspection, scratch);
        }
        stream.settle(&mut inspection);
        if inspection.facts.app != app
            && packet.protocol() == protocol::TCP
            && !has(mark::STREAM_ONLY)
        {
            inspection.packet(packet, frame, is_first, |rule| rule.header.app.is_some(), scratch);
        }
        // Its bytes are in the stream now, so they would pass if they were sent again.
        if inspection.verdict == Action::Drop && !new.is_empty() {
            inspection.facts.fate = Some(Action::Drop);
        }
        (inspection.verdict == Action::Drop).then_some("rule")
    }

    #[inline]
    fn judge(
        &mut self,
        flows: &mut FlowTable<FlowKey, Box<Flow>>,
        frame: &Frame,
        bucket: Bucket,
        now: Time,
    ) -> Verdict {
        let (state, packet) = (frame.mark(), frame.packet().ok()?);
        let key =
            if state & mark::TO_CLIENT != 0 { packet.flow().reversed() } else { packet.flow() };
        let filed = key.min(key.reversed());
        let known = match state & mark::TRACKED != 0 {
            true => flows.get_or_insert(bucket, filed, now, Box::default),
            false => flows.get(bucket, &filed, now),
        };
        let Some(flow) = known else {
            let mut flow = Flow::default();
            let verdict = self.inspect(&mut flow, key, frame, &packet);
            self.close(&mut flow, key);
            return verdict;
        };
        let mut is_new = state & mark::BEGINS_FLOW != 0 && flow.last > Time::default();
        if flow.facts.fate == Some(Action::Drop) {
            // It stays blocked until the other end has accepted a new connection.
            let (side, flags) = (
                state & mark::FROM_RIGHT,
                packet.tcp().map(|tcp| tcp.flags() & (Tcp::SYN | Tcp::ACK)),
            );
            if flags == Some(Tcp::SYN) && packet.payload().is_empty() {
                flow.reopened_from = Some(side);
                return None;
            }
            is_new = flags == Some(Tcp::SYN | Tcp::ACK)
                && flow.reopened_from == Some(side ^ mark::FROM_RIGHT);
        }
        if is_new {
            self.close(flow, flow.to_server(filed));
            **flow = Flow::default();
        }
        flow.is_reversed = filed != key;
        let verdict = self.inspect(flow, key, frame, &packet);
        if state & mark::ENDS_FLOW != 0 {
            self.close(flow, key);
            if flow.facts.fate != Some(Action::Drop) {
                flows.remove(bucket, &filed);
            }
        }
        verdict
    }
}

/// Sends alerts by output 0. Inline, what passes leaves by output 1 if it came from the first port, and
/// otherwise by output 2.
pub struct Detect {
    shared: Arc<Shared>,
    rules: TableReader<RuleSet>,
    flows: FlowTable<FlowKey, Box<Flow>>,
    /// For each bucket, that of its latest shadows.
    verdicts: Box<[Verdict]>,
    scratch: Scratch,
    clock: Clock,
}

impl Detect {
    /// One replica.
    pub fn new(ids: &Ids) -> Self {
        Detect {
            shared: Arc::clone(&ids.0),
            rules: ids.0.rules.reader(),
            // It forgets later than the stage before, and so needs more room.
            flows: FlowTable::new(ids.0.settings.max_flows * 9 / 8 + 64, IDLE),
            verdicts: vec![None; Bucket::COUNT].into(),
            scratch: Scratch::default(),
            clock: Clock::default(),
        }
    }

    fn expire(&mut self, now: Time, cx: &mut Context) {
        let mut desk = Desk {
            shared: &self.shared,
            set: self.rules.current(),
            scratch: &mut self.scratch,
            cx,
        };
        self.flows.expire(now, |filed, mut flow| {
            let key = flow.to_server(filed);
            desk.close(&mut flow, key);
        });
    }
}

impl Stage for Detect {
    fn needs(&self) -> Needs {
        let outputs = if self.shared.is_inline() { 3 } else { 1 };
        Needs::new()
            .holds(ALERTS)
            .holds_large(16)
            .replication(Replication::ByFlow(mark::hosts))
            .inputs(1..=1)
            .outputs(outputs..=outputs)
    }

    fn flows(&mut self) -> Option<&mut dyn Buckets> {
        Some(&mut self.flows)
    }

    fn start(&mut self, cx: &mut Context) {
        self.timer(cx);
    }

    fn process(&mut self, batch: &mut Batch, cx: &mut Context) {
        let now = self.clock.follow(batch);
        warm(batch, &self.flows, |flow, frame| {
            flow.streams[usize::from(frame.mark() & mark::TO_CLIENT != 0)].prefetch()
        });
        let mut desk = Desk {
            shared: &self.shared,
            set: self.rules.current(),
            scratch: &mut self.scratch,
            cx,
        };
        let mut frames = batch.drain().peekable();
        while let Some(mut frame) = frames.next() {
            // No stage before has read the payload, which may still be in another core's cache.
            frames.peek().inspect(|next| next.iter().step_by(64).take(24).for_each(prefetch));
            let (bucket, state) = (Bucket::of(mark::hosts(&mut frame)), frame.mark());
            let shadows = &mut self.verdicts[bucket.index()];
            let verdict = match state & mark::SETTLED != 0 {
                true => *shadows,
                false => desk
                    .judge(&mut self.flows, &frame, bucket, now)
                    .or((state & mark::NO_ROOM != 0).then_some("segments_full")),
            };
            if state & mark::SHADOW != 0 {
                *shadows = shadows.filter(|_| state & mark::OPENS == 0).or(verdict);
            }
            match verdict {
                _ if state & mark::SHADOW != 0 || !desk.shared.is_inline() => {
                    desk.cx.consume(frame)
                }
                None => desk.cx.send(if state & mark::FROM_RIGHT == 0 { 1 } else { 2 }, frame),
                Some(reason) => desk.cx.discard(frame, reason),
            }
        }
        self.expire(now, cx);
    }

    fn timer(&mut self, cx: &mut Context) {
        let now = self.clock.tick(cx);
        self.expire(now, cx);
    }

    fn finish(&mut self, cx: &mut Context) {
        self.clock.end_of_time().for_each(|time| self.expire(time, cx));
    }
}
