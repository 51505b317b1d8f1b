//! The first stage: headers, checksums, fragments and port scans.

use super::defragment::{Datagram, MAX_HELD, MAX_PIECES, Piece};
use super::mark::{self, Clock};
use super::memory::Held;
use super::{Ids, Seat, Shared};
use netslice::port::Intake;
use netslice::wire::{FlowKey, Malformed, Packet};
use netslice::{
    Batch, Bucket, Buckets, Context, FlowTable, Frame, Needs, Replication, Stage, Time,
};
use std::sync::Arc;
use std::time::Duration;

const ONWARD: usize = 0;
const LOG: usize = 1;
const PATIENCE: Duration = Duration::from_secs(15);

/// Sends frames on by output 0, and alerts by output 1. Fragments wait until their datagram is whole,
/// so that none passes before all have been inspected.
pub struct Decode {
    shared: Arc<Shared>,
    datagrams: FlowTable<FlowKey, Datagram>,
    clock: Clock,
}

impl Decode {
    /// One replica.
    pub fn new(ids: &Ids) -> Self {
        Decode {
            shared: Arc::clone(&ids.0),
            datagrams: FlowTable::new(MAX_HELD, PATIENCE),
            clock: Clock::default(),
        }
    }

    /// The error is the reason to drop it. A fragment is `false`.
    #[inline]
    fn check(&self, frame: &Frame, cx: &mut Context) -> Result<bool, &'static str> {
        let (settings, is_inline) = (&self.shared.settings, self.shared.is_inline());
        match frame.packet() {
            // The receiver would ignore it, so it could be used to mislead us.
            Ok(packet)
                if (is_inline || settings.verifies_checksums) && has_bad_checksum(&packet) =>
            {
                Err("bad_checksum")
            }
            Ok(packet) if packet.is_fragment() => Ok(false),
            Ok(packet) if settings.finds_scans => {
                self.shared.scans.watch(&packet, frame, LOG, cx);
                Ok(true)
            }
            Ok(_) | Err(Malformed::NotIp) => Ok(true),
            Err(_) if Piece::of(frame).is_some() => Ok(false),
            Err(fault) => Err(fault.reason()),
        }
    }

    #[cold]
    fn add_fragment(&mut self, mut frame: Frame, cx: &mut Context) {
        let (bucket, now) = (Bucket::of(mark::hosts(&mut frame)), self.clock.now);
        let Some((key, piece)) = Piece::of(&frame) else {
            return cx.discard(frame, "bad_fragment");
        };
        let datagram = self.datagrams.get_or_insert(bucket, key, now, Datagram::default);
        let Some(datagram) = datagram
            .filter(|it| it.pieces.len() < MAX_PIECES && self.shared.fragments.take(&frame))
        else {
            return cx.discard(frame, "fragments_full");
        };
        let Some(datagram) =
            datagram.add(piece, frame).then(|| self.datagrams.remove(bucket, &key)).flatten()
        else {
            return;
        };
        let outcome = datagram.join(cx).ok_or("bad_fragment").and_then(|(mut whole, agrees)| {
            cx.count("overlap_conflicts", u64::from(!agrees));
            let checked = if agrees || !self.shared.is_inline() {
                self.check(&whole, cx)
            } else {
                Err("overlap_conflict")
            };
            whole.set_mark(whole.mark() | mark::SHADOW | mark::OPENS);
            if checked == Ok(true) {
                cx.send(ONWARD, whole)
            } else {
                cx.consume(whole)
            }
            checked?.then_some(()).ok_or("bad_fragment")
        });
        release(datagram, outcome, &self.shared, cx);
    }

    fn expire(&mut self, now: Time, cx: &mut Context) {
        self.datagrams
            .expire(now, |_, datagram| release(datagram, Err("incomplete"), &self.shared, cx));
    }
}

/// Tunnels over IPv6 may leave out the UDP checksum (RFC 6935), and their receivers accept that.
#[inline]
fn has_bad_checksum(packet: &Packet<&[u8]>) -> bool {
    let is_absent =
        || packet.ipv6().is_some() && packet.udp().is_some_and(|udp| udp.checksum() == 0);
    !packet.checksums_are_valid() && !is_absent()
}

fn release(
    datagram: Datagram,
    outcome: Result<(), &'static str>,
    shared: &Shared,
    cx: &mut Context,
) {
    for (_, mut frame) in datagram.pieces {
        shared.fragments.give_back(&frame);
        frame.set_mark(frame.mark() | mark::SETTLED);
        match outcome {
            Ok(()) => cx.send(ONWARD, frame),
            Err(reason) => cx.discard(frame, reason),
        }
    }
}

impl Stage for Decode {
    fn needs(&self) -> Needs {
        let intake = match self.shared.settings.seat {
            Seat::Watching => Intake::copies().direction(None),
            Seat::Offline | Seat::Inline => Intake::transit(),
        };
        Held::needs(MAX_HELD)
            .intake(intake)
            .replication(Replication::ByFlow(mark::hosts))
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
        let (now, side) =
            (self.clock.follow(batch), if cx.input() == 0 { 0 } else { mark::FROM_RIGHT });
        for mut frame in batch.drain() {
            frame.set_mark(side);
            match self.check(&frame, cx) {
                Ok(true) => cx.send(ONWARD, frame),
                Ok(false) => self.add_fragment(frame, cx),
                Err(reason) => cx.discard(frame, reason),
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
