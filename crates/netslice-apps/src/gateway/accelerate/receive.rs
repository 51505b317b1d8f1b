//! Repair and order, and then the bytes that were left out.

use super::dedup;
use super::format::{self, Header, Place};
use super::link::{Arrivals, Link, lesser};
use super::repair::{Decoder, Outlet, Tally, Verdict};
use crate::gateway::shared::{TunnelView, lock};
use crate::gateway::{LAN, outer};
use netslice::wire::ether_type;
use netslice::wire::header::Ethernet;
use netslice::{Batch, Context, Frame, Time};
use std::sync::MutexGuard;
use std::time::Duration;

/// The most held packets that are let go in one turn, so that the LAN's port can take them.
const BURST: usize = 256;

type Locked<'a> = MutexGuard<'a, Option<(u32, Decoder)>>;

/// Receives for one tunnel, for one turn.
pub struct Receiver<'a> {
    pub mark: u32,
    pub tunnel: &'a TunnelView,
    pub link: &'a Link,
    /// Packets in their order, each behind an Ethernet header that is yet to be written.
    pub ordered: &'a mut Batch,
    pub cx: &'a mut Context,
    /// When to call [`release`](Self::release), and a bit for each lane that wants it.
    pub holding: (Option<Time>, u16),
}

fn outlet<'a>(ordered: &'a mut Batch, most: usize, cx: &'a mut Context) -> impl Outlet + use<'a> {
    move |packet: &[u8]| {
        let frame = (ordered.len() < most).then(|| cx.alloc(Ethernet::LEN + packet.len()));
        frame.flatten().is_some_and(|mut frame| {
            frame[Ethernet::LEN..].copy_from_slice(packet);
            ordered.push(frame);
            true
        })
    }
}

impl<'a> Receiver<'a> {
    fn discard(&mut self, frame: Frame, reason: &'static str) {
        if reason == "mismatch" {
            self.tunnel.noticed.note_mismatch();
        }
        self.cx.discard(frame, reason);
    }

    fn open(&self, lane: u8, generation: u32) -> Option<(u8, Locked<'a>)> {
        let mut locked = lock(&self.link.decoders.get(usize::from(lane))?.0);
        let (known, decoder) = locked.get_or_insert_with(|| (generation, Decoder::new()));
        if std::mem::replace(known, generation) != generation {
            decoder.reset();
        }
        Some((lane, locked))
    }

    fn close(&mut self, (lane, mut locked): (u8, Locked<'_>), hold: Duration, most: usize) {
        let Some((_, decoder)) = &mut *locked else { return };
        let now = self.cx.now();
        let most = most.saturating_add(self.ordered.len());
        if let Some(again) = decoder.release(now, hold, &mut outlet(self.ordered, most, self.cx)) {
            let (earliest, lanes) = self.holding;
            self.holding = (Some(earliest.map_or(again, |it| it.min(again))), lanes | 1 << lane);
        }
        let Tally { expected, arrived, repaired, unrepaired, held } =
            std::mem::take(&mut decoder.tally);
        drop(locked);
        let report = &mut lock(&self.link.listener).report;
        report.expected += expected;
        report.arrived += arrived;
        let counts = [
            ("expected", expected),
            ("repaired", repaired),
            ("unrepaired", unrepaired),
            ("held", held),
        ];
        counts
            .into_iter()
            .filter(|it| it.1 > 0)
            .for_each(|(name, count)| self.cx.count(name, count));
    }

    /// Lets go of what these lanes have held for long enough, or in the end of all.
    pub fn release(&mut self, lanes: u16, is_last: bool) {
        let generation = lock(&self.link.listener).report.generation;
        let (hold, most) =
            if is_last { (Duration::ZERO, usize::MAX) } else { (self.link.features.hold, BURST) };
        for lane in (0..16).filter(|lane| lanes >> lane & 1 != 0) {
            self.open(lane, generation).into_iter().for_each(|lane| self.close(lane, hold, most));
        }
        self.deliver();
    }

    /// The frames are of one epoch, or are not ours at all.
    pub fn receive(&mut self, run: &mut Batch) {
        let now = self.cx.now();
        let hold = self.link.features.hold;
        let Some(epoch) = run.first().and_then(|frame| format::epoch(frame)) else {
            return run.drain().for_each(|frame| self.discard(frame, "mismatch"));
        };
        let Some(generation) = lock(&self.link.listener).admit(epoch, now) else {
            return self.cx.discard_all(run, "stale");
        };
        let mut open = None::<(u8, Locked<'_>)>;
        let mut arrivals = Arrivals::default();
        for mut frame in run.drain() {
            let header = match Header::read(&frame) {
                Some(Header::Report) => {
                    match self.link.hear(&frame[Ethernet::LEN + Header::Report.len()..], now) {
                        Ok(()) => self.cx.consume(frame),
                        Err(reason) => self.discard(frame, reason),
                    }
                    continue;
                }
                Some(header)
                    if matches!(header, Header::Plain) == self.link.features.fec.is_none() =>
                {
                    header
                }
                _ => {
                    self.discard(frame, "mismatch");
                    continue;
                }
            };
            arrivals.packets += 1;
            arrivals.bytes += self.tunnel.wire_len(frame.len() - Ethernet::LEN) as u64;
            frame.trim_front(header.len());
            let (Header::Data { place, .. } | Header::Repair { place, .. }) = header else {
                self.ordered.push(frame);
                continue;
            };
            let delay = format::clock(now).wrapping_sub(place.clock);
            arrivals.least_delay = Some(lesser(arrivals.least_delay.unwrap_or(delay), delay));
            if open.as_ref().is_none_or(|(lane, _)| *lane != place.lane) {
                open.take().into_iter().for_each(|lane| self.close(lane, hold, BURST));
                open = self.open(place.lane, generation);
            }
            match open.as_mut().and_then(|(_, locked)| locked.as_mut()) {
                Some((_, decoder)) => self.decode(decoder, header, place, frame),
                None => self.discard(frame, "malformed"),
            }
        }
        open.into_iter().for_each(|lane| self.close(lane, hold, BURST));
        lock(&self.link.listener).note(arrivals);
        self.deliver();
    }

    #[inline]
    fn decode(
        &mut self,
        decoder: &mut Decoder,
        header: Header,
        Place { number, .. }: Place,
        frame: Frame,
    ) {
        let now = self.cx.now();
        let bytes = &frame[Ethernet::LEN..];
        let verdict = {
            let out = &mut outlet(self.ordered, usize::MAX, self.cx);
            match header {
                _ if bytes.len() > format::LONGEST + dedup::HEADER => None,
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

    fn deliver(&mut self) {
        let mut listener = self.link.features.dedup.map(|_| lock(&self.link.listener));
        let mut expander = listener.as_mut().and_then(|listener| listener.expander.as_mut());
        let mut ordered = std::mem::take(self.ordered);
        for mut frame in ordered.drain() {
            let expanded = match (dedup::is_logged(&frame[Ethernet::LEN..]), &mut expander) {
                (true, Some(expander)) => expander.expand(&mut frame, self.cx),
                (true, None) => Err("mismatch"),
                (false, _) => Ok(()),
            };
            if let Err(reason) = expanded {
                self.discard(frame, reason);
                continue;
            }
            let is_ipv6 = frame.get(Ethernet::LEN).is_some_and(|first| first >> 4 == 6);
            outer::write_link(
                &mut frame,
                if is_ipv6 { ether_type::IPV6 } else { ether_type::IPV4 },
            );
            frame.set_mark(self.mark);
            self.cx.send(LAN, frame);
        }
        *self.ordered = ordered;
    }
}
