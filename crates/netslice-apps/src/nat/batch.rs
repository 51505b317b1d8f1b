//! A batch's path through the NAT: a prefetching fast path for TCP and UDP of known sessions, and a
//! slow path for everything else.

use super::packet::{End, FiveTuple, is_plain, set_address};
use super::sessions::InsideKey;
use super::translate::{Outcome, Translator};
use super::{Nat, OUTSIDE};
use crate::common::conntrack::{Datagram, Headers, Kind};
use crate::common::mss::{clamp_mss, is_syn};
use crate::common::routing::{Crossing, Forwarder};
use netslice::wire::ether_type;
use netslice::wire::header::{Ethernet, Ipv4, Ipv6, Tcp};
use netslice::{Batch, Context, Frame};
use std::net::{IpAddr, Ipv4Addr};

#[inline]
pub fn ipv4(frame: &[u8]) -> Option<&Ipv4> {
    if Ethernet::view(frame)?.ether_type() != ether_type::IPV4 {
        return None;
    }
    Ipv4::view(&frame[Ethernet::LEN..])
}

/// Where an offloaded checksum starts, as an offset into the IP packet.
#[inline(always)]
fn csum_start(frame: &Frame) -> Option<usize> {
    frame.offload().checksum().and_then(|(start, _)| start.checked_sub(Ethernet::LEN))
}

/// Fits the MSS of a SYN that crosses the outside port to that port, and to the route to the outside
/// host. Behind PPPoE, TCP would otherwise depend on ICMP that many servers never get.
fn clamp_syn(frame: &mut Frame, forwarder: &mut Forwarder, cx: &Context) {
    let Some(packet) = frame.packet().ok().filter(is_syn) else { return };
    let from_outside = cx.input() == OUTSIDE;
    let peer = if from_outside { packet.source() } else { packet.destination() };
    if from_outside || forwarder.may_leave_by(peer, OUTSIDE) {
        clamp_mss(frame, cx.mtu(OUTSIDE).min(forwarder.route_mtu(peer).unwrap_or(usize::MAX)));
    }
}

impl Nat {
    /// Filters admitted frames, translates them and forwards them. `handed` says that they come from
    /// another replica, and so must not be handed on.
    #[inline]
    pub(super) fn pass_admitted(&mut self, batch: &mut Batch, handed: bool, cx: &mut Context) {
        self.obey_host(batch, handed, cx);
        self.translate(batch, handed, cx);
        while self.forwarder.as_mut().is_some_and(|forwarder| forwarder.next_diverted(batch)) {
            self.translate(batch, true, cx);
        }
    }

    /// Takes admitted frames through the host's policy. That joins fragments, so those of one datagram
    /// first go to one replica.
    #[inline]
    fn obey_host(&mut self, batch: &mut Batch, handed: bool, cx: &mut Context) {
        let input = cx.input();
        let Some(forwarder) = &mut self.forwarder else { return };
        if !forwarder.needs_policy(batch, input) {
            return;
        }
        if cx.replicas() > 1 && !handed {
            for frame in batch.drain() {
                let datagram = Datagram::of(&frame, (input == OUTSIDE).into());
                match datagram.map(|datagram| datagram.replica(self.fragment_owners.count())) {
                    Some(owner) if owner != cx.replica() => cx.hand_to(owner, frame),
                    _ => self.translated.push(frame),
                }
            }
            batch.append(&mut self.translated);
        }
        Self::refresh(&mut self.translator, self.shares_address, forwarder, cx);
        let translation = |frame: &[u8]| self.translator.destination_of(frame, input == OUTSIDE);
        let crossing = Crossing { translation: Some(&translation), ..Crossing::routed(input) };
        forwarder.filter(batch, crossing, cx);
    }

    fn translate(&mut self, batch: &mut Batch, handed: bool, cx: &mut Context) {
        let Some(forwarder) = &mut self.forwarder else { return };
        Self::refresh(&mut self.translator, self.shares_address, forwarder, cx);
        let done = match cx.input() {
            OUTSIDE => self.translate_known::<true>(batch),
            _ => self.translate_known::<false>(batch),
        };
        if done < batch.len() {
            for (index, frame) in batch.drain().enumerate() {
                match self.looked_up[index] {
                    Some(_) if cx.input() == OUTSIDE => self.inward.push(frame),
                    Some(_) => self.translated.push(frame),
                    None => self.translate_any(frame, handed, cx),
                }
            }
            batch.append(&mut self.translated);
        }
        let Some(forwarder) = &mut self.forwarder else { return };
        // A packet with an inside address must never leave by the outside port, even if the routes
        // lead there or have changed since the lookup.
        match cx.input() {
            OUTSIDE => forwarder.keep_ipv4_off(OUTSIDE, |forwarder| forwarder.forward(batch, cx)),
            _ => forwarder.forward(batch, cx),
        }
        if !self.inward.is_empty() {
            forwarder.keep_ipv4_off(OUTSIDE, |forwarder| forwarder.forward(&mut self.inward, cx));
        }
        self.conclude(cx);
    }

    /// The fast path. Translates, in place, the [plain](is_plain) frames that have a session, and
    /// returns how many those are. The others get `None` in `looked_up`.
    ///
    /// Each pass over the batch prefetches what the next pass reads.
    fn translate_known<const INBOUND: bool>(&mut self, batch: &mut Batch) -> usize {
        let Nat { translator, forwarder: Some(forwarder), looked_up, .. } = self else { return 0 };
        let sessions = &*translator.sessions;
        let prefetched = |slot: usize| {
            sessions.prefetch_slot(slot);
            slot as u32
        };
        // An inbound packet's port gives its slot at once. An outbound one needs the index first.
        looked_up.clear();
        looked_up.extend(batch.iter().map(|frame| {
            let tuple = FiveTuple::of_plain(frame)?;
            // A SYN takes the slow path for its MSS.
            if !is_plain(frame) || tuple.flags & Tcp::SYN != 0 {
                return None;
            }
            if INBOUND {
                return translator.slot_at(&tuple, End::Destination).map(prefetched);
            }
            Some(sessions.hash(InsideKey::new(tuple.protocol, tuple.get(End::Source))))
        }));
        if !INBOUND {
            for (frame, found) in batch.iter().zip(&mut *looked_up) {
                let Some(hash) = *found else { continue };
                let goes_outside = ipv4(frame).is_some_and(|ip| {
                    translator.index_of(ip.destination()).is_none()
                        && forwarder.may_leave_by(ip.destination().into(), OUTSIDE)
                });
                *found = if goes_outside { sessions.guess(hash).map(prefetched) } else { None };
            }
        }
        rewrite_known::<INBOUND>(translator, batch, looked_up)
    }

    /// The slow path. Appends a frame to `translated` or `inward`, unless it is held or dropped.
    #[inline(never)]
    fn translate_any(&mut self, mut frame: Frame, handed: bool, cx: &mut Context) {
        if let Some(forwarder) = &mut self.forwarder {
            clamp_syn(&mut frame, forwarder, cx);
        }
        let Some(&ip) = ipv4(&frame) else { return self.filter_ipv6(frame, handed, cx) };
        let Nat { translator, forwarder: Some(forwarder), translated, inward, fragments, .. } =
            self
        else {
            return;
        };
        let from_outside = cx.input() == OUTSIDE;
        let needed = match Translation::of(ip.destination(), from_outside, translator, forwarder) {
            Ok(needed) => needed,
            Err(reason) => return cx.discard(frame, reason),
        };
        let out = if needed == Translation::Source { translated } else { inward };
        if needed == Translation::Neither {
            return out.push(frame);
        }
        let datagram = Datagram::of(&frame, from_outside.into());
        if let Some(datagram) = datagram {
            let owner = datagram.replica(self.fragment_owners.count());
            if owner != cx.replica() && !handed {
                return cx.hand_to(owner, frame);
            }
            if ip.fragment_offset() > 0 {
                return fragments.later(datagram, frame, out, cx);
            }
        }
        let outcome = match FiveTuple::read(&frame[Ethernet::LEN..]) {
            Some(tuple) => needed.apply(tuple, &mut frame, translator),
            None => needed.apply_to_error(&mut frame, translator),
        };
        match (outcome, datagram) {
            (Ok(()), Some(datagram)) => {
                fragments.first(datagram, ipv4(&frame).copied(), frame, out, cx)
            }
            (Ok(()), None) => out.push(frame),
            (Err(reason), _) => cx.discard(frame, reason),
        }
    }

    /// Like [`translate_any`](Self::translate_any), for IPv6.
    fn filter_ipv6(&mut self, frame: Frame, handed: bool, cx: &mut Context) {
        let Nat { filter, forwarder: Some(forwarder), translated: out, fragments, .. } = self
        else {
            return;
        };
        let headers = Headers::read(&frame);
        if cx.input() != OUTSIDE {
            if let Some(headers) = headers
                && let Some(ip) = Ipv6::view(&frame[Ethernet::LEN..])
                && forwarder.may_leave_by(ip.destination().into(), OUTSIDE)
                && let Err(reason) = filter.outbound(&headers, cx.now())
            {
                return cx.discard(frame, reason);
            }
            return out.push(frame);
        }
        let Some(headers) = headers else { return cx.discard(frame, "unsolicited") };
        let datagram = Datagram::of(&frame, OUTSIDE);
        if let Some(datagram) = datagram {
            let owner = datagram.replica(self.fragment_owners.count());
            if owner != cx.replica() && !handed {
                return cx.hand_to(owner, frame);
            }
            if headers.kind == Kind::LaterFragment {
                return fragments.later(datagram, frame, out, cx);
            }
        }
        match (filter.inbound(&headers, cx.now()), datagram) {
            (Ok(()), Some(datagram)) => fragments.first(datagram, None, frame, out, cx),
            (Ok(()), None) => out.push(frame),
            (Err(reason), _) => cx.discard(frame, reason),
        }
    }

    /// Sends the router's ICMP errors, and sets the timer for the sweeps.
    #[inline]
    pub(super) fn conclude(&mut self, cx: &mut Context) {
        let Nat { translator, forwarder: Some(forwarder), translated, inward, .. } = self else {
            return;
        };
        translated.append(forwarder.errors());
        for mut error in translated.drain() {
            match translate_own_error(&mut error, translator, forwarder) {
                Ok(Translation::Source) => forwarder.errors().push(error),
                Ok(_) => inward.push(error),
                Err(reason) => cx.discard(error, reason),
            }
        }
        forwarder.send_errors(cx);
        if !inward.is_empty() {
            forwarder.keep_ipv4_off(OUTSIDE, |forwarder| forwarder.send(inward, cx));
        }
        if translator.sessions.len() > 0 {
            cx.wake_at(self.next_sweep);
        }
        if !self.filter.tracker.is_empty() {
            cx.wake_at(self.next_tracker_sweep);
        }
    }
}

/// The last pass of the fast path. It is a function of its own so that its loop has all the registers.
#[inline(never)]
fn rewrite_known<const INBOUND: bool>(
    translator: &mut Translator,
    frames: &mut [Frame],
    slots: &mut [Option<u32>],
) -> usize {
    const LOOKAHEAD: usize = 12;
    let mut done = 0;
    for (index, frame) in frames.iter_mut().enumerate() {
        // A CPU drops the prefetches that it has no room for, so the earlier pass's are repeated.
        if let Some(&Some(later)) = slots.get(index + LOOKAHEAD) {
            translator.sessions.prefetch_slot(later as usize);
        }
        let Some(found) = slots.get_mut(index) else { break };
        let Some(slot) = *found else { continue };
        let Some(mut tuple) = FiveTuple::of_plain(frame) else {
            *found = None;
            continue;
        };
        let slot = Some(slot as usize);
        let csum_start = csum_start(frame);
        let ip = &mut frame[Ethernet::LEN..];
        let outcome = if INBOUND {
            translator.inbound(&mut tuple, slot, true, ip, csum_start)
        } else {
            translator.outbound(&mut tuple, slot, ip, csum_start)
        };
        match outcome {
            Ok(()) => done += 1,
            Err(_) => *found = None,
        }
    }
    done
}

/// The router makes its ICMP errors about packets that are already translated, so this translates
/// such an error back.
fn translate_own_error(
    error: &mut Frame,
    translator: &Translator,
    forwarder: &mut Forwarder,
) -> Outcome<Translation> {
    let Some(ip) = ipv4(error) else { return Ok(Translation::Neither) };
    let needed = Translation::of(ip.destination(), false, translator, forwarder)?;
    needed.apply_to_error(error, translator)?;
    // Only now is it known which side the error leaves by, and so its source (RFC 1812 §4.3.2.4).
    if needed == Translation::Hairpin
        && let Some(ip) = ipv4(error)
        && let Some(IpAddr::V4(own)) = forwarder.source_for(ip.destination().into())
    {
        set_address(End::Source, own, &mut error[Ethernet::LEN..]);
    }
    Ok(needed)
}

/// Which ends of a packet are translated.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Translation {
    /// The packet goes from one inside port to another.
    Neither,
    /// The packet goes out.
    Source,
    /// The packet comes in.
    Destination,
    /// The packet goes from inside to an outside address of the NAT, so both ends change.
    Hairpin,
}

impl Translation {
    #[inline]
    fn of(
        to: Ipv4Addr,
        from_outside: bool,
        translator: &Translator,
        forwarder: &mut Forwarder,
    ) -> Outcome<Self> {
        let is_for_the_nat = translator.index_of(to).is_some();
        match (from_outside, is_for_the_nat) {
            (true, true) => Ok(Translation::Destination),
            (true, false) => Err("not_for_the_nat"),
            (false, true) => Ok(Translation::Hairpin),
            (false, false) if forwarder.may_leave_by(to.into(), OUTSIDE) => Ok(Translation::Source),
            (false, false) => Ok(Translation::Neither),
        }
    }

    /// Translates a packet that has ports.
    fn apply(
        self,
        mut tuple: FiveTuple,
        frame: &mut Frame,
        translator: &mut Translator,
    ) -> Outcome {
        let csum_start = csum_start(frame);
        let ip = &mut frame[Ethernet::LEN..];
        if matches!(self, Translation::Source | Translation::Hairpin) {
            translator.outbound(&mut tuple, None, ip, csum_start)?;
        }
        if matches!(self, Translation::Destination | Translation::Hairpin) {
            let slot = translator.slot_at(&tuple, End::Destination);
            let from_outside = self == Translation::Destination;
            translator.inbound(&mut tuple, slot, from_outside, ip, csum_start)?;
        }
        Ok(())
    }

    /// Translates a packet without ports, which works only for an ICMP error.
    fn apply_to_error(self, frame: &mut Frame, translator: &Translator) -> Outcome {
        let ip = &mut frame[Ethernet::LEN..];
        match self {
            Translation::Neither => Ok(()),
            Translation::Source => translator.error(true, false, ip),
            Translation::Destination => translator.error(false, true, ip),
            Translation::Hairpin => {
                // An error about a hairpinned packet needs both steps. The router's own error about
                // an outbound packet has no session for its source, so that step may fail.
                let _ = translator.error(true, false, ip);
                translator.error(false, false, ip)
            }
        }
    }
}
