//! Takes a packet to its flow, inspects it there, and handles flows that end, restart or are evicted.

use super::compile::RuleSet;
use super::flow::Flow;
use super::inspect::{Inspection, Scratch};
use super::offload;
use super::stream::Stream;
use crate::ids::health::Limit;
use crate::ids::ingress::BridgePort;
use crate::ids::rules::Action;
use crate::ids::table::eviction::Worth;
use crate::ids::table::{FairTable, Shortage};
use crate::ids::{IDLE_TIMEOUT, IdsShared, mark, network};
use netslice::wire::header::Tcp;
use netslice::wire::{FlowKey, Packet, protocol};
use netslice::{Bucket, Context, Frame, Time};

/// The drop reason for a frame that could not be inspected, and that a `drop` rule might have
/// matched.
pub const UNINSPECTED: &str = Limit::Uninspected.name();

pub const FLOW_BLOCKED: &str = "flow_blocked";

pub type Flows = FairTable<Box<Flow>>;

/// What the inspections of one batch have in common.
pub struct Inspector<'a> {
    pub shared: &'a IdsShared,
    pub set: &'a RuleSet,
    pub scratch: &'a mut Scratch,
    pub cx: &'a mut Context,
}

/// The reason to drop a frame, or `None` if it passes.
pub type Verdict = Option<&'static str>;

/// The bytes that a packet with the mark `marks` adds to its stream.
#[inline]
fn new_bytes(marks: u32, payload: &[u8]) -> &[u8] {
    if marks & mark::IN_STREAM == 0 {
        return &[];
    }
    payload.get((marks & mark::OVERLAP_LEN) as usize..).unwrap_or_default()
}

impl Inspector<'_> {
    /// Begins to inspect one direction of `flow`, whose `key` goes to the server. Also returns the
    /// flow's streams and the scratch buffers.
    #[inline]
    fn open<'a>(
        &'a mut self,
        flow: &'a mut Flow,
        key: FlowKey,
        to_client: bool,
    ) -> (Inspection<'a>, &'a mut [Stream; 2], &'a mut Scratch) {
        if flow.generation != self.set.generation {
            flow.generation = self.set.generation;
            for stream in &mut flow.streams {
                stream.renumber(self.set);
            }
        }
        let key = if to_client { key.reversed() } else { key };
        let verdict = flow.state.action.unwrap_or_default();
        let Inspector { shared, set, .. } = *self;
        let inspection = Inspection {
            shared,
            set,
            cx: self.cx,
            state: &mut flow.state,
            key,
            to_client,
            time: flow.last,
            verdict,
            has_given_up: false,
        };
        (inspection, &mut flow.streams, self.scratch)
    }

    /// Decides the rules that were waiting for more data, and frees the flow's memory. A blocked
    /// flow stays blocked.
    fn close(&mut self, flow: &mut Flow, key: FlowKey) {
        for to_client in [false, true] {
            if flow.state.action.is_none() {
                let (mut inspection, streams, scratch) = self.open(flow, key, to_client);
                streams[usize::from(to_client)].end_message(&mut inspection, scratch);
            }
        }
        self.shared.memory.give_back(flow.memory());
        flow.state.bits = Vec::new();
        flow.streams = Default::default();
    }

    /// Closes a flow that was evicted or timed out, and records it if it must not be picked up
    /// again.
    pub fn retire(&mut self, table_key: FlowKey, mut flow: Box<Flow>) {
        if let Some(lost_flows) = &self.shared.lost_flows
            && flow.must_not_resume()
        {
            lost_flows.insert(&table_key, flow.is_answered());
        }
        let key = flow.to_server(table_key);
        self.close(&mut flow, key);
    }

    /// Evicts one flow, and returns whether there was one.
    #[cold]
    fn evict(&mut self, flows: &mut Flows, shortage: Shortage, now: Time) -> bool {
        let Some(victim) = flows.victim(shortage, now) else { return false };
        let (bucket, table_key) = victim.place;
        let Some(flow) = flows.remove(bucket, &table_key) else { return false };
        self.retire(table_key, flow);
        if victim.worth > Worth::Stale {
            let limit =
                if shortage == Shortage::Entries { Limit::Flows } else { Limit::StreamMemory };
            self.shared.count(limit, self.cx);
        }
        true
    }

    #[inline]
    pub fn make_room_in_memory(&mut self, flows: &mut Flows, now: Time) {
        while self.shared.memory.is_crowded_by(flows.weight(), self.cx) {
            if !self.evict(flows, Shortage::Weight, now) {
                return;
            }
        }
    }

    /// Whether a connection whose state was lost is blocked. Without a `drop` rule, blocking would
    /// protect nothing.
    #[inline]
    fn blocks_lost_flows(&self) -> bool {
        self.set.has_drops && self.shared.settings.fails_closed()
    }

    /// Creates a flow, which starts out blocked if it continues a connection whose state was lost.
    fn new_flow(&self, table_key: &FlowKey) -> Box<Flow> {
        let mut flow = Box::<Flow>::default();
        if table_key.protocol() == protocol::TCP
            && self.blocks_lost_flows()
            && self.shared.lost_flows.as_ref().is_some_and(|it| it.contains(table_key))
        {
            flow.state.block_uninspected();
        }
        flow
    }

    /// Runs the packet rules and the stream rules on one packet of `flow`.
    #[inline]
    fn inspect(
        &mut self,
        flow: &mut Flow,
        key: FlowKey,
        frame: &Frame,
        packet: &Packet<&[u8]>,
    ) -> Verdict {
        let marks = frame.mark();
        let payload = packet.payload();
        let to_client = frame.mark() & mark::TO_CLIENT != 0;
        let has = |flag| marks & flag != 0;
        let overlap = marks & mark::OVERLAP_LEN;
        let new = new_bytes(marks, payload);
        flow.last = flow.last.max(frame.timestamp());
        flow.note(marks, packet.tcp().map(Tcp::flags), new.len());
        let is_now_established = has(mark::ESTABLISHED) && !flow.state.is_established;
        flow.state.is_established |= is_now_established;
        // New data ends the other direction's message, and an established flow may complete its rules.
        if flow.state.action.is_none() && (!new.is_empty() || is_now_established) {
            let (mut inspection, streams, scratch) = self.open(flow, key, !to_client);
            let other = &mut streams[usize::from(!to_client)];
            if new.is_empty() {
                other.try_again(&mut inspection, scratch)
            } else {
                other.end_message(&mut inspection, scratch)
            }
        }
        if let Some(action) = flow.state.action {
            let reason = if flow.state.is_uninspected { UNINSPECTED } else { FLOW_BLOCKED };
            return (action == Action::Drop).then_some(reason);
        }
        let (mut inspection, streams, scratch) = self.open(flow, key, to_client);
        let stream = &mut streams[usize::from(to_client)];
        let is_first = has(mark::BEGINS_DIRECTION) || !has(mark::TRACKED);
        let app = inspection.state.app;
        if !has(mark::STREAM_ONLY) {
            inspection.packet(packet, frame, is_first, |_| true, scratch);
        }
        if has(mark::GAP) {
            stream.skip_gap(&mut inspection, scratch);
        }

        let conflicts = overlap > 0
            && overlap < mark::OVERLAP_LEN
            && stream.window.contradicts(payload, overlap.into());
        if conflicts {
            inspection.cx.count("overlap_conflicts", 1);
            if inspection.shared.is_inline() {
                inspection.state.action = Some(Action::Drop);
                return Some("overlap_conflict");
            }
        }
        if (conflicts || has(mark::OUT_OF_STREAM)) && packet.protocol() == protocol::TCP {
            let mut separate = Stream::default();
            separate.append(payload, &mut inspection, scratch);
            separate.end_message(&mut inspection, scratch);
        }
        stream.append(new, &mut inspection, scratch);
        if has(mark::ENDS_DIRECTION) {
            stream.end_message(&mut inspection, scratch);
        }
        stream.charge_memory(&mut inspection);
        // The protocol was only now recognised, so the packet rules that name it get their turn.
        if inspection.state.app != app
            && packet.protocol() == protocol::TCP
            && !has(mark::STREAM_ONLY)
        {
            inspection.packet(packet, frame, is_first, |rule| rule.header.app.is_some(), scratch);
        }
        // The bytes are in the stream now, so a retransmission would pass. Block the whole flow.
        if inspection.verdict == Action::Drop && !new.is_empty() {
            inspection.state.action = Some(Action::Drop);
        }
        let reason = if inspection.has_given_up { UNINSPECTED } else { "rule" };
        (inspection.verdict == Action::Drop).then_some(reason)
    }

    /// Inspects a packet without the state of any flow.
    fn inspect_alone(&mut self, key: FlowKey, frame: &Frame, packet: &Packet<&[u8]>) -> Verdict {
        let mut flow = Flow::default();
        let verdict = self.inspect(&mut flow, key, frame, packet);
        self.close(&mut flow, key);
        verdict
    }

    /// Whether a packet begins a new flow in the place of `flow`.
    ///
    /// A connection that is blocked, or whose state the reassembly stage has lost, is replaced only
    /// by one that the other end accepts. A SYN alone proves nothing, since its receiver may ignore
    /// it.
    #[inline]
    fn is_replaced(&self, flow: &mut Flow, frame: &Frame, packet: &Packet<&[u8]>) -> bool {
        let marks = frame.mark();
        let begins = marks & mark::BEGINS_FLOW != 0;
        let begins_again = begins && flow.last > Time::default();
        let Some(tcp) = packet.tcp() else {
            // An eviction in the reassembly stage must not clear the flowbits.
            return begins_again && frame.timestamp().since(flow.last) > IDLE_TIMEOUT;
        };
        let has_new_bytes = !new_bytes(marks, packet.payload()).is_empty();
        flow.is_restarted = (flow.is_restarted || begins) && !has_new_bytes;
        if !begins_again && tcp.flags() & Tcp::SYN == 0 {
            return false;
        }
        let needs_handshake =
            flow.is_blocked() || (self.blocks_lost_flows() && flow.must_not_resume());
        if !needs_handshake {
            return begins_again;
        }
        let port = BridgePort::of(marks);
        let flags = tcp.flags() & (Tcp::SYN | Tcp::ACK);
        if flags == Tcp::SYN | Tcp::ACK && self.answers_syn(flow, port) {
            // Both stages have to start afresh, so a repeat of the old handshake does not count.
            return begins || (flow.is_blocked() && flow.is_restarted);
        }
        if flags == Tcp::SYN {
            flow.reopened_from = Some(port);
        }
        if begins_again && !flow.is_blocked() {
            flow.state.block_uninspected();
        }
        false
    }

    /// Whether a SYN-ACK from `port` can be the other end's answer to a midstream SYN of `flow`.
    fn answers_syn(&self, flow: &Flow, port: BridgePort) -> bool {
        let Some(syn_port) = flow.reopened_from else { return false };
        syn_port != port || flow.ingress.is_on_one_port() || !self.shared.active_ports.are_both()
    }

    /// Handles the start and the end of `flow` around the inspection of one packet.
    #[inline]
    fn judge_in_flow(
        &mut self,
        flow: &mut Flow,
        key: FlowKey,
        frame: &Frame,
        packet: &Packet<&[u8]>,
    ) -> Verdict {
        let table_key = key.min(key.reversed());
        if self.is_replaced(flow, frame, packet) {
            self.close(flow, flow.to_server(table_key));
            flow.restart();
        }
        // The sender of a blocked flow must not be able to choose the port that unblocks it.
        if !flow.is_blocked() {
            let half = usize::from(packet.flow() != table_key);
            let flags = packet.tcp().map(Tcp::flags);
            flow.ingress.note(half, BridgePort::of(frame.mark()), flags, &self.shared.active_ports);
        }
        let is_syn = |tcp: &Tcp| tcp.flags() & (Tcp::SYN | Tcp::ACK) == Tcp::SYN;
        if flow.is_blocked() && packet.tcp().is_some_and(is_syn) && packet.payload().is_empty() {
            return self.inspect_alone(key, frame, packet);
        }
        flow.is_reversed = table_key != key;
        let verdict = self.inspect(flow, key, frame, packet);
        if frame.mark() & mark::ENDS_FLOW != 0 {
            self.close(flow, key);
        }
        verdict
    }

    /// Finds or creates the frame's flow, inspects the frame, and accounts for the flow's memory.
    #[inline]
    pub fn judge(
        &mut self,
        flows: &mut Flows,
        frame: &Frame,
        bucket: Bucket,
        now: Time,
    ) -> Verdict {
        let marks = frame.mark();
        let packet = network::packet(frame).ok()?;
        let key =
            if marks & mark::TO_CLIENT != 0 { packet.flow().reversed() } else { packet.flow() };
        let table_key = key.min(key.reversed());
        let known = if marks & mark::TRACKED != 0 {
            if flows.lacks_room_for(bucket, &table_key) {
                self.evict(flows, Shortage::Entries, now);
            }
            Some(flows.get_or_insert(bucket, table_key, now, || self.new_flow(&table_key)))
        } else {
            flows.get(bucket, &table_key, now)
        };
        let Some(flow) = known else { return self.inspect_alone(key, frame, &packet) };

        let memory_before = flow.memory();
        flow.offloaded.take_back_for_syn(&packet, table_key, self.cx);
        let verdict = self.judge_in_flow(flow, key, frame, &packet);
        let bypasses = self.shared.settings.bypass && self.shared.is_inline();
        if bypasses && verdict.is_none() && offload::begins_encryption(flow, frame, &packet) {
            flow.state.action.get_or_insert(Action::Pass);
        }
        let is_ordinary = packet.tcp().is_none_or(|it| it.flags() & (Tcp::SYN | Tcp::RST) == 0);
        if flow.state.action.is_some() && is_ordinary && marks & mark::ENDS_FLOW == 0 {
            offload::offer(flow, frame, bucket, bypasses, self.cx);
        }
        let memory = flow.memory();
        let has_ended = marks & mark::ENDS_FLOW != 0 && !flow.is_blocked();
        if memory != memory_before {
            flows.reweigh(bucket, memory_before, memory);
        }
        if has_ended {
            flows.remove(bucket, &table_key);
        } else if memory > memory_before {
            self.make_room_in_memory(flows, now);
        }
        verdict
    }
}
