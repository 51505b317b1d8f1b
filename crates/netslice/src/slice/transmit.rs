//! Transmitting: the MTU check, offloads in software, and the backlog before a full TX ring.

use super::backpressure::TX_BACKLOG;
use super::port_queues::PortQueues;
use super::{Overflow, SliceIo};
use crate::base::account::reason;
use crate::frame::{Batch, CountedPool, Frame, Offloads};
use netslice_wire::Segments;
use netslice_wire::header::Ethernet;
use std::time::Duration;

const LONGEST_SUPER_FRAME: usize = 65_535 + Ethernet::LEN;
/// How long closing waits for a port that has stopped taking frames.
const LINGER_TIMEOUT: Duration = Duration::from_secs(1);

impl SliceIo {
    /// Hands the frames in the context's outputs to their ports, and returns whether any frame moved.
    #[inline]
    pub fn transmit(&mut self) -> bool {
        let mut moved = false;
        let mut outputs = self.cx.io.outputs.iter_mut().map(|output| &mut output.frames);
        for port in &mut self.ports {
            let frames = outputs.next().unwrap_or(&mut self.no_frames);
            moved |= port.transmit(frames, &mut self.cx.pool);
            if let Some(queue) = port.shared_memory() {
                queue.poll(self.cx.now, &mut self.cx.pool);
            }
        }
        self.update_port_views();
        if moved {
            self.last_moved = self.cx.now;
            if self.next_capture_flush.is_none_or(|due| self.cx.now >= due) {
                self.flush_captures();
            }
        }
        moved
    }

    /// Whether a named port has frames that have not left yet.
    pub fn is_transmitting(&self) -> bool {
        self.ports.iter().take(self.port_set.named).any(PortQueues::needs_tx_retry)
    }

    /// Transmits what is waiting for as long as it moves, like `SO_LINGER`.
    pub(super) fn linger(&mut self) {
        self.last_moved = self.read_clock();
        while let Some(pause) = self.try_linger(false) {
            std::thread::sleep(pause);
            self.read_clock();
        }
    }

    /// One try at transmitting what is waiting. Returns the pause before the next try, or `None` if
    /// nothing is worth waiting for. The timeout counts from `last_moved`.
    ///
    /// With `keep_lossless`, a lossless backlog is waited for however long it takes.
    pub fn try_linger(&mut self, keep_lossless: bool) -> Option<Duration> {
        self.transmit();
        let timed_out = self.cx.now.since(self.last_moved) >= LINGER_TIMEOUT;
        let is_worth_waiting_for = |port: &PortQueues| {
            // A capture file has no timeout, since closing it waits for the writer anyway.
            let may_still_move = port.needs_tx_retry() && (port.is_capture() || !timed_out);
            may_still_move || (keep_lossless && port.has_lossless_backlog())
        };
        if self.ports.iter().any(is_worth_waiting_for) {
            return Some(self.retry_delay());
        }
        self.flush_peers();
        None
    }
}

impl PortQueues {
    /// Transmits `frames` after those in the backlog, and returns whether any frame moved.
    #[inline]
    fn transmit(&mut self, frames: &mut Batch, pool: &mut CountedPool) -> bool {
        let has_new_frames = !frames.is_empty();
        let backlog_before = self.backlog.len();
        let in_flight_before = self.in_flight;
        if !has_new_frames && backlog_before == 0 && in_flight_before == 0 {
            return false;
        }
        if !self.is_up() && self.overflow == Overflow::TailDrop {
            pool.discard_all(frames.drain(), reason::LINK_DOWN);
            return has_new_frames;
        }
        let mut ring_has_room = true;
        if self.is_capture() || are_wire_ready(frames, self.link.mtu()) {
            self.backlog.append(&mut frames.0);
        } else {
            ring_has_room = self.enqueue_each(frames, pool);
        }
        while ring_has_room {
            ring_has_room = self.offer_backlog(pool) && self.has_backlog();
        }
        self.tail_drop(pool);
        has_new_frames || self.backlog.len() != backlog_before || self.in_flight != in_flight_before
    }

    /// The slow path into the backlog. Returns false if the TX ring has turned out to be full.
    fn enqueue_each(&mut self, frames: &mut Batch, pool: &mut CountedPool) -> bool {
        let mut ring_has_room = true;
        for frame in frames.drain() {
            self.enqueue(frame, pool);
            // Segments need buffers, so some are sent before more are cut.
            let is_large = self.backlog.last().is_some_and(Frame::is_large);
            let limit = if is_large { TX_BACKLOG.large } else { TX_BACKLOG.small };
            if self.backlog.len() > limit {
                ring_has_room = ring_has_room && self.offer_backlog(pool);
                self.tail_drop(pool);
            }
        }
        ring_has_room
    }

    /// Checks a frame's length, and adds it to the backlog in a form that the port accepts.
    fn enqueue(&mut self, frame: Frame, pool: &mut CountedPool) {
        let offload = frame.offload();
        let mtu = self.link.mtu();
        if frame.len() < Ethernet::LEN {
            return pool.discard(frame, reason::TOO_SHORT);
        }
        if frame.len() > Ethernet::LEN + mtu && offload.longest_packet(&frame) > mtu {
            return pool.discard(frame, reason::TOO_LONG);
        }
        // A virtio-net header cannot describe these super-frames, so they are segmented here.
        let needs_software_gso = Segments::new(&frame, offload).is_ok_and(|segments| {
            let is_in_udp = || frame.packet().is_ok_and(|outer| outer.udp().is_some());
            (segments.is_tunnelled() && !(self.sends_tunnels && is_in_udp()))
                || offload.checksum().is_none()
                || frame.len() > LONGEST_SUPER_FRAME
        });
        let mut accepted = self.tx_offloads;
        if needs_software_gso {
            accepted = accepted.min(Offloads::Checksums);
        }
        pool.adapt(frame, accepted, &mut self.backlog);
    }

    /// Offers the backlog to the TX queue, and returns whether that took any of it.
    #[inline]
    fn offer_backlog(&mut self, pool: &mut CountedPool) -> bool {
        let offered = self.backlog.len();
        let has_work = offered > 0 || self.in_flight > 0;
        if !has_work || !self.is_up() || self.queues.len() == 0 {
            return false;
        }
        if let Some(probe) = &mut pool.probe {
            probe.before_transmit(&self.backlog);
        }
        self.in_flight = self.queues.get_mut(0).transmit(&mut self.backlog, pool);
        // A queue may put segments in the place of a super-frame, so the backlog can also grow.
        let taken = offered.saturating_sub(self.backlog.len());
        if let Some(probe) = &mut pool.probe {
            probe.after_transmit(self.port, taken);
        }
        taken > 0
    }

    /// Applies the [back-pressure policy](super::backpressure) to the backlog.
    #[inline]
    fn tail_drop(&mut self, pool: &mut CountedPool) {
        if self.overflow == Overflow::TailDrop && self.backlog.len() > TX_BACKLOG.large {
            let kept = TX_BACKLOG.fitting(&self.backlog);
            pool.discard_all(self.backlog.drain(kept..), reason::TX_FULL);
        }
    }
}

/// Whether all frames have a valid length and no offload state, so that any port takes them as they are.
#[inline]
fn are_wire_ready(frames: &[Frame], mtu: usize) -> bool {
    // With `&` and no early exit, the loop needs no branch for each frame.
    frames.iter().fold(true, |all_ready, frame| {
        // A frame shorter than its Ethernet header wraps around, and so fails too.
        let fits = frame.len().wrapping_sub(Ethernet::LEN) <= mtu;
        all_ready & frame.offload().is_none() & fits
    })
}
