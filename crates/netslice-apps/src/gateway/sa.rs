//! The SAs of a tunnel, as the slices and the control plane share them.

use super::ike::SelectorPair;
use super::tunnel::MAX_REKEY_BYTES;
use crate::common::esp::{Cipher, Inbound, Keys, Outbound, SharedWindow};
use netslice::Result;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

/// Half of the sequence numbers of an SA without extended ones.
pub const REKEY_PACKETS: u64 = 1 << 31;
/// The last sequence number of a shared SA. It leaves room for all that other replicas may take at the same moment.
pub const LAST_SHARED_NUMBER: u64 = u32::MAX as u64 - (1 << 24);

/// One SA and its counters. A slice locks the SA for a whole run of packets, so the SA can follow
/// its traffic from one slice to another. The control plane normally reads only the counters.
#[repr(align(128))]
pub struct SaSlot<Sa> {
    pub sa: Mutex<Sa>,
    /// The highest sequence number sent or received.
    pub number: AtomicU64,
    /// The highest sequence number that an outbound SA may use.
    pub limit: AtomicU64,
    pub packets: AtomicU64,
    /// The packets that call for a reply, for dead peer detection.
    pub needing_reply: AtomicU64,
    pub bytes: AtomicU64,
}

impl<Sa> SaSlot<Sa> {
    pub fn new(sa: Sa, number: u64, limit: u64) -> Self {
        SaSlot {
            sa: sa.into(),
            number: number.into(),
            limit: limit.into(),
            packets: 0.into(),
            needing_reply: 0.into(),
            bytes: 0.into(),
        }
    }

    /// Publishes the result of a run. The caller holds the SA's lock, so no atomic add is needed.
    #[inline]
    pub fn count(&self, number: u64, run: SaCounters) {
        let add = |total: &AtomicU64, more: u64| total.store(total.load(Relaxed) + more, Relaxed);
        self.number.store(number, Relaxed);
        add(&self.packets, run.packets);
        add(&self.needing_reply, run.needing_reply);
        add(&self.bytes, run.bytes);
    }
}

/// A plain copy of the counters in a [`SaSlot`].
#[derive(Clone, Copy, Default, PartialEq)]
pub struct SaCounters {
    pub packets: u64,
    pub needing_reply: u64,
    pub bytes: u64,
}

impl SaCounters {
    pub fn sum<Sa>(slots: &[SaSlot<Sa>]) -> Self {
        let mut sum = SaCounters::default();
        for slot in slots {
            sum.packets += slot.packets.load(Relaxed);
            sum.needing_reply += slot.needing_reply.load(Relaxed);
            sum.bytes += slot.bytes.load(Relaxed);
        }
        sum
    }

    /// Adds the growth from `before` to `after`.
    pub fn add_growth(&mut self, before: Self, after: Self) {
        self.packets += after.packets - before.packets;
        self.needing_reply += after.needing_reply - before.needing_reply;
        self.bytes += after.bytes - before.bytes;
    }
}

/// The SAs that one handshake makes. Each direction has one SA for each slice of its sender, as
/// with per-CPU SAs in IPsec, so that slices share no sequence number.
///
/// A child SA of IKE has only one SA each way. Each slice then has a copy of it.
pub struct Session {
    pub cipher: Cipher,
    /// If the slots are copies of one SA, the last sequence number that any has taken.
    pub shared_number: Option<AtomicU64>,
    /// What a child SA may carry, if that is less than its tunnel may.
    pub selectors: Option<SelectorPair>,
    /// The SPI of the first inbound SA. The other inbound SAs have the following SPIs.
    pub spi: u32,
    /// The SPI of the first outbound SA, likewise.
    pub peer_spi: u32,
    /// An SA should be rekeyed after this many bytes (RFC 4301 §4.4.2.1).
    pub soft_byte_limit: u64,
    pub outbound: Vec<SaSlot<Outbound>>,
    pub inbound: Vec<SaSlot<Inbound>>,
    /// Whether ESP is encapsulated in UDP (RFC 3948).
    pub in_udp: bool,
    /// Whether each SA has its own UDP source port, so that the receiver's RSS spreads them.
    pub spreads_ports: bool,
    /// Whether the peer has another version of the header for `fec` and `dedup`.
    pub has_other_header: bool,
    /// Whether the peer is known to have these keys.
    pub confirmed: AtomicBool,
    /// Whether the last authentic packet came by another path than the one that we send by.
    pub is_off_path: AtomicBool,
}

impl Session {
    /// A child SA of IKE, with a copy for each of `slices`.
    pub fn shared(outbound: &Keys, inbound: &Keys, slices: usize) -> Result<Self> {
        let window = Arc::<SharedWindow>::default();
        let sending = |_| Ok(SaSlot::new(Outbound::new(outbound, 0)?, 0, u64::MAX));
        let receiving = |_| Ok(SaSlot::new(Inbound::sharing(inbound, &window)?, 0, 0));
        Ok(Session {
            cipher: outbound.cipher,
            shared_number: Some(0.into()),
            selectors: None,
            spi: inbound.spi,
            peer_spi: outbound.spi,
            soft_byte_limit: MAX_REKEY_BYTES,
            outbound: (0..slices).map(sending).collect::<Result<_>>()?,
            inbound: (0..slices).map(receiving).collect::<Result<_>>()?,
            in_udp: false,
            spreads_ports: false,
            has_other_header: false,
            confirmed: true.into(),
            is_off_path: false.into(),
        })
    }

    #[inline]
    pub fn is_shared(&self) -> bool {
        self.shared_number.is_some()
    }

    /// How many SPIs we receive with.
    pub fn inbound_spis(&self) -> usize {
        if self.is_shared() { 1 } else { self.inbound.len() }
    }

    /// No slot sends more bytes than this.
    #[inline]
    pub fn hard_byte_limit(&self) -> u64 {
        // Another maker's peer may be slow to rekey, so only the limit of the cipher stops its traffic.
        if self.is_shared() {
            return 2 * MAX_REKEY_BYTES / self.outbound.len() as u64;
        }
        self.soft_byte_limit.saturating_mul(2)
    }

    /// Whether a shared SA is so near a hard limit that a slice may refuse its next frame.
    pub fn is_used_up(&self) -> bool {
        // No frame has more bytes than this, or more segments.
        const MARGIN: u64 = 1 << 20;
        let is_near = |count: &AtomicU64, limit: u64| count.load(Relaxed) + MARGIN > limit;
        self.shared_number.as_ref().is_some_and(|last| is_near(last, LAST_SHARED_NUMBER))
            || self.outbound.iter().any(|slot| is_near(&slot.bytes, self.hard_byte_limit()))
    }

    /// Whether one of these SAs has recently sent a packet with this SPI and sequence number.
    pub fn has_sent(&self, spi: u32, number: u32) -> bool {
        const RECENT_PACKETS: u32 = 1 << 24;
        if let Some(last) = self.shared_number.as_ref().map(|it| it.load(Relaxed) as u32) {
            return spi == self.peer_spi && last.wrapping_sub(number) < last.min(RECENT_PACKETS);
        }
        let Some(slot) = self.outbound.get(spi.wrapping_sub(self.peer_spi) as usize) else {
            return false;
        };
        let age = (slot.number.load(Relaxed) as u32).wrapping_sub(number);
        u64::from(age) < slot.packets.load(Relaxed).min(RECENT_PACKETS.into())
    }
}
