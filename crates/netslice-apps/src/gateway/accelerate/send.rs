//! The outbound path: deduplication, then pacing, then FEC encoding.

use super::accelerator::Accelerator;
use super::format::{self, Header, SEQUENCE_SPACES, Sequence};
use super::pacer::Schedule;
use super::repair::{Encoder, MAX_LAYERS, RepairGroup};
use crate::common::delay_line::{DelayLine, SMALL_FRAME};
use crate::gateway::WAN;
use crate::gateway::outer;
use crate::gateway::shared::{TunnelView, lock};
use netslice::wire::header::Ethernet;
use netslice::{Batch, Context, Frame, Time};
use std::time::Duration;

/// A packet is accepted only if the queue also has room for the repairs that it may complete.
const ROOM: usize = 1 + MAX_LAYERS;

/// The context for sending one run of a tunnel's frames, or for running its timer.
pub struct Sender<'a> {
    mark: u32,
    tunnel: &'a TunnelView,
    accelerator: &'a Accelerator,
    /// This replica's sequence space.
    space: u8,
    schedule: Schedule<'a>,
    delay_line: &'a mut DelayLine,
    cx: &'a mut Context,
    /// The bytes of headers, repairs and reports, which are counted on drop.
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
        Sender { mark, tunnel, accelerator, space, schedule, delay_line, cx, overhead: 0 }
    }

    /// Sends `frame` now, or queues it for its departure time. Returns its length on the wire.
    #[inline]
    fn emit(&mut self, frame: Frame) -> usize {
        let time = self.schedule.time();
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
    fn sequence(&self, number: u32) -> Sequence {
        Sequence { space: self.space, number, clock: format::clock(self.schedule.time()) }
    }

    /// Allocates a frame with `header` and room for a body of `len` bytes.
    #[inline]
    fn new_frame(&mut self, header: Header, len: usize) -> Option<Frame> {
        let Some(mut frame) = self.cx.alloc(Ethernet::LEN + header.len() + len) else {
            self.cx.count_lost_copy();
            return None;
        };
        header.write(self.accelerator.epoch, 0, &mut frame);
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
        let header = Header::Repair { sequence: self.sequence(last as u32), stride, count, lens };
        if let Some(mut frame) = self.new_frame(header, len) {
            encoder.write(group, &mut frame[Ethernet::LEN + header.len()..]);
            self.overhead += self.emit(frame);
        }
    }

    /// Sends a receiver report. It bypasses the queue, so that it is fresh. Returns how long it
    /// takes at the tunnel's rate.
    pub fn report(&mut self, body: &[u8]) -> Duration {
        let Some(mut frame) = self.new_frame(Header::Report, body.len()) else {
            return Duration::ZERO;
        };
        frame[Ethernet::LEN + Header::Report.len()..].copy_from_slice(body);
        let len = self.tunnel.wire_len(frame.len() - Ethernet::LEN);
        self.schedule.spend(len);
        self.overhead += len;
        self.cx.send(WAN, frame);
        self.schedule.duration(len)
    }

    /// Sends the partial repairs if they have waited long enough. Returns when to call again.
    pub fn flush(&mut self, now: Time) -> Option<Time> {
        let mut slot = lock(&self.accelerator.encoders[usize::from(self.space)].0);
        let encoder = slot.as_mut()?;
        if encoder.flush_at()? <= now {
            encoder.flush(|encoder, group| self.repair(encoder, group));
        }
        encoder.flush_at()
    }

    /// Compresses, encodes and paces `run`. Returns when to call [`flush`](Self::flush).
    pub fn send(&mut self, run: &mut Batch) -> Option<Time> {
        let accelerator = self.accelerator;
        let mut compressor = accelerator.compressor.as_ref().map(lock);
        let mut slot = accelerator
            .features
            .fec
            .map(|_| lock(&accelerator.encoders[usize::from(self.space)].0));
        let mut encoder =
            slot.as_mut().map(|slot| slot.get_or_insert_with(|| accelerator.new_encoder()));
        if let Some(encoder) = &mut encoder {
            encoder.set_code(accelerator.code());
        }
        let mut sent = 0;
        let mut saved = 0;
        let mut headers = 0;
        for mut frame in run.drain() {
            if self.schedule.is_full() || self.delay_line.room(frame.len() + format::REPAIR) < ROOM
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
            let header = match &mut encoder {
                Some(encoder) => {
                    let (number, back) =
                        encoder.push(&frame[Ethernet::LEN..], self.schedule.time());
                    Some(Header::Data { sequence: self.sequence(number), back })
                }
                None => compressor.as_ref().map(|_| Header::Plain),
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
            if let Some(encoder) = &encoder {
                for layer in 0..MAX_LAYERS {
                    if let Some(group) = encoder.due(layer) {
                        self.repair(encoder, group);
                    }
                }
            }
        }
        self.overhead += headers;
        self.cx.count("data_bytes", sent as u64);
        if compressor.is_some() {
            self.cx.count("saved_bytes", saved as u64);
        }
        encoder?.flush_at()
    }
}

impl Drop for Sender<'_> {
    fn drop(&mut self) {
        if self.overhead > 0 {
            self.cx.count("overhead_bytes", self.overhead as u64);
        }
    }
}
