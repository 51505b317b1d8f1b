//! The inbound path: FEC decoding and reordering, and then decompression.

use super::accelerator::{Accelerator, Arrivals, min_delay};
use super::dedup;
use super::format::{self, Header, Sequence};
use super::repair::{Decoder, DecoderCounters, PacketSink, Verdict};
use crate::gateway::shared::{TunnelView, lock};
use crate::gateway::{LAN, outer};
use netslice::wire::ether_type;
use netslice::wire::header::Ethernet;
use netslice::{Batch, Context, Frame, Time};
use std::sync::MutexGuard;
use std::time::Duration;

/// The most held packets that are released at once, so that the LAN's port can take them.
const BURST: usize = 256;

/// A decoder that stays locked for consecutive packets of its sequence space.
struct LockedDecoder<'a> {
    space: u8,
    guard: MutexGuard<'a, Option<(u32, Decoder)>>,
}

/// The packets that wait behind a gap.
#[derive(Clone, Copy, Default)]
pub struct Holding {
    /// When to call [`Receiver::release`].
    pub until: Option<Time>,
    /// One bit for each sequence space that holds packets.
    pub spaces: u16,
}

/// The context for receiving one run of a tunnel's frames, or for running its timer.
pub struct Receiver<'a> {
    pub mark: u32,
    pub tunnel: &'a TunnelView,
    pub accelerator: &'a Accelerator,
    /// The packets that are in order. Their Ethernet headers are still to be written.
    pub ordered: &'a mut Batch,
    pub cx: &'a mut Context,
    /// What the decoders still hold afterwards.
    pub holding: Holding,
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

impl<'a> Receiver<'a> {
    fn discard(&mut self, frame: Frame, reason: &'static str) {
        if reason == "mismatch" {
            self.tunnel.observed.note_mismatch();
        }
        self.cx.discard(frame, reason);
    }

    /// Locks the decoder of a sequence space, and resets it if the generation has changed.
    fn lock_decoder(&self, space: u8, generation: u32) -> Option<LockedDecoder<'a>> {
        let mut locked = lock(&self.accelerator.decoders.get(usize::from(space))?.0);
        let (known, decoder) = locked.get_or_insert_with(|| (generation, Decoder::new()));
        if std::mem::replace(known, generation) != generation {
            decoder.reset();
        }
        Some(LockedDecoder { space, guard: locked })
    }

    /// Releases up to `most` packets from a decoder, unlocks it and publishes its counters.
    fn unlock_decoder(&mut self, mut locked: LockedDecoder<'_>, hold: Duration, most: usize) {
        let Some((_, decoder)) = &mut *locked.guard else { return };
        let now = self.cx.now();
        let most = most.saturating_add(self.ordered.len());
        if let Some(again) =
            decoder.release(now, hold, &mut frame_sink(self.ordered, most, self.cx))
        {
            self.holding.until = Some(self.holding.until.map_or(again, |until| until.min(again)));
            self.holding.spaces |= 1 << locked.space;
        }
        let DecoderCounters { expected, arrived, repaired, unrepaired, held } =
            std::mem::take(&mut decoder.counters);
        drop(locked);
        let report = &mut lock(&self.accelerator.receiver_state).report;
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

    /// Releases the packets whose hold has expired in the given sequence spaces, or with `is_last`
    /// all their packets.
    pub fn release(&mut self, spaces: u16, is_last: bool) {
        let generation = lock(&self.accelerator.receiver_state).report.generation;
        let hold = if is_last { Duration::ZERO } else { self.accelerator.features.hold };
        let most = if is_last { usize::MAX } else { BURST };
        for space in 0..format::SEQUENCE_SPACES as u8 {
            if spaces >> space & 1 != 0
                && let Some(locked) = self.lock_decoder(space, generation)
            {
                self.unlock_decoder(locked, hold, most);
            }
        }
        self.deliver();
    }

    /// Decodes and delivers `run`, whose frames all have the same epoch or all lack our header.
    pub fn receive(&mut self, run: &mut Batch) {
        let now = self.cx.now();
        let hold = self.accelerator.features.hold;
        let has_fec = self.accelerator.features.fec.is_some();
        let Some(epoch) = run.first().and_then(|frame| format::epoch(frame)) else {
            return run.drain().for_each(|frame| self.discard(frame, "mismatch"));
        };
        let Some(generation) = lock(&self.accelerator.receiver_state).admit(epoch, now) else {
            return self.cx.discard_all(run, "stale");
        };
        let mut current = None::<LockedDecoder<'_>>;
        let mut arrivals = Arrivals::default();
        for mut frame in run.drain() {
            let header = match Header::read(&frame) {
                Some(Header::Report) => {
                    match self
                        .accelerator
                        .on_report(&frame[Ethernet::LEN + Header::Report.len()..], now)
                    {
                        Ok(()) => self.cx.consume(frame),
                        Err(reason) => self.discard(frame, reason),
                    }
                    continue;
                }
                Some(header @ Header::Plain) if !has_fec => header,
                Some(header @ (Header::Data { .. } | Header::Repair { .. })) if has_fec => header,
                _ => {
                    self.discard(frame, "mismatch");
                    continue;
                }
            };
            arrivals.packets += 1;
            arrivals.bytes += self.tunnel.wire_len(frame.len() - Ethernet::LEN) as u64;
            frame.trim_front(header.len());
            let (Header::Data { sequence, .. } | Header::Repair { sequence, .. }) = header else {
                self.ordered.push(frame);
                continue;
            };
            let delay = format::clock(now).wrapping_sub(sequence.clock);
            arrivals.least_delay = Some(min_delay(arrivals.least_delay.unwrap_or(delay), delay));
            if current.as_ref().is_none_or(|locked| locked.space != sequence.space) {
                if let Some(locked) = current.take() {
                    self.unlock_decoder(locked, hold, BURST);
                }
                current = self.lock_decoder(sequence.space, generation);
            }
            match current.as_mut().and_then(|locked| locked.guard.as_mut()) {
                Some((_, decoder)) => self.decode(decoder, header, sequence, frame),
                None => self.discard(frame, "malformed"),
            }
        }
        if let Some(locked) = current {
            self.unlock_decoder(locked, hold, BURST);
        }
        lock(&self.accelerator.receiver_state).record(arrivals);
        self.deliver();
    }

    #[inline]
    fn decode(
        &mut self,
        decoder: &mut Decoder,
        header: Header,
        Sequence { number, .. }: Sequence,
        frame: Frame,
    ) {
        let now = self.cx.now();
        let bytes = &frame[Ethernet::LEN..];
        if bytes.len() > format::LONGEST + dedup::HEADER {
            return self.cx.discard(frame, "malformed");
        }
        let verdict = {
            let out = &mut frame_sink(self.ordered, usize::MAX, self.cx);
            match header {
                Header::Data { back, .. } => Some(decoder.packet(number, back, bytes, now, out)),
                Header::Repair { stride, count, lens, .. } => decoder
                    .repair(number, [stride, count], lens, bytes, now, out)
                    .then_some(Verdict::Held),
                _ => None,
            }
        };
        match verdict {
            Some(Verdict::Pass) => self.ordered.push(frame),
            Some(Verdict::Held) => self.cx.consume(frame),
            Some(Verdict::Duplicate) => self.cx.discard(frame, "repaired_already"),
            None => self.cx.discard(frame, "malformed"),
        }
    }

    /// Decompresses the packets in `ordered`, and sends them towards the LAN.
    fn deliver(&mut self) {
        let mut receiver_state =
            self.accelerator.features.dedup.map(|_| lock(&self.accelerator.receiver_state));
        let mut decompressor =
            receiver_state.as_mut().and_then(|receiver_state| receiver_state.decompressor.as_mut());
        let mut ordered = std::mem::take(self.ordered);
        for mut frame in ordered.drain() {
            let expanded = match (dedup::is_logged(&frame[Ethernet::LEN..]), &mut decompressor) {
                (true, Some(decompressor)) => decompressor.decompress(&mut frame, self.cx),
                (true, None) => Err("mismatch"),
                (false, _) => Ok(()),
            };
            if let Err(reason) = expanded {
                self.discard(frame, reason);
                continue;
            }
            let is_ipv6 = frame.get(Ethernet::LEN).is_some_and(|first| first >> 4 == 6);
            outer::write_ethernet(
                &mut frame,
                if is_ipv6 { ether_type::IPV6 } else { ether_type::IPV4 },
            );
            frame.set_mark(self.mark);
            self.cx.send(LAN, frame);
        }
        *self.ordered = ordered;
    }
}
