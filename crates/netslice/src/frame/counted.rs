//! A pool with its counters. Every frame begins and ends here, so each is counted exactly once.

use super::probe::Probe;
use super::{Frame, Pool};
use crate::base::account::{Account, PortCounts, reason};
use crate::base::counters::Counters;

pub struct CountedPool {
    pub buffers: Pool,
    /// The counters of the stage that is running, or between stages those of the runtime.
    pub counters: Box<Counters>,
    /// Set while `ctl trace` or `ctl capture` runs.
    pub probe: Option<Box<Probe>>,
}

impl CountedPool {
    pub fn new(buffers: Pool) -> Self {
        CountedPool { buffers, counters: Box::default(), probe: None }
    }

    #[inline(always)]
    pub fn create(&mut self, len: usize) -> Option<Frame> {
        let frame = self.buffers.alloc(len)?;
        self.counters.created += 1;
        Some(frame)
    }

    #[inline]
    pub fn consume(&mut self, frame: Frame) {
        if let Some(probe) = &mut self.probe {
            probe.on_consume(&frame);
        }
        self.counters.consumed += 1;
        self.buffers.free(frame);
    }

    #[inline]
    pub fn consume_all(&mut self, frames: &mut Vec<Frame>) {
        if let Some(probe) = &mut self.probe {
            for frame in frames.iter() {
                probe.on_consume(frame);
            }
        }
        self.counters.consumed += frames.len() as u64;
        self.buffers.free_all(frames);
    }

    #[inline]
    pub fn discard(&mut self, frame: Frame, reason: &'static str) {
        self.discard_all(std::iter::once(frame), reason);
    }

    #[inline]
    pub fn discard_all(
        &mut self,
        frames: impl ExactSizeIterator<Item = Frame>,
        reason: &'static str,
    ) {
        self.counters.dropped.add(reason, frames.len() as u64);
        for frame in frames {
            if let Some(probe) = &mut self.probe {
                probe.on_drop(&frame, reason);
            }
            self.buffers.free(frame);
        }
    }

    /// Installs a probe, or removes it.
    pub fn set_probe(&mut self, probe: Option<Box<Probe>>) {
        self.reclaim();
        self.buffers.abandoned_frames = probe.is_some().then(Vec::new);
        self.probe = probe;
    }

    /// Takes back the frames that were freed on other threads, or went out of scope.
    #[inline]
    pub fn reclaim(&mut self) {
        self.buffers.reclaim();
        while let Some(frame) = self.buffers.abandoned_frames.as_mut().and_then(Vec::pop) {
            self.discard(frame, reason::UNHANDLED);
        }
    }

    /// This thread's part of the account. `idle_buffers` is how many buffers the ports' rings have
    /// that hold no packet.
    ///
    /// The second result is `held` with its sign. That is negative on a thread whose ports have
    /// taken more frames of other threads than are out of its own pool.
    pub fn account(&mut self, ports: &[PortCounts], idle_buffers: isize) -> (Account, i64) {
        self.reclaim();
        let held = (self.buffers.outstanding() as isize - idle_buffers) as i64;
        let mut account = self.counters.account();
        account.held = held.max(0) as u64;
        for port in ports {
            account.received += port.received;
            account.sent += port.sent;
            account.missed += port.missed;
        }
        let abandoned = self.buffers.abandoned();
        if abandoned > 0 {
            *account.dropped.entry(reason::UNHANDLED.into()).or_default() += abandoned;
        }
        (account, held)
    }
}
