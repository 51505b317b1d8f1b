//! The inbound SA that a replica is working with, and decrypting one packet with it.

use crate::common::esp::{self, Inbound, Opened};
use crate::gateway::accelerate::format;
use crate::gateway::messages::Notification;
use crate::gateway::outer::{IPV4_IN_IP, IPV6_IN_IP, write_ethernet};
use crate::gateway::sa::{SaCounters, SaSlot, Session};
use crate::gateway::shared::{GatewayView, InboundSa, TunnelView, lock};
use netslice::wire::header::Ethernet;
use netslice::wire::{Offload, ether_type, protocol};
use netslice::{Batch, Context, Frame};
use std::ops::Range;
use std::sync::MutexGuard;
use std::sync::atomic::Ordering::Relaxed;

/// The SA of the previous packet, which stays locked for the packets that follow.
pub struct CurrentSa<'view> {
    pub spi: u32,
    pub mark: u32,
    pub tunnel: &'view TunnelView,
    pub session: &'view Session,
    /// The SA's index in its session.
    pub index: usize,
    slot: &'view SaSlot<Inbound>,
    /// The lock, which is taken only once a packet is to be decrypted on this replica.
    sa: Option<MutexGuard<'view, Inbound>>,
    counters: SaCounters,
    /// Whether the control plane has been told about this SA in this batch.
    pub is_reported: bool,
    /// The key of the packets that may take the fast path.
    pub outer_key: Option<OuterKey>,
}

/// The outer addresses, ports and SPI of a packet. A packet with the same key as the one before it
/// can skip all parsing and lookups.
#[derive(Clone, Copy, PartialEq)]
pub struct OuterKey {
    addresses: u64,
    ports_and_spi: u64,
    /// The offset of the ESP header.
    pub start: usize,
}

/// What [`CurrentSa::decrypt`] found in an authentic packet.
pub struct Decrypted {
    /// Where the inner packet is, with an Ethernet header. A dummy packet has none.
    pub inner: Option<Range<usize>>,
    /// Whether the packet has the SA's highest sequence number so far.
    pub is_newest: bool,
}

impl OuterKey {
    /// The key of an admitted IPv4 packet without options, fragmentation or an ECN mark to carry
    /// over.
    #[inline(always)]
    pub fn of(frame: &[u8]) -> Option<Self> {
        let head = frame.first_chunk::<46>()?;
        let word = |at: usize| {
            u64::from(u32::from_ne_bytes([head[at], head[at + 1], head[at + 2], head[at + 3]]))
        };
        let udp_len = usize::from(u16::from_be_bytes([head[38], head[39]]));
        let (ports_and_spi, start) = match head[23] {
            protocol::UDP if 34 + udp_len == frame.len() => (word(34) << 32 | word(42), 42),
            esp::PROTOCOL => (word(34), 34),
            _ => return None,
        };
        // These are the low ECN bit, the MF flag and the fragment offset.
        let unusual_bits = (head[15] & 1) | (head[20] & 0x3f) | head[21];
        let is_plain = head[12..15] == [8, 0, 0x45] && unusual_bits == 0;
        is_plain.then_some(OuterKey { addresses: word(26) << 32 | word(30), ports_and_spi, start })
    }
}

impl<'view> CurrentSa<'view> {
    pub fn find(spi: u32, replica: usize, view: &'view GatewayView) -> Option<Self> {
        let InboundSa { mark, session, index } = view.inbound.get(&spi)?;
        let tunnel = view.tunnels.get(mark)?;
        let copy = if session.is_shared() { replica % session.inbound.len() } else { *index };
        let slot = session.inbound.get(copy)?;
        Some(CurrentSa {
            spi,
            mark: *mark,
            tunnel,
            session,
            index: *index,
            slot,
            sa: None,
            counters: SaCounters::default(),
            is_reported: false,
            outer_key: None,
        })
    }

    /// Decrypts the ESP packet at `payload` in place, and puts an Ethernet header before the result.
    #[inline(always)]
    pub fn decrypt(
        &mut self,
        frame: &mut [u8],
        payload: Range<usize>,
    ) -> Result<Decrypted, &'static str> {
        let sa = self.sa.get_or_insert_with(|| lock(&self.slot.sa));
        let opened = match sa.open(&mut frame[payload.clone()]) {
            Ok(opened) => opened,
            Err(reason) => examine_refused(sa, self.tunnel, reason, &mut frame[payload.clone()])?,
        };
        let inner = payload.start + opened.payload.start..payload.start + opened.payload.end;
        self.counters.packets += 1;
        let kind = match opened.next_header {
            IPV4_IN_IP => ether_type::IPV4,
            IPV6_IN_IP => ether_type::IPV6,
            esp::DUMMY => {
                self.on_dummy(&frame[inner]);
                return Ok(Decrypted { inner: None, is_newest: opened.is_newest });
            }
            format::NEXT_HEADER if self.tunnel.tunnel.features.has_header() => format::ETHER_TYPE,
            format::NEXT_HEADER => {
                self.tunnel.observed.note_mismatch();
                return Err("mismatch");
            }
            _ => return Err("not_ip"),
        };
        self.counters.needing_reply += 1;
        self.counters.bytes += inner.len() as u64;
        let inner = inner.start - Ethernet::LEN..inner.end;
        write_ethernet(&mut frame[inner.start..], kind);
        if self.session.selectors.as_ref().is_some_and(|it| !it.allow(&frame[inner.clone()], false))
        {
            return Err("outside_selectors");
        }
        Ok(Decrypted { inner: Some(inner), is_newest: opened.is_newest })
    }

    /// Whether no other replica's copy of a shared SA has accepted a higher number than this one.
    #[cold]
    pub fn is_ahead_of_copies(&self) -> bool {
        let own = self.sa.as_ref().map_or(0, |sa| sa.received());
        let copies = &self.session.inbound;
        !self.session.is_shared() || copies.iter().all(|copy| copy.number.load(Relaxed) <= own)
    }

    /// Adds to `opened` what is left of a frame with one ESP packet, given what decryption came to.
    #[inline(always)]
    pub fn deliver(
        &self,
        mut frame: Frame,
        outcome: Result<Option<Range<usize>>, &'static str>,
        opened: &mut Batch,
        cx: &mut Context,
    ) {
        match outcome {
            Ok(Some(inner)) => {
                frame.set_offload(Offload::NONE);
                frame.truncate(inner.end);
                frame.trim_front(inner.start);
                frame.set_mark(self.mark);
                opened.push(frame);
            }
            Ok(None) => cx.consume(frame),
            Err(reason) => cx.discard(frame, reason),
        }
    }

    /// Passes the notification in a dummy packet to the control plane.
    #[cold]
    fn on_dummy(&mut self, dummy: &[u8]) {
        let Some(notification) = Notification::read(dummy) else { return };
        let observed = &self.tunnel.observed;
        if self.tunnel.authenticator.is_some() {
            self.counters.needing_reply +=
                u64::from(notification.flags & Notification::ACK_REQUEST);
            observed.notification_flags.fetch_or(notification.flags, Relaxed);
            observed.outbound_mtu.fetch_max(notification.mtu.into(), Relaxed);
        } else if self.tunnel.tunnel.is_manual()
            && dummy.ends_with(Notification::STALE_MAGIC)
            && notification.flags == Notification::STALE_SEQUENCE
        {
            observed.peer_received.fetch_max(notification.received, Relaxed);
        }
    }
}

impl Drop for CurrentSa<'_> {
    fn drop(&mut self) {
        if let Some(sa) = &self.sa {
            self.slot.count(sa.received(), self.counters);
        }
    }
}

/// Checks whether a packet that `sa` has refused points to a lost state file. If the lost file was
/// ours, the SA is resynchronised and the packet is decrypted after all.
#[cold]
fn examine_refused(
    sa: &mut Inbound,
    tunnel: &TunnelView,
    reason: &'static str,
    packet: &mut [u8],
) -> Result<Opened, &'static str> {
    let observed = &tunnel.observed;
    if reason == "bad_icv" && !observed.bad_icv.load(Relaxed) {
        observed.bad_icv.store(true, Relaxed);
    }
    let is_manual = tunnel.tunnel.is_manual();
    // An old extended sequence number is assumed to be from after the next wrap, so it fails as
    // `bad_icv`.
    if !is_manual || !matches!(reason, "replayed" | "bad_icv") {
        return Err(reason);
    }
    if !observed.stale_number.load(Relaxed) && sa.is_authentic_from_start(packet) {
        observed.stale_number.store(true, Relaxed);
    } else if observed.may_search_number.swap(false, Relaxed)
        && let Some(number) = sa.search_number(packet)
    {
        if number > sa.received() {
            sa.resynchronise(number);
            return sa.open(packet);
        }
        observed.stale_number.store(true, Relaxed);
    }
    Err(reason)
}
