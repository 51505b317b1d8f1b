//! The first stage: checks headers and checksums, reassembles IP fragments, and finds port scans.

mod defragment;
mod scans;

pub use defragment::MAX_FRAGMENTS;
pub use scans::Scans;

use crate::common::reassembly::HeldFragment;
use crate::ids::health::Limit;
use crate::ids::ingress::BridgePort;
use crate::ids::mark::{self, PacketClock};
use crate::ids::network::{self, has_bad_checksum};
use crate::ids::table::memcap::FrameCap;
use crate::ids::table::{FairTable, Shortage};
use crate::ids::{Ids, IdsShared, Mode};
use defragment::{Datagram, Joined, MAX_PER_DATAGRAM};
use netslice::port::Intake;
use netslice::wire::Malformed;
use netslice::{Batch, Bucket, Buckets, Context, Frame, Needs, Replication, Stage, Status, Time};
use std::sync::Arc;
use std::time::Duration;

const ONWARD: usize = 0;
const LOG: usize = 1;
const FRAGMENT_TIMEOUT: Duration = Duration::from_secs(15);

/// The kind of a frame that has passed the checks.
enum Decoded {
    Whole,
    Fragment,
}

/// The stage that decodes packets. Frames leave by output 0, and port scan alerts by output 1.
///
/// Fragments wait until their datagram is complete, so that none passes before all have been
/// inspected.
pub struct Decode {
    shared: Arc<IdsShared>,
    datagrams: FairTable<Datagram>,
    clock: PacketClock,
}

impl Decode {
    /// Creates one replica.
    pub fn new(ids: &Ids) -> Self {
        Decode {
            shared: Arc::clone(&ids.0),
            datagrams: FairTable::new(MAX_FRAGMENTS, FRAGMENT_TIMEOUT),
            clock: PacketClock::default(),
        }
    }

    /// Validates a frame, and shows it to the port scan detector. The error is the drop reason.
    #[inline]
    fn check(&self, frame: &Frame, cx: &mut Context) -> Result<Decoded, &'static str> {
        let settings = &self.shared.settings;
        let is_inline = self.shared.is_inline();
        match network::packet(frame) {
            // The receiver ignores such a packet, so it could serve an insertion attack.
            Ok(packet) if (is_inline || settings.verify_checksums) && has_bad_checksum(&packet) => {
                Err("bad_checksum")
            }
            Ok(packet) if packet.is_fragment() => Ok(Decoded::Fragment),
            Ok(packet) if !settings.no_port_scans => {
                self.shared.scans.watch(&packet, frame, LOG, &self.shared.health.limits, cx);
                Ok(Decoded::Whole)
            }
            Ok(_) | Err(Malformed::NotIp) => Ok(Decoded::Whole),
            Err(_) if defragment::parse(frame).is_some() => Ok(Decoded::Fragment),
            Err(fault) => Err(fault.reason()),
        }
    }

    #[cold]
    fn add_fragment(&mut self, mut frame: Frame, cx: &mut Context) {
        let bucket = Bucket::of(mark::host_pair_hash(&mut frame));
        let now = self.clock.now;
        let Some(fragment) = defragment::parse(&frame) else {
            return cx.discard(frame, "bad_fragment");
        };
        let key = defragment::datagram_key(&fragment);
        self.make_room(cx);
        let held = self.datagrams.peek(bucket, &key).map_or(0, |datagram| datagram.fragments.len());
        if held == MAX_PER_DATAGRAM || !self.shared.fragments.take(&frame) {
            return self.overflow(frame, cx);
        }
        self.datagrams.reweigh(bucket, 0, FrameCap::weight(&frame));
        let datagram = self.datagrams.get_or_insert(bucket, key, now, Datagram::default);
        let is_complete = datagram.add(fragment, frame);
        if !is_complete {
            return;
        }
        let Some(datagram) = self.datagrams.remove(bucket, &key) else { return };
        let outcome = self.send_joined(&datagram, cx);
        release(datagram, outcome, &self.shared, cx);
    }

    /// Sends a complete datagram on as a pseudo packet. The error is the reason to drop its fragments.
    fn send_joined(&self, datagram: &Datagram, cx: &mut Context) -> Result<(), &'static str> {
        let Joined { mut frame, has_conflict } = datagram.join(cx).ok_or("bad_fragment")?;
        cx.count("overlap_conflicts", u64::from(has_conflict));
        let checked = if has_conflict && self.shared.is_inline() {
            Err("overlap_conflict")
        } else {
            self.check(&frame, cx)
        };
        let reason = match checked {
            Ok(Decoded::Whole) => {
                frame.set_mark(frame.mark() | mark::PSEUDO | mark::FIRST_PSEUDO);
                cx.send(ONWARD, frame);
                return Ok(());
            }
            Ok(Decoded::Fragment) => "bad_fragment",
            Err(reason) => reason,
        };
        cx.consume(frame);
        Err(reason)
    }

    /// Evicts datagrams while this replica holds more than its share of fragments.
    fn make_room(&mut self, cx: &mut Context) {
        while self.shared.fragments.is_crowded_by(self.datagrams.weight(), cx) {
            let Some(victim) = self.datagrams.victim(Shortage::Weight, self.clock.now) else {
                return;
            };
            let (bucket, key) = victim.place;
            let Some(datagram) = self.datagrams.remove(bucket, &key) else { return };
            for HeldFragment { frame, .. } in datagram.fragments {
                self.shared.fragments.give_back(&frame);
                self.overflow(frame, cx);
            }
        }
    }

    /// Passes or drops a fragment for which there is no room.
    fn overflow(&self, mut frame: Frame, cx: &mut Context) {
        if self.shared.is_inline() && self.shared.settings.fail_open {
            self.shared.count(Limit::Fragments, cx);
            frame.set_mark(frame.mark() | mark::BYPASS);
            cx.send(ONWARD, frame);
        } else {
            self.shared.health.limits.note(Limit::Fragments, cx);
            cx.discard(frame, Limit::Fragments.name());
        }
    }

    fn expire(&mut self, now: Time, cx: &mut Context) {
        let incomplete = |_, _, datagram| release(datagram, Err("incomplete"), &self.shared, cx);
        self.datagrams.expire(now, |_, _| false, incomplete);
    }
}

/// Sends on the original fragments of a datagram, or drops them all for the reason in `outcome`.
fn release(
    datagram: Datagram,
    outcome: Result<(), &'static str>,
    shared: &IdsShared,
    cx: &mut Context,
) {
    for HeldFragment { mut frame, .. } in datagram.fragments {
        shared.fragments.give_back(&frame);
        frame.set_mark(frame.mark() | mark::INHERITS_VERDICT);
        match outcome {
            Ok(()) => cx.send(ONWARD, frame),
            Err(reason) => cx.discard(frame, reason),
        }
    }
}

impl Stage for Decode {
    fn needs(&self) -> Needs {
        let intake = match self.shared.settings.mode {
            Mode::Watch => Intake::copies().direction(None).requiring_transit(),
            Mode::Offline | Mode::Inline => Intake::transit(),
        };
        FrameCap::needs(MAX_FRAGMENTS)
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
        for mut frame in batch.drain() {
            frame.set_mark(side);
            match self.check(&frame, cx) {
                Ok(Decoded::Whole) => cx.send(ONWARD, frame),
                Ok(Decoded::Fragment) => self.add_fragment(frame, cx),
                Err(reason) => cx.discard(frame, reason),
            }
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
        self.datagrams
            .drain(|_, _, datagram| release(datagram, Err("incomplete"), &self.shared, cx));
    }
}
