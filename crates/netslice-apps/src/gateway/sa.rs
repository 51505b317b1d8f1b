//! The SAs of a tunnel, as the slices and the control plane share them.

use crate::common::esp::{Inbound, Outbound};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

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
pub struct Session {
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
}

impl Session {
    /// No SA sends more bytes than this.
    #[inline]
    pub fn hard_byte_limit(&self) -> u64 {
        self.soft_byte_limit.saturating_mul(2)
    }

    /// Whether one of these SAs has recently sent a packet with this SPI and sequence number.
    pub fn has_sent(&self, spi: u32, number: u32) -> bool {
        const RECENT_PACKETS: u32 = 1 << 24;
        let Some(slot) = self.outbound.get(spi.wrapping_sub(self.peer_spi) as usize) else {
            return false;
        };
        let age = (slot.number.load(Relaxed) as u32).wrapping_sub(number);
        u64::from(age) < slot.packets.load(Relaxed).min(RECENT_PACKETS.into())
    }
}
