//! Sealing, and sending to the WAN.

use super::Work;
use crate::common::esp::Plain;
use crate::gateway::accelerate::format;
use crate::gateway::outer::{Outer, carried, fragment_ipv6};
use crate::gateway::shared::{Counts, Event, Outgoing, Sign, View, lock};
use crate::gateway::{SOURCE_PORTS, WAN};
use netslice::wire::header::Ethernet;
use netslice::{Batch, Context, Frame};
use std::sync::atomic::Ordering::Relaxed;

const LONGEST_PROBE: usize = 9000;

impl Work {
    #[inline]
    fn next_id(ids: &mut (u32, u32)) -> u32 {
        ids.0 = ids.0.wrapping_add(ids.1);
        ids.0
    }

    pub(super) fn send(&mut self, batch: &mut Batch, view: &View, cx: &mut Context) {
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

    /// The one SA of a manual tunnel has one sender, so that its packets leave in order.
    #[inline]
    fn dispatch(&mut self, mark: u32, view: &View, cx: &mut Context) {
        let owner = mark as usize % cx.replicas();
        match view.tunnels.get(&mark) {
            Some(tunnel) if tunnel.gate.is_none() && owner != cx.replica() => {
                self.run.drain().for_each(|frame| cx.hand_to(owner, frame))
            }
            _ => self.seal(mark, cx.replica(), true, view, cx),
        }
    }

    /// Moves `run` to `sealed`.
    #[inline]
    fn seal(&mut self, mark: u32, lane: usize, asks: bool, view: &View, cx: &mut Context) {
        let Some(tunnel) = view.tunnels.get(&mark) else {
            return cx.discard_all(&mut self.run, "no_tunnel");
        };
        let Some((session, path)) = tunnel.sending.as_ref().zip(tunnel.path) else {
            return cx.discard_all(&mut self.run, "no_sa");
        };
        let index = lane % session.outbound.len();
        let port = self.shared.port.saturating_add(if session.spreads {
            index as u16 % SOURCE_PORTS
        } else {
            0
        });
        let Some(outer) = Outer::new(path, session.in_udp.then_some(port)) else {
            return cx.discard_all(&mut self.run, "no_sa");
        };
        let lane = &session.outbound[index];
        let start = outer.len();
        let mut sa = lock(&lane.sa);
        let cipher = sa.cipher();
        let mut left = sa.left().min(lane.limit.load(Relaxed).saturating_sub(sa.sent()));
        let exhausted = left < self.run.len() as u64;
        let mut bytes = 0;
        let mut longest = 0;
        let sent_before = lane.bytes.load(Relaxed);
        let bytes_left = session.hard_byte_limit().saturating_sub(sent_before);
        let mut is_expired = false;
        self.inner.clear();
        let lacks_room = |frame: &mut Frame| {
            let len = frame.len().saturating_sub(Ethernet::LEN);
            let (protocol, class) = carried(frame);
            if bytes + len as u64 > bytes_left {
                is_expired = true;
                return true;
            }
            let fits = left > 0
                && frame.len() >= Ethernet::LEN
                && start + cipher.front() + len + cipher.back(len) <= 0xffff;
            if !fits
                || frame.prepend(start + cipher.front() - Ethernet::LEN).is_err()
                || frame.append(cipher.back(len)).is_err()
            {
                return true;
            }
            outer.write(frame, class, Self::next_id(&mut self.ids) as u16);
            // Should a route lead to the other side, the stage there finds no tunnel for it.
            frame.set_mark(0);
            self.inner.push((len as u16, protocol));
            left -= 1;
            bytes += len as u64;
            longest = longest.max(frame.len());
            false
        };
        self.run.extract(lacks_room).for_each(|frame| self.unsealed.push(frame));
        if is_expired {
            tunnel.noticed.expired.store(session.spi, Relaxed);
            cx.discard_all(&mut self.unsealed, "sa_expired");
        } else if !self.unsealed.is_empty() {
            let reason = if exhausted { "no_sequence_number" } else { "too_long" };
            cx.discard_all(&mut self.unsealed, reason);
        }
        let packets = self.run.iter_mut().zip(&self.inner);
        sa.seal(packets.map(|(frame, &(len, next_header))| Plain {
            bytes: &mut frame[start..],
            len: len.into(),
            next_header,
        }));
        let packets = self.run.len() as u64;
        lane.count(sa.sent(), Counts { packets, asking: packets * u64::from(asks), bytes });
        drop(sa);
        // At a high rate the hard limit would come before the control side's next tick.
        if (sent_before + 1..=sent_before + bytes).contains(&session.soft_byte_limit) {
            self.ask_control(tunnel, Event::SoftLimit(mark), cx);
        }

        let mut mtu = tunnel.path_mtu.min(cx.mtu(WAN));
        if let Some(narrower) = self.forwarder.route_mtu(path.remote.ip()).filter(|&it| it < mtu) {
            tunnel.noticed.outbound_mtu.store(narrower, Relaxed);
            mtu = narrower;
        }
        outer.finish(&mut self.run);
        if longest <= Ethernet::LEN + mtu {
            return self.sealed.append(&mut self.run);
        }
        for frame in self.run.drain() {
            match frame.len() <= Ethernet::LEN + mtu {
                true => self.sealed.push(frame),
                false if path.local.is_ipv4() => cx.fragment(frame, mtu, &mut self.sealed),
                false => {
                    fragment_ipv6(frame, mtu, Self::next_id(&mut self.ids), &mut self.sealed, cx)
                }
            }
        }
    }

    pub(super) fn send_own(&mut self, message: &Outgoing, view: &View, cx: &mut Context) {
        match *message {
            Outgoing::Datagram(path, ref payload) => {
                let Some(outer) = Outer::new(path, Some(self.shared.port)) else { return };
                let Some(mut frame) = cx.alloc(outer.len() + payload.len()) else {
                    return cx.count_lost_copy();
                };
                frame[outer.len()..].copy_from_slice(payload);
                outer.write(&mut frame, 0, Self::next_id(&mut self.ids) as u16);
                outer.finish(std::slice::from_mut(&mut frame));
                self.sealed.push(frame);
            }
            Outgoing::Sign(mark, sign @ Sign { flags, .. }) => {
                let tunnel = view.tunnels.get(&mark).filter(|_| flags & Sign::PROBE != 0);
                let len = tunnel
                    .map_or(0, |tunnel| {
                        tunnel.inner_mtu(cx.mtu(WAN)) + format::overhead(&tunnel.tunnel.features)
                    })
                    .clamp(sign.len(), LONGEST_PROBE);
                let Some(mut frame) = cx.alloc(Ethernet::LEN + len) else {
                    return cx.count_lost_copy();
                };
                frame.fill(0);
                sign.write(&mut frame[Ethernet::LEN..]);
                self.run.push(frame);
                // The first SA's packets are those that come from the listening port.
                self.seal(mark, 0, flags & Sign::ASKS != 0, view, cx);
            }
        }
        self.forwarder.send(&mut self.sealed, cx);
    }
}
