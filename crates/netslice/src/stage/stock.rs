//! A pool with its books. Frames begin and end here, so that each is counted once.

use super::Offloads;
use crate::account::{Account, PortCounts, reason};
use crate::frame::{Frame, Pool};
use crate::watch::Probe;
use netslice_wire::Segments;
use std::collections::BTreeMap;

/// Counts by name. The names are few and constant, so comparing addresses nearly always finds one.
pub struct Tally(Vec<(&'static str, u64)>);

impl Default for Tally {
    fn default() -> Self {
        Tally(Vec::with_capacity(128))
    }
}

impl Tally {
    #[inline]
    pub fn add(&mut self, name: &'static str, count: u64) {
        match self.0.iter_mut().find(|(known, _)| std::ptr::eq(*known, name)) {
            Some((_, total)) => *total += count,
            None => self.0.push((name, count)),
        }
    }

    pub fn total_but(&self, except: &str) -> u64 {
        self.0.iter().filter(|(name, _)| *name != except).map(|(_, count)| count).sum()
    }

    /// Equal names at different addresses are merged here.
    fn totals(&self) -> BTreeMap<String, u64> {
        let mut totals = BTreeMap::new();
        for (name, count) in self.0.iter().filter(|(_, count)| *count > 0) {
            *totals.entry((*name).to_owned()).or_default() += count;
        }
        totals
    }
}

/// What one instance of a stage did with frames, or the runtime on one thread.
#[derive(Default)]
#[repr(align(128))]
pub struct Books {
    pub created: u64,
    pub consumed: u64,
    pub copied: u64,
    pub dropped: Tally,
    pub counters: Tally,
}

impl Books {
    pub fn account(&self) -> Account {
        Account {
            created: self.created,
            consumed: self.consumed,
            dropped: self.dropped.totals(),
            copied: self.copied,
            counters: self.counters.totals(),
            ..Account::default()
        }
    }
}

pub struct Stock {
    pub pool: Pool,
    /// Those of whoever is at work.
    pub books: Box<Books>,
    /// Set while `ctl trace` or `ctl capture` runs.
    pub probe: Option<Box<Probe>>,
}

impl Stock {
    pub fn new(pool: Pool) -> Self {
        Stock { pool, books: Box::default(), probe: None }
    }

    #[inline(always)]
    pub fn create(&mut self, len: usize) -> Option<Frame> {
        let frame = self.pool.alloc(len)?;
        self.books.created += 1;
        Some(frame)
    }

    #[inline]
    pub fn consume(&mut self, frame: Frame) {
        if let Some(probe) = &mut self.probe {
            probe.consumed(&frame);
        }
        self.books.consumed += 1;
        self.pool.free(frame);
    }

    #[inline]
    pub fn consume_all(&mut self, frames: &mut Vec<Frame>) {
        if let Some(probe) = &mut self.probe {
            frames.iter().for_each(|frame| probe.consumed(frame));
        }
        self.books.consumed += frames.len() as u64;
        self.pool.free_all(frames);
    }

    #[inline]
    pub fn discard(&mut self, frame: Frame, reason: &'static str) {
        self.discard_all(std::iter::once(frame), reason);
    }

    #[inline]
    pub fn discard_all(&mut self, frames: impl ExactSizeIterator<Item = Frame>, why: &'static str) {
        self.books.dropped.add(why, frames.len() as u64);
        for frame in frames {
            if let Some(probe) = &mut self.probe {
                probe.dropped(&frame, why);
            }
            self.pool.free(frame);
        }
    }

    /// Puts a probe in place, or takes it away.
    pub fn set_probe(&mut self, probe: Option<Box<Probe>>) {
        self.reclaim();
        self.pool.set_aside = probe.is_some().then(Vec::new);
        self.probe = probe;
    }

    /// Takes in the frames that came home from elsewhere.
    #[inline]
    pub fn reclaim(&mut self) {
        self.pool.reclaim();
        while let Some(frame) = self.pool.set_aside.as_mut().and_then(Vec::pop) {
            self.discard(frame, reason::UNHANDLED);
        }
    }

    /// Appends `frame` to `out`, finished and segmented as far as its next taker needs.
    #[inline]
    pub fn adapt(&mut self, mut frame: Frame, taker: Offloads, out: &mut Vec<Frame>) {
        let offload = frame.offload();
        if offload.segment_size().is_some() && taker < Offloads::SuperFrames {
            return self.segment(frame, out);
        }
        if !offload.is_none() && taker == Offloads::None {
            match offload.finish(&mut frame) {
                Ok(rest) => frame.set_offload(rest),
                Err(fault) => return self.discard(frame, fault.reason()),
            }
        }
        out.push(frame);
    }

    fn segment(&mut self, frame: Frame, out: &mut Vec<Frame>) {
        let segments = match Segments::new(&frame, frame.offload()) {
            Ok(segments) => segments,
            Err(fault) => return self.discard(frame, fault.reason()),
        };
        for index in 0..segments.count() {
            self.books.created += 1;
            let Some(mut segment) = self.pool.alloc(segments.len_of(index)) else {
                self.books.dropped.add(reason::NO_BUFFER, 1);
                continue;
            };
            segments.write(index, &mut segment);
            segment.inherit(&frame);
            segment.set_offload(netslice_wire::Offload::NONE);
            out.push(segment);
        }
        self.books.consumed += 1;
        self.pool.free(frame);
    }

    /// The account, given the ports' counts and how many buffers they have that are no packet.
    ///
    /// The second result is `held`. It is negative where more frames of other threads have ended
    /// up in the ports than are out of this pool.
    pub fn account(&mut self, ports: &[PortCounts], empty_buffers: isize) -> (Account, i64) {
        self.reclaim();
        let total = |field: fn(&PortCounts) -> u64| ports.iter().map(field).sum();
        let held = (self.pool.outstanding() as isize - empty_buffers) as i64;
        let mut account = Account {
            received: total(|port| port.received),
            sent: total(|port| port.sent),
            held: held.max(0) as u64,
            missed: total(|port| port.missed),
            ..self.books.account()
        };
        if self.pool.abandoned() > 0 {
            *account.dropped.entry(reason::UNHANDLED.into()).or_default() += self.pool.abandoned();
        }
        (account, held)
    }
}
