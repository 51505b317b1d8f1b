//! A pool with its books. Frames begin and end here, so that each is counted once.

use super::Offloads;
use crate::account::{Account, PortCounts, reason};
use crate::frame::{Frame, Pool};
use netslice_wire::Segments;
use std::collections::BTreeMap;

/// Counts by name. The names are few and constant, so comparing addresses nearly always finds one.
pub struct Tally(Vec<(&'static str, u64)>);

impl Tally {
    fn new() -> Self {
        Tally(Vec::with_capacity(128))
    }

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
    fn totals(&self, extra: &[(&'static str, u64)]) -> BTreeMap<String, u64> {
        let mut totals = BTreeMap::new();
        for (name, count) in self.0.iter().chain(extra).filter(|(_, count)| *count > 0) {
            *totals.entry((*name).to_owned()).or_default() += count;
        }
        totals
    }
}

pub struct Stock {
    pub pool: Pool,
    pub created: u64,
    pub consumed: u64,
    pub copied: u64,
    pub dropped: Tally,
    pub counters: Tally,
}

impl Stock {
    pub fn new(pool: Pool) -> Self {
        let (dropped, counters) = (Tally::new(), Tally::new());
        Stock { pool, created: 0, consumed: 0, copied: 0, dropped, counters }
    }

    #[inline]
    pub fn create(&mut self, len: usize) -> Option<Frame> {
        let frame = self.pool.alloc(len)?;
        self.created += 1;
        Some(frame)
    }

    #[inline]
    pub fn consume(&mut self, frame: Frame) {
        self.consumed += 1;
        self.pool.free(frame);
    }

    #[inline]
    pub fn discard(&mut self, frame: Frame, reason: &'static str) {
        self.dropped.add(reason, 1);
        self.pool.free(frame);
    }

    #[inline]
    pub fn discard_all(&mut self, frames: impl ExactSizeIterator<Item = Frame>, why: &'static str) {
        self.dropped.add(why, frames.len() as u64);
        frames.for_each(|frame| self.pool.free(frame));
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
            self.created += 1;
            let Some(mut segment) = self.pool.alloc(segments.len_of(index)) else {
                self.dropped.add(reason::NO_BUFFER, 1);
                continue;
            };
            segments.write(index, &mut segment);
            segment.inherit(&frame);
            segment.set_offload(netslice_wire::Offload::NONE);
            out.push(segment);
        }
        self.consume(frame);
    }

    /// The account, given the ports' counts and how many buffers they have that are no packet.
    pub fn account(&mut self, ports: &[PortCounts], empty_buffers: usize) -> Account {
        self.pool.reclaim();
        let total = |field: fn(&PortCounts) -> u64| ports.iter().map(field).sum();
        Account {
            received: total(|port| port.received),
            created: self.created,
            sent: total(|port| port.sent),
            consumed: self.consumed,
            held: self.pool.outstanding().saturating_sub(empty_buffers) as u64,
            dropped: self.dropped.totals(&[(reason::UNHANDLED, self.pool.abandoned())]),
            missed: total(|port| port.missed),
            copied: self.copied,
            counters: self.counters.totals(&[]),
        }
    }
}
