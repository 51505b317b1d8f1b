//! The outbound path: ESP encapsulation, encryption and outer fragmentation.

use super::EspReplica;
use crate::common::esp::Plaintext;
use crate::gateway::accelerate::format;
use crate::gateway::messages::{Event, Notification, Outgoing};
use crate::gateway::outer::{OuterHeaders, fragment_ipv6, inner_protocol};
use crate::gateway::sa::SaCounters;
use crate::gateway::shared::{GatewayView, lock};
use crate::gateway::{SOURCE_PORTS, WAN};
use netslice::wire::header::Ethernet;
use netslice::{Batch, Context, Frame};
use std::sync::atomic::Ordering::Relaxed;

const LONGEST_PROBE: usize = 9000;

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
        self.forwarder.send(&mut self.sealed, cx);
    }

    /// Encrypts `run`, or hands it to another replica. A manually keyed tunnel has a single SA, so
    /// one replica sends for it, which keeps the sequence numbers in order.
    #[inline]
    fn dispatch(&mut self, mark: u32, view: &GatewayView, cx: &mut Context) {
        let owner = mark as usize % cx.replicas();
        match view.tunnels.get(&mark) {
            Some(tunnel) if tunnel.authenticator.is_none() && owner != cx.replica() => {
                self.run.drain().for_each(|frame| cx.hand_to(owner, frame))
            }
            _ => self.seal(mark, cx.replica(), true, view, cx),
        }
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
        let Some((session, path)) = tunnel.sending.as_ref().zip(tunnel.path) else {
            return cx.discard_all(&mut self.run, "no_sa");
        };
        let index = replica % session.outbound.len();
        let port_offset = if session.spreads_ports { index as u16 % SOURCE_PORTS } else { 0 };
        let port = self.shared.port.saturating_add(port_offset);
        let Some(outer) = OuterHeaders::new(path, session.in_udp.then_some(port)) else {
            return cx.discard_all(&mut self.run, "no_sa");
        };
        let slot = &session.outbound[index];
        let start = outer.len();
        let mut sa = lock(&slot.sa);
        let cipher = sa.cipher();
        let mut numbers_left =
            sa.remaining().min(slot.limit.load(Relaxed).saturating_sub(sa.sent()));
        let is_exhausted = numbers_left < self.run.len() as u64;
        let mut bytes = 0;
        let mut longest = 0;
        let sent_before = slot.bytes.load(Relaxed);
        let bytes_left = session.hard_byte_limit().saturating_sub(sent_before);
        let mut is_expired = false;
        self.inner.clear();
        // This adds the outer headers and the room for ESP, or returns true to reject the frame.
        let prepare_or_reject = |frame: &mut Frame| {
            let len = frame.len().saturating_sub(Ethernet::LEN);
            let (protocol, class) = inner_protocol(frame);
            if bytes + len as u64 > bytes_left {
                is_expired = true;
                return true;
            }
            let fits = numbers_left > 0
                && frame.len() >= Ethernet::LEN
                && start + cipher.header_len() + len + cipher.trailer_len(len) <= 0xffff;
            if !fits
                || frame.prepend(start + cipher.header_len() - Ethernet::LEN).is_err()
                || frame.append(cipher.trailer_len(len)).is_err()
            {
                return true;
            }
            outer.write(frame, class, self.ids.next() as u16);
            // If a route sends the frame back to the LAN side, the stage there must find no tunnel
            // for it.
            frame.set_mark(0);
            self.inner.push((len as u16, protocol));
            numbers_left -= 1;
            bytes += len as u64;
            longest = longest.max(frame.len());
            false
        };
        self.run.extract(prepare_or_reject).for_each(|frame| self.unsealed.push(frame));
        if is_expired {
            tunnel.observed.expired.store(session.spi, Relaxed);
            cx.discard_all(&mut self.unsealed, "sa_expired");
        } else if !self.unsealed.is_empty() {
            let reason = if is_exhausted { "no_sequence_number" } else { "too_long" };
            cx.discard_all(&mut self.unsealed, reason);
        }
        let packets = self.run.iter_mut().zip(&self.inner);
        sa.seal(packets.map(|(frame, &(len, next_header))| Plaintext {
            bytes: &mut frame[start..],
            len: len.into(),
            next_header,
        }));
        let packets = self.run.len() as u64;
        slot.count(
            sa.sent(),
            SaCounters { packets, needing_reply: packets * u64::from(needs_reply), bytes },
        );
        drop(sa);
        // At a high rate, the hard limit could come before the control plane's next tick.
        if (sent_before + 1..=sent_before + bytes).contains(&session.soft_byte_limit) {
            self.request_from_control(tunnel, Event::SoftLimit(mark), cx);
        }

        let mut mtu = tunnel.path_mtu.min(cx.mtu(WAN));
        if let Some(narrower) = self.forwarder.route_mtu(path.remote.ip()).filter(|&it| it < mtu) {
            tunnel.observed.outbound_mtu.store(narrower, Relaxed);
            mtu = narrower;
        }
        outer.finish(&mut self.run);
        if longest <= Ethernet::LEN + mtu {
            return self.sealed.append(&mut self.run);
        }
        for frame in self.run.drain() {
            if frame.len() <= Ethernet::LEN + mtu {
                self.sealed.push(frame);
            } else if path.local.is_ipv4() {
                cx.fragment(frame, mtu, &mut self.sealed);
            } else {
                fragment_ipv6(frame, mtu, self.ids.next(), &mut self.sealed, cx);
            }
        }
    }

    /// Sends one of the control plane's messages.
    pub(super) fn send_own(&mut self, message: &Outgoing, view: &GatewayView, cx: &mut Context) {
        match *message {
            Outgoing::Datagram(path, ref payload) => {
                let Some(outer) = OuterHeaders::new(path, Some(self.shared.port)) else { return };
                let Some(mut frame) = cx.alloc(outer.len() + payload.len()) else {
                    return cx.count_lost_copy();
                };
                frame[outer.len()..].copy_from_slice(payload);
                outer.write(&mut frame, 0, self.ids.next() as u16);
                outer.finish(std::slice::from_mut(&mut frame));
                self.sealed.push(frame);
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
        }
        self.forwarder.send(&mut self.sealed, cx);
    }
}
