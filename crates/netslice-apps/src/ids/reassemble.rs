//! The second stage: which [connection](super::connection) a packet is of, and room for new ones.

use super::connection::{Connection, MAX_HELD, Segment};
use super::early::{self, Holder};
use super::eviction::{Worth, is_same_network};
use super::health::Limit;
use super::ingress::Port;
use super::mark::{self, Clock};
use super::memory::Held;
use super::network;
use super::table::{FairTable, Shortage, Victim};
use super::warm::warm;
use super::{IDLE, Ids, OPEN_IDLE, Shared};
use netslice::wire::header::Tcp;
use netslice::{Batch, Bucket, Buckets, Context, Frame, Needs, Replication, Stage, Status, Time};
use std::any::Any;
use std::net::IpAddr;
use std::sync::Arc;

struct Tables {
    connections: FairTable<Box<Connection>>,
    holders: FairTable<Holder>,
}

impl Buckets for Tables {
    fn move_bucket(&mut self, bucket: Bucket, to: &mut dyn Any) {
        let Some(to) = to.downcast_mut::<Self>() else { return };
        self.connections.move_bucket(bucket, &mut to.connections);
        self.holders.move_bucket(bucket, &mut to.holders);
    }
}

/// Marks each frame with its place in its flow. It picks up connections in their middle too.
pub struct Reassemble {
    shared: Arc<Shared>,
    tables: Tables,
    clock: Clock,
}

impl Reassemble {
    /// One replica.
    pub fn new(ids: &Ids) -> Self {
        let tables = Tables {
            connections: FairTable::new(ids.0.settings.max_flows as usize, IDLE),
            holders: FairTable::new(MAX_HELD, IDLE),
        };
        Reassemble { shared: Arc::clone(&ids.0), tables, clock: Clock::default() }
    }

    /// If the connection goes on, the next stage sees it begin again, and knows that state was lost.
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

    /// Evicts connections whose gaps are not being filled. If that is not enough, it returns the host
    /// that is to hold no more. Its connections stay, since TCP will repeat what is refused.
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

    #[inline]
    fn take(&mut self, mut frame: Frame, cx: &mut Context) {
        let bucket = Bucket::of(mark::hosts(&mut frame));
        let now = self.clock.now;
        let mut state = frame.mark();
        if state & mark::SETTLED != 0 {
            return cx.send(0, frame);
        }
        let Ok(packet) = network::packet(&frame) else { return cx.send(0, frame) };
        let flow = packet.flow();
        let segment = Segment::of(&packet);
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

        // Or the last ACK of every connection would begin another.
        let may_begin =
            segment.is_none_or(|it| !it.has(Tcp::RST) && (it.len > 0 || it.has(Tcp::SYN)));
        if may_begin
            && self.tables.connections.lacks_room_for(bucket, &key)
            && let Some(victim) = self.tables.connections.victim(Shortage::Entries, now)
        {
            self.evict(&victim, Limit::Flows, cx);
        }
        let is_under_way =
            segment.is_some_and(|it| it.len > 0 && it.flags & (Tcp::SYN | Tcp::ACK) == Tcp::ACK);
        let begin = || {
            state |= mark::BEGINS_FLOW;
            let mut connection = Box::new(Connection::new(from, &packet, segment));
            if is_under_way && self.shared.is_inline() {
                connection.establish();
            }
            connection
        };
        let known = if may_begin {
            Some(self.tables.connections.get_or_insert(bucket, key, now, begin))
        } else {
            self.tables.connections.get(bucket, &key, now)
        };
        let Some(connection) = known else {
            let is_answer = !Connection::new(0, &packet, segment).is_client(0);
            state |= if is_under_way { mark::ESTABLISHED } else { 0 };
            frame.set_mark(state | mark::LONE | if is_answer { mark::TO_CLIENT } else { 0 });
            return cx.send(0, frame);
        };

        let segment =
            connection.check_port(from, Port::of(state), segment, &self.shared.active_ports);
        let held_before = connection.early_weight();
        if let Some(segment) = segment
            && connection.is_replaced(from, segment)
        {
            connection.flush(&self.shared.segments, cx);
            connection.restart(from, &packet, segment);
            state |= mark::BEGINS_FLOW;
        }
        frame.set_mark(state | connection.note(from, segment));
        let Some(segment) = segment else { return cx.send(0, frame) };
        let is_over = connection.take(from, segment, frame, may_wait, &self.shared, cx);
        let weight = connection.early_weight();
        if weight != held_before {
            let holder = Holder { sender, is_confirmed: connection.is_confirmed(), weight };
            early::update(&mut self.tables.holders, bucket, key, holder, now);
        }
        if is_over {
            self.tables.connections.remove(bucket, &key);
        }
    }

    fn expire(&mut self, now: Time, cx: &mut Context) {
        let Tables { connections, holders } = &mut self.tables;
        let fails_closed = self.shared.settings.fails_closed();
        connections.expire(
            now,
            |it, idle| fails_closed && it.is_open() && it.early_weight() == 0 && idle < OPEN_IDLE,
            |bucket, key, mut connection| {
                holders.remove(bucket, &key);
                connection.flush(&self.shared.segments, cx);
            },
        );
    }
}

impl Stage for Reassemble {
    fn needs(&self) -> Needs {
        Held::needs(MAX_HELD)
            .replication(Replication::ByFlow(mark::hosts))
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
        warm(batch, &self.tables.connections, |_, _| {});
        batch.drain().for_each(|frame| self.take(frame, cx));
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
        self.tables.holders.drain(|_, _, _| {});
        self.tables
            .connections
            .drain(|_, _, mut connection| connection.flush(&self.shared.segments, cx));
    }
}
