//! The second stage: finds each packet's [connection], and makes room for new ones.

mod connection;
mod early;
mod runs;

pub use connection::MAX_EARLY_SEGMENTS;

use crate::ids::health::Limit;
use crate::ids::ingress::BridgePort;
use crate::ids::mark::{self, PacketClock};
use crate::ids::network;
use crate::ids::table::eviction::{Worth, is_same_network};
use crate::ids::table::memcap::FrameCap;
use crate::ids::table::prefetch::prefetch_flows;
use crate::ids::table::{FairTable, Shortage, Victim};
use crate::ids::{ESTABLISHED_TIMEOUT, IDLE_TIMEOUT, Ids, IdsShared};
use connection::{Connection, Segment};
use early::EarlyHolder;
use netslice::wire::header::Tcp;
use netslice::wire::protocol;
use netslice::{Batch, Bucket, Buckets, Context, Frame, Needs, Replication, Stage, Status, Time};
use runs::Runs;
use std::any::Any;
use std::net::IpAddr;
use std::sync::Arc;

/// The protocols besides TCP whose packets form flows, as in Suricata. The last two are ESP and SCTP.
const HAVE_FLOWS: [u8; 5] = [protocol::UDP, protocol::ICMP, protocol::ICMPV6, 50, 132];

/// The state that moves with a bucket when the stage is remapped.
struct Tables {
    connections: FairTable<Box<Connection>>,
    holders: FairTable<EarlyHolder>,
}

impl Buckets for Tables {
    fn move_bucket(&mut self, bucket: Bucket, to: &mut dyn Any) {
        let Some(to) = to.downcast_mut::<Self>() else { return };
        self.connections.move_bucket(bucket, &mut to.connections);
        self.holders.move_bucket(bucket, &mut to.holders);
    }
}

/// The stage that tracks flows and orders TCP segments. It marks each frame with its place in its
/// flow, and also picks up connections midstream.
pub struct Reassemble {
    shared: Arc<IdsShared>,
    tables: Tables,
    clock: PacketClock,
    runs: Runs,
    /// Scratch space, which is empty between calls.
    whole_run: Vec<Frame>,
}

impl Reassemble {
    /// Creates one replica.
    pub fn new(ids: &Ids) -> Self {
        let tables = Tables {
            connections: FairTable::new(ids.0.settings.max_flows as usize, IDLE_TIMEOUT),
            holders: FairTable::new(MAX_EARLY_SEGMENTS, IDLE_TIMEOUT),
        };
        Reassemble {
            shared: Arc::clone(&ids.0),
            tables,
            clock: PacketClock::default(),
            runs: Runs::default(),
            whole_run: Vec::new(),
        }
    }

    /// Removes a connection. If that goes on, the next stage sees it begin again, and so learns
    /// that state was lost.
    #[cold]
    fn evict(&mut self, victim: &Victim, limit: Limit, cx: &mut Context) {
        let (bucket, key) = victim.place;
        self.tables.holders.remove(bucket, &key);
        if let Some(mut connection) = self.tables.connections.remove(bucket, &key) {
            connection.flush(&self.shared.segments, cx);
        }
        if victim.worth > Worth::Stale {
            self.shared.count(limit, cx);
        }
    }

    #[inline]
    fn has_too_many_early(&self, cx: &Context) -> bool {
        self.shared.segments.is_crowded_by(self.tables.holders.weight(), cx)
    }

    /// Evicts connections whose gaps are not being filled. If that frees too little, returns the
    /// host that may hold no more segments. That host's connections stay, since TCP retransmits
    /// what is refused.
    #[cold]
    fn make_room_for_early(&mut self, cx: &mut Context) -> Option<IpAddr> {
        while self.has_too_many_early(cx) {
            let victim = self.tables.holders.victim(Shortage::Weight, self.clock.now)?;
            if victim.worth == Worth::Confirmed {
                return Some(victim.owner);
            }
            self.evict(&victim, Limit::Segments, cx);
        }
        None
    }

    /// Updates the frame's flow, marks the frame, and sends it on.
    #[inline]
    fn track(&mut self, mut frame: Frame, cx: &mut Context) {
        let bucket = Bucket::of(mark::steering_hash(&mut frame));
        let now = self.clock.now;
        let mut marks = frame.mark();
        if marks & mark::INHERITS_VERDICT != 0 {
            return cx.send(0, frame);
        }
        let Ok(packet) = network::packet(&frame) else { return cx.send(0, frame) };
        let flow = packet.flow();
        let segment = Segment::of(&packet);
        // Both directions share one key. `from` is 0 if the packet goes the way of that key.
        let (key, from) = std::cmp::min((flow, 0), (flow.reversed(), 1));
        let sender = flow.source().ip();

        let mut may_wait = true;
        if self.has_too_many_early(cx)
            && let Some(segment) = segment
            && self
                .tables
                .connections
                .peek(bucket, &key)
                .is_some_and(|it| it.is_early(from, segment))
            && let Some(heaviest) = self.make_room_for_early(cx)
        {
            may_wait = !is_same_network(heaviest, sender);
        }

        let is_passive = !self.shared.is_inline();
        // Inline, a bare ACK begins no flow, or the last ACK of every connection would begin another.
        let may_begin = match segment {
            Some(segment) if segment.has(Tcp::RST) => false,
            Some(segment) => is_passive || segment.len > 0 || segment.has(Tcp::SYN),
            None => HAVE_FLOWS.contains(&flow.protocol()),
        };
        if may_begin
            && self.tables.connections.lacks_room_for(bucket, &key)
            && let Some(victim) = self.tables.connections.victim(Shortage::Entries, now)
        {
            self.evict(&victim, Limit::Flows, cx);
        }
        let is_midstream =
            segment.is_some_and(|it| may_begin && it.flags & (Tcp::SYN | Tcp::ACK) == Tcp::ACK);
        let new_connection = || {
            let mut connection = Connection::new(from, &packet, segment);
            if is_midstream {
                connection.establish();
            }
            connection
        };
        let begin = || {
            marks |= mark::BEGINS_FLOW;
            Box::new(new_connection())
        };
        let known = if may_begin {
            Some(self.tables.connections.get_or_insert(bucket, key, now, begin))
        } else {
            self.tables.connections.get(bucket, &key, now)
        };
        let Some(connection) = known else {
            let is_answer = !Connection::new(0, &packet, segment).is_client(0);
            frame.set_mark(marks | mark::OUT_OF_STREAM | mark::flag_if(is_answer, mark::TO_CLIENT));
            return cx.send(0, frame);
        };

        let held_before = connection.early_weight();
        if segment.is_some_and(|segment| connection.is_reopened_by(from, segment)) {
            connection.flush(&self.shared.segments, cx);
            **connection = new_connection();
            marks |= mark::BEGINS_FLOW;
        }
        connection.check_direction(from, &packet);
        let segment =
            connection.check_port(from, BridgePort::of(marks), segment, &self.shared.active_ports);
        if let Some(segment) = segment
            && connection.is_replaced(from, segment)
        {
            connection.flush(&self.shared.segments, cx);
            connection.restart(from, &packet, segment);
            marks |= mark::BEGINS_FLOW;
        }
        frame.set_mark(marks | connection.note(from, segment));
        let Some(segment) = segment else { return cx.send(0, frame) };
        let is_over = connection.add_segment(from, segment, frame, may_wait, &self.shared, cx);
        let weight = connection.early_weight();
        if weight != held_before {
            let holder = EarlyHolder { sender, is_confirmed: connection.is_confirmed(), weight };
            early::update(&mut self.tables.holders, bucket, key, holder, now);
        }
        connection.is_closed |= is_over;
        if is_over && !is_passive {
            self.tables.connections.remove(bucket, &key);
        }
    }

    fn expire(&mut self, now: Time, cx: &mut Context) {
        let Tables { connections, holders } = &mut self.tables;
        let fails_closed = self.shared.settings.fails_closed();
        connections.expire(
            now,
            |it, idle| {
                fails_closed && it.is_open() && it.early_weight() == 0 && idle < ESTABLISHED_TIMEOUT
            },
            |bucket, key, mut connection| {
                holders.remove(bucket, &key);
                connection.flush(&self.shared.segments, cx);
            },
        );
    }
}

impl Stage for Reassemble {
    fn needs(&self) -> Needs {
        FrameCap::needs(MAX_EARLY_SEGMENTS)
            .replication(Replication::ByFlow(mark::steering_hash))
            .may_be_bypassed()
            .inputs(1..=1)
            .outputs(1..=1)
    }

    fn flows(&mut self) -> Option<&mut dyn Buckets> {
        Some(&mut self.tables)
    }

    fn start(&mut self, cx: &mut Context) {
        self.timer(cx);
    }

    fn process(&mut self, batch: &mut Batch, cx: &mut Context) {
        let now = self.clock.follow(batch);
        prefetch_flows(batch, &self.tables.connections, |_, _| {});
        let mut whole_run = std::mem::take(&mut self.whole_run);
        for frame in batch.drain() {
            if frame.mark() & mark::RUN_SENDER == 0 {
                self.track(frame, cx);
            } else {
                self.runs.add(frame, &mut whole_run, cx);
                whole_run.drain(..).for_each(|frame| self.track(frame, cx));
            }
        }
        self.whole_run = whole_run;
        self.expire(now, cx);
    }

    fn timer(&mut self, cx: &mut Context) {
        let now = self.clock.tick(cx);
        self.make_room_for_early(cx);
        self.expire(now, cx);
    }

    fn status(&mut self, status: &mut Status, cx: &mut Context) {
        let replica = cx.replica().to_string();
        let flows = self.tables.connections.len() as f64;
        status.gauge("ids_flows", "Flows that a replica follows.", &[("replica", &replica)], flows);
        let held = self.shared.segments.used() as f64;
        status.gauge(
            "ids_early_segments",
            "TCP segments that wait for a gap to be filled.",
            &[],
            held,
        );
    }

    fn finish(&mut self, cx: &mut Context) {
        self.runs.finish(cx);
        self.tables.holders.drain(|_, _, _| {});
        self.tables
            .connections
            .drain(|_, _, mut connection| connection.flush(&self.shared.segments, cx));
    }
}
