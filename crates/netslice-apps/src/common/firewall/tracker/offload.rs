//! The connections of offloaded flows, whose packets the tracker no longer sees.
//!
//! The kernel's program checks TCP's windows in the tracker's place. The two share those numbers, so a
//! segment that does come to the tracker is judged by the latest.

use super::flow::Flow;
use super::tcp::{TcpState, state};
use super::{BEGAN_AT_HIGHER_END, IS_KERNELS, Settings, Tracker, UDP_STREAM_AGE, expiry};
use crate::common::offload::MIN_TIMEOUT;
use netslice::flow_offload::{Forward, SharedWindows};
use netslice::kernel::conntrack::status::{ASSURED, SEEN_REPLY};
use netslice::wire::{FlowKey, protocol};
use std::sync::PoisonError;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

/// The entry's [`TcpState::started`] is the number of its shared windows.
pub(super) const SHARES_WINDOWS: u32 = 1 << 20;

impl Tracker {
    /// The entry of a connection that is established and ours, and whether `flow` is its reply.
    fn find_established(&self, flow: &FlowKey, now: u32) -> Option<(usize, bool)> {
        let (key, is_from_higher) = Flow::from(flow).key();
        let number = self.table.find(&key, self.table.place(&key))?;
        let entry = self.table.entry(number);
        let flags = entry.flags.load(Relaxed);
        let is_established = entry.expires.load(Relaxed) > now
            && flags & (SEEN_REPLY | IS_KERNELS) == SEEN_REPLY
            && (flow.protocol() != protocol::TCP
                || self.table.tcp(number).state == state::ESTABLISHED);
        is_established.then_some((number, is_from_higher != (flags & BEGAN_AT_HIGHER_END != 0)))
    }

    /// Adds the checks that the kernel has to make for `flow`, if its connection may be offloaded. The
    /// result has to be [released](Self::release) in the end.
    pub fn prepare_offload(
        &self,
        flow: &FlowKey,
        forward: Forward,
        windows: &SharedWindows,
        settings: &Settings,
        now: u32,
    ) -> Option<Forward> {
        let (number, is_reply) = self.find_established(flow, now)?;
        let is_tcp = flow.protocol() == protocol::TCP;
        let shortest_timeout = match is_tcp {
            true => settings.tcp_timeout(state::ESTABLISHED),
            false => settings.udp.min(settings.udp_stream),
        };
        if u64::from(shortest_timeout) < MIN_TIMEOUT.as_secs() {
            return None;
        }
        if !is_tcp {
            return Some(forward);
        }
        let old = self.table.tcp(number);
        let side = usize::from(is_reply);
        if !old.has_acknowledged(side) {
            return None;
        }
        let mut new = old;
        let _sharing = self.sharing.lock().unwrap_or_else(PoisonError::into_inner);
        let windows = self.windows.get_or_init(|| windows.clone());
        let flags = &self.table.entry(number).flags;
        if flags.load(Relaxed) & SHARES_WINDOWS == 0 {
            new.started = windows.add(old.windows())?;
            self.table.update_tcp(number, old, new);
            flags.fetch_or(SHARES_WINDOWS, Release);
        }
        let pair = self.table.tcp(number).started;
        windows.join(pair);
        let forward = forward.only_within(pair, side, old.scale(side));
        let is_liberal = settings.is_liberal || old.is_unchecked(side);
        Some(if is_liberal { forward.liberal() } else { forward })
    }

    /// Renews the connection of a flow that has had packets. Returns false if it is no longer established.
    pub fn renew(&self, flow: &FlowKey, settings: &Settings, now: u32) -> bool {
        let Some((number, _)) = self.find_established(flow, now) else { return false };
        let entry = self.table.entry(number);
        let timeout = if flow.protocol() == protocol::TCP {
            self.catch_up(number);
            settings.tcp_timeout(state::ESTABLISHED)
        } else if now.saturating_sub(entry.near[0].load(Relaxed)) <= UDP_STREAM_AGE {
            settings.udp
        } else {
            entry.flags.fetch_or(ASSURED, Relaxed);
            settings.udp_stream
        };
        entry.expires.store(expiry(now, timeout), Relaxed);
        true
    }

    /// Says that the kernel is done with what [`prepare_offload`](Self::prepare_offload) gave.
    pub fn release(&self, flow: &FlowKey, forward: &Forward) {
        let Some((pair, windows)) = forward.windows().zip(self.windows.get()) else { return };
        let _sharing = self.sharing.lock().unwrap_or_else(PoisonError::into_inner);
        let key = Flow::from(flow).key().0;
        // Another connection may have taken the place of that one.
        let has_pair = |&number: &usize| self.table.tcp(number).started == pair;
        let number = self.table.find(&key, self.table.place(&key)).filter(has_pair);
        number.inspect(|&number| self.catch_up(number));
        if windows.leave(pair)
            && let Some(number) = number
        {
            self.table.entry(number).flags.fetch_and(!SHARES_WINDOWS, Relaxed);
        }
    }

    /// Takes over the numbers that the kernel has seen, if the entry shares its windows.
    #[inline(never)]
    pub(super) fn catch_up(&self, number: usize) {
        if self.table.entry(number).flags.load(Acquire) & SHARES_WINDOWS == 0 {
            return;
        }
        let old = self.table.tcp(number);
        if let Some(windows) = self.windows.get()
            && let Some(shared) = windows.get(old.started)
        {
            let mut new = old;
            new.catch_up(shared);
            if let Some((sender, end)) = windows.take_last(old.started) {
                new.note_last_ack(sender, end);
            }
            self.table.update_tcp(number, old, new);
        }
    }

    /// Tells the kernel the numbers after a segment that the tracker has judged.
    #[inline(never)]
    pub(super) fn share(&self, number: usize, old: &TcpState, tcp: &TcpState) {
        if tcp.state != state::ESTABLISHED {
            self.stop_sharing(number);
        } else if let Some(windows) = self.windows.get() {
            windows.update(tcp.started, old.windows(), tcp.windows());
        }
    }

    /// Has all further segments of a connection come to the stage, on whichever ports they arrive.
    pub(super) fn stop_sharing(&self, number: usize) {
        let flags = self.table.entry(number).flags.fetch_and(!SHARES_WINDOWS, Relaxed);
        if let Some(windows) = self.windows.get().filter(|_| flags & SHARES_WINDOWS != 0) {
            windows.close(self.table.tcp(number).started);
        }
    }
}
