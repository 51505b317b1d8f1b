//! Deduplication, the rate limit and repairs, in that order.

use super::format::{self, Header, LANES, Place};
use super::link::Link;
use super::pace::Booking;
use super::repair::{Encoder, Named};
use crate::common::delay_line::{DelayLine, SMALL_FRAME};
use crate::gateway::WAN;
use crate::gateway::outer;
use crate::gateway::shared::{TunnelView, lock};
use netslice::wire::header::Ethernet;
use netslice::{Batch, Context, Frame, Time};
use std::time::Duration;

/// A packet is let in only if the repairs that it completes fit too.
const ROOM: usize = 5;

/// Sends for one tunnel, for one turn.
pub struct Sender<'a> {
    mark: u32,
    tunnel: &'a TunnelView,
    link: &'a Link,
    lane: u8,
    booking: Booking<'a>,
    line: &'a mut DelayLine,
    cx: &'a mut Context,
    /// On the wire, of repairs and reports.
    overhead: usize,
}

impl<'a> Sender<'a> {
    pub fn new(
        mark: u32,
        (tunnel, link): (&'a TunnelView, &'a Link),
        line: &'a mut DelayLine,
        cx: &'a mut Context,
    ) -> Self {
        let lane = (cx.replica() % LANES) as u8;
        let booking = link.pace.book(cx.now());
        Sender { mark, tunnel, link, lane, booking, line, cx, overhead: 0 }
    }

    /// Returns its length on the wire.
    #[inline]
    fn emit(&mut self, frame: Frame) -> usize {
        let time = self.booking.time();
        let len = self.tunnel.wire_len(frame.len() - Ethernet::LEN);
        self.booking.spend(len);
        if time <= self.cx.now() && self.line.next().is_none_or(|next| next > time) {
            self.cx.send(WAN, frame);
        } else if let Err(frame) = self.line.push(time, frame) {
            self.cx.discard(frame, "over_rate");
        }
        len
    }

    #[inline]
    fn place(&self, number: u32) -> Place {
        Place { lane: self.lane, number, clock: format::clock(self.booking.time()) }
    }

    #[inline]
    fn own_frame(&mut self, header: Header, len: usize) -> Option<Frame> {
        let Some(mut frame) = self.cx.alloc(Ethernet::LEN + header.len() + len) else {
            self.cx.count_lost_copy();
            return None;
        };
        header.write(self.link.epoch, 0, &mut frame);
        frame.set_mark(self.mark);
        Some(frame)
    }

    #[inline]
    fn repair(&mut self, encoder: &Encoder, named @ Named { last, stride, count }: Named) {
        let (len, lens) = encoder.measure(named);
        let header = Header::Repair { place: self.place(last as u32), stride, count, lens };
        if let Some(mut frame) = self.own_frame(header, len) {
            encoder.write(named, &mut frame[Ethernet::LEN + header.len()..]);
            self.overhead += self.emit(frame);
        }
    }

    /// It goes past the queue, so as to be fresh. Returns how long it takes at the tunnel's rate.
    pub fn report(&mut self, body: &[u8]) -> Duration {
        let Some(mut frame) = self.own_frame(Header::Report, body.len()) else {
            return Duration::ZERO;
        };
        frame[Ethernet::LEN + Header::Report.len()..].copy_from_slice(body);
        let len = self.tunnel.wire_len(frame.len() - Ethernet::LEN);
        self.booking.spend(len);
        self.overhead += len;
        self.cx.send(WAN, frame);
        self.booking.duration(len)
    }

    /// Sends the repairs that have waited long enough. Returns when to look again.
    pub fn flush(&mut self, now: Time) -> Option<Time> {
        let mut lane = lock(&self.link.encoders[usize::from(self.lane)].0);
        let encoder = lane.as_mut()?;
        if encoder.flush_at()? <= now {
            encoder.flush(|encoder, named| self.repair(encoder, named));
        }
        encoder.flush_at()
    }

    /// Returns when to [`flush`](Self::flush).
    pub fn send(&mut self, run: &mut Batch) -> Option<Time> {
        let link = self.link;
        let mut shrinker = link.shrinker.as_ref().map(lock);
        let mut lane = link.features.fec.map(|_| lock(&link.encoders[usize::from(self.lane)].0));
        let mut encoder = lane.as_mut().map(|lane| lane.get_or_insert_with(|| link.new_encoder()));
        encoder.iter_mut().for_each(|encoder| encoder.set_code(link.code()));
        let mut sent = 0;
        let mut saved = 0;
        let mut headers = 0;
        for mut frame in run.drain() {
            if self.booking.is_full() || self.line.room(frame.len() + format::REPAIR) < ROOM {
                self.cx.discard(frame, "over_rate");
                continue;
            }
            // A repaired packet has no outer header to bring a congestion mark, so none is invited.
            let class = outer::carried(&frame).1 & !3;
            let len = frame.len();
            let left_out = shrinker.as_mut().map_or(0, |shrinker| shrinker.shrink(&mut frame));
            // It must not take a large buffer into the queue as a small frame.
            if len > SMALL_FRAME
                && frame.len() <= SMALL_FRAME
                && let Some(copy) = self.cx.duplicate(&frame)
            {
                self.cx.consume(std::mem::replace(&mut frame, copy));
            }
            let header = match &mut encoder {
                Some(encoder) => {
                    let (number, back) = encoder.push(&frame[Ethernet::LEN..], self.booking.time());
                    Some(Header::Data { place: self.place(number), back })
                }
                None => shrinker.as_ref().map(|_| Header::Plain),
            };
            if header.is_some_and(|header| header.wrap(link.epoch, class, &mut frame).is_err()) {
                self.cx.discard(frame, "too_long");
            } else {
                sent = sent + len - Ethernet::LEN;
                saved += left_out;
                headers += frame.len() + left_out - len;
                self.emit(frame);
            }
            for (encoder, layer) in
                encoder.iter().flat_map(|it| (0..4).map(move |layer| (it, layer)))
            {
                encoder.due(layer).into_iter().for_each(|named| self.repair(encoder, named));
            }
        }
        self.overhead += headers;
        self.cx.count("data_bytes", sent as u64);
        if shrinker.is_some() {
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
