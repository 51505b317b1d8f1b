//! The inbound path of one sequence space: loss repair and reordering, and then decompression.

use super::accelerator::Accelerator;
use super::dedup;
use super::format::{self, Header};
use super::reception::{Arrivals, SpaceReception, min_delay};
use super::repair::{Decoder, DecoderCounters, PacketSink, Verdict};
use crate::gateway::shared::{TunnelView, lock};
use crate::gateway::{LAN, outer};
use netslice::wire::ether_type;
use netslice::wire::header::Ethernet;
use netslice::{Batch, Context, Frame, Time};
use std::time::Duration;

/// The most held packets that are released at once, so that the LAN's port can take them.
const BURST: usize = 256;

/// The context for receiving one run of frames, or for running a sequence space's timer.
pub struct Receiver<'a> {
    pub mark: u32,
    pub tunnel: &'a TunnelView,
    pub accelerator: &'a Accelerator,
    pub space: u8,
    pub state: &'a mut SpaceReception,
    /// The packets that are in order. Their Ethernet headers are still to be written.
    pub ordered: &'a mut Batch,
    pub cx: &'a mut Context,
}

/// Drops a frame, and tells the control plane if it shows that the two ends do not match.
pub fn discard(frame: Frame, reason: &'static str, tunnel: &TunnelView, cx: &mut Context) {
    if reason == "mismatch" {
        tunnel.observed.note_mismatch();
    }
    cx.discard(frame, reason);
}

/// A sink that copies the decoder's packets into new frames, until `ordered` has `most`.
fn frame_sink<'a>(
    ordered: &'a mut Batch,
    most: usize,
    cx: &'a mut Context,
) -> impl PacketSink + use<'a> {
    move |packet: &[u8]| {
        if ordered.len() >= most {
            return false;
        }
        let Some(mut frame) = cx.alloc(Ethernet::LEN + packet.len()) else { return false };
        frame[Ethernet::LEN..].copy_from_slice(packet);
        ordered.push(frame);
        true
    }
}

/// Gives a numbered packet to the decoder. Returns `None` if no encoder could have sent it.
#[inline]
fn decode(
    decoder: &mut Decoder,
    header: Header,
    body: &[u8],
    now: Time,
    out: &mut impl PacketSink,
) -> Option<Verdict> {
    if body.len() > format::LONGEST + dedup::HEADER {
        return None;
    }
    decoder.note_clock(header.sequence()?.clock);
    match header {
        Header::Data { sequence, back, resend_millis } => {
            decoder.note_resend_millis(resend_millis);
            Some(decoder.packet(sequence.number, back, body, now, out))
        }
        Header::Repair { sequence, stride, count, lens } => {
            let is_valid = decoder.repair(sequence.number, [stride, count], lens, body, now, out);
            is_valid.then_some(Verdict::Held)
        }
        Header::Resent { sequence } => Some(decoder.resent(sequence.number, body, now, out)),
        Header::Probe { sequence, kept, resend_millis } => {
            decoder.note_resend_millis(resend_millis);
            decoder.probe(sequence.number, kept, now, out);
            Some(Verdict::Held)
        }
        Header::Plain { .. } | Header::Report { .. } => None,
    }
}

impl Receiver<'_> {
    /// Decodes and delivers `run`. Returns when to call [`release`](Self::release).
    pub fn receive(&mut self, run: &mut Batch) -> Option<Time> {
        let now = self.cx.now();
        let has_fec = self.state.decoder.is_some();
        let mut arrivals = Arrivals::default();
        for mut frame in run.drain() {
            let header = Header::read(&frame).filter(|it| it.sequence().is_some() == has_fec);
            let Some(header) = header else {
                discard(frame, "mismatch", self.tunnel, self.cx);
                continue;
            };
            arrivals.packets += 1;
            arrivals.bytes += self.tunnel.wire_len(frame.len() - Ethernet::LEN) as u64;
            arrivals.has_probe |= matches!(header, Header::Probe { .. });
            frame.trim_front(header.len());
            let Some((decoder, sequence)) = self.state.decoder.as_mut().zip(header.sequence())
            else {
                self.ordered.push(frame);
                continue;
            };
            if !decoder.may_skip_to(sequence.number, now) {
                self.cx.discard(frame, "stale");
                continue;
            }
            let delay = format::clock(now).wrapping_sub(sequence.clock);
            arrivals.least_delay = Some(min_delay(arrivals.least_delay, delay));
            let verdict = {
                let out = &mut frame_sink(self.ordered, usize::MAX, self.cx);
                decode(decoder, header, &frame[Ethernet::LEN..], now, out)
            };
            match verdict {
                Some(Verdict::Pass) => self.ordered.push(frame),
                Some(Verdict::Held) => self.cx.consume(frame),
                Some(Verdict::Duplicate) => self.cx.discard(frame, "repaired_already"),
                Some(Verdict::TooLate) => self.cx.discard(frame, "resent_late"),
                None => self.cx.discard(frame, "malformed"),
            }
        }
        let again = self.release(false);
        lock(&self.accelerator.reception).record(self.space, &arrivals);
        self.state.record(&arrivals, now);
        again
    }

    /// Delivers the packets that need not wait any longer, or with `is_last` all. Returns when to
    /// call again.
    pub fn release(&mut self, is_last: bool) -> Option<Time> {
        let mut again = None;
        if let Some(decoder) = &mut self.state.decoder {
            let now = self.cx.now();
            let hold = if is_last { Some(Duration::ZERO) } else { self.accelerator.features.hold };
            let most = if is_last { usize::MAX } else { self.ordered.len() + BURST };
            again = decoder.release(now, hold, &mut frame_sink(self.ordered, most, self.cx));
            let counters = std::mem::take(&mut decoder.counters);
            self.publish(counters);
        }
        self.deliver();
        again
    }

    fn publish(&mut self, counters: DecoderCounters) {
        let DecoderCounters { expected, arrived, repaired, unrepaired, held } = counters;
        let report = &mut lock(&self.accelerator.reception).report;
        report.expected += expected;
        report.arrived += arrived;
        let counts = [
            ("expected", expected),
            ("repaired", repaired),
            ("unrepaired", unrepaired),
            ("held", held),
        ];
        for (name, count) in counts {
            if count > 0 {
                self.cx.count(name, count);
            }
        }
    }

    /// Decompresses the packets in `ordered`, and sends them towards the LAN.
    fn deliver(&mut self) {
        let era = self.state.era;
        let decompressor = self.state.decompressor.as_mut();
        let with_log = decompressor.zip(self.accelerator.received_log.as_ref());
        let mut decompression = with_log.map(|(decompressor, log)| decompressor.start(log, era));
        for mut frame in self.ordered.drain() {
            let expanded = match (dedup::has_header(&frame[Ethernet::LEN..]), &mut decompression) {
                (true, Some(decompression)) => decompression.decompress(&mut frame, self.cx),
                (true, None) => Err("mismatch"),
                (false, _) => Ok(()),
            };
            if let Err(reason) = expanded {
                discard(frame, reason, self.tunnel, self.cx);
                continue;
            }
            let is_ipv6 = frame.get(Ethernet::LEN).is_some_and(|first| first >> 4 == 6);
            let kind = if is_ipv6 { ether_type::IPV6 } else { ether_type::IPV4 };
            outer::write_ethernet(&mut frame, kind);
            frame.set_mark(self.mark);
            self.cx.send(LAN, frame);
        }
    }
}
