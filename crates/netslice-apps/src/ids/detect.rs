//! The third stage: each flow's rules, and inline the verdict.

use super::compile::RuleSet;
use super::eviction::Worth;
use super::flow::Flow;
use super::health::Limit;
use super::ingress::Port;
use super::inspect::{Inspection, Scratch};
use super::mark::{self, Clock};
use super::network;
use super::rules::{Action, Counts};
use super::stream::Stream;
use super::table::{FairTable, Shortage};
use super::warm::warm;
use super::{IDLE, Ids, OPEN_IDLE, Shared};
use netslice::cache::prefetch;
use netslice::wire::header::Tcp;
use netslice::wire::{FlowKey, Packet, protocol};
use netslice::{
    Batch, Bucket, Buckets, Context, Frame, Needs, Replication, Result, Stage, Status, TableReader,
    Time,
};
use std::fmt;
use std::sync::Arc;

/// Alerts are frames, and one batch may raise many.
const ALERTS: usize = 8192;
/// Why a frame is dropped that no rule has matched, since one might have.
const UNINSPECTED: &str = Limit::Uninspected.name();

type Flows = FairTable<Box<Flow>>;

/// What all of one batch's inspections have in common.
struct Desk<'a> {
    shared: &'a Shared,
    set: &'a RuleSet,
    scratch: &'a mut Scratch,
    cx: &'a mut Context,
}

/// Why a frame may not pass.
type Verdict = Option<&'static str>;

/// What a packet with the mark `state` adds to its stream.
#[inline]
fn new_bytes(state: u32, payload: &[u8]) -> &[u8] {
    if state & mark::IN_STREAM == 0 {
        return &[];
    }
    payload.get((state & mark::BEHIND) as usize..).unwrap_or_default()
}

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
        let key = if to_client { key.reversed() } else { key };
        let verdict = flow.facts.fate.unwrap_or_default();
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
            has_given_up: false,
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
        self.shared.memory.give_back(flow.memory());
        flow.facts.bits = Vec::new();
        flow.streams = Default::default();
    }

    /// Closes a flow that has left the table without having ended.
    fn forget(&mut self, filed: FlowKey, mut flow: Box<Flow>) {
        if let Some(forgotten) = &self.shared.forgotten
            && flow.must_not_resume()
        {
            forgotten.insert(&filed, flow.is_answered());
        }
        let key = flow.to_server(filed);
        self.close(&mut flow, key);
    }

    /// Returns whether it found a flow to evict.
    #[cold]
    fn evict(&mut self, flows: &mut Flows, shortage: Shortage, now: Time) -> bool {
        let Some(victim) = flows.victim(shortage, now) else { return false };
        let (bucket, filed) = victim.place;
        let Some(flow) = flows.remove(bucket, &filed) else { return false };
        self.forget(filed, flow);
        if victim.worth > Worth::Stale {
            let limit =
                if shortage == Shortage::Entries { Limit::Flows } else { Limit::StreamMemory };
            self.shared.count(limit, self.cx);
        }
        true
    }

    #[inline]
    fn make_room_in_memory(&mut self, flows: &mut Flows, now: Time) {
        while self.shared.memory.is_crowded_by(flows.weight(), self.cx) {
            if !self.evict(flows, Shortage::Weight, now) {
                return;
            }
        }
    }

    /// Whether a connection whose state is lost may not go on. Without a `drop` rule nothing is gained by that.
    #[inline]
    fn blocks_lost_flows(&self) -> bool {
        self.set.has_drops && self.shared.settings.fails_closed()
    }

    fn new_flow(&self, filed: &FlowKey) -> Box<Flow> {
        let mut flow = Box::<Flow>::default();
        if filed.protocol() == protocol::TCP
            && self.blocks_lost_flows()
            && self.shared.forgotten.as_ref().is_some_and(|it| it.contains(filed))
        {
            flow.facts.block_uninspected();
        }
        flow
    }

    #[inline]
    fn inspect(
        &mut self,
        flow: &mut Flow,
        key: FlowKey,
        frame: &Frame,
        packet: &Packet<&[u8]>,
    ) -> Verdict {
        let state = frame.mark();
        let payload = packet.payload();
        let to_client = frame.mark() & mark::TO_CLIENT != 0;
        let has = |flag| state & flag != 0;
        let behind = state & mark::BEHIND;
        let new = new_bytes(state, payload);
        flow.last = flow.last.max(frame.timestamp());
        flow.note(state, packet.tcp().map(Tcp::flags), new.len());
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
            let reason = if flow.facts.is_uninspected { UNINSPECTED } else { "flow_blocked" };
            return (fate == Action::Drop).then_some(reason);
        }
        let (mut inspection, streams, scratch) = self.open(flow, key, to_client);
        let stream = &mut streams[usize::from(to_client)];
        let is_first = has(mark::BEGINS_DIRECTION) || !has(mark::TRACKED);
        let app = inspection.facts.app;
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
        let reason = if inspection.has_given_up { UNINSPECTED } else { "rule" };
        (inspection.verdict == Action::Drop).then_some(reason)
    }

    fn inspect_alone(&mut self, key: FlowKey, frame: &Frame, packet: &Packet<&[u8]>) -> Verdict {
        let mut flow = Flow::default();
        let verdict = self.inspect(&mut flow, key, frame, packet);
        self.close(&mut flow, key);
        verdict
    }

    /// Whether a packet begins a new flow in the place of `flow`.
    ///
    /// A connection that is blocked, or whose state the stage before has lost, is only replaced by one
    /// that the other end accepts. A SYN alone proves nothing, since its receiver may ignore it.
    #[inline]
    fn is_replaced(&self, flow: &mut Flow, frame: &Frame, packet: &Packet<&[u8]>) -> bool {
        let state = frame.mark();
        let begins = state & mark::BEGINS_FLOW != 0;
        let begins_again = begins && flow.last > Time::default();
        let Some(tcp) = packet.tcp() else {
            // An eviction in the stage before must not clear the flowbits.
            return begins_again && frame.timestamp().since(flow.last) > IDLE;
        };
        let has_new_bytes = !new_bytes(state, packet.payload()).is_empty();
        flow.is_restarted = (flow.is_restarted || begins) && !has_new_bytes;
        if !begins_again && tcp.flags() & Tcp::SYN == 0 {
            return false;
        }
        let needs_handshake =
            flow.is_blocked() || self.blocks_lost_flows() && flow.must_not_resume();
        if !needs_handshake {
            return begins_again;
        }
        let port = Port::of(state);
        let flags = tcp.flags() & (Tcp::SYN | Tcp::ACK);
        if flags == Tcp::SYN | Tcp::ACK && self.answers_syn(flow, port) {
            // Both stages have to start afresh, so a repeat of the old handshake does not count.
            return begins || flow.is_blocked() && flow.is_restarted;
        }
        if flags == Tcp::SYN {
            flow.reopened_from = Some(port);
        }
        if begins_again && !flow.is_blocked() {
            flow.facts.block_uninspected();
        }
        false
    }

    /// Whether a SYN-ACK from `port` can be the other end's answer to a SYN in the middle of `flow`.
    fn answers_syn(&self, flow: &Flow, port: Port) -> bool {
        let Some(syn_port) = flow.reopened_from else { return false };
        syn_port != port || flow.ingress.is_on_one_port() || !self.shared.active_ports.are_both()
    }

    #[inline]
    fn judge_in_flow(
        &mut self,
        flow: &mut Flow,
        key: FlowKey,
        frame: &Frame,
        packet: &Packet<&[u8]>,
    ) -> Verdict {
        let filed = key.min(key.reversed());
        if self.is_replaced(flow, frame, packet) {
            self.close(flow, flow.to_server(filed));
            flow.restart();
        }
        // The sender of a blocked flow must not be able to choose the port that unblocks it.
        if !flow.is_blocked() {
            let half = usize::from(packet.flow() != filed);
            let flags = packet.tcp().map(Tcp::flags);
            flow.ingress.note(half, Port::of(frame.mark()), flags, &self.shared.active_ports);
        }
        let is_syn = |tcp: &Tcp| tcp.flags() & (Tcp::SYN | Tcp::ACK) == Tcp::SYN;
        if flow.is_blocked() && packet.tcp().is_some_and(is_syn) && packet.payload().is_empty() {
            return self.inspect_alone(key, frame, packet);
        }
        flow.is_reversed = filed != key;
        let verdict = self.inspect(flow, key, frame, packet);
        if frame.mark() & mark::ENDS_FLOW != 0 {
            self.close(flow, key);
        }
        verdict
    }

    #[inline]
    fn judge(&mut self, flows: &mut Flows, frame: &Frame, bucket: Bucket, now: Time) -> Verdict {
        let state = frame.mark();
        let packet = network::packet(frame).ok()?;
        let key =
            if state & mark::TO_CLIENT != 0 { packet.flow().reversed() } else { packet.flow() };
        let filed = key.min(key.reversed());
        let known = if state & mark::TRACKED != 0 {
            if flows.lacks_room_for(bucket, &filed) {
                self.evict(flows, Shortage::Entries, now);
            }
            Some(flows.get_or_insert(bucket, filed, now, || self.new_flow(&filed)))
        } else {
            flows.get(bucket, &filed, now)
        };
        let Some(flow) = known else { return self.inspect_alone(key, frame, &packet) };

        let memory_before = flow.memory();
        let verdict = self.judge_in_flow(flow, key, frame, &packet);
        let memory = flow.memory();
        let has_ended = state & mark::ENDS_FLOW != 0 && !flow.is_blocked();
        if memory != memory_before {
            flows.reweigh(bucket, memory_before, memory);
        }
        if has_ended {
            flows.remove(bucket, &filed);
        } else if memory > memory_before {
            self.make_room_in_memory(flows, now);
        }
        verdict
    }
}

/// The answer to `ctl rules`.
#[derive(serde::Serialize)]
struct RulesAnswer {
    #[serde(flatten)]
    counts: Counts,
    reload_error: Option<String>,
}

impl fmt::Display for RulesAnswer {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Counts { loaded, skipped, drop_loaded, drop_skipped } = self.counts;
        writeln!(out, "{loaded} loaded, of which {drop_loaded} drop")?;
        write!(out, "{skipped} skipped, of which {drop_skipped} would drop")?;
        self.reload_error.iter().try_for_each(|error| write!(out, "\nnot reloaded: {error}"))
    }
}

/// Sends alerts by output 0. Inline, what passes leaves by output 1 if it came from the first port, and
/// otherwise by output 2.
pub struct Detect {
    shared: Arc<Shared>,
    rules: TableReader<RuleSet>,
    flows: Flows,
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
            flows: FairTable::new(ids.0.settings.max_flows as usize * 9 / 8 + 64, IDLE),
            verdicts: vec![None; Bucket::COUNT].into(),
            scratch: Scratch::default(),
            clock: Clock::default(),
        }
    }

    fn desk<'a>(&'a mut self, cx: &'a mut Context) -> (Desk<'a>, &'a mut Flows) {
        let set = self.rules.current();
        (Desk { shared: &self.shared, set, scratch: &mut self.scratch, cx }, &mut self.flows)
    }

    fn expire(&mut self, now: Time, cx: &mut Context) {
        let fails_closed = self.shared.settings.fails_closed();
        let (mut desk, flows) = self.desk(cx);
        flows.expire(
            now,
            |flow, idle| fails_closed && flow.is_open() && !flow.is_blocked() && idle < OPEN_IDLE,
            |_, filed, flow| desk.forget(filed, flow),
        );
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
            .shared_command("rules", "count the rules in use, and show why a reload was refused")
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
            let bucket = Bucket::of(mark::hosts(&mut frame));
            let state = frame.mark();
            let shadows = &mut self.verdicts[bucket.index()];
            let verdict = match state & mark::SETTLED != 0 {
                true if state & mark::OPENS != 0 => None,
                true => *shadows,
                false => desk
                    .judge(&mut self.flows, &frame, bucket, now)
                    .or((state & mark::NO_ROOM != 0).then_some(Limit::Segments.name())),
            };
            if state & mark::SHADOW != 0 {
                *shadows = shadows.filter(|_| state & mark::OPENS == 0).or(verdict);
            }
            if verdict == Some(UNINSPECTED) {
                desk.shared.health.limits.note(Limit::Uninspected, desk.cx);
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
        if let Some(forgotten) = &self.shared.forgotten {
            forgotten.age(cx.now());
        }
        self.expire(now, cx);
        let (mut desk, flows) = self.desk(cx);
        desk.make_room_in_memory(flows, now);
    }

    fn command(&mut self, words: &[&str], cx: &mut Context) -> Result<String> {
        if words != ["rules"] {
            return Err(crate::common::no_such_command(words));
        }
        let condition = self.shared.health.condition();
        let reload_error = condition.reload_error.as_ref().map(ToString::to_string);
        cx.answer(&RulesAnswer { counts: condition.rules.counts, reload_error })
    }

    fn status(&mut self, status: &mut Status, cx: &mut Context) {
        self.shared.health.report(self.shared.is_inline(), cx.now(), status);
        let bytes = self.shared.memory.used() as f64;
        status.gauge("ids_stream_bytes", "Memory that the streams have taken.", &[], bytes);
    }

    fn finish(&mut self, cx: &mut Context) {
        let (mut desk, flows) = self.desk(cx);
        flows.drain(|_, filed, flow| desk.forget(filed, flow));
    }
}
