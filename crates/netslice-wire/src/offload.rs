//! Offload state: the checksum and the segmentation (TSO, GSO) that a sender left to its NIC.

use crate::header::{Ethernet, Vlan};
use crate::layout::{Fragmentation, Layout, Malformed, put, word};
use crate::{checksum, protocol};

const VXLAN_PORTS: [u16; 2] = [4789, 8472];
const GENEVE_PORT: u16 = 6081;

/// What must still be done to a frame before it can go on a wire.
///
/// An *unfinished checksum* (`CHECKSUM_PARTIAL` in Linux) holds only the sum of the pseudo-header.
/// A *super-frame* (a GSO or GRO packet) is several TCP segments or UDP datagrams under one header.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Offload {
    /// Zero if the checksum is finished.
    checksum_start: u16,
    /// Zero for a single packet.
    segment_size: u16,
    checksum_offset: u16,
}

/// What a frame amounts to on a wire, where a super-frame is several packets.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct WireSize {
    /// The number of packets.
    pub packets: usize,
    /// The bytes of all of them, each with its Ethernet header and without its FCS.
    pub bytes: usize,
}

impl Offload {
    /// A frame that is ready for the wire.
    pub const NONE: Offload = Offload { checksum_start: 0, checksum_offset: 0, segment_size: 0 };

    /// The bytes from `start` on are still to be summed into the field at `start + offset`.
    pub fn unfinished(start: u16, offset: u16) -> Self {
        Offload { checksum_start: start, checksum_offset: offset, segment_size: 0 }
    }

    /// Marks a super-frame with `size` bytes of payload to a segment.
    pub fn with_segment_size(self, size: u16) -> Self {
        Offload { segment_size: size, ..self }
    }

    /// Whether nothing is left to do.
    #[inline]
    pub fn is_none(self) -> bool {
        // The two fields are adjacent, so this compiles to one load.
        u32::from(self.checksum_start) | u32::from(self.segment_size) << 16 == 0
    }

    /// The `start` and `offset` of an [`unfinished`](Self::unfinished) checksum.
    #[inline]
    pub fn checksum(self) -> Option<(usize, usize)> {
        (self.checksum_start != 0)
            .then(|| (self.checksum_start.into(), self.checksum_offset.into()))
    }

    /// The payload bytes in each segment, if this is a super-frame.
    #[inline]
    pub fn segment_size(self) -> Option<usize> {
        (self.segment_size != 0).then(|| self.segment_size.into())
    }

    /// The state after the frame grew by `bytes` in front of the transport header, or shrank if
    /// negative. Cutting into that header leaves nothing to finish.
    #[inline]
    pub fn shifted(self, bytes: isize) -> Self {
        let Some((start, _)) = self.checksum() else { return self };
        match start.checked_add_signed(bytes).map(u16::try_from) {
            Some(Ok(checksum_start)) if checksum_start > 0 => Offload { checksum_start, ..self },
            _ => Offload::NONE,
        }
    }

    /// Finishes the checksum of `frame` in place, and returns the state that remains.
    pub fn finish(self, frame: &mut [u8]) -> Result<Self, Malformed> {
        if let Some((start, offset)) = self.checksum() {
            if start + offset + 2 > frame.len() {
                return Err(Malformed::BadOffload);
            }
            put(frame, start + offset, checksum::nonzero(!checksum::sum(&frame[start..])));
        }
        Ok(Offload::NONE.with_segment_size(self.segment_size))
    }

    /// Recovers the state of a frame from a source that does not pass it on, such as XDP on veth.
    ///
    /// A checksum counts as unfinished only if it equals the sum of the pseudo-header, so one that
    /// is plainly wrong stays wrong. VXLAN and Geneve are looked into. TCP longer than `mtu` allows
    /// is a super-frame; the segment size of UDP cannot be recovered.
    #[inline]
    pub fn recognise(frame: &[u8], mtu: usize) -> Self {
        let Ok(outer) = Layout::parse(frame) else { return Offload::NONE };
        let inner = tunnelled(frame, &outer).filter(|inner| looks_unfinished(frame, inner));
        let layout = match inner {
            Some(inner) => inner,
            None if looks_unfinished(frame, &outer) => outer,
            None => return Offload::NONE,
        };
        let Ok(start) = u16::try_from(layout.transport) else { return Offload::NONE };
        let Some(at) = layout.checksum_at() else { return Offload::NONE };
        let offload = Offload::unfinished(start, (at - layout.transport) as u16);
        if layout.protocol != protocol::TCP || outer.end - outer.network <= mtu {
            return offload;
        }
        let size = mtu.saturating_sub(layout.payload - outer.network);
        offload.with_segment_size(size.try_into().unwrap_or(u16::MAX))
    }

    /// The state that segments a recorded super-frame to fit `mtu`, if it is too long and can be
    /// segmented.
    ///
    /// TCP always can. UDP counts as a super-frame only if its checksum is unfinished.
    pub fn to_fit(frame: &[u8], mtu: usize) -> Self {
        let found = Self::recognise(frame, mtu);
        if found.segment_size().is_some() {
            return found;
        }
        let Ok(layout) = Layout::parse(frame) else { return Offload::NONE };
        let is_too_long = layout.end - layout.network > mtu;
        let is_unfinished = found.checksum().is_some_and(|(start, _)| start == layout.transport);
        let can_segment = layout.fragmentation == Fragmentation::Whole
            && (layout.protocol == protocol::TCP || is_unfinished);
        if !is_too_long || !can_segment {
            return Offload::NONE;
        }
        let size = mtu.saturating_sub(layout.payload - layout.network);
        Offload::NONE.with_segment_size(size.try_into().unwrap_or(0))
    }

    /// How many packets and bytes `frame` becomes on a wire.
    #[inline]
    pub fn wire_size(self, frame: &[u8]) -> WireSize {
        let segments = self.segment_size().and_then(|_| crate::Segments::new(frame, self).ok());
        let Some(segments) = segments else { return WireSize { packets: 1, bytes: frame.len() } };
        let packets = segments.count();
        WireSize {
            packets,
            bytes: (packets - 1) * segments.len_of(0) + segments.len_of(packets - 1),
        }
    }

    /// The length of the longest frame that `frame` becomes on the wire, without VLAN tags and
    /// the Ethernet header: what has to fit an MTU.
    pub fn longest_packet(self, frame: &[u8]) -> usize {
        let link = Ethernet::skip_tags(frame).map_or(Ethernet::LEN, |(_, offset)| offset);
        // A device makes room for two tags at most.
        let link = link.min(Ethernet::LEN + 2 * Vlan::LEN);
        let segments = self.segment_size().and_then(|_| crate::Segments::new(frame, self).ok());
        segments.map_or(frame.len(), |segments| segments.len_of(0)).saturating_sub(link)
    }
}

#[inline]
fn looks_unfinished(frame: &[u8], layout: &Layout) -> bool {
    // A padded frame has been on a wire, so its checksum is finished.
    layout.has_ports()
        && layout.fragmentation == Fragmentation::Whole
        && layout.end == frame.len()
        && layout.checksum_at().is_some_and(|at| word(frame, at) == layout.pseudo_header(frame))
}

/// The layout of the packet inside VXLAN or Geneve.
#[inline]
fn tunnelled(frame: &[u8], outer: &Layout) -> Option<Layout> {
    if outer.protocol != protocol::UDP || outer.fragmentation != Fragmentation::Whole {
        return None;
    }
    let options = match word(frame, outer.transport + 2) {
        port if VXLAN_PORTS.contains(&port) => 0,
        GENEVE_PORT => usize::from(frame.get(outer.payload)? & 0x3f) * 4,
        _ => return None,
    };
    Layout::parse_from(frame, outer.payload + 8 + options).ok()
}
