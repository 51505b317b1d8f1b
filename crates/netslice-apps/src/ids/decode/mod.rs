//! The first stage: checks headers and checksums, reassembles IP fragments, opens tunnels, and finds port scans.

mod defragment;
mod scans;
mod tunnel;

pub use defragment::MAX_FRAGMENTS;
pub use scans::Scans;

use crate::ids::health::Limit;
use crate::ids::ingress::BridgePort;
use crate::ids::mark::{self, PacketClock};
use crate::ids::network::{self, Layers, has_bad_checksum};
use crate::ids::origin::Origin;
use crate::ids::table::memcap::FrameCap;
use crate::ids::table::{FairTable, Shortage};
use crate::ids::{Ids, IdsShared, Mode};
use defragment::{Datagram, Joined, MAX_PER_DATAGRAM};
use netslice::port::Intake;
use netslice::wire::header::Ethernet;
use netslice::wire::{Malformed, Packet};
use netslice::{Batch, Bucket, Buckets, Context, Frame, Needs, Replication, Stage, Status, Time};
use std::sync::Arc;
use std::time::Duration;

const ONWARD: usize = 0;
const LOG: usize = 1;
const FRAGMENT_TIMEOUT: Duration = Duration::from_secs(15);
/// The buffers for the copies that one batch may need.
const COPIES: usize = 4096;
/// How many tunnels a packet may be in.
const MAX_DEPTH: u8 = 8;

/// The kind of a frame that has passed the checks.
enum Decoded {
    /// With whether an [`Origin`] can follow it.
    Whole(bool),
    Fragment,
    /// With a copy of what it carries, and the origin of that.
    Tunnel(Frame, Origin),
}

/// The stage that decodes packets. Frames leave by output 0, and port scan alerts by output 1.
///
/// Fragments wait until their datagram is complete, so that none passes before all have been
/// inspected.
pub struct Decode {
    shared: Arc<IdsShared>,
    datagrams: FairTable<Datagram>,
    clock: PacketClock,
    /// The frames that wait for the verdict on the packet that is being decoded, the outermost first.
    carriers: Vec<Frame>,
    /// How many frames have come.
    count: u64,
}

impl Decode {
    /// Creates one replica.
    pub fn new(ids: &Ids) -> Self {
        Decode {
            shared: Arc::clone(&ids.0),
            datagrams: FairTable::new(MAX_FRAGMENTS, FRAGMENT_TIMEOUT),
            clock: PacketClock::default(),
            carriers: Vec::new(),
            count: 0,
        }
    }

    /// Validates a frame, and shows it to the port scan detector. The error is the drop reason.
    #[inline]
    fn check(
        &self,
        frame: &Frame,
        origin: Origin,
        cx: &mut Context,
    ) -> Result<Decoded, &'static str> {
        let settings = &self.shared.settings;
        let is_inline = self.shared.is_inline();
        let packet = match network::packet(frame) {
            // The receiver ignores such a packet, so it could serve an insertion attack.
            Ok(packet) if (is_inline || settings.verify_checksums) && has_bad_checksum(&packet) => {
                return Err("bad_checksum");
            }
            Ok(packet) if packet.is_fragment() => return Ok(Decoded::Fragment),
            Ok(packet) => packet,
            Err(Malformed::NotIp) => return self.open(frame, None, origin, cx),
            Err(_) if defragment::parse(frame).is_some() => return Ok(Decoded::Fragment),
            Err(fault) => return Err(fault.reason()),
        };
        if !settings.no_port_scans {
            self.shared.scans.watch(&packet, frame, LOG, &self.shared.health.limits, cx);
        }
        self.open(frame, Some(&packet), origin, cx)
    }

    /// Copies what a tunnel carries, if the frame is of one.
    #[inline]
    fn open(
        &self,
        frame: &Frame,
        packet: Option<&Packet<&[u8]>>,
        origin: Origin,
        cx: &mut Context,
    ) -> Result<Decoded, &'static str> {
        let whole = Decoded::Whole(packet.is_some_and(|it| !network::lacks_length(it)));
        let found = packet.map_or_else(|| tunnel::in_frame(frame), tunnel::in_packet);
        let Some(tunnel::Inner { kind, bytes }) = found else { return Ok(whole) };
        let header_len = if kind.is_some() { Ethernet::LEN } else { 0 };
        // The copy gets a buffer with room for its origin.
        let len = header_len + bytes.len();
        let copy =
            (origin.depth < MAX_DEPTH).then(|| cx.alloc_like(frame, len + size_of::<Origin>()));
        let Some(mut inner) = copy.flatten() else {
            self.shared.count(Limit::Tunnels, cx);
            let fails_closed = self.shared.settings.fails_closed();
            return if fails_closed { Err(Limit::Uninspected.name()) } else { Ok(whole) };
        };
        inner.truncate(len);
        inner[..header_len].fill(0);
        if let Some(kind) = kind {
            inner[header_len - 2..header_len].copy_from_slice(&kind.to_be_bytes());
        }
        inner[header_len..].copy_from_slice(bytes);
        inner.set_mark(frame.mark() & mark::FROM_RIGHT | mark::PSEUDO);
        let is_damaged = match network::packet(&inner) {
            Ok(packet) => network::lacks_length(&packet) && packet.ports().is_some(),
            Err(Malformed::NotIp) => false,
            Err(_) => defragment::parse(&inner).is_none(),
        };
        if is_damaged {
            // No receiver would take it, and the port may not be a tunnel's at all.
            cx.count("unopened_tunnels", 1);
            cx.consume(inner);
            return Ok(whole);
        }
        Ok(Decoded::Tunnel(inner, origin.inside(packet.map(Packet::flow))))
    }

    /// Sends a frame on, after what it carries.
    #[inline]
    fn decode(&mut self, mut frame: Frame, mut origin: Origin, cx: &mut Context) {
        // Fragments at any depth wait in the bucket of the frame that was received, which is this replica's.
        let mut bucket = None;
        loop {
            match self.check(&frame, origin, cx) {
                Ok(Decoded::Whole(takes_origin)) => {
                    if takes_origin {
                        origin.append_to(&mut frame);
                    }
                    return self.send(frame, cx);
                }
                Ok(Decoded::Tunnel(inner, inner_origin)) => {
                    bucket.get_or_insert_with(|| Bucket::of(mark::host_pair_hash(&mut frame)));
                    origin.append_to(&mut frame);
                    self.carriers.push(std::mem::replace(&mut frame, inner));
                    origin = inner_origin;
                }
                Ok(Decoded::Fragment) => {
                    let own =
                        *bucket.get_or_insert_with(|| Bucket::of(mark::host_pair_hash(&mut frame)));
                    let Some(joined) = self.add_fragment(frame, origin, own, cx) else { return };
                    frame = joined;
                    origin = origin.reassembled();
                }
                Err(reason) => {
                    if reason != "bad_checksum" {
                        self.show_header(&frame, origin, cx);
                    }
                    self.carriers.push(frame);
                    return self.drop_carriers(reason, cx);
                }
            }
        }
    }

    /// Sends the innermost packet, and then the frames that have brought it.
    #[inline]
    fn send(&mut self, mut frame: Frame, cx: &mut Context) {
        if self.carriers.is_empty() {
            return cx.send(ONWARD, frame);
        }
        let is_inline = self.shared.is_inline();
        let run = mark::flag_if(is_inline, mark::run_of(cx.replica()));
        frame.set_mark(frame.mark() | mark::FIRST_PSEUDO | run);
        let bucket = Bucket::of(mark::steering_hash(&mut frame));
        cx.send(ONWARD, frame);
        // Only a verdict makes it worth taking a tunnel's packets away from their own flow.
        let following = mark::flag_if(is_inline, mark::following(bucket));
        let mut left = self.carriers.len();
        for is_pseudo in [true, false] {
            let is_due = |carrier: &mut Frame| (carrier.mark() & mark::PSEUDO != 0) == is_pseudo;
            for mut carrier in self.carriers.extract_if(.., is_due) {
                left -= 1;
                let end = mark::flag_if(is_inline && left == 0, mark::ENDS_RUN);
                carrier.set_mark(carrier.mark() | following | run | end);
                cx.send(ONWARD, carrier);
            }
        }
    }

    #[cold]
    fn drop_carriers(&mut self, reason: &'static str, cx: &mut Context) {
        self.carriers.drain(..).for_each(|frame| drop_frame(frame, reason, cx));
    }

    /// Has the rules see the IP header of a frame that may get no further. Inline, it is dropped or seen later.
    #[cold]
    fn show_header(&self, frame: &Frame, origin: Origin, cx: &mut Context) {
        if !self.shared.is_inline()
            && Layers::of_ip_header(frame).is_some()
            && let Some(mut copy) = cx.duplicate(frame)
        {
            origin.append_to(&mut copy);
            copy.set_mark(mark::PSEUDO | mark::BYPASS | mark::HEADER_ONLY);
            cx.send(ONWARD, copy);
        }
    }

    /// Returns the datagram if the fragment completes it. The frames that it came in are then the carriers.
    #[cold]
    fn add_fragment(
        &mut self,
        frame: Frame,
        origin: Origin,
        bucket: Bucket,
        cx: &mut Context,
    ) -> Option<Frame> {
        let Some(fragment) = defragment::parse(&frame) else {
            self.carriers.push(frame);
            self.drop_carriers("bad_fragment", cx);
            return None;
        };
        self.show_header(&frame, origin, cx);
        if !self.shared.is_inline() {
            self.carriers.drain(..).for_each(|carrier| cx.send(ONWARD, carrier));
        }
        let key = defragment::datagram_key(&fragment, origin.depth);
        self.make_room(cx);
        let held = self.datagrams.peek(bucket, &key).map_or(0, |datagram| datagram.fragments.len());
        let weight = self.carriers.iter().chain([&frame]).map(|it| FrameCap::weight(it)).sum();
        if held == MAX_PER_DATAGRAM || !self.shared.fragments.take_weight(weight) {
            for frame in self.carriers.drain(..).chain([frame]) {
                overflow(frame, &self.shared, cx);
            }
            return None;
        }
        self.datagrams.reweigh(bucket, 0, weight);
        let datagram = self.datagrams.get_or_insert(bucket, key, self.clock.now, Datagram::default);
        if !datagram.add(fragment, frame, &mut self.carriers, weight) {
            return None;
        }
        let datagram = self.datagrams.remove(bucket, &key)?;
        let joined = datagram.join(cx);
        let header_only = mark::flag_if(self.shared.is_inline(), mark::HEADER_ONLY);
        self.carriers.extend(datagram.release(mark::INHERITS_VERDICT | header_only, &self.shared));
        let Some(Joined { mut frame, has_conflict }) = joined else {
            self.drop_carriers("bad_fragment", cx);
            return None;
        };
        cx.count("overlap_conflicts", u64::from(has_conflict));
        let is_fragment = defragment::parse(&frame).is_some();
        if is_fragment || (has_conflict && self.shared.is_inline()) {
            cx.consume(frame);
            self.drop_carriers(if is_fragment { "bad_fragment" } else { "overlap_conflict" }, cx);
            return None;
        }
        frame.set_mark(frame.mark() & mark::FROM_RIGHT | mark::PSEUDO);
        Some(frame)
    }

    /// Evicts datagrams while this replica holds more than its share of fragments.
    fn make_room(&mut self, cx: &mut Context) {
        while self.shared.fragments.is_crowded_by(self.datagrams.weight(), cx) {
            let Some(victim) = self.datagrams.victim(Shortage::Weight, self.clock.now) else {
                return;
            };
            let (bucket, key) = victim.place;
            let Some(datagram) = self.datagrams.remove(bucket, &key) else { return };
            datagram.release(0, &self.shared).for_each(|frame| overflow(frame, &self.shared, cx));
        }
    }

    fn expire(&mut self, now: Time, cx: &mut Context) {
        self.datagrams.expire(now, |_, _| false, |_, _, it| drop_incomplete(it, &self.shared, cx));
    }
}

/// Only a frame that was received counts as dropped.
fn drop_frame(frame: Frame, reason: &'static str, cx: &mut Context) {
    if frame.mark() & mark::PSEUDO == 0 { cx.discard(frame, reason) } else { cx.consume(frame) }
}

fn drop_incomplete(datagram: Datagram, shared: &IdsShared, cx: &mut Context) {
    datagram.release(0, shared).for_each(|frame| drop_frame(frame, "incomplete", cx));
}

/// Passes or drops a fragment for which there is no room.
fn overflow(mut frame: Frame, shared: &IdsShared, cx: &mut Context) {
    if shared.is_inline() && shared.settings.fail_open {
        shared.count(Limit::Fragments, cx);
        frame.set_mark(frame.mark() | mark::BYPASS);
        cx.send(ONWARD, frame);
    } else {
        shared.health.limits.note(Limit::Fragments, cx);
        drop_frame(frame, Limit::Fragments.name(), cx);
    }
}

impl Stage for Decode {
    fn needs(&self) -> Needs {
        let intake = match self.shared.settings.mode {
            Mode::Watch => Intake::copies().direction(None).requiring_transit(),
            Mode::Offline | Mode::Inline => Intake::transit(),
        };
        FrameCap::needs(MAX_FRAGMENTS + COPIES)
            .intake(intake)
            .replication(Replication::ByFlow(mark::host_pair_hash))
            .joins_sides()
            .may_be_bypassed()
            .inputs(1..=2)
            .outputs(2..=2)
    }

    fn flows(&mut self) -> Option<&mut dyn Buckets> {
        Some(&mut self.datagrams)
    }

    fn start(&mut self, cx: &mut Context) {
        self.timer(cx);
    }

    fn process(&mut self, batch: &mut Batch, cx: &mut Context) {
        let now = self.clock.follow(batch);
        let side = if cx.input() == 0 { 0 } else { mark::FROM_RIGHT };
        if self.shared.is_inline() && !batch.is_empty() {
            self.shared.active_ports.note(BridgePort::of(side));
        }
        // With several replicas, none knows a frame's place in the capture.
        let is_numbered = self.shared.settings.mode == Mode::Offline && cx.replicas() == 1;
        for mut frame in batch.drain() {
            frame.set_mark(side);
            self.count += 1;
            self.decode(frame, Origin::numbered(if is_numbered { self.count } else { 0 }), cx);
        }
        self.expire(now, cx);
    }

    fn timer(&mut self, cx: &mut Context) {
        let now = self.clock.tick(cx);
        self.make_room(cx);
        self.expire(now, cx);
    }

    fn status(&mut self, status: &mut Status, _: &mut Context) {
        let held = self.shared.fragments.used() as f64;
        status.gauge("ids_fragments", "Fragments that wait for their datagram.", &[], held);
    }

    fn finish(&mut self, cx: &mut Context) {
        self.datagrams.drain(|_, _, datagram| drop_incomplete(datagram, &self.shared, cx));
    }
}
