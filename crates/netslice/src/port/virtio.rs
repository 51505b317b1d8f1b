//! Virtio-net headers (Virtio 1.2 §5.1.6), which carry the offload state to and from the kernel.

use crate::Frame;
use crate::base::account::{PortCounts, reason};
use crate::frame::{CountedPool, Offloads};
use crate::sys::{errno, packet::VirtioHeader};
use netslice_wire::{Offload, Packet, header::Tcp};
use std::io;

const NEEDS_CHECKSUM: u8 = 1;
const GSO_TCPV4: u8 = 1;
const GSO_TCPV6: u8 = 4;
const GSO_UDP_L4: u8 = 5;
const GSO_ECN: u8 = 0x80;

/// The error for a frame whose offloads have to be done in software. Before Linux 6.2 the kernel gives
/// it for UDP GSO, which the header cannot describe.
pub const OFFLOAD_REFUSED: i32 = libc::EINVAL;

/// The offload state of a frame that was received with `header`.
#[inline]
pub fn offload(header: VirtioHeader) -> Offload {
    let checksum = match header.flags & NEEDS_CHECKSUM {
        0 => Offload::NONE,
        _ => Offload::unfinished(header.checksum_start, header.checksum_offset),
    };
    checksum.with_segment_size(header.gso_size)
}

/// The header that tells the kernel to finish a frame's checksum and to segment it (GSO).
#[inline]
pub fn header(frame: &Frame) -> VirtioHeader {
    let offload = frame.offload();
    let segmented = offload.segment_size().and_then(|_| frame.packet().ok());
    header_for(offload, segmented.as_ref())
}

/// Like [`header`]. `segmented` is the packet that a super-frame stands for many of.
#[inline]
pub fn header_for(offload: Offload, segmented: Option<&Packet<&[u8]>>) -> VirtioHeader {
    let mut header = VirtioHeader::default();
    if let Some((start, offset)) = offload.checksum() {
        header.flags = NEEDS_CHECKSUM;
        header.checksum_start = start as u16;
        header.checksum_offset = offset as u16;
    }
    if let Some(size) = offload.segment_size()
        && let Some(packet) = segmented
    {
        header.gso_size = size as u16;
        header.header_len = packet.payload_offset() as u16;
        let version = if packet.ipv6().is_some() { GSO_TCPV6 } else { GSO_TCPV4 };
        header.gso_type = match packet.tcp() {
            Some(tcp) if tcp.flags() & Tcp::CWR != 0 => version | GSO_ECN,
            Some(_) => version,
            None => GSO_UDP_L4,
        };
    }
    header
}

/// Sends from the front of `frames` until the device is full. `write` returns how many frames it
/// sent, or the error of the first.
pub fn send(
    frames: &mut Vec<Frame>,
    pool: &mut CountedPool,
    counts: &mut PortCounts,
    mut write: impl FnMut(&[Frame]) -> io::Result<usize>,
) {
    while !frames.is_empty() {
        match write(frames).map_err(|error| errno(&error)) {
            Ok(0) | Err(libc::EAGAIN | libc::EINTR | libc::ENETDOWN | libc::ENXIO | libc::EIO) => {
                return;
            }
            Ok(sent) => {
                for frame in frames.drain(..sent) {
                    counts.count_sent(frame.len());
                    pool.buffers.free(frame);
                }
            }
            Err(libc::EMSGSIZE) => pool.discard(frames.remove(0), reason::TOO_LONG),
            Err(OFFLOAD_REFUSED) if !frames[0].offload().is_none() => {
                let whole = frames.remove(0);
                let before = frames.len();
                pool.adapt(whole, Offloads::None, frames);
                let segments = frames.len() - before;
                frames.rotate_right(segments);
            }
            Err(_) => pool.discard(frames.remove(0), reason::TX_REFUSED),
        }
    }
}
