//! Software segmentation (GSO): cuts a TCP or UDP super-frame into the packets that a NIC would
//! send.

use crate::header::{Ipv4, Ipv6, Tcp};
use crate::layout::{Fragmentation, Layout, Malformed, put, word};
use crate::{Offload, protocol};

const IP_IN_IP: u8 = 4;
const IPV6_IN_IP: u8 = 41;
const JUMBO_OPTION: [u8; 2] = [0xc2, 4];
const GRE: u8 = 47;
const GRE_CHECKSUM_OR_SEQUENCE: u8 = 0x90;

/// The segments of a super-frame, written one at a time into buffers of the caller's.
///
/// Each gets its own lengths, IPv4 identifier, sequence number, flags and finished checksums. The
/// TCP or UDP packet may be inside one tunnel: UDP, IP in IP, or GRE without checksum and sequence.
#[derive(Clone, Debug)]
pub struct Segments<'frame> {
    frame: &'frame [u8],
    inner: Layout,
    tunnel: Option<Layout>,
    size: usize,
}

impl<'frame> Segments<'frame> {
    /// Plans the cut. Fails unless `offload` marks a super-frame of TCP or UDP.
    pub fn new(frame: &'frame [u8], offload: Offload) -> Result<Self, Malformed> {
        let size = offload.segment_size().ok_or(Malformed::BadOffload)?;
        let outer = Layout::parse(frame)?;
        let (inner, tunnel) = match offload.checksum() {
            Some((start, _)) if start != outer.transport => {
                (inside(frame, &outer, start).ok_or(Malformed::BadOffload)?, Some(outer))
            }
            _ => (outer, None),
        };
        let longest = (inner.payload + size).min(inner.end) - outer.network;
        if !inner.has_ports()
            || inner.fragmentation != Fragmentation::Whole
            || longest > usize::from(u16::MAX)
        {
            return Err(Malformed::BadOffload);
        }
        Ok(Segments { frame, inner, tunnel, size })
    }

    /// How many segments there are: at least one.
    pub fn count(&self) -> usize {
        (self.inner.end - self.inner.payload).div_ceil(self.size).max(1)
    }

    /// Whether the segmented packet is inside a tunnel.
    pub fn is_tunnelled(&self) -> bool {
        self.tunnel.is_some()
    }

    /// The offset of the IP header of the packet that is segmented, behind any tunnel's headers.
    pub fn network_offset(&self) -> usize {
        self.inner.network
    }

    /// The frame length of segment `index`.
    pub fn len_of(&self, index: usize) -> usize {
        self.inner.payload + self.payload_of(index).len()
    }

    fn payload_of(&self, index: usize) -> &[u8] {
        let payload = &self.frame[self.inner.payload..self.inner.end];
        payload.chunks(self.size).nth(index).unwrap_or_default()
    }

    /// Writes segment `index`.
    ///
    /// # Panics
    /// If `out` is not [`len_of(index)`](Self::len_of) bytes long.
    pub fn write(&self, index: usize, out: &mut [u8]) {
        let (headers, payload) = out.split_at_mut(self.inner.payload);
        headers.copy_from_slice(&self.frame[..self.inner.payload]);
        payload.copy_from_slice(self.payload_of(index));
        // A jumbo option (RFC 2675) is wrong in a segment, so it becomes padding of the same length.
        if let Some(option) = out.get_mut(self.inner.network + Ipv6::LEN..self.inner.transport)
            && let [_, 0, option @ ..] = option
            && self.inner.ipv6
            && option.starts_with(&JUMBO_OPTION)
        {
            option[..6].copy_from_slice(&[1, 4, 0, 0, 0, 0]);
        }

        if self.inner.protocol == protocol::TCP
            && let Some(tcp) = Tcp::view_mut(&mut out[self.inner.transport..])
        {
            let mut flags = tcp.flags();
            if index > 0 {
                flags &= !Tcp::CWR; // RFC 3168 §6.1.2
            }
            if index + 1 < self.count() {
                flags &= !(Tcp::FIN | Tcp::PSH);
            }
            let sequence = tcp.sequence().wrapping_add((index * self.size) as u32);
            tcp.set_flags(flags).set_sequence(sequence);
        }
        resize(self.inner, index, out).write_transport_checksum(out);
        if let Some(tunnel) = self.tunnel {
            let tunnel = resize(tunnel, index, out);
            if tunnel.checksum_at().is_some_and(|at| word(out, at) != 0) {
                tunnel.write_transport_checksum(out);
            }
        }
    }
}

/// Makes the IP and UDP headers at `layout` describe a packet that ends with `segment`.
fn resize(layout: Layout, index: usize, segment: &mut [u8]) -> Layout {
    let layout = Layout { end: segment.len(), ..layout };
    let len = layout.end - layout.network;
    if layout.ipv6 {
        put(segment, layout.network + 4, (len - Ipv6::LEN) as u16);
    } else {
        let id = word(segment, layout.network + 4).wrapping_add(index as u16);
        put(segment, layout.network + 2, len as u16);
        put(segment, layout.network + 4, id);
        layout.write_ip_checksum(segment);
    }
    if layout.protocol == protocol::UDP {
        put(segment, layout.transport + 4, (layout.end - layout.transport) as u16);
    }
    layout
}

/// Finds the packet inside a tunnel: the one whose IP header ends at the offset `transport`.
fn inside(frame: &[u8], outer: &Layout, transport: usize) -> Option<Layout> {
    let copyable = match outer.protocol {
        protocol::UDP | IP_IN_IP | IPV6_IN_IP => true,
        GRE => frame.get(outer.transport)? & GRE_CHECKSUM_OR_SEQUENCE == 0,
        _ => false,
    };
    let ipv4 = Layout::ipv4(frame, transport.checked_sub(Ipv4::LEN)?);
    let ipv6 = Layout::ipv6(frame, transport.saturating_sub(Ipv6::LEN));
    [ipv4, ipv6].into_iter().flatten().find(|inner| {
        copyable
            && inner.network >= outer.payload
            && inner.transport == transport
            && inner.end == outer.end
    })
}
