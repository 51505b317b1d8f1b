//! The outbound path: ESP encapsulation, encryption and outer fragmentation.

use super::gso::SuperFrameWriter;
use super::order::Tickets;
use super::parallel::sender_of;
use super::{EspReplica, WanKind};
use crate::common::esp::{Cipher, Outbound, Plaintext};
use crate::gateway::accelerate::format;
use crate::gateway::inner::LEAST_IPV6_MTU;
use crate::gateway::messages::{Event, Notification, Outgoing};
use crate::gateway::outer::{OuterHeaders, inner_protocol};
use crate::gateway::sa::{LAST_SHARED_NUMBER, SaCounters, Session};
use crate::gateway::shared::{GatewayView, TunnelView, lock};
use crate::gateway::{Path, SOURCE_PORTS, WAN, finish_offloads};
use netslice::wire::Segments;
use netslice::wire::header::Ethernet;
use netslice::{Batch, Context, Frame};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

const LONGEST_PROBE: usize = 9000;

/// What an SA may still send, and what one run has taken of that.
struct Allowance<'a> {
    /// If replicas share the SA, its last sequence number.
    shared_number: Option<&'a AtomicU64>,
    /// If they also have to keep its packets in order, where the run gets its ticket, and then that ticket.
    tickets: Option<&'a Tickets>,
    ticket: Option<u16>,
    cipher: Cipher,
    /// The length of the outer headers.
    outer_len: usize,
    numbers_left: u64,
    bytes_left: u64,
    packets: u64,
    bytes: u64,
    /// Why the last frame was refused.
    refusal: &'static str,
}

impl Allowance<'_> {
    /// Takes a block of a shared SA's sequence numbers for all that has been allowed.
    #[inline]
    fn take_numbers(&mut self, sa: &mut Outbound) {
        let Some(last) = self.shared_number else { return };
        let packets = self.packets;
        let mut take = || sa.skip_to(last.fetch_add(packets, Relaxed));
        match self.tickets {
            Some(tickets) => self.ticket = Some(tickets.issue(take)),
            None => take(),
        }
    }

    /// Allows `packets` that have `bytes` in all, and of which none is longer than `longest`.
    #[inline(always)]
    fn take(&mut self, packets: usize, bytes: usize, longest: usize) -> bool {
        if self.bytes + bytes as u64 > self.bytes_left {
            self.refusal = "sa_expired";
        } else if self.packets + packets as u64 > self.numbers_left {
            self.refusal = "no_sequence_number";
        } else if self.outer_len + self.cipher.packet_len(longest) <= 0xffff {
            self.packets += packets as u64;
            self.bytes += bytes as u64;
            return true;
        }
        false
    }

    /// Allows all the packets of a frame in any offload state, and finishes a single one's checksum.
    fn take_frame(&mut self, frame: &mut Frame) -> bool {
        let offload = frame.offload();
        let Some(len) = frame.len().checked_sub(Ethernet::LEN) else { return false };
        if offload.segment_size().is_none() {
            let Ok(finished) = offload.finish(frame) else { return self.refuse("bad_offload") };
            frame.set_offload(finished);
            return self.take(1, len, len);
        }
        let Ok(segments) = Segments::new(frame, offload) else { return self.refuse("bad_offload") };
        let count = segments.count();
        let [longest, last] = [0, count - 1].map(|index| segments.len_of(index) - Ethernet::LEN);
        self.take(count, (count - 1) * longest + last, longest)
    }

    fn refuse(&mut self, reason: &'static str) -> bool {
        self.refusal = reason;
        false
    }
}

impl EspReplica {
    /// Encrypts each run of frames with the same mark, and routes the result.
    pub(super) fn send(&mut self, batch: &mut Batch, view: &GatewayView, cx: &mut Context) {
        // Usually the whole batch is for one tunnel, and its frames need not be moved one by one.
        let first = batch.first().map_or(0, Frame::mark);
        if batch.iter().all(|frame| frame.mark() == first) {
            std::mem::swap(batch, &mut self.run);
            self.dispatch(first, view, cx);
            std::mem::swap(batch, &mut self.run);
        }
        let mut frames = batch.drain();
        while let Some(mark) = frames.as_slice().first().map(Frame::mark) {
            let count = frames.as_slice().iter().take_while(|frame| frame.mark() == mark).count();
            frames.by_ref().take(count).for_each(|frame| self.run.push(frame));
            self.dispatch(mark, view, cx);
        }
        self.send_sealed(cx);
    }

    #[inline]
    pub(super) fn send_sealed(&mut self, cx: &mut Context) {
        match self.wan {
            WanKind::Socket => cx.send_all(WAN, &mut self.sealed),
            WanKind::Frames | WanKind::SuperFrames => self.forwarder.send(&mut self.sealed, cx),
        }
    }

    /// Encrypts `run`, or hands it to another replica. A manually keyed tunnel has a single SA, so
    /// one replica sends for it, which keeps the sequence numbers in order.
    #[inline]
    fn dispatch(&mut self, mark: u32, view: &GatewayView, cx: &mut Context) {
        let owner = mark as usize % cx.replicas();
        match view.tunnels.get(&mark) {
            Some(tunnel) if tunnel.tunnel.is_manual() && owner != cx.replica() => {
                self.run.drain().for_each(|frame| cx.hand_to(owner, frame))
            }
            Some(tunnel) if !tunnel.children.is_empty() => self.seal_by_child(mark, tunnel, cx),
            _ => self.seal(mark, cx.replica(), true, view, cx),
        }
    }

    /// Encrypts each frame of `run` with the first child SA whose selectors allow it.
    fn seal_by_child(&mut self, mark: u32, tunnel: &TunnelView, cx: &mut Context) {
        let mut waiting = std::mem::take(&mut self.opened);
        waiting.append(&mut self.run);
        for session in &tunnel.children {
            let is_allowed = |frame: &mut Frame| {
                session.selectors.as_ref().is_none_or(|it| it.allow(frame, true))
            };
            waiting.extract(is_allowed).for_each(|frame| self.run.push(frame));
            if !self.run.is_empty() {
                self.seal_with(session, mark, tunnel, cx.replica(), true, cx);
            }
        }
        cx.discard_all(&mut waiting, "no_sa");
        self.opened = waiting;
    }

    /// Encrypts the frames in `run` with this replica's SA, and moves them to `sealed`.
    #[inline]
    fn seal(
        &mut self,
        mark: u32,
        replica: usize,
        needs_reply: bool,
        view: &GatewayView,
        cx: &mut Context,
    ) {
        let Some(tunnel) = view.tunnels.get(&mark) else {
            return cx.discard_all(&mut self.run, "no_tunnel");
        };
        match &tunnel.sending {
            Some(session) => self.seal_with(session, mark, tunnel, replica, needs_reply, cx),
            None => cx.discard_all(&mut self.run, "no_sa"),
        }
    }

    #[inline]
    fn seal_with(
        &mut self,
        session: &Session,
        mark: u32,
        tunnel: &TunnelView,
        replica: usize,
        needs_reply: bool,
        cx: &mut Context,
    ) {
        let Some(path) = tunnel.path else { return cx.discard_all(&mut self.run, "no_sa") };
        let sender = sender_of(mark, cx);
        let shared = (session.is_shared() && cx.replicas() > 1).then(|| Arc::clone(&self.shared));
        let tickets = shared.as_ref().map(|shared| &shared.send_tickets[sender]);
        if tickets.is_some_and(Tickets::are_used_up) {
            return cx.discard_all(&mut self.run, "backlog");
        } else if tickets.is_some() {
            // The block has to be alone in `sealed`.
            self.send_sealed(cx);
        }
        let index = replica % session.outbound.len();
        let port_offset = if session.spreads_ports { index as u16 % SOURCE_PORTS } else { 0 };
        let port = self.shared.port.saturating_add(port_offset);
        let Some(outer) = OuterHeaders::new(path, session.in_udp.then_some(port)) else {
            return cx.discard_all(&mut self.run, "no_sa");
        };
        let mtu = self.outer_mtu(tunnel, path, cx);
        let slot = &session.outbound[index];
        let mut sa = lock(&slot.sa);
        let sent_before = slot.bytes.load(Relaxed);
        let numbers_left = match &session.shared_number {
            Some(last) => LAST_SHARED_NUMBER.saturating_sub(last.load(Relaxed)),
            None => sa.remaining().min(slot.limit.load(Relaxed).saturating_sub(sa.sent())),
        };
        let mut allowance = Allowance {
            shared_number: session.shared_number.as_ref(),
            tickets,
            ticket: None,
            cipher: sa.cipher(),
            outer_len: outer.len(),
            numbers_left,
            bytes_left: session.hard_byte_limit().saturating_sub(sent_before),
            packets: 0,
            bytes: 0,
            refusal: "too_long",
        };
        let is_one_packet =
            matches!(&self.run[..], [only] if only.offload().segment_size().is_none());
        let may_be_too_long = if self.wan != WanKind::Frames && session.in_udp && !is_one_packet {
            self.seal_into_super_frames(&mut sa, &outer, &mut allowance, mtu, cx);
            true
        } else {
            self.seal_in_place(&mut sa, &outer, &mut allowance, cx) > Ethernet::LEN + mtu
        };
        let Allowance { packets, bytes, refusal, ticket, .. } = allowance;
        let needing_reply = packets * u64::from(needs_reply);
        slot.count(sa.sent(), SaCounters { packets, needing_reply, bytes });
        drop(sa);

        if !self.unsealed.is_empty() {
            if refusal == "sa_expired" {
                tunnel.observed.expired.store(session.spi, Relaxed);
            }
            cx.discard_all(&mut self.unsealed, refusal);
        }
        // At a high rate, the hard limit could come before the control plane's next tick.
        if (sent_before + 1..=sent_before + bytes).contains(&session.soft_byte_limit) {
            self.request_from_control(tunnel, Event::SoftLimit(mark), cx);
        }
        if may_be_too_long {
            self.fragment_run(mtu, cx);
        } else {
            self.sealed.append(&mut self.run);
        }
        if let Some(ticket) = ticket {
            self.send_in_order(sender, ticket, cx);
        }
    }

    /// The longest outer packet for a path. A route's lower MTU is reported to the control plane.
    #[inline]
    fn outer_mtu(&mut self, tunnel: &TunnelView, path: Path, cx: &Context) -> usize {
        let mtu = tunnel.path_mtu.min(cx.mtu(WAN));
        match self.forwarder.route_mtu(path.remote.ip()) {
            Some(narrower) if narrower < mtu => {
                tunnel.observed.outbound_mtu.store(narrower, Relaxed);
                narrower
            }
            _ => mtu,
        }
    }

    /// Encrypts each packet of `run` in its own buffer. Returns the length of the longest frame.
    #[inline]
    fn seal_in_place(
        &mut self,
        sa: &mut Outbound,
        outer: &OuterHeaders,
        allowance: &mut Allowance<'_>,
        cx: &mut Context,
    ) -> usize {
        finish_offloads(&mut self.run, &mut self.spare, cx);
        let cipher = sa.cipher();
        let start = outer.len();
        let mut longest = 0;
        self.inner.clear();
        // This adds the outer headers and the room for ESP, or returns true to reject the frame.
        let prepare_or_reject = |frame: &mut Frame| {
            let Some(len) = frame.len().checked_sub(Ethernet::LEN) else { return true };
            let (protocol, class) = inner_protocol(frame);
            if frame.prepend(start + cipher.header_len() - Ethernet::LEN).is_err()
                || frame.append(cipher.trailer_len(len)).is_err()
                || !allowance.take(1, len, len)
            {
                return true;
            }
            outer.write(frame, class, self.ids.take(1));
            // If a route sends the frame back to the LAN side, the stage there must find no tunnel
            // for it.
            frame.set_mark(0);
            self.inner.push((len as u16, protocol));
            longest = longest.max(frame.len());
            false
        };
        self.run.extract(prepare_or_reject).for_each(|frame| self.unsealed.push(frame));
        allowance.take_numbers(sa);
        let packets = self.run.iter_mut().zip(&self.inner);
        sa.seal(packets.map(|(frame, &(len, next_header))| Plaintext {
            bytes: &mut frame[start..],
            len: len.into(),
            next_header,
        }));
        outer.finish(&mut self.run);
        longest
    }

    /// Replaces the frames of `run` with fewer ones, which have its packets in ESP.
    fn seal_into_super_frames(
        &mut self,
        sa: &mut Outbound,
        outer: &OuterHeaders,
        allowance: &mut Allowance<'_>,
        mtu: usize,
        cx: &mut Context,
    ) {
        let refused = self.run.extract(|frame| !allowance.take_frame(frame));
        refused.for_each(|frame| self.unsealed.push(frame));
        allowance.take_numbers(sa);
        let mut writer = SuperFrameWriter { sa, outer, ids: &mut self.ids, mtu };
        writer.write(&self.run, &mut self.spare, cx);
        cx.consume_all(&mut self.run);
        self.run.append(&mut self.spare);
    }

    /// Moves `run` to `sealed`, in fragments where a packet exceeds `mtu`.
    fn fragment_run(&mut self, mtu: usize, cx: &mut Context) {
        for mut frame in self.run.drain() {
            if frame.len() <= Ethernet::LEN + mtu || frame.offload().segment_size().is_some() {
                self.sealed.push(frame);
            } else if self.wan == WanKind::Socket {
                // A `udp:` port has the kernel fragment to the MTU in the mark.
                frame.set_mark(mtu as u32);
                self.sealed.push(frame);
            } else {
                cx.fragment(frame, mtu, &mut self.sealed);
            }
        }
    }

    /// Adds a UDP datagram from `port` to `sealed`.
    fn add_datagram(&mut self, path: Path, port: u16, payload: &[u8], cx: &mut Context) {
        let Some(outer) = OuterHeaders::new(path, Some(port)) else { return };
        let Some(mut frame) = cx.alloc(outer.len() + payload.len()) else {
            return cx.count_lost_copy();
        };
        frame[outer.len()..].copy_from_slice(payload);
        outer.write(&mut frame, 0, self.ids.take(1));
        outer.finish(std::slice::from_mut(&mut frame));
        self.run.push(frame);
        // An IKE peer without fragments of its own may need a long message.
        self.fragment_run(LEAST_IPV6_MTU.min(cx.mtu(WAN)), cx);
    }

    /// Sends one of the control plane's messages.
    pub(super) fn send_own(&mut self, message: &Outgoing, view: &GatewayView, cx: &mut Context) {
        match *message {
            Outgoing::Datagram(path, ref payload) => {
                self.add_datagram(path, self.shared.port, payload, cx)
            }
            Outgoing::Ike(ends, ref payload) => {
                self.add_datagram(ends.path(), ends.local.port(), payload, cx)
            }
            Outgoing::Notification(mark, notification @ Notification { flags, .. }) => {
                let mut len = notification.len();
                if flags & Notification::PROBE != 0
                    && let Some(tunnel) = view.tunnels.get(&mark)
                {
                    let longest =
                        tunnel.inner_mtu(cx.mtu(WAN)) + format::overhead(&tunnel.tunnel.features);
                    len = longest.clamp(len, LONGEST_PROBE);
                }
                let Some(mut frame) = cx.alloc(Ethernet::LEN + len) else {
                    return cx.count_lost_copy();
                };
                frame.fill(0);
                notification.write(&mut frame[Ethernet::LEN..]);
                self.run.push(frame);
                // The first SA is used, because its source port is the listening port.
                self.seal(mark, 0, flags & Notification::ACK_REQUEST != 0, view, cx);
            }
            Outgoing::HeaderVersion(mark) => {
                let tunnel = view.tunnels.get(&mark);
                let Some(accelerator) = tunnel.and_then(|it| it.accelerator.as_ref()) else {
                    return;
                };
                let header = format::Header::Report { space: 0 };
                let Some(mut frame) = cx.alloc(Ethernet::LEN + header.len()) else {
                    return cx.count_lost_copy();
                };
                header.write(accelerator.epoch, 0, &mut frame);
                self.run.push(frame);
                self.seal(mark, 0, false, view, cx);
            }
        }
        self.send_sealed(cx);
    }
}
