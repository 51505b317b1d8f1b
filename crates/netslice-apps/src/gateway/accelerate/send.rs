//! The outbound path of one sequence space: deduplication, then pacing, then loss repair.

use super::accelerator::{Accelerator, SpaceSender};
use super::earliest;
use super::format::{self, Acknowledgement, Header, SEQUENCE_SPACES, Sequence};
use super::pacer::Schedule;
use super::repair::{Encoder, MAX_LAYERS, RepairGroup, RepairPlan, USUAL_HOLD};
use crate::common::delay_line::{DelayLine, SMALL_FRAME};
use crate::gateway::WAN;
use crate::gateway::outer;
use crate::gateway::shared::{TunnelView, lock};
use netslice::wire::header::Ethernet;
use netslice::{Batch, Context, Frame, Time};
use std::sync::MutexGuard;
use std::time::Duration;

/// A packet is accepted only if the queue also has room for the repairs that it may complete.
const ROOM: usize = 1 + MAX_LAYERS;
/// What a frame has besides its body.
const FRAME_OVERHEAD: usize = Ethernet::LEN + format::NUMBERED;
/// The time between two copies of a resent packet.
const COPY_SPACING: Duration = Duration::from_millis(3);
/// How much later than another slice's packet one may be handled at the receiver, besides its hold.
const SLICE_SKEW: Duration = Duration::from_millis(50);

/// The context for sending one run of a tunnel's frames, or for running its timer.
pub struct Sender<'a> {
    mark: u32,
    tunnel: &'a TunnelView,
    accelerator: &'a Accelerator,
    /// This replica's sequence space.
    space: u8,
    plan: RepairPlan,
    schedule: Schedule<'a>,
    delay_line: &'a mut DelayLine,
    cx: &'a mut Context,
    /// The bytes of headers, repairs, resent packets and reports, which are counted on drop.
    overhead: usize,
}

impl<'a> Sender<'a> {
    pub fn new(
        mark: u32,
        tunnel: &'a TunnelView,
        accelerator: &'a Accelerator,
        delay_line: &'a mut DelayLine,
        cx: &'a mut Context,
    ) -> Self {
        let space = (cx.replica() % SEQUENCE_SPACES) as u8;
        let schedule = accelerator.pacer.schedule(cx.now());
        let plan = accelerator.plan();
        Sender { mark, tunnel, accelerator, space, plan, schedule, delay_line, cx, overhead: 0 }
    }

    /// Sends `frame` now, or queues it for its departure time. Returns its length on the wire.
    #[inline]
    fn emit(&mut self, frame: Frame) -> usize {
        self.emit_at(self.schedule.time(), frame)
    }

    /// Like [`emit`](Self::emit), at a time of the caller's. The frame counts against the rate too.
    #[inline]
    fn emit_at(&mut self, time: Time, frame: Frame) -> usize {
        let len = self.tunnel.wire_len(frame.len() - Ethernet::LEN);
        self.schedule.spend(len);
        if time <= self.cx.now() && self.delay_line.next().is_none_or(|next| next > time) {
            self.cx.send(WAN, frame);
        } else if let Err(frame) = self.delay_line.push(time, frame) {
            self.cx.discard(frame, "over_rate");
        }
        len
    }

    #[inline]
    fn sequence(&self, number: u32, time: Time) -> Sequence {
        Sequence { space: self.space, number, clock: format::clock(time) }
    }

    #[inline]
    fn resend_millis(&self) -> u16 {
        self.plan.resend_for.as_millis() as u16
    }

    /// Allocates a frame with `header` and room for a body of `len` bytes.
    #[inline]
    fn new_frame(&mut self, header: Header, traffic_class: u8, len: usize) -> Option<Frame> {
        let Some(mut frame) = self.cx.alloc(Ethernet::LEN + header.len() + len) else {
            self.cx.count_lost_copy();
            return None;
        };
        header.write(self.accelerator.epoch, traffic_class, &mut frame);
        frame.set_mark(self.mark);
        Some(frame)
    }

    #[inline]
    fn repair(
        &mut self,
        encoder: &Encoder,
        group @ RepairGroup { last, stride, count }: RepairGroup,
    ) {
        let (len, lens) = encoder.measure(group);
        let sequence = self.sequence(last as u32, self.schedule.time());
        let header = Header::Repair { sequence, stride, count, lens };
        if let Some(mut frame) = self.new_frame(header, 0, len) {
            encoder.write(group, &mut frame[Ethernet::LEN + header.len()..]);
            self.overhead += self.emit(frame);
        }
    }

    /// Sends a frame with `body` at `time`, ahead of the queue. Returns its length on the wire,
    /// or zero if there is no buffer.
    fn send_ahead(&mut self, header: Header, traffic_class: u8, body: &[u8], time: Time) -> usize {
        let Some(mut frame) = self.new_frame(header, traffic_class, body.len()) else { return 0 };
        frame[Ethernet::LEN + header.len()..].copy_from_slice(body);
        let len = self.emit_at(time, frame);
        self.overhead += len;
        len
    }

    /// Sends a report about the peer's sequence `space`. Returns how long it takes at the tunnel's
    /// rate.
    pub fn report(&mut self, space: u8, body: &[u8]) -> Duration {
        let len = self.send_ahead(Header::Report { space }, 0, body, self.cx.now());
        self.schedule.duration(len)
    }

    /// Locks this replica's sequence space.
    fn lock_space(&self) -> MutexGuard<'a, Option<SpaceSender>> {
        lock(&self.accelerator.senders[usize::from(self.space)].0)
    }

    /// Resends what the peer reports missing. Returns when to call [`timer`](Self::timer).
    pub fn acknowledge(&mut self, acknowledgement: &Acknowledgement<'_>) -> Option<Time> {
        let mut slot = self.lock_space();
        let encoder = slot.as_mut()?.encoder.as_mut()?;
        let now = self.cx.now();
        let mut schedule = self.accelerator.resend_pacer.schedule(now);
        let mut resent = 0;
        encoder.set_plan(self.plan);
        encoder.acknowledge(acknowledgement, now, |missing| {
            let has_room = self.delay_line.room(missing.bytes.len() + FRAME_OVERHEAD) >= ROOM;
            if schedule.is_full() || !has_room || self.plan.resend_for.is_zero() {
                return None;
            }
            let copies = if self.plan.resends_twice || missing.is_lost_again { 2 } else { 1 };
            let mut time = schedule.time();
            for copy in 0..copies {
                // The copies are apart, so that one short burst of loss does not take both.
                time += COPY_SPACING * copy;
                let header = Header::Resent { sequence: self.sequence(missing.number, time) };
                let len = self.send_ahead(header, missing.traffic_class, missing.bytes, time);
                if len == 0 {
                    return None;
                }
                schedule.spend(len);
                resent += 1;
            }
            Some(time)
        });
        if resent > 0 {
            self.cx.count("resent", resent);
        }
        encoder.probe_at()
    }

    /// Sends the partial repairs and the probe that are due, or with `is_last` all repairs. Returns
    /// when to call again.
    pub fn timer(&mut self, is_last: bool) -> Option<Time> {
        let mut slot = self.lock_space();
        let encoder = slot.as_mut()?.encoder.as_mut()?;
        let now = self.cx.now();
        if encoder.flush_at().is_some_and(|time| is_last || time <= now) {
            encoder.flush(|encoder, group| self.repair(encoder, group));
        }
        encoder.expire(now);
        if encoder.probe_at().is_some_and(|time| time <= now) {
            let (number, kept) = encoder.probe(now);
            let sequence = self.sequence(number, now);
            let header = Header::Probe { sequence, kept, resend_millis: self.resend_millis() };
            self.send_ahead(header, 0, &[], now);
        }
        earliest([encoder.flush_at(), encoder.probe_at()])
    }

    /// Until when other slices' packets may overtake the ones that are sent now.
    fn overtaken_until(&self) -> Option<Time> {
        let has_fec = self.accelerator.features.fec.is_some();
        let longest_hold = self.plan.resend_for.max(self.plan.repair_within).max(USUAL_HOLD);
        let hold = if has_fec { longest_hold } else { Duration::ZERO };
        (self.cx.replicas() > 1).then(|| self.cx.now() + hold + SLICE_SKEW)
    }

    /// Compresses, encodes and paces `run`. Returns when to call [`timer`](Self::timer).
    pub fn send(&mut self, run: &mut Batch) -> Option<Time> {
        let accelerator = self.accelerator;
        let now = self.cx.now();
        let mut slot = self.lock_space();
        let SpaceSender { encoder, compressor } =
            slot.get_or_insert_with(|| accelerator.new_sender(self.space));
        let with_cache = compressor.as_mut().zip(accelerator.sent_cache.as_ref());
        let mut compressor = with_cache
            .map(|(compressor, cache)| compressor.start(cache, now, self.overtaken_until()));
        if let Some(encoder) = encoder {
            encoder.set_plan(self.plan);
        }
        let resend_millis = self.resend_millis();
        let mut sent = 0;
        let mut saved = 0;
        let mut headers = 0;
        for mut frame in run.drain() {
            if self.schedule.is_full()
                || self.delay_line.room(frame.len() + format::NUMBERED) < ROOM
            {
                self.cx.discard(frame, "over_rate");
                continue;
            }
            // ECN is cleared, since a repaired packet has no outer header to carry a congestion
            // mark.
            let class = outer::inner_protocol(&frame).1 & !3;
            let len = frame.len();
            let removed =
                compressor.as_mut().map_or(0, |compressor| compressor.compress(&mut frame));
            // A frame that has shrunk moves to a small buffer, since the queue counts it as small.
            if len > SMALL_FRAME
                && frame.len() <= SMALL_FRAME
                && let Some(copy) = self.cx.duplicate(&frame)
            {
                self.cx.consume(std::mem::replace(&mut frame, copy));
            }
            let header = match encoder {
                Some(encoder) => {
                    let time = self.schedule.time();
                    let (number, back) = encoder.push(&frame[Ethernet::LEN..], class, time);
                    Some(Header::Data {
                        sequence: self.sequence(number, time),
                        back,
                        resend_millis,
                    })
                }
                None => compressor.as_ref().map(|_| Header::Plain { space: self.space }),
            };
            if header
                .is_some_and(|header| header.wrap(accelerator.epoch, class, &mut frame).is_err())
            {
                self.cx.discard(frame, "too_long");
            } else {
                sent = sent + len - Ethernet::LEN;
                saved += removed;
                headers += frame.len() + removed - len;
                self.emit(frame);
            }
            if let Some(encoder) = encoder {
                for layer in 0..MAX_LAYERS {
                    if let Some(group) = encoder.due(layer) {
                        self.repair(encoder, group);
                    }
                }
                encoder.expire(now);
            }
        }
        self.overhead += headers;
        self.cx.count("data_bytes", sent as u64);
        if compressor.is_some() {
            self.cx.count("saved_bytes", saved as u64);
        }
        let encoder = encoder.as_ref()?;
        earliest([encoder.flush_at(), encoder.probe_at()])
    }
}

impl Drop for Sender<'_> {
    fn drop(&mut self) {
        if self.overhead > 0 {
            self.cx.count("overhead_bytes", self.overhead as u64);
        }
    }
}
