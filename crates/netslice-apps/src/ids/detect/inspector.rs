//! Takes a packet to its flow, inspects it there, and handles flows that end, restart or are evicted.

use super::compile::{CompiledRule, RuleSet};
use super::flow::Flow;
use super::inspect::{Inspection, Scratch, Turn};
use super::offload;
use super::stream::Stream;
use crate::common::app_layer::{App, mail_or_file_command};
use crate::ids::health::Limit;
use crate::ids::ingress::BridgePort;
use crate::ids::log::lines::Lines;
use crate::ids::log::record::Record;
use crate::ids::network::Layers;
use crate::ids::rules::{Action, Scope};
use crate::ids::table::eviction::Worth;
use crate::ids::table::{FairTable, Shortage};
use crate::ids::{Event, IDLE_TIMEOUT, IdsShared, mark, network};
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
    pub lines: &'a mut Lines,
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

fn verdict_of(inspection: &Inspection<'_>) -> Verdict {
    let reason = if inspection.has_given_up { UNINSPECTED } else { "rule" };
    (inspection.verdict == Action::Drop).then_some(reason)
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
        packet: Option<&'a Layers<'a>>,
    ) -> (Inspection<'a>, &'a mut [Stream; 2], &'a mut Scratch) {
        if flow.generation != self.set.generation {
            flow.generation = self.set.generation;
            flow.address_sets = None;
            for stream in &mut flow.streams {
                stream.renumber(self.set);
            }
        }
        let key = if to_client { key.reversed() } else { key };
        let header = flow.header(&key, to_client, &self.set.common_sets);
        let verdict = flow.state.action.unwrap_or_default();
        let Inspector { shared, set, .. } = *self;
        let inspection = Inspection {
            shared,
            set,
            cx: self.cx,
            lines: self.lines,
            state: &mut flow.state,
            packet,
            key,
            header,
            to_client,
            time: flow.last,
            verdict,
            has_given_up: false,
        };
        (inspection, &mut flow.streams, self.scratch)
    }

    /// Decides the rules that were waiting for more data, and frees the flow's streams. A blocked
    /// flow stays blocked.
    fn close(&mut self, flow: &mut Flow, key: FlowKey, packet: Option<&Layers<'_>>) {
        for to_client in [false, true] {
            let (mut inspection, streams, scratch) = self.open(flow, key, to_client, packet);
            if inspection.state.action.is_none() {
                streams[usize::from(to_client)].end(&mut inspection, scratch);
            }
            if to_client {
                inspection.end_transactions();
            }
        }
        self.shared.memory.give_back(flow.streams.iter().map(|stream| stream.charged).sum());
        flow.streams = Default::default();
    }

    /// Closes a flow, logs it with the `reason` for its end, and frees its variables.
    fn finish(&mut self, flow: &mut Flow, key: FlowKey, reason: &str) {
        self.close(flow, key, None);
        self.shared.memory.give_back(flow.state.memory());
        flow.state.forget_variables();
        let traffic = std::mem::take(&mut flow.state.traffic);
        if traffic.packets == [0; 2] || !self.shared.settings.events.contains(&Event::Flow) {
            return;
        }
        let record =
            Record { app: flow.state.phase.app, icmp: flow.icmp, ..Record::new(key, flow.last) };
        let state = match (flow.is_closed, flow.state.phase.is_established) {
            (true, _) => "closed",
            (_, true) => "established",
            _ => "new",
        };
        self.lines.send(self.cx, |out| {
            record.write("flow", out, |json| {
                json.object("flow", |json| {
                    traffic.write(json);
                    json.time("end", flow.last);
                    json.number("age", flow.last.since(traffic.start).as_secs());
                    json.text("state", state);
                    json.text("reason", reason);
                    json.flag("alerted", flow.state.has_alerted);
                })
            })
        });
    }

    /// Finishes a flow that leaves the table, and records it if it must not be picked up again.
    pub fn retire(&mut self, table_key: FlowKey, mut flow: Box<Flow>, reason: &str) {
        if let Some(lost_flows) = &self.shared.lost_flows
            && flow.must_not_resume()
        {
            lost_flows.insert(&table_key, flow.is_answered());
        }
        let key = flow.to_server(table_key);
        self.finish(&mut flow, key, reason);
    }

    /// Evicts one flow, and returns whether there was one.
    #[cold]
    fn evict(&mut self, flows: &mut Flows, shortage: Shortage, now: Time) -> bool {
        let Some(victim) = flows.victim(shortage, now) else { return false };
        let (bucket, table_key) = victim.place;
        let Some(flow) = flows.remove(bucket, &table_key) else { return false };
        self.retire(table_key, flow, "forced");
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
        let layers = Layers::of(packet, frame);
        let payload = layers.payload;
        let to_client = frame.mark() & mark::TO_CLIENT != 0;
        let has = |flag| marks & flag != 0;
        let overlap = if has(mark::IN_STREAM) { marks & mark::OVERLAP_LEN } else { 0 };
        let new = new_bytes(marks, payload);
        let earlier = flow.state.phase;
        flow.last = flow.last.max(frame.timestamp());
        flow.note(marks, packet.tcp().map(Tcp::flags), new.len());
        flow.count(marks, &layers, new.len());
        let is_now_established = has(mark::ESTABLISHED) && !earlier.is_established;
        flow.state.phase.is_established |= is_now_established;
        if !to_client && flow.state.sizes[0] == new.len() as u64 && earlier.app.is_none() {
            // The server's greeting has come first, and its rules have to know the protocol now.
            flow.state.phase.app = mail_or_file_command(new)
                .filter(|&app| app == App::Smtp || key.destination().port() != 110);
        }
        // New data ends the other direction's message, and an established flow may complete its rules.
        if flow.state.action.is_none() && (!new.is_empty() || is_now_established) {
            let (mut inspection, streams, scratch) =
                self.open(flow, key, !to_client, Some(&layers));
            let other = &mut streams[usize::from(!to_client)];
            if new.is_empty() {
                other.try_again(&mut inspection, scratch)
            } else {
                other.end_turn(&mut inspection, scratch)
            }
        }
        if let Some(action) = flow.state.action {
            let reason = if flow.state.is_uninspected { UNINSPECTED } else { FLOW_BLOCKED };
            return (action == Action::Drop).then_some(reason);
        }
        let (mut inspection, streams, scratch) = self.open(flow, key, to_client, Some(&layers));
        let stream = &mut streams[usize::from(to_client)];
        let is_inline = inspection.shared.is_inline();
        let is_tcp = packet.protocol() == protocol::TCP;
        // As in Suricata, a passive detector's rules see the connection as it was before the segment.
        let phase = if is_tcp && !is_inline { earlier } else { inspection.state.phase };
        let turn = Turn { phase, is_first: has(mark::BEGINS_DIRECTION) || !has(mark::TRACKED) };
        // A segment that has no place in the stream is inspected as a stream of its own.
        let is_due = |it: &CompiledRule| !(it.tries_segments && is_tcp && has(mark::OUT_OF_STREAM));
        scratch.matched_segment.clear();
        if !has(mark::STREAM_ONLY) {
            inspection.packet(turn, is_due, scratch);
            stream.note_segment_matches(&scratch.matched_segment, &inspection);
        }
        if !is_tcp || inspection.state.is_encrypted {
            return verdict_of(&inspection);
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
        if conflicts || has(mark::OUT_OF_STREAM) {
            let is_reset = packet.tcp().is_some_and(|tcp| tcp.flags() & Tcp::RST != 0);
            Stream::inspect_apart(payload, is_reset, &mut inspection, scratch);
        }
        stream.append(new, &mut inspection, scratch);
        if has(mark::ENDS_DIRECTION) {
            stream.end(&mut inspection, scratch);
        }
        stream.charge_memory(&mut inspection);
        // The protocol was only now recognised, so the packet rules that name it get their turn.
        if inspection.state.phase.app != phase.app && !has(mark::STREAM_ONLY) {
            let turn = Turn { phase: inspection.state.phase, is_first: false };
            let is_due = |it: &CompiledRule| {
                let tests_data = it.rule.scope == Scope::Packets && !it.rule.chains.is_empty();
                it.rule.header.app.is_some() && !it.sees_streams() && (is_inline || tests_data)
            };
            let announced = inspection.state.announced;
            inspection.packet(turn, is_due, scratch);
            inspection.state.announced = announced;
        }
        // The bytes are in the stream now, so a retransmission would pass. Block the whole flow.
        if inspection.verdict == Action::Drop && !new.is_empty() {
            inspection.state.action = Some(Action::Drop);
        }
        verdict_of(&inspection)
    }

    /// Inspects nothing but the IP header of a frame.
    #[cold]
    pub fn judge_header(&mut self, frame: &Frame) -> Verdict {
        let layers = Layers::of_ip_header(frame)?;
        let mut flow = Flow::default();
        flow.last = frame.timestamp();
        let (mut inspection, _, scratch) = self.open(&mut flow, layers.key, false, Some(&layers));
        let turn = Turn { phase: inspection.state.phase, is_first: true };
        inspection.packet(turn, |it| !it.rule.has_flow_keyword, scratch);
        let verdict = verdict_of(&inspection);
        self.finish(&mut flow, layers.key, "");
        verdict
    }

    /// Inspects a packet without the state of any flow.
    fn inspect_alone(&mut self, key: FlowKey, frame: &Frame, packet: &Packet<&[u8]>) -> Verdict {
        let mut flow = Flow::default();
        let verdict = self.inspect(&mut flow, key, frame, packet);
        self.finish(&mut flow, key, "");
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
            self.finish(flow, flow.to_server(table_key), "tcp_reuse");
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
            flow.is_closed = true;
            self.close(flow, key, Some(&Layers::of(packet, frame)));
            if self.shared.is_inline() {
                self.finish(flow, key, "timeout");
            }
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
        let has_ended =
            marks & mark::ENDS_FLOW != 0 && !flow.is_blocked() && self.shared.is_inline();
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
